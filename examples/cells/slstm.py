"""sLSTM (Beck and others, 2024): an exponential input gate, and heads that each mix their units."""

import keras
from keras import ops


@keras.saving.register_keras_serializable("gallery")
class SLSTMCell(keras.Layer):
    def __init__(self, units, heads=4, **kwargs):
        super().__init__(**kwargs)
        if units % heads:
            raise ValueError(f"units={units} must be a multiple of heads={heads}.")
        self.units, self.heads, self.state_size = units, heads, [units] * 4

    def build(self, shape):
        size = self.units // self.heads
        self.kernel = self.add_weight((shape[-1], 4 * self.units), "glorot_uniform")
        self.recurrent_kernel = self.add_weight((self.heads, size, 4, size), "zeros")
        self.bias = self.add_weight((4 * self.units,), "zeros")

    def call(self, x, states):
        h, c, n, m = states
        heads = ops.reshape(h, (-1, self.heads, self.units // self.heads))
        mixed = ops.einsum("bhi,higo->bgho", heads, self.recurrent_kernel)
        a = x @ self.kernel + self.bias + ops.reshape(mixed, (-1, 4 * self.units))
        log_i, f, z, o = ops.split(a, 4, axis=-1)
        # c and n are kept divided by exp(m), so that nothing overflows. At first they are empty.
        log_f = ops.where(n > 0, ops.log_sigmoid(f) + m, -1e4)
        m = ops.maximum(log_f, log_i)
        i, f = ops.exp(log_i - m), ops.exp(log_f - m)
        c, n = f * c + i * ops.tanh(z), f * n + i
        h = ops.sigmoid(o) * c / n
        return h, [h, c, n, m]
