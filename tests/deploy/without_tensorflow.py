"""A custom cell trains, freezes and streams as in stock Keras. For JAX or PyTorch, by itself."""

import sys

import keras
import numpy as np
from keras import layers, ops

import keras_rnn


class GatedCell(keras.Layer):
    def __init__(self, units):
        super().__init__()
        self.state_size = self.output_size = units
        self.norm = layers.LayerNormalization()

    def build(self, shape):
        self.kernel = self.add_weight(shape=(shape[-1] + self.state_size, 2 * self.state_size))
        self.norm.build((None, 2 * self.state_size))

    def call(self, x, states):
        both = self.norm(ops.matmul(ops.concatenate([x, states[0]], -1), self.kernel))
        gate, candidate = ops.split(both, 2, -1)
        h = states[0] + ops.sigmoid(gate) * (ops.tanh(candidate) - states[0])
        return h, [h]


def model_of(module):
    keras.utils.set_random_seed(0)
    rnn = module.RNN(GatedCell(5), return_sequences=True)
    squash = layers.Lambda(lambda x: x / (1 + ops.abs(x)))
    model = keras.Sequential(
        [keras.Input((None, 3)), layers.Masking(), rnn, squash, layers.Dense(2)]
    )
    model.compile(keras.optimizers.SGD(0.5), "mse")
    return model


def assert_close(actual, expected):
    np.testing.assert_allclose(*map(ops.convert_to_numpy, (actual, expected)), atol=2e-5)


def main(path):
    x = np.random.default_rng(0).normal(size=(8, 20, 3)).astype("float32")
    x[0, :3] = x[1, 7:9] = 0
    ours, stock = model_of(keras_rnn), model_of(layers)
    before = stock.get_weights()
    ours.set_weights(before)
    for model in ours, stock:
        model.fit(x, np.roll(x, 1, 1)[..., :2], batch_size=4, epochs=2, shuffle=False, verbose=0)
    assert "compiled" in keras_rnn.explain(ours)
    for weight, expected, first in zip(
        ours.get_weights(), stock.get_weights(), before, strict=True
    ):
        assert_close(weight, expected)
        assert np.abs(weight - first).max() > 1e-3

    expected = stock.predict(x, verbose=0)
    keras_rnn.export(ours, path, streaming=True)
    frozen = keras_rnn.load_frozen(path)
    assert_close(frozen(x), expected)
    assert_close(keras_rnn.freeze(stock)(x), expected)

    stream, step = frozen.stream(len(x)), keras_rnn.streaming(ours)
    state = np.zeros((len(x), 5), "float32")
    for frame, wanted in zip(x.swapaxes(0, 1), expected.swapaxes(0, 1), strict=True):
        y, state = step.predict_on_batch([frame, state])
        assert_close(y, wanted)
        assert_close(stream(frame), wanted)
    assert sys.modules["tensorflow"] is None


if __name__ == "__main__":
    main(sys.argv[1])
