"""Which path is chosen, and what the user is told."""

import warnings

import keras
import pytest
import tensorflow as tf
from support import (
    assert_close,
    normal,
    op_types,
    ours_and_stock,
    outputs_and_gradients,
    run_python,
)

import keras_rnn
from keras_rnn.backends import internals
from keras_rnn.backends.tensorflow import op as tensorflow_op
from keras_rnn.kernel import library

X = normal(2, 5, 3)


def is_fused(layer):
    return "KerasRnnForward" in op_types(tf.function(lambda: layer(X)).get_concrete_function())


def test_portable_ends_with_its_block():
    layer = keras_rnn.GRU(4)
    with keras_rnn.portable():
        with keras_rnn.portable():
            pass
        assert not is_fused(layer)
    assert is_fused(layer)


@pytest.mark.parametrize(("value", "expected"), [("1", False), ("0", True), ("", True)])
def test_the_environment_variable(value, expected, monkeypatch):
    monkeypatch.setenv("KERAS_RNN_PORTABLE", value)
    assert is_fused(keras_rnn.GRU(4)) == expected


def test_a_custom_activation_is_not_mistaken_for_its_namesake(fused_calls):
    def tanh(x):
        return 2 * keras.ops.tanh(x)

    ours, stock = ours_and_stock(lambda m: m.GRU(4, tanh), X.shape)
    assert_close(outputs_and_gradients(ours, X), outputs_and_gradients(stock, X))
    assert not fused_calls


def test_a_function_traced_before_xla_needs_portable():
    layer = keras_rnn.GRU(4)
    early = tf.function(lambda x: layer(x)).get_concrete_function(X)
    with pytest.raises(tf.errors.InvalidArgumentError, match="KerasRnnForward"):
        tf.function(lambda x: early(x), jit_compile=True)(X)
    with keras_rnn.portable():
        plain = tf.function(lambda x: layer(x)).get_concrete_function(X)
    assert_close(tf.function(lambda x: plain(x), jit_compile=True)(X), layer(X))


@pytest.mark.parametrize("damaged", [False, True])
def test_without_a_kernel_the_user_is_told_once(damaged, monkeypatch, tmp_path):
    monkeypatch.setattr(library, "_LIBRARY", tmp_path / "kernel.so")
    monkeypatch.setattr(library, "_FAILURE_NOTE", tmp_path / "note.txt")
    for name in "load", "unchecked":
        monkeypatch.setattr(library, name, getattr(library, name).__wrapped__)
    monkeypatch.setattr(tensorflow_op, "load", tensorflow_op.load.__wrapped__)
    (library._LIBRARY if damaged else library._FAILURE_NOTE).write_text("no C++ compiler was found")
    internals.warn_once.cache_clear()
    ours, stock = ours_and_stock(lambda m: m.GRU(4), X.shape)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [ours(X), ours(X)]
    (message,) = [str(w.message) for w in caught if w.category is RuntimeWarning]
    assert ("does not load" if damaged else "no C++ compiler was found") in message
    assert_close(results, [stock(X)] * 2)


def test_an_instruction_set_that_the_machine_lacks(monkeypatch):
    monkeypatch.setenv("KERAS_RNN_INSTRUCTION_SET", "altivec")
    with pytest.raises(ValueError, match="this machine has only"):
        keras_rnn.GRU(4)(X)


@pytest.mark.release
@pytest.mark.parametrize(
    "first",
    ["keras_rnn.backends.tensorflow.op", "keras_rnn.training.trainer", "keras_rnn.layers.gru"],
)
def test_any_module_can_be_imported_first(first):
    program = f"import {first}, keras; print(keras.saving.get_registered_object('keras_rnn>GRU'))"
    assert "keras_rnn.layers.gru.GRU" in run_python(program)


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
def test_bidirectional_does_not_try_the_fused_route_of_keras(name, monkeypatch, fused_calls):
    ours, stock = ours_and_stock(lambda m: m.Bidirectional(getattr(m, name)(4)), X.shape)
    expected = stock(X)
    for kind in ("gru", "lstm"):
        route = f"_call_fused_{kind}"
        monkeypatch.setattr(keras.layers.Bidirectional, route, lambda *_: 0.0, raising=False)
    assert_close(ours(X), expected)
    assert len(fused_calls) == 2
