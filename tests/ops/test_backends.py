"""The layers on JAX and PyTorch, in processes that cannot import TensorFlow."""

import textwrap

import pytest
from support import run_python

pytestmark = pytest.mark.slow

WITHOUT_TENSORFLOW = """
import sys
sys.modules["tensorflow"] = None
import keras, keras_rnn, numpy as np
from keras import layers, ops

random = np.random.default_rng(0)
tokens = random.integers(0, 9, (8, 6))

def assert_close(ours, stock):
    for a, b in zip(keras.tree.flatten(ours), keras.tree.flatten(stock), strict=True):
        np.testing.assert_allclose(ops.convert_to_numpy(a), ops.convert_to_numpy(b), atol=1e-5)

def twins(make, x):
    pair = make(keras_rnn), make(layers)
    pair[0](x), pair[1](x)
    pair[0].set_weights(pair[1].get_weights())
    return pair
"""


@pytest.fixture(params=["jax", "torch"])
def run(request):
    pytest.importorskip(request.param)
    return lambda code, *arguments: run_python(
        WITHOUT_TENSORFLOW + textwrap.dedent(code), *arguments, KERAS_BACKEND=request.param
    )


def test_training_saving_loading_and_streaming(run, tmp_path):
    program = """
        def masked(*rest):
            front = [keras.Input((6,), dtype="int32"), layers.Embedding(9, 4, mask_zero=True)]
            return keras.Sequential([*front, *rest])

        flags = {"return_sequences": True}
        stock = masked(
            layers.Bidirectional(layers.GRU(3, **flags)), layers.LSTM(3, **flags), layers.Softmax()
        )
        stock.compile(keras.optimizers.SGD(0.5), "mse")
        kept, fixed = (keras_rnn.accelerate(stock, fix_masks=fix) for fix in (False, True))
        y = random.random((8, 6))[..., None].repeat(3, -1)
        for model in (stock, kept, fixed):
            assert np.isfinite(model.train_on_batch(tokens, y))
        assert_close(kept.get_weights(), stock.get_weights())
        kept.save(sys.argv[1])
        loaded = keras.saving.load_model(sys.argv[1])
        assert type(loaded.layers[2]) is keras_rnn.LSTM
        assert_close(loaded(tokens), stock(tokens))

        x = random.normal(size=(8, 6, 2)).astype("float32")
        call = {"initial_state": x[:, 0], "mask": tokens > 3}
        for flags in ({}, {"return_sequences": True}):
            layer = layers.GRU(2, **flags)
            expected = layer(x, **call)
            assert_close(keras_rnn.accelerate(layer, fix_masks=False)(x, **call), expected)

        model = keras.Sequential([keras.Input((None, 2)), keras_rnn.GRU(3, return_sequences=True)])
        step, state = keras_rnn.streaming(model), np.zeros((8, 3), "float32")
        for frame in x.swapaxes(0, 1):
            output, state = keras.tree.flatten(step([frame, state]))
        assert_close(output, model(x)[:, -1])
        print(sys.modules["tensorflow"])
    """
    assert run(program, tmp_path / "model.keras") == "None"


def test_cudnn_is_called_where_stock_calls_it(run):
    program = """
        import importlib, unittest.mock as mock
        x = random.normal(size=(2, 5, 3)).astype("float32")
        is_torch = keras.backend.backend() == "torch"
        for name in ("GRU", "LSTM")[: 1 + is_torch]:  # stock allows these without a GPU
            ours, stock = twins(lambda m: getattr(m, name)(4, use_cudnn=True), x)
            assert_close(ours(x), stock(x))

        rnn = importlib.import_module(f"keras.src.backend.{keras.backend.backend()}.rnn")
        flags = {"return_sequences": True, "return_state": True}
        pairs = [
            twins(lambda m: m.LSTM(4, go_backwards=True, **flags), x),
            twins(lambda m: m.Bidirectional(m.LSTM(4, **flags)), x),
        ]
        expected = [stock(x) for _, stock in pairs]
        calls = []

        def jax_cudnn(x, h, c, weights, *_, hidden_size, bidirectional, **__):
            from jax.experimental.rnn import lstm_ref, unpack_lstm_weights
            sizes = x.shape[2], hidden_size, 1
            parts = unpack_lstm_weights(weights, *sizes, bidirectional)
            lengths = np.full(len(x), x.shape[1])
            return lstm_ref(x, h, c, *parts, lengths, *sizes, 0.0, bidirectional)

        def spy(name):
            real = getattr(rnn, name)
            return mock.patch.object(rnn, name, lambda *a, **k: calls.append(name) or real(*a, **k))

        if is_torch:
            mock.patch.object(rnn, "_is_cuda_cudnn_available", lambda: True).start()
        else:
            mock.patch.object(rnn, "_is_gpu_available", lambda: True).start()
            mock.patch("jax.experimental.rnn.lstm", jax_cudnn).start()
        with spy("lstm"), spy("bidirectional_lstm"):
            assert_close([ours(x) for ours, _ in pairs], expected)
            print(*calls[:2])
            calls.clear()
            pairs[0][0](x, mask=np.ones((2, 5), bool))
            assert not calls
    """
    keras = pytest.importorskip("keras")
    if not hasattr(keras.layers.Bidirectional, "_call_fused_lstm"):
        pytest.skip("this Keras has no cuDNN call for both directions")
    assert run(program) == "lstm bidirectional_lstm"
