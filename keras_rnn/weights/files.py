"""Reads a file of any format; writes one only once a draft of it has given the same outputs."""

import contextlib
import errno
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_rnn.files import DamagedFile, raise_if_of_the_machine, replacing, require_writable
from keras_rnn.weights import catalog, guards, keras_catalog, registry, torch
from keras_rnn.weights.catalog import Catalog, Hints
from keras_rnn.weights.core import SIZES, Array, RNNWeights, attributes
from keras_rnn.weights.registry import Holds, WeightFormat, WriteTarget

# Every weight has acted by the third step, and a longer run only lets rounding errors grow.
_BATCH, _STEPS = 4, 5


class WriteReport(NamedTuple):
    differences: dict[str, float]  # Each check that ran has its largest difference in the outputs.
    unrecorded: dict[str, Any]  # The file's reader has to be told these.


class WeightFile(NamedTuple):
    format: WeightFormat
    path: Path

    @classmethod
    def identify(cls, path: Path, hints: Hints) -> "WeightFile":
        with explained("a weight file", path):
            return cls(*registry.detect(path, hints))

    def contents(self, resources: ExitStack, **options: Any) -> Any:
        """Returns what the format's reader gives. `resources` gets what must stay open for it."""
        paths = guards.shards(self.path) if self.format.is_sharded else [self.path]
        return self.format.read(resources, *paths, **options)

    def read(
        self, name: str | Sequence[str] | None, hints: Hints, may_guess: bool = False
    ) -> tuple[RNNWeights, list[str]]:
        """Returns the layer, and the names of the tensors that are no part of it."""
        with self._open() as layers:
            w = catalog.read(layers, name, hints)
            return w if may_guess else catalog.answered(w), list(layers.unread.values())

    def read_each(self, hints: Hints, may_guess: bool) -> dict[str, RNNWeights | ValueError]:
        """Returns each layer, or the error that says why it cannot be read."""
        results: dict[str, RNNWeights | ValueError] = {}
        with self._open() as layers:
            catalog.require_layers(layers)
            for name, reader in layers.items():
                try:
                    with explained(self.format.title):
                        w = reader(hints)
                        results[name] = w if may_guess else catalog.answered(w)
                except ValueError as error:
                    results[name] = error
        return results

    @contextlib.contextmanager
    def _open(self) -> Iterator[Catalog]:
        with explained(self.format.title, self.path), ExitStack() as resources:
            contents, holds = self.contents(resources), self.format.holds
            if holds is Holds.STATE_DICT:
                contents = torch.find_layers(contents)
            yield keras_catalog.catalog_of(contents) if holds >= Holds.KERAS_WEIGHTS else contents


def load(
    path: str | os.PathLike[str],
    name: str | Sequence[str] | None = None,
    *,
    activation: str | None = None,
    recurrent_activation: str | None = None,
    reset_after: bool | None = None,
    reverse: bool | None = None,
    merge_mode: str | None = None,
    cell: str | None = None,
    input_size: int | None = None,
    hidden_size: int | None = None,
    num_layers: int | None = None,
    bidirectional: bool | None = None,
    dtype: Any = None,
) -> RNNWeights:
    """Reads a recurrent layer, (B, T, F) -> (B, T, D * H), from a file. Its content tells how.

    The keywords are hints, named like the attributes of `RNNWeights`, for what the file does not
    record. Where several values are common, as for a simple RNN's activation, the hint is needed.
    Otherwise the writer's default is taken, and named in a warning. A hint that the file
    contradicts is refused. Only `reverse` overrules the file. No code in a file is run.

    Args:
        path: A Keras, PyTorch, safetensors, ONNX or numpy file, a state_dict in JSON, or a raw
            cuDNN buffer. For a TensorFlow checkpoint or SavedModel, its folder, its prefix or any
            of its files.
        name: The layer's, as `keras-rnn inspect` lists it; needed where there are several. A list
            of names gives those layers as one stack.
        activation: That of the candidate, such as "tanh" or "relu".
        recurrent_activation: That of the gates, such as "sigmoid".
        reset_after: Whether a GRU's reset gate follows the recurrent product.
        reverse: Whether a single direction reads the last step first, as with `go_backwards`.
        merge_mode: That of a Keras `Bidirectional`: "concat", "sum", "mul", "ave" or "none".
            Unless it concatenates, load the directions as "name/forward" and "name/backward".
        cell: "gru", "lstm" or "rnn". A cuDNN buffer needs it. For a layer that may do more than
            the stock one, it says that you want the plain cell alone.
        input_size: F. A cuDNN buffer needs it.
        hidden_size: H. A cuDNN buffer needs it.
        num_layers: Of a cuDNN buffer; 1 if left out.
        bidirectional: Whether a cuDNN buffer has two directions.
        dtype: Of a raw cuDNN buffer; float32 if left out.

    Returns:
        The layer's weights and equations.

    Raises:
        ValueError: If the file is damaged or of another format, `name` picks no single layer, the
            layer is no plain GRU, LSTM or simple RNN, or a hint is missing or wrong.
        FileNotFoundError: If there is no such file.
        ImportError: If the format needs a package that is not installed.

    Example:
        ```python
        import keras

        from keras_rnn import weights

        layers = [keras.layers.GRU(4, name="encoder"), keras.layers.Dense(1)]
        keras.Sequential([keras.Input((None, 3)), *layers]).save("model.keras")
        w = weights.load("model.keras", "encoder")
        assert (w.cell, w.input_size, w.hidden_size) == ("gru", 3, 4)
        ```
    """
    hints = Hints.among(locals())
    w, _ = WeightFile.identify(Path(path), hints).read(name, hints)
    if w.assumed:
        warnings.warn(catalog.assumptions(w.assumed, str(path)), stacklevel=2)
    return w


def load_all(path: str | os.PathLike[str], **hints: Any) -> dict[str, RNNWeights]:
    """Reads every recurrent layer in a file, each (B, T, F) -> (B, T, D * H).

    A layer that cannot be read, or that needs a hint, is left out with a warning, unless all are.

    Args:
        path: Anything that `load` takes.
        **hints: Those of `load`, each for the layers that leave it open.

    Returns:
        The layers by name.

    Raises:
        ValueError: If the file is damaged or of another format, or no layer in it can be read.
        FileNotFoundError: If there is no such file.
        ImportError: If the format needs a package that is not installed.

    Example:
        ```python
        import keras

        from keras_rnn import weights

        first = keras.layers.GRU(4, return_sequences=True, name="first")
        second = keras.layers.LSTM(2, name="second")
        keras.Sequential([keras.Input((None, 3)), first, second]).save("model.keras")
        layers = weights.load_all("model.keras")
        assert (layers["first"].cell, layers["second"].cell) == ("gru", "lstm")
        ```
    """
    told = Hints(**hints)
    results = WeightFile.identify(Path(path), told).read_each(told, may_guess=False)
    layers = {name: w for name, w in results.items() if isinstance(w, RNNWeights)}
    for name, result in results.items():
        source = f"layer {name!r} of {path}"
        if isinstance(result, ValueError) and not layers:
            raise ValueError(f"{path}: {result}") from result
        if isinstance(result, ValueError):
            warnings.warn(f"Left out {source}: {result}", stacklevel=2)
        elif result.assumed:
            warnings.warn(catalog.assumptions(result.assumed, source), stacklevel=2)
    return layers


def save(
    w: RNNWeights,
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a model (B, T, F) -> (B, T, D * H) with these weights.

    The file appears only after it has been read back and has given the outputs of `w`.

    Args:
        w: The weights.
        path: The file to write.
        format: "cudnn" (.npy), "cudnn-raw" (.bin), "canonical" (.npz), "keras" (.keras),
            "keras-weights" (.weights.h5), "keras2-cudnn" (.h5), "torch" (.pt), "safetensors" or
            "onnx". If left out, the suffix tells.
        overwrite: Whether to replace a file that exists.

    Raises:
        ValueError: If the format is unknown, or cannot express the equations of `w`.
        TypeError: If `w` is no `RNNWeights`.
        OSError: If the file exists or cannot be written. An old one stays as it was.
        ImportError: If the format needs a package that is not installed.

    Example:
        ```python
        import numpy as np

        from keras_rnn import weights

        w = weights.from_cudnn(np.linspace(-1, 1, 42, dtype="float32"), "gru", 3, 2)
        weights.save(w, "gru.npz")
        assert weights.load("gru.npz").hidden_size == 2
        ```
    """
    if not isinstance(w, RNNWeights):
        raise TypeError(
            "Expected RNNWeights, from `load` or a `from_` function, and then the path. Received: "
            f"{type(w).__name__}"
        )
    path = Path(path)
    target = registry.choose_target(path, format)
    check_destination(path, overwrite)
    write_checked(w, path, target._replace(runtime=None))


def check_destination(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "It is a folder; name a file", str(path))
    if path.exists() and not path.is_file():
        raise FileExistsError(errno.EEXIST, "It is a device or a pipe; name a file", str(path))
    require_writable(path, overwrite)


def write_checked(w: RNNWeights, path: Path, target: WriteTarget) -> WriteReport:
    x = np.random.default_rng(0).standard_normal((_BATCH, _STEPS, w.input_size), np.float32)
    adapted = target.adapt(w)
    with replacing(path, target.suffixes[0]) as draft:  # Keras insists on its suffixes.
        target.write(adapted, draft)
        back, unrecorded = _read_back(adapted, WeightFile(target.format, draft))
        outputs = {"read back": back.run(x.astype(np.float64))}
        if target.runtime and target.runtime.is_installed:
            outputs[target.runtime.title] = target.runtime.run(draft, adapted, x)
        differences = _compare(w, x, outputs)
    return WriteReport(differences, unrecorded)


def _read_back(w: RNNWeights, draft: WeightFile) -> tuple[RNNWeights, dict[str, Any]]:
    hints = attributes(w, (*SIZES, "dtype") if draft.format is registry.RAW else SIZES)
    back, _ = draft.read(None, Hints(**hints), may_guess=True)
    facts = attributes(w, [name for name in back.assumed if name != "merge_mode"])
    unrecorded = {name: fact for name, fact in facts.items() if fact != back.assumed[name]}
    if unrecorded:
        back, _ = draft.read(None, Hints(**hints | unrecorded), may_guess=True)
    return back, unrecorded


def _compare(w: RNNWeights, x: Array, outputs: dict[str, Array]) -> dict[str, float]:
    x = x.astype(np.float64)
    expected = w.run(x)
    # Large weights magnify rounding, so allow for how far rounding the inputs moves the outputs.
    random, epsilon = np.random.default_rng(1), np.finfo(np.float32).eps
    shape = 2, w.num_layers * (1 + w.bidirectional), len(x), w.hidden_size
    h, c = random.normal(0, epsilon, shape)
    rounded = x + random.normal(0, epsilon, x.shape)
    moved = w.run(rounded, (h, c) if w.cell == "lstm" else h) - expected
    limit = 2e-5 * max(1, np.abs(expected).max()) + 20 * np.abs(moved).max()
    differences = {check: float(np.abs(y - expected).max()) for check, y in outputs.items()}
    for check, difference in differences.items():
        if not difference <= limit:
            raise ValueError(
                f"Nothing was written: the outputs of the new file ({check}) differ from the "
                f"source's by {difference:.1e}, and rounding explains at most {limit:.1e}. Please "
                "report this as a bug."
            )
    return differences


@contextlib.contextmanager
def explained(title: str, path: Path | None = None) -> Iterator[None]:
    """Names the file. Each library reports a damaged one with exceptions of its own, at length."""
    named = f"{path}: " if path else ""
    try:
        yield
    except (ImportError, MemoryError, FileNotFoundError, PermissionError, Warning):
        raise
    except RecursionError:
        raise ValueError(f"{named}It is nested too deeply, and is probably damaged.") from None
    except Exception as error:
        raise_if_of_the_machine(error)
        is_ours = isinstance(error, ValueError) and type(error).__module__.startswith("keras_rnn.")
        if type(error) is DamagedFile or not (is_ours or type(error) is ValueError):
            cause = str(error) if type(error) is DamagedFile else f"{type(error).__name__}: {error}"
            raise ValueError(
                f"{named}It cannot be read as {title}, and is probably truncated or damaged: copy "
                f"or download it again. ({cause.splitlines()[0][:200]})"
            ) from error
        if path:
            raise ValueError(f"{named}{error}") from error
        raise
