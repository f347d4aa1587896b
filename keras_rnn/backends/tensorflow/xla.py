"""Calls our ops from a function that XLA compiles, as custom calls in a StableHLO module."""

import ctypes
import functools
import platform
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import tensorflow as tf

from keras_rnn.backends import internals
from keras_rnn.backends.fused import ABSENT
from keras_rnn.backends.recurrence import Tensor
from keras_rnn.kernel import library

_FEATURE = "the fused kernel under jit_compile=True"
_ELEMENTS = {tf.float32: "f32", tf.float64: "f64", tf.bool: "i1", tf.uint8: "ui8"}
# The first of the inputs whose values decide the size of an op's result.
_SIZED_BY = dict.fromkeys(["Where", "Unique", "UniqueV2", "Range", "Fill"], 0)
_SIZED_BY |= dict.fromkeys(
    ["DynamicPartition", "Slice", "StridedSlice", "Tile", "Pad", "Reshape"], 1
)
_MODULE_VERSION = 9  # of the calling convention


class Result(NamedTuple):
    """A result's first `axes` sizes are those of input number `like`, and `rest` are the others."""

    dtype: tf.DType
    like: int = 0
    axes: int = 0
    rest: tuple[int, ...] = ()

    @classmethod
    def of(cls, dtype: tf.DType, is_wanted: bool, **fields: Any) -> "Result":
        return cls(dtype, **fields) if is_wanted else cls(dtype, rest=ABSENT)

    def shape(self, inputs: Sequence[Tensor]) -> list[int | None]:
        return [*inputs[self.like].shape[: self.axes], *self.rest]


class Op(NamedTuple):
    """This holds what a gradient function reads of a `tf.Operation`."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    get_attr: Callable[[str], Any]


@functools.cache
def failure() -> str | None:
    """Says why this TensorFlow's XLA cannot call the kernel."""
    try:
        # A new thread is eager, and outside any tape, strategy or function.
        with ThreadPoolExecutor(1) as thread:
            cause = _register() or thread.submit(_try_out).result()
    except Exception as error:
        cause = internals.in_short(error)
    return cause and f"the XLA of TensorFlow {tf.__version__} cannot call the kernel ({cause})"


def _register() -> str | None:
    glue = ctypes.CDLL(str(library.XLA_GLUE))
    glue.keras_rnn_xla_of_tensorflow.restype = ctypes.c_void_p
    if not (interface := ctypes.c_void_p(glue.keras_rnn_xla_of_tensorflow())):
        return f"this build for {platform.system()} exports no foreign function interface"
    glue.keras_rnn_xla_register.restype = ctypes.c_char_p
    for target in (f"keras_rnn_xla_{op}" for op in ("forward", "backward", "program")):
        if message := glue.keras_rnn_xla_register(interface, target.encode(), glue[target]):
            return message.decode()
    return None


def _try_out() -> str | None:
    """The interfaces are private, so only a trial tells whether they work."""
    attributes = {"cell": "rnn", "activation": "linear", "gate_activation": "linear", "states": 1}
    attributes |= {"instruction_set": library.instruction_set(), "threads": 1}
    flags = "go_backwards", "zero_output_for_mask", "return_sequences", "save"
    results = [Result.of(tf.float32, False), Result(tf.float32, 1, 2), Result.of(tf.uint8, False)]

    def state(x: Tensor) -> Tensor:
        one, absent = tf.ones((1, 1)), tf.zeros(0)
        inputs = [x[:, None], x, one, one, absent, absent > 0, absent, absent]
        return _custom_call("forward", inputs, attributes | dict.fromkeys(flags, False), results)[1]

    signature = [tf.TensorSpec((None, 1))]
    with tf.device("CPU"):
        found = tf.function(state, signature, jit_compile=True, autograph=False)([[1.0], [2.0]])
    return None if found.numpy().tolist() == [[2], [4]] else "it gives a wrong result"


def reason_against(x: Tensor) -> str | None:
    """Says why this sequence cannot go through a custom call."""
    module = "tensorflow.python.eager.forwardprop_util"
    pack_tangents = internals.optional(module, "pack_tangents", _FEATURE)
    if not pack_tangents or pack_tangents([x])[0]:  # which a custom gradient would turn into zeros
        return "XLA compiles it under a ForwardAccumulator"
    graph: Any = None if x.shape.is_fully_defined() else tf.compat.v1.get_default_graph()
    while hasattr(graph, "outer_graph"):
        if any(map(_has_data_dependent_size, graph.get_operations())):
            return "XLA compiles it, and its size may depend on the data"
        graph = graph.outer_graph
    return None


def _has_data_dependent_size(op: tf.Operation) -> bool:
    """XLA pads such a tensor to a bound, and refuses to hand it to a custom call."""
    if op.type not in _SIZED_BY or op.outputs[0].shape.is_fully_defined():
        return False
    pending = [tensor.op for tensor in op.inputs[_SIZED_BY[op.type] :]]
    seen = set(pending)
    while pending:
        source = pending.pop()
        if source.type in ("Const", "Shape", "Size"):
            continue
        if not source.inputs:  # an argument, a variable or a loop's counter
            return True
        pending += (unseen := {tensor.op for tensor in source.inputs} - seen)
        seen |= unseen
    return False


def rounded_up(size: tf.Tensor, at_least: int) -> tf.Tensor:
    """Returns the first of `at_least` and its doubles that is not below `size`.

    XLA compiles anew for each shape, so a tensor whose size varies is padded to this.
    """
    sizes = [max(at_least, 1) << shift for shift in range(31)]
    choices = tf.constant([each for each in sizes if each < 2**31])
    return tf.gather(choices, tf.reduce_sum(tf.cast(choices < size, tf.int32)))


def call(
    name: str,
    inputs: list[Tensor],
    attributes: dict[str, Any],
    results: list[Result],
    gradient: Callable[..., list[Tensor | None]],
) -> list[Tensor]:
    """Stands for one of our TensorFlow ops, with that op's `gradient` function."""

    @tf.custom_gradient
    def op(*inputs: Tensor) -> tuple[list[Tensor], Callable[..., list[Tensor | None]]]:
        outputs = _custom_call(name, inputs, attributes, results)
        return outputs, functools.partial(gradient, Op([*inputs], outputs, attributes.__getitem__))

    return list(op(*inputs))


def _custom_call(
    name: str, inputs: Sequence[Tensor], attributes: dict[str, Any], results: list[Result]
) -> list[Tensor]:
    call_module = internals.private(
        "tensorflow.compiler.tf2xla.python.xla", "call_module", _FEATURE
    )
    return call_module(
        list(inputs),
        version=_MODULE_VERSION,
        module=_module(f"keras_rnn_xla_{name}", inputs, attributes, results),
        Tout=[result.dtype for result in results],
        Sout=[result.shape(inputs) for result in results],
        platforms=["CPU"],
    )


def _module(
    target: str, inputs: Sequence[Tensor], attributes: dict[str, Any], results: list[Result]
) -> str:
    """XLA fills in the sizes that are unknown while tracing, when it compiles."""
    operands = {f"%input{i}": _type(x.shape, x.dtype) for i, x in enumerate(inputs)}
    parameters = ", ".join(f"{name}: {kind}" for name, kind in operands.items())
    types = ", ".join(_type(result.shape(inputs), result.dtype) for result in results)
    options = {
        "api_version": "4 : i32",
        "backend_config": _dictionary({k: _literal(v) for k, v in attributes.items()}),
    }
    lines: list[str] = []
    is_open = any(None in x.shape.as_list() for x in inputs)
    if is_open:
        for index, result in enumerate(results):
            lines += _shape_of(f"%shape{index}", result, inputs)
            operands[f"%shape{index}"] = f"tensor<{len(result.shape(inputs))}xi32>"
        positions = list(range(len(inputs), len(operands)))
        options["indices_of_shape_operands"] = f"dense<{positions}> : tensor<{len(results)}xi64>"
    names = ", ".join(f"%result{index}" for index in range(len(results)))
    lines += [
        f"{names} = stablehlo.custom_call @{target}({', '.join(operands)}) {_dictionary(options)}"
        f" : ({', '.join(operands.values())}) -> ({types})",
        f"return {names} : {types}",
    ]
    return "\n".join(
        [
            f"module attributes {{jax.uses_shape_polymorphism = {_literal(is_open)}}} {{",
            f"func.func public @main({parameters}) -> ({types}) {{",
            *lines,
            "} }",
        ]
    )


def _shape_of(name: str, result: Result, inputs: Sequence[Tensor]) -> list[str]:
    """Returns the lines that compute a result's shape."""
    like, shape, lines = inputs[result.like], result.shape(inputs), []
    for axis, size in enumerate(shape):
        part = f"{name}_{axis}"
        if size is None:
            lines += [
                f"{part}_size = stablehlo.get_dimension_size %input{result.like}, dim = {axis}"
                f" : ({_type(like.shape, like.dtype)}) -> tensor<i32>",
                f"{part} = stablehlo.reshape {part}_size : (tensor<i32>) -> tensor<1xi32>",
            ]
        else:
            lines.append(f"{part} = stablehlo.constant dense<{size}> : tensor<1xi32>")
    parts = ", ".join(f"{name}_{axis}" for axis in range(len(shape)))
    kinds = f"({', '.join(['tensor<1xi32>'] * len(shape))}) -> tensor<{len(shape)}xi32>"
    return [*lines, f"{name} = stablehlo.concatenate {parts}, dim = 0 : {kinds}"]


def _type(shape: Any, dtype: tf.DType) -> str:
    sizes = "".join(f"{'?' if size is None else size}x" for size in shape)
    return f"tensor<{sizes}{_ELEMENTS[dtype]}>"


def _dictionary(items: dict[str, str]) -> str:
    return "{" + ", ".join(f"{name} = {value}" for name, value in items.items()) + "}"


def _literal(value: bool | int | str | bytes) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return f"{value} : i64"
    return '"' + "".join(f"\\{byte:02X}" for byte in tf.compat.as_bytes(value)) + '"'
