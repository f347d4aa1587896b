"""Makes arguments of the tensors that a cell holds, so that its trace serves their next values."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops, tree

from keras_rnn.backends import attributes, internals
from keras_rnn.backends.recurrence import CustomCell, Tensor
from keras_rnn.backends.tracing import FEATURE


class VariableScope(keras.StatelessScope):
    """Gives variables the values of a trace's arguments, and notes the `others` that are used."""

    def __init__(self, variables: list[keras.Variable], values: Iterator[Tensor]) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)
        self._known = set(map(id, variables))
        self.others: dict[int, keras.Variable] = {}
        for variable in variables:
            self.add_update((variable, next(values)))

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        self._note(update[0])
        super().add_update(update)

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        self._note(variable)
        return super().get_current_value(variable)

    def _note(self, variable: keras.Variable) -> None:
        if id(variable) not in self._known:
            self.others[id(variable)] = variable


def outer_scope() -> Any:
    module = "keras.src.backend.common.stateless_scope"
    return internals.private(module, "get_stateless_scope", FEATURE)()


def values_of(variables: list[keras.Variable]) -> list[Tensor]:
    """Returns them as they are stored, since the trace itself has mixed precision's casts."""
    if not variables:
        return []
    with internals.private("keras.src.backend.common", "AutocastScope", FEATURE)(None):
        return [variable.value for variable in variables]


def _places(cell: CustomCell, with_tensors: bool) -> list[tuple[dict[str, Any], str]]:
    spaces = [getattr(owner, "__dict__", {}) for owner in cell.owners()]
    return [
        (space, name)
        for space in spaces
        for name in (space if with_tensors else attributes.MASK_NAMES)
        if space.get(name) is not None
        and (name in attributes.MASK_NAMES or attributes.is_batch_of_floats(space[name]))
    ]


def held_by(cell: CustomCell, with_tensors: bool) -> list[Any]:
    """Returns its constants and dropout masks, and `with_tensors` its other batches of floats."""
    return [cell.constants, *(space[name] for space, name in _places(cell, with_tensors))]


@contextlib.contextmanager
def holding(cell: CustomCell, with_tensors: bool, stand_ins: Iterator[Tensor]) -> Iterator[Any]:
    """Puts stand-ins in the place of the tensors of `held_by`, and yields the constants."""
    places, held = _places(cell, with_tensors), held_by(cell, with_tensors)
    constants, *others = tree.map_structure(
        lambda x: next(stand_ins) if ops.is_tensor(x) else x, held
    )
    try:
        for (space, name), value in zip(places, others, strict=True):
            space[name] = value
        yield constants
    finally:
        for (space, name), value in zip(places, held[1:], strict=True):
            space[name] = value
