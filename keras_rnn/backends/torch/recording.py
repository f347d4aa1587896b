"""Runs one step of a cell on stand-ins, and writes down the operations that reach PyTorch.

It works below autograd, where a product or a normalization still arrives whole. What follows from
constants alone is computed at once, on real tensors, so that Python may read it or keep it.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from keras_rnn.backends import internals
from keras_rnn.backends.recurrence import Tensor
from keras_rnn.backends.torch.rules import RULES, type_of
from keras_rnn.backends.torch.tracing import Op, Trace, flat, has_slope, mapped, name_of
from keras_rnn.backends.tracing import FEATURE, Kind, Spec, StepFunction, Value
from keras_rnn.compiler.primitives import ANY_BATCH, stands_for_any_batch
from keras_rnn.compiler.refusal import NotCompiled, Reason

aten = torch.ops.aten
_META = torch.device("meta")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

# They read a tensor's shape, and none of its numbers.
_MEASURES = {
    *(f"{name}_like" for name in ("zeros", "ones", "full", "empty", "rand", "randn", "randint")),
    *(f"new_{name}" for name in ("zeros", "ones", "full", "empty")),
}
_RESHAPES = "reshape", "unsqueeze", "squeeze", "flatten", "unflatten", "alias"
# These take the numbers out of PyTorch's sight, or put Python into the backward pass.
_OUT_OF_SIGHT = {
    *("__bool__", "__int__", "__index__", "__float__", "__complex__", "__repr__", "__format__"),
    *("__array__", "__dlpack__", "__deepcopy__", "__reduce_ex__", "item", "tolist", "numpy"),
    *("data_ptr", "untyped_storage", "apply_", "map_", "register_hook", "retain_grad"),
    *("backward", "grad", "requires_grad_", "__set__"),
}
_FIRST_TOKEN = 0x5EED0000  # Keras seeds its generators with these, which stand for the real seeds.


def record(step: StepFunction, *specs: list[Spec]) -> Trace:
    """`specs` are those of the inputs, of the states and of the given tensors."""
    trace = _record(step, specs, ANY_BATCH)
    # Python may have computed any number from the number of rows, such as its reciprocal.
    if trace.batch is None and _outline(trace, 1) != _outline(
        _record(step, specs, 2 * ANY_BATCH), 2
    ):
        raise NotCompiled("it counts or numbers the samples of the batch", Reason.MIXES_ROWS)
    return trace


def _outline(trace: Trace, factor: int) -> list[Any]:
    """Describes a trace that was made with `factor` times the usual number of rows."""

    def usual(x: Any) -> Any:
        is_size = isinstance(x, int) and stands_for_any_batch(x)
        return ... if isinstance(x, Value) else x // factor if is_size else repr(x)

    return [
        (
            op.type,
            op.settings if op.constant is not None else mapped(usual, [*op.arguments.values()]),
        )
        for op in trace.ops
    ]


def _record(step: StepFunction, specs: Sequence[list[Spec]], any_batch: int) -> Trace:
    recorder = _Recorder()
    trace = recorder.trace
    trace.batch = specs[0][0].shape[0]
    with torch.random.fork_rng(devices=()), _below_autograd():
        torch.rand(1, device="cpu")  # Now the generator is in no state that a step could set it to.
        recorder.random_state = torch.get_rng_state()
        tensors = [[recorder.argument(spec, any_batch) for spec in each] for each in specs]
        trace.inputs, trace.states, trace.given = ([*map(recorder.read, xs)] for xs in tensors)
        for value in (*trace.inputs, *trace.states):
            value.kind = Kind.ROWS
        try:
            with _Guard(recorder), recorder:
                results = step(*tensors)
                recorder.settle()
        finally:
            if recorder.refusal:  # Keras rewords an error, and a cell may even catch it.
                raise recorder.refusal from None
        trace.outputs, trace.new_states, given = ([*map(recorder.read, xs)] for xs in results)
        recorder.finish()
    trace.updates = {x: new for x, new in zip(trace.given, given, strict=True) if new is not x}
    trace.classify(is_stepwise=True)
    if any(op.is_random and op.outputs[0].kind == Kind.ROWS for op in trace.ops):
        raise NotCompiled("it draws random numbers that depend on the input or a state")
    return trace


@contextlib.contextmanager
def _below_autograd() -> Iterator[None]:
    exclude = internals.private(torch._C, "_ExcludeDispatchKeyGuard", FEATURE)
    views = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
    with internals.private(torch._C, "_AutoDispatchBelowAutograd", FEATURE)(), exclude(views):
        yield


class _StandIn(torch.Tensor):
    """It has a shape and a dtype, and claims to be on the CPU, but has no numbers."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError("A cell has kept a tensor from the call in which keras_rnn traced it.")


@dataclass(eq=False)
class _Place:
    """This says what a tensor holds at present, which a write to any view of it changes."""

    tensor: Tensor
    meta: Tensor
    value: Value | None  # It is None while the tensor is a constant, with real numbers.
    is_tracked: bool = True  # Autograd was on when it was made.
    is_writable: bool = True
    # A view comes from an operation, its arguments, and a position among its results.
    view: tuple[Any, dict[str, Any], int] | None = None
    parent: "_Place | None" = None
    seen: Value | None = None  # The root had this value when the view took its own.

    @property
    def root(self) -> "_Place":
        return self.parent.root if self.parent else self


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.trace = Trace()
        self.trace.ops, self.trace.captures = [], []
        self.refusal: NotCompiled | None = None
        self.random_state: Tensor = None
        self._places: dict[int, _Place] = {}
        self._seeds: list[Value] = []
        self._follows_gradients = torch.is_grad_enabled()
        self._untracked: list[_Place] = []  # An autograd.Function may have returned these.
        self._nodes: dict[Any, Value] = {}  # This has the result of each such function.
        self._in_gradient = False

    def refuse(self, text: str, reason: Reason = Reason.UNSUPPORTED, advice: str = "") -> NoReturn:
        self.refusal = self.refusal or NotCompiled(text, reason, advice)
        raise NotCompiled(text)

    def argument(self, spec: Spec, any_batch: int) -> Tensor:
        shape = [any_batch if size is None else size for size in spec.shape]
        meta = torch.empty(shape, dtype=getattr(torch, spec.dtype), device=_META)
        place = self._stand_in(meta, Value(tuple(shape), spec.dtype))
        place.is_writable = False
        return place.tensor

    def is_constant(self, tensor: Tensor) -> bool:
        return id(tensor) in self._places and self._places[id(tensor)].root.value is None

    def own(self, tensor: Tensor) -> Tensor:
        """Notes a real tensor that the step has made."""
        self._places[id(tensor)] = place = _Place(tensor, _meta_of(tensor), None, self._is_tracking)
        self._note(place)
        return tensor

    def token_for(self, seed: Tensor) -> int:
        self._seeds.append(self.read(seed))
        return _FIRST_TOKEN + len(self._seeds) - 1

    def read(self, tensor: Tensor) -> Value:
        place = self._place(tensor)
        if place.root.value is None:
            return self._constant(tensor)
        if place.view and place.seen is not place.root.value:
            operation, arguments, index = place.view
            place.value = self._emit(operation, arguments, place.is_tracked)[1][index]
            place.seen = place.root.value
        assert place.value
        return place.value

    def finish(self) -> None:
        self._require_untouched_generator()
        for place in self._places.values():
            is_captured = place.value and place.value.captured is not None
            if not is_captured and (node := place.tensor.grad_fn) and node not in self._nodes:
                self.refuse("it has an autograd.Function that turns gradients on")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._untracked and torch.is_grad_enabled():
            with self:
                self.settle()
        with torch._C.DisableTorchFunction():
            names = (each.name for each in func._schema.arguments)
            return self._dispatch(func, dict(zip(names, args, strict=False)) | (kwargs or {}))

    @property
    def _is_tracking(self) -> bool:
        return torch.is_grad_enabled() or not self._follows_gradients

    def _dispatch(self, operation: Any, arguments: dict[str, Any]) -> Any:
        name = operation.overloadpacket.__name__
        if name in ("lift_fresh", "lift_fresh_copy"):  # This follows `torch.tensor` and the like.
            return self.own(arguments["self"])
        if (device := arguments.get("device")) and device.type != "cpu":
            self.refuse(f"it uses the device {device.type!r}")
        if name in _MEASURES:
            operation, arguments = self._unmeasured(operation, arguments)
        tensors = _tensors_in(arguments)
        is_random = torch.Tag.nondeterministic_seeded in operation.tags
        if is_random and self._in_gradient:
            self.refuse("it has a custom gradient that draws random numbers")
        if all(map(self.is_constant, tensors)) and not (is_random or _has_any_batch(arguments)):
            return self._compute(operation, arguments)
        operation, arguments = _respelled(operation, arguments)
        if operation is aten.scaled_dot_product_attention.default:
            with self:
                return _attention(**arguments)
        has_rows = any(self._has_rows(x) for x in tensors) or _has_any_batch(arguments)
        is_wanted_whole = not is_random and (not has_rows or type_of(operation) in RULES)
        if not is_wanted_whole and _is_composite(operation):
            with self:
                return operation._op_dk(_COMPOSITE, **arguments)
        if name in ("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"):
            self.refuse_reading(name)
        if "as_strided" in name or torch.Tag.inplace_view in operation.tags:
            self.refuse(f"it uses {name}, which depends on how a tensor lies in memory")
        if operation._schema.is_mutable:
            return self._in_place(operation, arguments)
        return self._results(operation, arguments)

    def refuse_reading(self, name: str) -> NoReturn:
        advice = " Use keras.ops.where in place of `if`." if name == "__bool__" else ""
        self.refuse(f"it uses {name} on a tensor, in Python", Reason.TRACING, advice)

    def _has_rows(self, tensor: Tensor) -> bool:
        value = self._place(tensor).root.value
        return value is not None and value.kind == Kind.ROWS

    def _unmeasured(self, operation: Any, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Puts a constant in the place of a tensor of which only the layout counts."""
        meta, name = self._place(arguments["self"]).meta, operation.overloadpacket.__name__
        size = arguments.get("size", meta.shape)
        if not any(map(stands_for_any_batch, size)):
            blank = torch.zeros_like(meta, device="cpu") if "like" in name else torch.zeros(())
            return operation, arguments | {"self": self.own(blank.to(meta.dtype))}
        if "rand" in name:
            self.refuse("it draws random numbers, even at inference")
        number = arguments.get("fill_value", int("ones" in name))
        dtype = arguments.get("dtype") or meta.dtype
        return aten.full.default, {"size": list(size), "fill_value": number, "dtype": dtype}

    def _compute(self, operation: Any, arguments: dict[str, Any]) -> Any:
        results = operation(**arguments)
        for index, y in enumerate(_listed(results)):
            if isinstance(y, torch.Tensor) and id(y) not in self._places:
                self.own(y.zero_() if "empty" in operation.__name__ else y)
                for x in _tensors_in(arguments)[:1]:
                    # PyTorch detaches whatever a factory returns, and drops the original.
                    if torch._C._is_alias_of(x, y) and operation is not aten.detach.default:
                        place = self._places[id(y)]
                        place.parent, place.view = self._place(x), (operation, arguments, index)
        return results

    def _results(self, operation: Any, arguments: dict[str, Any]) -> Any:
        metas, values = self._emit(operation, arguments, self._is_tracking)
        if not values:
            if metas is None:
                self.refuse(f"it uses {type_of(operation)}, which only checks or has an effect")
            return metas
        parent = next(map(self._place, _tensors_in(arguments)), None)
        if parent and metas is parent.meta and "detach" not in operation.__name__:
            return parent.tensor  # A cast or the like had nothing to do.
        maker = parent and parent.value and parent.value.op
        if operation is aten.detach.default and maker and "size" in maker.arguments:
            parent = None if "self" not in maker.arguments else parent  # A factory has made it.
        tensors = []
        for index, (meta, value) in enumerate(zip(_listed(metas), values, strict=True)):
            tensors.append((place := self._stand_in(meta, value)).tensor)
            if parent and torch._C._is_alias_of(parent.meta, meta):
                place.parent, place.view = parent, (operation, arguments, index)
                place.seen = parent.root.value
        return tensors[0] if isinstance(metas, torch.Tensor) else type(metas)(tensors)

    def _emit(
        self, operation: Any, arguments: dict[str, Any], is_tracked: bool = True
    ) -> tuple[Any, list[Value]]:
        """Returns the results on the meta device, and their values."""

        def on_meta(x: Any) -> Any:
            return self._place(x).meta if isinstance(x, torch.Tensor) else x

        given = {name: mapped(on_meta, x) for name, x in arguments.items()}
        if "generator" in given:
            given["generator"] = None
        if any(each.name == "device" for each in operation._schema.arguments):
            given["device"] = _META
        if type_of(operation) == "cumsum" and given["self"].ndim:  # Its rule squares the axis.
            first = given["self"].narrow(given["dim"], 0, min(given["self"].shape[given["dim"]], 1))
            metas = operation(**given | {"self": first}).new_empty(given["self"].shape)
        else:
            metas = operation(**given)
        if not all(isinstance(y, torch.Tensor) for y in _listed(metas)):
            return metas, []
        read = {name: mapped(self._as_value, x) for name, x in arguments.items()}
        described = [(tuple(y.shape), name_of(y.dtype)) for y in _listed(metas)]
        op = self._append(operation, read, described)
        if torch.Tag.nondeterministic_seeded in operation.tags and read.get("generator") is None:
            self._require_untouched_generator()
            op.is_random = True
        return metas, [y if is_tracked else self._detached(y) for y in op.outputs]

    def _as_value(self, x: Any) -> Any:
        if isinstance(x, torch.Generator):
            if not 0 <= x.initial_seed() - _FIRST_TOKEN < len(self._seeds):
                self.refuse("it draws from a torch.Generator of its own")
            return self._seeds[x.initial_seed() - _FIRST_TOKEN]
        return self.read(x) if isinstance(x, torch.Tensor) else x

    def _require_untouched_generator(self) -> None:
        if not torch.equal(torch.get_rng_state(), self.random_state):
            self.refuse("it seeds PyTorch's global generator")

    def _append(self, operation: Any, arguments: dict[str, Any], described: Sequence[Any]) -> Op:
        op = Op.of(len(self.trace.ops), type_of(operation), operation, arguments, described)
        for y in op.outputs:
            has_rows = any(x.kind == Kind.ROWS for x in op.inputs) or _has_any_batch(arguments)
            y.kind = Kind.ROWS if has_rows else Kind.FIXED
        self.trace.ops.append(op)
        return op

    def _like(self, x: Value, operation: Any, /, **arguments: Any) -> Value:
        return self._append(operation, arguments, [(x.shape, x.dtype)]).outputs[0]

    def _detached(self, x: Value) -> Value:
        return self._like(x, aten.detach.default, self=x) if has_slope(x) else x

    def _constant(self, tensor: Tensor) -> Value:
        with _unseen(), torch.inference_mode(False):
            copy = tensor.detach().clone()
            numbers = (copy.float() if copy.dtype == torch.bfloat16 else copy).numpy(force=True)
        op = Op(len(self.trace.ops), "constant", copy, [], constant=numbers)
        op.outputs, op.shapes = [Value(numbers.shape, name_of(copy.dtype), op)], [numbers.shape]
        self.trace.ops.append(op)
        return op.outputs[0]

    def _place(self, tensor: Tensor) -> _Place:
        if id(tensor) not in self._places:
            is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
            if not (is_plain and tensor.is_cpu and tensor.layout == torch.strided):
                self.refuse("it uses a tensor that is sparse, special or on another device")
            value = Value(tuple(tensor.shape), name_of(tensor.dtype), captured=tensor)
            self.trace.captures.append(value)
            self._places[id(tensor)] = _Place(tensor, _meta_of(tensor), value, is_writable=False)
        return self._places[id(tensor)]

    def _stand_in(self, meta: Tensor, value: Value) -> _Place:
        """Only if it requires a gradient does an autograd.Function that takes it leave a mark."""
        tensor = internals.private(torch.Tensor, "_make_wrapper_subclass", FEATURE)(
            _StandIn,
            meta.shape,
            strides=meta.stride(),
            dtype=meta.dtype,
            device="cpu",
            requires_grad=torch.is_grad_enabled() and has_slope(value),
        )
        self._places[id(tensor)] = place = _Place(tensor, meta, value, self._is_tracking)
        self._note(place)
        return place

    def _note(self, place: _Place) -> None:
        if not place.is_tracked:
            self._untracked.append(place)

    # These methods turn a write into a new value.

    def _in_place(self, operation: Any, arguments: dict[str, Any]) -> Tensor:
        written = [x.name for x in operation._schema.arguments if x.alias_info]
        if written != ["self"] or not isinstance(arguments["self"], torch.Tensor):
            self.refuse(f"it uses {operation.__name__}, which writes to a tensor that it is given")
        place = self._place(arguments["self"])
        if not place.root.is_writable:
            self.refuse("it changes an input, a state or a weight in place")
        self._write(place, self._emit(operation, arguments, self._is_tracking)[1][0])
        for each in self._places.values() if torch.is_grad_enabled() else ():
            if each.root is place.root and each.tensor.is_floating_point():
                each.tensor.requires_grad = True
        return place.tensor

    def _write(self, place: _Place, value: Value) -> None:
        if not (place.parent and place.view):
            if place.value and place.is_tracked and not self._is_tracking and has_slope(value):
                # The gradient still goes where that of the old numbers would have.
                old = place.value
                zero = self._like(old, aten.sub.Tensor, self=old, other=self._detached(old))
                value = self._like(old, aten.add.Tensor, self=value, other=zero)
            place.value, place.is_tracked = value, place.is_tracked or self._is_tracking
            return
        if place.is_tracked != self._is_tracking or place.parent.is_tracked > place.is_tracked:
            self.refuse("it changes a view in place where autograd does not see it")
        operation, arguments, index = place.view
        name, whole = type_of(_respelled(*place.view[:2])[0]), self.read(place.parent.tensor)
        if name in ("slice", "select"):
            scatter = getattr(aten, f"{name}_scatter").default
            whole = self._like(whole, scatter, **arguments | {"self": whole, "src": value})
        elif name in ("split", "unsafe_split", "chunk", "unsafe_chunk"):
            axis = arguments.get("dim", 0)
            size = arguments.get("split_size") or -(
                -place.parent.meta.shape[axis] // arguments["chunks"]
            )
            bounds = {"dim": axis, "start": index * size, "end": (index + 1) * size}
            whole = self._like(whole, aten.slice_scatter.default, self=whole, src=value, **bounds)
        elif name in _RESHAPES:
            whole = self._like(whole, aten.reshape.default, self=value, shape=whole.shape)
        else:
            self.refuse(f"it changes the result of {operation.overloadpacket.__name__} in place")
        self._write(place.parent, whole)

    # These methods give an autograd.Function its own gradient.

    def settle(self) -> None:
        """Its `forward` has run without gradients, and autograd has then marked its result."""
        places, self._untracked = self._untracked, []
        for place in places:
            if (node := place.tensor.grad_fn) and node not in self._nodes:
                self._add_gradient(place, node)

    def _add_gradient(self, place: _Place, node: Any) -> None:
        if self._in_gradient or len(internals.private(node, "_input_metadata", FEATURE)) > 1:
            self.refuse("it has an autograd.Function with several results, or inside a gradient")
        if any(x is not None and x.grad_fn is node for x in node.saved_tensors):
            self.refuse("it has an autograd.Function that saves its own result")
        with _unseen():
            y = self.read(place.tensor)
            upstream = Value(y.shape, y.dtype, kind=Kind.ROWS)
            d = self._stand_in(torch.empty_like(place.meta), upstream)
            d.is_writable = False
        self._in_gradient = True
        found = _listed(node.apply(d.tensor))
        self.settle()
        self._in_gradient = False

        # Autograd has an edge for each argument that is a tensor, and wants a gradient for each.
        edges = [edge for edge, _ in node.next_functions if edge]
        shares = [
            x for x, is_needed in zip(found, node.needs_input_grad, strict=False) if is_needed
        ]
        inputs, gradients = [y], list[Value | None]([None])
        with _unseen():
            for edge, share in zip(edges, shares, strict=True):
                if edge not in self._nodes and not hasattr(edge, "variable"):
                    self.refuse("it gives an autograd.Function a tensor from outside the step")
                inputs.append(x := self._nodes.get(edge) or self.read(edge.variable))
                if share is not None and (tuple(share.shape), name_of(share.dtype)) != (
                    x.shape,
                    x.dtype,
                ):
                    self.refuse("it has a custom gradient of another shape or dtype than its input")
                gradients.append(None if share is None else self.read(share))
        op = Op(
            len(self.trace.ops), "custom_gradient", None, inputs, gradient=(upstream, gradients)
        )
        kind = max(x.kind for x in inputs)
        op.outputs, op.shapes = [Value(y.shape, y.dtype, op, kind=kind)], [tuple(place.meta.shape)]
        self.trace.ops.append(op)
        self._nodes[node] = place.value = op.outputs[0]
        place.parent, place.view, place.is_writable = None, None, False


class _Guard(TorchFunctionMode):
    """Watches the calls that never reach the dispatcher."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, name, kwargs = self._recorder, getattr(func, "__name__", ""), kwargs or {}
        if name == "__int__" and sys._getframe(1).f_code.co_name == "torch_seed_generator":
            return recorder.token_for(args[0])
        if name == "__get__" and getattr(func.__self__, "__name__", "") == "data":
            return args[0].detach()
        if name in _OUT_OF_SIGHT or name in ("tensor", "as_tensor", "asarray", "new_tensor"):
            given = [*args, *kwargs.values()]
            given = (
                given
                if name in _OUT_OF_SIGHT
                else [x for x in given if isinstance(x, (list, tuple))]
            )
            if not all(map(recorder.is_constant, _tensors_in({"": given}))):
                recorder.refuse_reading(name)
            if name in _OUT_OF_SIGHT or isinstance(args[0], (np.ndarray, np.generic)):
                with _unseen():
                    result = func(*args, **kwargs)
                return recorder.own(result) if isinstance(result, torch.Tensor) else result
        return func(*args, **kwargs)


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def _attention(attn_mask: Tensor | None = None, **others: Any) -> Tensor:
    """On a CPU, PyTorch would choose a fused kernel."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(others["query"].dtype)
    return aten._scaled_dot_product_attention_math.default(attn_mask=attn_mask, **others)[0]


def _respelled(operation: Any, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A replay's tensors may lie in memory in another way than the stand-ins claim."""
    if operation in (aten.view.default, aten._unsafe_view.default):
        return aten.reshape.default, {"self": arguments["self"], "shape": arguments["size"]}
    if operation.overloadpacket in (aten.to, aten._to_copy):
        dtype = arguments.get("dtype") or arguments.get("other", arguments["self"]).dtype
        copies = operation.overloadpacket is aten._to_copy or arguments.get("copy", False)
        return aten.to.dtype, {"self": arguments["self"], "dtype": dtype, "copy": copies}
    return operation, arguments


def _is_composite(operation: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), _COMPOSITE)


def _has_any_batch(arguments: dict[str, Any]) -> bool:
    numbers = [x for x in flat(arguments.values()) if isinstance(x, (int, float))]
    return any(map(stands_for_any_batch, numbers))


def _meta_of(tensor: Tensor) -> Tensor:
    with _unseen():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _listed(results: Any) -> Sequence[Any]:
    return results if isinstance(results, (list, tuple)) else [results]


def _tensors_in(arguments: dict[str, Any]) -> list[Tensor]:
    return [x for x in flat(arguments.values()) if isinstance(x, torch.Tensor)]
