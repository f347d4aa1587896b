"""Works as `keras.tree` does, but quickly on plain lists. On PyTorch, Keras's is slow."""

from collections.abc import Callable, Iterable
from typing import Any

from keras import tree

map_shape_structure = tree.map_shape_structure


def _is_plain_leaf(x: Any) -> bool:
    is_array = hasattr(x, "dtype") and not isinstance(x, (tuple, list, dict))
    return is_array or x is None or type(x) in (int, str)


def _is_plain_list(x: Any) -> bool:
    return type(x) in (list, tuple)


def is_nested(structure: Any) -> bool:
    return _is_plain_list(structure) or (
        not _is_plain_leaf(structure) and tree.is_nested(structure)
    )


def flatten(structure: Any) -> list[Any]:
    if _is_plain_list(structure):
        return [leaf for part in structure for leaf in flatten(part)]
    return [structure] if _is_plain_leaf(structure) else tree.flatten(structure)


def map_structure(function: Callable[[Any], Any], structure: Any) -> Any:
    if _is_plain_list(structure):
        return type(structure)([map_structure(function, part) for part in structure])
    if _is_plain_leaf(structure):
        return function(structure)
    return tree.map_structure(function, structure)


def pack_sequence_as(structure: Any, leaves: Iterable[Any]) -> Any:
    leaves = list(leaves)
    if _is_plain_leaf(structure) and len(leaves) == 1:
        return leaves[0]
    is_flat = _is_plain_list(structure) and all(map(_is_plain_leaf, structure))
    if is_flat and len(leaves) == len(structure):
        return type(structure)(leaves)
    return tree.pack_sequence_as(structure, leaves)
