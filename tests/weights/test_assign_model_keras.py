"""Whole models from what Keras and tf-keras saved. The model that was saved is the oracle."""

import functools
import re
import warnings

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from support import normal, only_tensorflow, shared, to_numpy
from weights.oracles import deepzip_windows
from weights.test_assign_model_torch import advice_in, assert_refused

import keras_rnn
from keras_rnn.weights import assign_model

X = normal(2, 5, 4)
TOKENS = np.array([[3, 1, 4, 1, 5], [6, 2, 6, 5, 3]])
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def old():
    return pytest.importorskip("tf_keras")


def randomized(model):
    random = np.random.default_rng(0)
    for weight in model.weights:
        low = 0.1 if "variance" in weight.name else -0.7
        weight.assign(random.uniform(low, 0.7, weight.shape).astype(to_numpy(weight).dtype))
    for layer in model.layers:
        getattr(layer, "finalize_state", list)()
    return model


def save(model, form, folder):
    path = str(folder / form.replace(" ", "_"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if form == "checkpoint":
            return tf.train.Checkpoint(model=model, step=tf.Variable(7)).save(path)
        if form == "export":
            model.export(path, verbose=False)
        else:
            (model.save_weights if "weights" in form else model.save)(path)
    return path


OLD_FORMS = "weights.h5", "whole.h5", "old.weights.h5", "whole.keras", "weights", "checkpoint"
NEW_FORMS = (
    "new.weights.h5",
    "whole.keras",
    "whole.h5",
    pytest.param("checkpoint", marks=only_tensorflow),
)


def some_of(forms, *always):
    return [f if f in always else pytest.param(f, marks=pytest.mark.release) for f in forms]


def assert_same(model, original, x=X):
    expected = to_numpy(original(x))
    assert expected.std() > 1e-3
    np.testing.assert_allclose(to_numpy(model(x)), expected, rtol=0, atol=1e-5)


def sequential(k, *stack):
    return k.Sequential([k.Input(X.shape[1:]), *stack])


def mixed(k):
    """Many of its layers have equal shapes."""
    m = k.layers
    inner = [m.Dense(4, "tanh"), m.BatchNormalization(), m.Dense(4, name="mix")]
    inner.append(m.Bidirectional(m.GRU(2, return_sequences=True, dropout=0.1)))
    inner[0].trainable = False
    twice = m.Conv1D(4, 2, padding="causal")
    x = k.Input((5,), batch_size=2, dtype="int32")
    y = m.Normalization()(m.Embedding(7, 4)(x))
    y = twice(sequential(k, *inner)(twice(y)))
    y = m.Bidirectional(m.GRU(2, return_sequences=True))(m.LayerNormalization()(y))
    y = m.DepthwiseConv1D(2)(m.SeparableConv1D(4, 2)(y))
    y = m.TimeDistributed(m.Dense(4))(y)
    return k.Model(x, m.LSTM(3, stateful=True)(y))


@functools.cache
def trained_mixed(k):
    original = randomized(mixed(k))
    original.compile("adam", "mse", metrics=["mae"])
    original.optimizer.build(original.trainable_variables)
    return original


def check_mixed(k, form, folder):
    original, model = trained_mixed(k), mixed(keras)
    assign_model(model, save(original, form, folder))
    original.layers[-1].reset_states()
    assert_same(model, original, TOKENS)


@pytest.mark.parametrize("form", some_of([*OLD_FORMS, "SavedModel"], *OLD_FORMS[:5]))
@pytest.mark.integration
def test_a_model_of_tf_keras(old, form, tmp_path):
    check_mixed(old, form, tmp_path)


@pytest.mark.parametrize("form", NEW_FORMS)
@pytest.mark.integration
def test_a_model_of_keras_3(form, tmp_path):
    check_mixed(keras, form, tmp_path)


def test_a_saved_model_tells_names_and_settings(old, tmp_path):
    stack = old.layers.Dense(4, "tanh", name="first"), old.layers.Dense(4, name="second")
    path = save(original := randomized(sequential(old, *stack)), "SavedModel", tmp_path)
    model = sequential(
        keras, keras.layers.Dense(4, "tanh", name="a"), keras.layers.Dense(4, name="b")
    )
    assert assign_model(model, path) == {"a": "first", "b": "second"}
    assert_same(model, original)
    assert_refused(model, path, "has activation=", names={"a": "second"})


@only_tensorflow
@pytest.mark.integration
def test_what_keras_3_exported(tmp_path):
    def build():
        m = keras.layers
        return sequential(
            keras, m.Dense(4), m.BatchNormalization(), m.Dropout(0.1), m.Dense(4), m.GRU(2)
        )

    original = randomized(build())
    assign_model(model := build(), save(original, "export", tmp_path))
    assert_same(model, original)


def subclassed(k):
    class Scale(k.layers.Layer):
        def build(self, shape):
            self.factor = self.add_weight(name="W", shape=shape[-1:])
            self.offset = self.add_weight(name="b", shape=shape[-1:])

        def call(self, x):
            return x * self.factor + self.offset

    class Model(k.Model):
        def __init__(self):
            super().__init__()
            self.last, self.first = k.layers.Dense(4, "tanh"), k.layers.Dense(4, "tanh")
            self.attention = k.layers.MultiHeadAttention(2, 2)
            self.scale = Scale()
            self.rnn = k.layers.GRU(4, return_sequences=True)
            self.tail = [k.layers.Dense(4), k.layers.TimeDistributed(k.layers.Dense(4))]
            self.gain = self.add_weight(name="gain", shape=(4,))

        def call(self, x):
            x = self.tail[1](self.tail[0](self.first(x)))
            return self.last(self.rnn(self.scale(self.attention(x, x)))) * self.gain

    (model := Model())(X)
    return model


@pytest.mark.integration(but=1)
@pytest.mark.parametrize(
    "form",
    some_of(["weights.h5", "old.weights.h5", "weights", "checkpoint"], "weights.h5", "checkpoint"),
)
def test_a_subclassed_model_of_tf_keras(old, form, tmp_path):
    original = randomized(subclassed(old))
    model, path, advice = subclassed(keras), save(original, form, tmp_path), {}
    if form == "weights.h5":  # it lacks the attributes
        advice = advice_in(assert_refused(model, path, "which is which"))
    assign_model(model, path, **advice)
    assert_same(model, original)


def test_a_subclassed_model_of_keras_3(tmp_path):
    original = randomized(subclassed(keras))
    assign_model(model := subclassed(keras), save(original, "new.weights.h5", tmp_path))
    assert_same(model, original)


def test_the_order_of_definition_is_not_that_of_a_graph(tmp_path):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.zenith, self.start = keras.layers.Dense(4), keras.layers.Dense(4)
            self.end = keras.layers.Dense(2)

        def call(self, x):
            return self.end(self.zenith(self.start(x)))

    (original := Model())(X)
    model = sequential(keras, *map(keras.layers.Dense, (4, 4, 2)))
    assert_refused(model, save(original, "new.weights.h5", tmp_path), "which is which")
    assert_refused(original, save(model, "other.weights.h5", tmp_path), "which is which")


@pytest.mark.parametrize("form", some_of(OLD_FORMS, "whole.h5", "weights"))
def test_a_stack_of_cells_fills_layers(old, form, tmp_path):
    cells = [old.layers.LSTMCell(4), old.layers.GRUCell(4), old.layers.LSTMCell(4)]
    original = randomized(sequential(old, old.layers.RNN(cells, return_sequences=True)))
    classes = keras_rnn.LSTM, keras_rnn.GRU, keras_rnn.LSTM
    model = sequential(keras, *(one(4, return_sequences=True) for one in classes))
    assign_model(model, save(original, form, tmp_path))
    assert_same(model, original)


def test_the_names_that_keras_made_up_do_not_count(old, tmp_path):
    def build(k, *names):
        return sequential(k, *(k.layers.Dense(4, "tanh", name=name) for name in names))

    original = randomized(build(old, "dense_1", "dense_2"))
    path = save(original, "weights.h5", tmp_path)
    assign_model(model := build(keras, "dense", "dense_1"), path)
    assert_same(model, original)
    with pytest.raises(ValueError, match="which is which"):
        assign_model(build(keras, "dense_2", "dense_1"), path)


@pytest.mark.integration(but=1)
@pytest.mark.parametrize("form", ["weights.h5", "whole.keras", "checkpoint"])
def test_equal_names_win_over_the_order_of_branches(old, form, tmp_path):
    def build(k, step):
        x = k.Input(X.shape[1:])
        ends = [k.layers.GRU(3, name="left")(x), k.layers.GRU(3, name="right")(x)]
        ends = [
            k.layers.Activation(name)(y)
            for name, y in zip(("exponential", "tanh"), ends, strict=True)
        ]
        return k.Model(x, k.layers.Add()(ends[::step]))

    original = randomized(build(old, 1))
    assign_model(model := build(keras, -1), save(original, form, tmp_path))
    assert_same(model, original)


def with_hard_sigmoid(k, gate="hard_sigmoid"):
    m, arguments = k.layers, {"recurrent_activation": gate, "return_sequences": True}
    stack = m.GRU(4, reset_after=False, **arguments), m.Bidirectional(m.LSTM(3, **arguments))
    return sequential(k, *stack, m.Dense(2, gate))


@keras.saving.register_keras_serializable("test_assign_model")
def old_slope(x):
    return keras.ops.clip(0.2 * x + 0.5, 0, 1)


@pytest.mark.integration
@pytest.mark.parametrize(
    "form", some_of(["weights.h5", "whole.h5", "whole.keras", "weights"], "whole.h5", "weights")
)
def test_the_hard_sigmoid_of_keras_2(old, form, tmp_path):
    original = randomized(with_hard_sigmoid(old))
    path = save(original, form, tmp_path)
    for gate in ("hard_sigmoid", old_slope):
        result = assign_model(model := with_hard_sigmoid(keras, gate), path)
        assert ("steeper" in str(result)) == (gate == "hard_sigmoid")
        assert_same(model, original)


@pytest.mark.parametrize("form", NEW_FORMS[:1] + NEW_FORMS[2:])
def test_the_hard_sigmoid_of_keras_3(form, tmp_path):
    original = randomized(with_hard_sigmoid(keras))
    assign_model(model := with_hard_sigmoid(keras), save(original, form, tmp_path))
    assert_same(model, original)


def test_a_slope_that_cannot_be_made_up_for_is_refused(old, tmp_path):
    def build(k, gate="hard_sigmoid"):
        return sequential(k, k.layers.Dense(2), k.layers.Activation(gate, name="gate"))

    original = randomized(build(old))
    for form in ("weights.h5", "old.weights.h5"):
        path = save(original, form, tmp_path)
        assert_refused(build(keras), path, "'gate' uses hard_sigmoid, and Keras 2")
        assign_model(model := build(keras, old_slope), path)
        assert_same(model, original)


@pytest.mark.parametrize("form", ["whole.h5", "whole.keras"])
def test_a_config_is_compared(old, form, tmp_path):
    m = keras.layers
    gru = old.layers.Bidirectional(old.layers.GRU(4, "relu", reset_after=False), "sum")
    original = randomized(sequential(old, gru, old.layers.BatchNormalization(epsilon=0.1)))
    path = save(original, form, tmp_path)

    def build(merge_mode="sum", **changes):
        gru = m.GRU(4, **{"activation": "relu", "reset_after": False} | changes)
        return sequential(keras, m.Bidirectional(gru, merge_mode), m.BatchNormalization())

    assign_model(model := build(), path)
    assert_same(model, original)
    with pytest.raises(ValueError, match="has reset_after=False"):
        assign_model(build(reset_after=True), path)
    with pytest.raises(ValueError, match="has activation='relu'"):
        assign_model(build(activation="tanh"), path)
    assert_refused(build("mul"), path, "has merge_mode='sum'")


def test_activations_by_other_names(old, tmp_path):
    def softer(x):
        return x / 2

    def build(k, first, second):
        stack = k.layers.SimpleRNN(3, first, return_sequences=True), k.layers.SimpleRNN(3, second)
        return sequential(k, *stack)

    path = save(original := randomized(build(old, "swish", softer)), "whole.h5", tmp_path)
    assign_model(model := build(keras, "silu", lambda x: x / 2), path)
    assert_same(model, original)
    assert_refused(build(keras, "silu", "tanh"), path, "has activation='.*softer'")


def write_h5(path, groups, **attributes):
    with h5py.File(path, "w") as file:
        file.attrs.update(layer_names=np.array(list(groups), "S"), **attributes)
        for name, arrays in groups.items():
            file.create_group(name).update(arrays)
            file[name].attrs["weight_names"] = np.array(list(arrays), "S")
    return path


def arrays(**shapes):
    return {name: normal(*shape, seed=n) / 2 for n, (name, shape) in enumerate(shapes.items())}


@pytest.mark.parametrize(("name", "gates"), [("GRU", 3), ("LSTM", 4)])
def test_cudnn_layers_as_tf_keras_loads_them(old, name, gates, tmp_path):
    def build(k):
        return sequential(k, getattr(k.layers, name)(3), k.layers.Dense(2))

    cell = arrays(kernel=(4, 3 * gates), recurrent_kernel=(3, 3 * gates), bias=(6 * gates,))
    groups = {"cu_dnn_1": cell, "dense_1": arrays(kernel=(3, 2), bias=(2,))}
    groups = {g: {f"{g}/{role}:0": a for role, a in own.items()} for g, own in groups.items()}
    path = write_h5(tmp_path / "old.h5", groups, keras_version="2.2.4", backend="tensorflow")
    (original := build(old)).load_weights(path)
    assign_model(model := build(keras), path)
    assert_same(model, original)


def test_keras_1_as_tf_keras_loads_it(old, tmp_path):
    def build(k, gate="hard_sigmoid"):
        return sequential(
            k, k.layers.Conv1D(3, 2), k.layers.LSTM(3, "tanh", gate), k.layers.Dense(2)
        )

    shapes = {"W": (3, 3), "U": (3, 3), "b": (3,)}
    groups = {
        "convolution1d_1": arrays(convolution1d_1_W=(2, 1, 4, 3), convolution1d_1_b=(3,)),
        "lstm_1": arrays(**{f"lstm_1_{r}_{gate}": shapes[r] for gate in "icfo" for r in shapes}),
        "dense_1": arrays(dense_1_W=(3, 2), dense_1_b=(2,)),
    }
    path = write_h5(tmp_path / "old.h5", groups)
    (original := build(old)).load_weights(path)
    advice = advice_in(assert_refused(model := build(keras), path, "If that was Theano"))
    assign_model(model, path, **advice)
    assert_same(model, original)

    path = write_h5(tmp_path / "theano.h5", groups, backend="theano")
    advice = advice_in(assert_refused(model := build(keras, "sigmoid"), path, "hard_sigmoid by"))
    assign_model(model, path, **advice)
    assert np.array_equal(model.get_weights()[0], original.get_weights()[0][::-1])


def test_layers_that_share_the_scope_of_their_wrapper(tmp_path):
    def build():
        m = keras.layers
        stack = [m.Dense(4, use_bias=False), m.BatchNormalization(), m.Dense(4)]
        return sequential(keras, m.TimeDistributed(keras.Sequential([keras.Input((4,)), *stack])))

    original = randomized(build())
    roles = "kernel", "gamma", "beta", "kernel_1", "bias", "moving_mean", "moving_variance"
    values = map(to_numpy, original.trainable_weights + original.non_trainable_weights)
    own = {f"time_distributed_1/{r}:0": value for r, value in zip(roles, values, strict=True)}
    path = write_h5(tmp_path / "old.h5", {"time_distributed_1": own}, keras_version="2.2.4")
    assign_model(model := build(), path)
    assert_same(model, original)


@pytest.mark.parametrize("form", OLD_FORMS)
def test_a_damaged_file_changes_nothing(old, form, tmp_path):
    def build(k):
        return sequential(k, k.layers.Dense(3), k.layers.Dense(2))

    path, model = save(build(old), form, tmp_path), build(keras)
    before = model.get_weights()
    for file in sorted(set(tmp_path.iterdir()) - {tmp_path / "checkpoint"}):
        content = file.read_bytes()
        file.write_bytes(content[: len(content) // 2])
        with pytest.raises(ValueError, match=f"{re.escape(str(tmp_path))}.*damaged"):
            assign_model(model, path)
        file.write_bytes(content)
    assert all(map(np.array_equal, before, model.get_weights()))


def test_a_huge_array_is_not_read(tmp_path):
    path = write_h5(tmp_path / "old.h5", {"dense": {"dense/kernel:0": X}}, keras_version="2.2.4")
    with h5py.File(path, "a") as file:
        del file["dense/dense/kernel:0"]
        file.create_dataset("dense/dense/kernel:0", (10**6, 10**6), "float32")
    with pytest.raises(ValueError, match=r"\(1000000, 1000000\)"):
        assign_model(sequential(keras, keras.layers.Dense(2, use_bias=False)), path)


def test_deepzip_predicts_its_sequence_after_one_call():
    grus = [keras_rnn.Bidirectional(keras_rnn.GRU(32, return_sequences=s)) for s in (True, False)]
    head = keras.layers.Dense(64, "relu"), keras.layers.Dense(2, "softmax")
    model = keras.Sequential([keras.Input((64,)), keras.layers.Embedding(2, 32), *grus, *head])
    result = assign_model(model, shared("weights/deepzip-cudnngru/biGRU.hdf5"))
    assert [*result.values()][1:3] == ["bidirectional_1", "bidirectional_2"]

    windows, bits = deepzip_windows()
    assert np.sum(np.argmax(to_numpy(model(windows)), axis=1) == bits) == 400
