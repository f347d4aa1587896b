import argparse
import array
import collections
import datetime
import decimal
import fractions
import functools
import json
import os
import pathlib
import random
import re
import uuid
import warnings

import numpy as np
import pytest
import torch
from support import assert_close, normal
from torch.nn.utils import parametrizations, parametrize, prune
from weights.oracles import Case, for_cases, torch_module, torch_output

from keras_rnn import weights

GRU = Case("gru", layers=2)


def prefixed(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


@for_cases(seed=6)
@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors", "npz"])
def test_files(case, form, tmp_path):
    module, path = torch_module(case), tmp_path / "weights.onnx"
    state_dict = prefixed("module.rnn.", module) | {"module.head.weight": torch.ones(2, 2)}
    if form == "safetensors":
        pytest.importorskip("safetensors.torch").save_file(state_dict, path)
    elif form == "npz":
        with path.open("wb") as file:
            np.savez_compressed(file, **state_dict)
    else:
        checkpoint = {"epoch": 3, "args": argparse.Namespace(rate=0.1), "model": state_dict}
        checkpoint |= {"best": np.float64(1), "curve": np.ones(3), "folder": tmp_path}
        checkpoint = collections.defaultdict(list, checkpoint)
        torch.save(checkpoint, path, _use_new_zipfile_serialization=form == "zip")
    assert list(weights.load_all(path, **case.hints)) == ["module.rnn"]
    assert_close(weights.load(path, "rnn", **case.hints).run(case.x), torch_output(module, case.x))


def test_an_lstms_states():
    case = Case("lstm", layers=2, bidirectional=True)
    module = torch_module(case)
    state = normal(4, 2, 4, seed=2), normal(4, 2, 4, seed=3)
    with torch.no_grad():
        expected = module(torch.tensor(case.x), tuple(map(torch.tensor, state)))
    w = weights.from_torch(module.state_dict())
    assert_close(w.run(case.x, state, return_state=True), expected)
    with pytest.raises(ValueError, match=r"pair \(h, c\)"):
        w.run(case.x, state[0])


def test_a_cell():
    cell, h = torch.nn.GRUCell(3, 4), None
    for step in torch.tensor(GRU.x).unbind(1):
        h = cell(step, h).detach()
    assert_close(weights.from_torch(prefixed("step.", cell), "step").run(GRU.x)[:, -1], h)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "derive",
    [
        torch.nn.utils.weight_norm,
        torch.nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda module, name: parametrizations.spectral_norm(module, name, dim=1),
        lambda module, name: parametrizations.weight_norm(module, name, dim=1),
        lambda module, name: parametrizations.weight_norm(module, name, dim=None),
        lambda module, name: prune.l1_unstructured(module, name, 0.5),
    ],
)
def test_derived_parameters(derive):
    module = derive(torch_module(GRU), "weight_hh_l1")
    for parameter in module.parameters():
        parameter.data *= 1 + torch.rand_like(parameter)
    w = weights.from_torch(prefixed("a.", module))
    assert_close(w.run(GRU.x), torch_output(module.eval(), GRU.x))


@pytest.mark.parametrize("raw_key", ["rnn.weight_hh_l0_raw", "rnn.module.weight_hh_l0_raw"])
def test_weight_dropout_keeps_the_whole_matrix_elsewhere(raw_key):
    module = torch_module(GRU)
    state_dict = prefixed("rnn.module.", module) | {raw_key: module.weight_hh_l0}
    state_dict["rnn.module.weight_hh_l0"] = torch.zeros(12, 4)
    assert_close(weights.from_torch(state_dict).run(GRU.x), torch_output(module, GRU.x))


def test_strides_and_offsets(tmp_path):
    module = torch_module(GRU)
    views = {
        k: torch.cat([v, v]).t().contiguous().t()[len(v) :] for k, v in module.state_dict().items()
    }
    torch.save(views, tmp_path / "w.pt")
    assert_close(weights.load(tmp_path / "w.pt").run(GRU.x), torch_output(module, GRU.x))


def test_names():
    first, second = torch_module(GRU), torch_module(GRU, seed=1)
    checkpoint = {"model": prefixed("gru.", first), "ema": [prefixed("gru.", second)]}
    assert_close(
        weights.from_torch(checkpoint, "ema.0.gru").run(GRU.x), torch_output(second, GRU.x)
    )
    for name in (None, "gru", "lstm"):
        with pytest.raises(ValueError, match=r"among: 'model\.gru', 'ema\.0\.gru'"):
            weights.from_torch(checkpoint, name)


@pytest.mark.parametrize("form", ["torch", "safetensors"])
def test_shards(form, tmp_path):
    save = torch.save if form == "torch" else pytest.importorskip("safetensors.torch").save_file
    module = torch_module(GRU)
    files = {key: f"part{n}" for n, key in enumerate(module.state_dict())}
    for key, value in module.state_dict().items():
        save({key: value}, tmp_path / files[key])
    (index := tmp_path / "index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    assert_close(weights.load(index).run(GRU.x), torch_output(module, GRU.x))


def test_the_nonlinearity_is_asked_for():
    state_dict = torch_module(Case("relu")).state_dict()
    with pytest.raises(ValueError, match=r"activation='tanh' .* or activation='relu'"):
        weights.from_torch(state_dict)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert weights.from_torch(state_dict, activation="relu").activation == "relu"
    with pytest.raises(ValueError, match="its activation is tanh"):
        weights.from_torch(torch_module(GRU).state_dict(), activation="relu")


@pytest.mark.filterwarnings("error")
def test_a_module_tells_its_nonlinearity():
    modules = {kind: torch_module(Case(kind, layers=2)) for kind in ("relu", "tanh", "lstm")}
    cell = torch.nn.RNNCell(3, 4, nonlinearity="relu")
    parts = {"cell": cell, "again": modules["relu"], "head": torch.nn.Linear(4, 1)}
    model = torch.nn.Sequential(torch.nn.ModuleDict(modules | parts))
    for name, module in (modules | {"again": modules["relu"]}).items():
        for w in (weights.from_torch(module), weights.from_torch(model, name)):
            assert_close(w.run(GRU.x), torch_output(module, GRU.x))
    first_step = cell(torch.tensor(GRU.x[:, 0]))
    assert_close(weights.from_torch(model, "0.cell").run(GRU.x)[:, 0], first_step)
    with pytest.raises(ValueError, match="its activation is relu"):
        weights.from_torch(cell, activation="tanh")
    with pytest.raises(TypeError, match="a module or a mapping"):
        weights.from_torch("model.pt")


def test_unreadable_modules_do_not_hide_the_others(tmp_path):
    custom = parametrize.register_parametrization(
        torch_module(GRU), "weight_ih_l0", torch.nn.Tanh()
    )
    state_dict = prefixed("good.", torch_module(GRU)) | prefixed("custom.", custom)
    state_dict |= prefixed("projected.", torch.nn.LSTM(3, 4, proj_size=2))
    state_dict |= prefixed("partial.", torch_module(GRU))
    del state_dict["partial.bias_hh_l1"]
    torch.save(state_dict, path := tmp_path / "w.pt")
    with pytest.warns(UserWarning, match="Left out") as caught:
        assert list(weights.load_all(path)) == ["good"]
    reasons = "remove_parametrizations", "proj_size", "bias_hh_l1 is missing"
    assert all(reason in str(w.message) for reason, w in zip(reasons, caught, strict=True))


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("is_zip", [True, False])
def test_no_code_runs(is_zip, protocol, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content, message in ((torch_module(GRU), "rnn.GRU"), (MakesAFolder(), "mkdir")):
        torch.save(
            content,
            tmp_path / "w.pt",
            pickle_protocol=protocol,
            _use_new_zipfile_serialization=is_zip,
        )
        message = message if protocol == 2 else "pickle_protocol above 2"
        with pytest.raises(ValueError, match=f"{message}.*could run code.*state_dict"):
            weights.load(tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_is_refused(tmp_path):
    torch.jit.script(torch.nn.Linear(2, 2)).save(str(tmp_path / "w.pt"))
    with pytest.raises(ValueError, match="TorchScript"):
        weights.load(tmp_path / "w.pt")


def test_a_flipped_bit_in_a_tensor_is_noticed(tmp_path):
    gru = torch.nn.GRU(3, 4)
    torch.save(gru.state_dict(), tmp_path / "gru.pt")
    content = bytearray((tmp_path / "gru.pt").read_bytes())
    content[content.index(gru.weight_hh_l0.detach().numpy().tobytes())] ^= 1
    (tmp_path / "gru.pt").write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        weights.load(tmp_path / "gru.pt")


@pytest.mark.integration
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("derive", [torch.nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_spectral_norm_of_a_square_matrix_after_training(derive, dim):
    case = Case("tanh", units=6)
    module = derive(torch_module(case), "weight_hh_l0", dim=dim).train()
    optimizer = torch.optim.Adam(module.parameters())
    for _ in range(5):
        optimizer.zero_grad()
        module(torch.tensor(case.x))[0].sum().backward()
        optimizer.step()
    w = weights.from_torch(module.state_dict(), activation="tanh")
    assert_close(w.run(case.x), torch_output(module.eval(), case.x))


def write(state_dict, path):
    if path.suffix == ".safetensors":
        pytest.importorskip("safetensors.torch").save_file(state_dict, path)
    elif path.suffix == ".npz":
        np.savez(path, **state_dict)
    else:
        torch.save({"epoch": 1, "model": state_dict}, path)
    return path


@pytest.mark.parametrize("prefix", ["", "cell.", "encoder.cells.0."])
@pytest.mark.parametrize(
    "extra",
    [
        "norm.weight",
        "weight_ch",
        "bias_hr",
        "weight_ih_l0",
        "parametrizations.weight_hh.0.scale",
        "inner.weight_ih",
    ],
)
def test_every_key_of_a_module_is_used_or_refused(prefix, extra, tmp_path):
    state_dict = prefixed(prefix, torch.nn.LSTMCell(3, 4)) | {prefix + extra: torch.ones(16, 3)}
    name = prefix[:-1]
    with pytest.raises(ValueError, match=extra):
        weights.from_torch(state_dict, name)
    for suffix in (".pt", ".safetensors", ".npz"):
        path = write(state_dict, tmp_path / f"w{suffix}")
        with pytest.raises(ValueError, match=f"also holds.*{extra}"):
            weights.load(path, name or ("model" if suffix == ".pt" else ""))
        with pytest.raises(ValueError, match=f"also holds.*{extra}"):
            weights.load_all(path)


@pytest.mark.parametrize("prefix", ["", "rnn."])
def test_extra_state_and_unused_pieces_are_refused(prefix):
    state_dict = prefixed(prefix, torch_module(GRU))
    with pytest.raises(ValueError, match="_extra_state"):
        weights.from_torch(state_dict | {f"{prefix}_extra_state": {"zoneout": 0.1}})
    pieces = {f"{prefix}weight_hh_l0_{piece}": torch.ones(12, 4) for piece in ("raw", "mask")}
    with pytest.raises(ValueError, match="weight_hh_l0_mask"):
        weights.from_torch(state_dict | pieces)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors", ".npz"])
def test_layers_beside_a_module_are_not_its_own(suffix, tmp_path):
    module = torch_module(GRU)
    state_dict = prefixed("a.rnn.", module) | prefixed("b.", torch_module(GRU, seed=1))
    for key in ("a.rnn_norm.weight", "a.h0", "scale", "b.norm.weight"):
        state_dict[key] = torch.ones(4)
    with pytest.warns(UserWarning, match="Left out layer 'b'.*b.norm.weight"):
        (w,) = weights.load_all(write(state_dict, tmp_path / f"w{suffix}")).values()
    assert_close(w.run(GRU.x), torch_output(module, GRU.x))


def test_settings_beside_a_module_without_a_prefix(tmp_path):
    module = torch_module(GRU)
    flat = {**module.state_dict(), "epoch": 3, "note": "best", "optimizer": {"step": torch.ones(1)}}
    np.savez(tmp_path / "w.npz", **flat)
    flat |= {"loss": np.float64(0.5), "kind": int}
    torch.save(flat, tmp_path / "w.pt")
    for w in (weights.from_torch(flat), *map(weights.load, tmp_path.iterdir())):
        assert_close(w.run(GRU.x), torch_output(module, GRU.x))


def in_protocol_2(path, protocol):
    """Follows the advice of the refusal that a later protocol gets."""
    if protocol > 2:
        with pytest.raises(ValueError, match="pickle_protocol above 2") as refusal:
            weights.load(path)
        advice = str(refusal.value).split("`")[1]
        eval(advice, {"torch": torch, "path": path, "new_path": path})
    return path


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("is_zip", [True, False])
def test_ordinary_things_in_a_checkpoint(is_zip, protocol, tmp_path):
    module = torch_module(GRU)
    optimizer = torch.optim.Adam(module.parameters())
    things = [
        *(torch.__version__, range(3), slice(2), ..., b"", b"bytes", bytearray(3), 1j, 2**80),
        *({1}, frozenset("ab"), collections.Counter("ab"), collections.deque([0.5], maxlen=9)),
        *(datetime.datetime.now(datetime.timezone.utc), datetime.time(), uuid.UUID(int=1)),
        *(decimal.Decimal(1), fractions.Fraction(1, 3), re.compile("a"), array.array("f", [1])),
        *(np.ones(3), np.float32, np.random.default_rng(0), np.random.RandomState(0)),
        *(random.Random(0), pathlib.PurePosixPath("runs"), functools.partial(int, base=2)),
        *(torch.device("cpu"), torch.float16, torch.get_rng_state()),
        *(optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, 9).state_dict()),
        *("collections", "OrderedDict", ["long" * 99] * 2, "\ud800", "x" * 70_000),
    ]
    things += [torch.nn.CrossEntropyLoss()] * is_zip  # the legacy format stores its source
    checkpoint = {"things": things, "recent": collections.deque([module.state_dict()])}
    path = tmp_path / "w.pt"
    torch.save(checkpoint, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    in_protocol_2(path, protocol)
    assert_close(weights.load(path, "recent.0").run(GRU.x), torch_output(module, GRU.x))


def test_bookkeeping_is_not_built(tmp_path):
    class WritesAFile:
        def __reduce__(self):
            return np.save, (str(tmp_path / "ran.npy"), 1)

    torch.save([WritesAFile(), torch_module(GRU).state_dict()], tmp_path / "w.pt")
    assert weights.load(tmp_path / "w.pt").num_layers == 2
    assert not (tmp_path / "ran.npy").exists()


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_file_saved_without_checksums(protocol, tmp_path):
    module = torch_module(GRU)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(module.state_dict(), tmp_path / "w.pt", pickle_protocol=protocol)
    finally:
        torch.serialization.set_crc32_options(True)
    in_protocol_2(tmp_path / "w.pt", protocol)
    assert_close(weights.load(tmp_path / "w.pt").run(GRU.x), torch_output(module, GRU.x))


@pytest.mark.parametrize("version", ["1.13.1", "2.6.0", "2.9.1+cpu"])
def test_a_pytorch_whose_safe_loader_is_not_safe_is_refused(version, tmp_path, monkeypatch):
    torch.save(torch_module(GRU).state_dict(), tmp_path / "w.pt")
    monkeypatch.setattr(torch, "__version__", "2.10.0+cu128")
    assert weights.load(tmp_path / "w.pt").num_layers == 2
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.delattr(torch, "load")
    with pytest.raises(ImportError, match=r"can run code.*torch>=2\.10"):
        weights.load(tmp_path / "w.pt")
