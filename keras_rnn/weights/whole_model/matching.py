"""Pairs the parts: by `names`, by kind and shape, by equal names, and last by order."""

import dataclasses
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from keras_rnn.weights.catalog import natural_order
from keras_rnn.weights.saved import Order
from keras_rnn.weights.whole_model import naming
from keras_rnn.weights.whole_model.fitting import Roles, fit
from keras_rnn.weights.whole_model.naming import MOST_LISTED, Group
from keras_rnn.weights.whole_model.parts import CELLS, SIDES, Part, PathItem, Source, spellings

Fits = dict[tuple[Part, Part], Roles]


class Pair(NamedTuple):
    target: Part
    found: Part
    roles: Roles


class Matching:
    """This finds all pairs, or raises a ValueError that says what is left over."""

    def __init__(self, targets: list[Part], source: Source, names: naming.Names) -> None:
        self._source, self._names = source, names
        self.fits: Fits = {}
        self.pairs: list[Pair] = []
        self.guessed: list[Pair] = []  # Their order need not be that of the calls.
        self.by_order: list[list[Pair]] = []  # An order paired each group, certain or not.
        groups, self.kept, self.left_out = naming.grouped(targets, source.parts, names)
        left = [self._match(group) for group in groups]
        used = {one.key for pair in self.pairs for one in pair.found.weights.values()} - {None}
        unfilled = [part for group in left for part in group.targets]
        unused = [
            part
            for part in dict.fromkeys(part for group in left for part in group.found)
            if not part.is_optional and any(w.key not in used for w in part.weights.values())
        ]
        if unfilled or unused:
            raise ValueError(_leftovers(unfilled, unused, source))
        order = {id(w.variable): n for n, part in enumerate(targets) for w in part.weights.values()}
        self.pairs.sort(key=lambda p: order[id(next(iter(p.target.weights.values())).variable)])

    @property
    def is_counted(self) -> bool:
        """Returns whether numbers in the source's names, as in fc1 and fc2, decided an order."""
        return any(
            len({id(pair.found.module) for pair in group}) > 1
            and not all("siblings" in pair.found.settings for pair in group)
            for group in self.by_order
        )

    def is_a_chain(self, targets: list[Part]) -> bool:
        return _order(targets) is Order.CERTAIN

    def with_given(self, pairs: list[Pair]) -> dict[str | None, Any]:
        """Returns the user's `names`, extended by these pairs."""
        given: dict[str | None, Any] = dict.fromkeys(self._names.kept)
        given |= {key: list(v) if v[1:] else v[0] for key, v in self._names.pairs.items()}
        given |= {None: self._names.left_out} if self._names.left_out else {}
        given.update(as_names(pairs).items())
        return given

    def refusal(self, pairs: list[Pair]) -> ValueError:
        advice = (
            "Pass `sample_data` to find out, or say" if self._source.module is not None else "Say"
        )
        return ValueError(
            "Nothing was assigned: several layers have the same shapes, and their names and order "
            f"do not tell which is which. {advice} it with `names`. If this is right, pass "
            f"names={self.with_given(pairs)}."
        )

    def _match(self, group: Group) -> Group:
        """Returns what is left."""
        left = self._match_parts(group)
        if not any(part.kind is None for part in left.targets):
            return left
        # A custom layer may hold what the source spreads over several, or the other way round.
        count = len(self.pairs)
        custom = [part for part in left.targets if part.kind is None]
        alone = left._replace(targets=_singly(custom), found=_singly(left.found))
        rest = self._match_parts(alone)
        if len(self.pairs) == count:
            return left
        return rest._replace(targets=[part for part in left.targets if part.kind] + rest.targets)

    def _match_parts(self, group: Group) -> Group:
        # Named directions may be layers of their own on the other side.
        sides = [Counter(part.side for part in parts) for parts in (group.targets, group.found)]
        is_any_side = group.is_named and sides[0].keys() != sides[1].keys()
        fits = {
            (target, found): roles
            for target, found in itertools.product(group.targets, group.found)
            if (is_any_side or target.side == found.side)
            and (roles := fit(found, target, self._source)) is not None
        }
        self.fits |= fits
        start = len(self.pairs)
        for rivals in _rivals(group, fits):
            self._settle(rivals, fits)
        paired = {part for pair in self.pairs[start:] for part in pair[:2]}
        return _without(group, paired)

    def _settle(self, rivals: Group, fits: Fits) -> None:
        """Pairs a group of parts that compete for the same counterparts."""
        if len(rivals.found) > len(rivals.targets):
            rivals = rivals._replace(found=_without_spares(rivals))
        is_even = len(rivals.targets) == len(rivals.found)
        if settled := _by_equal_names(rivals, fits) or (is_even and _by_elimination(rivals, fits)):
            rest = _without(rivals, {part for one in settled for part in one.targets + one.found})
            for group in (*settled, rest):
                for smaller in _rivals(group, fits):
                    self._settle(smaller, fits)
        elif is_even:
            self._by_order(rivals, fits)

    def _by_order(self, rivals: Group, fits: Fits) -> None:
        in_order = list(zip(rivals.targets, rivals.found, strict=True))
        theirs = Order.CERTAIN if rivals.is_in_order else _order(rivals.found)
        ours = Order.CERTAIN if rivals.is_in_order else _order(rivals.targets)
        by_place = _by_place(rivals, fits)
        couples = by_place if by_place and theirs is Order.UNKNOWN else in_order
        if not all(map(fits.__contains__, couples)):
            return
        pairs = [Pair(*couple, fits[couple]) for couple in couples]
        self.pairs += pairs
        if pairs[1:] and not rivals.is_in_order:
            self.by_order.append(pairs)
        is_certain = min(theirs, ours) is Order.CERTAIN
        if by_place and not rivals.is_in_order:
            # Equal places are Keras's own rule, unless only one side is a subclassed model.
            is_alike = _are_attributes(rivals.found) == _are_attributes(rivals.targets)
            is_certain = couples == by_place and (is_alike or is_certain)
        else:
            is_certain &= _respects_names(rivals, couples)
        self.guessed += pairs * (not is_certain)


def names_of(pair: Pair) -> tuple[str, str]:
    """Returns the names of a pair's two layers, without the direction where both have it."""
    target, found = pair.target.name, pair.found.name
    for side in SIDES:
        ends = [part.separator + side for part in pair[:2]]
        if pair.target.side == pair.found.side == side and target.endswith(ends[0]):
            own = found.removesuffix(ends[1]) if found != side else ""
            return target.removesuffix(ends[0]), own
    return target, found


def as_names(pairs: list[Pair]) -> dict[str, str]:
    """Returns the `names` that would give these pairs."""
    short = defaultdict(set)
    for pair in pairs:
        short[names_of(pair)[0]].add(names_of(pair)[1])
    return dict(
        names_of(p) if len(short[names_of(p)[0]]) == 1 else (p.target.name, p.found.name)
        for p in pairs
    )


def _without(group: Group, parts: set[Part]) -> Group:
    targets, found = ([part for part in own if part not in parts] for own in group[:2])
    return group._replace(targets=targets, found=found)


def _singly(parts: list[Part]) -> list[Part]:
    alone = [p.only(role) if len(p.weights) > 1 else p for p in parts for role in p.weights]
    return [dataclasses.replace(part, kind=None) for part in alone]


def _rivals(group: Group, fits: Fits) -> Iterator[Group]:
    neighbours = defaultdict(list)
    for target, found in filter(fits.__contains__, itertools.product(*group[:2])):
        neighbours[target].append(found)
        neighbours[found].append(target)
    waiting = dict.fromkeys(neighbours)
    while waiting:
        members, stack = set(), [next(iter(waiting))]
        while stack:
            if (part := stack.pop()) not in members:
                members.add(part)
                del waiting[part]
                stack += neighbours[part]
        yield _without(group, {*group.targets, *group.found} - members)


def _without_spares(rivals: Group) -> list[Part]:
    """Leaves a shared module only one of its names: the one that the model uses, or the first."""
    known = {key for target in rivals.targets for key in _keys(target)}
    distinct: dict[object, Part] = {}
    for part in sorted(rivals.found, key=lambda part: known.isdisjoint(_keys(part))):
        identities = tuple(weight.key for weight in part.weights.values())
        if not part.is_optional or not known.isdisjoint(_keys(part)):
            distinct.setdefault(part if None in identities else identities, part)
    if len(distinct) < len(rivals.targets):
        return rivals.found
    kept = set(distinct.values())
    return [part for part in rivals.found if part in kept]


def _keys(part: Part) -> set[str]:
    return {spelling for spelling, _ in spellings(part.path, chosen_only=True)}


def _shared_names(rivals: Group) -> dict[str, Group]:
    """Returns each name that both sides have, with the parts under it."""
    ours: defaultdict[str, list[Part]] = defaultdict(list)
    theirs: defaultdict[str, list[Part]] = defaultdict(list)
    for parts, by_key in ((rivals.targets, ours), (rivals.found, theirs)):
        for part in parts:
            for key in _keys(part):
                by_key[key].append(part)
    shared = sorted(ours.keys() & theirs.keys(), key=lambda key: (-len(key), key))
    return {key: rivals._replace(targets=ours[key], found=theirs[key]) for key in shared}


def _by_equal_names(rivals: Group, fits: Fits) -> list[Group]:
    shared = {} if rivals.is_in_order else _shared_names(rivals)
    named = {part for one in shared.values() if len(one.targets) == 1 for part in one.targets}
    # fc0 and fc1 beside fc1 and fc2 may just count from another number.
    unmatched = {key for part in rivals.targets if part not in named for key in _keys(part)}
    recounted = {re.sub(r"\d+", "#", key) for key in unmatched - shared.keys()}
    groups: list[Group] = []
    taken: set[Part] = set()
    for key, group in shared.items():
        if (
            len(rivals.found) > len(group.found) == len(group.targets)
            and re.sub(r"\d+", "#", key) not in recounted
            and taken.isdisjoint(group.targets + group.found)
            and any(map(fits.__contains__, itertools.product(*group[:2])))
        ):
            groups.append(group)
            taken.update(group.targets + group.found)
    return groups


def _by_elimination(rivals: Group, fits: Fits) -> list[Group]:
    couples = list(filter(fits.__contains__, itertools.product(*rivals[:2])))
    choices = Counter(itertools.chain(*couples))
    for target, found in couples if couples[1:] else []:
        if 1 in (choices[target], choices[found]):
            return [rivals._replace(targets=[target], found=[found])]
    return []


def _respects_names(rivals: Group, couples: list[tuple[Part, Part]]) -> bool:
    return rivals.is_in_order or all(
        sum(target in group.targets and found in group.found for target, found in couples)
        == min(len(group.targets), len(group.found))
        for group in _shared_names(rivals).values()
    )


def _by_place(rivals: Group, fits: Fits) -> list[tuple[Part, Part]] | None:
    """Returns pairs with equal paths, as Keras's own loader would, if every part has one."""

    def is_same(target: Part, found: Part) -> bool:
        theirs = list(found.path)
        for item in target.path:
            if theirs and theirs[0].place in (*item.names, *item.in_files):
                theirs.pop(0)
            elif not item.is_container:  # Its items may be filed among the model's layers.
                return False
        return not theirs

    couples = [one for one in itertools.product(*rivals[:2]) if one in fits and is_same(*one)]
    is_one_to_one = len(couples) == len(rivals.targets) == len({*itertools.chain(*couples)}) / 2
    return couples if is_one_to_one and couples[1:] else None


def _forks(parts: list[Part]) -> Iterator[tuple[PathItem, PathItem] | None]:
    """Yields where the path to each part leaves that to the next, or None if it lies inside."""
    for first, second in itertools.pairwise(parts):
        items = zip(first.path, second.path, strict=False)
        yield next(((a, b) for a, b in items if a.names[0] != b.names[0]), None)


def _are_attributes(parts: list[Part]) -> bool:
    return any(fork and fork[0].is_attribute for fork in _forks(parts))


def _order(parts: list[Part]) -> Order:
    orders = (_order_of(*fork) if fork else Order.LISTED for fork in _forks(parts))
    return min(orders, default=Order.CERTAIN)


def _order_of(a: PathItem, b: PathItem) -> Order:
    if a.names[0] in b.upstream or min(a.order, b.order) is Order.CERTAIN:
        return Order.CERTAIN
    stems = {re.sub(r"_?\d+", "", item.counter) for item in (a, b)}
    if a.counter and b.counter and len(stems) == 1:
        is_rising = natural_order(a.counter) < natural_order(b.counter)
        return Order.CERTAIN if is_rising else Order.UNKNOWN
    return min(a.order, b.order)


def _leftovers(unfilled: list[Part], unused: list[Part], source: Source) -> str:
    lines = ["Nothing was assigned, since weights are left over."]
    for title, parts in (("In the model:", unfilled), ("In the source:", unused)):
        lines += [title] * bool(parts) + [f"  {part}"[:300] for part in parts[:MOST_LISTED]]
        lines += [f"  and {len(parts) - MOST_LISTED} more"] * (len(parts) > MOST_LISTED)
    if unfilled and unused:
        lines.append(
            "Build each layer with the source's sizes, directions and `use_bias` (for a "
            "normalization, `center` and `scale`)."
            + " PyTorch lists a kernel's axes in reverse."
            * (source.keras is None)
        )
    if source.keras is None and any(part.kind in CELLS for part in unused):
        lines.append(
            "A PyTorch GRU, LSTM or RNN needs one Keras layer for each of its num_layers, with "
            "units=hidden_size, and inside Bidirectional if bidirectional=True."
        )
    if source.keras is None and all(any(p.kind == "conv" for p in ps) for ps in (unfilled, unused)):
        lines.append("Keras takes the channels last: give the Input as (time steps, channels).")
    if any(
        p.kind == "batch norm" and "weight" in p.weights and "running_mean" not in p.weights
        for p in unused
    ):
        lines.append("No Keras layer computes a BatchNorm with track_running_stats=False.")
    if any(part.name.endswith("bias_k") for part in unused):
        lines.append("No Keras layer computes an attention with add_bias_kv=True.")
    if any("weight_hr" in part.weights for part in unused):
        lines.append("No Keras layer computes an LSTM with `proj_size`.")
    example: dict[str | None, object] = {part.name: None for part in unfilled[:1]}
    example |= {None: [unused[0].name]} if unused else {}
    lines.append(
        'Pair layers with names={"in the model": "in the source"}, or leave them out on purpose, '
        f"as with names={example}."
    )
    return "\n".join(lines)
