"""Whatever trains in stock Keras trains the same after `accelerate`, and with fix_masks=True too.

KERAS_RNN_TEST_SEEDS=start:stop tries other models.
"""

import os
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import BACKEND, XLA, assert_close, release_from, stock_drops_masks, to_numpy

from keras_rnn import accelerate, to_stock

from .whole_models import OldAttention, generate

SEEDS = range(*map(int, os.environ.get("KERAS_RNN_TEST_SEEDS", "0:20").split(":")))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def train(model, batch, *, traced):
    """The predictions, the loss and metrics of a step, and the weights after it."""
    predictions = to_numpy(model(batch[0]))
    model.run_eagerly = not traced and BACKEND != "jax"  # which compiles each eager operation
    if traced:  # with only the sizes known that the model fixes, as for a last short batch
        size = model.inputs[0].shape[1]
        signature = [
            part if part is None else tf.TensorSpec((None, *part.shape[1:]), part.dtype)
            for part in batch
        ]
        signature[0] = tf.TensorSpec((None, size, *batch[0].shape[2:]), batch[0].dtype)
        present = tuple(spec for spec in signature if spec is not None)
        step = tf.function(model.train_step, input_signature=[present], jit_compile=XLA)
        logs = step(tuple(part for part in batch if part is not None))
    else:
        logs = model.train_on_batch(*batch, return_dict=True)
    return [predictions, *logs.values(), np.concatenate([w.ravel() for w in model.get_weights()])]


def is_finite(results):
    return all(np.isfinite(each).all() for each in results)


def trainable_case(seed, *, traced):
    """The first model from this seed on that stock Keras trains, untouched, and its results."""
    for attempt in range(seed, seed + 300_000, 10_000):
        try:
            case = generate(attempt)
            expected = train(case.model, case.batch, traced=traced)
        except (ValueError, TypeError, AttributeError, IndexError, RuntimeError, tf.errors.OpError):
            continue
        if is_finite(expected):
            return generate(attempt), expected
    raise AssertionError("stock Keras trains none of thirty models")


@pytest.mark.release(but=2)
@pytest.mark.parametrize("seed", release_from(6, SEEDS))
def test_a_model_that_stock_trains(seed, tmp_path):
    traced = XLA or (seed % 4 == 3 and BACKEND == "tensorflow")
    case, expected = trainable_case(seed, traced=traced)
    print(case.recipe)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kept = accelerate(case.model)
    if seed % 8 == 0:
        kept.save(tmp_path / "model.keras")
        kept = keras.saving.load_model(tmp_path / "model.keras")
    for actual, wanted in zip(train(kept, case.batch, traced=traced), expected, strict=True):
        limit = 1e-4 * max(np.abs(wanted).max(), 1)
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=limit)

    try:
        fixed = accelerate(case.model, fix_masks=True, in_place=seed % 2 == 1)
        results = train(fixed, case.batch, traced=traced)
    except (AttributeError, ValueError) as error:
        is_broken = any(isinstance(layer, OldAttention) for layer in case.model.layers)
        if "averages over the time steps" in str(error) or (
            is_broken and "gave this" in str(error)
        ):
            return
        raise
    assert is_finite(results)
    has_softmax = any(isinstance(layer, keras.layers.Softmax) for layer in case.model.layers)
    if has_softmax and not stock_drops_masks():
        pytest.skip("this Keras hands Softmax a mask to misread, and no notice tells of that")
    if not any("fix_masks" in str(warning.message) for warning in caught):
        assert_close(results[:2], expected[:2], 2e-3)


@pytest.mark.integration
@pytest.mark.parametrize("seed", release_from(2, SEEDS))
def test_a_saved_stock_copy_predicts_the_same_or_is_refused(seed, tmp_path):
    case, _ = trainable_case(seed, traced=False)
    print(case.recipe)
    if any(isinstance(layer, OldAttention) for layer in case.model.layers):
        pytest.skip("it fails on a mask")
    fixed = accelerate(case.model, fix_masks=True)
    try:
        stock = to_stock(fixed)
    except ValueError as error:
        if "fix_masks=False" not in str(error):
            raise
        pytest.skip(str(error))
    stock.save(tmp_path / "stock.keras")
    loaded = keras.saving.load_model(tmp_path / "stock.keras", compile=False)
    assert_close(loaded(case.batch[0]), fixed(case.batch[0]), floor=1)
