"""Threads share a frozen model on a free-threaded Python, and the GIL stays off."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import keras_rnn

DATA = Path(__file__).parents[1] / "data"
recorded = np.load(DATA / "frozen_format_1_expected.npz")
x, expected = (recorded[f"frozen_format_1/{name}_0"] for name in ("input", "output"))
frozen = keras_rnn.load_frozen(DATA / "frozen_format_1.krnn")
shared = frozen.stream(len(x))


def work(_):
    stream = frozen.stream(len(x))
    frames = np.stack([stream(x[:, step]) for step in range(x.shape[1])], axis=1)
    np.testing.assert_allclose([frames, frozen(x)], [expected] * 2, atol=1e-5)
    try:
        return bool(np.isfinite(shared.run(x)).all())
    except RuntimeError as refusal:
        return "Another thread is using this stream" in str(refusal)


with ThreadPoolExecutor(8) as threads:
    assert all(threads.map(work, range(5000)))
assert not sys._is_gil_enabled()
print("equal")
