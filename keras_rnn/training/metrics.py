"""The metrics of a compiled model, which Keras itself builds, updates and names."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.layers import mask_guard
from keras_rnn.ops import internals
from keras_rnn.training.distribute import Replicas


def with_masks(predictions: Any) -> tuple[Any, list[Any]]:
    """A mask is only attached to its tensor, and would be lost as that is cut or gathered."""
    return predictions, list(map(internals.get_keras_mask, tf.nest.flatten(predictions)))


class Metrics:
    def __init__(self, model: keras.Model, replicas: Replicas) -> None:
        self._model, self._replicas = model, replicas
        self._results = tf.function(model.get_metrics_result, autograph=False)

    def update(self, batch: Any, masked_predictions: tuple[Any, list[Any]]) -> None:
        def on_rows(batch: Any, predictions: Any, masks: list[Any]) -> None:
            for prediction, mask in zip(tf.nest.flatten(predictions), masks, strict=True):
                if internals.get_keras_mask(prediction) is not mask:
                    internals.set_keras_mask(prediction, mask_guard.mark(mask))
            x, y, sample_weight = batch
            self._model.compute_metrics(x, y, predictions, sample_weight)

        self._replicas.share_rows(on_rows, batch, *masked_predictions)

    def results(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in self._results().items():
            found |= value if isinstance(value, dict) else {name: value}
        return {name: value.numpy().tolist() for name, value in found.items()}

    def reset(self) -> None:
        self._model.reset_metrics()

    def values(self) -> list[np.ndarray]:
        """Among workers this is a collective operation, so all must call it."""
        return [np.array(variable.numpy()) for variable in self.variables]

    @property
    def variables(self) -> list[keras.Variable]:
        return [variable for metric in self._model.metrics for variable in metric.variables]
