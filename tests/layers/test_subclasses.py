"""`accelerate` takes subclasses of the stock recurrent layers, and they keep their meaning."""

import copy
import pickle
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import (
    DATA,
    assert_close,
    normal,
    only_tensorflow,
    outputs_and_gradients,
    randomize,
    run_python,
)

import keras_rnn
from keras_rnn import accelerate, explain, to_stock

X = normal(3, 6, 2)
PADDED = X * (np.arange(6) < np.array([[6], [4], [2]]))[..., None].astype("float32")
register = keras.saving.register_keras_serializable("test_subclasses")


@register
class Library(layers.RNN):
    """Its constructor knows none of the arguments that our layers add."""

    def __init__(self, units, return_sequences=True, name=None):
        super().__init__(layers.GRUCell(units), return_sequences, name=name)

    def get_config(self):
        return {"units": self.cell.units, "name": self.name}

    @classmethod
    def from_config(cls, config):
        return cls(**config)


@register
class Everything(layers.LSTM):
    def build(self, sequences_shape, initial_state_shape=None):
        super().build(sequences_shape)
        self.start = self.add_weight(shape=(1, self.units), initializer="random_normal")

    def get_initial_state(self, inputs=None, batch_size=None):
        h, c = super().get_initial_state(batch_size)
        return [h + self.start, c]

    def inner_loop(self, sequences, initial_state, mask, training=False):
        return super().inner_loop(sequences * 3, initial_state, mask, training)

    def call(self, sequences, initial_state=None, mask=None, training=False):
        return 2 * super().call(sequences, initial_state, mask, training)


@register
class LearnedStart(layers.GRU):
    def get_initial_state(self, inputs=None, batch_size=None):
        return ops.ones((batch_size, self.units))


class Unregistered(layers.SimpleRNN):
    pass


class IgnoresMask(layers.GRU):
    def call(self, sequences, initial_state=None, mask=None, training=False):
        return super().call(sequences)


MAKERS = {
    "Library": lambda: Library(4),
    "Everything": lambda: Everything(4, return_sequences=True, dropout=0.3, seed=1),
    "LearnedStart": lambda: LearnedStart(4, return_sequences=True, go_backwards=True),
    "Unregistered": lambda: Unregistered(4, return_sequences=True),
    "Bidirectional": lambda: layers.Bidirectional(Everything(2, return_sequences=True)),
}
each_subclass = pytest.mark.parametrize("name", MAKERS)


def model_of(*inner):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((None, 2)), *inner, layers.Dense(1)])


def is_fused(model):
    lines = [line for line in explain(model).splitlines() if "): " in line]
    return lines and all("): fused" in line for line in lines)


@pytest.mark.integration(but=2)
@each_subclass
def test_a_subclass_runs_on_the_kernel_with_the_same_results(name, fused_calls):
    stock = model_of(layers.Masking(), MAKERS[name]())
    fast = accelerate(stock, fix_masks=False)
    assert isinstance(fast.layers[1], type(stock.layers[1]))
    assert is_fused(fast)
    assert not is_fused(stock)
    results = [outputs_and_gradients(each, PADDED, training=True) for each in (fast, stock)]
    assert_close(*results)
    assert fused_calls


@pytest.mark.release(but=4)
@each_subclass
@pytest.mark.parametrize("load", [keras.models.load_model, keras_rnn.load_model])
@pytest.mark.parametrize("suffix", [".keras", pytest.param(".h5", marks=pytest.mark.release)])
def test_a_saved_subclass_stays_fast(name, load, suffix, tmp_path):
    stock = model_of(MAKERS[name]())
    accelerate(stock).save(path := tmp_path / f"model{suffix}")
    loaded = load(path, custom_objects={"Unregistered": Unregistered})
    assert isinstance(loaded.layers[0], type(stock.layers[0]))
    assert is_fused(loaded)
    assert_close(loaded(X), stock(X))


def test_a_subclass_without_a_config_of_its_own_is_copied():
    class Thin(layers.RNN):
        def __init__(self, units, **kwargs):
            super().__init__(layers.GRUCell(units), **kwargs)

    stock = model_of(Thin(4, return_sequences=True, name="thin"))
    fast = accelerate(stock)
    assert "thin (Thin): fused" in explain(fast)
    assert_close(fast(X), stock(X))
    assert type(to_stock(fast).get_layer("thin")) is Thin


def stored_model():
    """`tests/data/model_0.3_subclass.keras` holds this, as `accelerate` fixed its masks."""
    frames = layers.Reshape((-1, 4, 1)), layers.ConvLSTM1D(2, 2), layers.Flatten()
    return randomize(
        model_of(layers.Masking(), Library(4), Everything(4, return_sequences=True), *frames)
    )


def test_a_stored_file_opens():
    loaded = keras.models.load_model(DATA / "model_0.3_subclass.keras")
    assert isinstance(loaded.layers[1], Library)
    assert all(isinstance(loaded.layers[i], keras_rnn.RNN) for i in (1, 2, 4))
    assert_close(loaded(X), stored_model()(X))


def test_a_missing_class_is_named(tmp_path):
    accelerate(model_of(Unregistered(2))).save(path := tmp_path / "model.keras")
    with pytest.raises(TypeError, match=r"class 'Unregistered'\. Import"):
        keras.models.load_model(path)
    with pytest.raises(ValueError, match=r"class 'Unregistered'\. Import"):
        keras_rnn.load_model(path)


@pytest.mark.parametrize("fix_masks", [False, True])
@pytest.mark.parametrize("load", [keras.models.load_model, keras_rnn.load_model])
def test_a_file_records_the_masks(fix_masks, load, tmp_path):
    stock = model_of(layers.Masking(), Library(4), Unregistered(3))
    fast = accelerate(stock, fix_masks=fix_masks)
    assert_close(fast(PADDED)[2], fast(X[2:, :2])[0] if fix_masks else stock(PADDED)[2])
    fast.save(path := tmp_path / "model.keras")
    assert_close(load(path, custom_objects={"Unregistered": Unregistered})(PADDED), fast(PADDED))


def test_a_call_that_leaves_the_mask_out_goes_without():
    stock = model_of(layers.Masking(), IgnoresMask(3))
    assert_close(accelerate(stock, fix_masks=True)(PADDED), stock(PADDED))


def test_a_call_that_takes_a_list_gets_it():
    class Conditioned(layers.GRU):
        def build(self, shapes):
            super().build(shapes[0])

        def call(self, inputs):
            return super().call(inputs[0] + inputs[1][:, None])

    layer, inputs = Conditioned(2), [X, normal(3, 2)]
    layer.input_spec = None
    expected = layer(inputs)
    assert is_fused(accelerate(layer, in_place=True))
    assert_close(layer(inputs), expected)


@pytest.mark.integration(but=3)
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), accelerate]
)
@pytest.mark.parametrize("is_model", [False, True])
def test_copies_stay_fast(duplicate, is_model):
    stock = model_of(Library(4)) if is_model else model_of(Everything(3)).layers[0]
    again = duplicate(accelerate(stock))
    assert is_fused(again)
    assert_close(again(X), stock(X))


def test_to_stock_gives_the_users_class_back(tmp_path):
    stock = model_of(layers.Masking(), Library(4), Everything(3))
    fast = accelerate(stock, fix_masks=True)
    plain = to_stock(fast)
    assert {Library, Everything} <= set(map(type, plain.layers))
    assert "keras_rnn" not in plain.to_json()
    plain.save(path := tmp_path / "model.keras")
    assert_close(keras.models.load_model(path)(PADDED), fast(PADDED))


@pytest.mark.release
@only_tensorflow
def test_files_and_pickles_open_in_a_fresh_process(tmp_path):
    fast = accelerate(model_of(Library(4)))
    fast.save(tmp_path / "model.keras")
    (tmp_path / "layer.pickle").write_bytes(pickle.dumps(fast.layers[0]))
    program = """
        import pathlib, pickle, sys
        sys.path += sys.argv[2:]
        layer = pickle.loads(pathlib.Path(sys.argv[1], "layer.pickle").read_bytes())
        import keras, keras_rnn, test_subclasses as tests
        path = sys.argv[1] + "/model.keras"
        models = keras.models.load_model(path), keras_rnn.load_model(path)
        assert all(map(tests.is_fused, (layer, *models)))
        print(*(float(keras.ops.sum(model(tests.X))) for model in models))
    """
    here = Path(__file__).parent
    sums = list(map(float, run_python(program, tmp_path, here, here.parent).split()))
    assert_close(np.array(sums), np.full(2, float(ops.sum(fast(X)))))


def test_a_subclass_streams_and_freezes():
    stock = model_of(Library(4))
    fast = accelerate(stock)
    stream = keras_rnn.streaming(fast)
    states = [np.zeros((3, 4), "float32")]
    for t in range(X.shape[1]):
        y, *states = stream([X[:, t], *states])
    assert_close(y, stock(X)[:, -1])
    if keras.backend.backend() == "tensorflow":
        assert_close(keras_rnn.freeze(fast)(X), stock(X))


class OwnLoop(layers.RNN):
    def call(self, sequences, initial_state=None):
        return self.cell.call(sequences[:, 0], self.get_initial_state(ops.shape(sequences)[0]))[0]


class OwnOptions(layers.RNN):
    _options = ("mine",)


class OwnCell(layers.GRUCell):
    def call(self, inputs, states, training=False):
        return super().call(2 * inputs, states, training)


class SwapsItsCell(layers.GRU):
    def __init__(self, units, **kwargs):
        super().__init__(units, **kwargs)
        self.cell = OwnCell(units)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: OwnLoop(layers.GRUCell(3)), "its own `call` does not call `super().call`"),
        (lambda: OwnOptions(layers.GRUCell(3)), "the name of its attribute `_options`"),
        (lambda: SwapsItsCell(3), "a custom cell, which belongs in an RNN"),
    ],
)
def test_explain_says_why_a_subclass_is_left_alone(make, reason):
    cls = type(layer := make())
    model = model_of(layer)
    expected = model(X)
    accelerate(model, in_place=True)
    assert type(layer) is cls
    assert f"{reason}, so accelerate leaves it alone" in explain(model)
    assert_close(model(X), expected)
