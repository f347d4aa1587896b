"""Writes the stages of a recurrent layer over a whole sequence, which the engine loops over."""

import itertools
import math
from dataclasses import replace
from typing import Any

from keras import backend, layers, ops, tree

from keras_rnn.backends.recurrence import Tensor
from keras_rnn.compiler import functions
from keras_rnn.compiler.primitives import cast
from keras_rnn.compiler.refusal import NotCompiled
from keras_rnn.deploy.frozen.builder import ONCE, Array, Builder
from keras_rnn.deploy.plan import recurrent
from keras_rnn.layers import mask_guard
from keras_rnn.layers.graph import Call, ModelValue, fill, values_in
from keras_rnn.layers.walk import cells_of, has_stock, is_custom
from keras_rnn.layers.wrappers import MERGES
from keras_rnn.runtime.file import Anchor, Fit, LoopFlags

_REVERSED: dict[str, Any] = {"stride": -1, "start": -1, "anchor": Anchor.END, "fit": Fit.INSIDE}


def runs_its_cells(layer: Any) -> bool:
    """Returns whether it is a recurrent layer, and has no time loop of a user's own."""
    if isinstance(layer, layers.Bidirectional):
        halves = layer.forward_layer, layer.backward_layer
        return has_stock(layer, "call") and all(map(runs_its_cells, halves))
    return isinstance(layer, layers.RNN) and recurrent.has_known_loop(layer)


def mask_of(call: Call, arrays: dict[ModelValue, Array]) -> Array | None:
    """Returns the call's `mask` argument, or else the mask that is attached to its input."""
    given = tree.flatten(call.by_name.get("mask"))[0]
    return arrays[given] if isinstance(given, ModelValue) else arrays[call.first].mask


def of_steps(builder: Builder, mask: Array | None) -> Array | None:
    """Returns one value for each step, of a mask that may have one for each place of a frame."""
    if mask is None or math.prod((mask := mask.as_sequence()).frame) == 1:
        return mask
    axes = range(1, len(mask.frame) + 1)
    y = builder.write(lambda x: functions.reduce("any", cast(x, "bool"), axes), [mask.read()])
    return replace(y, frame=(), length=mask.length)


def as_output(layer: Any, y: Array, mask: Array | None) -> Array:
    """Gives a result the mask that calling the layer would attach."""
    if not (mask and layer.supports_masking and layer.return_sequences):
        return replace(y, mask=None)
    is_marked = getattr(layer, "fix_masks", False) or mask_guard.is_adopted(layer)
    return replace(y, mask=mask.as_sequence(), is_mask_marked=is_marked)


class LoopWriter:
    """Writes the stages of one call, whose inputs are among the `arrays`."""

    def __init__(self, builder: Builder, call: Call, arrays: dict[ModelValue, Array]) -> None:
        self._builder, self._call, self._arrays = builder, call, arrays

    def results(self) -> list[Array]:
        layer, arguments = self._call.operation, self._call.by_name
        given = arguments.get("initial_state")
        mask = of_steps(self._builder, mask_of(self._call, self._arrays))
        obeyed = mask if recurrent.obeys_mask(layer, arguments.get("mask"), given) else None
        given = [] if given is None else tree.flatten(given)
        if isinstance(layer, layers.Bidirectional):
            forward, states = self._loop(layer.forward_layer, obeyed, given[: len(given) // 2])
            backward, others = self._loop(layer.backward_layer, obeyed, given[len(given) // 2 :])
            outputs = [y.autocast(layer) for y in self._merged(forward, backward)]
            states += others
        else:
            outputs, states = self._loop(layer, obeyed, given)
        return [as_output(layer, y, mask) for y in outputs] + (states if layer.return_state else [])

    def _merged(self, forward: list[Array], backward: list[Array]) -> list[Array]:
        mode, count = self._call.operation.merge_mode, len(forward)

        def merge(*both: Tensor) -> list[Tensor]:
            return list(both if mode is None else map(MERGES[mode], both[:count], both[count:]))

        reads = [y.read() for y in forward]
        reads += [y.read(**_REVERSED) if y.has_time else y.read() for y in backward]
        return self._builder.add(merge, reads)

    def _loop(
        self, layer: Any, mask: Array | None, given: list[Any]
    ) -> tuple[list[Array], list[Array]]:
        """Returns the outputs of one direction, in the order of its steps, and its final states."""
        sequences, constants = map(self._call.by_name.get, ("sequences", "constants"))
        xs = [self._arrays[x].as_sequence() for x in values_in(sequences)]
        if any(self._arrays[x].has_time and not x.shape[1] for x in values_in(constants)):
            raise NotCompiled(
                "its cell takes a whole sequence as a constant, which needs the number of steps. "
                "Give the model's Input a fixed length"
            )

        def start(x: Tensor, *known: Tensor) -> list[Tensor]:
            states = fill(given, dict(zip(values_in(given), known, strict=True)))
            states = tree.flatten(states or layer.get_initial_state(ops.shape(x)[0]))
            return [ops.cast(state, layer.compute_dtype) for state in states]

        def whole(structure: Any) -> list[Any]:
            return [self._arrays[x].as_whole().read() for x in values_in(structure)]

        starts = self._builder.add(start, [xs[0].read(), *whole(given)], ONCE)
        masks = [mask.as_sequence().read()] if mask else []
        # The engine's loop knows only our rule for masked steps. The step applies any other one.
        may_differ = given or recurrent.repeats_state(layer) or any(map(is_custom, cells_of(layer)))
        is_other = may_differ and recurrent.shows_state(layer)
        step_masks, loop_masks = (masks, []) if is_other else ([], masks)

        def step(*tensors: Tensor) -> list[Tensor]:
            frames = [
                ops.cast(x, layer.compute_dtype) if backend.is_float_dtype(x.dtype) else x
                for x in tensors[: len(xs)]
            ]
            known = dict(zip(values_in(constants), tensors[len(xs) :], strict=False))
            x, states = tree.pack_sequence_as(sequences, frames), list(tensors[-len(starts) :])
            valid = tensors[-len(starts) - 1] if step_masks else None
            return tree.flatten(recurrent.step(layer, x, states, fill(constants, known), valid))

        results = self._builder.add(
            step,
            [*(x.read() for x in xs), *whole(constants), *step_masks],
            states=[state.read().spec for state in starts],
            only_last=itertools.repeat(not layer.return_sequences),
            loop=LoopFlags(True, layer.go_backwards, layer.zero_output_for_mask),
            loop_reads=[*(x.read() for x in starts), *loop_masks],
        )
        return results[: -len(starts)], results[-len(starts) :]
