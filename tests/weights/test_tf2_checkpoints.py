"""Checkpoints and SavedModels that tf-keras and Keras 3 wrote, beside what their layers compute."""

import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from support import assert_close, normal, only_tensorflow, randomize, release_from
from system import AWKWARD_NAME, IS_WINDOWS
from weights.oracles import Case, cases, keras_model
from weights.test_bad_files import assert_refused

from keras_rnn import weights

tf_keras = pytest.importorskip("tf_keras")
layers = tf_keras.layers

X = normal(2, 4, 3)
pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:Assumed")]


def chain(*parts, name=None):
    return randomize(tf_keras.Sequential([tf_keras.Input((None, 3)), *parts], name=name))


def gru(name=None, **arguments):
    return layers.GRU(3, return_sequences=True, name=name, **arguments)


def checkpoint(model, folder):
    model.save_weights(str(folder / "weights/ckpt"))
    return folder / "weights/ckpt"


def saved_model(model, folder, traces=False):
    model.save(str(folder / "saved"), save_traces=traces)
    return folder / "saved"


def with_slots(model, optimizer):
    """They have the shapes of the weights, and names that end like theirs."""
    model.compile(optimizer, "mse")
    optimizer.apply_gradients((tf.ones_like(v), v) for v in model.trainable_variables)
    return model


def cell(**others):
    shapes = {"kernel": (3, 8), "recurrent_kernel": (2, 8), "bias": (8,)}
    variables = {name: tf.Variable(normal(*shape)) for name, shape in shapes.items()}
    return tf.train.Checkpoint(**variables | others)


@pytest.mark.parametrize("case", release_from(3, list(cases(3, ["gru", "lstm", "relu"]))), ids=str)
def test_stock_layers(case, tmp_path):
    model = with_slots(randomize(keras_model(tf_keras, case)), tf_keras.optimizers.Adam())
    expected, names = model(case.x), [layer.name for layer in model.layers]
    prefix, folder = checkpoint(model, tmp_path), saved_model(model, tmp_path)
    hints = case.hints_without_config
    assert list(weights.load_all(prefix, **hints)) == list(weights.load_all(folder)) == names
    w = weights.load(prefix, names, **hints)
    assert ("merge_mode" if case.bidirectional else "reverse") in w.assumed
    assert_close(w.run(case.x), expected)
    w = weights.load(folder, names)
    assert not w.assumed
    assert_close(w.run(case.x), expected)


def test_any_file_names_the_whole(tmp_path, monkeypatch):
    model = chain(gru(activation="relu"))
    prefix, folder = checkpoint(model, tmp_path), saved_model(model, tmp_path)
    model.save_weights(f"{tmp_path}/nameless/")
    nameless = [tmp_path / "nameless", *(tmp_path / "nameless").iterdir()]
    for path in (prefix, prefix.parent, *prefix.parent.iterdir(), *nameless):
        assert_close(weights.load(path, activation="relu").run(X), model(X))
    for path in (folder, folder / "variables/variables", *folder.rglob("*")):
        assert_close(weights.load(path).run(X), model(X))
    monkeypatch.chdir(folder / "variables")
    for path in (".", "variables.index", ".."):
        assert weights.load(path).activation == "relu"


def test_a_managers_folder_gives_its_latest(tmp_path):
    model, outputs = chain(gru()), []
    first = tmp_path / ("e" if IS_WINDOWS else "é")  # There TensorFlow writes only to ASCII paths.
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(net=model), first, 3)
    for number in (9, 10, 2):
        outputs.append(randomize(model, seed=number)(X))
        manager.save(number)
    folder = first.rename(tmp_path / "moved")
    assert_close(weights.load(folder / "ckpt-9").run(X), outputs[0])
    for path in (folder, folder / "checkpoint"):
        assert_close(weights.load(path).run(X), outputs[2])
    (folder / "checkpoint").write_text('model_checkpoint_path: "C:\\\\runs\\\\ckpt-10"\n')
    assert_close(weights.load(folder).run(X), outputs[1])
    (folder / "ckpt-10.index").unlink()
    assert_refused(folder, "names 'ckpt-10' as the latest")
    model.save_weights(str(folder / "décodeur"))
    assert_refused(folder, "3 checkpoints. Name one")
    folder = folder.rename(tmp_path / AWKWARD_NAME)
    assert_close(weights.load(folder / "checkpoint").run(X), outputs[2])


def test_a_saved_model_has_its_config(tmp_path):
    old = gru("old", recurrent_activation="hard_sigmoid", reset_after=False, use_bias=False)
    backwards = gru("backwards", go_backwards=True)
    summed = layers.Bidirectional(gru(activation="elu"), "sum", name="summed")
    model = chain(old, backwards, summed, gru("gelu", activation="gelu"))
    folder = saved_model(model, tmp_path)
    assert_close(weights.load(folder, "old").run(X), old(X))
    assert_close(weights.load(folder, "backwards", reverse=True).run(X)[:, ::-1], backwards(X))
    sides = [weights.load(folder, f"summed/{side}") for side in ("forward", "backward")]
    assert_close(sum(w.run(X) for w in sides), summed(X))
    for name, reason in {"backwards": "go_backwards", "summed": "'sum'", "gelu": "is gelu"}.items():
        with pytest.raises(ValueError, match=reason):
            weights.load(folder, name)
    hints = {"recurrent_activation": "hard_sigmoid", "reset_after": False}
    assert_close(weights.load(checkpoint(model, tmp_path), "old", **hints).run(X), old(X))


def test_configs_where_older_releases_kept_them(tmp_path):
    from tensorflow.core.protobuf import saved_model_pb2, trackable_object_graph_pb2
    from tf_keras.protobuf import saved_metadata_pb2

    model = chain(layer := gru(activation="relu"))
    folder = saved_model(model, tmp_path)
    graph = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    records = saved_metadata_pb2.SavedMetadata.FromString(
        (folder / "keras_metadata.pb").read_bytes()
    )
    for node in records.nodes:
        graph.meta_graphs[0].object_graph_def.nodes[
            node.node_id
        ].user_object.metadata = node.metadata
    (folder / "saved_model.pb").write_bytes(graph.SerializeToString())
    (folder / "keras_metadata.pb").unlink()
    assert_close(weights.load(folder).run(X), model(X))

    reader = tf.train.load_checkpoint(str(checkpoint(model, tmp_path)))
    tensors = {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}
    objects = trackable_object_graph_pb2.TrackableObjectGraph.FromString(
        tensors["_CHECKPOINTABLE_OBJECT_GRAPH"]
    )
    objects.nodes[1].attributes.add(name="OBJECT_CONFIG_JSON", checkpoint_key="config")
    tensors["config"] = json.dumps({"class_name": "GRU", "config": layer.get_config()})
    tensors["_CHECKPOINTABLE_OBJECT_GRAPH"] = objects.SerializeToString()
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "old"),
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=list(tensors.values()),
    )
    assert_close(weights.load(tmp_path / "old").run(X), model(X))


def test_nested_models_and_stacked_cells(tmp_path):
    stack = layers.RNN([layers.LSTMCell(3) for _ in "ab"], return_sequences=True, name="stack")
    unlike = layers.RNN([layers.GRUCell(2), layers.LSTMCell(3)], return_sequences=True, name="mix")
    twins, plain = [gru("twin"), gru("twin")], gru("forward_gru", dropout=0.1)
    inner = [chain(twin, layers.Dense(3)) for twin in twins]
    model = chain(inner[0], stack, inner[1], unlike, plain)
    by_position = [f"layer_with_weights-{n}/twin" for n in (0, 2)]
    by_name = [f"{one.name}/twin" for one in inner]  # A checkpoint has no names of models.
    paths = checkpoint(model, tmp_path), saved_model(model, tmp_path)
    for path, names in zip(paths, (by_position, by_name), strict=True):
        assert_close(
            weights.load(path, "layer_with_weights-2/layer_with_weights-0").run(X), twins[1](X)
        )
        with pytest.warns(UserWarning, match="Left out layer 'mix'"):
            found = weights.load_all(path)
        assert list(found) == [names[0], "stack", names[1], "mix/cell_0", "mix/cell_1", plain.name]
        for name, layer in zip([*names, "stack", plain.name], [*twins, stack, plain], strict=True):
            assert_close(found[name].run(X), layer(X))
        assert_close(found["mix/cell_1"].run(found["mix/cell_0"].run(X)), unlike(X))
        assert_close(weights.load(path, "layer_with_weights-1").run(X), stack(X))


class Translator(tf_keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = layers.Bidirectional(gru(stateful=True), name="reader")
        self.blocks = [gru(), gru()]
        self.cell, self.head = layers.LSTMCell(2), layers.Dense(1)

    def call(self, x):
        x = self.blocks[1](self.blocks[0](self.encoder(x)[..., :3]))[:, 0]
        return self.head(self.cell(x, [0 * x[:, :2]] * 2)[0])


@pytest.mark.parametrize("traces", release_from(1, [False, True]))
def test_a_subclassed_model(traces, tmp_path):
    (model := Translator())(X)
    with_slots(randomize(model), tf_keras.optimizers.legacy.Adam())
    step = model.cell(X[:, 0], [tf.zeros((2, 2))] * 2)[0]
    model.reset_states()
    expected = {"encoder": model.encoder(X), "blocks/1": model.blocks[1](X)}
    whole = tf.train.Checkpoint(adam=model.optimizer, net=model).write(str(tmp_path / "whole"))
    for path in (checkpoint(model, tmp_path), saved_model(model, tmp_path, traces), whole):
        assert len(weights.load_all(path, cell="lstm")) == 4
        for name, y in expected.items():
            assert_close(weights.load(path, name).run(X), y)
        assert_close(weights.load(path, "reader").run(X), expected["encoder"])
        name = "net/cell" if path == whole else "cell"
        assert_close(weights.load(path, name, cell="lstm").run(X)[:, 0], step)
    with pytest.raises(ValueError, match=r"'net/head/kernel'.* give cell"):
        weights.load(whole, "net/cell")


def test_a_saved_model_with_traces_and_states(tmp_path):
    layer = layers.SimpleRNN(2, "relu", stateful=True, return_sequences=True, dropout=0.1)
    model = randomize(tf_keras.Sequential([tf_keras.Input((4, 3), batch_size=2), layer]))
    model.compile("adam", "mse", metrics=["mae"])
    expected = model(X)
    assert_close(weights.load(saved_model(model, tmp_path, traces=True)).run(X), expected)


def test_a_shared_layer_and_objects_that_refer_to_each_other(tmp_path):
    chain(layer := layers.Bidirectional(gru()))
    root = tf.train.Checkpoint(a=layer.backward_layer, b=tf.train.Checkpoint(rnn=layer, too=layer))
    root.b.up, root.b.cell, root.mean = root, root.b, tf_keras.metrics.Mean()
    assert_close(weights.load(root.write(str(tmp_path / "ckpt"))).run(X), layer(X))


@pytest.mark.parametrize(("kind", "name"), [("gru", "CuDNNGRU"), ("lstm", "CuDNNLSTM")])
def test_cudnn_layers_read_as_tf_keras_reads_them(kind, name, tmp_path):
    home = pytest.importorskip(f"tf_keras.src.layers.rnn.cudnn_{kind}")
    cudnn = chain(layers.Bidirectional(getattr(home, name)(4, return_sequences=True)))
    cudnn.save_weights(str(tmp_path / "w.h5"))
    model = keras_model(tf_keras, Case(kind, bidirectional=True))
    model.load_weights(str(tmp_path / "w.h5"))
    assert_close(weights.load(checkpoint(cudnn, tmp_path)).run(X), model(X))


def test_cells_that_compute_something_else(tmp_path):
    class PeepholeCell(layers.LSTMCell):
        def build(self, shape):
            super().build(shape)
            self.add_weight(name="peephole", shape=(self.units,))

    class Scaled(layers.GRU):
        def build(self, shape):
            super().build(shape)
            self.scale = self.add_weight(name="scale", shape=(3,))

    wrappers = pytest.importorskip("tf_keras.src.layers.rnn.cell_wrappers")
    cells = {"peeping": PeepholeCell(3), "residual": wrappers.ResidualWrapper(layers.GRUCell(3))}
    parts = [layers.RNN(one, return_sequences=True, name=name) for name, one in cells.items()]
    model = chain(*parts, Scaled(3, name="scaled"))
    prefix, folder = checkpoint(model, tmp_path), saved_model(model, tmp_path)
    for path in (prefix, folder):
        with pytest.raises(ValueError, match=r"also holds .*peephole"):
            weights.load(path, "peeping")
        with pytest.raises(ValueError, match="give cell='gru'"):
            weights.load(path, "residual")
    with pytest.raises(ValueError, match="Scaled also holds"):
        weights.load(folder, "scaled")
    with pytest.raises(ValueError, match=r"scale'.* give cell"):
        weights.load(prefix, "scaled")


@only_tensorflow
def test_what_keras_3_exports(tmp_path):
    options = {"return_sequences": True}
    old = keras.layers.GRU(3, recurrent_activation="hard_sigmoid", dropout=0.1, **options)
    parts = {
        "both": keras.layers.Bidirectional(old, name="both"),
        "stack": keras.layers.RNN(
            [keras.layers.LSTMCell(3) for _ in "ab"], name="stack", **options
        ),
        "plain": keras.layers.SimpleRNN(3, use_bias=False, stateful=True, name="plain", **options),
    }
    x = keras.Input((4, 3), batch_size=2)
    model = randomize(keras.Model(x, [keras.layers.Dense(1)(one(x)) for one in parts.values()]))
    model.export(tmp_path / "saved", verbose=False)
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    prefix = tf.train.Checkpoint(model=model).write(str(tmp_path / "ckpt"))
    assert sorted(weights.load_all(tmp_path / "saved", activation="tanh")) == sorted(parts)
    for name, layer in parts.items():
        hints = {"recurrent_activation": "hard_sigmoid"} if name == "both" else {}
        hints["activation"] = "tanh"
        expected = layer(X)
        # TensorFlow does not track the cells of a stack of Keras 3.
        for path in [tmp_path / "saved/saved_model.pb"] + [prefix] * (name != "stack"):
            assert_close(weights.load(path, name, **hints).run(X), expected)


def test_a_list_of_variables_with_repeated_names(tmp_path):
    models = [randomize(chain(gru("same")), seed) for seed in range(2)]
    root = tf.train.Checkpoint(variables=[v for model in models for v in model.variables])
    found = weights.load_all(root.write(str(tmp_path / "ckpt")))
    assert_close([w.run(X) for w in found.values()], [model(X) for model in models])


def test_saved_models_that_cannot_be_read(tmp_path):
    (module := tf.Module()).arrays = [tf.Variable(normal(3, 8)), tf.Variable(normal(2, 8))]
    tf.saved_model.save(module, str(tmp_path))
    assert_refused(tmp_path, "no GRU.* without the names of its variables")
    shutil.rmtree(tmp_path / "variables")
    assert_refused(tmp_path, "SavedModel without variables")
    assert_refused((tmp_path / "saved_model.pb").rename(tmp_path / "m.pb"), "graph of a SavedModel")


@pytest.mark.filterwarnings("ignore")
def test_formats_that_are_named_and_refused(tmp_path):
    function = tf.function(lambda x: 2 * x).get_concrete_function(tf.TensorSpec([2]))
    for name in ("binary", "text"):
        tf.io.write_graph(function.graph, str(tmp_path), name, as_text=name == "text")
        assert_refused(tmp_path / name, r"frozen TensorFlow graph, \.pb")
    lite = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
    (tmp_path / "lite").write_bytes(lite.convert())
    assert_refused(tmp_path / "lite", r"TensorFlow Lite.*\.tflite")
    program = torch.export.export(torch.nn.GRUCell(3, 2), (torch.ones(1, 3),))
    torch.export.save(program, tmp_path / "m.pt2")
    assert_refused(tmp_path / "m.pt2", r"torch\.export, \.pt2")
    torch.save(torch.export.load(tmp_path / "m.pt2").state_dict, tmp_path / "as_advised.pt")
    assert weights.load(tmp_path / "as_advised.pt").cell == "gru"


@pytest.mark.parametrize("member", ["ckpt.index", "ckpt.data-00000-of-00001"])
def test_damage_is_refused_or_changes_nothing(member, tmp_path):
    prefix = tf.train.Checkpoint(cell=cell()).write(str(tmp_path / "ckpt"))
    expected = weights.to_cudnn(weights.load(prefix))
    data, refusals = (file := tmp_path / member).read_bytes(), []
    for at in range(0, len(data), 3):
        file.write_bytes(data[:at])
        assert_refused(prefix, "truncated or damaged")
        file.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        try:
            assert np.array_equal(weights.to_cudnn(weights.load(prefix)), expected)
        except ValueError as error:
            refusals.append(str(error))
    assert len(refusals) > len(data) / 6
    assert [text for text in refusals if "damaged" not in text or "\n" in text] == []
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(prefix, f"{member} is a Git LFS pointer")
    file.unlink()
    for path in (prefix, *tmp_path.iterdir()):
        with pytest.raises(ValueError, match=f"{member} is missing"):
            weights.load(path)


def test_a_damaged_config(tmp_path):
    folder = saved_model(chain(gru()), tmp_path)
    data = (file := folder / "keras_metadata.pb").read_bytes()
    for content, message in [
        (data[:-9], "as SavedModel.* damaged"),
        (data.replace(b'"config": {', b'"config": ['), "as SavedModel.* damaged"),
        (data.replace(b'"units": 3', b'"units": 9'), "do not match its config"),
    ]:
        file.write_bytes(content)
        assert_refused(folder, message)
