import itertools

import keras
import numpy as np
import pytest
import torch
from support import ROOT, assert_close, normal, randomize, run_python, shared

import keras_rnn
from keras_rnn import weights

X = normal(2, 6, 3, dtype="float64")
NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


def flat_buffer(state_dict, prefix=""):
    """All matrices, then all biases: the order seen in GPU-trained files, as tested below."""
    items = [(name, value) for name, value in state_dict.items() if name.startswith(prefix)]
    ordered = sorted(items, key=lambda item: item[0].removeprefix(prefix).startswith("bias"))
    return np.concatenate([value.numpy().ravel() for _, value in ordered])


@pytest.mark.parametrize(
    ("kind", "layers", "bidirectional"),
    list(itertools.product(["gru", "tanh", "relu"], [1, 3], [False, True])),
)
def test_a_cudnn_buffer_computes_what_pytorch_does(kind, layers, bidirectional):
    torch.manual_seed(0)
    shape = {"num_layers": layers, "bidirectional": bidirectional}
    cls, extra = (torch.nn.GRU, {}) if kind == "gru" else (torch.nn.RNN, {"nonlinearity": kind})
    module = cls(3, 5, batch_first=True, **shape, **extra).double()
    buffer = flat_buffer(module.state_dict())
    cell, hints = ("gru", {}) if kind == "gru" else ("rnn", {"activation": kind})
    w = weights.from_cudnn(buffer, cell, 3, 5, **shape, **hints)

    h = normal(layers * (1 + bidirectional), 2, 5, dtype="float64")
    with torch.no_grad():
        assert_close(
            w.run(X, h, return_state=True), module(torch.tensor(X), torch.tensor(h)), 1e-12
        )
        expected = module(torch.tensor(X))[0]
    layer = weights.to_keras(w, return_sequences=True)
    assert isinstance(layer, keras.Sequential) == (layers > 1)
    assert_close(layer(X), expected, 1e-12)

    back = weights.from_keras(layer)
    assert_close(back.run(X), expected, 1e-12)
    if kind == "gru":  # Keras's SimpleRNN has one bias, the sum of the two
        assert weights.to_cudnn(back).tobytes() == buffer.tobytes()
    suffix = f"_l{layers - 1}" + "_reverse" * bidirectional
    arrays = weights.to_canonical(w, layer=layers - 1, direction=int(bidirectional))
    assert_close(list(arrays), [module.state_dict()[name + suffix] for name in NAMES], 0)


def test_to_cudnn_equals_the_storages_of_gpu_trained_grus():
    path = shared("weights/gtcrn-torch/model_trained_on_dns3.tar")
    state_dict = torch.load(path, map_location="cpu", weights_only=True)["model"]
    prefixes = [
        key.removesuffix("weight_hh_l0") for key in state_dict if key.endswith("weight_hh_l0")
    ]
    assert len(prefixes) == 14
    for prefix in prefixes:
        suffixes = [s for s in ("_l0", "_l0_reverse") if f"{prefix}weight_hh{s}" in state_dict]
        directions = [
            weights.from_canonical(*(state_dict[prefix + name + suffix].numpy() for name in NAMES))
            for suffix in suffixes
        ]
        layers = [weights.to_keras(w) for w in directions]
        layer = layers[0]
        if len(layers) == 2:
            layer = keras_rnn.Bidirectional(layers[0])
            layer.build((None, None, directions[0].input_size))
            layer.set_weights(layers[0].get_weights() + layers[1].get_weights())
        storage = bytes(state_dict[prefix + "weight_ih_l0"].untyped_storage())
        assert weights.to_cudnn(weights.from_keras(layer)).tobytes() == storage
        assert flat_buffer(state_dict, prefix).tobytes() == storage


STOCK_LAYERS = {
    "gru": lambda **kw: keras.layers.GRU(4, **kw),
    "reset before": lambda **kw: keras.layers.GRU(
        4, "relu", "hard_sigmoid", reset_after=False, **kw
    ),
    "no bias": lambda **kw: keras.layers.GRU(4, use_bias=False, **kw),
    "simple": lambda **kw: keras.layers.SimpleRNN(4, "sigmoid", **kw),
    "bidirectional": lambda **kw: keras.layers.Bidirectional(keras.layers.GRU(4, **kw)),
    "stack": lambda **kw: keras.layers.RNN([keras.layers.GRUCell(4) for _ in "ab"], **kw),
}


@pytest.mark.parametrize("make", STOCK_LAYERS.values(), ids=STOCK_LAYERS)
def test_stock_layers(make):
    layer = make(return_sequences=True)
    layer.build(X.shape)
    w = weights.from_keras(randomize(layer))
    assert_close(w.run(X), layer(X))
    back = weights.to_keras(w, return_sequences=True)
    assert_close(back(X), layer(X))
    assert_close(back.get_weights(), layer.get_weights(), 0)


def test_no_biases_become_zeros_and_nothing_is_shared():
    w_input = normal(6, 3)
    w = weights.from_canonical(w_input, normal(6, 2), None, None)
    w_input[:] = 0
    weights.to_canonical(w).w_recur[:] = 0
    expected = np.concatenate([normal(18), normal(12), np.zeros(12, "float32")])
    assert weights.to_cudnn(w).tobytes() == expected.tobytes()


def built(layer):
    layer.build(X.shape)
    return layer


def gru(**hints):
    return weights.from_canonical(normal(6, 3), normal(6, 2), normal(6), normal(6), **hints)


def stack():
    return weights.from_cudnn(normal(78), "gru", 3, 2, num_layers=2)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: weights.to_cudnn(gru(reset_after=False)), "reset gate after"),
        (lambda: weights.to_cudnn(gru(activation="relu")), "uses tanh, not relu"),
        (lambda: weights.to_cudnn(gru(recurrent_activation="hard_sigmoid")), "not hard_sigmoid"),
        (lambda: weights.from_cudnn(normal(41), "gru", 3, 2), "has 42 numbers, .* has 41"),
        (lambda: weights.from_cudnn(normal(42), "gated", 3, 2), "`cell` must be one of"),
        (lambda: weights.from_cudnn(normal(42), "gru", 3, 0), "positive integer"),
        (lambda: weights.from_cudnn(b"1234", "gru", 3, 2), "np.frombuffer"),
        (lambda: weights.from_cudnn(np.arange(42), "gru", 3, 2), "float32"),
        (lambda: weights.from_cudnn(normal(42) * np.nan, "gru", 3, 2), "NaN or infinity"),
        (lambda: weights.from_canonical(normal(3, 6), normal(2, 6), None, None), "use from_keras"),
        (
            lambda: weights.from_canonical(normal(6, 3), normal(6, 2), normal(5), None),
            r"shape \(6,\)",
        ),
        (lambda: gru(activation="gelu"), "must be one of"),
        (lambda: gru().run(normal(2, 6, 4)), r"\(batch, steps, 3\)"),
        (lambda: gru().run(X, normal(1, 2)), r"\(1, 2, 2\)"),
        (lambda: weights.to_canonical(stack()), "`layer` must be from 0 to 1"),
        (lambda: weights.to_canonical(gru(), direction="backward"), "`direction` must be"),
        (lambda: weights.to_keras(gru(), activation="relu"), "The weights decide activation"),
        (lambda: weights.to_keras(stack(), go_backwards=True), "go_backwards"),
        (lambda: weights.from_keras(keras_rnn.GRU(2)), "no weights yet"),
        (lambda: weights.from_keras(built(keras_rnn.GRU(2, "gelu"))), "gelu"),
        (lambda: weights.from_keras(built(keras_rnn.GRU(2, go_backwards=True))), "go_backwards"),
        (lambda: weights.from_keras([built(keras_rnn.GRU(n)) for n in (3, 4)]), "must be alike"),
        (lambda: weights.from_keras([built(keras_rnn.GRU(2))] * 2), "w_input of layer 1"),
        (lambda: weights.from_keras(keras.layers.Dense(2)), "Received: Dense"),
        (
            lambda: weights.from_keras(built(keras_rnn.Bidirectional(keras_rnn.GRU(2), "sum"))),
            "merge_mode='sum'",
        ),
    ],
)
def test_refusals(action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        action()


def test_weights_do_not_load_tensorflow():
    program = """
        import sys, numpy as np
        from keras_rnn import weights
        weights.from_cudnn(np.ones(42), "gru", 3, 2).run(np.ones((1, 2, 3)))
        print(sorted({"keras", "tensorflow"} & sys.modules.keys()))
    """
    assert run_python(program) == "[]"


@pytest.mark.integration
def test_the_gpu_tests_need_only_numpy_and_pytorch():
    program = """
        import sys, pytest
        absent = "tensorflow keras tf_keras h5py onnx safetensors ml_dtypes wrapt rich jax"
        sys.modules.update(dict.fromkeys(absent.split()))
        sys.exit(pytest.main(["-m", "gpu", "-p", "no:cacheprovider", sys.argv[1]]))
    """
    summary = run_python(
        program, ROOT / "tests", CUDA_VISIBLE_DEVICES="", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
    )
    assert "needs a GPU" in summary
    assert "64 skipped" in summary
