"""Times exported C, one step in each call, beside the frozen model and ONNX Runtime.

The frozen model is also called from C, one step at a time. ONNX Runtime gets a whole sequence.
"""

import argparse
import ctypes
import functools
import os
import shlex
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
from harness import check_agreement, in_turns
from peers import on_one_thread

import keras_rnn

STEPS = 1000
KERNEL = Path(keras_rnn.__file__).parent / "kernel"
# This is a file of its own, so that no step is inlined into its loop.
LOOPS = """
#include "keras_rnn.h"
#include "net.h"

void exported(int steps, const float *x, float *y) {
  net_state state;
  net_reset(&state);
  for (int t = 0; t < steps; ++t) net_step(&state, x + t * NET_INPUT_SIZE, y + t);
}

void frozen(const char *path, int steps, float *x, float *y) {
  static keras_rnn_model *model;
  static keras_rnn_stream *stream;
  if (!model && !keras_rnn_model_open(path, 0, &model)) keras_rnn_stream_create(model, 1, &stream);
  keras_rnn_stream_reset(stream);
  for (int t = 0; t < steps; ++t) {
    const keras_rnn_buffer in = {x + t * NET_INPUT_SIZE, NET_INPUT_SIZE, KERAS_RNN_FLOAT32};
    const keras_rnn_buffer out = {y + t, 1, KERAS_RNN_FLOAT32};
    keras_rnn_stream_run(stream, 1, &in, 1, &out, 1);
  }
}
"""


def contenders(model: keras.Model, x: np.ndarray, compiler: list[str], folder: Path) -> list[Any]:
    keras_rnn.export(model, folder / "net.c", streaming=True)
    for suffix in ".krnn", ".onnx":
        keras_rnn.export(model, folder / f"net{suffix}")
    (folder / "loops.c").write_text(LOOPS)
    kernel = [f"-I{KERNEL / 'csrc'}", f"-L{KERNEL}", "-lkeras_rnn", f"-Wl,-rpath,{KERNEL}"]
    sources = ["-shared", "-fPIC", "net.c", "loops.c", "-o", "loops.so"]
    subprocess.run([*compiler, *sources, *kernel], cwd=folder, check=True)
    loops = ctypes.CDLL(str(folder / "loops.so"))

    def in_c(function: Any, *first: Any) -> np.ndarray:
        y = np.empty((1, STEPS, 1), "float32")
        function(*first, STEPS, x.ctypes, y.ctypes)
        return y

    session = on_one_thread(folder / "net.onnx")
    return [
        functools.partial(in_c, loops.exported),
        functools.partial(in_c, loops.frozen, bytes(folder / "net.krnn")),
        lambda: session.run(None, {"input": x})[0],
    ]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--units", type=int, nargs="+", default=[8, 12, 16, 24, 32, 40, 96, 256])
    parser.add_argument("--features", type=int, default=1)
    parser.add_argument("--compiler", type=shlex.split, default="cc -O2 -march=native")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args(arguments)
    print("| Layer | C (ns) | Frozen (ns) | ONNX Runtime (ns) | C vs frozen | C vs ONNX Runtime |")
    x = np.random.default_rng(0).normal(size=(1, STEPS, given.features)).astype("float32")
    gains = []
    for kind in keras.layers.GRU, keras.layers.LSTM:
        for units in given.units:
            stack = [kind(units, return_sequences=True), keras.layers.Dense(1)]
            model = keras.Sequential([keras.Input((None, given.features)), *stack])
            name = f"{kind.__name__} {units}"
            with tempfile.TemporaryDirectory() as folder:
                calls = contenders(model, x, given.compiler, Path(folder))
                for call in calls[1:]:
                    check_agreement(name, "a peer", [call()], [calls[0]()])
                ours, frozen, peer = (t * 1e9 / STEPS for t in in_turns(calls, given.rounds))
            gains += [peer / ours] * (units <= 40)
            times = f"{ours:,.0f} | {frozen:,.0f} | {peer:,.0f}"
            print(f"| {name} | {times} | {frozen / ours:.1f}x | {peer / ours:.1f}x |", flush=True)
    if gains:
        print(
            f"| Geometric mean to 40 units | | | | | **{statistics.geometric_mean(gains):.1f}x** |"
        )


if __name__ == "__main__":
    main()
