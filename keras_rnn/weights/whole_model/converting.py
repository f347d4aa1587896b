"""Finds values for each part of the model, such that it computes what the source's part did."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from keras_rnn.layers.walk import all_layers
from keras_rnn.weights import core, torch
from keras_rnn.weights.core import Array
from keras_rnn.weights.keras2 import from_theano
from keras_rnn.weights.keras_layers import to_keras_arrays, without_cudnn_layout
from keras_rnn.weights.whole_model import (
    keras_settings,
    neighbours,
    settings,
    torch_settings,
    wiring,
)
from keras_rnn.weights.whole_model.fitting import Roles, is_depthwise
from keras_rnn.weights.whole_model.matching import Pair, names_of
from keras_rnn.weights.whole_model.parts import CELLS, Source
from keras_rnn.weights.whole_model.transfer import Doubt, Transfer, Values


class Conversion(NamedTuple):
    pairs: list[Pair]
    updates: list[tuple[Any, Array]]  # Each variable comes with its new value.
    notes: dict[str, list[str]]  # They go by the layer's name.
    doubts: list[Doubt]
    assumptions: list[Doubt]
    difference: float | None = None  # The outputs on the user's sample differ by this.


def converted(
    model: Any, source: Source, pairs: list[Pair], as_built: Collection[str]
) -> Conversion:
    layers = all_layers(model)
    flows = {} if source.keras else wiring.flows_into(model, layers)
    calls = neighbours.in_model(layers)
    transfers = [Transfer(*pair[:2], source, names_of(pair), as_built) for pair in pairs]
    if unknown := set(as_built) - {one.names[0] for one in transfers} - {x.name for x in layers}:
        raise ValueError(
            f"`as_built` has {sorted(unknown)}, but the layers to fill are "
            f"{list(dict.fromkeys(one.names[0] for one in transfers))}."
        )
    compare = keras_settings.compare if source.keras else torch_settings.compare
    result = Conversion(pairs, [], {}, [], [])
    for transfer, (target, _, roles) in zip(transfers, pairs, strict=True):
        for around in calls.get(id(target.layer), [neighbours.Around()]):
            compare(transfer, around)
        values = settings.for_the_old_slope(transfer, _values(transfer, roles))
        owner = target.settings.get("owner", target.layer)
        if not target.settings.get("is_behind_a_cell"):
            flow = flows.get(id(owner), wiring.Flow())
            values = _in_the_order_of_its_input(transfer, values, flow)
        is_backward = not source.keras and target.side == "backward"
        if is_backward and not getattr(owner, "return_sequences", True):
            transfer.notes.append("returns PyTorch's h_n, which is not output[:, -1]")
        if str(target.kind).endswith("norm"):
            values = settings.for_its_epsilon(transfer, values)
        for role, weight in target.weights.items():
            result.updates.append((weight.variable, _cast(transfer, values[role], weight.variable)))
        result.notes.setdefault(transfer.names[0], []).extend(transfer.notes)
        result.doubts.extend(transfer.doubts)
        result.assumptions.extend(transfer.assumptions)
    slopes = settings.doubts_of_slopes(
        source, [x for x in layers if x.name not in as_built], transfers
    )
    result.doubts.extend(doubt for doubt in slopes if doubt.layer not in as_built)
    return result


def _values(transfer: Transfer, roles: Roles) -> Values:
    arrays = {role: weight.read() for role, weight in transfer.found.weights.items()}
    for role, array in arrays.items():
        if array.dtype.kind in "OSUc" or not np.isfinite(array).all():
            raise ValueError(
                f"In the source, {role} of {transfer.found.name!r} holds NaN, infinity or no "
                "numbers: it is damaged, or the training had diverged."
            )
    if transfer.target.kind in CELLS:
        return dict(zip(transfer.target.weights, _of_cell(transfer, arrays), strict=True))
    values = {role: core.widened(arrays[theirs]) for role, theirs in roles.items()}
    if transfer.source.keras:
        return _from_keras(transfer, values)
    return {role: _from_torch(transfer, role, roles[role], one) for role, one in values.items()}


def _of_cell(transfer: Transfer, arrays: Values) -> list[Array]:
    kind = str(transfer.target.kind)
    if transfer.source.keras:
        values = without_cudnn_layout(list(arrays.values()))
    else:
        w = core.RNNWeights(kind, [[[arrays.get(role) for role in torch.NAMES]]])
        values = to_keras_arrays(w, core.layers_of(w)[0][0], transfer.target.layer.use_bias)
    if sum(one.size for one in values) < sum(one.size for one in arrays.values()):
        transfer.notes.append("two biases summed")
    return values


def _from_keras(transfer: Transfer, values: Values) -> Values:
    target, version, backend = transfer.target, transfer.source.keras, transfer.source.backend
    values = {role: value.reshape(target.weights[role].shape) for role, value in values.items()}
    is_conv = str(target.kind).endswith("conv")
    if is_conv and "kernel" in values and not is_depthwise(target, "kernel"):
        if backend == "theano":
            values["kernel"] = from_theano(values["kernel"])
            transfer.notes.append("flipped, since Theano convolves where the others correlate")
        elif backend is None and version and version.number < (2,):
            transfer.doubt(
                "comes from Keras 1, and the file does not tell its backend. If that was Theano, "
                'whose kernels are flipped, set attrs["backend"] = "theano" in the file with h5py.'
            )
    return values


def _from_torch(transfer: Transfer, role: str, their_role: str, value: Array) -> Array:
    shape = transfer.target.weights[role].shape
    if transfer.target.kind is None:
        is_square = value.ndim > 1 and len(value) == value.shape[1] > 1
        if is_square and their_role.startswith("weight") and role != their_role:
            transfer.doubt(
                f"gets {transfer.found.name!r} as it is, since it is in a custom layer. It is "
                "square: if PyTorch used it as a Linear does, hold it in a Dense layer."
            )
    elif role.endswith("kernel"):
        value = value.transpose(*range(2, value.ndim), 1, 0)
    elif role == "embeddings":
        value = settings.within_max_norm(transfer, value)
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
    if flow.order is None or flow.doubt or transfer.is_as_built:
        return values
    is_grouped = getattr(transfer.target.layer, "groups", 1) != 1
    if kind in (None, "transposed conv") or is_grouped or is_depthwise(transfer.target, "kernel"):
        transfer.doubt(
            "takes a flattened convolution, but keeps PyTorch's order of features. Permute the "
            "channels to the front before the Flatten."
        )
        return values
    transfer.notes.append("inputs reordered, since PyTorch flattens channel by channel")
    if "kernel" in values:
        values = values | {"kernel": values["kernel"].take(flow.order, axis=-2)}
    else:  # A normalization's weights are for its inputs, and a bias is for an output.
        is_per_input = kind not in ("dense", "conv")
        values = {r: v.take(flow.order, axis=-1) if is_per_input else v for r, v in values.items()}
    if not transfer.found.settings.get("follows_flatten"):
        transfer.assume(
            "had its inputs reordered, since PyTorch flattens a convolution's output as (channels, "
            f"positions). If the code moved the channels last first, pass as_built="
            f"{[transfer.names[0]]}."
        )
    return values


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
