import pytest

from keras_rnn.ops.backends import tensorflow_op


@pytest.fixture
def program_calls(monkeypatch):
    """The attributes of each call of the op that runs a step program."""
    ops = tensorflow_op.load().ops
    calls, run = [], ops.keras_rnn_program

    def spy(*inputs, **attributes):
        calls.append(attributes)
        return run(*inputs, **attributes)

    monkeypatch.setattr(ops, "keras_rnn_program", spy)
    return calls
