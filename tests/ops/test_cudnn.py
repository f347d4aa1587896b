"""The cuDNN path without a GPU: all is real down to the op, which PyTorch stands in for."""

import functools
import importlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, normal, ours_and_stock

import keras_rnn
from keras_rnn.backends.tensorflow import xla

torch = pytest.importorskip("torch", reason="needs PyTorch, which stands in for cuDNN")

X = normal(3, 5, 4)
MASKS = {
    "none": None,
    "right": np.arange(5) < np.array([[5], [2], [1]]),
    "left": np.arange(5) >= np.array([[0], [2], [4]]),
    "holes": np.array([[1, 0, 1, 0, 0]] * 3, bool),
    "empty row": np.arange(5) < np.array([[5], [0], [1]]),
}


@pytest.fixture
def cudnn_runs(monkeypatch):
    runs = []

    def compute(name, x, params, lengths, *states):
        runs.append(lengths)
        module = getattr(torch.nn, name)(x.shape[2], states[0].shape[2], batch_first=True)
        torch.nn.utils.vector_to_parameters(torch.tensor(params), module.parameters())
        rnn = torch.nn.utils.rnn
        packed = rnn.pack_padded_sequence(torch.tensor(x), lengths.tolist(), True, False)
        states = [torch.tensor(state).transpose(0, 1) for state in states]
        with torch.no_grad():
            y, final = module(packed, states if name == "LSTM" else states[0])
        y, _ = rnn.pad_packed_sequence(y, batch_first=True, total_length=x.shape[1])
        return y.numpy(), *(state.transpose(0, 1).numpy() for state in keras.tree.flatten(final))

    def op(input, input_h, input_c, params, sequence_lengths, rnn_mode, **_):
        states = [input_h, input_c] if rnn_mode == "lstm" else [input_h]
        y, *final = tf.numpy_function(
            functools.partial(compute, rnn_mode.upper()),
            [input, params, sequence_lengths, *states],
            [tf.float32] * (1 + len(states)),
        )
        y.set_shape([*input.shape[:2], input_h.shape[2]])
        for state in final:
            state.set_shape(input_h.shape)
        return y, final[0], final[-1], None, None

    rnn = importlib.import_module("keras.src.backend.tensorflow.rnn")
    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", op)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: ["GPU:0"])
    build = {"is_cuda_build": True, "is_rocm_build": False}
    monkeypatch.setattr(tf.sysconfig, "get_build_info", lambda: build)
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)
    return runs


def make_pair(name, **arguments):
    cudnn = {keras_rnn: "auto", keras.layers: False}
    return ours_and_stock(
        lambda m: getattr(m, name)(6, **{"use_cudnn": cudnn[m], **arguments}), X.shape
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mask"), [*(("GRU", mask) for mask in MASKS), ("LSTM", "right"), ("LSTM", "holes")]
)
@pytest.mark.parametrize("flags", range(8))
@pytest.mark.sampled(24)
def test_every_mask_gets_the_right_answer(name, mask, flags, cudnn_runs, fused_calls):
    names = "return_sequences", "go_backwards", "zero_output_for_mask"
    arguments = {name: bool(flags >> bit & 1) for bit, name in enumerate(names)}
    ours, stock = make_pair(name, return_state=True, dropout=0.3, seed=1, **arguments)
    states = [normal(3, 6, seed=seed) for seed in range(len(stock.state_size))]
    call = {"mask": MASKS[mask], "initial_state": states, "training": True}
    assert_close(tf.function(lambda call: ours(X, **call))(call), stock(X, **call))
    assert bool(cudnn_runs) == (mask in ("none", "right"))
    assert not fused_calls


@pytest.mark.parametrize(
    ("name", "arguments", "training", "uses_cudnn"),
    [
        ("GRU", {"use_bias": False}, True, True),
        ("GRU", {"recurrent_dropout": 0.3, "seed": 1}, False, True),
        ("GRU", {"recurrent_dropout": 0.3, "seed": 1}, True, False),
        ("GRU", {"activation": "relu"}, True, False),
        ("GRU", {"reset_after": False}, True, False),
        ("GRU", {"use_cudnn": False}, True, False),
        ("LSTM", {"use_bias": False}, True, True),
        ("LSTM", {"recurrent_dropout": 0.3, "seed": 1}, False, True),
        ("LSTM", {"dropout": 0.3, "implementation": 1, "seed": 1}, True, False),
    ],
    ids=str,
)
def test_which_configurations_use_it(
    name, arguments, training, uses_cudnn, cudnn_runs, fused_calls
):
    ours, stock = make_pair(name, **arguments)
    assert_close(tf.function(lambda: ours(X, training=training))(), stock(X, training=training))
    assert bool(cudnn_runs) == uses_cudnn
    assert not fused_calls


def test_a_cpu_scope_on_a_gpu_machine_is_fused(cudnn_runs, fused_calls):
    ours, stock = make_pair("GRU")

    @tf.function
    def on_cpu():
        with tf.device("CPU:0"):
            return ours(X)

    assert_close(on_cpu(), stock(X))
    assert fused_calls
    assert not cudnn_runs


def test_a_cpu_scope_around_the_function_is_fused(cudnn_runs, fused_calls):
    ours, stock = make_pair("LSTM")
    with tf.device("CPU"):
        assert_close(tf.function(ours)(X), stock(X))
    assert fused_calls
    assert not cudnn_runs


@pytest.mark.parametrize("home", [keras.ops, tf], ids=["keras.ops", "tf"])
def test_tanh_and_sigmoid_under_other_names(home, cudnn_runs):
    ours, stock = make_pair("LSTM", activation=home.tanh, recurrent_activation=home.sigmoid)
    assert_close(ours(X), stock(X))
    assert cudnn_runs


def test_a_cell_in_an_rnn_layer_does_not_use_it(cudnn_runs):
    ours, stock = ours_and_stock(lambda m: m.RNN(m.LSTMCell(6)), X.shape)
    assert_close(tf.function(ours)(X), stock(X))
    assert not cudnn_runs
    assert "not for RNN(cell)" in keras_rnn.explain(ours)


def test_mixed_precision_gives_it_halves(cudnn_runs, monkeypatch):
    dtypes, op = [], tf.raw_ops.CudnnRNNV3

    def in_float32(**arguments):
        floats = {name: arguments[name] for name in ("input", "input_h", "input_c", "params")}
        dtypes.extend(tensor.dtype for tensor in floats.values())
        results = op(**arguments | {name: tf.cast(x, tf.float32) for name, x in floats.items()})
        return *(tf.cast(result, tf.float16) for result in results[:3]), None, None

    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", in_float32)
    ours, stock = make_pair("LSTM", dtype="mixed_float16", return_sequences=True)
    assert_close(ours(X, mask=MASKS["right"]), stock(X, mask=MASKS["right"]), 2**-8)
    assert set(dtypes) == {tf.float16}


@pytest.mark.parametrize("mask", ["none", "right"])
def test_a_failed_call_falls_back(mask, cudnn_runs, monkeypatch):
    def fail(**_):
        raise tf.errors.NotFoundError(None, None, "no kernel")

    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", fail)
    ours, stock = make_pair("GRU", return_sequences=True)
    assert_close(tf.function(ours)(X, mask=MASKS[mask]), stock(X, mask=MASKS[mask]))
    with pytest.raises(ValueError, match=r"use_cudnn=True .* the call failed"):
        keras_rnn.GRU(6, use_cudnn=True)(X, mask=MASKS[mask])


@pytest.mark.filterwarnings("ignore:.*destroy the mask")
@pytest.mark.parametrize("flag", ["return_sequences", "zero_output_for_mask"])
def test_stocks_zeros_at_padded_steps_are_kept(flag, cudnn_runs):
    layer = keras.layers.LSTM(6, name="rnn", **{flag: True})
    model = keras.Sequential([keras.Input((5, 4)), keras.layers.Masking(), layer])
    model.add(keras.layers.Flatten())
    x = X * MASKS["right"][..., None]
    with pytest.warns(UserWarning, match="'rnn' fills masked steps otherwise"):
        assert_close(keras_rnn.accelerate(model)(x), model(x))
    assert np.abs(keras_rnn.accelerate(model, fix_masks=True)(x) - model(x)).max() > 0.01


@pytest.mark.parametrize("make", [keras_rnn.GRU, keras_rnn.SimpleRNN])
def test_a_hidden_gpu_makes_xla_the_default_only_if_it_has_the_kernel(make, monkeypatch):
    def default_is_xla(layer):
        model = keras.Sequential([keras.Input((5, 4)), layer])
        model.compile()
        return model.jit_compile

    devices = [tf.config.PhysicalDevice(f"/physical_device:{n}:0", n) for n in ("CPU", "GPU")]
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: devices)
    assert default_is_xla(make(6)) == (xla.failure() is None)
    monkeypatch.setattr(xla, "failure", lambda: "it is too old")
    assert not default_is_xla(make(6))
    assert default_is_xla(keras.layers.GRU(6))
