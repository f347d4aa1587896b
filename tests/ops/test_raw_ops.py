"""The ops, called directly: wrong shapes give errors and empty ones give empty results."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from support import normal, run_python

import keras_rnn
from keras_rnn.backends.tensorflow import op as tensorflow_op
from keras_rnn.kernel import library

GRADIENT_FLAGS = {"input_gradient": True, "weight_gradients": True}
STATES_AND_GATES = {"gru": (1, 3), "lstm": (2, 4)}


@pytest.fixture(params=STATES_AND_GATES)
def cell(request):
    return request.param


def attributes(cell, **changes):
    return {
        "cell": cell,
        "activation": "tanh",
        "gate_activation": "sigmoid",
        "go_backwards": False,
        "zero_output_for_mask": False,
        "instruction_set": library.instruction_set(),
        "threads": 2,
        **GRADIENT_FLAGS,
        **changes,
    }


def forward_inputs(cell, batch=2, steps=3, features=4, units=5):
    states, gates = STATES_AND_GATES[cell]
    return {
        "x": normal(batch, steps, features),
        "initial_states": [normal(batch, units, seed=seed) for seed in range(states)],
        "kernel": normal(features, gates * units),
        "recurrent_kernel": normal(units, gates * units),
        "bias": normal(2, gates * units),
        "mask": np.ones((batch, steps), bool),
        "input_dropout": np.ones((1, batch, features), "float32"),
        "recurrent_dropout": np.ones((gates, batch, units), "float32"),
    }


def forward(cell, inputs, **changes):
    flags = {"return_sequences": True, "save": True, **attributes(cell, **changes)}
    return tensorflow_op.load().ops.keras_rnn_forward(**inputs, **flags)


def backward_inputs(cell, inputs):
    outputs, states, saved = forward(cell, inputs)
    rest = {"d_outputs": np.ones_like(outputs), "d_final_states": list(map(np.ones_like, states))}
    return {**inputs, "outputs": outputs, "saved": saved, **rest}


def backward(cell, inputs):
    return tensorflow_op.load().ops.keras_rnn_backward(**inputs, **attributes(cell))


def misshapen(array):
    if isinstance(array, list):
        return [
            [*array[:i], wrong, *array[i + 1 :]]
            for i, state in enumerate(array)
            for wrong in misshapen(state)
        ]
    array = np.asarray(array)
    shapes = [(), (*array.shape, 1), (0, 0)]
    for axis, change in itertools.product(range(array.ndim), (1, -1)):
        shapes.append(tuple(n + change * (i == axis) for i, n in enumerate(array.shape)))
    return [np.zeros(shape, array.dtype) for shape in shapes]


@pytest.mark.parametrize(
    "name", [*forward_inputs("gru"), "outputs", "saved", "d_outputs", "d_final_states"]
)
def test_every_wrong_shape_is_an_error(cell, name):
    inputs = forward_inputs(cell)
    for op, good in ((forward, inputs), (backward, backward_inputs(cell, inputs))):
        for wrong in misshapen(good[name]) if name in good else []:
            if name == "saved" and wrong.size == np.size(good[name]):
                continue  # bytes, in whatever shape a framework keeps them
            with pytest.raises(
                tf.errors.InvalidArgumentError, match=r"must have shape .* Received"
            ):
                op(cell, {**good, name: wrong})


@pytest.mark.parametrize(("cell", "count"), [("gru", 2), ("lstm", 1), ("lstm", 3)])
def test_a_wrong_number_of_states_is_an_error(cell, count):
    states = [normal(2, 5)] * count
    inputs = forward_inputs(cell)
    changes = {"initial_states": states, "d_final_states": states}
    message = rf"number of states .* '{cell}' .* Received: {count}"
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        forward(cell, {**inputs, "initial_states": states})
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        backward(cell, {**backward_inputs(cell, inputs), **changes})


@pytest.mark.parametrize("sizes", [(0, 3, 4), (2, 0, 4), (2, 3, 0), (0, 0, 0)], ids=str)
def test_empty_sizes(cell, sizes):
    inputs = forward_inputs(cell, *sizes)
    outputs, states, _ = forward(cell, inputs)
    gradients = backward(cell, backward_inputs(cell, inputs))
    assert outputs.shape == (*sizes[:2], 5)
    assert list(map(np.shape, gradients)) == list(map(np.shape, inputs.values()))[:5]
    if 0 in sizes[:2]:
        np.testing.assert_array_equal(states, inputs["initial_states"])
        np.testing.assert_array_equal(gradients[1], np.ones_like(states))
        assert not any(np.any(gradient) for gradient in gradients[2:])
    else:  # no features are the same as one that is always zero
        one = {**forward_inputs(cell, 2, 3, 1), "x": np.zeros((2, 3, 1), "float32")}
        np.testing.assert_array_equal(outputs, forward(cell, one)[0])


def test_no_units(cell):
    with pytest.raises(tf.errors.InvalidArgumentError, match="units > 0"):
        forward(cell, forward_inputs(cell, units=0))


@pytest.mark.parametrize("steps", [2**50, 2**61])
def test_an_empty_input_that_asks_for_too_much_memory(cell, steps):
    inputs = forward_inputs(cell, features=0)
    inputs.update(x=tf.reshape(tf.zeros(0), tf.constant([2, steps, 0])), mask=np.zeros(0, bool))
    with pytest.raises(tf.errors.ResourceExhaustedError, match="out of memory"):
        forward(cell, inputs)


@pytest.mark.parametrize("name", ["cell", "activation", "gate_activation", "instruction_set"])
@pytest.mark.parametrize("value", ["other", "x" * 500], ids=["short", "long"])
def test_unknown_attributes(name, value):
    with pytest.raises(tf.errors.InvalidArgumentError, match="has no"):
        forward(inputs=forward_inputs("gru"), **{"cell": "gru", name: value})


@pytest.mark.parametrize("sizes", [(9, 200, 30, 40), (1, 30, 200, 400)], ids=str)
def test_the_number_of_threads_does_not_change_the_outputs(cell, sizes):
    inputs = forward_inputs(cell, *sizes)
    inputs["recurrent_kernel"] /= 30
    one, *others = (forward(cell, inputs, threads=threads)[0] for threads in (1, 2, 5, 1000))
    for other in others:
        np.testing.assert_allclose(other, one, atol=1e-5)


@pytest.mark.release
def test_one_thread_starts_no_other_and_an_idle_pool_sleeps():
    program = """
        import os, time, numpy as np, tensorflow as tf, keras_rnn
        from keras_rnn.kernel import library

        def threads():
            return set(os.listdir("/proc/self/task"))

        def switches(thread):
            return [line for line in open(f"/proc/self/task/{thread}/status") if "ctxt" in line]

        layer, x = keras_rnn.GRU(128), tf.ones((32, 100, 64))
        layer(x[:1, :1])
        before = threads()
        library.threads = lambda _: 1
        layer(x)
        assert threads() == before
        library.threads = lambda _: 3
        layer(x), layer(x)
        pool = sorted(threads() - before)
        time.sleep(1)
        idle = list(map(switches, pool))
        time.sleep(0.5)
        assert list(map(switches, pool)) == idle
        print(*(open(f"/proc/self/task/{thread}/stat").read().split()[2] for thread in pool))
    """
    if not tf.io.gfile.exists("/proc/self/task"):
        pytest.skip("needs Linux's /proc")
    assert run_python(program) == "S S"


@pytest.mark.parametrize("batch", [None, 3])
def test_a_masked_stack_is_one_op_for_each_layer_and_pass(batch):
    layers = keras_rnn.LSTM(4, return_sequences=True), keras_rnn.GRU(4)

    @tf.function(input_signature=[tf.TensorSpec((batch, 5, 2)), tf.TensorSpec((batch, 5), tf.bool)])
    def gradients(x, mask):
        with tf.GradientTape() as tape:
            y = layers[1](layers[0](x, mask=mask), mask=mask)
        return tape.gradient(y, layers[0].weights + layers[1].weights)

    graph = gradients.get_concrete_function().graph
    needed, waiting = set(), [output.op for output in graph.outputs]
    while waiting:
        needed.add(op := waiting.pop())
        waiting += {tensor.op for tensor in op.inputs} - needed
    makes_zeros = {"Const", "Shape", "StridedSlice", "Pack", "Fill", "ZerosLike"}
    hands_on = {"Placeholder", "ReadVariableOp", "Identity"}
    working = sorted(op.type for op in needed if op.type not in makes_zeros | hands_on)
    assert working == ["KerasRnnBackward"] * 2 + ["KerasRnnForward"] * 2
