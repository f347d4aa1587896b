"""An LSTM with peepholes and a projection (Sak, Senior and Beaufays, 2014)."""

import keras
from keras import ops


@keras.saving.register_keras_serializable("gallery")
class PeepholeLSTMCell(keras.Layer):
    def __init__(self, units, output_size, **kwargs):
        super().__init__(**kwargs)
        self.units, self.output_size, self.state_size = units, output_size, [output_size, units]

    def build(self, shape):
        width = 4 * self.units
        self.kernel = self.add_weight((shape[-1], width), "glorot_uniform")
        self.recurrent_kernel = self.add_weight((self.output_size, width), "orthogonal")
        self.bias = self.add_weight((width,), "zeros")
        self.peepholes = self.add_weight((3, self.units), "zeros")
        self.projection = self.add_weight((self.units, self.output_size), "glorot_uniform")

    def call(self, x, states):
        r, c = states
        i, f, g, o = ops.split(x @ self.kernel + r @ self.recurrent_kernel + self.bias, 4, axis=-1)
        i = ops.sigmoid(i + self.peepholes[0] * c)
        f = ops.sigmoid(f + self.peepholes[1] * c)
        c = f * c + i * ops.tanh(g)
        o = ops.sigmoid(o + self.peepholes[2] * c)  # This gate sees the new cell state.
        r = (o * ops.tanh(c)) @ self.projection
        return r, [r, c]
