"""Cells whose steps hold matrices for each sample, noise, or many small products."""

import keras
import numpy as np
from custom_cells import Cell
from keras import layers, ops


class GraphGRU(Cell):
    """Each feature is a node, which hears its neighbours through a fixed matrix, as in DCRNN."""

    def __init__(self, units, nodes, **kwargs):
        super().__init__(units, **kwargs)
        self.nodes = nodes
        self.adjacency = np.random.default_rng(0).random((nodes, nodes), "float32") / nodes

    @property
    def state_size(self):
        return self.nodes * self.units

    def build(self, shape):
        self.linear = self.built_layer(layers.Dense, self.units + 1, 2 * self.units)

    def call(self, x, states):
        h = ops.reshape(states[0], (-1, self.nodes, self.units))
        heard = ops.einsum("nm,bmf->bnf", self.adjacency, ops.concatenate([x[..., None], h], -1))
        gate, candidate = ops.split(self.linear(heard), 2, -1)
        h = ops.reshape(h + ops.sigmoid(gate) * (ops.tanh(candidate) - h), (-1, self.state_size))
        return h, [h]


class AttendingGRU(Cell):
    """Bahdanau, Cho and Bengio (2015). Set `memory` to (batch, positions, units) before a call."""

    memory = None

    def build(self, shape):
        self.query = self.built_layer(layers.Dense, self.units, self.units)
        self.score = self.built_layer(layers.Dense, self.units, 1, use_bias=False)
        self.gru = self.built_layer(layers.GRUCell, shape[-1] + self.units, self.units)

    def scores(self, h):
        return self.score(ops.tanh(self.memory + self.query(h)[:, None]))[..., 0]

    def call(self, x, states):
        context = ops.einsum("bp,bpd->bd", ops.softmax(self.scores(states[0])), self.memory)
        return self.gru(ops.concatenate([x, context], -1), list(states))


class DotAttendingGRU(AttendingGRU):
    """Luong, Pham and Manning (2015)."""

    def build(self, shape):
        self.query = self.built_layer(layers.Dense, self.units, self.units)
        self.gru = self.built_layer(layers.GRUCell, shape[-1] + self.units, self.units)

    def scores(self, h):
        return ops.matmul(self.memory, self.query(h)[..., None])[..., 0] * self.units**-0.5


class SelectiveStateSpace(Cell):
    """Gu and Dao (2023): each unit has 16 modes, whose decay the input chooses."""

    MODES = 16

    @property
    def state_size(self):
        return self.units * self.MODES

    @property
    def output_size(self):
        return self.units

    def build(self, shape):
        self.linear = self.built_layer(layers.Dense, shape[-1], 2 * (self.units + self.MODES))
        self.log_rates = self.weight(self.units, self.MODES)

    def call(self, x, states):
        cuts = [self.units, 2 * self.units, 2 * self.units + self.MODES]
        u, delta, write, read = ops.split(self.linear(x), cuts, axis=1)
        delta = ops.softplus(delta)[:, :, None]
        h = ops.reshape(states[0], (-1, self.units, self.MODES))
        h = ops.exp(delta * -ops.exp(self.log_rates)) * h + delta * write[:, None] * u[:, :, None]
        return ops.sum(h * read[:, None], -1) + u, [ops.reshape(h, (-1, self.state_size))]


class DeltaRule(Cell):
    """Schlag, Irie and Schmidhuber (2021): four heads of fast weights, which correct themselves."""

    HEADS = 4

    @property
    def state_size(self):
        return self.units**2 // self.HEADS

    @property
    def output_size(self):
        return self.units

    def build(self, shape):
        self.linear = self.built_layer(layers.Dense, shape[-1], 3 * self.units)
        self.rate = self.built_layer(layers.Dense, shape[-1], self.HEADS, "sigmoid")

    def call(self, x, states):
        size = self.units // self.HEADS
        query, key, value = ops.split(
            ops.reshape(self.linear(x), (-1, self.HEADS, 3 * size)), 3, -1
        )
        key, fast = ops.softmax(key), ops.reshape(states[0], (-1, self.HEADS, size, size))
        error = self.rate(x)[..., None] * (value - ops.einsum("bhvk,bhk->bhv", fast, key))
        fast = fast + ops.einsum("bhv,bhk->bhvk", error, key)
        y = ops.einsum("bhvk,bhk->bhv", fast, ops.softmax(query))
        return ops.reshape(y, (-1, self.units)), [ops.reshape(fast, (-1, self.state_size))]


class RelationalMemory(Cell):
    """Santoro and others (2018): slots attend to each other and to the input, with two heads."""

    SLOTS, HEADS = 12, 2

    @property
    def state_size(self):
        return self.SLOTS * self.units

    def build(self, shape):
        self.embed = self.built_layer(layers.Dense, shape[-1], self.units)
        self.linear = self.built_layer(layers.Dense, self.units, 3 * self.units)
        self.gate = self.built_layer(layers.Dense, self.units, self.units, "sigmoid")

    def call(self, x, states):
        slots = ops.reshape(states[0], (-1, self.SLOTS, self.units))
        both = self.linear(ops.concatenate([slots, self.embed(x)[:, None]], 1))
        both = ops.reshape(both, (-1, self.SLOTS + 1, self.HEADS, 3 * self.units // self.HEADS))
        query, key, value = ops.split(ops.transpose(both, (0, 2, 1, 3)), 3, -1)
        shares = ops.softmax(query[:, :, :-1] @ ops.swapaxes(key, -1, -2) * self.units**-0.5)
        new = ops.reshape(ops.swapaxes(shares @ value, 1, 2), (-1, self.SLOTS, self.units))
        slots = ops.reshape(
            slots + self.gate(slots) * (ops.tanh(new) - slots), (-1, self.state_size)
        )
        return slots, [slots]


class LowRankLSTM(Cell):
    """Each gate's recurrent matrix is the product of two thin ones."""

    RANK = 8

    @property
    def state_size(self):
        return [self.units] * 2

    def build(self, shape):
        self.linear = self.built_layer(layers.Dense, shape[-1], 4 * self.units)
        self.down = [self.weight(self.units, self.RANK) for _ in range(4)]
        self.up = [self.weight(self.RANK, self.units) for _ in range(4)]

    def call(self, x, states):
        h, c = states
        parts = zip(ops.split(self.linear(x), 4, axis=1), self.down, self.up, strict=True)
        i, f, g, o = (a + h @ down @ up for a, down, up in parts)
        c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
        h = ops.sigmoid(o) * ops.tanh(c)
        return h, [h, c]


class WeightDropRNN(Cell):
    """Wan and others (2013): each step draws which recurrent weights count."""

    def build(self, shape):
        self.linear = self.built_layer(layers.Dense, shape[-1], self.units)
        self.recurrent_kernel = self.weight(self.units, self.units)
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, x, states):
        kernel = keras.random.dropout(
            ops.convert_to_tensor(self.recurrent_kernel), 0.2, seed=self.seeds
        )
        h = ops.tanh(self.linear(x) + states[0] @ kernel)
        return h, [h]
