"""Helpers that several test files share."""

import contextlib
import json
import os
import resource
import subprocess
import sys
import textwrap
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests/data"

# Of the largest expected value. Rounding alone gives about a hundredth of these.
TOLERANCE = {"float64": 1e-10, "float32": 1e-4}


def assert_close(actual, expected, tolerance=TOLERANCE["float32"], *, floor=0):
    actual, expected = keras.tree.flatten(actual), keras.tree.flatten(expected)
    assert len(actual) == len(expected)
    for index, (a, e) in enumerate(zip(actual, expected, strict=True)):
        a, e = np.asarray(a).astype(np.float64), np.asarray(e).astype(np.float64)
        assert a.shape == e.shape, f"item {index}"
        limit = tolerance * np.abs(e).max(initial=floor)
        np.testing.assert_allclose(a, e, 0, limit, equal_nan=False, err_msg=f"item {index}")


def randomize(layer, seed=0):
    """Gives every weight, biases too, values that would reveal swapped gates."""
    random = np.random.default_rng(seed)
    layer.set_weights(
        [random.normal(size=w.shape) * 0.7 / np.sqrt(max(w.shape[0], 4)) for w in layer.weights]
    )
    return layer


def normal(*shape, seed=1, dtype="float32"):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def twins(make, input_shape):
    """`make(module)` for keras_rnn and for stock Keras, with equal weights and masks kept."""
    import keras_rnn

    pair = make(keras_rnn), make(keras.layers)
    for layer in pair:
        layer.build(input_shape)
        randomize(layer)
    for layer in pair[1]._flatten_layers():
        layer.supports_masking = True
    return pair


def outputs_and_gradients(layer, x, states=None, *, seed=2, **kwargs):
    """The outputs, and the gradients of a random projection of them for all that has one."""
    x = tf.convert_to_tensor(x)
    states = None if states is None else keras.tree.map_structure(tf.convert_to_tensor, states)
    sources = [x, *keras.tree.flatten(states or [])]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        extra = {} if states is None else {"initial_state": states}
        outputs = keras.tree.flatten(layer(x, **extra, **kwargs))
        loss = sum(
            tf.reduce_sum(tf.cast(y, x.dtype) * normal(*y.shape, seed=seed + i, dtype=x.dtype.name))
            for i, y in enumerate(outputs)
        )
    gradients = tape.gradient(loss, sources + layer.trainable_variables)
    return outputs, [tf.convert_to_tensor(gradient) for gradient in gradients]


def slow_from(first, seeds):
    """Leaves the seeds below `first` in `make quick`."""
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= first)) for seed in seeds]


def op_types(function):
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(n for f in graph.library.function for n in f.node_def)]
    return [node.op for node in nodes]


def reference(name):
    return json.loads((DATA / f"{name}.json").read_text())


def shared(relative_path):
    path = ROOT.parent / "shared" / relative_path
    if not path.exists():
        pytest.skip(f"needs {relative_path}, a third-party file that is not in this repository")
    return path


@contextlib.contextmanager
def files_of_at_most(size):
    """Stands for a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def run_python(code, *arguments, **environment):
    """Runs code in a fresh process, and returns what it printed."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, **environment},
        timeout=300,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout.strip()


def logged(log_dir, plugin):
    """{tag: {step: array}} of one of TensorBoard's plugins, as its own reader finds them."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator(str(log_dir), size_guidance={"tensors": 0}).Reload()
    return {
        tag: {event.step: tf.make_ndarray(event.tensor_proto) for event in events.Tensors(tag)}
        for tag in events.Tags()["tensors"]
        if events.SummaryMetadata(tag).plugin_data.plugin_name == plugin
    }


def logged_scalars(log_dir):
    return {
        tag: {step: float(value) for step, value in values.items()}
        for tag, values in logged(log_dir, "scalars").items()
    }
