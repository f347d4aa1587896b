"""Has a model read a prompt and then token after token, in the fastest way that it allows."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from keras_rnn.runtime.decoding import Predictor

if TYPE_CHECKING:
    from keras_rnn.runtime.frozen import Frozen

TOKENS_AT_ONCE = 256  # A prompt is read in parts, since each of its tokens may get its scores.


class Feed(NamedTuple):
    """A feed describes an input that can take the tokens that an output scores."""

    output: int
    vocabulary: int | None  # The input takes the tokens below this.
    is_one_hot: bool
    window: int | None = None  # The model sees only so many of the latest tokens.
    scores_each_step: bool = True
    gives_probabilities: bool | None = None  # With None, the scores must tell.
    stream_output: int | None = None  # A frozen model's stream gives the scores here.
    first_part: int | None = None  # This part of its file is the encoder, and the next a step.


class Source(Protocol):
    """A source is a model as `generate` sees it, with flat lists of inputs and outputs."""

    names: list[str]
    feeds: list[Feed | str]  # A text says why that input cannot take the new tokens.

    def flatten(self, prompt: Any) -> Sequence[Any]: ...

    def whole(self, inputs: list[np.ndarray]) -> Sequence[np.ndarray]: ...

    def carrying(self, index: int, inputs: list[np.ndarray]) -> Predictor | None:
        """Returns a predictor that carries its states, and has read nothing of that input yet."""


class Continuation:
    """This predictor carries states while that gives the model's result, and else runs it whole."""

    def __init__(self, source: Source, prompt: Any, feed: int | str | None) -> None:
        given = source.flatten(prompt)
        self._source, self._index = source, _index_of(source, prompt, given, feed)
        self._inputs = list(map(_as_array, given))
        self.feed: Feed = source.feeds[self._index]  # type: ignore[assignment]
        self.prompt = _checked(self._inputs[self._index], self.feed, source.names[self._index])
        if len({x.shape[:1] for x in self._inputs}) > 1:
            shapes = dict(zip(source.names, (x.shape for x in self._inputs), strict=True))
            raise ValueError(
                f"Each input of the prompt needs equally many rows. Received: {shapes}"
            )
        has_room = self.feed.window is None or self.prompt.shape[1] < self.feed.window
        self._carried = source.carrying(self._index, self._inputs) if has_room else None
        self._inputs[self._index] = self._encoded(self.prompt[:, :0])

    def read(self, tokens: np.ndarray) -> np.ndarray:
        window, tokens = self.feed.window, self._encoded(tokens)
        if self._carried and window is None:
            return self._carried.read(tokens)
        seen = np.concatenate([self._inputs[self._index], tokens], axis=1, dtype=tokens.dtype)
        if self._carried and window and seen.shape[1] <= window:
            self._inputs[self._index] = seen
            return self._carried.read(tokens)
        self._carried, self._inputs[self._index] = None, seen[:, -window:] if window else seen
        inputs, missing = [*self._inputs], max((window or 0) - seen.shape[1], 0)
        if missing:
            inputs[self._index] = np.pad(seen, [(0, 0), (0, missing), (0, 0)][: seen.ndim])
        scores = self._source.whole(inputs)[self.feed.output]
        return scores[:, -1 - missing] if scores.ndim == 3 else scores

    def keep(self, rows: np.ndarray) -> None:
        if self._carried:
            self._carried.keep(rows)
        if not self._carried or self.feed.window:
            self._inputs = [x[rows] for x in self._inputs]

    def _encoded(self, tokens: np.ndarray) -> np.ndarray:
        if tokens.ndim == 3 or not self.feed.is_one_hot:
            return np.ascontiguousarray(tokens, np.float32 if tokens.ndim == 3 else np.int32)
        return (tokens[..., None] == np.arange(self.feed.vocabulary or 0)).astype(np.float32)


def _index_of(source: Source, prompt: Any, given: Sequence[Any], feed: int | str | None) -> int:
    """Returns the place among the model's inputs of the one that gets the new tokens."""
    names, count = source.names, len(given)
    order, by_name = [*range(count)], {name: index for index, name in enumerate(names)}
    if count > 1 and isinstance(prompt, Mapping):  # The model's own order may be alphabetical.
        places = source.flatten({key: _Key(key) for key in prompt})
        by_name |= {place.key: index for index, place in enumerate(places)}
        order = [by_name[key] for key in prompt]
    if feed is None:
        index = next((i for i in order[::-1] if isinstance(source.feeds[i], Feed)), order[-1])
    elif isinstance(feed, str) and feed in by_name:
        index = by_name[feed]
    elif isinstance(feed, (int, np.integer)) and -count <= feed < count:
        index = order[feed]
    else:
        raise ValueError(
            f"`feed` must be the position or name of one of {names}. Received: {feed!r}"
        )
    if isinstance(reason := source.feeds[index], str):
        raise ValueError(f"Cannot generate tokens for the input '{names[index]}': {reason}.")
    return index


class _Key:
    def __init__(self, key: Any) -> None:
        self.key = key


def _as_array(x: Any) -> np.ndarray:
    try:
        return np.asarray(x.detach().cpu() if hasattr(x, "detach") else x)
    except ValueError:
        raise ValueError(
            "The rows of the prompt differ in length. Pad them at the start, for a model with "
            "mask_zero=True, or call `generate` for each length."
        ) from None


def _checked(prompt: np.ndarray, feed: Feed, name: str) -> np.ndarray:
    """Returns tokens (B, T), or vectors (B, T, vocabulary) if the model takes those."""

    def refusal(reason: str) -> ValueError:
        return ValueError(f"The prompt for '{name}' {reason}.")

    if prompt.dtype.kind not in "biuf":
        raise refusal(f"must hold token numbers, and has {prompt.dtype}. Encode the text first")
    if prompt.ndim not in (2, 3) or prompt.shape[2:] not in ((), (feed.vocabulary,)):
        advice = ". Add the batch axis, as in prompt[None]" * (prompt.ndim == 1)
        raise refusal(
            f"must be tokens (batch, length) or one-hot vectors (batch, length, "
            f"{feed.vocabulary or 'vocabulary'}), and has the shape {prompt.shape}{advice}"
        )
    if prompt.size == 0:
        raise refusal(f"is empty, with the shape {prompt.shape}. Give each row a start token")
    if feed.window and prompt.shape[1] < feed.window and not feed.scores_each_step:
        raise refusal(
            f"has {prompt.shape[1]} tokens, and the model's Input takes {feed.window}. Pad it as "
            f"in training, as with keras.utils.pad_sequences(prompt, {feed.window})"
        )
    if prompt.ndim == 3 and feed.is_one_hot:
        return prompt
    if prompt.ndim == 3:
        if not (np.isin(prompt, (0, 1)).all() and (prompt.sum(2) == 1).all()):
            raise refusal("has vectors that are not one-hot. Pass token numbers")
        return prompt.argmax(2)
    if prompt.dtype.kind == "f" and (prompt != np.round(prompt)).any():
        raise refusal("has numbers that are not whole. Pass token numbers")
    limit = feed.vocabulary or 2**31
    if (least := prompt.min()) < 0 or prompt.max() >= limit:
        token = least if least < 0 else prompt.max()
        raise refusal(f"has the token {token}, and the model knows only 0 to {limit - 1}")
    return prompt


class Stepper:
    """This predictor passes an encoder's results and its own states to a function of tokens.

    `step` returns the scores and the next states, and `take` some rows of an array.
    """

    def __init__(
        self,
        step: Callable[[np.ndarray, list[Any], list[Any]], tuple[np.ndarray, list[Any]]],
        encoded: list[Any],
        states: list[Any],
        tokens_at_once: int = 1,
        take: Callable[[Any, np.ndarray], Any] = np.ndarray.__getitem__,
    ) -> None:
        self._step, self._encoded, self._states = step, encoded, states
        self._at_once, self._take = tokens_at_once, take
        self._origins = np.arange(len(encoded[0]) if encoded else 0)

    def read(self, tokens: np.ndarray) -> np.ndarray:
        for first in range(0, tokens.shape[1], self._at_once):
            part = tokens[:, first : first + self._at_once]
            scores, self._states = self._step(part, self._encoded, self._states)
        return scores[:, -1] if scores.ndim == 3 else scores

    def keep(self, rows: np.ndarray) -> None:
        self._states = [self._take(state, rows) for state in self._states]
        # Beams mostly trade places within their own source, which leaves the encoder's as they are.
        if self._encoded and not np.array_equal(self._origins, self._origins[rows]):
            self._encoded = [self._take(x, rows) for x in self._encoded]
            self._origins = self._origins[rows]


class Streamer:
    """This predictor is a frozen model's stream."""

    def __init__(self, frozen: "Frozen", rows: int, output: int = 0) -> None:
        self._frozen, self._rows, self._output = frozen, rows, output
        self._stream = frozen.stream(rows)

    def read(self, tokens: np.ndarray) -> np.ndarray:
        for first in range(0, tokens.shape[1] - 1, TOKENS_AT_ONCE):
            self._stream.run(tokens[:, :-1][:, first : first + TOKENS_AT_ONCE])
        outputs = self._stream(tokens[:, -1])
        if isinstance(outputs, np.ndarray):
            return outputs
        return self._stream._outputs.flatten(outputs, with_time=False)[self._output]

    def keep(self, rows: np.ndarray) -> None:
        states = [state[rows] for state in self._stream.states]
        if len(rows) != self._rows:
            self._rows, self._stream = len(rows), self._frozen.stream(len(rows))
        self._stream._assign(tuple(states))


class FrozenSource:
    def __init__(self, frozen: "Frozen") -> None:
        if frozen._feeds is None:
            raise ValueError(
                "This model was frozen by an earlier keras_rnn, which did not record the length "
                "of its Input. Freeze it again to generate with it."
            )
        self._frozen, self.feeds = frozen, frozen._feeds
        self.names = [port.name for port in frozen._inputs.items]

    def flatten(self, prompt: Any) -> Sequence[Any]:
        is_single = len(self.names) == 1 and not isinstance(prompt, Mapping)
        return [without_list(prompt)] if is_single else self._frozen._inputs.flatten(prompt, True)

    def whole(self, inputs: list[np.ndarray]) -> Sequence[np.ndarray]:
        return self._frozen._run(inputs)

    def carrying(self, index: int, inputs: list[np.ndarray]) -> Predictor | None:
        feed: Any = self.feeds[index]
        if feed.stream_output is not None:
            return Streamer(self._frozen, len(inputs[0]), feed.stream_output)
        return None if feed.first_part is None else stepper_of(self._frozen, index, inputs)


def is_list_of_inputs(prompt: Any) -> bool:
    """Tells a list of arrays from a list that holds the rows of one."""
    is_filled = isinstance(prompt, (list, tuple)) and len(prompt) > 0
    return is_filled and getattr(prompt[0], "ndim", 0) > 1


def without_list(prompt: Any) -> Any:
    """Returns the one input of a model, which may come in a list."""
    return prompt[0] if is_list_of_inputs(prompt) and len(prompt) == 1 else prompt


def stepper_of(frozen: "Frozen", index: int, inputs: Sequence[Any]) -> Stepper:
    """Runs the encoder in a frozen model's file on all inputs but one, which the decoder takes."""
    feed: Any = (frozen._feeds or [])[index]
    encoder, decoder = frozen._parts[feed.first_part : feed.first_part + 2]
    encoded = encoder.run([x for place, x in enumerate(inputs) if place != index])
    ports = decoder.inputs[1 + len(encoded) :]
    states = [np.zeros((len(encoded[0]), *port.shape), np.float32) for port in ports]

    def step(token: np.ndarray, encoded: list[Any], states: list[Any]) -> Any:
        scores, *states = decoder.run([token, *encoded, *states])
        return scores, states

    return Stepper(step, encoded, states)
