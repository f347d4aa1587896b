"""Times frozen streams that take audio samples, beside stock Keras on a whole second."""

import argparse
import functools
import os
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
from harness import in_turns
from keras import layers, ops

import keras_rnn

SEQUENCES = {"return_sequences": True}


def denoiser(x: Any) -> Any:
    """This has the sizes of DTLN."""
    real, imaginary = ops.stft(x, 512, 128, 512, window=None, center=False)
    y = ops.sqrt(real**2 + imaginary**2)
    gain = layers.Dense(257, "sigmoid")(
        layers.LSTM(128, **SEQUENCES)(layers.LSTM(128, **SEQUENCES)(y))
    )
    features = layers.Dense(256, use_bias=False)(ops.irfft((real * gain, imaginary * gain)))
    y = layers.LSTM(128, **SEQUENCES)(layers.LayerNormalization()(features))
    features *= layers.Dense(256, "sigmoid")(layers.LSTM(128, **SEQUENCES)(y))
    return layers.Conv1DTranspose(1, 512, strides=128, use_bias=False)(features)[..., 0]


def keywords(x: Any) -> Any:
    mel = layers.MelSpectrogram(512, 160, 400, num_mel_bins=40, top_db=float("inf"))
    y = layers.Conv1D(32, 3, activation="relu")(layers.Permute((2, 1))(mel(x)) / 20)
    return layers.Dense(12, "softmax")(layers.GRU(64)(y))


def there_and_back(size: int, x: Any) -> Any:
    return ops.istft(ops.stft(x, size, size // 4, size), size, size // 4, size)


def spectrogram(size: int, x: Any) -> Any:
    return layers.STFTSpectrogram("magnitude", size, size // 4, trainable=False)(x[..., None])


# Each has its function and its hop.
MODELS = {
    "Denoiser with the sizes of DTLN": (denoiser, 128),
    "Mel spectrogram, Conv1D, GRU 64": (keywords, 160),
    **{
        f"stft and istft of {n}": (functools.partial(there_and_back, n), n // 4)
        for n in (256, 1024, 4096)
    },
    **{f"STFTSpectrogram of {n}": (functools.partial(spectrogram, n), n // 4) for n in (256, 2048)},
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args(arguments).rounds
    print(
        "| Model | Hop | Delay | One hop (µs) | One second, whole (ms) | Keras (ms) | Difference |"
    )
    for name, (function, hop) in MODELS.items():
        model = keras.Model(x := keras.Input((None,)), function(x))
        frozen = keras_rnn.freeze(model)
        samples = np.random.default_rng(0).normal(0, 0.1, (1, 16_000)).astype("float32")
        stream, block = frozen.stream(), samples[:, :hop].copy()
        calls = (stream.run, block), (frozen, samples), (model.predict_on_batch, samples)
        contenders = [functools.partial(*call) for call in calls]
        difference = abs(contenders[1]() - contenders[2]()).max()
        one, whole, stock = in_turns(contenders, rounds)
        print(
            f"| {name} | {hop} | {stream.delay} | {one * 1e6:.1f} | {whole * 1e3:.2f} | "
            f"{stock * 1e3:.2f} | {difference:.0e} |"
        )


if __name__ == "__main__":
    main()
