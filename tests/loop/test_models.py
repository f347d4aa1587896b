"""Our model classes: what they are, how they are stored, and which loop they have."""

import copy
import functools
import gc
import inspect
import pickle
import signal
import threading
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import DATA, IS_OLD_KERAS, assert_close, logged_scalars, normal, randomize, run_python

import keras_rnn
from keras_rnn.loop import multi_step

X, Y = normal(40, 5, 3), normal(40, 1, seed=2)
OPTIMIZERS = "Adam AdamW RMSprop Adagrad Adadelta Adamax Nadam Lion Lamb Ftrl Adafactor"
OURS = "fit, evaluate, predict: keras_rnn's loop"


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, units=2, **kwargs):
        super().__init__(**kwargs)
        self.gru, self.head = layers.GRU(units), layers.Dense(1)

    def get_config(self):
        return super().get_config() | {"units": self.gru.units}

    def build(self, shape):
        self.gru.build(shape)
        self.head.build((None, self.gru.units))

    def call(self, x):
        return self.head(self.gru(x))


def sequential(m=keras_rnn, **options):
    model = m.Sequential([keras.Input((None, 3)), keras_rnn.GRU(2, name="gru"), layers.Dense(1)])
    model.compile("adam", "mse", **options)
    return randomize(model)


def functional(m=keras_rnn):
    x = keras.Input((None, 3))
    model = m.Model(x, sequential(m)(x))
    model.compile("adam", "mse")
    return model


def subclassed(m=keras_rnn):
    model = Subclassed(3)
    model.build(X.shape)
    model.compile("adam", "mse")
    return model if m is keras else keras_rnn.accelerate(model)


def loop_of(model):
    return keras_rnn.explain(model).splitlines()[-1]


@pytest.fixture
def calls(monkeypatch):
    """How many steps each call of a graph has run."""
    counts, call = [], multi_step.MultiStep.__call__

    def spy(self, group, *args, **kwargs):
        outcome = call(self, group, *args, **kwargs)
        counts.append(group.count)
        return outcome

    monkeypatch.setattr(multi_step.MultiStep, "__call__", spy)
    monkeypatch.setattr("keras_rnn.loop.epochs._CALL_SECONDS", 1e6)
    return counts


@pytest.mark.parametrize("make", [sequential, functional, subclassed])
def test_accelerate_gives_ours_and_to_stock_undoes_it(make):
    stock = make(keras)
    fast = keras_rnn.accelerate(stock)
    assert isinstance(fast, keras_rnn.Model)
    assert isinstance(fast, type(stock))
    assert (loop_of(fast), fast.name) == (OURS, stock.name)
    assert "accelerate" in loop_of(stock)
    back = keras_rnn.to_stock(fast)
    assert type(back) is type(stock)
    assert "keras_rnn" not in back.to_json()
    assert_close([fast(X), back(X)], [stock(X)] * 2)


@pytest.mark.integration
@pytest.mark.parametrize("make", [sequential, functional, subclassed])
@pytest.mark.parametrize("how", ["Keras", "ours", "pickle", "deepcopy"])
@pytest.mark.release(but=6)
def test_a_stored_model_trains_on(make, how, tmp_path):
    model, path = make(), tmp_path / "model.keras"
    model.fit(X, Y, verbose=0, callbacks=[keras.callbacks.ModelCheckpoint(path)])
    again = {
        "Keras": lambda: keras.saving.load_model(path),
        "ours": lambda: keras_rnn.load_model(path),
        "pickle": lambda: pickle.loads(pickle.dumps(model)),
        "deepcopy": lambda: copy.deepcopy(model),
    }[how]()
    assert type(again) is (Subclassed if (make, how) == (subclassed, "Keras") else type(model))
    assert_close(*(each.fit(X, Y, shuffle=False, verbose=0).history for each in (again, model)))


@pytest.mark.parametrize("make", [sequential, functional])
@pytest.mark.filterwarnings("ignore:.*HDF5")
def test_weights_and_hdf5_files_move_between_the_classes(make, tmp_path):
    ours, stock = randomize(make(), 5), make(keras)
    ours.save_weights(tmp_path / "model.weights.h5")
    stock.load_weights(tmp_path / "model.weights.h5")
    ours.save(tmp_path / "model.h5")
    loaders = keras.saving.load_model, keras_rnn.load_model
    loaded = [load(tmp_path / "model.h5", compile=False) for load in loaders]
    assert loop_of(loaded[1]) == OURS
    assert_close([each(X) for each in (stock, *loaded)], [ours(X)] * 3)


@pytest.mark.release
def test_a_pickle_opens_in_a_process_that_has_imported_nothing(tmp_path):
    (tmp_path / "model").write_bytes(pickle.dumps(sequential()))
    program = "import pickle, sys; print(type(pickle.load(open(sys.argv[1], 'rb'))).__module__)"
    assert run_python(program, tmp_path / "model").startswith("keras_rnn")


@pytest.mark.parametrize("suffix", ["keras", "pickle"])
def test_the_stored_classes_open(suffix):
    """Keras 3.12 saved these: a functional model around a Sequential one, with the CTC loss."""
    path = DATA / f"model_0.3_classes.{suffix}"
    model = keras.saving.load_model(path) if suffix == "keras" else pickle.loads(path.read_bytes())
    assert (loop_of(model), int(model.optimizer.iterations)) == (OURS, 2)
    assert (type(model.layers[1]), type(model.loss)) == (keras_rnn.Sequential, keras_rnn.CTC)
    assert_close(model.predict(X[:2], verbose=0), np.load(DATA / "model_0.3_classes.npz")["y"])


def test_a_subclass_with_a_graph_changes_no_other_subclass():
    class Base(keras_rnn.Model):
        pass

    class Graph(Base):
        def __init__(self):
            x = keras.Input((3,))
            super().__init__(inputs=x, outputs=layers.Dense(2)(x))

    class Plain(keras_rnn.Model):
        def call(self, x):
            return 2 * x

    for model in (Graph(), Graph()):
        assert (model.output_shape, loop_of(model)) == ((None, 2), OURS)
    assert keras_rnn.Model.__bases__ == (keras.Model,)
    assert_close(Plain().predict(X, verbose=0), 2 * X)


def test_a_subclass_may_call_a_layer_outputs():
    class Named(keras_rnn.Model):
        def __init__(self):
            super().__init__()
            self.outputs = layers.Dense(1)

        def call(self, x):
            return self.outputs(x)

    model = Named()
    assert_close(model.predict(X, verbose=0), model(X))


def test_the_methods_have_keras_s_signatures():
    for name in ("fit", "evaluate", "predict", "compile"):
        ours, stock = (getattr(each.Sequential, name) for each in (keras_rnn, keras))
        assert (inspect.signature(ours), ours.__doc__) == (inspect.signature(stock), stock.__doc__)


@pytest.mark.integration
@pytest.mark.parametrize("form", ["arrays", "dataset"])
def test_steps_are_grouped_unless_a_callback_wants_each(form, calls, tmp_path):
    model, stock = sequential(), keras.callbacks
    data = {"x": X, "y": Y, "batch_size": 4}
    if form == "dataset":
        data = {"x": tf.data.Dataset.from_tensor_slices((X, Y)).batch(4), "shuffle": False}
    saver = stock.ModelCheckpoint(tmp_path / "model.weights.h5", save_weights_only=True)
    model.fit(**data, epochs=2, callbacks=[saver, stock.BackupAndRestore(tmp_path / "backup")])
    assert calls == [1, 9, 10]
    model.fit(**data, callbacks=[stock.LambdaCallback(on_train_batch_end=lambda *_, **__: None)])
    assert calls[3:] == [1] * 10


@pytest.mark.integration
@pytest.mark.skipif(IS_OLD_KERAS, reason="Keras then runs a part of one more step")
def test_minus_one_steps_run_until_the_data_ends():
    def results(model):
        steps = {"steps_per_epoch": -1, "validation_steps": -1, "shuffle": False}
        history = model.fit(X, Y, 8, epochs=2, verbose=0, validation_data=(X, Y), **steps).history
        return history, model.predict(X, 8, verbose=0, steps=-1)

    assert_close(results(sequential()), results(sequential(keras)))


@pytest.mark.integration
def test_arrays_never_become_a_dataset(monkeypatch):
    monkeypatch.delattr(tf.data.Dataset, "__iter__")
    shuffle = not IS_OLD_KERAS  # An earlier Keras has its order only in a dataset.
    model = sequential()
    assert model.fit(X, Y, validation_split=0.2, shuffle=shuffle, verbose=0).history["val_loss"]
    assert model.predict(X, verbose=0).shape == Y.shape


@pytest.mark.integration
def test_predict_uses_the_current_weights_and_keeps_no_data():
    model = sequential()
    for seed, rows, steps in (1, 1, 5), (2, 1, 4), (3, 40, 3), (4, 1, 2):
        x = tf.constant(X[:rows, :steps])
        assert_close(randomize(model, seed).predict(x, verbose=0), model(x))
        held = weakref.ref(x)
        del x
        gc.collect()
        assert held() is None


@pytest.mark.parametrize("offset", [0, 4])
@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8"])
def test_a_callback_that_changes_a_large_array_changes_nothing(offset, dtype):
    room = np.zeros(2**22, "uint8")
    start = -room.ctypes.data % 64 + offset * np.dtype(dtype).itemsize
    x = room[start : start + 2**21].view(dtype).reshape(8, -1)
    x[:] = 3
    spoil = keras.callbacks.LambdaCallback()
    spoil.on_predict_begin = lambda *_: x.fill(0)

    class Copying(keras_rnn.Model):
        def predict_step(self, data):
            return data

    found = Copying().predict(x, 4, verbose=0, callbacks=[spoil])
    assert (found.dtype, found.min(), x.max()) == (dtype, 3, 0)


@pytest.mark.integration
def test_ragged_sparse_and_text_data_are_treated_as_in_keras():
    ragged = tf.RaggedTensor.from_tensor(X, lengths=np.arange(40) % 5 + 1)
    sparse = tf.sparse.from_dense(X[:, 0] * (X[:, 1] > 0))
    words = np.array(["a b", "b"] * 20, object)

    def results(m):
        class Doubling(m.Model):
            def call(self, x):
                return tf.RaggedTensor.from_tensor(2 * x, tf.cast(x[:, 0, 0] > 0, "int32") + 1)

        keras.utils.set_random_seed(0)
        vectors = layers.TextVectorization(vocabulary=["a", "b"], output_mode="multi_hot")
        found = [Doubling().predict(X, batch_size=7, verbose=0).to_tensor()]
        for x, first in (ragged, [keras_rnn.GRU(2)]), (sparse, []), (words, [vectors]):
            inputs = [keras.Input((), dtype="string")] if x is words else []
            model = m.Sequential([*inputs, *first, layers.Dense(1)])
            model.compile("sgd", "mse")
            found += [model.fit(x, Y, 7, verbose=0).history, model.predict(x, 7, verbose=0)]
        return found

    assert_close(results(keras_rnn), results(keras))


@pytest.mark.integration
def test_ctrl_c_ends_fit_and_the_model_trains_on(request):
    # A job in the background starts with the signal ignored.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    model = sequential()
    endless = tf.data.Dataset.from_tensors((X, Y)).repeat()
    timer = threading.Timer(0.3, signal.raise_signal, [signal.SIGINT])
    start = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: epoch or timer.start())
    model.fit(endless, steps_per_epoch=3, shuffle=False, verbose=0)
    with pytest.raises(KeyboardInterrupt):
        model.fit(endless, steps_per_epoch=10**5, shuffle=False, verbose=0, callbacks=[start])
    done = int(model.optimizer.iterations)
    model.fit(X, Y, 40, verbose=0)
    assert int(model.optimizer.iterations) == done + 1 > 4


@pytest.mark.integration
def test_backup_and_restore_goes_on_at_its_epoch(tmp_path):
    def crash(epoch, _):
        assert epoch < 2

    backup = keras.callbacks.BackupAndRestore(tmp_path)
    callbacks = [backup, keras.callbacks.LambdaCallback(on_epoch_begin=crash)]
    with pytest.raises(AssertionError):
        sequential().fit(X, Y, epochs=4, verbose=0, callbacks=callbacks)
    assert sequential().fit(X, Y, epochs=4, verbose=0, callbacks=[backup]).epoch == [2, 3]


@pytest.mark.integration
def test_a_monitor_sees_each_step_of_a_group(calls, tmp_path, monkeypatch):
    # On a slow machine, the clock would add steps to the charts of rates.
    monkeypatch.setattr("keras_rnn.diagnosis.dashboard._RATES_SECONDS", float("inf"))
    for m in (keras_rnn, keras):
        monitor = keras_rnn.Monitor(tmp_path / m.__name__, every=8)
        sequential(m).fit(X, Y, 4, epochs=2, verbose=0, callbacks=[monitor])
    found, expected = (logged_scalars(tmp_path / name) for name in ("keras_rnn", "keras"))
    assert max(calls) > 1
    assert {tag: list(steps) for tag, steps in found.items() if "per_second" not in tag} == {
        tag: list(steps) for tag, steps in expected.items() if "per_second" not in tag
    }
    assert_close(found["loss"], expected["loss"])


def own_evaluate(model, _):
    model.evaluate = functools.wraps(plain := model.evaluate)(lambda *a, **k: plain(*a, **k))


def own_function(model, _):
    model.make_train_function()
    plain = model.train_function
    model.train_function = lambda iterator: plain(iterator)


def patched_keras(_, monkeypatch):
    plain = keras.Model.fit
    monkeypatch.setattr(keras.Model, "fit", lambda *a, **k: plain(*a, **k), raising=False)


def with_gpu(_, monkeypatch):
    devices = [tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")]
    plain = tf.config.get_visible_devices
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda k=None: plain(k) if k else devices)


@pytest.mark.release(but=2)
@pytest.mark.integration
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model, _: setattr(model, "run_eagerly", True), "it runs eagerly"),
        (own_evaluate, "its own `evaluate`"),
        (own_function, "its own `train_function`"),
        (patched_keras, "Model has been given its own `fit`"),
        (with_gpu, "there is a GPU"),
    ],
)
def test_keras_s_loop_runs_where_ours_cannot(change, reason, calls, monkeypatch):
    model, stock = sequential(), sequential(keras)
    change(model, monkeypatch)
    assert reason in loop_of(model)
    histories = (m.fit(X, Y, validation_split=0.2, verbose=0).history for m in (model, stock))
    assert_close(*histories)
    assert not calls


@pytest.mark.integration
def test_keras_s_loop_runs_under_a_strategy(calls):
    with tf.distribute.OneDeviceStrategy("CPU").scope():
        model = sequential()
    assert "distribution strategy" in loop_of(model)
    assert_close(*(m.evaluate(X, Y, verbose=0) for m in (model, sequential(keras))))
    assert not calls


@pytest.mark.integration(but=1)
@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.fit(X, Y[:9]),
        lambda m: m.fit(X, Y, validation_split=0.001),
        lambda m: m.fit(X[..., :2], Y),
        lambda m: m.fit(tf.data.Dataset.from_tensors(X), Y),
        lambda m: m.evaluate(X, Y, unknown=1),
        lambda m: m.predict([[1, 2]]),
    ],
)
def test_bad_input_gets_keras_s_error(call):
    def outcome(m):
        try:
            return type(call(sequential(m)))
        except Exception as error:
            return type(error), str(error)[:25]

    assert outcome(keras_rnn) == outcome(keras)


@pytest.mark.release(but=1)
@pytest.mark.integration
@pytest.mark.parametrize("name", OPTIMIZERS.split())
def test_the_compiled_update_of_an_embedding_is_keras_s(name, monkeypatch):
    """The batches have several lengths, and their tokens repeat."""
    monkeypatch.setattr("keras_rnn.loop.updates._FEWEST_WEIGHTS", 1)
    random = np.random.default_rng(0)
    batches = [(random.integers(0, 9, (4, length)), Y[:4]) for length in (3, 5, 2, 5)]

    def variables(m):
        body = [layers.Embedding(12, 3), layers.GlobalAveragePooling1D(), layers.Dense(1)]
        model = randomize(m.Sequential([keras.Input((None,), dtype="int32"), *body]))
        rate = keras.optimizers.schedules.ExponentialDecay(0.05, 2, 0.5)
        model.compile(getattr(keras.optimizers, name)(rate), "mse")
        model.fit((batch for batch in batches), steps_per_epoch=4, shuffle=False, verbose=0)
        return model.weights, model.optimizer.variables

    assert_close(variables(keras_rnn), variables(keras), floor=1e-3)


def test_predict_does_not_end_an_epoch_before_it_reads_the_data():
    class Rotating(keras.utils.PyDataset):
        rows = np.arange(4, dtype="float32")[:, None]

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return self.rows[2 * index : 2 * index + 2]

        def on_epoch_end(self):
            self.rows = np.roll(self.rows, 1)

    model = keras_rnn.Sequential([keras.Input((1,)), keras.layers.Identity()])
    assert model.predict(Rotating(), verbose=0).ravel().tolist() == [0, 1, 2, 3]
