"""`RNN` runs cells over a sequence. GRU, LSTM and SimpleRNN inherit from it."""

from dataclasses import replace
from typing import Any

import keras
from keras import ops

from keras_rnn.backends import framework, paths, portable, tree
from keras_rnn.backends.recurrence import (
    Options,
    Tensor,
    as_dtype,
    known_sizes,
    select,
    zero_masked,
)
from keras_rnn.layers import custom, mask_guard, nested
from keras_rnn.layers.cell import (
    CellBase,
    announce_cell,
    cells_with_dropout,
    has_own_equations,
    unrounded,
)
from keras_rnn.layers.drop_in import OURS, drop_in
from keras_rnn.layers.mask_guard import Change, are_compatible
from keras_rnn.layers.masks import MaskKeeper
from keras_rnn.layers.walk import cells_of, has_stock, has_users_call, is_custom, users_class


@drop_in
class RNN(MaskKeeper, keras.layers.RNN):
    """This is `keras.layers.RNN` on the fast CPU kernel, for built-in cells and custom ones.

    Write a custom cell as you would for Keras. On a CPU, its `call` is traced and compiled, which
    needs no C++ compiler. A cell that does not compile runs in Keras's own loop, and
    `keras_rnn.explain` says why.

    The mask is passed on to later layers and to the loss. As in Keras 2, inputs and outputs may be
    nested, and `layer(x, constants=[...])` hands tensors to the cell's `call` at every time step.
    With a built-in cell, `layer([x, h, c])` is `layer(x, initial_state=[h, c])`.

    Raises:
        ValueError: If `cell` has no `call` or no `state_size`, or if `time_major=True`. When
            called, if `mask` has the wrong shape, or if a stateful layer gets another batch size.

    Example:
        ```python
        import keras
        import numpy as np

        import keras_rnn


        class LeakyCell(keras.Layer):
            def __init__(self, units, **kwargs):
                super().__init__(**kwargs)
                self.state_size = units
                self.dense = keras.layers.Dense(units, activation="tanh")

            def build(self, input_shape):
                self.dense.build((None, input_shape[-1] + self.state_size))

            def call(self, x, states):
                both = keras.ops.concatenate([x, states[0]], axis=-1)
                h = 0.9 * states[0] + 0.1 * self.dense(both)
                return h, [h]


        model = keras.Sequential([keras.Input((50, 3)), keras_rnn.RNN(LeakyCell(16))])
        assert model(np.random.rand(4, 50, 3)).shape == (4, 16)
        print(keras_rnn.explain(model))  # says whether the cell is compiled
        ```
    """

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
        if isinstance(cell, keras.layers.RNN):
            raise ValueError(
                f"`cell` must compute one time step, but {type(cell).__name__} is a layer over "
                "whole sequences. Use that layer without RNN, or pass its `.cell`."
            )
        if isinstance(self, (keras.layers.GRU, keras.layers.LSTM, keras.layers.SimpleRNN)):
            # The stock constructor made this cell. Making another would draw more random seeds, and
            # a seeded program would get other initial weights than with the stock layer.
            cell.__class__ = OURS[type(cell)]
            announce_cell()
        flags = return_sequences, return_state, go_backwards, stateful, unroll, zero_output_for_mask
        super().__init__(cell, *flags, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = with_listed_states(self, args, kwargs)
        return super().__call__(*args, **kwargs)

    @property
    def supports_jit(self) -> bool:
        """Returns False where that keeps jit_compile="auto" from choosing XLA over the kernel."""
        cells = cells_of(self)
        if all(map(has_own_equations, cells)):
            options = self._options(training=True)
            if all(paths.needs_jit_off(cell._form(training=True), options) for cell in cells):
                return False
        elif custom.needs_jit_off(self):
            return False
        return vars(self).get("supports_jit", True)

    @supports_jit.setter
    def supports_jit(self, value: bool) -> None:
        self.__dict__["supports_jit"] = value

    def build(self, sequences_shape: Any, initial_state_shape: Any = None) -> None:
        if nested.holds_shapes(sequences_shape):
            nested.build_cell(self.cell, sequences_shape)
            sequences_shape = nested.first_shape(sequences_shape)
        if isinstance(self.cell, CellBase) and not self.cell.built and sequences_shape[-1] is None:
            raise ValueError(
                f"Layer '{self.name}' needs a fixed number of features, but its input has shape "
                f"{tuple(sequences_shape)}. A ragged tensor must be made with ragged_rank=1."
            )
        # super() would fail: Keras binds `build` at once, and `to_stock` changes the class later.
        keras.layers.RNN.build(self, sequences_shape, initial_state_shape)

    def compute_output_shape(self, sequences_shape: Any, initial_state_shape: Any = None) -> Any:
        sequences_shape = nested.first_shape(sequences_shape)
        if nested.has_nested_sizes(self):
            return nested.output_shapes(self, *sequences_shape[:2])
        return super().compute_output_shape(sequences_shape, initial_state_shape)

    def compute_mask(self, _: Any, mask: Any) -> Any:
        mask = self._passed_on(mask) if self.return_sequences else None
        if nested.has_nested_sizes(self):
            mask = tree.map_structure(lambda _: mask, nested.output_size(self))
        return [mask, *[None] * len(self.state_size)] if self.return_state else mask

    def get_initial_state(self, batch_size: Any) -> Any:
        if nested.has_nested_sizes(self) and not hasattr(self.cell, "get_initial_state"):
            return nested.zero_states(self, batch_size)
        return super().get_initial_state(batch_size)

    def call(
        self,
        sequences: Any,
        initial_state: Any = None,
        mask: Any = None,
        training: bool = False,
        constants: Any = None,
    ) -> Any:
        """`constants` are tensors that the cell's `call` is given at every step, as in Keras 2."""
        is_ragged = framework.current().is_ragged(sequences)
        sequences, mask = self._sequences_and_mask(sequences, mask)
        if self.stateful:
            sequences = tree.map_structure(self._require_state_rows, sequences)
        bypasses_cells = constants is None and self._bypasses_cells(sequences)
        if bypasses_cells:
            self._check_sequences(sequences)
        elif mask is not None:
            sequences = tree.map_structure(lambda x: _with_finite_padding(x, mask), sequences)
        try:
            # A user's loop may count on the dropout masks that the stock `call` draws for it.
            has_users_loop = constants is None and users_class(self) and is_custom(self.inner_loop)
            if has_users_loop or (bypasses_cells and self._keeps_stock_order(mask)):
                outputs = keras.layers.RNN.call(self, sequences, initial_state, mask, training)
            elif bypasses_cells or nested.is_needed(self, sequences, constants):
                outputs = self._call_own_loop(sequences, initial_state, mask, training, constants)
            else:
                outputs = super().call(sequences, initial_state, mask, training)
        finally:
            for cell in cells_with_dropout(self):
                cell.reset_dropout_mask()
                cell.reset_recurrent_dropout_mask()
        if is_ragged:
            self._attach_masks(outputs, mask)
        return outputs

    def inner_loop(
        self,
        sequences: Any,
        initial_state: Any,
        mask: Any,
        training: bool = False,
        constants: Any = None,
    ) -> tuple[Tensor, Tensor, Any]:
        if constants is not None or not self._bypasses_cells(sequences):
            if training and framework.current().loses_draws_in_loops:
                self._draw_dropout_masks(sequences, initial_state, constants)
            return custom.inner_loop(self, sequences, initial_state, mask, training, constants)

        if self._keeps_stock_order(mask):
            return keras.layers.LSTM.inner_loop(self, sequences, initial_state, mask, training)

        options = self._options(bool(training))
        padding = None if mask is None else self._stock_padding(options)
        if padding == "mirrored":
            options = replace(options, zero_output_for_mask=False)
        cells, outputs = cells_of(self), sequences
        initial_states = iter(tree.flatten(initial_state))
        final_states: list[Tensor] = []
        for index, cell in enumerate(cells):
            given = [cell._widen(next(initial_states)) for _ in cell._state_names]
            is_last = index == len(cells) - 1
            outputs, states = paths.run(
                cell._bind(given[0], options.training),
                cell._widen(outputs),
                given,
                mask,
                options if is_last else replace(options, return_sequences=True),
            )
            final_states += states
            if options.go_backwards:  # From here on, everything is in processing order.
                options = replace(options, go_backwards=False)
                mask = None if mask is None else ops.flip(mask, axis=1)

        last_output = states[0]
        if mask is not None and padding not in ("zeros", "state"):
            if self.zero_output_for_mask:
                last_output = zero_masked(last_output, mask[:, -1])
            elif not framework.current().is_constant_zero(given[0]):
                # A row without a valid step has no output, but still its initial state.
                last_output = zero_masked(last_output, ops.any(mask, axis=1))
        if outputs is None:
            outputs = ops.expand_dims(last_output, 1)
        elif padding == "state":
            outputs = select(portable.has_begun(mask), outputs, given[0][:, None])
        elif padding:
            outputs = zero_masked(outputs, mask if padding == "zeros" else ops.flip(mask, axis=1))
        if self.cell is not cells[0]:  # The states of a stack are nested.
            final_states = tree.pack_sequence_as(initial_state, final_states)
        return last_output, outputs, final_states

    def reset_state(self) -> None:
        for state in tree.flatten(self.states or []):  # The states of a stack are nested.
            state.assign(ops.zeros(state.shape, state.dtype))

    def _options(self, training: bool) -> Options:
        return Options(
            return_sequences=bool(self.return_sequences),
            go_backwards=bool(self.go_backwards),
            zero_output_for_mask=bool(self.zero_output_for_mask),
            unroll=bool(self.unroll),
            training=training,
            use_cudnn=getattr(self, "use_cudnn", None),
            compute_dtype=self.compute_dtype,
        )

    def _bypasses_cells(self, sequences: Any) -> bool:
        is_plain = not tree.is_nested(sequences) and len(sequences.shape) == 3
        return is_plain and all(map(has_own_equations, cells_of(self)))

    def _runs_in_pairs(self) -> bool:
        if not (has_own_equations(self.cell) and has_stock(self, "call", "inner_loop")):
            return False
        return paths.runs_in_pairs(self.cell._form(training=True), self._options(training=True))

    def _stock_padding(self, options: Options) -> str | None:
        """Returns how stock Keras fills masked steps, if that differs and is wanted."""
        if self.fix_masks and self not in mask_guard.watchers:
            return None
        cell = cells_of(self)[-1]
        may_use_cudnn = cell.bias is not None and not cell.recurrent_dropout
        padding = paths.stock_padding(cell._form(False), options, may_use_cudnn=may_use_cudnn)
        if padding and (padding != "state" or self.stateful):
            mask_guard.report(self, Change.PADS)
        return None if self.fix_masks else padding

    def _keeps_stock_order(self, mask: Tensor | None) -> bool:
        """Returns whether Keras must make the call, since its cuDNN on JAX reverses the outputs."""
        if self.fix_masks or mask is not None or not (self.go_backwards and self.return_sequences):
            return False
        if not isinstance(self, keras.layers.LSTM):
            return False
        return paths.choose(self.cell._form(False), self._options(False)).path == "cuDNN"

    def _call_own_loop(
        self, sequences: Any, given: Any, mask: Tensor | None, training: bool, constants: Any
    ) -> Any:
        """Replaces the stock `call`, which takes nothing nested and may round states to 16 bits."""
        first = tree.flatten(sequences)[0]
        if self.unroll and known_sizes(first.shape)[1] is None:
            raise ValueError(
                "Cannot unroll a RNN if the time dimension is undefined. Give the number of steps "
                "in the model's Input, or pass unroll=False."
            )
        last_output, outputs, states = self.inner_loop(
            sequences=sequences,
            initial_state=self._starting_states(first, given),
            mask=mask,
            training=training,
            **({} if constants is None else {"constants": constants}),
        )
        if self.stateful:
            stored = tree.flatten(self.states)
            pairs = zip(stored, tree.flatten(states), strict=True)
            unrounded(self, stored[0], lambda: [v.assign(as_dtype(s, v.dtype)) for v, s in pairs])
        results = [outputs if self.return_sequences else last_output]
        results += states if self.return_state else []
        results = tree.map_structure(lambda y: as_dtype(y, self.compute_dtype), results)
        return tuple(results) if self.return_state else results[0]

    def _draw_dropout_masks(self, sequences: Any, states: Any, constants: Any) -> None:
        """Runs one step before the loop, since Keras does not look inside a custom cell."""
        cells = cells_with_dropout(self)
        if set(map(id, cells)) <= set(map(id, cells_of(self))):
            return
        first = tree.map_structure(lambda x: x[:, 0], sequences)
        nested.step_of(self, True, constants)(first, states)
        for cell in cells:
            vars(cell).pop("_draw", None)  # The masks are for the whole loop, not for one trace.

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

    def _starting_states(self, sequences: Tensor, given: Any) -> list[Any]:
        cells = cells_of(self)
        is_ours = all(map(has_own_equations, cells))
        if given is None and self.stateful:

            def stored() -> list[Any]:
                # It copies, since PyTorch overwrites the variable in place while autograd needs it.
                return tree.map_structure(lambda state: ops.copy(state.value), list(self.states))

            return unrounded(self, tree.flatten(self.states)[0], stored) if is_ours else stored()
        if given is None:
            return self.get_initial_state(batch_size=ops.shape(sequences)[0])

        given = list(given) if tree.is_nested(given) else [given]
        if not is_ours:
            return given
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
        """Checks the batch size, also an unknown one, for which Keras broadcasts a single row."""
        rows = tree.flatten(self.states)[0].shape[0]
        message = (
            f"Layer '{self.name}' is stateful and keeps one state for each of {rows} sequences, "
            f"so the batch size must always be {rows}, the last batch included. Pad or trim the "
            f"data to a multiple of {rows}, and pass batch_size={rows}. Received batch size:"
        )
        if sequences.shape[0] is not None:
            if sequences.shape[0] != rows:
                raise ValueError(f"{message} {sequences.shape[0]}")
            return sequences
        return framework.current().require_rows(sequences, rows, message)


def _with_finite_padding(sequences: Tensor, mask: Tensor) -> Tensor:
    """Removes NaN from masked steps, from where Keras's loop would take it to the gradients.

    Other values stay as Keras has them, and NaN becomes 1, since a cell may divide by its input.
    """
    if not keras.backend.is_float_dtype(sequences.dtype):
        return sequences
    is_finite = ops.abs(sequences) < float("inf")  # LiteRT has no isfinite.
    return select(mask, sequences, ops.where(is_finite, sequences, ops.ones((), sequences.dtype)))


def with_listed_states(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Turns the arguments `[x, h, c]`, which Keras 2 took, into `x, initial_state=[h, c]`."""
    if not args or not isinstance(args[0], list) or not isinstance(layer, keras.layers.RNN):
        return args, kwargs
    if any(map(is_custom, cells_of(layer))) or has_users_call(layer):
        return args, kwargs  # A custom cell or `call` may take a list of its own.
    ranks = [len(getattr(x, "shape", ())) for x in args[0]]
    is_listed = len(ranks) > 1 and ranks[0] >= 3 and set(ranks[1:]) == {ranks[0] - 1}
    if not is_listed or args[1:] or kwargs.get("initial_state") is not None:
        return args, kwargs
    return args[0][:1], kwargs | {"initial_state": args[0][1:]}
