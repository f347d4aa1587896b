"""Rewrites a LiteRT file so that TFLite Micro runs it too, with the same results in LiteRT.

The converter chooses the operators, also for Keras's own layers, so this is done after it.
"""

import contextlib
import copy
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_litert.tools import flatbuffer_utils

Code, Type = schema.BuiltinOperator, schema.TensorType
_FLOAT = {"type": Type.FLOAT32, "quantization": None, "buffer": 0}  # Buffer 0 is empty.
# Micro lacks these for booleans, and so for masks. Each has its counterpart for numbers.
_ON_NUMBERS = {code: code for code in (Code.GATHER, Code.REVERSE_V2, Code.TRANSPOSE, Code.UNPACK)}
_ON_NUMBERS[Code.REDUCE_ANY] = Code.REDUCE_MAX
_COMPARISONS = (
    Code.EQUAL,
    Code.NOT_EQUAL,
    Code.GREATER,
    Code.GREATER_EQUAL,
    Code.LESS,
    Code.LESS_EQUAL,
)


class Editor:
    """An editor makes tensors and operators for one graph of a file."""

    def __init__(self, model: Any, graph: Any) -> None:
        self.model, self.graph = model, graph

    def tensor_like(self, index: int, **changes: Any) -> int:
        self.graph.tensors.append(tensor := copy.copy(self.graph.tensors[index]))
        vars(tensor).update(changes)
        return len(self.graph.tensors) - 1

    def constant(self, value: np.ndarray) -> int:
        tensor, buffer = schema.TensorT(), schema.BufferT()
        tensor.shape, tensor.type = list(value.shape), getattr(Type, value.dtype.name.upper())
        tensor.buffer, buffer.data = len(self.model.buffers), np.frombuffer(value.tobytes(), "u1")
        self.model.buffers.append(buffer)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def operator(self, code: int, inputs: list[int], *outputs: int, like: Any = None) -> Any:
        """Returns an operator, with the options of `like`. It is not yet in the graph."""
        codes = list(map(_code, self.model.operatorCodes))
        if code not in codes:
            entry = schema.OperatorCodeT()
            entry.builtinCode = code
            entry.deprecatedBuiltinCode = min(code, Code.PLACEHOLDER_FOR_GREATER_OP_CODES)
            self.model.operatorCodes.append(entry)
        operator = copy.copy(like) if like else schema.OperatorT()
        operator.opcodeIndex = [*codes, code].index(code)
        operator.inputs, operator.outputs = inputs, list(outputs)
        return operator


def adapt(model: Any) -> None:
    _record_shapes(model)
    for graph in model.subgraphs:
        editor, operators = Editor(model, graph), graph.operators or []
        graph.operators = [new for old in operators for new in _replaced(editor, old)]
    # People read from this list which operators they have to register.
    operators = [operator for graph in model.subgraphs for operator in graph.operators]
    used = sorted({operator.opcodeIndex for operator in operators})
    model.operatorCodes = [model.operatorCodes[index] for index in used]
    for operator in operators:
        operator.opcodeIndex = used.index(operator.opcodeIndex)


def _record_shapes(model: Any) -> None:
    """Stores the shapes for one row. Micro infers none, and the converter puts 1 for unknowns."""
    lite = Interpreter(
        model_content=bytes(flatbuffer_utils.convert_object_to_bytearray(model)),
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    with contextlib.suppress(RuntimeError):  # A file for any length may not take a single frame.
        lite.allocate_tensors()
        shapes = {one["index"]: list(one["shape"]) for one in lite.get_tensor_details()}
        for index, tensor in enumerate(model.subgraphs[0].tensors):
            if -1 in _sizes(tensor):
                tensor.shape = shapes.get(index, tensor.shape)


def _replaced(editor: Editor, old: Any) -> list[Any]:
    """Returns the operators that do the work of one, in a way that Micro knows."""
    code, tensors = _code(editor.model.operatorCodes[old.opcodeIndex]), editor.graph.tensors
    # Micro aborts if it compares int8 numbers whose steps are 1 or more.
    if code in _COMPARISONS and any(_scale(tensors[x]) >= 1 for x in old.inputs):
        floats = [editor.tensor_like(x, **_FLOAT) for x in old.inputs]
        pairs = zip(old.inputs, floats, strict=True)
        widening = [editor.operator(Code.DEQUANTIZE, [x], y) for x, y in pairs]
        return [*widening, editor.operator(code, floats, *old.outputs)]
    if code not in (*_ON_NUMBERS, Code.EXPAND_DIMS, Code.SELECT, Code.SELECT_V2, Code.TILE):
        return [old]
    (x, *others), y = old.inputs, old.outputs[0]
    given, sizes, dtype = _sizes(tensors[x]), _sizes(tensors[y]), tensors[y].type
    if code in _ON_NUMBERS and dtype == Type.BOOL:
        return _on_numbers(editor, old, _ON_NUMBERS[code])
    # Micro adds no axis to masks or tokens, and RESHAPE takes every type.
    if code == Code.EXPAND_DIMS and sizes and sizes.count(-1) < 2:
        return [editor.operator(Code.RESHAPE, [x, editor.constant(np.array(sizes, "int32"))], y)]
    if code in (Code.SELECT, Code.SELECT_V2) and dtype == Type.INT32 and given == sizes:
        return _select_integers(editor, old)
    # Micro lacks SELECT, which differs only in how it spreads a condition with fewer axes.
    if code == Code.SELECT and len(given) == len(sizes):
        return [editor.operator(Code.SELECT_V2, [x, *others], y)]
    # Keras's loop repeats a mask for each unit, which broadcasting does too.
    if code == Code.TILE and dtype == Type.BOOL:
        data = editor.model.buffers[tensors[others[0]].buffer].data
        if data is not None and tensors[others[0]].type == Type.INT32 and len(sizes) <= 4:
            counts = np.frombuffer(bytes(data), "int32")
            if all(1 in pair for pair in zip(given, counts, strict=True)):
                falses = editor.constant(np.zeros(counts, bool))
                return [editor.operator(Code.LOGICAL_OR, [x, falses], y)]
    return [old]


def _on_numbers(editor: Editor, old: Any, code: int) -> list[Any]:
    """Runs an operator on zeros and ones in place of booleans."""
    x, *others = old.inputs
    numbers, *results = (editor.tensor_like(one, **_FLOAT) for one in (x, *old.outputs))
    zero, pairs = editor.constant(np.zeros((), "float32")), zip(results, old.outputs, strict=True)
    return [
        editor.operator(Code.CAST, [x], numbers),
        editor.operator(code, [numbers, *others], *results, like=old),
        *(editor.operator(Code.GREATER, [result, zero], y) for result, y in pairs),
    ]


def _select_integers(editor: Editor, old: Any) -> list[Any]:
    """Selects by `c * a + (not c) * b`. `Embedding` selects so that negative tokens wrap around."""
    (condition, *choices), (y,) = old.inputs, old.outputs
    opposite, terms = editor.tensor_like(condition), [editor.tensor_like(y) for _ in choices]
    operators = [editor.operator(Code.LOGICAL_NOT, [condition], opposite)]
    for is_chosen, choice, term in zip((condition, opposite), choices, terms, strict=True):
        operators.append(editor.operator(Code.CAST, [is_chosen], factor := editor.tensor_like(y)))
        operators.append(editor.operator(Code.MUL, [factor, choice], term))
    return [*operators, editor.operator(Code.ADD, terms, y)]


def _code(entry: Any) -> int:
    return flatbuffer_utils.get_builtin_code_from_operator_code(entry)


def _scale(tensor: Any) -> float:
    scales = tensor.quantization and tensor.quantization.scale
    return 0 if scales is None else max(scales, default=0)


def _sizes(tensor: Any) -> list[int]:
    """Returns a tensor's shape, with -1 for each size that may change."""
    sizes = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
    return [] if sizes is None else list(sizes)
