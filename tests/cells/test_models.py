"""A compiled cell inside a model: fit, files, Trainer, Monitor, streaming and export."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from custom_cells import LayerNormGRU, MinGRU, PeepholeProjectedLSTM
from support import ROOT, assert_close, normal, op_types, randomize, run_python

import keras_rnn
from keras_rnn.diagnosis import probes

X, Y = normal(8, 6, 3), normal(8, 6, 2, seed=2)


def build(module):
    layers = [
        module.RNN(LayerNormGRU(5), return_sequences=True, name="first"),
        module.RNN([MinGRU(3), PeepholeProjectedLSTM(4)], return_sequences=True),
    ]
    return randomize(keras.Sequential([keras.Input((None, 3)), *layers]))


@pytest.mark.integration
def test_accelerate_fit_and_save(tmp_path, program_calls):
    stock = build(keras.layers)
    ours = keras_rnn.accelerate(stock)
    assert keras_rnn.explain(ours).count("is compiled") == 2
    losses = []
    for model in (ours, stock):
        model.compile("sgd", "mse")
        losses.append(model.fit(X, Y, 3, epochs=2, shuffle=False, verbose=0).history["loss"])
    assert any("backward" in call["hint"] for call in program_calls)
    assert_close([losses[0], ours.get_weights()], [losses[1], stock.get_weights()])
    ours.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras").predict(X, verbose=0), stock(X))


@pytest.mark.integration
def test_truncated_training(tmp_path, program_calls):
    models = {"ours": build(keras_rnn), "stock": build(keras.layers)}
    for name, model in models.items():
        trainer = keras_rnn.Trainer(model, "sgd", "mse", log_dir=tmp_path / name)
        trainer.fit((X, Y), truncate=3)
    assert any("backward" in call["hint"] for call in program_calls)
    assert_close(*(model.get_weights() for model in models.values()))


def test_the_probe_follows_the_gradient_through_a_custom_cell():
    layer = keras_rnn.RNN(MinGRU(4))
    model = keras.Sequential([keras.Input((None, 3)), layer])
    kernel, bias, *rest = layer.get_weights()
    layer.set_weights([0 * kernel, 0 * bias, *rest])  # each step keeps half of the state
    (probe,) = probes.inspect(model, normal(2, 20, 3), None).probes
    np.testing.assert_allclose(probe.gradient_by_distance, 0.5 ** np.arange(20), 1e-4)


@pytest.mark.integration
def test_streaming_and_export(tmp_path):
    model = build(keras_rnn)
    expected = build(keras.layers)(X)
    step = keras_rnn.streaming(model, chunk=3)
    call = tf.function(step)
    states = [tf.zeros((len(X), *state.shape[1:])) for state in step.inputs[1:]]
    for start in (0, 3):
        y, *states = call([X[:, start : start + 3], *states])
    assert "KerasRnnProgram" in op_types(call.get_concrete_function([X[:, :3], *states]))
    assert_close(y, expected[:, 3:])

    keras_rnn.export(model, tmp_path / "saved")
    assert b"KerasRnn" not in (tmp_path / "saved/saved_model.pb").read_bytes()
    (y,) = (
        tf.saved_model.load(tmp_path / "saved")
        .signatures["serving_default"](tf.constant(X))
        .values()
    )
    assert_close(y, expected)


@pytest.mark.release
def test_replicas_train_as_stock_does():
    printed = run_python(
        """
        import sys; sys.path += sys.argv[1:]
        import keras, numpy as np, tensorflow as tf, keras_rnn
        from custom_cells import ZoneoutLSTM
        from support import assert_close, normal, op_types, randomize
        (cpu,) = tf.config.list_physical_devices("CPU")
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        strategy, found = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), []
        for module in (keras_rnn, keras.layers):
            with strategy.scope():
                layer = module.RNN(ZoneoutLSTM(4))
                layer.build((None, 5, 3))
            randomize(layer)
            def gradients():
                row = tf.distribute.get_replica_context().replica_id_in_sync_group
                with tf.GradientTape() as tape:
                    y = layer(tf.constant(normal(2, 3, 5, 3))[row], training=True)
                return tape.gradient(y, layer.trainable_variables)
            run = tf.function(lambda: strategy.experimental_local_results(strategy.run(gradients)))
            found.append([run(), run()])
            print("KerasRnnProgram" in op_types(run.get_concrete_function()))
        assert_close(*found)
        """,
        ROOT / "tests",
        ROOT / "benchmarks",
    )
    assert printed.split() == ["True", "False"]
