"""Checks that the loss, the last activation and the targets of each output fit one another."""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from keras_rnn.backends.internals import get_keras_mask
from keras_rnn.batch.losses import Losses
from keras_rnn.diagnosis.data_checks import Sample
from keras_rnn.diagnosis.findings import Finding
from keras_rnn.diagnosis.probes import Inspection
from keras_rnn.layers.interception import Record
from keras_rnn.layers.walk import is_custom

_RANGES = {
    **dict.fromkeys(("sigmoid", "hard_sigmoid", "softmax"), (0, 1)),
    **dict.fromkeys(("tanh", "hard_tanh", "softsign"), (-1, 1)),
    **dict.fromkeys(("relu", "softplus", "exponential"), (0, math.inf)),
    **dict.fromkeys(("gelu", "silu", "mish"), (-0.3, math.inf)),
    "relu6": (0, 6),
    "elu": (-1, math.inf),
    "selu": (-1.8, math.inf),
    "log_softmax": (-math.inf, 0),
}
_SQUASHING = "softmax", "sigmoid"
_KEEP_VALUES = (
    *(layers.Dropout, layers.GaussianNoise, layers.GaussianDropout, layers.Identity),
    *(layers.Flatten, layers.Reshape, layers.Permute),
)
_OWN_SHAPES = "ctc", "circle"  # These have no target for each output.
_NEVER_NEGATIVE = "poisson", "meansquaredlogarithmicerror", "kldivergence"


class _Ending(NamedTuple):
    """Describes the last activation of an output."""

    name: str | None  # It is None if the activation is not known.
    layer: str
    inputs: Any  # The layer, or the function, was given these.


class _Task(NamedTuple):
    """Holds one output with its loss and targets. The arrays hold only the valid steps."""

    loss: str  # Messages use this name.
    kind: str  # It is the name in lower case without underscores, or empty for a user's loss.
    config: dict[str, Any]
    ending: _Ending
    outputs: np.ndarray
    y: np.ndarray | None  # It is None if there are no targets, or they cannot be lined up.
    shapes: tuple[Any, Any]  # One sample's outputs and targets have these.

    @property
    def units(self) -> int:
        return self.outputs.shape[-1]

    @property
    def sums_to_one(self) -> bool:
        return np.allclose(self.outputs.sum(-1), 1, atol=2e-2)

    @property
    def is_sparse(self) -> bool:
        return self.kind.startswith("sparse") and "crossentropy" in self.kind

    @property
    def is_categorical(self) -> bool:
        return "categorical" in self.kind and "crossentropy" in self.kind


def find(
    model: keras.Model, sample: Sample, seen: Inspection, losses: Losses | None
) -> Iterator[Finding]:
    """Yields at most one finding for each output, since the first fault makes others unclear."""
    given = {}
    with contextlib.suppress(ValueError):  # The score reports targets that fit no output.
        scored = losses.by_output(sample.y, seen.outputs) if losses else []
        given = {id(output): (objective, y) for objective, y, output, _ in scored if objective}
    for output in tf.nest.flatten(seen.outputs):
        if not (isinstance(output, tf.Tensor) and output.dtype.is_floating and output.shape.rank):
            continue
        ending = _ending_of(output, seen.calls, model)
        if message := _squashed_twice(output, ending, seen.calls):
            yield Finding("wrong_output", ending.layer, message)
        elif id(output) in given:
            objective, y = given[id(output)]
            if objective.pairs_all_rows(sample.on_probe_rows(y), output):
                message = (
                    f"The loss '{objective.name}' broadcasts targets of shape "
                    f"{_shown(y.shape[1:])} against outputs of shape {_shown(output.shape[1:])}, "
                    "and so compares each target with all outputs. Give them the same shape."
                )
                yield Finding("wrong_targets", model.name, message)
                continue
            task = _task_of(objective.stock_loss, ending, output, y, sample)
            for kind, layer, message in (
                ("wrong_output", ending.layer, _too_few_units(task)),
                ("wrong_targets", model.name, _wrong_shape(task)),
                ("wrong_output", model.name, _wrong_kind_of_outputs(task)),
                ("wrong_targets", model.name, _wrong_labels(task)),
                ("wrong_output", ending.layer, _out_of_reach(task)),
            ):
                if message:
                    yield Finding(kind, layer, message)
                    break


def _task_of(loss: Any, ending: _Ending, output: tf.Tensor, y: Any, sample: Sample) -> _Task:
    config = loss.get_config() if isinstance(loss, keras.Loss) else {}
    name = getattr(loss, "__name__", type(loss).__name__).strip("_")
    outputs, mask = _numbers(output), get_keras_mask(output)
    y = y if isinstance(y, np.ndarray) and y.dtype.kind in "biuf" else None
    shapes = outputs.shape[1:], None if y is None else y.shape[1:]
    if name == "crossentropy":  # Keras chooses its kind by the shapes.
        is_sparse = y is None or y.ndim < outputs.ndim or y.shape[-1] == 1
        is_binary = outputs.ndim == 1 or outputs.shape[-1] == 1
        name = f"{'binary' if is_binary else 'sparse_' * is_sparse + 'categorical'}_{name}"
    is_known = loss is not None and config.get("axis", -1) in (-1, outputs.ndim - 1)
    kind = name.lower().replace("_", "") if is_known else ""
    if re.match("categorical|cosine|kl", kind) and shapes[1] and shapes[0] == (*shapes[1], 1):
        outputs = outputs[..., 0]  # Keras does so too, and takes the steps for the classes.
    outputs = outputs[:, None] if outputs.ndim == 1 else outputs
    y = None if y is None else _lined_up(y, outputs)
    if mask is not None and tuple(mask.shape) == outputs.shape[:-1] and np.any(mask):
        outputs, y = outputs[mask], None if y is None else y[sample.rows][mask]
    return _Task(name, kind, config, ending, outputs, y, shapes)


def _lined_up(y: np.ndarray, outputs: np.ndarray) -> np.ndarray | None:
    """Returns the targets with the outputs' axes, of which only the last may differ, or None."""
    if y.ndim == outputs.ndim - 1:
        y = y[..., None]
    elif y.ndim == outputs.ndim + 1 and y.shape[-1] == 1:
        y = y[..., 0]
    return y if y.ndim == outputs.ndim and y.shape[1:-1] == outputs.shape[1:-1] else None


def _ending_of(tensor: Any, calls: list[Record], model: keras.Model) -> _Ending:
    # A layer that does nothing returns its input, so the first call that gave the tensor made it.
    if call := next((call for call in calls if call.output is tensor), None):
        layer = call.layer
        while isinstance(layer, (layers.TimeDistributed, layers.Bidirectional)):
            if getattr(layer, "merge_mode", "concat") not in ("concat", "ave"):
                return _Ending(None, call.layer.name, None)
            layer = getattr(layer, "forward_layer", None) or layer.layer
            while isinstance(layer, keras.Sequential):
                layer = layer.layers[-1]
        name = _activation_of(layer)
        passes = type(layer) in _KEEP_VALUES or (name, type(layer)) == ("linear", layers.Activation)
        if passes and call.input is not tensor:
            return _ending_of(call.input, calls, model)
        if name is not None:
            return _Ending(name, call.layer.name, call.input)
    # The model's own code may have applied a function to what a layer gave.
    owner = call.layer.name if call else model.name
    for earlier in reversed(calls):
        for name in ("softmax", "sigmoid", "tanh", "relu"):
            if earlier.output is not tensor and _comes_from(tensor, earlier.output, name):
                return _Ending(name, owner, earlier.output)
    return _Ending(None, owner, None)


def _activation_of(layer: keras.Layer) -> str | None:
    if type(layer) is layers.Softmax:
        return "softmax"
    if type(layer) is layers.ReLU:
        return None if layer.negative_slope else "relu"
    function = None if is_custom(layer) else getattr(layer, "activation", None)
    is_known = str(getattr(function, "__module__", "")).startswith(("keras.", "tensorflow."))
    name = getattr(function, "__name__", "").removesuffix("_v2") if is_known else None
    return None if isinstance(layer, layers.RNN) and name != "tanh" else name


def _comes_from(result: Any, source: Any, *functions: str) -> bool:
    """Returns whether those activations, applied to the source, give the result."""
    if not (isinstance(source, tf.Tensor) and source.dtype.is_floating):
        return False
    if source.shape != getattr(result, "shape", None) or source.shape.rank < 2:
        return False
    before = values = _numbers(source)
    for name in functions:
        values = np.asarray(keras.activations.get(name)(values))
    bound = 1e-3 * min(np.ptp(values), np.abs(values - before).max())
    return bool(np.abs(values - _numbers(result)).max() < bound)


def _squashed_twice(output: tf.Tensor, ending: _Ending, calls: list[Record]) -> str | None:
    pair = None
    if ending.name in _SQUASHING and ending.inputs is not None:
        first = _ending_of(ending.inputs, calls, calls[0].layer)
        # A hidden sigmoid is an ordinary activation, unless no weights follow it.
        is_direct = _comes_from(output, ending.inputs, ending.name)
        if first.name == ending.name == "softmax" or (is_direct and first.name in _SQUASHING):
            pair = first.name, ending.name
    for name in _SQUASHING if ending.name is None else ():
        if any(_comes_from(output, call.output, name, name) for call in calls):
            pair = name, name
    return pair and (
        f"The {pair[1]} of '{ending.layer}' is applied to what is already the output of a "
        f"{pair[0]}. Those values lie between 0 and 1, so the model can hardly become sure of a "
        "class. Remove the first of the two activations."
    )


def _too_few_units(task: _Task) -> str | None:
    remedy = "For two classes, use activation='sigmoid' and the loss binary_crossentropy."
    if task.units > 1:
        return None
    if task.ending.name == "softmax" and (task.outputs == 1).all():
        return (
            f"The last layer, '{task.ending.layer}', is a softmax over one unit, so its output is "
            f"always 1. {remedy}"
        )
    if task.is_categorical:
        return (
            f"The loss {task.loss} compares classes, but the output has one unit, so the loss is "
            f"always 0. {remedy} For more, give the last layer a unit for each."
        )
    if task.kind == "cosinesimilarity":
        return (
            f"The loss {task.loss} compares directions, but the output has one unit, so there is "
            "no gradient. Use a loss such as mean_squared_error."
        )
    return None


def _wrong_shape(task: _Task) -> str | None:
    if not task.kind or task.kind in _OWN_SHAPES or task.shapes[1] is None:
        return None
    y, wanted = task.y, 1 if task.is_sparse else task.units
    if y is not None and y.shape[-1] == wanted:
        return None
    outputs, targets = map(_shown, task.shapes)
    if y is not None and task.is_sparse and y.shape[-1] == task.units:
        remedy = "These look one-hot: use categorical_crossentropy, or pass y.argmax(-1)."
    elif y is not None and y.shape[-1] == 1 and "error" not in task.kind and (y == y // 1).all():
        remedy = (
            "These look like class numbers: use sparse_categorical_crossentropy with a softmax, or "
            "pass keras.utils.to_categorical(y)."
        )
    else:
        remedy = (
            "Keras either fails on that, or compares each target with outputs that are not its "
            "own. Give the last layer a unit for each target, and set return_sequences=True if, "
            "and only if, there are targets for each time step."
        )
    return (
        f"The loss {task.loss} gets outputs of shape {outputs}, which do not fit targets of shape "
        f"{targets}. {remedy}"
    )


def _wrong_kind_of_outputs(task: _Task) -> str | None:
    ending, low, high = task.ending.name, task.outputs.min(), task.outputs.max()
    sums_to_one = task.units > 1 and low >= 0 and task.sums_to_one
    if task.config.get("from_logits") or task.kind == "ctc":
        if ending in _SQUASHING or (ending is None and sums_to_one):
            return (
                f"The loss {task.loss} takes logits, but the outputs are the probabilities of a "
                f"{ending or 'softmax'}. Remove that activation"
                + (", or give the loss from_logits=False." if task.kind != "ctc" else ".")
            )
        return None
    if "crossentropy" in task.kind or task.kind in ("kldivergence", "dice", "tversky"):
        activation = "softmax" if task.is_categorical or task.kind == "kldivergence" else "sigmoid"
        remedy = f"Give the last layer activation='{activation}'"
        if low < -1e-3 or high > 1 + 1e-3 or ending in ("linear", "relu", "tanh", "softplus"):
            other = ", or none and the loss from_logits=True" * ("crossentropy" in task.kind)
            return (
                f"The loss {task.loss} needs probabilities, and these outputs are not: they run "
                f"from {low:.2g} to {high:.2g}. {remedy}{other}."
            )
        if task.is_categorical and (
            ending == "sigmoid" or (ending == "softmax" and not sums_to_one)
        ):
            return (
                f"The loss {task.loss} needs probabilities that sum to 1 over the last axis, but "
                f"those of this {ending} do not. {remedy}, or use binary_crossentropy if several "
                "classes can be true at once."
            )
    if task.kind in ("hinge", "squaredhinge") and _RANGES.get(ending or "", (-1,))[0] == 0:
        return (
            f"The loss {task.loss} needs negative outputs for one class, which a {ending} cannot "
            "give. Remove that activation, or use binary_crossentropy."
        )
    if task.kind == "poisson" and low < 0:
        return (
            f"The loss {task.loss} takes the logarithm of the outputs, but they go down to "
            f"{low:.2g}. Give the last layer activation='softplus' or 'exponential'."
        )
    return None


def _wrong_labels(task: _Task) -> str | None:
    if task.y is None or not task.kind or task.kind in _OWN_SHAPES:
        return None
    y = task.y[task.y != task.config.get("ignore_class")] if task.is_sparse else task.y
    if not y.size or not np.isfinite(y).all():
        return None
    low, high = float(y.min()), float(y.max())
    evidence, wanted = f"they run from {low:g} to {high:g}", None
    if task.is_sparse:
        if (y != y // 1).any():
            wanted = "class numbers. For numbers of any size, use a loss such as mean_squared_error"
            evidence = "they are no whole numbers"
        elif low < 0 or high >= task.units:
            wanted = (
                f"class numbers from 0 to {task.units - 1}. Number the classes from 0, and give "
                "the last layer a unit for each; for padding, give the loss an `ignore_class`"
            )
    elif "crossentropy" in task.kind and (low < -1e-3 or high > 1 + 1e-3):
        wanted = (
            "labels from 0 to 1. Map two classes to 0 and 1; for more, use a softmax and "
            "sparse_categorical_crossentropy"
        )
    elif task.kind in ("hinge", "squaredhinge") and not np.isin(y, (-1, 0, 1)).all():
        wanted = "the labels -1 and 1, or 0 and 1. Map two classes to those"
    elif task.kind in _NEVER_NEGATIVE and np.mean(y < 0) > 0.05:
        wanted = "targets of 0 or more. Use a loss such as mean_squared_error"
    elif task.kind == "meanabsolutepercentageerror" and (y == 0).any():
        evidence = "some are 0"
        wanted = "targets to divide by. Use a loss such as mean_absolute_error"
    return (
        wanted and f"The targets do not fit: {evidence}, but the loss {task.loss} needs {wanted}."
    )


def _out_of_reach(task: _Task) -> str | None:
    y, (name, layer, _) = task.y, task.ending
    if y is None or y.shape[-1] != task.units or name not in _RANGES:
        return None
    if not task.kind or task.is_sparse or re.search("hinge|cosine|ctc|circle", task.kind):
        return None  # Those losses need not draw the outputs towards the targets.
    (low, high), margin = _RANGES[name], min(0.1, 0.2 * float(np.nanstd(y)))
    if (share := np.mean((y < low - margin) | (y > high + margin))) > 0.1:
        return (
            f"The activation of the last layer, '{layer}', gives values from {low} to {high}, but "
            f"{share:.0%} of the targets lie outside that range. End the model in a Dense layer "
            "without an activation, or bring the targets into that range."
        )
    sums = y.sum(axis=-1, dtype=np.float64)  # A sum of 0 stands for padding.
    is_spread = name == "softmax" and task.sums_to_one
    if is_spread and (share := np.mean((np.abs(sums - 1) > 0.1) & (sums != 0))) > 0.1:
        return (
            f"The softmax of '{layer}' sums to 1, but the targets of {share:.0%} of the samples do "
            "not. If several classes can be true at once, use activation='sigmoid' and the loss "
            "binary_crossentropy. For other numbers, use no activation."
        )
    return None


def _shown(shape: Any) -> str:
    return str(("batch", *shape)).replace("'", "")


def _numbers(tensor: Any) -> np.ndarray:
    return np.asarray(tf.cast(tensor, tf.float32))
