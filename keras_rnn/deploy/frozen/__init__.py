"""Compiles a model to a `Frozen`, which runs without Keras.

This module loads whenever Keras does. Those beside it need TensorFlow, and load when it is called.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import keras

from keras_rnn import quiet
from keras_rnn.deploy.stream.graph import require_exportable

if TYPE_CHECKING:
    from keras_rnn.runtime import Frozen


def freeze(model: keras.Model) -> "Frozen":
    """The model's inference on the fused kernel, with a copy of its weights.

    `frozen(x)` equals `model(x, training=False)` on numpy arrays, and `frozen.stream()` takes a
    causal model through a sequence frame by frame. `frozen.save(path)` writes a `.krnn` file,
    which `keras_rnn.load_frozen` opens without TensorFlow, as does the C library.

    The result is compared with the model on random inputs. Raises a ValueError if they differ, or
    one that names the layer if the model has one that cannot be frozen.
    """
    return freeze_checked(model, {}, None)[0]


def freeze_checked(
    model: keras.Model, metadata: Mapping[str, str], sample_data: Any
) -> tuple["Frozen", float]:
    """Also returns the largest difference from the model that the check found."""
    require_exportable(model, "Freezing")
    from keras_rnn.deploy.frozen.freezing import Freezing

    with quiet.without_logs():
        freezing = Freezing(model, metadata)
        return freezing.frozen, freezing.check(sample_data)
