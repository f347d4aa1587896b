"""The copy that `accelerate` makes predicts and trains as the stock model that it was made from."""

import functools
import pickle
import threading
import types

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import BACKEND, assert_close, normal, only_tensorflow, run_python

import keras_rnn
from keras_rnn import accelerate

X, Y = normal(2, 3, 2), normal(2, 1)
EAGER = {"run_eagerly": BACKEND != "jax"}


def small(cls=keras.Sequential):
    return cls([keras.Input((3, 2)), layers.GRU(2), layers.Dense(1)])


def assert_trains_alike(model, steps=2):
    fast = accelerate(model)
    before = fast.get_weights()
    model.reset_metrics()  # which older Keras leaves to the caller
    expected = [model.train_on_batch(X, Y) for _ in range(steps)]
    assert_close(fast.get_weights(), before, tolerance=0)
    assert_close([fast.train_on_batch(X, Y) for _ in range(steps)], expected)
    assert_close(fast.get_weights(), model.get_weights(), floor=1)
    return fast


class Warmup(keras.optimizers.schedules.LearningRateSchedule):
    """As in the tutorials, it has no config."""

    def __init__(self, peak):
        self.peak = peak

    def __call__(self, step):
        return self.peak * ops.cast(step + 1, "float32")


def without_decay_of(**which):
    optimizer = keras.optimizers.AdamW(0.1, weight_decay=2.0)
    optimizer.exclude_from_weight_decay(**which)
    return optimizer


OPTIMIZERS = {
    "excluded variables": lambda model: without_decay_of(var_list=model.weights[:1]),
    "excluded names": lambda model: without_decay_of(var_names=["kernel"]),
    "schedule": lambda model: keras.optimizers.Adam(Warmup(0.05)),
    "wrapped": lambda model: keras.optimizers.LossScaleOptimizer(
        without_decay_of(var_list=model.weights[1:])
    ),
    "accumulating": lambda model: keras.optimizers.SGD(
        0.1, 0.9, gradient_accumulation_steps=2, use_ema=True
    ),
}


@pytest.mark.integration(but=2)
@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_the_optimizer_keeps_its_settings_and_its_state(make, is_trained):
    model = small()
    model.compile(make(model), "mse", **EAGER)
    if is_trained:
        model.train_on_batch(X, Y)
    assert_trains_alike(model)


def test_what_was_set_after_construction():
    model = small()
    model.compile("sgd", "mse")
    model.run_eagerly = EAGER["run_eagerly"]
    model.optimizer.learning_rate, model.optimizer.clipvalue = 0.5, 0.2
    model.class_names, model.guard = ["a", "b"], threading.Lock()
    gru, dense = model.layers
    gru.cell.kernel.regularizer = keras.regularizers.L2(0.3)
    gru.cell.bias.trainable = False
    dense.kernel.constraint = keras.constraints.NonNeg()
    dense.activity_regularizer = keras.regularizers.L1(0.1)
    fast = assert_trains_alike(model)
    assert (fast.class_names, fast.run_eagerly) == (["a", "b"], model.run_eagerly)
    assert fast.class_names is not model.class_names


class Reservoir(keras.Layer):
    """Its config holds none of its numbers."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self._matrix = np.random.default_rng().normal(size=(2, 2)).astype("float32")
        self.options = types.SimpleNamespace(gain=1.0)
        self.inner = layers.Dense(2)
        self.mix = layers.Lambda(lambda x: x @ self.inner.kernel, output_shape=(2,))

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x):
        return self.mix(self.inner(ops.matmul(x, self._matrix))) * self.options.gain

    def save_own_variables(self, store):
        store["shape"] = self._matrix.shape

    def load_own_variables(self, store):
        assert store["shape"][()].tolist() == [2, 2]


def test_attributes_that_no_config_records():
    model = keras.Sequential([keras.Input((3, 2)), layers.GRU(2), Reservoir(), layers.Dense(1)])
    model.layers[1].options.gain = 0.3
    model.compile(keras.optimizers.SGD(0.1), "mse", **EAGER)
    fast = assert_trains_alike(model)
    assert [w.path for w in fast.weights] == [w.path for w in model.weights]


class Negating:
    def compile(self, sign):
        super().compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
        self._sign = sign

    def train_step(self, data):
        return super().train_step((data[0], self._sign * data[1]))


class NegatingSequential(Negating, keras.Sequential):
    pass


class NegatingGraph(Negating, keras.Model):
    def __init__(self, units):
        x = keras.Input((3, 2))
        head = layers.Dense(1)
        super().__init__(x, head(layers.GRU(units)(x)))
        self.head, self.seen = head, keras.metrics.Sum(name="seen")


@only_tensorflow
@pytest.mark.parametrize("make", [lambda: small(NegatingSequential), lambda: NegatingGraph(2)])
def test_a_subclass_keeps_its_own_steps(make):
    model = make()
    model.compile(sign=-1.0)
    fast = assert_trains_alike(model)
    assert type(fast).__bases__[0] is type(model)
    assert type(keras_rnn.to_stock(fast)) is type(model)
    assert getattr(fast, "head", fast.layers[-1]) is fast.layers[-1]


@pytest.mark.integration
def test_layers_that_wrappers_share_stay_shared():
    x, dense, cell = keras.Input((3, 2)), layers.Dense(2), layers.GRUCell(2)
    y = layers.TimeDistributed(dense)(layers.TimeDistributed(dense)(x))
    y = layers.RNN([cell, layers.GRUCell(1)])(layers.RNN(cell, return_sequences=True)(y))
    model = keras.Model(x, y)
    model.compile(keras.optimizers.SGD(0.1), "mse", **EAGER)
    assert_trains_alike(model)


class Head(layers.Dense):
    def penalized(self, y, prediction):
        return ops.mean(ops.square(y - prediction)) + ops.sum(ops.square(self.kernel))


def test_a_loss_that_is_a_method_of_a_layer():
    model = keras.Sequential([keras.Input((3, 2)), layers.GRU(2), Head(1)])
    model.compile(keras.optimizers.SGD(0.1), model.layers[1].penalized, **EAGER)
    assert_trains_alike(model)


def test_functions_that_read_the_models_weights_read_the_copys(monkeypatch):
    dense = layers.Dense(2)
    tied = layers.Lambda(lambda x: ops.matmul(x, ops.transpose(dense.kernel)), output_shape=(2,))
    model = keras.Sequential([keras.Input((3, 2)), dense, layers.GRU(2), tied])
    monkeypatch.setitem(globals(), "PENALIZED", [model])
    model.compile(keras.optimizers.SGD(0.1), lambda y, p: (y - p) ** 2 + penalty(), **EAGER)
    assert_trains_alike(model)


PENALIZED = []


def penalty():
    return sum(ops.sum(ops.square(w)) for model in PENALIZED for w in model.weights)


class Pooling(keras.Model):
    """Keras gives a model without `get_config` the default arguments for a config."""

    def __init__(self, takes_maximum=False, **kwargs):
        super().__init__(**kwargs)
        self.gru, self.dense = layers.GRU(2, return_sequences=True), layers.Dense(2)
        self.pool = (layers.GlobalMaxPool1D if takes_maximum else layers.GlobalAvgPool1D)()
        self.steps = [lambda x: self.gru(x), functools.partial(lambda k, x: k * self.dense(x), 2)]
        self.last_step = keras.remat(self.dense.__call__) if BACKEND == "tensorflow" else ops.copy

    def call(self, x):
        for step in self.steps:
            x = step(x)
        return self.pool(self.last_step(x))


@pytest.mark.filterwarnings("ignore:`build.*` was called")
@pytest.mark.parametrize("is_traced", [False, pytest.param(True, marks=only_tensorflow)])
def test_functions_in_attributes_call_the_copys_layers(is_traced):
    model = Pooling()
    model(X)
    if is_traced:
        import tensorflow as tf

        model.steps[1] = tf.function(model.steps[1])
    model.compile(keras.optimizers.SGD(0.1), "mse", **EAGER)
    model.train_on_batch(X, Y)
    assert_trains_alike(model)


class Scaling(keras.Model):
    def __init__(self, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        x = keras.Input((3, 2))
        self.graph = keras.Model(x, layers.GRU(2)(x) * factor)

    def call(self, x):
        return self.graph(x)


@pytest.mark.filterwarnings("ignore:`build.*` was called")
@pytest.mark.parametrize(("cls", "argument"), [(Pooling, True), (Scaling, 3.0)])
def test_a_config_that_gives_another_model_with_the_same_weights_is_refused(cls, argument):
    usual, model = cls(), cls(argument)
    expected = usual(X)
    assert_close(accelerate(usual)(X), expected)
    expected = model(X)
    with pytest.raises(ValueError, match=r"rebuilds it with other.*in_place=True"):
        accelerate(model)
    assert_close(accelerate(model, in_place=True)(X), expected)


@pytest.mark.integration
def test_pickles_open_in_a_process_that_has_not_imported_us(tmp_path):
    x = keras.Input((3, 2))
    models = [
        keras.Sequential([keras.Input((3, 2)), keras_rnn.LSTM(2)]),
        keras.Model(x, keras_rnn.GRU(2)(x)),
        accelerate(small()),
    ]
    assert all(b"keras_rnn.layers.pickling" in pickle.dumps(model) for model in models)
    assert b"keras_rnn" not in pickle.dumps(small())
    (tmp_path / "models").write_bytes(pickle.dumps((models, X)))
    program = """
        import pickle, sys
        models, x = pickle.load(open(sys.argv[1], "rb"))
        print(*(float(model(x)[0, 0]) for model in models))
    """
    found = run_python(program, tmp_path / "models").split()
    assert_close(np.array(found, float), np.array([float(m(X)[0, 0]) for m in models]))
