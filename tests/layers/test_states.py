import keras
import numpy as np
import pytest
from support import assert_close, normal, randomize, to_numpy, traced

from keras_rnn import (
    GRU,
    LSTM,
    RNN,
    Bidirectional,
    GRUCell,
    LSTMCell,
    get_states,
    reset_states,
    set_states,
)

X = normal(3, 4, 2)


@pytest.fixture
def model():
    flags = {"stateful": True, "return_sequences": True}
    inner = keras.Sequential([keras.layers.LSTM(4, **flags), GRU(9, return_sequences=True)])
    layers = [
        GRU(2, **flags),
        Bidirectional(LSTM(3, **flags)),
        inner,
        RNN([LSTMCell(5), GRUCell(6)], **flags),
    ]
    return randomize(keras.Sequential([keras.Input((4, 2), batch_size=3), *layers]))


def test_states_come_in_layer_order(model):
    assert [state.shape[1] for state in get_states(model)] == [2, 3, 3, 3, 3, 4, 4, 5, 5, 6]
    model(X)
    both = model.layers[1]
    assert_close(get_states(model)[1:5], both.forward_layer.states + both.backward_layer.states, 0)


def test_setting_states_rewinds_the_model(model):
    model(X)
    saved = get_states(model)
    second, third = model(X), model(X)
    assert np.abs(to_numpy(second - third)).max() > 1e-4
    set_states(model, saved)
    assert_close(model(X), second, tolerance=0)


@pytest.mark.parametrize("wrap", [lambda f: f, traced], ids=["eager", "graph"])
def test_resetting_some_rows(model, wrap):
    first = model(X)
    saved = get_states(model)
    second = model(X)
    set_states(model, saved)

    @wrap
    def restart_and_run(rows):
        reset_states(model, rows=rows)
        return model(X)

    rows = np.array([True, False, True])
    assert_close(
        restart_and_run(rows), np.where(rows[:, None, None], to_numpy(first), to_numpy(second))
    )


def test_resetting_clears_nan(model):
    first = model(X)
    for reset in (lambda: reset_states(model), lambda: reset_states(model, rows=[True] * 3)):
        model(X * np.nan)
        reset()
        assert_close(model(X), first)


def test_reset_state_of_a_stack(model):
    model(X)
    model.layers[-1].reset_state()
    assert [to_numpy(state).any() for state in get_states(model)] == [True] * 7 + [False] * 3


def test_wrong_states_change_nothing(model):
    model(X)
    before = get_states(model)
    zeros = [np.zeros(state.shape) for state in before]
    with pytest.raises(ValueError, match=r"has 10 states, .* not 9"):
        set_states(model, zeros[:-1])
    with pytest.raises(ValueError, match=r"Received: .*\(2, 6\)\]"):
        set_states(model, [*zeros[:-1], np.zeros((2, 6))])
    for rows in ([0, 1, 2], [True, False]):
        with pytest.raises(ValueError, match=r"boolean mask of shape \(3,\)"):
            reset_states(model, rows=rows)
    assert_close(get_states(model), before, tolerance=0)


def test_an_unbuilt_layer_says_so():
    with pytest.raises(ValueError, match="Build or call"):
        get_states(GRU(2, stateful=True))
