"""Runs a step on many batches in one call, since a call costs as much as a small step."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.training.refusals import plain_refusals

Shape = tuple[int | None, ...]


class StepOutcome(NamedTuple):
    figures: Any  # named scalars; after several steps, each is an array with an element for each
    state: Any
    gradients: list[tf.Tensor | None]  # of the last step


class MultiStep:
    """Batches may differ in shape: each tensor travels flattened, beside its shapes."""

    def __init__(self, step: Callable[[Any, Any], StepOutcome], model: keras.Model) -> None:
        self.once = tf.function(step, reduce_retracing=True, autograph=False)
        self._step, self._model = step, model
        self._shapes: dict[Any, list[Shape]] = {}
        self._loops: dict[Any, Callable[..., Any]] = {}

    @plain_refusals()
    def __call__(self, batches: Sequence[Any], state: Any) -> StepOutcome:
        columns = list(zip(*map(tf.nest.flatten, batches), strict=True))
        present = [column for column in columns if column[0] is not None]
        if not all(isinstance(column[0], np.ndarray) for column in present):  # ragged or sparse
            return self._one_by_one(batches, state)
        shapes = [np.array([array.shape for array in column], np.int32) for column in present]
        values = [np.concatenate(column, axis=None) for column in present]
        states = [] if state is None else list(map(tf.convert_to_tensor, tf.nest.flatten(state)))

        loop = self._loop_for(batches[0], state, [*values, *states], shapes, states)
        figures, states, gradients = loop(values, shapes, states)
        state = None if state is None else tf.nest.pack_sequence_as(state, states)
        return StepOutcome(tf.nest.map_structure(np.array, figures), state, gradients)

    def _one_by_one(self, batches: Sequence[Any], state: Any) -> StepOutcome:
        rows = []
        for batch in batches:
            figures, state, gradients = self.once(batch, state)
            rows.append(figures)
        figures = tf.nest.map_structure(lambda *column: np.array(column, np.float64), *rows)
        return StepOutcome(figures, state, gradients)

    def _loop_for(
        self, batch: Any, state: Any, leaves: list[Any], shapes: list[np.ndarray], states: list[Any]
    ) -> Callable[..., Any]:
        """A traced loop, in which a size stays fixed until it has been seen to vary."""
        structure = tf.nest.map_structure(
            lambda leaf: None if leaf is None else len(leaf.shape), (batch, state)
        )
        key = repr(structure), tuple(leaf.dtype for leaf in leaves)
        seen = [*shapes, *(np.array([tuple(leaf.shape)]) for leaf in states)]
        known = self._shapes.get(key) or self._first_shapes(seen, len(shapes))
        static = [
            tuple(size if (rows[:, axis] == size).all() else None for axis, size in enumerate(old))
            for old, rows in zip(known, seen, strict=True)
        ]
        if static != self._shapes.get(key):
            self._shapes[key] = static
            self._loops[key] = self._traced(structure, static, [leaf.dtype for leaf in leaves])
        return self._loops[key]

    def _first_shapes(self, seen: list[np.ndarray], of_batch: int) -> list[Shape]:
        """Leaves open at once what the model's Input does, which saves a second trace."""
        inputs = keras.tree.flatten(getattr(self._model, "inputs", None) or [])
        declared, first = inputs[0].shape[:2] if inputs else (), seen[0][0].tolist()
        open_sizes = {axis: first[axis] for axis in range(len(declared)) if declared[axis] is None}
        return [
            tuple(
                None if open_sizes.get(axis) == size and (axis == 0 or index < of_batch) else size
                for axis, size in enumerate(rows[0].tolist())
            )
            for index, rows in enumerate(seen)
        ]

    def _traced(self, structure: Any, static: list[Shape], dtypes: list[Any]) -> Callable[..., Any]:
        count = sum(leaf is not None for leaf in tf.nest.flatten(structure[0]))
        variables = self._model.trainable_variables

        def loop(values: Any, shapes: Any, states: list[tf.Tensor]) -> Any:
            traced: list[StepOutcome] = []  # tells the names of the figures, and what has gradients

            def body(index: tf.Tensor, figures: tf.TensorArray, states: Any, _: Any) -> Any:
                remaining = iter([*(read(index) for read in readers), *states])
                batch, state = tf.nest.map_structure(
                    lambda rank: None if rank is None else next(remaining), structure
                )
                outcome = self._step(batch, state)
                pairs = zip(tf.nest.flatten(outcome.state) if states else [], states, strict=True)
                states = [_like(new, old) for new, old in pairs]
                traced.append(outcome)
                found = outcome.gradients or [None] * len(variables)
                found = [z if g is None else _like(g, z) for g, z in zip(found, zeros, strict=True)]
                row = [tf.cast(figure, tf.float64) for figure in tf.nest.flatten(outcome.figures)]
                return index + 1, figures.write(index, tf.stack(row)), states, found

            readers, steps = list(map(_reader, values, shapes, static)), tf.shape(shapes[0])[0]
            zeros = [tf.zeros(variable.shape, variable.dtype) for variable in variables]
            _, figures, states, gradients = tf.while_loop(
                lambda index, *_: index < steps,
                body,
                (0, tf.TensorArray(tf.float64, steps), states, zeros),
                parallel_iterations=1,
            )
            names, _, found = traced[-1]
            gradients = [None if f is None else g for g, f in zip(gradients, found, strict=False)]
            columns = tf.unstack(figures.stack(), len(tf.nest.flatten(names)), axis=1)
            return tf.nest.pack_sequence_as(names, columns), states, gradients

        specs = [tf.string if dtype in (object, str, bytes) else dtype for dtype in dtypes]
        signature = [
            [tf.TensorSpec([None], dtype) for dtype in specs[:count]],
            [tf.TensorSpec([None, len(shape)], tf.int32) for shape in static[:count]],
            [tf.TensorSpec(*spec) for spec in zip(static[count:], specs[count:], strict=True)],
        ]
        return tf.function(loop, input_signature=signature, autograph=False)


def _reader(flat: tf.Tensor, shapes: tf.Tensor, known: Shape) -> Callable[[tf.Tensor], tf.Tensor]:
    """Cuts a tensor up before the loop, since a slice at each step takes a dozen ops."""
    pieces = tf.TensorArray(flat.dtype, tf.shape(shapes)[0], infer_shape=False)
    pieces = pieces.split(flat, tf.reduce_prod(shapes, axis=1))
    size = [-1 if n is None else n for n in known]
    is_enough = size.count(-1) < 2 and 0 not in size

    def read(index: tf.Tensor) -> tf.Tensor:
        leaf = tf.reshape(pieces.read(index), size if is_enough else tf.gather(shapes, index))
        leaf.set_shape(known)
        return leaf

    return read


def _like(new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
    new = tf.cast(new, old.dtype)
    new.set_shape(old.shape)
    return new
