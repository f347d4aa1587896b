"""Saves an upgraded model. The file appears only once it has opened again as the same model."""

import itertools
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_rnn.files import replacing
from keras_rnn.layers.graph import function_in, graph_of
from keras_rnn.layers.samples import padded_sample
from keras_rnn.layers.states import reset_states
from keras_rnn.layers.walk import all_layers
from keras_rnn.upgrade.loading import load_model

_FREE_SIZES = 8, 64, 256  # A free axis gets these lengths, until the model takes one.


def save_checked(model: keras.Model, path: Path) -> None:
    with replacing(path, ".keras") as draft:
        model.save(draft)
        again = load_model(draft, compile=model.compiled)
        old, new = _contents(model), _contents(again)
        differing = [name for name in old if not _are_equal(old[name], new[name])]
        if differing or not _predict_alike(model, again):
            raise ValueError(
                f"Nothing was written: the new file differs in its {[*differing, 'predictions'][0]}"
                ". Open the old file with keras_rnn.load_model, and please report this as a bug."
            )


def _contents(model: keras.Model) -> dict[str, list[Any]]:
    lookups = (one for one in all_layers(model) if hasattr(one, "get_vocabulary"))
    return {
        "weights": model.get_weights(),
        "vocabularies": [one.get_vocabulary() for one in lookups],
        "optimizer": [one.numpy() for one in model.optimizer.variables] if model.compiled else [],
    }


def _are_equal(old: list[Any], new: list[Any]) -> bool:
    return all(itertools.starmap(np.array_equal, itertools.zip_longest(old, new)))


def _predict_alike(model: keras.Model, again: keras.Model) -> bool:
    """Compares them on made-up inputs, and returns True if the model takes none of those."""
    for is_varied, size in itertools.product((True, False), _FREE_SIZES):
        try:
            x = _inputs(model, size, is_varied)
            expected, repeated = _outputs(model, x), _outputs(model, x)
        except Exception:  # A layer may refuse a length or a token in any way.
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
    reset_states(model)
    return list(map(keras.ops.convert_to_numpy, tree.flatten(model(x, training=False))))


def _inputs(model: keras.Model, size: int, is_varied: bool) -> Any:
    """Returns a padded sample. Unless it is varied, integers are 0 and floats are below 1."""

    def plain(x: Any) -> Any:
        is_number = keras.backend.standardize_dtype(x.dtype) not in ("bool", "string")
        return keras.ops.cast(keras.ops.mod(x, 1), x.dtype) if is_number else x

    sample = padded_sample(graph_of(function_in(model)), size)
    return sample if is_varied else tree.map_structure(plain, sample)
