"""A plain GRU and LSTM in the other frameworks. Each returns what Keras would."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from cases import Case

# A peer may return its own layout from the timed call, and a function that converts it.
Prepared = Callable[[], Any] | tuple[Callable[[], Any], Callable[[Any], list[np.ndarray]]]


def _swap_gates(array: np.ndarray) -> np.ndarray:
    first, second, candidate = np.split(array, 3, axis=-1)
    return np.concatenate([second, first, candidate], axis=-1)


def pytorch(case: Case) -> Prepared:
    """On a CPU, PyTorch hands an LSTM to oneDNN, and runs a GRU step by step."""
    import torch

    is_gru = case.layer == "GRU"
    reorder = _swap_gates if is_gru else np.asarray
    module = getattr(torch.nn, case.layer)(*case.shape[2:], batch_first=True)
    kernel, recurrent_kernel, bias = map(reorder, case.weights())
    biases = bias if is_gru else (bias, np.zeros_like(bias))
    parameters = list(module.parameters())
    for parameter, array in zip(parameters, (kernel.T, recurrent_kernel.T, *biases), strict=True):
        parameter.data = torch.tensor(np.ascontiguousarray(array))
    x = torch.tensor(case.x())
    upstream = torch.tensor(case.normal(*case.shape[:2], case.shape[3]))

    def forward() -> list[torch.Tensor]:
        if case.threads:
            torch.set_num_threads(case.threads)
        return [module(x)[0]]

    if not case.training:
        return torch.inference_mode()(forward)

    def convert(gradients: list[torch.Tensor]) -> list[np.ndarray]:
        d_bias = torch.stack(gradients[2:]) if is_gru else gradients[2]
        return [reorder(array.numpy()) for array in (gradients[0].T, gradients[1].T, d_bias)]

    return lambda: torch.autograd.grad(forward(), parameters, upstream), convert


def jax_scan(case: Case) -> Prepared:
    """`jit` of `lax.scan`, with the input product taken out of the loop."""
    import jax
    import jax.numpy as jnp

    def forward(weights: list[jax.Array], x: jax.Array) -> list[jax.Array]:
        kernel, recurrent_kernel, bias = weights

        def gru_step(h: jax.Array, a: jax.Array) -> tuple[jax.Array, jax.Array]:
            a_z, a_r, a_n = jnp.split(a, 3, axis=-1)
            b_z, b_r, b_n = jnp.split(h @ recurrent_kernel + bias[1], 3, axis=-1)
            z, r = jax.nn.sigmoid(a_z + b_z), jax.nn.sigmoid(a_r + b_r)
            h = z * h + (1 - z) * jnp.tanh(a_n + r * b_n)
            return h, h

        def lstm_step(states: Any, a: jax.Array) -> tuple[Any, jax.Array]:
            h, c = states
            i, f, g, o = jnp.split(a + h @ recurrent_kernel, 4, axis=-1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        h, products = jnp.zeros((case.shape[0], case.shape[3])), x.swapaxes(0, 1) @ kernel
        if case.layer == "GRU":
            return [jax.lax.scan(gru_step, h, products + bias[0])[1].swapaxes(0, 1)]
        return [jax.lax.scan(lstm_step, (h, h), products + bias)[1].swapaxes(0, 1)]

    def train(weights: list[jax.Array], x: jax.Array, upstream: jax.Array) -> list[jax.Array]:
        return jax.vjp(lambda weights: forward(weights, x), weights)[1]([upstream])[0]

    upstream = [case.normal(*case.shape[:2], case.shape[3])] if case.training else []
    arguments = jax.device_put([case.weights(), case.x(), *upstream])
    function = jax.jit(train if case.training else forward)
    return lambda: jax.block_until_ready(function(*arguments))


def _onnx_model(case: Case) -> bytes:
    """One node. It is time-major, and the peers get their input that way for free."""
    from onnx import TensorProto, helper, numpy_helper

    batch, steps, features, units = case.shape
    kernel, recurrent_kernel, bias = case.weights()
    attributes = {"linear_before_reset": 1}
    if case.layer == "LSTM":  # ONNX has the gates in the order i, o, f, g, and two biases
        order = np.arange(4 * units).reshape(4, units)[[0, 3, 1, 2]].ravel()
        kernel, recurrent_kernel, attributes = kernel[:, order], recurrent_kernel[:, order], {}
        bias = np.stack([bias[order], np.zeros_like(bias)])
    constants = {"W": kernel.T[None], "R": recurrent_kernel.T[None], "B": bias.reshape(1, -1)}
    node = helper.make_node(case.layer, ["X", *constants], ["Y"], hidden_size=units, **attributes)
    graph = helper.make_graph(
        [node],
        case.layer,
        [helper.make_tensor_value_info("X", TensorProto.FLOAT, (steps, batch, features))],
        [helper.make_tensor_value_info("Y", TensorProto.FLOAT, (steps, 1, batch, units))],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    return model.SerializeToString()


def _batch_major(outputs: Any) -> list[np.ndarray]:
    return [outputs[0][:, 0].swapaxes(0, 1)]


def on_one_thread(path: Path) -> Any:
    """Opens a file in ONNX Runtime."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def onnx_runtime(case: Case) -> Prepared:
    import onnxruntime

    session = onnxruntime.InferenceSession(_onnx_model(case), providers=["CPUExecutionProvider"])
    inputs = {"X": case.x().swapaxes(0, 1).copy()}
    return lambda: session.run(None, inputs), _batch_major


def open_vino(case: Case) -> Prepared:
    import openvino

    core = openvino.Core()
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    model = core.compile_model(core.read_model(_onnx_model(case)), "CPU", settings)
    request, x = model.create_infer_request(), case.x().swapaxes(0, 1).copy()
    return lambda: request.infer(x, share_inputs=True, share_outputs=True), _batch_major
