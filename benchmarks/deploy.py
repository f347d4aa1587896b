"""File size and speed of `keras_rnn.export` beside Keras's `model.export`, as a Markdown table.

Stock Keras gets the form in which its file works and is right: explicit states for ONNX and
SavedModel, and a fixed batch size for LiteRT. All files of a row run in turns, on one thread.
"""

import argparse
import contextlib
import io
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from harness import check_agreement, in_turns
from peers import on_one_thread

import keras_rnn

FEATURES, LAYERS, OUTPUTS = 40, 2, 10
RUNTIMES = {
    "ONNX Runtime": (".onnx", "onnx"),
    "LiteRT": (".tflite", "litert"),
    "SavedModel": ("", "tf_saved_model"),
}
Call = Callable[[], list[np.ndarray]]


def network(units: int, steps: int | None, batch: int | None = None, *, states: bool = False):
    """Stock GRU layers and a Dense, with the same weights each time."""
    keras.utils.set_random_seed(0)
    x = y = keras.Input((steps, FEATURES), batch, name="x")
    starts = [keras.Input((units,), batch, name=f"h{i}") for i in range(LAYERS * states)]
    ends = []
    for start in starts or [None] * LAYERS:
        layer = keras.layers.GRU(units, return_sequences=True, return_state=True)
        y, end = layer(y, initial_state=start)
        ends.append(end)
    y = keras.layers.Dense(OUTPUTS)(y)
    return keras.Model([x, *starts], [y, *ends]) if states else keras.Model(x, y)


def export_stock(path: Path, format_: str, units: int, steps: int) -> None:
    """One frame is a sequence of one step, with the states passed in and out."""
    batch = 1 if format_ == "litert" else None
    model = network(units, steps, batch, states=steps == 1)
    specs = [tf.TensorSpec(x.shape, name=x.name) for x in model.inputs]
    inputs = [np.zeros((1, *x.shape[1:]), "float32") for x in model.inputs]
    model(inputs if steps == 1 else inputs[0])
    with contextlib.redirect_stdout(io.StringIO()):  # which is the table's
        model.export(str(path), format_, input_signature=[specs] if steps == 1 else specs)


def open_file(path: Path, x: np.ndarray) -> Call:
    """A call with `x` as the frame or sequence, and zeros as the states."""

    def value_for(shape) -> np.ndarray:
        if shape[-1] != FEATURES:
            return np.zeros((1, shape[-1]), "float32")
        return x if len(shape) == 3 else x[:, 0]

    if path.suffix == ".onnx":
        session = on_one_thread(path)
        feed = {one.name: value_for(one.shape) for one in session.get_inputs()}
        return lambda: session.run(None, feed)

    if path.suffix == ".tflite":
        lite = Interpreter(str(path), num_threads=1)
        lite.allocate_tensors()
        feed = {one["index"]: value_for(one["shape"]) for one in lite.get_input_details()}
        outputs = [one["index"] for one in lite.get_output_details()]

        def invoke() -> list[np.ndarray]:
            for index, value in feed.items():
                lite.set_tensor(index, value)
            lite.invoke()
            return [lite.get_tensor(index) for index in outputs]

        return invoke

    loaded = tf.saved_model.load(str(path))
    specs = loaded.signatures["serving_default"].structured_input_signature[1]
    feed = {name: tf.constant(value_for(spec.shape)) for name, spec in specs.items()}
    return lambda: [y.numpy() for y in loaded.signatures["serving_default"](**feed).values()]


def output_of(call: Call) -> list[np.ndarray]:
    return [y.ravel() for y in call() if y.shape[-1] == OUTPUTS]


def kibibytes(path: Path) -> float:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file()) / 1024


def rows(folder: Path, units: int, steps: int, rounds: int):
    sample = np.random.default_rng(0).normal(size=(8, max(steps, 50), FEATURES)).astype("float32")
    x, is_frame = sample[:1, :steps], steps == 1
    model = network(units, None if is_frame else steps)
    for runtime, (suffix, format_) in RUNTIMES.items():
        paths = [folder / f"{who}_{steps}{suffix}" for who in ("stock", "ours", "int8")]
        export_stock(paths[0], format_, units, steps)
        keras_rnn.export(model, paths[1], streaming=is_frame)
        if is_frame and format_ == "litert":
            keras_rnn.export(model, paths[2], streaming=True, quantize="int8", sample_data=sample)
        else:
            paths.pop()
        calls = [open_file(path, x) for path in paths]
        check_agreement(runtime, "Keras", output_of(calls[0]), output_of(calls[1]))
        stock, *ours = in_turns(calls, rounds) * 1e6
        for name, path, taken in zip((runtime, f"{runtime}, int8"), paths[1:], ours, strict=False):
            yield (
                f"| {'One frame' if is_frame else f'{steps} steps'} | {name} | "
                f"{kibibytes(paths[0]):,.0f} | {kibibytes(path):,.0f} | "
                f"{stock:,.1f} | {taken:,.1f} | {stock / taken:.1f}x |"
            )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--units", type=int, default=128)
    parser.add_argument("--steps", type=int, nargs="+", default=[1, 200], help="1 is streaming")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args(arguments)
    if options.units in (FEATURES, OUTPUTS):  # tensors are told apart by their widths
        parser.error(f"--units must be neither {FEATURES} nor {OUTPUTS}")

    print("| Input | Runtime | Keras, KiB | Ours, KiB | Keras, µs | Ours, µs | Speed-up |")
    print("|---|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for steps in options.steps:
            for row in rows(Path(folder), options.units, steps, options.rounds):
                print(row, flush=True)


if __name__ == "__main__":
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    main()
