"""The stages of a recurrent layer: its loop over a whole sequence, or its cell in a stream."""

import itertools
from dataclasses import replace
from typing import Any

import tensorflow as tf
from keras import layers, ops, tree

from keras_rnn.backends import internals
from keras_rnn.backends.recurrence import Tensor
from keras_rnn.deploy.frozen.builder import ONCE, Array, Builder, Draft
from keras_rnn.deploy.frozen.steps import REVERSED
from keras_rnn.deploy.stream import stages
from keras_rnn.layers import mask_guard
from keras_rnn.layers.graph import Call, Value, fill, label, values_in
from keras_rnn.layers.walk import has_stock
from keras_rnn.layers.wrappers import MERGES
from keras_rnn.runtime.file import Loop


def runs_its_cells(layer: Any) -> bool:
    """Whether it is a recurrent layer, and has no time loop of a user's own."""
    if isinstance(layer, layers.Bidirectional):
        halves = layer.forward_layer, layer.backward_layer
        return has_stock(layer, "call") and all(map(runs_its_cells, halves))
    return isinstance(layer, layers.RNN) and stages.has_known_loop(layer)


def given_mask(call: Call, arrays: dict[Value, Array]) -> Array | None:
    """The call's `mask` argument, which goes before one that is attached to its input."""
    given = tree.flatten(call.by_name.get("mask"))[0]
    return arrays[given] if isinstance(given, Value) else None


class Recurrent:
    """For one call. `arrays` holds its inputs."""

    def __init__(self, builder: Builder, call: Call, arrays: dict[Value, Array]) -> None:
        self._builder, self._call, self._arrays = builder, call, arrays
        self._layer, self._label = call.operation, label(call.operation)
        self._mask = given_mask(call, arrays) or arrays[call.first].mask

    def in_stream(self, state_inputs: list[Value]) -> tuple[Draft, list[Array]]:
        """The step of a streaming model, which has the states and obeys the mask by itself."""
        call, layer = self._call, self._layer
        stage, x = stages.recurrent(call, 1, state_inputs), self._arrays[call.first]
        values = [value for value in call.inputs if value not in state_inputs]
        sources = [*(self._arrays[value] for value in values), *([x.mask] if x.mask else [])]

        def step(*given: Tensor) -> list[Tensor]:
            pairs = zip(given, sources, strict=False)
            tensors = [tensor[:, None] if one.has_time else tensor for tensor, one in pairs]
            known = dict(zip(values, tensors, strict=False))
            known |= zip(stage.states, given[len(sources) :], strict=True)
            internals.set_keras_mask(known[call.first], tensors[-1] if x.mask else None)
            y, *others = tree.flatten(stage.run(known))
            return [y[:, 0] if layer.return_sequences else y, *others]

        draft = self._builder.add(
            self._label,
            step,
            [one.read() for one in sources],
            x.clock(),
            states=[tf.TensorSpec(state.shape, state.dtype) for state in stage.states],
            only_last=[role is stages.Role.LATEST for role in stage.roles],
        )
        return draft, [self._as_output(draft.results[0]), *draft.results[1:]]

    def over_sequence(self) -> list[Array]:
        layer, given = self._layer, self._call.by_name.get("initial_state")
        given = [] if given is None else tree.flatten(given)
        is_obeyed = given_mask(self._call, self._arrays) or stages.obeys_attached_mask(layer)
        mask = self._mask if is_obeyed or not given else None
        if isinstance(layer, layers.Bidirectional):
            forward, states = self._loop(layer.forward_layer, mask, given[: len(given) // 2])
            backward, others = self._loop(layer.backward_layer, mask, given[len(given) // 2 :])
            outputs = [y.autocast(layer) for y in self._merged(forward, backward)]
            states += others
        else:
            outputs, states = self._loop(layer, mask, given)
        return [*map(self._as_output, outputs), *(states if layer.return_state else [])]

    def _merged(self, forward: list[Array], backward: list[Array]) -> list[Array]:
        mode, count = self._layer.merge_mode, len(forward)

        def merge(*both: Tensor) -> list[Tensor]:
            return list(both if mode is None else map(MERGES[mode], both[:count], both[count:]))

        reads = [y.read() for y in forward]
        reads += [y.read(**REVERSED) if y.has_time else y.read() for y in backward]
        clock = forward[0].clock() if forward[0].has_time else ONCE
        return self._builder.add(self._label, merge, reads, clock).results

    def _loop(
        self, layer: Any, mask: Array | None, given: list[Any]
    ) -> tuple[list[Array], list[Array]]:
        """The outputs of one direction, in the order of its steps, and its final states."""
        sequences, constants = map(self._call.by_name.get, ("sequences", "constants"))
        xs = [self._arrays[x].as_sequence() for x in values_in(sequences)]

        def start(x: Tensor, *known: Tensor) -> list[Tensor]:
            states = fill(given, dict(zip(values_in(given), known, strict=True)))
            states = tree.flatten(states or layer.get_initial_state(ops.shape(x)[0]))
            return [ops.cast(state, layer.compute_dtype) for state in states]

        def whole(structure: Any) -> list[Any]:
            return [self._arrays[x].as_whole().read() for x in values_in(structure)]

        starts = self._builder.add(self._label, start, [xs[0].read(), *whole(given)], ONCE).results
        masks = [mask.as_sequence().read()] if mask else []
        # The engine's loop knows only today's rule for masked steps. The step applies an older one.
        step_masks, loop_masks = (masks, []) if stages.repeats_state(layer) else ([], masks)

        def step(*tensors: Tensor) -> list[Tensor]:
            frames = [
                ops.cast(x, layer.compute_dtype) if x.dtype.is_floating else x
                for x in tensors[: len(xs)]
            ]
            known = dict(zip(values_in(constants), tensors[len(xs) :], strict=False))
            x, states = tree.pack_sequence_as(sequences, frames), list(tensors[-len(starts) :])
            results = stages.step_cell(layer, x, states, fill(constants, known))
            if step_masks:
                results = stages.masked_step(layer, tensors[-len(starts) - 1], *results, states)
            return tree.flatten(results)

        results = self._builder.add(
            self._label,
            step,
            [*(x.read() for x in xs), *whole(constants), *step_masks],
            xs[0].clock(),
            states=[state.read().spec for state in starts],
            only_last=itertools.repeat(not layer.return_sequences),
            loop=Loop(True, layer.go_backwards, layer.zero_output_for_mask),
            loop_reads=[*(x.read() for x in starts), *loop_masks],
        ).results
        outputs = [replace(y, has_time=layer.return_sequences) for y in results[: -len(starts)]]
        return outputs, results[-len(starts) :]

    def _as_output(self, y: Array) -> Array:
        """With the mask that calling the layer would attach."""
        layer, y = self._layer, replace(y, has_time=self._layer.return_sequences)
        if not (self._mask and layer.supports_masking and layer.return_sequences):
            return y
        is_marked = getattr(layer, "fix_masks", False) or mask_guard.is_adopted(layer)
        return replace(y, mask=self._mask.as_sequence(), is_mask_marked=is_marked)
