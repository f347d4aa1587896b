"""Feeds streams, and compares them with what Keras gives for the whole sequence."""

import numpy as np
from keras import ops, tree

import keras_rnn


def randomized(model, seed=0):
    """Gives the trainable weights random numbers, since biases of zero would hide a padding."""
    random = np.random.default_rng(seed)
    for weight in model.trainable_weights:
        if weight.name not in ("real_kernel", "imag_kernel"):
            scale = 1 / np.sqrt(np.prod(weight.shape[:-1]) or 4)
            weight.assign(random.normal(0, min(scale, 0.5), weight.shape))
    return model


def expected_of(model, x):
    return tree.map_structure(ops.convert_to_numpy, model(x))


def through_frozen(frozen, x, chunk):
    """Returns the joined outputs, after a first use of the stream that `reset` must undo."""
    stream = frozen.stream(len(x))
    stream.run(x[:, -chunk:])
    stream.reset()
    pieces = [tree.flatten(stream.run(x[:, t : t + chunk])) for t in range(0, x.shape[1], chunk)]
    return [np.concatenate(parts, 1) for parts in zip(*pieces, strict=True)]


def through_keras(model, x, chunk):
    step = keras_rnn.streaming(model, chunk=chunk)
    states = [np.zeros((len(x), *s.shape[1:]), s.dtype) for s in step.inputs[1:]]
    count, pieces = len(step.outputs) - len(states), []
    for t in range(0, x.shape[1], chunk):
        results = tree.flatten(
            step([x[:, t : t + chunk], *states] if states else x[:, t : t + chunk])
        )
        pieces.append(list(map(ops.convert_to_numpy, results[:count])))
        states = results[count:]
    return [np.concatenate(parts, 1) for parts in zip(*pieces, strict=True)], step.delay


def assert_lagging(outputs, expected, steps, delay, atol=1e-5):
    """Each output must be zeros for `delay` input frames, and then the model's."""
    for actual, whole in zip(outputs, tree.flatten(expected), strict=True):
        lag, rest = divmod(delay * actual.shape[1], steps)
        assert rest == 0
        assert lag < actual.shape[1]
        assert not actual[:, :lag].any()
        np.testing.assert_allclose(actual[:, lag:], whole[:, : actual.shape[1] - lag], atol=atol)


def assert_streams(model, x, delay, period=1, atol=1e-5):
    """Checks the frozen model, whole and in chunks of two sizes, and the streaming Keras model."""
    expected, frozen, steps = expected_of(model, x), keras_rnn.freeze(model), x.shape[1]
    for actual, whole in zip(tree.flatten(frozen(x)), tree.flatten(expected), strict=True):
        np.testing.assert_allclose(actual, whole, atol=atol)
    assert frozen.stream().delay == delay
    for chunk in period, 3 * period:
        assert_lagging(through_frozen(frozen, x, chunk), expected, steps, delay, atol)
    for chunk in period, 3 * period:
        outputs, its_delay = through_keras(model, x, chunk)
        assert its_delay == delay
        assert_lagging(outputs, expected, steps, delay, atol)
