"""Defines a frozen model and its streams, whose work csrc/python/frozen_module.cc does."""

import json
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_rnn import files
from keras_rnn.kernel import library
from keras_rnn.runtime import file, predictors
from keras_rnn.runtime.ports import Ports, checked_arrays

if TYPE_CHECKING:
    _NativeStream = Any
else:
    try:
        _NativeStream = library.frozen_module().Stream
    except RuntimeError:  # `import *` must work without the kernel; loading a model raises it.
        _NativeStream = object


def load_frozen(path: str | os.PathLike[str]) -> "Frozen":
    """Loads a frozen model from a `.krnn` file, without importing TensorFlow or Keras.

    The file holds only data, so loading it runs no code from it.

    Args:
        path: A file that `Frozen.save` or `keras_rnn.export` wrote.

    Returns:
        The frozen model.

    Raises:
        OSError: If the file is missing or cannot be read.
        ValueError: If it is damaged, not a `.krnn` file, or from a newer release.
        RuntimeError: If `keras_rnn` was installed without its compiled kernel.

    Example:
        ```python
        import keras
        import numpy as np

        import keras_rnn

        model = keras.Sequential([keras.Input((None, 3)), keras_rnn.GRU(8)])
        keras_rnn.freeze(model).save("model.krnn")

        frozen = keras_rnn.load_frozen("model.krnn")  # from here on, numpy is enough
        assert frozen(np.ones((1, 20, 3))).shape == (1, 8)
        ```
    """
    native, instruction_set = library.frozen_module(), library.instruction_set()
    try:
        return Frozen(native.load(True, os.fsencode(path), instruction_set))
    except ValueError as error:
        with Path(path).open("rb") as opened:
            is_damaged = file.is_of_known_version(opened.read(12))
        advice = " Copy it again, or freeze the model again." if is_damaged else ""
        raise ValueError(f"Cannot load {os.fspath(path)}. {error}{advice}") from None


def from_content(content: bytes) -> "Frozen":
    return Frozen(library.frozen_module().load(False, content, library.instruction_set()))


def _survives_json(value: Any) -> bool:
    try:
        return json.loads(json.dumps(value, allow_nan=False)) == value
    except (TypeError, ValueError):
        return False


class Runner:
    """Runs a model's handle, or that of one of its parts, on flat lists of arrays."""

    def __init__(self, handle: Any) -> None:
        self._handle, self._native = handle, library.frozen_module()
        self.inputs = [file.Port(*port) for port in self._native.describe(handle)[-1][0]]

    def run(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        outputs = self._native.run(self._handle, tuple(arrays))
        if outputs is None:
            arrays = checked_arrays(self.inputs, arrays, None, with_time=True)
            outputs = self._native.run(self._handle, arrays)
        return outputs


class Frozen:
    """Runs a model that is compiled for inference. `keras_rnn.freeze` and `load_frozen` make one.

    Its weights never change, so any number of threads may call it and make streams of it. It can
    be pickled.

    Attributes:
        metadata: A dict that is saved and pickled with it, for facts such as a sample rate or a
            character model's alphabet. Its keys are texts, and its values anything that JSON holds.

    Example:
        ```python
        import keras

        import keras_rnn

        model = keras.Sequential([keras.Input((None, 3)), keras_rnn.GRU(8)])
        print(keras_rnn.freeze(model))  # the names and shapes of its inputs and outputs
        ```
    """

    def __init__(self, handle: Any) -> None:
        self._handle, self._native = handle, library.frozen_module()
        try:
            text, self._delay, self._refusal, ports = self._native.describe(handle)
            self._description = description = json.loads(text)
            self.metadata: dict[str, Any] = dict(description["metadata"])
            self._inputs, self._outputs, *self._of_streams = (
                Ports(*pair) for pair in zip(ports[:4], description["nestings"], strict=True)
            )
            self._feeds = description.get("feeds") and [
                one if isinstance(one, str) else predictors.Feed(**one)
                for one in description["feeds"]
            ]
            firsts = [getattr(one, "first_part", None) for one in self._feeds or []]
            count = 2 * sum(first is not None for first in firsts)
            self._parts = [Runner(self._native.part(handle, number)) for number in range(count)]
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"The file is damaged: {error}.") from None
        self._whole = Runner(handle)
        self._states = [file.Port(*port) for port in ports[4]]

    def __call__(self, inputs: Any) -> Any:
        """Predicts on whole sequences, as `model(inputs, training=False)` does.

        It runs on the calling thread, and releases the GIL. Stateful layers start from zeros.

        Args:
            inputs: A numpy array of any batch size, or a list or dict of them as the model takes.

        Returns:
            Numpy arrays, nested as the model's outputs are.

        Raises:
            ValueError: If a shape is wrong, or a token is outside the vocabulary.
            TypeError: If an input does not hold real numbers.

        Example:
            ```python
            import keras
            import numpy as np

            import keras_rnn

            model = keras.Sequential([keras.Input((None, 3)), keras_rnn.GRU(8)])
            assert keras_rnn.freeze(model)(np.ones((4, 100, 3))).shape == (4, 8)
            ```
        """
        return self._outputs.nest(self._run(self._inputs.flatten(inputs, with_time=True)))

    def _run(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        if self._refusal is None or not self._parts:
            return self._whole.run(arrays)
        arrays = checked_arrays(self._inputs.items, arrays, None, with_time=True)
        index = [getattr(one, "first_part", None) for one in self._feeds].index(0)
        stepper, tokens = predictors.stepper_of(self, index, arrays), arrays[index]
        return [np.stack([stepper.read(tokens[:, [t]]) for t in range(tokens.shape[1])], axis=1)]

    def stream(self, batch_size: int = 1) -> "Stream":
        """Makes a stream, which takes a sequence frame by frame and keeps its states.

        Args:
            batch_size: How many sequences it follows side by side.

        Returns:
            A new stream, whose states are its own and start as zeros.

        Raises:
            ValueError: If a layer needs the whole sequence, which the message names, or if
                `batch_size` is below 1.

        Example:
            ```python
            import keras
            import numpy as np

            import keras_rnn

            model = keras.Sequential([keras.Input((None, 3)), keras_rnn.GRU(8)])
            stereo = keras_rnn.freeze(model).stream(batch_size=2)
            assert stereo(np.ones((2, 3))).shape == (2, 8)
            ```
        """
        if operator.index(batch_size) < 1:
            raise ValueError(f"`batch_size` must be at least 1. Received: {batch_size}")
        return Stream(self, operator.index(batch_size))

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Writes a `.krnn` file, for `keras_rnn.load_frozen` or the C library on any processor.

        Args:
            path: Where to write it. The file appears whole or not at all.
            overwrite: Replaces a file that is there.

        Raises:
            ValueError: If `path` has the suffix of another format, such as `.onnx`.
            TypeError: If an entry of `metadata` would not come back from JSON as it is.
            FileExistsError: If `path` exists, and `overwrite` is not set.
            OSError: If the folder is missing, or the file cannot be written.

        Example:
            ```python
            import keras

            import keras_rnn

            model = keras.Sequential([keras.Input((None, 3)), keras_rnn.GRU(8)])
            keras_rnn.freeze(model).save("model.krnn", overwrite=True)
            ```
        """
        if (suffix := Path(path).suffix.lower()) in (".onnx", ".tflite", ".keras", ".h5"):
            raise ValueError(
                f"A frozen model is saved as a .krnn file, not as {suffix}. For ONNX or LiteRT, "
                "call keras_rnn.export(model, path) on the Keras model."
            )
        files.require_writable(Path(path), overwrite)
        files.write(Path(path), self._content())

    def __reduce__(self) -> tuple[Any, ...]:
        return from_content, (self._content(),)

    def _content(self) -> bytes:
        """Returns the content of the file, with the metadata as it is now."""
        metadata = dict(self.metadata)
        for key, value in metadata.items():
            if not _survives_json({key: value}):
                raise TypeError(
                    f"Cannot save frozen.metadata[{key!r}], of type {type(value).__name__}. Keys "
                    "must be texts, and values texts, finite Python numbers, or lists and dicts "
                    "of those. Convert it, as with str(value) or value.tolist()."
                )
        description = self._description | {"metadata": metadata}
        return file.with_description(self._native.content(self._handle), description)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{p.name} {(None, *[None] * p.has_time, *p.shape)}" for p in ports.items)
            for ports in (self._inputs, self._outputs)
        )
        return f"<Frozen {inputs} -> {outputs}>"


class Stream(_NativeStream):
    """Runs a frozen model on a sequence as it arrives. `Frozen.stream` makes one.

    `stream(frame)` takes the next frame (time step), `(batch_size, features)`, and returns that
    frame's output. Several inputs and outputs are nested as the model's are, without those that
    are its states. An input without a time axis is passed with every frame.

    `copy.copy(stream)` gives a stream that goes on from the same point. Only one thread at a time
    may use a stream.

    Raises:
        ValueError: If a frame has the wrong shape, or a token is outside the vocabulary. The stream
            is then as it was, unless the model itself computed that token: then reset it.

    Example:
        ```python
        import keras
        import numpy as np

        import keras_rnn

        gru = keras_rnn.GRU(8, return_sequences=True)
        model = keras.Sequential([keras.Input((None, 3)), gru])
        stream = keras_rnn.freeze(model).stream()
        x = np.random.rand(1, 20, 3)
        for t in range(20):
            y = stream(x[:, t])
        assert np.allclose(y, model(x)[:, -1], atol=1e-5)
        ```
    """

    def __init__(self, frozen: Frozen, batch_size: int) -> None:
        self._frozen, self._batch_size = frozen, batch_size
        self._inputs, self._outputs = frozen._of_streams
        self._open(frozen._handle, batch_size, self._inputs.is_flat, self._outputs.is_flat)

    if TYPE_CHECKING:  # At run time it is inherited, since Python code would double its cost.

        def __call__(self, frame: Any, /) -> Any: ...

    def run(self, frames: Any) -> Any:
        """Takes several frames at once.

        Args:
            frames: The next frames, `(batch_size, count, features)`. The count may change from call
                to call. With strides along time, it must be a multiple of the total stride.

        Returns:
            The outputs for these frames. One without a time axis is that of the sequence so far.

        Raises:
            ValueError: If the shape or the count does not fit, or a token is outside the
                vocabulary.

        Example:
            ```python
            import keras
            import numpy as np

            import keras_rnn

            gru = keras_rnn.GRU(8, return_sequences=True)
            model = keras.Sequential([keras.Input((None, 3)), gru])
            stream = keras_rnn.freeze(model).stream()
            assert stream.run(np.ones((1, 16, 3))).shape == (1, 16, 8)
            ```
        """
        return self._run(frames)

    def reset(self) -> None:
        """Sets the states to zeros, which stand for the start of a sequence.

        Example:
            ```python
            import keras
            import numpy as np

            import keras_rnn

            model = keras.Sequential([keras.Input((None, 3)), keras_rnn.GRU(8)])
            stream = keras_rnn.freeze(model).stream()
            stream(np.ones((1, 3)))
            stream.reset()
            assert not stream.states[0].any()
            ```
        """
        self._reset()

    @property
    def delay(self) -> int:
        """Returns the number of input frames by which the outputs lag.

        It is 0 unless a layer looks ahead, as a "valid" or "same" convolution does. For so many
        frames the outputs are zeros, and then comes the model's first.
        """
        return self._frozen._delay

    @property
    def states(self) -> list[np.ndarray]:
        """Returns copies of the states, in the order and shapes of `keras_rnn.streaming`.

        Assign a list of arrays to change them.

        Raises:
            ValueError: If the arrays that are assigned have another number or other shapes.
        """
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
        """Lets `copy.copy` fork a stream."""
        return Stream, (self._frozen, self._batch_size), (None, {"states": self.states})

    def _prepared(self, given: Any, is_block: int) -> tuple[np.ndarray, ...]:
        """The C++ base class calls this for any input that it cannot take as it is."""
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
