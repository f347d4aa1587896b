import pytest


@pytest.fixture
def program_calls(monkeypatch):
    """The attributes of each call of the op that runs a step program."""
    from keras_rnn.backends.tensorflow import op as tensorflow_op
    from keras_rnn.backends.tensorflow import xla  # `pytest -m gpu` has no TensorFlow

    ops = tensorflow_op.load().ops
    calls, run = [], ops.keras_rnn_program

    def spy(*inputs, **attributes):
        calls.append(attributes)
        return run(*inputs, **attributes)

    def spy_on_xla(name, inputs, attributes, *rest, call=xla.call):
        calls.extend([attributes] * (name == "program"))
        return call(name, inputs, attributes, *rest)

    monkeypatch.setattr(xla, "call", spy_on_xla)
    monkeypatch.setattr(ops, "keras_rnn_program", spy)
    return calls
