import pytest

from keras_rnn.cli import main


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its output or its one line of error."""

    def call(*arguments, status=0):
        try:
            actual = main(list(map(str, arguments)))
        except SystemExit as exit:
            actual = exit.code
        captured = capsys.readouterr()
        assert actual == status, captured.err
        if status:
            assert captured.err.count("\n") == 1
        return captured.err if status else captured.out

    return call
