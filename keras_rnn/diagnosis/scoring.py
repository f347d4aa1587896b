"""Computes a model's loss and gradient norm on the probe rows."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.backends.internals import UnsupportedRelease, get_keras_mask
from keras_rnn.batch.arrays import into_tensorflow
from keras_rnn.batch.carried_state import predict, preserved
from keras_rnn.batch.figures import global_norm
from keras_rnn.batch.losses import Losses, total
from keras_rnn.batch.refusals import plain_refusals
from keras_rnn.diagnosis.data_checks import Sample


class Score(NamedTuple):
    figures: dict[str, float]  # It is empty if the loss is not known.
    error: Exception | None = None  # The loss raised this.
    copes_with_inputs: bool = True  # It is False if NaN in the inputs has an effect.

    @property
    def is_finite(self) -> bool:
        return bool(self.figures and np.isfinite(list(self.figures.values())).all())


def score(model: keras.Model, sample: Sample, state: Any, losses: Losses | None) -> Score:
    x, y, state = into_tensorflow(sample.on_probe_rows((sample.x, sample.y, state)))

    def measure(function: Callable[[Any], tf.Tensor]) -> Score:
        with preserved(model), tf.GradientTape() as tape:
            loss = function(predict(model, x, state, training=False)[0])
        found = tape.gradient(loss, model.trainable_variables)
        gradients = [tf.convert_to_tensor(gradient) for gradient in found if gradient is not None]
        norm = global_norm(gradients or [0 * loss])
        return Score({"loss": float(loss), "gradient_norm": float(norm)})

    result = Score({})
    if losses is not None and sample.y is not None:
        try:
            with plain_refusals(), _metrics_kept(model):
                result = measure(lambda outputs: total(losses.parts((x, y, None), outputs, False)))
        except UnsupportedRelease:
            raise
        except Exception as error:  # The user's loss may raise anything.
            result = Score({}, error)
    if sample.bad_inputs and not result.is_finite:
        summed = measure(lambda outputs: _sum_of_valid_steps([outputs, model.losses]))
        return result._replace(copes_with_inputs=summed.is_finite)
    return result


def _sum_of_valid_steps(outputs: Any) -> tf.Tensor:
    result = tf.zeros((), tf.float64)
    for output in tf.nest.flatten(outputs):
        if tf.is_tensor(output) and output.dtype.is_floating:
            mask = get_keras_mask(output)
            is_masked = mask is not None and mask.shape == output.shape[: mask.shape.rank]
            valid = tf.boolean_mask(output, mask) if is_masked else output
            result += tf.reduce_sum(tf.cast(valid, tf.float64))
    return result


@contextlib.contextmanager
def _metrics_kept(model: keras.Model) -> Iterator[None]:
    """Puts the model's metrics back, since its own `compute_loss` may update them."""
    values = {id(variable): variable.numpy() for variable in model.metrics_variables}
    try:
        yield
    finally:
        for variable in model.metrics_variables:
            variable.assign(values.get(id(variable), np.zeros(variable.shape)))
