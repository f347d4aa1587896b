import keras
import numpy as np
import pytest
import torch
from support import assert_close, normal, randomize
from system import make_link
from weights.oracles import (
    Case,
    for_cases,
    keras_model,
    onnx_runtime_outputs,
    torch_module,
    torch_output,
)

from keras_rnn import weights

onnx = pytest.importorskip("onnx")
helper = onnx.helper
X = normal(2, 4, 3)


def node_model(operator="GRU", extra=None, inputs=("W", "R", "B"), before=(), **settings):
    """One node of 2 units that reads x (T, B, 3)."""
    count = 2 if settings.get("direction") == "bidirectional" else 1
    rows = 2 * {"RNN": 1, "GRU": 3, "LSTM": 4}[operator]
    shapes = {"W": (count, rows, 3), "R": (count, rows, 2), "B": (count, 2 * rows)}
    arrays = {name: normal(*shape, seed=ord(name)) for name, shape in shapes.items()} | (
        extra or {}
    )
    graph = helper.make_graph(
        [*before, helper.make_node(operator, ["x", *inputs], ["y"], hidden_size=2, **settings)],
        "graph",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [None, None, 3])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 14)])


def node_output(model):
    (y,) = onnx_runtime_outputs(model, X.swapaxes(0, 1))
    return y.transpose(2, 0, 1, 3).reshape(2, 4, -1)


@pytest.mark.filterwarnings("ignore")  # the exporter has much to say
@for_cases(seed=8)
@pytest.mark.integration
def test_what_pytorch_exports(case, tmp_path):
    module, path = torch_module(case), tmp_path / "m.onnx"
    folds = case.layers > 1  # otherwise the graph computes the weights from PyTorch's
    torch.onnx.export(
        module, (torch.tensor(case.x),), path, dynamo=False, do_constant_folding=folds
    )
    w = weights.load(path, list(weights.load_all(path)))
    assert_close(w.run(case.x), torch_output(module, case.x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["gru", "lstm"])
@pytest.mark.integration
def test_what_tf2onnx_exports(kind):
    tf2onnx, tf_keras = pytest.importorskip("tf2onnx"), pytest.importorskip("tf_keras")
    import tensorflow as tf

    model = randomize(keras_model(tf_keras, Case(kind)))
    signature = [tf.TensorSpec((None, None, 3))]
    exported, _ = tf2onnx.convert.from_function(tf.function(model), signature, opset=15)
    assert_close(weights.from_onnx(exported).run(X), model(X))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("operator", ["GRU", "RNN", "LSTM"])
def test_default_attributes_and_directions(operator, direction):
    model = node_model(operator, direction=direction)
    w = weights.from_onnx(model)
    assert w.reset_after is (False if operator == "GRU" else None)
    assert_close(w.run(X), node_output(model))
    assert_close(onnx_runtime_outputs(weights.to_onnx(w), X), [node_output(model)])


def test_reverse_is_not_lost(tmp_path):
    onnx.save(model := node_model("LSTM", direction="reverse"), path := tmp_path / "m.onnx")
    w = weights.load(path)
    for convert in (weights.to_cudnn, weights.to_torch, weights.to_keras):
        with pytest.raises(ValueError, match="reverse=False"):
            convert(w)
    layer = weights.to_keras(weights.load(path, reverse=False), return_sequences=True)
    assert_close(keras.ops.flip(layer(X[:, ::-1]), 1), node_output(model))
    weights.save(w, tmp_path / "w.npz")
    assert_close(weights.load(tmp_path / "w.npz").run(X), node_output(model))


def test_batch_major_layout():
    from onnx.reference import ReferenceEvaluator

    model = node_model(layout=1, linear_before_reset=1)
    (y,) = ReferenceEvaluator(model).run(None, {"x": X})
    assert_close(weights.from_onnx(model).run(X), y[:, :, 0])


def test_activations_with_parameters():
    model = node_model("LSTM", activations=["HardSigmoid", "Relu", "Relu"])
    w = weights.from_onnx(model)
    assert w.recurrent_activation == "keras2_hard_sigmoid"
    assert_close(w.run(X), node_output(model))
    assert weights.from_onnx(node_model("RNN", activations=["Relu", "Relu"])).activation == "relu"


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("function", "parameters"),
    [("Elu", [1.0]), ("Affine", [1.0, 0.0]), ("HardSigmoid", [1 / 6, 0.5])],
)
def test_onnx_runtime_runs_simple_rnns_with_an_alpha(function, parameters, direction):
    count = 2 if direction == "bidirectional" else 1
    names = "activation_alpha", "activation_beta"
    settings = {name: [value] * count for name, value in zip(names, parameters, strict=False)}
    model = node_model("RNN", direction=direction, activations=[function] * count, **settings)
    w = weights.from_onnx(model)
    assert_close(w.run(X), node_output(model))
    assert_close(onnx_runtime_outputs(weights.to_onnx(w), X), [node_output(model)])


def test_a_node_in_a_branch_with_weights_from_outside():
    scale = helper.make_node("Constant", [], ["scale"], value_float=0.1)
    dequantize = helper.make_node("DequantizeLinear", ["quantized", "scale"], ["V"])
    quantized = (normal(1, 6, 3) * 5).astype(np.int8)
    extra = {"quantized": quantized, "yes": np.array(True)}
    model = node_model(extra=extra, inputs=("V", "R"), before=[scale, dequantize], name="twin")
    node = model.graph.node.pop()
    node.output[0] = "inner"
    output = helper.make_tensor_value_info("inner", onnx.TensorProto.FLOAT, None)
    branch = helper.make_graph([node], "branch", [], [output])
    model.graph.node.append(
        helper.make_node("If", ["yes"], ["y"], then_branch=branch, else_branch=branch)
    )
    assert_close(weights.from_onnx(model, "twin#2").run(X), node_output(model))


def test_a_node_in_a_local_function():
    model = node_model()
    node = model.graph.node.pop()
    function = helper.make_function("own", "Step", node.input, ["y"], [node], model.opset_import)
    model.functions.append(function)
    model.opset_import.append(helper.make_opsetid("own", 1))
    model.graph.node.append(helper.make_node("Step", node.input, ["y"], domain="own"))
    assert_close(weights.from_onnx(model).run(X), node_output(model))


def test_external_data(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model/m.onnx"
    onnx.save(node_model(), path, save_as_external_data=True, location="data", size_threshold=0)
    assert_close(weights.load(path).run(X), node_output(path))

    model = onnx.load(path, load_external_data=False)
    with pytest.raises(ValueError, match="external file"):
        weights.from_onnx(model)
    outside = path.with_name("data").rename(tmp_path / "data")
    with pytest.raises(ValueError, match="'data', which is missing"):
        weights.load(path)
    for location in ("../data", str(outside), "link"):
        if location == "link":
            make_link(path.with_name("link"), outside)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match="outside the model's folder"):
            weights.load(path)


def test_a_stored_initial_state_needs_a_hint():
    model = node_model(extra={"h": normal(1, 2, 2)}, inputs=("W", "R", "B", "", "h"))
    with pytest.raises(ValueError, match=r"stored state.* give cell='gru'"):
        weights.from_onnx(model)
    w = weights.from_onnx(model, cell="gru")
    assert_close(w.run(X, normal(1, 2, 2)), node_output(model))


def computed_by(operator, *inputs):
    return {"before": [helper.make_node(operator, inputs, ["V"])], "inputs": ("V", "R")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"operator": "LSTM", "extra": {"P": normal(1, 6)}, "inputs": [*"WRB", "", "", "", "P"]},
            "peepholes",
        ),
        ({"operator": "LSTM", "input_forget": 1}, "input_forget"),
        ({"operator": "LSTM", "activations": ["Sigmoid", "Relu", "Tanh"]}, "one function"),
        ({"clip": 3.0}, "a clip"),
        ({"zoneout": 0.1}, "a zoneout attribute"),
        ({"activations": ["Sigmoid", "LeakyRelu"]}, "LeakyRelu"),
        ({"activations": ["HardSigmoid", "Tanh"], "activation_alpha": [0.3]}, "HardSigmoid"),
        ({"extra": {"B": normal(1, 6)}}, "must have the shapes"),
        ({"inputs": ("x", "R")}, "depend on the input 'x'"),
        (computed_by("RandomNormalLike", "W"), "RandomNormalLike"),
        (computed_by("ConstantOfShape", "big") | {"extra": {"big": np.full(3, 2**14)}}, "limit"),
        (computed_by("Tile", "W", "big") | {"extra": {"big": np.full(3, 2**14)}}, "limit"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        weights.from_onnx(node_model(**arguments))
