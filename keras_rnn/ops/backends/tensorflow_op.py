"""The built-in cells as two TensorFlow ops: one for a sequence, and one for its gradient."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_rnn.kernel import library
from keras_rnn.ops import internals, portable
from keras_rnn.ops.recurrence import Cell, Form, Options, States, Tensor

_SHARED_ATTRIBUTES = (
    "cell",
    "activation",
    "gate_activation",
    "go_backwards",
    "zero_output_for_mask",
    "instruction_set",
    "threads",
)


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


class Inputs(NamedTuple):
    """The first inputs of both ops. One that is left out has shape (0,)."""

    x: Tensor
    initial_states: States
    kernel: Tensor
    recurrent_kernel: Tensor
    bias: Tensor
    mask: Tensor
    input_dropout: Tensor
    recurrent_dropout: Tensor

    @classmethod
    def split(cls, op: tf.Operation) -> tuple["Inputs", list[Tensor]]:
        """These inputs of an op, and the ones that follow them."""
        flat = iter(op.inputs)
        x, states = next(flat), list(islice(flat, op.get_attr("states")))
        return cls(x, states, *islice(flat, len(cls._fields) - 2)), list(flat)

    @property
    def weights(self) -> list[Tensor]:
        return [self.kernel, self.recurrent_kernel, self.bias]

    @property
    def differentiable(self) -> list[Tensor]:
        return [self.x, *self.initial_states, *self.weights]


def forward(
    inputs: Inputs,
    attributes: dict[str, Any],
    *,
    return_sequences: bool = True,
    save: bool = True,
    input_gradient: bool = True,
    weight_gradients: bool = True,
) -> tuple[Tensor, States, Tensor]:
    outputs, final_states, saved = load().ops.keras_rnn_forward(
        *inputs,
        **attributes,
        return_sequences=return_sequences,
        save=save,
        input_gradient=input_gradient,
        weight_gradients=weight_gradients,
    )
    if not tf.executing_eagerly():
        (batch, steps, _), units = inputs.x.shape, inputs.recurrent_kernel.shape[0]
        batch = inputs.initial_states[0].shape[0] if batch is None else batch
        outputs.set_shape([batch, steps, units] if return_sequences or save else [0])
        for state in final_states:
            state.set_shape([batch, units])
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
    """The gradients of `inputs.differentiable`, with None for those that were not asked for."""
    pairs = zip(inputs.initial_states, d_states, strict=True)
    results = load().ops.keras_rnn_backward(
        *inputs,
        outputs,
        saved,
        or_absent(d_outputs, inputs.x.dtype),
        [tf.zeros_like(state) if d_state is None else d_state for state, d_state in pairs],
        **attributes,
        input_gradient=input_gradient,
        weight_gradients=weight_gradients,
    )
    gradients = tf.nest.flatten(results)
    computed = which_computed(inputs, input_gradient, weight_gradients)
    if not tf.executing_eagerly():
        sources = inputs.differentiable
        for gradient, source, is_computed in zip(gradients, sources, computed, strict=True):
            gradient.set_shape(source.shape if is_computed else [0])
    return [g if is_computed else None for g, is_computed in zip(gradients, computed, strict=True)]


def which_computed(inputs: Inputs, input_gradient: bool, weight_gradients: bool) -> list[bool]:
    return [input_gradient, *[True] * len(inputs.initial_states), *[weight_gradients] * 3]


def or_absent(tensor: Tensor | None, dtype: tf.DType) -> Tensor:
    return tf.constant([], dtype) if tensor is None else tensor


def or_none(tensor: Tensor) -> Tensor | None:
    return None if tensor.shape.rank == 1 and tensor.shape[0] == 0 else tensor


def run(
    cell: Cell,
    x: Tensor,
    states: States,
    mask: Tensor | None,
    options: Options,
    settings: dict[str, Any],
) -> tuple[Tensor | None, States]:
    """`settings` are the activations' names, the instruction set and the number of threads."""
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
        "go_backwards": options.go_backwards,
        "zero_output_for_mask": options.zero_output_for_mask,
        **settings,
    }
    watched = is_watched(inputs.differentiable)
    if tf.executing_eagerly() and watched:
        return _run_under_eager_tape(inputs, attributes, options.return_sequences)

    # What a tape watches now is a good guess at the gradients that will be asked for.
    outputs, final_states, _ = forward(
        inputs,
        attributes,
        return_sequences=options.return_sequences,
        save=watched or (options.training and not tf.executing_eagerly()),
        input_gradient=not watched or is_watched([x]),
        weight_gradients=not watched or is_watched(inputs.weights),
    )
    return outputs if options.return_sequences else None, final_states


def is_watched(tensors: list[Tensor]) -> bool:
    """Whether an open gradient tape follows any of the tensors. Yes is never wrong, only slower."""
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
    dropout = or_none(inputs.input_dropout), or_none(inputs.recurrent_dropout)
    options = Options(
        return_sequences=or_none(upstream[0]) is not None,
        go_backwards=op.get_attr("go_backwards"),
        zero_output_for_mask=op.get_attr("zero_output_for_mask"),
    )

    def run_portably(sources: list[Tensor]) -> list[Tensor | None]:
        x, *states, kernel, recurrent_kernel, bias = sources
        cell = Cell(_form_of(op), kernel, recurrent_kernel, or_none(bias), *dropout)
        outputs, final_states = portable.run(cell, x, states, or_none(inputs.mask), options)
        return [outputs, *final_states]

    computed = which_computed(
        inputs, op.get_attr("input_gradient"), op.get_attr("weight_gradients")
    )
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


def _form_of(op: tf.Operation) -> Form:
    kind, *activations = (tf.compat.as_str(op.get_attr(name)) for name in _SHARED_ATTRIBUTES[:3])
    return Form(kind, *map(keras.activations.get, activations))
