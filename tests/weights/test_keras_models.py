"""`from_keras` on whole models, and the states of a stack from `to_keras`."""

import keras
import pytest
import torch
from keras import layers
from support import assert_close, normal, randomize
from weights.oracles import Case, torch_module

import keras_rnn
from keras_rnn import weights

X = normal(2, 4, 3)


def gru(name=None, **arguments):
    return layers.GRU(3, return_sequences=True, name=name, **arguments)


def model_of(function, inputs=1):
    x = [keras.Input((None, 3)) for _ in range(inputs)]
    return randomize(keras.Model(x if inputs > 1 else x[0], function(*x)))


def chain(*parts):
    return randomize(keras.Sequential([keras.Input((None, 3)), *parts]))


class OwnCall(keras.Model):
    def __init__(self, *parts):
        super().__init__()
        self.parts = list(parts)
        self(X)

    def call(self, x):
        return sum(part(x) for part in self.parts)


@pytest.mark.parametrize(
    "make",
    [
        lambda a, b: chain(layers.Dense(3), a, layers.Dropout(0.5), b, layers.Dense(1)),
        lambda a, b: chain(chain(layers.Dense(3), a), model_of(lambda x: layers.Dense(1)(b(x)))),
        lambda a, b: model_of(lambda x: b(layers.GaussianNoise(1)(a(2 * x))) + x),
        lambda a, b: model_of(lambda x, h: b(initial_state=h[:, 0], sequences=a(x)), inputs=2),
    ],
    ids=["sequential", "nested", "functional", "with a state"],
)
def test_a_stack_among_other_layers(make):
    first, second = gru(), keras_rnn.GRU(3, return_sequences=True)
    assert_close(weights.from_keras(make(first, second)).run(X), second(first(X)))


@pytest.mark.parametrize(
    "make",
    [
        lambda one: chain(layers.Conv1D(3, 2), one, layers.Dense(1)),
        lambda one: model_of(lambda x, y: one(x) - one(y), inputs=2),
        lambda one: OwnCall(one, layers.Dense(3)),
    ],
    ids=["sequential", "shared", "subclassed"],
)
def test_the_only_recurrent_layer(make):
    assert_close(weights.from_keras(make(layer := gru())).run(X), layer(X))


def test_a_layer_that_feeds_itself_is_a_stack():
    layer = gru()
    model = model_of(lambda x: layer(layer(x)))
    assert_close(weights.from_keras(model).run(X), model(X))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda a, b: chain(a, layers.Dense(3, name="d"), b), r"'b' is fed by 'd' \(Dense\)"),
        (lambda a, b: chain(chain(a, layers.LayerNormalization()), chain(b)), "LayerNorm"),
        (lambda a, b: model_of(lambda x: b(a(x) + x)), "Add"),
        (lambda a, b: model_of(lambda x: a(x) * b(x)), "fed by an input"),
        (lambda a, b: model_of(lambda x, y: b(y, initial_state=a(x)[:, -1]), 2), "by an input"),
        (lambda a, b: model_of(lambda x: b(layers.Dropout(0.5)(a(x), training=True))), "Dropout"),
        (lambda a, b: model_of(lambda x: b(y := a(x)) + gru()(y)), r"fed by 'a' \(GRU\)"),
        (lambda a, b: OwnCall(a, b), "`call` of its own"),
        (lambda a, b: chain(layers.Dense(1)), "has no GRU"),
    ],
    ids=range(9),
)
def test_layers_that_do_not_feed_each_other_are_no_stack(make, message):
    model = make(gru("a"), gru("b"))
    with pytest.raises(ValueError, match=message):
        weights.from_keras(model)


@pytest.mark.parametrize("case", [Case("gru", layers=3), Case("lstm", 3, 2, 2, True)], ids=str)
@pytest.mark.parametrize("sequences", [False, True])
def test_the_states_of_a_stack(case, sequences):
    module = torch_module(case)
    y, final = module(torch.tensor(case.x))
    final = final if case.cell == "lstm" else [final]
    if not sequences:
        y = torch.cat(list(final[0][-1 - case.bidirectional :]), dim=-1)
    w = weights.from_torch(module)
    model = weights.to_keras(w, return_state=True, return_sequences=sequences, name="stack")
    assert model.name == "stack"
    assert_close(
        model(case.x), [y, *(state for pair in zip(*final, strict=True) for state in pair)]
    )
    assert_close(weights.from_keras(model).run(case.x), module(torch.tensor(case.x))[0])
