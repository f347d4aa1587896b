"""Our loop gives all that Keras's own does, on generated programs."""

import os
import re
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from loop.programs_at_random import Program
from support import IS_OLD_KERAS, assert_close

import keras_rnn

COUNT = int(os.environ.get("KERAS_RNN_TEST_PROGRAMS", "70"))


def observed(program, module, capsys):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        found = program.run(module)
    said = {str(warning.message)[:40] for warning in caught if warning.category is UserWarning}
    printed = capsys.readouterr().out
    return found, sorted(said), re.findall(r"Epoch \d+/\d+", printed), found.pop("hooks")


def plain(value):
    return value.to_tensor() if isinstance(value, tf.RaggedTensor) else value


@pytest.mark.release(but=4)
@pytest.mark.integration
@pytest.mark.parametrize("seed", range(COUNT))
def test_a_program_gives_what_it_gives_in_keras(seed, capsys, monkeypatch):
    program = Program(seed)
    if IS_OLD_KERAS and program.form in ("unknown length", "no shapes", "lengths"):
        pytest.skip("this Keras runs a part of one more step when the data runs out")
    expected, *expected_texts = observed(program, keras, capsys)
    monkeypatch.delattr("keras.src.backend.tensorflow.trainer.TFEpochIterator")  # of Keras's loop
    found, *texts = observed(program, keras_rnn, capsys)
    assert texts == expected_texts, program
    keras.tree.assert_same_structure(found, expected)
    for (path, a), b in zip(
        keras.tree.flatten_with_path(found), keras.tree.flatten(expected), strict=True
    ):
        assert type(a) is type(b), (program, path)
        assert np.asarray(plain(a)).dtype == np.asarray(plain(b)).dtype, (program, path)
        assert_close(plain(a), plain(b), 1e-3, floor=1e-2)
