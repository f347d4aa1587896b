"""What `Monitor` at its default settings adds to `model.fit`.

Two fits take turns of 10 batches, so that a slow spell of the machine hits both alike.
"""

import os
import queue
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf

import keras_rnn
from keras_rnn.diagnosis import monitor

X = np.random.default_rng(0).normal(size=(32, 120, 8)).astype("float32")
BATCHES = 2000


def timed_fit(callbacks: list[Any], mine: queue.Queue[None], theirs: queue.Queue[None]) -> float:
    class Turns(keras.callbacks.Callback):
        waited = 0.0

        def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
            if batch % 10 == 9:
                start = time.perf_counter()
                theirs.put(None)
                mine.get(timeout=60)
                self.waited += time.perf_counter() - start

    mine.get(timeout=60)
    recurrent = keras_rnn.GRU(64, return_sequences=True), keras_rnn.GRU(64)
    model = keras.Sequential([keras.Input((120, 8)), *recurrent, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    options = tf.data.Options()
    options.autotune.enabled = False  # or the end of the epoch waits for it
    data = tf.data.Dataset.from_tensors((X, X[:, :, :1].mean(1))).with_options(options)
    turns, start = Turns(), time.perf_counter()
    model.fit(data.repeat(BATCHES), shuffle=False, verbose=0, callbacks=[turns, *callbacks])
    theirs.put(None)
    return time.perf_counter() - start - turns.waited


def main() -> None:
    monitor._DIAGNOSTICS_SHARE /= 2  # its clock also runs during the other fit's turns
    warm_up = keras.Sequential([keras_rnn.GRU(1)])  # what only a process's first fit pays
    warm_up.compile("adam", "mse")
    warm_up.fit(X, X[:, 0, :1], verbose=0)
    first: queue.Queue[None] = queue.Queue()
    second: queue.Queue[None] = queue.Queue()
    first.put(None)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as threads:
        monitored = threads.submit(timed_fit, [keras_rnn.Monitor(folder)], first, second)
        plain = threads.submit(timed_fit, [], second, first)
        with_, without = monitored.result(), plain.result()
    print(f"{with_:.1f} s with Monitor and {without:.1f} s without: {with_ / without:.3f}x")


if __name__ == "__main__":
    main()
