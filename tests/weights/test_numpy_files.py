import pickle
import re

import numpy as np
import pytest
import torch
from support import DATA, assert_close, normal, reference
from weights.oracles import Case, torch_output

from keras_rnn import weights

NAMES = "w_input", "w_recur", "b_input", "b_recur"
SIZES = {"cell": "gru", "input_size": 3, "hidden_size": 2}


def test_format_1_still_loads():
    w, case = weights.load(DATA / "weights_format_1.npz"), reference("gru_cell")
    assert (w.cell, w.reset_after, w.activation, w.assumed) == ("gru", True, "tanh", {})
    assert_close(list(weights.to_canonical(w)), [np.array(case[name]) for name in NAMES], 0)


@pytest.mark.parametrize(
    "name", ["weights_format_1_stack.npz", "weights_format_2.npz", "weights_0.1.pickle"]
)
def test_stored_stacks_still_load(name):
    module, x = torch.nn.GRU(3, 4, 2, batch_first=True, bidirectional=True), Case("gru").x
    with np.load(DATA / "weights_format_1_stack.npz") as file:
        arrays = [torch.tensor(file[key]) for key in file if key[1] == "_"]
    module.load_state_dict(dict(zip(module.state_dict(), arrays, strict=True)))
    path = DATA / name
    w = pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else weights.load(path)
    assert_close(w.run(x), torch_output(module, x))


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        *(("weights_format_2.npz", lost) for lost in ("_l1", "_reverse", "b_", "contents")),
        ("weights_format_2.npz", "equations"),
        *(("weights_format_1_stack.npz", lost) for lost in ("b_recur_l1", "equations")),
        ("weights_format_1_stack.npz", "_l1|_reverse"),
    ],
)
def test_an_archive_that_was_packed_again_without_some_members(name, lost, tmp_path):
    with np.load(DATA / name) as file:
        np.savez(tmp_path / "w.npz", **{key: file[key] for key in file if not re.search(lost, key)})
    with pytest.raises(ValueError, match="damaged"):
        weights.load(tmp_path / "w.npz")


def test_other_arrays_need_a_hint(tmp_path):
    with np.load(DATA / "weights_format_2.npz") as file:
        np.savez(tmp_path / "w.npz", **file, peephole=normal(4))
    with pytest.raises(ValueError, match=r"also holds .*peephole.* give cell='(\w+)'") as caught:
        weights.load(tmp_path / "w.npz")
    cell = re.findall(r"--cell (\w+)", str(caught.value))[0]
    assert weights.load(tmp_path / "w.npz", cell=cell).num_layers == 2


def test_a_later_format_is_refused(tmp_path):
    with np.load(DATA / "weights_format_1.npz") as file:
        np.savez(tmp_path / "w.npz", **{**file, "format_version": 3})
    with pytest.raises(ValueError, match=r"format_version 3.*Upgrade"):
        weights.load(tmp_path / "w.npz")


def test_four_arrays_saved_by_hand(tmp_path):
    arrays = normal(6, 3), normal(6, 2), normal(6), normal(6, seed=2)
    np.savez(tmp_path / "w.npz", **{n: a.astype(">f4") for n, a in zip(NAMES, arrays, strict=True)})
    with pytest.warns(UserWarning, match="Assumed activation='tanh', recurrent_activation"):
        w = weights.load(tmp_path / "w.npz", reset_after=False)
    assert w.reset_after is False
    assert_close(list(weights.to_canonical(w)), list(arrays), 0)


def test_raw_bytes(tmp_path):
    buffer = normal(42, dtype="float64")
    data = b"\x08\x07\x12" + buffer.tobytes()[3:]  # begins as an ONNX file does
    (path := tmp_path / "buffer").write_bytes(data)
    assert weights.to_cudnn(weights.load(path, **SIZES, dtype="float64")).tobytes() == data
    assert weights.to_cudnn(weights.from_cudnn(data, **SIZES, dtype=np.float64)).tobytes() == data
    with pytest.raises(ValueError, match=r"has 42 numbers.*finds 84.*fits dtype float64"):
        weights.load(path, **SIZES)


def test_a_wrong_length_gets_the_sizes_that_fit():
    buffer = normal(2 * 3 * 20 * (10 + 20 + 2))
    fit = "gru with input_size=10, hidden_size=20, num_layers=1, bidirectional=True"
    with pytest.raises(
        ValueError, match=f"has 1920 numbers.* has 3840.*would fit: .*{fit}"
    ) as error:
        weights.from_cudnn(buffer, "gru", 10, 20)
    for suggestion in str(error.value).split("would fit: ")[1].split("; ")[:-1]:
        cell, sizes = suggestion.split(" with ")
        weights.from_cudnn(buffer, cell, **eval(f"dict({sizes})"))
