"""Computes a step's expressions in TensorFlow's plain operations, for second derivatives."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_rnn.backends.recurrence import States, Tensor
from keras_rnn.compiler.expressions import FORMULAS, Node, Step, ancestors

_AS_IN_TENSORFLOW = (
    "abs sign floor round sqrt exp expm1 log log1p tanh sigmoid softplus erf erfc sin cos "
    "add subtract multiply divide maximum minimum atan2"
)


def _comparison(name: str) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: tf.cast(getattr(tf.math, name)(a, b), a.dtype)


_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(tf.math, name) for name in (*_AS_IN_TENSORFLOW.split(), *FORMULAS)},
    **{name: _comparison(name) for name in ("less", "less_equal", "equal")},
    "negate": tf.negative,
    "power": tf.pow,
    "modulo": tf.math.floormod,
    "select": lambda condition, a, b: tf.where(condition != 0, a, b),
    "stop": tf.stop_gradient,
}
# On (B, outer, count or 1, inner).
_ALONG: dict[str, Callable[[Tensor, int], Tensor]] = {
    "spread": lambda x, count: tf.tile(x, [1, 1, count, 1]),
    "sum": lambda x, _: tf.reduce_sum(x, 2),
    "max": lambda x, _: tf.reduce_max(x, 2),
    "cumsum": lambda x, _: tf.cumsum(x, 2),
    "reverse_cumsum": lambda x, _: tf.cumsum(x, 2, reverse=True),
    "argsort": lambda x, _: tf.cast(tf.argsort(x, 2, "DESCENDING", stable=True), x.dtype),
}


def evaluate(
    step: Step, parameters: list[Tensor], inputs: list[Tensor], states: States
) -> tuple[list[Tensor], States]:
    """Returns the outputs and the new states. Every tensor but a parameter is (B, width)."""
    batch, dtype = tf.shape(inputs[0])[0], inputs[0].dtype
    leaves = {"input": inputs, "state": states}

    def parameter(number: int) -> Tensor:
        return tf.reshape(parameters[number], step.parameters[number][:2])

    def compute(node: Node, known: dict[Node, Tensor]) -> Tensor:
        operation, sizes = node.operation, node.sizes
        arguments = [known[argument] for argument in node.arguments]
        if operation in leaves:
            return leaves[operation][sizes[0]]
        if operation in ("constant", "parameter"):
            row = tf.constant(sizes[0], dtype) if operation == "constant" else parameter(sizes[0])
            return tf.broadcast_to(row, [batch, node.width])
        if operation in _ELEMENTWISE:
            return _ELEMENTWISE[operation](*arguments)
        x = arguments[0]
        if operation in _ALONG:
            outer, count, inner = sizes
            x = tf.reshape(x, [batch, outer, 1 if operation == "spread" else count, inner])
            return tf.reshape(_ALONG[operation](x, count), [batch, node.width])
        if operation == "slice":
            return x[:, sizes[0] : sizes[0] + node.width]
        if operation == "concatenate":
            return tf.concat(arguments, 1)
        if operation == "pick":
            return tf.gather(x, tf.cast(arguments[1], tf.int32), batch_dims=1)
        if operation == "lookup":
            return tf.gather(parameter(sizes[0]), tf.cast(x[:, 0], tf.int32))
        if operation == "product":
            return x @ parameter(sizes[0])[sizes[1] : sizes[1] + sizes[2]]
        return with_own_gradient(node, arguments, known)

    def with_own_gradient(node: Node, arguments: list[Tensor], known: dict[Node, Tensor]) -> Tensor:
        upstream, *gradients = (step.graph.nodes[number] for number in node.sizes)

        @tf.custom_gradient
        def identity(result: Tensor, *_: Tensor) -> tuple[Tensor, Any]:
            return tf.identity(result), lambda d: [None, *values(gradients, {**known, upstream: d})]

        return identity(*arguments)

    def values(nodes: list[Node], known: dict[Node, Tensor]) -> list[Tensor]:
        for node in ancestors(nodes, stop_at=known):
            if node not in known:
                known[node] = compute(node, known)
        return [known[node] for node in nodes]

    results = values([*step.outputs, *step.new_states], {})
    return results[: len(step.outputs)], results[len(step.outputs) :]
