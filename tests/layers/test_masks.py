"""Masks that stock Keras would have dropped: what they reach, and what `accelerate` says."""

import contextlib
import warnings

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

from .whole_models import EverySecondStep, OldAttention, for_each_row, for_each_value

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
        (keras.losses.MeanSquaredError(), 1, (5,)),
        (keras.losses.Dice(axis=(1, 2)), 2, (5, 2)),
        (keras.losses.Tversky(reduction="sum"), 2, (5, 2)),
        (keras.losses.CosineSimilarity(axis=1), 2, (5, 2)),
    ],
    ids=["ctc", "squeezed", "dice", "scalar", "over time"],
)
def test_a_loss_without_a_value_for_each_step_is_unmasked(loss, units, shape, rows):
    prediction = tagger(layers.Dense(units))(np.resize(PADDED, (rows, 5)))
    y, weights = np.ones((rows, *shape)), np.arange(rows)[:, None]
    with pytest.warns(UserWarning, match="left unused.*has no value for each step"):
        assert_close(loss(y, prediction, weights), loss(y, without_mask(prediction), weights))
    assert prediction._keras_mask is not None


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


def test_a_layer_that_fails_on_the_mask_runs_without():
    model = tagger(OldAttention(name="old"), steps=5)
    with pytest.warns(UserWarning, match="Layer 'old' failed on it with a AttributeError"):
        y = model(PADDED)
    assert_close(y, model.layers[2](without_mask(model.layers[1](model.layers[0](PADDED)))))


@pytest.mark.filterwarnings("ignore:The copy still passes")
def test_layers_that_are_not_ours_pass_on_a_guarded_mask_too():
    class Own(layers.GRU):
        pass

    own = masked(Own(4, return_sequences=True), layers.Softmax())
    for model in (accelerate(own, fix_masks=True), keras_rnn.to_stock(tagger(layers.Softmax()))):
        y = model(PADDED)
        assert_close(ops.sum(y, axis=-1), np.ones((2, 5)))
        np.testing.assert_array_equal(y._keras_mask, PADDED > 0)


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


@pytest.mark.parametrize("make", CHANGED.values(), ids=CHANGED)
def test_accelerate_names_the_layers_whose_results_change(make, tmp_path, fused_calls):
    model = make()
    expected = model(PADDED)
    with pytest.warns(UserWarning, match=r"'(backward_)?first' .* fix_masks=False") as caught:
        warned = accelerate(model)
    assert not any("encoder" in str(each.message) for each in caught)
    with no_word_of_masks():
        fixed, kept = accelerate(model, fix_masks=True), accelerate(model, fix_masks=False)
        assert_close(warned(PADDED), fixed(PADDED))
        assert abs(to_numpy(fixed(PADDED) - expected)).max() > 1e-3

        kept.save(tmp_path / "kept.keras")
        loaded = keras.saving.load_model(tmp_path / "kept.keras")
        for each in (kept, loaded, accelerate(loaded), keras_rnn.to_stock(loaded)):
            assert_close(each(PADDED), expected)
        assert_close(accelerate(loaded, fix_masks=True)(PADDED), fixed(PADDED))
    assert "fused" in keras_rnn.explain(loaded)
    assert fused_calls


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
        model(PADDED)
    with no_word_of_masks():
        model(PADDED)


@pytest.mark.slow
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
