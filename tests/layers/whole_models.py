"""A seeded generator of masked stock Keras models, each with a loss, metrics and a batch."""

import random
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops


class Case(NamedTuple):
    model: keras.Model
    batch: tuple[Any, Any, Any]  # x, y, sample_weight
    recipe: str


@keras.saving.register_keras_serializable("tests")
class SumOverSteps(keras.Layer):
    """As attention layers are often written: the input's mask stays on an output without steps."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True

    def call(self, x):
        return ops.sum(x, axis=1)


@keras.saving.register_keras_serializable("tests")
class EverySecondStep(SumOverSteps):
    def call(self, x):
        return x[:, ::2]


@keras.saving.register_keras_serializable("tests")
class OldAttention(keras.Layer):
    """Its code for a mask is from Keras 2, and fails."""

    def call(self, x, mask=None):
        if mask is not None:
            x = x * keras.backend.cast(mask, "float32")[..., None]
        return x * ops.softmax(x, axis=1)


@keras.saving.register_keras_serializable("tests")
def for_each_value(y, prediction):
    return ops.square(y - prediction)


@keras.saving.register_keras_serializable("tests")
def for_each_row(y, prediction):
    return ops.mean(ops.abs(y - prediction), axis=tuple(range(1, len(y.shape))))


@keras.saving.register_keras_serializable("tests")
def for_the_batch(y, prediction):
    return ops.mean(ops.abs(y - prediction))


def recurrent(r, **flags):
    flags = {"go_backwards": r.random() < 0.2, "zero_output_for_mask": r.random() < 0.2, **flags}
    kind = r.choice(["GRU", "LSTM", "SimpleRNN", "cell", "stack"])
    if kind == "cell":
        return layers.RNN(layers.LSTMCell(4), **flags)
    if kind == "stack":
        return layers.RNN([layers.GRUCell(4), layers.GRUCell(4)], **flags)
    return getattr(layers, kind)(4, **flags)


def sequence_layer(r, x):
    unroll = x.shape[1] is not None and r.random() < 0.2
    layer = recurrent(r, return_sequences=True, unroll=unroll)
    if r.random() < 0.6:
        return layer(x)
    y = layers.Bidirectional(layer, r.choice(["concat", "sum", "mul", None]))(x)
    return layers.Maximum()(list(y)) if isinstance(y, (list, tuple)) else y


def decoder(r, x):
    _, *states = layers.LSTM(4, return_state=True)(x)
    return layers.LSTM(4, return_sequences=True)(x, initial_state=states)


def weighted_steps(r, x):
    return layers.Multiply()([x, layers.Softmax(axis=1)(layers.Dense(1)(x))])


def per_step(r, x):
    if x.shape[1] is None:  # where stock's TimeDistributed is broken
        return x
    inner = [
        lambda: layers.Dense(3),
        layers.Softmax,
        layers.BatchNormalization,
        lambda: keras.Sequential([layers.Dense(3), layers.Softmax()]),
    ]
    return layers.TimeDistributed(r.choice(inner)())(x)


def one_of(*makers):
    return lambda r, x: r.choice(makers)()(x)


def merge(r, x):
    kind = r.choice(["Add", "Subtract", "Multiply", "Average", "Minimum", "Concatenate"])
    other = r.choice([layers.Dense(x.shape[-1]), layers.Conv1D(x.shape[-1], 1)])(x)
    return getattr(layers, kind)()([x, other])


def attention(r, x):
    other = r.choice([x, layers.Conv1D(x.shape[-1], 1, strides=2)(x)])
    kind = r.randrange(4)
    if kind < 2:
        layer = [layers.Attention, layers.AdditiveAttention][kind]()
        return layer([x, other], use_causal_mask=r.random() < 0.3)
    layer = layers.MultiHeadAttention(2, 2) if kind == 2 else layers.GroupQueryAttention(2, 2, 1)
    return layer(x, other)


BLOCKS = {
    "recurrent": sequence_layer,
    "decoder": decoder,
    "weighted steps": weighted_steps,
    "per step": per_step,
    "merge": merge,
    "attention": attention,
    "joined in time": lambda r, x: layers.Concatenate(axis=1)([x, layers.Dense(x.shape[-1])(x)]),
    "normalisation": one_of(
        layers.BatchNormalization, layers.LayerNormalization, lambda: layers.GroupNormalization(1)
    ),
    "softmax": one_of(layers.Softmax, lambda: layers.Activation("softmax")),
    "convolution": one_of(
        lambda: layers.Conv1D(3, 2, padding="causal"),
        lambda: layers.MaxPooling1D(2, padding="same"),
        layers.UpSampling1D,
    ),
    "own layer": one_of(EverySecondStep, OldAttention),
}
POOLS = {
    "average": one_of(layers.GlobalAveragePooling1D),
    "average over features": lambda r, x: layers.GlobalAveragePooling1D(
        "channels_first" if x.shape[1] else "channels_last"
    )(x),
    "maximum": one_of(layers.GlobalMaxPooling1D),
    "last": lambda r, x: recurrent(r)(x),
    "both ends": lambda r, x: layers.Bidirectional(recurrent(r))(x),
    "sum": lambda r, x: layers.BatchNormalization()(SumOverSteps()(x)),
}
LOSSES = [
    *(
        cls
        for _, cls in sorted(vars(keras.losses).items())
        if isinstance(cls, type) and cls is not keras.losses.Loss and issubclass(cls, keras.Loss)
    ),
    lambda: keras.losses.CosineSimilarity(axis=1),
    lambda: keras.losses.Dice(axis=(1, 2)),
    lambda: keras.losses.MeanSquaredError(reduction="sum"),
    *(lambda f=f: f for f in (for_each_value, for_each_row, for_the_batch)),
]
METRICS = [
    *("accuracy", "mae", "mse", "cosine_similarity", "kl_divergence", "binary_accuracy"),
    *(for_each_value, for_each_row, for_the_batch),
    *(keras.metrics.RootMeanSquaredError, keras.metrics.AUC, keras.losses.Huber),
]


def front(r, rows, steps):
    """The input, a sequence with a mask that is made from it, and padded data."""
    numbers = np.random.default_rng(r.randrange(1000))
    lengths = numbers.integers(r.choice([0, 1, 1]), steps + 1, rows)
    valid = np.arange(steps) < np.maximum(lengths, steps * (np.arange(rows) == 0))[:, None]
    valid = valid[:, ::-1] if r.random() < 0.3 else valid
    kind = r.choice(["tokens", "tokens", "numbers", "video", "documents"])
    length = None if kind in ("tokens", "numbers") and r.random() < 0.4 else steps
    if kind == "tokens":
        inputs, data = keras.Input((length,), dtype="int32"), numbers.integers(1, 9, valid.shape)
        x = layers.Embedding(9, 4, mask_zero=True, embeddings_initializer="he_normal")(inputs)
    elif kind == "numbers":
        inputs, data = keras.Input((length, 3)), numbers.normal(size=(*valid.shape, 3))
        x = layers.Masking()(inputs)
    elif kind == "video":
        inputs, data = keras.Input((steps, 4, 4, 1)), numbers.normal(size=(*valid.shape, 4, 4, 1))
        x = layers.Masking()(inputs)
        per_frame = [layers.Conv2D(2, r.choice([1, 3])), layers.BatchNormalization(), layers.ReLU()]
        per_frame.append(r.choice([layers.Flatten, layers.GlobalAveragePooling2D])())
        for layer in per_frame:
            is_wrapped = layer is per_frame[0] or layer is per_frame[-1] or r.random() < 0.6
            x = layers.TimeDistributed(layer)(x) if is_wrapped else layer(x)
    else:
        inputs, data = (
            keras.Input((steps, 3), dtype="int32"),
            numbers.integers(0, 9, (rows, steps, 3)),
        )
        embedding = layers.Embedding(9, 4, mask_zero=True, embeddings_initializer="he_normal")
        pool = r.choice([lambda: layers.GRU(4), layers.GlobalAveragePooling1D, layers.Flatten])()
        x = layers.TimeDistributed(pool)(layers.TimeDistributed(embedding)(inputs))
    data = data * valid.reshape(valid.shape + (1,) * (data.ndim - 2))
    return inputs, x, data.astype(inputs.dtype), f"{kind} of length {length}"


def targets(r, loss, shape):
    numbers = np.random.default_rng(0)
    name = type(loss).__name__
    if name == "CTC":
        return numbers.integers(1, max(shape[-1], 2), (shape[0], 1))
    if name.startswith("Sparse") or name in ("Circle", "CategoricalGeneralizedCrossEntropy"):
        return numbers.integers(0, shape[-1], shape[:-1])
    y = (numbers.random(shape) < 0.5).astype("float32")
    return y[..., 0] if shape[-1] == 1 and r.random() < 0.6 else y


def generate(seed):
    """Stock Keras may well refuse the model, here or in training."""
    r = random.Random(seed)
    keras.utils.set_random_seed(seed)
    rows, steps = r.choice([(3, 5), (4, 4), (1, 3)])
    inputs, x, data, recipe = front(r, rows, steps)
    x = sequence_layer(r, x)
    for name in r.choices(list(BLOCKS), k=r.randint(0, 3)):
        x, recipe = BLOCKS[name](r, x), f"{recipe}, {name}"
    if r.random() < 0.4:
        name = r.choice(list(POOLS))
        x, recipe = POOLS[name](r, x), f"{recipe}, {name}"
    model = keras.Model(inputs, layers.Dense(r.choice([1, 4, 6]), "sigmoid")(x))

    loss = r.choice(LOSSES)()
    y = targets(r, loss, tuple(model(data).shape))
    is_like_output = y.dtype == "float32"
    metrics = r.sample(METRICS, 2) if is_like_output else ["accuracy"] * (y.shape != (rows, 1))
    metrics = [metric() if isinstance(metric, type) else metric for metric in metrics]
    weights = r.choice([None, None, (rows,), (rows, 1), y.shape[:2]])
    weights = None if weights is None else np.random.default_rng(1).random(weights, "float32")
    model.compile(
        keras.optimizers.SGD(0.1), loss, metrics=metrics[:1], weighted_metrics=metrics[1:]
    )
    names = [getattr(each, "__name__", each) for each in (loss, *metrics)]
    return Case(model, (data, y, weights), f"{recipe}; {names}; weights {np.shape(weights)}")
