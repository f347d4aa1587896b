"""What each kind of call does with one frame, and the states that it needs for that.

A frame travels as a sequence of one step, (B, 1, ...).
"""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from keras import ops, tree

from keras_rnn.deploy.copies import without_dropout
from keras_rnn.deploy.stream.graph import Call, Value, fill, label
from keras_rnn.layers import mask_guard, nested
from keras_rnn.layers.masks import pad_and_mask
from keras_rnn.layers.walk import all_layers
from keras_rnn.ops import internals
from keras_rnn.ops.recurrence import Tensor, zero_masked

Tensors = dict[Value, Tensor]


class Role(enum.Enum):
    SEQUENCE = enum.auto()  # has a time axis
    WINDOW = enum.auto()  # a sequence with zeros in front: each step sees the frames before it
    LATEST = enum.auto()  # sums up the sequence so far, as a recurrent layer's last output does
    FIXED = enum.auto()  # holds for the whole sequence, as a speaker's embedding does


@dataclass
class Stage:
    """`run` reads the tensors so far, and returns one for each output and then each next state."""

    call: Call
    run: Callable[[Tensors], Any]
    roles: list[Role]
    states: list[Value] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.next_states = [Value(state.shape, state.dtype) for state in self.states]


def as_it_is(call: Call, role: Role) -> Stage:
    def run(tensors: Tensors) -> Any:
        args, kwargs = fill(call.arguments, tensors)
        return call.operation(*args, **kwargs | ({"training": False} if call.layers else {}))

    return Stage(call, run, [role] * len(call.outputs))


def dense(call: Call) -> Stage:
    """As a product of matrices; with more axes, a file would compute shapes at every frame."""

    def run(tensors: Tensors) -> Tensor:
        layer, x = call.operation, tensors[call.first]
        y = reshape(layer(reshape(x, (-1, x.shape[-1]))), (-1, *x.shape[1:-1], layer.units))
        internals.set_keras_mask(y, internals.get_keras_mask(x))
        return y

    return Stage(call, run, [Role.SEQUENCE])


def distributed(call: Call) -> Stage:
    whole = as_it_is(call, Role.SEQUENCE)

    def run(tensors: Tensors) -> Any:
        x = tensors[call.first]
        if not call.inputs[1:] and internals.get_keras_mask(x) is None:
            y = call.operation.layer(drop_time(x), training=False)
            if internals.get_keras_mask(y) is None:
                return add_time(y)
        return whole.run(tensors)  # the wrapper knows what becomes of a mask

    return Stage(call, run, whole.roles)


def window(call: Call, before: int) -> Stage:
    """From the last N frames and a new one: the window of N + 1, and the next N."""
    history = Value((None, before, call.first.shape[2]), call.operation.compute_dtype)

    def run(tensors: Tensors) -> tuple[Tensor, Tensor]:
        frame = ops.cast(tensors[call.first], history.dtype)
        frames = ops.concatenate([tensors[history], frame], axis=1)
        return frames, frames[:, 1:]

    return Stage(call, run, [Role.WINDOW], [history])


def causal_convolution(call: Call, span: int) -> Stage:
    """Only the newest output; the layer itself would compute one for each frame of the window."""
    layer, sliding = call.operation, window(call, span - 1)

    def run(tensors: Tensors) -> tuple[Tensor, Tensor]:
        frames, rest = sliding.run(tensors)
        taps, (width, channels, _) = frames[:, :: layer.dilation_rate[0]], layer.kernel.shape
        if layer.groups == 1:
            kernel = ops.reshape(layer.kernel, (-1, layer.filters))
            y = ops.matmul(reshape(taps, (-1, kernel.shape[0])), kernel)
        else:
            taps = ops.reshape(taps, (-1, width, layer.groups, channels, 1))
            kernel = ops.reshape(layer.kernel, (width, channels, layer.groups, -1))
            products = taps * ops.transpose(kernel, (0, 2, 1, 3))
            y = ops.reshape(ops.sum(products, axis=(1, 3)), (-1, layer.filters))
        return add_time(layer.activation(y + layer.bias if layer.use_bias else y)), rest

    return Stage(call, run, [Role.SEQUENCE], sliding.states)


def recurrent(call: Call, state_inputs: list[Value]) -> Stage:
    layer, arguments = call.operation, call.by_name
    given = arguments.get("initial_state")
    zeros = tree.flatten(layer.get_initial_state(1))
    states = [Value((None, *state.shape[1:]), layer.compute_dtype) for state in zeros]
    # A start that the model computes applies to the first frame only, which this flag tells.
    computed = {
        state: start
        for state, start in zip(states, tree.flatten(given), strict=False)
        if isinstance(start, Value) and start not in state_inputs
    }
    started = [Value((None, 1), layer.compute_dtype)] if computed else []

    def run(tensors: Tensors) -> Any:
        x, mask, constants = fill((call.first, *map(arguments.get, ("mask", "constants"))), tensors)
        current = [tensors[state] for state in states]
        for index, state in enumerate(states):
            if state in computed:
                start = ops.cast(tensors[computed[state]], state.dtype)
                current[index] = _select(tensors[started[0]] > 0, current[index], start)
        valid = obeyed_mask(layer, x, mask, given)
        y, new = _run_cell(layer, x, current, valid, constants)
        flags = [ops.maximum(tensors[flag], 1) for flag in started]
        if started and valid is not None:  # the output is zero until the first valid frame
            flags = [ops.maximum(tensors[started[0]], ops.cast(valid, started[0].dtype))]
            y = _select(flags[0] > 0, y, ops.zeros((), y.dtype))
        _pass_mask(layer, x, mask, y)
        return y, new if layer.return_state else [], new, flags

    roles = [Role.SEQUENCE if layer.return_sequences else Role.LATEST]
    return Stage(call, run, roles + [Role.LATEST] * len(call.outputs[1:]), states + started)


def _run_cell(
    layer: Any, x: Tensor, states: list[Tensor], mask: Tensor | None, constants: Any
) -> tuple[Tensor, list[Tensor]]:
    """Returns the layer's output for a sequence that ends with this frame, and the new states."""
    twin = without_dropout(layer)
    step: Any = functools.partial(twin.cell, training=False)
    if constants is not None:
        step = nested.step_of(twin, False, constants)
    y, new_states = step(drop_time(x), nest_states(layer, states))
    new_states = tree.flatten(new_states)
    if mask is not None:
        valid = drop_time(mask)
        kept = [_select(valid, new, old) for new, old in zip(new_states, states, strict=True)]
        repeated = [held for held, new in zip(kept, new_states, strict=True) if new is y]
        if not (repeated or layer.zero_output_for_mask):
            raise ValueError(
                f"Cannot stream {label(layer)}: at a masked step it repeats its last output, which "
                "is none of its cell's states. Pass zero_output_for_mask=True, or drop the mask."
            )
        y = zero_masked(y, valid) if layer.zero_output_for_mask else repeated[0]
        new_states = kept
    return add_time(y) if layer.return_sequences else y, new_states


def _pass_mask(layer: Any, x: Tensor, mask: Any, y: Tensor) -> None:
    """Attaches to `y` the mask that calling the layer would have."""
    mask = tree.flatten(mask)[0]
    mask = internals.get_keras_mask(x) if mask is None else mask
    if mask is not None and layer.supports_masking:
        mask = tree.flatten(layer.compute_mask(x, mask))[0]
        is_adopted = mask is not None and mask_guard.is_adopted(layer)
        internals.set_keras_mask(y, mask_guard.mark(mask) if is_adopted else mask)


def obeyed_mask(layer: Any, sequences: Tensor, mask: Any, initial_state: Any) -> Tensor | None:
    """The (B, T) mask, if any. Stock layers overlook an attached one beside an initial state."""
    is_ours = any(getattr(one, "fix_masks", False) for one in all_layers(layer))
    if tree.flatten(mask)[0] is None and initial_state is not None and not is_ours:
        return None
    return pad_and_mask(sequences, mask)[1]


def nest_states(layer: Any, states: list[Tensor]) -> Any:
    """A flat list of states, nested as the layer's cell or stack of cells takes them."""
    sizes = list(layer.state_size)  # a ConvLSTM has one size for its two states
    return tree.pack_sequence_as(sizes, states) if any(map(tree.is_nested, sizes)) else states


def reshape(x: Tensor, shape: tuple[Any, ...]) -> Tensor:
    """In a TensorFlow graph this skips the reshapes before it, which the converters would keep."""
    while hasattr(x, "op") and x.op.type in ("Reshape", "Identity"):
        x = x.op.inputs[0]
    is_idle = [size or -1 for size in x.shape] == list(shape)
    return ops.copy(x) if is_idle else ops.reshape(x, shape)


def add_time(x: Tensor) -> Tensor:
    shape = tuple(x.shape[1:])
    return ops.expand_dims(x, 1) if None in shape else reshape(x, (-1, 1, *shape))


def drop_time(x: Tensor) -> Tensor:
    shape = tuple(x.shape[2:])
    return ops.squeeze(x, 1) if None in shape else reshape(x, (-1, *shape))


def _select(rows: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """`chosen` in the rows where the boolean (B,) `rows` is true."""
    return ops.where(ops.reshape(rows, (-1, *[1] * (len(chosen.shape) - 1))), chosen, otherwise)
