"""Each finding on a model that is broken in that way, and none on healthy ones."""

import re
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from custom_cells import LayerNormGRU
from support import assert_close, logged, normal, release_from, run_python

import keras_rnn
from keras_rnn import Monitor, diagnose

L, K = keras.layers, keras_rnn
X = normal(256, 40, 4)
Y = X[:, -3:, 0].sum(axis=1, keepdims=True) / 2
LENGTHS = np.random.default_rng(2).integers(4, 41, 256)
VALID = np.arange(40) < LENGTHS[:, None]
PADDED = X * VALID[..., None]
LAST = X[np.arange(256), LENGTHS - 1, :1]
TOKENS = np.random.default_rng(3).integers(1, 12, (256, 40)) * VALID
LONG = normal(256, 80, 2)


def net(*layers, shape=(40, 4), dtype=None, loss="mse"):
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *layers])
    model.compile(keras.optimizers.Adam(0.01), loss)
    return model


def regressor(*layers, **options):
    return net(*layers, L.Dense(1), **options)


def over_tokens(*layers, loss="sparse_categorical_crossentropy"):
    embedding = L.Embedding(12, 8, mask_zero=True)
    return net(embedding, *layers, shape=(None,), dtype="int32", loss=loss)


def kinds(model, x, y=None):
    return [finding.kind for finding in diagnose(model, x, y).findings]


# Each gives (model, x, y): broken, or after the remedy that its finding names.


def unscaled_input(is_cured):
    x, scaler = 300 + 100 * X, L.Normalization()
    scaler.adapt(x)
    return regressor(*[scaler] * is_cured, K.GRU(16, name="it")), x, Y


def unscaled_target(is_cured):
    model = regressor(K.GRU(16))
    model.name = "it"
    return model, X, Y if is_cured else 1000 + 100 * Y


def wrong_output(is_cured):
    return net(K.GRU(16), L.Dense(1, None if is_cured else "sigmoid", name="it")), X, 2 * Y


def high_learning_rate(is_cured):
    model = regressor(K.GRU(16))
    model.name, model.optimizer.learning_rate = "it", 0.01 if is_cured else 1.0
    return model, X, Y


def non_finite_input(is_cured):
    x = X.copy()
    x[200, 7, 1] = 0 if is_cured else np.nan
    return regressor(K.GRU(16, name="it")), x, Y


def saturated_units(is_cured):
    initializer = "glorot_uniform" if is_cured else keras.initializers.RandomNormal(stddev=20)
    return regressor(K.LSTM(16, kernel_initializer=initializer, name="it")), X, Y


def dead_units(is_cured):
    broken = {"activation": "relu", "bias_initializer": keras.initializers.Constant(-8)}
    return regressor(K.SimpleRNN(16, name="it", **({} if is_cured else broken))), X, Y


def vanishing_gradient(is_cured):
    layer = K.GRU(16, name="it")
    return (
        regressor(K.Bidirectional(layer) if is_cured else layer, shape=(80, 2)),
        LONG,
        LONG[:, 0, 0],
    )


def vanishing_gradient_behind_a_gate(is_cured):
    model, x = sunk(layer := K.LSTM(8, name="it"), -6), LONG[:, :60]
    y = x[..., 0].sum(axis=1) / 8
    if is_cured:
        (finding,) = diagnose(model, x, y).findings
        exec(re.search("`(.*)`", finding.message)[1], {"layer": layer})
    return model, x, y


def exploding_gradient(is_cured):
    initializer = keras.initializers.Orthogonal(gain=1 if is_cured else 3)
    return regressor(K.SimpleRNN(32, recurrent_initializer=initializer, name="it")), X, Y


def unmasked_padding(is_cured):
    return regressor(*[L.Masking()] * is_cured, K.GRU(16, name="it")), PADDED, LAST


def dropped_mask(is_cured):
    convolution = L.Conv1D(8, 1, name="it")
    convolution.supports_masking = is_cured
    return regressor(L.Masking(), convolution, K.GRU(16)), PADDED, LAST


BROKEN = [
    *(unscaled_input, unscaled_target, non_finite_input, saturated_units, dead_units),
    *(wrong_output, high_learning_rate, vanishing_gradient_behind_a_gate),
    *(vanishing_gradient, exploding_gradient, unmasked_padding, dropped_mask),
]


@pytest.mark.release(but=4)
@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("make", BROKEN)
def test_a_broken_model_gets_its_finding_and_the_remedy_helps(make):
    errors = []
    for is_cured in (False, True):
        keras.utils.set_random_seed(0)
        model, x, y = make(is_cured)
        found = [(finding.kind, finding.layer) for finding in diagnose(model, x, y).findings]
        assert found == [] if is_cured else found[0] == (make.__name__.split("_behind")[0], "it")
        epochs = 6 if make is vanishing_gradient_behind_a_gate else 3
        errors.append(model.fit(x, y, epochs=epochs, verbose=0).history["loss"][-1] / np.var(y))
    assert not errors[0] < 2 * errors[1]
    assert errors[1] < 0.5


class Wandering(LayerNormGRU):
    def call(self, inputs, states, training=False):
        same = tf.ensure_shape(tf.py_function(lambda x: x, [inputs], inputs.dtype), inputs.shape)
        return super().call(same, states)


def test_a_layer_off_the_fast_path_is_named_with_the_reason():
    for layer, reason in (
        (K.RNN(Wandering(4), name="it"), "Keras's loop"),
        (L.GRU(4, name="it"), "accelerate"),
    ):
        model = regressor(K.GRU(4, return_sequences=True), layer, shape=(6, 4))
        (finding,) = diagnose(model, X[:, :6]).findings
        assert (finding.kind, finding.layer) == ("slow_path", "it")
        assert reason in finding.message
    assert kinds(keras_rnn.accelerate(model), X[:, :6]) == []


@pytest.mark.filterwarnings("ignore:.*(does not support masking|accelerate)")
def test_a_stock_layer_that_drops_the_mask_before_the_loss():
    gru = L.GRU(4, return_sequences=True, name="it")
    gru.supports_masking = False  # as in Keras 3.16, whichever is installed
    model = over_tokens(gru, L.Dense(3, "softmax"))
    (finding,) = diagnose(model, TOKENS).findings
    assert (finding.kind, finding.layer) == ("dropped_mask", "it")
    assert f"{1 - VALID[:64].mean():.0%} of the time steps" in finding.message
    assert kinds(keras_rnn.accelerate(model, fix_masks=True), TOKENS) == []


def sunk(layer, value):
    model = regressor(layer, shape=(60, 2))
    layer.cell.bias.assign(np.repeat([0, value, 0, 0], 8))
    return model


def spoiled():
    model = regressor(gru := K.GRU(4))
    gru.cell.bias.assign(gru.cell.bias * np.nan)
    return model


OTHERS = {
    "a closed forget gate": (lambda: sunk(L.LSTM(8), -4), LONG[:, :60], "vanishing_gradient"),
    "a long simple RNN": (
        lambda: regressor(K.SimpleRNN(16), shape=(None, 2)),
        normal(16, 300, 2),
        "vanishing_gradient",
    ),
    "a relu that overflows": (
        lambda: regressor(
            L.SimpleRNN(8, "relu", recurrent_initializer=keras.initializers.Identity(30))
        ),
        X,
        "exploding_gradient",
    ),
    "padding in front of tokens": (
        lambda: net(L.Embedding(12, 4), L.Conv1D(4, 3), K.Bidirectional(K.GRU(4)), shape=(40,)),
        TOKENS[:, ::-1],
        "unmasked_padding",
    ),
    "one large feature, custom cell": (
        lambda: regressor(K.RNN(LayerNormGRU(8))),
        X * [1, 1, 1, 500],
        "unscaled_input",
    ),
    "a very long LSTM": (
        lambda: regressor(K.LSTM(16), shape=(None, 2)),
        normal(8, 1000, 2),
        "vanishing_gradient",
    ),
    "tiny inputs": (lambda: regressor(K.LSTM(8)), X * 1e-5, "unscaled_input"),
    "diverged": (spoiled, X, "non_finite_weights"),
}


@pytest.mark.integration
@pytest.mark.parametrize("name", OTHERS)
def test_other_faults_are_found_without_targets(name):
    keras.utils.set_random_seed(0)
    make, x, kind = OTHERS[name]
    assert kinds(make(), x)[:1] == [kind]


def messages(model, x, y=None):
    return {finding.kind: finding.message for finding in diagnose(model, x, y).findings}


def test_an_effect_names_its_cause_and_no_remedy_of_its_own():
    keras.utils.set_random_seed(0)
    model = regressor(K.GRU(16))
    found = messages(model, 4000 + 300 * X, Y)
    assert list(found) == ["unscaled_input", "saturated_units", "vanishing_gradient"]
    for message in [*found.values()][1:]:
        assert message.endswith("result of unscaled_input, so fix that first and diagnose again.")
    assert "bias" not in found["vanishing_gradient"]
    assert kinds(model, X, Y) == []  # so that was the only cause


def test_large_targets_are_blamed_for_saturation_only_after_training():
    keras.utils.set_random_seed(0)
    model, x, _ = saturated_units(is_cured=False)
    y = 1000 + 100 * Y
    assert "default initializers" in messages(model, x, y)["saturated_units"]
    model.optimizer.iterations.assign(100)
    assert "result of unscaled_target" in messages(model, x, y)["saturated_units"]


def test_a_fault_of_its_own_keeps_its_remedy_beside_tiny_inputs():
    found = messages(sunk(K.LSTM(8), -4), 1e-5 * LONG[:, :60])
    assert list(found) == ["unscaled_input", "vanishing_gradient"]
    assert "higher bias" in found["vanishing_gradient"]


def test_nan_in_the_data_comes_before_the_weights_that_it_spoiled():
    found = messages(spoiled(), *non_finite_input(is_cured=False)[1:])
    assert list(found) == ["non_finite_input", "non_finite_weights"]
    assert "result of non_finite_input" in found["non_finite_weights"]


@pytest.mark.parametrize(
    ("activation", "loss", "advice"),
    [
        (None, "binary_crossentropy", "activation='sigmoid'"),
        (None, keras.losses.CategoricalCrossentropy(), "activation='softmax'"),
        (None, keras.losses.BinaryCrossentropy(from_logits=True), None),
        ("sigmoid", "bce", None),
        (None, lambda y, p: (y - p) ** 2, None),
    ],
)
def test_a_cross_entropy_needs_probabilities(activation, loss, advice):
    model = net(K.GRU(4), L.Dense(2, activation), loss=loss)
    found = messages(model, X, np.hstack([Y > 0, Y <= 0]).astype("float32"))
    assert advice in found["wrong_output"] if advice else found == {}


@pytest.mark.filterwarnings("ignore:You are using a softmax")
def test_a_softmax_over_one_unit():
    model = net(K.GRU(4), L.Dense(1, "softmax"), loss="binary_crossentropy")
    assert "always 1" in messages(model, X, (Y > 0).astype("float32"))["wrong_output"]


def test_targets_at_masked_steps_may_lie_outside_the_activations_range():
    model = net(L.Masking(), K.GRU(4, return_sequences=True), L.Dense(1, "sigmoid"))
    assert kinds(model, PADDED, np.where(VALID, X[..., 0] > 0, -1.0)[..., None]) == []
    assert kinds(model, PADDED, np.sign(PADDED[..., :1])) == ["wrong_output"]


def test_nan_counts_in_targets_but_not_at_masked_steps():
    x, mask = keras.Input((40, 4)), keras.Input((40,), dtype="bool")
    model = keras.Model([x, mask], K.GRU(1)(x, mask=mask))
    inputs = [np.where(VALID[..., None], X, np.nan), VALID]
    assert kinds(model, inputs, LAST) == []
    assert kinds(model, inputs, np.where(LENGTHS[:, None] > 5, LAST, np.inf)) == [
        "non_finite_target"
    ]


def encoder_decoder():
    source, target = keras.Input((None,), dtype="int32"), keras.Input((None,), dtype="int32")
    embedding = L.Embedding(12, 8, mask_zero=True)
    _, *states = K.LSTM(16, return_state=True)(embedding(source))
    h = K.LSTM(16, return_sequences=True)(embedding(target), initial_state=states)
    model = keras.Model([source, target], L.Dense(12, "softmax")(h))
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    return model


def stateful():
    model = keras.Sequential([keras.Input((40, 4), 32), K.LSTM(8, stateful=True), L.Dense(1)])
    model.compile(keras.optimizers.Adam(0.01), "mse")
    return model


WAVES = np.sin(np.arange(121) / 5 + normal(256, 1, seed=4) * 3)[..., None].astype("float32")
SPIKES = (normal(256, 40, 4, seed=5) > 1.8).astype("float32")
SEQUENCE = {"return_sequences": True}
HEALTHY = {
    "GRU forecaster": (lambda: regressor(K.GRU(16), shape=(120, 1)), WAVES[:, :120], WAVES[:, 120]),
    "masked tagger": (
        lambda: over_tokens(K.Bidirectional(K.GRU(8, **SEQUENCE)), L.Dense(3, "softmax")),
        TOKENS,
        TOKENS % 3,
    ),
    "custom cell": (lambda: regressor(K.RNN(LayerNormGRU(16))), X, Y),
    "stock LSTM on the last step alone": (lambda: regressor(L.LSTM(16)), X, X[:, -1, :1]),
    "stacked LSTM on a long mean": (
        lambda: regressor(K.LSTM(16, **SEQUENCE), K.LSTM(16), shape=(80, 2)),
        LONG,
        LONG[..., 0].mean(1) * 9,
    ),
    "text classifier": (
        lambda: over_tokens(K.LSTM(16), L.Dense(2, "softmax")),
        TOKENS,
        (TOKENS == 3).any(1).astype(int),
    ),
    "simple RNN": (lambda: regressor(K.SimpleRNN(16)), X, Y),
    "relu LSTM on positive inputs": (
        lambda: regressor(K.LSTM(16, activation="relu"), shape=(10, 1)),
        WAVES[:, :10] / 2 + 0.5,
        WAVES[:, 10],
    ),
    "convolutional front": (
        lambda: regressor(L.Conv1D(8, 3, activation="relu"), L.MaxPool1D(), K.GRU(16)),
        X,
        Y,
    ),
    "encoder and decoder": (
        encoder_decoder,
        [TOKENS, np.roll(TOKENS, 1, axis=0)],
        np.roll(TOKENS, 1, axis=0),
    ),
    "stateful": (stateful, X, Y),
    "rare events": (lambda: regressor(K.GRU(16)), SPIKES, SPIKES[:, -5:].sum((1, 2))),
    "masked, with pooling": (
        lambda: regressor(L.Masking(), K.GRU(16, **SEQUENCE), L.GlobalAveragePooling1D()),
        PADDED,
        PADDED[..., 0].mean(1),
    ),
    "parity at each step": (
        lambda: net(K.GRU(16, **SEQUENCE), L.Dense(1, "sigmoid"), shape=(12, 1), loss="bce"),
        (X[:, :12, :1] > 0).astype("float32"),
        np.cumsum(X[:, :12, :1] > 0, axis=1) % 2,
    ),
}


@pytest.mark.release(but=2)
@pytest.mark.integration
@pytest.mark.parametrize("name", release_from(5, list(HEALTHY)))
def test_a_healthy_model_has_no_finding_new_or_trained(name):
    keras.utils.set_random_seed(0)
    make, x, y = HEALTHY[name]
    model = make()
    assert kinds(model, x, y) == kinds(model, x) == []
    losses = model.fit(x, y, epochs=25, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
    assert kinds(model, x, y) == kinds(model, x) == []


def test_the_figures_are_stocks_and_nothing_changes():
    model = stateful()
    before = [variable.numpy() for variable in model.variables]
    figures = diagnose(model, tf.data.Dataset.from_tensor_slices((X, Y)).batch(32)).figures
    np.testing.assert_equal([variable.numpy() for variable in model.variables], before)
    assert not any("call" in vars(layer) for layer in model.layers)
    stock = keras_rnn.to_stock(model)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((stock(X[:32]) - Y[:32]) ** 2)
    norm = tf.linalg.global_norm(tape.gradient(loss, stock.trainable_variables))
    assert_close([figures["loss"], figures["gradient_norm"]], [loss, norm])


@pytest.mark.integration
@pytest.mark.parametrize(
    "cell", [lambda: L.GRUCell(3), lambda: LayerNormGRU(3)], ids=["GRU", "custom"]
)
def test_the_window_of_a_long_masked_sequence_is_its_last_valid_steps(cell, monkeypatch):
    model = net(L.Masking(), K.RNN(cell(), go_backwards=True, name="it"))
    x = PADDED[LENGTHS > 12][:8]
    whole = diagnose(model, x).figures
    monkeypatch.setattr(keras_rnn.diagnosis.probes, "WINDOW", 12)
    tags = [f"gradient_through_time/it/{distance}_back" for distance in (1, 10)]
    assert_close(
        *([figures[tag] for tag in tags] for figures in (diagnose(model, x).figures, whole))
    )


def test_it_prints_and_shows_names_as_text():
    report = diagnose(regressor(K.GRU(4, name="<b>$_$")), 100 * X)
    assert "unscaled_input:\n  Layer '<b>$_$' expects" in str(report)
    assert max(map(len, str(report).splitlines())) <= 100
    page = report._repr_html_()
    assert "&lt;b&gt;$_$" in page
    assert "<b>$_$" not in page
    pytest.importorskip("matplotlib")
    assert "data:image/png" in page


@pytest.mark.parametrize(
    ("layer", "data", "message"),
    [
        (L.Dense, (X,), "no recurrent layer"),
        (K.GRU, (X, Y[:3]), "same number of rows"),
        (K.GRU, (X[:0],), "1 or more"),
    ],
)
def test_wrong_arguments(layer, data, message):
    with pytest.raises(ValueError, match=message):
        diagnose(net(layer(1)), *data)


@pytest.mark.release(but=1)
@pytest.mark.integration
@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_monitor_probes_the_training_data_and_prints_each_finding_once(
    steps_per_execution, tmp_path, capsys
):
    weights, monitor = [], Monitor(tmp_path, every=2)
    for callbacks in ([], [monitor]):
        keras.utils.set_random_seed(0)
        model = regressor(K.GRU(4, name="it"))
        model.compile("adam", "mse", steps_per_execution=steps_per_execution)
        batches = ((100 * X[i : i + 8], Y[i : i + 8]) for i in range(0, 64, 8))
        model.fit(batches, steps_per_epoch=6, shuffle=False, verbose=0, callbacks=callbacks)
        weights.append(model.get_weights())
    np.testing.assert_equal(*weights)
    (finding, *_) = monitor.report.findings
    assert (finding.kind, finding.layer) == ("unscaled_input", "it")
    assert capsys.readouterr().err.count(finding.message) == 1
    assert "findings" in logged(tmp_path, "text")
    assert_close(monitor.report.figures, diagnose(model, 100 * X[:8]).figures)


@pytest.mark.release
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")
def test_a_probe_of_100_000_steps_takes_little_memory():
    program = """
        import keras, numpy as np, keras_rnn

        def resident(kind):
            return next(int(l.split()[1]) for l in open("/proc/self/status") if l.startswith(kind))

        x = np.random.default_rng(0).standard_normal((16, 100_000, 4), "float32")
        model = keras.Sequential([keras.Input((None, 4)), keras_rnn.GRU(64)])
        keras_rnn.diagnose(model, x[:, :10])
        before = resident("VmRSS")
        keras_rnn.diagnose(model, x)
        print((resident("VmHWM") - before) // 1024)
    """
    assert int(run_python(program)) < 100
