"""Exports a frozen model as C source, or as an ES module that holds that C as WebAssembly."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_rnn import files, quiet
from keras_rnn.deploy.formats.reference import frames_at
from keras_rnn.deploy.frozen.freezing import Checked, comparison, freeze_and_check
from keras_rnn.deploy.source import programs, web
from keras_rnn.deploy.source.interface import Source
from keras_rnn.extras import require

_COMPANIONS = {".c": ".h", ".mjs": ".d.mts", ".js": ".d.ts"}


@quiet.without_logs()
def export_source(
    model: keras.Model,
    path: Path,
    *,
    streaming: bool,
    chunk: int | None,
    sample_data: Any,
    overwrite: bool,
    metadata: Mapping[str, str],
) -> float:
    """Writes the file and its header or declarations, and returns its largest difference."""
    is_c, companion = (
        path.suffix.lower() == ".c",
        path.with_suffix(_COMPANIONS[path.suffix.lower()]),
    )
    files.require_writable(companion, overwrite)
    if companion.is_dir():
        raise FileExistsError(f"{companion} exists, and is a folder. Choose another path.")
    if not is_c:
        require("ziglang", "Exporting to WebAssembly", install='"ziglang>=0.16,<0.18"')
    checked = freeze_and_check(model, sample_data)
    source = _source_of(checked, path.stem if is_c else "model", streaming, chunk, is_c)
    header = source.header(metadata if is_c else {})
    alone = source.code(header, {})
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder, module = Path(name), ""
        if not is_c:
            delay = checked.plan.delay if checked.plan and streaming else 0
            details = {"metadata": metadata, "delay": delay}
            details["predicts"] = not streaming or _streams_as_whole(checked)
            module = web.module_of(source, alone, details, programs.zig() or [], folder)
        difference = _difference(checked, source, alone, module, folder)
    if is_c:
        # A name that would need quoting stays out of the code, which then repeats the header.
        is_plain = re.fullmatch(r"[\w.+-]+", companion.name, re.ASCII)
        texts = (
            source.code(f'#include "{companion.name}"' if is_plain else header, metadata),
            header,
        )
    else:
        texts = module, web.declarations_of(source)
    with contextlib.ExitStack() as both:
        for target, text in zip((path, companion), texts, strict=True):
            files.require_writable(target, overwrite)  # The check took a while.
            both.enter_context(files.replacing(target)).write_bytes(text.encode("ascii"))
    return difference


def _streams_as_whole(checked: Checked) -> bool:
    """Returns whether a new stream gives just what the model gives."""
    if (plan := checked.plan) is None:
        return False
    has_same_ends = (plan.inputs, plan.outputs) == (plan.graph.inputs, plan.graph.outputs)
    return has_same_ends and plan.is_causal and not (plan.delay or plan.remainder)


def _source_of(
    checked: Checked, name: str, streaming: bool, chunk: int | None, has_int64: bool
) -> Source:
    plan, graph, dtype = checked.plan, checked.reference.graph, checked.dtype
    if streaming:
        checked.frozen.stream()  # It refuses a model that cannot stream.
    elif loose := [x for x in graph.inputs if None in x.shape[1:]]:
        shape = str(tuple(loose[0].shape[1:])).replace("None", "length")
        raise ValueError(
            "C code and web modules have fixed sizes, and this model's Input has no length. "
            f"{'Pass streaming=True, or give' if checked.stream else 'Give'} it one: "
            f'x = keras.Input({shape}, dtype="{loose[0].dtype}"); model = keras.Model(x, model(x)).'
        )
    length = checked.reference.length or 0
    in_steps = plan and _streams_as_whole(checked) and length % plan.period == 0
    if plan and checked.stream and (streaming or in_steps):
        frames = [chunk or plan.period if x.has_time else 1 for x in checked.stream.inputs]
        options: dict[str, Any] = {"delay": plan.delay, "window": None if streaming else length}
        return Source(name, checked.stream, frames, dtype, has_int64=has_int64, **options)
    assert checked.whole
    pairs = zip(graph.inputs, checked.whole.inputs, strict=True)
    frames = [x.shape[1] if port.has_time else 1 for x, port in pairs]
    return Source(name, checked.whole, frames, dtype, has_int64=has_int64)


def _difference(checked: Checked, source: Source, code: str, module: str, folder: Path) -> float:
    """Compares the module in Node or else the C. With no tool for either, the stages must do."""
    reference, plan, steps = checked.reference, checked.plan, 1
    expected: list[Any]
    if source.is_stream and plan:
        length = reference.length_of_stream(plan)
        length += -length % source.frames if reference.takes_any_length else 0
        steps = length // source.frames
        known = reference.run_from_zero_states(plan, 2, length)
        inputs = frames_at(plan, known, slice(steps * source.frames))
        has_all = steps * source.frames == length
        expected = [known[y] if plan.has_time(y) or has_all else None for y in plan.outputs]
    else:
        inputs = reference.probe(2, reference.length or 1)
        # One layer, the mel spectrogram, gives a row other results beside others.
        rows = [reference.run([x[[row]] for x in inputs], []) for row in range(2)]
        expected = [np.concatenate(parts) for parts in zip(*rows, strict=True)]
    if module and steps and (node := shutil.which("node")):
        command = programs.node_program(source, module, steps, node, folder)
    elif steps and (compiler := programs.c_compiler()):
        command = programs.c_program(source, code, steps, compiler, folder)
    else:
        return checked.difference
    outputs = programs.outputs_of(command, source, inputs, steps, folder)
    comparisons = [
        comparison(f"output '{end.name}'", y, wanted.reshape(2, -1)[:, : y.shape[1]])
        for end, y, wanted in zip(source.outputs, outputs, expected, strict=False)
        if wanted is not None
    ]
    for one in comparisons:
        if not one.is_within(checked.tolerance):
            raise ValueError(
                f"Compiled, {one.name} differs from the model's by {one.largest_error:.3g}, so "
                "nothing was written. Rounding changes the model's numbers that much: pass typical "
                "inputs as `sample_data`, or export to .krnn."
            )
    return max((one.largest_error for one in comparisons), default=checked.difference)
