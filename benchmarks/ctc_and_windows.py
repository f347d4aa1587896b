"""Times the CTC loss with its gradient, and the windows over a time series, beside Keras's."""

import os
from collections.abc import Callable
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf
import torch
from harness import check_agreement, in_turns, milliseconds

import keras_rnn

# These are the batch size, time steps, classes and labels.
CTC_SHAPES = [(16, 300, 31, 60), (32, 50, 80, 8), (8, 1000, 31, 200), (32, 100, 5000, 20)]
ROUNDS = 5


def compare(title: str, calls: dict[str, Callable[[], Any]]) -> None:
    """Prints the median times of calls that take turns. Ours comes first."""
    results = {name: [np.asarray(call())] for name, call in calls.items()}
    # Over 1,000 steps, PyTorch's gradient in float32 has only two digits.
    check_agreement(title, "Keras", results["Keras"], results["keras_rnn"])
    times = zip(calls, in_turns([*calls.values()], ROUNDS), strict=True)
    found = [f"{name} {milliseconds(seconds)} ms" for name, seconds in times]
    print(f"{title}: {', '.join(found)}", flush=True)


def time_ctc(batch: int, steps: int, classes: int, length: int) -> None:
    random = np.random.default_rng(0)
    labels = random.integers(1, classes, (batch, length))
    logits = random.standard_normal((batch, steps, classes), "float32")

    def in_keras(loss: keras.Loss) -> Callable[[], Any]:
        @tf.function
        def gradient(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
            with tf.GradientTape() as tape:
                tape.watch(logits)
                value = loss(labels, logits)
            return tape.gradient(value, logits)

        arguments = tf.constant(labels), tf.constant(logits)
        return lambda: gradient(*arguments)

    def in_torch() -> torch.Tensor:
        source = torch.from_numpy(logits).requires_grad_()
        log_p, lengths = source.log_softmax(-1).transpose(0, 1), ([steps] * batch, [length] * batch)
        loss = torch.nn.functional.ctc_loss(log_p, torch.from_numpy(labels), *lengths, 0, "sum")
        return torch.autograd.grad(loss / batch, source)[0]

    calls = {"keras_rnn": in_keras(keras_rnn.CTC()), "Keras": in_keras(keras.losses.CTC())}
    compare(f"CTC at {batch}, {steps}, {classes}, {length}", calls | {"PyTorch": in_torch})


def time_windows() -> None:
    series = np.random.default_rng(0).standard_normal((20_000, 14), "float32")

    def epoch_of(module: Any) -> Callable[[], Any]:
        options = {"sampling_rate": 6, "batch_size": 256, "shuffle": True, "seed": 0}
        dataset = module.timeseries_dataset_from_array(series, series[:, 0], 120, **options)
        return lambda: [windows for windows, _ in dataset][-1]

    calls = {"keras_rnn": epoch_of(keras_rnn), "Keras": epoch_of(keras.utils)}
    compare("Windows of 120 steps over 20,000 by 14 numbers", calls)


if __name__ == "__main__":
    for shape in CTC_SHAPES:
        time_ctc(*shape)
    time_windows()
