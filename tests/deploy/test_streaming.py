"""A frame at a time gives what the whole sequence gives, or the layer at fault is named."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from support import DATA, assert_close, normal, op_types, release_from, run_python

import keras_rnn
from keras_rnn.upgrade.keras2_layers import REPEATING_STATE

from .causal_models import (
    CAUSAL,
    NAMED,
    SEQUENCES,
    Doubling,
    assert_streams_like,
    audio,
    branches,
    ready,
    sequential,
    stateful,
    tokens,
)


def assert_streams(model):
    step = keras_rnn.streaming(model)
    stream = keras_rnn.freeze(model).stream(4)

    def both(inputs):
        """A frozen stream keeps pace with the streaming model, in its outputs and its states."""
        expected = keras.tree.flatten(step(inputs))
        frames = inputs[: len(inputs) - len(stream.states)]
        outputs = keras.tree.flatten(stream(list(map(ops.convert_to_numpy, frames))))
        for pair in zip(outputs + stream.states, expected, strict=True):
            assert_close(*pair)
        return expected

    assert_streams_like(model, [x.shape for x in step.inputs], both)
    return step


def around(middle, shape=(None, 4)):
    """A functional model with `middle` after a GRU of four units."""
    x = keras.Input(shape)
    return ready(keras.Model(x, middle(keras_rnn.GRU(4, **SEQUENCES)(x))))


@pytest.mark.integration
@pytest.mark.release(but=3)
@pytest.mark.parametrize("make", CAUSAL)
def test_frames_match_the_whole_sequence(make):
    assert_streams(make())


@pytest.mark.integration(but=3)
@pytest.mark.parametrize(
    "middle",
    [
        lambda x: ops.split(x, 2, axis=-1)[1] @ normal(2, 5),
        lambda x: ops.transpose(ops.stack([x, x**2], axis=2), (0, 1, 3, 2))[:, :, 1:, 0],
        lambda x: layers.Dense(3, layers.LeakyReLU())(layers.Reshape((-1, 2, 2))(x)),
        lambda x: layers.Rescaling([1.0, 2, 3, 4])(layers.Activation(tf.nn.relu)(x)),
        lambda x: layers.TimeDistributed(layers.Lambda(ops.cumsum, arguments={"axis": 1}))(x),
        lambda x: layers.Lambda(lambda last: last - ops.max(last, 1, keepdims=True))(x[:, -1]),
    ],
)
def test_operations_within_a_step(middle):
    assert_streams(around(middle, shape=(7, 4)))


def test_a_mask_that_is_an_input_and_a_repeated_side_input():
    x, valid = keras.Input((6, 3)), keras.Input((6,), dtype="bool")
    speaker = keras.Input((2,), name="speaker")
    joined = layers.Concatenate()([x, layers.RepeatVector(6)(speaker)])
    inner = sequential(keras_rnn.GRU(4, **SEQUENCES), shape=(6, 5))
    assert_streams(keras.Model([x, valid, speaker], inner(joined, mask=valid)))


def test_a_custom_cell():
    assert_streams(sequential(layers.RNN(Doubling(), **SEQUENCES)))
    zeroing = layers.RNN(Doubling(), zero_output_for_mask=True, **SEQUENCES)
    assert_streams(sequential(layers.Masking(), zeroing))
    with pytest.raises(ValueError, match=r"'holding'.*zero_output_for_mask"):
        keras_rnn.streaming(sequential(layers.Masking(), layers.RNN(Doubling(), name="holding")))


@pytest.mark.parametrize("wrapper", [keras_rnn.TimeDistributed, layers.TimeDistributed])
def test_a_mask_that_is_made_within_a_frame(wrapper):
    inner = wrapper(layers.Masking())
    assert_streams(sequential(inner, keras_rnn.GRU(2, **SEQUENCES), shape=(12, 3)))


@pytest.mark.integration(but=1)
@pytest.mark.parametrize("fix_masks", [False, True])
def test_an_accelerated_model_streams_with_its_own_masks(fix_masks):
    x, speaker = keras.Input((None, 3)), keras.Input((2,), name="speaker")
    masked = layers.Masking()(x)
    first = layers.GRU(2, **SEQUENCES)(masked, initial_state=layers.Dense(2)(speaker))
    second = layers.GRU(2, **SEQUENCES)(layers.GRU(2, **SEQUENCES)(masked))
    model = ready(keras.Model([x, speaker], [first, second]))
    assert_streams(keras_rnn.accelerate(model, fix_masks=fix_masks))


@pytest.mark.release
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_it_needs_no_tensorflow(backend, tmp_path):
    pytest.importorskip(backend)
    program = """
        import sys
        sys.modules["tensorflow"] = None
        import keras_rnn, keras, numpy as np
        from keras import layers

        def running_sum(x):
            return keras.ops.cumsum(x, 1)

        old = keras.saving.load_model(sys.argv[1])
        model = keras.Sequential([
            keras.Input((None, 3)),
            layers.Conv1D(4, 3, padding="causal", activation="relu", use_bias=False),
            layers.Conv1DTranspose(4, 3, use_bias=False),
            layers.Cropping1D((0, 2)),
            layers.ZeroPadding1D((1, 0)),
            layers.AveragePooling1D(2, 1),
            layers.Masking(),
            keras_rnn.GRU(4, dropout=0.5, return_sequences=True),
            layers.LSTM(2, return_sequences=True),
        ])
        keras_rnn.streaming(model).save(f"{sys.argv[2]}/step.keras")
        step = keras.saving.load_model(f"{sys.argv[2]}/step.keras")
        x = np.random.default_rng(0).normal(size=(2, 12, 3)).astype("float32")
        x[0, 2:10] = 0
        states = [np.zeros((2, *state.shape[1:]), "float32") for state in step.inputs[1:]]
        numbers = keras.ops.convert_to_numpy
        for t, expected in enumerate(np.swapaxes(numbers(model(x)), 0, 1)):
            y, *states = (step if t % 2 else step.predict_on_batch)([x[:, t], *states])
            np.testing.assert_allclose(numbers(y), expected, atol=1e-6)
        try:
            keras_rnn.streaming(keras.Sequential([model.inputs[0], layers.Lambda(running_sum)]))
        except ValueError as error:
            print(error)
        try:
            keras_rnn.export(model, f"{sys.argv[2]}/model")
        except RuntimeError as error:
            print(error)
    """
    printed = run_python(
        program, DATA / "model_0.1_streaming.keras", tmp_path, KERAS_BACKEND=backend
    )
    assert f"needs the tensorflow backend, not {backend}" in printed
    assert "it looks at other steps" in printed
    assert "wrap it in keras_rnn.TimeDistributed" in printed


@pytest.mark.integration
def test_states_with_more_axes():
    assert_streams(sequential(layers.ConvLSTM1D(2, 3, **SEQUENCES), shape=(None, 5, 2)))


def test_it_has_no_loop_and_shares_the_weights():
    model = audio()
    step = keras_rnn.streaming(model)
    assert {id(weight) for weight in step.weights} == {id(weight) for weight in model.weights}
    specs = [tf.TensorSpec(x.shape) for x in step.inputs]
    operations = op_types(tf.function(step).get_concrete_function(specs))
    assert not [name for name in operations if "While" in name or "KerasRnn" in name]
    assert [x.name for x in step.inputs] == ["frame", *(f"state_{i}" for i in range(5))]
    assert [x.shape[1:] for x in step.inputs] == [(3,), (4, 3), (8,), (7,), (7,), (5,)]
    model(normal(2, 5, 3), training=True)  # tracing has left no dropout mask behind


def test_it_takes_over_from_a_stateful_model_at_another_batch_size():
    model, x = stateful(), normal(4, 12, 3)
    model(x[:, :6])
    states = [state[:1] for state in keras_rnn.get_states(model)]
    y, *_ = keras_rnn.streaming(model)([x[:1, 6], *states])
    assert_close(y, model(x[:, 6:])[:1, 0])


@pytest.mark.parametrize("make", [tokens, branches])
@pytest.mark.integration
def test_it_saves_and_loads(make, tmp_path):
    model = make()
    keras_rnn.streaming(model).save(tmp_path / "step.keras")
    step = keras.saving.load_model(tmp_path / "step.keras")
    assert_streams_like(model, [x.shape for x in step.inputs], step)


@pytest.mark.release
def test_a_new_process_takes_its_pickle(tmp_path):
    squares = keras_rnn.TimeDistributed(layers.Lambda(lambda x: x * x, output_shape=(2,)))
    stack = layers.Conv1D(2, 2, padding="causal"), squares, keras_rnn.GRU(1, **SEQUENCES)
    model, x = sequential(*stack), normal(1, 1, 3)
    given = [x[:, 0], np.zeros((1, 1, 3), "float32"), np.zeros((1, 1), "float32")]
    (tmp_path / "step").write_bytes(pickle.dumps((keras_rnn.streaming(model), given)))
    program = """
        import pathlib, pickle, sys
        step, given = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
        print(float(step(given)[0][0, 0]))
    """
    assert_close(np.float32(run_python(program, tmp_path / "step")), model(x)[0, 0, 0])


def test_mixed_precision_streams_in_float32():
    def make(dtype):
        return sequential(layers.GRU(4, dtype=dtype, **SEQUENCES), layers.Dense(2, dtype=dtype))

    step = keras_rnn.streaming(make("mixed_bfloat16"))
    assert_streams_like(make("float32"), [x.shape for x in step.inputs], step)


def test_float64_stays():
    model = sequential(keras_rnn.GRU(4, dtype="float64", **SEQUENCES), dtype="float64")
    x = normal(2, 1, 3, dtype="float64")
    y, _ = keras_rnn.streaming(model)([x[:, 0], np.zeros((2, 4))])
    assert_close(y, model(x)[:, 0], 1e-12)


class Reversing(layers.Dense):
    def call(self, x):
        return super().call(ops.flip(x, 1))


@pytest.mark.integration(but=14)
@pytest.mark.parametrize(
    "middle",
    [
        layers.Bidirectional(layers.GRU(2), **NAMED),
        layers.GRU(2, go_backwards=True, **NAMED),
        layers.GlobalAveragePooling1D(**NAMED),
        layers.MaxPooling1D(**NAMED),
        layers.Flatten(**NAMED),
        layers.Conv1D(2, 3, padding="causal", strides=2, **NAMED),
        layers.ZeroPadding1D(1, **NAMED),
        layers.ZeroPadding1D((1, 0), **NAMED),
        layers.LayerNormalization(axis=(1, 2), **NAMED),
        layers.BatchNormalization(axis=1, **NAMED),
        layers.GroupNormalization(2, **NAMED),
        layers.Softmax(axis=-2, **NAMED),
        layers.PReLU(**NAMED),
        layers.Permute((2, 1), **NAMED),
        layers.Reshape((2, 8), **NAMED),
        layers.Lambda(lambda x: x * x[:, :1], **NAMED),
        layers.Dense(2, lambda x: ops.softmax(x, axis=1), **NAMED),
        Reversing(2, **NAMED),
        keras.Sequential([layers.Dense(2), layers.GlobalMaxPooling1D(**NAMED)]),
        lambda x: layers.Conv1D(2, 2, **NAMED)(layers.ZeroPadding1D((2, 0))(x)),
        lambda x: layers.Attention(**NAMED)([x, x]),
        lambda x: layers.Concatenate(axis=1, **NAMED)([x, x]),
        lambda x: layers.BatchNormalization(**NAMED)(x, training=True),
        lambda x: layers.Add(**NAMED)([x, layers.GRU(4)(x)]),
        lambda x: layers.RepeatVector(4, **NAMED)(x[:, -1]),
        lambda x: layers.GRU(4, **NAMED)(x, initial_state=layers.GRU(4)(x)),
        lambda x: layers.Dense(2, **NAMED)(x[:, :, 0]),
    ],
)
def test_a_layer_that_is_not_causal_is_refused_by_name(middle):
    # Batch, time and features are equally long, so that no shape gives the layer away.
    with pytest.raises(ValueError, match="Cannot stream 'culprit'"):
        keras_rnn.streaming(around(middle, shape=(4, 4)))


@pytest.mark.parametrize(
    ("middle", "kind"),
    [
        (lambda x: x[:, ::-1], "GetItem"),
        (lambda x: x[:, 0], "GetItem"),
        (lambda x: x[:, None], "GetItem"),
        (lambda x: x + normal(4, 4), "Add"),
        (lambda x: ops.mean(x), "Mean"),
        (lambda x: ops.cumsum(x, axis=1), "Cumsum"),
        (lambda x: ops.expand_dims(x, -3), "ExpandDims"),
        (lambda x: ops.matmul(normal(4, 4), x), "Matmul"),
    ],
)
def test_an_operation_across_time_is_refused(middle, kind):
    with pytest.raises(ValueError, match=rf"Cannot stream .*\({kind}\)"):
        keras_rnn.streaming(around(middle, shape=(4, 4)))


def test_a_stateful_layer_that_is_called_twice_is_refused():
    x, layer = keras.Input((4, 4), 2), layers.GRU(4, stateful=True, **SEQUENCES, **NAMED)
    with pytest.raises(ValueError, match=r"'culprit'.*second call"):
        keras_rnn.streaming(keras.Model(x, layer(layer(x))))


def test_the_advice_for_a_subclassed_model_works():
    class Tracker(keras.Model):
        def __init__(self):
            super().__init__()
            self.gru = keras_rnn.GRU(4, **SEQUENCES)

        def call(self, x):
            return self.gru(x) * 2

    model = Tracker()
    model(normal(1, 2, 3))
    with pytest.raises(ValueError, match=r"Tracker.*model.call\(x\)"):
        keras_rnn.streaming(model)
    x = keras.Input((None, 3))
    assert_streams(keras.Model(x, model.call(x)))


def test_what_is_no_whole_sequence_model_is_refused():
    with pytest.raises(TypeError, match="wrap it"):
        keras_rnn.streaming(layers.GRU(2))
    with pytest.raises(ValueError, match="not built"):
        keras_rnn.streaming(keras.Sequential([layers.GRU(2)]))
    with pytest.raises(ValueError, match="already takes a frame"):
        keras_rnn.streaming(keras_rnn.streaming(sequential(layers.GRU(2))))


@pytest.mark.parametrize("imports", release_from(1, ["keras_rnn, keras", "keras, keras_rnn"]))
@pytest.mark.integration
def test_a_saved_streaming_model_of_0_1_opens_after_a_plain_import(imports):
    program = f"""
        import sys, {imports}
        import numpy as np
        step = keras.saving.load_model(sys.argv[1])
        x, h = np.ones((1, 3), "float32"), np.zeros((1, 2), "float32")
        print(*np.ravel(step([x, h])[0]))
    """
    printed = run_python(program, DATA / "model_0.1_streaming.keras")
    # All its weights are 0.1, so each gate gets 0.4 from the input and 0.1 from the state.
    gate = 1 / (1 + np.exp(-0.5))
    assert_close(np.float64(printed.split()), np.full(2, (1 - gate) * np.tanh(0.4 + 0.1 * gate)))


@pytest.mark.parametrize("kind", release_from(1, ["given", "computed", "stack", "reversed"]))
def test_masked_steps_of_early_keras_2_keep_giving_a_state(kind):
    x, side = keras.Input((None, 3)), keras.Input((4,))
    if kind in ("given", "computed"):
        layer = REPEATING_STATE[keras_rnn.GRU](4, **SEQUENCES)
        start = side if kind == "given" else layers.Dense(4)(side)
    else:
        cells = [layers.LSTMCell(4), layers.GRUCell(4)]
        layer = REPEATING_STATE[keras_rnn.RNN](cells, repeated_cell=-(kind != "stack"), **SEQUENCES)
        start = None
    y = layer(layers.Masking()(x), initial_state=start)
    model = ready(keras.Model([x] if start is None else [x, side], y))
    arrays = [normal(2, 6, 3), normal(2, 4)][: len(model.inputs)]
    arrays[0][0, :3] = arrays[0][1, 2:5] = 0
    frozen, expected = keras_rnn.freeze(model), model(arrays)
    assert_close(frozen(arrays), expected)
    stream, step = frozen.stream(2), keras_rnn.streaming(model, chunk=2)
    if kind == "given":
        stream.states = arrays[1:]
    others, states, pieces = arrays[1:] * (kind == "computed"), stream.states, []
    assert_close(stream.run([arrays[0], *others] if others else arrays[0]), expected)
    for chunk in np.split(arrays[0], 3, axis=1):
        y, *states = step([chunk, *others, *states])
        pieces.append(y)
    assert_close(np.concatenate(pieces, 1), expected)
