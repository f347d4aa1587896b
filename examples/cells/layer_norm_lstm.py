"""An LSTM with layer normalization (Ba, Kiros and Hinton, 2016)."""

import keras
from keras import ops


@keras.saving.register_keras_serializable("gallery")
class LayerNormLSTMCell(keras.Layer):
    def __init__(self, units, epsilon=1e-5, **kwargs):
        super().__init__(**kwargs)
        self.units, self.state_size = units, [units, units]
        self.input_norm, self.recurrent_norm, self.output_norm = (
            keras.layers.LayerNormalization(epsilon=epsilon, dtype=self.dtype_policy)
            for _ in range(3)
        )

    def build(self, shape):
        width = 4 * self.units
        self.kernel = self.add_weight((shape[-1], width), "glorot_uniform")
        self.recurrent_kernel = self.add_weight((self.units, width), "orthogonal")
        self.input_norm.build((None, width))
        self.recurrent_norm.build((None, width))
        self.output_norm.build((None, self.units))

    def call(self, x, states):
        h, c = states
        # The offsets of the normalizations are the gates' bias.
        a = self.input_norm(x @ self.kernel) + self.recurrent_norm(h @ self.recurrent_kernel)
        i, f, g, o = ops.split(a, 4, axis=-1)
        c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
        h = ops.sigmoid(o) * ops.tanh(self.output_norm(c))
        return h, [h, c]
