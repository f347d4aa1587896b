"""The graph of calls, views, records and made-up inputs agree with what Keras itself computes."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
from keras import layers, ops, tree
from support import assert_close, normal

import keras_rnn
from keras_rnn.layers.feeding import recurrent_calls
from keras_rnn.layers.graph import fill, graph_of, outer_graph
from keras_rnn.layers.interception import intercepting, recording
from keras_rnn.layers.samples import padded_sample
from keras_rnn.layers.views import view_of, without_dropout

X = normal(2, 4, 3)


def nested_twice():
    inner = keras.Sequential([keras.Input((4, 3)), layers.Dense(3), layers.Dropout(0.5)])
    x = keras.Input((4, 3))
    return keras.Model(x, layers.GRU(2)(inner(inner(x) * 2) + x))


def test_the_calls_of_a_graph_compute_what_the_model_does():
    model = nested_twice()
    for graph, count in (graph_of(model), 7), (outer_graph(model), 5):
        tensors = {graph.inputs[0]: ops.convert_to_tensor(X)}
        for call in graph.calls:
            args, kwargs = fill(call.arguments, tensors)
            results = tree.flatten(call.operation(*args, **kwargs))
            tensors.update(zip(call.outputs, results, strict=True))
        assert len(graph.calls) == count
        assert_close(tensors[graph.outputs[0]], model(X))


def test_a_nested_model_that_is_called_for_training_stays_one_call():
    x, inner = keras.Input((3,)), keras.Sequential([keras.Input((3,)), layers.Dropout(0.5)])
    (call,) = graph_of(keras.Model(x, inner(x, training=True))).calls
    assert call.operation is inner


def test_a_sequential_model_without_an_input_is_a_chain():
    first, second, third = (layers.GRU(3, return_sequences=True) for _ in range(3))
    x, dense = keras.Input((4, 3)), layers.Dense(3)
    parts = [first, keras.Sequential([layers.Dropout(0.5)]), keras.Model(x, second(x))]
    calls = recurrent_calls(keras.Sequential([*parts, dense, third]))
    assert [tuple(call) for call in calls] == [(first, None), (second, calls[0]), (third, dense)]


def test_a_view_has_its_overrides_and_the_weights_of_the_original():
    gru = keras_rnn.GRU(2, dropout=0.5)
    last = gru(X)
    view = view_of(without_dropout(gru), return_sequences=True)
    assert_close(view(X, training=True)[:, -1], last)
    assert (gru.return_sequences, gru.cell.dropout) == (False, 0.5)
    gru.cell.bias.assign(normal(*gru.cell.bias.shape))
    assert_close(view(X)[:, -1], gru(X))


def test_the_view_of_a_graph_runs_views():
    model = nested_twice()
    expected, view = model(X), view_of(model)
    vars(view.layers[1].layers[0]).update(activation=ops.zeros_like)
    assert_close(view(X), model.layers[-1](X))
    assert_close(model(X), expected)


def test_a_recorder_sees_only_its_own_thread_and_leaves_no_hook():
    dense, records = layers.Dense(2), []
    expected, before, signature = dense(X), set(vars(dense)), inspect.signature(dense.call)
    with recording([dense], records.append), ThreadPoolExecutor(1) as pool:
        pool.submit(dense, 2 * X).result()
        dense(X)
        assert inspect.signature(dense.call) == signature
        assert set(vars(view_of(dense))) == before - {"build", "quantize"}
    (record,) = records
    assert_close([record.input, record.output], [X, expected])
    assert set(vars(dense)) == before


def test_a_call_that_was_set_on_a_layer_is_intercepted_and_stays():
    layer = layers.Activation("relu")
    layer.call = own = lambda x: 3 * x
    with intercepting([layer], lambda _, call, x: call(x) + 1):
        assert_close(layer(X), 3 * X + 1)
    assert layer.call is own


def test_a_padded_sample_is_masked_at_the_end_of_its_first_row():
    tokens, frames = keras.Input((None,), name="tokens"), keras.Input((6, 2), name="frames")
    embedding, masking = layers.Embedding(5, 2, mask_zero=True), layers.Masking(-7.0)
    model = keras.Model({"tokens": tokens, "frames": frames}, [embedding(tokens), masking(frames)])
    sample = padded_sample(graph_of(model), 8)
    for layer, name, steps in (embedding, "tokens", 8), (masking, "frames", 6):
        expected = np.ones((3, steps), bool)
        expected[0, steps // 2 :] = False
        assert (ops.convert_to_numpy(layer.compute_mask(sample[name])) == expected).all()
    assert ops.max(sample["tokens"]) == 4
