"""Runs Keras's callbacks in `Trainer.fit`, and saves and restores what they remember."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import callbacks as stock

from keras_rnn.files import write
from keras_rnn.layers.walk import is_custom
from keras_rnn.loop.epochs import Logs
from keras_rnn.training.callback_state import OwnState

# This is all that they remember from epoch to epoch, beside EarlyStopping's best weights.
_MEMORY = {
    stock.EarlyStopping: ("best", "best_epoch", "wait", "stopped_epoch"),
    stock.ReduceLROnPlateau: ("best", "wait", "cooldown_counter"),
    stock.ModelCheckpoint: ("best", "_batches_seen_since_last_saving", "_last_batch_seen"),
}


class Callbacks:
    """Calls the callbacks of one run. If the user gave none, the model is left alone."""

    def __init__(self, given: Sequence[stock.Callback], model: keras.Model, **params: Any) -> None:
        self._given, self._model = list(given), model
        self._logs: Logs = {}
        self._own: dict[str, OwnState] = {}
        keeper = stock.LambdaCallback(on_epoch_end=lambda _, logs: setattr(self, "_logs", logs))
        self.hooks = stock.CallbackList(
            [*given, keeper], add_history=bool(given), model=model if given else None, **params
        )
        self._is_in_epoch = False

    @property
    def want_to_stop(self) -> bool:
        return bool(self._given and self._model.stop_training)

    def begin(self, epoch: int, memory: dict[str, Any] | None, weights: list[np.ndarray]) -> None:
        """Tells the callbacks that training begins, and gives them a checkpoint's `memory`."""
        if self._given:
            self._model.stop_training = False
        loggers = [each for each in self._given if isinstance(each, stock.CSVLogger)]
        appends = [logger.append for logger in loggers]
        for logger in loggers if memory is not None else []:
            _forget_row(logger, epoch)
            logger.append = True
        self.hooks.on_train_begin()
        for logger, append in zip(loggers, appends, strict=True):
            logger.append = append
        own = [each for each in self._given if is_custom(type(each))]
        for index, each in enumerate(own):
            alike = sum(type(other) is type(each) for other in own[:index])
            self._own[f"own/{type(each).__name__}/{alike}"] = OwnState(each)
        self.remember(memory or {}, weights)

    def remember(self, memory: dict[str, Any], weights: list[np.ndarray]) -> None:
        remaining = iter(weights)
        for key, saved in memory.items():
            best_weights = [next(remaining) for _ in range(saved["weights"])]
            if key in self._own:
                self._own[key].restore(saved["changes"], best_weights)
            elif callback := self._remembering().get(key):
                vars(callback).update(saved["attributes"])
                if best_weights:
                    callback.best_weights = best_weights
                self._model.stop_training |= bool(saved["attributes"].get("stopped_epoch"))

    def begin_epoch(self, epoch: int) -> None:
        """Tells the callbacks, unless they already know of this epoch."""
        if not self._is_in_epoch:
            self._is_in_epoch = True
            self.hooks.on_epoch_begin(epoch)

    def end_epoch(self, epoch: int, logs: Logs) -> Logs:
        """Returns the logs with whatever the callbacks have added."""
        self._is_in_epoch = False
        self.hooks.on_epoch_end(epoch, logs)
        return self._logs

    def memory(self) -> tuple[dict[str, Any], list[np.ndarray]]:
        memory: dict[str, Any] = {}
        weights: list[np.ndarray] = []
        for key, callback in self._remembering().items():
            names = next(names for kind, names in _MEMORY.items() if isinstance(callback, kind))
            best_weights = getattr(callback, "best_weights", None) or []
            attributes = {name: as_plain(getattr(callback, name, None)) for name in names}
            memory[key] = {"attributes": attributes, "weights": len(best_weights)}
            weights += best_weights
        for key, own in self._own.items():
            changes, arrays = own.changes()
            memory[key] = {"changes": changes, "weights": len(arrays)}
            weights += arrays
        return memory, weights

    def _remembering(self) -> dict[str, stock.Callback]:
        """Returns Keras's callbacks that remember, under keys that no other kind affects."""
        return {
            f"{kind.__name__}/{index}/{callback.monitor}": callback
            for kind in _MEMORY
            for index, callback in enumerate(c for c in self._given if isinstance(c, kind))
        }


def as_plain(value: Any) -> Any:
    """Returns a number or a list of them, which JSON can hold."""
    return np.asarray(value).tolist()


def _forget_row(logger: stock.CSVLogger, epoch: int) -> None:
    """Removes an epoch's row, if the run was killed before its checkpoint and so repeats it."""
    if os.path.isfile(logger.filename):
        lines = Path(logger.filename).read_bytes().splitlines(keepends=True)
        if lines and lines[-1].startswith(f"{epoch}{logger.sep}".encode()):
            write(Path(logger.filename), b"".join(lines[:-1]))
