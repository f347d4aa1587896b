"""Keeps a mask that stock Keras would have dropped from breaking what it now reaches.

Keras gives a mask to every later layer, loss and metric without asking whether it fits: a CTC loss
has one value for each row, and Softmax lines a mask up with the classes. A layer cannot see what
comes after it. So ours mark the masks that they pass on, and the first mark wraps three public
methods of Keras. The wrappers act on marked masks alone, and hand any other call straight through.
"""

import contextlib
import enum
import functools
import inspect
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import layers, ops, tree

from keras_rnn.layers.walk import all_layers, is_custom
from keras_rnn.ops import internals
from keras_rnn.ops.internals import get_keras_mask, set_keras_mask
from keras_rnn.ops.recurrence import Tensor, known_sizes


class Change(enum.Enum):
    """How a call differs from stock Keras's."""

    PASSES_ON = "passes the mask on"
    MAKES = "makes a mask"
    OBEYS = "obeys a mask beside an initial state"
    PADS = "fills masked steps otherwise"
    RECEIVES = "reads a mask that came from one of the above"


watchers: weakref.WeakKeyDictionary[keras.Layer, Callable[[keras.Layer, Change], None]]
watchers = weakref.WeakKeyDictionary()

_marked: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
_adopted: weakref.WeakSet[keras.Layer] = weakref.WeakSet()
_installing = threading.Lock()

_MERGES = (
    *(layers.Add, layers.Subtract, layers.Multiply, layers.Average),
    *(layers.Maximum, layers.Minimum, layers.Concatenate),
)
_HEADS = layers.MultiHeadAttention, layers.GroupQueryAttention
# These take one value of the mask for each vector along the last axis.
_PER_VECTOR = *_MERGES, *_HEADS, layers.Attention, layers.BatchNormalization


def report(layer: keras.Layer, change: Change) -> None:
    if watcher := watchers.get(layer):
        watcher(layer, change)


def mark(mask: Tensor) -> Tensor:
    """The mask as a tensor of its own, since the one that came in may go to stock layers too."""
    _install()
    if not is_marked(mask):
        if not isinstance(mask, keras.KerasTensor):  # which has no values to get wrong
            mask = ops.logical_or(mask, mask)
        _marked[id(mask)] = mask
    return mask


def adopt(layer: keras.Layer) -> None:
    """Makes a layer that is not ours pass its mask on, marked."""
    _install()
    layer.supports_masking = layer._marks_mask = True
    _adopted.add(layer)


def is_adopted(layer: keras.Layer) -> bool:
    return "_marks_mask" in vars(layer)


def are_compatible(first: Sequence[int | None], second: Sequence[int | None]) -> bool:
    """Whether two shapes agree wherever both are known."""
    pairs = zip(known_sizes(first), known_sizes(second), strict=False)
    return len(first) == len(second) and all(None in (a, b) or a == b for a, b in pairs)


def is_marked(mask: Any) -> bool:
    return mask is not None and _marked.get(id(mask)) is mask


@functools.cache
def _install() -> None:
    with _installing:
        _wrap(keras.Layer, "__call__", _call_layer)
        _wrap(keras.losses.Loss, "__call__", _call_loss)
        _wrap(keras.metrics.MeanMetricWrapper, "update_state", _update_metric)


def _wrap(cls: type, name: str, guard: Callable[..., Any]) -> None:
    stock = getattr(cls, name)
    if getattr(stock, "guard", None) is guard:
        return

    @functools.wraps(stock)
    def guarded(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _marked or _adopted:
            return guard(stock, self, *args, **kwargs)
        return stock(self, *args, **kwargs)

    vars(guarded)["guard"] = guard
    setattr(cls, name, guarded)


def _call_layer(stock: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    carriers = [x for x in tree.flatten((args, kwargs)) if is_marked(get_keras_mask(x))]
    if not carriers and not is_adopted(layer):
        return stock(layer, *args, **kwargs)

    masks = [get_keras_mask(x) for x in carriers]

    def call(given: list[Tensor | None]) -> Any:
        # A Sequential model without an Input hands the mask over as an argument too.
        swaps = {id(old): new for old, new in zip(masks, given, strict=True)}
        arguments = {name: swaps.get(id(value), value) for name, value in kwargs.items()}
        with replacing_masks(carriers, given):
            return stock(layer, *args, **arguments)

    given = [_readable(layer, x, mask) for x, mask in zip(carriers, masks, strict=True)]
    try:
        outputs = call(given)
    except Exception as error:
        if all(mask is None for mask in given):
            raise
        # Stock Keras never gave the layer this mask, so its code for one may never have run.
        given = [None] * len(masks)
        outputs = call(given)
        _warn_unused(f"Layer '{layer.name}' failed on it with a {type(error).__name__}")
    if layer in watchers and any(mask is not None for mask in given) and _reads_masks(layer):
        report(layer, Change.RECEIVES)

    is_changed = carriers and args and args[0] is carriers[0] and given[0] is not masks[0]
    if is_changed and layer.supports_masking and not tree.is_nested(outputs):
        set_keras_mask(outputs, layer.compute_mask(args[0], masks[0]))
    for y in tree.flatten(outputs):
        if (mask := get_keras_mask(y)) is None:
            continue
        if is_adopted(layer):
            report(layer, Change.PASSES_ON)
        source = next((x for x, old in zip(carriers, masks, strict=True) if old is mask), None)
        if source is not None and _may_reshape(layer):
            mask = _fitted(mask, y, source)
        set_keras_mask(y, None if mask is None else mark(mask))
    return outputs


def _may_reshape(layer: keras.Layer) -> bool:
    """Whether its output may have other steps than its input, and yet the input's mask."""
    return is_custom(layer) or type(layer) in (layers.Lambda, layers.TimeDistributed)


def _readers(layer: keras.Layer) -> list[keras.Layer]:
    """`TimeDistributed` gives slices of the mask, which have no mark, to all that is inside it."""
    if not isinstance(layer, layers.TimeDistributed):
        return [layer]
    try:
        return all_layers(layer)[1:]
    except internals.UnsupportedRelease:
        return [layer.layer]


def _reads_masks(layer: keras.Layer) -> bool:
    return any(
        isinstance(each, _MERGES)
        or any("mask" in p for p in inspect.signature(each.call).parameters)
        for each in _readers(layer)
        if not isinstance(each, (keras.Sequential, keras.Function, layers.TimeDistributed))
    )


def _readable(layer: keras.Layer, x: Tensor, mask: Tensor) -> Tensor | None:
    """The mask of x as the layer can read it, or None where it would fail or misread it."""
    is_symbolic = isinstance(mask, keras.KerasTensor)
    rank, spare_axes = len(mask.shape), len(x.shape) - len(mask.shape)
    own_rank = rank - isinstance(layer, layers.TimeDistributed)
    for each in _readers(layer):
        if isinstance(each, layers.Softmax) and spare_axes:
            return None
        if isinstance(each, _PER_VECTOR) and spare_axes != 1:
            return None
        if isinstance(each, _HEADS) and own_rank != 2:
            return None
        if isinstance(each, (layers.RNN, layers.Bidirectional)) and own_rank != 2:
            if own_rank < 2 or is_symbolic:
                return None
            if each is layer:
                return mark(ops.any(mask, axis=tuple(range(2, rank))))
        if isinstance(each, layers.GlobalAveragePooling1D):
            if spare_axes != 1 or own_rank < 2 or each.data_format != "channels_last":
                return None
            if not is_symbolic:  # it would divide by zero for a row that is all padding
                mask = ops.logical_or(mask, ops.logical_not(ops.any(mask, -1, keepdims=True)))
    return mask


def _call_loss(
    stock: Callable[..., Any], loss: Any, /, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> Any:
    mask = get_keras_mask(y_pred)
    if not is_marked(mask):
        return stock(loss, y_true, y_pred, sample_weight)

    def call(y_true: Any, converted: Any) -> Tensor:
        """Runs after Keras has looked for a mask on the predictions, and before it does on this."""
        set_keras_mask(y_pred, mask)
        values = ops.convert_to_tensor(loss.call(y_true, converted))
        own = get_keras_mask(values)
        if (fitted := _fitted(mask, values, y_pred)) is None:
            _warn_unused(f"The loss '{loss.name}' has no value for each step", y_pred, values)
            return values
        fitted = _spread(fitted, values)
        set_keras_mask(values, fitted if own is None or own is mask else own & fitted)
        return values

    twin = object.__new__(type(loss))  # other threads may be using the loss itself
    vars(twin).update(vars(loss), call=call)
    with replacing_masks([y_pred], [None]):
        return stock(twin, y_true, y_pred, sample_weight)


def _update_metric(
    stock: Callable[..., Any], metric: Any, /, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> Any:
    mask = get_keras_mask(y_pred)
    if not is_marked(mask):
        return stock(metric, y_true, y_pred, sample_weight)
    feature = "metrics that have no value for each step of a masked sequence"
    function = internals.optional(metric, "_fn", feature)
    arguments = internals.optional(metric, "_fn_kwargs", feature)
    if function is None or arguments is None:
        return stock(metric, y_true, y_pred, sample_weight)

    values = ops.convert_to_tensor(function(y_true, y_pred, **arguments))  # for its shape
    if (fitted := _fitted(mask, values, y_pred)) is None:
        _warn_unused(f"The metric '{metric.name}' has no value for each step", y_pred, values)
    elif sample_weight is not None and len(ops.shape(sample_weight)) < len(mask.shape):
        sample_weight = _spread(ops.convert_to_tensor(sample_weight), fitted)
    with replacing_masks([y_pred], [fitted]):
        return stock(metric, y_true, y_pred, sample_weight)


def _fitted(mask: Tensor, values: Tensor, source: Tensor) -> Tensor | None:
    """The mask of `source`, if the values that were made from it still have its steps."""
    rank = len(mask.shape)
    if not are_compatible(mask.shape, values.shape[:rank]):
        return None
    sizes, mask_sizes, source_sizes = (known_sizes(x.shape) for x in (values, mask, source))
    for axis in range(1, rank):
        size, known = sizes[axis], mask_sizes[axis] or source_sizes[axis]
        if size is not None and known is not None:
            if size != known:
                return None
        elif isinstance(mask, keras.KerasTensor):
            if size is not None:
                return None
        else:  # Only the run can tell. Where the lengths differ, every step counts.
            old, new = ops.shape(mask)[axis], ops.shape(values)[axis]
            resized = ops.take(mask, ops.minimum(ops.arange(new), old - 1), axis)
            mask = ops.logical_or(resized, ops.not_equal(old, new))
    return mask


def _spread(leading: Tensor, over: Tensor) -> Tensor:
    """Keras broadcasts from the last axis, and a mask or a weight stands for the first ones."""
    if len(leading.shape) == len(over.shape):
        return leading
    for _ in range(len(over.shape) - len(leading.shape)):
        leading = ops.expand_dims(leading, -1)
    return ops.broadcast_to(leading, ops.shape(over))


@contextlib.contextmanager
def replacing_masks(tensors: list[Tensor], masks: list[Tensor | None]) -> Iterator[None]:
    pairs = zip(tensors, masks, strict=True)
    swaps = [(x, old, new) for x, new in pairs if (old := get_keras_mask(x)) is not new]
    for x, _, new in swaps:
        set_keras_mask(x, new)
    try:
        yield
    finally:
        for x, old, _ in swaps:
            set_keras_mask(x, old)


def _warn_unused(cause: str, y_pred: Any = None, values: Any = None) -> None:
    if y_pred is not None:
        cause += f": predictions of shape {tuple(y_pred.shape)} give {tuple(values.shape)}"
        if y_pred.shape[-1] == 1:
            cause += "; give the targets a last axis of size 1 too"
    warnings.warn(
        f"keras_rnn passed a padding mask on, which is left unused, as in stock Keras. {cause}.",
        stacklevel=2,
    )
