"""Chunk after chunk, and through the layers of speech models, as the whole sequence."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import assert_close, normal, op_types

import keras_rnn

from .causal_models import (
    NAMED,
    SEQUENCES,
    branches,
    data_for,
    enhancer,
    sequential,
    stateful,
    tokens,
    u_net,
    whole,
)
from .runtimes import open_file


def assert_chunks_add_up(model, chunk, shapes, run, rows=4):
    """`run` takes and returns flat lists; `shapes` are those of its inputs."""
    arrays = data_for(model, steps=24)
    expected, arrays = whole(model, arrays), [x[:rows] for x in arrays]
    states = [np.zeros((rows, *shape[1:]), "float32") for shape in shapes[len(arrays) :]]
    history = []
    for t in range(0, arrays[0].shape[1], chunk):
        pairs = zip(arrays, model.inputs, strict=True)
        block = [a if x.name == "speaker" else a[:, t : t + chunk].copy() for a, x in pairs]
        history.append(keras.tree.flatten(run(block + states)))
        states = history[-1][len(expected) :]
    for y, pieces in zip(expected, zip(*history, strict=True), strict=False):
        is_summary = y.shape[1:] == tuple(pieces[0].shape[1:])
        assert_close(pieces[-1] if is_summary else keras.ops.concatenate(pieces, 1), y[:rows])


def traced(step):
    return tf.function(step, autograph=False).get_concrete_function(
        [tf.TensorSpec(x.shape, x.dtype) for x in step.inputs]
    )


def assert_streams(model, chunk, step=None):
    step = step or keras_rnn.streaming(model, chunk=chunk)
    assert_chunks_add_up(model, chunk, [x.shape for x in step.inputs], step)


# With chunks of 3, masked frames begin a chunk; with chunks of 2, they fill one.
@pytest.mark.integration
@pytest.mark.parametrize(("make", "chunk"), [(tokens, 3), (branches, 2), (stateful, 3)])
def test_masks_and_states_carry_from_chunk_to_chunk(make, chunk):
    assert_streams(make(), chunk)


def test_frames_and_chunks_of_a_speech_model_share_their_states():
    model, x = enhancer(), normal(2, 7, 8, 2)
    frame, block = keras_rnn.streaming(model), keras_rnn.streaming(model, chunk=5)
    states = [np.zeros((2, *state.shape[1:]), "float32") for state in frame.inputs[1:]]
    assert [s.shape[1:] for s in states] == [(2, 8, 2), (2, 4, 4), (4,), (1, 2, 3), (2, 4, 2)]
    first, *states = frame([x[:, 0], *states])
    middle, *states = block([x[:, 1:6], *states])
    last, *_ = frame([x[:, 6], *states])
    assert_close(np.concatenate([first[:, None], middle, last[:, None]], 1), model(x))


def test_strides_and_upsampling_in_a_saved_model(tmp_path):
    model = u_net()
    keras_rnn.streaming(model, chunk=6).save(tmp_path / "step.keras")
    step = keras.saving.load_model(tmp_path / "step.keras")
    assert [y.shape[1:] for y in step.outputs[:4]] == [(6, 4), (1, 12), (3, 4), (4,)]
    assert_streams(model, 6, step)


def test_a_chunk_is_one_call_of_the_kernel():
    model = sequential(keras_rnn.GRU(4, **SEQUENCES))
    operations = op_types(traced(keras_rnn.streaming(model, chunk=16)))
    assert len([name for name in operations if "KerasRnn" in name]) == 1
    assert not {"While", "StatelessWhile", "MatMul"} & set(operations)


@pytest.mark.release(but=1)
@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
@pytest.mark.integration
def test_a_file_takes_chunks(suffix, target):
    model, path = u_net(), target(suffix)
    keras_rnn.export(model, path, streaming=True, chunk=12)
    shapes, run = open_file(path)
    assert list(shapes["input"][1:]) == [12, 8, 2]

    def run_in_order(inputs):
        return list(run(dict(zip(shapes, inputs, strict=True))).values())

    assert_chunks_add_up(model, 12, list(shapes.values()), run_in_order, rows=1)


@pytest.mark.integration
def test_int8_takes_chunks(target):
    model, path, x = sequential(layers.GRU(4, **SEQUENCES)), target(".tflite"), normal(8, 15, 3)
    keras_rnn.export(model, path, streaming=True, chunk=2, quantize="int8", sample_data=x)
    _, run = open_file(path)
    first = run({"input": x[:, :2].copy(), "state_0": np.zeros((8, 4), "float32")})
    second = run({"input": x[:, 2:4].copy(), "state_0": first["next_state_0"]})
    assert_close(second["output"], model(x)[:, 2:4], 0.05)  # a few of 256 levels


def after(*stack):
    return lambda x: keras.Sequential(stack)(x)


@pytest.mark.parametrize(
    ("middle", "advice"),
    [
        (layers.Conv2D(2, 1, data_format="channels_first", **NAMED), "channels_last"),
        (layers.ZeroPadding2D(1, **NAMED), "spans at least n + 1"),
        (layers.UpSampling2D(interpolation="bilinear", **NAMED), "interpolation='nearest'"),
        (layers.EinsumDense("btfc,tu->bufc", (8, 8, 2), **NAMED), "out of its kernel"),
        (layers.EinsumDense("btfc,cd->btfd", (8, 8, 2), bias_axes="t", **NAMED), "bias_axes"),
        (lambda x: -layers.EinsumDense("...c,cd->...d", 2, **NAMED)(x[:, :, 1:]), "a letter for"),
        (layers.PReLU(shared_axes=[2], **NAMED), "Add 1 to its shared_axes"),
        (after(layers.MaxPooling2D((3, 1), **NAMED), layers.MaxPooling2D()), "Pass chunk=6,"),
        (lambda x: layers.Add(**NAMED)([x, layers.MaxPooling2D((8, 1))(x)]), "1/8 and 1 frames"),
    ],
)
def test_what_looks_beyond_a_chunk_is_refused_with_its_fix(middle, advice):
    x = keras.Input((8, 8, 2))
    with pytest.raises(ValueError, match=f"Cannot stream 'culprit'.*{re.escape(advice)}"):
        keras_rnn.streaming(keras.Model(x, middle(x)), chunk=4)


def test_a_wrong_chunk_is_refused(tmp_path):
    model = sequential(layers.UpSampling1D(2), layers.Reshape((12, 3)), shape=(6, 3))
    with pytest.raises(ValueError, match=r"UpSampling1D.*Pass chunk=1,"):
        keras_rnn.streaming(model)
    for chunk in 0, -2, 2.0, True, "2":
        with pytest.raises(ValueError, match="`chunk` must be"):
            keras_rnn.streaming(model, chunk=chunk)
    with pytest.raises(ValueError, match="Pass streaming=True"):
        keras_rnn.export(model, tmp_path / "model", chunk=2)
    with pytest.raises(ValueError, match="a chunk that divides 6"):
        keras_rnn.export(model, tmp_path / "model", streaming=True, chunk=8)
