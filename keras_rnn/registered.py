"""Imports the classes that saved models name, which registers them with Keras's `load_model`.

`keras_rnn/__init__.py` imports this module once Keras is loaded. It also arranges for
Keras's loaders to be wrapped, in `upgrade/stock_loaders.py`, when the first of our cells is made.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import keras_rnn.deploy.stream.model
import keras_rnn.upgrade.added_terms
import keras_rnn.upgrade.keras2_images
import keras_rnn.upgrade.keras2_optimizers
import keras_rnn.upgrade.operators  # noqa: F401
from keras_rnn.layers import cell


def _wrap_stock_loaders() -> None:
    from keras_rnn.upgrade import stock_loaders  # which loads the readers of old files

    stock_loaders.install()


def _load_archive(stock: Callable[..., Any], filepath: Any, *args: Any, **kwargs: Any) -> Any:
    """This one wrapper cannot wait, since the call that it wraps may itself make our first cell."""
    model = stock(filepath, *args, **kwargs)
    if loaders := sys.modules.get("keras_rnn.upgrade.stock_loaders"):
        loaders.adjust_loaded(model, filepath)
    return model


cell.LISTENERS.append(_wrap_stock_loaders)
_saving: Any = sys.modules.get("keras.src.saving.saving_lib")
if _stock := getattr(_saving, "load_model", None):
    _saving.load_model = functools.wraps(_stock)(functools.partial(_load_archive, _stock))
