"""The layer that runs cells over a sequence. GRU, LSTM and SimpleRNN inherit from it."""

from dataclasses import replace
from typing import Any, ClassVar

import keras
import tensorflow as tf
from keras import ops, tree

from keras_rnn.layers.cell import CellBase, has_own_equations
from keras_rnn.layers.masks import are_compatible, attach_masks, pad_and_mask
from keras_rnn.layers.walk import cells_of
from keras_rnn.ops import internals, paths
from keras_rnn.ops.recurrence import Options, Tensor, zero_masked


@keras.saving.register_keras_serializable("keras_rnn")
class RNN(keras.layers.RNN):
    """`keras.layers.RNN`, fused when its cell, or every cell of its stack, is ours.

    Other cells run in Keras's own loop. Either way the mask travels on to the next layer.
    Maps (B, T, F) to (B, H), or to (B, T, H) with `return_sequences`.
    """

    _cell_class: ClassVar[type[CellBase] | None] = None

    def __init__(
        self,
        cell: Any,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        zero_output_for_mask: bool = False,
        **kwargs: Any,
    ) -> None:
        if kwargs.pop("time_major", False):
            raise ValueError(
                "time_major=True is not supported. Transpose the input to (batch, steps, features)."
            )
        if self._cell_class is not None:
            # The stock constructor made this cell. Making another would draw more random seeds, and
            # a seeded program would get other initial weights than with the stock layer.
            cell.__class__ = self._cell_class
        flags = return_sequences, return_state, go_backwards, stateful, unroll, zero_output_for_mask
        super().__init__(cell, *flags, **kwargs)
        self.supports_masking = True

    def build(self, sequences_shape: Any, initial_state_shape: Any = None) -> None:
        if isinstance(self.cell, CellBase) and not self.cell.built and sequences_shape[-1] is None:
            raise ValueError(
                f"Layer '{self.name}' needs a fixed number of features, but its input has shape "
                f"{tuple(sequences_shape)}. A ragged tensor must be made with ragged_rank=1."
            )
        # Not super(): Keras binds `build` at construction, and `to_stock` changes the class later.
        keras.layers.RNN.build(self, sequences_shape, initial_state_shape)

    def call(
        self, sequences: Any, initial_state: Any = None, mask: Any = None, training: bool = False
    ) -> Any:
        is_ragged = isinstance(sequences, tf.RaggedTensor)
        sequences, mask = pad_and_mask(sequences, mask)
        if self.stateful:
            sequences = tree.map_structure(self._require_state_rows, sequences)
        if self._bypasses_cells(sequences):
            outputs = self._call_own_cells(sequences, initial_state, mask, training)
        else:
            if mask is not None:
                sequences = tree.map_structure(lambda x: zero_masked(x, mask), sequences)
            outputs = super().call(sequences, initial_state, mask, training)
        if is_ragged:
            attach_masks(self, outputs, mask)
        return outputs

    def inner_loop(
        self, sequences: Any, initial_state: Any, mask: Any, training: bool = False
    ) -> tuple[Tensor, Tensor, Any]:
        if not self._bypasses_cells(sequences):
            return keras.layers.RNN.inner_loop(self, sequences, initial_state, mask, training)

        cells, options = cells_of(self), self._options(bool(training))
        outputs, initial_states = sequences, iter(tree.flatten(initial_state))
        final_states: list[Tensor] = []
        for index, cell in enumerate(cells):
            states = [cell._widen(next(initial_states)) for _ in cell._state_names]
            is_last = index == len(cells) - 1
            outputs, states = paths.run(
                cell._bind(states[0], options.training),
                cell._widen(outputs),
                states,
                mask,
                options if is_last else replace(options, return_sequences=True),
            )
            final_states += states
            if options.go_backwards:  # from here on, everything is in processing order
                options = replace(options, go_backwards=False)
                mask = None if mask is None else ops.flip(mask, axis=1)

        last_output = states[0]
        if mask is not None:
            has_output = mask[:, -1] if self.zero_output_for_mask else ops.any(mask, axis=1)
            last_output = zero_masked(last_output, has_output)
        if outputs is None:
            outputs = ops.expand_dims(last_output, 1)
        return last_output, outputs, tree.pack_sequence_as(initial_state, final_states)

    def reset_state(self) -> None:
        for state in tree.flatten(self.states or []):  # the states of a stack are nested
            state.assign(ops.zeros(state.shape, state.dtype))

    def _options(self, training: bool) -> Options:
        return Options(
            return_sequences=bool(self.return_sequences),
            go_backwards=bool(self.go_backwards),
            zero_output_for_mask=bool(self.zero_output_for_mask),
            unroll=bool(self.unroll),
            training=training,
            use_cudnn=getattr(self, "use_cudnn", "auto"),
        )

    def _bypasses_cells(self, sequences: Any) -> bool:
        is_plain = not tree.is_nested(sequences) and len(sequences.shape) == 3
        return is_plain and all(map(has_own_equations, cells_of(self)))

    def _call_own_cells(
        self, sequences: Tensor, initial_state: Any, mask: Tensor | None, training: bool
    ) -> Any:
        """The stock `call` would round the carried state to half precision."""
        self._check_sequences(sequences)
        try:
            last_output, outputs, states = self.inner_loop(
                sequences=sequences,
                initial_state=self._starting_states(sequences, initial_state),
                mask=mask,
                training=training,
            )
        finally:
            self._maybe_reset_dropout_masks(self.cell)
        if self.stateful:
            with internals.without_autocast():
                for old, new in zip(tree.flatten(self.states), tree.flatten(states), strict=True):
                    old.assign(ops.cast(new, old.dtype))
        output = ops.cast(outputs if self.return_sequences else last_output, self.compute_dtype)
        if not self.return_state:
            return output
        return output, *tree.map_structure(lambda s: ops.cast(s, self.compute_dtype), states)

    def _check_sequences(self, sequences: Tensor) -> None:
        _, steps, features = sequences.shape
        expected = cells_of(self)[0].kernel.shape[0]
        if features not in (None, expected):
            raise ValueError(
                f"Layer '{self.name}' was built for {expected} features, but got {features}. "
                f"Received: sequences.shape={tuple(sequences.shape)}"
            )
        if steps == 0:
            raise ValueError(f"Layer '{self.name}' needs at least one step, but got none.")
        if steps is None and self.unroll:
            raise ValueError(
                "Cannot unroll a RNN if the time dimension is undefined. Give the number of steps "
                "in the model's Input, or pass unroll=False."
            )

    def _starting_states(self, sequences: Tensor, given: Any) -> list[Any]:
        cells = cells_of(self)
        if given is None and self.stateful:
            with internals.without_autocast():
                # A copy, because PyTorch overwrites the variable in place while autograd needs it.
                return tree.map_structure(lambda state: ops.copy(state.value), self.states)
        if given is None:
            return self.get_initial_state(ops.shape(sequences)[0])

        given = list(given) if tree.is_nested(given) else [given]
        shapes = [tuple(state.shape) for state in tree.flatten(given)]
        expected = [(sequences.shape[0], cell.units) for cell in cells for _ in cell._state_names]
        if len(shapes) != len(expected) or not all(map(are_compatible, shapes, expected)):
            names = ", ".join(name for cell in cells for name in cell._state_names)
            raise ValueError(
                f"`initial_state` of layer '{self.name}' must hold one (batch, units) tensor for "
                f"each state ({names}): {expected}. Received: {shapes}"
            )
        return given

    def _require_state_rows(self, sequences: Tensor) -> Tensor:
        """Stock Keras checks only a static batch size, and otherwise broadcasts a single row."""
        rows = tree.flatten(self.states)[0].shape[0]
        message = (
            f"Layer '{self.name}' is stateful and keeps one state for each of {rows} rows, so the "
            f"batch size must always be {rows}, the last batch included. Pad or trim the data to a "
            f"multiple of {rows}, and pass batch_size={rows}. Received batch size:"
        )
        if sequences.shape[0] is not None:
            if sequences.shape[0] != rows:
                raise ValueError(f"{message} {sequences.shape[0]}")
            return sequences
        if internals.is_tracing_for_xla() or internals.is_tracing_for_export():
            return tf.ensure_shape(sequences, [rows, *sequences.shape[1:]])  # these drop assertions
        actual = tf.shape(sequences)[0]
        with tf.control_dependencies([tf.debugging.Assert(actual == rows, [message, actual])]):
            # This makes the batch size static. From a reshape or ensure_shape, the graph optimizer
            # would infer that the assertion holds, and remove it.
            return tf.gather(sequences, tf.range(rows))
