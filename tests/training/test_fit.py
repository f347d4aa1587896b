import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from support import assert_close, normal, randomize

import keras_rnn
from keras_rnn import Trainer, weights
from keras_rnn.loop import updates
from keras_rnn.training.history import Reports

SGD = keras.optimizers.SGD
X, Y = normal(10, 12, 3), normal(10, 12, 4, seed=2)


def plain_model(*before, rows=None, **options):
    gru = keras_rnn.GRU(4, return_sequences=True, **options)
    return randomize(keras.Sequential([keras.Input((None, 3), rows), *before, gru]))


def model_with_state():
    x, state = keras.Input((None, 3)), keras.Input((4,))
    gru = keras_rnn.GRU(4, return_sequences=True, return_state=True)
    return randomize(keras.Model([x, state], list(gru(x, initial_state=state))))


def fit(model, data, optimizer=None, loss="mse", **options):
    return Trainer(model, optimizer or SGD(0.3), loss).fit(data, verbose=False, **options)


def snapshot(trainer):
    variables = [*trainer.model.weights, *trainer.optimizer.variables]
    return [np.array(value) for value in (*variables, *keras_rnn.get_states(trainer.model))]


@pytest.mark.release(but=1)
@pytest.mark.parametrize("form", ["arrays", "tf.data", "list"])
@pytest.mark.integration
def test_fit_matches_keras(form):
    """With a mask, sample weights, a schedule, a short last batch and validation."""

    def make():
        layers = [
            keras.layers.Embedding(5, 3, mask_zero=True),
            keras_rnn.GRU(4, return_sequences=True),
        ]
        schedule = keras.optimizers.schedules.ExponentialDecay(0.5, 2, 0.5)
        model = randomize(keras.Sequential([keras.Input((None,), dtype="int32"), *layers]))
        return model, SGD(schedule)

    arrays = np.random.default_rng(0).integers(0, 5, (10, 12)), Y, np.abs(normal(10, 12))
    dataset = tf.data.Dataset.from_tensor_slices(arrays).batch(4)
    data = {"arrays": arrays, "tf.data": dataset, "list": list(dataset)}[form]
    (ours, optimizer), (theirs, their_optimizer) = make(), make()
    options = {"epochs": 2, "batch_size": 4, "shuffle": False}
    result = fit(ours, data, optimizer, validation_data=data, **options)
    theirs.compile(their_optimizer, "mse")
    options |= {"sample_weight": arrays[2], "validation_data": arrays}
    history = theirs.fit(*arrays[:2], verbose=0, **options).history

    assert_close(ours.get_weights(), theirs.get_weights())
    assert result.history.pop("step") == [3, 6]
    assert_close(result.history, history)


@pytest.mark.release(but=2)
@pytest.mark.parametrize("kind", ["plain", "stock", "stateful", "explicit", "consecutive"])
@pytest.mark.integration
def test_truncation_matches_pytorch(kind):
    stock = keras.Sequential([keras.Input((None, 3)), keras.layers.GRU(4, return_sequences=True)])
    model = {
        "plain": plain_model,
        "stock": lambda: randomize(stock),
        "stateful": lambda: plain_model(rows=5, stateful=True),
    }.get(kind, model_with_state)()
    gru = torch.nn.GRU(3, 4, batch_first=True)
    canonical = weights.to_canonical(weights.from_keras(model.layers[-1]))
    for parameter, array in zip(gru.parameters(), canonical, strict=True):
        parameter.data = torch.tensor(array)
    first = normal(5, 4) * (kind in ("explicit", "consecutive"))
    rows = [slice(0, 5)] if kind == "consecutive" else [slice(0, 5), slice(5, 10)]
    pieces = [slice(start, start + 5) for start in (0, 5, 10)]
    for batch in rows * 2:
        state = torch.tensor(first)[None]
        for piece in pieces:
            y, state = gru(torch.tensor(X[batch, piece]), state.detach())
            gru.zero_grad()
            torch.nn.functional.mse_loss(y, torch.tensor(Y[batch, piece])).backward()
            torch.optim.SGD(gru.parameters(), 0.3).step()

    if kind == "consecutive":
        data = validation = [(X[:5, piece], Y[:5, piece]) for piece in pieces]
        options = {"state": first}
    else:
        data, validation = (X, Y), (X[:5], Y[:5])
        options = {"truncate": 5, "batch_size": 5, "shuffle": False}
        options["state"] = first if kind == "explicit" else None
    result = fit(model, data, epochs=2, validation_data=validation, **options)
    actual = weights.to_canonical(weights.from_keras(model.layers[-1]))
    assert_close(list(actual), [parameter.detach() for parameter in gru.parameters()])
    whole = gru(torch.tensor(X[:5]), torch.tensor(first)[None])[0].detach().numpy()
    errors = (whole - Y[:5]) ** 2
    by_batch = np.mean([errors[:, piece].mean() for piece in pieces])  # as in Keras
    expected = by_batch if kind == "consecutive" else errors.mean()
    assert_close(result.history["val_loss"][-1], expected)


@pytest.mark.parametrize(
    "options", [{}, {"beta_1": 0.5, "epsilon": 0.01, "gradient_accumulation_steps": 2}], ids=str
)
@pytest.mark.integration
def test_the_compiled_update_is_keras_s(options, monkeypatch):
    monkeypatch.setattr(updates, "_FEWEST_WEIGHTS", 40)

    def make():
        rate = keras.optimizers.schedules.ExponentialDecay(0.05, 2, 0.5)
        return plain_model(), keras.optimizers.AdamW(rate, weight_decay=0.5, **options)

    (ours, optimizer), (theirs, their_optimizer) = make(), make()
    trainer = Trainer(ours, optimizer, "mse")
    theirs.compile(their_optimizer, "mse")
    for _ in range(6):
        trainer.step(X, Y)
        theirs.train_on_batch(X, Y)
    assert_close([ours.weights, optimizer.variables], [theirs.weights, their_optimizer.variables])
    traced = trainer._step.train.once.get_concrete_function((X, Y, None), None)
    functions = traced.graph.as_graph_def().library.function
    assert any("_XlaMustCompile" in function.attr for function in functions)


@pytest.mark.integration
def test_steps_per_call_and_lengths_change_nothing():
    random = np.random.default_rng(0)
    sizes = random.integers(1, 10, (9, 2))
    batches = [(X[:rows, :steps], Y[:rows, :steps]) for rows, steps in sizes]
    by_hand = Trainer(plain_model(), SGD(0.3), "mse")
    losses = [by_hand.step(*batch).loss for batch in batches]
    results = []
    for steps_per_call in (1, 4):
        model = plain_model()
        result = fit(model, iter(batches), steps_per_call=steps_per_call)
        assert_close(result.history["loss"], [np.average(losses, weights=sizes[:, 0])])
        assert_close(model.get_weights(), by_hand.model.get_weights())
        results.append(model.get_weights())
    assert_close(*results, tolerance=0)


def test_the_data_goes_by_its_name_and_a_function_sees_each_report():
    model, seen = plain_model(), []
    Trainer(model, "sgd", "mse").fit(
        data=(X, Y),
        steps=2,
        callback=lambda history: seen.append(list(history.history["step"])),
        verbose=False,
    )
    assert seen == [[1], [1, 2]]
    assert not model.compiled


def test_an_unbuilt_model_with_ragged_and_named_inputs():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.gru = keras_rnn.GRU(4)

        def call(self, inputs):
            return self.gru(inputs["x"]) * inputs["scale"]

    x = tf.RaggedTensor.from_tensor(X, lengths=np.arange(10) + 1)
    data = {"x": x, "scale": np.ones((10, 1), "float32")}, np.full((10, 4), 0.5, "float32")
    losses = fit(Model(), data, epochs=6, batch_size=5).history["loss"]
    assert losses[-1] < losses[0] / 2


def test_a_seed_shows_each_row_once_and_in_a_new_order():
    seen = []

    def loss(y, predictions):
        tf.numpy_function(lambda y: seen.extend(y[:, 0, 0].tolist()), [y], [])
        return tf.reduce_mean(predictions)

    rows = np.broadcast_to(np.arange(10.0)[:, None, None], Y.shape)
    trainer = Trainer(plain_model(), "sgd", loss)
    for epochs in (2, 1):
        trainer.fit((X, rows), epochs=epochs, batch_size=3, seed=0, verbose=False)
    epochs = np.reshape(seen, (3, 10))
    assert (np.sort(epochs) == np.arange(10)).all()
    assert len({tuple(order) for order in epochs}) == 3


@pytest.mark.integration
def test_a_tuple_trains_as_x_and_y_do_and_as_in_keras():
    """With shuffling, a short last batch, padding, and tokens that repeat under Adam."""

    def make():
        layers = [keras.layers.Embedding(5, 3, mask_zero=True), keras_rnn.GRU(4, dropout=0.3)]
        return randomize(keras.Sequential([keras.Input((None,), dtype="int32"), *layers]))

    data = np.random.default_rng(0).integers(0, 5, (10, 12)), Y[:, 0]
    options = {"epochs": 2, "batch_size": 4, "validation_data": data, "verbose": 0}
    keras.utils.set_random_seed(0)
    (theirs := make()).compile("adam", "mse")
    history = theirs.fit(*data, **options).history
    for arguments in (data, [data]):
        keras.utils.set_random_seed(0)
        found = Trainer(ours := make(), "adam", "mse").fit(*arguments, **options).history
        assert_close([found["loss"], found["val_loss"]], [history["loss"], history["val_loss"]])
        assert_close(ours.get_weights(), theirs.get_weights())


@pytest.mark.integration
@pytest.mark.parametrize("bad", ["loss", "gradient"])
def test_a_step_that_is_not_finite_changes_nothing(bad):
    def loss(y, predictions):  # where y is 0, the root's gradient is not finite
        return tf.reduce_mean(tf.sqrt(tf.abs(predictions * y)))

    model = plain_model(keras.layers.BatchNormalization(), rows=10, stateful=True)
    trainer = Trainer(model, "adam", loss, clip_value=1.0)
    trainer.step(X, Y)
    before = snapshot(trainer)
    with pytest.warns(RuntimeWarning, match=f"its {bad} is NaN"):
        trainer.step(*((X * np.nan, Y) if bad == "loss" else (X, Y * 0)))
    assert_close(snapshot(trainer), before, tolerance=0)
    assert trainer.skipped_steps == 1


@pytest.mark.integration
def test_fit_goes_on_as_if_a_bad_batch_were_not_there():
    good = [(X[:, start : start + 3], Y[:, start : start + 3]) for start in (0, 3, 6)]
    clean, spoiled, state = model_with_state(), model_with_state(), np.zeros((10, 4))
    expected = fit(clean, good, "adam", state=state)
    with pytest.warns(RuntimeWarning, match="skipped"):
        result = fit(spoiled, [good[0], (X * np.inf, Y), *good[1:]], "adam", state=state)
    assert_close(spoiled.get_weights(), clean.get_weights(), tolerance=0)
    assert_close(result.history["loss"], expected.history["loss"])
    assert result.skipped_steps == 1


@pytest.mark.filterwarnings("ignore:A step was skipped")
def test_a_run_that_stays_not_finite_stops():
    with pytest.raises(FloatingPointError, match=r"25 steps in a row.*Look for NaN"):
        fit(plain_model(), (X, Y * np.nan), steps=100)


@pytest.mark.integration
def test_mixed_precision_finds_a_loss_scale():
    """The first gradients overflow float16 once scaled; unscaled, the last would underflow."""
    for size in (100.0, 1e-7):

        def loss(y, predictions, size=size):
            return size * tf.reduce_mean((tf.cast(predictions, tf.float32) - y) ** 2)

        mixed, exact = plain_model(dtype="mixed_float16"), plain_model()
        trainer, before = Trainer(mixed, SGD(0.3 / size), loss), exact.get_weights()
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            while not int(trainer.optimizer.iterations):
                trainer.step(X[:1, :2], Y[:1, :2])
        Trainer(exact, SGD(0.3 / size), loss).step(X[:1, :2], Y[:1, :2])
        changes = [np.array(model.get_weights()[0]) - before[0] for model in (mixed, exact)]
        assert_close(*changes, tolerance=0.02)
        assert (trainer.skipped_steps > 0) == (size > 1)


def test_patience_and_the_best_weights():
    model, kept = plain_model(), {}
    keep = lambda epoch, _: kept.update({epoch + 1: model.get_weights()})  # noqa: E731
    result = fit(
        model,
        (X, np.ones_like(Y)),
        validation_data=(X, np.full_like(Y, 0.4)),
        epochs=50,
        patience=3,
        restore_best=True,
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=keep)],
    )
    assert result.stopped_early
    assert 1 < result.best_step == np.argmin(result.history["val_loss"]) + 1 == max(kept) - 3
    assert_close(model.get_weights(), kept[result.best_step], tolerance=0)


@pytest.mark.filterwarnings("ignore:Early stopping conditioned on")
def test_patience_counts_validations_as_early_stopping_does():
    def make():
        return randomize(keras.Sequential([keras.Input((None, 3)), keras.layers.Dense(4)]))

    options = {"validation_data": (X, Y), "validation_freq": 3, "epochs": 20}
    (stock := make()).compile(SGD(0.0), "mse")
    stopping = keras.callbacks.EarlyStopping(patience=2)
    expected = stock.fit(X, Y, callbacks=[stopping], verbose=0, **options)
    result = fit(make(), (X, Y), SGD(0.0), patience=2, **options)
    assert result.epoch == expected.epoch == list(range(9))


def test_nan_in_validation_data_is_told_of_and_ends_no_run(tmp_path):
    spoiled, model = Y.copy(), plain_model()
    spoiled[3, 2, 1] = np.nan
    options = {"epochs": 4, "patience": 1, "restore_best": True, "checkpoint_dir": tmp_path}
    with pytest.warns(RuntimeWarning, match="at step 1 is NaN.*in validation_data") as caught:
        result = fit(model, (X, Y), validation_data=(X, spoiled), **options)
    assert sum("validation" in str(warning.message) for warning in caught) == 1
    assert np.isnan(result.history["val_loss"]).tolist() == [True] * 4
    assert (result.best_step, result.stopped_early) == (None, False)
    assert not (tmp_path / "best.npz").exists()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_validation_loss_that_is_not_finite_is_never_the_best(bad):
    reports, stopped = Reports(patience=2), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step, loss in enumerate([bad, bad, bad, 2.0, bad, 1.0, bad, bad], 1):
            reports.add_report(step, {"val_loss": loss})
            stopped.append(reports.result.stopped_early)
    assert (reports.result.best_step, stopped) == (6, [False] * 7 + [True])
    assert ["diverged" in str(warning.message) for warning in caught] == [False, True, True]


def test_step_inside_a_function_is_counted():
    trainer = Trainer(plain_model(), "sgd", "mse")
    twice = tf.function(lambda y: [trainer.step(tf.constant(X), y).loss for _ in range(2)])
    twice(Y)
    with pytest.warns(RuntimeWarning, match="skipped"):
        twice(Y * np.nan)
    assert (int(trainer.optimizer.iterations), trainer.skipped_steps) == (2, 2)


def test_a_strategy_with_one_device():
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        mirrored = plain_model()
    results = [fit(model, (X, Y), "adam", truncate=5) for model in (mirrored, plain_model())]
    assert_close(*(result.history for result in results))


def test_progress_is_a_line_for_each_report(capsys):
    Trainer(plain_model(), "sgd", "mse").fit((X, Y), epochs=2, batch_size=4, validation_data=(X, Y))
    lines = capsys.readouterr().err.splitlines()
    assert [line.split(":")[0] for line in lines] == ["step 3/6", "step 6/6"]
    assert "validation" in lines[0]


def test_progress_is_a_bar_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    Trainer(plain_model(), "sgd", "mse").fit((X, Y), epochs=2, batch_size=4)
    shown = capsys.readouterr().err
    assert "6/6" in shown
    assert "step " not in shown
    assert "\x1b[?25h" in shown  # the cursor is back


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (X, {}, "needs targets"),
        ((X, Y[:3]), {}, "same number of rows"),
        ((X, Y), {"epochs": 0}, "`epochs` must be a positive"),
        ((X, Y), {"patience": 2}, "needs validation_data"),
        ((X, Y), {"resume": True}, "needs a checkpoint_dir"),
        ((X, Y[:, 0]), {"truncate": 4}, "a target for each step"),
        ([], {}, "no batch"),
        (iter([(X, Y)]), {"epochs": 2}, "ran out after 1 steps"),
        (tf.data.Dataset.from_tensors((X, Y)).repeat(), {}, "`steps` is needed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(plain_model(), data, **options)


def test_truncation_refuses_a_layer_that_runs_backwards():
    with pytest.raises(ValueError, match="runs backwards"):
        fit(plain_model(go_backwards=True), (X, Y), truncate=4)
