"""`sample_data`: a live module shows the order of its calls, and is the oracle for the outputs."""

import keras
import numpy as np
import pytest
import torch
from keras import layers
from support import assert_close, normal, to_numpy
from torch import nn
from weights.test_assign_model_torch import (
    TOKENS,
    Net,
    X,
    advice_in,
    assert_refused,
    assert_same,
    chain,
    conv_front,
    denses,
    linears,
    sequential,
    tagger,
)

import keras_rnn
from keras_rnn.weights import assign_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_it_finds_the_order_of_calls():
    net = linears(["head", "body", "stem"], ["stem", "body", "head"])
    result = assign_model(model := denses("a", "b", "c"), net, sample_data=X)
    assert result == {"a": "stem", "b": "body", "c": "head"}
    assert "On sample_data" in str(result)
    assert_same(model, net, normal(3, 8, 3, seed=5))


def test_a_subclassed_model_shows_its_order_too():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.stack = [layers.Dense(3, "tanh") for _ in range(5)]

        def call(self, x):
            for index in (3, 1, 4, 0, 2):
                x = self.stack[index](x)
            return x

    (model := Model())(X)
    assign_model(model, net := linears("vwxyz", "zxvyw"), sample_data=X)
    assert_same(model, net)


@pytest.mark.parametrize("as_dict", [False, True])
def test_parallel_branches_with_several_inputs_and_outputs(as_dict):
    class Branches(Net):
        def forward(self, left, right):
            late, early = self.one(right), self.other(left)
            return {"b": late, "a": early} if as_dict else (early, late)

    net = Branches(None, one=nn.Linear(3, 2), other=nn.Linear(3, 2))
    inputs = {name: keras.Input((8, 3), name=name) for name in ("left", "right")}
    outputs = {key: layers.Dense(2)(x) for key, x in zip("ab", inputs.values(), strict=True)}
    sample = {"left": X, "right": normal(2, 8, 3, seed=7)}
    expected = net.other(torch.tensor(X)).detach()
    if not as_dict:
        inputs, outputs, sample = (list(one.values()) for one in (inputs, outputs, sample))
    assign_model(model := keras.Model(inputs, outputs), net, sample_data=sample)
    assert_close(model(sample)["a" if as_dict else 0], expected)


def test_numbers_in_names_give_way_to_the_calls():
    net = linears(["fc1", "fc2"], ["fc2", "fc1"])
    assign_model(model := denses("a", "b"), net)
    assert_same(model, net)
    model.add(layers.Softmax())
    advice = advice_in(assert_refused(model, net, "which is which"))
    assert advice == {"names": {"a": "fc2", "b": "fc1"}}


def test_the_advised_names_keep_those_that_were_given():
    net, model = linears(["mix", "spare", "gate"], ["mix", "gate"]), denses("a", "b")
    message = assert_refused(model, net, "which is which", names={None: "spare"})
    assign_model(model, net, **advice_in(message))
    assert_same(model, net)


def test_layers_that_the_sample_does_not_reach_need_names():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.stack = [layers.Dense(3, "tanh") for _ in range(3)]
            for layer in self.stack:
                layer.build(X.shape)

        def call(self, x):
            return self.stack[0](x)

    (model := Model())(X)
    assert_refused(model, linears("xyz", "x"), "which is which", sample_data=X)


def test_outputs_that_differ_are_refused():
    net, _ = conv_front()
    front = layers.Conv1D(4, 3, padding="same"), layers.BatchNormalization()
    model = sequential(*front, keras_rnn.GRU(5), layers.Dense(5))  # without the relu
    assert_refused(model, net, "outputs differ from the module's by", sample_data=X)
    model = sequential(layers.Dense(3), layers.GlobalAveragePooling1D())
    assert_refused(model, nn.Linear(3, 3), r"\[\(2, 3\)\] and \[\(2, 8, 3\)\]", sample_data=X)
    assert_refused(sequential(layers.Dense(3)), nn.Linear(3, 3), "finite", sample_data=X * np.nan)
    crossed = denses("late", "early"), linears(["late", "early"], ["early", "late"])
    assert_refused(*crossed, "outputs differ", sample_data=X)


def test_the_module_is_left_as_it_was():
    def forward(m, tokens):
        m.calls += 1
        m.last, m.kept = tokens, m.kept + torch.rand(())
        return m.drop(m.norm(m.embed(tokens).mT).mT)

    modules = {"embed": nn.Embedding(10, 4, max_norm=0.3), "norm": nn.BatchNorm1d(4)}
    net = Net(forward, calls=0, drop=nn.Dropout(), **modules).train()
    net.register_buffer("kept", torch.zeros(()), persistent=False)
    net.embed.eval()
    before, seed = {k: v.clone() for k, v in net.state_dict().items()}, torch.get_rng_state()
    model = sequential(layers.Embedding(10, 4), layers.BatchNormalization(), x=TOKENS)
    assign_model(model, net, sample_data=TOKENS)
    model.add(layers.ReLU())
    assert_refused(model, net, "outputs differ", sample_data=TOKENS)
    assert [one.training for one in (net, net.embed, net.norm)] == [True, False, True]
    assert (net.calls, float(net.kept), hasattr(net, "last")) == (0, 0, False)
    assert all(torch.equal(value, before[key]) for key, value in net.state_dict().items())
    assert torch.equal(seed, torch.get_rng_state())


def test_a_stateful_model_starts_from_zero_and_keeps_its_state():
    layer = keras_rnn.LSTM(4, stateful=True, return_sequences=True)
    (model := keras.Sequential([keras.Input(batch_shape=X.shape), layer]))(X)
    states = list(map(to_numpy, layer.states))
    assign_model(model, lstm := nn.LSTM(3, 4, batch_first=True), sample_data=X)
    assert_close(layer.states, states, 0)
    layer.reset_states()
    assert_same(model, lambda x: lstm(x)[0])


@pytest.mark.parametrize("sample", [X, X.tolist(), [X], torch.tensor(X).mT, X.astype("float64")])
def test_channels_go_first_for_the_module(sample):
    net = chain(nn.Conv1d(3, 4, 2), nn.ReLU())
    assign_model(
        model := sequential(layers.Conv1D(4, 2, activation="relu")), net, sample_data=sample
    )
    assert_same(model, net, channels_first=True)


@pytest.mark.parametrize("return_sequences", [False, True])
def test_time_goes_first_for_the_module(return_sequences):
    gru, model = nn.GRU(3, 4), sequential(keras_rnn.GRU(4, return_sequences=return_sequences))
    assign_model(model, gru, sample_data=X)
    steps = slice(None) if return_sequences else -1
    assert_same(model, lambda x: gru(x.swapaxes(0, 1))[0].swapaxes(0, 1)[:, steps])


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
@pytest.mark.parametrize("sample", [None, X])
def test_a_run_shows_how_a_convolution_is_flattened(order, sample):
    modules = {"conv": nn.Conv1d(3, 2, 2), "head": nn.Linear(14, 4)}
    net = Net(lambda m, x: m.head(m.conv(x.mT).permute(order).flatten(1)), **modules)
    model = sequential(layers.Conv1D(2, 2), layers.Flatten(), layers.Dense(4))
    assign_model(model, net, sample_data=sample)
    assert_same(model, net)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes(dtype):
    net, model = tagger()
    assign_model(model, net.to(dtype), sample_data=TOKENS)
    assert_same(model, net.float(), TOKENS)


def test_what_cannot_run():
    net, model = conv_front()
    assert_refused(model, net.state_dict(), "Pass the PyTorch module itself", sample_data=X)
    assert_refused(model, net, "The model cannot run on `sample_data`", sample_data=X[..., :2])
    lone = nn.ModuleDict({"head": nn.Linear(3, 3)})
    assert_refused(denses("a"), lone, "The module cannot run.*forward", sample_data=X)
