"""Runs a step on many batches in one call, since a call costs as much as a small step."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.loop.serial import is_serial

Shape = tuple[int | None, ...]
Shapes = list[Shape]
Widening = Callable[[Shapes], Shapes]


class Body(NamedTuple):
    """Holds the body of a graph's loop, its first values, and the shapes it is traced for."""

    # It takes the number of a step, its batch's tensors and the loop's values, and returns the
    # next number and values.
    run: Callable[[tf.Tensor, list[tf.Tensor], Any], tuple[tf.Tensor, Any]]
    start: Any
    shapes: Shapes
    narrower: Shapes | None  # A batch that also fits these belongs to another trace.


class Outcome(NamedTuple):
    """Holds the results of a step, or of a group of steps."""

    each: Any = ()  # A group lists those of all its steps, joined into one where they are alike.
    state: Any = None  # Each step gives it to the next.
    last: Any = ()  # A group returns that of its last step.


class Group(abc.ABC):
    """Holds dense batches in the form in which one call of a graph takes them."""

    example: Any  # This has the structure and dtypes of a batch.
    shapes: Shapes  # A size is None where the batches differ in it.
    arguments: list[Any]
    count: int
    key: Any = None  # Groups with different keys cannot share a trace.

    @staticmethod
    @abc.abstractmethod
    def repeat(arguments: Sequence[Any], body: Body) -> Any:
        """Traces the loop, and returns its last values and the arguments of `take_note`."""

    def signature(self, shapes: Shapes) -> list[tf.TypeSpec]:
        """Returns specs that fit the arguments of every group whose batches have these shapes."""
        return [tf.TensorSpec([None] * len(x.shape), x.dtype) for x in self.arguments]

    def take_note(self, *results: Any) -> None:  # noqa: B027
        """A group that cannot know its `count` beforehand learns it here."""


class Single(Group):
    """Holds one batch, which needs no loop."""

    def __init__(self, batch: Any) -> None:
        self.example, self.arguments, self.count = batch, leaves_of(batch), 1
        self.shapes = [tuple(leaf.shape) for leaf in self.arguments]

    def signature(self, shapes: Shapes) -> list[tf.TypeSpec]:
        return [tf.TensorSpec(s, x.dtype) for s, x in zip(shapes, self.arguments, strict=True)]

    @staticmethod
    def repeat(arguments: Sequence[Any], body: Body) -> Any:
        return body.run(tf.constant(0), list(arguments), body.start)[1], ()


class Rows(Group):
    """Has the graph gather its batches from whole arrays. Each line of `rows` makes one."""

    def __init__(self, arrays: Any, rows: np.ndarray) -> None:
        leaves = leaves_of(arrays)
        self.example, self.count, self.arguments = arrays, len(rows), [tf.constant(rows), *leaves]
        self.shapes = [(rows.shape[1], *leaf.shape[1:]) for leaf in leaves]

    @staticmethod
    def repeat(arguments: Sequence[Any], body: Body) -> Any:
        rows, *arrays = arguments

        def read(index: tf.Tensor) -> list[tf.Tensor]:
            chosen, pairs = tf.gather(rows, index), zip(arrays, body.shapes, strict=True)
            return [tf.ensure_shape(tf.gather(array, chosen), shape) for array, shape in pairs]

        return _counted_loop(tf.shape(rows)[0], read, body), ()


class Listed(Group):
    """Holds numpy batches of any shapes. Each tensor travels flattened, beside its shapes."""

    def __init__(self, batches: Sequence[Any]) -> None:
        columns = list(zip(*map(leaves_of, batches), strict=True))
        sizes = [np.array([array.shape for array in column], np.int32) for column in columns]
        self.example, self.count = batches[0], len(batches)
        self.shapes = [
            tuple(int(axis[0]) if (axis == axis[0]).all() else None for axis in each.T)
            for each in sizes
        ]
        flat = [np.concatenate(column, axis=None) for column in columns]
        self.arguments = list(map(tf.convert_to_tensor, [*flat, *sizes]))

    @staticmethod
    def repeat(arguments: Sequence[Any], body: Body) -> Any:
        flat, sizes = arguments[: len(body.shapes)], arguments[len(body.shapes) :]
        # They are cut up before the loop, since a slice at each step takes a dozen ops.
        count = tf.shape(sizes[0])[0]
        pieces = [
            tf.TensorArray(x.dtype, count, infer_shape=False).split(x, tf.reduce_prod(s, axis=1))
            for x, s in zip(flat, sizes, strict=True)
        ]

        def restored(piece: tf.Tensor, found: tf.Tensor, known: Shape, index: tf.Tensor) -> Any:
            size = [-1 if n is None else n for n in known]
            is_enough = size.count(-1) < 2 and 0 not in size
            leaf = tf.reshape(piece, size if is_enough else tf.gather(found, index))
            leaf.set_shape(known)
            return leaf

        def read(index: tf.Tensor) -> list[tf.Tensor]:
            parts = zip(pieces, sizes, body.shapes, strict=True)
            return [restored(x.read(index), found, known, index) for x, found, known in parts]

        return _counted_loop(count, read, body), ()


class Fetched(Group):
    """Has the graph fetch a dataset's batches after the first, up to `limit` in all.

    Like Keras, it traces for the shapes that the batches have, and not for those that the dataset
    declares. So the loop stops at a batch of another shape, which is then `left`.
    """

    def __init__(self, first: tf.experimental.Optional, iterator: Any, limit: int) -> None:
        self.example = first.get_value()
        self.arguments = [first, iterator, tf.constant(limit, tf.int32)]
        self.shapes = [tuple(leaf.shape) for leaf in leaves_of(self.example)]
        self.key = repr(iterator.element_spec)

    def signature(self, shapes: Shapes) -> list[tf.TypeSpec]:
        return list(map(tf.type_spec_from_value, self.arguments))

    @staticmethod
    def repeat(arguments: Sequence[Any], body: Body) -> Any:
        first, iterator, limit = arguments

        def fits(batch: tf.experimental.Optional) -> tf.Tensor:
            leaves = leaves_of(batch.get_value())
            is_narrower = _fit(leaves, body.narrower) if body.narrower else tf.constant(False)
            return _fit(leaves, body.shapes) & ~is_narrower

        def fetch() -> tuple[tf.Tensor, Any]:
            batch = iterator.get_next_as_optional()
            return tf.cond(batch.has_value(), lambda: fits(batch), lambda: False), batch

        def step(_: tf.Tensor, batch: Any, index: tf.Tensor, values: Any) -> Any:
            leaves = list(map(tf.ensure_shape, leaves_of(batch.get_value()), body.shapes))
            index, values = body.run(index, leaves, values)
            return *tf.cond(index < limit, fetch, lambda: (False, batch)), index, values

        start = True, first, 0, body.start
        _, left, count, values = tf.while_loop(
            lambda goes_on, *_: goes_on, step, start, parallel_iterations=1
        )
        return values, (count, left)

    def take_note(self, *results: Any) -> None:
        self.count, self.left = int(results[0]), results[1]


class MultiStep:
    """Traces a step into a loop, for the same shapes as `tf.function` does with `reduce_retracing`.

    The first trace fixes all sizes. A batch that fits no trace gets a wider one, which leaves open
    what has varied. Each batch runs in the narrowest that it fits. Some of Keras's numbers depend
    on that: the loss of each separate output counts a batch's rows only if they are fixed.
    """

    def __init__(self, step: Callable[[Any, Any], Outcome]) -> None:
        """`step` takes a batch and a state. `once` runs it on one batch, which may be ragged."""
        self._step, self.once = step, tf.function(step, reduce_retracing=True, autograph=False)
        self._widths: dict[str, list[Shapes]] = {}
        self._loops: dict[Any, Callable[..., Outcome]] = {}

    def __call__(self, group: Group, state: Any = None, widen: Widening = list) -> Outcome:
        """`widen` opens sizes beforehand, in the shapes of a batch's and a state's tensors."""
        states = list(map(tf.convert_to_tensor, leaves_of(state)))
        seen = widen([*group.shapes, *(tuple(each.shape) for each in states)])
        structure = repr(keras.tree.map_structure(_kind_of, (group.example, state)))
        widths = self._widths.setdefault(structure, [seen])
        if (wider := _merged(widths[-1], seen)) != widths[-1]:
            widths.append(wider)
        index = next(i for i, shapes in enumerate(widths) if _merged(shapes, seen) == shapes)
        if (key := (structure, index, type(group), group.key)) not in self._loops:
            narrower = widths[index - 1] if index and seen == group.shapes else None
            self._loops[key] = self._traced(group, state, widths[index], narrower)
        return self._loops[key](group, states)

    def _traced(
        self, group: Group, state: Any, shapes: Shapes, narrower: Shapes | None
    ) -> Callable[..., Outcome]:
        count, kind = len(group.shapes), type(group)
        dtypes = [tf.as_dtype(leaf.dtype) for leaf in leaves_of((group.example, state))]
        specs = list(map(tf.TensorSpec, shapes, dtypes))
        example = _packed((group.example, state), specs)  # A trace must not hold on to the data.
        # This comes first and by itself, since it may make variables and tells what a step returns.
        step = self.once.get_concrete_function(*example)
        returned, signature = step.structured_outputs, group.signature(shapes[:count])
        step = self._step if is_serial() else step  # The serial executor cannot call a function.
        joins = all(map(_is_joinable, tf.nest.flatten(returned.each)))

        def run_step(index: tf.Tensor, batch: list[tf.Tensor], values: Any) -> Any:
            kept, old_states, _ = values
            each, states, last = map(leaves_of, step(*_packed(example, [*batch, *old_states])))
            values = (
                [array.write(index, x) for array, x in zip(kept, each, strict=True)],
                [_like(new, old) for new, old in zip(states, old_states, strict=True)],
                last,
            )
            # A dataset may read variables, so the next batch waits for this step.
            with tf.control_dependencies([*each, *states, *last]):
                return index + 1, values

        def loop(*arguments: Any) -> Any:
            given, states = arguments[: len(signature)], list(arguments[len(signature) :])
            kept = [
                tf.TensorArray(x.dtype, 0, dynamic_size=True, infer_shape=False)
                for x in leaves_of(returned.each)
            ]
            values = kept, states, list(map(_of_any_shape, leaves_of(returned.last)))
            body = Body(run_step, values, shapes[:count], narrower)
            (kept, states, last), notes = kind.repeat(given, body)
            return [x.concat() if joins else x.flow for x in kept], states, last, notes

        graph = tf.function(loop, autograph=False).get_concrete_function(*signature, *specs[count:])
        return functools.partial(_run, graph, returned, joins)


def _run(graph: Any, like: Outcome, joins: bool, group: Group, states: list[Any]) -> Outcome:
    kept, states, last, notes = graph(*group.arguments, *states)
    group.take_note(*notes)
    each = [kept]
    if not joins:
        pairs = list(zip(kept, leaves_of(like.each), strict=True))
        read = functools.partial(tf.raw_ops.TensorListGetItem, element_shape=-1)
        each = [
            [read(input_handle=steps, index=index, element_dtype=x.dtype) for steps, x in pairs]
            for index in range(group.count)
        ]
    packed = [_packed(like.each, leaves) for leaves in each]
    return Outcome(packed, _packed(like.state, states), _packed(like.last, last))


def _is_joinable(leaf: Any) -> bool:
    """Returns whether the results of all steps are dense, and differ only in their first axis."""
    return isinstance(leaf, tf.Tensor) and bool(leaf.shape.rank) and None not in leaf.shape[1:]


def leaves_of(structure: Any) -> list[Any]:
    """Returns the dense tensors in a structure, without its Nones."""
    return [x for x in tf.nest.flatten(structure, expand_composites=True) if x is not None]


def _packed(structure: Any, leaves: Sequence[Any]) -> Any:
    """Puts leaves back into a structure, as the reverse of `leaves_of`."""
    if not leaves:
        return structure
    remaining = iter(leaves)
    old = tf.nest.flatten(structure, expand_composites=True)
    flat = [x if x is None else next(remaining) for x in old]
    return tf.nest.pack_sequence_as(structure, flat, expand_composites=True)


def _kind_of(leaf: Any) -> Any:
    return None if leaf is None else f"{leaf.dtype.name}{len(leaf.shape)}"


def _merged(first: Shapes, second: Shapes) -> Shapes:
    """Returns the narrowest shapes that both fit."""
    return [
        tuple(a if a == b else None for a, b in zip(*pair, strict=True))
        for pair in zip(first, second, strict=True)
    ]


def _fit(tensors: list[tf.Tensor], shapes: Shapes) -> tf.Tensor:
    """Returns whether the tensors have these shapes, which a graph may know only when it runs."""
    checks = []
    for tensor, shape in zip(tensors, shapes, strict=True):
        sizes = tf.pad(tf.shape(tensor), [[0, len(shape)]])[: len(shape)]
        wanted = tf.constant([-1 if size is None else size for size in shape], tf.int32)
        checks += [[tf.rank(tensor) == len(shape)], (sizes == wanted) | (wanted < 0)]
    return tf.reduce_all(tf.concat(checks, 0))


def _counted_loop(count: tf.Tensor, read: Callable[..., Any], body: Body) -> Any:
    return tf.while_loop(
        lambda index, _: index < count,
        lambda index, values: body.run(index, read(index), values),
        (0, body.start),
        parallel_iterations=1,
    )[1]


def _of_any_shape(like: tf.Tensor) -> tf.Tensor:
    """Returns a value with which a loop can start, whatever shape its steps then give it."""
    return tf.compat.v1.placeholder_with_default(tf.zeros(0, like.dtype), None)


def _like(new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
    new = tf.cast(new, old.dtype)
    new.set_shape(old.shape)
    return new
