"""Keeps a mask that stock Keras would have dropped from breaking what it goes on to reach.

Keras gives a mask to every later layer, loss and metric without asking whether it fits: a CTC loss
has one value for each row, and Softmax lines a mask up with the classes. A layer cannot see what
comes after it. So ours mark the masks that they pass on, and the first mark wraps three public
methods of Keras. The wrappers act on marked masks alone, and hand any other call straight through.
"""

import contextlib
import contextvars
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

from keras_rnn.backends import internals
from keras_rnn.backends.internals import get_keras_mask, set_keras_mask
from keras_rnn.backends.recurrence import Tensor, known_sizes, zero_masked
from keras_rnn.layers.walk import all_layers, has_stock, is_custom


class Change(enum.Enum):
    """A change says how a layer's call differs from that of a stock layer."""

    PASSES_ON = "passes the mask on"
    MAKES = "makes a mask"
    OBEYS = "obeys a mask beside an initial state"
    SKIPS = "skips the frames whose places are all masked"
    PADS = "fills masked steps otherwise"
    GOES_WITHOUT = "goes without a mask that does not fit it"
    RECEIVES = "reads a mask that came from one of the above"


# While a layer has a function in here, it reports its changes to that.
watchers: weakref.WeakKeyDictionary[keras.Layer, Callable[[keras.Layer, Change], None]]
watchers = weakref.WeakKeyDictionary()

_marked: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
_origins: dict[int, str] = {}  # It names the layer at which stock Keras would drop a marked mask.
_adopted: weakref.WeakSet[keras.Layer] = weakref.WeakSet()
_installing = threading.Lock()
_keeps_steps = contextvars.ContextVar("keeps_steps", default=False)

_MERGES = (
    *(layers.Add, layers.Subtract, layers.Multiply, layers.Average),
    *(layers.Maximum, layers.Minimum, layers.Concatenate),
)
_HEADS = layers.MultiHeadAttention, layers.GroupQueryAttention
# These take one value of the mask for each vector along the last axis.
_PER_VECTOR = *_MERGES, *_HEADS, layers.Attention, layers.BatchNormalization

# Each of these is the mean, along the last axis, of a value for each element.
_MEAN_ERRORS = [
    getattr(keras.losses, name)
    for name in (
        *("mean_absolute_error", "mean_absolute_percentage_error", "mean_squared_error"),
        *("mean_squared_logarithmic_error", "huber", "log_cosh", "poisson"),
        *("binary_crossentropy", "binary_focal_crossentropy", "hinge", "squared_hinge"),
    )
]
_OVERLAPS = keras.losses.dice, keras.losses.tversky  # A step of zeros adds nothing to their sums.
_NOTE = "keras_rnn gave this layer a padding mask"


def report(layer: keras.Layer, change: Change) -> None:
    if watcher := watchers.get(layer):
        watcher(layer, change)


def mark(mask: Tensor, origin: str | None = None) -> Tensor:
    """Returns a marked copy of the mask, since the one that came in may go to stock layers too."""
    _install()
    if not is_marked(mask):
        if not isinstance(mask, keras.KerasTensor):  # A symbolic one has no values to get wrong.
            mask = ops.logical_or(mask, mask)
        _marked[id(mask)] = mask
        weakref.finalize(mask, _origins.pop, id(mask), None).atexit = False
    if origin:
        _origins[id(mask)] = origin
    return mask


def adopt(layer: keras.Layer) -> None:
    """Makes a layer that is not ours pass its mask on, marked."""
    _install()
    layer.supports_masking = layer._marks_mask = True
    _adopted.add(layer)


def release(layer: keras.Layer) -> None:
    """Undoes the marking of `adopt`."""
    vars(layer).pop("_marks_mask", None)
    _adopted.discard(layer)


def is_adopted(layer: keras.Layer) -> bool:
    return "_marks_mask" in vars(layer)


def are_compatible(first: Sequence[int | None], second: Sequence[int | None]) -> bool:
    """Returns whether two shapes agree wherever both are known."""
    pairs = zip(known_sizes(first), known_sizes(second), strict=False)
    return len(first) == len(second) and all(None in (a, b) or a == b for a, b in pairs)


def of_frames(mask: Tensor) -> Tensor:
    """`Masking` gives a value for each place of a frame. A frame counts unless it is empty."""
    return ops.any(mask, axis=tuple(range(2, len(mask.shape)))) if len(mask.shape) > 2 else mask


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

    vars(guarded)["guard"] = internals.unconverted(guard)
    setattr(cls, name, guarded)


def _call_layer(stock: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    carriers = [x for x in tree.flatten((args, kwargs)) if is_marked(get_keras_mask(x))]
    if (explicit := kwargs.get("mask")) is not None and not any(
        mask is None or is_marked(mask) for mask in tree.flatten(explicit)
    ):
        carriers = [x for x in carriers if not args or x is not args[0]]  # Its mask is overruled.
    if not carriers and not is_adopted(layer):
        return stock(layer, *args, **kwargs)

    masks = [get_keras_mask(x) for x in carriers]
    origin = next(filter(None, map(_origins.get, map(id, masks))), None)
    given = [readable(layer, x, mask) for x, mask in zip(carriers, masks, strict=True)]
    is_given = any(mask is not None for mask in given)
    # A Sequential model without an Input hands the mask over as an argument too.
    swaps = {id(old): new for old, new in zip(masks, given, strict=True)}
    arguments = {name: swaps.get(id(value), value) for name, value in kwargs.items()}
    try:
        with replacing_masks(carriers, given):
            outputs = stock(layer, *args, **arguments)
    except Exception as error:
        if is_given and (reads_masks(layer) or not has_stock(layer, "compute_mask")):
            _note_the_mask(error, layer, origin)
        raise
    if is_given and layer in watchers and reads_masks(layer):
        report(layer, Change.RECEIVES)
    if any(mask is None for mask in given):
        report(layer, Change.GOES_WITHOUT)

    is_changed = carriers and args and args[0] is carriers[0] and given[0] is not masks[0]
    if is_changed and layer.supports_masking and not tree.is_nested(outputs):
        set_keras_mask(outputs, layer.compute_mask(args[0], masks[0]))
    for y in tree.flatten(outputs):
        if (mask := get_keras_mask(y)) is None:
            continue
        if is_adopted(layer):
            report(layer, Change.PASSES_ON)
            origin = layer.name
        source = next((x for x, old in zip(carriers, masks, strict=True) if old is mask), None)
        if source is not None and _may_reshape(layer):
            mask = _fitted(mask, y, source)
        set_keras_mask(y, None if mask is None else mark(mask, _origins.get(id(mask), origin)))
    return outputs


def _note_the_mask(error: Exception, layer: keras.Layer, origin: str | None) -> None:
    """Adds to an error where the mask came from, since in stock Keras the layer may get none.

    The note joins the message, since Keras keeps only that when it raises the error again.
    """
    if _NOTE in str(error):
        return
    source = f"layer '{origin}'" if origin else "an earlier layer"
    note = (
        f"{_NOTE}: {source} passed it on to '{layer.name}', where stock Keras may drop it. If the "
        "mask causes this error, mend the layer's use of it, or build the model with stock layers "
        "and call keras_rnn.accelerate(model), which keeps Keras's masks."
    )
    if isinstance(message := getattr(error, "_message", None), str):  # TensorFlow's errors
        vars(error)["_message"] = f"{message}\n\n{note}"
    else:
        error.args = (f"{error.args[0] if error.args else ''}\n\n{note}", *error.args[1:])


def _may_reshape(layer: keras.Layer) -> bool:
    """Returns whether a layer may change the steps, and yet pass its input's mask on."""
    return is_custom(layer) or type(layer) in (layers.Lambda, layers.TimeDistributed)


def _readers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the layer, or those inside a `TimeDistributed`, which get unmarked slices."""
    if not isinstance(layer, layers.TimeDistributed):
        return [layer]
    try:
        return all_layers(layer)[1:]
    except internals.UnsupportedRelease:
        return [layer.layer]


def reads_masks(layer: keras.Layer) -> bool:
    return any(
        isinstance(each, _MERGES)
        or any("mask" in p for p in inspect.signature(each.call).parameters)
        for each in _readers(layer)
        if not isinstance(each, (keras.Sequential, keras.Function, layers.TimeDistributed))
    )


def readable(layer: keras.Layer, x: Tensor, mask: Tensor, *, in_graph: bool = False) -> Tensor:
    """Returns the mask of x as the layer can read it, or None where it would fail or misread it.

    A symbolic mask is computed on only with `in_graph`, since the model would keep the operations.
    """
    is_symbolic = isinstance(mask, keras.KerasTensor) and not in_graph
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
                return mark(of_frames(mask))
        if isinstance(each, layers.GlobalAveragePooling1D):
            if spare_axes != 1 or own_rank < 2 or each.data_format != "channels_last":
                return None
            if not is_symbolic:  # It would divide by zero for a row that is all padding.
                mask = ops.logical_or(mask, ops.logical_not(ops.any(mask, -1, keepdims=True)))
    return mask


def _call_loss(
    stock: Callable[..., Any], loss: Any, /, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> Any:
    mask = get_keras_mask(y_pred)
    if not is_marked(mask):
        return stock(loss, y_true, y_pred, sample_weight)

    function = getattr(loss, "fn", loss) if has_stock(loss, "call") else loss
    has_steps_last = _has_steps_last(y_true, y_pred, mask)
    by_step = has_steps_last and function in _MEAN_ERRORS
    by_row = by_step and loss.reduction in (None, "none", "sum")
    if by_step and not by_row and sample_weight is not None:
        sample_weight = _spread(ops.convert_to_tensor(sample_weight), mask)

    def call(y_true: Any, converted: Any) -> Tensor:
        """Runs after Keras has looked for a mask on the predictions, and before it does on this."""
        set_keras_mask(y_pred, mask)
        if by_step:
            y_true, converted = _with_last_axis(y_true, mask), _with_last_axis(converted, mask)
        if is_overlap := function in _OVERLAPS:
            y_true, converted = zero_masked(y_true, mask), zero_masked(converted, mask)
        values = ops.convert_to_tensor(loss.call(y_true, converted))
        own = get_keras_mask(values)
        if (fitted := _fitted(mask, values, y_pred)) is None:
            if not is_overlap:
                _leave_unused("loss", loss.name, function, has_steps_last, y_pred, values)
            return values
        if by_row:  # Each row gets one value, as it does without a mask.
            counts = ops.sum(ops.cast(fitted, values.dtype), axis=-1)
            return ops.divide_no_nan(ops.sum(zero_masked(values, fitted), axis=-1), counts)
        fitted = _spread(fitted, values)
        set_keras_mask(values, fitted if own is None or own is mask else own & fitted)
        return values

    with replacing_masks([y_pred], [None]):  # Other threads may be using the loss itself.
        return stock(internals.stand_in(loss, call=call), y_true, y_pred, sample_weight)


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

    if isinstance(function, keras.Loss):  # It applies the mask itself, and gives one number.
        values = function(y_true, y_pred, **arguments)
        return keras.metrics.Mean.update_state(metric, values, sample_weight)

    has_steps_last = _has_steps_last(y_true, y_pred, mask)
    if has_steps_last and function in _MEAN_ERRORS:
        y_true, y_pred = _with_last_axis(y_true, mask), _with_last_axis(y_pred, mask)
    values = ops.convert_to_tensor(function(y_true, y_pred, **arguments))  # Only its shape counts.
    if (fitted := _fitted(mask, values, y_pred)) is None:
        _leave_unused("metric", metric.name, function, has_steps_last, y_pred, values)
    elif sample_weight is not None and len(ops.shape(sample_weight)) < len(mask.shape):
        sample_weight = _spread(ops.convert_to_tensor(sample_weight), fitted)
    with replacing_masks([y_pred], [fitted]):
        return stock(metric, y_true, y_pred, sample_weight)


def _has_steps_last(y_true: Any, y_pred: Tensor, mask: Tensor) -> bool:
    """Returns whether each step has one number, so that Keras would average over the steps."""
    if not hasattr(y_true, "shape"):
        return False
    rank, shapes = len(mask.shape), [tuple(y.shape) for y in (y_true, y_pred)]
    return any(len(shape) == rank for shape in shapes) and all(
        are_compatible(shape[:rank], mask.shape) and shape[rank:] in ((), (1,)) for shape in shapes
    )


def _with_last_axis(y: Tensor, mask: Tensor) -> Tensor:
    return ops.expand_dims(y, -1) if len(y.shape) == len(mask.shape) else y


def _fitted(mask: Tensor, values: Tensor, source: Tensor) -> Tensor | None:
    """Returns the mask of `source`, if the values that were made from it still have its steps."""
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
        elif not _keeps_steps.get():  # Only the run can tell. If they differ, every step counts.
            old, new = ops.shape(mask)[axis], ops.shape(values)[axis]
            resized = ops.take(mask, ops.minimum(ops.arange(new), old - 1), axis)
            mask = ops.logical_or(resized, ops.not_equal(old, new))
    return mask


@contextlib.contextmanager
def assuming_the_same_steps() -> Iterator[None]:
    """Passes masks on without comparing open lengths, for a caller that checks them itself."""
    token = _keeps_steps.set(True)
    try:
        yield
    finally:
        _keeps_steps.reset(token)


def _spread(leading: Tensor, over: Tensor) -> Tensor:
    """Broadcasts a mask or a weight from the first axes, where Keras starts from the last."""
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


def _leave_unused(
    kind: str, name: str, function: Any, has_steps_last: bool, y_pred: Tensor, values: Tensor
) -> None:
    """Warns that a loss or metric of whole sequences goes without the mask, as in stock Keras.

    A function of the user's that only mistook the steps for the last axis is refused instead.
    """
    shapes = f"predictions of shape {tuple(y_pred.shape)} give {tuple(values.shape)}"
    is_own = not getattr(function, "__module__", "").startswith("keras.")
    if has_steps_last and is_own and len(values.shape):
        raise ValueError(
            f"The {kind} '{name}' averages over the time steps, so padding would count in it: "
            f"{shapes}. Give the targets and the model's outputs a last axis of size 1, as in "
            "y[..., None], or have the function return one value for each step."
        )
    warnings.warn(
        "keras_rnn passed a padding mask on, which is left unused, as in stock Keras. The "
        f"{kind} '{name}' has no value for each step: {shapes}.",
        stacklevel=2,
    )
