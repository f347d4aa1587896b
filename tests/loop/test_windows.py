"""Our windows over a time series beside Keras's."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import normal

import keras_rnn

MAKERS = keras_rnn.timeseries_dataset_from_array, keras.utils.timeseries_dataset_from_array


def outcome(make, seed, /, **arguments):
    keras.utils.set_random_seed(seed)
    try:
        dataset = make(**arguments)
    except ValueError as error:
        return str(error)
    epochs = [tf.nest.map_structure(lambda x: x.numpy().tolist(), list(dataset)) for _ in range(2)]
    return epochs, dataset.element_spec, int(dataset.cardinality()), np.random.rand()


@pytest.mark.integration(but=6)
@pytest.mark.parametrize("seed", range(120))
@pytest.mark.release(but=20)
def test_the_batches_are_keras_s(seed):
    draw = random.Random(seed)
    data = draw.choice([normal(60, 2), normal(60, dtype="float64"), list(range(60))])
    choices = {
        "sequence_stride": [2, 5, 0, 60],
        "sampling_rate": [2, 3, 60],
        "batch_size": [None, 1, 3, 4],
        "shuffle": [True],
        "seed": [0, 7],
        "start_index": [0, 4, 9, -1],
        "end_index": [40, 50, 59, 60],
    }
    arguments = {name: draw.choice(each) for name, each in choices.items() if draw.random() < 0.45}
    targets = draw.choice([None, np.arange(60), tf.constant(normal(64, 3))])
    arguments |= {"data": data, "targets": targets, "sequence_length": draw.choice([1, 6, 6, 31])}
    found, expected = (outcome(make, seed, **arguments) for make in MAKERS)
    assert found == expected


def test_targets_that_end_early_end_the_windows():
    arguments = {"data": np.arange(20), "targets": np.arange(5), "sequence_length": 3}
    found, expected = (outcome(make, 0, **arguments) for make in MAKERS)
    assert found == expected
    assert found[0][0] == [([[i, i + 1, i + 2] for i in range(5)], list(range(5)))]
