"""Gives each call of a model its stages, for whole sequences or for a stream."""

import contextlib
import functools
from dataclasses import replace
from typing import Any

from keras import layers, tree

from keras_rnn.compiler import functions
from keras_rnn.compiler.refusal import NotCompiled, Reason
from keras_rnn.deploy.frozen import recurrent, stages
from keras_rnn.deploy.frozen.builder import Array, Builder, needs_length
from keras_rnn.deploy.frozen.calls import TracedCall
from keras_rnn.deploy.plan import frames, per_step
from keras_rnn.deploy.plan.actions import Action, Role
from keras_rnn.deploy.plan.helpers import Peak, Slides
from keras_rnn.deploy.plan.planning import Plan
from keras_rnn.deploy.plan.sliding import sliding_of
from keras_rnn.layers.graph import Call, ModelValue, label
from keras_rnn.runtime import file
from keras_rnn.runtime.file import Port

# A call that fails for these reasons with an unknown length may well compile with a known one.
_NEED_LENGTH = Reason.LOOP, Reason.MIXES_ROWS, Reason.SHAPE, Reason.TRACING
# These reduce over time in one stage, without the casts that their operations would show.
_REDUCTIONS: dict[Any, str] = {
    **{name: name.lower() for name in ("Sum", "Mean", "Max", "Min", "Prod", "Any", "All")},
    **dict.fromkeys((layers.GlobalAveragePooling1D, layers.GlobalAveragePooling2D), "mean"),
    **dict.fromkeys((layers.GlobalMaxPooling1D, layers.GlobalMaxPooling2D, "Amax"), "max"),
    "Amin": "min",
}
_WIDENED = {"float16": "float32", "bfloat16": "float32", "uint32": "int64", "uint64": "int64"}


def pipeline_of(
    proof: per_step.Proof, names: list[list[str]], plan: Plan | None
) -> tuple[file.Pipeline, Builder]:
    """Returns the pipeline for whole sequences or, with a `plan`, that for streams."""
    writer, graph = PipelineWriter(proof, plan), proof.graph
    inputs, outputs = (plan.inputs, plan.results) if plan else (graph.inputs, graph.outputs)
    states = plan.states if plan else []
    input_names = dict(zip(inputs + states, names[0], strict=True))
    for x in inputs:
        writer.add_input(x, input_names[x])
    state_ports = {}
    for action in plan.actions if plan else map(Action, graph.calls):
        writer.add(action)
        for number, state in enumerate(action.states):  # Such an action has just one stage.
            port = port_of(input_names[state], Array(0, state.shape[1:], state.dtype), number)
            state_ports[state] = writer.builder.drafts[-1], port
    ports = [
        port_of(name, writer.exact(y, name)) for y, name in zip(outputs, names[1], strict=False)
    ]
    pipeline = writer.builder.finish(
        plan.period if plan else 1, ports, [state_ports[x] for x in states]
    )
    return pipeline._replace(delay=plan.delay if plan else 0), writer.builder


def refusing_pipeline(proof: per_step.Proof, names: list[list[str]], refusal: str) -> file.Pipeline:
    """Returns a pipeline that has only the ports of a model, whose outputs are sequences."""
    writer = PipelineWriter(proof, None)
    for x, name in zip(proof.graph.inputs, names[0], strict=True):
        writer.add_input(x, name)
    outputs = (Array(0, y.shape[2:], y.dtype, has_time=True) for y in proof.graph.outputs)
    return writer.builder.finish(1, [*map(port_of, names[1], outputs)], [])._replace(
        refusal=refusal
    )


class PipelineWriter:
    """Adds the stages of one action after another, for a stream if it has a `plan`."""

    def __init__(self, proof: per_step.Proof, plan: Plan | None) -> None:
        self._proof, self._plan, self._graph = proof, plan, proof.graph
        self.builder = Builder()
        self.arrays: dict[ModelValue, Array] = {}

    def add(self, action: Action) -> None:
        """Raises a ValueError that names the layer, if it cannot be frozen."""
        self.builder.label = label(action.call.operation)
        try:
            results = self._results(action)
        except NotCompiled as cause:
            raise ValueError(f"Cannot freeze {self.builder.label}: {cause}.") from None
        for y, array in zip(action.call.outputs, results, strict=True):
            self._keep(y, array)

    def _keep(self, value: ModelValue, array: Array) -> None:
        """Notes the array of a value, with its length. A stream has none, whatever the Input."""
        has_length = array.has_time and not self._plan
        self.arrays[value] = replace(array, length=value.shape[1] if has_length else None)

    def exact(self, output: ModelValue, name: str) -> Array:
        """Returns the array of an output, with a check that its integers were not rounded."""
        y = self.arrays[output]
        if "int" not in y.dtype:
            return y
        self.builder.label = f"'{name}'"
        return stages.copied(self.builder, y, has_exact_outputs=True)

    def add_input(self, x: ModelValue, name: str) -> None:
        has_time = self._plan.has_time(x) if self._plan else x in self._graph.inputs_with_steps()
        array = Array(0, x.shape[1 + has_time :], x.dtype, has_time)
        if None in array.frame or x.dtype == "string":
            raise ValueError(
                f"Cannot freeze a model whose input '{name}' is {x.dtype} of shape {x.shape}. It "
                "must hold numbers, and only the batch size and the number of steps may be None."
            )
        users = [call.unwrapped[0] for call in self._graph.calls if x in call.inputs]
        vocabularies = [one.input_dim for one in users if type(one) is layers.Embedding]
        is_wide = x.dtype in ("int32", "int64", "uint32", "uint64")
        port = port_of(name, array, min(vocabularies, default=file.ANY_INTEGER * is_wide))
        self._keep(x, replace(array, value=self.builder.add_input(port)))

    def _results(self, action: Action) -> list[Array]:
        """Adds the stages of a call. Without a plan, its action says only to run it as it is."""
        call, operation, kind = action.call, action.call.operation, type(action.call.operation)
        builder = self.builder
        if call.by_name.get("training"):
            raise NotCompiled("it is called with training=True. Leave that argument out")
        if not self._plan and recurrent.runs_its_cells(operation):
            return recurrent.LoopWriter(builder, call, self.arrays).results()
        arrays = {x: self.arrays[x] for x in call.inputs if x in self.arrays}
        x, y, mask = arrays[call.first], call.outputs[0], recurrent.mask_of(call, arrays)
        if isinstance(operation, Slides):  # Samples of a fixed number are one frame until here.
            x = x.as_sequence()
        if isinstance(operation, Peak):
            return [stages.peak(builder, x)]
        if self._proof.is_constant_start(call):
            firsts = {v: _first_step(builder, one) for v, one in arrays.items()}
            return TracedCall(Action(call), firsts).in_one_stage(builder)
        if action.states and not (action.sliding or call.layers):  # It counts the frames.
            return TracedCall(action, arrays).in_one_stage(builder)
        if action.states and not action.sliding:  # It is a recurrent layer in a stream.
            arrays[call.first] = replace(x, is_mask_marked=False)
            mask = recurrent.of_steps(builder, mask)
            output, *states = TracedCall(action, arrays).in_one_stage(builder)
            return [recurrent.as_output(operation, output, mask), *states]
        if kind is layers.RepeatVector and action.role is Role.SEQUENCE:
            clocks = [one.clock() for one in self.arrays.values() if one.has_time]
            clock = clocks[0] if self._plan else x.clock(0, operation.n)
            repeated = stages.copied(builder, x.as_whole(), clock)
            return [replace(repeated, has_time=True).autocast(operation)]
        is_flatten = kind is layers.Flatten and operation.data_format == "channels_last"
        if is_flatten or kind is layers.Reshape or per_step.reshaping_rate(call):
            has_time = x.has_time and (len(y.shape) > 2 or y.shape[1] is None or bool(self._plan))
            if None not in y.shape[1 + has_time :]:
                return [Array(x.value, y.shape[1 + has_time :], y.dtype, has_time)]
        if x.has_time and (sliding := action.sliding if self._plan else sliding_of(call)):
            history = sliding.before if action.states else 0
            return [stages.slid(builder, x, sliding, history).autocast(operation)]
        if x.has_time and (axes := _reduced_axes(call))[:1] == [1]:
            mask = mask if kind is layers.GlobalAveragePooling1D else None
            reduction = _REDUCTIONS[per_step.kind_of(operation)]
            total = stages.reduced(builder, x, reduction, [axis - 1 for axis in axes[1:]], mask)
            return [replace(total, frame=y.shape[1:], dtype=y.dtype)]
        if kind is layers.Discretization and (operation.output_mode, x.dtype) == ("int", "float32"):
            # JAX searches for the bin in a loop.
            bins = functools.partial(functions.bucketize, edges=operation.bin_boundaries)
            return [replace(builder.write(bins, [x.read()]), dtype=y.dtype)]
        is_slice = x.has_time and per_step.kind_of(operation) == "GetItem"
        if is_slice and (part := _sliced(builder, x, *per_step.index_from_time(call))):
            return [part]

        if any(one.has_time and one.length != 1 for one in arrays.values()):
            # A sequence of one step is broadcast over the others' steps.
            arrays = {v: one.as_whole() if one.length == 1 else one for v, one in arrays.items()}
        sequences = [value for value, one in arrays.items() if one.has_time]
        if sequences and per_step.is_distributed(operation):
            arrays = {value: one.as_sequence() for value, one in arrays.items()}
            return TracedCall(Action(call, frames.distributed), arrays).in_one_stage(builder)
        is_one_hot = kind is layers.CategoryEncoding and operation.output_mode == "one_hot"
        if sequences and is_one_hot and not x.frame:
            # It asks whether the last axis has a size of 1, and so must not find time there.
            encoding = Action(call, lambda _, given, __: operation(given[call.first][..., None]))
            return TracedCall(encoding, arrays).in_one_stage(builder)
        if not sequences or per_step.is_in_table(call, sequences):
            return TracedCall(Action(call), arrays).in_one_stage(builder)
        return self._by_its_operations(call, arrays)

    def _by_its_operations(self, call: Call, arrays: dict[ModelValue, Array]) -> list[Array]:
        """Unfolds the call or, if it needs their lengths, takes whole sequences as one step."""

        def unfolded(given: dict[ModelValue, Array]) -> list[Array]:
            traced = TracedCall(Action(call), given)
            results = traced.unfolded(self.builder)
            if not self._plan:  # The plan has checked that already.
                traced.require_no_hidden_sizes()
            return results

        lengths = {value: one.length for value, one in arrays.items() if one.has_time}
        # A slice or a call on each step takes any length, even if the model's Input fixes one.
        is_fixed = any(lengths.values()) and len(lengths) == len(arrays)
        is_slice = per_step.kind_of(call.operation) in ("GetItem", "Flip")
        if is_fixed and (is_slice or not self._proof.doubt(call, frozenset(lengths))):
            with contextlib.suppress(NotCompiled):
                return unfolded(arrays)
        wholes = {value: one.as_whole() if one.length else one for value, one in arrays.items()}
        if None in lengths.values():
            try:
                return unfolded(wholes)
            except NotCompiled as cause:
                if cause.reason not in _NEED_LENGTH:
                    raise
            raise NotCompiled(
                f"{needs_length()}. Give the model's Input a fixed length. Or, if it only combines "
                "layers and keras.ops, let the model see them: y = layer.call(x)"
            )
        try:
            results = TracedCall(Action(call), wholes).in_one_stage(self.builder)
        except NotCompiled:  # The whole sequence may be too large for one step.
            with contextlib.suppress(NotCompiled):
                return unfolded(arrays)
            raise
        return [
            y.as_sequence() if y.frame and y.frame[0] in lengths.values() else y for y in results
        ]


def _sliced(builder: Builder, x: Array, time: Any, *within_frame: Any) -> Array | None:
    """Returns a slice of time, unless it keeps all steps or needs to be unfolded."""
    if time in (slice(1), slice(0, 1), slice(-1, None)):  # One step is broadcast, as a summary is.
        time, within_frame = time.start or 0, (None, *within_frame)
    bounds = (time.start, time.stop, time.step) if isinstance(time, slice) else (time,)
    is_plain = all(isinstance(bound, int | None) for bound in bounds)
    if time is None or time == slice(None) or not is_plain:
        return None
    return stages.indexed(builder, x, time, within_frame)


def _first_step(builder: Builder, x: Array) -> Array:
    """Returns a sequence cut to one step, as a frame without time."""
    return (x.has_time and stages.indexed(builder, x, 0, [None])) or x


def _reduced_axes(call: Call) -> list[int]:
    """Returns the axes that one of the `_REDUCTIONS` reduces, in order, and otherwise none."""
    operation, rank = call.operation, len(call.first.shape)
    if per_step.kind_of(operation) not in _REDUCTIONS:
        return []
    if call.layers:
        return list(range(1, rank - 1)) if operation.data_format == "channels_last" else []
    is_plain = operation.axis is not None and getattr(operation, "initial", None) is None
    return sorted(axis % rank for axis in tree.flatten(operation.axis)) if is_plain else []


def port_of(name: str, array: Array, detail: int = 0) -> Port:
    dtype = array.dtype if array.dtype in file.DTYPES else _WIDENED.get(array.dtype, "int32")
    return Port(name, file.DTYPES.index(dtype), array.has_time, [*array.frame], array.value, detail)
