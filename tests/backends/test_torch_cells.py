"""Cells that use PyTorch itself are compiled or refused, and give what stock Keras gives."""

import functools

import keras
import numpy as np
import pytest
from custom_cells import LayerNormGRU, MinGRU
from keras import ops
from support import BACKEND, assert_close, normal, ours_and_stock, outputs_and_gradients

import keras_rnn

from .test_compiled_cells import ROWS, UNITS, Wrapping, X, calls, check, groups, w  # noqa: F401

if BACKEND != "torch":
    pytest.skip("needs KERAS_BACKEND=torch", allow_module_level=True)

import torch
from torch import nn
from torch.nn import functional as F

# ruff: noqa: F811


def image(a):
    return torch.cat([a, a.sin(), a * a, -a], 1).view(-1, 2, 3, 4)


def on_corners(a):
    """Returns whole numbers from -3 to 3, through which the gradient passes."""
    return a - a.detach() + (3 * a).round().clamp(-3, 3).detach()


def corners(a, cell):
    a, zeros = on_corners(a), torch.zeros(UNITS)
    return [
        *(a.relu(), a.abs(), a.maximum(a.flip(1)), a.minimum(zeros), a.clamp(-1, 2)),
        *(a.clamp(min=0), a.clamp_max(1), a.clamp(zeros, zeros + 2), a.clamp(a.flip(1))),
        *(F.leaky_relu(a, 0.3), F.elu(a, 0.4), F.selu(a), F.celu(a, 2), F.relu6(3 * a)),
        *(F.hardtanh(a), F.hardsigmoid(a), F.hardswish(a), F.threshold(a, 1, 0.2)),
        *(F.hardshrink(a, 1), F.softshrink(a, 1), F.prelu(a, w(cell.vector))),
        *(a.amax(1), a.amin(1), *a.max(1), *groups(a).min(1, keepdim=True), *a.sort(stable=True)),
        *(groups(a).relu().norm(dim=1), groups(a).std(1), F.max_pool1d(groups(a), 2, 1)),
        *(torch.logaddexp(a, zeros), a.norm(1, dim=1), F.normalize(groups(a.relu()))),
    ]


def in_place(a, cell):
    y, z, same = torch.zeros(ROWS, 8), a * 2, a + 1
    y[:, 1:7] = a
    part, flat = y[:, 4:], same.view(-1, 2, 3)
    y[:, 0] += a[:, 2]
    part.mul_(2).add_(w(cell.vector)[:4])
    z[z > 0.5] = 0.25
    z[:, ::2] = 3
    flat += groups(a.sin())
    rows = torch.ones_like(a).copy_(w(cell.vector))
    return [y, part, z, same, rows, (a * 3).relu_(), a.clone().masked_fill_(a < 0, 2)]


def without_gradients(a, cell):
    with torch.no_grad():
        b, scale = a.sin(), w(cell.vector).abs()
        b += 1
    clipped = a + 0.5
    with torch.no_grad():
        clipped.clamp_(0, 1)
    return [clipped.square(), a * b * scale, a * a.data, a * w(cell.vector).detach()]


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(context, x, width):
        context.save_for_backward(x)
        context.width = width
        return (x > 0).float()

    @staticmethod
    def backward(context, d):
        (x,), d = context.saved_tensors, d.clone()
        d[x.abs() > context.width] = 0
        return d, None


REVERSAL = -0.5


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x)
    backward = staticmethod(lambda context, d: REVERSAL * d)


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda context, x, y: x * y)
    backward = staticmethod(lambda context, d: (d.clamp(-0.1, 0.1), 2 * d))


def attention(a, _):
    q, allowed = a.view(-1, 1, 3, 2), torch.ones(3, 3).tril() > 0
    attend = functools.partial(F.scaled_dot_product_attention, q, q.sin(), q * q)
    return [attend(), attend(is_causal=True), attend(attn_mask=allowed & (q[..., :1] > -0.5))]


def through_complex_numbers(a, cell):
    z = torch.exp(torch.complex(-w(cell.vector).exp(), w(cell.matrix)[0]))
    return a * z.real + a.flip(1) * z.imag


ORDER = torch.tensor([2, -1, 0, 2])
# fmt: off
FAMILIES = {
    "corners": corners,
    "in place": in_place,
    "without gradients": without_gradients,
    "attention": attention,
    "complex weights": through_complex_numbers,
    "functions": lambda a, c: [
        Spike.apply(a, 0.5), Reversal.apply(Reversal.apply(a.sin())), Clipped.apply(a, a.cos()),
        a * Reversal.apply(w(c.vector)), torch.utils.checkpoint.checkpoint(
            torch.sin, a, use_reentrant=False),
    ],
    "arithmetic": lambda a, c: [
        a.add(a.sin(), alpha=3), torch.rsub(a, 2, alpha=0.5), a.lerp(a.cos(), 0.3), a.frac(),
        a.addcmul(a, w(c.vector), value=2), a.addcdiv(a, 2 + a * a), (5 * a).fmod(0.7), a.exp2(),
        (5 * a).div(0.7, rounding_mode="trunc"), a.div(0.3, rounding_mode="floor"), a.trunc(),
        a.round(decimals=1), a.hypot(a.cos()), a.sigmoid().logit(0.3), (2 + a * a).acosh(),
        F.softplus(a, 2, 1), F.logsigmoid(a), F.mish(a), F.gelu(a), F.glu(a), a.nan_to_num(),
        (a > 0) + (a < -0.3), (a > 0) ^ (a > 0.3), (a > 0) * a, torch.where(a > 0, 1.5, a),
        (3 * a).int() / 2, (3 * a).int() > 0.5, a * torch.arange(UNITS), a.type_as(a) * np.pi,
        a.detach().heaviside(torch.tensor(0.5)), a * torch.from_numpy(normal(UNITS)),
        torch.bucketize(a, torch.tensor([0.0, 0.3])),
    ],
    "moves": lambda a, c: [
        *a.chunk(4, 1), a.narrow(1, 2, 3), groups(a).mT.flatten(1), a.unflatten(1, (3, 2))[:, 1],
        a[:, [0, -1, 2]], a.repeat(1, 2), a.repeat_interleave(2, 1), a.t().roll(1, 0).t(),
        F.pad(a, (-1, 2)), F.pad(groups(a), (2, 1), "reflect"), groups(a).tril(),
        F.pad(groups(a), (1, 1), "circular"), groups(a).diagonal(1, 1, 2), a.diff(),
        torch.cat([a, w(c.vector).expand(ROWS, -1)], 1), a.new_ones(ROWS, 2).cumsum(1) * a[:, :2],
        groups(a).gather(1, groups(a).argmax(1, True)), w(c.matrix)[a.argmax(1) - 3],
        F.one_hot(a.argmax(1), UNITS), groups(a).movedim(1, 2),
        a.index_select(1, torch.tensor([4, 1])), groups(a).sort(1, descending=True)[0],
    ],
    "positions": lambda a, c: [
        a[:, ORDER], groups(a).index_select(1, ORDER.abs() % 2), ops.take(a, ORDER, axis=1),
        a[torch.arange(ROWS), a.argmax(1) - 2], groups(a)[range(ROWS), (a[:, 0] > 0).long()],
        a.index_select(1, torch.tensor(3)), a.relu().count_nonzero(1),
    ],
    "products": lambda a, c: [
        F.linear(a, w(c.matrix), w(c.vector)), torch.addmm(w(c.vector), a, w(c.matrix), beta=2),
        a.mv(w(c.vector)), a @ w(c.vector),
        torch.bmm(a[:, None], w(c.matrix).expand(ROWS, -1, -1)), (w(c.matrix) @ a.T).T,
        torch.bmm(w(c.matrix).repeat(ROWS, 1, 1), a[..., None]), torch.inner(a, w(c.matrix)),
        torch.einsum("ij,bi,bj->b", w(c.matrix), a, a), torch.einsum("bi, ij", a, w(c.matrix)),
        groups(a).baddbmm(groups(a), groups(a).mT @ groups(a), alpha=2),
        F.cosine_similarity(a, a.sin()), torch.linalg.vecdot(a, a),
    ],
    "normalizations": lambda a, c: [
        F.layer_norm(a, [UNITS], w(c.vector), w(c.matrix)[0]), F.layer_norm(groups(a), [2, 3]),
        F.rms_norm(a, [UNITS], w(c.vector)), F.group_norm(image(a), 1, w(c.vector)[:2]),
        F.batch_norm(a, torch.ones(UNITS), torch.ones(UNITS) * 2, w(c.vector)),
        *torch.var_mean(a, 1), a.var(1, unbiased=False), groups(a).logsumexp((1, 2)),
    ],
    "windows": lambda a, c: [
        F.conv2d(image(a), w(c.matrix).view(2, 2, 3, 3), w(c.vector)[:2], padding="same"),
        F.conv2d(image(a), w(c.matrix).view(6, 1, 2, 3), stride=(1, 2), padding=1, groups=2),
        F.conv1d(groups(a), w(c.matrix).view(9, 2, 2), dilation=2), F.avg_pool1d(groups(a), 2),
        F.avg_pool2d(image(a), 3, 1, 1), F.max_pool2d(image(a), 2, padding=1),
        F.interpolate(image(a), scale_factor=2), F.interpolate(image(a), (4, 6), mode="bilinear"),
    ],
}
# fmt: on


@pytest.mark.parametrize("family", FAMILIES)
def test_operations(check, family):
    check(lambda: Wrapping(FAMILIES[family]))


@pytest.mark.parametrize("module", [nn.GRUCell, nn.LSTMCell, nn.Linear])
def test_a_module_that_a_late_layer_makes(calls, module):
    class Late(keras.Layer):
        def build(self, _):
            self.inner, self.scale = module(UNITS, UNITS), torch.linspace(1, 2, UNITS)

        def call(self, a):
            return keras.tree.flatten(self.inner(a * self.scale))[0]

    def results(module):
        torch.manual_seed(0)
        layer = module.RNN(Wrapping(lambda a, cell: cell.late(a), late=Late()))
        keras.utils.set_random_seed(0)
        layer(X)
        return outputs_and_gradients(layer, X)

    assert_close(results(keras_rnn), results(keras.layers), floor=0.01)
    assert calls[-1] == "run"


def test_a_reused_cell_sees_what_changes_in_pytorch(calls):
    def function(a, cell):
        return cell.inner(a) * cell.scale * (1 + torch.is_grad_enabled())

    inner = nn.Sequential(nn.Linear(UNITS, UNITS), nn.LeakyReLU())
    cell = Wrapping(function, inner=inner, scale=torch.ones(UNITS))
    ours, stock = keras_rnn.RNN(cell), keras.layers.RNN(cell)
    x = normal(ROWS, 70, 3)
    changes = [
        lambda: None,
        lambda: cell.scale.mul_(0.5),
        lambda: setattr(inner[1], "negative_slope", 0.5),
        lambda: setattr(inner[0], "bias", nn.Parameter(torch.ones(UNITS))),
        lambda: setattr(cell, "scale", torch.rand(UNITS)),
    ]
    for change in changes:
        change()
        assert_close(ours(x), stock(x))
        with torch.no_grad():
            assert_close(ours(x), stock(x))
    assert calls.count("run") == 2 * len(changes)

    seen = []
    inner[0].register_forward_hook(lambda *_: seen.append(1))
    ours(x)
    assert len(seen) == 71
    assert "hook" in keras_rnn.explain(ours)


NOISE = {
    "dropout": lambda a, c: F.dropout(a, 0.3) + F.dropout1d(groups(a), 0.5).flatten(1),
    "a layer without a seed": lambda a, c: c.dropout(a, training=True),
    "like": lambda a, c: [a + torch.randn_like(a), torch.rand(3), a * torch.rand(UNITS)][::2],
    "transposed": lambda a, c: F.dropout(groups(a).mT, 0.5),
    "in place": lambda a, c: a * a.new_empty(a.shape).bernoulli_(0.7) / 0.7,
    "of a weight": lambda a, c: a + torch.randn(ROWS, UNITS) * w(c.vector).exp(),
    "a fixed seed": lambda a, c: keras.random.dropout(a, 0.3, seed=5),
    "Keras's global seed": lambda a, c: a + keras.random.normal(a.shape),
    "two generators": lambda a, c: [
        a * keras.random.uniform(a.shape, seed=c.seeds),
        F.dropout(a) + keras.random.normal((UNITS,), seed=c.seeds),
    ],
}


@pytest.mark.parametrize("name", NOISE)
def test_noise_is_that_of_stock(calls, name):
    def make(module):
        parts = {"seeds": keras.random.SeedGenerator(3), "dropout": keras.layers.Dropout(0.3)}
        return module.RNN(Wrapping(NOISE[name], **parts), go_backwards=True)

    def results(layer):
        keras.utils.clear_session()
        keras.utils.set_random_seed(1)
        return [outputs_and_gradients(layer, X) for _ in range(2)], torch.rand(3)

    ours, stock = ours_and_stock(make, X.shape)
    assert_close(results(ours), results(stock), floor=0.01)
    assert calls.count("run") == 2, keras_rnn.explain(ours)


def hooked(a, _):
    a.register_hook(lambda d: d.clamp(-0.01, 0.01))
    return a


def caught(a, _):
    try:
        return a * float(a.detach().sum())
    except Exception:
        return a


def unseen_write(a, _):
    b = a + 1
    with torch.no_grad():
        b[:, :2].clamp_(0, 1)
    return b


def changed_attribute(a, cell):
    return a + cell.total.add_(0.1)


class Pair(torch.autograd.Function):
    forward = staticmethod(lambda context, x: (x + 1, x * 2))
    backward = staticmethod(lambda context, a, b: a - b)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda a, _: a if a.sum() > 0 else -a, "__bool__"),
        (lambda a, c: a * w(c.vector)[0].item(), "item"),
        (lambda a, c: a * c.total.tolist()[0], "tolist"),
        (lambda a, _: a * torch.tensor([a.detach().sum()]), "uses tensor"),
        (lambda a, _: a * torch.tensor(ops.convert_to_numpy(a)), "__array__"),
        (lambda a, _: a.topk(2)[1], "topk"),
        (caught, "__float__"),
        (hooked, "register_hook"),
        (unseen_write, "where autograd does not see it"),
        (changed_attribute, "in place"),
        (lambda a, _: (a + 1).T.mul_(2).T, "in place"),
        (lambda a, _: Pair.apply(a), "several results"),
        (lambda a, c: Clipped.apply(a, w(c.matrix)[:ROWS]), "reaches a weight"),
        (lambda a, _: a * torch.rand(1, generator=torch.Generator().manual_seed(0)), "Generator"),
        (lambda a, _: a * keras.random.gamma((1,), 2.0, seed=0), "global generator"),
        (lambda a, _: (torch.bernoulli(a.sigmoid()), a)[1], "depend on the input"),
    ],
)
def test_what_would_be_lost_is_refused(check, function, cause):
    ours, _ = check(lambda: Wrapping(function, total=torch.ones(1)), is_compiled=False)
    assert cause in keras_rnn.explain(ours)


def test_a_constant_that_a_cell_caches_is_real():
    @functools.cache
    def table():
        return torch.linspace(0, 1, UNITS).sin()

    ours, stock = ours_and_stock(lambda m: m.RNN(Wrapping(lambda a, _: a * table())), X.shape)
    assert_close(ours(X), stock(X))


def test_a_stateful_layer_trains(calls):
    def losses(layer):
        model = keras.Sequential([keras.Input(batch_shape=X.shape), layer])
        model.compile("sgd", "mse")
        return model.fit(X, normal(ROWS, UNITS), epochs=3, shuffle=False, verbose=0).history

    pair = ours_and_stock(lambda m: m.RNN(MinGRU(UNITS), stateful=True), X.shape)
    assert_close(*(losses(layer)["loss"] for layer in pair))
    assert calls.count("run") == 3


@pytest.mark.parametrize("scale", [lambda rows: rows, lambda rows: 1 / rows, lambda rows: rows - 1])
def test_a_number_that_follows_from_the_batch_size_is_not_frozen(scale):
    scaled = keras.layers.Lambda(lambda x: x * scale(x.shape[0]))
    model = keras.Sequential([keras.Input((4, 3)), keras_rnn.GRU(2), scaled])
    with pytest.raises(ValueError, match="counts"):
        keras_rnn.freeze(model)


def test_a_global_value_that_only_a_gradient_reads_is_watched(check, monkeypatch):
    ours, stock = check(lambda: Wrapping(lambda a, _: Reversal.apply(a)))
    monkeypatch.setitem(globals(), "REVERSAL", 2.0)
    assert_close(outputs_and_gradients(ours, X), outputs_and_gradients(stock, X), floor=0.01)


def test_explain_knows_that_jit_compile_takes_the_loop():
    model = keras.Sequential([keras.Input((5, 3)), keras_rnn.RNN(MinGRU(2))])
    model.compile("sgd", "mse", jit_compile=True)
    assert "torch.compile traces the cell" in keras_rnn.explain(model)


def test_autocast_is_left_to_the_loop():
    ours, stock = ours_and_stock(lambda m: m.RNN(LayerNormGRU(UNITS)), X.shape)
    ours(X)
    with torch.autocast("cpu"):
        assert torch.equal(ours(X), stock(X))


@pytest.mark.integration
def test_torch_compile_takes_the_loop(calls):
    ours, stock = ours_and_stock(lambda m: m.RNN(MinGRU(UNITS)), X.shape)
    x = torch.tensor(X[:, :2])
    assert_close(torch.compile(lambda x: ours(x), backend="eager")(x), stock(x))
    assert not calls


@pytest.mark.release
def test_a_model_with_jit_compile(calls):
    def losses(layer):
        model = keras.Sequential([keras.Input((5, 3)), layer])
        model.compile("sgd", "mse", jit_compile=True)
        return model.fit(X[:, :5], normal(ROWS, UNITS), epochs=2, verbose=0).history["loss"]

    with torch.compiler.set_stance("default", force_backend="aot_eager"):
        assert_close(*map(losses, ours_and_stock(lambda m: m.RNN(LayerNormGRU(UNITS)), X.shape)))
    assert not calls
