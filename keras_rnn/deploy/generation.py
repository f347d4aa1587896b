"""Lets `generate` run a Keras model: by its plan if it has one, and otherwise whole."""

import contextlib
import hashlib
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_rnn.backends import internals
from keras_rnn.deploy.frozen import freeze
from keras_rnn.deploy.names import chosen_names, end_names
from keras_rnn.deploy.plan import frames
from keras_rnn.deploy.plan.decoder import Decoder, feed_of
from keras_rnn.deploy.plan.rewriting import rewritten
from keras_rnn.deploy.requirements import require_built_model
from keras_rnn.layers import mask_guard
from keras_rnn.layers.graph import Graph, functional_of
from keras_rnn.layers.walk import all_layers, recurrent_layers
from keras_rnn.runtime import Frozen, predictors
from keras_rnn.runtime.decoding import Predictor
from keras_rnn.runtime.predictors import Feed, Source, Stepper

_STEPS_WORTH_FREEZING = 300  # Freezing takes about as long as so many steps in Keras.


@dataclass
class _Kept:
    """This is kept for a model from call to call, as `predict` keeps its trace."""

    # A plan holds the layers, and so follows their weights.
    decoders: dict[int, Decoder | None] = field(default_factory=dict)
    digest: bytes = b""  # The rest holds for weights with this digest.
    steps: int = 0
    frozen: Frozen | None = None


_kept = weakref.WeakKeyDictionary[Any, _Kept]()


def source_of(model: keras.Model, prompt: Any, steps: int) -> Source:
    """Freezes the model once it has been asked for enough steps with the same weights."""
    require_built_model(model)
    if (functional := functional_of(model)) is None:
        return _CodeSource(model, prompt)
    kept, digest = _kept.setdefault(functional, _Kept()), hashlib.sha256()
    for weight in model.weights:
        digest.update(np.ascontiguousarray(ops.convert_to_numpy(weight)).view("uint8").data)
    if digest.digest() != kept.digest:
        kept = _kept[functional] = _Kept(kept.decoders, digest.digest())
    kept.steps += steps
    if kept.steps - steps < _STEPS_WORTH_FREEZING <= kept.steps:
        with contextlib.suppress(RuntimeError, ValueError):
            kept.frozen = freeze(model)
    if kept.frozen:
        return predictors.FrozenSource(kept.frozen)
    return _GraphSource(model, functional, kept.decoders)


def _predicted(model: keras.Model, inputs: Any) -> list[np.ndarray]:
    if any(layer.stateful for layer in recurrent_layers(model)):
        raise ValueError(
            f"Cannot generate with '{model.name}': it is stateful, but does not stream. "
            "keras_rnn.streaming(model) says why."
        )
    return [np.asarray(y) for y in tree.flatten(model.predict_on_batch(inputs))]


class _GraphSource:
    def __init__(self, model: keras.Model, functional: Any, decoders: dict[int, Any]) -> None:
        self._model, self._decoders = model, decoders
        self._graph: Graph = rewritten(functional)
        self.names = end_names(chosen_names(functional.input), [], 0)[0]
        self.feeds = [feed_of(self._graph, x) for x in self._graph.inputs]

    def flatten(self, prompt: Any) -> Sequence[Any]:
        structure, names = self._graph.structure, self.names
        if isinstance(prompt, Mapping):
            if isinstance(structure, Mapping) and prompt.keys() == structure.keys():
                return [prompt[key] for key in sorted(structure, key=self._place)]
            if prompt.keys() == set(names):
                return [prompt[name] for name in names]
        elif len(names) == 1:
            return [predictors.without_list(prompt)]
        elif isinstance(prompt, (list, tuple)) and len(prompt) == len(names):
            return prompt
        raise ValueError(f"The prompt must be a list or dict with an array for each of {names}.")

    def _place(self, key: str) -> int:
        return self._graph.inputs.index(tree.flatten(self._graph.structure[key])[0])

    def whole(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return _predicted(self._model, tree.pack_sequence_as(self._graph.structure, inputs))

    def carrying(self, index: int, inputs: list[np.ndarray]) -> Predictor | None:
        known = self._decoders
        if index not in known:
            try:
                feed: Any = self.feeds[index]
                known[index] = Decoder(self._graph, self._graph.inputs[index], feed)
            except ValueError:
                known[index] = None
        if (decoder := known[index]) is None:
            return None
        others = [*zip(self.names, inputs, strict=True)]
        del others[index]
        for value, (name, x) in zip(decoder.inputs, others, strict=True):
            sizes = zip(x.shape[1:], value.shape[1:], strict=False)
            if x.ndim != len(value.shape) or any(b not in (None, a) for a, b in sizes):
                raise ValueError(f"'{name}' must have shape {value.shape}. Received: {x.shape}")
        return _stepper(decoder, [x for _, x in others], len(inputs[index]))


def _stepper(decoder: Decoder, inputs: list[np.ndarray], rows: int) -> Stepper:
    """Runs the encoder. Everything runs eagerly, and leaves the model's variables as they are."""
    pairs = zip(decoder.inputs, inputs, strict=True)
    tensors = {value: ops.convert_to_tensor(x, value.dtype) for value, x in pairs}
    with _inference():
        for call in decoder.encoder:
            results = tree.flatten(frames.as_it_is(call, tensors, 1))
            tensors.update(zip(call.outputs, results, strict=True))

    def step(tokens: np.ndarray, encoded: list[Any], states: list[Any]) -> Any:
        known = dict(zip(decoder.encoded + decoder.states, encoded + states, strict=True))
        known[decoder.tokens] = ops.convert_to_tensor(tokens, decoder.tokens.dtype)
        with _inference():
            decoder.run(decoder.actions, known, tokens.shape[1])
        return ops.convert_to_numpy(known[decoder.scores]), [known[h] for h in decoder.next_states]

    def take(x: Any, rows: np.ndarray) -> Any:
        y = ops.take(x, rows, axis=0)
        if (mask := internals.get_keras_mask(x)) is not None:
            taken = ops.take(mask, rows, axis=0)
            internals.set_keras_mask(
                y, mask_guard.mark(taken) if mask_guard.is_marked(mask) else taken
            )
        return y

    states = [ops.zeros((rows, *state.shape[1:]), state.dtype) for state in decoder.states]
    encoded = [tensors[x] for x in decoder.encoded]
    return Stepper(step, encoded, states, predictors.TOKENS_AT_ONCE, take)


def _inference() -> contextlib.ExitStack:
    contexts = contextlib.ExitStack()
    contexts.enter_context(keras.StatelessScope())
    if keras.backend.backend() == "torch":  # It would keep every step for a gradient.
        import torch

        contexts.enter_context(torch.no_grad())
    return contexts


class _CodeSource:
    """A subclassed model shows no graph, so the prompt tells what it takes."""

    def __init__(self, model: keras.Model, prompt: Any) -> None:
        self._model = model
        self._keys = list(prompt) if isinstance(prompt, Mapping) else None
        self._is_list = predictors.is_list_of_inputs(prompt)
        given = self.flatten(prompt)
        self.names = self._keys or [f"input_{index}" for index in range(len(given))]
        tables = [x.input_dim for x in all_layers(model) if isinstance(x, keras.layers.Embedding)]
        largest = max(tables, default=None)
        self.feeds: list[Any] = [
            Feed(0, x.shape[2], True) if getattr(x, "ndim", 2) == 3 else Feed(0, largest, False)
            for x in given
        ]

    def flatten(self, prompt: Any) -> Sequence[Any]:
        if self._keys:
            return [prompt[key] for key in self._keys]
        return prompt if self._is_list else [prompt]

    def whole(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        named = self._keys and dict(zip(self._keys, inputs, strict=True))
        scores, *_ = _predicted(self._model, named or (inputs if self._is_list else inputs[0]))
        most = max((feed.vocabulary or 2**31) for feed in self.feeds)
        if scores.ndim not in (2, 3) or not 1 < scores.shape[-1] <= most:
            raise ValueError(
                f"Cannot generate with '{self._model.name}': its first output has the shape "
                f"{scores.shape}. It must have a score for each token, on its last axis."
            )
        return [scores]

    def carrying(self, index: int, inputs: list[np.ndarray]) -> None:
        return None
