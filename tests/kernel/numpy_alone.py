"""The C API runs a GRU as the converter does. For an environment that has only numpy."""

import numpy as np

from keras_rnn import weights
from keras_rnn.kernel import api

random = np.random.default_rng(0)
buffer, x = random.normal(0, 0.4, 150), random.normal(size=(4, 9, 3))
expected = weights.from_cudnn(buffer, "gru", 3, 5).run(x)


def in_keras_order(blocks):
    r, z, n = np.split(blocks, 3)
    return np.concatenate([z, r, n]).T


w_input, w_recur, b_input, b_recur = np.split(buffer, [45, 120, 135])
kernels = in_keras_order(w_input.reshape(15, 3)), in_keras_order(w_recur.reshape(15, 5))
bias = np.stack([in_keras_order(b_input), in_keras_order(b_recur)])
outputs = api.forward(api.Problem("gru", x, [np.zeros((4, 5))], *kernels, bias)).outputs
assert outputs.shape == expected.shape
assert np.abs(outputs - expected).max() < 1e-12
print("equal")
