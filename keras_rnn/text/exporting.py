"""A character model as a file that reads one symbol at a time, and carries its alphabet."""

import contextlib
from pathlib import Path

import keras

from keras_rnn.deploy.formats import export_with_metadata
from keras_rnn.text.predictor import origin_of
from keras_rnn.text.run import Run

FORMAT_VERSION = 1


def export_run(run: Run, target: Path, overwrite: bool) -> float:
    """[symbol (B,), *states] -> [logits (B, symbols), *states]; a symbol indexes the alphabet."""
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "alphabet": run.alphabet.by_symbol,
        "mode": run.mode,
    }
    return export_with_metadata(
        _network(run), target, metadata, streaming=True, overwrite=overwrite
    )


def freeze_for_sampling(run: Run) -> None:
    """Sampling works without it, so no kernel or a full disk is no failure of the run."""
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        export_with_metadata(
            _network(run), run.frozen_path, {"origin": origin_of(run)}, overwrite=True
        )


def _network(run: Run) -> keras.Model:
    model = run.load_model()
    (vectors,) = model.embedding.get_weights()
    vectors = vectors[1:]  # without the one for padding, which only training needs
    symbols = keras.Input((None,), dtype="int32", name="symbol")
    x = keras.layers.Embedding(*vectors.shape, weights=vectors, dtype=model.dtype)(symbols)
    for layer in model.recurrent:
        x = layer(x)[0]
    output = keras.layers.Dense(len(run.alphabet), name="logits", dtype=model.dtype)
    network = keras.Model(symbols, output(x), name="character_model")
    output.set_weights(model.output.get_weights())
    return network
