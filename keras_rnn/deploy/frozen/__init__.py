"""Compiles a model to a `Frozen`, which runs without Keras.

This module loads whenever Keras does. Those beside it load when it is called.
"""

from typing import TYPE_CHECKING

import keras

from keras_rnn.deploy.requirements import require_exportable

if TYPE_CHECKING:
    from keras_rnn.runtime import Frozen


def freeze(model: keras.Model) -> "Frozen":
    """Compiles a trained model for real-time inference, with numpy alone or from C.

    The result takes whole sequences, and frame after frame unless the model needs their end. It has
    a copy of the weights, so later training does not change it. Before it is returned, it is
    compared with the model on random inputs.

    Args:
        model: A built Sequential or functional model, with `keras_rnn` layers or Keras's own.

    Returns:
        The frozen model. Call it, make a `.stream()` of it, or `.save()` it.

    Raises:
        TypeError: If `model` is not a `keras.Model`.
        ValueError: If a layer cannot be frozen, which the message names; if the model is
            subclassed, is not built, or has NaN in a weight; or if the results differ.
        RuntimeError: If Keras's backend is not TensorFlow, JAX or PyTorch, or `keras_rnn` was
            installed without its compiled kernel.

    Example:
        ```python
        import keras
        import numpy as np

        import keras_rnn

        model = keras.Sequential([keras.Input((None, 3)), keras_rnn.GRU(8)])
        frozen = keras_rnn.freeze(model)
        x = np.random.rand(4, 20, 3)
        assert np.allclose(frozen(x), model(x), atol=1e-5)
        ```
    """
    require_exportable(model, "Freezing", is_frozen=True)
    from keras_rnn.deploy.frozen.freezing import freeze_and_check

    return freeze_and_check(model).frozen
