"""What `diagnose` says of the loss, the targets and a model that cannot run."""

import keras
import numpy as np
import pytest
from keras import losses, ops
from support import normal, release_from

import keras_rnn
from keras_rnn import diagnose

L, K = keras.layers, keras_rnn
X = normal(80, 10, 3)
VALUES = X[:, -1, 0]
BITS, CLASSES = (VALUES > 0).astype("float32"), X[:, -1].argmax(axis=1)
ONE_HOT, TAGS = np.eye(3)[CLASSES], (X[:, -1] > 0).astype("float32")
TEXT = np.random.default_rng(0).integers(1, 9, (80, 11))
PADDED = TEXT * (np.arange(11) < np.random.default_rng(1).integers(4, 12, (80, 1)))
WAVES = np.sin(np.arange(41) / 20 + 3 * normal(80, 1))[..., None].astype("float32")
SPARSE, CATEGORICAL, BINARY = (
    f"{kind}_crossentropy" for kind in ("sparse_categorical", "categorical", "binary")
)
SEQUENCE = {"return_sequences": True}

pytestmark = pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::UserWarning")


def found(layers, loss, y, x=X):
    keras.utils.set_random_seed(0)
    model = layers if isinstance(layers, keras.Model) else keras.Sequential(layers)
    model.compile("adam", loss)
    return diagnose(model, x, y).findings


def head(units, activation=None, *after):
    return [K.GRU(4), L.Dense(units, activation), *after]


class Coded(keras.Model):
    def __init__(self, activation, function):
        super().__init__()
        self.layers_, self.function = keras.Sequential(head(3, activation)), function

    def call(self, x):
        return self.function(self.layers_(x))


class Squared(keras.Loss):
    def call(self, y, p):
        return ops.mean((y - p) ** 2, axis=-1)


def late(labels, value):
    return np.append(labels[:-1], value)


def two_heads():
    h = K.GRU(4)(x := keras.Input((10, 3)))
    return keras.Model(x, [L.Dense(1, name="a")(h), L.Dense(3, "softmax", name="b")(h)])


def from_logits():
    return losses.SparseCategoricalCrossentropy(from_logits=True)


OUTPUT, TARGETS = "wrong_output", "wrong_targets"
MISTAKES = {
    "one unit": (lambda: head(1, "sigmoid"), CATEGORICAL, BITS, OUTPUT, "always 0"),
    "two softmaxes": (lambda: head(3, "softmax", L.Softmax()), SPARSE, CLASSES, OUTPUT, "already"),
    "softmax for logits": (lambda: head(3, "softmax"), from_logits(), CLASSES, OUTPUT, "takes"),
    "one-hot": (lambda: head(3, "softmax"), SPARSE, ONE_HOT, TARGETS, "look one-hot"),
    "class numbers": (lambda: head(3, "softmax"), CATEGORICAL, CLASSES, TARGETS, "use sparse"),
    "a late label": (lambda: head(3, "softmax"), SPARSE, late(CLASSES, 3), TARGETS, "0 to 2"),
    "broadcast": (lambda: head(3), "mse", VALUES, TARGETS, "(batch, 3)"),
    "second output": (two_heads, ["mse", SPARSE], [VALUES, CLASSES + 1], TARGETS, "1 to 3"),
    "one unit, sparse": (lambda: head(1, "sigmoid"), SPARSE, BITS, OUTPUT, "always 0"),
    "one unit, cosine": (lambda: head(1), "cosine_similarity", VALUES, OUTPUT, "directions"),
    "softmax in code": (lambda: Coded("softmax", ops.softmax), SPARSE, CLASSES, OUTPUT, "already"),
    "both in code": (
        lambda: Coded(None, lambda h: ops.softmax(ops.softmax(h))),
        SPARSE,
        CLASSES,
        OUTPUT,
        "already",
    ),
    "dropout between": (
        lambda: head(3, "softmax", L.Dropout(0.1), L.Activation("softmax")),
        SPARSE,
        CLASSES,
        OUTPUT,
        "already",
    ),
    "weights between": (
        lambda: head(3, "softmax", L.Dense(3, "softmax")),
        SPARSE,
        CLASSES,
        OUTPUT,
        "already",
    ),
    "two sigmoids": (
        lambda: head(1, "sigmoid", L.Activation("sigmoid")),
        BINARY,
        BITS,
        OUTPUT,
        "already",
    ),
    "code for logits": (lambda: Coded(None, ops.softmax), from_logits(), CLASSES, OUTPUT, "takes"),
    "sigmoid for logits": (
        lambda: head(1, "sigmoid"),
        losses.BinaryCrossentropy(from_logits=True),
        BITS,
        OUTPUT,
        "takes",
    ),
    "relu for probabilities": (lambda: head(1, "relu"), BINARY, BITS, OUTPUT, "needs prob"),
    "sigmoids for classes": (lambda: head(3, "sigmoid"), SPARSE, CLASSES, OUTPUT, "sum to 1"),
    "several classes": (lambda: head(3, "softmax"), CATEGORICAL, TAGS, OUTPUT, "sums to 1"),
    "negative label": (lambda: head(3), from_logits(), late(CLASSES, -1), TARGETS, "from -1"),
    "fractions": (lambda: head(3, "softmax"), SPARSE, VALUES**2 % 2, TARGETS, "whole"),
    "signs": (lambda: head(1, "sigmoid"), BINARY, 2 * BITS - 1, TARGETS, "from 0 to 1"),
    "three classes": (lambda: head(1, "sigmoid"), BINARY, CLASSES, TARGETS, "from 0 to 1"),
    "two units": (lambda: head(2, "softmax"), BINARY, BITS, TARGETS, "use sparse"),
    "small, under relu": (lambda: head(1, None, L.ReLU()), "mse", VALUES / 50, OUTPUT, "range"),
    "softplus, flattened": (
        lambda: head(1, "softplus", L.Flatten()),
        "mae",
        VALUES,
        OUTPUT,
        "range",
    ),
    "last GRU": (lambda: [K.GRU(1)], "mse", 3 * VALUES, OUTPUT, "range"),
    "steps for one target": (
        lambda: [K.GRU(4, **SEQUENCE), L.Dense(1)],
        "mse",
        VALUES,
        TARGETS,
        "return_seq",
    ),
    "one output for steps": (lambda: head(1), "mse", X[..., :1], TARGETS, "return_seq"),
    "hinge": (lambda: head(1, "sigmoid"), "hinge", BITS, OUTPUT, "negative"),
    "poisson": (lambda: head(1), "poisson", CLASSES, OUTPUT, "logarithm"),
    "percentage": (lambda: head(1), "mape", CLASSES, TARGETS, "some are 0"),
    "own logarithm": (lambda: head(1), lambda y, p: ops.log(p), VALUES, "non_finite_loss", "log"),
    "own rounding": (lambda: head(1), lambda y, p: y - ops.round(p), VALUES, "no_gradient", "zero"),
    "own broadcast": (lambda: head(1), Squared(), VALUES, TARGETS, "broadcasts"),
    "own error": (lambda: head(2), lambda y, p: y - p, TAGS, "cannot_run", "The loss"),
}


@pytest.mark.integration
@pytest.mark.parametrize("name", release_from(8, list(MISTAKES)))
def test_a_mistake_in_the_task_is_the_only_finding(name):
    make, loss, y, kind, words = MISTAKES[name]
    (finding,) = found(make(), loss, y)
    assert finding.kind == kind
    assert words in finding.message


def tagger(*layers, masks=False):
    return [L.Embedding(9, 4, mask_zero=masks), *layers, L.Dense(9, "softmax")]


def both_ways():
    return K.Bidirectional(K.GRU(4, **SEQUENCE), name="it")


def attending(is_causal):
    h = K.GRU(4, **SEQUENCE)(L.Embedding(9, 4)(x := keras.Input((10,), dtype="int32")))
    h = h + L.MultiHeadAttention(1, 2, name="it")(h, h, use_causal_mask=is_causal)
    return keras.Model(x, L.Dense(9, "softmax")(h))


def convolving(padding):
    return [L.Conv1D(4, 3, padding=padding, name="it"), K.GRU(4, **SEQUENCE), L.Dense(1)]


def translator():
    source, target = (keras.Input((10,), dtype="int32") for _ in range(2))
    state = K.GRU(4)(L.Embedding(9, 4)(source))
    h = K.GRU(4, **SEQUENCE)(L.Embedding(9, 4)(target), initial_state=state)
    return keras.Model([source, target], L.Dense(9, "softmax")(h))


def next_steps(data, shift=1):
    return data[:, shift:], data[:, :-shift]


LEAKS = {
    "padded text": (lambda: tagger(both_ways(), masks=True), SPARSE, *next_steps(PADDED)),
    "smooth and scaled": (lambda: convolving("same"), "mse", 2 * WAVES[:, 1:] + 1, WAVES[:, :-1]),
    "attention": (lambda: attending(False), SPARSE, *next_steps(TEXT)),
    "one-hot": (
        lambda: [both_ways(), L.Dense(9, "softmax")],
        SPARSE,
        TEXT[:, 1:],
        np.eye(9)[TEXT[:, :-1]],
    ),
    "one feature, three ahead": (lambda: [both_ways(), L.Dense(1)], "mse", X[:, 3:, 1], X[:, :-3]),
    "backwards": (
        lambda: tagger(K.GRU(4, go_backwards=True, name="it", **SEQUENCE)),
        SPARSE,
        *next_steps(TEXT),
    ),
}


@pytest.mark.integration
@pytest.mark.parametrize("name", release_from(2, list(LEAKS)))
def test_a_layer_that_sees_its_target_is_named(name):
    make, *task = LEAKS[name]
    assert [finding[:2] for finding in found(make(), *task)] == [("target_leak", "it")]


def fill(x):
    return ops.where(ops.isnan(x), 0.0, x)


def known_errors(y, p):
    return ops.where(ops.isnan(y), 0.0, fill(y) - p) ** 2


class Imputing(keras.Layer):
    state_size = 3

    def build(self, shape):
        self.kernel = self.add_weight((3, 3), "orthogonal")

    def call(self, x, states):
        h = ops.tanh(ops.where(ops.isnan(x), states[0], x) @ self.kernel + states[0] / 2)
        return h, [h]


HOLES = np.where(normal(80, 10, 3, seed=4) > 1.3, np.nan, X)
HEALTHY = {
    "imputing cell": (lambda: [K.RNN(Imputing()), L.Dense(1)], "mse", VALUES, HOLES),
    "language model": (
        lambda: tagger(K.GRU(4, **SEQUENCE), masks=True),
        SPARSE,
        *next_steps(PADDED),
    ),
    "tagger": (lambda: tagger(both_ways()), SPARSE, TEXT % 3, TEXT),
    "missing targets": (lambda: head(3), known_errors, HOLES[:, -1]),
    "imputing layer": (lambda: [L.Lambda(fill), *head(1)], "mse", VALUES, HOLES),
    "denoiser": (lambda: [both_ways(), L.Dense(1)], "mse", WAVES, WAVES + normal(80, 41, 1) / 20),
    "autoencoder": (lambda: [both_ways(), L.Dense(1)], "mse", WAVES, WAVES),
    "reversing autoencoder": (
        lambda: [K.GRU(4), L.RepeatVector(10), K.GRU(4, **SEQUENCE), L.Dense(3)],
        "mse",
        X[:, ::-1],
    ),
    "causal convolution": (lambda: convolving("causal"), "mse", *next_steps(WAVES)),
    "too short to see": (lambda: convolving("same"), "mse", *next_steps(WAVES, 4)),
    "causal attention": (lambda: attending(True), SPARSE, *next_steps(TEXT)),
    "teacher forcing": (translator, SPARSE, TEXT[:, 1:], [TEXT[:, :-1]] * 2),
    "logits": (lambda: head(3), from_logits(), CLASSES[:, None]),
    "log softmax": (lambda: head(3, "log_softmax"), from_logits(), CLASSES),
    "ignored class": (
        lambda: head(3, "softmax"),
        losses.SparseCategoricalCrossentropy(ignore_class=-1),
        CLASSES - 1,
    ),
    "soft labels": (lambda: head(3, None, L.Softmax()), "kl_divergence", 0.7 * ONE_HOT + 0.1),
    "several classes": (lambda: head(3, "sigmoid"), BINARY, TAGS),
    "booleans": (lambda: head(1, "sigmoid", L.Reshape(())), "ce", VALUES > 0),
    "hidden sigmoid": (lambda: head(3, "sigmoid", L.Dense(3, "softmax")), CATEGORICAL, ONE_HOT),
    "softmax in code": (lambda: Coded(None, ops.softmax), "crossentropy", CLASSES),
    "rescaled": (lambda: head(1, "tanh", L.Rescaling(4.0)), "huber", VALUES),
    "own class": (lambda: head(1), Squared(), VALUES[:, None]),
    "counts": (lambda: head(1, "exponential"), "poisson", CLASSES),
    "hinge": (lambda: head(1), "hinge", 2 * BITS - 1),
    "horizon": (lambda: head(10), "mse", X[..., :1]),
    "steps without an axis": (
        lambda: [K.GRU(4, **SEQUENCE), L.Dense(1, "sigmoid")],
        BINARY,
        X[..., 0] > 0,
    ),
    "quantiles": (lambda: head(3), lambda y, p: ops.abs(y - p), VALUES[:, None]),
    "speech": (
        lambda: [L.Masking(), both_ways(), L.Dense(9)],
        "ctc",
        TEXT[:, :2],
        X * (PADDED[:, :10, None] > 0),
    ),
    "two outputs": (two_heads, {"a": "mse", "b": SPARSE}, {"a": VALUES, "b": CLASSES}),
    "one of two outputs": (two_heads, [None, SPARSE], CLASSES),
}


@pytest.mark.integration
@pytest.mark.parametrize("name", release_from(4, list(HEALTHY)))
def test_a_sound_task_has_no_finding(name):
    make, *task = HEALTHY[name]
    assert found(make(), *task) == []


class HidesNaN(keras.Layer):
    def build(self, shape):
        self.scale = self.add_weight((), "ones")

    def call(self, x):
        return fill(x * self.scale)  # whose gradient is still NaN


def test_nan_that_reaches_only_the_gradient_or_that_is_not_filled_in():
    assert found([HidesNaN(), *head(1)], "mse", VALUES, HOLES)[0].kind == "non_finite_input"
    x = HOLES.copy()
    x[-1, 0, 0] = np.inf
    assert found([L.Lambda(fill), *head(1)], "mse", VALUES, x)[0].kind == "non_finite_input"


@pytest.mark.parametrize(
    ("make", "x", "words"),
    [
        (lambda: [K.GRU(4), K.GRU(4, name="it")], X, "ndim"),
        (lambda: [keras.Input((10, 5)), K.GRU(4, name="it")], X, "shape"),
        (
            lambda: [L.Embedding(9, 4, name="it"), K.GRU(4)],
            np.vstack([TEXT, TEXT[:1] + 8]),
            "[0, 9)",
        ),
    ],
    ids=["no sequence", "other features", "a late token"],
)
def test_a_model_that_cannot_run_is_reported(make, x, words):
    (finding,) = found(make(), "mse", None, x)
    assert finding.kind == "cannot_run"
    assert words in finding.message
    assert "\x1b" not in str(finding.message)
