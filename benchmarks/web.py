"""Times one frame of an exported module in headless Chromium, beside onnxruntime-web.

It needs Chromium, and npm to fetch that package.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
from browser import in_chromium
from harness import check_agreement

import keras_rnn

# Each has its layer, units, features and outputs.
MODELS = [
    ("LSTM", 12, 1, 1),
    ("GRU", 32, 8, 4),
    ("LSTM", 64, 16, 8),
    ("GRU", 128, 40, 12),
    ("GRU", 256, 64, 64),
]
TURNS = """
const ort = await import("./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs");
ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create("net.onnx");
const model = await (await import("./net.mjs")).load(), stream = model.stream();
const frame = Float32Array.from({ length: %(features)d }, (_, i) => Math.cos(i));
const output = new Float32Array(%(outputs)d), tensor = (x) => new ort.Tensor(x, [1, x.length]);
const states = session.inputNames.slice(1), feed = { input: tensor(frame) };
for (const name of states) feed[name] = tensor(new Float32Array(%(units)d));

function ours() {
  for (let i = 0; i < 50; ++i) stream.step(frame, output);
  return output;
}
async function theirs() {
  let results;
  for (let i = 0; i < 50; ++i) {
    results = await session.run(feed);
    for (const name of states) feed[name] = results[`next_${name}`];
  }
  return results.output.data;
}
const outputs = [[...ours()], [...(await theirs())]], times = [[], []];
for (let round = -1; round < %(rounds)d; ++round) {
  for (const [index, call] of [ours, theirs].entries()) {
    let calls = 0;
    const start = performance.now();
    for (; performance.now() - start < 200; calls += 50) await call();
    if (round >= 0) times[index].push(((performance.now() - start) * 1000) / calls);
  }
}
return { outputs, times };
"""


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args(arguments).rounds
    print(
        "| Model | Module (µs) | onnxruntime-web (µs) | Speed-up | Weights (kB) | The rest (kB) |"
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run(
            ["npm", "install", "--silent", "--prefix", name, "onnxruntime-web@1"], check=True
        )
        for kind, units, features, outputs in MODELS:
            stack = [
                getattr(keras.layers, kind)(units, return_sequences=True),
                keras.layers.Dense(outputs),
            ]
            model = keras.Sequential([keras.Input((None, features)), *stack])
            for file in "net.mjs", "net.onnx":
                keras_rnn.export(model, folder / file, streaming=True, overwrite=True)
            sizes = {"units": units, "features": features, "outputs": outputs, "rounds": rounds}
            found = in_chromium(folder, TURNS % sizes)
            check_agreement(kind, "onnxruntime-web", *([np.array(y)] for y in found["outputs"]))
            ours, theirs = map(statistics.median, found["times"])
            weights = 4 * model.count_params() / 1e3
            more = (folder / "net.mjs").stat().st_size / 1e3 - weights
            times = f"{ours:.2f} | {theirs:.1f} | {theirs / ours:.1f}x"
            print(f"| {kind} {units} | {times} | {weights:,.0f} | {more:.0f} |", flush=True)


if __name__ == "__main__":
    main()
