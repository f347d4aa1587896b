"""Has Keras update a compiled model's metrics in the Trainer's steps, without the padding."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.backends import internals
from keras_rnn.batch.objective import for_each_output
from keras_rnn.layers import mask_guard
from keras_rnn.layers.walk import has_stock, is_custom
from keras_rnn.training.distribute import Replicas


def with_masks(predictions: Any) -> tuple[Any, list[Any]]:
    """Returns the predictions beside their masks, which cutting or gathering would detach."""
    return predictions, list(map(internals.get_keras_mask, tf.nest.flatten(predictions)))


class Metrics:
    def __init__(self, model: keras.Model, replicas: Replicas, compilation: dict[str, Any]) -> None:
        self._model, self._replicas = model, replicas
        self._results = tf.function(model.get_metrics_result, autograph=False)
        self._is_models_own = not has_stock(model, "compute_metrics", "get_metrics_result")
        self._returned: dict[str, tf.Variable] = {}  # It holds what `compute_metrics` returned.
        given = tf.nest.flatten([compilation["metrics"], compilation["weighted_metrics"]])
        given = [metric for metric in given if metric is not None]
        # Code of the user's own may score whole sequences, so it has to be given those.
        self._are_stock = not (self._is_models_own or any(map(_runs_own_code, given)))
        self._obey_masks = all(map(_obeys_masks, given))

    def update(
        self, batch: Any, masked_predictions: tuple[Any, list[Any]], loss: Any, *, is_piece: bool
    ) -> None:
        def on_rows(batch: Any, predictions: Any, masks: list[Any]) -> None:
            for prediction, mask in zip(tf.nest.flatten(predictions), masks, strict=True):
                if mask is not None:
                    internals.set_keras_mask(prediction, mask_guard.mark(mask))
            x, y, sample_weight = batch
            if self._is_models_own:  # The model's code may read the loss, as for a perplexity.
                tracker = next(metric for metric in self._model.metrics if metric.name == "loss")
                tracker.update_state(loss, tf.shape(tf.nest.flatten(x)[0])[0])
                self._keep(self._model.compute_metrics(x, y, predictions, sample_weight))
            else:
                self._model.compute_metrics(
                    x, *self._scored(y, predictions, sample_weight, is_piece)
                )

        self._replicas.share_rows(on_rows, batch, *masked_predictions)

    def _scored(self, y: Any, predictions: Any, sample_weight: Any, is_piece: bool) -> Any:
        """Makes rows of the valid steps, where Keras would count padding or misweigh steps."""
        outputs = tf.nest.flatten(predictions)
        targets = for_each_output(self._model, y, predictions)
        weights = [sample_weight] * len(outputs)
        if tf.nest.is_nested(sample_weight):
            weights = for_each_output(self._model, sample_weight, predictions)
        if not (self._are_stock and targets and weights):
            return y, predictions, sample_weight

        def scored(y: Any, output: Any, weight: Any) -> tuple[Any, Any, Any]:
            if not all(isinstance(t, tf.Tensor) and t.shape.rank for t in (y, output)):
                return y, output, weight
            if output.shape.rank < 3 or not y.shape[:2].is_compatible_with(output.shape[:2]):
                return y, output, weight
            mask = internals.get_keras_mask(output)
            lacks_axis = y.shape.rank == 2 and output.shape[2:] == [1]
            is_miscounted = mask is not None and (lacks_axis or not self._obey_masks)
            is_miscounted |= lacks_axis and weight is not None and weight.shape.rank > 1
            if not (is_piece or is_miscounted) or (mask is not None and mask.shape.rank != 2):
                return y, output, weight
            shape = tf.shape(output)[:2]
            steps = tf.where(tf.ones(shape, tf.bool) if mask is None else mask)
            if weight is not None:
                weight = tf.broadcast_to(tf.reshape(weight, (shape[0], -1)), shape)
            y, output, weight = (
                None if t is None else tf.gather_nd(t, steps) for t in (y, output, weight)
            )
            return y, output, weight

        columns = list(zip(*map(scored, targets, outputs, weights), strict=True))
        if all(new is old for new, old in zip(columns[1], outputs, strict=True)):
            return y, predictions, sample_weight
        y, predictions, weights = (tf.nest.pack_sequence_as(predictions, c) for c in columns)
        return y, predictions, None if sample_weight is None else weights

    def _keep(self, returned: Any) -> None:
        """Keeps what `compute_metrics` returned for the last batch, if it adds to the metrics."""
        if not returned or returned.keys() == self._model.get_metrics_result().keys():
            return
        if self._replicas.count > 1:
            raise ValueError(
                "Under tf.distribute, the Trainer cannot combine what `compute_metrics` adds to "
                "its results. Keep that in a keras.metrics.Metric of the model, or use model.fit."
            )
        for name, value in returned.items():
            if name not in self._returned:
                with tf.init_scope():
                    shape = tf.TensorShape(None)
                    self._returned[name] = tf.Variable(np.float64(np.nan), False, shape=shape)
            self._returned[name].assign(tf.cast(value, tf.float64))

    def results(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in (self._returned or self._results()).items():
            found |= value if isinstance(value, dict) else {name: value}
        return {name: value.numpy().tolist() for name, value in found.items()}

    @property
    def variables(self) -> list[keras.Variable]:
        return [variable for metric in self._model.metrics for variable in metric.variables]


def _runs_own_code(metric: Any) -> bool:
    is_wrapper = type(metric) is keras.metrics.MeanMetricWrapper
    return is_wrapper or (is_custom(metric) and not isinstance(metric, str))


def _obeys_masks(metric: Any) -> bool:
    """Returns whether Keras masks a metric, as it does means, but not precision or the AUC."""
    if isinstance(metric, str) and metric.lower() not in ("acc", "accuracy", "ce", "crossentropy"):
        metric = keras.metrics.get(metric)
    is_object = isinstance(metric, keras.Metric)
    return not is_object or isinstance(metric, keras.metrics.MeanMetricWrapper)
