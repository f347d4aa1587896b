"""Neither `export` nor `streaming` changes the user's model, or anything of the process."""

import functools
import logging
import os
import sys
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import assert_close, normal, not_on_old_keras, release_from, run_python

import keras_rnn
from keras_rnn.backends import internals
from keras_rnn.layers.views import view_of
from keras_rnn.layers.walk import all_layers

from .causal_models import SEQUENCES, sequential
from .runtimes import open_file, step_through


def with_pauses(pause):
    """A stateful model. Whenever it is traced outside the main thread, it calls `pause`."""

    def identity(x):
        if threading.current_thread() is not threading.main_thread() and tf.inside_function():
            pause()
        return x

    return sequential(
        layers.GRU(4, stateful=True, dropout=0.2, **SEQUENCES),
        layers.Lambda(identity),
        keras_rnn.LSTM(4, stateful=True, recurrent_dropout=0.2, **SEQUENCES),
        layers.Conv1D(2, 1, groups=2),
        shape=(5, 3),
        batch_size=2,
    )


def snapshot(model):
    found = [
        (type(layer), {k: id(v) for k, v in vars(layer).items()}) for layer in all_layers(model)
    ]
    return found, [np.asarray(variable).tolist() for variable in model.variables]


def process_state():
    channels = sys.stdout, sys.stderr, os.fstat(1)[:3], os.fstat(2)[:3]
    return (
        channels,
        logging.root.manager.disable,
        list(warnings.filters),
        tf.config.functions_run_eagerly(),
    )


@pytest.mark.integration
@pytest.mark.parametrize("suffix", release_from(1, [".onnx", ".tflite", ""]))
def test_one_thread_predicts_and_is_heard_while_another_exports(suffix, target, capfd):
    turns, x = threading.Barrier(2, timeout=120), normal(2, 5, 3)
    model, control = with_pauses(lambda: (turns.wait(), turns.wait())), with_pauses(None)
    path, before, count = target(suffix), process_state(), 0

    def export():
        try:
            keras_rnn.export(model, path)
        finally:
            turns.abort()

    with ThreadPoolExecutor(1) as pool:
        exporting = pool.submit(export)
        try:
            while True:
                turns.wait()  # until the other thread is in the middle of a trace
                try:
                    np.testing.assert_array_equal(
                        model.predict_on_batch(x), control.predict_on_batch(x)
                    )
                    assert process_state() == before
                    print("printed")
                    os.write(2, b"<written>")
                    count += 1
                finally:
                    turns.wait()
        except threading.BrokenBarrierError:
            exporting.result()
    assert count >= 2
    out, err = capfd.readouterr()
    assert (out, err.count("<written>")) == ("printed\n" * count, count)
    assert_close(keras_rnn.get_states(model), keras_rnn.get_states(control), 0)


@pytest.mark.release
def test_overlapping_exports_are_silent_and_leave_warnings_and_logging_alone(target, tmp_path):
    target(".onnx")
    program = """
        import contextlib, io, logging, sys, threading, warnings
        from concurrent.futures import ThreadPoolExecutor
        import keras, tensorflow as tf, keras_rnn

        turns = threading.Barrier(4, timeout=120)
        paused = threading.local()

        def pause(x):
            if getattr(paused, "is_due", False):
                paused.is_due = False
                turns.wait(), turns.wait()
            return x

        def export(name):
            layers = [keras.Input((None, 3)), keras.layers.Lambda(pause), keras_rnn.GRU(2)]
            model, paused.is_due = keras.Sequential(layers), True
            keras_rnn.export(model, f"{sys.argv[1]}/{name}")

        keras_rnn.GRU(2)
        before = list(tf.get_logger().filters)
        with contextlib.redirect_stderr(io.StringIO()) as heard, ThreadPoolExecutor(3) as pool:
            jobs = [pool.submit(export, name) for name in ("a.onnx", "b.onnx", "c")]
            turns.wait()
            warnings.showwarning = lambda message, *_: print(message, file=sys.stderr)
            warnings.warn("warned")
            logging.getLogger("app").warning("logged")
            turns.wait()
            [job.result() for job in jobs]
        print(heard.getvalue().split(), logging.root.handlers, tf.get_logger().filters == before)
    """
    assert run_python(program, tmp_path) == "['warned', 'logged'] [] True"


@pytest.mark.parametrize("streaming", [False, True])
def test_the_model_is_as_it_was(streaming, target):
    model = sequential(
        keras_rnn.GRU(2, stateful=True, dropout=0.2, **SEQUENCES), shape=(2, 3), batch_size=2
    )
    model.compile("sgd", "mse")
    model.train_on_batch(normal(2, 2, 3), normal(2, 2, 2))
    model.predict_on_batch(normal(2, 2, 3))
    before = snapshot(model)
    if streaming:
        keras_rnn.streaming(model)([normal(2, 3), normal(2, 2)])
    else:
        keras_rnn.export(model, target(""))
    assert snapshot(model) == before


class Tangled(keras.Model):
    """It has no config, and reaches its layers in every way."""

    def __init__(self, make):
        super().__init__()
        self.all = a, b, c, d, e, f = [make() for _ in range(6)]
        self.table, self.holder = {"a": (a,)}, types.SimpleNamespace(b=b)
        self.closure, self.partial = lambda x: c(x), functools.partial(d, training=False)
        self.criterion = keras.losses.MeanSquaredError()
        self.criterion.features = a
        self.method, self.traced = e.__call__, tf.function(lambda x: f(x))

    def call(self, x):
        x = self.closure(self.holder.b(self.table["a"][0](x)))
        return self.traced(self.method(self.partial(x)))


def test_a_view_calls_its_own_layers_on_the_same_variables():
    model, x = Tangled(lambda: layers.Dense(3)), normal(2, 3)
    expected, view, called = model(x), view_of(model), []
    for layer in view.all:
        layer.activation = lambda y, name=layer.name: called.append(name) or y
    assert_close(view(x), expected, 0)
    assert called == [layer.name for layer in model.all]
    assert_close(model(x), expected, 0)
    assert len(called) == 6
    assert list(map(id, view.weights)) == list(map(id, model.weights))


def test_a_view_of_a_view_calls_its_own_layers():
    model, x, called = Tangled(lambda: layers.Dense(3)), normal(2, 3), []
    expected, view = model(x), view_of(view_of(model))
    for layer in view.all:
        layer.activation = lambda y, name=layer.name: called.append(name) or y
    assert_close(view(x), expected, 0)
    assert called == [layer.name for layer in model.all]


def test_a_view_redirects_a_call_that_was_set_on_the_model():
    model, x = Tangled(lambda: layers.Dense(3)), normal(2, 3)
    model(x)
    first = model.all[0]
    model.call = lambda x: first(x)
    view = view_of(view_of(model))
    view.all[0].activation = tf.zeros_like
    assert not np.any(view(x))
    assert_close(model(x), x @ first.kernel.numpy())


def test_a_view_redirects_a_call_that_is_a_tf_function():
    class Decorated(Tangled):
        call = tf.function(Tangled.call)

    model, x = Decorated(lambda: layers.Dense(3)), normal(2, 3)
    expected, view = model(x), view_of(model)
    view.all[2].activation = tf.zeros_like
    assert not np.any(view(x))
    assert_close(model(x), expected, 0)


@pytest.mark.parametrize("deploy", ["streaming", "freeze", "export"])
def test_a_nested_model_that_is_called_for_training_is_refused(deploy, target):
    not_on_old_keras("inference overrides the flag", if_also=deploy == "export")
    x, inner = keras.Input((4, 3)), keras.Sequential([keras.Input((4, 3)), layers.Dropout(0.5)])
    arguments = [target("")] if deploy == "export" else []
    with pytest.raises(ValueError, match="training=True"):
        getattr(keras_rnn, deploy)(keras.Model(x, inner(x, training=True)), *arguments)


@pytest.mark.integration
def test_a_call_that_was_set_on_a_functional_model_is_exported_and_not_streamed(target):
    inputs, dense, x = keras.Input((4, 3)), layers.Dense(2), normal(2, 4, 3)
    model = keras.Model(inputs, dense(inputs))
    model.call = lambda inputs, **_: 2 * dense(inputs)
    keras_rnn.export(model, target(".onnx"), sample_data=x)
    assert_close(open_file(target(".onnx"))[1]({"input": x})["output"], 2 * dense(x))
    with pytest.raises(ValueError, match="Python code"):
        keras_rnn.streaming(model)


def test_a_view_leaves_no_trace_in_a_function_of_the_users():
    class Hidden(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = dense = layers.Dense(3)
            self.holder = types.SimpleNamespace(traced=tf.function(lambda x: dense(x)))

        def call(self, x):
            return self.holder.traced(x)

    model, x = Hidden(), normal(2, 3)
    model(x[:1])
    view = view_of(model)
    view.dense.activation = tf.zeros_like
    assert not np.any(view(x))
    assert_close(model(x), x @ model.dense.kernel.numpy())


def test_a_view_keeps_side_effects_and_needs_no_hook_in_layers_that_are_attributes():
    class Plain(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts, self.seen = [layers.Dense(3, activity_regularizer="l2")], []

        def call(self, x):
            self.seen.append("call" in vars(self))
            return self.parts[0](x)

    model, x = Plain(), normal(2, 3)
    model(x)
    before, losses, view = (snapshot(model), list(model.seen)), model.losses, view_of(model)
    view(2 * x)
    assert view.seen == [*model.seen, False]
    assert (snapshot(model), model.seen) == before
    assert_close(model.losses, losses, 0)


@pytest.mark.integration
def test_a_stateful_layer_behind_a_closure_exports(target):
    class Closed(keras.Model):
        def __init__(self):
            super().__init__()
            self.recurrent = gru = layers.GRU(4, stateful=True, dropout=0.5, **SEQUENCES)
            self.steps = [lambda x: gru(x)]

        def call(self, x):
            return self.steps[0](x)

    model, x = Closed(), normal(2, 5, 3)
    model(x)
    (state,), before = keras_rnn.get_states(model), snapshot(model)
    keras_rnn.export(model, target(".onnx"), sample_data=x)
    assert snapshot(model) == before
    outputs = open_file(target(".onnx"))[1]({"input": x, "state_0": np.asarray(state)})
    assert_close(outputs["output"], model(x))
    assert_close(outputs["next_state_0"], keras_rnn.get_states(model)[0])


@pytest.mark.integration
def test_a_stateful_model_without_a_config_exports(target):
    class Stack(keras.Model):
        def __init__(self, cell):
            super().__init__()
            self.parts = {"rnn": [layers.RNN(cell, stateful=True, **SEQUENCES)]}
            self.head = tf.function(lambda x: tf.tanh(x), jit_compile=True)

        def call(self, x):
            return self.head(self.parts["rnn"][0](x))

    model, x = Stack(layers.GRUCell(4)), normal(2, 5, 3)
    model(x)
    (state,) = keras_rnn.get_states(model)
    keras_rnn.export(model, target(".onnx"), sample_data=x)
    outputs = open_file(target(".onnx"))[1]({"input": x, "state_0": np.asarray(state)})
    assert_close(outputs["output"], model(x))


@pytest.mark.integration
def test_a_missing_flag_of_the_converter_costs_only_speed(target, monkeypatch):
    make = tf.lite.TFLiteConverter.from_saved_model

    class WithoutFlag:
        def __init__(self, *args, **kwargs):
            self.convert = make(*args, **kwargs).convert

    monkeypatch.setattr(tf.lite.TFLiteConverter, "from_saved_model", WithoutFlag)
    model, x = sequential(layers.Dense(2)), normal(1, 2, 3)
    internals.warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="fast loops in LiteRT with keras"):
        keras_rnn.export(model, target(".tflite"), streaming=True)
    assert_close(step_through(target(".tflite"), x), model(x))
