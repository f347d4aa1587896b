"""What `Monitor` at its default settings adds to `model.fit`, in alternating runs of about 15 s."""

import os
import statistics
import tempfile
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf

import keras_rnn


def main() -> None:
    x = np.random.default_rng(0).normal(size=(32, 120, 8)).astype("float32")
    data = tf.data.Dataset.from_tensors((x, x[:, :, :1].mean(1))).repeat(1000)
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for is_monitored in (False, True, True, False, False, True):
        recurrent = keras_rnn.GRU(64, return_sequences=True), keras_rnn.GRU(64)
        model = keras.Sequential([keras.Input((120, 8)), *recurrent, keras.layers.Dense(1)])
        model.compile("adam", "mse")
        with tempfile.TemporaryDirectory() as folder:
            callbacks = [keras_rnn.Monitor(folder, data=x)] if is_monitored else []
            start = time.perf_counter()
            model.fit(data, shuffle=False, verbose=0, callbacks=callbacks)
            seconds[is_monitored].append(time.perf_counter() - start)
    for is_monitored, times in seconds.items():
        print("With:" if is_monitored else "Without:", *(f"{t:.1f} s" for t in times))
    print(f"{statistics.median(seconds[True]) / statistics.median(seconds[False]):.3f}x the time")


if __name__ == "__main__":
    main()
