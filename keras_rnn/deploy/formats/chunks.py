"""Checks that a stateful model, fed chunk after chunk, gives what the whole sequence gives."""

import contextlib
from typing import Any

import numpy as np
from keras import tree

from keras_rnn.compiler.refusal import Reason
from keras_rnn.deploy.formats.comparison import Comparison
from keras_rnn.deploy.formats.reference import Reference
from keras_rnn.deploy.plan.per_step import doubt_of_layer
from keras_rnn.deploy.plan.planning import Plan
from keras_rnn.deploy.plan.sliding import span_of
from keras_rnn.layers.graph import ModelValue, all_operations, is_own_code, label
from keras_rnn.layers.interception import Record
from keras_rnn.layers.walk import has_stock, recurrent_layers


def require_chunks_add_up(reference: Reference) -> None:
    """Refuses a model in which a layer looks across time, but forgets its past at each call."""
    if not (reference.variables and reference.sequences):
        return
    try:
        plan = Plan(reference.model)
        plan.require_whole_frames()
    except Exception:
        plan = None
    if plan is None or not plan.is_causal:  # It cannot be proved, so it is tried.
        culprits = _differing_in_chunks(reference)
        advice = (
            "Export with streaming=True, which carries every history, after the changes that "
            "keras_rnn.streaming(model) asks for"
        )
    else:
        calls = [action.call for action in plan.actions if action.states]
        culprits = [
            call.operation
            for call in calls
            if not getattr(call.operation, "stateful", False)
            or call.by_name.get("initial_state") is not None
        ]
        advice = (
            "Export with streaming=True, which carries that history too, and with chunk=N for N "
            "frames in each call"
        )
    if culprits:
        raise ValueError(
            f"Fed chunk after chunk, neither '{reference.model.name}' nor its file gives what the "
            "whole sequence gives, since these look across time but start afresh with each chunk: "
            f"{', '.join(map(label, culprits))}. {advice}. If they are meant to start afresh, as "
            "they do in Keras, pass allow_restarts=True."
        )


def _differing_in_chunks(reference: Reference) -> list[Any]:
    """Returns the innermost layers that get the same inputs in chunks as whole, but differ."""
    odd = reference.valid_length + 1  # An odd length shows strides and pooling.
    steps = reference.length or (odd if reference.takes(odd) else reference.valid_length)
    spans = [span_of(one) for one in all_operations(reference.model) if has_stock(one, "call")]
    count = 2 + max(spans, default=1) // steps
    inputs = reference.probe(reference.batch, count * steps, masked=0)
    chunks, states, whole = [list[Record]() for _ in range(count)], list[Any](), list[Record]()
    results = []
    for seen, part in zip(chunks, np.split(np.arange(count * steps), count), strict=True):
        outputs, states = reference.call(reference.cut(inputs, part), states, seen)
        results.append(tree.flatten(outputs))

    def agrees(expected: list[Any], *pieces: list[Any]) -> bool:
        """Returns whether each tensor is its pieces in a row, or as a summary the last piece."""
        for y, *parts in zip(expected, *pieces, strict=False):
            sizes = enumerate(zip(y.shape, parts[0].shape, strict=False))
            axes = [axis for axis, (a, b) in sizes if a != b and (b <= steps or len(y.shape) > 2)]
            joined = np.concatenate(parts, axes[0]) if axes else np.asarray(parts[-1])
            if not Comparison("", joined, np.asarray(y)).is_within():
                return False
        return True

    outputs = None
    with contextlib.suppress(Exception):  # A layer that needs its length may fail in any way.
        outputs, _ = reference.call(inputs, [], whole)
    if outputs is not None and agrees(tree.flatten(outputs), *results):
        pairs = zip(whole, chunks[0], strict=False)
        return [one.layer for one, part in pairs if _looks_further(one, part, count)]
    found: list[Any] = []
    for records in zip(whole, *chunks, strict=False):
        (operation, *_), taken, given, _ = zip(*records, strict=True)
        if outputs is None and all(len(y.shape) < 3 for y in given[0]):
            continue  # A layer such as Flatten only prepares the failure.
        inside = all_operations(operation) if hasattr(operation, "built") else []
        if agrees(*taken) and not agrees(*given) and not any(one in found for one in inside):
            found.append(operation)
    # A model that takes no longer sequence has no result that its chunks could differ from.
    return found or [reference.model] * (outputs is not None)


def _looks_further(whole: Record, chunk: Record, count: int) -> bool:
    """Returns whether a user's layer reads its position or other steps, which a trial may miss."""
    layer, (x, *_) = whole.layer, whole.inputs or [None]
    if x is None or not is_own_code(layer) or recurrent_layers(layer):
        return False
    ends = zip((x, *whole.outputs), (chunk.inputs[0], *chunk.outputs), strict=False)
    if not all(len(a.shape) > 1 and a.shape[1] == count * b.shape[1] for a, b in ends):
        return False
    doubt = doubt_of_layer(layer, ModelValue((None, None, *x.shape[2:]), x.dtype.name))
    return doubt is not None and doubt.reason is Reason.MIXES_ROWS
