"""A file that was cut, or had a bit flipped, gives the weights that were saved or an error."""

import h5py
import numpy as np
import pytest
from support import DATA, normal

from keras_rnn import weights


def stack():
    return weights.from_cudnn(normal(24), "gru", 1, 1, num_layers=2)


def fingerprint(w):
    return repr(w), w.recurrent_activation, w.assumed, weights.to_cudnn(w).tobytes()


def damaged(whole, step):
    """One flipped bit in every `step`, and a cut at every `step` bytes."""
    for bit in range(0, 8 * len(whole), step):
        content = bytearray(whole)
        content[bit // 8] ^= 1 << bit % 8
        yield content
    yield from (whole[:length] for length in range(0, len(whole), step))


def assert_right_or_refused(whole, path, step):
    path.write_bytes(whole)
    expected, messages = fingerprint(weights.load(path)), set()
    for content in damaged(whole, step):
        path.write_bytes(content)
        try:
            assert fingerprint(weights.load(path)) == expected
        except ValueError as error:
            messages.add(str(error))
    assert messages
    assert all(message.startswith(str(path)) and "\n" not in message for message in messages)


@pytest.mark.release(but=2)
@pytest.mark.parametrize("step", [701, pytest.param(67, marks=pytest.mark.integration)])
@pytest.mark.parametrize("name", ["weights_format_1_stack.npz", "weights_format_2.npz"])
def test_the_canonical_file(name, step, tmp_path):
    assert_right_or_refused((DATA / name).read_bytes(), tmp_path / name, step)


@pytest.mark.integration
@pytest.mark.parametrize(("name", "step"), [("w.pt", 37), ("w.keras", 201)])
def test_the_other_formats_with_checksums(name, step, tmp_path):
    weights.save(stack(), path := tmp_path / name)
    assert_right_or_refused(path.read_bytes(), path, step)


def test_a_tensor_that_is_marked_as_a_folder(tmp_path):
    weights.save(stack(), path := tmp_path / "w.pt")
    content = bytearray(path.read_bytes())
    content[content.rindex(b"PK\1\2", 0, content.rindex(b"/data/0")) + 38] ^= 0x10
    path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        weights.load(path)


@pytest.mark.filterwarnings("ignore:Assumed")
@pytest.mark.parametrize("name", ["w.onnx", "w.h5", "w.weights.h5"])
def test_a_stack_of_separate_layers_that_has_lost_one(name, tmp_path):
    pytest.importorskip("onnx" if name == "w.onnx" else "h5py")
    weights.save(stack(), path := tmp_path / name)
    if name == "w.onnx":
        path.write_bytes(b"GRT".join(path.read_bytes().rsplit(b"GRU", 1)))
    else:
        with h5py.File(path, "r+") as file:
            if name == "w.h5":
                file.attrs["layer_names"] = file.attrs["layer_names"][:1]
            else:
                del file["layers/gru_1"]
    for layer in (None, "gru"):
        with pytest.raises(ValueError, match="gru_layer_1_of_2"):
            weights.load(path, layer)
    with pytest.warns(UserWarning, match="Of its 2 layers"):
        (first,) = weights.load_all(path).values()
    np.testing.assert_equal(weights.to_canonical(first), weights.to_canonical(stack(), layer=0))
