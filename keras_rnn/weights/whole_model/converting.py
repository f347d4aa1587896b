"""The values for each part of the model, such that it computes what the source's part did."""

from typing import Any, NamedTuple

import keras
import numpy as np

from keras_rnn.layers.walk import all_layers
from keras_rnn.weights import core
from keras_rnn.weights.core import Array
from keras_rnn.weights.keras2 import from_theano
from keras_rnn.weights.reference import SLOPE_RATIO
from keras_rnn.weights.whole_model import settings, wiring
from keras_rnn.weights.whole_model.cells import cell_values
from keras_rnn.weights.whole_model.fitting import Roles, is_depthwise
from keras_rnn.weights.whole_model.matching import Pair, layer_names
from keras_rnn.weights.whole_model.parts import CELLS, Source
from keras_rnn.weights.whole_model.transfer import RESCALED, Transfer, Values


class Conversion(NamedTuple):
    updates: list[tuple[Any, Array]]  # each variable with its new value
    notes: dict[str, list[str]]  # by layer
    doubts: list[str]


def converted(model: Any, source: Source, pairs: list[Pair]) -> Conversion:
    layers = all_layers(model)
    flows = {} if source.keras else wiring.flows_into(model, layers)
    transfers = [Transfer(pair.target, pair.found, source, layer_names(pair)) for pair in pairs]
    result = Conversion([], {}, [])
    for transfer, (target, _, roles) in zip(transfers, pairs, strict=True):
        settings.compare(transfer, layers)
        values = _values(transfer, roles)
        owner = target.settings.get("owner", target.layer)
        if not target.settings.get("is_behind_a_cell"):
            flow = flows.get(id(owner), wiring.Flow())
            values = _in_the_order_of_its_input(transfer, values, flow)
        if not source.keras and target.side == "backward" and _returns_one_step(owner):
            transfer.notes.append("returns PyTorch's h_n, which is not output[:, -1]")
        if str(target.kind).endswith("norm"):
            values = settings.for_its_epsilon(transfer, values)
        for role, weight in target.weights.items():
            result.updates.append((weight.variable, _cast(transfer, values[role], weight.variable)))
        result.notes.setdefault(transfer.names[0], []).extend(transfer.notes)
        result.doubts.extend(transfer.doubts)
    result.doubts.extend(settings.doubts_of_slopes(source, layers, transfers))
    return result


def _returns_one_step(layer: Any) -> bool:
    return not getattr(layer, "return_sequences", True)


def _values(transfer: Transfer, roles: Roles) -> Values:
    arrays = {role: weight.read() for role, weight in transfer.found.weights.items()}
    for role, array in arrays.items():
        if array.dtype.kind in "OSUc" or not np.isfinite(array).all():
            raise ValueError(
                f"In the source, {role} of {transfer.found.name!r} holds NaN, infinity or no "
                "numbers: it is damaged, or the training had diverged."
            )
    if transfer.target.kind in CELLS:
        return cell_values(transfer, arrays)
    values = {role: core.widened(arrays[theirs]) for role, theirs in roles.items()}
    if transfer.source.keras:
        return _from_keras(transfer, values)
    return {role: _from_torch(transfer, role, roles[role], one) for role, one in values.items()}


def _from_keras(transfer: Transfer, values: Values) -> Values:
    target, version, backend = transfer.target, transfer.source.keras, transfer.source.backend
    values = {role: value.reshape(target.weights[role].shape) for role, value in values.items()}
    is_conv = str(target.kind).endswith("conv")
    if is_conv and "kernel" in values and not is_depthwise(target, "kernel"):
        if backend == "theano":
            values["kernel"] = from_theano(values["kernel"])
            transfer.notes.append("flipped, since Theano convolves where the others correlate")
        elif backend is None and version and version.number < (2,):
            transfer.doubt("gets its kernel as it is. If Keras 1 ran on Theano, flip it in space.")
    is_affine = is_conv or target.kind == "dense"
    function = getattr(target.layer, "activation", None)
    if not (is_affine and transfer.is_from_keras2 and function is keras.activations.hard_sigmoid):
        return values
    transfer.notes.append(RESCALED)
    return {r: v if r == "depthwise_kernel" else v * SLOPE_RATIO for r, v in values.items()}


def _from_torch(transfer: Transfer, role: str, their_role: str, value: Array) -> Array:
    shape = transfer.target.weights[role].shape
    if transfer.target.kind is None:
        is_square = value.ndim > 1 and len(value) == value.shape[1] > 1
        if is_square and their_role.startswith("weight") and role != their_role:
            transfer.doubt(
                f"gets {transfer.found.name!r} as it is, since it is in a custom layer. It is "
                "square: if PyTorch used it as a Linear does, transpose it."
            )
    elif role.endswith("kernel"):
        value = value.transpose(*range(2, value.ndim), 1, 0)
    elif role == "alpha" and value.size != np.prod(shape):
        value = np.broadcast_to(value, shape)
    return value.reshape(shape)


def _in_the_order_of_its_input(transfer: Transfer, values: Values, flow: wiring.Flow) -> Values:
    kind = transfer.target.kind
    if flow.doubt:
        transfer.doubt(f"keeps PyTorch's order of features, but {flow.doubt}")
    elif flow.is_split and getattr(transfer.target.layer, "data_format", None) == "channels_last":
        transfer.doubt(
            "takes the output of a Reshape. If PyTorch had the channels first there, reshape to "
            "that shape, and then Permute."
        )
    if flow.order is None or flow.doubt:
        return values
    is_grouped = getattr(transfer.target.layer, "groups", 1) != 1
    if kind in (None, "transposed conv") or is_grouped or is_depthwise(transfer.target, "kernel"):
        transfer.doubt("takes a flattened convolution, but keeps PyTorch's order of features.")
        return values
    transfer.notes.append("inputs reordered, since PyTorch flattens channel by channel")
    if "kernel" not in values:  # a bias is for an output, and a normalization's for an input
        is_per_input = kind not in ("dense", "conv")
        return {r: v.take(flow.order, axis=-1) if is_per_input else v for r, v in values.items()}
    if not transfer.found.settings.get("follows_flatten"):
        transfer.doubt(
            "had its inputs reordered, assuming that PyTorch flattened the convolution's output as "
            "(channels, positions). If the code moved the channels last first, use Reshape((-1,)) "
            "in place of Flatten."
        )
    return values | {"kernel": values["kernel"].take(flow.order, axis=-2)}


def _cast(transfer: Transfer, value: Array, variable: Any) -> Array:
    dtype = core.float_dtype("bfloat16") if variable.dtype == "bfloat16" else variable.dtype
    with np.errstate(over="ignore", invalid="ignore"):
        cast = np.array(value, dtype, order="C")
    is_rounded = cast.dtype.kind in "iub" and not np.array_equal(cast, value)
    if is_rounded or not np.isfinite(cast).all():
        raise ValueError(
            f"Nothing was assigned: {transfer.found.name!r} has values that the {variable.dtype} "
            f"of {transfer.names[0]!r} cannot hold."
        )
    return cast
