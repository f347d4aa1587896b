"""Any mask reaches cuDNN on every backend, and gives the results of Keras's own loop."""

import cudnn_stand_in
import keras
import numpy as np
import pytest
from support import BACKEND, XLA, assert_close, normal, ours_and_stock, outputs_and_gradients

import keras_rnn
from keras_rnn.backends import framework

pytestmark = pytest.mark.skipif(
    XLA or not framework.current().cudnn_kinds, reason="Keras does not call cuDNN here"
)

NAMES = [kind.upper() for kind in framework.current().cudnn_kinds]
# The rows are whole, padded on the right, on the left and on both sides, with holes, and empty.
ROWS = "11111", "11000", "00011", "00100", "10101", "00000"
MASK = np.array([[step == "1" for step in row] for row in ROWS])
X = normal(*MASK.shape, 3)
FLAGS = "return_sequences", "go_backwards", "zero_output_for_mask"


@pytest.fixture
def cudnn_runs(monkeypatch):
    if BACKEND == "tensorflow":
        pytest.importorskip("torch", reason="needs PyTorch, which stands in for cuDNN")
    return cudnn_stand_in.install(monkeypatch.setattr)


def make_pair(name, wrap=lambda _, layer: layer, **arguments):
    """Ours must call cuDNN, and the stock layer must not."""

    def make(m):
        return wrap(m, getattr(m, name)(4, **{"use_cudnn": m is keras_rnn, **arguments}))

    return ours_and_stock(make, X.shape)


def states_for(name, directions=1):
    count = directions * (2 if name == "LSTM" else 1)
    return [normal(len(X), 4, seed=seed) for seed in range(count)]


@pytest.mark.integration(but=4)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("flags", range(8))
@pytest.mark.release(but=8)
def test_outputs_states_and_gradients_whatever_the_padding_holds(name, flags, cudnn_runs):
    arguments = {flag: bool(flags >> bit & 1) for bit, flag in enumerate(FLAGS)}
    ours, stock = make_pair(name, return_state=True, dropout=0.3, seed=1, **arguments)
    call = {"states": states_for(name), "mask": keras.ops.array(MASK), "training": True}
    expected = outputs_and_gradients(stock, X, **call)
    assert not cudnn_runs
    spoiled = np.where(MASK[..., None], X, np.float32([np.nan, np.inf, 1e30]))
    assert_close(outputs_and_gradients(ours, spoiled, **call), expected)
    assert cudnn_runs == ["float32"]


@pytest.mark.parametrize("name", NAMES)
def test_both_directions(name, cudnn_runs):
    flags = {"return_sequences": True, "return_state": True, "use_bias": name == "GRU"}
    pair = make_pair(name, lambda m, layer: m.Bidirectional(layer), **flags)
    call = {"states": states_for(name, 2), "mask": keras.ops.array(MASK)}
    assert_close(*(outputs_and_gradients(layer, X, **call) for layer in pair))
    assert len(cudnn_runs) == 2


@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
def test_long_padding_leaves_the_cell_state_exactly_as_it_was(dtype, cudnn_runs):
    ours, _ = make_pair("LSTM", return_state=True, dtype=dtype)
    ours.set_weights([1000 * weight for weight in ours.get_weights()])
    mask = np.tile(np.arange(305) < 5, (len(X), 1))
    padded = ours(np.pad(X, [(0, 0), (0, 300), (0, 0)]), mask=mask)
    assert_close(padded, ours(X, mask=mask[:, :5]), tolerance=1e-6)
    assert len(cudnn_runs) == 2


@pytest.mark.parametrize("name", NAMES)
def test_a_stateful_layer_carries_its_states_over_any_mask(name, cudnn_runs):
    pair = make_pair(name, stateful=True)
    for mask in (MASK[::-1].copy(), MASK):
        assert_close(*([layer(X, mask=mask), *(s.value for s in layer.states)] for layer in pair))
    assert len(cudnn_runs) == 2


@pytest.mark.parametrize(
    ("dtype", "tolerance", "on_jax"),
    [("mixed_float16", 2**-7, ["float32"]), ("float64", 1e-10, [])],
)
def test_other_dtypes_reach_only_a_call_that_has_them(dtype, tolerance, on_jax, cudnn_runs):
    flags = {"return_sequences": True, "return_state": True}
    ours, _ = make_pair("LSTM", dtype=dtype, use_cudnn="auto", **flags)
    x = X.astype(ours.variable_dtype)
    _, stock = make_pair("LSTM", dtype=ours.variable_dtype, **flags)
    results = [outputs_and_gradients(each, x, mask=keras.ops.array(MASK)) for each in (ours, stock)]
    assert_close(*results, tolerance)
    assert cudnn_runs == (on_jax if BACKEND == "jax" else [ours.compute_dtype])
    assert ("cuDNN, because it runs on a GPU" in keras_rnn.explain(ours)) == bool(cudnn_runs)
