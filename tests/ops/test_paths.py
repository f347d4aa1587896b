"""Which path is chosen, and what the user is told."""

import os
import warnings

import keras
import pytest
import tensorflow as tf
from support import assert_close, normal, op_types, outputs_and_gradients, run_python, twins

import keras_rnn
from keras_rnn.kernel import library
from keras_rnn.ops import backends, internals
from keras_rnn.ops.backends import tensorflow_op

X = normal(2, 5, 3)


def is_fused(layer):
    return "KerasRnnForward" in op_types(tf.function(lambda: layer(X)).get_concrete_function())


def test_portable_ends_with_its_block():
    layer = keras_rnn.GRU(4)
    with keras_rnn.portable():
        with keras_rnn.portable():
            pass
        assert not is_fused(layer)
    assert is_fused(layer)


@pytest.mark.parametrize(("value", "expected"), [("1", False), ("0", True), ("", True)])
def test_the_environment_variable(value, expected, monkeypatch):
    monkeypatch.setenv("KERAS_RNN_PORTABLE", value)
    assert is_fused(keras_rnn.GRU(4)) == expected


def test_a_custom_activation_is_not_mistaken_for_its_namesake(fused_calls):
    def tanh(x):
        return 2 * keras.ops.tanh(x)

    ours, stock = twins(lambda m: m.GRU(4, tanh), X.shape)
    assert_close(outputs_and_gradients(ours, X), outputs_and_gradients(stock, X))
    assert not fused_calls


def test_a_function_traced_before_xla_needs_portable():
    layer = keras_rnn.GRU(4)
    early = tf.function(lambda x: layer(x)).get_concrete_function(X)
    with pytest.raises(tf.errors.InvalidArgumentError, match="KerasRnnForward"):
        tf.function(lambda x: early(x), jit_compile=True)(X)
    with keras_rnn.portable():
        plain = tf.function(lambda x: layer(x)).get_concrete_function(X)
    assert_close(tf.function(lambda x: plain(x), jit_compile=True)(X), layer(X))


@pytest.mark.parametrize("damaged", [False, True])
def test_without_a_kernel_the_user_is_told_once(damaged, monkeypatch, tmp_path):
    monkeypatch.setattr(library, "_LIBRARY", tmp_path / "kernel.so")
    monkeypatch.setattr(library, "_FAILURE_NOTE", tmp_path / "note.txt")
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    monkeypatch.setattr(tensorflow_op, "load", tensorflow_op.load.__wrapped__)
    (library._LIBRARY if damaged else library._FAILURE_NOTE).write_text("no C++ compiler was found")
    internals.warn_once.cache_clear()
    ours, stock = twins(lambda m: m.GRU(4), X.shape)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [ours(X), ours(X)]
    (message,) = [str(w.message) for w in caught if w.category is RuntimeWarning]
    assert ("does not load" if damaged else "no C++ compiler was found") in message
    assert_close(results, [stock(X)] * 2)


def test_an_instruction_set_that_the_machine_lacks(monkeypatch):
    monkeypatch.setenv("KERAS_RNN_INSTRUCTION_SET", "altivec")
    with pytest.raises(ValueError, match="this machine has only"):
        keras_rnn.GRU(4)(X)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 0),
        ({"cpu.max": "max 100000"}, 0),
        ({"cpu.max": "250000 100000"}, 3),
        ({"a/cpu.max": "100000 100000", "a/b/cpu.max": "400000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 0),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
    ],
)
def test_container_quotas(files, expected, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": "0::/a/b\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert library.cpu_quota(tmp_path) == expected


@pytest.mark.parametrize("mount", ["cpu", "cpu,cpuacct"])
@pytest.mark.parametrize("limited", ["", "slurm", "slurm/job 7"])
def test_nested_version_1_quotas(mount, limited, tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    groups = "5:cpuset:/other\n4:cpu,cpuacct:/slurm/job 7\n0::/\n"
    (tmp_path / "proc/self/cgroup").write_text(groups)
    for group in ("", "slurm", "slurm/job 7", "other"):
        folder = tmp_path / "sys/fs/cgroup" / mount / group
        folder.mkdir(parents=True)
        quota = {limited: 300000, "other": 100000}.get(group, -1)
        (folder / "cpu.cfs_quota_us").write_text(f"{quota}\n")
        (folder / "cpu.cfs_period_us").write_text("100000\n")
    assert library.cpu_quota(tmp_path) == 3


def test_threads_are_the_least_of_all_limits(monkeypatch):
    monkeypatch.delenv("TF_NUM_INTRAOP_THREADS", raising=False)
    monkeypatch.setattr(library, "cpu_quota", lambda: 0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert backends.current().threads() == 8
    monkeypatch.setattr(library, "cpu_quota", lambda: 6)
    assert backends.current().threads() == 6
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "4")
    assert backends.current().threads() == 4
    monkeypatch.setattr(tf.config.threading, "get_intra_op_parallelism_threads", lambda: 3)
    assert backends.current().threads() == 3


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "first", ["keras_rnn.ops.backends.tensorflow_op", "keras_rnn.training", "keras_rnn.layers.gru"]
)
def test_any_module_can_be_imported_first(first):
    program = f"import {first}, keras; print(keras.saving.get_registered_object('keras_rnn>GRU'))"
    assert "keras_rnn.layers.gru.GRU" in run_python(program)


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
def test_bidirectional_does_not_try_the_fused_route_of_keras(name, monkeypatch, fused_calls):
    ours, stock = twins(lambda m: m.Bidirectional(getattr(m, name)(4)), X.shape)
    expected = stock(X)
    for kind in ("gru", "lstm"):
        route = f"_call_fused_{kind}"
        monkeypatch.setattr(keras.layers.Bidirectional, route, lambda *_: 0.0, raising=False)
    assert_close(ours(X), expected)
    assert len(fused_calls) == 2
