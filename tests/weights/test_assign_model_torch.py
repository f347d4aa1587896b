"""Whole models from PyTorch, whose own outputs are the oracle."""

import ast
import json
import re
from collections import OrderedDict

import keras
import numpy as np
import pytest
import torch
from keras import layers
from support import normal, shared, to_numpy
from torch import nn
from torch.nn.utils import parametrizations, prune

import keras_rnn
from keras_rnn.weights import assign_model

X = normal(2, 8, 3)
TOKENS = np.array([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Net(nn.Module):
    """Its modules are defined in the order given, and have random weights and statistics."""

    def __init__(self, forward, **modules):
        super().__init__()
        self.run = forward
        for name, module in modules.items():
            setattr(self, name, module)
        random = torch.Generator().manual_seed(0)
        for key, tensor in self.state_dict().items():
            if tensor.is_floating_point() and not key.endswith(("_u", "._v", "_mask")):
                low, high = (0.05, 1) if key.endswith("running_var") else (-0.6, 0.6)
                tensor.uniform_(low, high, generator=random)
        self.eval()

    def forward(self, x):
        return self.run(self, x)


def chain(*modules):
    return Net(lambda m, x: m.net(x), net=nn.Sequential(*modules))


def sequential(*stack, x=X):
    return keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *stack])


def assert_same(model, net, x=X, channels_first=False):
    with torch.no_grad():
        y = net(torch.tensor(x).movedim(-1, 1) if channels_first else torch.tensor(x))
    expected = (y.movedim(1, -1) if channels_first else y).numpy()
    assert expected.std() > 1e-3
    np.testing.assert_allclose(to_numpy(model(x)), expected, rtol=0, atol=1e-5)


def assert_refused(model, source, match, **arguments):
    before = model.get_weights()
    with pytest.raises(ValueError, match=match) as caught:
        assign_model(model, source, **arguments)
    assert all(map(np.array_equal, before, model.get_weights()))
    return str(caught.value)


def advice_in(message):
    """The argument that a refusal ends with."""
    name, value = re.findall(r"(names|as_built)=([{[].*[]}])\.$", message)[0]
    return {name: ast.literal_eval(value)}


def tagger(home=keras_rnn):
    net = Net(
        lambda m, x: m.head(m.lstm(m.embed(x))[0]),
        embed=nn.Embedding(10, 8),
        lstm=nn.LSTM(8, 4, num_layers=2, bidirectional=True, batch_first=True),
        head=nn.Linear(8, 8),
    )
    lstms = [home.Bidirectional(home.LSTM(4, return_sequences=True), name=n) for n in "ab"]
    ends = layers.Embedding(10, 8, name="words"), layers.Dense(8, name="tags")
    return net, sequential(ends[0], *lstms, ends[1], x=TOKENS)


def conv_front(epsilon=1e-5, eps=1e-5):
    net = Net(
        lambda m, x: m.head(m.gru(m.norm(m.conv(x.mT)).relu().mT)[1][0]),
        head=nn.Linear(5, 5),
        gru=nn.GRU(4, 5, batch_first=True),
        conv=nn.Conv1d(3, 4, 3, padding=1),
        norm=nn.BatchNorm1d(4, eps=eps),
    )
    front = layers.Conv1D(4, 3, padding="same"), layers.BatchNormalization(epsilon=epsilon)
    return net, sequential(*front, layers.ReLU(), keras_rnn.GRU(5), layers.Dense(5))


def checkpoint(net):
    optimizer = torch.optim.Adam(net.parameters())
    for parameter in net.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    state = {f"module._orig_mod.{key}": value for key, value in net.state_dict().items()}
    others = {"epoch": 3, "loss": torch.tensor(0.5), "rng": torch.get_rng_state()}
    return {**others, "optimizer": optimizer.state_dict(), "model": state}


def saved(content, path, **arguments):
    torch.save(content, path, **arguments)
    return path


def as_safetensors(net, path):
    pytest.importorskip("safetensors.torch").save_model(net, str(path))
    return path


def sharded(net, folder, suffix):
    items, shards = list(net.state_dict().items()), {}
    for number, part in enumerate([items[:3], items[3:]], 1):
        path = folder / f"model-0000{number}-of-00002.{suffix}"
        save = torch.save if suffix == "bin" else pytest.importorskip("safetensors.torch").save_file
        save(dict(part), path)
        shards |= dict.fromkeys(dict(part), path.name)
    index = folder / f"model.{suffix}.index.json"
    index.write_text(json.dumps({"weight_map": shards}, sort_keys=True))
    return index


FORMS = {
    "module": lambda net, _: net,
    "state_dict": lambda net, _: net.state_dict(),
    "arrays": lambda net, _: {key: value.numpy() for key, value in net.state_dict().items()},
    "checkpoint": lambda net, _: checkpoint(net),
    "module in a dict": lambda net, _: {"epoch": 3, "model": net},
    "zip": lambda net, folder: str(saved(checkpoint(net), folder / "model.pt")),
    "legacy": lambda net, folder: saved(
        net.state_dict(), folder / "model.pth", _use_new_zipfile_serialization=False
    ),
    "safetensors": lambda net, folder: as_safetensors(net, folder / "model.safetensors"),
    "shards": lambda net, folder: sharded(net, folder, "bin"),
    "safetensors shards": lambda net, folder: sharded(net, folder, "safetensors"),
}


@pytest.mark.integration(but=3)
@pytest.mark.parametrize("form", FORMS)
def test_an_embedding_a_bidirectional_lstm_and_a_linear(form, tmp_path):
    net, model = tagger()
    assign_model(model, FORMS[form](net, tmp_path))
    assert_same(model, net, TOKENS)


@pytest.mark.parametrize("form", FORMS)
def test_a_convolution_a_batch_norm_a_gru_and_a_linear(form, tmp_path):
    net, model = conv_front()
    assign_model(model, FORMS[form](net, tmp_path))
    assert_same(model, net)


def test_the_result_tells_what_went_where_and_serves_as_names():
    net, model = tagger(layers)
    result = assign_model(model, net)
    assert result == {"words": "embed", "a": "lstm.l0", "b": "lstm.l1", "tags": "head"}
    assert str(result).splitlines()[:2] == [
        "words  <- embed",
        "a      <- lstm.l0  two biases summed",
    ]
    _, again = tagger(layers)
    assert assign_model(again, net, names=json.loads(json.dumps(result))) == result
    assert_same(again, net, TOKENS)


@pytest.mark.parametrize(
    ("module", "layer"),
    [
        (nn.Conv1d(4, 4, 4), lambda: layers.Conv1D(4, 4)),
        (
            nn.Conv1d(4, 6, 2, dilation=2, bias=False),
            lambda: layers.Conv1D(6, 2, dilation_rate=2, use_bias=False),
        ),
        (nn.Conv1d(4, 6, 3, groups=2), lambda: layers.Conv1D(6, 3, groups=2)),
        (nn.Conv1d(4, 8, 3, groups=4), lambda: layers.DepthwiseConv1D(3, depth_multiplier=2)),
        (nn.ConvTranspose1d(4, 4, 4, 2), lambda: layers.Conv1DTranspose(4, 4, 2)),
        (nn.Conv2d(4, 4, (2, 3), (2, 1)), lambda: layers.Conv2D(4, (2, 3), (2, 1))),
        (nn.Conv2d(4, 8, 2, groups=4), lambda: layers.DepthwiseConv2D(2, depth_multiplier=2)),
        (nn.ConvTranspose2d(4, 3, 2, 2), lambda: layers.Conv2DTranspose(3, 2, 2)),
        (
            nn.Sequential(nn.Conv1d(4, 8, 3, 2, groups=4, bias=False), nn.Conv1d(8, 3, 1)),
            lambda: layers.SeparableConv1D(3, 3, 2, depth_multiplier=2),
        ),
        (
            nn.BatchNorm2d(4, affine=False),
            lambda: layers.BatchNormalization(center=False, scale=False),
        ),
        (nn.GroupNorm(2, 4), lambda: layers.GroupNormalization(2, epsilon=1e-5)),
        (nn.InstanceNorm1d(4, affine=True), lambda: layers.GroupNormalization(-1, epsilon=1e-5)),
        (nn.PReLU(), layers.PReLU),
        (nn.PReLU(4), lambda: layers.PReLU(shared_axes=[1])),
        (parametrizations.weight_norm(nn.Conv1d(4, 4, 3)), lambda: layers.Conv1D(4, 3)),
        (parametrizations.spectral_norm(nn.Conv1d(4, 4, 3)), lambda: layers.Conv1D(4, 3)),
        (prune.random_unstructured(nn.Conv1d(4, 4, 3), "weight", 0.5), lambda: layers.Conv1D(4, 3)),
    ],
    ids=lambda one: "" if isinstance(one, type(chain)) else str(one).split("(")[0],
)
def test_layers_on_channels(module, layer):
    x = normal(2, 6, 5, 4) if "2d" in type(module).__name__ else normal(2, 8, 4)
    net = chain(module)
    net.train()(torch.tensor(x).movedim(-1, 1))  # a step of the spectral norm's iteration
    model = sequential(layer(), x=x)
    assign_model(model, net.eval())
    assert_same(model, net, x, channels_first=True)


def test_attention():
    attention = nn.MultiheadAttention(4, 2, batch_first=True)
    net = Net(lambda m, x: m.mix(m.attention(x, x, x)[0]), mix=nn.Linear(4, 4), attention=attention)
    x = keras.Input((8, 4))
    model = keras.Model(x, layers.Dense(4)(layers.MultiHeadAttention(2, 2)(x, x)))
    assign_model(model, net.state_dict())
    assert_same(model, net, normal(2, 8, 4))


def test_cells_in_a_stack_and_wrappers():
    net = Net(
        lambda m, x: m.norm(m.head(m.rnn(x)[0])),
        rnn=nn.GRU(3, 3, num_layers=3, bias=False, batch_first=True),
        head=nn.Linear(3, 4),
        norm=nn.LayerNorm(4),
    )
    cells = [layers.GRUCell(3, use_bias=False) for _ in range(2)]
    model = keras.Sequential(
        [
            keras.Input(batch_shape=X.shape),
            layers.RNN(cells, return_sequences=True),
            keras_rnn.GRU(3, use_bias=False, return_sequences=True, stateful=True, dropout=0.5),
            layers.TimeDistributed(layers.Dense(4, trainable=False)),
            layers.LayerNormalization(epsilon=1e-5),
        ]
    )
    assign_model(model, net.state_dict())
    assert_same(model, net)


def test_a_layer_alone():
    linear, dense = nn.Linear(3, 3), layers.Dense(3, name="dense")
    dense.build(X.shape)
    assert assign_model(dense, linear) == {"dense": ""}
    assert_same(dense, linear)


@pytest.mark.parametrize(
    ("module", "layer", "message"),
    [
        (nn.GRU(3, 4), lambda: layers.GRU(4, reset_after=False), "has reset_after=True"),
        (nn.LSTM(3, 4), lambda: layers.LSTM(4, "relu"), "has activation='tanh'"),
        (nn.RNN(3, 4, nonlinearity="relu"), lambda: layers.SimpleRNN(4), "has activation='relu'"),
        (nn.GRU(3, 4), lambda: layers.GRU(4, use_bias=False), "use_bias"),
        (nn.LSTM(3, 4, proj_size=2), lambda: layers.LSTM(4), "proj_size"),
        (nn.GRU(3, 4, bidirectional=True), lambda: layers.GRU(4), "net.0.backward"),
        (nn.Conv1d(3, 4, 2, dilation=2), lambda: layers.Conv1D(4, 2), r"dilation_rate=\(2,\)"),
        (nn.ConvTranspose1d(3, 3, 2), lambda: layers.Conv1D(3, 2), "transposed conv"),
        (nn.LayerNorm(3), layers.LayerNormalization, "has epsilon=1e-05"),
        (nn.BatchNorm1d(3, affine=False), layers.BatchNormalization, "`center` and `scale`"),
        (parametrizations.orthogonal(nn.Linear(3, 3)), lambda: layers.Dense(3), "base"),
    ],
)
def test_a_layer_that_would_compute_something_else_is_refused(module, layer, message):
    assert_refused(sequential(layer()), chain(module), message)


def test_the_model_tells_the_nonlinearity_that_a_state_dict_cannot():
    net = Net(lambda m, x: m.rnn(x)[1][0], rnn=nn.RNN(3, 4, nonlinearity="relu", batch_first=True))
    model = sequential(layers.SimpleRNN(4, "relu"))
    assign_model(model, net.state_dict())
    assert_same(model, net)


def test_batch_norm_makes_up_for_another_epsilon():
    net, model = conv_front(epsilon=1e-3, eps=0.1)
    assert "adjusted from epsilon=0.1 to 0.001" in str(assign_model(model, net))
    assert_same(model, net)

    net, model = conv_front(epsilon=1e-3)
    with pytest.warns(UserWarning, match="Keras's default epsilon"):
        assign_model(model, net.state_dict())
    assert_same(model, net)

    net, model = conv_front(epsilon=1e-3, eps=1e-3)
    assign_model(model, net.state_dict(), as_built=[model.layers[1].name])
    assert_same(model, net)

    net, model = conv_front(epsilon=0.1, eps=0.1)
    assign_model(model, net.state_dict())
    assert_same(model, net)


@pytest.mark.parametrize(
    ("source", "layer", "message"),
    [
        (nn.LayerNorm(3).state_dict(), layers.LayerNormalization, "with epsilon=1e-05"),
        (nn.Conv1d(3, 4, 3, padding=1), lambda: layers.Conv1D(4, 3), "padding='valid'"),
        (nn.Conv1d(3, 4, 3).state_dict(), lambda: layers.Conv1D(4, 3, 2, "same"), "two ends"),
        (
            nn.Conv1d(3, 4, 3, 1, 1, padding_mode="reflect"),
            lambda: layers.Conv1D(4, 3, 1, "same"),
            "reflect",
        ),
    ],
)
def test_a_doubt_is_refused_and_names_the_layer(source, layer, message):
    model = sequential(layer())
    model.set_weights(before := [w + 2 for w in model.get_weights()])
    advice = advice_in(assert_refused(model, source, f"{model.layers[0].name}.*{message}"))
    assign_model(model, source, **advice)
    assert not any(map(np.array_equal, before, model.get_weights()))


def test_a_linear_after_flatten_gets_its_inputs_reordered():
    x = normal(2, 5, 4, 3)
    norm = nn.BatchNorm1d(24)
    net = chain(nn.Conv2d(3, 2, 2), nn.ReLU(), nn.Flatten(), norm, nn.Dropout(), nn.Linear(24, 24))
    front = sequential(layers.Conv2D(2, 2), layers.ReLU(), layers.Flatten(), x=x)
    head = layers.BatchNormalization(epsilon=1e-5), layers.Dropout(0.5), layers.Dense(24)
    model = sequential(front, *head, x=x)
    assert "reordered" in str(assign_model(model, net))
    assert_same(model, net, x, channels_first=True)
    with pytest.warns(UserWarning, match="had its inputs reordered"):
        assign_model(model, net.state_dict())
    assert_same(model, net, x, channels_first=True)


def test_flattened_frames_and_other_features_feed_a_recurrent_layer():
    def forward(m, x):
        frames = m.conv(x.flatten(0, 1).mT).flatten(1).unflatten(0, x.shape[:2])
        return m.gru(torch.cat([x[:, :, 0], frames], -1))[0]

    gru = nn.GRU(11, 8, num_layers=2, bidirectional=True, batch_first=True)
    net = Net(forward, conv=nn.Conv1d(3, 2, 2), gru=gru)
    x = keras.Input((4, 5, 3))
    frames = layers.TimeDistributed(layers.Flatten())(
        layers.TimeDistributed(layers.Conv1D(2, 2))(x)
    )
    y = layers.Concatenate()([x[:, :, 0], frames])
    for _ in range(2):
        y = layers.Bidirectional(layers.GRU(8, return_sequences=True))(y)
    model = keras.Model(x, y)
    assign_model(model, net)
    assert_same(model, net, normal(2, 4, 5, 3))


@pytest.mark.parametrize(
    ("flatten", "order", "doubt"),
    [
        (lambda: [layers.Permute((2, 1)), layers.Flatten()], (0, 1, 2), None),
        (lambda: [layers.Flatten("channels_first")], (0, 1, 2), None),
        (lambda: [layers.Permute((2, 1)), layers.Reshape((-1,))], (0, 1, 2), None),
        (lambda: [layers.Reshape((-1,))], (0, 2, 1), "merges a convolution's channels"),
    ],
)
def test_a_model_that_orders_the_features_itself_is_taken_as_written(flatten, order, doubt):
    modules = {"conv": nn.Conv1d(3, 2, 2), "head": nn.Linear(14, 4)}
    net = Net(lambda m, x: m.head(m.conv(x.mT).permute(order).flatten(1)), **modules)
    model = sequential(layers.Conv1D(2, 2), *flatten(), layers.Dense(4))
    advice = advice_in(assert_refused(model, net.state_dict(), doubt)) if doubt else {}
    assign_model(model, net.state_dict(), **advice)
    assert_same(model, net)


def test_a_flatten_in_a_subclassed_model_is_refused():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.conv, self.head = layers.Conv1D(2, 2), layers.Dense(4)

        def call(self, x):
            return self.head(keras.ops.reshape(self.conv(x), (-1, 14)))

    (model := Model())(X)
    net = chain(nn.Conv1d(3, 2, 2), nn.Flatten(), nn.Linear(14, 4))
    assert_refused(model, net, "'head' .* may take a flattened convolution")


def linears(defined, called):
    def forward(m, x):
        for name in called:
            x = getattr(m, name)(x).tanh()
        return x

    return Net(forward, **{name: nn.Linear(3, 3) for name in defined})


def denses(*names):
    return sequential(*(layers.Dense(3, "tanh", name=name) for name in names))


def test_equal_names_win_over_order(tmp_path):
    net = linears(["late", "other", "early"], ["early", "other", "late"])
    for source in (net.state_dict(), as_safetensors(net, tmp_path / "model.safetensors")):
        assign_model(model := denses("early", None, "late"), source)
        assert_same(model, net)


def test_the_attributes_of_a_subclassed_model_are_names():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.early, self.late = (layers.Dense(3, "tanh") for _ in range(2))

        def call(self, x):
            return self.late(self.early(x))

    (model := Model())(X)
    net = linears(["late", "early"], ["early", "late"])
    assert assign_model(model, net.state_dict()) == {"early": "early", "late": "late"}
    assert_same(model, net)


def test_numbers_tell_the_order_even_of_sorted_keys(tmp_path):
    names = ["fc1", "fc2", "fc10"]
    net = linears(names, names)
    for own in ([None] * 3, ["fc0", "fc1", "fc2"]):
        model = denses(*own)
        names = {"fc0": "fc1", "fc1": "fc2"} if own[0] else None
        source = as_safetensors(net, tmp_path / "model.safetensors")
        if names:
            assert_refused(model, source, "which is which")
        assign_model(model, source, names=names)
        assert_same(model, net)


def test_the_order_of_definition_needs_names():
    net, model = linears(["mix", "gate"], ["mix", "gate"]), denses("a", "b")
    for source in (net, net.state_dict()):
        advice = advice_in(assert_refused(model, source, "which is which"))
        assert advice == {"names": {"a": "mix", "b": "gate"}}
    assign_model(model, net.state_dict(), **advice)
    assert_same(model, net)
    net = linears(["mix", "gate"], ["gate", "mix"])
    assign_model(model, net.state_dict(), names={"a": "gate"})
    assert_same(model, net)


def test_parallel_branches_have_no_order():
    x = keras.Input((3,))
    model = keras.Model(x, [layers.Dense(3)(x), layers.Dense(3)(x)])
    assert_refused(model, chain(nn.Linear(3, 3), nn.Linear(3, 3)), "which is which")


def test_sorted_keys_need_names(tmp_path):
    net, model = linears(["mix", "gate"], ["mix", "gate"]), denses("a", "b")
    path = as_safetensors(net, tmp_path / "model.safetensors")
    for source in (path, pytest.importorskip("safetensors.torch").load_file(path)):
        assert_refused(model, source, "which is which")
    assign_model(model, path, names={"a": "mix", "b": "gate"})
    assert_same(model, net)


def test_numbers_against_the_order_of_definition_need_names():
    assert_refused(denses("a", "b"), linears(["fc2", "fc1"], []), "which is which")


@pytest.mark.parametrize("seed", range(12))
def test_a_random_model_is_right_or_says_why_not(seed):
    """Its layers have equal widths, are defined in any order, and some keep their names."""
    random = np.random.default_rng(seed)
    kinds = [
        (lambda: nn.Linear(3, 3), lambda **name: layers.Dense(3, **name)),
        (lambda: nn.LayerNorm(3), lambda **name: layers.LayerNormalization(epsilon=1e-5, **name)),
        (
            lambda: nn.GRU(3, 3, batch_first=True),
            lambda **name: keras_rnn.GRU(3, return_sequences=True, **name),
        ),
    ]
    names = random.permutation(["mix", "gate", "project", "embed", "refine"]).tolist()
    chosen = {name: kinds[random.integers(3)] for name in names}

    def forward(m, x):
        for name in names:
            x = keras.tree.flatten(getattr(m, name)(x))[0]
        return x

    net = Net(forward, **{name: chosen[name][0]() for name in random.permutation(names).tolist()})
    own = [name if random.random() < 0.6 else f"layer_{name[::-1]}" for name in names]
    model = sequential(*(chosen[n][1](name=o) for n, o in zip(names, own, strict=True)))
    try:
        assign_model(model, net.state_dict())
    except ValueError:
        unnamed = [chosen[n] for n, o in zip(names, own, strict=True) if n != o]
        assert len(set(unnamed)) < len(unnamed)
        assign_model(model, net.state_dict(), names=dict(zip(own, names, strict=True)))
    assert_same(model, net)


def test_several_layers_may_name_one_stack():
    def forward(m, x):
        return m.decoder(m.encoder(x)[0])[0]

    decoder, encoder = (nn.LSTM(3, 3, depth, batch_first=True) for depth in (1, 2))
    net = Net(forward, decoder=decoder, encoder=encoder)
    for names in ({"b": "encoder", "a": "encoder"}, {"a": "encoder.l0", "b": "encoder.l1"}):
        model = sequential(*(layers.LSTM(3, return_sequences=True, name=n) for n in "abc"))
        assign_model(model, net, names=names)
        assert_same(model, net)


def test_a_list_of_names_fills_two_directions():
    def forward(m, x):
        return torch.cat([m.up(x)[1][0], m.down(x.flip(1))[1][0]], -1)

    net = Net(forward, **{name: nn.GRU(3, 4, batch_first=True) for name in ("down", "up")})
    model = sequential(layers.Bidirectional(layers.GRU(4), name="both"))
    result = assign_model(model, net, names={"both": ["up", "down"]})
    assert result == {"both/forward": "up", "both/backward": "down"}
    assert_same(model, net)


@pytest.mark.parametrize("form", ["module", "zip", "safetensors"])
def test_tied_weights(form, tmp_path):
    embed, head = nn.Embedding(10, 4), nn.Linear(4, 10)
    head.weight = embed.weight
    net = Net(lambda m, x: m.head(m.embed(x)), embed=embed, head=head)
    model = sequential(layers.Embedding(10, 4), layers.Dense(10), x=TOKENS)
    assign_model(model, FORMS[form](net, tmp_path))
    assert_same(model, net, TOKENS)


def test_a_tied_weight_that_the_file_has_once():
    embed, bias = nn.Embedding(10, 4), torch.linspace(0, 1, 10)
    stack = layers.Embedding(10, 4, name="words"), layers.Dense(10, name="tags")
    model = sequential(*stack, x=TOKENS)
    names = {"words": "embed", "tags/kernel": "embed"}
    assign_model(model, {"embed.weight": embed.weight, "head.bias": bias}, names=names)
    assert_same(model, lambda x: embed(x) @ embed.weight.T + bias, TOKENS)


def test_a_shared_module_fills_a_shared_layer():
    net = chain(twice := nn.Linear(3, 3), nn.Tanh(), twice, nn.Tanh())
    x, dense = keras.Input(X.shape[1:]), layers.Dense(3, "tanh")
    assign_model(model := keras.Model(x, dense(dense(x))), net.state_dict())
    assert_same(model, net)
    assert_refused(model, chain(nn.Linear(3, 3), nn.Linear(3, 3)), "left over")


class Pooling(layers.Layer):
    def build(self, shape):
        self.mix = self.add_weight((3, 3))
        self.query = self.add_weight((3,), name="context")
        self.offset = self.add_weight((3,))

    def call(self, x):
        return keras.ops.matmul(
            keras.ops.tanh(keras.ops.matmul(x, self.mix) + self.offset), self.query
        )


def test_a_custom_layer_gets_parameters_as_they_are():
    shapes = {"offset": (3,), "mix": (3, 3), "query": (3,)}
    parameters = {name: nn.Parameter(torch.empty(shape)) for name, shape in shapes.items()}
    net = Net(lambda m, x: (x @ m.mix + m.offset).tanh() @ m.query, **parameters)
    assign_model(model := sequential(Pooling()), net)
    assert_same(model, net)
    linear = Net(None, query=parameters["query"], fc=nn.Linear(3, 3))
    assert_refused(model, linear, "It is square")


def test_what_is_left_over_is_listed_and_can_be_left_out():
    net, _ = tagger()
    stack = [keras_rnn.Bidirectional(keras_rnn.LSTM(4, return_sequences=True)) for _ in range(2)]
    model = sequential(layers.Embedding(10, 8), *stack, layers.Dense(2, name="new"), x=TOKENS)
    message = assert_refused(model, net, "left over")
    assert "'new' (dense): kernel (8, 2), bias (2,)" in message
    assert "'head' (dense): weight (8, 8), bias (8,)" in message
    assert "'head'" in assert_refused(model, net, "left over", names={"new": None})

    kernel = model.get_weights()[-2]
    result = assign_model(model, net, names={"new": None, "head": None})
    assert result["new"] is None
    assert str(result).endswith("Left out of the source: head")
    assert np.array_equal(model.get_weights()[-2], kernel)
    body = keras.Model(model.inputs[0], stack[-1].output)
    assert_same(body, lambda x: net.lstm(net.embed(x))[0], TOKENS)


def test_a_checkpoint_with_two_models_needs_a_choice():
    net, model = conv_front()
    average = OrderedDict((key, value / 2) for key, value in net.state_dict().items())
    both = {"ema": average, "model": net.state_dict()}
    assert_refused(model, both, "ema.gru")
    assign_model(model, both, names={None: "ema"})
    assert_same(model, net)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"typo": None}, "no layer with weights by that name. It has: 'words'"),
        ({"words": "typo"}, "no weights by that name. It has: 'embed'"),
        ({"embed": "words"}, "keys are the model's names"),
        ({"words": "head"}, "left over"),
        ({"forward": None}, "more than once"),
    ],
)
def test_wrong_names(names, message):
    net, model = tagger()
    assert_refused(model, net, message, names=names)


def test_values_that_the_model_cannot_take():
    net, model = tagger()
    for value, message in ((np.nan, "weight of 'head' holds NaN"), (1e300, "cannot hold")):
        state = net.double().state_dict()
        state["head.weight"][0, 0] = value
        assert_refused(model, state, message)
    assert_refused(model, net.to("meta"), "on meta")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes(dtype):
    net, model = conv_front()
    assign_model(model, net.to(dtype))
    assert_same(model, net.float())


@pytest.mark.integration
def test_wrong_arguments(tmp_path):
    net, model = conv_front()
    for arguments in ((net, model), (model, model), (model, [1])):
        with pytest.raises(TypeError, match="Received"):
            assign_model(*arguments)
    with pytest.raises(TypeError, match="`names` must be a dict"):
        assign_model(model, net, names=["conv"])
    with pytest.raises(ValueError, match="call it once"):
        assign_model(keras.Sequential([layers.Dense(1)]), net)
    with pytest.raises(FileNotFoundError):
        assign_model(model, tmp_path / "absent.pt")
    assert_refused(model, {"epoch": 3}, "holds no weights")
    assert_refused(model, saved(net.conv, tmp_path / "whole.pt"), "could run code")
    many = {f"{n}.weight": np.zeros(1) for n in range(20_001)}
    assert_refused(model, many, "the limits are 20,000")
    np.savez(tmp_path / "arrays.npz", x=X)
    assert_refused(model, tmp_path / "arrays.npz", "only recurrent layers")


@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
def test_a_truncated_file(form, tmp_path):
    net, model = conv_front()
    content = (tmp_path / FORMS[form](net, tmp_path)).read_bytes()
    for length in (len(content) // 3, len(content) - 9):
        (path := tmp_path / "cut").write_bytes(content[:length])
        assert_refused(model, path, "cut: .*truncated or damaged")


@pytest.mark.integration
def test_beatnet():
    path = shared("weights/beatnet-torch/model_1_weights.pt")

    def forward(m, x):
        frames = m.conv1(x.flatten(0, 1)[:, None]).relu()
        frames = m.linear0(nn.functional.max_pool1d(frames, 2).flatten(1))
        return m.linear(m.lstm(frames.unflatten(0, x.shape[:2]))[0]).softmax(-1)

    modules = {"conv1": nn.Conv1d(1, 2, 10), "linear0": nn.Linear(262, 150)}
    modules |= {"lstm": nn.LSTM(150, 150, 2, batch_first=True), "linear": nn.Linear(150, 3)}
    (net := Net(forward, **modules)).load_state_dict(torch.load(path, weights_only=True))
    x = normal(2, 6, 272)
    front = [layers.Conv1D(2, 10, activation="relu"), layers.MaxPooling1D(), layers.Flatten()]
    model = sequential(
        layers.Reshape((6, 272, 1)),
        layers.TimeDistributed(keras.Sequential([keras.Input((272, 1)), *front])),
        layers.Dense(150),
        *(keras_rnn.LSTM(150, return_sequences=True) for _ in range(2)),
        layers.Dense(3, "softmax"),
        x=x,
    )
    with pytest.warns(UserWarning, match="had its inputs reordered"):
        assign_model(model, path)
    assert_same(model, net, x)


def test_the_usual_mistakes_in_rebuilding_get_their_own_advice():
    stack = nn.GRU(3, 4, num_layers=2)
    assert_refused(
        sequential(keras_rnn.GRU(4)), stack, "one Keras layer for each of its num_layers"
    )
    assert_refused(sequential(layers.Conv1D(4, 2)), nn.Conv1d(8, 4, 2), "channels last")


def test_a_bidirectional_last_output_is_noted_to_be_h_n():
    gru = nn.GRU(3, 4, bidirectional=True, batch_first=True)
    net = Net(lambda m, x: torch.cat([*m.gru(x)[1]], dim=1), gru=gru)
    model = sequential(keras_rnn.Bidirectional(keras_rnn.GRU(4)))
    assert "h_n" in str(assign_model(model, net))
    assert_same(model, net)
    every_step = sequential(keras_rnn.Bidirectional(keras_rnn.GRU(4, return_sequences=True)))
    assert "h_n" not in str(assign_model(every_step, net))
