"""The C API, called from numpy."""

import dataclasses
import itertools
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_close, normal, release_from, run_python

from keras_rnn.kernel import api

STATES_AND_GATES = {"gru": (1, 3), "gru_reset_before": (1, 3), "lstm": (2, 4), "rnn": (1, 1)}


def problem_for(cell):
    states, gates = STATES_AND_GATES[cell]
    seeds = itertools.count()

    def array(*shape):
        return normal(*shape, seed=next(seeds), dtype="float64") / 2

    bias = array(2, gates * 3) if cell == "gru" else array(gates * 3)
    weights = array(2, gates * 3), array(3, gates * 3), bias
    mask = np.array([[1, 0, 1, 1], [0, 1, 1, 0]])
    return api.Problem(cell, array(2, 4, 2), [array(2, 3) for _ in range(states)], *weights, mask)


@pytest.mark.parametrize("cell", STATES_AND_GATES)
def test_gradients_match_finite_differences(cell):
    problem = problem_for(cell)
    results = api.forward(problem, save=True)
    d_outputs = normal(*results.outputs.shape, seed=20)
    d_states = [normal(2, 3, seed=21 + i) for i in range(len(results.final_states))]

    def score():
        outputs, states, _ = api.forward(problem)
        return np.sum(outputs * d_outputs) + np.sum(np.multiply(states, d_states))

    def differences(array):
        slopes = np.empty_like(array)
        for index in np.ndindex(array.shape):
            scores = []
            for step in (1e-6, -2e-6, 1e-6):
                array[index] += step
                scores.append(score())
            slopes[index] = (scores[0] - scores[1]) / 2e-6
        return slopes

    arrays = problem.x, *problem.initial_states, problem.kernel, problem.recurrent_kernel
    expected = [differences(array) for array in (*arrays, problem.bias)]
    assert_close(tuple(api.backward(problem, results, d_outputs, d_states)), expected, 1e-7)


def test_arrays_in_any_layout_and_dtype():
    problem = problem_for("lstm")
    odd = dataclasses.replace(
        problem,
        x=np.asfortranarray(problem.x),
        kernel=np.repeat(problem.kernel, 2, axis=1)[:, ::2],
        bias=problem.bias.astype(">f8"),
    )
    assert_close(api.forward(odd).outputs, api.forward(problem).outputs, tolerance=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.zeros((2, 4))}, r"`x` must have shape \(batch, steps, features\)"),
        ({"x": np.zeros((2, 4, 2), "float16")}, "float32 or float64"),
        ({"kernel": np.zeros((3, 9))}, r"`kernel` .* = \(2, 9\). Received: \(3, 9\)"),
        ({"mask": np.zeros((2, 5))}, "`mask` must have shape"),
        ({"initial_states": []}, "number of states for cell 'gru' must be 1. Received: 0"),
        ({"cell": "other"}, "no kernel for cell 'other'"),
        ({"activation": "gelu"}, "no activation 'gelu'"),
    ],
    ids=lambda value: str(*value) if isinstance(value, dict) else "",
)
def test_a_status_becomes_an_error_that_names_the_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        api.forward(dataclasses.replace(problem_for("gru"), **changes))


def test_backward_needs_what_forward_saved():
    problem = problem_for("gru")
    results = api.forward(problem, save=True)
    shifted = np.zeros(results.saved.size + 64, np.uint8)
    shifted = shifted[(1 - shifted.ctypes.data) % 64 :][: results.saved.size]
    for saved, message in ((None, "`saved` must have shape"), (shifted, "aligned to 64 bytes")):
        with pytest.raises(ValueError, match=message):
            api.backward(problem, results._replace(saved=saved), None, results.final_states)


def test_with_numpy_alone_a_gru_equals_the_converters():
    program = """
        import runpy, sys

        class OnlyNumpy:
            def find_spec(name, path, target=None):
                package = name.split(".")[0]
                if package not in (*sys.stdlib_module_names, "numpy", "keras_rnn", "wrapt"):
                    raise ModuleNotFoundError(name=name)

        sys.meta_path.insert(0, OnlyNumpy)
        runpy.run_path(sys.argv[1])
    """
    assert run_python(program, Path(__file__).with_name("numpy_alone.py")) == "equal"


@pytest.mark.release
@pytest.mark.parametrize("order", release_from(1, ["numpy, tensorflow", "tensorflow, numpy"]))
def test_one_pool_serves_both_whichever_loads_first(order):
    program = """
        import os, sys, numpy as np
        from keras_rnn.kernel import api, library

        library.threads = lambda _: 3
        x = np.ones((32, 100, 64), "float32")

        def with_numpy(x):
            shapes = (len(x), 128), (64, 384), (128, 384)
            h, *kernels = (np.zeros(shape, "float32") for shape in shapes)
            api.forward(api.Problem("gru", x, [h], *kernels))

        def with_tensorflow(x):
            import keras_rnn
            layer = keras_rnn.GRU(128, recurrent_initializer="zeros")
            assert "fused" in keras_rnn.explain(layer)
            layer(x)

        for name in sys.argv[1].split(", "):
            run = globals()[f"with_{name}"]
            run(x[:1, :1])
            before = len(os.listdir("/proc/self/task"))
            run(x)
            print(len(os.listdir("/proc/self/task")) - before)
    """
    if not sys.platform.startswith("linux"):
        pytest.skip("needs Linux's /proc")
    assert run_python(program, order).split() == ["2", "0"]
