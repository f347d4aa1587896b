"""Compiles a model as it was compiled in Keras 1 or 2. The optimizer's state starts afresh."""

import warnings
from collections.abc import Callable
from typing import Any

import keras
from keras import tree

from keras_rnn.upgrade.arguments import valid_name
from keras_rnn.upgrade.objects import CustomObjects, cause, find, is_standalone, make
from keras_rnn.weights.keras_config import KerasVersion, is_entry

_RENAMED = {
    "cosine": "cosine_similarity",
    "cosine_proximity": "cosine_similarity",
    "huber_loss": "huber",
    "kld": "kl_divergence",
    "kullback_leibler_divergence": "kl_divergence",
    "logcosh": "log_cosh",
}
_CHOSEN_BY_SHAPE = "acc", "accuracy", "ce", "crossentropy"


def restore(
    model: keras.Model,
    training: dict[str, Any],
    version: KerasVersion,
    custom_objects: CustomObjects,
) -> None:
    """What is missing costs a warning and not the model, which many only want to run."""
    try:
        optimizer = training.get("optimizer_config") or training["optimizer"]
        if is_standalone(version) and "clipnorm" in (config := optimizer["config"]):
            config["global_clipnorm"] = config.pop("clipnorm")  # which is what it meant there
        model.compile(
            _optimizer(optimizer, custom_objects),
            _each(lambda loss: _loss(loss, custom_objects), training.get("loss")),
            loss_weights=_each(lambda weight: weight, training.get("loss_weights")),
            metrics=_metrics(model, training.get("metrics"), custom_objects),
            weighted_metrics=_metrics(model, training.get("weighted_metrics"), custom_objects),
        )
        model.optimizer.build(model.trainable_variables)  # or Keras warns of its saved file
    except (KeyError, TypeError, ValueError) as error:
        warnings.warn(
            f"The model is not compiled, so call `compile` before you train it. {cause(error)}",
            stacklevel=4,
        )


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    """For one object, or for a list or a dictionary with something for each output."""
    if isinstance(value, list):
        return [_each(function, one) for one in value]
    if isinstance(value, dict) and not is_entry(value):
        return {valid_name(key): _each(function, one) for key, one in value.items()}
    return None if value is None else function(value)


def _by_name(value: Any, module: Any, custom_objects: CustomObjects) -> Any:
    """Stock's own name where it has one, which is then the name in the logs."""
    name = value["config"] if is_entry(value) else value
    if (custom := find([name], custom_objects)) is not None:
        return custom
    name = _RENAMED.get(name.lower(), name)
    try:
        module.get(name)
    except (TypeError, ValueError):
        return make(name, keras.losses, custom_objects)
    return name


def _is_name(value: Any) -> bool:
    return not is_entry(value) or value["class_name"] == "function"


def _loss(value: Any, custom_objects: CustomObjects) -> Any:
    if _is_name(value):
        return _by_name(value, keras.losses, custom_objects)
    config = {key: one for key, one in value["config"].items() if key != "fn"}
    if config.get("reduction") == "auto":
        config["reduction"] = "sum_over_batch_size"
    return make(value | {"config": config}, keras.losses, custom_objects)


def _metrics(model: keras.Model, value: Any, custom_objects: CustomObjects) -> Any:
    outputs = getattr(model, "output_names", None) or [""]

    def metric(one: Any) -> Any:
        try:
            return _metric(one, outputs, custom_objects)
        except (TypeError, ValueError) as error:
            warnings.warn(f"Left out a metric. {cause(error)}", stacklevel=6)
            return None

    def listed(some: Any) -> list[Any]:
        return [one for one in tree.flatten(_each(metric, some)) if one is not None]

    if not value:
        return None
    if isinstance(value, dict) and not is_entry(value):
        return {valid_name(key): listed(some) for key, some in value.items()}
    if len(outputs) == 1:
        return listed(value)
    is_per_output = isinstance(value, list) and any(isinstance(some, list) for some in value)
    return [listed(some) for some in (value if is_per_output else [value] * len(outputs))]


def _metric(value: Any, outputs: list[str], custom_objects: CustomObjects) -> Any:
    if value in _CHOSEN_BY_SHAPE:
        return value
    if _is_name(value):
        return _by_name(value, keras.metrics, custom_objects)
    config = dict(value["config"])
    for output in outputs if len(outputs) > 1 else []:  # both Kerases put this in front
        config["name"] = config.get("name", "").removeprefix(f"{output}_")
    if value["class_name"] != "MeanMetricWrapper":
        return make(value | {"config": config}, keras.metrics, custom_objects)
    if config["name"] in _CHOSEN_BY_SHAPE:
        return config["name"]
    function = _by_name(config["fn"], keras.metrics, custom_objects)
    made = keras.metrics.get(function) if isinstance(function, str) else function
    if isinstance(made, keras.Metric):
        return type(made)(name=config["name"])
    return keras.metrics.MeanMetricWrapper(made, name=config["name"])


def _optimizer(value: Any, custom_objects: CustomObjects) -> keras.Optimizer:
    if isinstance(value, str):
        return keras.optimizers.get(value)
    config = dict(value["config"])
    if "LossScale" in value["class_name"]:  # Keras 3 adds that where it is needed
        return _optimizer(config.get("inner_optimizer") or config["optimizer"], custom_objects)
    rate = config.pop("lr", None) or config.get("learning_rate")
    if is_entry(rate):
        rate = make(rate, keras.optimizers.schedules, custom_objects)
    elif decay := config.pop("decay", None):
        rate = keras.optimizers.schedules.InverseTimeDecay(rate, 1, decay)
    config["learning_rate"] = keras.saving.serialize_keras_object(rate)
    config = {key: one for key, one in config.items() if one is not None}
    return make(value | {"config": config}, keras.optimizers, custom_objects)
