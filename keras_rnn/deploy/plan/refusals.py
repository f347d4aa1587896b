"""Words the errors for calls that cannot stream. Each names the call and says what to do."""

from typing import Any

import keras

from keras_rnn.compiler.refusal import NotCompiled
from keras_rnn.deploy.plan import per_step
from keras_rnn.layers.graph import Call, label, values_in
from keras_rnn.layers.walk import has_stock

HOW_TO_MAKE_FUNCTIONAL = (
    "Make it functional, with the same weights: x = keras.Input((None, features)); "
    "model = keras.Model(x, model.call(x)). The Input needs the data's dtype, and a "
    "batch_size if a layer is stateful. That `call` may use only layers and keras.ops."
)
AFTER_PADDING = (
    "A padding of n steps at the start must be followed by a convolution or pooling with "
    "padding='valid' and channels_last that spans at least n + 1 steps"
)
CLIPS_BY_THE_PEAK = (
    "its `top_db` clips each frame by the loudest of the whole sequence, which looks ahead. Set "
    "top_db=float('inf'), which changes only what lies further below the peak, or train with "
    "power_to_db=False"
)


def refusal(call: Call, reason: str) -> ValueError:
    return ValueError(f"Cannot stream {label(call.operation)}: {reason}.")


def as_typed(call: Call, layer: str, time: Any, frequency: Any = (0, 0)) -> str:
    """Returns a padding or cropping layer that fits the call's input, as one would type it."""
    is_2d = len(call.first.shape) == 4
    return f"{layer}2D(({time}, {frequency}))" if is_2d else f"{layer}1D({time})"


def unproven(call: Call, doubt: NotCompiled) -> ValueError:
    """Returns the error for a call that is not known to treat each time step alone."""
    operation, subject, advice = call.operation, "it", "wrap it in keras_rnn.TimeDistributed"
    is_stock = has_stock(operation, "call")
    if type(operation) is keras.layers.PReLU:
        return refusal(call, "it has other slopes for each step. Add 1 to its shared_axes")
    if is_stock and type(operation).__name__.startswith(("Global", "Flatten")):
        return refusal(
            call,
            "it combines all time steps, so it needs the whole sequence. Train the model with "
            "return_sequences=False in its place, or run it on whole sequences",
        )
    if is_stock and getattr(operation, "data_format", None) == "channels_first":
        return refusal(call, "it takes time for its channels. Use data_format='channels_last'")
    if type(operation) is keras.layers.Permute:
        return refusal(
            call,
            "it puts time on another axis than 1, where a stream cannot follow it. Keep time "
            "first: after a MelSpectrogram, put Permute((2, 1)) before any convolution or pooling",
        )
    if type(operation) is keras.layers.UpSampling2D:
        return refusal(call, "it interpolates between steps. Use interpolation='nearest'")
    if is_stock and not per_step.has_known_activation(operation):
        subject = "its activation, your own function,"
        advice = "apply it afterwards, as keras_rnn.TimeDistributed(Activation(function))"
    elif type(operation) is keras.layers.EinsumDense:
        advice = "Keep them first in its input and output, and out of its kernel and bias_axes"
        return refusal(call, f"its equation or bias works on the batch or on time. {advice}")
    elif len(values_in(call.by_name | {"mask": None})) > 1:
        advice = "concatenate its inputs, and split them in a keras_rnn.TimeDistributed layer"
    elif not isinstance(operation, keras.Layer):
        advice = "write it for one frame, in keras_rnn.TimeDistributed(Lambda(function))"
    if len(call.first.shape) < 3:
        advice = f"give the sequence a last axis of size 1, and {advice}"
    if call.layers[1:]:
        advice += ". If it only combines layers, let the model see them: y = layer.call(x)"
    return refusal(
        call,
        f"{subject} is not known to treat each step alone, because {doubt}. If it does treat them "
        f"alone, {advice}. If it looks back, write it as a causal Conv1D or as a custom cell. If "
        "it looks ahead, the model can only run on whole sequences",
    )
