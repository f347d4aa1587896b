"""Gives an optimizer the step count and the moments that a file holds, or raises a ValueError."""

import enum
import re
from collections import Counter, defaultdict
from typing import Any

import keras
import numpy as np

from keras_rnn.backends import internals
from keras_rnn.layers.walk import all_layers
from keras_rnn.upgrade import keras2_optimizers
from keras_rnn.upgrade.filling import Filled
from keras_rnn.upgrade.keras2_optimizers import SLOTS, slots
from keras_rnn.weights.core import Array
from keras_rnn.weights.hard_sigmoid import scaled
from keras_rnn.weights.saved import SavedTree, Weight

_LAST_TO_SORT_BY_NAME = (2, 0, 5)
_NEVER_NEGATIVE = {"velocity", "velocity_hat", "norm", "accumulator"}
_NEVER_NEGATIVE |= {"accumulated_grad", "accumulated_delta_var"}
_NO_FIT = (
    "The optimizer's state in the file does not fit the model's trainable weights: it is damaged, "
    "or layers were frozen or unfrozen after it was trained."
)

Piece = tuple[int, str]  # It has the id of a variable, and in Keras 1 the name of a gate's array.
Columns = dict[str, list[Weight]]  # Each slot has an array for each weight.


class Generation(enum.Enum):
    """Each family of optimizers stores its state in a way of its own."""

    STANDALONE = enum.auto()  # It lasted up to Keras 2.3 and TensorFlow 1.13.
    LEGACY = enum.auto()  # It lasted up to TensorFlow 2.10, and then in `optimizers.legacy`.
    LATE = enum.auto()
    KERAS3 = enum.auto()


def restore(
    optimizer: keras.Optimizer, generation: Generation, saved: SavedTree, filled: Filled | None
) -> None:
    """Fills a built optimizer. `filled` is None where Keras itself has loaded the weights."""
    stored, name = saved.optimizer(), type(optimizer).__name__
    is_counted = bool(stored) and stored[0].shape == ()  # Up to Keras 2.2, some had no count.
    if not _has_begun(stored):
        return
    if generation is Generation.KERAS3:
        return _restore_as_listed(optimizer.variables, stored)
    assert filled is not None
    is_known = keras2_optimizers.is_known(type(optimizer))
    if is_known and SLOTS[name]:
        _restore_slots(optimizer, generation, stored, saved, filled)
    elif is_counted and filled.has_keras2_order:
        _restore_as_listed([one for one in optimizer.variables if one.ndim], stored[1:])
    else:
        raise ValueError(_NO_FIT)
    if is_counted:
        optimizer.iterations.assign(steps := _steps(stored))
        if is_known and name == "Nadam":
            _restore_nadam_product(optimizer, generation, steps, len(filled.in_order))
    elif isinstance(optimizer.get_config()["learning_rate"], dict):
        raise ValueError("The file lacks the count of steps, with which the learning rate decays.")


def require_restored(model: keras.Model, saved: SavedTree) -> None:
    """Refuses a state that does not fit, of which Keras 3's own loader only warns."""
    states = {name: [*one.weights.values()] for name, one in saved.root.attributes.items()}
    states["optimizer"] = saved.optimizer()
    for name, stored in states.items():  # A custom model may have several.
        optimizer = getattr(model, name, None)
        if isinstance(optimizer, keras.Optimizer) and _has_begun(stored):
            are_finite = (np.isfinite(variable.numpy()).all() for variable in optimizer.variables)
            if len(optimizer.variables) != len(stored) or not all(are_finite):
                raise ValueError(_NO_FIT)


def _has_begun(stored: list[Weight]) -> bool:
    return _is_used(stored) or bool(stored and _steps(stored))


def _steps(stored: list[Weight]) -> int:
    return int(_checked(stored[0], (), is_signed=False))


def _is_used(stored: list[Weight]) -> bool:
    return any(one.shape for one in stored)


def _checked(stored: Weight, shape: tuple[int, ...], is_signed: bool = True) -> Array:
    if stored.shape != shape:
        raise ValueError(_NO_FIT)
    array = np.asarray(stored.read())
    if not np.isfinite(array).all() or not (is_signed or (array >= 0).all()):
        raise ValueError(f"The optimizer's {stored.name} holds values that no training gives.")
    return array


def _restore_as_listed(variables: list[keras.Variable], stored: list[Weight]) -> None:
    """Assigns in order, but single numbers apart, since releases differ in where they list them."""
    if len(variables) != len(stored):
        raise ValueError(_NO_FIT)
    ours = sorted(variables, key=lambda variable: variable.ndim > 0)
    theirs = sorted(stored, key=lambda one: one.shape != ())
    for variable, one in zip(ours, theirs, strict=True):
        variable.assign(_checked(one, tuple(variable.shape)))


def _restore_slots(
    optimizer: keras.Optimizer,
    generation: Generation,
    stored: list[Weight],
    saved: SavedTree,
    filled: Filled,
) -> None:
    groups = [("average",), *SLOTS[type(optimizer).__name__]]
    if not (groups := [group for group in groups if slots(optimizer, group[0])]):
        return
    pieces = [
        (id(variable), name)
        for variable in filled.in_order
        for name in filled.stored[id(variable)].pieces or [filled.stored[id(variable)].name]
    ]
    if generation is Generation.STANDALONE:
        columns = _standalone_columns([name for group in groups for name in group], stored, pieces)
        if saved.version.number <= _LAST_TO_SORT_BY_NAME:
            if len({name for _, name in pieces}) < len(pieces):
                raise ValueError("The file does not tell which weight has which momentum.")
            pieces.sort(key=lambda piece: piece[1])
    else:
        columns = (_legacy_columns if generation is Generation.LEGACY else _columns)(groups, stored)
        pieces = _named_pieces(next(iter(columns.values())), generation, filled) or pieces
        _require_no_frozen_model(filled.model, {key for key, _ in pieces})
    for name, column in columns.items():
        if len(column) != len(pieces):
            raise ValueError(_NO_FIT)
        by_piece = dict(zip(pieces, column, strict=True))
        values = filled.converted(_joined(by_piece, filled, name not in _NEVER_NEGATIVE))
        for variable, slot in zip(
            filled.model.trainable_variables, slots(optimizer, name), strict=True
        ):
            if (value := values.get(id(variable))) is not None:
                own = filled.conversions.get(id(variable), {})
                # The average is of the weight as we hold it, and the rest as Keras 2 held it.
                if name != "average" and "copies" in own:
                    value = value / own["copies"]
                elif name == "average" and "scales" in own:
                    value = scaled(value, own["scales"])
                slot.assign(value.astype(slot.dtype, copy=False))


def _require_no_frozen_model(model: keras.Model, trained: set[int]) -> None:
    """Refuses a nested model without state, since an .h5 does not record that it was frozen."""
    for inner in all_layers(model):
        own = set(map(id, inner.trainable_variables)) if isinstance(inner, keras.Model) else set()
        if own and not own & trained:
            raise ValueError(
                f"The optimizer has no state for {inner.name!r}, so that was probably frozen. If "
                "so, set its `trainable` to False first."
            )


def _joined(by_piece: dict[Piece, Weight], filled: Filled, is_signed: bool) -> dict[int, Array]:
    """Returns an array for the id of each variable, in the shape of its stored weight."""
    arrays = {}
    for key in {key for key, _ in by_piece}:
        weight = filled.stored[key]
        if names := weight.pieces:
            shape = (*weight.shape[:-1], weight.shape[-1] // len(names))
            arrays[key] = np.hstack([_checked(by_piece[key, n], shape, is_signed) for n in names])
        else:
            arrays[key] = _checked(by_piece[key, weight.name], weight.shape, is_signed)
    return arrays


def _columns(groups: list[tuple[str, ...]], stored: list[Weight]) -> Columns:
    """Splits a state that has the count of steps, then each group of slots, weight by weight."""
    width, arrays, columns = sum(map(len, groups)), stored[1:], dict[str, list[Weight]]()
    if groups == [("average",)] and len(arrays) % 2 == 0:  # SGD stores a momentum that it lacks.
        width = 2
    count, rest = divmod(len(arrays), width)
    if rest or not count:
        raise ValueError(_NO_FIT)
    for group in groups:
        own, arrays = arrays[: count * len(group)], arrays[count * len(group) :]
        columns |= {name: own[n :: len(group)] for n, name in enumerate(group)}
    return columns


def _legacy_columns(groups: list[tuple[str, ...]], stored: list[Weight]) -> Columns:
    """Splits a state in which each array's name ends in that of its slot."""
    found = defaultdict(list)
    for one in stored[1:]:
        found[re.sub(r".*/|(_\d+)?(:\d+)?$", "", one.name)].append(one)
    found.pop("momentum_cache", None)
    if len(names := [name for group in groups for name in group]) != len(found):
        raise ValueError(_NO_FIT)
    return dict(zip(names, found.values(), strict=True))


def _standalone_columns(names: list[str], stored: list[Weight], pieces: list[Piece]) -> Columns:
    """Splits a state that has up to two single numbers, and then each slot for all weights."""
    count = len(pieces)
    if names == ["momentum", "velocity"] and len(stored) == 1 + 3 * count > 2 + 2 * count:
        stored = stored[:-count]  # These are Adam's stand-ins for what AMSGrad needs.
    start = len(stored) - len(names) * count
    if start not in (0, 1, 2) or _is_used(stored[:start]):
        raise ValueError(_NO_FIT)
    return {name: stored[start + n * count :][:count] for n, name in enumerate(names)}


def _named_pieces(column: list[Weight], generation: Generation, filled: Filled) -> list[Piece]:
    """Returns the weight of each array, if all their names tell. Some weights may have none."""
    names = [
        (name.removesuffix(":0"), key)
        for key, one in filled.stored.items()
        for name in (one.name, str(one.key))
    ]
    uses = Counter(name for name, _ in names)
    owners, found = {name: key for name, key in names if name}, []
    for one in column:
        steps = one.name.removesuffix(":0").split("/")
        steps = steps[:-1] if generation is Generation.LEGACY else steps
        endings = ("/".join(steps[start:]) for start in range(len(steps)))
        if uses[name := next(filter(owners.__contains__, endings), "/")] != 1:
            return []
        found.append((owners[name], filled.stored[owners[name]].name))
    return found if len(set(found)) == len(found) else []


def _restore_nadam_product(optimizer: Any, generation: Generation, steps: int, count: int) -> None:
    """Computes the product of the momenta, which few files hold. It is zero after 1,000 steps."""
    decay = getattr(optimizer, "schedule_decay", 1.0)
    so_far = np.arange(1, min(steps, 1000) + 1)
    product = np.prod(keras2_optimizers.nadam_momentum(optimizer.beta_1, decay, so_far))
    if generation is Generation.LATE:  # It multiplied the product anew for each weight.
        internals.private(optimizer, "_u_product", "Nadam's state").assign(product**count)
    else:
        optimizer.product.assign(product)
