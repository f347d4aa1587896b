"""Unrolled or eager, Keras runs a cell's Python at each step, whatever that changes."""

import collections
import itertools
import random
import sys
import time
import tracemalloc
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl import flags
from cells.cell_support import EAGER_STEPS, Formula, traced
from support import assert_close, normal

import keras_rnn
from keras_rnn.backends.attributes import Snapshot

STEPS = 0


def in_a_helper():
    outer = types.SimpleNamespace(clocks={"main": types.SimpleNamespace(step=0)})

    def tick():
        outer.clocks["main"].step += 1
        return outer.clocks["main"].step

    return tick


def in_a_closure():
    step = 0

    def tick():
        nonlocal step
        step += 1
        return step

    return tick


def in_a_global():
    global STEPS
    STEPS = 0

    def tick():
        global STEPS
        STEPS += 1
        return STEPS

    return tick


def in_a_class():
    class Clock:
        step = 0

        @classmethod
        def advance(cls):
            cls.step += 1
            return cls.step

    return lambda: Clock.advance()


def in_slots():
    class Clock:
        __slots__ = ("step",)

        def __call__(self):
            self.step = getattr(self, "step", 0) + 1
            return self.step

    return Clock()


def in_a_layer_that_is_not_built():
    class Clock(keras.Layer):
        step = 0

        def call(self, x):
            self.step += 1
            return x

    clock = Clock()
    return lambda: (clock(tf.zeros(1)), clock.step)[1]


def in_a_layer_that_builds_its_count():
    class Clock(keras.Layer):
        def build(self, shape):
            self.step = 0

        def call(self, x):
            self.step += 1
            return x

    clock = Clock()
    return lambda: (clock(tf.zeros(1)), clock.step)[1]


def in_a_default():
    return lambda seen=[]: seen.append(0) or len(seen)


def in_an_array():
    count = np.zeros(1)
    return lambda: np.add(count, 1, out=count)[0]


def in_the_length_of_a_long_list():
    seen = [0] * 20_000
    return lambda: seen.append(0) or len(seen)


def in_a_deque():
    phases = collections.deque(range(4))
    return lambda: phases.rotate() or phases[0]


def in_an_iterator():
    return itertools.count(1).__next__


def in_a_generator():
    steps = (step for step in range(1, 99))
    return lambda: next(steps)


def in_numpys_generator():
    generator = np.random.default_rng(0)
    return lambda: generator.integers(4)


def in_numpys_global_state():
    np.random.seed(0)
    return lambda: np.random.randint(4)


def in_pythons_generator():
    generator = random.Random(0)
    return lambda: generator.randrange(4)


CLOCKS = [function for name, function in list(globals().items()) if name.startswith("in_")]


def clockwork(tick):
    """Most steps are alike, so that two traces of it may well be."""
    return Formula(lambda x, h: [h + x if tick() % 4 == 0 else h] * 2)


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("unroll", [True, pytest.param(False, marks=pytest.mark.release)])
def test_a_count_in_python_runs_as_in_stock(clock, unroll):
    x, found = normal(1, 5 if unroll else EAGER_STEPS, 1), []
    for module in (keras_rnn, keras.layers):
        layer = module.RNN(clockwork(tick := clock()), return_sequences=True, unroll=unroll)
        layer.build(x.shape)
        if module is keras_rnn:
            assert "Keras's loop" in keras_rnn.explain(layer)
        found.append([(tf.function(layer, autograph=False) if unroll else layer)(x), tick()])
    assert_close(*found)


def test_an_activation_that_counts_runs_as_in_stock():
    def results(module):
        keras.utils.set_random_seed(0)
        tick = in_a_helper()
        layer = module.SimpleRNN(2, lambda a: a / tick(), return_sequences=True, unroll=True)
        return tf.function(layer, autograph=False)(normal(1, 3, 1))

    assert_close(results(keras_rnn), results(keras.layers))


def test_what_no_snapshot_holds_is_noticed_too():
    cell = Formula(lambda x, h: [x * (time.perf_counter_ns() % 2**23)] * 2)
    (y, _), is_compiled = traced(keras_rnn.RNN(cell, True, unroll=True), np.ones((1, 3, 1), "f"))
    assert not is_compiled
    assert len(np.unique(y)) == 3


def test_helpers_that_are_only_read_stay_compiled():
    helper = types.SimpleNamespace(
        rates=[0.5, 0.25],
        table=np.ones(1, "f"),
        unused=itertools.count(),
        generator=random.Random(),
    )

    def step(x, h):
        return [h * helper.table + sum(x * rate for rate in helper.rates)] * 2

    x = normal(1, 3, 1)
    ((y,), _), is_compiled = traced(keras_rnn.RNN(Formula(step), unroll=True), x)
    assert is_compiled
    assert_close(y, 0.75 * x.sum(1))


def test_a_cell_that_reads_flags_and_prints_stays_compiled():
    settings = flags.FlagValues()
    flags.DEFINE_float("rate", 0.5, "", flag_values=settings)
    settings.mark_as_parsed()

    def step(x, h):
        print(end="", file=sys.__stderr__)
        return [h + x * settings.rate] * 2

    assert traced(keras_rnn.RNN(Formula(step)), normal(1, 3, 1))[1]


def test_a_data_set_that_a_cell_names_is_not_copied():
    data = np.ones(10**7), [[0] for _ in range(10**5)], dict.fromkeys(range(10**5))
    cell = Formula(lambda x, h: [x / len(data[0])] * 2)
    tracemalloc.start()
    changed = Snapshot([cell]).restore()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not changed
    assert peak < 500_000
