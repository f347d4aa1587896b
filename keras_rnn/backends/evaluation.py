"""Computes a step's expressions in plain operations, for second derivatives and for export."""

from collections.abc import Callable
from typing import Any

from keras import backend, ops

from keras_rnn.backends.recurrence import States, Tensor, restore_dtype
from keras_rnn.compiler import boxes, convolution
from keras_rnn.compiler.expressions import Node, Step, ancestors

_AS_IN_KERAS = (
    "sign floor round sqrt exp expm1 log log1p tanh sigmoid softplus erf sin cos "
    "add subtract multiply divide power reciprocal rsqrt less less_equal equal"
)

# Where a function has a corner, the frameworks' own gradients differ. These have the kernel's.
_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(ops, name) for name in _AS_IN_KERAS.split()},
    **{name: getattr(ops, f"arc{name[1:]}") for name in ("asin", "acos", "asinh", "atan2")},
    "negate": ops.negative,
    "abs": lambda x: x * ops.sign(x),
    "maximum": lambda a, b: ops.where((a >= b) | ops.isnan(a), a, b),
    "minimum": lambda a, b: ops.where((a <= b) | ops.isnan(a), a, b),
    "erfc": lambda x: 1 - ops.erf(x),
    "modulo": ops.mod,
    "multiply_no_nan": lambda a, b: ops.where(ops.equal(b, 0), ops.zeros_like(a), a) * b,
    "select": lambda condition, a, b: ops.where(ops.not_equal(condition, 0), a, b),
    "stop": ops.stop_gradient,
}
# These work on (B, outer, count or 1, inner).
_ALONG: dict[str, Callable[[Tensor, int], Tensor]] = {
    "spread": lambda x, count: ops.tile(x, [1, 1, count, 1]),
    "sum": lambda x, _: ops.sum(x, 2),
    "max": lambda x, _: ops.amax(x, 2),
    "cumsum": lambda x, _: ops.cumsum(x, 2),
    "reverse_cumsum": lambda x, _: ops.flip(ops.cumsum(ops.flip(x, 2), 2), 2),
    "argsort": lambda x, _: ops.argsort(-x, 2),
}


def evaluate(
    step: Step, parameters: list[Tensor], inputs: list[Tensor], states: States
) -> tuple[list[Tensor], States]:
    """Returns the outputs and the new states. Every tensor but a parameter is (B, width)."""
    batch, like = ops.shape(inputs[0])[0], inputs[0]
    leaves = {"input": inputs, "state": states}

    def parameter(number: int) -> Tensor:
        return ops.reshape(parameters[number], step.parameters[number][:2])

    def compute(node: Node, known: dict[Node, Tensor]) -> Tensor:
        operation, sizes = node.operation, node.sizes
        arguments = [known[argument] for argument in node.arguments]
        if operation in leaves:
            return leaves[operation][sizes[0]]
        if operation == "constant":
            return ops.full((batch, node.width), sizes[0], backend.standardize_dtype(like.dtype))
        if operation == "parameter":
            return ops.broadcast_to(parameter(sizes[0]), (batch, node.width))
        if operation in _ELEMENTWISE:
            return _ELEMENTWISE[operation](*arguments)
        x = arguments[0]
        if operation in _ALONG:
            outer, count, inner = sizes
            x = ops.reshape(x, (batch, outer, 1 if operation == "spread" else count, inner))
            return ops.reshape(_ALONG[operation](x, count), (batch, node.width))
        if operation == "slice":
            return x[:, sizes[0] : sizes[0] + node.width]
        if operation == "concatenate":
            return ops.concatenate(arguments, 1)
        if operation == "interleave":
            pairs = zip(arguments, node.arguments, strict=True)
            lines = [ops.reshape(a, (batch, sizes[0], n.width // sizes[0])) for a, n in pairs]
            return ops.reshape(ops.concatenate(lines, 2), (batch, node.width))
        if operation == "gather":
            return ops.take(x, boxes.positions(node), 1)
        if operation == "convolution":
            return convolution.plainly(node, x, parameter(sizes[0]), ops)
        if operation == "pick":
            return ops.take_along_axis(x, ops.cast(arguments[1], "int32"), 1)
        if operation == "lookup":
            return ops.take(parameter(sizes[0]), ops.cast(x[:, 0], "int32"), 0)
        if operation == "matrix_product":
            rows, depth, columns, flipped = sizes
            a = _matrices(x, batch, rows, depth, flipped & 1)
            b = _matrices(arguments[1], batch, depth, columns, flipped & 2)
            return ops.reshape(a @ b, (batch, node.width))
        if operation == "product":
            return x @ parameter(sizes[0])[sizes[1] : sizes[1] + sizes[2]]
        return with_own_gradient(node, arguments, known)

    def with_own_gradient(node: Node, arguments: list[Tensor], known: dict[Node, Tensor]) -> Tensor:
        upstream, *gradients = (step.graph.nodes[number] for number in node.sizes)
        # What the gradient reads is an argument, since JAX may call it when this trace has ended.
        later = {upstream}
        for x in (behind := ancestors(gradients, stop_at=known)):
            later |= set() if later.isdisjoint(x.arguments) else {x}
        read = [x for x in behind if x not in later]

        @ops.custom_gradient
        def identity(*given: Tensor) -> tuple[Tensor, Any]:
            def gradient(*last: Tensor, **named: Tensor) -> Any:
                d = named.get("upstream", last[-1] if last else None)  # PyTorch names it.
                inner = dict(zip(read, given[len(arguments) :], strict=True))
                shares = values(gradients, {**inner, upstream: d})
                return ops.zeros_like(d), *shares, *map(ops.zeros_like, given[len(arguments) :])

            return given[0] * 1, gradient

        return identity(*arguments, *values(read, known))

    def values(nodes: list[Node], known: dict[Node, Tensor]) -> list[Tensor]:
        for node in ancestors(nodes, stop_at=known):
            if node not in known:
                known[node] = restore_dtype(compute(node, known), like)
        return [known[node] for node in nodes]

    results = values([*step.outputs, *step.new_states], {})
    return results[: len(step.outputs)], results[len(step.outputs) :]


def _matrices(x: Tensor, batch: Any, rows: int, columns: int, is_transposed: int) -> Tensor:
    if is_transposed:
        return ops.swapaxes(_matrices(x, batch, columns, rows, False), 2, 3)
    return ops.reshape(x, (batch, x.shape[1] // (rows * columns), rows, columns))
