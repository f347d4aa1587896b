"""The check that the kernel runs on itself when it is loaded."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import DATA, assert_close, normal, ours_and_stock

import keras_rnn
from keras_rnn.backends import internals
from keras_rnn.backends.tensorflow import op as tensorflow_op
from keras_rnn.kernel import api, library, self_check


def from_stock_keras(cell):
    problem = self_check.case(cell, "float64")
    arguments = {"reset_after": cell == "gru"} if "gru" in cell else {}
    layer = getattr(keras.layers, {"lstm": "LSTM", "rnn": "SimpleRNN"}.get(cell, "GRU"))(
        self_check.UNITS,
        return_sequences=True,
        return_state=True,
        zero_output_for_mask=True,
        dtype="float64",
        **arguments,
    )
    layer.build(problem.x.shape)
    layer.set_weights([problem.kernel, problem.recurrent_kernel, problem.bias])
    x, *states = map(tf.Variable, [problem.x, *problem.initial_states])
    with tf.GradientTape() as tape:
        results = layer(
            x * 1, initial_state=[s * 1 for s in states], mask=tf.constant(problem.mask)
        )
        loss = sum(tf.reduce_sum(result**2) for result in results) / 2
    gradients = tape.gradient(loss, [x, *states, *layer.weights])
    return tuple(self_check.fingerprint([a.numpy() for a in part]) for part in (results, gradients))


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("cell", self_check.STORED)
def test_the_stored_values_are_those_of_stock_keras(cell):
    assert self_check.STORED[cell] == pytest.approx(from_stock_keras(cell), abs=2e-12)


@pytest.mark.parametrize("instruction_set", library.unchecked().instruction_sets)
def test_each_instruction_set_passes(instruction_set):
    assert self_check.fault(instruction_set) is None


def spoil(monkeypatch, function, pick, dtype="float32", change=0.002):
    """Stands in for a faulty build: it changes one number of one result."""
    right = getattr(api, function)

    def wrong(*arguments, **options):
        results = right(*arguments, **options)
        if pick(results).dtype == dtype:
            pick(results).flat[-1] += change
        return results

    monkeypatch.setattr(api, function, wrong)


@pytest.mark.parametrize(
    ("dtype", "change"), [("float32", 0.002), ("float32", np.nan), ("float64", 1e-8)]
)
@pytest.mark.parametrize(
    ("function", "pick", "named"),
    [
        ("forward", lambda results: results.outputs, "the output of 'gru'"),
        ("forward", lambda results: results.final_states[-1], "the output of 'gru'"),
        ("backward", lambda d: d.x, "the gradient of 'gru'"),
        ("backward", lambda d: d.initial_states[0], "the gradient of 'gru'"),
        ("backward", lambda d: d.kernel, "the gradient of 'gru'"),
        ("backward", lambda d: d.recurrent_kernel, "the gradient of 'gru'"),
        ("backward", lambda d: d.bias, "the gradient of 'gru'"),
        ("run_program", lambda results: results.outputs[1], "exp"),
    ],
)
def test_one_wrong_number_is_found(function, pick, named, dtype, change, monkeypatch):
    spoil(monkeypatch, function, pick, dtype, change)
    assert self_check.fault(library.instruction_set()).startswith(f"{named} in {dtype} with ")


def test_a_refusal_is_a_fault(monkeypatch):
    case = self_check.case
    monkeypatch.setattr(self_check, "case", lambda *a: dataclasses.replace(case(*a), cell="other"))
    assert "refuses a valid case" in self_check.fault(library.instruction_set())


def test_a_faulty_kernel_gives_way_to_the_portable_path(monkeypatch):
    spoil(monkeypatch, "forward", lambda results: results.outputs)
    for module, name in (library, "load"), (library, "frozen_module"), (tensorflow_op, "load"):
        monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)
    internals.warn_once.cache_clear()
    x = normal(2, 5, 3)
    ours, stock = ours_and_stock(lambda m: m.GRU(4), x.shape)
    with pytest.warns(RuntimeWarning, match="fails its self-check .the output of 'gru' in float32"):
        assert_close(ours(x), stock(x))
    assert "portable, because there is no fused kernel: it fails" in keras_rnn.explain(ours)
    with pytest.raises(RuntimeError, match="fails its self-check"):
        keras_rnn.load_frozen(DATA / "frozen_format_1.krnn")
