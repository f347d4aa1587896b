"""Records one step of a cell as a flat list of JAX's primitives, and runs any of them again."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from keras_rnn.backends import tracing
from keras_rnn.backends.recurrence import Tensor
from keras_rnn.backends.tracing import Effect, Kind, Spec, StepFunction, Value, ops_behind
from keras_rnn.compiler.primitives import ANY_BATCH, is_float, stands_for_any_batch
from keras_rnn.compiler.refusal import NotCompiled

# Each of these calls the function under this parameter.
_CALLS = {
    **dict.fromkeys(("jit", "pjit", "checkpoint", "remat", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "core_call"), "call_jaxpr"),
}
# These of JAX's own functions have a rule for their derivative, or work on the bits of a float.
_KNOWN: dict[Any, Callable[..., Tensor]] = {
    **{name: getattr(jax.nn, name) for name in ("relu", "relu6")},
    **{name: getattr(jnp, name) for name in ("logaddexp", "signbit")},
}
# A longer function of the weights alone stays whole, since an eager call then runs it at once.
_MOST_INLINED = 4
_EFFECTS = {
    Effect.SUM: "add add_any sub neg select_n broadcast expand reshape transpose squeeze slice "
    "split concatenate pad rev reduce_sum cumsum convert_element_type stop_gradient copy",
    Effect.PRODUCT: "mul dot_general",
    Effect.QUOTIENT: "div",
    Effect.MAXIMUM: "max",
    Effect.MINIMUM: "min",
    Effect.THROUGH_ZERO: "abs sign square sqrt tanh relu round reduce_max reduce_min",
}


@dataclass(eq=False)
class Op(tracing.Op):
    """Its `source` is a function of its inputs and, by name, of its `settings`."""

    EFFECTS: ClassVar = {name: key for key, names in _EFFECTS.items() for name in names.split()}
    REPEATS: ClassVar = "broadcast", "expand", "reshape", "convert_element_type", "copy"

    settings: dict[str, Any] = field(default_factory=dict)
    has_own_dtypes: bool = False  # It cannot compute in others than it was traced with.


class Trace(tracing.Trace):
    def __init__(
        self,
        step: StepFunction,
        inputs: list[Spec],
        states: list[Spec],
        given: list[Spec],
        is_stepwise: bool,
    ) -> None:
        self.batch, self.ops, self.captures = inputs[0].shape[0], [], []
        self._is_in_gradient = False
        updated: list[int] = []

        def function(*arguments: list[Tensor]) -> list[list[Tensor]]:
            outputs, new_states, after = step(*arguments)
            updated.extend(i for i, x in enumerate(arguments[2]) if after[i] is not x)
            results = outputs, new_states, [after[index] for index in updated]
            return [list(map(jnp.asarray, each)) for each in results]

        specs = [list(map(_abstract, each)) for each in (inputs, states, given)]
        closed, results = jax.make_jaxpr(function, return_shape=True)(*specs)
        if closed.effects:
            raise NotCompiled("it prints, or has another side effect")
        self.inputs, self.states = ([_value(x, Kind.ROWS) for x in each] for each in specs[:2])
        self.given = list(map(_value, specs[2]))
        found = iter(self._record(closed, [*self.inputs, *self.states, *self.given]))
        self.outputs, self.new_states, new = ([next(found) for _ in each] for each in results)
        self.updates = {self.given[index]: y for index, y in zip(updated, new, strict=True)}
        self.classify(is_stepwise)

    def importer(self, is_for_inference: bool = False) -> Any:
        from keras_rnn.backends.jax.rules import Importer

        return Importer(self, is_for_inference)

    def replay(self, batch: Any, dtypes: dict[str, str], known: Mapping[Value, Tensor]) -> "Replay":
        return Replay(batch, dtypes, known)

    def _record(self, function: Any, inputs: list[Value]) -> list[Value]:
        """A function that the cell calls is recorded as if its code stood there."""
        jaxpr = getattr(function, "jaxpr", function)
        constants = map(self._constant, getattr(function, "consts", ()), jaxpr.constvars)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(x: Any) -> Value:
            return self._constant(x.val, x) if isinstance(x, core.Literal) else values[x]

        for equation in jaxpr.eqns:
            results = self._equation(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _constant(self, numbers: Any, variable: Any) -> Value:
        dtype = variable.aval.dtype
        if isinstance(numbers, jax.core.Tracer) or jnp.issubdtype(dtype, jax.dtypes.extended):
            self.captures.append(_value(variable.aval))
            self.captures[-1].captured = numbers
            return self.captures[-1]
        constant = np.array(numbers, dtype)
        return self._add("constant", lambda: constant, [], [variable.aval], constant=constant)[0]

    def _equation(self, equation: Any, inputs: list[Value]) -> list[Value]:
        name, settings = equation.primitive.name, equation.params
        results = [y.aval for y in equation.outvars]
        has_rows = any(x.kind == Kind.ROWS for x in inputs)
        called = settings.get(_CALLS.get(name, "call_jaxpr"))
        if has_rows and (own := _name_in_jax(called)) in _KNOWN:
            is_softplus = own == "logaddexp" and inputs[1].uniform == 0
            if is_softplus and inputs[0].shape == results[0].shape:
                return self._add("softplus", jax.nn.softplus, inputs[:1], results)
            if all(x.dtype == inputs[0].dtype for x in inputs):
                return self._add(own, _KNOWN[own], inputs, results)
        if name in _CALLS:
            sizes = [size for y in results for size in y.shape]
            is_short = len(getattr(called, "jaxpr", called).eqns) <= _MOST_INLINED
            if has_rows or is_short or any(map(stands_for_any_batch, sizes)):
                return self._record(called, inputs)
        if name == "broadcast_in_dim" and len(inputs) == 1:
            return self._broadcast(inputs[0], results[0], settings["broadcast_dimensions"])
        bound = functools.partial(_bind, equation.primitive)
        if name == "custom_vjp_call" and self._is_in_gradient:  # A rule calls its own function.
            return self._record(settings["call_jaxpr"], inputs)
        if name == "custom_vjp_call":
            return self._with_own_gradient(equation, inputs, functools.partial(bound, **settings))
        is_typed = name.startswith(("bitcast", "random", "ffi", "pure_callback")) or any(
            isinstance(x, (core.Jaxpr, core.ClosedJaxpr)) for x in jax.tree.leaves(settings)
        )
        return self._add(name, bound, inputs, results, settings=settings, has_own_dtypes=is_typed)

    def _broadcast(self, x: Value, result: Any, axes: Sequence[int]) -> list[Value]:
        """New axes come first, so that a rule can take a weight before it is repeated."""
        sizes = dict(zip(axes, x.shape or (), strict=True))
        if new := tuple(axis for axis in range(result.ndim) if axis not in sizes):
            shape = tuple(sizes.get(axis, 1) for axis in range(result.ndim))
            expanded = jax.ShapeDtypeStruct(shape, result.dtype)
            (x,) = self._add("expand", jnp.expand_dims, [x], [expanded], settings={"axis": new})
        if x.shape == result.shape:
            return [x]
        return self._add(
            "broadcast", jnp.broadcast_to, [x], [result], settings={"shape": result.shape}
        )

    def _with_own_gradient(self, equation: Any, inputs: list[Value], function: Any) -> list[Value]:
        if len(equation.outvars) != 1:
            raise NotCompiled("it overrides the gradient of several results at once")
        result = equation.outvars[0].aval
        # A function may not be differentiated for what it has closed over.
        first = equation.params.get("num_consts", 0)
        if any(x.kind == Kind.ROWS or (is_float(x.dtype) and not x.op) for x in inputs[:first]):
            raise NotCompiled("it has a custom gradient that also reaches a weight")
        moving = [i for i, x in enumerate(inputs) if i >= first and is_float(x.dtype)]

        def both(d: Tensor, *given: Tensor) -> list[Tensor]:
            def of_moving(values: dict[int, Tensor]) -> Tensor:
                return function(*(values.get(index, x) for index, x in enumerate(given)))[0]

            y, pull_back = jax.vjp(of_moving, {index: given[index] for index in moving})
            return [y, *pull_back(d)[0].values()]

        upstream = _value(result, Kind.ROWS)
        closed = jax.make_jaxpr(both)(
            *(_abstract(x.aval) for x in (*equation.outvars, *equation.invars))
        )
        self._is_in_gradient = True
        y, *shares = self._record(closed, [upstream, *inputs])
        self._is_in_gradient = False
        sources, gradient = [y, *(inputs[index] for index in moving)], (upstream, [None, *shares])
        return self._add("custom_gradient", None, sources, [result], gradient=gradient)

    def _add(
        self, name: str, function: Any, inputs: list[Value], results: list[Any], **fields: Any
    ) -> list[Value]:
        op = Op(len(self.ops), name, function, inputs, **fields)
        kind = max((x.kind for x in inputs), default=Kind.FIXED)
        op.outputs = [_value(result, kind, op) for result in results]
        self.ops.append(op)
        return op.outputs


def _name_in_jax(function: Any) -> Any:
    """Returns the name of a traced function, if it is one of JAX's own."""
    details = getattr(getattr(function, "jaxpr", function), "debug_info", None)
    name, _, place = getattr(details, "func_src_info", "").partition(" at ")
    return name if "/jax/_src/" in place.replace("\\", "/") else None


def _abstract(spec: Any) -> Any:
    """A `ShapeDtypeStruct` would round float64 where only arrays that ask for it may have it."""
    return jax.core.ShapedArray([ANY_BATCH if n is None else n for n in spec.shape], spec.dtype)


def _value(abstract: Any, kind: Kind = Kind.FIXED, op: Op | None = None) -> Value:
    return Value(tuple(abstract.shape), str(abstract.dtype), op, kind=kind)


def _bind(primitive: Any, *inputs: Tensor, **settings: Any) -> Any:
    found = primitive.get_bind_params(settings)
    functions, settings = found if isinstance(found, tuple) else ([], found)  # JAX changed this.
    return primitive.bind(*functions, *inputs, **settings)


class Replay(tracing.Replay):
    def _execute(self, op: Op, inputs: list[Tensor]) -> Sequence[Tensor]:
        if op.gradient:
            return [self._with_own_gradient(op, inputs)]
        settings = op.settings
        if op.has_own_dtypes:
            pairs = zip(inputs, op.inputs, strict=True)
            inputs = [x.astype(old.dtype) if old.dtype in self.dtypes else x for x, old in pairs]
        else:
            settings = {name: self._replaced(setting) for name, setting in settings.items()}
        results = op.source(*inputs, **settings)
        return [jnp.asarray(y, y.dtype) for y in jax.tree.leaves(results)]

    def _replaced(self, setting: Any) -> Any:
        is_replaced = isinstance(setting, np.dtype) and setting.name in self.dtypes
        return np.dtype(self.dtypes[setting.name]) if is_replaced else setting

    def _with_own_gradient(self, op: Op, inputs: list[Tensor]) -> Tensor:
        """What the gradient reads is an argument, since JAX may call it after this trace's end."""
        assert op.gradient
        upstream, shares = op.gradient[0], [share for share in op.gradient[1] if share]
        later, needed = {upstream}, list(shares)
        for each in ops_behind(shares, lambda _: False):
            if not later.isdisjoint(each.inputs):
                later.update(each.outputs)
                needed += each.inputs
        read = [x for x in dict.fromkeys(needed) if x not in later]

        def gradient(tensors: list[Tensor], d: Tensor) -> Any:
            known = dict(zip(read, tensors, strict=True))
            replay = Replay(self.batch, self.dtypes, {**known, upstream: d})
            return [None, *map(replay._as_input, shares)], None

        identity: Callable[..., Tensor] = jax.custom_vjp(lambda given, _: given[0])
        identity.defvjp(lambda given, tensors: (given[0], tensors), gradient)  # type: ignore[attr-defined]
        return identity(inputs, list(map(self._as_input, read)))
