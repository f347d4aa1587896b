"""Compares the arguments of a PyTorch layer that its shapes do not show with the Keras layer.

Dropout, momentum and the like only act in training, and `batch_first` is about the data.
"""

import re
from typing import Any

import numpy as np

from keras_rnn.weights.keras_cells import cudnn_equations
from keras_rnn.weights.whole_model import neighbours, padding
from keras_rnn.weights.whole_model.neighbours import Around
from keras_rnn.weights.whole_model.parts import CELLS
from keras_rnn.weights.whole_model.torch_source import stock_classes
from keras_rnn.weights.whole_model.transfer import Transfer, function_name

_HEADS = re.compile(r"(n|num)_?(attention_)?heads?")  # Other libraries have other spellings.


def compare(transfer: Transfer, around: Around) -> None:
    """Notes each difference. Without a live module, it rules out only what PyTorch cannot do."""
    target, module = transfer.target, transfer.found.module
    kind, is_stock = str(target.kind), bool(stock_classes(module)[1:])
    if kind in CELLS:
        _compare_cell(transfer)
    elif kind.endswith("conv"):
        _compare_convolution(transfer, around, module if is_stock else None)
    elif getattr(target.layer, "rms_scaling", False):
        transfer.doubt("has rms_scaling=True, which no layer of PyTorch has. Leave that out.")
    if module is None:
        return
    _compare_attention(transfer)
    shapes = [weight.shape for weight in transfer.found.weights.values()]
    is_square = any(len(shape) == 2 and shape[0] == shape[1] > 1 for shape in shapes)
    if kind.endswith("norm") and is_stock:
        _compare_normalization(transfer, around, module)
    elif "EmbeddingBag" in stock_classes(module):
        transfer.doubt(
            f"gives each token's row, but {transfer.other} is an EmbeddingBag with "
            f"mode={module.mode!r}, padding_idx={module.padding_idx}. Pool the rows in that way.",
            depends_on_input=module.padding_idx is not None,
        )
    elif getattr(target.layer, "mask_zero", False) and getattr(module, "padding_idx", 0):
        transfer.doubt(
            f"has mask_zero=True, but {transfer.other} has padding_idx={module.padding_idx}, so 0 "
            "is a token like any other. Leave mask_zero out, and mask that token instead.",
            depends_on_input=True,
        )
    elif kind == "dense" and is_square and not (is_stock or hasattr(module, "original_name")):
        # TorchScript hides every class, and names it in `original_name`.
        transfer.doubt(
            f"gets the square matrix of a {type(module).__name__}, transposed as a Linear's is. If "
            "that module computes x @ weight, pass its state_dict with that matrix transposed."
        )
    if kind == "dense" or kind.endswith("conv"):
        _compare_activation(transfer, around)


def _compare_cell(transfer: Transfer) -> None:
    target, found = transfer.target, transfer.found
    # Whether a simple RNN has relu, a state_dict leaves to the model.
    is_relu = (target.kind, function_name(target.layer.activation)) == ("rnn", "relu")
    told = {"activation": getattr(found.module, "nonlinearity", "relu" if is_relu else "tanh")}
    for name, needed in (cudnn_equations(target.kind) | told).items():
        own = getattr(target.layer, name, needed)
        transfer.require(name, function_name(own) if callable(own) else own, needed)
    if target.side and not found.side:  # `names` made two modules into two directions.
        return
    ours, theirs = target.settings.get("go_backwards"), found.side == "backward"
    if ours is not None and ours != theirs:
        transfer.differs("go_backwards", ours, theirs)
    merge_mode = target.settings.get("merge_mode", "concat")
    if found.module is not None and merge_mode not in ("concat", None):
        transfer.differs("merge_mode", merge_mode, "concat")


def _compare_convolution(transfer: Transfer, around: Around, module: Any) -> None:
    layer, roles = transfer.target.layer, transfer.target.weights
    is_pointwise = "pointwise_kernel" in roles
    if module is None:
        if not is_pointwise:
            padding.compare(transfer, around, None)
        return
    groups = getattr(layer, "groups", 1)
    if hasattr(layer, "depth_multiplier") and not is_pointwise:
        groups = next(iter(roles.values())).shape[-2]
    transfer.require("groups", groups, module.groups)
    transfer.require("strides", (1,) * layer.rank if is_pointwise else layer.strides, module.stride)
    if max(module.kernel_size) > 1:
        transfer.require("dilation_rate", layer.dilation_rate, module.dilation)
    if not is_pointwise:
        arguments = module.padding, module.output_padding, module.padding_mode
        padding.compare(transfer, around, padding.Padding(*arguments, _around(transfer)))
    elif not isinstance(module.padding, str):
        transfer.require("padding", (0,) * layer.rank, module.padding)


def _compare_attention(transfer: Transfer) -> None:
    module, owner = transfer.found.module, _owner(transfer)
    attention = transfer.target.settings.get("attention")
    if attention is None:
        return
    theirs = module if "MultiheadAttention" in stock_classes(module) else owner
    ours = attention.get_config()
    for name, value in vars(theirs).items() if theirs is not None else ():
        if _HEADS.fullmatch(name) and isinstance(value, int):
            transfer.require("num_heads", ours["num_heads"], value, name=attention.name)
    if "MultiheadAttention" not in stock_classes(theirs):
        return
    if theirs.add_zero_attn or theirs.bias_k is not None:
        setting = "add_zero_attn" if theirs.add_zero_attn else "add_bias_kv"
        raise ValueError(
            f"Nothing was assigned: the source of {attention.name!r} has {setting}=True, which "
            "MultiHeadAttention cannot compute. Write that attention with a Dense layer for each "
            "projection."
        )
    transfer.require("sliding_window", ours.get("sliding_window"), None, name=attention.name)


def _compare_normalization(transfer: Transfer, around: Around, module: Any) -> None:
    layer, owner = transfer.target.layer, _owner(transfer)
    if transfer.target.kind == "group norm":
        channels = next(iter(transfer.target.weights.values())).shape[0]
        ours = channels if layer.groups == -1 else layer.groups
        transfer.require("groups", ours, getattr(module, "num_groups", channels))
    if shape := around.shape:
        axes = sorted(axis % len(shape) for axis in np.ravel(layer.axis))
        last = list(range(len(shape) - len(axes), len(shape)))
        if axes != last and [shape[n] for n in axes] == [shape[n] for n in last]:
            transfer.doubt(
                f"has axis={layer.axis}, but the weights of {transfer.other} also fit the last "
                "axis, where Keras has the features. Leave `axis` out."
            )
    if getattr(owner, "norm1", None) is module and hasattr(owner, "norm_first") and around.after:
        # Otherwise its output also goes on to the next residual sum.
        is_first = all(one.class_name == "MultiHeadAttention" for one in around.after)
        if is_first != owner.norm_first:
            transfer.doubt(
                f"is {'not ' * owner.norm_first}placed before the attention, but the source has "
                f"norm_first={owner.norm_first}. Move the normalizations to match."
            )


def _compare_activation(transfer: Transfer, around: Around) -> None:
    """Compares the next activation, which only an `nn.Sequential` or a transformer layer shows."""
    module, owner = transfer.found.module, _owner(transfer)
    theirs = _around(transfer).activation
    if getattr(owner, "linear1", None) is module and hasattr(owner, "norm_first"):
        function = getattr(owner, "activation", None)
        theirs = neighbours.in_sequential([], [function]).activation
        if getattr(function, "__name__", None) in ("relu", "gelu"):
            theirs = getattr(function, "__name__", None)
    if theirs is None or "depthwise_kernel" in transfer.target.weights:
        return
    own = function_name(transfer.target.layer.activation)
    ours = around.activation if own == "linear" else own
    if ours not in (None, theirs):
        transfer.doubt(
            f"ends in the activation {ours!r}, but {transfer.other} in {theirs!r}. Build the model "
            "to match."
        )


def _owner(transfer: Transfer) -> Any:
    return transfer.found.settings.get("owner")


def _around(transfer: Transfer) -> Around:
    return neighbours.in_sequential(*transfer.found.settings.get("siblings", ([], [])))
