"""minGRU (Feng and others, 2024), whose gate and candidate do not depend on the state."""

import keras
from keras import ops


@keras.saving.register_keras_serializable("gallery")
class MinGRUCell(keras.Layer):
    def __init__(self, units, **kwargs):
        super().__init__(**kwargs)
        self.state_size = units

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], 2 * self.state_size), "glorot_uniform")
        self.bias = self.add_weight((2 * self.state_size,), "zeros")

    def call(self, x, states):
        candidate, gate = ops.split(x @ self.kernel + self.bias, 2, axis=-1)
        # It is positive, as in the paper's form that is trained with logarithms.
        candidate = ops.where(candidate >= 0, candidate + 0.5, ops.sigmoid(candidate))
        z = ops.sigmoid(gate)
        h = (1 - z) * states[0] + z * candidate
        return h, [h]
