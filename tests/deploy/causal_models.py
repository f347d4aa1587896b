"""Causal models that between them use everything that streams, and data for them."""

import keras
import numpy as np
from keras import layers, ops
from support import assert_close, normal, randomize, to_tensor

import keras_rnn

SEQUENCES = {"return_sequences": True}
NAMED = {"name": "culprit"}  # A refusal must name this layer.
SPECTRA = None, 8, 2  # time, frequency, channels


class Doubling(layers.Layer):
    """A cell whose output is not its state."""

    state_size = 3

    def call(self, x, states):
        h = ops.tanh(x + states[0])
        return 2 * h, [h]


def floats(x):
    return ops.cast(x, "float32")


def sequential(*stack, shape=(None, 3), **input_arguments):
    return ready(keras.Sequential([keras.Input(shape, **input_arguments), *stack]))


def around(middle, shape=(None, 4), dtype=None):
    x = keras.Input(shape, dtype=dtype)
    return ready(keras.Model(x, middle(x)))


def ready(model):
    randomize(model)
    for weight in model.weights:
        if "variance" in weight.name:
            weight.assign(ops.abs(weight) + 0.5)
    return model


def audio():
    return sequential(
        layers.Normalization(mean=[0.1, 0.2, 0.3], variance=[1, 2, 3]),
        layers.Conv1D(6, 3, padding="causal", dilation_rate=2, activation="relu"),
        layers.BatchNormalization(),
        keras_rnn.GRU(8, dropout=0.2, recurrent_dropout=0.2, **SEQUENCES),
        layers.LayerNormalization(),
        keras_rnn.LSTM(7, dropout=0.2, **SEQUENCES),
        layers.Dropout(0.5),
        keras_rnn.SimpleRNN(5, **SEQUENCES),
        layers.Dense(2, name="gain"),
        name="frame",
    )


def convolutions():
    return sequential(
        layers.Conv1D(4, 1),
        layers.Conv1D(6, 2, padding="causal", groups=2, dilation_rate=3, use_bias=False),
        layers.PReLU(shared_axes=[1]),
        layers.ZeroPadding1D((4, 0)),
        layers.DepthwiseConv1D(3, dilation_rate=2),
        layers.ZeroPadding1D((1, 0)),
        layers.MaxPooling1D(2, strides=1),
        layers.Conv1D(2, 1, padding="causal"),
    )


def stateful():
    return sequential(
        layers.GRU(4, stateful=True, reset_after=False, **SEQUENCES),
        keras_rnn.RNN([keras_rnn.GRUCell(5), layers.LSTMCell(6)], stateful=True, **SEQUENCES),
        layers.TimeDistributed(layers.Dense(2)),
        shape=(6, 3),
        batch_size=4,
    )


def tokens():
    return sequential(
        layers.Embedding(9, 4, mask_zero=True),
        keras_rnn.GRU(5, **SEQUENCES),
        keras_rnn.RNN(keras_rnn.LSTMCell(4), zero_output_for_mask=True, **SEQUENCES),
        keras_rnn.TimeDistributed(layers.Dense(4)),
        layers.GRU(3, **SEQUENCES),
        layers.Dense(9, activation="softmax"),
        shape=(None,),
        dtype="int32",
    )


def branches():
    """Several inputs and outputs, a nested model that is used twice, masks and operations."""
    x, other = keras.Input((None, 3), name="x"), keras.Input((None, 2), name="other")
    speaker = keras.Input((4,), name="speaker")
    block = keras.Sequential([keras.Input((None, 4)), keras_rnn.GRU(4, **SEQUENCES)])
    a = block(layers.Dense(4)(layers.Masking()(x)))
    b = keras_rnn.GRU(4, **SEQUENCES)(
        layers.Masking()(other), initial_state=layers.Dense(4)(speaker)
    )
    merged = layers.Add()([layers.Multiply()([b, block(a)]), speaker])
    joined = layers.Concatenate()([merged, ops.tanh(a[..., 1:] * np.arange(3.0, dtype="float32"))])
    summary = layers.Dense(2)(layers.SimpleRNN(3)(joined))
    outputs = {
        "level": ops.mean(joined, axis=-1) + b[..., 0],
        "newest": joined[:, -1],
        "summary": summary,
    }
    return ready(keras.Model([x, other, speaker], outputs))


def explicit_states():
    x, h, c = keras.Input((None, 3)), keras.Input((4,), name="h"), keras.Input((4,), name="c")
    y, *states = layers.LSTM(4, return_state=True, **SEQUENCES)(x, initial_state=[h, c])
    return ready(keras.Model([x, [h, c]], [layers.Dense(2)(y), states]))


def dual_path():
    """Within each frame, a Bidirectional runs across frequency."""
    across = keras_rnn.Bidirectional(keras_rnn.GRU(2, **SEQUENCES))
    return sequential(
        layers.Reshape((-1, 3, 2)),
        keras_rnn.TimeDistributed(across),
        layers.Reshape((-1, 12)),
        keras_rnn.GRU(3, activation="softsign", **SEQUENCES),
        shape=(10, 6),
    )


def enhancer():
    """Stock layers over (time, frequency) that give one frame for each."""
    return sequential(
        layers.ZeroPadding2D(((2, 0), (1, 1))),
        layers.Conv2D(4, (3, 3), strides=(1, 2)),
        layers.BatchNormalization(),
        layers.PReLU(shared_axes=[1, 2]),
        layers.ZeroPadding2D(((2, 0), (1, 1))),
        layers.DepthwiseConv2D((2, 3), dilation_rate=(2, 1)),
        layers.SeparableConv2D(3, (1, 3), padding="same"),
        layers.MaxPooling2D((1, 2)),
        layers.Permute((1, 3, 2)),
        layers.Reshape((-1, 6)),
        layers.GRU(4, **SEQUENCES),
        layers.EinsumDense("btc,cfd->btfd", (None, 2, 3), bias_axes="fd"),
        layers.Conv2DTranspose(2, (2, 3), strides=(1, 2), padding="same"),
        layers.Conv2DTranspose(2, (3, 3), activation="tanh"),
        layers.Cropping2D(((0, 2), (1, 1))),
        layers.UpSampling2D((1, 2)),
        shape=SPECTRA,
    )


def u_net():
    """Down to a sixth of the frame rate and back, with a skip and outputs at three rates."""
    x = keras.Input(SPECTRA)
    half = layers.Conv2D(2, 3, strides=2)(ops.pad(x, ((0, 0), (1, 0), (0, 1), (0, 0))))
    half = layers.Reshape((-1, 8))(half)
    sixth = layers.Conv1D(4, 4, strides=3, padding="causal")(half)
    sixth = keras_rnn.LSTM(4, **SEQUENCES)(sixth)
    up = layers.Activation("tanh")(layers.Conv1DTranspose(8, 7, strides=3)(sixth))[:, :-4]
    y = keras_rnn.GRU(4, **SEQUENCES)(up + half)
    stacked = layers.Reshape((-1, 12))(y)
    y = layers.UpSampling1D(2)(y)
    return ready(keras.Model(x, [y, stacked, layers.AveragePooling1D(2)(y), sixth[:, -1]]))


CAUSAL = [audio, convolutions, stateful, tokens, branches, explicit_states, dual_path]


def data_for(model, rows=4, steps=12):
    """A flat list of inputs. Sequences have masked steps: first, in between and last."""
    arrays = []
    for seed, x in enumerate(model.inputs):
        if x.name in ("h", "c", "speaker"):
            arrays.append(normal(rows, *x.shape[1:], seed=seed) * (x.name == "speaker"))
            continue
        shape = (rows, x.shape[1] or steps, *x.shape[2:])
        random = np.random.default_rng(seed)
        values = random.integers(1, 9, shape) if x.dtype == "int32" else random.normal(size=shape)
        values[0, [0, 3, 4]] = values[-1, -2:] = 0
        arrays.append(values.astype(x.dtype))
    return arrays


def whole(model, arrays):
    """The flat outputs of the model, from zero states."""
    keras_rnn.reset_states(model)
    structure = model.inputs[0] if len(arrays) == 1 else model.input
    outputs = model(keras.tree.pack_sequence_as(structure, list(map(to_tensor, arrays))))
    return list(map(ops.convert_to_numpy, keras.tree.flatten(outputs)))


def assert_streams_like(model, shapes, run):
    """`run` takes and returns flat lists; `shapes` are those of its inputs."""
    arrays = data_for(model)
    expected = whole(model, arrays)
    given = [a for a, x in zip(arrays, model.inputs, strict=True) if x.name not in ("h", "c")]
    states = [np.zeros((4, *shape[1:]), "float32") for shape in shapes[len(given) :]]
    history = []
    for t in range(given[0].shape[1]):
        frame = [x[:, t] if x.ndim > len(s) else x for x, s in zip(given, shapes, strict=False)]
        outputs = keras.tree.flatten(run(frame + states))
        history.append(list(map(ops.convert_to_numpy, outputs)))
        states = outputs[len(outputs) - len(states) :]
    for y, frames in zip(expected, zip(*history, strict=True), strict=False):
        assert_close(np.stack(frames, 1) if y.ndim > frames[0].ndim else frames[-1], y)
