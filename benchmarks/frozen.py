"""Frozen models beside ONNX Runtime and LiteRT, all called from Python on one thread.

The peers run the files of `keras_rnn.export`, which are faster than those of Keras's own export
(deploy.py). A frame's call includes handing the new states back, which a frozen stream does itself.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from custom_cells import LayerNormGRU
from harness import check_agreement, in_turns
from keras import layers
from peers import on_one_thread

import keras_rnn

STEPS, VOCABULARY = 100, 100
SEQUENCES = {"return_sequences": True}
# The shape of a frame, which for tokens is (), and the layers.
MODELS = {
    "LSTM 8, amplifier": lambda: ((1,), [layers.LSTM(8, **SEQUENCES), layers.Dense(1)]),
    "GRU 16, sensor": lambda: ((6,), [layers.GRU(16, **SEQUENCES), layers.Dense(4, "softmax")]),
    "SimpleRNN 32": lambda: ((8,), [layers.SimpleRNN(32, **SEQUENCES), layers.Dense(2)]),
    "Dilated Conv1D, GRU 64": lambda: (
        (16,),
        [
            *(
                layers.Conv1D(32, 3, padding="causal", dilation_rate=d, activation="relu")
                for d in (1, 4)
            ),
            layers.BatchNormalization(),
            layers.GRU(64, **SEQUENCES),
            layers.Dense(16, "sigmoid"),
        ],
    ),
    "Custom cell 64": lambda: ((16,), [layers.RNN(LayerNormGRU(64), **SEQUENCES), layers.Dense(4)]),
    "Conv2D, GRU 96": lambda: (
        (64, 2),
        [
            layers.ZeroPadding2D(((1, 0), (1, 1))),
            layers.Conv2D(16, (2, 3), (1, 2), activation="relu"),
            layers.ZeroPadding2D(((1, 0), (1, 1))),
            layers.Conv2D(8, (2, 3), (1, 2), activation="relu"),
            layers.Reshape((-1, 128)),
            layers.GRU(96, **SEQUENCES),
            layers.Dense(64, "sigmoid"),
        ],
    ),
    "2 GRU 128, keywords": lambda: (
        (40,),
        [layers.GRU(128, **SEQUENCES), layers.GRU(128, **SEQUENCES), layers.Dense(10)],
    ),
    "LSTM 256, keyboard": lambda: (
        (),
        [layers.Embedding(VOCABULARY, 32), layers.LSTM(256, **SEQUENCES), layers.Dense(VOCABULARY)],
    ),
    "GRU 256, denoiser": lambda: (
        (257,),
        [layers.GRU(256, **SEQUENCES), layers.LayerNormalization(), layers.Dense(257, "sigmoid")],
    ),
    "Masked BiLSTM 64, text": lambda: (
        (),
        [
            layers.Embedding(VOCABULARY, 32, mask_zero=True),
            layers.Bidirectional(layers.LSTM(64)),
            layers.Dense(1),
        ],
    ),
}
Call = Callable[[], np.ndarray]

# For a new process: seconds from its start to the first frame's result, and its peak memory.
FIRST_RESULT = """
import sys, numpy, keras_rnn
keras_rnn.load_frozen(sys.argv[1]).stream()(numpy.zeros((1, 257)))
from peak_memory import peak_megabytes
print(peak_megabytes())
"""


def build(name: str) -> tuple[keras.Model, np.ndarray]:
    keras.utils.set_random_seed(0)
    shape, stack = MODELS[name]()
    random = np.random.default_rng(0)
    if shape:
        x = random.normal(size=(1, STEPS, *shape)).astype("float32")
    else:
        x = random.integers(1, VOCABULARY, (1, STEPS), "int32")
        x[:, STEPS * 3 // 4 :] = 0
    return keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *stack]), x


def onnx_call(path: Path, x: np.ndarray) -> Call:
    session = on_one_thread(path)
    first, *states = session.get_inputs()
    feed = {first.name: x} | {s.name: np.zeros((1, *s.shape[1:]), "float32") for s in states}
    names, outputs = [s.name for s in states], [y.name for y in session.get_outputs()]

    def call() -> np.ndarray:
        y, *new = session.run(outputs, feed)
        feed.update(zip(names, new, strict=True))
        return y

    return call


def litert_call(path: Path, x: np.ndarray) -> Call:
    lite = Interpreter(str(path), num_threads=1)
    lite.allocate_tensors()
    inputs, outputs = lite.get_input_details(), [y["index"] for y in lite.get_output_details()]
    values = [x, *(np.zeros(state["shape"], "float32") for state in inputs[1:])]
    inputs = [each["index"] for each in inputs]

    def call() -> np.ndarray:
        for index, value in zip(inputs, values, strict=True):
            lite.set_tensor(index, value)
        lite.invoke()
        y, *values[1:] = map(lite.get_tensor, outputs)
        return y

    return call


def measure(name: str, folder: Path, is_frame: bool, rounds: int) -> np.ndarray:
    """Returns the median and the 99.9th percentile of each runtime, in microseconds."""
    model, x = build(name)
    frozen, x = keras_rnn.freeze(model), x[:, 0] if is_frame else x
    ours = frozen.stream() if is_frame else frozen
    calls = [lambda: ours(x)]
    for suffix, make in (".onnx", onnx_call), (".tflite", litert_call):
        keras_rnn.export(model, folder / f"model{suffix}", streaming=is_frame, overwrite=True)
        calls.append(make(folder / f"model{suffix}", x))
    expected, *others = ([call() for _ in range(10)] for call in calls)
    for peer, results in zip(("ONNX Runtime", "LiteRT"), others, strict=True):
        check_agreement(name, peer, results, expected)
    return in_turns(calls, rounds, [50, 99.9]) * 1e6


def print_table(names: list[str], folder: Path, is_frame: bool, rounds: int) -> None:
    title = "One frame" if is_frame else f"{STEPS} steps"
    print(f"\n| {title}, µs | Frozen | ONNX Runtime | LiteRT | vs ONNX Runtime | vs LiteRT |")
    print("|---|--:|--:|--:|--:|--:|")
    ratios = []
    for name in (name for name in names if not (is_frame and "BiLSTM" in name)):
        times = measure(name, folder, is_frame, rounds)
        ratios.append([median / times[0][0] for median, _ in times[1:]])
        digits = 2 if is_frame else 0
        cells = [f"{median:,.{digits}f} ({worst:,.{digits // 2}f})" for median, worst in times]
        print(f"| {' | '.join([name, *cells, *(f'{r:.1f}x' for r in ratios[-1])])} |", flush=True)
    means = [f"**{statistics.geometric_mean(each):.1f}x**" for each in zip(*ratios, strict=True)]
    print(f"| geometric mean | | | | {' | '.join(means)} |")


def print_start(folder: Path) -> None:
    name, path = "GRU 256, denoiser", folder / "model.krnn"
    keras_rnn.export(build(name)[0], path)
    start = time.perf_counter()
    call = [sys.executable, "-c", FIRST_RESULT, path.absolute()]
    peak = float(subprocess.check_output(call, cwd=Path(__file__).parent))
    print(f"\nA new process takes {time.perf_counter() - start:.2f} s and {peak:.0f} MB: {name}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="the models with this name")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args(arguments)
    if not (names := [name for name in MODELS if options.only in name]):
        parser.error(f"--only must be part of one of these: {'; '.join(MODELS)}")
    with tempfile.TemporaryDirectory() as folder:
        for is_frame in (True, False)[all("BiLSTM" in name for name in names) :]:
            print_table(names, Path(folder), is_frame, options.rounds)
        print_start(Path(folder))


if __name__ == "__main__":
    main()
