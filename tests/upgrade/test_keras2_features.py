"""One feature of Keras 2 at a time, with tf-keras as the oracle."""

import contextlib
import json
import shutil
import warnings

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from support import DATA, IS_OLD_KERAS, normal, run_python
from upgrade.archives import set_release

import keras_rnn
from keras_rnn import weights

pytestmark = pytest.mark.integration
X = normal(4, 6, 3)
PADDED = X * (np.arange(6) < np.array([6, 4, 2, 5])[:, None])[..., None]
needs_keras_3_16 = pytest.mark.skipif(IS_OLD_KERAS, reason="a limit of earlier Keras")
each_format = pytest.mark.parametrize("suffix", [".h5", ".keras", ".tf"])


def randomized(model):
    random = np.random.default_rng(0)
    model.set_weights(
        [random.uniform(0.1, 0.9, w.shape) - 0.5 * (w.ndim > 1) for w in model.get_weights()]
    )
    return model


def chain(old, *layers, shape=(6, 3)):
    return randomized(old.Sequential([old.Input(shape), *layers]))


@contextlib.contextmanager
def without_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def edit_config(path, edit):
    with h5py.File(path, "r+") as file:
        file.attrs["model_config"] = edit(file.attrs["model_config"])


def test_it_needs_no_tf_keras_and_takes_any_suffix(old, saved, tmp_path):
    original = chain(old, old.layers.GRU(2))
    shutil.copy(saved(original), tmp_path / "model.hdf5.best")
    code = """
        import sys, numpy as np, keras_rnn
        sys.modules["tf_keras"] = None
        print(float(keras_rnn.load_model(sys.argv[1])(np.ones((1, 6, 3)))[0, 0]))
    """
    printed = run_python(code, tmp_path / "model.hdf5.best")
    assert float(printed) == pytest.approx(float(original(np.ones((1, 6, 3)))[0, 0]), abs=1e-6)


@pytest.mark.parametrize("penalty", [None, "l2"])
def test_the_old_hard_sigmoid_keeps_outputs_and_penalties(old, saved, assert_loads, penalty):
    gates = {"recurrent_activation": "hard_sigmoid", "kernel_regularizer": penalty}
    original = chain(
        old,
        old.layers.LSTM(3, activation="hard_sigmoid", return_sequences=True, **gates),
        old.layers.Reshape((6, 3, 1)),
        old.layers.ConvLSTM1D(2, 2, return_sequences=True),
        old.layers.Reshape((6, 4)),
        old.layers.GRU(2, **gates),
    )
    original.compile("sgd", "mse")
    model = assert_loads(saved(original), 3 * X, original(3 * X))
    y = np.zeros((4, 2))
    assert model.test_on_batch(X, y) == pytest.approx(original.test_on_batch(X, y), rel=1e-5)
    assert (model.layers[-1].recurrent_activation is keras.activations.hard_sigmoid) == (
        not penalty
    )


def test_a_gru_from_before_reset_after(old, saved, assert_loads):
    original = chain(old, old.layers.GRU(2, reset_after=False, use_bias=False))
    edit_config(path := saved(original), lambda text: text.replace(', "reset_after": false', ""))
    assert_loads(path, X, original(X))


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_cudnn_layers(old, saved, assert_loads, kind):
    """tf-keras builds them without a GPU, and converts their weights for its own layers."""
    from tf_keras.src.layers.rnn import cudnn_gru, cudnn_lstm

    def make(cls):
        both = old.layers.Bidirectional(cls(4, return_sequences=True))
        return chain(old, both, old.Sequential([cls(2), old.layers.Dense(2)]))

    path = saved(make({"GRU": cudnn_gru.CuDNNGRU, "LSTM": cudnn_lstm.CuDNNLSTM}[kind]))
    plain = make(getattr(old.layers, kind))
    plain.load_weights(path)
    assert_loads(path, X, plain(X))

    both = keras_rnn.Bidirectional(getattr(keras_rnn, kind)(4, return_sequences=True))
    inner = keras.Sequential([getattr(keras_rnn, kind)(2), keras.layers.Dense(2)])
    rebuilt = keras.Sequential([keras.Input((6, 3)), both, inner])
    with without_warnings():
        rebuilt.load_weights(path)
    np.testing.assert_allclose(rebuilt(X), plain(X), atol=1e-5)


@pytest.mark.parametrize("sequences", [False, True])
def test_time_major_with_a_mask_inside_bidirectional(old, saved, assert_loads, sequences):
    layer = old.layers.Bidirectional(
        old.layers.LSTM(2, time_major=True, return_sequences=sequences)
    )
    original = chain(old, old.layers.Masking(), layer, old.layers.Dense(2), shape=(None, 3))
    x = PADDED.swapaxes(0, 1)
    assert_loads(saved(original), x, original(x))


def test_masks_end_and_join_where_they_did(old, saved, assert_loads):
    layers, inputs = old.layers, old.Input((6, 3))
    masked = layers.Masking()(inputs)
    sequences = [
        layers.Rescaling(2.0, 0.5)(masked),
        layers.Normalization(mean=[1, 2, 3], variance=[1, 4, 9])(masked),
        masked + 1,
        layers.Concatenate(axis=1)([masked, layers.Masking()(inputs[:, ::-1])]),
        layers.Subtract()([inputs + 1, masked]),
        old.Sequential([layers.Masking(), layers.Dense(2)])(inputs),
        layers.GlobalMaxPooling1D(keepdims=True)(layers.MultiHeadAttention(2, 2)(masked, masked)),
    ]
    original = randomized(old.Model(inputs, [layers.GRU(2)(x) for x in sequences]))
    assert_loads(saved(original), PADDED, original(PADDED))


@each_format
def test_shared_layers_and_dictionaries(old, saved, assert_loads, suffix):
    layers = old.layers
    shared = layers.Dense(3, name="in/out")
    first = old.Sequential([old.Input((6, 3)), shared, layers.Dense(3), layers.GRU(3)])
    second = old.Sequential([old.Input((6, 3)), layers.Dense(3), shared, layers.Dense(3)])
    inputs = {"b": old.Input((6, 3), name="b"), "a": old.Input((6, 3), name="a")}
    outputs = {"u": shared(first(inputs["a"])), "v": layers.Dense(3)(second(inputs["b"]))}
    original = randomized(old.Model(inputs, outputs))
    x = {"a": X, "b": PADDED}
    model = assert_loads(saved(original, suffix), x, original(x))
    assert model(x).keys() == {"u", "v"}
    assert model.count_params() == original.count_params()


def test_masks_that_are_given_in_a_call(old, saved, assert_loads):
    layers, inputs = old.layers, old.Input((6, 3))
    steps = tf.reduce_any(tf.not_equal(inputs, 0.0), axis=-1)
    pairs = steps[:, :, None] & steps[:, None]
    outputs = [
        layers.Softmax()(inputs, mask=steps[:, :, None]),
        layers.MultiHeadAttention(2, 2, dropout=0.1)(inputs, inputs, attention_mask=pairs),
    ]
    original = randomized(old.Model(inputs, outputs))
    assert_loads(saved(original), PADDED, original(PADDED))


@pytest.mark.parametrize("release", ["2.2.4", "2.2.4-tf", "2.4.0"])
def test_softmax_passed_the_mask_on_and_the_relu_of_tf_keras_dropped_it(
    old, saved, assert_loads, release
):
    layers, inputs = old.layers, old.Input((6, 3))
    masked, gru = layers.Masking()(inputs), layers.GRU(2)
    ends = [gru(layers.Activation("softmax", name="a")(masked)), gru(layers.ReLU()(masked))]
    original = randomized(old.Model(inputs, ends))
    edit_config(
        path := saved(original),
        lambda text: text.replace('"Activation"', '"Softmax"').replace(
            '"activation": "softmax"', '"axis": -1'
        ),
    )
    set_release(path, release)
    expected = original(PADDED)
    if release != "2.2.4":
        expected[1] = gru(np.maximum(PADDED, 0))
    assert_loads(path, PADDED, expected)


def test_names_stay_and_never_clash(old, saved, assert_loads):
    layers, inputs, shared = old.layers, old.Input((3,)), old.layers.Dense(3)
    towers = [
        old.Sequential([old.Input((3,)), shared, layers.Dense(3, name="head")], name=name)(inputs)
        for name in ("left", "right")
    ]
    x = layers.Dense(3, name="a_b")(layers.Dense(3, name="a/b")(inputs))
    total = layers.Add(name="add")([x, inputs]) + inputs
    original = randomized(old.Model(inputs, [*towers, total]))
    original.compile("sgd", dict.fromkeys(original.output_names, "mse"))
    keras.backend.clear_session()  # so that Keras 3 calls its first `+` "add"
    model = assert_loads(saved(original), X[:, 0], original(X[:, 0]))
    assert list(model.output_names) == original.output_names
    y = dict.fromkeys(original.output_names, X[:, 1])
    assert model.test_on_batch(X[:, 0], y) == pytest.approx(original.test_on_batch(X[:, 0], y))


def test_an_encoder_that_shares_the_input_stays_a_model(old, saved):
    inputs = old.Input((6, 3))
    encoder = old.Model(inputs, old.layers.GRU(2)(inputs), name="encoder")
    model = keras_rnn.load_model(saved(old.Model(inputs, old.layers.Dense(2)(encoder(inputs)))))
    np.testing.assert_allclose(model.get_layer("encoder")(X), encoder(X), atol=1e-5)


def test_frozen_directions(old, saved, assert_loads):
    both = [old.layers.Bidirectional(old.layers.GRU(3, return_sequences=True)) for _ in range(2)]
    original = chain(old, *both)
    both[0].trainable = False
    both[1].forward_layer.trainable = False  # which moves its weights, and no config records
    model = assert_loads(saved(original), X, original(X))
    assert len(model.trainable_weights) == 6


def test_a_wrapped_sequential_whose_config_is_a_list(old, saved, assert_loads):
    """As it was up to Keras 2.2.2."""

    def listed(text):
        config = json.loads(text)
        inner = config["config"]["layers"][1]["config"]["layer"]
        inner["config"] = inner["config"]["layers"]
        return json.dumps(config)

    original = chain(old, old.layers.TimeDistributed(chain(old, old.layers.Dense(2), shape=(3,))))
    edit_config(path := saved(original), listed)
    assert_loads(path, X, original(X))


def test_rare_layers(old, saved, assert_loads):
    layers, inputs = old.layers, old.Input((6, 3))
    x = layers.Dense(2, activation=layers.PReLU())(layers.Concatenate()([layers.Layer()(inputs)]))
    original = randomized(old.Model(inputs, old.backend.batch_flatten(x)))
    assert_loads(saved(original), X, original(X))


def test_a_lambda_as_an_activation_is_saved_by_name(old, saved, assert_loads):
    def cube(x):
        return x**3

    original = chain(old, old.layers.Dense(2, cube))
    assert_loads(saved(original), X, original(X), {"cube": lambda x: x**3})


def test_stateful_and_normalized(old, saved):
    (normalization := old.layers.Normalization()).adapt(X * 5 + 2)
    layers = [normalization, old.layers.LSTM(2, stateful=True)]
    original = old.Sequential([old.Input((6, 3), batch_size=4), *layers])
    model = keras_rnn.load_model(saved(original))
    for _ in range(2):
        np.testing.assert_allclose(model(X), original(X), atol=1e-5)


@pytest.mark.parametrize("suffix", [".keras", ".tf"])
def test_adapted_layers(old, tmp_path, assert_loads, suffix):
    layers = [old.layers.Normalization(), old.layers.Discretization(num_bins=4)]
    for layer in layers:
        layer.adapt(X * 5 + 2)
    inputs = old.Input((6, 3))
    original = old.Model(inputs, [layer(inputs) for layer in layers])
    original.save(path := tmp_path / f"old{suffix}")  # with traces, as by default
    assert_loads(path, X, original(X))


@needs_keras_3_16
def test_dropout_that_stays_on(old, saved):
    inputs = old.Input((6, 3))
    original = old.Model(inputs, old.layers.Dropout(0.5)(inputs, training=True))
    assert 0.2 < (keras_rnn.load_model(saved(original)).predict_on_batch(X) == 0).mean() < 0.8


@pytest.mark.parametrize("suffix", [".keras", ".tf"])
def test_vocabularies(old, saved, assert_loads, suffix):
    (words := old.layers.TextVectorization()).adapt(["the cat sat", "the café shut", "a cat"])
    layers = [words, old.layers.Embedding(9, 3, mask_zero=True), old.layers.LSTM(2)]
    original = old.Sequential([old.Input((), dtype="string"), *layers])
    x = tf.constant(["The café sat", "a dog", "cat"])
    assert_loads(saved(original, suffix), x, original(x))

    letters = old.layers.StringLookup(vocabulary=list("zya"))
    (numbers := old.layers.IntegerLookup()).adapt([3, 3, 1, 0])
    original = old.Sequential([old.Input((None,), dtype="string"), letters, numbers])
    x = tf.constant([list("azyq")])
    assert_loads(saved(original, suffix), x, original(x))


@each_format
def test_a_lambda_is_named_and_replaced_but_never_run(old, saved, assert_loads, suffix):
    scale = old.layers.Lambda(lambda x, by: x * by, name="scale", arguments={"by": 3})
    last = old.layers.Lambda(lambda x: x[:, -1], name="last")
    original = chain(old, scale, old.layers.GRU(2, return_sequences=True), last)
    path = saved(original, suffix)
    with pytest.raises(ValueError, match=r"'scale' \(a Lambda.*'last' \(a Lambda.*custom_objects"):
        keras_rnn.load_model(path)

    def times(x, by):
        return x * by

    assert_loads(path, X, original(X), {"scale": times, "last": lambda x: x[:, -1]})


def attention_class(module, ops):
    class Pooling(module.layers.Layer):
        def __init__(self, units, regularizer=None, **kwargs):
            super().__init__(**kwargs)
            self.units, self.regularizer = units, module.regularizers.get(regularizer)
            self.hidden = [module.layers.Dense(units, "tanh") for _ in range(2)]
            self.score = module.layers.Dense(1)

        def build(self, shape):
            self.shift = self.add_weight(name="shift", shape=(shape[-1],), trainable=False)
            self.gain = self.add_weight(
                name="gain", shape=(shape[-1],), regularizer=self.regularizer
            )
            for layer, width in zip((*self.hidden, self.score), (shape[-1], 3, 3), strict=True):
                with tf.name_scope(layer.name):
                    layer.build((None, None, width))

        def call(self, x):
            scores = self.score(self.hidden[1](self.hidden[0](x * self.gain + self.shift)))
            return ops.sum(x * ops.exp(scores), axis=1)

        def get_config(self):
            own = {
                "units": self.units,
                "regularizer": module.regularizers.serialize(self.regularizer),
            }
            return super().get_config() | own

    return Pooling


@each_format
def test_a_custom_layer(old, saved, assert_loads, suffix):
    attention = attention_class(old, old.backend)(3, old.regularizers.l2(0.1))
    original = chain(old, old.layers.GRU(3, return_sequences=True), attention)
    path = saved(original, suffix)
    with pytest.raises(ValueError, match=r"'Pooling' \(the class of layer"):
        keras_rnn.load_model(path)
    assert_loads(path, X, original(X), {"Pooling": attention_class(keras, keras.ops)})


def block_classes(module):
    class Block(module.layers.Layer):
        """Without `get_config`, so that Keras 2 records neither its name nor that it is frozen."""

        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.norm = module.layers.BatchNormalization()
            self.steps = module.Sequential([module.layers.Dense(3), module.layers.Dense(3)])

        def call(self, x):
            return self.steps(self.norm(x))

    class Doubled(module.layers.GRU):
        def call(self, sequences, initial_state=None, mask=None, training=None):
            return 2 * super().call(sequences)

    return {"Block": Block, "Doubled": Doubled}


@pytest.mark.filterwarnings("ignore:`build..` was called")
@pytest.mark.parametrize("suffix", [".h5", ".tf"])
def test_custom_layers_without_a_name_and_a_subclassed_gru(old, saved, assert_loads, suffix):
    block, doubled = block_classes(old).values()
    original = chain(old, block(), block(), doubled(2))
    original.layers[1].trainable = False
    assert_loads(saved(original, suffix), X, original(X), block_classes(keras))


def subclass(module):
    class Net(module.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.tail = module.layers.Dense(3)
            self.stack = [module.layers.GRU(3, return_sequences=True) for _ in range(2)]
            self.front = module.layers.Dense(3)

        def call(self, x):
            return self.tail(self.stack[1](self.stack[0](self.front(x))))

        def get_config(self):
            return {}

    return Net


@pytest.mark.parametrize("suffix", [".keras", ".tf"])
def test_a_subclassed_model(old, saved, assert_loads, suffix):
    (original := subclass(old)())(X)
    path = saved(randomized(original), suffix)
    with pytest.raises(ValueError, match=r"'Net' \(the class"):
        keras_rnn.load_model(path)
    model = assert_loads(path, X, original(X), {"Net": subclass(keras)})
    assert type(model.stack[0]) is keras_rnn.GRU


def test_an_unknown_operation_is_named_and_replaced(old, saved, assert_loads):
    inputs = old.Input((6, 3))
    original = old.Model(inputs, old.layers.GRU(2)(tf.math.atan2(inputs, inputs + 1)))
    with pytest.raises(ValueError, match=r"TensorFlow's math.atan2"):
        keras_rnn.load_model(path := saved(original))
    assert_loads(path, X, original(X), {"math.atan2": lambda y, x: keras.ops.arctan2(y, x)})


@pytest.mark.parametrize(
    "suffix", [".h5", *(pytest.param(s, marks=pytest.mark.release) for s in (".keras", ".tf"))]
)
def test_losses_metrics_and_the_optimizer(old, saved, suffix):
    inputs = old.Input((6, 3))
    h = old.layers.LSTM(3)(inputs)
    heads = [old.layers.Dense(2, "softmax", name=name)(h) for name in "ab"]
    original = randomized(old.Model(inputs, heads))
    schedule = old.optimizers.schedules.ExponentialDecay(0.1, 10, 0.5)
    original.compile(
        old.optimizers.SGD(schedule, clipnorm=1.0),
        {
            "a": "kullback_leibler_divergence",
            "b": old.losses.CategoricalCrossentropy(label_smoothing=0.1),
        },
        ["accuracy", "mae"],
        loss_weights={"a": 2.0, "b": 0.5},
    )
    y = [np.eye(2)[[0, 1, 1, 0]]] * 2
    original.test_on_batch(X, y)
    model = keras_rnn.load_model(saved(original, suffix))
    for _ in range(2):
        model.reset_metrics()
        expected = original.train_on_batch(X, y, return_dict=True)
        assert model.train_on_batch(X, y, return_dict=True) == pytest.approx(expected, rel=1e-4)


def test_an_old_decay_and_a_missing_loss(old, saved):
    def odd(y, predicted):
        return tf.abs(y - predicted)

    original = chain(old, old.layers.GRU(2))
    original.compile(old.optimizers.legacy.SGD(0.5, decay=0.5), odd)
    path = saved(original)
    with pytest.warns(UserWarning, match="not compiled.*'odd'"):
        assert not keras_rnn.load_model(path).compiled
    model, y = keras_rnn.load_model(path, custom_objects={"odd": odd}), np.ones((4, 2), "float32")
    for one in (model, original) * 3:
        one.train_on_batch(X, y)
    np.testing.assert_allclose(model(X), original(X), atol=1e-5)


def test_clipnorm_outside_tensorflow_was_global(old, saved):
    original = chain(old, old.layers.Dense(2))
    original.compile(old.optimizers.legacy.SGD(1.0, clipnorm=0.1), "mse")
    set_release(path := saved(original), "2.2.4")
    original.compile(old.optimizers.legacy.SGD(1.0, global_clipnorm=0.1), "mse")
    for one in (model := keras_rnn.load_model(path), original):
        one.train_on_batch(X, X[..., :2])
    np.testing.assert_allclose(model(X), original(X), atol=1e-5)


def test_it_can_be_frozen_streamed_and_converted(old, saved):
    layers, inputs = old.layers, old.Input((None, 3))
    x = layers.Masking()(inputs * 2)
    y = layers.GRU(3, recurrent_activation="hard_sigmoid", return_sequences=True, name="gru")(x)
    original = randomized(old.Model(inputs, layers.Dense(2, "hard_sigmoid")(layers.Add()([x, y]))))
    model, expected = keras_rnn.load_model(saved(original)), original(PADDED)
    np.testing.assert_allclose(keras_rnn.freeze(model)(PADDED), expected, atol=1e-5)
    np.testing.assert_allclose(keras_rnn.freeze(model).stream(4).run(X), original(X), atol=1e-5)
    w = weights.from_keras(model.get_layer("gru"))
    np.testing.assert_allclose(w.run(X), original.get_layer("gru")(X), atol=1e-5)


def test_a_model_that_0_2_upgraded_still_opens():
    with np.load(DATA / "model_0.2_upgraded.npz") as arrays:
        model = keras.models.load_model(DATA / "model_0.2_upgraded.keras")
        np.testing.assert_allclose(model(arrays["x"]), arrays["y"], atol=1e-5)


def test_stock_load_model_of_a_decoder_and_a_masked_merge(old, saved):
    layers, inputs = old.layers, old.Input((6, 3))
    _, *states = layers.Bidirectional(layers.LSTM(2, return_state=True))(inputs)
    outputs = layers.Bidirectional(layers.LSTM(2))(inputs, initial_state=states)
    original = randomized(old.Model(inputs, outputs))
    ours = {"LSTM": keras_rnn.LSTM, "Bidirectional": keras_rnn.Bidirectional}
    np.testing.assert_allclose(
        keras.models.load_model(saved(original), ours)(X), original(X), atol=1e-5
    )

    merged = layers.Add(name="sum")([inputs, layers.Masking()(inputs)])
    original = randomized(old.Model(inputs, layers.LSTM(2)(merged)))
    model = keras.models.load_model(saved(original), ours)
    np.testing.assert_allclose(model(PADDED), original(PADDED), atol=1e-5)
