"""The Trainer with the arguments of `model.fit`, beside `model.fit` on stock layers."""

import csv
import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import DATA, assert_close, logged_scalars, normal

import keras_rnn
from keras_rnn import Trainer

L = keras.layers
X = normal(45, 8, 3)
TOKENS = np.random.default_rng(0).integers(1, 9, (45, 8))
TOKENS *= np.arange(8) < np.random.default_rng(1).integers(2, 9, (45, 1))
CLASSES = (X[:, -1, 0] > 0.5).astype(int)


def forecaster(m):
    layers = [keras.Input((8, 3)), m.GRU(6, dropout=0.1), L.Dense(1)]
    return keras.Sequential(layers), {"loss": "mse", "metrics": ["mae"]}, {"x": X, "y": X[:, 0, 0]}


def tagger(m):
    gru = m.GRU(6, return_sequences=True)
    gru.supports_masking = True  # stock's would drop the mask
    inputs = [keras.Input((None,), dtype="int32"), L.Embedding(9, 4, mask_zero=True)]
    arguments = {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}
    model = keras.Sequential([*inputs, gru, L.Dense(3, "softmax")])
    return model, arguments, {"x": TOKENS, "y": np.roll(TOKENS, 1, axis=0) % 3}


def two_outputs(m):
    h = m.LSTM(6, kernel_regularizer="l2")(x := keras.Input((8, 3)))
    model = keras.Model(x, [L.Dense(1, name="size")(h), L.Dense(1, "sigmoid", name="kind")(h)])
    arguments = {
        "loss": {"size": "mse", "kind": "binary_crossentropy"},
        "loss_weights": {"size": 0.5, "kind": 2.0},
        "metrics": {"kind": ["accuracy", keras.metrics.AUC(name="auc")]},
    }
    return model, arguments, {"x": X, "y": {"size": X[:, 0, :1], "kind": CLASSES[:, None]}}


def classifier(m):
    layers = [keras.Input((8, 3)), m.SimpleRNN(6), L.Dense(2, "softmax")]
    arguments = {"loss": "sparse_categorical_crossentropy", "weighted_metrics": ["accuracy"]}
    return keras.Sequential(layers), arguments, {"x": X, "y": CLASSES, "class_weight": {1: 3.0}}


class Diary(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.events, self.losses = [], []

    def on_train_batch_end(self, batch, logs=None):
        self.events.append(("batch", batch))
        self.losses.append(logs["loss"])

    def on_test_batch_end(self, batch, logs=None):
        self.events.append(("validation", batch))
        self.losses.append(logs["loss"])

    def on_epoch_begin(self, epoch, logs=None):
        self.events.append(("epoch", epoch, self.params["epochs"], self.params["steps"]))

    def on_train_end(self, logs=None):
        self.events.append(("end", sorted(logs)))


def callbacks_in(folder):
    folder.mkdir(exist_ok=True)
    return [
        keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1, cooldown=2),
        keras.callbacks.EarlyStopping(patience=3, min_delta=0.02, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(
            folder / "{epoch}.weights.h5", save_weights_only=True, save_best_only=True
        ),
        keras.callbacks.CSVLogger(folder / "log.csv"),
    ]


def table(folder):
    with (folder / "log.csv").open() as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]


def made(make, module=keras_rnn, seed=0):
    keras.utils.set_random_seed(seed)
    model, arguments, data = make(module)
    return model, {"optimizer": keras.optimizers.Adam(0.03), **arguments}, data


def assert_same_history(ours, theirs):
    assert set(ours.history) == {"step", *theirs.history}
    for name, values in theirs.history.items():
        np.testing.assert_allclose(ours.history[name], values, rtol=2e-4, err_msg=name)


@pytest.mark.release(but=1)
@pytest.mark.integration
@pytest.mark.parametrize("make", [forecaster, tagger, two_outputs, classifier])
def test_losses_metrics_and_callback_decisions_equal_fits(make, tmp_path):
    options = {"batch_size": 8, "epochs": 30, "validation_split": 0.25, "verbose": 0}
    if make is two_outputs:  # in an output's own loss, Keras miscounts a smaller batch
        options |= {"batch_size": 11, "validation_batch_size": 6}
    stock, arguments, data = made(make, keras.layers)
    stock.compile(**arguments)
    theirs = stock.fit(**data, **options, callbacks=callbacks_in(tmp_path / "fit"))

    model, arguments, data = made(make)
    if make in (forecaster, two_outputs):
        trainer = Trainer(model, **arguments)
    else:
        model.compile(**arguments)
        trainer = Trainer(model)
    ours = trainer.fit(**data, **options, callbacks=callbacks_in(tmp_path / "ours"))

    assert_same_history(ours, theirs)
    assert ours.stopped_early
    assert ours.epoch == theirs.epoch
    assert len(set(ours.history["learning_rate"])) > 1
    assert_close(model.get_weights(), stock.get_weights(), 1e-3)
    assert_close(*(table(tmp_path / name) for name in ("ours", "fit")), 1e-3)
    files = ({path.name for path in (tmp_path / name).iterdir()} for name in ("ours", "fit"))
    assert next(files) == next(files)


@pytest.mark.integration
def test_a_callback_of_ones_own_sees_what_it_would_in_fit():
    data = tf.data.Dataset.from_tensor_slices((X, X[:, 0, :1], X[:, 0, 1] ** 2)).batch(8).repeat()
    options = {"epochs": 5, "initial_epoch": 1, "steps_per_epoch": 4, "verbose": 0}
    options |= {"validation_data": data, "validation_steps": 2, "validation_freq": 2}
    diaries, histories = (Diary(), Diary()), []
    for module, diary in zip((keras_rnn, keras.layers), diaries, strict=True):
        model, arguments, _ = made(forecaster, module)
        model.compile(**arguments)
        fit = Trainer(model).fit if module is keras_rnn else model.fit
        histories.append(fit(data, callbacks=[diary], **options))
    assert diaries[0].events == diaries[1].events
    assert_close(diaries[0].losses, diaries[1].losses)
    assert_same_history(*histories)


@pytest.mark.integration
def test_the_models_own_compute_loss_and_metrics_count():
    class Penalised(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return super().compute_loss(x, y, y_pred, sample_weight) + keras.ops.mean(y_pred**2)

        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            results = super().compute_metrics(x, y, y_pred, sample_weight)
            return results | {"perplexity": keras.ops.exp(results["loss"])}

    def make():
        keras.utils.set_random_seed(0)
        return Penalised([keras.Input((8, 3)), keras_rnn.GRU(2)])

    def history(trainer):
        y = X[:, 0, :2]
        return trainer.fit(X, y, epochs=2, validation_data=(X, -y), shuffle=False, verbose=0)

    (model := make()).compile("sgd", "mse")
    assert_same_history(history(Trainer(make(), "sgd", "mse")), history(model))


@pytest.mark.parametrize("method", ["train_step", "make_train_function", "test_step", "evaluate"])
@pytest.mark.parametrize("where", ["class", "object"])
def test_a_method_that_would_not_be_called_is_refused(method, where):
    kind = type("Own", (keras.Sequential,), {method: lambda *_: {}} if where == "class" else {})
    model = kind([keras.Input((8, 3)), L.Dense(1)])
    if where == "object":
        setattr(model, method, lambda *_: {})
    with pytest.raises(ValueError, match=f"Own has its own `{method}`.*model.fit"):
        Trainer(model, "sgd", "mse").fit(X, X[..., 0], validation_split=0.2)
    if method == "test_step":  # which only validation would miss
        assert Trainer(model, "sgd", "mse").fit(X, X[..., 0], verbose=0).history["step"] == [2]


class Reconstruction(keras.Layer):
    def call(self, original, rebuilt):
        self.add_loss(keras.ops.mean((original - rebuilt) ** 2))
        return rebuilt


def autoencoder(pack):
    keras.utils.set_random_seed(0)
    a, b = keras.Input((8, 3), name="a"), keras.Input((8, 3), name="b")
    inputs = pack(a, b)
    first, last = (keras.tree.flatten(inputs)[place] for place in (0, -1))
    return keras.Model(inputs, Reconstruction()(last, L.Dense(3)(first)))


PACKS = {"array": lambda a, _: a, "list": lambda *x: list(x), "dict": lambda a, b: {"a": a, "b": b}}


@pytest.mark.integration
@pytest.mark.parametrize("form", ["arrays", "dataset", "generator"])
@pytest.mark.parametrize("pack", PACKS)
@pytest.mark.release(but=3)
def test_a_model_without_targets_trains_as_in_fit(pack, form):
    x = PACKS[pack](X, X[::-1].copy())
    batch = (tuple(x),) if pack == "list" else x
    data = {"arrays": x, "dataset": tf.data.Dataset.from_tensors(batch), "generator": iter([batch])}
    (theirs := autoencoder(PACKS[pack])).compile("sgd")
    expected = [theirs.train_on_batch(x), theirs.evaluate(x, batch_size=45, verbose=0)]
    trainer, validation = Trainer(autoencoder(PACKS[pack]), "sgd"), data.get(form)
    validation = x if form == "generator" else validation
    found = trainer.fit(data[form], batch_size=45, validation_data=validation, verbose=0).history
    assert_close([*found["loss"], *found["val_loss"]], expected)
    assert_close(trainer.step(x).loss, expected[1])


def test_targets_without_a_loss_are_refused():
    with pytest.raises(ValueError, match="There is no loss"):
        Trainer(autoencoder(PACKS["array"]), "sgd").step(X, X)


@pytest.mark.integration
def test_class_weights_weigh_each_step_under_truncation_and_a_mask():
    def history(**weights):
        model, arguments, data = made(tagger)
        trainer = Trainer(model, **arguments, weighted_metrics=["accuracy"])
        return trainer.fit(**data, **weights, truncate=3, verbose=0).history

    labels = np.roll(TOKENS, 1, axis=0) % 3
    found = history(class_weight={0: 0.5, 2: 4.0})
    assert_close(found, history(sample_weight=np.array([0.5, 1, 4])[labels]))
    assert found["accuracy"] != found["weighted_accuracy"]


@pytest.mark.integration
def test_metrics_leave_out_masked_steps_under_truncation_and_skipped_steps():
    model, arguments, data = made(tagger)
    is_right = model.predict(TOKENS, verbose=0).argmax(-1) == data["y"]
    weights = np.where(np.arange(45) < 40, 1, np.nan)[:, None] * np.ones(8)
    trainer = Trainer(model, **arguments | {"optimizer": keras.optimizers.SGD(0.0)})
    with pytest.warns(RuntimeWarning, match="skipped"):
        result = trainer.fit(
            **data, sample_weight=weights, batch_size=40, truncate=8, shuffle=False, verbose=0
        )
    assert_close(result.history["accuracy"], [is_right[:40][TOKENS[:40] > 0].mean()])


@pytest.mark.integration
def test_truncation_changes_no_validation_score_of_a_masked_tagger():
    model, arguments, data = made(tagger)
    trainer = Trainer(model, **arguments | {"optimizer": keras.optimizers.SGD(0.0)})
    found = trainer.fit(**data, validation_data=(TOKENS, data["y"]), truncate=4, verbose=0).history
    expected = model.evaluate(**data, batch_size=45, verbose=0)
    assert_close(found["val_loss"] + found["val_accuracy"], expected)


class Killer(keras.callbacks.Callback):
    def __init__(self, hook, count):
        super().__init__()
        self.left = count
        setattr(self, hook, self.count_down)

    def count_down(self, *_, **__):
        self.left -= 1
        if self.left == 0:
            raise KeyboardInterrupt


def resumable_run(folder, *extra, seed=0):
    model, arguments, data = made(two_outputs, seed=seed)
    decay = keras.callbacks.LearningRateScheduler(lambda _, rate: rate * 0.95)
    history = Trainer(model, **arguments).fit(
        **data,
        batch_size=8,
        epochs=30,
        validation_split=0.25,
        callbacks=[decay, *callbacks_in(folder), *extra],
        checkpoint_dir=folder / "checkpoints",
        checkpoint_every=1,
        seed=3,
        resume=True,
        verbose=0,
    )
    return history, model.get_weights(), table(folder), sorted(p.name for p in folder.iterdir())


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return resumable_run(tmp_path_factory.mktemp("whole"))


@pytest.mark.release
def test_a_run_with_metrics_and_callbacks_resumes_bit_for_bit(uninterrupted, tmp_path):
    epochs = len(uninterrupted[0].epoch)
    # In the middle of an epoch, and then between the last but one's row and its checkpoint.
    for killer in Killer("on_train_batch_begin", 8), Killer("on_epoch_end", epochs - 2):
        with pytest.raises(KeyboardInterrupt):
            resumable_run(tmp_path, killer)
    for _ in range(2):  # a run that has stopped early stays stopped
        history, *rest = resumable_run(tmp_path, seed=1)
        assert history == uninterrupted[0]
        np.testing.assert_equal(rest, list(uninterrupted[1:]))


class WarmUp(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.epochs, self.seen, self.random = 0, {}, np.random.default_rng(0)

    def on_epoch_begin(self, epoch, logs=None):
        self.epochs += 1

    def on_train_batch_begin(self, batch, logs=None):
        self.seen[self.epochs, batch] = self.random.random(2)
        self.model.optimizer.learning_rate = np.sum([*self.seen.values()]) / 500


@pytest.mark.integration
def test_a_callback_of_ones_own_goes_on_where_it_was(tmp_path):
    def run(folder, *extra):
        keras.utils.set_random_seed(0)
        model, warm_up = keras.Sequential([keras.Input((8, 3)), L.Dense(1)]), WarmUp()
        options = {"checkpoint_dir": tmp_path / folder, "checkpoint_every": 1, "resume": True}
        options |= {"epochs": 3, "callbacks": [*extra, warm_up], "seed": 0, "verbose": 0}
        Trainer(model, "sgd", "mse").fit(X, X[..., 0], **options)
        return model.get_weights(), warm_up.seen

    with pytest.raises(KeyboardInterrupt):
        run("resumed", Killer("on_train_batch_begin", 4))
    np.testing.assert_equal(run("resumed"), run("whole"))


@pytest.mark.integration
def test_a_checkpoint_of_format_2_goes_on(uninterrupted, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    path = shutil.copy(DATA / "checkpoint_format_2.npz", tmp_path / "checkpoints/last.npz")
    with np.load(path) as file:
        assert json.loads(str(file["description"]))["format_version"] == 2
    (tmp_path / "log.csv").write_text("")
    history, weights, *_ = resumable_run(tmp_path, seed=1)
    assert history.epoch == uninterrupted[0].epoch
    assert_close(history.history["kind_loss"], uninterrupted[0].history["kind_loss"], 1e-3)
    assert_close(weights, uninterrupted[1], 1e-3)


@pytest.mark.integration
def test_a_saved_model_evaluates_as_it_was_validated_and_a_monitor_is_served(tmp_path):
    model, arguments, data = made(forecaster)
    monitor = keras_rnn.Monitor(tmp_path / "logs")
    callbacks = [keras.callbacks.ModelCheckpoint(tmp_path / "model.keras"), monitor]
    result = Trainer(model, **arguments).fit(
        **data, validation_data=(X, -X[:, 0, 0]), callbacks=callbacks, verbose=0
    )
    scores = keras.saving.load_model(tmp_path / "model.keras").evaluate(X, -X[:, 0, 0], verbose=0)
    assert_close(scores, result.history["val_loss"] + result.history["val_mae"])
    assert_close(list(logged_scalars(tmp_path / "logs")["validation_mae"].values()), scores[1:])
    assert monitor.report.findings == []


def test_a_plain_run_leaves_the_model_uncompiled():
    model, *_ = made(forecaster)
    Trainer(model, "sgd", "mse").fit(X, X[:, 0, 0], verbose=0)
    assert not model.compiled


DATASET = [(X, CLASSES)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": DATASET, "validation_split": 0.2}, "`validation_split` needs arrays"),
        ({"x": iter(DATASET), "y": CLASSES}, "Leave out `y`"),
        ({"x": X, "y": CLASSES, "validation_split": 1.5}, "between 0 and 1"),
        ({"x": X, "y": CLASSES, "class_weight": [1, 2]}, "must be a dict"),
        ({"x": X, "y": CLASSES, "class_weight": {0: 2}, "sample_weight": CLASSES}, "not both"),
        ({"x": X, "y": CLASSES, "callbacks": [print]}, "`callback` a function"),
        (
            {"x": X, "y": CLASSES, "callbacks": [keras.callbacks.BackupAndRestore("b")]},
            "checkpoint_dir",
        ),
        ({"x": X, "y": CLASSES, "initial_epoch": 1}, "below `epochs`"),
        ({"x": X}, "needs targets"),
        ({}, "Pass the training data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Trainer(made(forecaster)[0], "sgd", "mse").fit(**arguments, verbose=0)


def test_losses_that_match_no_output_and_a_model_that_is_not_compiled():
    model, _, data = made(two_outputs)
    with pytest.raises(ValueError, match=r"2 outputs, \['size', 'kind'\]. Give `loss`"):
        Trainer(model, "sgd", {"size": "mse", "knid": "mse"}).fit(**data)
    with pytest.raises(ValueError, match=r"call `model\.compile` first"):
        Trainer(model)
    with pytest.raises(ValueError, match="both `optimizer` and `loss`"):
        Trainer(model, metrics=["mae"])


def test_single_steps_update_the_metrics():
    model, arguments, _ = made(classifier)
    is_right = model.predict(X, verbose=0).argmax(-1) == CLASSES
    Trainer(model, **arguments).step(X, CLASSES, X[:, 0, 0] ** 2)
    expected = np.average(is_right, weights=X[:, 0, 0] ** 2)
    assert_close(model.get_metrics_result()["accuracy"], expected)
