"""Hands out the batches of a source in groups, cut in time, and knows where it stands."""

import math
import warnings
import zlib
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnn.training.sources import Batch, Source, rows_of

_GROUP_BYTES = 2**24


class Position(NamedTuple):
    """What comes next, and a checksum of the batch that the last step came from."""

    epoch: int = 0
    batch: int = 0
    piece: int = 0
    checksum: int = 0


class Group(NamedTuple):
    batches: list[Batch]  # none at the end of an epoch
    restarts: bool  # whether the first begins new sequences


class Feed:
    def __init__(self, source: Source, truncate: int | None, carries_state: bool) -> None:
        self._source, self._truncate, self._carries_state = source, truncate, carries_state
        self._current: Batch | None = None  # the batch that is being cut up
        self._last: Batch | None = None
        self.seek(Position())

    @property
    def position(self) -> Position:
        return Position(self.epoch, self._batch, self._piece, _checksum(self._last))

    def seek(self, position: Position) -> None:
        self.epoch, self._batch, self._piece, _ = position
        self._pieces: list[Batch] = []
        last_index = self._batch - (self._piece == 0)
        self._batches = self._source.epoch(self.epoch, max(last_index, 0))
        if last_index < 0:
            return
        self._last = self._current = next(self._batches, None)
        if self._piece:
            self._pieces = [] if self._last is None else _cut(self._last, self._truncate)
            self._piece = min(self._piece, max(len(self._pieces) - 1, 0))
        if _checksum(self._last) != position.checksum:
            warnings.warn(
                "The data does not repeat what it held before the checkpoint, so this run will "
                "differ from one that was never interrupted. Unless you changed the data, give "
                "its shuffling and augmentation a seed.",
                stacklevel=5,
            )

    def next_epoch(self) -> None:
        self.seek(Position(self.epoch + 1))

    def peek(self) -> Batch | None:
        if not self._pieces and (batch := next(self._batches, None)) is not None:
            self._current, self._pieces = batch, _cut(batch, self._truncate)
        return self._pieces[self._piece] if self._pieces else None

    def example(self) -> Batch | None:
        return self.peek() or (self._last and _cut(self._last, self._truncate)[0])

    def steps_per_epoch(self) -> float | None:
        """With `truncate`, an estimate from the next batch."""
        self.peek()
        return self._source.length and self._source.length * max(len(self._pieces), 1)

    def take(self, limit: int) -> Group:
        """Up to `limit` batches, through which a state can be carried unchanged in size."""
        batches: list[Batch] = []
        restarts = self._restarts()
        while len(batches) < limit and (piece := self.peek()) is not None:
            if not batches:
                limit = min(limit, math.ceil(_GROUP_BYTES / max(_bytes(piece), 1)))
            elif self._carries_state and (
                self._restarts() or rows_of(piece) != rows_of(batches[0])
            ):
                break
            batches.append(piece)
            if self._piece == 0:
                self._last = self._current
            self._piece += 1
            if self._piece == len(self._pieces):
                self._batch, self._piece, self._pieces = self._batch + 1, 0, []
        return Group(batches, restarts)

    def _restarts(self) -> bool:
        return self._piece == 0 and (self._truncate is not None or self._batch == 0)


def _cut(batch: Batch, truncate: int | None) -> list[Batch]:
    """Pieces of `truncate` steps. A tensor with no axis of time goes whole into each."""
    if truncate is None:
        return [batch]
    first, targets = tf.nest.flatten(batch[0])[0], tf.nest.flatten(batch[1])
    steps = first.shape[1] if len(first.shape) > 1 else None
    if not steps or any(tuple(y.shape[1:2]) != (steps,) for y in targets if y is not None):
        raise ValueError(
            "`truncate` needs dense x and y of shape (batch, steps, ...), with a target for each "
            f"step. Received: x {first.shape}, y {[y.shape for y in targets if y is not None]}"
        )

    def piece(start: int) -> Batch:
        def cut(leaf: Any) -> Any:
            has_time = leaf is not None and tuple(leaf.shape[1:2]) == (steps,)
            return leaf[:, start : start + truncate] if has_time else leaf

        return tf.nest.map_structure(cut, batch)

    return [piece(start) for start in range(0, steps, truncate)]


def _arrays(batch: Batch | None) -> list[np.ndarray]:
    leaves = tf.nest.flatten(batch, expand_composites=True)
    return [np.asarray(leaf) for leaf in leaves if leaf is not None]


def _bytes(batch: Batch) -> int:
    return sum(array.nbytes for array in _arrays(batch))


def _checksum(batch: Batch | None) -> int:
    checksum = 0
    for array in _arrays(batch):
        content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
        checksum = zlib.crc32(content, checksum)
    return checksum
