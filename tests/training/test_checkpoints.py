import contextlib
import json
import shutil
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import DATA, IS_OLD_KERAS, assert_close, logged_scalars, normal, randomize
from system import IS_WINDOWS, files_of_at_most, in_use, needs_limits

import keras_rnn
from keras_rnn import Trainer
from keras_rnn.checkpoints import Checkpoint

X, Y = normal(12, 9, 3), normal(12, 9, 4, seed=2)


def make_trainer(seed=0, units=4, stateful=False, **options):
    keras.utils.set_random_seed(seed)
    layers = [
        keras.Input((None, 3), 4 if stateful else None),
        keras.layers.BatchNormalization(),
        keras_rnn.GRU(units, return_sequences=True, recurrent_dropout=0.2, stateful=stateful),
        keras.layers.Dropout(0.2),
    ]
    rate = keras.optimizers.schedules.CosineDecay(0.01, 30)
    model = randomize(keras.Sequential(layers), seed)
    model.layers[0].moving_variance.assign(np.ones(3))
    return Trainer(model, keras.optimizers.Adam(rate), "mse", **options)


def shuffled_dataset(seed=5):
    tf.random.set_seed(0)
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(12, seed=seed).batch(4)


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A job in the background inherits a handler that ignores it."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def at_reports(function):
    return [keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: function(epoch))]


def interrupting(at_step, number=signal.SIGINT):
    """Returns the callbacks for a run that reports every second step."""
    return at_reports(lambda epoch: 2 * epoch + 2 == at_step and signal.raise_signal(number))


@pytest.mark.parametrize(
    ("data", "stateful", "truncate", "stop"),
    [
        (lambda: (X, Y), False, 2, 22),
        (shuffled_dataset, False, None, 8),
        (lambda: (X, Y), True, None, 4),
    ],
    ids=["arrays cut in time", "tf.data", "stateful"],
)
@pytest.mark.integration
@pytest.mark.release(but=1)
def test_ctrl_c_saves_and_the_run_resumes_bit_for_bit(data, stateful, truncate, stop, tmp_path):
    options = {"epochs": 4, "batch_size": 4, "truncate": truncate, "report_every": 2}
    options |= {"validation_data": (X[:4], Y[:4]), "verbose": False, "restore_best": True}
    whole = make_trainer(stateful=stateful)
    expected = whole.fit(data(), **options)

    options["checkpoint_dir"] = tmp_path
    with pytest.raises(KeyboardInterrupt, match=f"Saved step {stop} .* resume=True"):
        make_trainer(stateful=stateful).fit(data(), callbacks=interrupting(stop), **options)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    resumed = make_trainer(seed=1, stateful=stateful)
    if IS_OLD_KERAS:  # It shuffles arrays by TensorFlow's seed, which no checkpoint holds.
        tf.random.set_seed(0)
    result = resumed.fit(data(), resume=True, **options)

    for group in (lambda t: t.model.variables, lambda t: t.optimizer.variables):
        assert_close(group(resumed), group(whole), tolerance=0)
    assert_close(result.history, expected.history, tolerance=1e-12)
    assert result.best_step == expected.best_step


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder, trainer = tmp_path_factory.mktemp("run"), make_trainer()
    options = {"checkpoint_dir": folder, "validation_data": (X, -Y), "verbose": False}
    return folder, trainer, trainer.fit(shuffled_dataset(), steps=8, report_every=1, **options)


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "moved")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.integration
def test_the_best_checkpoint(finished, folder):
    result, trainer = finished[2], make_trainer(seed=1)
    trainer.load_checkpoint(folder / "best.npz")
    assert int(trainer.optimizer.iterations) == result.best_step
    assert_close(np.mean((trainer.model(X) + Y) ** 2), min(result.history["val_loss"]))


def test_nothing_is_overwritten_unasked(folder):
    before = contents(folder)
    with pytest.raises(FileExistsError, match=r"resume=True.*overwrite=True"):
        make_trainer().fit((X, Y), checkpoint_dir=folder)
    assert contents(folder) == before
    (folder / "last.npz").chmod(0o640)
    make_trainer().fit((X, Y), checkpoint_dir=folder, overwrite=True, verbose=False)
    assert contents(folder).keys() == {"last.npz"}
    assert IS_WINDOWS or (folder / "last.npz").stat().st_mode & 0o777 == 0o640


@needs_limits
@pytest.mark.integration
def test_a_full_disk_loses_no_checkpoint(folder):
    before, limits = contents(folder), contextlib.ExitStack()
    trainer = make_trainer()
    trainer.step(X, Y)  # the first trace writes files of its own

    def fill_the_disk(_):
        limits.enter_context(files_of_at_most(2000))

    options = {"steps": 9, "resume": True, "verbose": False, "callbacks": at_reports(fill_the_disk)}
    with limits, pytest.raises(OSError, match=r"last\.npz"):
        trainer.fit(shuffled_dataset(), checkpoint_dir=folder, **options)
    assert contents(folder) == before


@pytest.mark.integration
@pytest.mark.parametrize("name", ["best.npz", "last.npz"])
def test_a_run_goes_on_while_a_checkpoint_is_open_and_loses_nothing(name, tmp_path):
    options = {"checkpoint_dir": tmp_path, "resume": True, "report_every": 1, "verbose": False}
    trainer = make_trainer()
    trainer.fit((X, Y), steps=1, **options, validation_data=(X, Y))
    options |= {"validation_data": (X, Y), "steps": 3, "restore_best": True}
    before = contents(tmp_path)
    with in_use(tmp_path / name), pytest.warns(UserWarning, match=f"{name}: Another program"):
        assert trainer.fit((X, Y), **options).best_step == 3
    assert contents(tmp_path)[name] == before[name]

    reports, expected = [], trainer.model.get_weights()
    trainer.model.set_weights([0 * array for array in expected])
    assert trainer.fit((X, Y), callbacks=at_reports(reports.append), **options).best_step == 3
    assert (reports, contents(tmp_path).keys()) == ([], {"best.npz", "last.npz"})
    assert_close(trainer.model.get_weights(), expected, 0)


def test_other_data_is_refused_unless_it_is_allowed(folder):
    before, options = contents(folder), {"steps": 9, "checkpoint_dir": folder, "resume": True}
    with pytest.raises(ValueError, match=r"does not repeat.*allow_other_data=True"):
        make_trainer().fit(shuffled_dataset(seed=6), **options)
    assert contents(folder) == before
    result = make_trainer().fit(shuffled_dataset(seed=6), allow_other_data=True, **options)
    assert result.history["step"][-2:] == [8, 9]


def test_another_model_is_refused_and_left_alone(folder):
    trainer = make_trainer(units=5)
    before = trainer.model.get_weights()
    with pytest.raises(ValueError, match=r"another model: here, .*kernel has shape \(3, 15\)"):
        trainer.load_checkpoint(folder / "last.npz")
    assert_close(trainer.model.get_weights(), before, tolerance=0)


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "newer"])
def test_a_damaged_checkpoint(folder, damage):
    path = folder / "last.npz"
    content = bytearray(path.read_bytes())
    content[200] ^= 1
    path.write_bytes({"empty": b"", "cut": content[:3000]}.get(damage, content))
    if damage == "newer":
        np.savez(path, description='{"format_version": 99}')
    with pytest.raises(ValueError, match="Upgrade" if damage == "newer" else "is damaged"):
        make_trainer().load_checkpoint(path)


@pytest.mark.integration
def test_no_flipped_bit_or_cut_changes_a_checkpoint_unseen(tmp_path):
    original, path = DATA / "checkpoint_format_1.npz", tmp_path / "last.npz"
    with np.load(original) as file:
        expected = {name: file[name] for name in file}
    assert "state/0" in expected  # which a run can do without, so that its loss would not show
    whole, random, refused = original.read_bytes(), np.random.default_rng(0), 0
    directory = whole.index(b"PK\x01\x02")  # has no checksum, so every byte of it is tried
    places = [*range(0, directory, 29), *range(directory, len(whole))]
    flips = [(place, bytes([whole[place] ^ 1 << random.integers(8)])) for place in places]
    damaged = [whole[:place] + byte + whole[place + 1 :] for place, byte in flips]
    for content in damaged + [whole[:size] for size in places[::5]]:
        path.write_bytes(content)
        try:
            read = Checkpoint.read(path)
        except ValueError as error:
            refused += "is damaged" in str(error)
            continue
        assert len(content) == len(whole)
        assert read.description == json.loads(str(expected["description"]))
        arrays = [*read.model, *read.optimizer, *read.state]
        assert [a.tobytes() for a in arrays] == [a.tobytes() for a in [*expected.values()][1:]]
    assert refused > len(damaged) / 2


def spoil(path, how):
    content = bytearray(path.read_bytes())
    content[len(content) // 3 : len(content) // 3 + 200] = bytes(200)
    path.unlink()
    if how == "damaged":
        path.write_bytes(content)


@pytest.mark.release(but=4)
@pytest.mark.parametrize(
    ("last", "best", "advice"),
    [
        ("damaged", None, "copy best.npz to last.npz"),
        ("missing", None, "copy best.npz to last.npz"),
        ("damaged", "damaged", "remove the checkpoints"),
        ("damaged", "missing", "remove the checkpoints"),
        ("missing", "damaged", "remove the checkpoints"),
        (None, "damaged", "without restore_best"),
        (None, "missing", "without restore_best"),
        (None, "older", "without restore_best"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*The run goes on")
@pytest.mark.integration
def test_the_advice_for_a_spoiled_folder_works(last, best, advice, finished, folder):
    def resume(**options):
        options |= {"validation_data": (X, -Y), "steps": 8, "report_every": 1, "verbose": False}
        trainer.fit(shuffled_dataset(), checkpoint_dir=folder, resume=True, **options)

    for name, how in {"last.npz": last, "best.npz": best}.items():
        if how == "older":
            shutil.copy(DATA / "checkpoint_format_1.npz", folder / name)
        elif how:
            spoil(folder / name, how)
    before, trainer = contents(folder), make_trainer()
    with pytest.raises((ValueError, OSError), match=advice):
        resume(restore_best=True)
    assert contents(folder) == before

    if advice.startswith("copy"):
        shutil.copy(folder / "best.npz", folder / "last.npz")
    elif advice.startswith("remove"):
        for name in before:
            (folder / name).unlink()
    resume()
    assert_close(trainer.model.get_weights(), finished[1].model.get_weights(), tolerance=0)


@pytest.mark.integration
def test_a_damaged_best_checkpoint_is_told_of_even_if_not_needed(folder):
    spoil(folder / "best.npz", "damaged")
    with pytest.warns(UserWarning, match=r"best\.npz is damaged"):
        make_trainer().fit(shuffled_dataset(), steps=8, checkpoint_dir=folder, resume=True)


@pytest.mark.integration
def test_a_second_run_is_refused_before_it_touches_anything(tmp_path):
    refused = []

    def start_another(_):
        (tmp_path / ".partial-1.last.npz").write_bytes(b"being written")
        before = contents(tmp_path)
        for flag in ("resume", "overwrite"):
            with pytest.raises(BlockingIOError, match="Another run") as caught:
                make_trainer(log_dir=tmp_path).fit((X, Y), checkpoint_dir=tmp_path, **{flag: True})
            refused.append(caught.value.filename)
        assert contents(tmp_path) == before

    first, options = make_trainer(), {"checkpoint_dir": tmp_path, "verbose": False}
    first.fit((X, Y), callbacks=at_reports(start_another), **options)
    assert refused == [str(tmp_path)] * 2
    assert first.fit((X, Y), epochs=2, resume=True, **options).history["step"] == [1, 2]
    assert contents(tmp_path).keys() == {"last.npz"}


@needs_limits
@pytest.mark.integration
def test_a_failed_event_file_is_named_and_costs_no_run(tmp_path):
    trainer, limits = make_trainer(log_dir=tmp_path), contextlib.ExitStack()

    def fill_the_disk(_):
        limits.enter_context(files_of_at_most(10))

    with limits, pytest.warns(UserWarning, match=f"Cannot write {tmp_path}/events"):
        result = trainer.fit((X, Y), epochs=2, callbacks=at_reports(fill_the_disk), verbose=False)
    assert result.history["step"] == [1, 2]


@pytest.mark.integration
@pytest.mark.parametrize("name", ["SIGTERM", *["SIGBREAK"] * IS_WINDOWS])
def test_a_signal_saves_and_tensorboard_shows_each_step_once(tmp_path, name):
    class Terminated(Exception):
        pass

    def terminate(*_):
        raise Terminated

    def fit(**options):
        options |= {"steps": 9, "report_every": 2, "checkpoint_dir": tmp_path, "resume": True}
        make_trainer(log_dir=tmp_path).fit((X, Y), verbose=False, **options)

    earlier = signal.signal(number := getattr(signal, name), terminate)
    try:
        with pytest.raises(Terminated):
            fit(callbacks=interrupting(4, number))
    finally:
        signal.signal(number, earlier)
    assert Checkpoint.read(tmp_path / "last.npz").description["tally"]["steps"] == 4
    fit()
    assert list(logged_scalars(tmp_path)["loss"]) == list(range(9))


@pytest.mark.integration
def test_a_checkpoint_of_format_1_resumes(tmp_path):
    shutil.copy(DATA / "checkpoint_format_1.npz", tmp_path / "last.npz")
    options = {"steps": 10, "batch_size": 4, "truncate": 2, "report_every": 7, "verbose": False}
    whole, resumed = make_trainer(), make_trainer(seed=1)
    history = whole.fit((X, Y), seed=0, **options).history  # which is how that run shuffled
    arguments = {"checkpoint_dir": tmp_path, "resume": True} | options
    resumed.fit((X, Y), **arguments | {"steps": 8})
    found = make_trainer(seed=2).fit((X, Y), **arguments).history  # from one of today's format
    assert_close(found["loss"][0], history["loss"][0])
    resumed.load_checkpoint(tmp_path / "last.npz")
    assert_close(resumed.model.get_weights(), whole.model.get_weights())
