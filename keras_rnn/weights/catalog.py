"""Lists a source's recurrent layers by name, and applies the user's hints to one that is read.

A layer is read only when it is asked for.
"""

import dataclasses
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from keras_rnn.weights.core import EQUATIONS, SIZES, RNNWeights, float_dtype, questions_of, stacked

MERGE_MODES = "concat", "sum", "mul", "ave", "none"
NEW_SLOPE = "keras3_hard_sigmoid"  # This hint serves where "hard_sigmoid" could mean either.
TRAINING_STATE = "(training state)"  # It names an optimizer's slot, a metric or a counter.
# PyTorch's optimizers number their parameters, under whatever key a checkpoint gave them.
_TRAINING_NAME = re.compile(r"(^|\.)(state\.\d+\.\w+$|param_groups\.)")
_MOST_NAMED = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hints:
    """These are what the user tells where the source cannot. One that is left out is None."""

    cell: str | None = None
    input_size: int | None = None
    hidden_size: int | None = None
    num_layers: int | None = None
    bidirectional: bool | None = None
    dtype: Any = None
    activation: str | None = None
    recurrent_activation: str | None = None
    reset_after: bool | None = None
    reverse: bool | None = None
    merge_mode: str | None = None  # Only a Keras Bidirectional has one.

    def __post_init__(self) -> None:
        if self.merge_mode not in (None, *MERGE_MODES):
            raise ValueError(
                f"`merge_mode` must be one of {MERGE_MODES}. Received: {self.merge_mode!r}"
            )

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Hints":
        return cls(**{field.name: arguments[field.name] for field in dataclasses.fields(cls)})

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def settle(
        self,
        cell: str,
        layers: Sequence[Sequence[Sequence[Any]]],
        *,
        known: Mapping[str, Any] | None = None,
        guessed: Mapping[str, Any] | None = None,
        asked: Mapping[str, str] | None = None,
    ) -> RNNWeights:
        """Returns weights with the `known` equations. A hint, or else the guess, fills each gap.

        `asked` has a question for each hint that is too uncertain to be left to a guess.
        """
        given, guessed, asked = self.given(), dict(guessed or {}), dict(asked or {})
        if cell == "rnn" and (name := "activation") not in (known or {}):
            guessed[name] = "tanh"
            asked[name] = question("a simple RNN's activation", name, "tanh", "relu")
        facts = {name: given.get(name, guess) for name, guess in guessed.items()}
        facts |= {name: "hard_sigmoid" for name in facts if facts[name] == NEW_SLOPE}
        facts.update(known or {})
        if self.reverse is not None and len(layers[0]) == 1:
            facts["reverse"] = self.reverse  # The same weights serve either direction.
        w = RNNWeights(cell, layers, **{name: facts[name] for name in EQUATIONS if name in facts})
        w.assumed = {name: guess for name, guess in guessed.items() if name not in given}
        questions_of(w).extend(text for name, text in asked.items() if name not in given)
        return w

    def check(self, w: RNNWeights) -> None:
        """Refuses a hint that the source contradicts."""
        for name, hint in self.given().items():
            if name == "merge_mode" and not w.bidirectional:
                continue  # One direction was asked for, since the two are not concatenated.
            found = "concat" if name == "merge_mode" else getattr(w, name)
            same = [float_dtype(hint)] if name == "dtype" else [hint, f"keras2_{hint}"]
            if found not in same and (hint, found) != (NEW_SLOPE, "hard_sigmoid"):
                fact = f"a {w.cell} has no {name}" if found is None else f"its {name} is {found}"
                raise ValueError(f"{name}={hint!r} was given, but {fact}. Leave that hint out.")


Reader = Callable[[Hints], RNNWeights]
Unread = dict[Any, str]  # It maps a tensor's key in its file to its name for the user.


class Catalog(dict[str, Reader]):
    def __init__(
        self, layers: Mapping[str, Reader] | None = None, unread: Unread | None = None
    ) -> None:
        super().__init__(layers or {})
        self.unread = {} if unread is None else unread  # A reader removes those that it uses.
        self.unlisted: dict[str, Reader] = {}  # These are the layers' other names, and their parts.


class Unlisted(str):
    """This name can be asked for, but `inspect` and `load_all` leave it out."""


def take(unread: Unread, keys: Iterable[Any]) -> None:
    for key in keys:
        unread.pop(key, None)


def left_behind(names: Iterable[str]) -> str:
    """Returns one short sentence about these tensors, or nothing if there are none."""
    names = list(names)
    own = [name for name in names if name != TRAINING_STATE and not _TRAINING_NAME.search(name)]
    groups = [(name, 1) for name in own]
    for depth in (None, 2, 1):  # It groups them by ever shorter beginnings, until they are few.
        if len(groups) > _MOST_NAMED:
            groups = _grouped(own, depth)
    parts = [text[:100] for text, _ in groups[:_MOST_NAMED]]
    if hidden := sum(count for _, count in groups[_MOST_NAMED:]):
        parts.append(f"and {hidden} more")
    if training := len(names) - len(own):
        parts.append(f"{training} of training state (optimizer, metrics, counters)")
    count = f"{len(names)} tensor" + "s" * (len(names) > 1)
    return f"Left behind {count}: {', '.join(parts)}." if names else ""


def _grouped(names: list[str], depth: int | None) -> list[tuple[str, int]]:
    """Returns groups such as ("head.* (2)", 2), for "head.weight" and "head.bias"."""
    groups = defaultdict(list)
    for name in names:
        groups["".join(re.findall(r"[^/.]*[/.]", name)[:depth]) or name].append(name)
    return [
        (f"{start}* ({len(own)})" if own[1:] else own[0], len(own)) for start, own in groups.items()
    ]


class Unconvertible(ValueError):
    """The layer is sound, but `RNNWeights` lacks its equations. `inspect` still lists its sizes."""

    def __init__(self, reason: str, sizes: Sequence[Any] = ()) -> None:
        super().__init__(reason)
        self.sizes = dict(zip(SIZES, sizes, strict=False))


def extra_weights(owner: str, names: Sequence[str], sizes: Sequence[Any] = ()) -> Unconvertible:
    listed = ", ".join(map(repr, names[:6])) + f" and {len(names) - 6} more" * (len(names) > 6)
    return Unconvertible(
        f"The {owner} also holds {listed}, so it is no plain GRU, LSTM or simple RNN, and no other "
        "format has a place for that. If it plays no part in the recurrence, leave it out.",
        sizes,
    )


def catalog_of(entries: Iterable[tuple[str, Reader]], unread: Unread | None = None) -> Catalog:
    """Numbers repeated names, and joins the layers that `layer_names` named into their stack."""
    seen: Counter[str] = Counter()
    layers = Catalog(unread=unread)
    unlisted = defaultdict(list)
    stacks: defaultdict[tuple[str, int], list[str]] = defaultdict(list)
    for name, reader in entries:
        if isinstance(name, Unlisted):
            unlisted[name].append(reader)
            continue
        seen[name] += 1
        name = name if seen[name] == 1 else f"{name}#{seen[name]}"
        layers[name] = reader
        if match := re.fullmatch(r"(.+)_layer_\d+_of_(\d+)", name):
            stacks[match[1], int(match[2])].append(name)
    for (name, depth), members in stacks.items():
        in_order = sorted(members, key=natural_order)
        if name in layers:
            continue
        if len(members) == depth and in_order == layer_names(name, depth):
            layers[name] = functools.partial(read_stack, [layers.pop(part) for part in in_order])
        else:
            layers[name] = refusal(
                f"Of its {depth} layers, the file has only {', '.join(in_order)}. If it is "
                "damaged, copy it again. For a layer alone, give that layer's name."
            )
    layers.unlisted = {name: only for name, (only, *more) in unlisted.items() if not more}
    return layers


def layer_names(name: str, depth: int) -> list[str]:
    """Returns the names under which a format holds a stack as separate layers."""
    return [name] if depth == 1 else [f"{name}_layer_{n + 1}_of_{depth}" for n in range(depth)]


def natural_order(name: str) -> list[str | int]:
    """Sorts gru_2 before gru_10."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", name))]


def refusal(reason: str) -> Reader:
    """Returns the reader of a layer that is listed but cannot be read."""

    def refuse(_: Hints) -> NoReturn:
        raise Unconvertible(reason)

    return refuse


def read_stack(readers: Sequence[Reader], hints: Hints) -> RNNWeights:
    parts = [reader(hints) for reader in readers]
    return parts[0] if len(parts) == 1 else stacked(parts)


def read(layers: Catalog, name: str | Sequence[str] | None, hints: Hints) -> RNNWeights:
    """Reads the only layer, the one with that name, or a stack of those with these names."""
    require_layers(layers)
    names: Sequence[str | None] = [name] if isinstance(name, str) else name or [None]
    w = read_stack([_reader(layers, one) for one in names], hints)
    hints.check(w)
    return w


def question(what: str, hint: str, *answers: Any) -> str:
    """Asks for a hint that has these common values."""

    def as_flag(answer: Any) -> str:
        if isinstance(answer, bool):
            return flag(hint if answer else f"no_{hint}")
        return f"{flag(hint)} {answer}"

    choices = " or ".join(f"{hint}={answer!r} ({as_flag(answer)})" for answer in answers)
    return f"It does not record {what}. Give {choices}, as in the code that made it."


def plain_cell_question(problem: str, cell: str) -> str:
    """Asks the user to confirm that the stock cell is all that counts."""
    return f"{problem} To take the plain {cell} alone, give cell={cell!r} (--cell {cell})."


def answered(w: RNNWeights) -> RNNWeights:
    """Refuses weights for which a hint is still needed."""
    if questions_of(w):
        raise ValueError(" ".join(questions_of(w)))
    return w


def assumptions(assumed: Mapping[str, Any], source: str = "the file") -> str:
    """Returns the sentences that name each guess, and the hint that would replace it."""
    return (
        f"Assumed {spelled(assumed)}, which {source} does not record. To confirm or change that, "
        f"give {', '.join(f'{name} ({flag(name)})' for name in assumed)}."
    ) + " `reverse` is the direction: true for go_backwards." * ("reverse" in assumed)


def require_layers(layers: Catalog) -> None:
    if not layers:
        raise ValueError(
            "Found no GRU, LSTM or simple RNN. One that was quantized, written out as single "
            "operations, or exported without the names of its variables is not recognised: use "
            "the model that it was made from."
        )


def _reader(layers: Catalog, name: str | None) -> Reader:
    """Returns a layer's reader. A unique end of its name will do, so `gru` finds `module.gru`."""
    if name is not None and (reader := layers.get(name) or layers.unlisted.get(name)):
        return reader
    matches = [key for key in layers if name is None or key.endswith((f".{name}", f"/{name}"))]
    if len(matches) == 1:
        return layers[matches[0]]
    problem = f"{len(matches)} recurrent layers" if matches else f"no recurrent layer {name!r}"
    choices = ", ".join(map(repr, matches or layers))
    raise ValueError(f"Found {problem}. Choose with name (--name) among: {choices}.")


def spelled(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
