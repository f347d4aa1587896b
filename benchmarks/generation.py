"""Times `generate` beside the plain loop around stock Keras's `predict`, in turns.

Each row is 20 greedy tokens for one prompt of 10. All contenders must give the same tokens.
"""

import argparse
import functools
import os
from collections.abc import Callable
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
from harness import in_turns
from keras import layers

import keras_rnn

STEPS, PROMPT = 20, 10


def language_model(size: int, recurrent: Any, window: int | None = None) -> keras.Model:
    stack = [layers.Embedding(size, 32), recurrent, layers.Dense(size, "softmax")]
    return keras.Sequential([keras.Input((window,), dtype="int32"), *stack])


def translator(size: int, units: int) -> keras.Model:
    source, target = (keras.Input((None,), dtype="int32") for _ in range(2))
    encoder = layers.GRU(units, return_sequences=True, return_state=True)
    memory, state = encoder(layers.Embedding(size, 32)(source))
    x = layers.Embedding(size, 32)(target)
    x = layers.GRU(units, return_sequences=True)(x, initial_state=state)
    x = layers.Concatenate()([x, layers.Attention()([x, memory])])
    return keras.Model([source, target], layers.Dense(size, "softmax")(x))


MODELS = {
    "GRU 64, 30 characters": lambda: language_model(30, layers.GRU(64)),
    "LSTM 128, 100 characters": lambda: language_model(100, layers.LSTM(128)),
    "LSTM 256, 2,000 words": lambda: language_model(2000, layers.LSTM(256)),
    "LSTM 128, a window of 10": lambda: language_model(100, layers.LSTM(128), PROMPT),
    "Translator with attention, GRU 64": lambda: translator(100, 64),
}


def plain_loop(model: keras.Model, prompt: list[np.ndarray]) -> np.ndarray:
    *others, tokens = prompt
    window = model.inputs[-1].shape[1]
    for _ in range(STEPS):
        seen = tokens[:, -window:] if window else tokens
        scores = model.predict([*others, seen] if others else seen, verbose=0)
        best = (scores[:, -1] if scores.ndim == 3 else scores).argmax(1)
        tokens = np.column_stack([tokens, best.astype("int32")])
    return tokens[:, -STEPS:]


def with_new_weights(model: keras.Model, prompt: list[np.ndarray]) -> np.ndarray:
    """This is a call between epochs. After many with the same weights, the model is frozen."""
    bias = model.layers[-1].bias
    bias.assign(bias + 1e-3)  # All scores move alike, so the tokens stay.
    return keras_rnn.generate(model, prompt, STEPS, temperature=0)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args(arguments).rounds
    columns = "Plain loop (ms)", "Keras model (ms)", "Frozen (ms)", "Speed-up", "Drawn (ms)"
    print("| Model |", *(f"{name} |" for name in columns), "4 beams (ms) | 200 tokens over 20 |")
    for name, make in MODELS.items():
        keras.utils.set_random_seed(0)
        model = make()
        prompt = [np.arange(PROMPT, dtype="int32")[None] for _ in model.inputs]
        frozen = functools.partial(keras_rnn.generate, keras_rnn.freeze(model), prompt)
        contenders: list[Callable[[], Any]] = [
            functools.partial(plain_loop, model, prompt),
            functools.partial(with_new_weights, model, prompt),
            functools.partial(frozen, STEPS, temperature=0),
            functools.partial(frozen, STEPS, seed=0),
            functools.partial(frozen, STEPS, beams=4),
            functools.partial(frozen, 10 * STEPS, temperature=0),
        ]
        if len({contender().tobytes() for contender in contenders[:3]}) > 1:
            raise SystemExit(f"{name}: the contenders disagree.")
        loop, ours, fast, drawn, beams, longer = (1e3 * t for t in in_turns(contenders, rounds))
        print(
            f"| {name} | {loop:,.0f} | {ours:.1f} | {fast:.2f} | "
            f"{loop / fast:,.0f}x | {drawn:.2f} | {beams:.2f} | {longer / fast:.1f}x |"
        )


if __name__ == "__main__":
    main()
