import keras
import numpy as np
import pytest

import keras_rnn


@pytest.fixture
def old():
    """Keras 2, as the oracle."""
    return pytest.importorskip("tf_keras")


@pytest.fixture
def saved(tmp_path):
    def save(model, suffix=".h5"):
        path = tmp_path / f"old{suffix}"
        model.save(path, **({"save_traces": False} if suffix == ".tf" else {}))
        return path

    return save


@pytest.fixture
def assert_loads(tmp_path):
    """That a file gives these outputs, also after it has been saved as .keras."""

    def check(path, x, expected, custom_objects=None):
        model = keras_rnn.load_model(path, custom_objects=custom_objects)
        model.save(tmp_path / "new.keras")
        again = keras_rnn.load_model(tmp_path / "new.keras", custom_objects=custom_objects)
        for one in (model, again):
            pairs = zip(keras.tree.flatten(one(x)), keras.tree.flatten(expected), strict=True)
            for actual, wanted in pairs:
                np.testing.assert_allclose(keras.ops.convert_to_numpy(actual), wanted, atol=1e-5)
        return model

    return check


def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith("tests/upgrade"):
            for message in ("You are saving your model as an HDF5", "Layer '.*mask attached"):
                item.add_marker(pytest.mark.filterwarnings(f"ignore:{message}"))
