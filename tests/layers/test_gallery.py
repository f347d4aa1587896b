"""The gallery's cells and the layers of ncps agree with Keras's loop and with other packages."""

import importlib
import sys

import keras
import numpy as np
import pytest
from keras import layers
from support import (
    BACKEND,
    ROOT,
    assert_close,
    normal,
    only_tensorflow,
    ours_and_stock,
    outputs_and_gradients,
    randomize,
    release_from,
    to_numpy,
    traced,
)

import keras_rnn

pytestmark = pytest.mark.integration
sys.path.append(str(ROOT / "examples/cells"))
CELLS = {
    "layer_norm_lstm": ("LayerNormLSTMCell", 6),
    "peephole_lstm": ("PeepholeLSTMCell", 6, 4),
    "reset_lstm": ("ResetLSTMCell", 6),
    "min_gru": ("MinGRUCell", 5),
    "slstm": ("SLSTMCell", 6, 2),
    "mamba": ("MambaCell", 5, 3),
}
X = normal(3, 17, 5)  # An eager call compiles its cell for so many steps.


def cell_of(name):
    cls, *arguments = CELLS[name]
    return getattr(importlib.import_module(name), cls)(*arguments)


def run(name, x=X, change=lambda cell: None):
    """Returns a cell with random weights, and its outputs in our layer."""
    layer = keras_rnn.RNN(cell_of(name), return_sequences=True)
    layer.build(x.shape)
    change(randomize(layer).cell)
    return layer.cell, layer(x)


def in_torch(*values):
    torch = pytest.importorskip("torch")
    return [torch.tensor(keras.ops.convert_to_numpy(value)) for value in values]


def test_the_gallery_is_in_the_manual():
    files = sorted(path.stem for path in ROOT.glob("examples/cells/*.py"))
    page = (ROOT / "docs/custom-cells.md").read_text("utf-8")
    assert files == sorted(CELLS)
    assert all(f"](../examples/cells/{name}.py)\n" in page for name in files)


@pytest.mark.release(but=3)
@pytest.mark.parametrize("name", CELLS)
def test_a_cell_is_compiled_and_agrees_with_keras(name):
    ours, stock = ours_and_stock(
        lambda module: module.RNN(cell_of(name), return_sequences=True, return_state=True), X.shape
    )
    results = [traced(lambda x=x: outputs_and_gradients(x, X))() for x in (ours, stock)]
    assert_close(*results, floor=0.01)
    assert "fused" in keras_rnn.explain(ours)


@pytest.mark.release(but=1)
@pytest.mark.parametrize("name", CELLS)
def test_a_cell_trains_and_is_saved(name, tmp_path):
    keras.utils.set_random_seed(0)
    model = keras_rnn.Sequential([keras.Input((None, 5)), keras_rnn.RNN(cell_of(name))])
    model.add(layers.Dense(1))
    model.compile(keras.optimizers.Adam(0.02), "mse")
    losses = model.fit(X, X[:, -1, 0], epochs=20, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
    model.save(path := tmp_path / "model.keras")
    assert_close(keras.models.load_model(path)(X), model(X))


def test_the_layer_norm_lstm_against_the_operations_of_pytorch():
    torch = pytest.importorskip("torch")
    cell, y = run("layer_norm_lstm")
    x, kernel, recurrent_kernel = in_torch(X, cell.kernel, cell.recurrent_kernel)

    def normalized(a, norm):
        return torch.layer_norm(a, a.shape[-1:], *in_torch(norm.gamma, norm.beta), 1e-5)

    # PyTorch's own cell does the gates, with the identity for its input's weights.
    h = c = torch.zeros(3, 6)
    for t in range(X.shape[1]):
        a = normalized(x[:, t] @ kernel, cell.input_norm)
        a += normalized(h @ recurrent_kernel, cell.recurrent_norm)
        h, c = torch.lstm_cell(a, (h, c), torch.eye(24), torch.zeros(24, 6))
        h = a[:, 18:].sigmoid() * normalized(c, cell.output_norm).tanh()
        assert_close(y[:, t], h)


def torch_lstm(cell, **arguments):
    torch = pytest.importorskip("torch")
    lstm = torch.nn.LSTM(cell.kernel.shape[0], cell.units, batch_first=True, **arguments)
    extra = [cell.projection] if arguments else []
    kernel, recurrent, bias, *extra = in_torch(
        cell.kernel, cell.recurrent_kernel, cell.bias, *extra
    )
    values = kernel.T, recurrent.T, bias, 0 * bias, *(matrix.T for matrix in extra)
    lstm.load_state_dict(dict(zip(lstm.state_dict(), values, strict=True)))
    return lambda x: lstm(*in_torch(x))[0]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_the_projection_against_pytorch():
    cell, y = run("peephole_lstm", change=lambda cell: cell.peepholes.assign(np.zeros((3, 6))))
    assert_close(y, torch_lstm(cell, proj_size=4)(X))


@only_tensorflow
@pytest.mark.filterwarnings("ignore:`tf.nn.rnn_cell")
def test_the_peepholes_against_tensorflow_1():
    old = pytest.importorskip("tf_keras.src.layers.rnn.legacy_cells")
    cell, y = run("peephole_lstm")
    theirs = old.LSTMCell(6, use_peepholes=True, num_proj=4, forget_bias=0.0)
    theirs.build((None, 5))
    kernel, recurrent_kernel, bias, peepholes, projection = cell.get_weights()

    def reordered(array):
        i, f, g, o = np.split(array, 4, axis=-1)
        return np.concatenate([i, g, f, o], axis=-1)

    both = reordered(np.concatenate([kernel, recurrent_kernel]))
    theirs.set_weights([both, reordered(bias), *peepholes[[1, 0, 2]], projection])
    states = theirs.zero_state(3, "float32")
    for t in range(X.shape[1]):
        expected, states = theirs(keras.ops.convert_to_tensor(X[:, t]), states)
        assert_close(y[:, t], expected)


def test_each_episode_against_pytorch():
    x, borders = X.copy(), [[0, 17], [0, 5, 6, 17], [0, 16, 17]]
    x[..., -1] = [[t in row[1:] for t in range(17)] for row in borders]
    cell, y = run("reset_lstm", x)
    lstm = torch_lstm(cell.lstm)
    for row, own in enumerate(borders):
        episodes = np.split(x[row, :, :-1], own[1:-1])
        assert_close(y[row], np.concatenate([to_numpy(lstm(each)) for each in episodes]))


def test_min_gru_against_mingru_pytorch():
    theirs = pytest.importorskip("minGRU_pytorch").minGRU(5)
    cell, y = run("min_gru", change=lambda cell: cell.bias.assign(np.zeros(10)))
    x, kernel = in_torch(X, cell.kernel)
    theirs.load_state_dict({"to_hidden_and_gate.weight": kernel.T})
    assert_close(y, theirs(x))


@pytest.mark.parametrize("scale", [1, 100])  # Without the stabilizer, the large one overflows.
def test_slstm_against_xlstm(scale):
    theirs = pytest.importorskip("xlstm.blocks.slstm.src.vanilla")
    cell, y = run("slstm", scale * X)
    x, kernel, recurrent, bias = in_torch(scale * X, *cell.weights)
    by_head = recurrent.flatten(2).transpose(1, 2)
    step = theirs.slstm_pointwise_function_registry["slstm"]
    states = x.new_zeros(4, 3, 6)
    history, *_ = theirs.slstm_forward(x.transpose(0, 1) @ kernel, states, by_head, bias, step)
    assert_close(y, history[0, 1:].transpose(0, 1))


def test_mamba_against_mambapy():
    mamba = pytest.importorskip("mambapy.mamba")
    theirs = mamba.MambaBlock(mamba.MambaConfig(d_model=5, n_layers=1, d_state=3))
    cell, y = run("mamba")
    names = "in_proj.weight", "conv1d.weight", "conv1d.bias", "x_proj.weight", "dt_proj.weight"
    names += "dt_proj.bias", "A_log", "D", "out_proj.weight"
    weights = {name: w.t() for name, w in zip(names, in_torch(*cell.weights), strict=True)}
    theirs.load_state_dict(weights | {"conv1d.weight": weights["conv1d.weight"][:, None]})
    assert_close(y, theirs(*in_torch(X)))


NCPS = {
    "LTC": lambda ncps, wirings: ncps.LTC(wirings.AutoNCP(8, 2), ode_unfolds=2),
    "CfC": lambda ncps, _: ncps.CfC(6, backbone_units=8, return_sequences=True),
    "wired CfC": lambda ncps, wirings: ncps.CfC(wirings.AutoNCP(8, 2)),
    "LTC with a memory": lambda ncps, _: ncps.LTC(4, mixed_memory=True),
    "CfC with a memory": lambda ncps, _: ncps.CfC(4, mixed_memory=True, mode="pure"),
}


@pytest.mark.parametrize("name", release_from(2, NCPS))
def test_the_layers_of_ncps(name, tmp_path):
    if BACKEND == "jax" and "memory" in name:
        pytest.skip("there the layer fails in stock Keras, since its step nests the states")
    keras.utils.set_random_seed(0)
    layer = NCPS[name](*map(pytest.importorskip, ("ncps.keras", "ncps.wirings")))
    stock = keras.Sequential([keras.Input((None, 5)), layer])
    stock.set_weights(stock.get_weights())  # On JAX, some of an LTC's begin as integers.
    keras_rnn.accelerate(stock).save(path := tmp_path / "model.keras")
    fast = keras.models.load_model(path)
    assert isinstance(fast.layers[0], type(layer))
    results = [traced(lambda x=x: outputs_and_gradients(x, X))() for x in (fast, stock)]
    assert_close(*results, floor=0.1)  # The terms of an LTC's small gradients cancel.
    assert "fused" in keras_rnn.explain(fast)
