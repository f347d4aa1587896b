"""Cells as users write them, which run in stock Keras on any backend. The tests use them too."""

import keras
from keras import layers, ops

CELLS = {}


class Cell(keras.Layer):
    def __init_subclass__(cls):
        if cls.__module__ == __name__:
            CELLS[cls.__name__] = keras.saving.register_keras_serializable("benchmarks")(cls)

    def __init__(self, units, **kwargs):
        super().__init__(**kwargs)
        self.units = units

    @property
    def state_size(self):
        return self.units

    def get_config(self):
        return super().get_config() | {"units": self.units}

    def weight(self, *shape):
        return self.add_weight(shape=shape)

    def built_layer(self, cls, inputs, *arguments, **settings):
        layer = cls(*arguments, **settings, dtype=self.dtype_policy)
        layer.build((None, inputs))
        return layer


class PlainGRU(Cell):
    """The equations of the built-in GRU."""

    def build(self, shape):
        self.kernel, self.bias = self.weight(shape[-1], 3 * self.units), self.weight(3 * self.units)
        self.recurrent_kernel = self.weight(self.units, 3 * self.units)
        self.recurrent_bias = self.weight(3 * self.units)

    def call(self, x, states):
        a = ops.split(x @ self.kernel + self.bias, 3, axis=1)
        b = ops.split(states[0] @ self.recurrent_kernel + self.recurrent_bias, 3, axis=1)
        update, reset = ops.sigmoid(a[0] + b[0]), ops.sigmoid(a[1] + b[1])
        h = update * states[0] + (1 - update) * ops.tanh(a[2] + reset * b[2])
        return h, [h]


class LayerNormGRU(Cell):
    """One Dense layer on input and state together, normalised, as in DreamerV3."""

    def build(self, shape):
        width = 3 * self.units
        self.linear = self.built_layer(layers.Dense, shape[-1] + self.units, width, use_bias=False)
        self.normalize = self.built_layer(layers.LayerNormalization, width)

    def call(self, x, states):
        gates = self.normalize(self.linear(ops.concatenate([x, states[0]], axis=1)))
        reset, candidate, update = ops.split(gates, 3, axis=1)
        update = ops.sigmoid(update - 1)
        h = update * ops.tanh(ops.sigmoid(reset) * candidate) + (1 - update) * states[0]
        return h, [h]


class PeepholeProjectedLSTM(Cell):
    """Sak, Senior and Beaufays (2014), with a clipped memory."""

    @property
    def state_size(self):
        return [max(self.units // 2, 1), self.units]

    def build(self, shape):
        outputs, width = self.state_size[0], 4 * self.units
        self.kernel, self.recurrent_kernel = (
            self.weight(shape[-1], width),
            self.weight(outputs, width),
        )
        self.bias, self.projection = self.weight(width), self.weight(self.units, outputs)
        self.peepholes = [self.weight(self.units) for _ in range(3)]

    def call(self, x, states):
        h, c = states
        gates = x @ self.kernel + h @ self.recurrent_kernel + self.bias
        i, f, g, o = (gates[:, k * self.units : (k + 1) * self.units] for k in range(4))
        i, f = ops.sigmoid(i + self.peepholes[0] * c), ops.sigmoid(f + self.peepholes[1] * c)
        c = ops.clip(f * c + i * ops.tanh(g), -3.0, 3.0)
        h = (ops.sigmoid(o + self.peepholes[2] * c) * ops.tanh(c)) @ self.projection
        return h, [h, c]


class MinGRU(Cell):
    """Feng and others (2024): no gate depends on the state."""

    def build(self, shape):
        self.update = self.built_layer(layers.Dense, shape[-1], self.units, "sigmoid")
        self.candidate = self.built_layer(layers.Dense, shape[-1], self.units)

    def call(self, x, states):
        update = self.update(x)
        h = (1 - update) * states[0] + update * self.candidate(x)
        return h, [h]


class DecayGRU(Cell):
    """A GRUCell whose state fades with the time gap, which is the last feature."""

    def build(self, shape):
        self.gru = self.built_layer(layers.GRUCell, shape[-1] - 1, self.units)
        self.rate = self.weight(self.units)

    def call(self, x, states):
        features, gap = x[:, :-1], ops.abs(x[:, -1:])
        return self.gru(features, [states[0] * ops.exp(-ops.softplus(self.rate) * gap)])


class LiquidCell(Cell):
    """A synapse for each pair of units, and three solver steps, after Hasani and others (2021)."""

    def build(self, shape):
        self.sense = self.built_layer(layers.Dense, shape[-1], self.units, "tanh")
        self.slope, self.midpoint, self.strength, self.reversal = (
            self.weight(self.units, self.units) for _ in range(4)
        )

    def call(self, x, states):
        v, drive = states[0], self.sense(x)
        for _ in range(3):
            opened = ops.sigmoid(self.slope * (v[:, :, None] - self.midpoint))
            conductance = ops.abs(self.strength) * opened
            current = ops.sum(conductance * self.reversal, axis=1)
            v = (3 * v + drive + current) / (4 + ops.sum(conductance, axis=1))
        return v, [v]


@ops.custom_gradient
def spike(v):
    def gradient(*arguments, upstream=None):
        upstream = arguments[0] if upstream is None else upstream
        return upstream / ops.square(1 + 5 * ops.abs(v))

    return ops.cast(v > 0, v.dtype), gradient


class SpikingCell(Cell):
    """Leaky integrate and fire, with a surrogate gradient. Its output is no state."""

    def build(self, shape):
        self.current = self.built_layer(layers.Dense, shape[-1], self.units)
        self.leak = self.weight(self.units)

    def call(self, x, states):
        v = ops.sigmoid(self.leak) * states[0] + self.current(x)
        fired = spike(v - 0.25)
        return fired, [v * (1 - ops.stop_gradient(fired))]


class HeadedLSTM(Cell):
    """Exponential gates, and a recurrent matrix for each of four heads, after xLSTM's sLSTM."""

    @property
    def state_size(self):
        return [self.units] * 4

    def build(self, shape):
        self.linear = self.built_layer(layers.Dense, shape[-1], 4 * self.units)
        self.recurrent_kernel = self.weight(4, self.units // 4, self.units)

    def call(self, x, states):
        h, c, total, peak = (ops.reshape(state, (-1, 4, self.units // 4)) for state in states)
        gates = ops.reshape(self.linear(x), (-1, 4, self.units))
        gates += ops.einsum("bhi,hio->bho", h, self.recurrent_kernel)
        i, f, z, o = ops.split(gates, 4, axis=2)
        f = ops.log_sigmoid(f) + peak
        peak = ops.maximum(f, i)
        i, f = ops.exp(i - peak), ops.exp(f - peak)
        c, total = f * c + i * ops.tanh(z), f * total + i
        h = ops.sigmoid(o) * c / (total + 0.1)
        states = [ops.reshape(state, (-1, self.units)) for state in (h, c, total, peak)]
        return states[0], states


class MatrixMemory(Cell):
    """Gated linear attention: the state is a matrix that keys write to and queries read from."""

    KEYS = 16

    @property
    def state_size(self):
        return self.KEYS * self.units

    @property
    def output_size(self):
        return self.units

    def build(self, shape):
        self.linear = self.built_layer(layers.Dense, shape[-1], 3 * self.KEYS + self.units)

    def call(self, x, states):
        cuts = [self.KEYS, 2 * self.KEYS, 3 * self.KEYS]
        query, key, keep, value = ops.split(self.linear(x), cuts, axis=1)
        memory = ops.reshape(states[0], (-1, self.KEYS, self.units))
        memory = ops.sigmoid(keep)[:, :, None] * memory + ops.einsum("bk,bv->bkv", key, value)
        read = ops.einsum("bk,bkv->bv", ops.softmax(query), memory)
        return ops.silu(read), [ops.reshape(memory, (-1, self.state_size))]


class ZoneoutLSTM(Cell):
    """Krueger and others (2017): each step draws which units keep their old values."""

    @property
    def state_size(self):
        return [self.units] * 2

    def build(self, shape):
        self.lstm = self.built_layer(layers.LSTMCell, shape[-1], self.units)
        self.dropout = layers.Dropout(0.1, seed=1, dtype=self.dtype_policy)

    def call(self, x, states, training=False):
        _, proposed = self.lstm(x, list(states))
        states = [
            old + 0.9 * self.dropout(new - old, training=training)
            for old, new in zip(states, proposed, strict=True)
        ]
        return states[0], states
