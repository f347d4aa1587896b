"""Writes the two parts with which a file generates: an encoder, and one step of a decoder.

The step takes a token, the encoder's results and the states, and gives scores and the next states.
To it the token is no sequence, so attention is one query for the encoder's steps.
"""

import itertools
from dataclasses import replace

from keras_rnn.backends.recurrence import Tensor
from keras_rnn.compiler.refusal import NotCompiled
from keras_rnn.deploy.frozen.builder import Array, Builder
from keras_rnn.deploy.frozen.calls import TracedCall
from keras_rnn.deploy.frozen.pipeline import PipelineWriter, port_of
from keras_rnn.deploy.plan.actions import Action
from keras_rnn.deploy.plan.decoder import Decoder
from keras_rnn.deploy.plan.helpers import Helper
from keras_rnn.layers.graph import ModelValue, label
from keras_rnn.runtime.file import Pipeline


def parts_of(
    decoder: Decoder, names: dict[ModelValue, str], vocabulary: int
) -> list[tuple[Pipeline, Builder]]:
    """Returns both parts, each with its builder. A `vocabulary` of 0 is that of one-hot vectors."""
    writer = PipelineWriter(decoder.proof, None)
    for x in decoder.inputs:
        writer.add_input(x, names[x])
    for call in decoder.encoder:
        writer.add(Action(call))
    step, passed = Builder(), list[Array]()

    def taken(array: Array, name: str, detail: int = 0) -> Array:
        return replace(array, value=step.add_input(port_of(name, replace(array, value=0), detail)))

    def passed_on(array: Array) -> Array:
        passed.append(array)
        array = taken(array, f"encoded_{len(passed)}")
        return replace(array, mask=array.mask and passed_on(array.mask))

    x = decoder.tokens
    arrays = {x: taken(Array(0, (1, *x.shape[2:]), x.dtype), names[x], vocabulary)}
    for x in decoder.encoded:
        array = passed_on(writer.arrays[x])
        arrays[x] = array.as_whole() if array.length else array
    for index, x in enumerate(decoder.states):
        arrays[x] = taken(Array(0, x.shape[1:], x.dtype), f"state_{index}")
    for actions in _groups(decoder, arrays):
        _add_group(decoder, actions, step, arrays)

    def finished(builder: Builder, results: list[Array]) -> tuple[Pipeline, Builder]:
        ports = [port_of(f"result_{index}", y) for index, y in enumerate(results)]
        return builder.finish(1, ports, []), builder

    results = [arrays[y] for y in (decoder.scores, *decoder.next_states)]
    return [finished(writer.builder, passed), finished(step, results)]


def _is_open(value: ModelValue) -> bool:
    """Returns whether a value of the decoder has the encoder's steps too, as attention does."""
    return None in value.shape[2:]


def _groups(decoder: Decoder, arrays: dict[ModelValue, Array]) -> list[list[Action]]:
    """Keeps what works along an encoder's steps of any number apart from the rest."""
    flags, actions = [], decoder.actions
    for index, action in enumerate(actions):
        made = {y for one in actions[: index + 1] for y in one.call.outputs if _is_open(y)}
        is_pending = any(made.intersection(one.call.inputs) for one in actions[index:])
        flags.append(
            is_pending or any(x in arrays and arrays[x].has_time for x in action.call.inputs)
        )
    runs = itertools.groupby(zip(flags, actions, strict=True), lambda pair: pair[0])
    return [[action for _, action in pairs] for _, pairs in runs]


def _add_group(
    decoder: Decoder, actions: list[Action], builder: Builder, arrays: dict[ModelValue, Array]
) -> None:
    needed = dict.fromkeys(x for one in actions for x in (*one.call.inputs, *one.states))
    inputs = [x for x in needed if x in arrays]
    others = [x for one in decoder.actions if one not in actions for x in one.call.inputs]
    outputs = [y for one in actions for y in one.call.outputs if y in (*others, decoder.scores)]
    outputs += [y for one in actions for y in one.next_states]

    def run(*given: Tensor) -> list[Tensor]:
        decoder.run(actions, tensors := dict(zip(inputs, given, strict=True)), 1)
        return [tensors[y] for y in outputs]

    builder.label = label(actions[0].call.operation)
    call = Helper(actions[0].call.operation, run).on(inputs, outputs)
    traced = TracedCall(Action(call), {x: arrays[x] for x in inputs})
    try:
        if any(arrays[x].has_time for x in inputs):
            results = traced.unfolded(builder)
            traced.require_no_hidden_sizes()
        else:
            results = traced.in_one_stage(builder)
    except NotCompiled as cause:
        raise ValueError(f"Cannot freeze {builder.label}: {cause}.") from None
    arrays.update(zip(outputs, results, strict=True))
