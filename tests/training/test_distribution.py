import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from support import assert_close, logged_scalars

# Cases with a mask, uneven and too few rows, each kind of loss and of state, and a bad batch.
PROGRAM = """
import contextlib, sys, warnings
import keras, numpy as np, tensorflow as tf
kind, folder = sys.argv[1:]
if kind == "mirrored":
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
elif kind == "one":
    strategy = tf.distribute.get_strategy()
else:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
import keras_rnn
from support import normal, randomize
warnings.filterwarnings("ignore", "A step was skipped")

def make():
    embedding = keras.layers.Embedding(5, 3, mask_zero=True)
    gru = keras_rnn.GRU(4, return_sequences=True, kernel_regularizer="l2")
    return randomize(keras.Sequential([keras.Input((None,), dtype="int32"), embedding, gru]))

x, y = np.random.default_rng(0).integers(0, 5, (11, 8)), normal(11, 8, 4)
spoiled = y.copy()
spoiled[6] = np.nan
results = []
for name, loss, targets, options in [
    ("mean", "mse", y, {"truncate": 4, "validation_data": (x, y)}),
    ("sum", keras.losses.MeanSquaredError(reduction="sum"), spoiled, {}),
]:
    with strategy.scope():
        model, optimizer = make(), keras.optimizers.SGD(0.5, momentum=0.5)
    logs = f"{folder}/{name}"
    trainer = keras_rnn.Trainer(model, optimizer, loss, clip_global_norm=0.1, log_dir=logs)
    options |= {"batch_size": 5, "checkpoint_dir": logs, "verbose": False}
    history = trainer.fit((x, targets), epochs=2, **options)
    results += [*model.get_weights(), *history.history.values(), history.skipped_steps]
results += trainer.step(x, y).gradients

for reduce in (tf.reduce_mean, tf.reduce_sum):
    with strategy.scope():
        model = randomize(keras.Sequential([keras.Input((8, 4)), keras_rnn.GRU(4)]))
    try:
        trainer = keras_rnn.Trainer(model, "sgd", lambda y, p: reduce((y - p) ** 2))
        if reduce is tf.reduce_mean:
            results += trainer.step(y, y[:, 0]).gradients
        elif kind == "mirrored":
            trainer.step(y, y[:, 0])
            raise SystemExit("A sum was taken for a mean.")
    except ValueError as error:
        assert reduce is tf.reduce_sum and "is no mean" in str(error), error

class Killer(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if batch == 2:
            raise KeyboardInterrupt

options = {"checkpoint_dir": f"{folder}/metrics", "checkpoint_every": 1, "resume": True}
options |= {"validation_data": (x, -y), "batch_size": 5, "epochs": 2, "verbose": 0}
for killers in ([Killer()], []):
    with strategy.scope():
        model = make()
        model.compile("sgd", "mse", metrics=["mae"], weighted_metrics=["mse"])
    callbacks = [keras.callbacks.ReduceLROnPlateau(patience=0), *killers]
    with contextlib.suppress(KeyboardInterrupt):
        trainer = keras_rnn.Trainer(model)
        history = trainer.fit(x, y, sample_weight=x / 2, callbacks=callbacks, **options)
results += [*model.get_weights(), *history.history.values()]

if kind in ("one", "mirrored"):
    with strategy.scope():
        model = randomize(keras.Sequential([keras.Input((8, 4)), keras_rnn.GRU(4)]))
        model.compile("sgd", "mse")
    monitor = keras_rnn.Monitor(f"{folder}/monitor", data=y)
    model.fit(y[:8], y[:8, 0], batch_size=4, shuffle=False, verbose=0, callbacks=[monitor])
np.savez(f"{folder}/{kind}.npz", *results)
"""


def start(kind, folder, **environment):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    call = [sys.executable, "-c", PROGRAM, kind, str(folder)]
    return subprocess.Popen(call, env=environment, stderr=subprocess.PIPE, text=True)


def finish(processes, *paths):
    try:
        for process in processes:
            errors = process.communicate(timeout=240)[1]
            assert process.returncode == 0, errors[-3000:]
    finally:
        for process in processes:
            process.kill()
    return [list(np.load(path).values()) for path in paths]


@pytest.mark.release
def test_replicas_and_workers_give_the_result_of_one(tmp_path):
    one, mirrored, workers = (tmp_path / name for name in ("one", "mirrored", "workers"))
    processes = [start("one", one), start("mirrored", mirrored)]
    expected, actual = finish(processes, one / "one.npz", mirrored / "mirrored.npz")
    assert_close(actual, expected)
    assert min(logged_scalars(one / "mean")["gradient_norm/before_clipping"].values()) > 0.1
    for tag in ("loss", "gradient_norm/before_clipping"):
        logs = [list(logged_scalars(run / "monitor")[tag].values()) for run in (mirrored, one)]
        assert_close(*logs)

    with socket.socket() as first, socket.socket() as second:
        for free in (first, second):
            free.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{free.getsockname()[1]}" for free in (first, second)]}
    tasks = [{"cluster": cluster, "task": {"type": "worker", "index": index}} for index in (0, 1)]
    direct = {"no_proxy": "127.0.0.1", "no_grpc_proxy": "127.0.0.1"}
    processes = [
        start(f"worker{index}", workers, TF_CONFIG=json.dumps(task), **direct)
        for index, task in enumerate(tasks)
    ]
    for actual in finish(processes, workers / "worker0.npz", workers / "worker1.npz"):
        assert_close(actual, expected)
    assert len(list(workers.glob("mean/events*"))) == 1  # only the chief writes
