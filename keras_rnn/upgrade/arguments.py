"""Renames the class and the arguments of a Keras 1 or 2 layer to what Keras 3 calls them."""

import inspect
import re
from typing import Any

import keras

from keras_rnn.upgrade.errors import CannotRebuild
from keras_rnn.weights.keras_config import Entry, KerasVersion, class_name

Config = dict[str, Any]

_CLASSES = {
    "AtrousConvolution1D": "Conv1D",
    "BatchNormalizationV1": "BatchNormalization",
    "BatchNormalizationV2": "BatchNormalization",
    "Convolution1D": "Conv1D",
    "Convolution2D": "Conv2D",
    "CuDNNGRU": "GRU",
    "CuDNNLSTM": "LSTM",
    "Layer": "Identity",
    "SyncBatchNormalization": "BatchNormalization",
    "ThresholdedReLU": "ReLU",
    "TimeDistributedDense": "Dense",
    "UnifiedGRU": "GRU",
    "UnifiedLSTM": "LSTM",
}
_MERGE_MODES = {"sum": "Add", "mul": "Multiply", "ave": "Average", "max": "Maximum"}
_MERGE_MODES |= {"concat": "Concatenate", "dot": "Dot"}
_RENAMED = {"LeakyReLU": {"alpha": "negative_slope"}, "ThresholdedReLU": {"theta": "threshold"}}
_KERAS1_NAMES = {
    "U_regularizer": "recurrent_regularizer",
    "W_constraint": "kernel_constraint",
    "W_regularizer": "kernel_regularizer",
    "atrous_rate": "dilation_rate",
    "b_constraint": "bias_constraint",
    "b_regularizer": "bias_regularizer",
    "bias": "use_bias",
    "border_mode": "padding",
    "dropout_U": "recurrent_dropout",
    "dropout_W": "dropout",
    "filter_length": "kernel_size",
    "inner_activation": "recurrent_activation",
    "length": "size",
    "nb_filter": "filters",
    "output_dim": "units",
    "p": "rate",
    "pool_length": "pool_size",
    "sigma": "stddev",
    "stride": "strides",
    "subsample": "strides",
    "subsample_length": "strides",
}
_KERAS1_EMBEDDING = {
    "output_dim": "output_dim",
    "W_constraint": "embeddings_constraint",
    "W_regularizer": "embeddings_regularizer",
    "dropout": "input_length",  # That is dropped, as Keras 2 dropped this argument.
}
_MARKS = "__bytes__", "__numpy__", "__tensor__", "__tuple__"
_RECURRENT = (
    keras.layers.RNN,
    keras.layers.GRUCell,
    keras.layers.LSTMCell,
    keras.layers.SimpleRNNCell,
)
_RECURRENT_IN_KERAS2 = {"enable_caching_device", "num_constants", "time_major"}
# Keras 3 may lack these, and no result depends on them.
_WITHOUT_EFFECT = re.compile(
    r"(batch_)?input_(shape|dtype|dim|length)|(query|key|value)_shape|.*init(ializer)?|.*robust_masking"
    r"|consume_less|dynamic|enable_caching_device|fused|has_input_vocabulary|implementation"
    r"|aggregation|unconditional"
    r"|num_constants|renorm_momentum|rng_type|sparse|time_major|causal|vocabulary_(dtype|size)"
)


def stock_name(entry: Entry) -> str:
    name = class_name(entry)
    if name == "Merge" and "layers" not in entry["config"]:
        return _MERGE_MODES.get(str(entry["config"].get("mode")), name)
    return _CLASSES.get(name, name)


def base_arguments(config: Config) -> Config:
    """Returns the config with a name and a dtype that any layer of Keras 3 takes."""
    config = {key: value for key, value in config.items() if key != "batch_input_shape"}
    if "name" in config:
        config["name"] = valid_name(config["name"])
    dtype = config.pop("dtype", None)
    dtype = dtype["config"]["name"] if isinstance(dtype, dict) else dtype
    if "float" in str(dtype):  # Otherwise it is the dtype of the input.
        config["dtype"] = dtype
    return config


def custom_arguments(config: Config, cls: Any) -> Config:
    """Returns a custom class's config, without what a recurrent one inherited from Keras 2."""
    is_recurrent = isinstance(cls, type) and issubclass(cls, _RECURRENT)
    gone = _RECURRENT_IN_KERAS2 - parameters(cls) if is_recurrent else set()
    return {key: value for key, value in base_arguments(config).items() if key not in gone}


def valid_name(name: str) -> str:
    return name.replace("/", "_")


def stock_arguments(entry: Entry, cls: type, version: KerasVersion) -> Config:
    """Returns the arguments for `cls`. Nested objects, such as a regularizer, are still entries."""
    old, config = class_name(entry), base_arguments(entry["config"])
    config = {key: _plain(value) for key, value in config.items()}
    if old == "Merge":
        config = _from_merge(config)
    elif version.number < (2,):
        config = _from_keras1(old, config)
    config = {_RENAMED.get(old, {}).get(key, key): value for key, value in config.items()}
    if cls.__name__ in ("GRU", "GRUCell"):
        config.setdefault("reset_after", old == "CuDNNGRU")
    if cls.__name__ == "BatchNormalization" and isinstance(axes := config.get("axis"), list):
        if len(axes) > 1:
            raise needs_class(
                entry, f"Keras 3's BatchNormalization takes one axis, and not {axes}."
            )
        config["axis"] = axes[0]
    if cls.__name__ == "Hashing" and config.get("output_mode", "int") == "int":
        config.pop("dtype", None)  # It says float32, though the layer gave integers.
    if cls.__name__ == "MultiHeadAttention":
        config["attention_axes"] = attention_axes(entry, version.number)
    taken = parameters(cls)
    if entry["class_name"].startswith("keras_rnn>"):
        taken |= {"stock_masks", "repeats_masked_steps"}
    if "vocabulary" in taken:
        config = without_vocabulary_path(config)
        # It shapes the outputs before the words are set, and tells whether all have been read.
        taken |= set() if config.get("vocabulary") else {"vocabulary_size"}
    for key, value in config.items():
        is_off = not value or (key, value) == ("groups", 1)
        if key not in taken and not is_off and not _WITHOUT_EFFECT.fullmatch(key):
            raise needs_class(
                entry, f"Keras 3's {cls.__name__} has nothing for its {key}={value!r}."
            )
    own = inspect.signature(cls).parameters
    taken -= set() if "kwargs" in own else {"trainable"}
    kept = {k: v for k, v in config.items() if k in taken and (v is not None or k in own)}
    if cls.__name__.startswith(("GRU", "LSTM")) and "implementation" in config:
        kept["implementation"] = max(1, config["implementation"])  # It decides how dropout acts.
    return kept


def needs_class(entry: Entry, problem: str) -> CannotRebuild:
    """Returns the error for a layer that Keras 3's class cannot stand for."""
    argument = f"custom_objects={{{class_name(entry)!r}: your_class}}"
    return CannotRebuild(problem, f"Write it for Keras 3, and pass {argument}.")


def without_vocabulary_path(config: Config) -> Config:
    """Removes a vocabulary that is a path, which is never read. The file has the words too."""
    words = _plain(config.get("vocabulary"))
    is_list = isinstance(words, list) and all(isinstance(word, (int, str)) for word in words)
    return config | {"vocabulary": words if is_list else None} if words is not None else config


def _plain(value: Any) -> Any:
    """Takes away the marks with which the releases wrote numpy values, tensors and tuples."""
    if isinstance(value, dict) and value.keys() == {"type", "value"}:
        return _plain(value["value"])
    if isinstance(value, dict) and value.get("class_name") in _MARKS:
        inner = value.get("config", value)
        return _plain(inner["value"] if isinstance(inner, dict) else inner)
    return list(map(_plain, value)) if isinstance(value, list) else value


def attention_axes(entry: Entry, release: tuple[int, ...]) -> Any:
    """Returns the axes. Before Keras 3.12, a negative one counted with an axis for the heads."""
    config = entry["config"]
    axes = _plain(config.get("attention_axes"))
    axes = [axes] if isinstance(axes, int) else axes
    if not axes or min(axes) >= 0 or release >= (3, 12):
        return axes
    shapes = config | (entry.get("build_config") or {}).get("shapes_dict", {})
    if not (shape := _plain(shapes.get("query_shape"))):
        raise ValueError(
            f"The file does not tell what its attention_axes={axes} count from. Save the model as "
            "a .keras file with the Keras that made it."
        )
    is_ignored = release >= (3, 7) and len(shape) == 3 and not config.get("dropout")
    return axes if is_ignored else [axis % (len(shape) + 1) for axis in axes]


def parameters(cls: type) -> set[str]:
    """Returns the names of the arguments that a class or one of its bases takes."""
    constructors = [vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base)]
    return {name for one in constructors for name in inspect.signature(one).parameters}


def _from_merge(config: Config) -> Config:
    if config["mode"] == "concat":
        return {"name": config["name"], "axis": config["concat_axis"]}
    return {"name": config["name"]} | (
        {"axes": config["dot_axes"]} if config["mode"] == "dot" else {}
    )


def _from_keras1(old: str, config: Config) -> Config:
    names = _KERAS1_NAMES | (_KERAS1_EMBEDDING if old == "Embedding" else {})
    config = {names.get(key, key): value for key, value in config.items()}
    if "nb_row" in config:
        config["kernel_size"] = [config.pop("nb_row"), config.pop("nb_col")]
    if ordering := config.pop("dim_ordering", None):
        config["data_format"] = "channels_first" if ordering == "th" else "channels_last"
    for key, value in config.items():
        if key.endswith(("_regularizer", "_constraint")) and value:
            settings = {{"m": "max_value"}.get(name, name): one for name, one in value.items()}
            kind = settings.pop("name")
            config[key] = {"class_name": "L1L2" if "l1" in settings else kind, "config": settings}
    return config
