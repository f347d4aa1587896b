"""Compiles a model's C, and runs it or its web module on arrays, with the tools at hand."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_rnn.deploy.source.interface import End, Source
from keras_rnn.deploy.source.text import block

# It reads the inputs from a file, calls the model, and writes the outputs.
_IN_NODE = """
import { readFileSync, writeFileSync } from "node:fs";
import { load } from "./model.mjs";
const model = await load(), bytes = readFileSync("inputs");
let at = bytes.byteOffset;
const inputs = model.inputs.map((x, i) => {
  const size = process.argv[2 + i] * x.type.BYTES_PER_ELEMENT;
  return new x.type(bytes.buffer.slice(at, (at += size)));
});
const given = inputs.length > 1 ? inputs : inputs[0];
const outputs = model.streams ? model.stream().run(given) : model.predict(given);
writeFileSync("outputs", Buffer.concat([outputs].flat().map((y) => Buffer.from(y.buffer))));
"""


def zig() -> list[str] | None:
    return [sys.executable, "-m", "ziglang", "cc"] if importlib.util.find_spec("ziglang") else None


def c_compiler() -> list[str] | None:
    """Returns the command of one for this machine. `CC` may well name one for another."""
    found = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    return [found] if found else zig()


def run(command: Sequence[str], folder: Path) -> None:
    environment = {name: text for name, text in os.environ.items() if name != "NODE_OPTIONS"}
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        cause = (done.stderr.strip() or f"exit status {done.returncode}")[:600]
        raise RuntimeError(f"`{shlex.join(command)}` failed, so nothing was written: {cause}")


def _counts(ends: list[End], steps: int) -> list[int]:
    return [x.size * (steps if x.has_time else 1) for x in ends]


def c_program(
    source: Source, code: str, steps: int, compiler: list[str], folder: Path
) -> list[str]:
    """Returns the command of a program that takes so many steps of a stream, or predicts once."""
    pointers, counts = source.parameters(), _counts(source.inputs + source.outputs, steps)
    arrays = [
        f"static {x.c_type} {name}[{n}];" for (name, x), n in zip(pointers, counts, strict=True)
    ]
    names, prefix = [name for name, _ in pointers], source.prefix
    call = f"{prefix}_predict({', '.join(names)})"
    if source.is_stream:
        arrays.append(f"static {prefix}_state state;")
        call = f"{prefix}_run(&state, {steps * source.frames}, {', '.join(names)})"
    lines = [
        *arrays,
        'FILE *from = fopen("inputs", "rb"), *to = fopen("outputs", "wb");',
        *(f"if (!fread({x}, sizeof {x}, 1, from)) return 9;" for x in names[: len(source.inputs)]),
        f"if ({call}) return 8;",
        *(f"fwrite({y}, sizeof {y}, 1, to);" for y in names[len(source.inputs) :]),
        "return fclose(to);",
    ]
    main = "\n".join([code, "#include <stdio.h>", *block("int main(void)", lines), ""])
    (folder / "check.c").write_text(main, "ascii")
    stack = ["-Wl,--stack,16777216"] * (sys.platform == "win32")
    run([*compiler, "-O1", "check.c", "-o", "check.exe", "-lm", *stack], folder)
    return [str(folder / "check.exe")]


def node_program(source: Source, module: str, steps: int, node: str, folder: Path) -> list[str]:
    (folder / "model.mjs").write_text(module, "ascii")
    (folder / "check.mjs").write_text(_IN_NODE, "ascii")
    return [node, "check.mjs", *map(str, _counts(source.inputs, steps))]


def outputs_of(
    command: list[str], source: Source, inputs: list[np.ndarray], steps: int, folder: Path
) -> list[np.ndarray]:
    """Runs either program on each row of the inputs, and returns arrays (rows, numbers)."""
    fields = zip(source.outputs, _counts(source.outputs, steps), strict=True)
    record, rows = np.dtype([("", y.dtype, (count,)) for y, count in fields]), []
    for row in zip(*inputs, strict=True):
        pairs = zip(row, source.inputs, strict=True)
        (folder / "inputs").write_bytes(
            b"".join(np.asarray(x, end.dtype).tobytes() for x, end in pairs)
        )
        run(command, folder)
        rows.append(np.fromfile(folder / "outputs", record))
    return [np.concatenate(rows)[name] for name in record.names or ()]
