"""The values in an ONNX graph that do not depend on its inputs."""

from pathlib import Path
from typing import Any

from keras_rnn.weights import limits
from keras_rnn.weights.core import Array

# What exporters compute weights with. Each has a result whose size is known before it runs.
_OPERATORS = frozenset(
    """Add Cast CastLike Concat ConstantOfShape DequantizeLinear Div Equal Expand Flatten Gather
    Identity Mul Neg Pad Pow QuantizeLinear Reciprocal ReduceL2 ReduceSum Reshape Shape Slice Split
    Sqrt Squeeze Sub Tile Transpose Unsqueeze Where""".split()  # noqa: SIM905
)
_LONGEST_SHAPE = 64  # shape inference needs the values of shapes and axes, not of weights


class Values:
    """Evaluates the names of one graph, and of the graphs around it, when they are asked for."""

    def __init__(
        self, graph: Any, opset: int, path: Path | None, outer: "Values | None" = None
    ) -> None:
        self._opset, self._path, self._outer = opset, path, outer
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._nodes = {name: node for node in graph.node for name in node.output}
        self._inputs = {value.name for value in graph.input}
        self._known: dict[str, Array] = {}

    def inside(self, subgraph: Any) -> "Values":
        return Values(subgraph, self._opset, self._path, self)

    def __getitem__(self, name: str) -> Array:
        if name in self._known:
            return self._known[name]
        if name in self._tensors:
            self._known[name] = self._array(self._tensors[name])
        elif name in self._nodes:
            node = self._nodes[name]
            self._known.update(zip(node.output, self._evaluate(node), strict=True))
        elif self._outer and name not in self._inputs:
            return self._outer[name]
        else:
            raise ValueError(
                f"The weights depend on the input {name!r}, so the model does not hold them. "
                "Export it with its parameters."
            )
        return self._known[name]

    def _array(self, tensor: Any) -> Array:
        import onnx

        item_bytes = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        limits.check_size(tensor.name, tensor.dims, item_bytes)
        folder = ""
        if onnx.external_data_helper.uses_external_data(tensor):
            if self._path is None:
                raise ValueError(f"{tensor.name} is in an external file. Use `load` with the path.")
            stored, tensor = tensor, onnx.TensorProto()
            tensor.CopyFrom(stored)
            (location,) = (item for item in tensor.external_data if item.key == "location")
            file = limits.beside(self._path, location.value)
            folder, location.value = str(file.parent), file.name
        with limits.as_damage():
            return onnx.numpy_helper.to_array(tensor, folder)

    def _evaluate(self, node: Any) -> list[Array]:
        from onnx.reference import ReferenceEvaluator

        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return [self._array(node.attribute[0].t)]
        if node.domain not in ("", "ai.onnx") or node.op_type not in {"Constant", *_OPERATORS}:
            raise ValueError(
                f"The weights are computed by a {node.op_type} node, which is not evaluated. "
                "Export the model with constant folding."
            )
        inputs = {name: self[name] for name in node.input if name}
        self._check_result_sizes(node, inputs)
        return ReferenceEvaluator(node, opsets={node.domain: self._opset}).run(None, inputs)

    def _check_result_sizes(self, node: Any, inputs: dict[str, Array]) -> None:
        from onnx import defs, helper, numpy_helper, shape_inference

        results = shape_inference.infer_node_outputs(
            defs.get_schema(node.op_type, self._opset),
            node,
            {
                name: helper.make_tensor_type_proto(
                    helper.np_dtype_to_tensor_dtype(a.dtype), a.shape
                )
                for name, a in inputs.items()
            },
            {
                n: numpy_helper.from_array(a, n)
                for n, a in inputs.items()
                if a.size <= _LONGEST_SHAPE
            },
        )
        for name, result in results.items():
            tensor = result.tensor_type
            item_bytes = helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize
            limits.check_size(name, [size.dim_value for size in tensor.shape.dim], item_bytes)
