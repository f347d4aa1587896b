"""Gives each call of a model its stages, for whole sequences or for a stream."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tensorflow as tf
from keras import layers, tree

from keras_rnn.backends import internals
from keras_rnn.backends.recurrence import Tensor
from keras_rnn.compiler.refusal import NotCompiled
from keras_rnn.deploy.frozen import hidden_sizes
from keras_rnn.deploy.frozen.along_time import AlongTime
from keras_rnn.deploy.frozen.builder import ONCE, Array, Builder, Draft, as_refusal
from keras_rnn.deploy.frozen.recurrent import Recurrent, given_mask, runs_its_cells
from keras_rnn.deploy.frozen.steps import Steps
from keras_rnn.deploy.frozen.timeline import needs_length
from keras_rnn.deploy.frozen.unfolding import Unfolding
from keras_rnn.deploy.stream import causality, stages
from keras_rnn.deploy.stream.plan import FramePlan
from keras_rnn.layers import mask_guard
from keras_rnn.layers.graph import Call, Graph, Value, label, values_in
from keras_rnn.runtime import file
from keras_rnn.runtime.file import Port

Function = Callable[..., list[Tensor]]

# In a refusal of a call that was traced with time for the batch, and an unknown length.
_SIGNS_OF_TIME = "batch", "steps", "While", "TensorList", "shape", "tracing it raises"
_WIDENED = {"float16": "float32", "bfloat16": "float32", "uint32": "int64", "uint64": "int64"}


class Pipeline:
    """With a `plan`, for a stream. Raises a ValueError that names the layer that is in the way."""

    def __init__(self, graph: Graph, names: list[list[str]], plan: FramePlan | None) -> None:
        self._graph, self._plan, self._builder = graph, plan, Builder()
        self._arrays: dict[Value, Array] = {}
        self._holders: dict[Value, tuple[Draft, int]] = {}  # of each state, and its number there
        inputs, outputs = (plan.inputs, plan.outputs) if plan else (graph.inputs, graph.outputs)
        for x, name in zip(inputs, names[0], strict=False):
            self._add_input(x, name)
        for index, call in enumerate(graph.calls):
            try:
                results = self._results(call, plan.stages[index] if plan else None)
            except NotCompiled as cause:
                raise ValueError(f"Cannot freeze {label(call.operation)}: {cause}.") from None
            for y, array in zip(call.outputs, results, strict=True):
                self._arrays[y] = replace(array, length=y.shape[1]) if array.has_time else array
        output_ports = [
            _port(name, self._exact(y, name)) for y, name in zip(outputs, names[1], strict=False)
        ]
        states = []
        for state, name in zip(plan.states if plan else [], names[0][len(inputs) :], strict=False):
            draft, number = self._holders[state]
            states.append((draft, _port(name, Array(0, state.shape[1:], state.dtype), number)))
        self.written = self._builder.finish(plan.period if plan else 1, output_ports, states)
        self.is_float64, self.has_half = self._builder.is_float64, self._builder.has_half

    def _exact(self, output: Value, name: str) -> Array:
        """Within the model a large integer may be rounded where that does no harm, but not here."""
        y = self._arrays[output]
        if "int" not in y.dtype:
            return y
        steps, clock = Steps(self._builder, f"'{name}'"), y.clock() if y.has_time else ONCE
        return replace(
            y, value=steps.add(tf.identity, [y.read()], clock, has_exact_outputs=True).value
        )

    def _add_input(self, x: Value, name: str) -> None:
        has_time = self._plan.has_time(x) if self._plan else x in self._graph.inputs_with_steps()
        array = Array(
            0, x.shape[1 + has_time :], x.dtype, has_time, x.shape[1] if has_time else None
        )
        if None in array.frame or x.dtype == "string":
            raise ValueError(
                f"Cannot freeze a model whose input '{name}' is {x.dtype} of shape {x.shape}. It "
                "must hold numbers, and only the batch size and the number of steps may be None."
            )
        users = [call.operation for call in self._graph.calls if x in call.inputs]
        users = [one.layer if isinstance(one, layers.TimeDistributed) else one for one in users]
        vocabularies = [one.input_dim for one in users if type(one) is layers.Embedding]
        is_wide = x.dtype in ("int32", "int64", "uint32", "uint64")
        port = _port(name, array, min(vocabularies, default=file.ANY_INTEGER * is_wide))
        self._arrays[x] = replace(array, value=self._builder.add_input(port))

    def _results(self, call: Call, planned: stages.Stage | None) -> list[Array]:
        operation, kind = call.operation, type(call.operation)
        if call.by_name.get("training"):
            raise NotCompiled("it is called with training=True. Leave that argument out")
        if planned and isinstance(operation, layers.RNN) and planned.states:
            recurrent = Recurrent(self._builder, call, self._arrays)
            draft, results = recurrent.in_stream(self._graph.state_inputs())
            self._holders |= {state: (draft, i) for i, state in enumerate(planned.states)}
            return results
        if not planned and runs_its_cells(operation):
            return Recurrent(self._builder, call, self._arrays).over_sequence()
        arrays = {x: self._arrays[x] for x in call.inputs}
        x, y = arrays[call.first], call.outputs[0]
        if kind is layers.RepeatVector and (
            not planned or planned.roles[0] is stages.Role.SEQUENCE
        ):
            frames = [one.clock() for one in self._arrays.values() if one.has_time]
            clock = frames[0] if planned else x.clock(0, operation.n)
            x = x.as_whole()
            draft = self._builder.add(label(operation), lambda x: [x], [x.read()], clock)
            return [replace(draft.results[0], has_time=True).autocast(operation)]
        is_flatten = kind is layers.Flatten and operation.data_format == "channels_last"
        if is_flatten or kind is layers.Reshape or causality.reshaping_rate(call):
            has_time = x.has_time and (len(y.shape) > 2 or y.shape[1] is None or bool(planned))
            if None not in y.shape[1 + has_time :]:
                return [Array(x.value, y.shape[1 + has_time :], y.dtype, has_time)]

        if any(one.has_time and one.length != 1 for one in arrays.values()) and not planned:
            # Such a sequence is broadcast over the others' steps.
            arrays = {v: one.as_whole() if one.length == 1 else one for v, one in arrays.items()}
        sequences = [value for value, one in arrays.items() if one.has_time]
        if not sequences:
            return self._traced(call, arrays, _run(call), time_axis=None)
        if causality.is_distributed(operation):
            arrays = {value: one.as_sequence() for value, one in arrays.items()}
            return self._traced(call, arrays, stages.distributed(call, 1).run, time_axis=1)
        if kind is layers.CategoryEncoding and operation.output_mode == "one_hot" and not x.frame:
            # It asks whether the last axis has a size of 1, and so must not find time there.
            return self._traced(call, arrays, lambda t: operation(t[call.first][..., None]), 1)
        if causality.is_per_step(call, sequences):
            return self._traced(call, arrays, _run(call), time_axis=1)
        if x.has_time and len(values_in(call.by_name | {"mask": None})) == 1:
            history = None if not planned else sum(state.shape[1] for state in planned.states)
            along = AlongTime(self._builder, call, x, history)
            if result := along.result(given_mask(call, self._arrays) or x.mask):
                if planned and along.holder:
                    self._holders[planned.states[0]] = along.holder, 0
                return [result.autocast(operation)]
        return self._unknown(call, arrays)

    def _unknown(self, call: Call, arrays: dict[Value, Array]) -> list[Array]:
        """The compiler refuses what mixes rows, so with time for the batch it proves per-step."""
        if all(one.has_time for one in arrays.values()):
            with contextlib.suppress(NotCompiled):
                return self._traced(call, arrays, _run(call), time_axis=0)
        if any(one.has_time and one.length is None for one in arrays.values()):
            known = {value: one.as_whole() for value, one in arrays.items() if one.length}
            try:
                return self._unfolded(call, arrays | known)
            except NotCompiled as cause:
                if not any(sign in str(cause) for sign in _SIGNS_OF_TIME):
                    raise
            raise NotCompiled(
                f"{needs_length()}. Give the model's Input a fixed length. Or, if it only combines "
                "layers and keras.ops, let the model see them: y = layer.call(x)"
            )
        lengths = {one.length for one in arrays.values()}
        wholes = {value: one.as_whole() for value, one in arrays.items()}
        try:
            results = self._traced(call, wholes, _run(call), time_axis=None)
        except NotCompiled:  # as when the whole sequence is too large for one step
            with contextlib.suppress(NotCompiled):
                return self._unfolded(call, arrays)
            raise
        return [y.as_sequence() if y.frame and y.frame[0] in lengths else y for y in results]

    def _unfolded(self, call: Call, arrays: dict[Value, Array]) -> list[Array]:
        def stages_of(function: Function, sources: list[Array]) -> list[Array]:
            with as_refusal():
                hidden_sizes.require_none(function, sources)
                return Unfolding(self._builder, label(call.operation), function, sources).results

        return self._with_masks(call, arrays, _run(call), stages_of)

    def _traced(
        self, call: Call, arrays: dict[Value, Array], run: Callable[..., Any], time_axis: int | None
    ) -> list[Array]:
        """One stage that runs the call itself.

        It is traced on one step of all rows (`time_axis` 1), all steps of one row (0), or all.
        """

        def stages_of(function: Function, sources: list[Array]) -> list[Array]:
            def step(*given: Tensor) -> list[Tensor]:
                pairs = zip(given, sources, strict=True)
                results = function(
                    *(tf.expand_dims(x, time_axis) if one.has_time else x for x, one in pairs)
                )
                if time_axis == 0 and any(y.shape[:2].as_list() != [1, None] for y in results):
                    raise NotCompiled("its results have no steps")
                return results if time_axis is None else [tf.squeeze(y, time_axis) for y in results]

            clock = next((one.clock() for one in sources if one.has_time), ONCE)
            reads = [one.read() for one in sources]
            # With time for the batch, one sequence's length stands for that of all others.
            reads_length = time_axis == 0 and hidden_sizes.require_none(function, sources)
            compares = reads_length and len(arrays) > 1
            draft = self._builder.add(
                label(call.operation), step, reads, clock, compares_lengths=compares
            )
            return [replace(y, has_time=time_axis is not None) for y in draft.results]

        return self._with_masks(call, arrays, run, stages_of)

    def _with_masks(
        self,
        call: Call,
        arrays: dict[Value, Array],
        run: Callable[..., Any],
        stages_of: Callable[[Function, list[Array]], list[Array]],
    ) -> list[Array]:
        """The results of the call, with masks attached before and after as Keras would."""
        for layer in call.layers:
            if isinstance(layer, layers.RNN):
                vars(layer).update(unroll=True)
        masks = [one.mask for one in arrays.values() if one.mask]
        sources = [*arrays.values(), *masks]
        # For each result, whether its mask is marked, and which source or further result it is.
        found: list[tuple[bool, Array | int | None]] = []

        def function(*tensors: Tensor) -> list[Tensor]:
            attached: dict[Any, Array | int] = {}
            pending = zip(tensors[len(arrays) :], masks, strict=True)
            for x, one in zip(tensors, arrays.values(), strict=False):
                if one.mask:
                    mask, source = next(pending)
                    mask = mask_guard.mark(mask) if one.is_mask_marked else mask
                    internals.set_keras_mask(x, mask)
                    attached[mask.ref()] = source
            found.clear()  # of an earlier trace
            results = tree.flatten(run(dict(zip(arrays, tensors, strict=False))))
            if not all(isinstance(y, tf.Tensor) for y in results):
                raise NotCompiled("it gives a sparse or a ragged tensor")
            for mask in list(map(internals.get_keras_mask, results)):
                is_new = mask is not None and mask.ref() not in attached
                origin = None if mask is None else attached.get(mask.ref(), len(results))
                found.append((mask_guard.is_marked(mask), origin))
                results += [mask] * is_new
            return results

        made = stages_of(function, sources)
        return [
            replace(y, mask=made[mask] if isinstance(mask, int) else mask, is_mask_marked=is_marked)
            for y, (is_marked, mask) in zip(made, found, strict=False)
        ]


def _run(call: Call) -> Callable[..., Any]:
    return stages.as_it_is(call, stages.Role.FIXED).run


def _port(name: str, array: Array, detail: int = 0) -> Port:
    dtype = array.dtype if array.dtype in file.DTYPES else _WIDENED.get(array.dtype, "int32")
    return Port(name, file.DTYPES.index(dtype), array.has_time, [*array.frame], array.value, detail)
