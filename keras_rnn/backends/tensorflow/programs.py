"""Runs step programs as a TensorFlow op, and gives that op its gradients."""

import functools
from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import tensorflow as tf

from keras_rnn.backends import framework
from keras_rnn.backends import programs as shared
from keras_rnn.backends.fused import or_none
from keras_rnn.backends.programs import REGISTRY, Arrays, Encoded, has_one_row_each
from keras_rnn.backends.recurrence import Options, States, Tensor
from keras_rnn.backends.tensorflow import op as tensorflow_op
from keras_rnn.backends.tensorflow import xla
from keras_rnn.backends.tensorflow.backend import is_tracing_for_xla
from keras_rnn.backends.tensorflow.op import attributes_of, is_watched, or_absent
from keras_rnn.kernel import library
from keras_rnn.kernel.program import Program

_SHARED_ATTRIBUTES = (
    "go_backwards",
    "zero_output_for_mask",
    "only_last_output",
    "instruction_set",
    "threads",
)


class Results(NamedTuple):
    outputs: list[Tensor]
    states: States
    gradients: list[Tensor]
    saved: Tensor


class Programs(shared.Programs):
    def run(self, arrays: Arrays, options: Options) -> tuple[list[Tensor], States]:
        attributes = {
            "go_backwards": options.go_backwards,
            "zero_output_for_mask": options.zero_output_for_mask,
            "only_last_output": not options.return_sequences,
            "instruction_set": library.instruction_set(),
            "threads": framework.current().threads(),
            "in_xla": is_tracing_for_xla(),
        }
        watched = is_watched(arrays.differentiable)
        # What a tape watches now is a good guess at the gradients that will be asked for.
        guess = [not watched or is_watched([x]) for x in (*arrays.inputs, *arrays.parameters)]
        if tf.executing_eagerly() and watched:
            return self._run_under_eager_tape(arrays, attributes, guess)
        saves = watched or (options.training and not tf.executing_eagerly())
        results = self.forward(arrays, attributes, guess, saves)
        return results.outputs, results.states

    def _run_under_eager_tape(
        self, arrays: Arrays, attributes: dict[str, Any], wanted: list[bool]
    ) -> tuple[list[Tensor], States]:
        """Hides what is saved from the tape, which would fill a gradient of its size with zeros."""

        @tf.custom_gradient
        def call(*_: Tensor) -> tuple[list[Tensor], Callable[..., list[Tensor | None]]]:
            found = self.forward(arrays, attributes, wanted, saves=True)
            gradient = functools.partial(self.backward, arrays, attributes, wanted, found.saved)
            return [*found.outputs, *found.states], lambda *upstream: gradient(upstream)

        results = list(call(*arrays.differentiable))
        return results[: len(self.step.outputs)], results[len(self.step.outputs) :]

    def forward(
        self, arrays: Arrays, attributes: dict[str, Any], guess: list[bool], saves: bool
    ) -> Results:
        role, encoded = ("saving", self.saving) if saves else ("inference", self.inference)
        return self._call(encoded, role, guess, arrays, attributes, None)

    def backward(
        self,
        arrays: Arrays,
        attributes: dict[str, Any],
        wanted: list[bool],
        saved: Tensor,
        upstream: Sequence[Tensor],
    ) -> list[Tensor | None]:
        """Returns the gradients of `arrays.differentiable`, with None for those not computed."""
        encoded, wanted = self.backward_for(wanted)
        given = arrays.for_backward([tf.convert_to_tensor(d) for d in upstream])
        results = self._call(encoded, "backward", wanted, given, attributes, saved, arrays.states)
        found = iter([*results.outputs, *results.gradients])
        gradients = [next(found) if is_wanted else None for is_wanted in wanted]
        for index, x in enumerate(arrays.inputs):
            if wanted[index] and len(x.shape) != 3:
                gradients[index] = tf.reshape(gradients[index], tf.shape(x))
        return [*gradients, *results.states]

    def _call(
        self,
        encoded: Encoded,
        role: str,
        flags: list[bool],
        arrays: Arrays,
        attributes: dict[str, Any],
        saved: Tensor | None,
        earlier_states: Sequence[Tensor] = (),
    ) -> Results:
        program = encoded.program
        tensors = (
            or_absent(arrays.mask, tf.bool),
            *arrays[:3],
            or_absent(saved, tf.uint8),
            list(earlier_states),
        )
        shapes = _result_shapes(program, arrays, attributes["only_last_output"])
        attributes = attributes | {
            "code": encoded.code,
            "hint": f"{self.key} {role} {''.join('01'[flag] for flag in flags)}",
            "output_count": len(shapes.outputs),
            "gradient_count": len(shapes.gradients),
        }
        flat = tf.nest.flatten(tensors)
        if not attributes.pop("in_xla"):
            results = Results(*tensorflow_op.load().ops.keras_rnn_program(*tensors, **attributes))
            if not tf.executing_eagerly():
                for y, shape in zip(chain(*results[:3]), chain(*shapes[:3]), strict=True):
                    y.set_shape(shape.shape(flat))
            return results
        for name, group in zip(("input", "parameter", "state"), arrays[:3], strict=True):
            attributes[f"{name}_count"] = len(group)
        width = program.saved_width * arrays.inputs[0].dtype.size if role == "saving" else 0
        wanted = [
            *chain(*shapes[:3]),
            xla.Result.of(tf.uint8, width > 0, like=1, axes=2, rest=(width,)),
        ]
        found = iter(xla.call("program", flat, attributes, wanted, _gradient))
        outputs, states, gradients = (list(islice(found, len(group))) for group in shapes[:3])
        return Results(outputs, states, gradients, next(found))


def _result_shapes(program: Program, arrays: Arrays, only_last_output: bool) -> Results:
    """Describes the results by the op's inputs: first the mask, and then a sequence."""
    dtype, outputs = arrays.inputs[0].dtype, []
    for timing, width in program.outputs:
        is_per_row = has_one_row_each(timing, only_last_output)
        outputs.append(xla.Result(dtype, like=1, axes=1 if is_per_row else 2, rest=(width,)))
    alike = [xla.Result(dtype, 1 + i, len(x.shape)) for i, x in enumerate(arrays.differentiable)]
    _, parameters, states, _ = arrays.like(alike)
    pairs = zip(parameters, program.parameters, strict=True)
    return Results(
        outputs, states, [each for each, declared in pairs if declared.has_gradient], None
    )


@tf.RegisterGradient("KerasRnnProgram")
def _gradient(op: tf.Operation, *incoming: Tensor | None) -> list[Tensor | None]:
    key, role, digits = tf.compat.as_str(op.get_attr("hint")).split(" ")
    programs, flags = REGISTRY[key], [digit == "1" for digit in digits]
    attributes = attributes_of(op, _SHARED_ATTRIBUTES)
    mask, *rest = op.inputs
    given = iter(rest)
    counts = (op.get_attr(f"{name}_count") for name in ("input", "parameter", "state"))
    inputs, parameters, states = (list(islice(given, count)) for count in counts)
    arrays = Arrays(inputs, parameters, states, or_none(mask))
    if role == "backward":
        _, *earlier = given
        return _second_derivatives(programs, arrays, earlier, attributes, flags, incoming[:-1])

    saved = op.outputs[-1]
    if role == "inference":
        saved = programs.forward(arrays, attributes, flags, saves=True).saved
    pairs = zip(op.outputs[:-1], incoming, strict=False)
    upstream = [tf.zeros_like(y) if d is None else d for y, d in pairs]
    gradients = programs.backward(arrays, attributes, flags, saved, upstream)
    others = [not flag for flag in flags]
    if any(a and b for a, b in zip(others, programs.training.has_gradient, strict=True)):
        # A second op supplies the rest. The graph prunes it unless the guess was wrong.
        rest = programs.backward(arrays, attributes, others, saved, upstream)
        gradients = [r if g is None else g for g, r in zip(gradients, rest, strict=True)]
    return [None, *gradients, None]


def _second_derivatives(
    programs: Programs,
    given: Arrays,
    states: States,
    attributes: dict[str, Any],
    wanted: list[bool],
    incoming: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """`given` are the inputs of a backward op, and `incoming` the gradients of its results."""
    count = len(programs.step.inputs)
    arrays = given._replace(inputs=given.inputs[:count], states=states)
    options = Options(
        return_sequences=not attributes["only_last_output"],
        go_backwards=attributes["go_backwards"],
        zero_output_for_mask=attributes["zero_output_for_mask"],
    )
    found = iter(incoming)
    d_inputs = [next(found) if flag else None for flag in wanted[:count]]
    d_inputs = [
        d if d is None else tf.reshape(d, tf.shape(x))
        for d, x in zip(d_inputs, arrays.inputs, strict=True)
    ]
    d_states = [next(found) for _ in states]
    d_parameters = [next(found) if flag else None for flag in wanted[count:]]
    second = tensorflow_op.differentiate_twice(
        lambda sources: programs.run_portably(arrays.like(sources), options),
        arrays.differentiable,
        [*given.inputs[count:], *given.states],
        [*d_inputs, *d_parameters, *d_states],
    )
    split = len(arrays.differentiable)
    own, upstream = arrays.like(second[:split]), second[split:]
    outputs = len(programs.step.outputs)
    d_outputs, d_final_states = upstream[:outputs], upstream[outputs:]
    return [None, *own.inputs, *d_outputs, *own.parameters, *d_final_states, None, *own.states]
