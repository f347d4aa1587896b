"""A state_dict as nested lists in JSON, against the PyTorch module that it came from."""

import json

import keras
import numpy as np
import pytest
from support import assert_close, normal

from keras_rnn import cli, weights

torch = pytest.importorskip("torch")
X = normal(2, 20, 1)


def amplifier(cell="LSTM"):
    """Returns a module, its checkpoint as GuitarML writes it, and a Keras model to fill."""
    torch.manual_seed(0)
    recurrent = getattr(torch.nn, cell)(1, 4, num_layers=2, batch_first=True)
    net = torch.nn.ModuleDict({"rec": recurrent, "lin": torch.nn.Linear(4, 1)})
    checkpoint = {
        "model_data": {"model": "SimpleRNN", "skip": 0, "unit_type": cell, "bias_fl": True},
        "state_dict": {key: value.tolist() for key, value in net.state_dict().items()},
    }
    stack = [getattr(keras.layers, cell)(4, return_sequences=True) for _ in range(2)]
    return (
        net,
        checkpoint,
        keras.Sequential([keras.Input((None, 1)), *stack, keras.layers.Dense(1)]),
    )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "amplifier.json"


@pytest.mark.integration(but=3)
@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
@pytest.mark.parametrize("form", ["lists", "checkpoint", "file", "windows", "settings first"])
def test_it_fills_a_model(cell, form, path):
    net, checkpoint, model = amplifier(cell)
    if form == "settings first":
        checkpoint = {"config": {"sizes": [4, 4], "loss": float("nan")}} | checkpoint
    text = json.dumps(checkpoint, indent=1, sort_keys=form == "windows")
    path.write_bytes(
        ("\ufeff" + text.replace("\n", "\r\n") if form == "windows" else text).encode()
    )
    source = {"lists": checkpoint["state_dict"], "checkpoint": checkpoint}.get(form, path)
    weights.assign_model(model, source)
    assert_close(model(X), net.lin(net.rec(torch.tensor(X))[0]).detach(), 1e-5)
    assert isinstance(checkpoint["state_dict"]["lin.bias"], list)


def test_load_inspect_and_convert_take_it(path, capsys):
    net, checkpoint, _ = amplifier()
    path.write_text(json.dumps(checkpoint))
    assert_close(weights.load(path).run(X), net.rec(torch.tensor(X))[0].detach(), 1e-5)
    assert not cli.main(["inspect", str(path)])
    assert "state_dict in JSON" in capsys.readouterr().out
    assert not cli.main(["convert", str(path), str(path.with_suffix(".pt"))])
    for key, value in torch.load(path.with_suffix(".pt")).items():
        assert torch.equal(value, net.rec.state_dict()[key])


def test_lists_beside_tensors_stay_bookkeeping():
    net, _, model = amplifier()
    weights.assign_model(model, {"model": net.state_dict(), "loss": {"weight": [0.5, 2.0]}})
    assert_close(model(X), net.lin(net.rec(torch.tensor(X))[0]).detach(), 1e-5)


def test_a_parameter_without_axes_is_not_overlooked():
    _, checkpoint, model = amplifier()
    with pytest.raises(ValueError, match="gain"):
        weights.assign_model(model, checkpoint["state_dict"] | {"gain": 0.5})


def test_two_state_dicts_need_a_choice(path):
    _, checkpoint, model = amplifier()
    path.write_text(json.dumps(checkpoint | {"average": amplifier()[1]["state_dict"]}))
    for read in weights.load, lambda path: weights.assign_model(model, path):
        with pytest.raises(ValueError, match="average"):
            read(path)
    assert weights.load(path, "average.rec").hidden_size == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[1, 2, 3, 4], [1]]", "is ragged.*axis 1.*tolist"),
        ("[[1, 2, 3, [4]]]", "is ragged.*axis 2.*tolist"),
        ('[[1, 2, 3, "4"]]', "holds '4' in place of a number.*tolist"),
        ('"AAAA"', "holds 'AAAA' in place of a number"),
        ("[[1, 2, 3, null]]", "holds None in place of a number"),
        ("[[1, 2, 3, true]]", "holds True in place of a number"),
        ("[[1, 2, 3, NaN]]", "holds nan, which is not finite.*earlier checkpoint"),
        ("[[1, 2, 3, 1e39]]", r"holds 1e\+39, which is not finite"),
        pytest.param(f"[[1, 2, 3, {10**400}]]", "holds 10+, which is not finite", id="integer"),
        pytest.param("[" * 40 + "1" + "]" * 40, "is nested more than 32", id="deep"),
    ],
)
def test_what_is_no_tensor_is_named(text, message, path):
    _, checkpoint, model = amplifier()
    checkpoint["state_dict"]["lin.weight"] = json.loads(text)
    path.write_text(json.dumps(checkpoint))
    before = model.get_weights()
    for source in path, checkpoint:
        with pytest.raises(ValueError, match=f"lin.weight {message}"):
            weights.assign_model(model, source)
    assert all(map(np.array_equal, before, model.get_weights()))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"lin.bias": [1], "lin.bias": [2]}', "'lin.bias' 2 times.*Remove all but one"),
        ('{"lin.bias": [1, ', "truncated or damaged"),
        ('{"layers": [{"weights": [1, 2]}]}', "holds no state_dict.*tolist"),
        ("{}", "holds no state_dict"),
        pytest.param('{"lin.bias": ' + "[" * 200_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(text, message, path):
    path.write_text(text)
    with pytest.raises(ValueError, match=f"amplifier.json: .*{message}"):
        weights.load(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_an_architecture_from_keras_is_told_apart(encoding, path):
    model = amplifier()[2]
    path.write_text(model.to_json(), encoding)
    with pytest.raises(ValueError, match="architecture from Keras's `to_json`"):
        weights.assign_model(model, path)
