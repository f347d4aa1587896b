"""Keeps a cell's compilations, so that an eager call need not trace it again."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from keras import ops, tree

from keras_rnn.backends import attributes, framework
from keras_rnn.backends.compilation import Compilation, held_by, outer_scope
from keras_rnn.backends.recurrence import CustomCell
from keras_rnn.backends.tracing import Spec
from keras_rnn.compiler.refusal import NotCompiled

_MOST_KEPT = 16  # for one layer, each for other shapes or flags
# A trace takes as long as Keras's loop does for up to this many steps. So a cell that has changed
# before each of its last few calls is traced again only for a longer sequence.
_STEPS_OF_A_TRACE, _MOST_CHANGES = 64, 2


@dataclass
class _Kept:
    result: Compilation | tuple[Any, ...] | None  # A tuple has the arguments of a refusal.
    snapshot: attributes.Snapshot
    changes: int = 0  # The cell has changed before this many calls in a row.


_kept: weakref.WeakKeyDictionary[Any, dict[Hashable, _Kept]] = weakref.WeakKeyDictionary()


def compilation(cell: CustomCell, sequences: Any, states: Any) -> Compilation:
    """Returns one that is right for the cell as it is now, or raises `NotCompiled`."""
    backend = framework.current()
    owners = cell.owners()
    circumstances = backend.circumstances(owners)
    key = _key(cell, sequences, states) if backend.reuses_traces() and cell.holder else None
    if key is None:
        return Compilation(cell, sequences, states, for_reuse=False)
    known, key = _kept.setdefault(cell.holder, {}), (key, circumstances)
    kept = known.pop(key, None)
    # TensorFlow's trace holds the tensors of a stateless scope, and the others' take arguments.
    owners = [*owners, outer_scope() if backend.captures_variables else None]
    is_current = kept is not None and kept.snapshot.is_current(owners)
    changes = 0 if kept is None or is_current else kept.changes + 1
    if kept is None or kept.result is None or not is_current:
        steps = tree.flatten(sequences)[0].shape[1]
        is_futile = changes >= _MOST_CHANGES and backend.runs_each_step()
        result = (
            None if is_futile and steps < _STEPS_OF_A_TRACE else _attempt(cell, sequences, states)
        )
        if isinstance(result, Compilation) and not (result.is_repeatable and _is_whole(result)):
            return result
        kept = _Kept(result, attributes.Snapshot(owners, is_exact=True))
    known[key], kept.changes = kept, changes
    if len(known) > _MOST_KEPT:
        known.pop(next(iter(known)), None)
    if isinstance(kept.result, Compilation):
        return kept.result
    raise NotCompiled(*kept.result or ["it changes before each call, and the sequence is short"])


def _attempt(cell: CustomCell, sequences: Any, states: Any) -> Compilation | tuple[Any, ...]:
    try:
        return Compilation(cell, sequences, states, for_reuse=True)
    except NotCompiled as refusal:  # The error itself would hold the frames of this call.
        return str(refusal), refusal.reason, refusal.advice


def _is_whole(compilation: Compilation) -> bool:
    """Says whether it holds no tensor that ends with a function that is being traced."""
    return all(framework.current().has_numbers(x.captured) for x in compilation.trace.captures)


def _key(cell: CustomCell, sequences: Any, states: Any) -> Hashable | None:
    """Returns all that a trace depends on but the cell's attributes, or None if it cannot."""
    steps = tree.map_structure(
        lambda x: _text(Spec.of(x).dtype, x.shape[0], *x.shape[2:]), sequences
    )
    held = [states, *held_by(cell)]
    plain = type(None), bool, int, float, str
    if not all(ops.is_tensor(x) or isinstance(x, plain) for x in tree.flatten(held)):
        return None
    held = tree.map_structure(lambda x: _text(*Spec.of(x)) if ops.is_tensor(x) else x, held)
    return repr((steps, held)), cell.flags, cell.is_unrolled, cell.takes_any_batch


def _text(*parts: Any) -> str:
    return repr(parts)
