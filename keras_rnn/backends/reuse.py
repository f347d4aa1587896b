"""Keeps a cell's compilations, so that an eager call need not trace it again."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from keras import ops

from keras_rnn.backends import attributes, framework, tree
from keras_rnn.backends.compilation import Compilation
from keras_rnn.backends.recurrence import CustomCell
from keras_rnn.backends.stand_ins import held_by, outer_scope
from keras_rnn.backends.tracing import Spec
from keras_rnn.compiler.refusal import NotCompiled

_MOST_KEPT = 32  # A holder keeps this many, each for other shapes or flags.
# A trace takes as long as Keras's loop does for up to this many steps. So a cell that has changed
# before each of its last few calls is traced again only for a longer sequence.
_FEW_STEPS, _MOST_CHANGES = 64, 2


@dataclass
class _Kept:
    result: Compilation | tuple[Any, ...] | None  # A tuple has the arguments of a refusal.
    snapshot: attributes.Snapshot


class _Shelf:
    """A holder has its shelf as an attribute, since a snapshot may lead back to the holder."""

    NAME = "__compilations"  # Snapshots pass over such a name.

    def __init__(self) -> None:
        self.kept: dict[Hashable, _Kept] = {}
        self.changes = 0  # The cell has changed before this many calls in a row.
        self.with_tensors = False  # Once it has changed, the tensors that it holds are arguments.

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return _Shelf, ()


def compilation(cell: CustomCell, sequences: Any, states: Any) -> Compilation:
    """Returns one that is right for the cell as it is now, or raises `NotCompiled`."""
    backend, owners = framework.current(), cell.owners()
    circumstances = backend.circumstances(owners)
    shelf = None
    if cell.holder is not None and backend.reuses_traces():
        shelf = vars(cell.holder).setdefault(_Shelf.NAME, _Shelf())
    if shelf is None or (shapes := _key(cell, sequences, states, shelf.with_tensors)) is None:
        return Compilation(cell, sequences, states, for_reuse=False)
    # TensorFlow's trace holds the tensors of a stateless scope, and the others' take arguments.
    owners = [*owners, outer_scope() if backend.captures_variables else None]
    kept = shelf.kept.get(key := (shapes, circumstances))
    is_current = kept is not None and kept.snapshot.is_current(owners, shelf.with_tensors)
    if kept and not is_current and not shelf.with_tensors:
        shelf.kept, shelf.with_tensors = {}, True
        return compilation(cell, sequences, states)
    shelf.changes = 0 if kept is None or is_current else shelf.changes + 1
    if kept is None or kept.result is None or not is_current:
        is_short = backend.runs_each_step() and tree.flatten(sequences)[0].shape[1] < _FEW_STEPS
        is_futile = is_short and shelf.changes >= _MOST_CHANGES
        result = None if is_futile else _attempt(cell, sequences, states, shelf.with_tensors)
        if isinstance(result, Compilation) and not (result.is_repeatable and _is_whole(result)):
            return result
        kept = _Kept(result, attributes.Snapshot(owners, is_exact=True))
        shelf.kept = dict([*shelf.kept.items(), (key, kept)][-_MOST_KEPT:])
    if isinstance(kept.result, Compilation):
        return kept.result
    raise NotCompiled(*kept.result or ["it changes before each call, and the sequence is short"])


def _attempt(cell: CustomCell, sequences: Any, states: Any, with_tensors: bool) -> Any:
    try:
        return Compilation(cell, sequences, states, for_reuse=True, with_tensors=with_tensors)
    except NotCompiled as refusal:  # The error itself would hold the frames of this call.
        return str(refusal), refusal.reason, refusal.advice


def _is_whole(compilation: Compilation) -> bool:
    """Says whether it holds no tensor that ends with a function that is being traced."""
    return all(framework.current().has_numbers(x.captured) for x in compilation.trace.captures)


def _key(cell: CustomCell, sequences: Any, states: Any, with_tensors: bool) -> Hashable | None:
    """Returns all that a trace depends on but the cell's attributes, or None if it cannot."""
    steps = tree.map_structure(
        lambda x: _text(Spec.of(x).dtype, x.shape[0], *x.shape[2:]), sequences
    )
    held = [states, *held_by(cell, with_tensors)]
    plain = type(None), bool, int, float, str
    if not all(ops.is_tensor(x) or isinstance(x, plain) for x in tree.flatten(held)):
        return None
    held = tree.map_structure(lambda x: _text(*Spec.of(x)) if ops.is_tensor(x) else x, held)
    return repr((steps, held)), cell.flags, cell.is_unrolled, cell.takes_any_batch


def _text(*parts: Any) -> str:
    return repr(parts)
