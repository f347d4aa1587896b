"""Restores the words of `TextVectorization` and the lookup layers.

A `.keras` file has them one to a line, and Keras reads those with `splitlines`, which also breaks
at form feeds, U+0085 and more. So a layer with such a word keeps its vocabulary in its config.
So does one with a word that this system would not write in UTF-8, since Keras uses the locale's
encoding, which on Windows is a code page.
"""

import locale
import os
from collections.abc import Collection
from typing import Any

import keras

from keras_rnn.backends import internals
from keras_rnn.layers.walk import all_layers
from keras_rnn.weights.guards import BUILD_AGAIN
from keras_rnn.weights.keras_config import Entry, all_entries
from keras_rnn.weights.saved import SavedLayer

_LOOKUPS = keras.layers.IntegerLookup, keras.layers.StringLookup
LAYERS = *_LOOKUPS, keras.layers.TextVectorization
_ADVICE = f"{BUILD_AGAIN} Give that layer its vocabulary yourself."
_ESCAPE = os.urandom(8).hex()  # No word of a file begins with it.
_FEATURE = "the vocabularies of saved models"


def restore(layer: Any, saved: SavedLayer) -> None:
    """Gives a layer of a Keras 2 file the stored words, or leaves it those of its config."""
    config = _lookup(layer).get_config()
    try:
        words: Any = None if config["output_mode"] == "tf_idf" else saved.vocabulary()
        words = _decoded(words) if isinstance(words, bytes) else words
    except UnicodeDecodeError:
        raise _refusal(layer.name, "is not UTF-8 text") from None
    if words is None and not config.get("vocabulary"):
        raise _refusal(layer.name, "is not stored in a form that can be read")
    if isinstance(words, str):
        words = _split(words, [config["vocabulary_size"]], layer.name)
    if words is not None:
        _set_words(layer, words)


def escape(members: dict[str, bytes], config: Entry) -> dict[str, bytes]:
    """Returns anew those vocabularies of a Keras 3 file of which Keras would break a word."""
    sizes = [one["config"].get("vocabulary_size") for one in all_entries(config)]
    rewritten = {}
    for name, content in members.items():
        if name.endswith("/vocabulary.txt") and any(sizes):
            words = _split(_decoded(content), sizes, name.split("/")[-2])
            if _are_awkward(words):
                last = _escaped(words[-1]) or _ESCAPE  # Keras would drop an empty last line.
                rewritten[name] = "\n".join([*map(_escaped, words[:-1]), last]).encode()
    return rewritten


def unescape(model: keras.Model) -> None:
    """Undoes `escape` in the model that Keras loaded."""
    for layer in all_layers(model):
        words = layer.get_vocabulary() if isinstance(layer, keras.layers.StringLookup) else []
        if any(word.startswith(_ESCAPE) for word in words):
            _set_words(layer, list(map(_unescaped, words)))


def _decoded(content: bytes) -> str:
    """Decodes what Keras wrote in the locale's encoding: UTF-8, or on Windows a code page."""
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content.decode(locale.getpreferredencoding(False))


def _escaped(word: str) -> str:
    return _ESCAPE + word.encode().hex() if _breaks(word) else word


def _unescaped(word: str) -> str:
    return bytes.fromhex(word[len(_ESCAPE) :]).decode() if word.startswith(_ESCAPE) else str(word)


def _lookup(layer: Any) -> Any:
    is_text = isinstance(layer, keras.layers.TextVectorization)
    return internals.private(layer, "_lookup_layer", _FEATURE) if is_text else layer


def _split(text: str, sizes: Collection[int | None], name: str) -> list[str]:
    """Returns the words of a vocabulary file, which must be as many as one of `sizes`."""
    lines = text.split("\r\n" if text.count("\r\n") == text.count("\n") else "\n")
    if len(lines) in sizes or not any(sizes):
        return lines
    # A model of characters has "\n" as a word, which leaves two empty lines.
    empty = [number for number, line in enumerate(lines) if number and not line]
    for number in empty:
        if number + 1 in empty and len(lines) - 1 in sizes:
            return [*lines[:number], "\n", *lines[number + 2 :]]
    raise _refusal(name, "has line breaks inside its words, so the file cannot tell them apart")


def _set_words(layer: Any, words: list[Any]) -> None:
    lookup = _lookup(layer)
    if isinstance(layer, keras.layers.IntegerLookup):
        words = list(map(int, words))
    elif any(word.endswith("\0") for word in words):
        raise _refusal(layer.name, "has a word that ends in a zero byte, which Keras 3 would drop")
    if lookup.output_mode == "tf_idf":
        lookup.set_vocabulary(words, lookup.idf_weights.numpy()[: len(words)])
        lookup.input_idf_weights = lookup.idf_weights.numpy()[: len(words)]
    else:
        lookup.set_vocabulary(words)
    if lookup.input_vocabulary is not None or _are_awkward(words):
        lookup.input_vocabulary = words
        lookup._has_input_vocabulary = True  # Otherwise `adapt` would leave the old words.


def _breaks(word: str) -> bool:
    as_keras_writes = word.encode(locale.getpreferredencoding(False), "replace")
    return "".join(word.splitlines()) != word or as_keras_writes != word.encode(errors="replace")


def _are_awkward(words: list[Any]) -> bool:
    return words[-1:] == [""] or any(isinstance(word, str) and _breaks(word) for word in words)


def _refusal(name: str, reason: str) -> ValueError:
    return ValueError(f"The vocabulary of layer {name!r} {reason}. {_ADVICE}")
