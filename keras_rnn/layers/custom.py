"""Runs a cell that is not ours: compiled where it can be, and otherwise step by step."""

import contextlib
import weakref
from dataclasses import dataclass, replace
from typing import Any

import keras
from keras import ops, tree

from keras_rnn.backends import framework, paths, portable
from keras_rnn.backends.recurrence import CustomCell, Tensor
from keras_rnn.compiler.refusal import NotCompiled, Reason
from keras_rnn.layers import nested
from keras_rnn.layers.walk import accepted_arguments, cells_of, parts_of_cells

_SAMPLE_ROWS = 2


@dataclass(frozen=True)
class _Spec:
    shape: tuple[int | None, ...]
    dtype: Any

    def zeros(self) -> Tensor:
        return ops.zeros([_SAMPLE_ROWS if n is None else n for n in self.shape], self.dtype)


# This has the sequences and constants of each layer's last call, since our layers add no state.
_last_calls: weakref.WeakKeyDictionary[Any, tuple[Any, Any]] = weakref.WeakKeyDictionary()


def inner_loop(
    layer: Any, sequences: Any, states: Any, mask: Tensor | None, training: Any, constants: Any
) -> tuple[Any, Any, Any]:
    options = layer._options(training is True)
    states = states if tree.is_nested(states) else [states]
    cell = _as_custom_cell(layer, sequences, training, constants)
    # Unrolled and backwards, Keras's loop zeroes other steps than the masked ones.
    is_mirrored = options.unroll and options.go_backwards and options.zero_output_for_mask
    if not framework.current().compiler_obstacle():
        _last_calls[layer] = (
            tree.map_structure(lambda x: _Spec((x.shape[0], 1, *x.shape[2:]), x.dtype), sequences),
            tree.map_structure(
                lambda x: _Spec(x.shape, x.dtype) if ops.is_tensor(x) else x, constants
            ),
        )
    if mask is None or not is_mirrored:
        with contextlib.suppress(NotCompiled):
            outputs, states = paths.run_custom(cell, sequences, states, mask, options)
            if not options.return_sequences:
                return outputs, tree.map_structure(lambda y: ops.expand_dims(y, 1), outputs), states
            return tree.map_structure(lambda y: y[:, -1], outputs), outputs, states
    if nested.is_needed(layer, sequences, constants):
        step = nested.step_of(layer, training, constants)
        return portable.run_nested(step, sequences, states, mask, options)
    return keras.layers.RNN.inner_loop(layer, sequences, states, mask, training)


def try_compiling(layer: Any) -> None:
    """Compiles the cell for training on inputs like its last ones, or raises `NotCompiled`."""
    specs = _last_calls.get(layer) or (_built_for(layer), None)
    sequences, constants = tree.map_structure(
        lambda x: x.zeros() if isinstance(x, _Spec) else x, specs
    )
    states = layer.get_initial_state(tree.flatten(sequences)[0].shape[0])
    cell = _as_custom_cell(layer, sequences, True, constants)
    if constants is None and tree.flatten(specs[0])[0].shape[0] is None:
        cell = replace(cell, takes_any_batch=True)
    paths.compile_custom(cell, sequences, states)


def needs_jit_off(layer: Any) -> bool:
    """Returns whether jit_compile="auto" would choose XLA, and so cost this cell the kernel."""
    if layer.built and paths.default_loses_kernel():
        with contextlib.suppress(NotCompiled):
            paths.require_compiler()
            try_compiling(layer)
            return True
    return False


def _built_for(layer: Any) -> Any:
    config = layer.get_build_config() or {}
    shapes = config.get("input_shape") or config.get("shapes_dict", {}).get("sequences_shape")
    if shapes is None:
        raise NotCompiled("the shape of its input is not known before its first call", Reason.SHAPE)
    return tree.map_shape_structure(
        lambda shape: _Spec((shape[0], 1, *shape[2:]), layer.compute_dtype), shapes
    )


def _as_custom_cell(layer: Any, sequences: Any, training: Any, constants: Any) -> CustomCell:
    def owners() -> list[Any]:
        return parts_of_cells([layer.cell, *cells_of(layer)])

    def call(inputs: Any, states: Any, constants: Any) -> tuple[Any, Any]:
        if is_nested:
            return nested.step_of(layer, training, constants)(inputs, states)
        is_layer = isinstance(layer.cell, keras.Layer)
        extras = accepted_arguments(layer.cell, training=training) if is_layer else {}
        return layer.cell(inputs, tuple(states), **extras)

    is_nested = nested.is_needed(layer, sequences, constants)
    holder = layer if isinstance(training, bool | None) else None
    return CustomCell(call, owners, layer.unroll, False, constants, holder, holder and training)
