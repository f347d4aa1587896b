"""Wraps the built-in cells as two TensorFlow ops: one for a sequence, and one for its gradient."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_rnn.backends import fused, internals
from keras_rnn.backends.fused import Inputs, Settings, or_none
from keras_rnn.backends.recurrence import Options, States, Tensor
from keras_rnn.backends.tensorflow import xla
from keras_rnn.kernel import library


class Glue(NamedTuple):
    ops: Any = None
    failure: str | None = None


@functools.cache
def load() -> Glue:
    if failure := library.load().failure:
        return Glue(failure=failure)
    try:
        ops = tf.load_op_library(str(library.TENSORFLOW_GLUE))
        exports = ctypes.CDLL(str(library.TENSORFLOW_GLUE))
    except (tf.errors.OpError, OSError) as error:
        return Glue(failure=f"it does not load: {getattr(error, 'message', error)}")
    if failure := ctypes.CFUNCTYPE(ctypes.c_char_p)(("keras_rnn_registration_error", exports))():
        return Glue(failure=f"TensorFlow does not accept it: {failure.decode()}")
    return Glue(ops)


def attributes_of(op: tf.Operation | xla.Op, names: Sequence[str]) -> dict[str, Any]:
    """Returns the attributes that an op passes on to the ops of its gradient, and `in_xla`."""
    found = {name: op.get_attr(name) for name in names}
    found = {k: v.decode() if isinstance(v, bytes) else v for k, v in found.items()}
    return found | {"in_xla": isinstance(op, xla.Op)}


def forward(
    inputs: Inputs,
    attributes: dict[str, Any],
    *,
    return_sequences: bool = True,
    save: bool = True,
    input_gradient: bool = True,
    weight_gradients: bool = True,
) -> tuple[Tensor, States, Tensor]:
    attributes = attributes | {
        "return_sequences": return_sequences,
        "save": save,
        "input_gradient": input_gradient,
        "weight_gradients": weight_gradients,
    }
    dtype, units = inputs.x.dtype, inputs.recurrent_kernel.shape[0]
    if attributes.pop("in_xla"):
        width = fused.saved_width(inputs, _settings(attributes))
        results = [
            xla.Result.of(dtype, return_sequences or save, axes=2, rest=(units,)),
            *[xla.Result(dtype, axes=1, rest=(units,))] * len(inputs.initial_states),
            xla.Result.of(tf.uint8, save, axes=2, rest=(width,)),
        ]
        attributes["states"] = len(inputs.initial_states)
        outputs, *final_states, saved = xla.call(
            "forward", inputs.flat, attributes, results, _forward_gradient
        )
    else:
        outputs, final_states, saved = load().ops.keras_rnn_forward(*inputs, **attributes)
    if not tf.executing_eagerly():
        batch, steps, _ = inputs.x.shape
        batch = inputs.initial_states[0].shape[0] if batch is None else batch
        outputs.set_shape([batch, steps, units] if return_sequences or save else [0])
        for state in final_states:
            state.set_shape([batch, units])
        if saved.shape.rank is None:
            saved.set_shape([None])
    return outputs, list(final_states), saved


def backward(
    inputs: Inputs,
    attributes: dict[str, Any],
    outputs: Tensor,
    saved: Tensor,
    d_outputs: Tensor | None,
    d_states: Sequence[Tensor | None],
    input_gradient: bool = True,
    weight_gradients: bool = True,
) -> list[Tensor | None]:
    """Returns the gradients of `inputs.differentiable`, with None for those not asked for."""
    pairs = zip(inputs.initial_states, d_states, strict=True)
    d_states = [tf.zeros_like(state) if d_state is None else d_state for state, d_state in pairs]
    rest = outputs, saved, or_absent(d_outputs, inputs.x.dtype), d_states
    attributes = attributes | {
        "input_gradient": input_gradient,
        "weight_gradients": weight_gradients,
    }
    computed = inputs.which_computed(input_gradient, weight_gradients)
    if attributes.pop("in_xla"):
        results = [
            xla.Result.of(x.dtype, computed[index], like=index, axes=len(x.shape))
            for index, x in enumerate(inputs.differentiable)
        ]
        attributes["states"] = len(d_states)
        tensors = [*inputs.flat, *tf.nest.flatten(rest)]
        gradients = xla.call("backward", tensors, attributes, results, _backward_gradient)
    else:
        gradients = tf.nest.flatten(load().ops.keras_rnn_backward(*inputs, *rest, **attributes))
    if not tf.executing_eagerly():
        sources = inputs.differentiable
        for gradient, source, is_computed in zip(gradients, sources, computed, strict=True):
            gradient.set_shape(source.shape if is_computed else [0])
    return [g if is_computed else None for g, is_computed in zip(gradients, computed, strict=True)]


def _settings(attributes: dict[str, Any]) -> Settings:
    return Settings(*(attributes[name] for name in Settings._fields))


def or_absent(tensor: Tensor | None, dtype: tf.DType) -> Tensor:
    return tf.constant([], dtype) if tensor is None else tensor


def run(
    inputs: Inputs, attributes: dict[str, Any], options: Options
) -> tuple[Tensor | None, States]:
    """`attributes` are the `Settings`, and whether the call is `in_xla`."""
    watched = is_watched(inputs.differentiable)
    if tf.executing_eagerly() and watched:
        return _run_under_eager_tape(inputs, attributes, options.return_sequences)

    # What a tape watches now is a good guess at the gradients that will be asked for.
    outputs, final_states, _ = forward(
        inputs,
        attributes,
        return_sequences=options.return_sequences,
        save=watched or (options.training and not tf.executing_eagerly()),
        input_gradient=not watched or is_watched([inputs.x]),
        weight_gradients=not watched or is_watched(inputs.weights),
    )
    return outputs if options.return_sequences else None, final_states


def is_watched(tensors: list[Tensor]) -> bool:
    """Says whether an open tape follows any of the tensors. True is never wrong, only slower."""
    module, feature = "tensorflow.python.eager.record", "the skipping of unused gradients"
    ask = internals.optional(module, "should_record_backprop", feature)
    return ask is None or ask(tensors)


def _run_under_eager_tape(
    inputs: Inputs, attributes: dict[str, Any], return_sequences: bool
) -> tuple[Tensor | None, States]:
    """Hides the saved gates from the tape, which would fill a gradient of their size with zeros."""

    def split(results: Sequence[Tensor]) -> tuple[Tensor | None, States]:
        return (results[0], list(results[1:])) if return_sequences else (None, list(results))

    @tf.custom_gradient
    def call(*_: Tensor) -> tuple[list[Tensor], Callable[..., list[Tensor | None]]]:
        outputs, final_states, saved = forward(inputs, attributes)

        def gradient(*d_results: Tensor) -> list[Tensor | None]:
            return backward(inputs, attributes, outputs, saved, *split(d_results))

        return [outputs, *final_states] if return_sequences else final_states, gradient

    return split(call(*inputs.differentiable))


@tf.RegisterGradient("KerasRnnForward")
def _forward_gradient(op: tf.Operation, *incoming: Tensor | None) -> list[Tensor | None]:
    inputs, _ = Inputs.split(op.inputs, op.get_attr("states"))
    d_outputs, *d_states, _ = incoming
    attributes = attributes_of(op, Settings._fields)
    outputs, *_, saved = op.outputs if op.get_attr("save") else forward(inputs, attributes)
    d_outputs = d_outputs if op.get_attr("return_sequences") else None
    known = (inputs, attributes, outputs, saved, d_outputs, d_states)
    guess = op.get_attr("input_gradient"), op.get_attr("weight_gradients")
    gradients = backward(*known, *guess)
    if not all(guess):
        # A second op supplies the rest. The graph prunes it unless the guess was wrong.
        rest = backward(*known, *(not guessed for guessed in guess))
        gradients = [r if g is None else g for g, r in zip(gradients, rest, strict=True)]
    return [*gradients, None, None, None]


@tf.RegisterGradient("KerasRnnBackward")
def _backward_gradient(op: tf.Operation, *incoming: Tensor | None) -> list[Tensor | None]:
    """Second derivatives are rare, so they recompute the first through the portable path."""
    inputs, (_, _, *upstream) = Inputs.split(op.inputs, op.get_attr("states"))
    settings = _settings(attributes_of(op, Settings._fields))
    return_sequences = or_none(upstream[0]) is not None

    def run_portably(sources: list[Tensor]) -> list[Tensor | None]:
        return fused.run_portably(inputs.with_differentiable(sources), settings, return_sequences)

    computed = inputs.which_computed(op.get_attr("input_gradient"), op.get_attr("weight_gradients"))
    d_first = [
        d if is_computed else None for d, is_computed in zip(incoming, computed, strict=True)
    ]
    second = differentiate_twice(run_portably, inputs.differentiable, upstream, d_first)
    # None for the three masks, and for `outputs` and `saved`, which were recomputed above.
    return [*second[: len(computed)], *[None] * 5, *second[len(computed) :]]


def differentiate_twice(
    function: Callable[[list[Tensor]], Sequence[Tensor | None]],
    sources: list[Tensor],
    upstream: list[Tensor],
    d_first: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Takes the gradients of the first gradients back to the sources, and then to `upstream`."""
    # Copies, so that one tensor in two roles gets the gradient of each role once.
    sources, upstream = tf.nest.map_structure(tf.identity, (sources, upstream))
    with tf.GradientTape(watch_accessed_variables=False) as outer:
        outer.watch([sources, upstream])
        with tf.GradientTape(watch_accessed_variables=False) as inner:
            inner.watch(sources)
            results = function(sources)
        first = _pull_back(inner, results, upstream, sources)
        first = [None if each is None else tf.convert_to_tensor(each) for each in first]
    return _pull_back(outer, first, d_first, [*sources, *upstream])


def _pull_back(
    tape: tf.GradientTape,
    targets: Sequence[Tensor | None],
    d_targets: Sequence[Tensor | None],
    sources: list[Tensor],
) -> list[Tensor | None]:
    pairs = [(t, d) for t, d in zip(targets, d_targets, strict=True) if t is not None]
    pairs = [(t, d) for t, d in pairs if d is not None]
    if not pairs:
        return [None] * len(sources)
    return tape.gradient([t for t, _ in pairs], sources, [d for _, d in pairs])
