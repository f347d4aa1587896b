"""Worker processes that start afresh, as they do on Windows and macOS."""

import pytest
from support import run_python

PROGRAM = """
import multiprocessing

import keras
import numpy as np


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return np.full((4, 5, 3), index, "float32"), np.ones((4, 2), "float32")


def call(model, x):
    return np.asarray(model(x))


if __name__ == "__main__":
    import keras_rnn

    multiprocessing.set_start_method("spawn")
    stock = keras.Sequential([keras.Input((None, 3)), keras.layers.GRU(2)])
    stock.compile("sgd", "mse")
    ours = keras_rnn.accelerate(stock)
    stock.fit(Batches(), shuffle=False, verbose=0)
    ours.fit(Batches(workers=1, use_multiprocessing=True), shuffle=False, verbose=0)
    x = np.ones((1, 4, 3), "float32")
    with multiprocessing.Pool(1) as pool:
        for model in ours, keras_rnn.freeze(ours):
            found = pool.apply_async(call, (model, x)).get(timeout=200)
            np.testing.assert_allclose(found, stock(x), atol=1e-5)
    print("equal")
"""


@pytest.mark.release
def test_workers_feed_fit_and_run_models(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    start = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    assert run_python(start, tmp_path / "program.py") == "equal"
