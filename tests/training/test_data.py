"""The kinds of data that `model.fit` takes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from support import assert_close, logged_scalars, normal, randomize

import keras_rnn
from keras_rnn import Monitor, Trainer

X, Y = normal(8, 5, 3), normal(8, 2, seed=2)
BATCHES = [(X[:4], Y[:4]), (X[4:], Y[4:])]


class Batches(keras.utils.PyDataset):
    def __init__(self, num_batches=2):
        super().__init__()
        self._num_batches, self.events = num_batches, []

    @property
    def num_batches(self):
        return self._num_batches

    def __getitem__(self, index):
        return BATCHES[index % 2]

    def on_epoch_begin(self):
        self.events.append("begin")

    def on_epoch_end(self):
        self.events.append("end")


def loader():
    rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    return torch.utils.data.DataLoader(rows, batch_size=4)


def make_model():
    return randomize(keras.Sequential([keras.Input((5, 3)), keras_rnn.GRU(2, name="gru")]))


@pytest.mark.parametrize(
    "make_data", [Batches, pytest.param(loader, marks=pytest.mark.integration)]
)
def test_the_trainer_matches_keras(make_data, capsys):
    ours, theirs, data = make_model(), make_model(), make_data()
    result = Trainer(ours, "sgd", "mse").fit(data, epochs=2, validation_data=make_data())
    theirs.compile("sgd", "mse")
    theirs.fit(X, Y, batch_size=4, epochs=2, shuffle=False, verbose=0)
    assert_close(ours.get_weights(), theirs.get_weights())
    assert_close(result.history["val_loss"][-1], np.mean((theirs(X) - Y) ** 2))
    assert "step 4/4" in capsys.readouterr().err
    if make_data is Batches:
        assert data.events == ["begin", "end"] * 2


def test_a_pydataset_without_end_needs_steps():
    trainer = Trainer(make_model(), "sgd", "mse")
    with pytest.raises(ValueError, match="`steps` is needed"):
        trainer.fit(Batches(None))
    with pytest.raises(ValueError, match="validation_data has no end"):
        trainer.fit(BATCHES, validation_data=Batches(None))


def test_a_step_takes_pytorchs_tensors():
    model = make_model()
    expected = np.mean((model(X) - Y) ** 2)
    assert_close(Trainer(model, "sgd", "mse").step(torch.tensor(X), torch.tensor(Y)).loss, expected)


PROBES = {
    "PyDataset": Batches,
    "endless PyDataset": lambda: Batches(None),
    "DataLoader": loader,
    "generator": lambda: (batch for batch in BATCHES),
    "list of batches": lambda: BATCHES,
    "tf.data": lambda: tf.data.Dataset.from_tensor_slices((X, Y, Y[:, 0])).batch(4),
    "PyTorch": lambda: torch.tensor(X[:4]),
    "lists": X[:4].tolist,
}


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    model = make_model()
    model.compile(keras.optimizers.SGD(0.0), "mse")

    def run(data):
        folder = tmp_path_factory.mktemp("logs")
        model.fit(X, Y, verbose=0, callbacks=[Monitor(folder, data=data)])
        return [*logged_scalars(folder)["gradient_through_time/gru/1_back"].values()]

    return run, run(X[:4])


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[pytest.mark.integration] * (k != "PyDataset")) for k in PROBES]
)
def test_monitor_probes_with_the_first_batch(kind, probe):
    run, expected = probe
    assert_close(run(PROBES[kind]()), expected)
