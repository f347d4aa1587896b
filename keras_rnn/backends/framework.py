"""Defines what a framework's backend answers: what it cannot run, and how it runs the rest."""

import importlib
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import keras
from keras import ops

from keras_rnn.backends import internals
from keras_rnn.backends.recurrence import Form, Options, States, Tensor
from keras_rnn.kernel import library

if TYPE_CHECKING:
    from keras_rnn.backends.programs import Programs
    from keras_rnn.backends.tracing import Spec, StepFunction, Trace
    from keras_rnn.compiler.expressions import Step

# (what is carried, the slices of one step) -> what is carried on
LoopBody = Callable[[States, list[Tensor]], States]
# The first `keep` of the carried tensors after every step, each (T, B, ...), and all at the end.
LoopResult = tuple[list[Tensor], States]
Function = TypeVar("Function", bound=Callable[..., Any])

_loaded: dict[str, "Backend"] = {}


class Backend:
    """This class serves any backend of Keras. Each framework's package overrides what it can."""

    # The activations that the kernel or cuDNN has, under each function that computes them.
    activations: ClassVar[dict[Any, str]] = {
        **{getattr(keras.ops, name): name for name in ("tanh", "sigmoid", "relu")},
        **{
            keras.activations.get(name): name
            for name in ("tanh", "sigmoid", "hard_sigmoid", "relu", "linear")
        },
    }
    cudnn_kinds: ClassVar[tuple[str, ...]] = ()  # the cells that Keras calls cuDNN for
    cudnn_takes_masks: ClassVar[bool] = False  # Keras's call takes one, if it is right padding
    cudnn_dtype: ClassVar[str | None] = None  # that of Keras's call, if it has only one
    cudnn_runs_pairs: ClassVar[bool] = True  # Keras has one call for both directions
    loses_draws_in_loops: ClassVar[bool] = False  # a seed that advances inside one does not outside
    calls_cell_before_loop: ClassVar[bool] = True  # Keras's loop does, to learn the output's shape.
    captures_variables: ClassVar[bool] = False  # A trace reads and writes them by itself.
    range_errors: ClassVar[tuple[type[Exception], ...]] = ()  # for a position that is out of range
    most_steps_to_probe: ClassVar[int] = 3
    # It has `reshape`, `transpose`, `broadcast_to`, `flip`, `stack` and `concatenate`, for float64.
    moves: ClassVar[Any] = ops

    def activation_name(self, function: Any) -> str | None:
        # By identity, since a user's callable need not be hashable.
        return next((name for known, name in self.activations.items() if known is function), None)

    def for_loop(self, form: Form) -> Form:
        """Returns the same form, with the activations that are cheapest to call at each step."""
        return form

    def reason_for_plain_operations(self, jit_compile: bool = False) -> str | None:
        """Says why the code being traced can hold neither our op nor cuDNN's."""
        return None

    def is_on_gpu(self) -> bool:
        if not self.cudnn_kinds:
            return False
        module = f"keras.src.backend.{keras.backend.backend()}.rnn"
        is_ok = internals.optional(module, "cudnn_ok", "cuDNN")
        return bool(is_ok and is_ok(keras.activations.tanh, keras.activations.sigmoid, False, True))

    def compiles_by_default_on_cpu(self) -> bool:
        """Says whether jit_compile="auto" chooses XLA for a model that runs on a CPU."""
        return False

    def allows_use_cudnn_without_it(self, form: Form, options: Options, is_masked: bool) -> bool:
        """Says whether use_cudnn=True runs without cuDNN, as it does in a stock layer."""
        return False

    def stock_padding(self, options: Options) -> str | None:
        """Says how Keras's loop fills masked steps, if not as we do; see `paths.stock_padding`."""
        zeroes = options.return_sequences and options.zero_output_for_mask
        return "mirrored" if zeroes and options.unroll and options.go_backwards else None

    def reason_against_kernel(self) -> str | None:
        """Says why no cell can run on the kernel here, though no GPU is in the way."""
        return f"the kernel does not serve the {keras.backend.backend()} backend"

    def reason_against_tensors(self, tensors: list[Tensor | None]) -> str | None:
        """Says why the kernel cannot serve this one call. The first tensor is the sequence."""
        return None

    def is_constant_zero(self, tensor: Tensor) -> bool:
        """Says whether a tensor is known to be zero. False is never wrong, only slower."""
        return False

    def is_too_short(self, x: Tensor) -> bool:
        """Says whether the kernel would take longer on this sequence than plain operations."""
        return False

    def kernel_failure(self) -> str | None:
        """Says why a kernel that should be there is not."""
        return library.load().failure

    def threads(self) -> int:
        return library.threads()

    def absent(self, like: Tensor, is_mask: bool = False) -> Tensor:
        """Returns what the kernel is given for a tensor that is left out."""
        return ops.zeros((0,), "bool" if is_mask else like.dtype)

    def run_kernel(
        self, inputs: Any, settings: Any, options: Options
    ) -> tuple[Tensor | None, States]:
        """Runs a built-in cell, given the `Inputs` and `Settings` of `fused.py`."""
        raise NotImplementedError

    def compiler_obstacle(self) -> str | None:
        return f"cells are not compiled on the {keras.backend.backend()} backend"

    def obstacle_under_jit(self) -> str | None:
        """Says why jit_compile=True keeps cells from being compiled, though it calls the kernel."""
        return None

    def is_worth_compiling(self, steps: int | None) -> bool:
        module = "keras.src.backend.common.symbolic_scope"  # in which Keras only finds shapes
        is_symbolic = internals.optional(module, "in_symbolic_scope", "quick shape inference")
        return steps != 0 and not (is_symbolic and is_symbolic())

    def has_float64(self) -> bool:
        return True

    def runs_each_step(self) -> bool:
        """Says whether Keras's loop would call a cell at each step here, and not trace it once."""
        return False

    def reuses_traces(self) -> bool:
        """Says whether a trace that is made here can serve later calls."""
        return True

    def record(
        self,
        step: "StepFunction",
        inputs: list["Spec"],
        states: list["Spec"],
        given: list["Spec"],
        is_stepwise: bool,
    ) -> "Trace":
        """Traces one step on tensors of these kinds, and leaves nothing in the code around it."""
        raise NotImplementedError

    def rehearse(self, step: "StepFunction", *specs: list["Spec"]) -> Any:
        """Calls a step only so that its layers are built. `specs` are those of `record`."""
        return self.record(step, specs[0], specs[1], specs[2], False)

    def circumstances(self, owners: list[Any]) -> Hashable:
        """Returns what else a trace of these objects depends on, or raises `NotCompiled`."""
        return None

    def programs(self, key: str, step: "Step") -> "Programs":
        raise NotImplementedError

    def has_numbers(self, tensor: Tensor) -> bool:
        """Returns False for a tensor that stands for one in a function that is being traced."""
        return True

    def differentiated(self, function: Callable[[list[Tensor]], Any]) -> Callable[..., Any]:
        """`function` maps tensors to a list of losses and to nested results, all in float64.

        The function that is returned takes numpy arrays. It gives those results, and each loss's
        gradients for the floats among them, in numpy. It runs on the CPU, in a thread of its own.
        """
        raise NotImplementedError

    def loop(
        self, body: LoopBody, carried: States, per_step: list[Tensor], keep: int
    ) -> LoopResult:
        def scanned(carried: States, slices: list[Tensor]) -> tuple[States, list[Tensor]]:
            carried = body(carried, slices)
            return carried, carried[: keep or 1]

        carried, histories = ops.scan(scanned, carried, per_step)
        return histories[:keep], carried

    def trace(self) -> Any:
        """Returns an object that stands for the function that is being traced, if any."""
        return None

    def sees_tensors_of(self, trace: Any) -> bool:
        return trace == self.trace()

    def is_ragged(self, value: Any) -> bool:
        return False

    def pad(self, ragged: Any) -> tuple[Tensor, Tensor]:
        """Returns a ragged tensor as a dense one, and the (B, T) mask of its steps."""
        raise NotImplementedError

    def require_rows(self, sequences: Tensor, rows: int, message: str) -> Tensor:
        """Checks the batch size at run time, where it is not known while tracing."""
        return sequences


def unrolled(
    body: LoopBody, carried: States, per_step: list[Tensor], keep: int, stack: Any = ops.stack
) -> LoopResult:
    history = []
    for slices in zip(*(ops.unstack(tensor) for tensor in per_step), strict=True):
        carried = body(carried, list(slices))
        history.append(carried[:keep])
    return [stack(list(steps)) for steps in zip(*history, strict=True)], carried


def asked_while_tracing(function: Function) -> Function:
    """Has torch.compile call a function, where it would try to compile ctypes and the like."""
    if keras.backend.backend() != "torch":
        return function
    return importlib.import_module("torch").compiler.assume_constant_result(function)


def current() -> Backend:
    name = _load()
    return _loaded[name]


@asked_while_tracing
def _load() -> str:
    name = keras.backend.backend()
    if name not in _loaded:
        is_known = name in ("tensorflow", "jax", "torch")
        _loaded[name] = (
            importlib.import_module(f"{__package__}.{name}.backend").BACKEND
            if is_known
            else Backend()
        )
    return name
