"""`convert` names the tensors that are no part of what it wrote, whatever the source's format."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from support import normal
from weights.oracles import skip_without_its_package
from weights.test_tf1_checkpoints import checkpoint

from keras_rnn import weights
from keras_rnn.weights.registry import TARGETS

pytestmark = [
    pytest.mark.integration,
    pytest.mark.filterwarnings("ignore:You are saving your model as"),
]


@pytest.fixture
def left(cli, tmp_path):
    def call(source, *options):
        lines = cli("convert", source, tmp_path / "out.npz", "--overwrite", *options).splitlines()
        return "".join(line.removeprefix("Left behind ") for line in lines if "behind" in line)

    return call


def test_state_dicts(left, tmp_path):
    model = torch.nn.ModuleDict({"gru": torch.nn.GRU(3, 2), "head": torch.nn.Linear(2, 1)})
    arrays = {key: value.numpy() for key, value in model.state_dict().items()}
    torch.save(model.state_dict(), tmp_path / "w.pt")
    np.savez(tmp_path / "w.npz", **arrays, epoch=3)
    pytest.importorskip("safetensors.numpy").save_file(arrays, tmp_path / "w.safetensors")
    for path in tmp_path.glob("w.*"):
        count, names = left(path).removesuffix(".").split(": ")
        assert (count, sorted(names.split(", "))) == ("2 tensors", ["head.bias", "head.weight"])

    adam = torch.optim.Adam(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    adam.step()
    torch.save({"net": model.state_dict(), "opt": adam.state_dict(), "epoch": 3}, tmp_path / "w.pt")
    assert left(tmp_path / "w.pt").startswith(
        "20 tensors: net.head.weight, net.head.bias, 18 of training state"
    )


def test_many_tensors_take_one_short_line(left, tmp_path):
    blocks = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(100)))
    model = torch.nn.ModuleDict({"gru": torch.nn.GRU(3, 2), "blocks": blocks})
    torch.save(model.state_dict(), tmp_path / "w.pt")
    assert left(tmp_path / "w.pt") == "200 tensors: blocks.* (200)."
    torch.save(blocks.append(model["gru"]).state_dict(), tmp_path / "w.pt")
    assert left(tmp_path / "w.pt").endswith("7.* (2), and 184 more.")


@pytest.mark.parametrize(
    ("package", "name"),
    [
        *(("keras", name) for name in ("m.keras", "m.weights.h5", "m.h5")),
        *(("tf_keras", name) for name in ("m.keras", "m.h5", "ckpt", "saved")),
    ],
)
def test_keras_files(package, name, left, tmp_path):
    home = pytest.importorskip(package)
    grus = [home.layers.GRU(2, return_sequences=True, name=name) for name in ("one", "two")]
    model = home.Sequential([home.Input((None, 3)), *grus, home.layers.Dense(1, name="head")])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    save = model.save_weights if name in ("m.weights.h5", "ckpt") else model.save
    save(str(tmp_path / name), **({"save_traces": False} if name == "saved" else {}))
    for chosen, counts in [(["one"], [0, 3, 2]), (["one", "two"], [0, 0, 2])]:
        line = left(tmp_path / name, *(f"--name={one}" for one in chosen))
        assert [line.count(f"{layer}/") for layer in ("one", "two", "head")] == counts
        assert line.count(", ") - 3 * ("training state" in line) == sum(counts) - 1
        assert "training state" in line or (home is keras and name == "m.h5")


def test_a_tensorflow_1_checkpoint(left, tmp_path):
    cell = {"kernel": normal(5, 2), "bias": normal(2), "bias/Adam": normal(2)}
    arrays = {f"rnn/basic_rnn_cell/{key}": array for key, array in cell.items()}
    prefix = checkpoint(tmp_path, arrays | {"dense/kernel": normal(2, 2), "global_step": 7})
    found = left(prefix, "--activation", "tanh")
    assert found.startswith("3 tensors: dense/kernel, 2 of training state")


def test_onnx_weights_that_are_computed(left, tmp_path):
    onnx = pytest.importorskip("onnx")
    model = weights.to_onnx(weights.from_cudnn(normal(42), "gru", 3, 2))
    next(one for one in model.graph.initializer if one.name == "gru/W").name = "stored"
    model.graph.node.insert(0, onnx.helper.make_node("Neg", ["stored"], ["gru/W"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(2, 2), "head"))
    onnx.save(model, tmp_path / "w.onnx")
    assert left(tmp_path / "w.onnx") == "1 tensor: head."


@pytest.mark.parametrize("format", [name for name in TARGETS if not name.startswith("cudnn")])
def test_nothing_is_left_of_our_own_files(format, left, tmp_path):
    skip_without_its_package(format)
    w = weights.from_cudnn(normal(180), "gru", 3, 2, num_layers=2, bidirectional=True)
    weights.save(w, tmp_path / "w", format=format)
    assert left(tmp_path / "w") == ""


def test_the_commands_say_which_checkpoint_of_a_folder_they_read(cli, tmp_path):
    cell = tf.train.Checkpoint(
        kernel=tf.Variable(normal(3, 2)), recurrent_kernel=tf.Variable(normal(2, 2))
    )
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(cell=cell), tmp_path, 2)
    latest = [manager.save() for _ in range(2)][-1]
    assert cli("inspect", tmp_path).startswith(f"{latest}: TensorFlow 2 checkpoint, 1 recurrent")
    assert f"Read {latest}." in cli("convert", tmp_path, tmp_path / "w.npz", "--activation", "tanh")
