"""Compiles a model's C to WebAssembly, and writes the ES module that holds it."""

import json
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

import numpy as np

from keras_rnn.deploy.source import programs
from keras_rnn.deploy.source.interface import End, Source
from keras_rnn.deploy.source.text import comment

# These can stand in a string, also inside a <script>. module.mjs reads what `_packed` writes.
_DIGITS = np.array([code for code in range(32, 127) if chr(code) not in '"<\\'], np.uint8)
# Each has its lowest first digit, its number of digits, and the rank of its commonest exponent.
_TIERS = (91, 6, 21), (87, 5, 4), (0, 4, 0)
_ARRAYS = {"float32": "Float32Array", "float64": "Float64Array", "int32": "Int32Array"}
_ARRAYS["bool"] = "Uint8Array"
_DECLARATIONS = """\
{inputs}
export type Input = {taken};
{outputs}
export type Output = {given};

export interface Stream {{
  /** Takes the frames of one step. Given an `output` to fill, it allocates nothing. */
  step(frame: Input, output?: Output): Output;
  /** Takes any number of steps. Arrays that have frames hold those of all steps. */
  run(frames: Input, output?: Output): Output;
  /** Starts a new sequence. */
  reset(): void;
}}

export interface Port {{
  readonly name: string;
  readonly shape: readonly number[];
  readonly type: new (length: number) => ArrayLike<number>;
}}

export interface Model {{
  /** Makes a stream with a state of its own, if the model was exported with streaming=True. */
  stream(): Stream;
  /** Runs one whole window. */
  predict(window: Input, output?: Output): Output;
  readonly streams: boolean;
  /** A step takes so many frames. */
  readonly frames: number;
  /** A stream's outputs lag by so many frames. */
  readonly delay: number;
  readonly inputs: readonly Port[];
  readonly outputs: readonly Port[];
  readonly metadata: Readonly<Record<string, string>>;
}}

export function load(): Promise<Model>;
"""


def module_of(
    source: Source, code: str, details: Mapping[str, object], compiler: list[str], folder: Path
) -> str:
    """Returns the module. The `details` are the fields of its description that C lacks."""

    def described(x: End) -> dict[str, object]:
        return x._asdict() | {"size": x.size, "hasTime": x.has_time}

    packed, packing = _packed(_compiled(source, code, compiler, folder))
    description = {"inputs": [*map(described, source.inputs)], "streams": source.is_stream}
    description |= {"outputs": [*map(described, source.outputs)], "frames": source.frames}
    text = json.dumps(json.dumps({**description, **details, **packing})).replace("<", "\\u003c")
    template = resources.files(__package__).joinpath("module.mjs").read_text("utf-8")
    start, end = template.replace("$packed", "\0").split("\0")
    return f'{start.replace("$description", text)}"{packed}"{end}'


def declarations_of(source: Source) -> str:
    def about(ends: list[End]) -> str:
        shapes = ", then ".join(f"'{x.name}' of shape {x.shape}" for x in ends)
        return comment(f"This is {shapes}, in row-major order.").replace("/*", "/**")

    def type_of(types: list[str]) -> str:
        return f"[{', '.join(types)}]" if types[1:] else types[0]

    return _DECLARATIONS.format(
        inputs=about(source.inputs),
        taken=type_of(["ArrayLike<number>"] * len(source.inputs)),
        outputs=about(source.outputs),
        given=type_of([_ARRAYS[y.dtype] for y in source.outputs]),
    )


def _compiled(source: Source, code: str, compiler: list[str], folder: Path) -> bytes:
    """The module has one array for each input and output, and the state of one stream."""
    pointers, prefix = source.parameters(), source.prefix
    ends = zip(pointers, source.inputs + source.outputs, strict=True)
    names = ", ".join(name for name, _ in pointers)
    call = f"{prefix}_step(&state, {names})" if source.is_stream else f"{prefix}_predict({names})"
    glue = [
        *(f"static {x.c_type} {name}[{x.size}];" for (name, _), x in ends),
        f"static {f'{prefix}_state' if source.is_stream else 'int'} state;",
        f"static void *const addresses[] = {{{names}, &state}};",
        "#define EXPORT(name) __attribute__((export_name(#name))) exported_##name",
        "void *EXPORT(address)(int index) { return addresses[index]; }",
        "int EXPORT(state_bytes)(void) { return sizeof state; }",
        f"int EXPORT(advance)(void) {{ return {call}; }}",
    ]
    (folder / "model.c").write_text("\n".join([code, *glue, ""]), "ascii")
    # Vectors pad each array, and functions that the compiler joins add their arrays up.
    stack = -(-(2 * source.stack_bytes + 2**16) // 16) * 16
    flags = ["-target", "wasm32-wasi", "-O2", "-msimd128", "-mbulk-memory", "-s"]
    flags += ["-mexec-model=reactor", f"-Wl,-z,stack-size={stack}"]
    programs.run([*compiler, *flags, "model.c", "-o", "model.wasm"], folder)
    return (folder / "model.wasm").read_bytes()


def _packed(binary: bytes) -> tuple[str, dict[str, object]]:
    """Returns text that is a few percent longer than the weights, where Base64 adds a third."""

    def words_after(skipped: int) -> np.ndarray:
        return np.frombuffer(bytes(skipped) + binary + bytes(-(skipped + len(binary)) % 4), "<u4")

    def counts(words: np.ndarray) -> np.ndarray:
        return np.bincount((words >> 23 & 255).astype(int), minlength=256)

    skipped = max(range(4), key=lambda n: np.sort(counts(words_after(n)))[-4:].sum())
    words = words_after(skipped).astype(np.int64)
    exponents = np.argsort(-counts(words), kind="stable")
    ranks = np.argsort(exponents)[words >> 23 & 255]
    lowest, lengths, starts = np.array(_TIERS)[(ranks < 21).astype(int) + (ranks < 4)].T
    values = (ranks - starts << 24) + (words >> 8 & 0x800000) + (words & 0x7FFFFF)
    values += lowest * len(_DIGITS) ** (lengths - 1)
    powers = np.arange(5, -1, -1)
    digits = values[:, None] // len(_DIGITS) ** powers % len(_DIGITS)
    packing = {"bytes": len(binary), "skipped": skipped, "exponents": exponents.tolist()}
    text = _DIGITS[digits[powers < lengths[:, None]]].tobytes().decode()
    return text, packing | {"tiers": _TIERS}
