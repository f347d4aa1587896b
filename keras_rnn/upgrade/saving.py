"""Saves an upgraded model. The file appears only once it has opened again as the same model."""

import itertools
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_rnn.files import replacing
from keras_rnn.layers.walk import all_layers, recurrent_layers
from keras_rnn.upgrade.loading import load_model

_ROWS = 3
_FREE_SIZES = 8, 64, 256  # for an axis that may have any, until the model takes one
_WORDS = 50  # of each vocabulary


def save_checked(model: keras.Model, path: Path) -> None:
    with replacing(path, ".keras") as draft:
        model.save(draft)
        again = load_model(draft, compile=model.compiled)
        checks = {"weights": _weights, "vocabularies": _vocabularies, "optimizer": _optimizer}
        differing = [name for name, of in checks.items() if not _are_equal(of(model), of(again))]
        if differing or not _predict_alike(model, again):
            raise ValueError(
                f"Nothing was written: the new file differs in its {[*differing, 'predictions'][0]}"
                ". Open the old file with keras_rnn.load_model, and please report this as a bug."
            )


def _weights(model: keras.Model) -> list[Any]:
    return model.get_weights()


def _vocabularies(model: keras.Model) -> list[Any]:
    return [one.get_vocabulary() for one in all_layers(model) if hasattr(one, "get_vocabulary")]


def _optimizer(model: keras.Model) -> list[Any]:
    return [variable.numpy() for variable in model.optimizer.variables] if model.compiled else []


def _are_equal(old: list[Any], new: list[Any]) -> bool:
    return all(itertools.starmap(np.array_equal, itertools.zip_longest(old, new)))


def _predict_alike(model: keras.Model, again: keras.Model) -> bool:
    """Compares them on made-up inputs, and returns True if the model takes none of those."""
    for is_varied, size in itertools.product((True, False), _FREE_SIZES):
        try:
            x = _inputs(model, size, is_varied)
            expected, repeated = _outputs(model, x), _outputs(model, x)
        except Exception:  # a layer may refuse a length or a token in any way
            continue
        outputs = _outputs(again, x)
        rows = zip(expected, repeated, outputs, strict=False)
        # What differs from call to call, as with Monte Carlo dropout, cannot be compared.
        return len(outputs) == len(expected) and all(
            _is_close(old, new) for old, twice, new in rows if _is_close(old, twice)
        )
    return True


def _is_close(old: np.ndarray, new: np.ndarray) -> bool:
    if old.shape != new.shape or old.dtype.kind in "OSUb":
        return np.array_equal(old, new)
    return np.allclose(old.astype(float), new.astype(float), 1e-4, 1e-5, equal_nan=True)


def _outputs(model: keras.Model, x: Any) -> list[np.ndarray]:
    for layer in recurrent_layers(model):
        if layer.stateful:
            layer.reset_state()
    return list(map(keras.ops.convert_to_numpy, tree.flatten(model(x, training=False))))


def _inputs(model: keras.Model, size: int, is_varied: bool) -> Any:
    """The last steps of the first row are padding. Unless varied, all integers are zero."""
    random, layers = np.random.default_rng(0), all_layers(model)
    tokens = min((one.input_dim for one in layers if hasattr(one, "embeddings")), default=2)
    padding = next((one.mask_value for one in layers if hasattr(one, "mask_value")), 0)
    words = [str(word) for some in _vocabularies(model) for word in some[-_WORDS:]] or ["word"]
    rows = next((one.shape[0] for one in model.inputs if one.shape[0]), _ROWS)

    def made(given: keras.KerasTensor) -> Any:
        shape = (rows, *(size if one is None else one for one in given.shape[1:]))
        if given.dtype == "string":
            return keras.ops.convert_to_tensor(random.choice(words, shape).tolist(), "string")
        # Keras 2 declared an embedding's tokens as floats.
        may_be_tokens = tokens > 2 and len(shape) <= 2
        if "float" in given.dtype and not may_be_tokens:
            x: np.ndarray = random.normal(size=shape) if is_varied else random.random(shape)
        else:
            x = random.integers(0, tokens if is_varied else 1, shape)
        if len(shape) > 1:
            x[0, shape[1] - shape[1] // 3 :] = padding if len(shape) > 2 else 0
        return keras.ops.cast(x, given.dtype)

    return tree.map_structure(made, getattr(model, "input", model.inputs[0]))
