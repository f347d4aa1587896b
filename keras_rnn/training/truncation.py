"""Refuses `truncate` for a model that gives other results on pieces than on whole sequences.

Any code may look across time steps, so the model is tried: on a whole sequence, and on its pieces.
"""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.backends.internals import UnsupportedRelease, get_keras_mask
from keras_rnn.batch.arrays import Batch, has_steps, into_tensorflow, rows_of
from keras_rnn.batch.carried_state import (
    CannotCarry,
    Carry,
    all_variables,
    causal_convolutions,
    changed_by_calling,
    fixed_batch_size,
    predict,
)
from keras_rnn.layers.interception import intercepting
from keras_rnn.layers.states import state_variables
from keras_rnn.layers.walk import all_layers, recurrent_layers, visible_layers

_SHORT_TRIAL_STEPS = 256  # A short trial refuses attention before its memory grows.
_LONG_TRIAL_NUMBERS = 2**24  # All layers together take and give at most so many.
_PRECISIONS = {"bfloat16": 4e-2, "float16": 5e-3}

# It lists what goes into and comes out of each layer, in order, beside the code that made it.
_Seen = list[tuple[str, np.ndarray]]


class TruncationCheck:
    def __init__(self, model: keras.Model, carry: Carry, truncate: int | None) -> None:
        self._model, self._carry, self._truncate = model, carry, truncate or 0
        self._tried_steps = 0
        self._traces: dict[Any, Any] = {}

    def __call__(self, batch: Batch) -> None:
        """Tries the first batch that is cut, and any that is much longer than those before."""
        if not self._truncate:
            return
        steps = tf.nest.flatten(batch[0])[0].shape[1]
        if steps <= max(self._truncate, 2 * self._tried_steps):
            return
        self._tried_steps = steps
        rows = rows_of(batch) if fixed_batch_size(self._model) else 1
        short = min(steps, max(3 * self._truncate, _SHORT_TRIAL_STEPS))
        numbers = self._try(batch[0], rows, short)
        if numbers and (long := min(steps, short * _LONG_TRIAL_NUMBERS // numbers)) > short:
            self._try(batch[0], rows, long)

    def _try(self, batch: Any, rows: int, length: int) -> int:
        """Returns how many numbers the trial took, or 0 if no longer one is to be made."""
        size = self._truncate
        x = _mixed_steps(batch, rows, length)
        try:
            whole, again = (self._run(x, [0, length], seed)[0] for seed in (0, 1))
        except (CannotCarry, UnsupportedRelease):
            raise
        except Exception:  # A model that takes only pieces has no other results to differ from.
            return 0
        cuts = sorted({0, size, (length - 1) // size * size, length})
        try:
            pieces = self._run(x, cuts, 0)
        except Exception:  # Training then fails on these pieces too, and says why.
            return 0
        dtypes = {layer.compute_dtype for layer in all_layers(self._model)}
        precision = max(_PRECISIONS.get(dtype, 1e-5) for dtype in dtypes)
        differing = [
            name
            for (name, values), (_, repeated), *parts in zip(whole, again, *pieces, strict=False)
            if _differ(values, repeated, [part for _, part in parts], precision)
        ]
        # Only the outputs count, unless rounding or chance could hide a difference in them.
        is_exact = precision < 1e-4 and np.array_equal(whole[-1][1], again[-1][1], equal_nan=True)
        if differing and (whole[-1][0] in differing or not is_exact):
            raise ValueError(
                f"`truncate` would change the results, because {differing[0]} looks across time "
                "steps or depends on their place. Only forward recurrent layers, and Conv1D with "
                "padding='causal', keep their past from piece to piece. Use those, or compute that "
                "part beforehand as an input, or leave out `truncate`."
            )
        return 0 if length in self._traces else max(sum(values.size for _, values in whole), 1)

    def _run(self, x: Any, cuts: list[int], seed: int) -> list[_Seen]:
        rows = rows_of((x, None, None))
        state = self._carry.state_for(rows, self._carry.initial(rows), restarts=False)
        state = state, [value for _, value in _changing_variables(self._model, seed)]
        found = []
        for start, stop in itertools.pairwise(cuts):
            piece = tf.nest.map_structure(
                lambda a, part=np.s_[:, start:stop]: a[part] if has_steps(a, cuts[-1]) else a, x
            )
            state = self._carry.widened(state[0]), state[1]
            names, function = self._trace_for(x, state, stop - start)
            tensors, state = function(*into_tensorflow((piece, state)))
            found.append(list(zip(names, map(np.asarray, tensors), strict=True)))
        return found

    def _trace_for(self, x: Any, state: Any, length: int) -> tuple[list[str], Any]:
        """Returns the trace for a length. One serves all, unless the model must know the length."""
        steps = tf.nest.flatten(x)[0].shape[1]

        def spec(leaf: Any, size: int | None) -> Any:
            if leaf is None:
                return None
            shape = (len(leaf), size, *leaf.shape[2:]) if has_steps(leaf, steps) else leaf.shape
            return tf.TensorSpec(shape, tf.string if leaf.dtype == object else leaf.dtype)

        def trace(size: int | None) -> tuple[list[str], Any]:
            names: list[str] = []
            function = tf.function(lambda *both: _watch(self._model, names, *both), autograph=False)
            return names, function.get_concrete_function(
                tf.nest.map_structure(lambda leaf: spec(leaf, size), x),
                tf.nest.map_structure(lambda leaf: tf.TensorSpec(leaf.shape, leaf.dtype), state),
            )

        if not self._traces:
            with contextlib.suppress(Exception):
                self._traces[None] = trace(None)
        if None not in self._traces and length not in self._traces:
            self._traces[length] = trace(length)
        return self._traces.get(None) or self._traces[length]


def _watch(model: keras.Model, names: list[str], x: Any, state: Any) -> tuple[list[Any], Any]:
    """Traces the model, and returns what each layer takes and gives, and the new state."""
    seen: list[tuple[str, Any]] = []
    running = [model]

    def look(layer: keras.Layer, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        name, parent = (f"'{each.name}' ({type(each).__name__})" for each in (layer, running[-1]))
        first = next(iter(keras.tree.flatten(args or list(kwargs.values()))), None)
        seen.append((f"the code of {parent} before layer '{layer.name}'", first))
        running.append(layer)
        outputs = call(*args, **(kwargs | {"training": False} if "training" in kwargs else kwargs))
        running.pop()
        seen.append((f"layer {name}", next(iter(keras.tree.flatten(outputs)), None)))
        return outputs

    with tf.init_scope():
        changing = [variable for variable, _ in _changing_variables(model, 0)]
        mapping = [*_telling_weights(model), *zip(changing, state[1], strict=True)]
    carried = set(map(id, causal_convolutions(model)))  # These would be seen with their past.
    layers = [layer for layer in visible_layers(model)[1:] if id(layer) not in carried]
    # In this scope the model itself is never changed.
    with intercepting(layers, look), keras.StatelessScope(mapping) as scope:
        outputs, state = predict(model, x, state[0], training=False)
    state = state, [tf.convert_to_tensor(scope.get_current_value(v)) for v in changing]
    ending = f"the code at the end of '{model.name}' ({type(model).__name__})"
    seen += [(ending, y) for y in tf.nest.flatten(outputs)]
    graph = tf.compat.v1.get_default_graph()
    seen = [
        (name, tensor)
        for name, tensor in seen
        if isinstance(tensor, tf.Tensor) and tensor.dtype != tf.string
        if getattr(tensor, "graph", None) is graph  # Those of a loop or a branch are out of reach.
    ]
    names[:] = [name for name, _ in seen]
    return [_valid_values(tensor) for _, tensor in seen], state


def _valid_values(tensor: tf.Tensor) -> tf.Tensor:
    values, mask = tf.cast(tensor, tf.float32), get_keras_mask(tensor)
    if mask is None or mask.shape.rank != 2 or (values.shape.rank or 0) < 2:
        return values
    fits = tf.reduce_all(tf.shape(mask) == tf.shape(values)[:2])
    spread = tf.cast(mask, tf.bool)[(..., *[None] * (values.shape.rank - 2))]
    return tf.cond(fits, lambda: tf.where(spread, values, 0.0), lambda: values)


def _differ(whole: Any, repeated: Any, parts: list[np.ndarray], precision: float) -> bool:
    """Returns whether the joined parts differ from the whole. One without steps must equal it."""
    if any(part.ndim != whole.ndim for part in parts):
        return True
    if axes := np.flatnonzero(np.not_equal(whole.shape, parts[0].shape)).tolist():
        if len(axes) > 1:
            return True
        parts = [np.concatenate(parts, axes[0])]
    if any(part.shape != whole.shape for part in parts):
        return True
    if not (finite := np.isfinite(whole) & np.isfinite(repeated)).any():
        return False
    values = whole[finite]
    bound = 1e-4 * np.ptp(values) + precision * np.abs(values).max()
    bound += 10 * np.abs(values - repeated[finite]).max()  # The model may draw random numbers.
    return any((np.abs(part[finite] - values) > bound).any() for part in parts)


def _mixed_steps(x: Any, rows: int, length: int) -> Any:
    """Makes sequences of the batch's distinct steps, since padding would show nothing."""
    random, first = np.random.default_rng(0), tf.nest.flatten(x)[0]
    steps = first.shape[1]
    places = random.integers(first.shape[:2], size=(4 * _SHORT_TRIAL_STEPS, 2))
    places = np.array([*{repr(first[row, step]): (row, step) for row, step in places}.values()])
    chosen = places[random.integers(len(places), size=(rows, length))]

    def mixed(leaf: Any) -> Any:
        if not has_steps(leaf, steps):
            return None if leaf is None else leaf[:rows]
        leaf = leaf[chosen[..., 0], chosen[..., 1]]
        is_constant = len(places) == 1 and leaf.dtype.kind == "f"
        return leaf + random.random(leaf.shape).astype(leaf.dtype) / 2 if is_constant else leaf

    return tf.nest.map_structure(mixed, x)


def _changing_variables(model: keras.Model, seed: int) -> list[tuple[keras.Variable, np.ndarray]]:
    """Returns the variables that a call may assign, with their values as a sequence starts."""
    weights, states = (set(map(id, each)) for each in (model.weights, state_variables(model)))
    seeds = [v for v in all_variables(model) if id(v) not in weights | states]
    moving = [(v, np.asarray(v.numpy() * (id(v) not in states))) for v in changed_by_calling(model)]
    return [*moving, *((v, v.numpy() + seed) for v in seeds)]


def _telling_weights(model: keras.Model) -> list[tuple[keras.Variable, np.ndarray]]:
    """Returns weights for the trial: zeros would hide a layer, and chaos would enlarge rounding."""
    random, changed = np.random.default_rng(0), []
    recurrent = {id(weight) for layer in recurrent_layers(model) for weight in layer.weights}
    for weight in model.trainable_weights:
        old = weight.numpy()
        if old.size and old.min() == old.max():
            new = old + random.uniform(0.05, 0.3, old.shape)
        elif id(weight) in recurrent and old.ndim == 2:
            new = old / max(2 * np.linalg.norm(old) / np.sqrt(min(old.shape)), 1)
        else:
            continue
        changed.append((weight, np.asarray(new, old.dtype)))
    return changed
