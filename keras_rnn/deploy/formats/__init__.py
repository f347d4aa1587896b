"""Writes a model for another runtime, and keeps the file only if it gives the model's results.

This module loads whenever Keras does. Those beside it load for an export, and all but
`reference.py` and `comparison.py` need TensorFlow.
"""

import importlib
import numbers
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import keras

from keras_rnn import files, quiet
from keras_rnn.backends import internals
from keras_rnn.deploy.requirements import require_exportable
from keras_rnn.deploy.stream.model import StreamingLayer
from keras_rnn.extras import require
from keras_rnn.layers.copying import HALF, in_float32


class FileFormat(NamedTuple):
    """A format's `function` takes an endpoint, a path and metadata, and returns a `Runner`."""

    name: str
    module: str  # It lies beside this module.
    function: str
    packages: tuple[str, ...]


ONNX = FileFormat("ONNX", "onnx", "write", ("tf2onnx", "onnxruntime"))
LITERT = FileFormat("LiteRT", "tensorflow", "write_litert", ("ai-edge-litert",))
SAVED_MODEL = FileFormat("SavedModel", "tensorflow", "write_saved_model", ())
FROZEN = FileFormat("frozen", "", "", ())  # `freeze` makes it, and no converter.
SOURCE = FileFormat("source", "", "", ())  # It is written from the frozen model's stages.
_BY_SUFFIX = {".krnn": FROZEN, ".onnx": ONNX, ".tflite": LITERT, "": SAVED_MODEL}
_BY_SUFFIX |= dict.fromkeys((".c", ".mjs", ".js"), SOURCE)


def export(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    streaming: bool = False,
    chunk: int | None = None,
    quantize: str | None = None,
    sample_data: Any = None,
    overwrite: bool = False,
    allow_restarts: bool = False,
    int8_tolerance: float = 0.1,
    metadata: Mapping[str, str] | None = None,
) -> float:
    """Exports a model to ONNX, LiteRT, a SavedModel, a `.krnn` file, C source or a web module.

    The file is run in its runtime and compared with the model, and is kept only if they agree.

    An ONNX, LiteRT or SavedModel file keeps no state of its own. It takes the model's inputs and
    then `state_0`, `state_1`, ..., and returns the model's outputs and then `next_state_0`,
    `next_state_1`, ... Without `streaming` these are the states of the stateful layers, and the
    model is refused if another layer that looks across time would start afresh with each call.

    A `.krnn` file is that of `keras_rnn.freeze(model).save(path)`. It takes whole sequences, frames
    and chunks alike, so there `streaming` and `chunk` only check that it can stream.

    A `.c` file comes with its header, and a `.mjs` or `.js` module with TypeScript declarations.
    Both take what `freeze` takes. Without `streaming`, the model's `Input` must have a length.

    Args:
        model: A built Keras model, with `keras_rnn` layers or Keras's own.
        path: Its extension chooses the format: `.onnx`, `.tflite`, `.krnn`, `.c`, `.mjs`, `.js`, or
            none for a SavedModel folder.
        streaming: Exports `keras_rnn.streaming(model)`, which takes one frame, `(batch, features)`,
            instead of whole sequences.
        chunk: With `streaming`, takes so many frames in each call, as `(batch, chunk, features)`.
        quantize: `"int8"` for a streaming LiteRT file that computes in 8 bits. Its inputs and
            outputs stay float32.
        sample_data: Typical sequences, as the model takes them, to check the file on instead of
            random ones. `"int8"` needs them, and so does a model that takes strings, or a
            subclassed one that takes anything but one float32 array.
        overwrite: Replaces an earlier export.
        allow_restarts: Without `streaming`, accepts a stateful model in which other layers, such
            as a causal convolution, start afresh with each call, as they do in Keras.
        int8_tolerance: The largest root mean square error of an int8 file on `sample_data`, as a
            part of the output's.
        metadata: Texts to store in the file, by name. They go into ONNX's `metadata_props`,
            LiteRT's metadata, a SavedModel's `assets.extra/metadata.json`, `Frozen.metadata`, the C
            function `name_metadata`, or a module's `model.metadata`.

    Returns:
        The largest difference between an output of the file and of the model, in that check.

    Raises:
        TypeError: If `model` is not a `keras.Model`, or `metadata` holds anything but strings.
        ValueError: If the model does not convert or stream, or the file's results differ, with the
            layer at fault; if the extension is unknown; or if the arguments do not go together.
        FileExistsError: If `path` exists, and `overwrite` is not set or it is not an export.
        OSError: If the file cannot be written. An earlier export stays as it was.
        ImportError: If ONNX lacks `tf2onnx` or `onnxruntime`, LiteRT lacks `ai-edge-litert`, or a
            web module lacks `ziglang`.
        RuntimeError: If Keras's backend is not TensorFlow, for ONNX, LiteRT or a SavedModel; or if
            a C compiler fails.

    Example:
        ```python
        import keras
        import numpy as np
        import onnxruntime

        import keras_rnn

        gru = keras_rnn.GRU(8, return_sequences=True)
        model = keras.Sequential([keras.Input((None, 3)), gru])
        keras_rnn.export(model, "model.onnx", streaming=True)

        session = onnxruntime.InferenceSession("model.onnx")
        frame, state = np.ones((1, 3), "float32"), np.zeros((1, 8), "float32")
        y, state = session.run(None, {"input": frame, "state_0": state})
        ```
    """
    path = Path(path)
    if (format_ := _BY_SUFFIX.get(path.suffix.lower())) is None:
        raise ValueError(
            "The path must end in .krnn (a frozen model), .onnx (ONNX), .tflite (LiteRT), .c (C "
            "source), .mjs or .js (a web module), or have no extension (a SavedModel folder). "
            f"Received: {path}"
        )
    if chunk is not None and not streaming:
        raise ValueError(
            f"chunk={chunk!r} is for streaming files. Pass streaming=True too, or leave `chunk` "
            "out for a file that takes whole sequences."
        )
    if not (isinstance(int8_tolerance, numbers.Real) and int8_tolerance > 0):
        raise ValueError(
            f"`int8_tolerance` must be a positive number. Received: {int8_tolerance!r}"
        )
    metadata = dict(metadata or {})
    if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
        raise TypeError(f"`metadata` must map strings to strings. Received: {metadata!r}")
    _check_request(model, format_, streaming, quantize, sample_data)
    _require_writable(path, format_, overwrite)
    if streaming and (format_ is FROZEN or (format_ is SOURCE and chunk is not None)):
        StreamingLayer(model, chunk)  # It refuses a model that cannot stream in such chunks.
    if format_ is SOURCE:
        from keras_rnn.deploy.source import export_source

        return export_source(
            model,
            path,
            streaming=streaming,
            chunk=chunk,
            sample_data=sample_data,
            overwrite=overwrite,
            metadata=metadata,
        )
    if format_ is FROZEN:
        from keras_rnn.deploy.frozen.freezing import freeze_and_check

        checked = freeze_and_check(model, sample_data)
        checked.frozen.metadata = metadata
        if streaming:
            checked.frozen.stream()
        checked.frozen.save(path, overwrite)
        return checked.difference
    with quiet.without_logs():
        write = _writer(format_)
        from keras_rnn.deploy.formats import chunks, tracing, verify
        from keras_rnn.deploy.formats.reference import Reference

        # Neither ONNX Runtime's recurrent nodes nor LiteRT compute in float64.
        exact = in_float32(model, HALF)
        model = exact if format_ is SAVED_MODEL else in_float32(exact, ["float64"])
        by_frame = StreamingLayer(model, chunk) if streaming else None
        plan = by_frame.plan if by_frame else None
        reference = Reference(model, sample_data, plan.chunk if plan else None)
        if plan:
            verify.require_checkable(reference, plan)
        endpoint = tracing.endpoint_of(
            reference, by_frame, for_litert=format_ is LITERT, unrolls=bool(quantize)
        )
        endpoint.check_operations(model.name, is_int8=bool(quantize))
        if model is not exact:
            verify.require_float32_suffices(Reference(exact, sample_data), reference, format_.name)
        if not (streaming or allow_restarts):
            chunks.require_chunks_add_up(reference)
        options = {"int8": verify.calibration(reference, plan, endpoint)} if quantize else {}

        def blame() -> str:
            whole = tracing.endpoint_of(reference, None, for_litert=format_ is LITERT)
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                trial = Path(folder, f"trial{path.suffix}")
                return verify.blame(reference, whole, lambda part: write(part, trial, {}))

        with files.replacing(path) as partial:
            try:
                run = write(endpoint, partial, metadata, **options)
                comparisons = list(
                    verify.compare_frames(reference, plan, endpoint, run)
                    if plan
                    else verify.compare_sequences(reference, endpoint, run)
                )
            except (OSError, internals.UnsupportedRelease):
                raise
            except Exception as error:  # Each converter and runtime has classes of its own.
                raise ValueError(
                    f"Model '{model.name}' did not convert to a file that {format_.name} runs, so "
                    f"nothing was written. {blame()}\n{_summary(error)}"
                ) from error
            verify.judge(comparisons, format_.name, blame, int8_tolerance if quantize else None)
            _require_writable(path, format_, overwrite)  # The conversion took a while.
    return max(comparison.largest_error for comparison in comparisons)


def _check_request(
    model: keras.Model, format_: FileFormat, streaming: bool, quantize: Any, sample_data: Any
) -> None:
    require_exportable(model, "Exporting", is_frozen=format_ in (FROZEN, SOURCE))
    if quantize is None:
        return
    if quantize != "int8":
        raise ValueError(f"`quantize` must be None or 'int8'. Received: {quantize!r}")
    if format_ is not LITERT or not streaming:
        raise ValueError(
            "quantize='int8' is for streaming LiteRT files. Pass the model that takes whole "
            "sequences, a path that ends in .tflite, and streaming=True."
        )
    if sample_data is None:
        raise ValueError(
            "quantize='int8' needs `sample_data`: typical sequences, from which it finds the "
            "range of each value."
        )


def _writer(format_: FileFormat) -> Any:
    purpose = f"Exporting to {format_.name}"
    for package in format_.packages:
        require(package.replace("-", "_"), purpose, install=" ".join(format_.packages))
    return getattr(importlib.import_module(f"{__name__}.{format_.module}"), format_.function)


def _require_writable(path: Path, format_: FileFormat, overwrite: bool) -> None:
    if format_ is SAVED_MODEL and path.is_dir() and not any(path.iterdir()):
        return
    is_export = (path / "saved_model.pb" if format_ is SAVED_MODEL else path).is_file()
    if path.exists() and not is_export:
        raise FileExistsError(
            f"{path} exists, and is no {format_.name} export. Choose another path."
        )
    files.require_writable(path, overwrite)


def _summary(error: Exception) -> str:
    """Returns the cause of an error, which converters bury under pages of stack."""
    lines = [line.strip() for line in str(error).splitlines()]
    causes = [line for line in lines if line.startswith("TF Select ops")] or lines[:3]
    return " ".join(causes)[:600]
