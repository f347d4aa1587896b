"""Applies whatever was given as `loss` in the way that `model.compile` does."""

import contextlib
from collections.abc import Callable
from inspect import signature
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_rnn.backends import internals
from keras_rnn.training.objective import LossTerm, Objective, for_each_output, output_names
from keras_rnn.training.own_code import overrides

LossFunction = Callable[[Any, Any], tf.Tensor]


class Part(NamedTuple):
    """One summand of the loss."""

    term: LossTerm
    weight: float = 1.0
    is_sum: bool = False
    name: str | None = None  # under which `model.fit` reports it, if it does


class Losses:
    """One loss for all outputs or one for each, with their weights, and the model's own."""

    def __init__(self, loss: Any, weights: Any, model: keras.Layer, *, is_compiled: bool) -> None:
        self._model, self._weights, self._is_compiled = model, weights, is_compiled
        self._is_models_own = overrides(model, "compute_loss")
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

    def of_outputs(self, y: Any, predictions: Any) -> list[tuple[Objective, Any, Any]]:
        """Lists each loss with its targets and output, unless the model's own code applies them."""
        outputs = tf.nest.flatten(predictions)
        if self._is_models_own or not self.takes_targets:
            return []
        objectives = [self._objectives] * len(outputs)
        if tf.nest.is_nested(self._objectives):
            objectives = for_each_output(self._model, self._objectives, predictions, [])
        targets = for_each_output(self._model, y, predictions, objectives)
        return [triple for triple in zip(objectives, targets, outputs, strict=False) if triple[0]]

    def parts(self, batch: Any, predictions: Any, training: bool) -> list[Part]:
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
        if not self.takes_targets:
            return []
        objectives = self._objectives
        outputs, names = tf.nest.flatten(predictions), output_names(self._model, predictions)
        if y is None and isinstance(objectives, Objective):
            objectives.require_no_targets(predictions)
        if isinstance(objectives, Objective):
            terms = objectives.terms(y, predictions, sample_weight)
            objectives = [objectives] * len(terms)
        else:
            objectives = self._matched("loss", objectives, predictions)
            for each, output in zip(objectives, outputs, strict=True):
                if each and y is None:
                    each.require_no_targets(output)
            targets = [y] * len(outputs)
            if y is not None:
                targets = self._matched("y", y, predictions, objectives)
            weights = [sample_weight] * len(outputs)
            if tf.nest.is_nested(sample_weight):
                weights = self._matched("sample_weight", sample_weight, predictions, objectives)
            arguments = zip(objectives, targets, outputs, weights, strict=True)
            terms = [each and each.terms(*rest)[0] for each, *rest in arguments]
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
    if not getattr(model, "compiled", False) or overrides(model, "train_step"):
        return None
    arguments = internals.compile_arguments(model, "the loss in `diagnose`")
    return Losses(arguments["loss"], arguments["loss_weights"], model, is_compiled=True)
