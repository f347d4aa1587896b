"""Seeded models give stock Keras's results when they are frozen, on whichever backend is in use."""

import re

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import BACKEND, ROOT, assert_close, normal, only_tensorflow, release_from, run_python

import keras_rnn

from .causal_models import SEQUENCES, ready
from .generated_models import WIDTH, generated, lagging, length
from .streams import assert_lagging, expected_of, through_frozen, through_keras

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("seed", release_from(2, range(60)))
def test_generated_models(seed):
    stock, is_causal = generated(seed)
    ready(stock)
    model = generated(seed)[0]
    model.set_weights(stock.get_weights())
    if seed % 4 < 2:
        model = keras_rnn.accelerate(model, in_place=True)
    frozen = keras_rnn.freeze(model)
    x = normal(2, 45, WIDTH)
    x[0, :2] = x[1, 20:23] = x[1, -3:] = 0
    expected = stock.predict_on_batch(x)
    assert_close(frozen(x), expected, 3e-4)
    if is_causal:
        stream = frozen.stream(2)
        assert_close(np.stack([stream(frame) for frame in x.swapaxes(0, 1)], 1), expected, 3e-4)
    else:
        with pytest.raises(ValueError, match="Cannot stream"):
            frozen.stream()


@pytest.mark.parametrize("seed", release_from(2, range(80)))
def test_generated_models_with_a_delay(seed):
    model, period = lagging(seed)
    x = normal(2, 36 * period, *model.input.shape[2:])
    frozen, expected = keras_rnn.freeze(model), expected_of(model, x)
    assert_close(frozen(x), expected, 1e-4)
    outputs, delay = through_keras(model, x, 12 * period)
    assert delay == frozen.stream().delay
    for streamed in outputs, through_frozen(frozen, x, period):
        assert_lagging(streamed, expected, x.shape[1], delay, 1e-4)


def own_lambda(function, steps=None):
    layer = layers.Lambda(function, output_shape=lambda shape: shape, name="own")
    return keras.Sequential([keras.Input((steps, WIDTH)), layer])


@pytest.mark.parametrize(
    "function",
    release_from(
        2,
        [
            lambda x: x * (2 if (x.shape[1] or 0) > 5000 else 1),
            lambda x: x * (2 if x.shape[1] == 1 else 1),
            lambda x: x / ops.maximum(length(x), 10),
            # Other backends trace only known lengths, and the longest is about a million.
            *[lambda x: x * ops.cast(ops.arange(ops.shape(x)[1]) < 2**21, x.dtype)[:, None]]
            * (BACKEND == "tensorflow"),
            lambda x: x * ops.cast(ops.arange(ops.shape(x)[1]) < 5000, x.dtype)[:, None],
            lambda x: x * ops.cast(ops.shape(x)[1] % 2, x.dtype),
            lambda x: x * ops.cast(ops.shape(x)[0] < 6, x.dtype),
            lambda x: ops.roll(x, 1, 1),
            lambda x: ops.matmul(ops.matmul(x, ops.swapaxes(x, 1, 2)), x),
        ],
    ),
)
def test_a_use_of_a_size_does_not_stream_and_is_frozen_right_or_refused(function):
    model = own_lambda(function)
    with pytest.raises(ValueError, match="Cannot stream 'own'"):
        keras_rnn.streaming(model)
    try:
        frozen = keras_rnn.freeze(model)
    except ValueError as error:
        assert re.search(r"Cannot freeze 'own'|differs in output", str(error))  # noqa: PT017
        return
    for rows, steps in (7, 3), (1, 2**21 + 1):
        x = normal(rows, steps, WIDTH)
        assert_close(frozen(x), model(x))


def test_noise_is_refused():
    class Noisy(keras.Layer):
        def __init__(self):
            super().__init__(name="own")
            self.seeds = keras.random.SeedGenerator(0)

        def call(self, x):
            return x + keras.random.normal((WIDTH,), seed=self.seeds)

    model = keras.Sequential([keras.Input((None, WIDTH)), Noisy()])
    with pytest.raises(ValueError, match=r"Cannot freeze 'own'"):
        keras_rnn.freeze(model)
    assert np.isfinite(ops.convert_to_numpy(model(normal(1, 2, WIDTH)))).all()


@pytest.mark.parametrize("chunk", release_from(1, [None, 3]))
def test_masked_steps_before_the_first_valid_one_after_a_given_state(chunk):
    """There Keras gives the state on JAX, and zeros elsewhere."""
    x, valid = keras.Input((None, 3)), keras.Input((None,), dtype="bool")
    speaker = keras.Input((2,))
    y = layers.GRU(WIDTH, **SEQUENCES)(x, initial_state=layers.Dense(WIDTH)(speaker), mask=valid)
    model = ready(keras.Model([x, valid, speaker], y))
    given = [normal(2, 6, 3), np.arange(6) >= [[4], [1]], normal(2, 2)]
    frozen, expected = keras_rnn.freeze(model), model(given)
    assert_close(frozen(given), expected)
    assert_close(frozen.stream(2).run(given), expected)
    step = keras_rnn.streaming(model, chunk=chunk)
    states = [np.zeros((2, *state.shape[1:]), "float32") for state in step.inputs[3:]]
    for t in range(0, 6, chunk or 1):
        now = slice(t, t + chunk) if chunk else t
        y, *states = step([given[0][:, now], given[1][:, now], given[2], *states])
        assert_close(y, expected[:, now], floor=1)


@only_tensorflow  # It starts the other backends itself.
@pytest.mark.parametrize("backend", release_from(1, ["jax", "torch"]))
def test_a_custom_cell_trains_freezes_and_streams_without_tensorflow(backend, tmp_path):
    pytest.importorskip(backend)
    script = str(ROOT / "tests/deploy/without_tensorflow.py")
    program = f"""
        import runpy, sys
        sys.modules["tensorflow"] = None
        runpy.run_path({script!r}, run_name="__main__")
    """
    run_python(program, tmp_path / "model.krnn", KERAS_BACKEND=backend)
