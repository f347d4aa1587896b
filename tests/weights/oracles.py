"""Random layers in other frameworks, and what those frameworks compute with them."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from support import normal

KINDS = "gru", "lstm", "tanh", "relu"


class Case(NamedTuple):
    kind: str
    inputs: int = 3
    units: int = 4
    layers: int = 1
    bidirectional: bool = False
    bias: bool = True

    def __str__(self):
        return "-".join(map(str, self))

    @property
    def cell(self):
        return self.kind if self.kind in ("gru", "lstm") else "rnn"

    @property
    def x(self):
        return normal(2, 4, self.inputs)

    @property
    def hints(self):
        """What a file with cuDNN's equations may leave open."""
        return {"activation": self.kind} if self.cell == "rnn" else {}

    @property
    def hints_without_config(self):
        """What Keras's weights alone need."""
        return self.hints | ({"reset_after": True} if self.cell == "gru" and not self.bias else {})


def cases(seed, kinds=KINDS):
    """Each kind in one direction and in two, with and without biases, alone and stacked."""
    random = np.random.default_rng(seed)
    for kind in kinds:
        stacked, biased = random.permutation(2), random.permutation(2)
        for both in range(2):
            inputs, units, depth = map(int, random.integers([1, 2, 2], [7, 7, 4]))
            layers = (2 if both else depth) if stacked[both] else 1
            yield Case(kind, inputs, units, layers, bool(both), bool(biased[both]))
        yield Case(kind, *map(int, random.choice(range(2, 7), 2, replace=False)), 2, True)


def for_cases(seed, kinds=KINDS):
    return pytest.mark.parametrize("case", list(cases(seed, kinds)), ids=str)


def torch_module(case, seed=0):
    torch.manual_seed(seed)
    return getattr(torch.nn, case.cell.upper())(
        case.inputs,
        case.units,
        case.layers,
        bias=case.bias,
        batch_first=True,
        bidirectional=case.bidirectional,
        **({"nonlinearity": case.kind} if case.cell == "rnn" else {}),
    ).eval()


def torch_output(module, x):
    with torch.no_grad():
        return module(torch.tensor(x))[0].numpy()


def keras_model(keras, case, **arguments):
    """With the stock layers of `keras`, which may be tf_keras. They are named layer0 and so on."""
    name = {"gru": "GRU", "lstm": "LSTM", "rnn": "SimpleRNN"}[case.cell]
    arguments = {"use_bias": case.bias, "return_sequences": True, **case.hints, **arguments}
    layers = []
    for layer_name in (f"layer{n}" for n in range(case.layers)):
        own_name = None if case.bidirectional else layer_name
        layer = getattr(keras.layers, name)(case.units, name=own_name, **arguments)
        layers.append(
            keras.layers.Bidirectional(layer, name=layer_name) if case.bidirectional else layer
        )
    return keras.Sequential([keras.Input((None, case.inputs)), *layers])


def skip_without_its_package(format):
    """Takes a format's name, or its suffix without the dot."""
    if format in ("onnx", "safetensors"):
        pytest.importorskip(format)


def deepzip_windows():
    """400 windows of the sequence that DeepZip's model learned, and the bit after each."""
    bits = list(np.random.default_rng(0).integers(2, size=20))
    while len(bits) < 464:
        bits.append(bits[-1] ^ bits[-20])
    windows = np.lib.stride_tricks.sliding_window_view(bits, 65)
    return windows[:, :64], windows[:, 64]


def onnx_runtime_outputs(model, *inputs):
    """`model` is a path or a ModelProto."""
    onnxruntime = pytest.importorskip("onnxruntime")
    model = model.SerializeToString() if hasattr(model, "graph") else str(model)
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return session.run(None, {i.name: x for i, x in zip(session.get_inputs(), inputs, strict=True)})
