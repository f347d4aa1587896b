"""Stands in for a Keras 2 model's `add_loss` and `add_metric`. Saved models name these classes."""

from typing import Any

import keras
from keras import ops

from keras_rnn.backends import internals
from keras_rnn.backends.recurrence import Tensor
from keras_rnn.layers.models import Model
from keras_rnn.upgrade.keras2_layers import Keras2Model

_register = keras.saving.register_keras_serializable("keras_rnn")


class _Term(keras.Layer):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self.supports_masking = True

    def compute_output_spec(self, term: Tensor) -> Tensor:
        return keras.KerasTensor(term.shape, term.dtype)


@_register
class AddLoss(_Term):
    """This layer adds its input to the loss."""

    def call(self, term: Tensor) -> Tensor:
        # Of a term with several values, Keras 2 reported the mean and minimized the sum.
        total = ops.sum(term)
        if len(term.shape):
            total = ops.stop_gradient(ops.mean(term)) + (total - ops.stop_gradient(total))
        self.add_loss(total)
        return term


@_register
class AddMetric(_Term):
    """This layer reports the mean of its input as a metric."""

    def __init__(self, metric_name: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mean = keras.metrics.Mean(metric_name)

    def call(self, term: Tensor) -> Tensor:
        self.mean.update_state(ops.reshape(term, [-1]))
        return term

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"metric_name": self.mean.name}


@_register
class ModelWithTerms(Model):
    """This functional model also runs layers on which none of its outputs depends.

    `with_terms` is a model whose first output is all that this one returns. The graph of this one
    holds only what a prediction needs, so streaming and freezing never meet a term.
    """

    def __init__(self, with_terms: keras.Model) -> None:
        super().__init__(with_terms.input, with_terms.output[0], name=with_terms.name)
        self.with_terms = with_terms
        if with_terms not in internals.sublayers(self):  # Keras 3.12 does not notice it.
            internals.private(self, "_layers", "added losses").append(with_terms)

    @property
    def layers(self) -> list[keras.Layer]:
        """Returns the layers in the config's order, in which a saved file needs their weights."""
        return self.with_terms.layers if "with_terms" in vars(self) else super().layers

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        return self.with_terms.call(inputs, training=training, mask=mask)[0]

    def get_config(self) -> dict[str, Any]:
        return self.with_terms.get_config()

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "ModelWithTerms":
        return cls(Keras2Model.from_config(config, custom_objects))


TERMS = {cls.__name__: cls for cls in (AddLoss, AddMetric)}
