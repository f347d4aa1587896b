"""Defines layers that compute as in Keras 2. Saved models name them, so never rename one."""

import functools
import types
from typing import Any

import keras
from keras import ops, tree

from keras_rnn.backends import portable
from keras_rnn.backends.internals import (
    KERAS_RELEASE,
    get_keras_mask,
    private,
    set_keras_mask,
    stand_in,
)
from keras_rnn.backends.recurrence import Options, Tensor, as_dtype, select
from keras_rnn.layers.gru import GRU
from keras_rnn.layers.lstm import LSTM
from keras_rnn.layers.mask_guard import replacing_masks
from keras_rnn.layers.models import Model
from keras_rnn.layers.rnn import RNN
from keras_rnn.layers.simple_rnn import SimpleRNN
from keras_rnn.layers.walk import cells_of
from keras_rnn.layers.wrappers import TimeDistributed

_register = keras.saving.register_keras_serializable("keras_rnn")
FIRST_TO_AVERAGE_ACTIVITY = (3, 14)  # It is the first release of Keras 3 that does.
AVERAGES_ACTIVITY = KERAS_RELEASE >= FIRST_TO_AVERAGE_ACTIVITY
_FEATURE = "old models that share layers or fix `training`"


def variant(mixin: type, base: type) -> type:
    """Returns the registered class `Keras2<base>`, with the methods of `mixin`."""
    return _register(type(f"Keras2{base.__name__}", (mixin, base), {"__module__": __name__}))


@_register
def keras2_hard_sigmoid(x: Tensor) -> Tensor:
    """Computes hard_sigmoid with the slope 0.2, where Keras 3's has 1/6."""
    return ops.clip(0.2 * x + 0.5, 0.0, 1.0)


@_register
class Keras2Model(Model):
    """This functional model keeps a call's `training` to that call, and shared layers shared."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # Keras 3.12 saves the graph only with this signature.

    def get_config(self) -> dict[str, Any]:
        # Keras gives a layer its id at the second meeting, too late for the wrapper of the first.
        super().get_config()
        return super().get_config()

    def _run_through_graph(
        self, inputs: Any, operation_fn: Any = lambda operation: operation, **kwargs: Any
    ) -> Any:
        """Runs the graph. Keras 3.16 would pass the `training` of one call on to later layers."""
        get = private("keras.src.backend.common.global_state", "get_global_attribute", _FEATURE)
        context = get("current_call_ctx") or types.SimpleNamespace()
        training = getattr(context, "training", None)

        def as_the_model(operation: Any) -> Any:
            context.training = training
            return operation_fn(operation)

        outputs = super()._run_through_graph(inputs, as_the_model, **kwargs)
        context.training = training
        return outputs


@_register
class DropMask(keras.layers.Identity):
    """This layer stands before one that Keras 2 neither gave a mask to nor passed one through."""

    def call(self, inputs: Tensor) -> Tensor:
        return ops.copy(inputs)  # The mask is an attribute of the tensor.

    def compute_mask(self, inputs: Tensor, mask: Tensor | None) -> None:
        return None

    def compute_output_spec(self, inputs: Tensor) -> Tensor:
        return keras.KerasTensor(inputs.shape, inputs.dtype)


@_register
class SwapTimeAndBatch(keras.Layer):
    """This layer stands on both sides of one that had `time_major=True`."""

    def call(self, inputs: Tensor) -> Tensor:
        return ops.swapaxes(inputs, 0, 1)

    def compute_mask(self, inputs: Tensor, mask: Tensor | None) -> Tensor | None:
        return None if mask is None else ops.swapaxes(mask, 0, 1)


class _Merge(keras.Layer):
    """This merge keeps a step where no input masks it, and masks never change its values.

    From Keras 3.4 on it counts where any input has it, and masked values are replaced. From 3.0
    to 3.3 the masks ended here.
    """

    def __init__(self, *args: Any, drops_masks: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.drops_masks = drops_masks

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"drops_masks": self.drops_masks}

    def call(self, inputs: list[Tensor]) -> Tensor:
        with replacing_masks(inputs, [None] * len(inputs)):
            return super().call(inputs)

    def compute_mask(self, inputs: list[Tensor], mask: Any = None) -> Tensor | None:
        masks = [one for one in mask or [] if one is not None]
        return functools.reduce(ops.logical_and, masks) if masks and not self.drops_masks else None


@_register
class Keras2Concatenate(_Merge, keras.layers.Concatenate):
    def compute_mask(self, inputs: list[Tensor], mask: Any = None) -> Tensor | None:
        rank = len(inputs[0].shape)
        if self.axis % rank == rank - 1 or self.drops_masks or all(x is None for x in mask or []):
            return super().compute_mask(inputs, mask)
        masks = [
            ops.any(ops.ones_like(x, "bool"), axis=-1) if one is None else one
            for x, one in zip(inputs, mask, strict=True)
        ]
        return ops.concatenate(masks, self.axis % rank)


@_register
class Keras2MultiHeadAttention(keras.layers.MultiHeadAttention):
    """This lets a masked query attend to all steps alike. From Keras 3.10 on it attends to none."""

    @functools.wraps(keras.layers.MultiHeadAttention.call)
    def call(self, query: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        inputs = [x for x in (query, value, kwargs.get("key")) if x is not None]
        masks = list(map(get_keras_mask, inputs))
        # Unless it returns the scores, Keras 3 ignores `attention_axes` and `_masked_softmax`.
        results = super().call(query, value, *args, **kwargs | {"return_attention_scores": True})
        for x, mask in zip(inputs, masks, strict=True):
            set_keras_mask(x, mask)  # Keras 3 takes them off, though other layers need them.
        return results if kwargs.get("return_attention_scores") else results[0]

    def _masked_softmax(self, attention_scores: Tensor, attention_mask: Any = None) -> Tensor:
        if attention_mask is not None:
            while len(attention_mask.shape) < len(attention_scores.shape):
                attention_mask = ops.expand_dims(attention_mask, -2 * len(self.attention_axes) - 1)
        return super()._masked_softmax(_lowered(attention_scores, attention_mask))


@keras.saving.register_keras_serializable("keras_rnn", "Keras2AttentionInPlace")
class MultiHeadAttention(Keras2MultiHeadAttention):
    """This subclass has the stock name, by which a file of weights finds the layer."""


class _Attention(keras.Layer):
    """This lets a query with no valid step take all alike. From Keras 3.15 on it takes none."""

    def _apply_scores(
        self, scores: Tensor, value: Tensor, scores_mask: Any = None, training: bool = False
    ) -> Any:
        if scores_mask is not None and len(scores_mask.shape) < len(scores.shape):
            scores_mask = ops.expand_dims(scores_mask, -2)
        return super()._apply_scores(_lowered(scores, scores_mask), value, training=training)


def _attention(base: type) -> type:
    cls = variant(_Attention, base)
    cls.__name__ = base.__name__  # A `.keras` file stores its weights under this name.
    return cls


def _lowered(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Masks the input of a softmax as Keras 2 did, which left a wholly masked row even."""
    if mask is None:
        return scores
    lowest = -3e4 if keras.backend.standardize_dtype(scores.dtype) == "float16" else -1e9
    return scores + (1 - ops.cast(mask, scores.dtype)) * lowest


@_register
class Keras2Softmax(keras.layers.Softmax):
    """This layer spreads a wholly masked row evenly, where Keras 3.10 and later give zeros.

    Up to TensorFlow 2.3 it only passed the mask on, and those files say "2.4.0" as the next do.
    """

    def __init__(self, *args: Any, obeys: str = "any mask", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.obeys = obeys

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None or self.obeys == "no mask":
            return super().call(inputs)
        if self.obeys == "a mask of its rank" and len(mask.shape) != len(inputs.shape):
            return super().call(inputs)
        return super().call(_lowered(inputs, mask))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"obeys": self.obeys}


def l2_normalize(x: Tensor, axis: Any = None, epsilon: float = 1e-12) -> Tensor:
    """Normalizes as TensorFlow does, which bounds the squared length and not the length."""
    squares = ops.sum(ops.square(x), tuple(axis) if isinstance(axis, list) else axis, keepdims=True)
    return x * ops.rsqrt(ops.maximum(squares, epsilon))


@_register
class Keras2UnitNormalization(keras.layers.UnitNormalization):
    """This layer leaves a vector short that is shorter than 1e-6."""

    def call(self, inputs: Tensor) -> Tensor:
        return l2_normalize(ops.cast(inputs, self.compute_dtype), self.axis)


@_register
class Keras2Dot(keras.layers.Dot):
    """This is `Dot` with `normalize=True`, as `Keras2UnitNormalization` normalizes."""

    def call(self, inputs: list[Tensor]) -> Tensor:
        axes = [self.axes] * 2 if isinstance(self.axes, int) else self.axes
        plain = stand_in(self, normalize=False)
        return keras.layers.Dot.call(plain, list(map(l2_normalize, inputs, axes)))


@_register
class Keras2GaussianNoise(keras.layers.GaussianNoise):
    """This layer takes a `stddev` above 1, which Keras 3's refuses."""

    def __init__(self, stddev: float, **kwargs: Any) -> None:
        super().__init__(1.0, **kwargs)
        self.stddev = stddev


@_register
class Keras2TimeDistributed(TimeDistributed):
    """This wrapper takes all steps as one batch, which batch statistics and penalties notice."""

    def call(self, inputs: Tensor, training: bool | None = None, mask: Any = None) -> Tensor:
        batch, steps = ops.shape(inputs)[:2]

        def regrouped(x: Tensor | None, *sizes: Any) -> Tensor | None:
            return None if x is None else ops.reshape(x, (*sizes, *ops.shape(x)[2:]))

        step = super().call(regrouped(inputs, -1, 1), training, regrouped(mask, -1, 1))
        if (regularizer := self.layer.activity_regularizer) is not None:
            penalty = regularizer(step[:, 0])  # Keras applies it only in `layer.__call__`.
            self.add_loss(penalty / _rows(step, penalty) if AVERAGES_ACTIVITY else penalty)
        outputs = regrouped(step, batch, steps)
        set_keras_mask(outputs, regrouped(get_keras_mask(step), batch, steps))
        return outputs


@_register
class Keras2Activity(keras.Regularizer):
    """This activity regularizer is divided by the batch size or not, whichever Keras applies it."""

    def __init__(self, regularizer: Any, averages: bool) -> None:
        self.regularizer, self.averages = keras.regularizers.get(regularizer), averages

    def __call__(self, x: Tensor) -> Tensor:
        penalty = self.regularizer(x)
        return penalty * _rows(x, penalty) ** (AVERAGES_ACTIVITY - self.averages)

    def get_config(self) -> dict[str, Any]:
        regularizer = keras.regularizers.serialize(self.regularizer)
        return {"regularizer": regularizer, "averages": self.averages}


def _rows(x: Tensor, like: Tensor) -> Tensor:
    return ops.cast(ops.shape(x)[0], like.dtype)


class _RepeatsState(keras.Layer):
    """This layer repeats its first state at a masked step, as Keras did up to 2.2.4.

    That of a stack was its first cell's, and up to Keras 2.2.2 its last cell's.
    """

    repeated_cell = 0

    def __init__(self, *args: Any, repeated_cell: int = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.repeated_cell = repeated_cell

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"repeated_cell": self.repeated_cell}

    def inner_loop(
        self, sequences: Tensor, initial_state: Any, mask: Any, training: bool = False, **rest: Any
    ) -> tuple[Tensor, Tensor, Any]:
        last, outputs, states = super().inner_loop(sequences, initial_state, mask, training, **rest)
        if mask is None:
            return last, outputs, states
        cells, index = cells_of(self), self.repeated_cell
        first, final = (
            tree.flatten(each[index] if cells[1:] else each) for each in (initial_state, states)
        )
        valid = ops.flip(mask, 1) if self.go_backwards else mask
        if self.return_sequences:
            kept = outputs
            if cells[index] is not cells[-1]:
                options = Options(return_sequences=True, go_backwards=self.go_backwards)
                _, kept, _ = portable.run_nested(cells[0], sequences, first, mask, options)
            kept = select(portable.has_begun(valid), kept, as_dtype(first[0], kept.dtype)[:, None])
            outputs = select(valid, outputs, kept)
        return select(valid[:, -1], last, as_dtype(final[0], last.dtype)), outputs, states


# Export and freezing replace the loop of our own layers, which they know by its module.
_RepeatsState.inner_loop.__module__ = "keras2"
REPEATING_STATE = {cls: variant(_RepeatsState, cls) for cls in (GRU, LSTM, SimpleRNN, RNN)}

# By the stock class that each replaces in a model with masks.
WITH_MASKS: dict[str, type] = {
    "AdditiveAttention": _attention(keras.layers.AdditiveAttention),
    "Attention": _attention(keras.layers.Attention),
    "Concatenate": Keras2Concatenate,
    "MultiHeadAttention": Keras2MultiHeadAttention,
    "Softmax": Keras2Softmax,
} | {
    name: variant(_Merge, getattr(keras.layers, name))
    for name in ("Add", "Average", "Maximum", "Minimum", "Multiply", "Subtract")
}
_KEPT_UNTIL = {"MultiHeadAttention": (3, 10), "Softmax": (3, 10)}  # Merges changed in 3.4.
_KEPT_UNTIL |= {"AdditiveAttention": (3, 15), "Attention": (3, 15)}


def has_own_axes(release: tuple[int, ...], attention_axes: Any) -> bool:
    """Returns whether the axes need our attention, since Keras 3.7 ignores those of a sequence."""
    return release < (3, 7) and attention_axes not in (None, (1,))


def with_masks_of(release: tuple[int, ...], name: str) -> tuple[type, dict[str, Any]] | None:
    """Returns a class and arguments that treat masks as that release did, if that has changed."""
    if name not in WITH_MASKS or release >= _KEPT_UNTIL.get(name, (3, 4)):
        return None
    arguments: dict[str, Any] = {}
    if name == "Softmax" and release < (2, 5):
        arguments["obeys"] = "no mask" if release < (2, 4) else "a mask of its rank"
    elif name not in _KEPT_UNTIL and release >= (3,):
        arguments["drops_masks"] = True
    return WITH_MASKS[name], arguments
