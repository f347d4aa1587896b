"""Writes the real Fourier transforms as matrix products, since ONNX has no complex numbers.

Each handler reaches past a complex tensor to the real ones before it, and so leaves it unused.
"""

from typing import Any

import numpy as np
from tf2onnx import utils


def _product(graph: Any, x: str, matrix: np.ndarray) -> str:
    dtype = utils.map_onnx_to_numpy_type(graph.get_dtype(x))
    constant = graph.make_const(utils.make_name("fourier"), matrix.astype(dtype))
    return graph.make_node("MatMul", [x, constant.output[0]]).output[0]


def _size(transform: Any) -> int:
    return transform.inputs[1].get_tensor_value()[0]


def _part(graph: Any, node: Any, *_: Any) -> None:
    if (transform := node.inputs[0]).type == "RFFT":
        x = transform.input[0]
        matrix = np.fft.rfft(np.eye(graph.get_shape(x)[-1]), _size(transform))
        part = matrix.real if node.type == "Real" else matrix.imag
        _become(graph, node, "Identity", [_product(graph, x, part)])


def _inverse(graph: Any, node: Any, *_: Any) -> None:
    if (joined := node.inputs[0]).type == "Complex":
        terms = [
            _product(graph, x, np.fft.irfft(unit * np.eye(graph.get_shape(x)[-1]), _size(node)))
            for x, unit in zip(joined.input, (1, 1j), strict=True)
        ]
        _become(graph, node, "Add", terms)


def _become(graph: Any, node: Any, kind: str, inputs: list[str]) -> None:
    node.type = kind
    node.attr.clear()
    graph.replace_inputs(node, inputs)


HANDLERS: dict[str, Any] = {"Real": (_part, []), "Imag": (_part, []), "IRFFT": (_inverse, [])}
