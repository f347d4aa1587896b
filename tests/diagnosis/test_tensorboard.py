import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from support import assert_close, logged, logged_scalars, normal, randomize

import keras_rnn
from keras_rnn import Monitor, Trainer, weights

X, Y = normal(8, 14, 3), normal(8, 4, seed=2)
TAGS = "loss", "gradient_norm/before_clipping", "gradient_norm/after_clipping"


def make_model(module=keras_rnn, **options):
    keras.utils.set_random_seed(0)
    layers = [keras.Input((None, 3)), keras.layers.Masking(), module.GRU(4, name="gru", **options)]
    return randomize(keras.Sequential(layers, name="model"))


def last(series):
    return series[max(series)]


def hparams(log_dir):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams import metadata

    events = EventAccumulator(str(log_dir)).Reload()
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    values = metadata.parse_session_start_info_plugin_data(content).hparams
    return {name: getattr(value, value.WhichOneof("kind")) for name, value in values.items()}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    log_dir, model = tmp_path_factory.mktemp("logs"), make_model()
    rate = keras.optimizers.schedules.PolynomialDecay(0.5, 10, 0)
    trainer = Trainer(
        model, keras.optimizers.SGD(rate), "mse", clip_global_norm=0.2, log_dir=log_dir
    )
    options = {"validation_data": (X, Y), "epochs": 3, "batch_size": 4, "log_every": 2}
    text = ["# <b>a</b> *b*", "```", "![c](d.png)\r[e]: f"]
    result = trainer.fit((X, Y), samples=lambda: text, hparams={"note": "mine"}, **options)
    return log_dir, model, result


@pytest.mark.integration
def test_the_curves(fitted):
    log_dir, _, result = fitted
    scalars = logged_scalars(log_dir)
    losses, before, after = (np.array(list(scalars[tag].values())) for tag in TAGS)
    assert_close(losses.reshape(3, 2).mean(1), np.array(result.history["loss"]))
    assert_close(after, np.minimum(before, 0.2))
    assert_close(list(scalars["validation_loss"].values()), result.history["val_loss"])
    assert_close(last(scalars["learning_rate"]), 0.2)
    steps = np.diff([-1, *scalars["share_of_steps/clipped"]])
    assert_close(steps @ list(scalars["share_of_steps/clipped"].values()), np.sum(before > 0.2))
    rates = (last(scalars[f"throughput/{unit}_per_second"]) for unit in ("rows", "steps"))
    assert_close(next(rates), 4 * next(rates))


def test_histograms_and_settings(fitted):
    log_dir, model, _ = fitted
    histograms = logged(log_dir, "histograms")
    for variable in model.trainable_variables:
        assert {2, 4, 6} <= histograms[f"gradients/{variable.path}"].keys()
        buckets = last(histograms[f"weights/{variable.path}"])
        expected = np.histogram(variable.numpy(), [*buckets[:, 0], buckets[-1, 1]])[0]
        assert buckets[:, 2].tolist() == expected.tolist()
        assert expected.sum() == variable.numpy().size
    expected = {"optimizer": "SGD", "learning_rate": 0.5, "clip_global_norm": 0.2, "note": "mine"}
    assert hparams(log_dir).items() >= (expected | {"recurrent_layers": "GRU(4)"}).items()


def test_samples_stay_text(fitted):
    from tensorboard.plugin_util import markdown_to_safe_html

    html = markdown_to_safe_html(last(logged(fitted[0], "text")["samples"]).item())
    assert html == "<pre><code># &lt;b&gt;a&lt;/b&gt; *b*\n```\n![c](d.png)\n[e]: f\n</code></pre>"


@pytest.mark.release(but=1)
@pytest.mark.parametrize("module", [keras_rnn, keras.layers], ids=["ours", "stock"])
@pytest.mark.integration
def test_the_recurrent_diagnostics_match_pytorch(module, tmp_path):
    model = make_model(module, go_backwards=True)
    model.set_weights([3 * array for array in model.get_weights()])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    padded = np.concatenate([np.zeros((8, 2, 3)), X[:, ::-1], np.zeros((8, 3, 3))], axis=1)
    model.fit(X, Y, verbose=0, callbacks=[Monitor(tmp_path, data=(padded, Y))])
    scalars = {tag: last(series) for tag, series in logged_scalars(tmp_path).items()}

    canonical = weights.to_canonical(weights.from_keras(model.layers[-1].cell))
    gru, x = torch.nn.GRU(3, 4, batch_first=True), torch.tensor(X, requires_grad=True)
    for parameter, array in zip(gru.parameters(), canonical, strict=True):
        parameter.data = torch.tensor(array)
    y = gru(x)[0]
    y[:, -1].backward(torch.tensor(np.random.default_rng(0).choice([-1.0, 1.0], (8, 4))))
    sizes = x.grad.norm(dim=2).mean(0).flip(0).numpy()
    curve = last(logged(tmp_path, "histograms")["gradient_through_time/gru"])
    assert_close(curve[:, 2], sizes / sizes[0])
    assert_close(scalars["gradient_through_time/gru/10_back"], sizes[10] / sizes[0])
    assert scalars["gradient_through_time/gru/reach"] == np.flatnonzero(sizes >= sizes[0] / 100)[-1]

    previous = np.concatenate([np.zeros((8, 1, 4)), y.detach()[:, :-1]], axis=1)
    a, b = X @ canonical[0].T + canonical[2], previous @ canonical[1].T + canonical[3]
    reset, update, _ = np.split(1 / (1 + np.exp(-a - b)), 3, axis=-1)
    candidate = np.tanh(a[..., 8:] + reset * b[..., 8:])
    shares = {"update_near_1": update > 0.95, "reset_near_0": reset < 0.05}
    for name, is_saturated in (shares | {"candidate": np.abs(candidate) > 0.9}).items():
        assert is_saturated.any()
        assert_close(scalars[f"saturation/gru/{name}"], is_saturated.mean())
    for gate, block in zip(
        ("reset", "update", "candidate"), gru.weight_hh_l0.split(4), strict=True
    ):
        radius = torch.linalg.eigvals(block.detach()).abs().max()
        assert_close(scalars[f"spectral_radius/gru/{gate}"], radius)


@pytest.mark.release(but=1)
@pytest.mark.parametrize(
    "options", [{}, {"steps_per_execution": 2}, {"jit_compile": True}], ids=str
)
@pytest.mark.integration
def test_monitor_on_a_model_that_was_fitted_before(options, tmp_path):
    def fit(model, *callbacks):
        arguments = {"epochs": 2, "batch_size": 2, "shuffle": False, "validation_data": (X, Y)}
        return model.fit(X, Y, verbose=0, callbacks=list(callbacks), **arguments).history

    model, twin = make_model(), make_model()
    model.compile(keras.optimizers.SGD(0.5, global_clipnorm=0.5), "mse", **options)
    fit(model)
    plain_function = model.train_function
    history = fit(model, Monitor(tmp_path / "monitor", data=X, every=2))
    assert model.train_function is plain_function
    assert "apply" not in vars(model.optimizer)

    # The Trainer is checked against PyTorch, so here it is the oracle.
    trainer = Trainer(
        twin, keras.optimizers.SGD(0.5), "mse", clip_global_norm=0.5, log_dir=tmp_path
    )
    trainer.fit((X, Y), epochs=4, batch_size=2, shuffle=False, verbose=False)
    assert_close(model.get_weights(), twin.get_weights())
    scalars, expected = logged_scalars(tmp_path / "monitor"), logged_scalars(tmp_path)
    for tag in TAGS:
        assert_close(scalars[tag], {step: expected[tag][step] for step in range(8, 16)})
    assert_close(np.mean(list(scalars["loss"].values())[4:]), history["loss"][-1])
    assert_close(list(scalars["validation_loss"].values()), history["val_loss"])
    gradients = last(
        logged(tmp_path / "monitor", "histograms")["gradients/model/gru/gru_cell/bias"]
    )
    assert gradients[:, 2].sum() == 24


@pytest.mark.integration
def test_monitor_sums_an_embeddings_rows_and_unscales(tmp_path):
    def make():
        layers = [keras.layers.Embedding(5, 3), keras_rnn.SimpleRNN(4)]
        return randomize(keras.Sequential([keras.Input((None,), dtype="int32"), *layers]))

    model, x = make(), np.random.default_rng(0).integers(0, 5, (8, 14))
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1)), "mse")
    model.fit(x, Y, verbose=0, shuffle=False, callbacks=[Monitor(tmp_path, data=x)])
    result = Trainer(make(), "sgd", "mse").step(x, Y)
    norm = np.sqrt(sum(np.sum(gradient**2) for gradient in result.gradients))
    scalars = logged_scalars(tmp_path)
    assert_close([scalars[tag][0] for tag in TAGS], [result.loss, norm, norm])
    assert any(tag.endswith("/state") for tag in scalars)


def test_monitor_keeps_each_variables_gradient_apart(tmp_path):
    def make():
        layers = [keras.layers.Embedding(5, 3), keras_rnn.GRU(40), keras.layers.Dense(4)]
        return randomize(keras.Sequential([keras.Input((None,), dtype="int32"), *layers]))

    model, x = make(), np.random.default_rng(0).integers(0, 5, (8, 14))
    model.compile("sgd", "mse")
    model.fit(x, Y, verbose=0, shuffle=False, callbacks=[Monitor(tmp_path)])
    twin = make()
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(twin(x) - Y))
    histograms = logged(tmp_path, "histograms")
    gradients = map(tf.convert_to_tensor, tape.gradient(loss, twin.trainable_variables))
    for variable, gradient in zip(model.trainable_variables, map(np.array, gradients), strict=True):
        buckets = last(histograms[f"gradients/{variable.path}"])
        assert buckets[:, 2].sum() == min(gradient.size, 4096)
        if gradient.size <= 4096:
            assert_close([buckets[0, 0], buckets[-1, 1]], [gradient.min(), gradient.max()])


def test_monitor_lets_go_of_a_fit_that_fails(tmp_path):
    model = make_model()
    model.compile("sgd", "mse")
    plain_function = model.make_train_function() or model.train_function
    with pytest.raises(ValueError, match=r"[Dd]imensions"):
        model.fit(X, Y[:, :3], verbose=0, callbacks=[Monitor(tmp_path)])
    assert "keras_rnn" not in model.train_function.__module__
    assert model.train_function is plain_function


@pytest.mark.integration
def test_logging_changes_no_result(tmp_path):
    results = []
    for log_dir in (None, tmp_path):
        model = make_model(dropout=0.3, recurrent_dropout=0.3)
        trainer = Trainer(model, "adam", "mse", log_dir=log_dir)
        trainer.fit((X, Y), steps=4, log_every=1, samples=lambda m=model: str(m(X)), verbose=False)
        results.append(model.get_weights())
    assert_close(*results, tolerance=0)


@pytest.mark.filterwarnings("error:The recurrent layers cannot be probed")
def test_the_gates_are_charted_with_truncation(tmp_path):
    stored = keras_rnn.GRU(4, return_sequences=True, stateful=True, name="stored")
    carried = keras_rnn.GRU(3, return_sequences=True, name="carried")
    model = keras.Sequential([keras.Input((None, 3), 8), stored, carried])
    Trainer(model, "sgd", "mse", log_dir=tmp_path).fit((X, X), truncate=7, verbose=False)
    curves = logged(tmp_path, "histograms")
    for name in ("stored", "carried"):
        assert len(last(curves[f"gradient_through_time/{name}"])) == 7


def test_the_gates_of_an_lstm_in_a_stack_have_the_right_names(tmp_path):
    cell = keras_rnn.LSTMCell(4)
    stack = keras_rnn.RNN([keras_rnn.GRUCell(2), cell], name="stack")
    model = keras.Sequential([keras.Input((None, 3)), stack])
    cell.bias.assign(np.repeat([-9.0, 9.0, 0.0, 0.0], 4))
    cell.recurrent_kernel.assign(np.hstack([size * np.eye(4) for size in (0.1, 0.2, 0.3, 0.4)]))
    Trainer(model, keras.optimizers.SGD(0.0), "mse", log_dir=tmp_path).fit((X, Y), verbose=False)
    scalars = {tag: last(series) for tag, series in logged_scalars(tmp_path).items()}
    saturated = {tag for tag, share in scalars.items() if "saturation/stack_1" in tag and share}
    assert saturated == {"saturation/stack_1/input_near_0", "saturation/stack_1/forget_near_1"}
    gates = "input", "forget", "candidate", "output"
    radii = [scalars[f"spectral_radius/stack_1/{gate}"] for gate in gates]
    assert_close(radii, [0.1, 0.2, 0.3, 0.4])
