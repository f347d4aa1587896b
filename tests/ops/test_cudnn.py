"""The cuDNN path on TensorFlow without a GPU: all is real down to the op."""

import cudnn_stand_in
import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, differentiate, normal, ours_and_stock

import keras_rnn
from keras_rnn.backends.tensorflow import xla

pytest.importorskip("torch", reason="needs PyTorch, which stands in for cuDNN")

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
    return cudnn_stand_in.install(monkeypatch.setattr)


def make_pair(name, **arguments):
    cudnn = {keras_rnn: "auto", keras.layers: False}
    return ours_and_stock(
        lambda m: getattr(m, name)(6, **{"use_cudnn": cudnn[m], **arguments}), X.shape
    )


@pytest.mark.release(but=11)
@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "mask"), [*(("GRU", mask) for mask in MASKS), ("LSTM", "right"), ("LSTM", "holes")]
)
@pytest.mark.parametrize("flags", range(8))
def test_every_mask_gets_the_right_answer(name, mask, flags, cudnn_runs, fused_calls):
    names = "return_sequences", "go_backwards", "zero_output_for_mask"
    arguments = {name: bool(flags >> bit & 1) for bit, name in enumerate(names)}
    ours, stock = make_pair(name, return_state=True, dropout=0.3, seed=1, **arguments)
    states = [normal(3, 6, seed=seed) for seed in range(len(stock.state_size))]
    call = {"mask": MASKS[mask], "initial_state": states, "training": True}
    assert_close(tf.function(lambda call: ours(X, **call))(call), stock(X, **call))
    assert len(cudnn_runs) == 1
    assert not fused_calls


@pytest.mark.integration(but=3)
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


@pytest.mark.filterwarnings("error:Converting sparse")
@pytest.mark.parametrize("name", ["GRU", "LSTM"])
def test_a_mask_of_unknown_shape(name, cudnn_runs):
    def results(layer, x, mask):
        def score(x):
            y = layer(x, mask=mask)
            assert y.shape[-1] == 6
            return tf.reduce_sum(tf.sin(y)), y

        return differentiate(score, [x], layer.trainable_variables)

    ours, stock = make_pair(name, return_sequences=True)
    signature = tf.TensorSpec((None, None, 4)), tf.TensorSpec((None, None), tf.bool)
    function = tf.function(lambda x, mask: results(ours, x, mask), input_signature=signature)
    for x, mask in ((X, MASKS["left"]), (X[1:, :3], MASKS["left"][1:, :3])):
        assert_close(function(x, mask), results(stock, tf.constant(x), mask))
    assert len(cudnn_runs) == 2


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
