import keras
import numpy as np
import pytest
from support import assert_close, normal
from weights.oracles import Case, for_cases, keras_model, torch_module, torch_output

import keras_rnn
from keras_rnn import weights


def from_module(case):
    return weights.from_torch(torch_module(case).state_dict(), **case.hints)


@pytest.mark.integration(but=3)
@for_cases(seed=10, kinds=["gru", "lstm", "tanh"])
def test_live_layers(case):
    expected = torch_output(torch_module(case), case.x)
    model = keras_model(keras, case, use_bias=True)
    weights.assign(model.layers, from_module(case))
    assert_close(model(case.x), expected)
    assert_close(
        weights.to_keras(weights.from_keras(model), return_sequences=True)(case.x), expected
    )


def test_the_recurrent_layers_of_a_model():
    case = Case("gru", layers=2)
    x = keras.Input((None, 3), batch_size=2)
    y = keras.layers.Dropout(0.5)(keras_rnn.GRU(4, return_sequences=True, stateful=True)(x))
    model = keras.Model(x, keras.layers.RNN(keras.layers.GRUCell(4), return_sequences=True)(y))
    weights.assign(model, from_module(case))
    assert_close(model(case.x), torch_output(torch_module(case), case.x))


def test_a_list_may_hold_models():
    case, x = Case("gru", layers=2), keras.Input((None, 4))
    grus = [keras.layers.GRU(4, return_sequences=True) for _ in range(2)]
    first = keras.Sequential([keras.Input((None, 3)), grus[0], keras.layers.Dropout(0.5)])
    second = keras.Model(x, grus[1](x))
    weights.assign([first, second], from_module(case))
    assert_close(second(first(case.x)), torch_output(torch_module(case), case.x))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: keras.layers.LSTM(4), "need cell='gru'"),
        (lambda: keras.layers.GRU(5), "need units=4"),
        (lambda: keras.layers.GRU(4, "relu"), "need activation='tanh'"),
        (lambda: keras.layers.GRU(4, reset_after=False), "need reset_after=True"),
        (lambda: keras.layers.GRU(4, use_bias=False), "use_bias=False"),
        (lambda: keras.layers.GRU(4, go_backwards=True), "go_backwards"),
        (lambda: keras.layers.Bidirectional(keras.layers.GRU(4)), r"\[1, 2\]"),
    ],
)
def test_a_mismatch_in_the_last_layer_changes_nothing(make, message):
    first = keras.layers.GRU(4, return_sequences=True)
    model = keras.Sequential([keras.Input((None, 3)), first, make()])
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        weights.assign(model, from_module(Case("gru", layers=2)))
    assert_close(model.get_weights(), before, 0)


def test_weights_that_overflow_the_layers_dtype():
    layer = keras.layers.SimpleRNN(2, dtype="float16")
    layer.build((None, None, 3))
    with pytest.raises(ValueError, match="too large for the float16"):
        weights.assign(
            layer, weights.from_canonical(normal(2, 3), np.full((2, 2), 1e6, "f4"), None, None)
        )


def test_a_path_in_place_of_weights_points_to_assign_model():
    with pytest.raises(TypeError, match=r"Received: str.*assign_model"):
        weights.assign(keras_rnn.GRU(2), "model.pt")
