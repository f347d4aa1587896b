"""Applies the user's `names`, which leave some parts out, and keep others to each other."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from keras_rnn.weights.whole_model.parts import CELLS, Part, joined, spellings

MOST_LISTED = 40


class Names(NamedTuple):
    pairs: dict[str, tuple[str, ...]]
    kept: list[str]  # These layers of the model stay as they are.
    left_out: list[str]  # These layers of the source are not used.


class Group(NamedTuple):
    """These parts are paired among themselves."""

    targets: list[Part]
    found: list[Part]
    is_named: bool = True
    is_in_order: bool = False  # The user listed the source's parts.


def checked(names: Any) -> Names:
    def is_item(key: Any, value: Any) -> bool:
        if isinstance(value, (list, tuple)):
            return len(value) > 0 and all(one is not None and is_item(key, one) for one in value)
        are_names = isinstance(key, str | None) and isinstance(value, str | None)
        return are_names and (key, value) != (None, None)

    names = {} if names is None else names
    if not (isinstance(names, Mapping) and all(itertools.starmap(is_item, names.items()))):
        raise TypeError(
            "`names` must be a dict from a name in the model to one in the source, or to a list of "
            f"those. Either may be None, to leave the other out. Received: {names!r:.200}"
        )
    lists = {k: (v,) if isinstance(v, str) else tuple(v) for k, v in names.items() if v is not None}
    left_out = list(lists.pop(None, ()))
    return Names(lists, [key for key, value in names.items() if value is None], left_out)


def grouped(
    targets: list[Part], found: list[Part], names: Names
) -> tuple[list[Group], list[Part], list[Part]]:
    """Returns the groups, the last with all that is not named, and what each side leaves out."""
    pairs, kept, left_out = names
    wanted = [name for value in pairs.values() for name in value]
    targets = _with_named_weights(targets, [*pairs, *kept])
    found = _with_named_weights(found, wanted + left_out + kept)
    in_model, in_source = _Index(targets, "model"), _Index(found, "source")
    ours = {key: in_model.under(key) for key in [*kept, *pairs]}
    # To keep "head" is to leave out the source's too, unless Keras made that name up.
    left_out = left_out + [
        key
        for key in kept
        if all(part.path[depth - 1].chosen for part, depth in ours[key].items())
        and in_source.under(key)
    ]
    theirs = {name: in_source.under(name) for name in left_out + wanted}
    for key in ours:
        if not ours[key] and (key in pairs or key not in left_out):
            is_swapped = key in pairs and in_source.under(key) and in_model.under(pairs[key][0])
            advice = " Its keys are the model's names, and its values the source's."
            raise ValueError(
                f"`names` has {key!r}, but the model has no layer with weights by that name."
                f"{advice * bool(is_swapped)} It has: {_listed(targets)}."
            )
    for name in theirs:
        if not theirs[name]:
            raise ValueError(
                f"`names` has {name!r}, but the source has no weights by that name. It has: "
                f"{_listed(found)}."
            )

    # The name that reaches deepest decides, and a pair outweighs a None.
    keys, sources = _deepest(ours), _deepest(theirs)
    sharers: defaultdict[tuple[Part, ...], list[str]] = defaultdict(list)
    for key, value in pairs.items():
        reached = [(part, depth) for name in value for part, depth in theirs[name].items()]
        own = [part for part, depth in reached if theirs[sources[part]][part] == depth]
        sharers[tuple(dict.fromkeys(own))].append(key)
    groups = []
    for own_found, own_keys in sharers.items():
        each = [[part for part in targets if keys.get(part) == key] for key in own_keys]
        if any(len(one) != len(own_found) for one in each):  # They are a stack, and not tied.
            each = [[part for part in targets if keys.get(part) in own_keys]]
        is_in_order = len(pairs[own_keys[0]]) > 1
        groups += [Group(one, list(own_found), is_in_order=is_in_order) for one in each]
    rest = [p for p in targets if p not in keys], [p for p in found if p not in sources]
    return (
        [*groups, Group(*rest, is_named=False)],
        [part for part in targets if keys.get(part) in kept],
        [part for part in found if part in sources and sources[part] not in wanted],
    )


def _listed(parts: list[Part]) -> str:
    names = list(dict.fromkeys(part.name for part in parts))
    more = f" and {len(names) - MOST_LISTED} more" * (len(names) > MOST_LISTED)
    return ", ".join(map(repr, names[:MOST_LISTED])) + more


def _deepest(reaches: dict[str, dict[Part, int]]) -> dict[Part, str]:
    """Returns for each part the name that reaches deepest into its path, or the last such name."""
    claims = [(depth, name, part) for name, own in reaches.items() for part, depth in own.items()]
    return {part: name for _, name, part in sorted(claims, key=lambda claim: claim[0])}


class _Index:
    """This finds the parts at or below a name, each with the depth at which that name ends."""

    def __init__(self, parts: list[Part], side: str) -> None:
        self._parts, self._side = parts, side

    @functools.cached_property
    def _places(self) -> tuple[dict[str, dict[Part, int]], dict[str, dict[str, dict[Part, int]]]]:
        """Returns the parts by each start of their path, and by each spelling of its end."""
        exact: defaultdict[str, dict[Part, int]] = defaultdict(dict)
        spelled: defaultdict[str, dict[str, dict[Part, int]]] = defaultdict(dict)
        for part in self._parts:
            shown = [item.names[0] for item in part.path]
            starts = [part.separator.join(shown[:depth]) for depth in range(len(shown) + 1)]
            for depth, start in enumerate(starts):
                exact[start][part] = depth
            for spelling, depth in spellings(part.path, chosen_only=False):
                spelled[spelling].setdefault(starts[depth], {})[part] = depth
        return dict(exact), dict(spelled)

    def under(self, name: str) -> dict[Part, int]:
        exact, spelled = self._places
        places = spelled.get(joined(name), {})
        if name not in exact and len(places) > 1:
            raise ValueError(
                f"`names` has {name!r}, which is in the {self._side} more than once. Write one "
                f"of: {', '.join(map(repr, list(places)[:MOST_LISTED]))}."
            )
        return exact.get(name) or next(iter(places.values()), {})


def _with_named_weights(parts: list[Part], names: list[str]) -> list[Part]:
    """Makes a part of each weight that is named by itself, as "head.bias" is."""
    wanted, result = set(map(joined, names)), []
    for part in parts:
        alone = {role: part.only(role) for role in part.weights if names and part.kind not in CELLS}
        named = {
            role: one
            for role, one in alone.items()
            if any(
                depth == len(one.path) and spelling in wanted
                for spelling, depth in spellings(one.path, chosen_only=False)
            )
        }
        rest = {role: weight for role, weight in part.weights.items() if role not in named}
        result += [dataclasses.replace(part, weights=rest)] * bool(rest) + [*named.values()]
    return result
