"""Drop-in Keras recurrent layers on a fused CPU kernel.

Names load on first use, so that `keras_rnn.weights` and the command line start without TensorFlow.
"""

import importlib as _importlib
import importlib.util as _importlib_util
import sys as _sys
import typing as _typing
import warnings as _warnings

__version__ = "0.2.0"

_HOMES = {
    "GRU": "layers",
    "GRUCell": "layers",
    "LSTM": "layers",
    "LSTMCell": "layers",
    "SimpleRNN": "layers",
    "SimpleRNNCell": "layers",
    "RNN": "layers",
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
    "Trainer": "training",
    "Monitor": "training",
    "diagnose": "diagnosis.report",
    "streaming": "deploy",
    "export": "deploy",
    "freeze": "deploy",
    "load_frozen": "runtime",
    "load_model": "upgrade",
}
__all__ = [*_HOMES, "weights"]

if _typing.TYPE_CHECKING:
    from keras_rnn import weights as weights
    from keras_rnn.backends.paths import portable as portable
    from keras_rnn.deploy import export as export
    from keras_rnn.deploy import freeze as freeze
    from keras_rnn.deploy import streaming as streaming
    from keras_rnn.diagnosis.report import diagnose as diagnose
    from keras_rnn.layers import *  # noqa: F403
    from keras_rnn.runtime import load_frozen as load_frozen
    from keras_rnn.training import Monitor as Monitor
    from keras_rnn.training import Trainer as Trainer
    from keras_rnn.upgrade import load_model as load_model
    from keras_rnn.windows import timeseries_dataset_from_array as timeseries_dataset_from_array


def __getattr__(name: str) -> _typing.Any:
    if name == "weights":
        return _importlib.import_module("keras_rnn.weights")
    if name not in _HOMES:
        raise AttributeError(f"module 'keras_rnn' has no attribute {name!r}")
    value = globals()[name] = getattr(_importlib.import_module(f"keras_rnn.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _import_after(module: str, other: str) -> None:
    import wrapt

    def load(_: object) -> None:
        try:
            _importlib.import_module(module)
        except Exception as error:  # it would come out of the user's own `import keras`
            version = getattr(_sys.modules.get("keras"), "__version__", "")
            _warnings.warn(
                f"{module} {__version__} does not load with Keras {version} ({error!r}), so models "
                "that were saved with its layers will not open. Upgrade keras_rnn.",
                RuntimeWarning,
                stacklevel=1,
            )

    wrapt.register_post_import_hook(load, other)


# Importing our classes registers them, which is how `load_model` finds them. This runs at once if
# Keras is loaded, and otherwise when it is. An install without dependencies has no wrapt, and
# there the first use of a name registers them.
if _importlib_util.find_spec("wrapt"):
    _import_after("keras_rnn.layers", "keras")
    _import_after("keras_rnn.deploy", "keras_rnn.layers")
    _import_after("keras_rnn.upgrade", "keras_rnn.layers")
