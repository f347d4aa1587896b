"""The fused path: one op for the whole sequence, and one for its gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_rnn.ops import internals, library, portable
from keras_rnn.ops.raw_ops import Inputs, backward, forward, or_absent, or_none, which_computed
from keras_rnn.ops.recurrence import Cell, Form, Options, States, Tensor

ACTIVATIONS = {
    keras.activations.get(name): name
    for name in ("tanh", "sigmoid", "hard_sigmoid", "relu", "linear")
} | {tf.tanh: "tanh", tf.sigmoid: "sigmoid", tf.nn.relu: "relu"}
ACTIVATIONS |= {getattr(keras.ops, name): name for name in ("tanh", "sigmoid", "relu")}

_SHARED_ATTRIBUTES = (
    "cell",
    "activation",
    "gate_activation",
    "go_backwards",
    "zero_output_for_mask",
    "instruction_set",
    "threads",
)


def obstacle(form: Form) -> str | None:
    for function in (form.activation, form.gate_activation):
        if not any(function is known for known in ACTIVATIONS):
            name = getattr(function, "__name__", type(function).__name__)
            known = ", ".join(dict.fromkeys(ACTIVATIONS.values()))
            return f"the kernel has no activation {name!r}, only {known}"
    return None


def run(
    cell: Cell, x: Tensor, states: States, mask: Tensor | None, options: Options
) -> tuple[Tensor | None, States]:
    inputs = Inputs(
        x,
        states,
        cell.kernel,
        cell.recurrent_kernel,
        or_absent(cell.bias, x.dtype),
        or_absent(mask, tf.bool),
        or_absent(cell.input_dropout, x.dtype),
        or_absent(cell.recurrent_dropout, x.dtype),
    )
    attributes = {
        "cell": cell.form.kind,
        "activation": ACTIVATIONS[cell.form.activation],
        "gate_activation": ACTIVATIONS[cell.form.gate_activation],
        "go_backwards": options.go_backwards,
        "zero_output_for_mask": options.zero_output_for_mask,
        "instruction_set": library.instruction_set(),
        "threads": library.threads(),
    }
    watched = internals.is_watched(inputs.differentiable)
    if tf.executing_eagerly() and watched:
        return _run_under_eager_tape(inputs, attributes, options.return_sequences)

    # What a tape watches now is a good guess at the gradients that will be asked for.
    outputs, final_states, _ = forward(
        inputs,
        attributes,
        return_sequences=options.return_sequences,
        save=watched or (options.training and not tf.executing_eagerly()),
        input_gradient=not watched or internals.is_watched([x]),
        weight_gradients=not watched or internals.is_watched(inputs.weights),
    )
    return outputs if options.return_sequences else None, final_states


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
    inputs, _ = Inputs.split(op)
    d_outputs, *d_states, _ = incoming
    attributes = {name: op.get_attr(name) for name in _SHARED_ATTRIBUTES}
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
    inputs, (_, _, *upstream) = Inputs.split(op)
    # Copies, so that one tensor in two roles gets the gradient of each role once.
    sources, upstream = tf.nest.map_structure(tf.identity, (inputs.differentiable, upstream))
    x, *states, kernel, recurrent_kernel, bias = sources
    mask = or_none(inputs.mask)
    dropout = or_none(inputs.input_dropout), or_none(inputs.recurrent_dropout)
    cell = Cell(_form_of(op), kernel, recurrent_kernel, or_none(bias), *dropout)
    options = Options(
        return_sequences=or_none(upstream[0]) is not None,
        go_backwards=op.get_attr("go_backwards"),
        zero_output_for_mask=op.get_attr("zero_output_for_mask"),
    )
    with tf.GradientTape(watch_accessed_variables=False) as outer:
        outer.watch([sources, upstream])
        with tf.GradientTape(watch_accessed_variables=False) as inner:
            inner.watch(sources)
            outputs, final_states = portable.run(cell, x, states, mask, options)
        first = _pull_back(inner, [outputs, *final_states], upstream, sources)
    computed = which_computed(
        inputs, op.get_attr("input_gradient"), op.get_attr("weight_gradients")
    )
    first = [g if is_computed else None for g, is_computed in zip(first, computed, strict=True)]
    second = _pull_back(outer, first, incoming, [*sources, *upstream])
    # None for the three masks, and for `outputs` and `saved`, which were recomputed above.
    return [*second[: len(sources)], *[None] * 5, *second[len(sources) :]]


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


def _form_of(op: tf.Operation) -> Form:
    kind, *activations = (tf.compat.as_str(op.get_attr(name)) for name in _SHARED_ATTRIBUTES[:3])
    return Form(kind, *map(keras.activations.get, activations))
