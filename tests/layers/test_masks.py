"""Masks that stock Keras would have dropped: what they reach, and what `accelerate` says."""

import contextlib
import warnings
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from support import (
    DATA,
    assert_close,
    normal,
    only_tensorflow,
    randomize,
    stock_drops_masks,
    to_numpy,
)

import keras_rnn
from keras_rnn import accelerate

from .whole_models import EverySecondStep, OldAttention, for_each_row, for_each_value, for_the_batch

TOKENS = np.array([[3, 1, 4], [1, 5, 2]])
PADDED = np.pad(TOKENS, [(0, 0), (0, 2)])
STOCK_DROPS = stock_drops_masks()
needs_dropping_stock = pytest.mark.skipif(not STOCK_DROPS, reason="this Keras passes masks on")
pytestmark = pytest.mark.filterwarnings("ignore:.*destroy the mask")


def masked(*rest, steps=None):
    embedding = layers.Embedding(6, 4, mask_zero=True, name="embedding")
    return randomize(keras.Sequential([keras.Input((steps,), dtype="int32"), embedding, *rest]))


def tagger(*rest, m=keras_rnn, steps=None):
    return masked(m.GRU(4, return_sequences=True, name="first"), *rest, steps=steps)


def without_mask(x):
    return ops.convert_to_tensor(np.array(ops.convert_to_numpy(x)))


@contextlib.contextmanager
def no_word_of_masks():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*fix_masks")
        yield


@pytest.mark.parametrize("rows", [2, 5], ids=["rows differ from steps", "as many rows as steps"])
@pytest.mark.parametrize(
    ("loss", "units", "shape"),
    [
        (keras.losses.CTC(), 6, (2,)),
        (type("Whole", (keras.Loss,), {"call": staticmethod(for_the_batch)})(), 2, (5, 2)),
        (keras.losses.CosineSimilarity(axis=1), 2, (5, 2)),
    ],
    ids=["ctc", "scalar", "over time"],
)
def test_a_loss_without_a_value_for_each_step_is_unmasked(loss, units, shape, rows):
    prediction = tagger(layers.Dense(units))(np.resize(PADDED, (rows, 5)))
    y, weights = np.ones((rows, *shape)), np.arange(rows)[:, None]
    with pytest.warns(UserWarning, match="left unused.*has no value for each step"):
        assert_close(loss(y, prediction, weights), loss(y, without_mask(prediction), weights))
    assert prediction._keras_mask is not None


def valid_steps(y):
    return to_numpy(y)[:, :3]


@pytest.mark.parametrize("rows", [2, 5], ids=["rows differ from steps", "as many rows as steps"])
@pytest.mark.parametrize("name", ["MeanSquaredError", "Huber", "BinaryCrossentropy", "Hinge"])
def test_padding_does_not_count_for_targets_without_a_last_axis(name, rows):
    prediction = tagger(layers.Dense(1, "sigmoid"))(np.resize(PADDED, (rows, 5)))
    y, weights = (normal(rows, 5) > 0).astype("float32"), np.arange(1.0, rows + 1)
    unpadded = valid_steps(y), valid_steps(prediction), weights
    for reduction in ("sum_over_batch_size", "mean_with_sample_weight", "sum", None):
        loss = getattr(keras.losses, name)(reduction=reduction)
        assert_close(loss(y, prediction, weights), loss(*unpadded))
    make = getattr(keras.metrics, name, lambda: keras.metrics.MeanMetricWrapper(keras.losses.huber))
    expected = make()(valid_steps(y)[..., None], valid_steps(prediction), weights[:, None])
    assert_close(make()(y, prediction, weights), expected)


@pytest.mark.parametrize("loss", [keras.losses.Dice(axis=(1, 2)), keras.losses.Tversky()])
def test_padding_does_not_count_in_an_overlap(loss):
    prediction, y = tagger(layers.Dense(2, "sigmoid"))(PADDED), normal(2, 5, 2) > 0
    assert_close(loss(y, prediction), loss(y[:, :3], valid_steps(prediction)))


def test_an_own_loss_that_averages_the_steps_is_refused_with_advice_that_works():
    def pinball(y, prediction):
        return ops.mean(ops.maximum(0.9 * (y - prediction), 0.1 * (prediction - y)), axis=-1)

    model, y = tagger(layers.Dense(1)), normal(2, 5)
    model.compile(loss=pinball, run_eagerly=True)
    with pytest.raises(ValueError, match=r"'pinball' averages over the time .*y\[\.\.\., None\]"):
        model.test_on_batch(PADDED, y)
    expected = ops.mean(pinball(ops.array(y[:, :3, None]), without_mask(model(TOKENS))))
    assert_close(model.test_on_batch(PADDED, y[..., None]), expected)


@only_tensorflow
def test_a_loss_whose_length_only_the_run_knows():
    model, loss = tagger(), keras.losses.CosineSimilarity(axis=1)
    traced = tf.function(
        lambda x, y: loss(y, model(x)),
        input_signature=[tf.TensorSpec((None, None), tf.int32), tf.TensorSpec((None, None, 4))],
    )
    y = normal(2, 5, 4)
    assert_close(traced(PADDED, y), loss(y, without_mask(model(PADDED))))


def test_a_loss_with_a_value_for_each_unit_ignores_padding():
    model = tagger()
    model.compile(loss=for_each_value, run_eagerly=True)
    expected = np.mean(np.square(to_numpy(model(TOKENS)) - 1))
    assert_close(model.test_on_batch(PADDED, np.ones((2, 5, 4))), expected)


def test_metrics_take_the_mask_where_it_fits():
    prediction, y, weights = tagger()(PADDED), normal(2, 5, 4), np.array([1.0, 3.0])
    errors = np.abs(to_numpy(prediction) - y)
    fitting = keras.metrics.MeanAbsoluteError()(y, prediction, sample_weight=weights)
    assert_close(fitting, np.average(errors[:, :3].mean((1, 2)), weights=weights))
    with pytest.warns(UserWarning, match="metric 'rows' has no value for each step"):
        other = keras.metrics.MeanMetricWrapper(for_each_row, "rows")(ops.array(y), prediction)
    assert_close(other, errors.mean())
    of_loss = keras.metrics.MeanMetricWrapper(keras.losses.MeanAbsoluteError())
    assert_close(of_loss(ops.array(y), prediction), errors[:, :3].mean())


def test_softmax_does_not_take_steps_for_classes():
    model = tagger(layers.Dense(5), layers.Softmax())
    x = np.resize(PADDED, (5, 5))
    y = model(x)
    assert_close(y, ops.softmax(without_mask(model.layers[2](model.layers[1](model.layers[0](x))))))
    np.testing.assert_array_equal(y._keras_mask, x > 0)


@needs_dropping_stock
def test_average_pooling_ignores_padding_and_survives_an_empty_row():
    model = tagger(layers.GlobalAveragePooling1D())
    y = model(np.vstack([PADDED, np.zeros((1, 5))]))
    assert_close(y, np.vstack([to_numpy(model(TOKENS)), np.zeros((1, 4))]))


@needs_dropping_stock
@pytest.mark.parametrize("traced", [False, pytest.param(True, marks=only_tensorflow)])
def test_a_mask_does_not_outlive_its_steps(traced):
    model = tagger(EverySecondStep(), keras_rnn.GRU(2))
    embedding, first, _, last = model.layers
    call = tf.function(model, input_signature=[tf.TensorSpec((2, None), tf.int32)])
    expected = last(without_mask(first(embedding(PADDED)))[:, ::2])
    assert_close((call if traced else model)(PADDED), expected)


@needs_dropping_stock
@pytest.mark.parametrize("wrap", [lambda layer: layer, lambda layer: keras.Sequential([layer])])
def test_a_layer_that_fails_on_the_mask_is_told_where_it_came_from(wrap):
    def make(m):
        return tagger(layers.Dense(4), wrap(OldAttention(name="old")), m=m, steps=5)

    with pytest.raises(AttributeError, match="no attribute 'cast'") as caught:
        make(keras_rnn)(PADDED)
    assert str(caught.value).count("layer 'first' passed it on to 'old'") == 1
    stock = make(layers)
    assert_close(accelerate(stock, fix_masks=False)(PADDED), stock(PADDED))


def test_a_failing_layer_is_called_once():
    calls = []

    class Broken(keras.Layer):
        def call(self, x, mask=None):
            calls.append(mask is not None)
            return x + ops.ones(7)

    with pytest.raises(Exception, match="padding mask: layer 'first'"):
        Broken()(tagger()(PADDED))
    assert calls == [True]


def test_layers_that_are_not_ours_pass_on_a_guarded_mask_too():
    class Own(layers.GRU):
        _options = ()  # This name keeps `accelerate` from taking the class.

    own = masked(Own(4, return_sequences=True), layers.Softmax())
    models = [accelerate(own, fix_masks=True)]
    if not STOCK_DROPS:  # Once loaded, its layers would hand the mask to Softmax.
        with pytest.raises(ValueError, match="goes without a mask that does not fit"):
            keras_rnn.to_stock(tagger(layers.Softmax()))
    else:
        models.append(keras_rnn.to_stock(tagger(layers.Softmax())))
    for model in models:
        y = model(PADDED)
        assert_close(ops.sum(y, axis=-1), np.ones((2, 5)))
        np.testing.assert_array_equal(y._keras_mask, PADDED > 0)


@only_tensorflow
def test_autograph_leaves_our_code_alone(monkeypatch):
    from tensorflow.python.autograph.impl import api

    converted, convert = [], api._convert_actual

    def spy(function, context):
        converted.append(function.__code__)
        return convert(function, context)

    monkeypatch.setattr(api, "_convert_actual", spy)
    both = keras_rnn.Bidirectional(keras_rnn.LSTM(2, return_sequences=True))
    model = tagger(both, keras_rnn.TimeDistributed(layers.Dense(1)))
    metric = keras.metrics.MeanAbsoluteError()

    def step(x):
        y = model(x)
        metric.update_state(y, y)
        keras_rnn.reset_states(model)
        return keras.losses.Huber()(y, y), both(tf.ones((2, 5, 4))), both.call(tf.ones((2, 5, 4)))

    for function in (model, step):
        tf.function(function).get_concrete_function(PADDED)
    assert step.__code__ in converted
    ours = {code.co_name for code in converted if keras_rnn.__path__[0] in code.co_filename}
    assert ours <= {"guarded"}  # which stands in for Keras's own `__call__`


@only_tensorflow
def test_stock_masks_are_left_alone():
    x = layers.Embedding(6, 4, mask_zero=True)(PADDED)
    kept = keras_rnn.GRU(4, return_sequences=True)(x)
    assert kept._keras_mask is not None
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError)):
        layers.Softmax()(x)
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError)):
        keras.losses.CTC()(TOKENS[:, :2] % 3 + 1, x)


@pytest.mark.parametrize("size", [3, 1])
def test_a_per_frame_cnn_ignores_padded_frames(size):
    per_frame = layers.Conv2D(2, size), layers.BatchNormalization(), layers.Flatten()
    wrapped = map(keras_rnn.TimeDistributed, per_frame)
    model = keras.Sequential([layers.Masking(), *wrapped, keras_rnn.LSTM(3)])
    clips = normal(2, 3, 4, 4, 1)
    padded = np.pad(clips, [(0, 0), (0, 2), (0, 0), (0, 0), (0, 0)])
    model.build((None, None, 4, 4, 1))
    assert_close(model(padded), model(clips))


class OwnMasking(keras.Layer):
    def call(self, x):
        return ops.one_hot(x, 6)

    def compute_mask(self, x, mask):
        return x != 0


@pytest.mark.parametrize("steps", [None, 3])
@pytest.mark.parametrize(
    "make",
    [
        lambda: [layers.Embedding(6, 4, mask_zero=True)],
        lambda: [layers.Reshape((-1, 1)), layers.Rescaling(1.0), layers.Masking()],
        lambda: [OwnMasking()],
        lambda: [keras.Sequential([layers.Embedding(6, 4, mask_zero=True), layers.Dense(3)])],
    ],
    ids=["embedding", "masking", "own", "model"],
)
@pytest.mark.parametrize("pool", [lambda: keras_rnn.LSTM(4), layers.GlobalAveragePooling1D])
def test_time_distributed_passes_on_the_mask_that_its_layer_makes(make, pool, steps):
    wrapped = [keras_rnn.TimeDistributed(layer) for layer in (*make(), pool())]
    documents = keras.Input((steps, 5), dtype="int32")
    model = randomize(keras.Sequential([documents, *wrapped, keras_rnn.GRU(3)]))
    *front, inner, outer = (getattr(layer, "layer", layer) for layer in model.layers)
    words = ops.convert_to_tensor(TOKENS, "int32")
    for layer in front:
        words = ops.cast(layer(words), "float32")
    expected = outer(inner(without_mask(words))[None])
    assert_close(model(np.pad(PADDED, [(0, 1), (0, 0)])[None]), expected)


@pytest.mark.parametrize("steps", [None, 5])
@pytest.mark.parametrize("mask", [(2,), (2, 4), (3, 5)])
@only_tensorflow
def test_time_distributed_checks_its_mask(mask, steps):
    layer = keras_rnn.TimeDistributed(layers.Dense(2))
    x = tf.TensorSpec((2, steps, 3))
    if steps is None and mask == (2, 4):
        mask = (1, 4)
    with pytest.raises(ValueError, match="`mask` passed to the `TimeDistributed`"):
        tf.function(lambda x: layer(x, mask=tf.ones(mask, bool))).get_concrete_function(x)


def test_bidirectional_checks_its_widths():
    backward = keras_rnn.GRU(1, go_backwards=True)
    with pytest.raises(ValueError, match="same number of units"):
        keras_rnn.Bidirectional(keras_rnn.GRU(3), "sum", backward_layer=backward)(normal(2, 5, 3))


def seq2seq():
    tokens = keras.Input((5,), dtype="int32")
    x = layers.Embedding(6, 4, mask_zero=True)(tokens)
    _, *states = layers.LSTM(4, return_state=True, name="encoder")(x)
    return randomize(keras.Model(tokens, layers.LSTM(4, name="first")(x, initial_state=states)))


class Subclassed(keras.Model):
    """It has no config, and makes its mask by hand."""

    def __init__(self, first):
        super().__init__()
        self.embedding, self.first, self.last = layers.Embedding(6, 4), first, layers.GRU(2)

    def call(self, tokens):
        return self.last(self.first(self.embedding(tokens), mask=tokens > 0))


def documents():
    embedding = layers.Embedding(6, 4, mask_zero=True)
    words = layers.TimeDistributed(embedding, name="first")
    front = [keras.Input((5,), dtype="int32"), layers.Reshape((1, 5)), words]
    return randomize(keras.Sequential([*front, layers.TimeDistributed(layers.GRU(2))]))


def unrolled():
    layer = layers.GRU(2, return_sequences=True, unroll=True, name="first")
    return masked(layers.Bidirectional(layer), layers.Flatten(), steps=5)


CHANGED = {
    "stacked": pytest.param(lambda: tagger(layers.GRU(2), m=layers), marks=needs_dropping_stock),
    "nested": pytest.param(
        lambda: keras.Sequential([tagger(m=layers), layers.GlobalAveragePooling1D()]),
        marks=needs_dropping_stock,
    ),
    "initial state": seq2seq,
    "made inside": documents,
    "unrolled": pytest.param(unrolled, marks=only_tensorflow),
}


@pytest.mark.integration(but=1)
@pytest.mark.parametrize("make", CHANGED.values(), ids=CHANGED)
def test_accelerate_keeps_the_numbers_and_names_the_layers_that_let_padding_in(
    make, tmp_path, fused_calls
):
    model = make()
    expected = model(PADDED)
    with pytest.warns(UserWarning, match=r"fix_masks=True .*'(backward_)?first' ") as caught:
        warned = accelerate(model)
    (notice,) = (str(each.message) for each in caught if "fix_masks" in str(each.message))
    assert "encoder" not in notice
    with no_word_of_masks():
        fixed, kept = accelerate(model, fix_masks=True), accelerate(model, fix_masks=False)
        assert_close(warned(PADDED), expected)
        assert abs(to_numpy(fixed(PADDED) - expected)).max() > 1e-3

        warned.save(tmp_path / "kept.keras")
        loaded = keras.saving.load_model(tmp_path / "kept.keras")
        for each in (kept, loaded, accelerate(loaded), keras_rnn.to_stock(loaded)):
            assert_close(each(PADDED), expected)
        assert_close(accelerate(loaded, fix_masks=True)(PADDED), fixed(PADDED))
    assert "fused" in keras_rnn.explain(loaded)
    assert fused_calls


def attending():
    tokens = keras.Input((5,), dtype="int32")
    x = tagger(steps=5).layers[1](layers.Embedding(6, 4, mask_zero=True)(tokens))
    tags = keras_rnn.TimeDistributed(layers.Dense(2), name="tags")(x)
    pooled = layers.GlobalAveragePooling1D(name="pooled")(x + layers.MultiHeadAttention(1, 2)(x, x))
    return randomize(keras.Model(tokens, [tags, pooled]))


def encoded():
    encoder = tagger(keras_rnn.LSTM(3), steps=5)
    return keras.Sequential([keras.Input((5,), dtype="int32"), encoder, layers.Softmax()])


@pytest.mark.integration
@pytest.mark.parametrize(
    "make",
    [
        lambda: tagger(keras_rnn.Bidirectional(keras_rnn.LSTM(2)), steps=5),
        lambda: tagger(layers.Dense(2), steps=5),
        lambda: accelerate(seq2seq(), fix_masks=True),
        attending,
        encoded,
    ],
    ids=["stacked", "tagger", "initial state", "attention", "nested"],
)
@pytest.mark.release(but=3)
def test_a_saved_stock_copy_keeps_padding_out(make, tmp_path):
    model = make()
    is_named = len(model.outputs) > 1
    model.compile("sgd", {"tags": "mse", "pooled": "mae"} if is_named else "mse", run_eagerly=True)
    x = np.vstack([PADDED, np.zeros((1, 5), int)])
    y = keras.tree.map_structure(lambda each: normal(*each.shape), model(x))
    keras_rnn.to_stock(model).save(tmp_path / "stock.keras")
    with zipfile.ZipFile(tmp_path / "stock.keras") as archive:
        assert b"keras_rnn" not in archive.read("config.json")
    loaded = keras.saving.load_model(tmp_path / "stock.keras")
    assert_close(loaded(x), model(x))
    scores = [each.test_on_batch(x, y, return_dict=True) for each in (loaded, model)]
    assert list(scores[0]) == list(scores[1])
    assert_close(*scores)


@pytest.mark.integration
def test_a_saved_stock_copy_trains_on_though_its_weights_have_another_order(tmp_path):
    tokens = keras.Input((5,), dtype="int32")
    x = tagger(steps=5).layers[1](layers.Embedding(6, 4, mask_zero=True)(tokens))
    model = keras.Model(tokens, [layers.Dense(1)(keras_rnn.GRU(2)(x)), layers.Dense(2)(x)])
    model.compile(keras.optimizers.Adam(0.1), "mse", run_eagerly=True)
    y = [normal(2, 1), normal(2, 5, 2)]
    model.train_on_batch(PADDED, y)
    keras_rnn.to_stock(model).save(tmp_path / "stock.keras")
    loaded = keras.saving.load_model(tmp_path / "stock.keras")
    for each in (model, loaded):
        each.train_on_batch(PADDED, y)
    assert_close(loaded(PADDED), model(PADDED))


def test_a_mask_that_stock_layers_cannot_make_is_refused():
    stock = documents()
    model = accelerate(stock, fix_masks=True)
    with pytest.raises(ValueError, match=r"'first' makes a mask.*to_stock\(model, fix_masks=False"):
        keras_rnn.to_stock(model)
    assert_close(keras_rnn.to_stock(model, fix_masks=False)(PADDED), stock(PADDED))


def dropping_and_passing():
    """As in tests/data/model_stock_masks.keras, whichever way this Keras's own layers go."""
    passing = layers.Bidirectional(layers.LSTM(2, return_sequences=True))
    dropping = layers.GRU(3, return_sequences=True)
    passing.supports_masking, dropping.supports_masking = True, False
    return masked(passing, dropping, layers.GRU(2), steps=5)


def test_a_stored_model_that_keeps_stock_masks_loads():
    loaded = keras.saving.load_model(DATA / "model_stock_masks.keras")
    assert type(loaded.layers[2]) is keras_rnn.GRU
    assert_close(loaded(PADDED), dropping_and_passing()(PADDED))


@needs_dropping_stock
def test_accelerate_warns_of_a_mask_that_reaches_the_loss():
    with pytest.warns(UserWarning, match="'first' passes the mask on"):
        accelerate(tagger(layers.Dense(2), m=layers))


@pytest.mark.parametrize(
    "make",
    [
        lambda: masked(layers.Bidirectional(layers.LSTM(2))),
        lambda: tagger(layers.Dense(2), layers.GlobalMaxPooling1D(), m=layers),
        lambda: tagger(keras_rnn.GRU(2)),
        lambda: keras.Sequential(
            [layers.Embedding(6, 4), layers.GRU(2, return_sequences=True), layers.GRU(2)]
        ),
    ],
    ids=["last state", "unread mask", "already ours", "no mask"],
)
def test_accelerate_is_silent_where_nothing_changes(make):
    model = make()
    expected = model(PADDED)
    with no_word_of_masks():
        assert_close(accelerate(model)(PADDED), expected)


def test_fix_masks_false_keeps_a_flag_that_was_set_by_hand():
    model = tagger(layers.GRU(2), m=layers)
    model.get_layer("first").supports_masking = True
    with no_word_of_masks():
        for fast in (accelerate(model), accelerate(model, fix_masks=False)):
            assert_close(fast(PADDED), model(TOKENS))


@needs_dropping_stock
def test_a_model_that_cannot_be_traced_yet_warns_at_its_first_mask():
    with no_word_of_masks():
        model = accelerate(Subclassed(layers.GRU(4, return_sequences=True)), in_place=True)
    with pytest.warns(UserWarning, match="passes the mask on"):
        y = model(PADDED)
    with no_word_of_masks():
        assert_close(model(PADDED), y)
    assert abs(to_numpy(y - model(TOKENS))).max() > 1e-4  # as with stock layers


@pytest.mark.integration
@needs_dropping_stock
def test_in_place_keeps_the_model_and_its_optimizer(fused_calls):
    def trained():
        keras.utils.set_random_seed(0)
        model = Subclassed(layers.GRU(4, return_sequences=True, name="first"))
        model.compile("adam", "mse")
        model.train_on_batch(PADDED, np.ones((2, 2)))
        return model

    stock, model = trained(), trained()
    assert accelerate(model, fix_masks=False, in_place=True) is model
    assert type(model.first) is keras_rnn.GRU
    fused_calls.clear()
    for each in (stock, model):
        each.train_on_batch(PADDED, np.ones((2, 2)))
    assert fused_calls
    assert_close(model.get_weights(), stock.get_weights())
    with pytest.warns(UserWarning, match="'first' passes the mask on"):
        accelerate(stock, in_place=True)


@pytest.mark.parametrize("value", [False, True])
def test_the_copy_keeps_supports_jit(value):
    model = keras.Sequential([keras.Input((5, 3)), layers.GRU(2), layers.Dense(1)])
    model.layers[1].supports_jit = value
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.compile(jit_compile=True)
        fast = accelerate(model)
    assert (fast.layers[1].supports_jit, fast.jit_compile) == (value, value)
