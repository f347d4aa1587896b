"""A seeded generator of programs: a model, a form of data, arguments and callbacks."""

import itertools
import random

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from support import IS_OLD_KERAS

import keras_rnn

STEPS, FEATURES = 5, 3


def forecaster(m, _):
    body = [keras_rnn.LSTM(4, dropout=0.2), layers.BatchNormalization(), layers.Dense(1)]
    return m.Sequential([keras.Input((None, FEATURES)), *body]), {"loss": "mse", "metrics": ["mae"]}


def unbuilt(m, _):
    """It needs the length of its input, which a dataset may not declare."""
    body = [layers.Flatten(), layers.Dropout(0.2), layers.Dense(1, kernel_regularizer="l2")]
    return m.Sequential(body), {"loss": "huber", "weighted_metrics": ["mse"]}


def classifier(m, _):
    tokens = keras.Input((None,), dtype="int32")
    h = keras_rnn.GRU(4)(layers.Embedding(9, 3, mask_zero=True)(tokens))
    model = m.Model(tokens, layers.Dense(3, "softmax")(h))
    return model, {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}


def large_embedding(m, _):
    """XLA compiles its update."""
    body = [layers.Embedding(13000, 8), layers.GlobalAveragePooling1D(), layers.Dense(3, "softmax")]
    model = m.Sequential([keras.Input((None,), dtype="int32"), *body])
    return model, {"loss": "sparse_categorical_crossentropy"}


def two_heads(m, _):
    inputs = {name: keras.Input((None, FEATURES), name=name) for name in ("a", "b")}
    h = keras_rnn.SimpleRNN(3, return_sequences=True)(inputs["a"] + inputs["b"])
    outputs = {"all": layers.Dense(1, name="all")(h), "end": layers.Dense(1, name="end")(h[:, -1])}
    arguments = {"loss": {"all": "mse", "end": "mae"}, "loss_weights": {"all": 0.5, "end": 2.0}}
    return m.Model(inputs=inputs, outputs=outputs), arguments


def own_steps(m, _):
    class Own(m.Model):
        def __init__(self):
            super().__init__()
            self.gru, self.head = keras_rnn.GRU(3), layers.Dense(1)

        def call(self, x):
            return self.head(self.gru(x))

        def train_step(self, data):
            logs = super().train_step(data)
            return logs | {"first": ops.sum(data[1][0]), "rows": ops.shape(data[0])[0]}

        def test_step(self, data):
            return {"error": ops.max(ops.abs(self(data[0]) - data[1])), **super().test_step(data)}

        def predict_step(self, data):
            y = super().predict_step(data)
            return {"y": y, "mean": ops.mean(y), "positive": tf.where(y[:, 0] > 0)[None, :, 0]}

    return Own(), {"loss": "mse"}


def stateful(m, batch_size):
    body = [keras_rnn.GRU(3, stateful=True), layers.Dense(1)]
    return m.Sequential([keras.Input((None, FEATURES), batch_size), *body]), {"loss": "mse"}


MODELS = forecaster, unbuilt, classifier, large_embedding, two_heads, own_steps, stateful
ARRAYS = "numpy", "numpy", "float64", "tensors"
BATCHED = "dataset", "unknown length", "no shapes", "lengths", "endless", "generator", "PyDataset"
CALLBACKS = "none", "epochs", "batches", "stop", "stop at once", "of Keras", "stop evaluating"


class Recorder(keras.callbacks.Callback):
    def __init__(self, hooks, act=lambda *_: None):
        super().__init__()
        self.calls = []
        for hook in hooks:
            setattr(self, hook, self._recording(hook, act))

    def _recording(self, hook, act):
        def record(*arguments, logs=None):
            *number, logs = (*arguments, logs) if logs is not None else (None, *arguments)
            self.calls.append((f"{hook} {number} {self.params}", dict(logs or {})))
            act(self.model, hook, number[-1])

        return record


class InOrder(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]

    def on_epoch_end(self):
        self.batches = [*self.batches[1:], self.batches[0]]


class Program:
    def __init__(self, seed):
        draw = self.draw = random.Random(seed)
        self.seed, self.make = seed, MODELS[seed % len(MODELS)]
        self.form = draw.choice(draw.choice([ARRAYS, BATCHED]))
        self.callbacks, self.batch_size = draw.choice(CALLBACKS), draw.choice([2, 3, 4])
        self.rows = draw.choice([3, 5, 8]) * self.batch_size
        if self.make is unbuilt and self.form == "lengths":
            self.form = "no shapes"
        if self.make is not stateful:
            self.rows += draw.choice([0, 1])
        self.compilation = {
            "optimizer": draw.choice(["adam", "sgd", "rmsprop", "adagrad", "adamw", "nadam"]),
            "steps_per_execution": draw.choice([1, 1, 1, 1 if self.make is own_steps else 3]),
            "jit_compile": draw.random() < 0.1 and self.make is not own_steps,
        }
        self.is_grouped = self.compilation["steps_per_execution"] > 1
        if self.make is two_heads and self.form == "lengths" and self.is_grouped:
            self.form = "no shapes"  # Keras cannot join outputs of several lengths in one call.
        self.options = self._options()

    def __repr__(self):
        settings = self.form, self.callbacks, self.rows, self.compilation, self.options
        return f"{self.make.__name__} {settings}"

    def _options(self):
        draw, is_arrays = self.draw, self.form in ARRAYS
        options = {"epochs": 3, "verbose": draw.choice([0, 1, 2])}
        options["shuffle"] = draw.choice([True, True, False, "batch"]) if is_arrays else False
        choices = {
            "initial_epoch": [1],
            "steps_per_epoch": [2, 4],
            "validation_steps": [1, 2],
            "validation_freq": [2, [1, 3]],
        }
        if is_arrays:
            options["batch_size"] = self.batch_size
        if is_arrays and self.make is not stateful:
            choices |= {"validation_split": [0.3], "validation_batch_size": [5]}
        if self.form in (*ARRAYS, "dataset") and self.make in (classifier, large_embedding):
            choices["class_weight"] = [{0: 2.0, 2: 0.5}]
        options |= {k: draw.choice(v) for k, v in choices.items() if draw.random() < 0.3}
        if self.form in ("endless", "generator"):
            options |= {"steps_per_epoch": draw.choice([2, 7]), "validation_steps": 2}
        if self.form == "PyDataset":  # Keras may have fetched a batch ahead when it is reordered.
            options.pop("steps_per_epoch", None)
        return options

    def data(self, seed, is_validation=False):
        """Returns the arguments of `fit` and `evaluate` that hold the data."""
        rng = np.random.default_rng([self.seed, seed])

        def normal(*shape):
            dtype = "float64" if self.form == "float64" else "float32"
            return rng.normal(size=(self.rows, *shape)).astype(dtype)

        x, y = normal(STEPS, FEATURES), normal(1)
        if self.make in (classifier, large_embedding):
            x, y = rng.integers(0, 9, (self.rows, STEPS)), rng.integers(0, 3, self.rows)
        elif self.make is two_heads:
            x, y = {"a": x, "b": normal(STEPS, FEATURES)}, {"all": normal(STEPS, 1), "end": y}
        arrays = (x, y, np.abs(normal())) if self.make in (unbuilt, forecaster) else (x, y)
        if self.form == "tensors":
            return tf.nest.map_structure(tf.constant, arrays)
        return arrays if self.form in ARRAYS else (self._batched(arrays, is_validation),)

    def _batched(self, arrays, is_validation):
        def cut(start, array):
            has_steps = self.form == "lengths" and array.shape[1:2] == (STEPS,)
            array = array[start : start + self.batch_size]
            return array[:, : STEPS - start % 3] if has_steps else array

        starts = range(0, self.rows, self.batch_size)
        batches = [tf.nest.map_structure(lambda a, i=i: cut(i, a), arrays) for i in starts]
        if is_validation and self.form == "generator":
            # After each validation Keras drops what it has fetched ahead, which varies by the run.
            batches = batches[:1]
        dataset = tf.data.Dataset.from_tensor_slices(arrays).batch(self.batch_size)
        if self.form in ("no shapes", "lengths"):
            # Only from release 3.16 on does Keras trace for the shapes that the batches have.
            needs_shapes = self.is_grouped or IS_OLD_KERAS
            is_open = self.form == "lengths"

            def spec(a):
                shape = [None, *(None if is_open and n == STEPS else n for n in a.shape[1:])]
                return tf.TensorSpec(shape if needs_shapes else None, a.dtype)

            signature = tf.nest.map_structure(spec, arrays)
            return tf.data.Dataset.from_generator(lambda: batches, output_signature=signature)
        return {
            "dataset": lambda: dataset.shuffle(4, seed=1),
            "unknown length": lambda: dataset.filter(lambda *_: True),
            "endless": dataset.repeat,
            "generator": lambda: (batch for batch in itertools.cycle(batches)),
            "PyDataset": lambda: InOrder(batches),
        }[self.form]()

    def make_callbacks(self):
        """Returns a list whose first callback has recorded its calls."""
        kinds, edges = ("train", "test", "predict"), ("begin", "end")
        epochs = [f"on_{kind}_{edge}" for kind in (*kinds, "epoch") for edge in edges]
        batches = [f"on_{kind}_batch_{edge}" for kind in kinds for edge in edges]

        def setting(flag, at, number):
            return lambda model, *call: call == (at, number) and setattr(model, flag, True)

        of_keras = [
            keras.callbacks.EarlyStopping("loss", 9, patience=1, restore_best_weights=True),
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * (epoch + 2)),
        ]
        last = self.compilation["steps_per_execution"] - 1
        stop_evaluating = setting("stop_evaluating", "on_test_batch_end", last)
        return {
            "none": [Recorder([])],
            "epochs": [Recorder(epochs)],
            "batches": [Recorder(epochs + batches), keras.callbacks.TerminateOnNaN()],
            "stop": [Recorder(batches, setting("stop_training", "on_train_batch_end", 2))],
            "stop at once": [Recorder(epochs, setting("stop_training", "on_epoch_begin", 1))],
            "of Keras": [Recorder(epochs), *of_keras],
            "stop evaluating": [Recorder(epochs + batches[2:4], stop_evaluating)],
        }[self.callbacks]

    def run(self, m):
        """Returns all that a user can see of it, with the model classes of `m`."""
        keras.utils.set_random_seed(self.seed)
        model, compilation = self.make(m, self.batch_size)
        model.compile(**compilation, **self.compilation)
        callbacks, options = self.make_callbacks(), dict(self.options)
        if "validation_split" not in options and self.seed % 4:
            data = self.data(1, is_validation=True)
            options["validation_data"] = data if self.form in ARRAYS else data[0]
        data = dict(zip(("x", "y", "sample_weight"), self.data(0), strict=False))
        history = model.fit(**data, callbacks=callbacks, **options)
        common = {name: options[name] for name in ("batch_size", "verbose") if name in options}
        common |= {"steps": options.get("validation_steps"), "callbacks": callbacks}
        data = dict(zip(("x", "y", "sample_weight"), self.data(2), strict=False))
        return {
            "history": history.history,
            "epochs": history.epoch,
            "scores": model.evaluate(**data, **common, return_dict=bool(self.seed % 2)),
            "outputs": model.predict(self.data(3)[0], **common),
            "variables": [v.numpy() for v in (*model.variables, *model.optimizer.variables)],
            "hooks": [hook for hook, _ in callbacks[0].calls],
            "logs": [logs for _, logs in callbacks[0].calls],
        }
