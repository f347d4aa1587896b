"""A frozen model and its streams. The work is done by csrc/python/frozen_module.cc."""

import json
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_rnn import files
from keras_rnn.kernel import library
from keras_rnn.runtime.ports import Port, Ports, checked_arrays

if TYPE_CHECKING:
    _NativeStream = Any
else:
    try:
        _NativeStream = library.frozen_module().Stream
    except RuntimeError:  # `import *` must work without the kernel; loading a model raises it
        _NativeStream = object


def load_frozen(path: str | os.PathLike[str]) -> "Frozen":
    """Opens a `.krnn` file, which holds only data. It imports neither TensorFlow nor Keras.

    Raises a ValueError if the file is damaged, or from a newer release.
    """
    native, instruction_set = library.frozen_module(), library.instruction_set()
    try:
        return Frozen(native.load(True, os.fsencode(path), instruction_set))
    except ValueError as error:
        advice = " Copy it again, or freeze the model again." if "damaged" in str(error) else ""
        raise ValueError(f"Cannot load {os.fspath(path)}. {error}{advice}") from None


def from_content(content: bytes) -> "Frozen":
    return Frozen(library.frozen_module().load(False, content, library.instruction_set()))


class Frozen:
    """A model's inference, with a copy of its weights; made by `freeze` or `load_frozen`.

    It never changes, so any number of threads may call it and make streams of it.

    Attributes:
        metadata: Texts that were stored with it, such as a character model's alphabet.
    """

    def __init__(self, handle: Any) -> None:
        self._handle, self._native = handle, library.frozen_module()
        try:
            text, self._period, ports = self._native.describe(handle)
            description = json.loads(text)
            self.metadata: dict[str, str] = dict(description["metadata"])
            self._inputs, self._outputs, *self._of_streams = (
                Ports(*pair) for pair in zip(ports[:4], description["nestings"], strict=True)
            )
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"The file is damaged: {error}.") from None
        self._states = [Port(*port) for port in ports[4]]

    def __call__(self, inputs: Any) -> Any:
        """`model(inputs, training=False)`, on numpy arrays of any batch size and length.

        It runs on the calling thread, and releases the GIL. Stateful layers start from zeros.
        """
        arrays = self._inputs.flatten(inputs, with_time=True)
        outputs = self._native.run(self._handle, arrays)
        if outputs is None:
            arrays = checked_arrays(self._inputs.items, arrays, None, with_time=True)
            outputs = self._native.run(self._handle, arrays)
        return self._outputs.nest(outputs)

    def stream(self, batch_size: int = 1) -> "Stream":
        """A new stream with states of its own, all zeros.

        Raises a ValueError that names the layer if the model looks ahead.
        """
        if operator.index(batch_size) < 1:
            raise ValueError(f"`batch_size` must be at least 1. Received: {batch_size}")
        return Stream(self, operator.index(batch_size))

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Writes a `.krnn` file, for `load_frozen` or the C library on any processor."""
        files.require_writable(Path(path), overwrite)
        with files.replacing(Path(path)) as partial:
            partial.write_bytes(self._native.content(self._handle))

    def __reduce__(self) -> tuple[Any, ...]:
        return from_content, (self._native.content(self._handle),)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{p.name} {(None, *[None] * p.has_time, *p.shape)}" for p in ports.items)
            for ports in (self._inputs, self._outputs)
        )
        return f"<Frozen {inputs} -> {outputs}>"


class Stream(_NativeStream):
    """Runs a frozen model on a sequence as it arrives; made by `Frozen.stream`.

    `stream(frame)` takes the next frame, (batch_size, features), and returns that frame's output.
    Several inputs and outputs are nested as the model's are, without those that are its states.
    One thread at a time may use a stream.
    """

    def __init__(self, frozen: Frozen, batch_size: int) -> None:
        self._frozen, self._batch_size = frozen, batch_size
        self._inputs, self._outputs = frozen._of_streams
        self._open(frozen._handle, batch_size, self._inputs.is_flat, self._outputs.is_flat)

    if TYPE_CHECKING:  # at run time it is inherited, since Python code would double its cost

        def __call__(self, frame: Any, /) -> Any: ...

    def run(self, frames: Any) -> Any:
        """Takes the next frames, (batch_size, count, features), and returns their outputs.

        With strides along time, the count must be a multiple of the total stride.
        """
        return self._run(frames)

    def reset(self) -> None:
        """Sets the states to zeros, for a new sequence."""
        self._reset()

    @property
    def states(self) -> list[np.ndarray]:
        """Copies of the states, as `keras_rnn.streaming` has them. Assign a list to change them."""
        return self._read()

    @states.setter
    def states(self, states: Sequence[Any]) -> None:
        ports = self._frozen._states
        if not isinstance(states, (list, tuple)) or len(states) != len(ports):
            shapes = [(self._batch_size, *port.shape) for port in ports]
            size = f" of {len(states)}" if isinstance(states, (list, tuple)) else ""
            raise ValueError(
                f"`states` must be a list of arrays with the shapes {shapes}. Received: "
                f"{type(states).__name__}{size}"
            )
        self._assign(checked_arrays(ports, states, self._batch_size, with_time=False))

    def __reduce__(self) -> tuple[Any, ...]:
        """So that `copy.copy` forks a stream, as a beam search needs."""
        return Stream, (self._frozen, self._batch_size), (None, {"states": self.states})

    def _prepared(self, given: Any, is_block: int) -> tuple[np.ndarray, ...]:
        ports, arrays = self._inputs.items, self._inputs.flatten(given, bool(is_block))
        arrays = checked_arrays(ports, arrays, self._batch_size, with_time=bool(is_block))
        counts = {
            p.name: x.shape[1]
            for p, x in zip(ports, arrays, strict=True)
            if is_block and p.has_time
        }
        if len(set(counts.values())) > 1:
            raise ValueError(f"All inputs must have the same number of frames. Received: {counts}")
        return arrays

    def _nested(self, outputs: list[np.ndarray]) -> Any:
        return self._outputs.nest(outputs)
