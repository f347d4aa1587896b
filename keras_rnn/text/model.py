"""The network that predicts the next character."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.layers import GRU, LSTM, SimpleRNN
from keras_rnn.text.alphabet import END, Alphabet, Symbols
from keras_rnn.text.batches import SortedItems, Stretches
from keras_rnn.text.settings import Architecture

_LAYERS = {"gru": GRU, "rnn": SimpleRNN, "lstm": LSTM}
_CHARACTERS_PER_STRETCH = 200_000  # a longer text is scored in several rows, which is faster


class Dense(keras.layers.Dense):
    """One product for all rows, where Keras has one for each. Weight files go by the class name."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        outputs = super().call(tf.reshape(inputs, (-1, inputs.shape[-1])))
        return keras.ops.reshape(outputs, (*keras.ops.shape(inputs)[:-1], self.units))


class CharacterModel:
    """Embedding, recurrent layers, and one logit for each symbol."""

    def __init__(self, alphabet: Alphabet, architecture: Architecture) -> None:
        self.alphabet, self._dropout = alphabet, architecture.dropout
        self.is_classic = architecture.preset == "classic"
        self.dtype = "float64" if self.is_classic else "float32"

        def options(*kernels: str) -> dict[str, Any]:
            small = {kernel: keras.initializers.RandomUniform(0, 0.01) for kernel in kernels}
            return {"dtype": self.dtype, **(small if self.is_classic else {})}

        self.embedding = self._make_embedding(architecture.embedding_size)
        self.recurrent = [
            _LAYERS[architecture.cell](
                architecture.units,
                return_sequences=True,
                return_state=True,
                dropout=architecture.dropout if number > 1 else 0.0,  # the kernel does it for free
                name=f"{architecture.cell}_{number}",
                **options("kernel_initializer", "recurrent_initializer"),
            )
            for number in range(1, architecture.layers + 1)
        ]
        self.output = Dense(len(alphabet), name="logits", **options("kernel_initializer"))
        inputs = keras.Input((None,), dtype="int32")
        self.network = keras.Model(inputs, self._call(inputs, None)[0])
        self.advance = tf.function(self._advance, reduce_retracing=True, autograph=False)
        self._score = tf.function(self._nats, reduce_retracing=True, autograph=False)

    def network_with_state(self, rows: int) -> keras.Model:
        """The same layers, as [inputs, states] -> [logits, states]."""
        inputs = keras.Input((None,), rows, dtype="int32")
        zeros = self.initial_states(rows)
        states = [[keras.Input(s.shape[1:], rows, self.dtype) for s in layer] for layer in zeros]
        return keras.Model([inputs, states], list(self._call(inputs, states)))

    def initial_states(self, rows: int) -> list[list[tf.Tensor]]:
        return [layer.get_initial_state(rows) for layer in self.recurrent]

    def nats_per_character(self, symbols: Symbols, mode: str) -> float:
        """The mean cross-entropy, in which the end of an item or a line counts as a character."""
        if mode == "list":
            batches = SortedItems(symbols).epoch(0, 0)
            nats = sum(float(self._score(x, y, None)[0]) for x, y, _ in batches)
            return nats / len(symbols)
        rows = min(len(symbols) // _CHARACTERS_PER_STRETCH + 1, 32)
        nats, states = 0.0, self.initial_states(rows)
        for x, y, _ in Stretches(symbols, rows).windows(4096 // rows):
            of_window, states = self._score(x, y, states)
            nats += float(of_window)
        return nats / len(symbols)

    def _make_embedding(self, size: int) -> keras.Layer:
        inputs = len(self.alphabet) + 1
        if not self.is_classic:
            return keras.layers.Embedding(inputs, size, mask_zero=True, name="embedding")
        one_hot = np.eye(inputs, len(self.alphabet), k=-1)
        one_hot[END + 1] = 0  # an item starts from a zero vector
        return keras.layers.Embedding(
            *one_hot.shape, weights=one_hot, trainable=False, dtype=self.dtype, name="one_hot"
        )

    def _call(self, inputs: Any, states: Any, *, drops: bool = True) -> tuple[Any, Any]:
        x, new_states = self.embedding(inputs), []
        for layer, state in zip(
            self.recurrent, states or [None] * len(self.recurrent), strict=True
        ):
            x, *state = layer(x, initial_state=state)
            new_states.append(state)
        if drops and self._dropout:  # one mask for all steps, as between the layers
            x = keras.layers.Dropout(self._dropout, noise_shape=(None, 1, None))(x)
        return self.output(x), new_states

    def _advance(self, symbols: tf.Tensor, states: Any) -> tuple[tf.Tensor, Any]:
        """Reads symbols (B, T); returns the logits (B, symbols) of the next, and the new states."""
        logits, states = self._call(symbols + 1, states, drops=False)
        return logits[:, -1], states

    def _nats(self, inputs: tf.Tensor, targets: tf.Tensor, states: Any) -> tuple[tf.Tensor, Any]:
        logits, states = self._call(inputs, states, drops=False)
        nats = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits)
        return tf.reduce_sum(tf.cast(nats, tf.float64)[inputs > 0]), states
