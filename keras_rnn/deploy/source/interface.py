"""Writes a model's C file and its header, around the code of its stages."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

import keras_rnn
from keras_rnn.deploy.frozen.builder import Builder
from keras_rnn.deploy.source import text
from keras_rnn.deploy.source.stages import StagesWriter
from keras_rnn.deploy.source.text import Constants, block, comment, plus, repeated, times
from keras_rnn.runtime import file

_MOST_STACK = 4 << 20  # Linux and macOS give a program 8 MiB.
_C_TYPES = {"float32": "float", "float64": "double", "int32": "int", "int64": "long long"}
_C_TYPES["bool"] = "unsigned char"


class End(NamedTuple):
    """An end is an input or an output, as one call of the C code takes or gives it."""

    name: str
    dtype: str
    shape: tuple[int, ...]  # It has no batch axis.
    has_time: bool
    limits: tuple[float, float] | None = None  # An input lies from the first to below the second.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def c_type(self) -> str:
        return _C_TYPES[self.dtype]


class Source:
    """A source has the `header` and the `code` for one pipeline, on so many frames of each input.

    A stream's pipeline gets `reset`, `step` and `run`. With a `window` it gets a `predict` for so
    many frames instead, which then needs no memory for whole sequences.
    """

    def __init__(
        self,
        name: str,
        builder: Builder,
        frames: list[int],
        dtype: str,
        *,
        delay: int | None = None,
        window: int | None = None,
        has_int64: bool = True,
    ) -> None:
        self.prefix, self.is_stream = text.identifier(name), delay is not None and window is None
        self._macro, self._has_state = self.prefix.upper(), delay is not None
        self._constants, self._delay, self._window = Constants(dtype), delay, window
        self._bad = f"{self._macro}_OUT_OF_RANGE"
        self.frames = max(frames)

        def end(port: file.Port, count: int, is_input: bool) -> End:
            kind = file.DTYPES[port.type]
            limits = _limits(kind, port.detail, dtype) if is_input else None
            kind = kind if has_int64 or kind != "int64" else "float64"
            shape = (count,) * port.has_time + tuple(port.shape)
            return End(port.name, kind, shape, port.has_time, limits)

        self._inputs = [end(*pair, True) for pair in zip(builder.inputs, frames, strict=True)]
        sizes = [x.size for x in self._inputs]
        self._stages = StagesWriter(builder, sizes, self._constants, self._has_state, self._bad)
        pairs = zip(builder.outputs, self._stages.results, strict=True)
        self._outputs = [
            end(port, size // math.prod(port.shape), False) for port, (_, size) in pairs
        ]
        self.inputs, self.outputs = (
            [self._of_window(x) for x in ends] for ends in (self._inputs, self._outputs)
        )
        bytes_each = np.dtype(dtype).itemsize
        self.state_bytes = sum(size * bytes_each or 4 for _, size in self._stages.members)
        self.stack_bytes = self._stages.stack * bytes_each + bool(window) * self.state_bytes
        if self.stack_bytes > _MOST_STACK:
            raise ValueError(
                f"In C, one call of this model needs {self.stack_bytes >> 20} MiB of stack, and "
                f"{_MOST_STACK >> 20} is the limit. Take fewer frames at once, or export to .krnn."
            )

    def _of_window(self, x: End) -> End:
        calls = (self._window or self.frames) // self.frames
        return x._replace(shape=(x.shape[0] * calls, *x.shape[1:])) if x.has_time else x

    def parameters(self) -> list[tuple[str, End]]:
        """Returns the name and the end of each pointer. A model's own names never become code."""
        return [
            (f"{kind}_{index}" if ends[1:] else kind, x)
            for kind, ends in (("input", self._inputs), ("output", self._outputs))
            for index, x in enumerate(ends)
        ]

    def _signature(self, function: str, *first: str) -> str:
        pointers = [f"{'const ' * (x[0] == 'i')}{end.c_type} *{x}" for x, end in self.parameters()]
        return f"int {self.prefix}_{function}({', '.join([*first, *pointers])})"

    def header(self, metadata: Mapping[str, str]) -> str:
        guard, prefix = f"{self._macro}_KERAS_RNN_H", self.prefix
        flash = f"{self._constants.bytes:,} bytes of constant weights"
        state = f"{self.state_bytes:,} bytes for each stream's state and " * self.is_stream
        about = (
            f"keras_rnn {keras_rnn.__version__} wrote this model. Without vectors it needs "
            f"{flash} in flash, beside a few kB of code. Its RAM is {state}about "
            f"{self.stack_bytes:,} bytes of stack. It has no heap and no writable global."
        )
        lines = [comment(about), f"#ifndef {guard}", f"#define {guard}", ""]
        lines += ["#ifdef __cplusplus", 'extern "C" {', "#endif", ""]
        for (name, _), x in zip(self.parameters(), self.inputs + self.outputs, strict=True):
            limits = f", from {x.limits[0]:.0f} to {x.limits[1] - 1:.0f}" if x.limits else ""
            lines.append(comment(f"`{name}` is '{x.name}', {x.dtype} of shape {x.shape}{limits}."))
            lines.append(f"#define {self._macro}_{name.upper()}_SIZE {x.size}")
        lines += [
            "",
            comment(
                "A call returns 0, or this for a token that the model does not know. A bad input "
                "changes no state. If the model itself has computed the token, reset the state."
            ),
            f"#define {self._bad} 1",
            "",
        ]
        if self.is_stream:
            lines += [
                comment("A step takes so many frames, and the outputs lag by so many."),
                f"#define {self._macro}_FRAMES {self.frames}",
                f"#define {self._macro}_DELAY {self._delay}",
                comment("`run` returns this unless `frames` is a multiple of those of a step."),
                f"#define {self._macro}_BAD_COUNT 2",
                "",
                *self._state_type(),
                comment("Starts a new sequence. Call it before the first step."),
                f"void {prefix}_reset({prefix}_state *state);",
                comment("Each array has the shape above, in row-major order."),
                self._signature("step", f"{prefix}_state *state") + ";",
                comment("Takes several steps. Arrays that have frames hold those of all steps."),
                self._signature("run", f"{prefix}_state *state", "int frames") + ";",
            ]
        else:
            lines.append(comment("Runs one whole window. Each array is in row-major order."))
            lines.append(self._signature("predict") + ";")
        if metadata:
            lines.append(comment(f"Returns the UTF-8 text for one of {[*metadata]}, or else null."))
            lines.append(f"const char *{prefix}_metadata(const char *key);")
        return "\n".join([*lines, "", "#ifdef __cplusplus", "}", "#endif", "#endif", ""])

    def _state_type(self) -> list[str]:
        real = _C_TYPES[self._constants.dtype]
        members = [f"{real} {x}[{n}];" if n else f"int {x};" for x, n in self._stages.members]
        struct = block("typedef struct", members or ["int unused;"])[:-1]
        about = comment("A state is plain data. The caller owns it, and may copy it.")
        return [about, *struct, f"}} {self.prefix}_state;", ""]

    def code(self, declarations: str, metadata: Mapping[str, str]) -> str:
        """Returns the C file. Its `declarations` are the header, or a line that includes it."""
        lines = [*self._stages.functions, *self._entries(), *self._metadata(metadata)]
        functions = "\n".join(lines)
        parts = [
            declarations,
            "#include <math.h>\n#include <string.h>",
            text.with_support(functions, self._constants.dtype),
            "\n\n".join(self._constants.definitions),
            functions,
        ]
        return "\n\n".join(part.strip() for part in parts if part) + "\n"

    def _entries(self) -> list[str]:
        prefix, state = self.prefix, f"{self.prefix}_state *state"
        arguments = ", ".join(name for name, _ in self.parameters())
        if not self._has_state:
            body = [*self._checks("1"), *self._advance()]
            return block(self._signature("predict"), body)
        offsets = [plus(x, times(end.size * end.has_time, "n")) for x, end in self.parameters()]
        advance = f"{prefix}_advance(state, {', '.join(offsets)})"
        steps = f"frames / {self.frames}" if self.frames > 1 else "frames"
        steps = steps if self.is_stream else str((self._window or 0) // self.frames)
        loop = block(f"for (long n = 0; n < {steps}; ++n)", [f"if ({advance}) return {self._bad};"])
        run = [*self._checks(steps), *loop, "return 0;"]
        unused = ["(void)state;"] * (not self._stages.members)
        lines = block(f"static {self._signature('advance', state)}", unused + self._advance())
        reset = "memset(state, 0, sizeof *state);"
        if not self.is_stream:
            predict = block(self._signature("predict"), [f"{prefix}_state state[1];", reset, *run])
            return [*self._state_type(), *lines, "", *predict]
        wrong = "frames < 0" + f" || frames % {self.frames}" * (self.frames > 1)
        step = [*self._checks("1"), f"return {prefix}_advance(state, {arguments});"]
        return [
            *lines,
            f"\nvoid {prefix}_reset({state}) {{ {reset} }}\n",
            *block(self._signature("step", state), step),
            "",
            *block(
                self._signature("run", state, "int frames"),
                [f"if ({wrong}) return {self._macro}_BAD_COUNT;", *run],
            ),
        ]

    def _checks(self, steps: str) -> list[str]:
        lines = []
        for name, x in self.parameters():
            if x.limits:
                count = f"(long)({steps}) * {x.size}" if x.has_time and steps != "1" else x.size
                low, high = (str(int(n)) if x.dtype[0] == "i" else repr(float(n)) for n in x.limits)
                kind = "(double)" * (x.dtype == "float32")
                fits = f"{kind}{name}[i] >= {low} && {kind}{name}[i] < {high}"
                check = f"if (!({fits})) return {self._bad};"
                lines += block(f"for (long i = 0; i < {count}; ++i)", [check])
        return lines

    def _advance(self) -> list[str]:
        stages, ends = self._stages, self.parameters()
        lines = [f"real {name}[{size}];" for name, size in stages.arrays.items()]
        for (name, x), array in zip(ends, stages.given, strict=False):
            number = f"({name}[i] != 0)" if x.dtype == "bool" else f"{name}[i]"
            lines += repeated("i", x.size, [f"{array}[i] = (real){number};"])
        lines += [f"(void){array};" for array in stages.given if array not in "".join(stages.body)]
        lines += stages.body
        for (name, y), (array, _) in zip(ends[len(stages.given) :], stages.results, strict=True):
            number = f"{array}[i] != 0" if y.dtype == "bool" else f"({y.c_type}){array}[i]"
            lines += repeated("i", y.size, [f"{name}[i] = {number};"])
        return [*lines, "return 0;"]

    def _metadata(self, metadata: Mapping[str, str]) -> list[str]:
        lines = []
        for index, (key, value) in enumerate(metadata.items()):
            lines += [
                f"static const char key_{index}[] = {text.string(key)};",
                f"static const char text_{index}[] = {text.string(value)};",
                f"if (strcmp(key, key_{index}) == 0) return text_{index};",
            ]
        head = f"\nconst char *{self.prefix}_metadata(const char *key)"
        return ["", *block(head, [*lines, "return 0;"])] if metadata else []


def _limits(kind: str, vocabulary: int, dtype: str) -> tuple[float, float] | None:
    """Returns the range of an input, as csrc/frozen/buffers.h has it, unless any number will do."""
    if vocabulary:
        return None if vocabulary == file.ANY_INTEGER else (0, vocabulary)
    return (1 - 2**24, 2**24) if "int" in kind and dtype == "float32" else None
