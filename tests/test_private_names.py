"""A release of Keras or TensorFlow that lacks a private name costs one feature, and says so."""

import ast
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, op_types, run_python

import keras_rnn
from keras_rnn.backends import internals
from keras_rnn.loop import choice, model_methods

NODES = [
    node
    for path in Path(keras_rnn.__file__).parent.rglob("*.py")
    for node in ast.walk(ast.parse(path.read_text("utf-8")))
]
NAMES = sorted(
    {
        node.args[1].value
        for node in NODES
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).removeprefix("internals.") in ("private", "optional")
        and isinstance(node.args[1], ast.Constant)
    }
)
TOKENS = np.array([[3, 1, 4, 0], [1, 5, 0, 0]])
VERSIONS = f"keras {keras.__version__} and tensorflow {tf.__version__}"


@pytest.fixture
def remove(monkeypatch):
    """Keras and TensorFlow use these names themselves, so they are gone only for our look-up."""

    def remove(name):
        def look_up(owner, wanted):
            return getattr(owner, f"{wanted}_renamed" if wanted == name else wanted)

        monkeypatch.setattr(internals, "getattr", look_up, raising=False)

    caches = internals.warn_once, choice._missing_from_keras, model_methods._parts
    for cache in caches:
        cache.cache_clear()
    yield remove
    for cache in caches:
        cache.cache_clear()


def tagger(m):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(6, 3, mask_zero=True), m.GRU(2, return_sequences=True)]
    layers[1].supports_masking = True
    model = getattr(m, "Sequential", keras.Sequential)([keras.Input((4,), dtype="int32"), *layers])
    model.compile(keras.optimizers.SGD(0.5), "mse", metrics=["mae"])
    return model


def fitted(m):
    model = tagger(m)
    history = model.fit(TOKENS, np.ones((2, 4, 2)), epochs=2, verbose=0).history
    return history, model.get_weights()


@pytest.fixture(scope="module")
def expected():
    return fitted(keras.layers)


def test_no_private_module_is_imported():
    modules = [node.module for node in NODES if isinstance(node, ast.ImportFrom)]
    modules += [a.name for node in NODES if isinstance(node, ast.Import) for a in node.names]
    assert "keras" in modules
    assert [name for name in modules if name.startswith(("keras.src", "tensorflow.python"))] == []
    assert {"get_keras_mask", "_flatten_layers", "_nodes_by_depth", "EpochIterator"} <= set(NAMES)


@pytest.mark.integration
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.release(but=12)
def test_fit_gives_the_right_numbers_without(name, remove, expected):
    remove(name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(fitted(keras_rnn), expected)
    assert all(VERSIONS in str(w.message) for w in caught if w.category is RuntimeWarning)


@pytest.mark.parametrize("name", ["GraphOrParentsInXlaContext", "in_save_context"])
def test_a_trace_of_unknown_purpose_holds_no_op_of_ours(name, remove):
    remove(name)
    with pytest.warns(RuntimeWarning, match=f"with {VERSIONS}, because there is no .*{name}"):
        traced = tf.function(tagger(keras_rnn)).get_concrete_function(TOKENS)
    assert "KerasRnnForward" not in op_types(traced)


@pytest.mark.parametrize("name", ["_flatten_layers", "SafeModeScope", "_compile_config"])
def test_accelerate_names_the_versions(name, remove):
    remove(name)
    with pytest.raises(RuntimeError, match=f"with {VERSIONS}, because there is no .*{name}"):
        keras_rnn.accelerate(tagger(keras.layers))


def test_the_loaders_of_keras_work_without_a_way_into_models(remove, tmp_path):
    model = tagger(keras.layers)
    model.save(tmp_path / "model.keras")
    remove("_flatten_layers")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert_close(loaded.get_weights(), model.get_weights())


@pytest.mark.integration
def test_importing_keras_looks_none_up():
    program = """
        import wrapt

        def refuse(owner, name):
            raise SystemExit(f"{name} was looked up")

        hook = lambda module: setattr(module, "getattr", refuse)
        wrapt.register_post_import_hook(hook, "keras_rnn.backends.internals")
        import keras_rnn, keras
        print(keras.saving.get_registered_object("keras_rnn>GRU") is keras_rnn.GRU)
    """
    assert run_python(program) == "True"


@pytest.mark.release
def test_importing_keras_survives_layers_that_do_not_load():
    program = """
        import warnings, wrapt
        wrapt.register_post_import_hook(lambda keras: delattr(keras.layers, "GRUCell"), "keras")
        import keras_rnn
        with warnings.catch_warnings(record=True) as caught:
            import keras
        print(keras.layers.Dense(2)(keras.ops.ones((1, 3))).shape, *(w.message for w in caught))
    """
    said = run_python(program)
    assert said.startswith("(1, 2)")
    assert f"does not load with Keras {keras.__version__}" in said
