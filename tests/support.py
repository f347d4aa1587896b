"""Helpers that several test files share."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests/data"

BACKEND = keras.backend.backend()
# Makes `outputs_and_gradients`, `traced` and `model.compile` use XLA, on TensorFlow.
XLA = os.environ.get("KERAS_RNN_TEST_XLA") == "1"
IS_OLD_KERAS = tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16)
only_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="is about TensorFlow's API")

# Of the largest expected value. Rounding alone gives about a hundredth of these.
TOLERANCE = {"float64": 1e-10, "float32": 1e-4}


def to_numpy(x):
    return x.detach().double().numpy() if hasattr(x, "detach") else np.asarray(x)


def to_tensor(x):
    """Without the dtype, JAX rounds numpy's float64."""
    return ops.convert_to_tensor(x, x.dtype.name if isinstance(x, np.ndarray) else None)


def traced(function):
    """As a `tf.function`. On the other backends, a function that changes variables stays eager."""
    return tf.function(function, jit_compile=XLA or None) if BACKEND == "tensorflow" else function


def assert_close(actual, expected, tolerance=TOLERANCE["float32"], *, floor=0):
    actual, expected = keras.tree.flatten(actual), keras.tree.flatten(expected)
    assert len(actual) == len(expected)
    for index, (a, e) in enumerate(zip(actual, expected, strict=True)):
        a, e = to_numpy(a).astype(np.float64), to_numpy(e).astype(np.float64)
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


def ours_and_stock(make, input_shape):
    """`make(module)` for keras_rnn and for stock Keras, with equal weights and masks kept."""
    import keras_rnn

    pair = make(keras_rnn), make(keras.layers)
    for layer in pair:
        layer.build(input_shape)
        randomize(layer)
    for layer in pair[1]._flatten_layers():
        layer.supports_masking = True
    for layer in pair[0]._flatten_layers() if BACKEND == "jax" else []:
        if isinstance(layer, keras_rnn.RNN):
            layer.fix_masks = False  # there stock puts out the state before a row begins
    return pair


def outputs_and_gradients(layer, x, states=None, *, seed=2, **kwargs):
    """The outputs, and the gradients of a random projection of them for all that has one."""
    x, states = keras.tree.map_structure(
        lambda each: each if each is None else to_tensor(each), (x, states)
    )
    dtype = keras.backend.standardize_dtype(x.dtype)
    if not getattr(layer, "built", True):
        layer.build(tuple(x.shape))

    def score(x, *flat):
        extra = (
            {} if states is None else {"initial_state": keras.tree.pack_sequence_as(states, flat)}
        )
        outputs = keras.tree.flatten(layer(x, **extra, **kwargs))
        directions = [normal(*y.shape, seed=seed + i, dtype=dtype) for i, y in enumerate(outputs)]
        pairs = zip(outputs, map(to_tensor, directions), strict=True)
        return sum(ops.sum(ops.cast(y, dtype) * direction) for y, direction in pairs), outputs

    return differentiate(score, [x, *keras.tree.flatten(states or [])], layer.trainable_variables)


def differentiate(score, tensors, variables):
    """`score(*tensors)` gives a loss and results. Returns those, and the loss's gradients."""
    if BACKEND == "jax":
        return _differentiate_on_jax(score, tensors, variables)
    if BACKEND == "torch":
        import torch

        tensors = [tensor.detach().requires_grad_() for tensor in tensors]
        loss, results = score(*tensors)
        sources = [*tensors, *(variable.value for variable in variables)]
        return results, list(torch.autograd.grad(loss, sources, materialize_grads=True))

    def with_tape(*tensors):
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            loss, results = score(*tensors)
        sources = [*tensors, *(variable.value for variable in variables)]
        gradients = tape.gradient(loss, sources, unconnected_gradients="zero")
        return results, list(map(tf.convert_to_tensor, gradients))

    return (traced(with_tape) if XLA else with_tape)(*tensors)


def _differentiate_on_jax(score, tensors, variables):
    import jax

    changed = []

    def pure(tensors, values):
        with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
            scope.add_update = lambda update, add=scope.add_update: (
                changed.append(update[0]),
                add(update),
            )
            loss, results = score(*tensors)
        return loss, (results, [scope.get_current_value(variable) for variable in changed])

    values = [variable.value for variable in variables]
    gradients, (results, updates) = jax.jit(jax.grad(pure, (0, 1), has_aux=True))(tensors, values)
    for variable, value in zip(changed, updates, strict=True):
        variable.assign(value)
    return results, [*gradients[0], *gradients[1]]


def release_from(first, values):
    """Leaves the values before `first` in `make test`."""
    marks = [[pytest.mark.release] * (index >= first) for index in range(len(values))]
    return [pytest.param(value, marks=mark) for value, mark in zip(values, marks, strict=True)]


def op_types(function):
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(n for f in graph.library.function for n in f.node_def)]
    return [node.op for node in nodes]


def reference(name):
    return json.loads((DATA / f"{name}.json").read_bytes())


def blocks(page):
    """(language, text) of each fenced block."""
    fence = r"^( *)```(\w*)\n(.*?)^\1```"
    found = re.findall(fence, page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [(language, textwrap.dedent(text)) for _, language, text in found]


def block_of(page, word):
    """The one block of a page in docs/ that holds the word."""
    (block,) = (text for _, text in blocks(ROOT / "docs" / page) if word in text)
    return block


def shared(relative_path):
    path = ROOT.parent / "shared" / relative_path
    if not path.exists():
        pytest.skip(f"needs {relative_path}, a third-party file that is not in this repository")
    return path


def not_on_old_keras(reason, *, if_also=True):
    if IS_OLD_KERAS and if_also:
        pytest.skip(f"in Keras 3.12, {reason}")


def skip_if_add_squeezes(rows):
    if rows == 1 and BACKEND == "tensorflow":
        doubled = tf.function(lambda a: ops.add(a, a)).get_concrete_function(tf.TensorSpec((1, 2)))
        if "Squeeze" in op_types(doubled):
            pytest.skip("this Keras takes one row for a bias, which keeps a cell in its loop")


def stock_drops_masks():
    return not keras.layers.GRU(1, name="probe").supports_masking


def run_python(code, *arguments, **environment):
    """Runs code in a fresh process, and returns what it printed."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        env={**os.environ, "PYTHONIOENCODING": "utf-8", **environment},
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
