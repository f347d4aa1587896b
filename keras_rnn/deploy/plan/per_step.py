"""Proves that a call treats each time step alone, so that it may be given any frames.

A table knows Keras's own layers and operations, and the compiler examines any other call. Axis 0 is
the batch and axis 1 is time, so the axes from 2 on lie within a step.
"""

import functools
import math
import re
import string
import sys
from collections.abc import Callable, Collection
from fractions import Fraction
from typing import Any

import keras
import numpy as np
from keras import layers, tree

from keras_rnn.compiler.refusal import NotCompiled
from keras_rnn.deploy.plan.helpers import EachStep
from keras_rnn.deploy.requirements import TRACED_BACKENDS
from keras_rnn.layers.feeding import IDLE_AT_INFERENCE
from keras_rnn.layers.graph import AttachMask, Call, Graph, ModelValue, is_own_code, values_in
from keras_rnn.layers.walk import has_stock
from keras_rnn.upgrade import keras2_layers

# Operations of `keras.ops` have no public classes, so they go by name.
_ELEMENTWISE_OPERATIONS = """
    Abs Absolute Add Arccos Arcsin Arctan Arctan2 Cast Ceil Celu Clip Copy Cos Cosh Divide
    DivideNoNan Elu Equal Erf Exp Expm1 Floor FloorDivide Gelu Greater GreaterEqual HardSigmoid
    HardSilu HardTanh Isfinite Isnan LeakyRelu Less LessEqual Log Log10 Log1p Log2 LogSigmoid
    LogicalAnd LogicalNot LogicalOr LogicalXor Maximum Minimum Mod Multiply NanToNum Negative
    NotEqual OnesLike Power Reciprocal Relu Relu6 Round Rsqrt Selu Sigmoid Sign Silu Sin Sinh
    Softplus Softsign Sqrt Square StopGradient Subtract Tan Tanh TrueDivide Where ZerosLike
"""
_OPERATIONS_ALONG_AXES = """
    All Amax Amin Any Argmax Argmin Concatenate Cumsum Flip Glu LogSoftmax Logsumexp Max Mean Min
    Norm Normalize Prod Repeat Softmax Split Squeeze Std Sum Var
"""
_ACTIVATIONS = "elu gelu leaky_relu relu relu6 selu sigmoid silu softplus softsign tanh"


class Proof:
    """Examines each call of one graph once. The graph tells what masks they are given.

    An axis other than time that has no size is examined at the `open_size`, if there is one.
    """

    def __init__(self, graph: Graph, open_size: int | None = None) -> None:
        self.graph, self.doubt, self._open_size = graph, functools.cache(self._doubt), open_size

    def _doubt(self, call: Call, sequences: frozenset[ModelValue]) -> NotCompiled | None:
        """Returns None if the call treats each step alone, and otherwise why that is not proved.

        `sequences` are the call's inputs that have a time axis. The others hold for all steps.
        """
        if is_in_table(call, sequences):
            return None
        if keras.backend.backend() not in TRACED_BACKENDS:
            return NotCompiled(f"the {keras.backend.backend()} backend cannot be traced")
        from keras_rnn.deploy.frozen import calls

        try:
            masks = self._masks if call.layers else None
            calls.require_per_step(call, sequences, masks, self._open_size)
        except NotCompiled as doubt:
            return doubt
        return None

    def mask_on(self, x: ModelValue) -> tuple[Any, bool] | None:
        """Returns the spec of any mask that Keras attaches to a value, and whether it is marked."""
        if keras.backend.backend() not in TRACED_BACKENDS or x not in self._masks:
            raise NotCompiled("a layer before it cannot be traced on a whole sequence")
        return self._masks[x]

    def is_constant_start(self, call: Call) -> bool:
        """Returns whether a user's layer makes initial states from nothing but the batch size."""
        is_own = call.layers and is_own_code(call.operation)
        is_start = is_own and self._starts.issuperset(call.outputs)
        if not is_start or keras.backend.backend() not in TRACED_BACKENDS:
            return False
        from keras_rnn.deploy.frozen import calls

        return calls.is_constant(call)

    @functools.cached_property
    def _starts(self) -> set[ModelValue]:
        recurrent = (call for call in self.graph.calls if call.layers)
        return set(values_in([call.by_name.get("initial_state") for call in recurrent]))

    @functools.cached_property
    def _masks(self) -> dict[ModelValue, Any]:
        from keras_rnn.deploy.frozen import calls

        return calls.attached_masks(self.graph)


def doubt_of_layer(layer: keras.Layer, x: ModelValue) -> NotCompiled | None:
    """Returns the `doubt` of a layer by itself, which is given one sequence and no mask."""
    call = Call(layer, ((x,), {}), [x])
    return Proof(Graph([x], [call], [])).doubt(call, frozenset([x]))


def is_in_table(call: Call, sequences: Collection[ModelValue]) -> bool:
    """Returns whether the table alone proves that the call treats each step alone."""
    if is_distributed(call.operation) or isinstance(call.operation, EachStep):
        return True
    condition = _CONDITIONS.get(kind_of(call.operation))
    return bool(condition and condition(call.operation, call) and _are_aligned(call, sequences))


def has_per_step_activation(call: Call) -> bool:
    """Returns whether the activation of a convolution treats each step of its output alone."""
    layer, y = call.operation, call.outputs[0]
    if has_known_activation(layer):
        return True
    return not doubt_of_layer(layers.Activation(layer.activation, dtype=y.dtype), y)


def is_elementwise(operation: Any) -> bool:
    kind, is_plain = kind_of(operation), has_known_activation(operation)
    if kind is layers.Activation:
        return is_plain and operation.activation.__name__ in _ACTIVATIONS.split()
    return kind in (*_ELEMENTWISE_OPERATIONS.split(), *_ACTIVATION_LAYERS, *IDLE_AT_INFERENCE)


def works_on_last_axis(call: Call) -> bool:
    """Returns whether the layer treats each vector along the last axis alone."""
    layer, last = call.operation, len(call.first.shape) - 1
    if kind_of(layer) in (layers.BatchNormalization, layers.LayerNormalization):
        return [axis % (last + 1) for axis in tree.flatten(layer.axis)] == [last]
    return kind_of(layer) in (layers.Activation, layers.Dense) and has_known_activation(layer)


def is_distributed(operation: Any) -> bool:
    return isinstance(operation, layers.TimeDistributed) and has_stock(operation, "call")


def reshaping_rate(call: Call) -> Fraction | None:
    """Returns the steps that a reshape makes of each step, if it keeps the rows apart."""
    if kind_of(call.operation) not in (layers.Reshape, "Reshape"):
        return None
    before: Any = call.first.shape
    after: Any = call.outputs[0].shape
    if len(after) < 2 or None in before[2:] + after[2:]:
        return None
    rate = Fraction(math.prod(before[2:]), math.prod(after[2:]))
    keeps_rows = type(call.operation) is layers.Reshape or (before[:2] == after[:2] and rate == 1)
    return rate if keeps_rows else None


def pad_widths(call: Call) -> list[list[int]]:
    """Returns what `ops.pad` adds before and after each axis."""
    return np.broadcast_to(call.operation.pad_width, (len(call.first.shape), 2)).tolist()


def has_known_activation(layer: Any) -> bool:
    """Returns whether a layer has no activation, or one of Keras's or TensorFlow's own."""
    activation = getattr(layer, "activation", None) or keras.activations.linear
    homes = keras.ops, getattr(sys.modules.get("tensorflow"), "nn", keras.ops)
    known = [getattr(home, name) for home in homes for name in _ACTIVATIONS.split()]
    known += [*vars(keras.activations).values(), keras2_layers.keras2_hard_sigmoid]
    return type(activation) in _ACTIVATION_LAYERS or any(activation is one for one in known)


def kind_of(operation: Any) -> Any:
    """Returns the class of a layer, or the name of an operation of `keras.ops`."""
    kind = type(operation)
    if kind.__module__ == keras2_layers.__name__:  # They treat time as their stock classes do.
        return kind.__bases__[-1]
    is_operation = kind.__module__.startswith("keras.") and not isinstance(operation, keras.Layer)
    return kind.__name__ if is_operation else kind


def _are_aligned(call: Call, sequences: Collection[ModelValue]) -> bool:
    """Returns whether broadcasting lines time up with time, and spreads the rest over it."""
    if isinstance(call.operation, AttachMask):
        return all(value in sequences for value in call.inputs)
    if kind_of(call.operation) in ("GetItem", "Matmul"):
        return call.inputs == [call.arguments[0][0]]
    operands = tree.flatten([x for name, x in call.by_name.items() if name != "mask"])
    timed = [x for x in operands if isinstance(x, ModelValue) and x in sequences]
    others = [x for x in operands if hasattr(x, "shape") and not any(x is one for one in timed)]
    ranks = {len(x.shape) for x in timed}
    if len(ranks) != 1:
        return False
    (rank,) = ranks
    if kind_of(call.operation) in _MERGES:  # They give a lower rank its missing axes at time.
        return all(len(x.shape) < rank or _spans_time(x.shape, rank) for x in others)
    if kind_of(call.operation) in (layers.Concatenate, "Concatenate", "Stack"):
        return not others
    return all(_spans_time(x.shape, rank) for x in others)


def _spans_time(shape: tuple[int | None, ...], rank: int) -> bool:
    """Returns whether an array of this shape, broadcast to `rank`, is the same for all steps."""
    return len(shape) < rank - 1 or (len(shape) <= rank and shape[1 - rank] == 1)


def _within_step(axes: Any, value: ModelValue) -> bool:
    return axes is not None and all(axis % len(value.shape) >= 2 for axis in tree.flatten(axes))


def _always(operation: Any, call: Call) -> bool:
    return True


def _on_last_axis(layer: Any, call: Call) -> bool:
    return _within_step(-1, call.first) and has_known_activation(layer)


def _along_axes(operation: Any, call: Call) -> bool:
    return _within_step(operation.axis, call.first)


def _adds_axes(operation: Any, call: Call) -> bool:
    return _within_step(operation.axis, call.outputs[0])


def _leaves_time_out(einsum: Any, call: Call) -> bool:
    """Returns whether batch and time stay the first two axes, and index no weight."""
    taken, kernel, given = re.split(",|->", einsum.equation.replace(" ", ""))
    elided = string.digits[: len(call.first.shape) - len(taken.replace("...", ""))]
    taken, given = taken.replace("...", elided), given.replace("...", elided)
    others = taken[2:] + kernel + (einsum.bias_axes or "")
    return (
        taken[:2] == given[:2] and not set(taken[:2]) & set(others) and has_known_activation(einsum)
    )


def index_from_time(call: Call) -> list[Any]:
    """Returns what `x[...]` applies to each axis from time on.

    It is [None] unless the index leaves the batch alone and has only integers, slices and new axes.
    """
    key = call.by_name["key"]
    key = list(key) if isinstance(key, (tuple, list)) else [key]
    if not all(part is None or part is ... or isinstance(part, (int, slice)) for part in key):
        return [None]
    if ... not in key:
        key.append(...)
    untouched = len(call.first.shape) - sum(isinstance(part, (int, slice)) for part in key)
    key[key.index(...) : key.index(...) + 1] = [slice(None)] * untouched
    return key[1:] if key[1:] and key[0] == slice(None) else [None]


_ACTIVATION_LAYERS = layers.ELU, layers.LeakyReLU, layers.ReLU
_MERGES = (
    layers.Add,
    layers.Average,
    layers.Maximum,
    layers.Minimum,
    layers.Multiply,
    layers.Subtract,
)
_LAYERS_ALONG_AXES = (
    layers.BatchNormalization,
    layers.Concatenate,
    layers.LayerNormalization,
    layers.RMSNormalization,
    layers.Softmax,
    layers.UnitNormalization,
)
# Each layer or operation treats every step alone under this condition.
_CONDITIONS: dict[Any, Callable[[Any, Call], bool]] = {
    **dict.fromkeys(_ELEMENTWISE_OPERATIONS.split(), _always),
    **dict.fromkeys((*_ACTIVATION_LAYERS, *_MERGES, *IDLE_AT_INFERENCE), _always),
    **dict.fromkeys((AttachMask, layers.Embedding), _always),
    **dict.fromkeys((layers.Activation, layers.Dense, layers.Masking), _on_last_axis),
    **dict.fromkeys((*_OPERATIONS_ALONG_AXES.split(), *_LAYERS_ALONG_AXES), _along_axes),
    **dict.fromkeys(("ExpandDims", "OneHot", "Stack"), _adds_axes),
    **dict.fromkeys(
        (layers.Discretization, layers.IntegerLookup, layers.StringLookup),
        lambda layer, _: layer.output_mode == "int",
    ),
    **dict.fromkeys(("FFT", "IRFFT", "RFFT"), _on_last_axis),
    layers.EinsumDense: _leaves_time_out,
    layers.Normalization: lambda layer, call: _within_step(layer.axis or (), call.first),
    layers.Permute: lambda layer, _: layer.dims[0] == 1,
    layers.PReLU: lambda layer, _: layer.alpha.shape[0] == 1,
    layers.Rescaling: lambda layer, call: all(
        _spans_time(np.shape(x), len(call.first.shape)) for x in (layer.scale, layer.offset)
    ),
    "GetItem": lambda _, call: index_from_time(call)[0] == slice(None),
    "Matmul": lambda _, call: len(call.first.shape) > 2 and len(call.arguments[0][1].shape) == 2,
    "Pad": lambda _, call: pad_widths(call)[:2] == [[0, 0], [0, 0]],
    "Transpose": lambda operation, _: tuple(operation.axes or ())[:2] == (0, 1),
}
