"""Makes seeded language models and translators of stock layers, and has the plain loop for them."""

import keras
import numpy as np
from keras import layers, ops

SIZE = 7  # So many tokens there are.


def sharpened(model, seed):
    """Large weights make each token depend on those long before it."""
    random = np.random.default_rng(seed)
    for weight in model.weights:
        weight.assign(random.normal(0, 0.8, weight.shape))
    return model


def language_model(seed):
    """Returns a model, its window, and whether it takes one-hot vectors."""
    random = np.random.default_rng(seed)
    window, is_one_hot = [None, 5, None][seed % 3], seed % 4 == 1
    inputs = keras.Input((window, SIZE) if is_one_hot else (window,))
    x = inputs if is_one_hot else layers.Embedding(SIZE, 4, mask_zero=seed % 4 == 2)(inputs)
    if seed % 4 != 2 and (padding := random.choice(["", "causal", "causal", "same"])):
        x = layers.Conv1D(4, 3, padding=str(padding), activation="tanh")(x)
    kinds = [layers.GRU, layers.LSTM, layers.SimpleRNN]
    if random.random() < 0.5:
        first = random.choice(kinds)(5, return_sequences=True)
        x = layers.Dropout(0.3)((layers.Bidirectional(first) if seed % 7 == 6 else first)(x))
    x = random.choice(kinds)(6, return_sequences=bool(seed % 2))(x)
    scores = layers.Dense(SIZE, random.choice([None, "softmax", "log_softmax"]))(x)
    return sharpened(keras.Model(inputs, scores), seed), window, is_one_hot


class Bahdanau(keras.Layer):
    def build(self, *_):
        self.w, self.v = self.add_weight((6, 6)), self.add_weight((6, 1))

    def call(self, query, memory):
        both = ops.tanh(ops.matmul(query, self.w)[:, :, None] + memory[:, None])
        weights = ops.softmax(ops.matmul(both, self.v)[..., 0])
        return ops.matmul(weights, memory)


def luong(query, memory):
    weights = layers.Activation("softmax")(layers.Dot(2)([query, memory]))
    return layers.Dot((2, 1))([weights, memory])


ATTENTION = {
    "none": None,
    "Attention": lambda query, memory: layers.Attention(use_scale=True)([query, memory]),
    "AdditiveAttention": lambda query, memory: layers.AdditiveAttention()([query, memory]),
    "MultiHeadAttention": lambda query, memory: layers.MultiHeadAttention(2, 3)(query, memory),
    "Dot": luong,
    "own": lambda query, memory: Bahdanau()(query, memory),
}


def translator(attention, lengths=(None, None), seed=0):
    source = keras.Input(lengths[:1], dtype="int32", name="source")
    target = keras.Input(lengths[1:], dtype="int32", name="decoded")
    is_masked = attention not in ("Dot", "own")
    encoder = layers.Bidirectional(layers.GRU(3, return_sequences=True, return_state=True))
    memory, *states = encoder(layers.Embedding(SIZE, 4, mask_zero=is_masked)(source))
    x = layers.Embedding(SIZE, 4)(target)
    x = layers.GRU(6, return_sequences=True)(x, initial_state=layers.Concatenate()(states))
    if ATTENTION[attention]:
        x = layers.Concatenate()([x, ATTENTION[attention](x, memory)])
    return sharpened(keras.Model([source, target], layers.Dense(SIZE, "softmax")(x)), seed)


def next_scores(model, tokens, window=None, is_one_hot=False, others=()):
    """Runs the whole prefix. A short one is padded at the end, and a long one slides."""
    tokens = tokens[:, -window:] if window else tokens
    last, missing = tokens.shape[1] - 1, (window or tokens.shape[1]) - tokens.shape[1]
    x = np.pad(tokens, [(0, 0), (0, missing)])
    x = np.eye(SIZE, dtype="float32")[x] if is_one_hot else x
    if is_one_hot:
        x[:, last + 1 :] = 0
    scores = ops.convert_to_numpy(model([*others, x] if others else x))
    return scores[:, last] if scores.ndim == 3 else scores


def plain_loop(model, prompt, steps, *arguments, **options):
    tokens = np.asarray(prompt, "int32")
    for _ in range(steps):
        best = next_scores(model, tokens, *arguments, **options).argmax(1)
        tokens = np.column_stack([tokens, best]).astype("int32")
    return tokens[:, -steps:]
