"""Defines `generate`, which loads Keras only for a Keras model."""

from collections.abc import Collection
from typing import Any

import numpy as np

from keras_rnn.runtime import Frozen, decoding, predictors


def generate(
    model: Any,
    prompt: Any,
    steps: int,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    beams: int | None = None,
    stop: int | Collection[int] | None = None,
    feed: int | str | None = None,
    seed: int | np.random.Generator | None = None,
) -> np.ndarray:
    """Continues a prompt, token by token, as a loop around `predict` would, but in linear time.

    The model gives logits or probabilities for the next token. An encoder runs once, and recurrent
    layers carry their states. If the model's `Input` has a fixed length, that window slides.

    Args:
        model: A Keras model, or a frozen one, which is far faster and needs only numpy.
        prompt: The model's input: token numbers `(batch, length)`, or one-hot vectors. With several
            inputs it is a list or dict, such as a translator's source and its start token.
        steps: How many tokens to add to each row.
        temperature: Divides the logits before a token is drawn. With 0 the likeliest is taken.
        top_k: Draws only among so many of the likeliest tokens.
        top_p: Draws only among the fewest likeliest tokens whose probabilities add up to this.
        beams: Searches for the likeliest sequence instead of drawing, and keeps so many candidates.
        stop: A token, or several, that ends a row. The rest of the row repeats it.
        feed: The position or name of the input that gets the new tokens. By default it is the last
            in `prompt` that can take them.
        seed: Makes the drawing repeatable. It may also be a generator of numpy's.

    Returns:
        The new tokens, without the prompt, as int32 of the shape `(batch, steps)`.

    Raises:
        TypeError: If `model` is neither kind of model.
        ValueError: If the model cannot read the tokens that it scores, if the prompt does not fit
            it, or if an argument is out of range. The message says which.

    Example:
        ```python
        import keras

        import keras_rnn

        tokens = keras.Input((None,), dtype="int32")
        x = keras_rnn.GRU(32)(keras.layers.Embedding(50, 16)(tokens))
        model = keras.Model(tokens, keras.layers.Dense(50)(x))

        new = keras_rnn.generate(model, [[3, 1, 4]], 20, temperature=0.8, top_k=10, seed=0)
        assert new.shape == (1, 20)
        ```
    """
    search = decoding.Search(steps, temperature, top_k, top_p, beams, stop, seed)
    source: predictors.Source
    if isinstance(model, Frozen):
        source = predictors.FrozenSource(model)
    elif hasattr(model, "predict_on_batch"):
        from keras_rnn.deploy.generation import source_of

        source = source_of(model, prompt, steps)
    else:
        raise TypeError(
            "`model` must be a Keras model, or what keras_rnn.freeze or load_frozen returns. "
            f"Received: {type(model).__name__}"
        )
    predictor = predictors.Continuation(source, prompt, feed)
    scores = predictor.read(predictor.prompt)
    return search.run(predictor, scores, predictor.feed.gives_probabilities)
