"""Fourier transforms and spectrograms freeze and stream. numpy and stock Keras are the oracles."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import only_tensorflow, release_from

import keras_rnn

from .runtimes import step_through
from .streams import assert_lagging, assert_streams, expected_of, randomized, through_frozen

pytestmark = pytest.mark.integration


def samples(*shape):
    return np.random.default_rng(0).normal(0, 0.3, shape).astype("float32")


def model_of(function, shape=(None,)):
    x = keras.Input(shape)
    return randomized(keras.Model(x, function(x)))


@pytest.mark.release(but=2)
@pytest.mark.parametrize(("given", "size"), [(7, 7), (100, 128), (400, 400), (150, 134)])
def test_transforms_of_each_frame(given, size):
    def function(x):
        real, imaginary = ops.rfft(x, fft_length=size)
        again = ops.fft((real, imaginary))
        return [real, imaginary, *again, ops.irfft((imaginary, real), fft_length=size + 3)]

    x = samples(2, 3, given)
    z = np.fft.rfft(x, size)
    expected = z.real, z.imag, np.fft.fft(z).real, np.fft.fft(z).imag
    expected += (np.fft.irfft(z.imag + 1j * z.real, size + 3),)
    streamed = keras_rnn.freeze(model_of(function, (None, given))).stream(2).run(x)
    for actual, wanted in zip(streamed, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=2e-6 * abs(wanted).max())


def test_magnitudes_and_phases_in_the_framework_s_own_complex_numbers():
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        def clean(x):
            z = tf.signal.rfft(x)
            phase = tf.exp(1j * tf.cast(tf.math.angle(z), tf.complex64))
            return tf.signal.irfft((tf.cast(tf.tanh(tf.abs(z)), tf.complex64) * phase)[..., :-1])

    else:
        xp = pytest.importorskip("torch" if keras.backend.backend() == "torch" else "jax.numpy")

        def clean(x):
            z = xp.fft.rfft(x)
            return xp.fft.irfft((xp.tanh(xp.abs(z)) * xp.exp(1j * xp.angle(z)))[..., :-1])

    model = model_of(layers.Lambda(clean, output_shape=(None, 14)), (None, 16))
    z = np.fft.rfft(x := samples(2, 4, 16))
    expected = np.fft.irfft((np.tanh(abs(z)) * np.exp(1j * np.angle(z)))[..., :-1])
    np.testing.assert_allclose(keras_rnn.freeze(model).stream(2).run(x), expected, atol=1e-5)


# The arguments are the lengths of the window, the hop and the transform, the window, and `center`.
@pytest.mark.release(but=2)
@pytest.mark.parametrize(
    ("arguments", "delay", "round_trip"),
    [
        ((16, 4, 16, "hann", False), 12, 12),
        ((16, 4, 16, "hann", True), 4, 12),
        ((16, 4, 16, "hamming", True), 8, 16),
        ((11, 6, 15, "hamming", True), 6, 13),
        ((8, 8, 8, None, True), 8, 12),
    ],
)
def test_short_time_transforms(arguments, delay, round_trip):
    *sizes, window, center = arguments
    options, hop = {"window": window, "center": center}, sizes[1]

    def there_and_back(x):
        real, imaginary = ops.stft(x, *sizes, **options)
        gain = layers.GRU(real.shape[-1], return_sequences=True)(real * imaginary)
        return ops.istft((real * gain, imaginary * gain), *sizes, **options)

    x = samples(2, 12 * hop)
    assert_streams(model_of(lambda x: ops.stft(x, *sizes, **options)), x, delay, hop)
    if keras.backend.backend() == "jax" and hop == sizes[2]:
        return  # JAX's own inverse takes no overlap to mean half a frame.
    # Without `center`, some backends divide the first samples by the faint edge of the window.
    assert_streams(model_of(there_and_back), x, round_trip, hop, atol=1e-5 if center else 1e-3)


class Denoiser(keras.Layer):
    """The first stage of DTLN, as a layer of the user's own."""

    def __init__(self):
        super().__init__()
        self.lstm = layers.LSTM(8, return_sequences=True)
        self.gain = layers.Dense(33, activation="sigmoid")

    def build(self, input_shape):
        self.lstm.build((None, None, 33))
        self.gain.build((None, None, 8))

    def call(self, x):
        real, imaginary = ops.stft(x, 64, 16, 64, window=None, center=False)
        size, phase = ops.sqrt(real**2 + imaginary**2), ops.arctan2(imaginary, real)
        size *= self.gain(self.lstm(size))
        return ops.irfft((size * ops.cos(phase), size * ops.sin(phase)))

    def compute_output_shape(self, input_shape):
        return input_shape[0], None, 64


def test_a_two_stage_denoiser_takes_and_gives_samples():
    def function(x):
        features = layers.Conv1D(12, 1, use_bias=False)(Denoiser()(x))
        states = layers.LSTM(8, return_sequences=True)(layers.LayerNormalization()(features))
        features *= layers.Dense(12, activation="sigmoid")(states)
        return layers.Conv1DTranspose(1, 64, strides=16, use_bias=False)(features)[..., 0]

    assert_streams(model_of(function), samples(2, 192), 48, 16)


def mel(**options):
    return layers.MelSpectrogram(64, 16, 50, num_mel_bins=6, **options)


@pytest.mark.parametrize(
    "options", [{"top_db": float("inf"), "ref_power": 3}, {"power_to_db": False, "mag_exp": 1.5}]
)
def test_a_keyword_model_behind_a_mel_spectrogram(options):
    def function(x):
        bands = layers.Permute((2, 1))(mel(**options)(x) / 10)
        return layers.Dense(3, "softmax")(layers.GRU(4, return_sequences=True)(bands))

    assert_streams(model_of(function), samples(2, 192), 16, 16)


BEFORE_TIME_COMES_FIRST = {
    "scaled": lambda x: layers.Permute((2, 1))(
        layers.BatchNormalization(axis=1)(layers.Rescaling(0.1)(x))
    ),
    "image": lambda x: layers.Permute((2, 1, 3))(ops.expand_dims(x / 10, -1)),
    "lambda": lambda x: layers.Lambda(lambda y: ops.transpose(y, (0, 2, 1)) / 10)(x),
}


@pytest.mark.parametrize("name", BEFORE_TIME_COMES_FIRST)
def test_steps_on_a_mel_spectrogram_whose_time_is_still_last(name):
    model = model_of(lambda x: BEFORE_TIME_COMES_FIRST[name](mel(top_db=float("inf"))(x)))
    assert_streams(model, samples(2, 96), 16, 16, atol=1e-4)


def test_an_inverse_transform_with_the_length_of_the_input():
    model = model_of(lambda x: ops.istft(ops.stft(x, 160, 40, 160), 160, 40, 160, 400), (400,))
    x, frozen = samples(2, 400), keras_rnn.freeze(model)
    assert_lagging(through_frozen(frozen, x, 40), expected_of(model, x), 400, frozen.stream().delay)


@only_tensorflow
@pytest.mark.parametrize("size", release_from(1, [10, 6, 8]))
def test_transforms_go_into_an_onnx_file(size, target):
    def function(x):
        real, imaginary = ops.rfft(x, fft_length=size)
        return ops.irfft((ops.tanh(real), real * imaginary), fft_length=size)

    model, x = model_of(function, (None, 8)), samples(1, 4, 8)
    keras_rnn.export(model, target(".onnx"), streaming=True)
    np.testing.assert_allclose(step_through(target(".onnx"), x), expected_of(model, x), atol=1e-5)


@pytest.mark.parametrize("length", [None, 200])
def test_the_default_mel_spectrogram_clips_by_the_peak_of_the_batch(length):
    model = model_of(lambda x: ops.swapaxes(mel()(x), 1, 2), (length,))
    x = samples(60, 200) * np.logspace(-6, 0, 60, dtype="float32")[:, None]
    frozen, expected = keras_rnn.freeze(model), expected_of(model, x)
    assert np.ptp(expected[0]) == 0  # The quietest row is all clipped.
    np.testing.assert_allclose(frozen(x), expected, atol=1e-3)
    with pytest.raises(ValueError, match=r"MelSpectrogram.*top_db=float\('inf'\)"):
        frozen.stream()


def test_a_sequence_that_is_too_short_for_its_mirror_is_refused():
    frozen = keras_rnn.freeze(model_of(lambda x: ops.stft(x, 16, 4, 16)))
    assert frozen(samples(1, 9))[0].shape == (1, 3, 9)
    with pytest.raises(ValueError, match=r"STFT.*too few steps"):
        frozen(samples(1, 8))


@pytest.mark.parametrize(
    ("options", "delay"),
    [({"mode": "log"}, 16), ({"mode": "stft", "padding": "same", "expand_dims": True}, 8)],
)
def test_the_spectrogram_layer(options, delay):
    layer = layers.STFTSpectrogram(frame_length=24, frame_step=8, **options)
    assert_streams(model_of(layer, (None, 2)), samples(2, 96, 2), delay, 8, atol=1e-4)
