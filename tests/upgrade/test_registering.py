"""Loading Keras registers the classes that saved models name, and leaves the loaders of weights."""

import pytest
from support import DATA, release_from, run_python

pytestmark = pytest.mark.integration
BEGINNINGS = [
    "import keras_rnn, keras",
    "import keras, keras_rnn",
    "import keras_rnn.layers.pickling",
    "import keras_rnn.backends.paths",
    "import keras_rnn.deploy.stream.model",
    "import keras_rnn.upgrade.operators",
    "import keras_rnn.loop.choice",
]


@pytest.mark.release(but=1)
@pytest.mark.parametrize("beginning", release_from(3, BEGINNINGS))
def test_stored_files_open_after_any_import(beginning):
    program = f"""
        import sys, warnings
        warnings.filterwarnings("error", "keras_rnn .* does not load")
        {beginning}
        import keras
        from keras.src.saving import saving_lib

        unneeded = "weights", "upgrade.loading", "deploy.formats", "deploy.frozen"
        print([name for name in unneeded if f"keras_rnn.{{name}}" in sys.modules])
        print(hasattr(saving_lib.load_weights_only, "__wrapped__"))
        for name in ("0.1", "0.1_streaming", "0.3_classes", "0.3_upgraded"):
            keras.models.load_model({str(DATA)!r} + f"/model_{{name}}.keras")
        print(hasattr(saving_lib.load_weights_only.__wrapped__, "__wrapped__"))
    """
    assert run_python(program).split() == ["[]", "False", "False"]


MAKERS = [
    "keras_rnn.accelerate(keras.Sequential([x, keras.layers.GRU(2)]), in_place=True)",
    "keras_rnn.GRU(2)",
    "keras.layers.RNN(keras_rnn.GRUCell(2))(x)",
]


@pytest.mark.parametrize("maker", release_from(1, MAKERS))
def test_the_first_of_our_cells_wraps_the_loaders(maker):
    program = f"""
        import keras, keras_rnn
        from keras.src.saving import saving_lib

        x, stock = keras.Input((5, 2)), saving_lib.load_weights_only
        {maker}
        print(saving_lib.load_weights_only.__wrapped__ is stock)
    """
    assert run_python(program) == "True"
