"""These wrappers are Keras's, but pass the mask on to the next layer."""

import copy
import functools
from typing import Any

import keras
from keras import ops, tree

from keras_rnn.backends import framework, internals
from keras_rnn.backends.recurrence import Tensor, as_dtype, known_sizes
from keras_rnn.layers import mask_guard
from keras_rnn.layers.drop_in import drop_in
from keras_rnn.layers.mask_guard import Change, are_compatible
from keras_rnn.layers.masks import MaskKeeper
from keras_rnn.layers.rnn import RNN, with_listed_states
from keras_rnn.layers.walk import accepted_arguments, is_custom

MERGES = {
    "concat": lambda a, b: ops.concatenate([a, b], axis=-1),
    "sum": lambda a, b: a + b,
    "ave": lambda a, b: (a + b) / 2,
    "mul": lambda a, b: a * b,
}


@drop_in
class Bidirectional(MaskKeeper, keras.layers.Bidirectional):
    """This is a `keras.layers.Bidirectional` that passes the mask on, and accepts ragged input.

    Use it around `keras_rnn` layers, since the wrapper of Keras 3.16 drops the mask. With the
    default `merge_mode`, it maps `(batch, time steps, features)` to `(batch, 2 * units)`, or to
    `(batch, time steps, 2 * units)` if the wrapped layer returns sequences.

    Raises:
        ValueError: If `merge_mode` is unknown, or `backward_layer` does not match `layer`. When
            called, if `merge_mode` adds or multiplies directions with different numbers of units.

    Example:
        ```python
        import numpy as np

        import keras_rnn

        both_ways = keras_rnn.Bidirectional(keras_rnn.LSTM(8, return_sequences=True))
        assert both_ways(np.random.rand(4, 20, 3)).shape == (4, 20, 16)
        ```
    """

    def __init__(
        self,
        layer: keras.Layer,
        merge_mode: str | None = "concat",
        weights: Any = None,
        backward_layer: keras.Layer | None = None,
        **kwargs: Any,
    ) -> None:
        repeats_masked_steps = kwargs.pop("repeats_masked_steps", False)  # Keras 2.3 did that.
        super().__init__(layer, merge_mode, weights, backward_layer, **kwargs)
        if repeats_masked_steps:
            self.forward_layer.zero_output_for_mask = False
            self.backward_layer.zero_output_for_mask = False
        if self.fix_masks:
            # A wrapped stock layer would warn that it destroys the mask, which is untrue in here.
            self.forward_layer.supports_masking = self.backward_layer.supports_masking = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = with_listed_states(self.forward_layer, args, kwargs)
        return super().__call__(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if self.return_sequences and not getattr(self.forward_layer, "zero_output_for_mask", True):
            config["repeats_masked_steps"] = True
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Bidirectional":
        """Drops the time_major=False of Keras 2, which a stock layer in here would refuse."""
        config = copy.deepcopy(config)
        for entry in filter(None, map(config.get, ("layer", "backward_layer"))):
            if entry["config"].get("time_major") is False:
                del entry["config"]["time_major"]
        return super().from_config(config, custom_objects)

    def call(
        self,
        sequences: Any,
        initial_state: Any = None,
        mask: Any = None,
        training: bool | None = None,
        constants: Any = None,
    ) -> Any:
        is_ragged = framework.current().is_ragged(sequences)
        sequences, mask = self._sequences_and_mask(sequences, mask)
        directions = self.forward_layer, self.backward_layer
        if mask is None and all(
            isinstance(one, RNN) and one._runs_in_pairs() for one in directions
        ):
            return keras.layers.Bidirectional.call(self, sequences, initial_state, None, training)

        states = [None, None]
        if initial_state is not None:
            half = len(initial_state) // 2
            states = [initial_state[:half], initial_state[half:]]
        extra = {} if constants is None else {"constants": constants}
        results = [
            one(
                sequences,
                initial_state=state,
                **accepted_arguments(one, training=training, mask=mask),
                **extra,
            )
            for one, state in zip(directions, states, strict=True)
        ]
        final_states = [*results[0][1:], *results[1][1:]] if self.return_state else []
        merged = self._merge(*(result[0] if self.return_state else result for result in results))
        outputs = (*merged, *final_states) if len(merged) > 1 or self.return_state else merged[0]
        if is_ragged or (self.fix_masks and self.merge_mode is None):
            self._attach_masks(outputs, mask)  # They replace the forward layer's own.
        return outputs

    def compute_mask(self, _: Any, mask: Any) -> Any:
        """Replaces the stock method, which fails for a stateful layer that returns its states."""
        masks = [self._passed_on(mask) if self.return_sequences else None]
        masks *= 1 if self.merge_mode else 2
        if self.return_state:
            both = self.forward_layer, self.backward_layer
            sizes = tree.flatten([getattr(one, "state_size", []) for one in both])
            masks += [None] * (len(sizes) + sizes.count(-1))  # A ConvLSTM has -1 for two states.
        return masks[0] if len(masks) == 1 else masks

    def _merge(self, forward: Any, backward: Any) -> list[Any]:
        cast = functools.partial(as_dtype, dtype=self.compute_dtype)
        forward, backward = tree.map_structure(cast, (forward, backward))
        if self.return_sequences:
            backward = tree.map_structure(lambda y: ops.flip(y, axis=1), backward)
        if self.merge_mode is None:
            return [forward, backward]
        widths = [[y.shape[-1] for y in tree.flatten(each)] for each in (forward, backward)]
        if self.merge_mode != "concat" and not are_compatible(*widths):
            raise ValueError(
                f"merge_mode={self.merge_mode!r} needs the same number of units in both "
                f"directions, but layer '{self.name}' has {widths[0][0]} and {widths[1][0]}. Use "
                'merge_mode="concat" or merge_mode=None.'
            )
        return [tree.map_structure(MERGES[self.merge_mode], forward, backward)]


@drop_in
class TimeDistributed(MaskKeeper, keras.layers.TimeDistributed):
    """This is a `keras.layers.TimeDistributed` that passes the mask on, and takes any length.

    It applies a layer to each time step of `(batch, time steps, ...)`. A mask that the wrapped
    layer makes, as an `Embedding` with `mask_zero=True` does, is passed on too. Wrapping a custom
    layer in it also tells `keras_rnn.streaming` that the layer treats each time step alone.

    Raises:
        ValueError: If `layer` is not a Keras layer. When called, if the shape of `mask` does not
            begin with the input's batch size and time steps.

    Example:
        ```python
        import keras
        import numpy as np

        import keras_rnn

        each_frame = keras_rnn.TimeDistributed(keras.layers.Conv2D(4, 3))
        videos = np.random.rand(2, 5, 8, 8, 3)  # 2 videos of 5 frames
        assert each_frame(videos).shape == (2, 5, 6, 6, 4)
        ```
    """

    def __init__(self, layer: keras.Layer, **kwargs: Any) -> None:
        super().__init__(layer, **kwargs)

    def call(self, inputs: Tensor, training: bool | None = None, mask: Any = None) -> Tensor:
        if mask is not None and not are_compatible(mask.shape[:2], inputs.shape[:2]):
            raise ValueError(
                f"The `mask` passed to the `TimeDistributed` layer '{self.name}' must be at least "
                f"2D, and begin with the input's batch size and steps, {tuple(inputs.shape[:2])}. "
                f"Received: mask.shape={tuple(mask.shape)}"
            )
        # Folding the steps into the batch is much faster, but it would pool the statistics of a
        # BatchNormalization. With an unknown length it is needed: stock returns B steps, not T.
        folds = known_sizes(inputs.shape)[1] is None or type(self.layer) is keras.layers.Dense

        def split(x: Tensor) -> list[Tensor]:
            return [_fold(x)] if folds else ops.unstack(x, inputs.shape[1], axis=1)

        def join(parts: list[Tensor]) -> Tensor:
            return _unfold(parts[0], like=inputs) if folds else ops.stack(parts, axis=1)

        steps = split(inputs)
        arguments = [accepted_arguments(self.layer, training=training)] * len(steps)
        if mask is not None and accepted_arguments(self.layer, mask=mask):
            arguments = [{**arguments[0], "mask": part} for part in split(mask)]
        results = [self.layer.call(x, **each) for x, each in zip(steps, arguments, strict=True)]
        outputs = join(results)
        if mask is None and internals.get_keras_mask(results[0]) is not None:
            mask_guard.report(self, Change.MAKES)  # A layer inside the layer has made it.
            if getattr(self, "fix_masks", False):
                made = join([internals.get_keras_mask(y) for y in results])
                internals.set_keras_mask(outputs, mask_guard.mark(made, self.name))
        return outputs

    def compute_output_shape(self, input_shape: Any) -> Any:
        try:
            return keras.layers.TimeDistributed.compute_output_shape(self, input_shape)
        except NotImplementedError:  # A user's layer need not have that method.
            step = keras.KerasTensor((input_shape[0], *input_shape[2:]), self.layer.input_dtype)
            return (*input_shape[:2], *self.layer.compute_output_spec(step).shape[1:])

    def compute_mask(self, inputs: Tensor, mask: Tensor | None) -> Tensor | None:
        if not self.fix_masks:
            return mask
        if (made := self._mask_of_layer(inputs, mask)) is not None:
            mask_guard.report(self, Change.MAKES)
            mask = made
        elif mask is not None:
            mask_guard.report(self, Change.PASSES_ON)
        else:
            return None
        # The steps may be sequences or images. Where the layer does not keep their axes, a step
        # counts unless it is empty.
        rank = len(mask.shape)
        if rank > 2 and made is None and not self._keeps_axes(inputs, rank):
            mask = mask_guard.of_frames(mask)
        return mask_guard.mark(mask, self.name)

    def _keeps_axes(self, inputs: Tensor, count: int) -> bool:
        given = known_sizes(inputs.shape)
        shape = tuple(self.compute_output_shape(given))
        return len(shape) >= min(count + 1, len(given)) and shape[2:count] == given[2:count]

    def _mask_of_layer(self, inputs: Tensor, mask: Tensor | None) -> Tensor | None:
        """Returns the mask that the wrapped layer makes, as an Embedding or Masking does."""
        if isinstance(inputs, keras.KerasTensor):
            return None  # Older Keras would wire it into the model's graph, past the guard.
        if isinstance(self.layer, (keras.layers.Embedding, keras.layers.Masking)):
            return self.layer.compute_mask(inputs)  # They treat all leading axes alike.
        if is_custom(self.layer) and self.layer.supports_masking and mask is None:
            made = self.layer.compute_mask(_fold(inputs), None)
            return None if made is None else _unfold(made, like=inputs)
        return None


def _fold(x: Tensor) -> Tensor:
    batch, steps, *rest = ops.shape(x)
    return ops.reshape(x, (batch * steps, *rest))


def _unfold(x: Tensor, like: Tensor) -> Tensor:
    return ops.reshape(x, (*ops.shape(like)[:2], *ops.shape(x)[1:]))
