"""Drop-in Keras recurrent layers on a fused CPU kernel.

Names load on first use, so that `keras_rnn.weights` and the command line start without TensorFlow.
"""

import importlib as _importlib
import importlib.util as _importlib_util
import sys as _sys
import typing as _typing
import warnings as _warnings

__version__ = "0.3.0"

_HOMES = {
    "GRU": "layers",
    "GRUCell": "layers",
    "LSTM": "layers",
    "LSTMCell": "layers",
    "SimpleRNN": "layers",
    "SimpleRNNCell": "layers",
    "RNN": "layers",
    "ConvLSTM1D": "layers",
    "ConvLSTM2D": "layers",
    "ConvLSTM3D": "layers",
    "Bidirectional": "layers",
    "TimeDistributed": "layers",
    "Model": "layers",
    "Sequential": "layers",
    "CTC": "layers",
    "timeseries_dataset_from_array": "windows",
    "accelerate": "layers",
    "to_stock": "layers",
    "explain": "layers",
    "get_states": "layers",
    "set_states": "layers",
    "reset_states": "layers",
    "portable": "backends.paths",
    "Trainer": "training.trainer",
    "Monitor": "diagnosis.monitor",
    "diagnose": "diagnosis.report",
    "streaming": "deploy.stream.model",
    "export": "deploy.formats",
    "freeze": "deploy.frozen",
    "load_frozen": "runtime",
    "generate": "generation",
    "load_model": "upgrade.loading",
}
__all__ = [*_HOMES, "weights"]

if _typing.TYPE_CHECKING:
    from keras_rnn import weights as weights
    from keras_rnn.backends.paths import portable as portable
    from keras_rnn.deploy.formats import export as export
    from keras_rnn.deploy.frozen import freeze as freeze
    from keras_rnn.deploy.stream.model import streaming as streaming
    from keras_rnn.diagnosis.monitor import Monitor as Monitor
    from keras_rnn.diagnosis.report import diagnose as diagnose
    from keras_rnn.generation import generate as generate
    from keras_rnn.layers import *  # noqa: F403
    from keras_rnn.runtime import load_frozen as load_frozen
    from keras_rnn.training.trainer import Trainer as Trainer
    from keras_rnn.upgrade.loading import load_model as load_model
    from keras_rnn.windows import timeseries_dataset_from_array as timeseries_dataset_from_array


def __getattr__(name: str) -> _typing.Any:
    if name == "weights":
        return _importlib.import_module("keras_rnn.weights")
    if name not in _HOMES:
        raise AttributeError(f"module 'keras_rnn' has no attribute {name!r}")
    value = globals()[name] = getattr(_importlib.import_module(f"keras_rnn.{_HOMES[name]}"), name)
    if not _HAS_HOOK and "keras" in _sys.modules:
        _register_classes(_sys.modules["keras"])
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _register_classes(keras: _typing.Any) -> None:
    try:
        _importlib.import_module("keras_rnn.registered")
    except Exception as error:  # it would come out of the user's own `import keras`
        _warnings.warn(
            f"keras_rnn {__version__} does not load with Keras {keras.__version__} ({error!r}), so "
            "models that were saved with its layers will not open. Upgrade keras_rnn.",
            RuntimeWarning,
            stacklevel=1,
        )


# The hook runs at once if Keras is loaded, and otherwise when it is. A package that it imports
# must import Keras in its `__init__.py`, or the hook could meet one of its modules half loaded.
# An install without dependencies has no wrapt, and there the first use of a name does this.
if _HAS_HOOK := _importlib_util.find_spec("wrapt") is not None:
    _importlib.import_module("wrapt").register_post_import_hook(_register_classes, "keras")
