"""Applies whatever was given as `loss` in the way that `model.compile` does."""

import contextlib
from collections.abc import Callable
from inspect import signature
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_rnn.backends import internals
from keras_rnn.batch.objective import LossTerm, Objective, for_each_output, output_names
from keras_rnn.layers.walk import has_stock

LossFunction = Callable[[Any, Any], tf.Tensor]


class Part(NamedTuple):
    """Holds one summand of the loss."""

    term: LossTerm
    weight: float = 1.0
    is_sum: bool = False
    name: str | None = None  # `model.fit` reports it under this name, if there are several.

    def weighted(self, loss: tf.Tensor) -> tf.Tensor:
        return loss if self.weight == 1 else loss * self.weight


def total(parts: list[Part], losses: list[tf.Tensor] | None = None) -> tf.Tensor:
    """Returns the weighted sum of the parts, or of other `losses` with the parts' weights."""
    first, *others = map(Part.weighted, parts, losses or [part.term.loss for part in parts])
    return sum((tf.cast(other, first.dtype) for other in others), first)


class Losses:
    """Computes a model's losses: one for all outputs or one for each, and those of `add_loss`."""

    def __init__(self, loss: Any, weights: Any, model: keras.Layer, *, is_compiled: bool) -> None:
        self._model, self._weights, self._is_compiled = model, weights, is_compiled
        self._is_models_own = not has_stock(model, "compute_loss")
        is_config = isinstance(loss, dict) and "class_name" in loss
        self._objectives: Any = None
        if tf.nest.is_nested(loss) and not is_config:
            self._objectives = tf.nest.map_structure(
                lambda each: each and Objective(each, model), loss
            )
        elif loss is not None:
            self._objectives = Objective(loss, model)
        self.name = ", ".join(str(each.name) for each in tf.nest.flatten(self._objectives) if each)

    @property
    def takes_targets(self) -> bool:
        return any(tf.nest.flatten(self._objectives))

    def by_output(self, y: Any, predictions: Any, sample_weight: Any = None) -> list[Any]:
        """Lists (loss or None, targets, output, weights) for each output that this class scores."""
        if self._is_models_own or not self.takes_targets:
            return []

        def matched(name: str, given: Any, is_shared: bool, needed: Any = None) -> list[Any]:
            if is_shared:
                return [given] * len(tf.nest.flatten(predictions))
            return self._matched(name, given, predictions, needed)

        losses = matched("loss", self._objectives, isinstance(self._objectives, Objective))
        targets = matched("y", y, y is None, losses)
        is_shared = not tf.nest.is_nested(sample_weight)
        weights = matched("sample_weight", sample_weight, is_shared, losses)
        return list(zip(losses, targets, tf.nest.flatten(predictions), weights, strict=True))

    def parts(self, batch: Any, predictions: Any, training: bool) -> list[Part]:
        """Returns the summands of the loss on a batch (x, y, sample_weight)."""
        x, y, sample_weight = batch
        rows = tf.cast(tf.shape(tf.nest.flatten(x)[0])[0], tf.float64)
        # Among replicas, Keras divides losses by their number.
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        if self._is_models_own:
            takes_training = "training" in signature(self._model.compute_loss).parameters
            extra = {"training": training} if takes_training else {}
            loss = self._model.compute_loss(x, y, predictions, sample_weight, **extra)
            return [Part(LossTerm(loss * replicas, rows))]
        for objective in filter(None, tf.nest.flatten(self._objectives)):
            objective.is_shared_out = training and replicas > 1
        with internals.outside_strategy() if replicas > 1 else contextlib.nullcontext():
            parts = self._of_outputs(y, predictions, sample_weight)
        if own := [tf.reduce_sum(loss) for loss in self._model.losses]:
            dtype, count = (
                (parts[0].term.loss.dtype, parts[0].term.count) if parts else (own[0].dtype, rows)
            )
            parts.append(Part(LossTerm(tf.add_n([tf.cast(loss, dtype) for loss in own]), count)))
        # Targets without a loss mean that it was forgotten, unless `compile` was told so.
        if not parts or not (self.takes_targets or self._is_compiled or y is None):
            raise ValueError("There is no loss. Give one to the Trainer, or to `model.compile`.")
        return parts

    def _of_outputs(self, y: Any, predictions: Any, sample_weight: Any) -> list[Part]:
        one, names = self._objectives, output_names(self._model, predictions)
        scored: list[Any]
        if isinstance(one, Objective) and one.takes_all_outputs(y, predictions):
            scored = [(one, y, predictions, sample_weight)]
        elif not (scored := self.by_output(y, predictions, sample_weight)):
            return []
        objectives = [each for each, *_ in scored]
        terms = [each and each.term(*arguments) for each, *arguments in scored]
        factors = [self._weights] * len(terms)
        if tf.nest.is_nested(self._weights):
            factors = self._matched("loss_weights", self._weights, predictions)
        is_reported = sum(term is not None for term in terms) > 1
        return [
            Part(
                term,
                1.0 if factor is None else float(factor),
                each.is_sum,
                f"{name or each.name}_loss" if is_reported else None,
            )
            for term, factor, each, name in zip(terms, factors, objectives, names, strict=False)
            if each
        ]

    def _matched(self, name: str, given: Any, predictions: Any, needed: Any = None) -> list[Any]:
        if found := for_each_output(self._model, given, predictions, needed or []):
            return found
        names = output_names(self._model, predictions)
        received = list(given) if isinstance(given, dict) else len(tf.nest.flatten(given))
        raise ValueError(
            f"The model has {len(names)} outputs, {names}. Give `{name}` an entry for each, in "
            f"their order or under their names. Received: {received}"
        )


def compiled_losses(model: keras.Model) -> Losses | None:
    """Returns a compiled model's losses, unless its own `train_step` may work them out."""
    if not getattr(model, "compiled", False) or not has_stock(model, "train_step"):
        return None
    arguments = internals.compile_arguments(model, "the loss in `diagnose`")
    return Losses(arguments["loss"], arguments["loss_weights"], model, is_compiled=True)
