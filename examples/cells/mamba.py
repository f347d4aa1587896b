"""A Mamba block (Gu and Dao, 2023): a short convolution, then a selective state space."""

import math

import keras
from keras import ops


@keras.saving.register_keras_serializable("gallery")
class MambaCell(keras.Layer):
    """Its states are the convolution's last inputs, and `memory` numbers for each channel."""

    def __init__(self, units, memory=16, expansion=2, taps=4, **kwargs):
        super().__init__(**kwargs)
        self.output_size, self.memory, self.taps = units, memory, taps
        self.channels, self.rank = expansion * units, math.ceil(units / 16)
        self.state_size = [self.channels] * (taps - 1) + [memory * self.channels]

    def build(self, shape):
        channels, memory, rank = self.channels, self.memory, self.rank
        self.kernel = self.add_weight((shape[-1], 2 * channels), "glorot_uniform")
        self.conv_kernel = self.add_weight((self.taps, channels), "lecun_uniform")
        self.conv_bias = self.add_weight((channels,), "zeros")
        self.selection = self.add_weight((channels, rank + 2 * memory), "glorot_uniform")
        self.delta_kernel = self.add_weight((rank, channels), "lecun_uniform")
        # The steps begin between 0.001 and 0.1, and the rates of decay are 1, 2, 3 and so on.
        self.delta_bias = self.add_weight((channels,), keras.initializers.RandomUniform(-6.9, -2.3))
        self.log_rates = self.add_weight((memory, channels), "zeros")
        self.log_rates.assign_add(ops.log(ops.arange(1, memory + 1, dtype=self.dtype))[:, None])
        self.skip = self.add_weight((channels,), "ones")
        self.projection = self.add_weight((channels, self.output_size), "glorot_uniform")

    def call(self, x, states):
        *past, h = states
        u, gate = ops.split(x @ self.kernel, 2, axis=-1)
        window = [*past, u]
        u = ops.silu(sum(u * self.conv_kernel[i] for i, u in enumerate(window)) + self.conv_bias)

        # The input selects the size of the step, what is written (b) and what is read (c).
        delta, b, c = ops.split(u @ self.selection, [self.rank, self.rank + self.memory], axis=-1)
        delta = ops.softplus(delta @ self.delta_kernel + self.delta_bias)
        h = ops.reshape(h, (-1, self.memory, self.channels))
        decay = ops.exp(-ops.exp(self.log_rates) * delta[:, None])
        h = decay * h + b[:, :, None] * (delta * u)[:, None]
        y = ops.sum(c[:, :, None] * h, axis=1) + self.skip * u

        y = (y * ops.silu(gate)) @ self.projection
        return y, [*window[1:], ops.reshape(h, (-1, self.state_size[-1]))]
