"""Nests a frozen model's inputs and outputs as the Keras model's were, and checks the arrays.

A nesting is JSON: a port's number, or {"list": [...]}, {"tuple": [...]} or {"dict": [[key, ...]]}.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_rnn.runtime.file import DTYPES, Port


class Ports:
    def __init__(self, described: list[Any], nesting: Any) -> None:
        self.items, self._nesting = [Port(*port) for port in described], nesting
        count = len(self.items)
        if sorted(self._leaves(nesting, self.nest(range(count)))) != [(i, i) for i in range(count)]:
            raise ValueError("its description does not fit its inputs and outputs")
        # The nesting is flat if it is one array, or a list of several.
        self.is_flat = nesting == (0 if count == 1 else {"list": list(range(count))})

    def nest(self, arrays: Sequence[Any]) -> Any:
        return _nested(self._nesting, arrays)

    def flatten(self, given: Any, with_time: bool) -> tuple[Any, ...]:
        """Returns an array for each port. Like Keras, it takes a dict by name or a flat list."""
        count = len(self.items)
        if count == 1 and hasattr(given, "shape"):
            return (given,)
        names = [port.name for port in self.items]
        if isinstance(given, Mapping) and given.keys() == set(names):
            return tuple(given[name] for name in names)
        if isinstance(given, (list, tuple)) and len(given) == count:
            # A list of one may also be a batch of one row.
            rank = 1 + (with_time and self.items[0].has_time) + len(self.items[0].shape)
            if count > 1 or np.ndim(given[0]) == rank:
                return tuple(given)
        if count == 1 and not isinstance(given, Mapping):
            return (given,)
        found = dict(self._leaves(self._nesting, given))
        return tuple(found[number] for number in range(count))

    def _leaves(self, part: Any, given: Any) -> list[tuple[int, Any]]:
        if isinstance(part, int) and not isinstance(given, Mapping):
            return [(part, given)]
        pairs = None
        if not isinstance(part, int):
            ((kind, items),) = part.items()
            if kind == "dict" and isinstance(given, Mapping) and given.keys() == dict(items).keys():
                pairs = [(item, given[key]) for key, item in items]
            elif kind != "dict" and isinstance(given, (list, tuple)) and len(given) == len(items):
                pairs = list(zip(items, given, strict=True))
        if pairs is None:
            expected = self.nest([port.name for port in self.items])
            keys = f" with {list(given)}" if isinstance(given, Mapping) else ""
            size = f" of {len(given)}" if isinstance(given, (list, tuple)) else keys
            raise ValueError(
                f"Expected arrays nested as {expected!r}. Received: {type(given).__name__}{size}"
            )
        return [leaf for item, value in pairs for leaf in self._leaves(item, value)]


def _nested(part: Any, arrays: Sequence[Any]) -> Any:
    if isinstance(part, int):
        return arrays[part]
    ((kind, items),) = part.items()
    if kind == "dict":
        return {key: _nested(item, arrays) for key, item in items}
    return (tuple if kind == "tuple" else list)(_nested(item, arrays) for item in items)


def checked_arrays(
    ports: list[Port], arrays: Sequence[Any], batch: int | None, *, with_time: bool
) -> tuple[np.ndarray, ...]:
    """Returns the arrays as the kernel takes them. Without a `batch`, the first one decides it."""
    plain = []
    for port, given in zip(ports, arrays, strict=True):
        x = np.asarray(given)
        if not np.can_cast(x.dtype, np.longdouble):
            raise TypeError(f"'{port.name}' must hold real numbers. Received: dtype {x.dtype}")
        has_time = with_time and port.has_time
        if (
            x.shape[1 + has_time :] != port.shape
            or x.ndim <= has_time
            or batch not in (None, len(x))
        ):
            rows = "batch" if batch is None else batch
            sizes = ", ".join(map(str, [rows, *["steps"] * has_time, *port.shape]))
            advice = ""
            if x.shape[has_time:] == port.shape and x.ndim >= has_time and batch in (None, 1):
                advice = ". Add the batch axis, as in x[None]"
                if has_time and batch is None and len(x) == 1:
                    advice += ". For one frame at a time, call frozen.stream()"
            elif port.has_time and not with_time and x.ndim > 1 and x.shape[2:] == port.shape:
                advice = ". For several frames, call stream.run(frames)"
            elif not with_time and port is ports[0] and x.ndim and x.shape[1:] == port.shape:
                advice = f". For {len(x)} sequences at once, use frozen.stream(batch_size={len(x)})"
            raise ValueError(
                f"'{port.name}' must have shape ({sizes}). Received: {x.shape}{advice}"
            )
        batch = len(x)
        dtype = x.dtype.name if x.dtype.name in DTYPES else "float64"
        plain.append(np.require(x, dtype, ["C", "A"]).view(dtype))
    return tuple(plain)
