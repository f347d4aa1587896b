"""Cells made of random operations, from a seed."""

import keras
import numpy as np
from keras import ops

# Each keeps values near 1 and has no pole, so that rounding errors do not grow.
UNARY = [
    *(ops.tanh, ops.sigmoid, ops.softplus, ops.relu, ops.silu, ops.gelu, ops.elu, ops.softsign),
    *(ops.abs, ops.sin, ops.negative, ops.stop_gradient, ops.softmax, ops.hard_sigmoid),
    lambda a: 1 - a,
    lambda a: ops.clip(a, -0.4, 0.6),
    lambda a: ops.exp(-ops.square(a)),
    lambda a: ops.cumsum(a, axis=1) / a.shape[1],
    lambda a: a - ops.mean(a, axis=1, keepdims=True),
    lambda a: a * ops.rsqrt(0.5 + ops.mean(a * a, axis=1, keepdims=True)),
    lambda a: ops.max(a, axis=1, keepdims=True),
    lambda a: ops.sum(a, axis=1, keepdims=True) / 4,
    lambda a: ops.flip(a, axis=1),
]
BINARY = [
    *(ops.add, ops.add, ops.subtract, ops.maximum, ops.minimum),
    lambda a, b: ops.tanh(a) * b,
    lambda a, b: a - ops.sigmoid(a) * b,
    lambda a, b: a / (1 + b * b),
    lambda a, b: ops.where(a > 0.123, a, b),
]
# Around the widths of vectors, where values share memory or need padding.
WIDTHS = 1, 2, 5, 8, 15, 16, 17, 32, 48


class RandomCell(keras.Layer):
    def __init__(self, seed, **kwargs):
        super().__init__(**kwargs)
        self.seed = seed
        random = np.random.default_rng(seed)
        self.state_size = [int(n) for n in random.choice(WIDTHS, random.integers(1, 4))]
        self.output_size = int(random.choice([self.state_size[0], random.choice(WIDTHS)]))

    def build(self, shape):
        self.parts, self.is_planning = [], True
        self.call(ops.ones((1, shape[-1]), self.dtype), self.get_initial_state(1))
        self.is_planning = False

    def get_initial_state(self, batch_size):
        return [ops.zeros((batch_size, size), self.dtype) for size in self.state_size]

    def call(self, x, states):
        random, made = np.random.default_rng([self.seed, 1]), {}
        values = [x, *states]

        def weight(*shape):
            """One of a shape that is there already is often shared."""
            if shape not in made or random.random() < 0.7:
                count = made["count"] = made.get("count", 0) + 1
                if self.is_planning:
                    self.parts.append(self.add_weight(shape=shape))
                made[shape] = self.parts[count - 1]
            return ops.convert_to_tensor(made[shape])

        def pick(width=None):
            """A recent value, made as wide as is wanted in one of several ways."""
            a = values[max(len(values) - random.geometric(0.25), random.integers(len(values)) // 2)]
            if width in (None, a.shape[1]):
                return a
            if a.shape[1] > width and random.random() < 0.6:
                start = int(random.integers(a.shape[1] - width + 1))
                return a[:, start : start + width]
            return ops.matmul(a, weight(a.shape[1], width))

        def grow():
            a, kind = pick(), random.integers(10)
            width = a.shape[1]
            if kind < 3:
                return UNARY[random.integers(len(UNARY))](a)
            if kind < 6:
                other = [lambda: pick(width), lambda: pick(1), lambda: weight(width)]
                return BINARY[random.integers(len(BINARY))](a, other[random.choice([0, 0, 1, 2])]())
            if kind == 6 and width < 100:
                return ops.concatenate([a, pick(), pick()][: random.integers(2, 4)], axis=1)
            if kind == 7 and width % 2 == 0:
                halves = ops.reshape(a, (-1, 2, width // 2))
                scale = ops.mean(halves, axis=int(random.integers(1, 3)), keepdims=True)
                return ops.reshape(halves * ops.tanh(scale), (-1, width))
            new = int(random.choice(WIDTHS))
            return ops.matmul(a, weight(width, new)) + pick(new) + weight(new)

        for _ in range(random.integers(3, 22)):
            values.append(grow())
        new_states = []
        for size in self.state_size:
            # Now and then a state is passed on as it is, or takes another's place.
            same = [state for state in states if state.shape[1] == size]
            is_old = random.random() < 0.15
            new_states.append(same[random.integers(len(same))] if is_old else ops.tanh(pick(size)))
            values.append(new_states[-1])
        is_state = self.output_size == self.state_size[0] and random.random() < 0.7
        return new_states[0] if is_state else pick(self.output_size), new_states
