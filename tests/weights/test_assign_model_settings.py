"""Arguments that shapes do not show. The source's own outputs are the oracle."""

import itertools

import keras
import numpy as np
import pytest
import torch
from keras import layers
from support import normal, release_from, to_numpy
from torch import nn
from weights import test_assign_model_keras as from_keras
from weights.test_assign_model_torch import (
    TOKENS,
    Net,
    X,
    advice_in,
    assert_refused,
    assert_same,
    chain,
    sequential,
)

import keras_rnn
from keras_rnn.weights import assign_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def unrunnable(module):
    """So that its arguments alone decide."""
    return nn.ModuleDict({"inner": module})


def is_accepted(model, source):
    try:
        assign_model(model, source)
    except ValueError as error:
        assert "padding" in str(error)  # noqa: PT017
        return False
    return True


def torch_convolutions(size, stride, is_transposed):
    if is_transposed:
        for padding, extra in itertools.product(range(3), range(stride)):
            yield nn.ConvTranspose1d(3, 2, size, stride, padding, extra)
        return
    for padding in [0, 1, 2] + ["same"] * (stride == 1 and size % 2):
        yield nn.Conv1d(3, 2, size, stride, padding)
    for mode in ("reflect", "replicate", "circular"):
        yield nn.Conv1d(3, 2, size, stride, 1, padding_mode=mode)
    for front in (nn.ZeroPad1d((size - 1, 0)), nn.ReflectionPad1d(1), nn.ConstantPad1d(1, 2.0)):
        yield nn.Sequential(front, nn.Conv1d(3, 2, size, stride))


def keras_convolutions(size, stride, is_transposed):
    if is_transposed:
        for padding, crop in itertools.product(("valid", "same"), (0, 1, (1, 0), (2, 1))):
            yield lambda x, p=padding, c=crop: layers.Cropping1D(c)(
                layers.Conv1DTranspose(2, size, stride, p)(x)
            )
        for padding in ("valid", "same") * (stride > 1):
            yield layers.Conv1DTranspose(2, size, stride, padding, output_padding=1)
        return
    yield from (layers.Conv1D(2, size, stride, padding) for padding in ("valid", "same", "causal"))
    fronts = [layers.ZeroPadding1D(padding) for padding in (1, 2, (size - 1, 0))]
    for front in [*fronts, lambda x: keras.ops.pad(x, [(0, 0), (1, 1), (0, 0)], "reflect")]:
        yield lambda x, front=front: layers.Conv1D(2, size, stride)(front(x))


@pytest.mark.integration
@pytest.mark.parametrize(
    "sizes",
    release_from(1, [(3, 2, 8), (3, 1, 8), (3, 2, 7), (4, 2, 8), (2, 3, 7), (5, 3, 9), (1, 2, 8)]),
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_padding_is_accepted_just_if_the_outputs_agree(sizes, is_transposed):
    size, stride, length = sizes
    x, inputs, accepted = normal(2, length, 3), keras.Input((length, 3)), 0
    for make in keras_convolutions(size, stride, is_transposed):
        model = keras.Model(inputs, make(inputs))
        name = next(layer.name for layer in model.layers if layer.weights)
        for module in torch_convolutions(size, stride, is_transposed):
            assign_model(model, unrunnable(module), as_built=[name])
            ours, theirs = to_numpy(model(x)), module(torch.tensor(x).mT).mT.detach().numpy()
            agree = ours.shape == theirs.shape and np.allclose(ours, theirs, atol=1e-5)
            is_right = is_accepted(model, unrunnable(module))
            assert is_right == agree, (module, [one.get_config() for one in model.layers[1:]])
            accepted += agree
    assert accepted


def test_same_padding_with_strides_depends_on_the_length():
    conv, x = nn.Conv1d(3, 2, 3, 2, 1), normal(2, 7, 3)
    assign_model(model := sequential(layers.Conv1D(2, 3, 2, "same"), x=x), conv.state_dict())
    assert_same(model, conv, x, channels_first=True)
    any_length = keras.Sequential([keras.Input((None, 3)), layers.Conv1D(2, 3, 2, "same")])
    assert_refused(any_length, conv, "padding='same'", sample_data=x)


def test_each_axis_has_its_padding():
    x = normal(2, 6, 5, 3)
    net = nn.Sequential(nn.ZeroPad2d((1, 0, 0, 0)), nn.Conv2d(3, 2, 3, padding=(2, 0)))
    model = sequential(layers.ZeroPadding2D(((2, 2), (1, 0))), layers.Conv2D(2, 3), x=x)
    assign_model(model, unrunnable(net))
    assert_same(model, net, x, channels_first=True)
    turned = sequential(layers.ZeroPadding2D(((1, 0), (2, 2))), layers.Conv2D(2, 3), x=x)
    assert_refused(turned, net, r"padding=\(2, 0\)")


def test_a_run_shows_what_forward_pads_and_crops():
    def causal(m, x):
        return m.conv(x.mT)[..., :-2].mT

    model = sequential(layers.Conv1D(2, 3, padding="causal"))
    assign_model(model, net := Net(causal, conv=nn.Conv1d(3, 2, 3, padding=2)))
    assert_same(model, net)
    assert_refused(model, Net(lambda m, x: m.conv(x.mT).mT, conv=net.conv), "padding='causal'")


def norm(layer, *arguments, **keywords):
    return lambda: layer(*arguments, epsilon=1e-5, **keywords)


@pytest.mark.parametrize(
    ("module", "layer", "message"),
    [
        (nn.Conv1d(3, 4, 2, 2), lambda: layers.Conv1D(4, 2), r"strides=\(2,\)"),
        (nn.Conv1d(6, 4, 2, groups=2), lambda: layers.Conv1D(4, 2), "groups=2"),
        (nn.Conv1d(1, 3, 2), lambda: layers.DepthwiseConv1D(2), "groups=1"),
        (nn.Conv1d(3, 4, 1, padding=1), lambda: layers.Conv1D(4, 1), "padding"),
        (
            nn.ConvTranspose1d(3, 3, 2, groups=3, bias=False),
            lambda: layers.Conv1DTranspose(1, 2, use_bias=False),
            "groups=3",
        ),
        (nn.Bilinear(3, 2, 4), lambda: layers.Conv1D(4, 2), "bilinear"),
        (nn.GroupNorm(1, 3), norm(layers.GroupNormalization, -1), "groups=1"),
        (nn.InstanceNorm1d(3, affine=True), norm(layers.GroupNormalization, 1), "groups=3"),
        (
            nn.BatchNorm1d(3, track_running_stats=False),
            layers.BatchNormalization,
            "track_running_stats=False",
        ),
        (nn.RMSNorm(3), layers.RMSNormalization, "epsilon=1.19"),
        (nn.GRU(3, 4), lambda: layers.GRU(4, go_backwards=True), "go_backwards=False"),
        (
            nn.GRU(3, 4, bidirectional=True),
            lambda: layers.Bidirectional(layers.GRU(4), "sum"),
            "merge_mode='concat'",
        ),
        (
            nn.GRU(3, 4, bidirectional=True),
            lambda: layers.Bidirectional(
                layers.GRU(4, go_backwards=True), backward_layer=layers.GRU(4)
            ),
            "go_backwards",
        ),
        (nn.RNNCell(3, 4, nonlinearity="relu"), lambda: layers.SimpleRNN(4), "activation='relu'"),
        (nn.Sequential(nn.Linear(3, 4), nn.Tanh()), lambda: layers.Dense(4, "relu"), "in 'tanh'"),
        (
            nn.Sequential(nn.Linear(3, 4), nn.LeakyReLU()),
            lambda: layers.Dense(4, "leaky_relu"),
            "slope 0.01",
        ),
        (nn.EmbeddingBag(9, 4), lambda: layers.Embedding(9, 4), "mode='mean'"),
        (
            nn.Embedding(9, 4, padding_idx=8),
            lambda: layers.Embedding(9, 4, mask_zero=True),
            "padding_idx=8",
        ),
    ],
    ids=lambda one: one if isinstance(one, str) else "",
)
def test_an_argument_of_a_module_is_compared(module, layer, message):
    assert_refused(sequential(layer()), module, message)


def test_a_square_matrix_of_a_custom_module():
    def product(forward):
        return chain(Net(forward, weight=nn.Parameter(torch.empty(3, 3))))

    model = sequential(layers.Dense(3, use_bias=False))
    assert_refused(model, product(lambda m, x: x @ m.weight), "square matrix")
    assign_model(model, net := product(lambda m, x: x @ m.weight.T))
    assert_same(model, net)


def test_a_normalization_along_another_axis_of_the_same_size():
    model = sequential(layers.LayerNormalization(1, epsilon=1e-5), x=normal(2, 3, 3))
    assert_refused(model, chain(nn.LayerNorm(3)), "axis=")


def test_an_instance_norm_with_running_statistics_is_a_batch_norm():
    net = chain(nn.InstanceNorm1d(3, affine=True, track_running_stats=True))
    assign_model(model := sequential(layers.BatchNormalization()), net)
    assert_same(model, net, channels_first=True)


@pytest.mark.parametrize("norm_type", [1.0, 2.0, float("inf")])
def test_rows_are_shortened_to_max_norm(norm_type):
    net = chain(nn.Embedding(10, 4, padding_idx=1, max_norm=0.5, norm_type=norm_type))
    assign_model(model := sequential(layers.Embedding(10, 4), x=TOKENS), net)
    assert_same(model, net, TOKENS)


def attention(heads=2):
    x = keras.Input((8, 4))
    return keras.Model(x, layers.MultiHeadAttention(heads, 4 // heads)(x, x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_heads": 4}, "has num_heads=2, but .* num_heads=4"),
        ({"num_heads": 2, "add_zero_attn": True}, "add_zero_attn=True"),
        ({"num_heads": 2, "add_bias_kv": True}, "add_bias_kv=True"),
    ],
)
def test_the_arguments_of_an_attention(arguments, message):
    assert_refused(attention(), nn.MultiheadAttention(4, **arguments), message)


def test_an_attention_with_keys_and_values_of_other_widths():
    attend = nn.MultiheadAttention(4, 2, kdim=3, vdim=3, batch_first=True)
    net = Net(lambda m, x: m.attend(x, x[..., :3], x[..., 1:])[0], attend=attend)
    x = keras.Input((8, 4))
    model = keras.Model(x, layers.MultiHeadAttention(2, 2)(x, x[..., 1:], key=x[..., :3]))
    assign_model(model, net.state_dict())
    assert_same(model, net, normal(2, 8, 4))


@pytest.mark.parametrize(("is_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_the_arguments_of_a_transformer_layer(is_first, activation):
    def build(is_first, activation):
        y = x = keras.Input((8, 4))
        head = layers.MultiHeadAttention(2, 2)
        wide, narrow = layers.Dense(6, activation), layers.Dense(4)
        for part in (lambda y: head(y, y), lambda y: narrow(wide(y))):
            norm = layers.LayerNormalization(epsilon=1e-5)
            y = y + part(norm(y)) if is_first else norm(y + part(y))
        return keras.Model(x, y)

    options = {"activation": activation, "norm_first": is_first, "batch_first": True}
    net = chain(nn.TransformerEncoderLayer(4, 2, 6, **options))
    assign_model(model := build(is_first, activation), unrunnable(net))
    assert_same(model, net, normal(2, 8, 4))
    assert_refused(build(not is_first, activation), net, f"norm_first={is_first}")
    assert_refused(build(is_first, "tanh"), net, f"in '{activation}'")


class Scale(layers.Layer):
    def __init__(self, power, **arguments):
        super().__init__(**arguments)
        self.power = power

    def build(self, shape):
        self.factor = self.add_weight(shape[-1:])

    def call(self, x):
        return x * self.factor**self.power


class Halved(layers.GRU):
    def call(self, sequences, initial_state=None):
        return super().call(sequences, initial_state) / 2


def self_attention(**arguments):
    return lambda x: layers.MultiHeadAttention(2, 2, **arguments)(x, x)


def graph(*stack, shape=(4, 4, 4)):
    y = x = keras.Input(shape)
    for layer in stack:
        y = layer(y)
    return from_keras.randomized(keras.Model(x, y))


MISMATCHES = {
    "go_backwards": (2, lambda: layers.GRU(3, go_backwards=True), lambda: keras_rnn.GRU(3)),
    "attention_axes": (3, lambda: self_attention(attention_axes=1), self_attention),
    "activation": (2, lambda: layers.Dense(3, "relu"), lambda: layers.Dense(3)),
    "custom": (2, lambda: layers.Dense(3, from_keras.old_slope), lambda: layers.Dense(3, "relu")),
    "axis": (2, lambda: layers.BatchNormalization(1), layers.BatchNormalization),
    "power": (2, lambda: Scale(2), lambda: Scale(3)),
    "padding": (
        2,
        lambda: layers.Conv1D(3, 3, 1, "same"),
        lambda: layers.Conv1D(3, 3, 1, "causal"),
    ),
    "strides": (2, lambda: layers.Conv1D(3, 2, 2), lambda: layers.Conv1D(3, 2)),
    "groups": (2, lambda: layers.GroupNormalization(2), lambda: layers.GroupNormalization(-1)),
    "mask_zero": (
        1,
        lambda: layers.Embedding(5, 3, mask_zero=True),
        lambda: layers.Embedding(5, 3),
    ),
    "Halved": (2, lambda: Halved(3), lambda: layers.GRU(3)),
    "dilation_rate": (
        3,
        lambda: layers.ConvLSTM1D(2, 2, padding="same", dilation_rate=2),
        lambda: layers.ConvLSTM1D(2, 2, padding="same"),
    ),
    "output_padding": (
        2,
        lambda: layers.Conv1DTranspose(3, 3, 2, output_padding=1),
        lambda: layers.Conv1DTranspose(3, 3, 2),
    ),
    "data_format": (
        2,
        lambda: layers.Conv1D(3, 2, data_format="channels_first"),
        lambda: layers.Conv1D(3, 2),
    ),
    "depth_multiplier": (
        2,
        lambda: layers.DepthwiseConv1D(2, use_bias=False),
        lambda: layers.Conv1D(1, 2, use_bias=False),
    ),
}


@pytest.mark.parametrize("form", release_from(1, ["whole.keras", "whole.h5"]))
@pytest.mark.parametrize("setting", MISMATCHES)
def test_an_argument_in_a_config_is_compared(setting, form, tmp_path):
    rank, saved, other = MISMATCHES[setting]
    original, model = (graph(saved(), shape=(4,) * rank) for _ in range(2))
    path = from_keras.save(original, form, tmp_path)
    if setting == "output_padding" and setting not in other().get_config():
        pytest.skip("this Keras does not record it")
    assert_refused(graph(other(), shape=(4,) * rank), path, setting.replace("custom", "old_slope"))
    model.set_weights([0 * value for value in model.get_weights()])
    assign_model(model, path)
    assert all(map(np.array_equal, model.get_weights(), original.get_weights()))


@pytest.mark.parametrize("form", release_from(1, ["whole.keras", "whole.h5"]))
@pytest.mark.parametrize("is_sequential", [False, True])
def test_a_neighbour_may_do_part_of_the_work(is_sequential, form, tmp_path):
    def joined():
        return layers.Conv1D(3, 3, padding="causal", activation="relu"), layers.Dense(2, "tanh")

    def apart():
        front = layers.ZeroPadding1D((2, 0)), layers.Conv1D(3, 3), layers.ReLU()
        return *front, layers.Dense(2), layers.Activation("tanh")

    def build(stack):
        model = sequential(*stack()) if is_sequential else graph(*stack(), shape=X.shape[1:])
        return from_keras.randomized(model)

    for saved, other in ((joined, apart), (apart, joined)):
        (model := build(other)).set_weights([0 * value for value in model.get_weights()])
        assign_model(model, from_keras.save(original := build(saved), form, tmp_path))
        from_keras.assert_same(model, original, X)


def test_the_axes_that_keras_2_recorded_are_the_same(tmp_path):
    def build(k):
        m = k.layers
        return from_keras.sequential(
            k, m.TimeDistributed(m.BatchNormalization()), m.LayerNormalization([1, 2])
        )

    original = from_keras.randomized(build(pytest.importorskip("tf_keras")))
    assign_model(model := build(keras), from_keras.save(original, "whole.h5", tmp_path))
    from_keras.assert_same(model, original)


def test_as_built_goes_on_where_the_model_makes_up_for_it(tmp_path):
    original = graph(layers.GRU(3, go_backwards=True), shape=X.shape[1:])
    path = from_keras.save(original, "whole.keras", tmp_path)
    model = sequential(layers.Lambda(lambda x: keras.ops.flip(x, 1)), layers.GRU(3))
    assign_model(model, path, **advice_in(assert_refused(model, path, "go_backwards")))
    from_keras.assert_same(model, original, X)
    assert_refused(model, path, r"`as_built` has \['typo'\]", as_built=["typo"])
    with pytest.raises(TypeError, match="must be a list"):
        assign_model(model, path, as_built="gru")
