"""Exported C and web modules give stock Keras's results."""

import itertools
import re
import shutil

import keras
import numpy as np
import pytest
from custom_cells import LayerNormGRU
from keras import layers, ops, tree
from support import assert_close, normal, release_from

import keras_rnn
from keras_rnn.deploy.source import programs

from .causal_models import SEQUENCES, ready
from .compiled import SANITIZERS, WARNINGS, in_node, needs_c, needs_node, run, through_c
from .generated_models import WIDTH, generated, lagging
from .streams import assert_lagging, expected_of, randomized

pytestmark = [pytest.mark.integration, needs_c]
LANES = [["-march=native"], [], ["-DKERAS_RNN_NO_VECTORS"]]


def sequential(*stack, shape=(None, 3), dtype="float32"):
    return randomized(keras.Sequential([keras.Input(shape, dtype=dtype), *stack]))


def speller(**options):
    stack = layers.Embedding(9, 4), layers.LSTM(5, **SEQUENCES), layers.Dense(9, "softmax")
    return sequential(*stack, **{"shape": (None,), "dtype": "int32"} | options)


def at_length(model, length):
    x = keras.Input((length, *model.inputs[0].shape[2:]))
    return keras.Model(x, model(x))


def exported(model, path, **options):
    if path.suffix != ".c":
        pytest.importorskip("ziglang")
    assert keras_rnn.export(model, path, **options) < 1e-3
    return path


@pytest.mark.parametrize("seed", release_from(2, range(60)))
def test_generated_models(seed, tmp_path):
    model, is_causal = generated(seed)
    x = normal(2, 13, WIDTH)
    x[0, :2] = x[1, 5:7] = x[1, -3:] = 0
    expected = ready(model).predict_on_batch(x).reshape(2, -1)
    streams = is_causal and seed % 4 == 0
    model = model if streams else at_length(model, 13)
    path = exported(model, tmp_path / "net.c", streaming=streams)
    flags = [*SANITIZERS, *LANES[seed % 3]]
    assert_close(through_c(path, [x], flags, 13 if streams else None)[0], expected, 1e-4)
    if shutil.which("node"):
        path = exported(model, tmp_path / "net.mjs", streaming=streams)
        found = in_node(path, "return x.map((row) => model.predict(row))", x=x.reshape(2, -1))
        assert_close(np.array(found), expected, 1e-4)


@pytest.mark.release(but=1)
@pytest.mark.parametrize("seed", release_from(2, range(60)))
def test_generated_models_with_a_delay(seed, tmp_path):
    model, period = lagging(seed)
    x = normal(2, 36 * period, *model.inputs[0].shape[2:])
    expected, flags = expected_of(model, x), [*SANITIZERS, *LANES[seed % 3]]
    if seed % 5 == 4:
        path = exported(at_length(model, x.shape[1]), tmp_path / "net.c")
        return assert_close(through_c(path, [x], flags)[0], expected.reshape(2, -1), 1e-4)
    path = exported(model, tmp_path / "net.c", streaming=True, chunk=period * (1 + seed % 2))
    delay = int(re.search(r"NET_DELAY (\d+)", path.with_suffix(".h").read_text())[1])
    found = through_c(path, [x], flags, 36 // (1 + seed % 2))
    if shutil.which("node") and seed % 3 == 0:
        path = exported(model, tmp_path / "net.mjs", streaming=True)
        found.append(
            in_node(path, "return x.map((row) => model.stream().run(row))", x=x.reshape(2, -1))
        )
    for y in found:
        y = np.reshape(y, (2, -1, *expected.shape[2:]))
        assert_lagging([y], expected, x.shape[1], delay, 1e-4)
    return None


def every_operation(x):
    """It has each kind of expression that the generated models lack."""
    size, square = ops.abs(x) + 0.1, ops.reshape(x, (-1, 6, 2, 2))
    parts = [ops.erf(x), ops.gelu(x), ops.sin(x) * ops.cos(x), ops.expm1(x), ops.log1p(size)]
    parts += [size**x, ops.arctan2(x, size), x % 0.7, ops.round(3 * x), ops.floor(x), ops.sign(x)]
    parts += [
        ops.softplus(30 * x),
        ops.log(ops.sigmoid(20 * x)),
        ops.exp(-40 * size),
        ops.tanh(9 * x),
    ]
    parts += [ops.cumsum(x, -1), ops.top_k(x, 2)[0], ops.min(x, -1, keepdims=True)]
    parts += [ops.reshape(ops.matmul(square, ops.swapaxes(square, 2, 3)), (-1, 6, 4))]
    return ops.concatenate(parts, -1), ops.argmax(x, -1), x > 0


def wide(dtype):
    x = keras.Input((6, 4), dtype=dtype)
    y = layers.Bidirectional(layers.LSTM(75, dtype=dtype), dtype=dtype)(
        layers.Masking(dtype=dtype)(x)
    )
    return randomized(keras.Model(x, [layers.Dense(100, dtype=dtype)(y), *every_operation(x)]))


@pytest.mark.release
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_wide_layers_and_every_operation(dtype, tmp_path):
    model, x = wide(dtype), normal(3, 6, 4).astype(dtype)
    path = exported(model, tmp_path / "net.c")
    for lanes in LANES:
        for actual, wanted in zip(
            through_c(path, [x], [*SANITIZERS, *lanes]), expected_of(model, x), strict=True
        ):
            tolerance = 1e-5 if dtype == "float32" else 1e-9
            np.testing.assert_allclose(
                actual, wanted.reshape(3, -1), rtol=tolerance, atol=tolerance
            )


@pytest.mark.parametrize(
    "build",
    release_from(
        1, [*itertools.product(["g++", "gcc", "clang", "clang++"], ["-O2", "-O0", "-Os", "-O3"])]
    ),
)
def test_it_compiles_without_warnings_and_needs_only_math_and_string(build, tmp_path):
    compiler, optimization = build
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    convolution = layers.Conv1D(5, 3, padding="same")
    stream = sequential(
        layers.Embedding(9, 3), convolution, layers.RNN(LayerNormGRU(40)), shape=(None,)
    )
    paths = [exported(stream, tmp_path / "stream.c", streaming=True, metadata={"long": "é" * 3000})]
    paths.append(exported(wide("float32"), tmp_path / "whole.c"))
    language = ["-x", "c++", "-std=c++11"] if "+" in compiler else ["-std=c99"]
    for path, lanes in itertools.product(paths, LANES):
        built = path.with_suffix(".o")
        run(compiler, *language, *WARNINGS, optimization, *lanes, "-c", path, "-o", built)
        assert set(re.findall(r"#include (\S+)", path.read_text())) == {
            "<math.h>",
            "<string.h>",
            f'"{path.stem}.h"',
        }
        symbols = [line.split()[-2:] for line in run("nm", built).decode().splitlines()]
        assert [name for kind, name in symbols if kind in "bBdDcC" and "DW.ref" not in name] == []
        assert not {"malloc", "calloc", "_Znwm"} & {name for _, name in symbols}
        assert all(name.startswith(path.stem) for kind, name in symbols if kind == "T")


def test_run_copies_of_a_state_and_bad_tokens(tmp_path):
    model, tokens = speller(), np.array([[1, 2, 3, 4]], "int32")
    path = exported(model, tmp_path / "spell.c", streaming=True, metadata={"letters": 'a"\\\n??/é'})
    (tmp_path / "main.c").write_text(
        r"""
        #include <assert.h>
        #include <stdio.h>
        #include <string.h>
        #include "spell.h"
        int main(void) {
          const int tokens[] = {1, 2, 3, 4}, bad[] = {3, 9, -1};
          float scores[4 * SPELL_OUTPUT_SIZE];
          spell_state state, copy;
          spell_reset(&state);
          assert(spell_run(&state, 2, tokens, scores) == 0);
          copy = state;
          assert(spell_run(&state, 2, bad, scores) == SPELL_OUT_OF_RANGE);
          assert(spell_step(&state, bad + 2, scores) == SPELL_OUT_OF_RANGE);
          assert(spell_run(&state, -1, tokens, scores) == SPELL_BAD_COUNT);
          assert(memcmp(&state, &copy, sizeof state) == 0);
          assert(spell_run(&copy, 2, tokens + 2, scores + 18) == 0);
          assert(strcmp(spell_metadata("letters"), "a\"\\\n?\?/\303\251") == 0);
          assert(!spell_metadata(""));
          fwrite(scores, sizeof scores, 1, stdout);
        }
        """
    )
    # The two files have different vectors, and must still agree on the state.
    run("cc", *SANITIZERS, "-march=native", "-c", path, "-o", tmp_path / "spell.o")
    run(
        "cc", *SANITIZERS, tmp_path / "main.c", tmp_path / "spell.o", "-lm", "-o", tmp_path / "main"
    )
    assert_close(np.frombuffer(run(tmp_path / "main"), "f4").reshape(1, 4, 9), model(tokens))


def test_several_inputs_and_a_window_that_streams(tmp_path):
    x, speaker = keras.Input((2000, 2)), keras.Input((3,))
    y = keras_rnn.GRU(3, **SEQUENCES)(x, initial_state=layers.Dense(3)(speaker))
    model = randomized(keras.Model([x, speaker], [keras_rnn.LSTM(2)(y), y]))
    path, given = exported(model, tmp_path / "net.c"), [normal(2, 2000, 2), normal(2, 3)]
    assert_close(through_c(path, given), [y.reshape(2, -1) for y in expected_of(model, given)])
    assert int(re.search(r"about\W+(\d+) bytes", path.with_suffix(".h").read_text())[1]) < 1000


@pytest.mark.parametrize("name", release_from(1, ['3 "a" \\ ??) é*', "int", "-"]))
def test_names_never_become_code(name, tmp_path):
    nasty = "x*\\\n#error ??= \"' é ${ `"
    x = keras.Input((None, 2), name=nasty)
    model = keras.Model(x, layers.Dense(2, name="a")(x))
    path = exported(model, tmp_path / f"{name}.c", streaming=True, metadata={f"*/{nasty}": nasty})
    run("cc", "-std=c99", *WARNINGS, "-fsyntax-only", "-include", path.with_suffix(".h"), path)
    if shutil.which("node"):
        metadata = {"__proto__": "</script>$packed", nasty: nasty}
        path = exported(model, tmp_path / "net.mjs", streaming=True, metadata=metadata)
        stored, input_name = in_node(path, "return [model.metadata, model.inputs[0].name]")
        assert stored == metadata
        assert re.fullmatch(r"x_+error_+", input_name)
        assert "</script" not in path.read_text()


def test_refusals_leave_nothing_behind(tmp_path, monkeypatch):
    path, model = tmp_path / "net.c", sequential(layers.GRU(2))
    with pytest.raises(ValueError, match=r"has no length\. Pass streaming=True"):
        keras_rnn.export(model, path)
    text = [keras.Input((None,), dtype="int32"), layers.Embedding(5, 2)]
    with pytest.raises(
        ValueError, match=r'Give it one: x = keras.Input\(\(length,\), dtype="int32"'
    ):
        keras_rnn.export(keras.Sequential([*text, layers.Bidirectional(layers.GRU(2))]), path)
    with pytest.raises(ValueError, match="backward half"):
        keras_rnn.export(sequential(layers.Bidirectional(layers.GRU(2))), path, streaming=True)
    with pytest.raises(ValueError, match="MiB of stack"):
        keras_rnn.export(sequential(layers.GlobalMaxPooling1D(), shape=(2**19, 3)), path)
    with monkeypatch.context() as patch:
        right = programs.outputs_of
        patch.setattr(programs, "outputs_of", lambda *x: [y + 0.01 for y in right(*x)])
        with pytest.raises(ValueError, match=r"differs from the model's by 0\.01"):
            keras_rnn.export(model, path, streaming=True)
    assert list(tmp_path.iterdir()) == []
    path.with_suffix(".h").write_text("mine")
    with pytest.raises(FileExistsError):
        keras_rnn.export(model, path, streaming=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
    monkeypatch.setattr(programs, "c_compiler", lambda: None)
    assert keras_rnn.export(model, path, streaming=True, overwrite=True) < 1e-5
    assert "net_step" in path.with_suffix(".h").read_text()


@needs_node
def test_a_module_s_streams(tmp_path):
    model, tokens = speller(), np.array([[1, 2, 3, 4], [5, 6, 7, 8]], "int32")
    path = exported(model, tmp_path / "spell.mjs", streaming=True)
    assert "load(): Promise<Model>" in path.with_suffix(".d.mts").read_text()
    code = """
        const streams = tokens.map(() => model.stream()), found = [[], []];
        streams[1].run([3, 3]);
        streams[0].step([3]);
        streams.forEach((stream) => stream.reset());
        for (let t = 0; t < 4; ++t) {
          for (const bad of [[9], [1.5], [1, 2], null, ["1"]]) {
            assert.throws(() => streams[0].step(bad), /^RangeError: 'input' must/);
          }
          assert.throws(() => streams[0].run([1, 9]), /from 0 to 8. Received: 9/);
          assert.throws(() => streams[0].step([1], new Float32Array(2)), /9 numbers. Received: 2/);
          streams.forEach((stream, row) => found[row].push(stream.step([tokens[row][t]])));
          model.predict([1, 2]);
        }
        return found;
    """
    assert_close(np.array(in_node(path, code, tokens=tokens)), model(tokens))


@needs_node
def test_a_module_is_small_and_a_step_allocates_nothing(tmp_path):
    model = sequential(layers.GRU(128, **SEQUENCES), layers.Dense(8), shape=(None, 64))
    path = exported(model, tmp_path / "net.mjs", streaming=True)
    assert path.stat().st_size < 4 * model.count_params() + 50_000
    code = """
        const stream = model.stream(), frame = new Float32Array(64).fill(0.3);
        const y = new Float32Array(8);
        const steps = () => { for (let i = 0; i < 20000; ++i) stream.step(frame, y); };
        for (let round = 0; round < 4; ++round) steps(); // V8 allocates while it compiles.
        const grown = [];
        for (let round = 0; round < 4; ++round) {
          gc();
          const before = process.memoryUsage().heapUsed;
          steps();
          grown.push(process.memoryUsage().heapUsed - before);
        }
        return Math.min(...grown);
    """
    options = "--expose-gc", "--min-semi-space-size=64", "--single-threaded"
    assert in_node(path, code, *options) < 20000  # a byte a step


@needs_node
def test_a_module_for_whole_windows_with_several_outputs(tmp_path):
    model, x = wide("float32"), normal(1, 6, 4)
    (tmp_path / "package.json").write_text('{"type": "module"}')
    path = exported(model, tmp_path / "net.js")
    code = "assert.throws(model.stream, /streaming=True/); return model.predict(x)"
    expected = [y.ravel() for y in tree.flatten(expected_of(model, x))]
    assert_close([*map(np.array, in_node(path, code, x=x.ravel()))], expected)
    assert (
        "[Float32Array, Float32Array, Int32Array, Uint8Array]"
        in path.with_suffix(".d.ts").read_text()
    )
