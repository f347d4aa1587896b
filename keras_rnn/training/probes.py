"""Looks inside the recurrent layers of a model, stock or ours, on a probe batch."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.layers.cell import CellBase
from keras_rnn.layers.swapping import OURS
from keras_rnn.layers.walk import cells_of, recurrent_layers
from keras_rnn.ops import paths
from keras_rnn.ops.internals import UnsupportedRelease
from keras_rnn.ops.recurrence import Cell, Options, States, Tensor
from keras_rnn.training.carried_state import intercepting, predict

_MAX_ROWS = 16
_PROBING = "charts of the gates and of the gradient through time"


class Probe(NamedTuple):
    """What one cell did with the probe batch."""

    name: str
    activations: dict[str, np.ndarray]  # the values of each gate and the candidate, at valid steps
    gradient_by_distance: np.ndarray  # relative to the last step, which is at distance 0


def spectral_radii(model: keras.Layer) -> dict[str, float]:
    """For each square block of each recurrent matrix, the size of its largest eigenvalue."""
    radii = {}
    for layer in recurrent_layers(model):
        for name, cell in _twins(layer):
            blocks = cell._gate_names
            matrix = np.asarray(cell._widen(cell.recurrent_kernel))
            for block, square in zip(blocks, np.split(matrix, len(blocks), 1), strict=True):
                if np.isfinite(square).all():
                    radii[f"{name}/{block}"] = float(np.abs(np.linalg.eigvals(square)).max())
    return radii


def probe(model: keras.Model, x: Any, state: Any) -> list[Probe]:
    found: dict[int, list[Probe]] = {}

    def look(layer: keras.layers.RNN, loop: Callable[..., Any], x: Any, *rest: Any) -> Any:
        states, mask, _ = rest
        if _twins(layer) or not (tf.is_tensor(x) and x.dtype.is_floating and x.shape.rank == 3):
            found[id(layer)] = list(_probe_layer(layer, x, states, mask))
            return loop(x, *rest)
        # The gates of a custom cell have no names, but its gradient is as telling.
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(x)
            results = loop(x, *rest)
        valid = np.ones(x.shape[:2], bool) if mask is None else np.reshape(mask, x.shape[:2]) != 0
        order = np.s_[:, :: -1 if layer.go_backwards else 1]
        gradient = _gradient(tape, keras.tree.flatten(results[2])[0], x)
        if valid.any():
            found[id(layer)] = [Probe(layer.name, {}, _by_distance(gradient[order], valid[order]))]
        return results

    x, state = tf.nest.map_structure(
        lambda leaf: leaf if leaf is None or tf.is_tensor(leaf) else tf.constant(leaf), (x, state)
    )
    layers = recurrent_layers(model)
    with intercepting(layers, look, _PROBING):
        predict(model, x, state, training=False)
    if not found and any(map(_twins, layers)):
        raise UnsupportedRelease(_PROBING, "no recurrent layer called its `inner_loop`")
    return [result for results in found.values() for result in results]


def saturation(gate: str, values: np.ndarray) -> dict[str, Any]:
    """Beyond these bounds a sigmoid or tanh has under a fifth of its slope, and a relu none."""
    if gate in ("candidate", "state"):
        is_bounded = np.abs(values).max() <= 1 and values.min() < 0
        return {"": np.mean(np.abs(values) > 0.9 if is_bounded else values == 0)}
    return {"_near_0": np.mean(values < 0.05), "_near_1": np.mean(values > 0.95)}


def _twins(layer: keras.layers.RNN) -> list[tuple[str, CellBase]]:
    """The layer's cells as ours, with their names; none if the equations of any are unknown."""
    stack = cells_of(layer)
    if not all(cell.built and type(cell) in (*OURS, *OURS.values()) for cell in stack):
        return []
    twins: list[Any] = [object.__new__(OURS.get(type(cell), type(cell))) for cell in stack]
    for twin, cell in zip(twins, stack, strict=True):
        vars(twin).update(vars(cell))
    names = [layer.name] if len(stack) == 1 else [f"{layer.name}_{i}" for i in range(len(stack))]
    return list(zip(names, twins, strict=True))


def _probe_layer(layer: keras.layers.RNN, x: Any, states: Any, mask: Any) -> Iterator[Probe]:
    if not _twins(layer):
        return
    x = x[:_MAX_ROWS]
    mask = tf.ones(x.shape[:2], bool) if mask is None else tf.reshape(mask[:_MAX_ROWS], x.shape[:2])
    if layer.go_backwards:
        x, mask = x[:, ::-1], mask[:, ::-1]
    valid = mask.numpy().astype(bool)
    remaining = iter(keras.tree.flatten(states))
    for name, cell in _twins(layer):
        x = cell._widen(x)
        states = [cell._widen(next(remaining)[:_MAX_ROWS]) for _ in cell._state_names]
        bound = cell._bind(states[0], training=False)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(x)
            outputs, (final, *_) = paths.run(bound, x, states, tf.constant(valid), Options())
        gradient = _gradient(tape, final, x)
        # Until its first valid step a row's outputs are zeros, but its state is the initial one.
        has_begun = (np.cumsum(valid, axis=1) > valid)[..., None]
        previous = np.where(has_begun, np.roll(np.asarray(outputs), 1, axis=1), states[0][:, None])
        if valid.any():
            # No gate depends on any state but h, so h can stand in for the others.
            values = _activations(bound, x[valid], [tf.constant(previous[valid])] * len(states))
            activations = dict(zip(cell._gate_names, values, strict=False))
            yield Probe(name, activations, _by_distance(gradient, valid))
        x = outputs


def _gradient(tape: tf.GradientTape, final: Tensor, x: Tensor) -> np.ndarray:
    direction = tf.cast(np.random.default_rng(0).choice([-1.0, 1.0], final.shape), final.dtype)
    return tape.gradient(final, x, direction, unconnected_gradients="zero").numpy()


def _activations(cell: Cell, x: Tensor, states: States) -> list[np.ndarray]:
    """Runs all steps at once through the cell's own equations, and watches its activations."""
    seen = []

    def watch(function: Callable[[Tensor], Tensor], value: Tensor) -> Tensor:
        seen.append(function(value))
        return seen[-1]

    main, gate = (partial(watch, f) for f in (cell.form.activation, cell.form.gate_activation))
    form = replace(cell.form, activation=main, gate_activation=gate)
    replace(cell, form=form).step(cell.input_product(x), states)
    return list(map(np.asarray, seen))


def _by_distance(gradient: np.ndarray, valid: np.ndarray) -> np.ndarray:
    distances = (np.cumsum(valid[:, ::-1], axis=1)[:, ::-1] - 1)[valid]
    norms = np.linalg.norm(gradient[valid].astype(np.float64), axis=-1)
    means = np.bincount(distances, norms) / np.bincount(distances)
    return means / (means[0] or 1)
