"""Limits what a config may ask for, since a few bytes of it can ask for any time or memory."""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

import keras

from keras_rnn.weights.keras_config import Entry, all_entries

MAX_CALLS = 10_000  # The largest of Keras's applications calls about 1,000 layers.
MAX_AXIS = 2**24  # No axis of an input may be longer.
MAX_BATCH = 2**16  # A stateful layer allocates a state for each row.
_LIMITING = threading.RLock()


def check_config(config: Entry) -> None:
    entries = [entry for entry in all_entries(config) if "name" in entry["config"]]
    if (calls := sum(len(entry.get("inbound_nodes") or [0]) for entry in entries)) > MAX_CALLS:
        raise ValueError(
            f"Its config has {calls:,} calls of layers, and the limit is {MAX_CALLS:,}."
        )
    for own in (entry["config"] for entry in entries):
        batch, *axes = own.get("batch_input_shape") or own.get("batch_shape") or [None]
        if any((size or 0) > MAX_AXIS for size in (batch, *axes)):
            raise ValueError(
                f"Layer {own['name']!r} declares the input shape {(batch, *axes)}, and the limit "
                f"for an axis is {MAX_AXIS:,}. The file is probably damaged."
            )
        if (batch or 0) > MAX_BATCH and any(entry["config"].get("stateful") for entry in entries):
            raise ValueError(
                f"It is stateful with a batch size of {batch:,}, and the limit is {MAX_BATCH:,}."
            )


@contextlib.contextmanager
def allocating_at_most(numbers: int) -> Iterator[None]:
    """Refuses a variable that this thread makes beyond so many numbers, before it is allocated.

    A `keras.StatelessScope` would need no patch, but it refuses the states of stateful layers and
    any variable that is made from an array, and Keras 3's loader cannot fill a model inside one.
    """
    thread, left = threading.get_ident(), numbers

    def counting(
        variable: Any, initializer: Any, shape: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        nonlocal left
        if threading.get_ident() == thread and shape is not None:
            left -= math.prod(size or 1 for size in shape)
            if left < 0:
                raise ValueError(
                    f"Its config asks for a weight of shape {tuple(shape)}, which is more than the "
                    "file holds. The file is probably damaged."
                )
        stock(variable, initializer, shape, *args, **kwargs)

    with _LIMITING:
        stock, own = keras.Variable.__init__, vars(keras.Variable).get("__init__")
        keras.Variable.__init__ = counting
        try:
            yield
        finally:
            if own:
                keras.Variable.__init__ = own
            else:
                del keras.Variable.__init__
