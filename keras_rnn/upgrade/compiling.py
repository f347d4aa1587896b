"""Compiles a model so that it trains on as it would have in the Keras that saved it."""

import warnings
from collections.abc import Callable
from typing import Any

import keras
from keras import tree

from keras_rnn.files import raise_if_of_the_machine
from keras_rnn.layers.walk import all_layers
from keras_rnn.upgrade import keras2_optimizers, optimizer_state
from keras_rnn.upgrade.arguments import parameters, valid_name
from keras_rnn.upgrade.errors import cause
from keras_rnn.upgrade.filling import Filled
from keras_rnn.upgrade.objects import CustomObjects, find, is_object, make, name_of
from keras_rnn.upgrade.optimizer_state import Generation
from keras_rnn.weights.keras_config import Entry, class_name, is_entry
from keras_rnn.weights.saved import SavedLayer, SavedTree

_RENAMED = {
    "cosine": "cosine_similarity",
    "cosine_proximity": "cosine_similarity",
    "huber_loss": "huber",
    "kld": "kl_divergence",
    "kullback_leibler_divergence": "kl_divergence",
    "logcosh": "log_cosh",
}
_CHOSEN_BY_SHAPE = "acc", "accuracy", "ce", "crossentropy"
_WITHOUT_EFFECT = "jit_compile", "is_legacy_optimizer"
_NEVER_LEGACY = "Adafactor", "AdamW", "Lion"  # TensorFlow Addons had other formulas for these.


def restore(
    model: keras.Model, saved: SavedTree, custom_objects: CustomObjects, filled: Filled | None
) -> None:
    """Compiles the model, or warns why it cannot, since many only want to run it."""
    try:
        if isinstance(training := saved.training, Exception):
            raise ValueError(f"What `compile` was given is damaged. {cause(training)}")
        if not training.keys() & {"optimizer", "optimizer_config"}:
            raise ValueError(
                "Its `compile_from_config` fails, or builds no optimizer for the state."
            )
        entry = _optimizer_entry(training)
        generation = _generation(entry, saved)
        optimizer = _optimizer(entry, generation, custom_objects)
        if filled and generation is not Generation.KERAS3:
            optimizer = _with_keras2_steps(optimizer, entry, generation, filled)
        # A .keras file leaves that out of its config where `compile` added it.
        place = saved.root.attributes.get("optimizer", SavedLayer())
        is_scaled = _is_scaled(training) or "inner_optimizer" in place.attributes
        outer = keras.optimizers.LossScaleOptimizer(optimizer) if is_scaled else optimizer
        outer.build(model.trainable_variables)
        # Only Keras 3 stored the scale with the rest.
        stateful = outer if generation is Generation.KERAS3 else optimizer
        optimizer_state.restore(stateful, generation, saved, filled)
        model.compile(
            outer,
            _each(lambda loss: _loss(loss, custom_objects), training.get("loss")),
            loss_weights=_each(lambda weight: weight, training.get("loss_weights")),
            metrics=_metrics(model, training.get("metrics"), custom_objects),
            weighted_metrics=_metrics(model, training.get("weighted_metrics"), custom_objects),
        )
        if not model.optimizer.built:  # Keras has wrapped it, to scale the loss.
            model.optimizer.build(model.trainable_variables)
    except (MemoryError, Warning):
        raise
    except Exception as error:  # A damaged config or a custom class may fail in any way.
        raise_if_of_the_machine(error)
        warn_of_no_training(cause(error))


def warn_of_no_training(reason: str) -> None:
    warnings.warn(
        f"The model is not compiled, so call `compile` before you train it. {reason}", stacklevel=4
    )


def has_custom_optimizer(saved: SavedTree, custom_objects: CustomObjects) -> bool:
    try:
        custom = find(custom_objects, _optimizer_entry(saved.training))
    except (AttributeError, KeyError, TypeError, ValueError):  # `restore` reports that.
        return False
    return custom is not None and not keras2_optimizers.is_known(custom)


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies the function to one object, or to each in a list or a dictionary of them."""
    if isinstance(value, list):
        return [_each(function, one) for one in value]
    if isinstance(value, dict) and not is_entry(value):
        return {valid_name(key): _each(function, one) for key, one in value.items()}
    return None if value is None else function(value)


def _by_name(value: Any, module: Any, custom_objects: CustomObjects) -> Any:
    """Returns a loss or a metric, as Keras's own name if it has one, which the logs then keep."""
    if (custom := find(custom_objects, name := name_of(value))) is not None:
        return custom
    name = _RENAMED.get(name.lower(), name)
    try:
        module.get(name)
    except (TypeError, ValueError):
        return make(name, keras.losses, custom_objects)
    return name


def _loss(value: Any, custom_objects: CustomObjects) -> Any:
    if not is_object(value):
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
            warnings.warn(f"Left out a metric. {cause(error)}", stacklevel=7)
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
    if not is_object(value):
        return _by_name(value, keras.metrics, custom_objects)
    config = dict(value["config"])
    for output in outputs if len(outputs) > 1 else []:  # Keras puts their names in front.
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


def _is_scaled(training: dict[str, Any]) -> bool:
    entry = training.get("optimizer_config") or training["optimizer"]
    return is_entry(entry) and "LossScale" in entry["class_name"]


def _optimizer_entry(training: dict[str, Any]) -> Entry:
    """Returns the optimizer's config, without the wrapper that scales the loss."""
    entry = training.get("optimizer_config") or training["optimizer"]
    if isinstance(entry, str):  # A .keras file has only the name of a default one.
        name = type(keras.optimizers.get(entry)).__name__
        return {"class_name": name, "config": {"use_ema": False}}
    if _is_scaled(training):
        return entry["config"].get("inner_optimizer") or entry["config"]["optimizer"]
    return entry


def _generation(entry: Entry, saved: SavedTree) -> Generation:
    if saved.version.number >= (3,):
        return Generation.KERAS3
    if "use_ema" in entry["config"]:
        return Generation.LATE
    is_legacy = "name" in entry["config"] and not saved.version.is_standalone
    return Generation.LEGACY if is_legacy else Generation.STANDALONE


def _optimizer(entry: Entry, generation: Generation, custom_objects: CustomObjects) -> Any:
    """Makes it with the file's settings, under the names that Keras 3 has for them."""
    config, name = dict(entry["config"]), class_name(entry)
    is_old = generation in (Generation.STANDALONE, Generation.LEGACY)
    config.pop("schedule_decay", None)
    decay = config.pop("decay", 0) * (name != "Nadam")  # Nadam's was that of the momentum.
    if (rate := config.pop("lr", config.get("learning_rate"))) is not None:
        if is_entry(rate) and decay:
            raise ValueError("Keras 3 has no `decay` beside a schedule of learning rates.")
        if is_entry(rate):
            rate = make(rate, keras.optimizers.schedules, custom_objects)
        elif decay:
            rate = keras.optimizers.schedules.InverseTimeDecay(rate, 1, decay)
        config["learning_rate"] = keras.saving.serialize_keras_object(rate)
    if generation is Generation.STANDALONE and "clipnorm" in config:
        config["global_clipnorm"] = config.pop("clipnorm")  # That is what it meant there.
    if generation is Generation.STANDALONE and name == "Adagrad":
        config["initial_accumulator_value"] = 0.0
    config = {key: one for key, one in config.items() if one is not None}
    config = {key: one for key, one in config.items() if key not in _WITHOUT_EFFECT}
    optimizer = make(entry | {"config": config}, keras.optimizers, custom_objects)
    if keras2_optimizers.is_known(type(optimizer)):
        lost = [key for key in config.keys() - parameters(type(optimizer)) if config[key]]
        if lost or (is_old and name in _NEVER_LEGACY):
            raise ValueError(
                f"Keras 3's {name} lacks the old one's {', '.join(lost) or 'formula'}."
            )
    return optimizer


def _with_keras2_steps(
    optimizer: keras.Optimizer, entry: Entry, generation: Generation, filled: Filled
) -> keras.Optimizer:
    """Returns an optimizer with the old steps, which is the stock one wherever that takes them."""
    config, name, model = optimizer.get_config(), type(optimizer).__name__, filled.model
    if not keras2_optimizers.is_known(type(optimizer)):
        return optimizer
    conversions = dict(filled.conversions)
    if generation is not Generation.LATE:
        config["is_legacy"] = name in ("Adagrad", "Nadam", "RMSprop") and not config.get("momentum")
        if name == "Nadam":
            old = entry["config"]
            config["schedule_decay"] = old.get("schedule_decay", old.get("decay", 0.004))
    is_lazy = name in ("Adadelta", "Adamax", "Ftrl", "Nadam") or bool(config.get("momentum"))
    is_lazy &= generation is Generation.LEGACY
    is_clipped = bool(config["global_clipnorm"] or config["clipvalue"])
    is_summed = is_clipped and generation is Generation.STANDALONE
    for layer in all_layers(model) if is_lazy or is_summed or name != "SGD" else []:
        if isinstance(layer, keras.layers.Embedding):
            conversions[id(layer.embeddings)] = {"is_lazy": is_lazy, "is_summed": is_summed}
    config["conversions"] = [conversions.get(id(one), {}) for one in model.trainable_variables]
    if not config.get("is_legacy") and not any(config["conversions"]):
        return optimizer
    return keras2_optimizers.CLASSES[name].from_config(config)
