"""A model that was saved in mid-training takes the steps that the old Keras would have taken."""

import json
import warnings

import h5py
import keras
import numpy as np
import pytest
from support import normal
from upgrade.archives import edit_weights, set_release

import keras_rnn

pytestmark = pytest.mark.integration
X, Y = 2 * normal(4, 3, 2), normal(4, 1, seed=1)
# The second batch leaves out rows of the embedding that the first has set in motion.
BATCHES = [(np.array([[0, 1, 2]] * 4), Y), (np.array([[3, 4, 3]] * 4), -Y)]
OPTIMIZERS = {
    "Adam": {"clipnorm": 0.05},
    "Adam amsgrad": {"amsgrad": True, "use_ema": True, "ema_overwrite_frequency": 4},
    "AdamW": {"weight_decay": 0.1},
    "Adadelta": {},
    "Adafactor": {},
    "Adagrad": {},
    "Adamax": {},
    "Ftrl": {},
    "Lion": {},
    "Nadam": {},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "SGD": {"momentum": 0.9, "global_clipnorm": 0.1},
    "SGD plain": {"use_ema": True, "ema_overwrite_frequency": 4},
    "legacy.Adadelta": {},
    "legacy.Adagrad": {"initial_accumulator_value": 0.0, "epsilon": 1e-3},
    "legacy.Adam": {"decay": 0.5, "amsgrad": True},
    "legacy.Adamax": {},
    "legacy.Ftrl": {},
    "legacy.Nadam": {},
    "legacy.RMSprop": {},
    "legacy.RMSprop centered": {"centered": True},
    "legacy.RMSprop momentum": {"momentum": 0.5},
    "legacy.SGD": {"momentum": 0.9, "nesterov": True},
}
BY_DEFAULT = {("Adam", ".keras"), ("legacy.RMSprop", ".h5"), ("legacy.Nadam", ".tf")}


def optimizer_of(old, name):
    family, _, kind = name.split()[0].rpartition(".")
    cls = getattr(old.optimizers.legacy if family else old.optimizers, kind)
    return cls(0.05, **OPTIMIZERS[name])


def small(k, gates="sigmoid", **arguments):
    k.utils.set_random_seed(0)
    layers = [k.layers.GRU(2, recurrent_activation=gates, **arguments), k.layers.Dense(1)]
    return k.Sequential([k.Input((3, 2)), *layers])


def trained(model, optimizer, batches=((X, Y),) * 2, **arguments):
    model.compile(optimizer, **{"loss": "mse", "run_eagerly": True} | arguments)
    for x, y in batches:
        model.train_on_batch(x, y)
    return model


def assert_trains_alike(model, original, batches=((X, Y),) * 2):
    model.run_eagerly, probe = True, batches[0][0]
    before = np.asarray(original(probe))
    for x, y in batches:
        for one in (model, original):
            one.train_on_batch(x, y)
    assert int(model.optimizer.iterations) == int(original.optimizer.iterations)
    moved = np.abs(original(probe) - before).max()
    np.testing.assert_allclose(model(probe), original(probe), rtol=0, atol=2e-3 * moved + 2e-7)


def assert_runs_uncompiled(path, original, reason):
    with pytest.warns(UserWarning, match=f"not compiled.*{reason}"):
        model = keras_rnn.load_model(path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        quiet = keras_rnn.load_model(path, compile=False)
    for one in (model, quiet):
        assert not one.compiled
        np.testing.assert_allclose(one(X), original(X), atol=1e-6)


@pytest.mark.release(but=1)
@pytest.mark.parametrize(
    ("name", "suffix"),
    [
        pytest.param(
            name, suffix, marks=[] if (name, suffix) in BY_DEFAULT else [pytest.mark.release]
        )
        for name in OPTIMIZERS
        for suffix in (".h5", ".keras", ".tf")
        if not (suffix == ".keras" and "legacy" in name)
    ],
)
def test_each_optimizer_with_the_old_hard_sigmoid(old, saved, tmp_path, name, suffix):
    old.utils.set_random_seed(0)
    lstm = old.layers.LSTM(2, recurrent_activation="hard_sigmoid")
    layers = [old.layers.Embedding(5, 2, "normal"), lstm, old.layers.Dense(1)]
    original = old.Sequential([old.Input((3,)), *layers])
    # In a graph, as by default, tf-keras's Nadam takes other steps than eagerly.
    trained(original, optimizer_of(old, name), BATCHES * 2, run_eagerly=name != "Nadam")
    model = keras_rnn.load_model(saved(original, suffix))
    assert model.layers[1].recurrent_activation is keras.activations.hard_sigmoid
    assert type(model.optimizer).__name__ == type(original.optimizer).__name__
    model.save(tmp_path / "new.keras")
    assert_trains_alike(keras_rnn.load_model(tmp_path / "new.keras"), original, BATCHES * 2)


@pytest.mark.release
@pytest.mark.parametrize("name", ["legacy.Nadam", "Adam"])
def test_in_a_graph_and_in_the_trainer(old, saved, name):
    path = saved(original := trained(small(old, "hard_sigmoid"), optimizer_of(old, name)))
    fitted, stepped = keras_rnn.load_model(path), keras_rnn.load_model(path)
    trainer = keras_rnn.Trainer(stepped)
    for _ in range(2):
        original.train_on_batch(X, Y)
        fitted.train_on_batch(X, Y)
        trainer.step(X, Y)
    for model in (fitted, stepped):
        np.testing.assert_allclose(model(X), original(X), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "suffix"),
    [
        ("Adam", ".keras"),
        *(
            pytest.param(name, suffix, marks=pytest.mark.release)
            for name in ("Adam", "legacy.Adam")
            for suffix in (".h5", ".tf")
        ),
    ],
)
def test_weights_of_equal_shapes_keep_their_own_moments(old, saved, name, suffix):
    old.utils.set_random_seed(0)
    layers, x = old.layers, old.Input((3, 2))
    inner = old.Sequential([layers.Dense(2, trainable=False), layers.Dense(2), layers.Dense(2)])
    left, right = inner(layers.Dense(2)(x)), layers.Dense(2)(x)
    y = layers.MultiHeadAttention(1, 2)(left, layers.LayerNormalization()(right * 3))
    y = layers.Bidirectional(layers.SimpleRNN(2))(y)
    original = trained(old.Model(x, layers.Dense(1)(y)), optimizer_of(old, name))
    model = keras_rnn.load_model(saved(original, suffix))
    assert type(model.optimizer) is keras.optimizers.Adam
    assert_trains_alike(model, original)


def as_standalone(path, release, arrays, **config):
    """Gives the file the optimizer's state as Keras wrote it outside TensorFlow."""
    set_release(path, release)
    with h5py.File(path, "r+") as file:
        training = json.loads(file.attrs["training_config"])
        training["optimizer_config"]["config"] = {"lr": 0.05} | config
        file.attrs["training_config"] = json.dumps(training)
        del file["optimizer_weights"]
        names = [f"training/Variable_{n}:0" for n in range(len(arrays))]
        file.create_group("optimizer_weights").update(zip(names, arrays, strict=True))
        file["optimizer_weights"].attrs["weight_names"] = names


@pytest.mark.parametrize("release", ["2.0.4", "2.2.4"])
def test_adam_outside_tensorflow(old, saved, release):
    original = trained(small(old), adam := old.optimizers.legacy.Adam(0.05))
    weights = original.trainable_weights
    if release == "2.0.4":
        weights = sorted(weights, key=lambda one: one.name)
    arrays = [np.float32(2), *(adam.get_slot(one, slot) for slot in "mv" for one in weights)]
    arrays += [np.zeros(1)] * len(weights) * (release == "2.2.4")
    as_standalone(path := saved(original), release, arrays)
    assert_trains_alike(keras_rnn.load_model(path), original)


def test_outside_tensorflow_an_embeddings_gradient_was_summed_before_clipping(old, saved):
    original = old.Sequential([old.Input((3,)), old.layers.Embedding(2, 1)])
    original.compile(old.optimizers.legacy.SGD(), "mse")
    with h5py.File(path := saved(original), "r+") as file:
        file.require_group("optimizer_weights")
    as_standalone(path, "2.2.4", [np.int64(0)], clipnorm=0.1)
    (model := keras_rnn.load_model(path)).train_on_batch(np.zeros((4, 3)), np.ones((4, 3, 1)))
    assert (model.get_weights()[0] - original.get_weights()[0])[0, 0] == pytest.approx(0.005, 1e-3)


def test_rmsprop_outside_tensorflow_has_no_count_of_steps(old, saved):
    original = trained(small(old), rmsprop := old.optimizers.legacy.RMSprop(0.05))
    as_standalone(path := saved(original), "2.1.4", arrays := rmsprop.get_weights()[1:], decay=0.1)
    assert_runs_uncompiled(path, original, "count of steps")
    as_standalone(path, "2.1.4", arrays, decay=0.0)
    rmsprop.iterations.assign(0)
    assert_trains_alike(keras_rnn.load_model(path), original)


def test_keras_1_has_moments_for_each_gate(tmp_path):
    shapes = {"W": (2, 2), "U": (2, 2), "b": (2,)}
    names = [f"lstm_1_{role}_{gate}:0" for gate in "icfo" for role in shapes]
    arrays = {name: normal(*shapes[name[7]], seed=n) for n, name in enumerate(names)}
    layer = {"name": "lstm_1", "output_dim": 2, "batch_input_shape": [None, 3, 2]}
    config = {"class_name": "Sequential", "config": [{"class_name": "LSTM", "config": layer}]}
    sgd = {"class_name": "SGD", "config": {"lr": 0.1, "momentum": 0.9}}
    with h5py.File(path := tmp_path / "old.h5", "w") as file:
        file.attrs.update(keras_version="1.2.2", model_config=json.dumps(config))
        file.attrs["training_config"] = json.dumps({"loss": "mse", "optimizer_config": sgd})
        file.create_group("model_weights").attrs["layer_names"] = ["lstm_1"]
        state = [np.float32(7), *(arrays[name] / 8 for name in sorted(names))]
        moments = {f"Variable_{n}:0": array for n, array in enumerate(state)}
        for group, own in (("model_weights/lstm_1", arrays), ("optimizer_weights", moments)):
            file.create_group(group).update(own)
            file[group].attrs["weight_names"] = list(own)
    model = keras_rnn.load_model(path)
    assert int(model.optimizer.iterations) == 7
    for momentum, weight in zip(model.optimizer.momentums, model.get_weights(), strict=True):
        np.testing.assert_allclose(momentum, weight / 8)


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_cudnn_layers(old, saved, kind):
    """They run on no CPU, so the gradient reaches them through tf-keras's own conversion."""
    import tensorflow as tf
    from tf_keras.src.layers.rnn import cudnn_gru, cudnn_lstm
    from tf_keras.src.saving.legacy.hdf5_format import preprocess_weights_for_loading

    cls = {"GRU": cudnn_gru.CuDNNGRU, "LSTM": cudnn_lstm.CuDNNLSTM}[kind]
    original, plain = (
        old.Sequential([old.Input((3, 2)), one(2)]) for one in (cls, getattr(old.layers, kind))
    )
    original.compile(adam := old.optimizers.legacy.Adam(0.05), "mse")
    y = np.tile(Y, 2)

    def converted(arrays):
        return preprocess_weights_for_loading(plain.layers[0], list(arrays))

    def step():
        plain.set_weights(converted(original.get_weights()))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((plain(X) - y) ** 2)
        gradients = tape.gradient(loss, plain.weights)
        # The conversion is linear, so its transpose comes from converting each unit vector.
        for n, (weight, gradient) in enumerate(zip(original.weights, gradients, strict=True)):
            zeros = [np.zeros(one.shape) for one in original.weights]
            units = np.eye(np.prod(weight.shape)).reshape(-1, *weight.shape)
            images = [converted([*zeros[:n], unit, *zeros[n + 1 :]])[n] for unit in units]
            gradients[n] = tf.reshape([tf.reduce_sum(gradient * i) for i in images], weight.shape)
        adam.apply_gradients(zip(gradients, original.weights, strict=True))

    step()
    model = keras_rnn.load_model(saved(original))
    model.run_eagerly = True
    for _ in range(2):
        step()
        model.train_on_batch(X, y)
    for ours, theirs in zip(model.get_weights(), converted(original.get_weights()), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.release
@pytest.mark.parametrize("suffix", [".h5", ".keras", ".tf"])
def test_an_optimizer_that_scaled_the_loss(old, saved, suffix):
    optimizer = old.mixed_precision.LossScaleOptimizer(old.optimizers.Adam(0.05))
    original = trained(small(old), optimizer)
    assert_trains_alike(keras_rnn.load_model(saved(original, suffix)), original)


@pytest.mark.release
@pytest.mark.parametrize("suffix", [".h5", ".keras"])
@pytest.mark.parametrize("release", [2, 3])
def test_mixed_precision_goes_on_scaling_the_loss(old, saved, release, suffix):
    k = old if release == 2 else keras
    k.mixed_precision.set_global_policy("mixed_float16")
    try:
        original = trained(small(k), "adam", [(X / 100, Y / 100)] * 2)
    finally:
        k.mixed_precision.set_global_policy("float32")
    optimizer = keras_rnn.load_model(saved(original, suffix)).optimizer
    assert int(optimizer.inner_optimizer.iterations) == int(original.optimizer.iterations) == 2


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
def test_keras_3(saved, suffix):
    original = trained(small(keras), keras.optimizers.Nadam(0.05))
    path = saved(original, suffix)
    if suffix == ".keras":  # Keras 3.0 listed the product before the moments

        def reorder(file):
            count = len(state := file["optimizer/vars"])
            state.move(str(count - 1), "product")
            for n in range(count - 2, 1, -1):
                state.move(str(n), str(n + 1))
            state.move("product", "2")

        edit_weights(path, reorder)
    assert_trains_alike(keras_rnn.load_model(path), original)


def last_moment(file):
    if "optimizer" in file:
        return f"optimizer/vars/{len(file['optimizer/vars']) - 1}"
    return f"optimizer_weights/{file['optimizer_weights'].attrs['weight_names'][-1]}"


def reshape(file):
    del file[path := last_moment(file)]
    file[path] = np.zeros(7)


DAMAGE = {
    "missing": lambda file: file.__delitem__(last_moment(file)),
    "reshaped": reshape,
    "not a number": lambda file: file[last_moment(file)].write_direct(np.full(1, np.nan)),
}


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
@pytest.mark.parametrize("release", [pytest.param(2, marks=pytest.mark.release), 3])
def test_damaged_state_never_blocks_a_prediction(old, saved, release, suffix):
    original = trained(small(old if release == 2 else keras), "adam", [(X, Y)])
    for damage in DAMAGE.values():
        edit_weights(path := saved(original, suffix), damage)
        assert_runs_uncompiled(path, original, "optimizer's")


def test_damaged_bytes_of_the_optimizer_and_its_config(old, saved):
    original = trained(small(old), "adam", [(X, Y)])
    with h5py.File(path := saved(original)) as file:
        header = h5py.h5o.get_info(file[last_moment(file)].id).addr
    with path.open("r+b") as file:
        file.seek(header)
        file.write(b"\xff" * 16)
    assert_runs_uncompiled(path, original, "state is damaged")
    for text in ('{"loss": "ms', '{"optimizer_config": 3}'):
        edit_weights(path := saved(original), lambda f, t=text: f.attrs.update(training_config=t))
        assert_runs_uncompiled(path, original, "")


@pytest.mark.release
def test_a_nested_model_that_was_frozen_as_a_whole(old, saved):
    (inner := small(old)).trainable = False
    inner.layers[1].trainable = True  # as every layer stayed up to Keras 2.3
    original = trained(old.Sequential([old.Input((3, 2)), inner, old.layers.Dense(1)]), "adam")
    assert_runs_uncompiled(saved(original), original, "probably frozen")
    assert_trains_alike(keras_rnn.load_model(saved(original, ".tf")), original)


def test_what_cannot_be_followed_leaves_it_uncompiled(old, saved):
    original = trained(small(old), old.optimizers.legacy.Adam(), [(X, Y)])
    assert_runs_uncompiled(saved(original, ".keras"), original, "legacy optimizer")
    schedule = old.optimizers.schedules.CosineDecay(0.1, 10)
    original.compile(old.optimizers.legacy.Adam(schedule, decay=0.1), "mse")
    assert_runs_uncompiled(saved(original), original, "`decay` beside")


@pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
def test_keras_3_predicts_without_what_only_training_needs(saved):
    class Mine(keras.optimizers.SGD):
        pass

    def odd(*arrays):
        return keras.ops.sum(arrays[-1])

    original = small(keras)
    for optimizer, loss, reason in [
        (Mine(), "mse", "'Mine'"),
        ("sgd", odd, "'odd'"),
        ("sgd", lambda y, p: y - p, "lambda"),
    ]:
        original.compile(optimizer, loss)
        assert_runs_uncompiled(saved(original, ".keras"), original, reason)
    original.compile("sgd", "mse", metrics=[odd])
    with pytest.warns(UserWarning, match="Left out a metric.*'odd'"):
        assert keras_rnn.load_model(saved(original, ".keras")).compiled

    class Odd(keras.regularizers.L2):
        pass

    original = small(keras, kernel_regularizer=Odd())
    original.compile("sgd", "mse")
    assert_runs_uncompiled(path := saved(original, ".keras"), original, "'Odd' .the kernel_reg")
    assert keras_rnn.load_model(path, custom_objects={"Odd": Odd}).compiled


@pytest.mark.release
def test_a_saved_model_keeps_its_states(old, tmp_path):
    original = old.Sequential([old.Input((3, 2), 4), old.layers.LSTM(2, stateful=True)])
    original(X)
    original.save(tmp_path / "old")
    expected = old.models.load_model(tmp_path / "old")(X)
    np.testing.assert_allclose(keras_rnn.load_model(tmp_path / "old")(X), expected, atol=1e-6)
