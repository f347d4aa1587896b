"""Runs a cell that is not ours: compiled where it can be, and otherwise step by step."""

import contextlib
import weakref
from dataclasses import dataclass, replace
from typing import Any

import keras
from keras import ops

from keras_rnn.backends import framework, paths, portable, tree
from keras_rnn.backends.recurrence import CustomCell, Options, Tensor, select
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
    is_nested = nested.is_needed(layer, sequences, constants)
    if mask is None or not is_mirrored:
        with contextlib.suppress(NotCompiled):
            is_as_on_jax = framework.current().stock_padding(Options()) == "state"
            run = (
                _run_as_on_jax
                if is_as_on_jax and mask is not None and not is_nested
                else paths.run_custom
            )
            outputs, states = run(cell, sequences, states, mask, options)
            if not options.return_sequences:
                return outputs, tree.map_structure(lambda y: ops.expand_dims(y, 1), outputs), states
            return tree.map_structure(lambda y: y[:, -1], outputs), outputs, states
    if is_nested:
        step = nested.step_of(layer, training, constants)
        return portable.run_nested(step, sequences, states, mask, options)
    return keras.layers.RNN.inner_loop(layer, sequences, states, mask, training)


def _run_as_on_jax(
    cell: CustomCell, sequences: Tensor, states: Any, mask: Tensor, options: Options
) -> tuple[Tensor, Any]:
    """At a masked step, Keras's scan puts out the first state. Unrolled, it never gives zeros."""

    def first_of(states: Any) -> Tensor:
        return states[-1][0] if tree.is_nested(states[0]) else states[0]

    def call(x: Tensor, old: Any, constants: Any) -> tuple[list[Tensor], Any]:
        y, new = cell.call(x, old, constants)
        h = first_of(tree.pack_sequence_as(old, tree.flatten(new)))
        return [y] if y is h else [y, h], new

    if options.unroll or options.zero_output_for_mask or len(first_of(states).shape) != 2:
        options = replace(
            options, zero_output_for_mask=options.zero_output_for_mask and not options.unroll
        )
        return paths.run_custom(cell, sequences, states, mask, options)
    both = replace(cell, call=call, flags=(cell.flags, "with the first state"))
    outputs, final = paths.run_custom(both, sequences, states, mask, options)
    y, h = outputs[0], outputs[-1]
    if h.shape[-1] not in (1, y.shape[-1]) or h.ndim != y.ndim:  # Keras's scan fails here.
        return y, final
    mask = ops.reshape(ops.cast(mask, "bool"), mask.shape[:2])
    mask = ops.flip(mask, 1) if options.go_backwards else mask
    if not options.return_sequences:
        return select(mask[:, -1], y, first_of(final)), final
    return select(mask, y, select(portable.has_begun(mask), h, first_of(states)[:, None])), final


def try_compiling(layer: Any) -> None:
    """Compiles the cell for training on inputs like its last ones, or raises `NotCompiled`."""
    specs = _last_calls.get(layer) or (_built_for(layer), None)
    sequences, constants = tree.map_structure(
        lambda x: x.zeros() if isinstance(x, _Spec) else x, specs
    )
    states = layer.get_initial_state(batch_size=tree.flatten(sequences)[0].shape[0])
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
    flags, is_ours = holder and training, getattr(layer, "_has_known_step", bool)()
    return CustomCell(call, owners, layer.unroll, False, constants, holder, flags, is_ours)
