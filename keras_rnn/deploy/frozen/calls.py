"""Traces a call of the graph with the masks that Keras would attach, and makes stages of it."""

import contextlib
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import keras
from keras import ops, tree

from keras_rnn.backends import framework, internals
from keras_rnn.backends.recurrence import Tensor
from keras_rnn.backends.tracing import Spec
from keras_rnn.compiler.refusal import NotCompiled, Reason
from keras_rnn.deploy.frozen.builder import Array, Builder, as_refusal, stage_of, traced
from keras_rnn.deploy.plan import frames
from keras_rnn.deploy.plan.actions import Action, Role
from keras_rnn.deploy.plan.recurrent import has_known_loop, pass_mask
from keras_rnn.layers import mask_guard
from keras_rnn.layers.graph import Call, Graph, ModelValue
from keras_rnn.layers.views import view_of, without_dropout
from keras_rnn.runtime.file import Fit

# TensorFlow traces a sequence of unknown length. The others are traced at several known ones.
HAS_OPEN_LENGTHS = keras.backend.backend() == "tensorflow"
if HAS_OPEN_LENGTHS:
    from keras_rnn.deploy.frozen.hidden_sizes import require_none
    from keras_rnn.deploy.frozen.unfolding import Unfolding
else:
    from keras_rnn.deploy.frozen.lengths import require_none
    from keras_rnn.deploy.frozen.term_unfolding import Unfolding  # type: ignore[assignment]

_SOME_LENGTHS = 12, 192  # PyTorch traces each step of a loop, but strides may need more steps.
# Each mask is described by its spec, and by whether it is marked.
Masks = dict[ModelValue, tuple[Spec, bool] | None]


class TracedCall:
    """Runs an action on tensors that stand for the `arrays`, their masks, and then its states."""

    def __init__(self, action: Action, arrays: dict[ModelValue, Array]) -> None:
        self._action, self._arrays = action, arrays
        self._masks = [one.mask for one in arrays.values() if one.mask]
        self._sources = [*arrays.values(), *self._masks]
        # Each output's mask is marked or not, and is a source or has a number among the results.
        self._found: list[tuple[bool, Array | int | None]] = []
        for layer in action.call.layers:
            if isinstance(layer, keras.layers.RNN) and not action.states:
                vars(layer).update(unroll=True)  # A stage cannot hold a loop within its step.

    def in_one_stage(self, builder: Builder) -> list[Array]:
        """Adds a stage that runs the call on one frame of each sequence at a time."""
        sources, states = self._sources, self._action.states
        only_last = [role is Role.LATEST for role in self._action.roles]

        def step(*given: Tensor) -> list[Tensor]:
            pairs = zip(given, sources, strict=False)
            inputs = [ops.expand_dims(x, 1) if one.has_time else x for x, one in pairs]
            results = self._run(*inputs, *given[len(sources) :])
            # The states have no time axis, and neither has what sums up the sequence so far.
            timed = range(len(results) - len(states) if any(x.has_time for x in sources) else 0)
            return [
                y[:, 0] if i in timed and not any(only_last[i : i + 1]) else y
                for i, y in enumerate(results)
            ]

        specs = [Spec(state.shape, state.dtype) for state in states]
        reads = [one.read() for one in sources]
        return self._with_masks(builder.add(step, reads, states=specs, only_last=only_last))

    @as_refusal()
    def unfolded(self, builder: Builder) -> list[Array]:
        """Adds the stages of the call's operations."""
        return self._with_masks(Unfolding(builder, self._run, self._sources).results)

    @as_refusal()
    def require_no_hidden_sizes(self, *other_lengths: int) -> None:
        require_none(self._run, self._sources, *other_lengths)

    def _run(self, *tensors: Tensor) -> list[Tensor]:
        """Returns the outputs, then the masks that are new, and then the next states."""
        call, arrays = self._action.call, self._arrays
        attached: dict[int, tuple[Tensor, Array]] = {}  # Holding a mask keeps its id taken.
        pending = zip(tensors[len(arrays) :], self._masks, strict=False)
        for x, one in zip(tensors, arrays.values(), strict=False):
            if one.mask:
                mask, source = next(pending)
                mask = mask_guard.mark(mask) if one.is_mask_marked else mask
                internals.set_keras_mask(x, mask)
                attached[id(mask)] = mask, source
        known = dict(zip(arrays, tensors, strict=False))
        known.update(zip(self._action.states, tensors[len(self._sources) :], strict=True))
        with mask_guard.assuming_the_same_steps():  # A stage compares the lengths that it reads.
            results = tree.flatten(self._action.run(call, known, 1))
        if any(framework.current().is_ragged(y) or hasattr(y, "dense_shape") for y in results):
            raise NotCompiled("it gives a sparse or a ragged tensor")
        count = len(results) - len(self._action.states)
        results, next_states, self._found = results[:count], results[count:], []
        for mask in list(map(internals.get_keras_mask, results)):
            is_new = mask is not None and id(mask) not in attached
            origin = None if mask is None else len(results) if is_new else attached[id(mask)][1]
            self._found.append((mask_guard.is_marked(mask), origin))
            results += [mask] * is_new
        return results + next_states

    def _with_masks(self, made: list[Array]) -> list[Array]:
        """Returns the outputs among a stage's results, with the masks of the latest trace."""
        return [
            replace(y, mask=made[mask] if isinstance(mask, int) else mask, is_mask_marked=is_marked)
            for y, (is_marked, mask) in zip(made, self._found, strict=False)
        ]


def require_per_step(
    call: Call, sequences: Collection[ModelValue], masks: Masks | None, open_size: int | None
) -> None:
    """Raises NotCompiled unless the call unfolds into stages that each see one step at a time.

    `masks` is what `attached_masks` found, or None for an operation, which cannot see masks.
    """
    if masks is not None and not masks.keys() >= set(call.inputs):
        raise NotCompiled("a layer before it cannot be traced on a whole sequence")
    arrays = {}

    def array(shape: Any, dtype: str, has_time: bool) -> Array:
        frame: Any = tuple(size or open_size for size in shape[1 + has_time :])
        if None in frame:
            raise NotCompiled("the shape of its frames is not known")
        return Array(-1, frame, dtype, has_time)

    for x in call.inputs:
        arrays[x] = array(x.shape, x.dtype, x in sequences)
        if mask := (masks or {}).get(x):
            attached = array(*mask[0], x in sequences)
            arrays[x] = replace(arrays[x], mask=attached, is_mask_marked=mask[1])
    builder, on_view = Builder(), TracedCall(Action(_on_view(call)), arrays)
    results = on_view.unfolded(builder)
    has_states = any(draft.step.states for draft in builder.drafts)
    fits = {window.fit for draft in builder.drafts for window in draft.windows}
    if has_states or fits - {Fit.EXACT} or not all(y.has_time for y in results):
        raise NotCompiled("it looks at other steps, or at the position", Reason.MIXES_ROWS)
    on_view.require_no_hidden_sizes(1)


def is_constant(call: Call) -> bool:
    """Returns whether a call gives the same results for any numbers in sequences of two lengths."""
    found = []
    for length in _SOME_LENGTHS:
        frames = {x: tuple(size or length for size in x.shape[1:]) for x in call.inputs}
        arrays = {x: Array(-1, frame, x.dtype) for x, frame in frames.items()}
        try:
            TracedCall(Action(_on_view(call)), arrays).in_one_stage(builder := Builder())
        except NotCompiled:
            return False
        stage = stage_of(builder.drafts[0], range(len(call.outputs)))
        found.append((stage.windows, stage.program, [x.tobytes() for x in stage.arrays]))
    return not found[0][0] and found[0] == found[1]


def attached_masks(graph: Graph) -> Masks:
    """Traces a model to find the mask that each value carries, which its graph does not show."""
    masks: Masks = {}

    def run(*inputs: Tensor) -> list[Tensor]:
        tensors = dict(zip(graph.inputs, inputs, strict=True))
        for call in graph.calls:
            for x in call.inputs:
                mask = internals.get_keras_mask(tensors[x])
                masks[x] = None if mask is None else (Spec.of(mask), mask_guard.is_marked(mask))
            if isinstance(call.operation, keras.layers.RNN) and has_known_loop(call.operation):
                # Its loop is slow to trace, and has no say in the mask.
                results = [_zeros(y, tensors[call.first]) for y in call.outputs]
                pass_mask(call, tensors, results[0])
            else:
                on_view = _on_view(call)
                # Keras's loop on PyTorch goes through the rows, of which a trace has a million.
                # Unrolled, it fails on a mask if it goes backwards, which changes no mask.
                for layer in on_view.layers if keras.backend.backend() == "torch" else []:
                    if isinstance(layer, keras.layers.RNN):
                        vars(layer).update(unroll=True, go_backwards=False)
                results = tree.flatten(frames.as_it_is(on_view, tensors, 1))
            tensors.update(zip(call.outputs, results, strict=True))
        return []

    for length in [None] if HAS_OPEN_LENGTHS else _SOME_LENGTHS:
        shapes = [(x.shape[0], *(size or length for size in x.shape[1:])) for x in graph.inputs]
        # If a call fails, the masks before it are known all the same.
        with keras.StatelessScope(), contextlib.suppress(Exception):
            traced(run, list(map(Spec, shapes, (x.dtype for x in graph.inputs))))
        if all(x in masks for call in graph.calls for x in call.inputs):
            break
    return masks


def _zeros(y: ModelValue, x: Tensor) -> Tensor:
    """Returns a stand-in for a result, whose open sizes are those of `x`."""
    return ops.zeros([size or ops.shape(x)[axis] for axis, size in enumerate(y.shape)], y.dtype)


def _on_view(call: Call) -> Call:
    """Returns the call on a view of its layer, since tracing leaves losses and masks in layers."""
    if not call.layers:
        return call
    return replace(call, operation=view_of(without_dropout(call.operation)))
