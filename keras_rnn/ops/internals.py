"""Every private name of TensorFlow and Keras that the package relies on."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.saving.serialization_lib import SafeModeScope
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import record
from tensorflow.python.ops import control_flow_util
from tensorflow.python.saved_model import save_context

__all__ = ["get_keras_mask", "set_keras_mask"]

# These trace a model themselves, outside any SavedModel, for a runtime that lacks our op.
_CONVERTERS = ("keras.src.export", "tf2onnx", "tensorflow.lite", "openvino")


class UnsupportedRelease(RuntimeError):
    """This release of Keras or TensorFlow lacks something that one of our features relies on."""

    def __init__(self, feature: str, cause: str) -> None:
        loaded = [sys.modules[name] for name in ("keras", "tensorflow") if name in sys.modules]
        versions = " and ".join(f"{each.__name__} {each.__version__}" for each in loaded)
        super().__init__(
            f"keras_rnn cannot provide {feature} with {versions}, because {cause}. Upgrade "
            "keras_rnn, or install the releases that its installation page lists as tested."
        )


def private(owner: Any, name: str, feature: str) -> Any:
    """The private attribute `name` of an object, or of the module that a string names."""
    try:
        return getattr(importlib.import_module(owner) if isinstance(owner, str) else owner, name)
    except (AttributeError, ImportError) as error:
        where = owner if isinstance(owner, str) else type(owner).__name__
        raise UnsupportedRelease(feature, f"there is no {where}.{name}") from error


def is_tracing_for_xla() -> bool:
    return not tf.executing_eagerly() and control_flow_util.GraphOrParentsInXlaContext(
        tf.compat.v1.get_default_graph()
    )


def is_tracing_for_export() -> bool:
    if tf.executing_eagerly():
        return False
    if save_context.in_save_context():
        return True
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_CONVERTERS):
            return True
        frame = frame.f_back
    return False


def is_watched(tensors: list[Any]) -> bool:
    """Whether an open gradient tape follows any of the tensors."""
    return record.should_record_backprop(tensors)


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """A scope in which variables keep their own dtype under mixed precision."""
    scope = global_state.get_global_attribute("autocast_scope")
    global_state.set_global_attribute("autocast_scope", None)
    try:
        yield
    finally:
        global_state.set_global_attribute("autocast_scope", scope)


@contextlib.contextmanager
def outside_strategy() -> Iterator[None]:
    """A scope in which code on a replica takes itself to be the only one."""
    distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()


@contextlib.contextmanager
def overriding(target: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes for a while, unseen by Keras's tracking."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """The direct children of any layer; only models have the public `layers`."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def keras_cudnn(kind: str) -> Any:
    """Keras's function `gru` or `lstm`, which packs the weights and calls cuDNN."""
    return getattr(importlib.import_module("keras.src.backend.tensorflow.rnn"), kind)


def copy_lambda(layer: keras.layers.Lambda) -> keras.layers.Lambda:
    """Shares the function; a config would hold only its bytecode, without its globals."""
    return keras.layers.Lambda(
        layer.function,
        output_shape=layer._output_shape,
        mask=layer.mask,
        arguments=dict(layer.arguments),
        name=layer.name,
        dtype=layer.dtype_policy,
    )


def allowing_lambdas() -> Any:
    return SafeModeScope(False)


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """The objects that `compile` was given; the public config has only their names."""
    return dict(model._compile_config.config)
