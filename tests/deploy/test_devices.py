"""The manual's programs, on a Cortex-M4 and in Chromium. `.ci/full devices` runs them."""

import re
import shutil
from importlib.util import find_spec

import keras
import numpy as np
import pytest
from browser import CHROMIUM, in_chromium
from keras import layers
from support import ROOT, assert_close, block_of, normal

import keras_rnn
from keras_rnn import cli

from .compiled import run
from .streams import expected_of, randomized

pytestmark = pytest.mark.release
needs_chromium = pytest.mark.skipif(
    not (CHROMIUM and find_spec("ziglang")), reason="needs Chromium and ziglang"
)


@pytest.fixture
def amplifier(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    stack = layers.GRU(32, return_sequences=True), layers.Dense(1)
    return randomized(keras.Sequential([keras.Input((None, 1)), *stack]))


@pytest.mark.skipif(
    not (shutil.which("arm-none-eabi-gcc") and shutil.which("qemu-system-arm")),
    reason="needs Arm's tools",
)
def test_a_gru_on_a_cortex_m4(amplifier, tmp_path):
    keras_rnn.export(amplifier, "amp.c", streaming=True)
    commands = block_of("c-export.md", "qemu-system-arm").strip()
    printed = run("sh", "-ec", f"{commands} -singlestep -d exec,nochain -D trace")
    x = (np.arange(20, dtype="float32").reshape(1, -1, 1) % 7 - 3) / 4
    assert_close(np.array(printed.split(), float), expected_of(amplifier, x).ravel(), 1e-5)

    # Linked by itself, the model brings along all that it takes from the C library.
    compiler = commands.partition("--specs")[0].split()
    alone = "-nostartfiles", "-Wl,-e,amp_step", "-fstack-usage", "amp.c", "-lm", "-o", "alone"
    run(*compiler, *alone)
    flash, data, zeros = map(int, run("arm-none-eabi-size", "alone").split()[6:9])
    code = flash - 4 * amplifier.count_params()
    usage = next(tmp_path.glob("*.su")).read_text()
    memory = 4 * 32 + data + zeros + sum(map(int, re.findall(r"\t(\d+)\tstatic", usage)))
    names = [line.split()[-1] for line in (tmp_path / "trace").read_text().splitlines()]
    starts = [
        i for i, name in enumerate(names) if name.startswith("amp_") and names[i - 1] == "main"
    ]
    instructions = names.index("main", starts[-1]) - starts[-1]
    multiplications = 96 * 33 + 32
    print(f"{code} bytes of code, {memory} of RAM, {instructions} instructions for a step")
    print(f"{instructions / multiplications:.2f} for each multiply-add")
    assert 0 < code <= 8000
    assert 128 < memory <= 2000
    assert multiplications < instructions < 4 * multiplications


@needs_chromium
@pytest.mark.usefixtures("amplifier")
def test_the_example_page_generates_names(tmp_path):
    for line in block_of("web.md", "keras-rnn train").splitlines()[:2]:
        assert cli.main(line.split()[1:]) == 0
    code = """
        const frame = document.createElement("iframe");
        frame.src = "index.html";
        document.body.append(frame);
        const names = () =>
          [...frame.contentDocument.querySelectorAll("li")].map((li) => li.textContent);
        while (!names().length) await new Promise((done) => setTimeout(done, 50));
        const found = [names()], form = frame.contentDocument.forms[0];
        for (const prefix of ["an", "<"]) {
          form.elements.prefix.value = prefix;
          form.requestSubmit();
          found.push(names());
        }
        return [...found, frame.contentDocument.querySelector("p").textContent];
    """
    free, begun, none, status = in_chromium(tmp_path / "examples/web", code)
    assert len(set(free)) > 8
    assert all(name.isalpha() for name in free)
    assert np.median([*map(len, free)]) < 12
    assert [name[:2] for name in begun] == ["an"] * 12
    assert (none, status) == ([], 'The model has never seen "<".')


@needs_chromium
def test_a_module_in_a_worker_and_an_audio_worklet(amplifier, tmp_path):
    keras_rnn.export(amplifier, "amp.mjs", streaming=True)
    (tmp_path / "worklet.mjs").write_text(block_of("web.md", "registerProcessor"))
    (tmp_path / "worker.mjs").write_text(
        'import { load } from "./amp.mjs";'
        "onmessage = async ({ data }) => postMessage([...(await load()).predict(data)]);"
    )
    x = normal(1, 384, 1)
    code = f"""
        const samples = new Float32Array({x.ravel().tolist()});
        const worker = new Worker("worker.mjs", {{ type: "module" }});
        worker.postMessage(samples);
        const {{ data }} = await new Promise((done) => (worker.onmessage = done));

        const context = new OfflineAudioContext(1, samples.length, 48000);
        await context.audioWorklet.addModule("worklet.mjs");
        const node = new AudioWorkletNode(context, "amp");
        await new Promise((done) => (node.port.onmessage = done));
        const buffer = context.createBuffer(1, samples.length, 48000);
        buffer.copyToChannel(samples, 0);
        const source = new AudioBufferSourceNode(context, {{ buffer }});
        source.connect(node).connect(context.destination);
        source.start();
        return [data, [...(await context.startRendering()).getChannelData(0)]];
    """
    for y in in_chromium(tmp_path, code):
        assert_close(np.array(y), expected_of(amplifier, x).ravel())
