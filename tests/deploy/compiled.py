"""Calls exported C and exported modules as their users would, by what the files themselves say."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

WARNINGS = [
    "-Wall",
    "-Wextra",
    "-Wshadow",
    "-Wconversion",
    "-Wdouble-promotion",
    "-pedantic",
    "-Werror",
]
SANITIZERS = [
    "-O1",
    "-fsanitize=address,undefined,float-cast-overflow",
    "-fno-sanitize-recover=all",
]
DTYPES = {"float": "f4", "double": "f8", "int": "i4", "long long": "i8", "unsigned char": "u1"}

needs_c = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs GCC's flags"
)
needs_node = pytest.mark.skipif(not shutil.which("node"), reason="needs Node")


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, timeout=600, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")[-3000:]
    return done.stdout


def driver(path, steps=None):
    """Returns a program that answers each row of its standard input, and the types of a row.

    Each array has just its size, so that a sanitizer sees any access beyond it.
    """
    header, name = path.with_suffix(".h").read_text(), path.stem
    signature = re.search(rf"int {name}_(?:step|predict)\((.*)\);", header)[1]
    lines, names, fields = [], [], {"i": [], "o": []}
    for c_type, x in re.findall(r"([a-z ]+) \*((?:in|out)put\w*)", signature.replace("const ", "")):
        size = int(re.search(rf"{x.upper()}_SIZE (\d+)", header)[1])
        lines.append(f"static {c_type} {x}[{size}];")
        names.append(x)
        fields[x[0]].append((x, DTYPES[c_type.strip()], (size,)))
    reads = " && ".join(f"fread({x}, sizeof {x}, 1, stdin)" for x, *_ in fields["i"])
    writes = "".join(f"fwrite({y}, sizeof {y}, 1, stdout);" for y, *_ in fields["o"])
    call = f"{name}_predict({', '.join(names)})"
    if steps:
        lines.append(f"{name}_state state;")
        call = f"{name}_step(&state, {', '.join(names)})"
        call = f"(n % {steps} ? (void)0 : {name}_reset(&state), {call})"
    body = f"for (int n = 0; {reads}; ++n) {{ if ({call}) return 1; {writes} }}"
    text = (
        f'#include <stdio.h>\n#include "{name}.h"\nint main(void) {{ {" ".join(lines)} {body} }}\n'
    )
    return text, np.dtype(fields["i"]), np.dtype(fields["o"])


def through_c(path, inputs, flags=(*SANITIZERS, "-march=native"), steps=None, compiler="cc"):
    """Returns each output as (rows, numbers). With `steps`, each row takes so many of a stream."""
    text, taken, given = driver(path, steps)
    (main := path.with_name("main.c")).write_text(text)
    run(compiler, "-std=c99", *WARNINGS, *flags, path, main, "-lm", "-o", main.with_suffix(""))
    rows = np.zeros(len(inputs[0]) * (steps or 1), taken)
    for name, x in zip(taken.names, inputs, strict=True):
        rows[name] = np.reshape(x, (len(rows), -1))
    answers = np.frombuffer(run(main.with_suffix(""), input=rows.tobytes()), given)
    return [answers[name].reshape(len(inputs[0]), -1) for name in given.names]


def in_node(path, code, *options, **values):
    """Runs the body of a function, which has `model` and the values, and returns its result."""
    given = json.dumps(values, default=np.ndarray.tolist)
    script = f"""
        import assert from "node:assert";
        import {{ load }} from "./{path.name}";
        const model = await load(), {{ {", ".join(values)} }} = {given};
        const result = await (async () => {{ {code} }})();
        console.log(JSON.stringify(result ?? null, (_, x) => (ArrayBuffer.isView(x) ? [...x] : x)));
    """
    path.with_name("test.mjs").write_text(script)
    return json.loads(run("node", *options, path.with_name("test.mjs")))
