"""The error for a call that cannot stream, which names it and says what to do."""

import keras

from keras_rnn.deploy.stream import causality
from keras_rnn.layers.graph import Call, label, values_in
from keras_rnn.layers.walk import has_stock

HOW_TO_MAKE_FUNCTIONAL = (
    "Make it functional, with the same weights: x = keras.Input((None, features)); "
    "model = keras.Model(x, model.call(x)). The Input needs the data's dtype, and a "
    "batch_size if a layer is stateful. That `call` may use only layers and keras.ops."
)


def refusal(call: Call, reason: str) -> ValueError:
    return ValueError(f"Cannot stream {label(call.operation)}: {reason}.")


def unproven(call: Call) -> ValueError:
    """Says how to prove it, which depends on what `TimeDistributed` can take."""
    operation, subject, advice = call.operation, "it", "wrap it in keras_rnn.TimeDistributed"
    if type(operation) is keras.layers.PReLU:
        return refusal(call, "it has other slopes for each step. Add 1 to its shared_axes")
    if has_stock(operation, "call") and type(operation).__name__.startswith(("Global", "Flatten")):
        return refusal(
            call,
            "it combines all time steps, so it needs the whole sequence. Train the model with "
            "return_sequences=False in its place, or run it on whole sequences",
        )
    if has_stock(operation, "call") and not causality.has_known_activation(operation):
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
        f"{subject} is not known to treat each step alone. If it does, {advice}. If it looks "
        "ahead, the model can only run on whole sequences",
    )
