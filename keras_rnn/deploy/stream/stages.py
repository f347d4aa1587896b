"""What each kind of call does with the frames of one chunk, and the states that it needs for that.

They travel as a short sequence, (B, frames, ...), even if there is only one.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from keras import backend, ops, tree

from keras_rnn.backends import internals
from keras_rnn.backends.recurrence import Tensor, zero_masked
from keras_rnn.deploy.copies import twin_of, without_dropout
from keras_rnn.layers import mask_guard, nested
from keras_rnn.layers.graph import Call, Value, fill, label
from keras_rnn.layers.masks import pad_and_mask
from keras_rnn.layers.walk import all_layers, cells_of, has_stock
from keras_rnn.upgrade.keras2_layers import REPEATING_STATE

Tensors = dict[Value, Tensor]


class Role(enum.Enum):
    SEQUENCE = enum.auto()  # has a time axis
    WINDOW = enum.auto()  # a sequence with zeros in front: each step sees the frames before it
    OVERHANG = enum.auto()  # a sequence with unfinished steps at its end, which are to be cropped
    LATEST = enum.auto()  # sums up the sequence so far, as a recurrent layer's last output does
    FIXED = enum.auto()  # holds for the whole sequence, as a speaker's embedding does


@dataclass
class Stage:
    """`run` reads the tensors so far, and returns one for each output and then each next state."""

    call: Call
    run: Callable[[Tensors], Any]
    roles: list[Role]
    states: list[Value] = field(default_factory=list)
    rate: Fraction = Fraction(1)  # the frames that it gives for each that it takes
    extra: int = 0  # the frames that a WINDOW or an OVERHANG has beyond those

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


def reshaped(call: Call, frames: int, rate: Fraction) -> Stage:
    shape = (-1, int(frames * rate), *call.outputs[0].shape[2:])
    return Stage(call, lambda t: reshape(t[call.first], shape), [Role.SEQUENCE], rate=rate)


def repeated(call: Call, frames: int) -> Stage:
    def run(tensors: Tensors) -> Tensor:
        frame = add_time(tensors[call.first])
        return frame if frames == 1 else ops.tile(frame, (1, frames, 1))

    return Stage(call, run, [Role.SEQUENCE])


def distributed(call: Call, frames: int) -> Stage:
    whole = as_it_is(call, Role.SEQUENCE)
    taken, given = call.first.shape[2:], call.outputs[0].shape[2:]
    folds = not call.inputs[1:] and (frames == 1 or None not in taken + given)

    def run(tensors: Tensors) -> Any:
        x = tensors[call.first]
        if folds and internals.get_keras_mask(x) is None:
            rows = drop_time(x) if frames == 1 else reshape(x, (-1, *taken))
            y = call.operation.layer(rows, training=False)
            if internals.get_keras_mask(y) is None:
                return add_time(y) if frames == 1 else reshape(y, (-1, frames, *given))
        return whole.run(tensors)  # the wrapper knows what becomes of a mask

    return Stage(call, run, whole.roles)


def window(call: Call, frames: int, before: int, within_frame: Sequence[list[int]] = ()) -> Stage:
    """The new frames after the `before` last ones, which are the state, padded `within_frame`."""
    dtype = getattr(call.operation, "compute_dtype", call.first.dtype)
    history = Value((None, before, *call.first.shape[2:]), dtype)

    def run(tensors: Tensors) -> tuple[Tensor, Tensor]:
        joined = ops.concatenate([tensors[history], ops.cast(tensors[call.first], dtype)], axis=1)
        is_padded = any(map(any, within_frame))
        padded = ops.pad(joined, [[0, 0], [0, 0], *within_frame]) if is_padded else joined
        return padded, joined[:, frames:]

    return Stage(call, run, [Role.WINDOW], [history], extra=before)


def causal_convolution(call: Call, frames: int, span: int) -> Stage:
    """Only the new outputs; the layer itself would compute one for each frame of the window."""
    layer, sliding = call.operation, window(call, frames, span - 1)

    def run(tensors: Tensors) -> tuple[Tensor, Tensor]:
        joined, rest = sliding.run(tensors)
        if frames == 1:
            y = _convolve_once(layer, joined)
        else:
            y = ops.conv(
                joined, layer.kernel, layer.strides, "valid", "channels_last", layer.dilation_rate
            )
        y = layer.activation(y + layer.bias if layer.use_bias else y)
        return add_time(y) if frames == 1 else y, rest

    return Stage(call, run, [Role.SEQUENCE], sliding.states)


def _convolve_once(layer: Any, joined: Tensor) -> Tensor:
    taps, (width, channels, _) = joined[:, :: layer.dilation_rate[0]], layer.kernel.shape
    if layer.groups == 1:
        kernel = ops.reshape(layer.kernel, (-1, layer.filters))
        return ops.matmul(reshape(taps, (-1, kernel.shape[0])), kernel)
    taps = ops.reshape(taps, (-1, width, layer.groups, channels, 1))
    kernel = ops.reshape(layer.kernel, (width, channels, layer.groups, -1))
    products = taps * ops.transpose(kernel, (0, 2, 1, 3))
    return ops.reshape(ops.sum(products, axis=(1, 3)), (-1, layer.filters))


def transposed_convolution(call: Call, frames: int, span: int) -> Stage:
    """Its state is the last input frames whose outputs reach into this chunk."""
    layer, stride = call.operation, call.operation.strides[0]
    sliding = window(call, frames, (span - 1) // stride)

    def run(tensors: Tensors) -> tuple[Tensor, Tensor]:
        joined, rest = sliding.run(tensors)
        return layer(joined)[:, sliding.extra * stride :], rest

    return Stage(call, run, [Role.SEQUENCE], sliding.states)


def recurrent(call: Call, frames: int, state_inputs: list[Value]) -> Stage:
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
        y, new = (_run_cell if frames == 1 else _run_loop)(layer, x, current, valid, constants)
        flags = [ops.maximum(tensors[flag], 1) for flag in started]
        if started and valid is not None:
            begun = ops.maximum(tensors[started[0]], _valid_so_far(valid, started[0].dtype))
            flags = [begun if frames == 1 else begun[:, -1:]]
            if not repeats_state(layer):  # the output is zero until the first valid frame
                shown = begun if layer.return_sequences else flags[0]
                y = _select(shown > 0, y, ops.zeros((), y.dtype))
        _pass_mask(layer, x, mask, y)
        return y, new if layer.return_state else [], new, flags

    roles = [Role.SEQUENCE if layer.return_sequences else Role.LATEST]
    return Stage(call, run, roles + [Role.LATEST] * len(call.outputs[1:]), states + started)


def _run_cell(
    layer: Any, x: Tensor, states: list[Tensor], mask: Tensor | None, constants: Any
) -> tuple[Tensor, list[Tensor]]:
    """Returns the layer's output for a sequence that ends with this frame, and the new states."""
    y, new_states = step_cell(layer, drop_time(x), states, constants)
    if mask is not None:
        y, new_states = masked_step(layer, drop_time(mask), y, new_states, states)
    return add_time(y) if layer.return_sequences else y, new_states


def masked_step(
    layer: Any, valid: Tensor, y: Tensor, new_states: list[Tensor], states: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Returns a cell's results in the `valid` rows, and those of a masked step in the others."""
    kept = [_select(valid, new, old) for new, old in zip(new_states, states, strict=True)]
    if layer.zero_output_for_mask:
        return zero_masked(y, valid), kept
    if repeats_state(layer):
        repeated = tree.flatten(nest_states(layer, states)[layer.repeated_cell])[0]
        return _select(valid, y, repeated if len(cells_of(layer)) > 1 else states[0]), kept
    return kept[_output_state(layer, y, new_states)], kept


def repeats_state(layer: Any) -> bool:
    """Whether its output at a masked step is a state, as it was up to Keras 2.2.4."""
    return type(layer) in REPEATING_STATE.values() and not layer.zero_output_for_mask


def has_known_loop(layer: Any) -> bool:
    return has_stock(layer, "call", "inner_loop") or repeats_state(layer)


def _run_loop(
    layer: Any, x: Tensor, states: list[Tensor], mask: Tensor | None, constants: Any
) -> tuple[Tensor, list[Tensor]]:
    """The same for several frames, in the layer's own loop."""
    twin = twin_of(without_dropout(layer))
    vars(twin).update(stateful=False, return_state=True)
    if backend.is_float_dtype(x.dtype):
        x = ops.cast(x, layer.compute_dtype)
    extra = {} if constants is None else {"constants": constants}
    start = nest_states(layer, states)
    y, *final = twin.call(x, initial_state=start, mask=mask, training=False, **extra)
    final = tree.flatten(final)
    if mask is None or layer.zero_output_for_mask or repeats_state(layer):
        return y, final
    # The loop knows no output from before the chunk, which its first masked frames must repeat.
    index = _output_state(layer, *step_cell(layer, x[:, 0], states, constants))
    if not layer.return_sequences:
        return final[index], final
    return _select(_valid_so_far(mask, "float32") > 0, y, add_time(states[index])), final


def step_cell(
    layer: Any, x: Tensor, states: list[Tensor], constants: Any
) -> tuple[Tensor, list[Tensor]]:
    twin = without_dropout(layer)
    step: Any = functools.partial(twin.cell, training=False)
    if constants is not None:
        step = nested.step_of(twin, False, constants)
    y, new_states = step(x, nest_states(layer, states))
    return y, tree.flatten(new_states)


def _output_state(layer: Any, y: Tensor, new_states: list[Tensor]) -> int:
    """Which of the states that a cell returned is its output too."""
    for index, state in enumerate(new_states):
        if state is y:
            return index
    raise ValueError(
        f"Cannot stream {label(layer)}: at a masked step it repeats its last output, which "
        "is none of its cell's states. Pass zero_output_for_mask=True, or drop the mask."
    )


def _valid_so_far(mask: Tensor, dtype: str) -> Tensor:
    """1 from a row's first valid frame on, and 0 before it."""
    valid = ops.cast(mask, dtype)
    return valid if mask.shape[1] == 1 else ops.minimum(ops.cumsum(valid, axis=1), 1)


def _pass_mask(layer: Any, x: Tensor, mask: Any, y: Tensor) -> None:
    """Attaches to `y` the mask that calling the layer would have."""
    mask = tree.flatten(mask)[0]
    mask = internals.get_keras_mask(x) if mask is None else mask
    if mask is not None and layer.supports_masking:
        mask = tree.flatten(layer.compute_mask(x, mask))[0]
        is_adopted = mask is not None and mask_guard.is_adopted(layer)
        internals.set_keras_mask(y, mask_guard.mark(mask) if is_adopted else mask)


def obeyed_mask(layer: Any, sequences: Tensor, mask: Any, initial_state: Any) -> Tensor | None:
    """The (B, T) mask, if any."""
    is_attached = tree.flatten(mask)[0] is None
    if is_attached and initial_state is not None and not obeys_attached_mask(layer):
        return None
    return pad_and_mask(sequences, mask)[1]


def obeys_attached_mask(layer: Any) -> bool:
    """Even beside an initial state, where stock layers overlook it."""
    return any(getattr(one, "fix_masks", False) for one in all_layers(layer))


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


def _select(where: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """`chosen` in the rows or frames where the boolean (B,) or (B, frames) `where` is true."""
    shape = (-1, *where.shape[1:], *[1] * (len(chosen.shape) - len(where.shape)))
    return ops.where(ops.reshape(where, shape), chosen, otherwise)
