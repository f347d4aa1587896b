"""Tells whether a part of the source has the weights that a part of the model takes."""

import math

from keras_rnn.weights.core import Shape
from keras_rnn.weights.keras_layers import CELL_ROLES, kind_by_shapes
from keras_rnn.weights.scopes import STOCK_ROLES
from keras_rnn.weights.whole_model.parts import CELLS, Part, Source

_IN_TORCH = {"bias": "bias", "beta": "bias"}
_IN_TORCH |= {"moving_mean": "running_mean", "moving_variance": "running_var"}

Roles = dict[str, str]  # It maps the model's roles to the source's.


def fit(found: Part, target: Part, source: Source) -> Roles | None:
    """Returns which weight goes where, or None. A cell gets {}, since it is converted whole."""
    if found.kind and target.kind and found.kind != target.kind:
        return None
    if target.kind in CELLS:
        return {} if _fits_cell(found, target, source) else None
    return _fit_keras(found, target, source) if source.keras else _fit_torch(found, target)


def _fits_cell(found: Part, target: Part, source: Source) -> bool:
    """Compares all but the bias's shape, so that a wrong `reset_after` gets an error of its own."""
    theirs, ours = _shapes(found), _shapes(target)
    if source.keras:
        is_cell = kind_by_shapes(list(theirs.values())) == target.kind
        is_cell &= all(role.isdigit() or role in CELL_ROLES for role in theirs)
        return (
            is_cell and len(theirs) == len(ours) and [*theirs.values()][:2] == [*ours.values()][:2]
        )
    needed = {"weight_ih": ours["kernel"][::-1], "weight_hh": ours["recurrent_kernel"][::-1]}
    if "bias" in ours:
        needed |= dict.fromkeys(("bias_ih", "bias_hh"), ours["bias"][-1:])
    return theirs == needed


def _fit_keras(found: Part, target: Part, source: Source) -> Roles | None:
    theirs, ours = _shapes(found), _shapes(target)
    if len(theirs) != len(ours):
        return None
    names = {name: role for role, one in found.weights.items() for name in (*one.aliases, role)}
    if "pointwise_kernel" not in names and "depthwise_kernel" in names:  # Keras 3 renamed it.
        names["kernel"] = names["depthwise_kernel"]
    roles = {
        role: names[name]
        for role, one in target.weights.items()
        for name in (*one.aliases, role)
        if name in names
    }
    if len(set(roles.values())) < len(ours):
        if target.kind and theirs.keys() <= STOCK_ROLES:
            return None
        # The rest go by position, as in Keras's own loader.
        unnamed = iter([role for role in theirs if role not in roles.values()])
        roles = {role: roles.get(role) or next(unnamed) for role in ours}
    if source.keras and source.keras.number < (2,) and target.kind == "conv":  # Its Conv1D was 2D.
        theirs = {
            r: (s[0], *s[2:]) if s[1:2] == (1,) and len(ours["kernel"]) < len(s) else s
            for r, s in theirs.items()
        }
    return roles if all(theirs[roles[role]] == shape for role, shape in ours.items()) else None


def _fit_torch(found: Part, target: Part) -> Roles | None:
    theirs, ours = _shapes(found), _shapes(target)
    if len(theirs) != len(ours):
        return None
    if len(ours) == 1 and (target.kind is None or "value" in theirs):
        # Only its module's code tells which way round a custom parameter is.
        ((role, shape),) = ours.items()
        is_as_it_is = target.kind in (None, "embedding") or len(shape) <= 1
        fits = (
            is_as_it_is and [*theirs.values()] == [shape] and not (found.kind and not target.kind)
        )
        return {role: next(iter(theirs))} if fits else None
    roles = {role: _IN_TORCH.get(role, "weight") for role in ours}
    if target.kind == "prelu":  # It has one slope for all, or one for each channel.
        alpha = ours["alpha"]
        return roles if theirs.get("weight") in [(1,), alpha[-1:], (math.prod(alpha),)] else None
    needed = {roles[role]: torch_shape(target, role) for role in ours}
    return roles if theirs == needed else None


def torch_shape(target: Part, role: str) -> Shape:
    shape = target.weights[role].shape
    if "attention" in target.settings:  # Keras gives the heads an axis.
        if role == "bias":
            return (math.prod(shape),)
        inputs = 2 if target.layer.name == "attention_output" else 1
        return math.prod(shape[inputs:]), math.prod(shape[:inputs])
    if not role.endswith("kernel"):
        return shape
    if is_depthwise(target, role):
        return shape[-2] * shape[-1], 1, *shape[:-2]
    return shape[-1], shape[-2], *shape[:-2]


def is_depthwise(target: Part, role: str) -> bool:
    has_multiplier = hasattr(target.layer, "depth_multiplier")
    return has_multiplier and role in ("kernel", "depthwise_kernel")


def _shapes(part: Part) -> dict[str, Shape]:
    return {role: weight.shape for role, weight in part.weights.items()}
