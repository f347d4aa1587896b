"""Looks inside a model, stock or ours, while it runs on a probe batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.backends import paths
from keras_rnn.backends.internals import UnsupportedRelease
from keras_rnn.backends.recurrence import Cell, Options, States, Tensor
from keras_rnn.batch.arrays import into_tensorflow
from keras_rnn.batch.carried_state import predict
from keras_rnn.layers.cell import CellBase
from keras_rnn.layers.drop_in import OURS
from keras_rnn.layers.interception import Record, intercepting_loops, recording
from keras_rnn.layers.masks import first_mask
from keras_rnn.layers.swapping import view_as_ours
from keras_rnn.layers.walk import cells_of, recurrent_layers, visible_layers

# These keep a probe's memory from growing with the length of the sequences.
WINDOW = 1024  # A probe sees so many of the last valid steps of each row.
_MAX_ROWS, _MAX_GATE_VALUES = 16, 4096
_PROBING = "charts of the gates and of the gradient through time"

# A run maps x, the states, the valid steps and whether all outputs are wanted to the outputs and
# the final states. The steps are in the order of processing.
_Run = Callable[[Tensor, Any, np.ndarray, bool], tuple[Any, Any]]


class Probe(NamedTuple):
    """A probe holds what one cell did with the batch."""

    name: str
    activations: dict[str, np.ndarray]  # Each gate and the candidate has (valid steps, units).
    gradient_by_distance: np.ndarray  # It is relative to the last step, at distance 0.
    largest_gradient: float  # One step's input moves a unit of the final state at most so much.

    @property
    def reach(self) -> int:
        """Returns the furthest step back with at least 1% of the last step's gradient."""
        return int(np.flatnonzero(~(self.gradient_by_distance < 0.01)).max(initial=0))


class Visit(NamedTuple):
    """A visit holds what a recurrent layer was given, and what its cells did."""

    layer: keras.layers.RNN
    x: np.ndarray  # (B, T, ...)
    mask: np.ndarray | None  # (B, T)
    probes: list[Probe]

    @property
    def length(self) -> float:
        """Returns the mean number of valid steps."""
        return self.x.shape[1] if self.mask is None else float(self.mask.sum(axis=1).mean())

    def valid_inputs(self) -> np.ndarray:
        flat = self.x.reshape(*self.x.shape[:2], -1)
        return flat.reshape(-1, flat.shape[2]) if self.mask is None else flat[self.mask]


@dataclass
class Inspection:
    """An inspection holds what one run of a model showed, in the order in which its layers ran."""

    visits: list[Visit] = field(default_factory=list)
    calls: list[Record] = field(default_factory=list)
    outputs: Any = None

    @property
    def probes(self) -> list[Probe]:
        return [probe for visit in self.visits for probe in visit.probes]


def spectral_radii(model: keras.Layer) -> dict[str, float]:
    """Returns the size of the largest eigenvalue of each square block of each recurrent matrix."""
    radii = {}
    for layer in recurrent_layers(model):
        for name, cell in _known_cells(layer):
            blocks = cell._gate_names
            matrix = np.asarray(cell._widen(cell.recurrent_kernel))
            for block, square in zip(blocks, np.split(matrix, len(blocks), 1), strict=True):
                if np.isfinite(square).all():
                    radii[f"{name}/{block}"] = float(np.abs(np.linalg.eigvals(square)).max())
    return radii


def inspect(model: keras.Model, x: Any, state: Any) -> Inspection:
    """Runs the model as `record` does, and also probes each recurrent layer."""
    visits = {}

    def look(layer: keras.layers.RNN, loop: Callable[..., Any], x: Any, *rest: Any) -> Any:
        states, mask, _ = rest
        first, results = _as_numbers(keras.tree.flatten(x)[0]), loop(x, *rest)
        mask = first_mask(mask)
        if mask is not None:
            mask = np.asarray(np.reshape(mask, (*first.shape[:2], -1)).any(axis=2))
        valid, probes = np.ones(first.shape[:2], bool) if mask is None else mask, []
        if _known_cells(layer):
            probes = list(_probe_known_cells(layer, x, states, valid))
        elif tf.is_tensor(x) and x.dtype.is_floating and x.shape.rank == 3 and valid.any():
            probes = [_probe_custom_cell(layer, loop, x, states, valid)]
        visits[id(layer)] = Visit(layer, first, mask, probes)
        return results

    layers = recurrent_layers(model)
    with intercepting_loops(layers, look, _PROBING):
        found = record(model, x, state)
    if not visits and any(map(_known_cells, layers)):
        raise UnsupportedRelease(_PROBING, "no recurrent layer called its `inner_loop`")
    found.visits = list(visits.values())
    return found


def record(model: keras.Model, x: Any, state: Any) -> Inspection:
    """Runs the model, and records the calls of its layers, except of those inside a loop."""
    found = Inspection()
    layers = [layer for layer in visible_layers(model) if not isinstance(layer, keras.Model)]
    with recording(layers, found.calls.append):
        found.outputs, _ = predict(model, into_tensorflow(x), into_tensorflow(state), False)
    return found


def saturation(gate: str, values: np.ndarray) -> dict[str, Any]:
    """Returns the shares of values at which an activation has under a fifth of its full slope."""
    if gate in ("candidate", "state"):
        return {"": np.mean(np.abs(values) > 0.9 if is_squashed(values) else values == 0)}
    return {"_near_0": np.mean(values < 0.05), "_near_1": np.mean(values > 0.95)}


def is_squashed(values: np.ndarray) -> bool:
    """Returns whether the values look like those of a tanh, and not of a relu."""
    return bool(np.abs(values).max() <= 1 and (values.min() < 0 or values.min() > 0.5))


def _known_cells(layer: keras.layers.RNN) -> list[tuple[str, CellBase]]:
    """Returns the names and views of a layer's cells as ours, or none if any cell is custom."""
    stack = cells_of(layer)
    if not all(cell.built and type(cell) in (*OURS, *OURS.values()) for cell in stack):
        return []
    names = [layer.name] if len(stack) == 1 else [f"{layer.name}_{i}" for i in range(len(stack))]
    return list(zip(names, map(view_as_ours, stack), strict=True))


def _probe_known_cells(
    layer: keras.layers.RNN, x: Any, states: Any, valid: np.ndarray
) -> Iterator[Probe]:
    x, valid = x[:_MAX_ROWS], valid[:_MAX_ROWS]
    if not valid.any():
        return
    if layer.go_backwards:
        x, valid = x[:, ::-1], valid[:, ::-1]
    remaining, cells = iter(keras.tree.flatten(states)), _known_cells(layer)
    for name, cell in cells:
        x = cell._widen(x)
        states = [cell._widen(next(remaining)[:_MAX_ROWS]) for _ in cell._state_names]
        bound = cell._bind(states[0], training=False)

        def run(
            x: Tensor, states: Any, valid: np.ndarray, is_whole: bool, cell: Cell = bound
        ) -> Any:
            return paths.run(
                cell, x, states, tf.constant(valid), Options(return_sequences=is_whole)
            )

        last = _last_steps(run, x, states, valid)
        outputs, sizes, largest = _gradient_through_time(run, *last)
        yield Probe(name, _activations(cell, bound, *last, np.asarray(outputs)), sizes, largest)
        if cell is not cells[-1][1]:
            x = outputs if last[0] is x else run(x, states, valid, True)[0]


def _probe_custom_cell(
    layer: keras.layers.RNN, loop: Callable[..., Any], x: Tensor, states: Any, valid: np.ndarray
) -> Probe:
    """Probes the outputs and the gradient of a cell whose gates are not known."""
    order = np.s_[:, :: -1 if layer.go_backwards else 1]

    def run(x: Tensor, states: Any, valid: np.ndarray, _: bool) -> Any:
        mask = None if valid.all() else tf.constant(valid[order])
        last, outputs, states = loop(x[order], states, mask, False)
        return outputs if layer.return_sequences else last, states

    last = _last_steps(run, x[order], states, valid[order])
    outputs, sizes, largest = _gradient_through_time(run, *last)
    values = _as_numbers(keras.tree.flatten(outputs)[0])
    values = values[last[2] if layer.return_sequences else last[2].any(axis=1)]
    return Probe(layer.name, {"state": values.reshape(len(values), -1)}, sizes, largest)


def _last_steps(
    run: _Run, x: Tensor, states: Any, valid: np.ndarray
) -> tuple[Tensor, Any, np.ndarray]:
    """Returns the last `WINDOW` steps of each row, the states before them, and which are valid."""
    if valid.shape[1] <= WINDOW:
        return x, states, valid
    places, earlier = np.argsort(valid, axis=1, kind="stable")[:, -WINDOW:], valid.copy()
    np.put_along_axis(earlier, places, False, axis=1)
    _, states = run(x, states, earlier, False)
    return tf.gather(x, places, batch_dims=1), states, np.take_along_axis(valid, places, axis=1)


def _gradient_through_time(
    run: _Run, x: Tensor, states: Any, valid: np.ndarray
) -> tuple[Any, np.ndarray, float]:
    """Returns the outputs, and the `gradient_by_distance` and `largest_gradient` of a probe."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(x)
        outputs, states = run(x, states, valid, True)
    final = keras.tree.flatten(states)[0]
    direction = tf.cast(np.random.default_rng(0).choice([-1.0, 1.0], final.shape), final.dtype)
    gradient = tape.gradient(final, x, direction, unconnected_gradients="zero").numpy()
    distances = (np.cumsum(valid[:, ::-1], axis=1)[:, ::-1] - 1)[valid]
    with np.errstate(invalid="ignore", over="ignore"):
        norms = np.linalg.norm(gradient[valid].astype(np.float64), axis=-1)
        means = np.bincount(distances, norms) / np.bincount(distances)
        return (
            outputs,
            means / (means[0] or 1),
            float(means.max() / np.sqrt(np.prod(final.shape[1:]))),
        )


def _activations(
    layer: CellBase, cell: Cell, x: Tensor, states: States, valid: np.ndarray, outputs: np.ndarray
) -> dict[str, np.ndarray]:
    """Runs many steps at once through the cell's own equations, and watches its activations."""
    rows, steps = np.nonzero(valid)
    chosen = np.random.default_rng(0).permutation(len(rows))[:_MAX_GATE_VALUES]
    rows, steps = rows[chosen], steps[chosen]
    # Until its first valid step a row's outputs are zeros, but its state is the initial one.
    has_begun = (valid.argmax(axis=1)[rows] < steps)[:, None]
    previous = tf.constant(
        np.where(has_begun, outputs[rows, steps - 1], np.asarray(states[0])[rows])
    )
    seen = []

    def watch(function: Callable[[Tensor], Tensor], value: Tensor) -> Tensor:
        seen.append(function(value))
        return seen[-1]

    main, gate = (partial(watch, f) for f in (cell.form.activation, cell.form.gate_activation))
    watched = replace(cell, form=replace(cell.form, activation=main, gate_activation=gate))
    # No gate depends on any state but h, so h can stand in for the others.
    watched.step(
        cell.input_product(tf.constant(np.asarray(x)[rows, steps])), [previous] * len(states)
    )
    return dict(zip(layer._gate_names, map(np.asarray, seen), strict=False))


def _as_numbers(tensor: Tensor) -> np.ndarray:
    """Returns an array, widening 16 bits: numpy has no bfloat16, and float16 squares overflow."""
    return np.asarray(tensor if tensor.dtype.size >= 4 else tf.cast(tensor, tf.float32))
