"""Exports a character model as a file that reads one symbol at a time."""

import contextlib
from pathlib import Path

import keras
import numpy as np

from keras_rnn.deploy.formats import export
from keras_rnn.text import weights_file
from keras_rnn.text.model import CharacterModel
from keras_rnn.text.run import Run
from keras_rnn.text.speller import origin_of

FORMAT_VERSION = 1


def export_run(run: Run, weights: list[np.ndarray], target: Path, overwrite: bool) -> float:
    """Writes a model from [symbol (B,), *states] to [logits (B, symbols), *states].

    Returns the largest difference between that file's outputs and the model's.
    """
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "alphabet": run.alphabet.by_symbol,
        "mode": run.mode,
    }
    network = _network(run, weights)
    return export(network, target, metadata=metadata, streaming=True, overwrite=overwrite)


def refresh_exports(run: Run, weights: list[np.ndarray]) -> None:
    """Writes the two exports that a run's folder holds, for Keras and for quick sampling."""
    weights_file.save(run, weights)
    # Sampling works without its file, so a missing kernel or a full disk does not fail the run.
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        metadata = {"origin": origin_of(run, weights)}
        export(_network(run, weights), run.frozen_path, metadata=metadata, overwrite=True)


def _network(run: Run, weights: list[np.ndarray]) -> keras.Model:
    model = CharacterModel(run.alphabet, run.architecture, weights)
    (vectors,) = model.embedding.get_weights()
    vectors = vectors[1:]  # The first stands for padding, which only training needs.
    symbols = keras.Input((None,), dtype="int32", name="symbol")
    x = keras.layers.Embedding(*vectors.shape, weights=vectors, dtype=model.dtype)(symbols)
    for layer in model.recurrent:
        x = layer(x)[0]
    output = keras.layers.Dense(len(run.alphabet), name="logits", dtype=model.dtype)
    network = keras.Model(symbols, output(x), name="character_model")
    output.set_weights(model.output.get_weights())
    return network
