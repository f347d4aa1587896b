"""The kernel alone, through its C API. It needs numpy and no framework."""

from collections.abc import Callable
from typing import Any

import numpy as np
from cases import Case

from keras_rnn.kernel import api


def c_api(case: Case) -> Callable[[], Any]:
    batch, steps, _, units = case.shape
    zeros = [np.zeros((batch, units), "float32")] * (2 if case.layer == "LSTM" else 1)
    problem = api.Problem(
        case.layer.lower(), case.x(), zeros, *case.weights(), threads=case.threads
    )
    if not case.training:
        return lambda: [api.forward(problem).outputs]
    upstream = case.normal(batch, steps, units)

    def train() -> Any:
        results = api.forward(problem, save=True)
        return api.backward(problem, results, upstream, zeros, input_gradient=False)[2:]

    return train
