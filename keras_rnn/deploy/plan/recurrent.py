"""Runs a recurrent layer one step or one chunk at a time, with Keras's rules for masks."""

import functools
from typing import Any

from keras import backend, ops, tree

from keras_rnn.backends import framework, internals
from keras_rnn.backends.recurrence import Options, Tensor, select, zero_masked
from keras_rnn.deploy.plan.frames import Tensors, add_time, drop_time
from keras_rnn.layers import mask_guard, nested
from keras_rnn.layers.graph import Call, ModelValue, fill, label
from keras_rnn.layers.masks import first_mask, pad_and_mask
from keras_rnn.layers.views import view_of, without_dropout
from keras_rnn.layers.walk import all_layers, cells_of, has_stock
from keras_rnn.upgrade.keras2_layers import REPEATING_STATE


class Recurrence:
    """Carries one call of a recurrent layer from chunk to chunk, in the values `states`.

    Those are the cell's states. Unless they start as zeros, a flag follows, which is 1 once a valid
    frame has come. `state_inputs` are the model's inputs that the stream's states replace.
    """

    def __init__(self, call: Call, state_inputs: list[ModelValue]) -> None:
        layer, given = call.operation, tree.flatten(call.by_name.get("initial_state"))
        defaults = tree.flatten(layer.get_initial_state(1))
        self._of_cell = [
            ModelValue((None, *state.shape[1:]), layer.compute_dtype) for state in defaults
        ]
        is_given = call.by_name.get("initial_state") is not None

        def is_needed(start: Any) -> bool:
            if isinstance(start, ModelValue):
                return start not in state_inputs
            return bool(ops.convert_to_numpy(start).any())

        starts = zip(self._of_cell, given if is_given else defaults, strict=False)
        # None stands for the layer's own start, which may change as it trains.
        self._starts = {state: x if is_given else None for state, x in starts if is_needed(x)}
        self._started = ModelValue((None, 1), layer.compute_dtype)
        self.has_start = bool(self._starts)
        self.states = self._of_cell + [self._started] * self.has_start

    def run(self, call: Call, tensors: Tensors, count: int) -> Any:
        """Returns the layer's outputs for a sequence that ends here, and then the next states.

        If its input lags, the call has an argument `begun`, which acts as a mask.
        """
        layer, arguments, started = call.operation, call.by_name, tensors.get(self._started)
        x, mask, constants, has_begun = fill(
            (call.first, *map(arguments.get, ("mask", "constants", "begun"))), tensors
        )
        current = {state: tensors[state] for state in self._of_cell}
        for index, (state, old) in enumerate(current.items()):
            if state in self._starts:
                first = fill(self._starts[state], tensors)
                if first is None:
                    first = tree.flatten(layer.get_initial_state(1))[index]
                has_started = tensors[self._started] > 0
                current[state] = select(has_started, old, ops.cast(first, state.dtype))
        valid = masked = obeyed_mask(layer, x, mask, arguments.get("initial_state"))
        if has_begun is not None and masked is None:
            # Its outputs mean nothing until then, and zeros are what every cell can give.
            layer, valid = view_of(layer, zero_output_for_mask=True), has_begun
        elif has_begun is not None:
            valid = ops.logical_and(masked, has_begun)
        if count == 1:
            valid_now = None if valid is None else drop_time(valid)
            y, new = step(layer, drop_time(x), [*current.values()], constants, valid_now)
            y = add_time(y) if layer.return_sequences else y
        else:
            y, new = _run_loop(layer, x, [*current.values()], constants, valid)
        flags = [] if started is None else [ops.maximum(started, 1)]
        if started is not None and masked is not None:
            begun = ops.maximum(started, _valid_so_far(valid, self._started.dtype))
            flags = [begun if count == 1 else begun[:, -1:]]
            if not shows_state(layer):  # The output is zero until the first valid frame.
                shown = begun if layer.return_sequences else flags[0]
                y = zero_masked(y, shown > 0)
        pass_mask(call, tensors, y)
        return y, new if layer.return_state else [], new, flags


def step(
    layer: Any, x: Tensor, states: list[Tensor], constants: Any, valid: Tensor | None = None
) -> tuple[Tensor, list[Tensor]]:
    """Returns the output and the new states for one frame, which is masked where not `valid`."""
    view = without_dropout(layer)
    cell: Any = functools.partial(view.cell, training=False)
    if constants is not None:
        cell = nested.step_of(view, False, constants)
    y, new_states = cell(x, nest_states(layer, states))
    new_states = tree.flatten(new_states)
    if valid is None:
        return y, new_states
    kept = [select(valid, new, old) for new, old in zip(new_states, states, strict=True)]
    if layer.zero_output_for_mask:
        return zero_masked(y, valid), kept
    if shows_state(layer):
        cell_index = layer.repeated_cell if repeats_state(layer) else -1
        repeated = tree.flatten(nest_states(layer, states)[cell_index])[0]
        return select(valid, y, repeated if len(cells_of(layer)) > 1 else states[0]), kept
    return kept[_output_state(layer, y, new_states)], kept


def repeats_state(layer: Any) -> bool:
    """Returns whether its output at a masked step is a state, as it was up to Keras 2.2.4."""
    return type(layer) in REPEATING_STATE.values() and not layer.zero_output_for_mask


def shows_state(layer: Any) -> bool:
    """Returns whether its output at a masked step is a state, as that of Keras's on JAX is too."""
    if repeats_state(layer):
        return True
    options = Options(zero_output_for_mask=layer.zero_output_for_mask)
    is_stock = not (getattr(layer, "fix_masks", False) or layer.unroll)
    return is_stock and framework.current().stock_padding(options) == "state"


def has_known_loop(layer: Any) -> bool:
    """Returns whether the layer does nothing but run its cell at each step."""
    return has_stock(layer, "call", "inner_loop") or repeats_state(layer)


def _run_loop(
    layer: Any, x: Tensor, states: list[Tensor], constants: Any, mask: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """Returns the output and the last states for several frames, from the layer's own loop."""
    view = view_of(without_dropout(layer), stateful=False, return_state=True)
    if backend.is_float_dtype(x.dtype):
        x = ops.cast(x, layer.compute_dtype)
    extra = {} if constants is None else {"constants": constants}
    start = nest_states(layer, states)
    given, is_stock = mask, not (hasattr(layer, "fix_masks") or layer.unroll)
    if mask is not None and is_stock and backend.backend() == "jax" and states[0].ndim > 2:
        # Keras's loop there spreads a mask over one more axis, and a state may have several.
        given = mask[(..., *[None] * (len(states[0].shape) - 1))]
    y, *final = view.call(x, initial_state=start, mask=given, training=False, **extra)
    final = tree.flatten(final)
    if mask is None or layer.zero_output_for_mask or shows_state(layer):
        return y, final
    # The loop knows no output from before the chunk, which its first masked frames must repeat.
    index = _output_state(layer, *step(layer, x[:, 0], states, constants))
    if not layer.return_sequences:
        return final[index], final
    return select(_valid_so_far(mask, "float32") > 0, y, add_time(states[index])), final


def _output_state(layer: Any, y: Tensor, new_states: list[Tensor]) -> int:
    """Returns the index of the state that the cell also returned as its output."""
    for index, state in enumerate(new_states):
        if state is y:
            return index
    raise ValueError(
        f"Cannot stream {label(layer)}: at a masked step it repeats its last output, which "
        "is none of its cell's states. Pass zero_output_for_mask=True, or drop the mask."
    )


def _valid_so_far(mask: Tensor, dtype: str) -> Tensor:
    """Returns 1 from a row's first valid frame on, and 0 before it."""
    valid = ops.cast(mask, dtype)
    return valid if mask.shape[1] == 1 else ops.minimum(ops.cumsum(valid, axis=1), 1)


def pass_mask(call: Call, tensors: Tensors, y: Tensor) -> None:
    """Attaches to `y` the mask that calling the layer would have."""
    layer, x = call.operation, tensors[call.first]
    mask = first_mask([fill(call.by_name.get("mask"), tensors), internals.get_keras_mask(x)])
    if mask is not None and layer.supports_masking:
        mask = tree.flatten(layer.compute_mask(x, mask))[0]
        is_adopted = mask is not None and mask_guard.is_adopted(layer)
        internals.set_keras_mask(y, mask_guard.mark(mask) if is_adopted else mask)


def obeyed_mask(layer: Any, sequences: Tensor, mask: Any, initial_state: Any) -> Tensor | None:
    """Returns the (B, T) mask that the layer would apply, if any."""
    return pad_and_mask(sequences, mask)[1] if obeys_mask(layer, mask, initial_state) else None


def obeys_mask(layer: Any, mask: Any, initial_state: Any) -> bool:
    """Returns whether a mask counts. Beside a state, stock layers overlook an attached one."""
    if initial_state is None or first_mask(mask) is not None:
        return True
    return any(getattr(one, "fix_masks", False) for one in all_layers(layer))


def nest_states(layer: Any, states: list[Tensor]) -> Any:
    """Nests a flat list of states as the layer's cell or stack of cells takes them."""
    sizes = list(layer.state_size)  # A ConvLSTM has one size for its two states.
    return tree.pack_sequence_as(sizes, states) if any(map(tree.is_nested, sizes)) else states
