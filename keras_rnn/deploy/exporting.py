"""Writes a model for another runtime, and keeps the file only if it gives the model's results."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.deploy import checking, endpoints, targets
from keras_rnn.deploy.graph import require_built_model
from keras_rnn.deploy.litert_file import Calibration
from keras_rnn.deploy.precision import HALF, in_float32
from keras_rnn.deploy.source import Source
from keras_rnn.deploy.stepping import Schedule, Step
from keras_rnn.deploy.tracing import Endpoint
from keras_rnn.quiet import quietly

_LOOPS = {"While", "StatelessWhile"}
_ASSIGNMENTS = {"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"}


def export(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    streaming: bool = False,
    quantize: str | None = None,
    sample_data: Any = None,
    overwrite: bool = False,
) -> float:
    """Writes `model` as ONNX (`.onnx`), LiteRT (`.tflite`) or a SavedModel (no extension).

    The file is run in its runtime and compared with the model, and is kept only if they agree.
    It takes the model's inputs and then `state_0`, `state_1`, ..., one for each stored state, and
    returns the model's outputs and then `next_state_0`, `next_state_1`, ...

    Args:
        streaming: Write `keras_rnn.streaming(model)`, which takes one frame (B, F) at a time
            instead of sequences (B, T, F).
        quantize: "int8" for a streaming LiteRT file that computes in 8 bits. Its inputs and
            outputs stay float32.
        sample_data: Typical sequences (B, T, F), as the model takes them, to check the file on
            instead of random ones. Needed for int8. It also tells what a subclassed model takes.
        overwrite: Replace an earlier export.

    Returns:
        The largest difference between an output of the file and of the model, in that check.
    """
    return export_with_metadata(
        model,
        path,
        {},
        streaming=streaming,
        quantize=quantize,
        sample_data=sample_data,
        overwrite=overwrite,
    )


def export_with_metadata(
    model: keras.Model,
    path: str | os.PathLike[str],
    metadata: Mapping[str, str],
    *,
    streaming: bool = False,
    quantize: str | None = None,
    sample_data: Any = None,
    overwrite: bool = False,
) -> float:
    """`export`, with texts stored in the file.

    They go into ONNX's `metadata_props`, LiteRT's `metadata` table (as UTF-8), or a SavedModel's
    `assets.extra/metadata.json`.
    """
    path = Path(path)
    format_ = targets.format_of(path)
    _check_request(model, format_, streaming, quantize, sample_data)
    targets.require_writable(path, format_, overwrite)
    targets.require_packages(format_)

    # Neither ONNX Runtime's recurrent nodes nor LiteRT compute in float64.
    dtypes = HALF if format_ is targets.SAVED_MODEL else (*HALF, "float64")
    with quietly():
        model = in_float32(model, dtypes)
        step = Step(model) if streaming else None
        source = Source(model, sample_data)
        if step is None:
            endpoint = endpoints.for_sequences(source, frees_length=format_ is not targets.LITERT)
        else:
            endpoint = endpoints.for_frames(step.as_model())
        operations = endpoint.operations()
    _check_operations(model, operations, quantize)
    if format_ is targets.LITERT and operations & _LOOPS:  # or the loop needs Flex operations
        endpoint = endpoints.with_batch_size(endpoint, 1 if streaming else source.batch or 1)
    options = {"int8": _calibration(source, step.schedule, endpoint)} if step and quantize else {}

    with targets.replacing(path, format_) as partial:
        try:
            with quietly():
                format_.module.write(endpoint, partial, metadata, **options)
                run = format_.module.load(endpoint, partial)
                if step is None:
                    comparisons = list(checking.compare_sequences(source, endpoint, run))
                else:
                    comparisons = list(
                        checking.compare_frames(source, step.schedule, endpoint, run)
                    )
        except OSError:
            raise
        except Exception as error:  # each converter and runtime has classes of its own
            raise ValueError(
                f"Model '{model.name}' did not convert to a {format_.name} file that runs, so "
                "nothing was written. Replace the layer behind the operation named below, or "
                f"choose another format.\n{_summary(error)}"
            ) from error
        checking.judge(comparisons, format_.name, is_int8=quantize is not None)
    return max(comparison.largest_error for comparison in comparisons)


def _check_request(
    model: keras.Model, format_: targets.Format, streaming: bool, quantize: Any, sample_data: Any
) -> None:
    require_built_model(model)
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError(
            f"Exporting needs the tensorflow backend, not {keras.backend.backend()}. Save the "
            "model, and load it with KERAS_BACKEND=tensorflow."
        )
    for weight in model.weights:
        if not np.isfinite(np.asarray(weight, "float64")).all():
            raise ValueError(
                f"Weight '{weight.path}' holds NaN or infinity: training had diverged."
            )
    if quantize is None:
        return
    if quantize != "int8":
        raise ValueError(f"`quantize` must be None or 'int8'. Received: {quantize!r}")
    if format_ is not targets.LITERT or not streaming:
        raise ValueError(
            "quantize='int8' is for streaming LiteRT files. Pass the model that takes whole "
            "sequences, a path that ends in .tflite, and streaming=True."
        )
    if sample_data is None:
        raise ValueError(
            "quantize='int8' needs `sample_data`: typical sequences, from which it finds the "
            "range of each value."
        )


def _check_operations(model: keras.Model, operations: set[str], quantize: str | None) -> None:
    if operations & _ASSIGNMENTS:
        raise ValueError(
            f"Model '{model.name}' changes a variable when it is called, which a file would "
            "forget. Make that state an input and an output, and call no layer with training=True."
        )
    if quantize and operations & _LOOPS:  # the calibration would crash the process
        raise ValueError(
            f"Model '{model.name}' runs a loop within each frame, which int8 cannot calibrate. "
            "Pass unroll=True to the recurrent layers inside TimeDistributed."
        )


def _calibration(source: Source, schedule: Schedule, endpoint: Endpoint) -> Calibration:
    """The sample's frames, each with the states that it really meets."""

    def frames() -> Iterator[dict[str, np.ndarray]]:
        rows, steps = source.sample_size
        run = tf.function(endpoint.run, input_signature=[endpoint.inputs], autograph=False)
        for inputs, _ in checking.step_through(
            schedule, endpoint, run, source.probe(rows, steps), steps
        ):
            yield dict(zip(endpoint.input_names, inputs, strict=True))

    return frames


def _summary(error: Exception) -> str:
    """Converters bury the cause under pages of stack."""
    lines = [line.strip() for line in str(error).splitlines()]
    causes = [line for line in lines if line.startswith("TF Select ops")] or lines[:3]
    return " ".join(causes)[:600]
