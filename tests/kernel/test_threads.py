"""Many more threads than this machine may have cores."""

import sys

import numpy as np
import pytest
from support import (
    assert_close,
    normal,
    ours_and_stock,
    outputs_and_gradients,
    release_from,
    run_python,
    traced,
)

from keras_rnn.kernel import library

pytestmark = pytest.mark.integration


@pytest.mark.release(but=3)
@pytest.mark.parametrize(
    "shape",
    release_from(2, [(48, 50, 30, 250), (3, 40, 70, 520), (130, 70, 9, 60), (1, 300, 2000, 40)]),
    ids=str,
)
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("GRU", {}),
        ("GRU", {"reset_after": False, "dropout": 0.2, "recurrent_dropout": 0.2, "seed": 1}),
        ("LSTM", {"go_backwards": True}),
        ("SimpleRNN", {}),
    ],
    ids=["GRU", "GRU with two stages and dropout", "LSTM", "SimpleRNN"],
)
def test_gradients_equal_stocks_on_up_to_64_threads(
    shape, name, arguments, monkeypatch, fused_calls
):
    batch, steps, features, units = shape
    ours, stock = ours_and_stock(
        lambda m: getattr(m, name)(units, return_sequences=True, return_state=True, **arguments),
        (batch, steps, features),
    )
    x = normal(batch, steps, features)
    states = [normal(batch, size, seed=5 + i) for i, size in enumerate(stock.state_size)]
    call = {"mask": np.random.default_rng(0).random((batch, steps)) < 0.9, "training": True}
    of_stock = traced(lambda: outputs_and_gradients(stock, x, states, **call))
    for threads in (5, 16, 64):
        monkeypatch.setattr(library, "threads", lambda _, threads=threads: threads)
        assert_close(outputs_and_gradients(ours, x, states, **call), of_stock())
    assert fused_calls


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")
@pytest.mark.parametrize("shape", [(64, 100, 128, 256), (128, 10, 512, 512)], ids=str)
def test_64_threads_add_no_more_memory_than_the_job_itself_takes(shape):
    program = """
        import os, sys, numpy as np
        from keras_rnn.kernel import api, library

        def resident(kind):
            return next(int(l.split()[1]) for l in open("/proc/self/status") if l.startswith(kind))

        threads, batch, steps, features, units = map(int, sys.argv[1:])
        library.threads = lambda _: threads
        shapes = (batch, steps, features), (batch, units), (features, 3 * units), (units, 3 * units)
        x, h, *kernels = (np.full(shape, 0.01, "float32") for shape in shapes)
        problem = api.Problem("gru", x, [h], *kernels)
        before, tasks = resident("VmRSS"), len(os.listdir("/proc/self/task"))
        for _ in range(2):
            api.backward(problem, api.forward(problem, save=True), None, [h])
        print(resident("VmHWM") - before, len(os.listdir("/proc/self/task")) - tasks)
    """
    (alone, _), (shared, workers) = (
        map(int, run_python(program, *map(str, (threads, *shape))).split()) for threads in (1, 64)
    )
    assert workers >= 32
    assert shared < 2 * alone
