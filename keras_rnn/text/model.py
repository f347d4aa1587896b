"""Builds the network that predicts the next character."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.layers import GRU, LSTM, SimpleRNN
from keras_rnn.runtime.decoding import Predictor
from keras_rnn.runtime.predictors import TOKENS_AT_ONCE, Stepper
from keras_rnn.text.alphabet import END, Alphabet, Symbols
from keras_rnn.text.batches import sorted_items, stretches
from keras_rnn.text.settings import Architecture

_LAYERS = {"gru": GRU, "rnn": SimpleRNN, "lstm": LSTM}
_CHARACTERS_PER_STRETCH = 200_000  # A longer text is scored in several rows, which is faster.
_NUMBERS_PER_BATCH = 2**23  # A batch's logits and states take 32 MB, which a step copies.


class Dense(keras.layers.Dense):
    """Makes one product where Keras makes one for each row. Weight files go by the class name."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        outputs = super().call(tf.reshape(inputs, (-1, inputs.shape[-1])))
        return keras.ops.reshape(outputs, (*keras.ops.shape(inputs)[:-1], self.units))


class WithoutPadding(keras.Layer):
    """Joins the valid steps of several outputs (B, T, H) into (1, N, H), by the inputs (B, T)."""

    def call(self, outputs: list[tf.Tensor], inputs: list[tf.Tensor]) -> tf.Tensor:
        valid = [tf.gather_nd(x, tf.where(i > 0)) for x, i in zip(outputs, inputs, strict=True)]
        return tf.concat(valid, 0)[None]

    def compute_mask(self, *_: Any) -> None:
        return None


class CharacterModel:
    """The network has an embedding, recurrent layers, and a last layer with each symbol's logit."""

    def __init__(
        self, alphabet: Alphabet, architecture: Architecture, weights: Sequence[np.ndarray] = ()
    ) -> None:
        self.alphabet = alphabet
        per_step = len(alphabet) + architecture.units * architecture.layers
        self.max_steps = max(_NUMBERS_PER_BATCH // per_step, 1)  # It bounds a batch's B x T.
        self.is_classic = architecture.is_classic
        self.dtype = architecture.dtype

        def options(*kernels: str) -> dict[str, Any]:
            small = {kernel: keras.initializers.RandomUniform(0, 0.01) for kernel in kernels}
            return {"dtype": self.dtype, **(small if self.is_classic else {})}

        self.embedding = self._make_embedding(architecture.embedding_size)
        self.recurrent = [
            _LAYERS[architecture.cell](
                architecture.units,
                return_sequences=True,
                return_state=True,
                dropout=architecture.dropout if number > 1 else 0.0,  # The kernel does it for free.
                name=f"{architecture.cell}_{number}",
                **options("kernel_initializer", "recurrent_initializer"),
            )
            for number in range(1, architecture.layers + 1)
        ]
        self.output = Dense(len(alphabet), name="logits", **options("kernel_initializer"))
        # All steps share one mask, as they do between the layers.
        self._dropout = keras.layers.Dropout(architecture.dropout, noise_shape=(None, 1, None))
        inputs = keras.Input((None,), dtype="int32")
        self.network = keras.Model(inputs, self._call(inputs, None)[0])
        if weights:
            self.network.set_weights(weights)
        self._advanced = tf.function(self._advance, reduce_retracing=True, autograph=False)
        self._score = tf.function(self._nats, reduce_retracing=True, autograph=False)

    def network_with_state(self, rows: int) -> keras.Model:
        """Returns the same layers as a model from [inputs, states] to [logits, states]."""
        inputs = keras.Input((None,), rows, dtype="int32")
        zeros = self.initial_states(rows)
        states = [[keras.Input(s.shape[1:], rows, self.dtype) for s in layer] for layer in zeros]
        return keras.Model([inputs, states], list(self._call(inputs, states)))

    def network_for_long_and_short(self) -> keras.Model:
        """Returns the same layers as a model for `batches.long_and_short`, without padding."""
        inputs = [keras.Input((None,), dtype="int32") for _ in range(2)]
        outputs = [self._dropout(self._recur(x, None)[0]) for x in inputs]
        return keras.Model(tuple(inputs), self.output(WithoutPadding()(outputs, inputs)))

    def initial_states(self, rows: int) -> list[list[tf.Tensor]]:
        return [layer.get_initial_state(rows) for layer in self.recurrent]

    def predictor(self) -> Predictor:
        def step(symbols: Symbols, _: Any, states: list[Any]) -> tuple[np.ndarray, list[Any]]:
            logits, new = self._advanced(symbols, keras.tree.pack_sequence_as(zeros, states))
            return logits.numpy(), keras.tree.flatten(new)

        zeros = self.initial_states(1)
        return Stepper(step, [], keras.tree.flatten(zeros), TOKENS_AT_ONCE, tf.gather)

    def nats_per_character(self, symbols: Symbols, mode: str) -> float:
        """Returns the mean cross-entropy. The end of an item or a line counts as a character."""
        if mode == "list":
            batches = sorted_items(symbols, self.max_steps)
            nats = sum(float(self._score(x, y, None)[0]) for x, y, _ in batches)
            return nats / len(symbols)
        rows = min(len(symbols) // _CHARACTERS_PER_STRETCH + 1, 32)
        nats, states = 0.0, self.initial_states(rows)
        for x, y, _ in stretches(symbols, rows, max(min(self.max_steps, 4096) // rows, 1)):
            of_window, states = self._score(x, y, states)
            nats += float(of_window)
        return nats / len(symbols)

    def _make_embedding(self, size: int) -> keras.Layer:
        inputs = len(self.alphabet) + 1
        if not self.is_classic:
            return keras.layers.Embedding(inputs, size, mask_zero=True, name="embedding")
        one_hot = np.eye(inputs, len(self.alphabet), k=-1)
        one_hot[END + 1] = 0  # An item starts from a zero vector.
        return keras.layers.Embedding(
            *one_hot.shape, weights=one_hot, trainable=False, dtype=self.dtype, name="one_hot"
        )

    def _call(self, inputs: Any, states: Any) -> tuple[Any, Any]:
        x, states = self._recur(inputs, states)
        return self.output(self._dropout(x)), states

    def _recur(self, inputs: Any, states: Any) -> tuple[Any, Any]:
        x, new_states = self.embedding(inputs), []
        for layer, state in zip(
            self.recurrent, states or [None] * len(self.recurrent), strict=True
        ):
            x, *state = layer(x, initial_state=state)
            new_states.append(state)
        return x, new_states

    def _advance(self, symbols: tf.Tensor, states: Any) -> tuple[tf.Tensor, Any]:
        """Reads symbols (B, T); returns the logits (B, symbols) of the next, and the new states."""
        x, states = self._recur(symbols + 1, states)
        return self.output(x[:, -1]), states

    def _nats(self, inputs: tf.Tensor, targets: tf.Tensor, states: Any) -> tuple[tf.Tensor, Any]:
        x, states = self._recur(inputs, states)
        nats = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, self.output(x))
        return tf.reduce_sum(tf.cast(nats, tf.float64)[inputs > 0]), states
