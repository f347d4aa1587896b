"""Checkpoints that TensorFlow's Saver wrote, under the names that tf.contrib.cudnn_rnn used."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, normal
from weights.oracles import Case, for_cases, torch_module, torch_output

from keras_rnn import weights

tf1 = tf.compat.v1


def checkpoint(folder, arrays):
    with tf.Graph().as_default(), tf1.Session() as session:
        variables = {name: tf1.Variable(array) for name, array in arrays.items()}
        session.run(tf1.global_variables_initializer())
        return tf1.train.Saver(variables).save(session, str(folder / "model.ckpt"), global_step=7)


def run_and_save(network, folder):
    with tf.Graph().as_default(), tf1.Session() as session:
        outputs = network()
        variables = enumerate(tf1.global_variables())
        session.run([v.assign(normal(*v.shape, seed=n) / 2) for n, v in variables])
        return tf1.train.Saver().save(session, str(folder / "model")), session.run(outputs)


def cell_variables(cell, w_input, w_recur, b_input, b_recur):
    kernel, bias, units = np.vstack([w_input.T, w_recur.T]), b_input + b_recur, w_recur.shape[1]
    if cell == "rnn":
        return {"basic_rnn_cell": (kernel, bias)}
    if cell == "lstm":
        order = np.arange(4 * units).reshape(4, units)[[0, 2, 1, 3]].ravel()
        return {"cudnn_compatible_lstm_cell": (kernel[:, order], bias[order])}
    name, n = "cudnn_compatible_gru_cell", 2 * units
    return {
        f"{name}/gates": (kernel[:, :n], bias[:n]),
        f"{name}/candidate/input_projection": (w_input[n:].T, b_input[n:]),
        f"{name}/candidate/hidden_projection": (w_recur[n:].T, b_recur[n:]),
    }


@for_cases(seed=9)
@pytest.mark.integration
def test_canonical_and_opaque(case, tmp_path):
    module = torch_module(case := case._replace(bias=True))
    parts = [[parameter.detach().numpy() for parameter in part] for part in module.all_weights]
    buffer = np.concatenate([a.ravel() for n in (0, 2) for part in parts for a in part[n : n + 2]])
    arrays = {"only/opaque_kernel": buffer, "both/cudnn/opaque_kernel": buffer}
    for index, part in enumerate(parts):
        scope = f"rnn/multi_rnn_cell/cell_{index}"
        if case.bidirectional:
            side = ("fw", "bw")[index % 2]
            scope = f"stack_bidirectional_rnn/cell_{index // 2}/bidirectional_rnn/{side}"
        for name, (kernel, bias) in cell_variables(case.cell, *part).items():
            own = {"kernel": kernel, "bias": bias, "kernel/Adam": 0 * kernel}
            arrays |= {f"both/cudnn/{scope}/{name}/{key}": array for key, array in own.items()}
    prefix, expected = checkpoint(tmp_path, arrays), torch_output(module, case.x)

    assert_close(weights.load(prefix, "both/cudnn", **case.hints).run(case.x), expected)
    sizes = {"cell": case.cell, "input_size": case.inputs, "hidden_size": case.units}
    sizes |= {"num_layers": case.layers, "bidirectional": case.bidirectional}
    assert_close(weights.load(prefix, "only", **sizes, **case.hints).run(case.x), expected)
    with pytest.raises(ValueError, match=f"records no sizes, and this one has {len(buffer)}"):
        weights.load(prefix, "only")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["GRUCell", "BasicRNNCell", "LSTMCell"])
def test_tensorflows_own_cells(kind, tmp_path):
    cells = pytest.importorskip("tf_keras.src.layers.rnn.legacy_cells")
    # tf.contrib's CudnnCompatibleLSTMCell was an LSTM cell with these two arguments.
    arguments = (
        {"forget_bias": 0, "name": "cudnn_compatible_lstm_cell"} if kind == "LSTMCell" else {}
    )
    x = Case("gru").x

    def network():
        stack = cells.MultiRNNCell([getattr(cells, kind)(4, **arguments) for _ in range(2)])
        with tf1.variable_scope("encoder"):
            return tf1.nn.dynamic_rnn(stack, tf.constant(x), dtype=tf.float32)[0]

    prefix, expected = run_and_save(network, tmp_path)
    for path in (prefix, tmp_path, *tmp_path.glob("model.*")):
        assert_close(weights.load(path, "encoder", activation="tanh").run(x), expected)


@pytest.mark.filterwarnings("ignore")
def test_plain_cells_of_two_sizes_in_two_directions(tmp_path):
    cells = pytest.importorskip("tf_keras.src.layers.rnn.legacy_cells")
    x = Case("gru").x

    def network():
        stacks = [cells.MultiRNNCell([cells.GRUCell(4), cells.GRUCell(2)]) for _ in range(2)]
        return tf1.nn.bidirectional_dynamic_rnn(*stacks, tf.constant(x), dtype=tf.float32)[0]

    prefix, outputs = run_and_save(network, tmp_path)
    for side, expected in zip(("fw", "bw"), outputs, strict=True):
        first, second = (weights.load(prefix, f"{side}/cell_{n}") for n in range(2))
        assert_close(second.run(first.run(x)), expected)


@pytest.mark.filterwarnings("ignore")
def test_two_networks_in_one_scope(tmp_path):
    cell = pytest.importorskip("tf_keras.src.layers.rnn.legacy_cells").GRUCell
    x = Case("gru").x

    def network():
        with tf1.variable_scope("encoder"):
            y, _ = tf1.nn.bidirectional_dynamic_rnn(
                cell(2), cell(2), tf.constant(x), dtype="float32"
            )
            return tf1.nn.dynamic_rnn(cell(2), tf.concat(y, -1), dtype="float32")[0]

    prefix, expected = run_and_save(network, tmp_path)
    first, second = weights.load_all(prefix).values()
    assert_close(second.run(first.run(x)), expected)


def test_refusals(tmp_path):
    prefix = checkpoint(
        tmp_path, {"rnn/lstm_cell/kernel": normal(5, 8), "rnn/lstm_cell/bias": normal(8)}
    )
    with pytest.raises(ValueError, match="forget_bias"):
        weights.load(prefix)
    (index := tmp_path / "model.ckpt-7.index").write_bytes(index.read_bytes()[:-9])
    with pytest.raises(ValueError, match="truncated"):
        weights.load(prefix)


@pytest.mark.filterwarnings("ignore")
def test_keras_layers_in_a_checkpoint_and_a_saved_model(tmp_path):
    layers, x = pytest.importorskip("tf_keras").layers, Case("gru").x
    with tf.Graph().as_default(), tf1.Session() as session:
        gru = layers.GRU(
            2, recurrent_activation="hard_sigmoid", reset_after=False, return_sequences=True
        )
        y = layers.Bidirectional(gru, name="both")(inputs := tf1.placeholder("float32", x.shape))
        variables = enumerate(tf1.global_variables())
        session.run([v.assign(normal(*v.shape, seed=n) / 2) for n, v in variables])
        expected = session.run(y, {inputs: x})
        prefix = tf1.train.Saver().save(session, str(tmp_path / "model"))
        tf1.saved_model.simple_save(session, str(tmp_path / "saved"), {"x": inputs}, {"y": y})
    for path in (prefix, tmp_path / "saved"):
        assert_close(weights.load(path, "both").run(x), expected)


def test_a_cell_with_further_variables(tmp_path):
    cell = {"kernel": normal(5, 2), "bias": normal(2), "bias/Adam_1": normal(2)}
    arrays = {f"{scope}/basic_rnn_cell/{key}": cell[key] for scope in "ab" for key in cell}
    arrays |= {"a/dense/kernel": normal(2, 2), "b/basic_rnn_cell/LayerNorm/gamma": normal(2)}
    with pytest.warns(UserWarning, match="Left out layer 'b'.*LayerNorm/gamma"):
        assert list(weights.load_all(checkpoint(tmp_path, arrays), activation="tanh")) == ["a"]
