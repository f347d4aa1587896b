"""`generate` beside the plain loop on stock Keras, for a Keras model and a frozen one."""

import itertools
import pickle

import keras
import numpy as np
import pytest
from keras import layers
from support import DATA

import keras_rnn
from keras_rnn import generate

from .language_models import (
    ATTENTION,
    SIZE,
    language_model,
    next_scores,
    plain_loop,
    sharpened,
    translator,
)

pytestmark = [
    pytest.mark.integration,
    pytest.mark.filterwarnings("ignore:.*will therefore destroy the mask"),
]
SOURCE = np.array([[3, 1, 4, 1, 5, 2], [2, 6, 5, 0, 0, 0]], "int32")
START = np.ones((2, 1), "int32")


def both(model):
    return model, pickle.loads(pickle.dumps(keras_rnn.freeze(model)))


def small(activation=None, size=SIZE, vocabulary=SIZE, length=None, seed=0):
    stack = [layers.Embedding(vocabulary, 4), layers.GRU(5), layers.Dense(size, activation)]
    return sharpened(keras.Sequential([keras.Input((length,), dtype="int32"), *stack]), seed)


@pytest.fixture(scope="module")
def pair():
    return both(small())


@pytest.mark.release(but=3)
@pytest.mark.parametrize("seed", range(42))
def test_greedy_gives_the_tokens_of_the_plain_loop(seed):
    model, window, is_one_hot = language_model(seed)
    length = [1, 3, 7][seed // 3 % 3] if seed % 2 or not window else 5 + seed % 4
    prompt = np.random.default_rng(seed).integers(SIZE, size=(3, length))
    prompt[:, 0] = 1
    expected = plain_loop(model, prompt, 8, window, is_one_hot)
    for one in both(model):
        for given in prompt, np.eye(SIZE)[prompt]:
            tokens = generate(one, given, 8, temperature=0)
            assert tokens.dtype == np.int32
            np.testing.assert_array_equal(tokens, expected)


@pytest.mark.release(but=2)
@pytest.mark.parametrize("lengths", [(None, None), (6, 4)])
@pytest.mark.parametrize("attention", ATTENTION)
def test_a_translator_runs_as_it_was_trained(attention, lengths, monkeypatch):
    model = translator(attention, lengths)
    expected = plain_loop(model, START, 6, lengths[1], others=[SOURCE])
    _, frozen = both(model)
    target = np.column_stack([START, expected[:, :3]]).astype("int32")
    whole = keras.ops.convert_to_numpy(model([SOURCE, target]))
    np.testing.assert_allclose(frozen([SOURCE, target]), whole, atol=1e-5)
    searched = []
    for one in model, frozen:
        np.testing.assert_array_equal(generate(one, [SOURCE, START], 6, temperature=0), expected)
    # Within the window, neither may run the whole model, and with it the encoder, again.
    monkeypatch.setattr(model, "predict_on_batch", None)
    monkeypatch.setattr(frozen, "_run", None)
    for one in model, frozen:
        searched.append(generate(one, {"source": SOURCE, "decoded": START}, 4, beams=3))
    np.testing.assert_array_equal(*searched)


def path_scores(model, prompt, steps, stop, others=()):
    """Returns every path, with its tokens after a stop replaced, and its log-probability."""
    paths = np.array([*itertools.product(range(SIZE), repeat=steps)], "int32")
    tokens = np.column_stack([np.tile(prompt, (len(paths), 1)), paths]).astype("int32")
    others = [np.tile(x, (len(paths), 1)) for x in others]
    totals, has_ended = np.zeros(len(paths)), np.zeros(len(paths), bool)
    for step in range(steps):
        scores = next_scores(model, tokens[:, : len(prompt) + step], others=others)
        totals += np.log(scores[np.arange(len(paths)), paths[:, step]]) * ~has_ended
        paths[has_ended, step] = stop or 0
        has_ended |= paths[:, step] == stop
    return paths, totals


@pytest.mark.release(but=2)
@pytest.mark.parametrize("stop", [None, 2])
@pytest.mark.parametrize("kind", ["language", "translator"])
def test_a_beam_as_wide_as_all_paths_finds_the_best(kind, stop):
    model = small("softmax", seed=3) if kind == "language" else translator("Attention", seed=3)
    prompts = np.arange(SIZE - 1)[:, None] + 1
    others = [] if kind == "language" else [np.roll(SOURCE, 1).repeat(3, 0)]
    expected = []
    for row, prompt in enumerate(prompts):
        paths, totals = path_scores(model, prompt, 3, stop, [x[row] for x in others])
        expected.append(paths[totals.argmax()])
    given = [*others, prompts] if others else prompts
    for one in both(model):
        np.testing.assert_array_equal(generate(one, given, 3, beams=SIZE**3, stop=stop), expected)
        greedy = generate(one, given, 3, temperature=0, stop=stop)
        np.testing.assert_array_equal(generate(one, given, 3, beams=1, stop=stop), greedy)
    assert (greedy != expected).any()


@pytest.mark.parametrize("activation", [None, "softmax", "sigmoid"])
def test_tokens_are_drawn_with_the_model_s_probabilities(activation):
    model, count = small(activation), 40_000
    frozen, scores = keras_rnn.freeze(model), next_scores(model, np.array([[1, 2]]))[0]
    weights = scores.astype(float) if activation else np.exp(scores, dtype=float)
    for options in (
        {},
        {"temperature": 2.5},
        {"top_k": 3},
        {"top_p": 0.8},
        {"top_k": 4, "top_p": 0.7},
    ):
        chances = np.sort(weights ** (1 / options.get("temperature", 1)))[::-1]
        chances[options.get("top_k", SIZE) :] = 0
        chances[1:][chances.cumsum()[:-1] >= options.get("top_p", 2) * chances.sum()] = 0
        chances /= chances.sum()
        drawn = generate(frozen, np.tile([1, 2], (count, 1)), 1, seed=0, **options)
        found = np.bincount(drawn[:, 0], minlength=SIZE)[np.argsort(-weights)] / count
        assert (abs(found - chances) <= 4.5 * np.sqrt(chances * (1 - chances) / count)).all()


def test_a_seed_repeats_a_drawing_for_both_kinds_of_model(pair):
    first, second = (generate(one, [[1], [2]], 30, seed=5) for one in pair)
    np.testing.assert_array_equal(first, second)
    assert (generate(pair[1], [[1], [2]], 30, seed=6) != first).any()


def test_a_row_ends_at_a_stop_token(pair):
    free = generate(pair[1], np.ones((50, 1)), 12, temperature=3, seed=0)
    stopped = generate(pair[1], np.ones((50, 1)), 12, temperature=3, seed=0, stop={2, 4})
    for row, ended in zip(free, stopped, strict=True):
        end = next((t for t, token in enumerate(row) if token in (2, 4)), 11)
        np.testing.assert_array_equal(ended, [*row[:end], *[row[end]] * (12 - end)])


def test_long_prompts_and_many_steps(pair):
    prompt = np.random.default_rng(0).integers(SIZE, size=(2, 600))
    accelerated = keras_rnn.accelerate(pair[0])
    expected = plain_loop(accelerated, prompt, 3)
    for one, steps in (accelerated, 3), (accelerated, 500), (pair[1], 3):
        np.testing.assert_array_equal(generate(one, prompt, steps, temperature=0)[:, :3], expected)
    assert generate(pair[1], prompt, 0).shape == (2, 0)


def test_a_keras_model_generates_with_its_weights_of_the_moment():
    model = small()
    for seed, steps in (8, 3), (9, 1000):  # The second call freezes it.
        generate(model, [[1, 2]], steps)
        expected = plain_loop(sharpened(model, seed), [[1, 2]], 8)
        np.testing.assert_array_equal(generate(model, [[1, 2]], 8, temperature=0), expected)


def test_a_stateful_model_reads_all_tokens_and_keeps_its_own_states():
    plain = small()
    stack = [layers.Embedding(SIZE, 4), layers.GRU(5, stateful=True), layers.Dense(SIZE)]
    stateful = keras.Sequential([keras.Input((1,), 1, "int32"), *stack])
    stateful.set_weights(plain.get_weights())
    for one in both(stateful):
        tokens = generate(one, SOURCE, 8, temperature=0)
        np.testing.assert_array_equal(tokens, plain_loop(plain, SOURCE, 8))
    assert not keras.ops.convert_to_numpy(stack[1].states[0]).any()


def test_a_decoder_that_takes_and_returns_its_states():
    token, state = keras.Input((1,), dtype="int32"), keras.Input((5,))
    y, h = layers.GRU(5, return_state=True)(layers.Embedding(SIZE, 4)(token), initial_state=state)
    model = sharpened(keras.Model([token, state], [h, layers.Dense(SIZE)(y)]), 1)
    first = h = np.random.default_rng(0).normal(size=(2, 5)).astype("float32")
    tokens = [START]
    for _ in range(6):
        h, scores = map(keras.ops.convert_to_numpy, model([tokens[-1], h]))
        tokens.append(scores.argmax(1)[:, None])
    for one in both(model):
        found = generate(one, [START, first], 6, temperature=0)
        np.testing.assert_array_equal(found, np.hstack(tokens[1:]))


def test_a_table_of_positions_may_be_larger_than_the_vocabulary():
    class Positional(keras.Layer):
        def __init__(self):
            super().__init__()
            self.tokens, self.places = layers.Embedding(SIZE, 4), layers.Embedding(40, 4)

        def build(self, _):
            self.tokens.build()
            self.places.build()

        def call(self, x):
            return self.tokens(x) + self.places(keras.ops.arange(x.shape[1]))

    stack = [Positional(), layers.GRU(5), layers.Dense(SIZE)]
    model = sharpened(keras.Sequential([keras.Input((6,), dtype="int32"), *stack]), 0)
    expected = plain_loop(model, SOURCE, 3, 6)
    np.testing.assert_array_equal(generate(model, SOURCE, 3, temperature=0), expected)


def test_hidden_features_are_not_taken_for_equally_many_scores():
    tokens = keras.Input((None,), dtype="int32")
    hidden = layers.GRU(SIZE)(layers.Embedding(SIZE, 4)(tokens))
    plain = sharpened(keras.Model(tokens, layers.Dense(SIZE)(hidden)), 0)
    found = generate(keras.Model(tokens, [hidden, plain.output]), SOURCE, 2, temperature=0)
    np.testing.assert_array_equal(found, plain_loop(plain, SOURCE, 2))


def test_a_lambda_that_takes_the_last_step_carries_its_states(monkeypatch):
    stack = [layers.Embedding(SIZE, 4), layers.GRU(SIZE, return_sequences=True)]
    stack.append(layers.Lambda(lambda x: x[:, -1, :] * 2))
    model = sharpened(keras.Sequential([keras.Input((None,), dtype="int32"), *stack]), 0)
    expected, (_, frozen) = plain_loop(model, START, 3), both(model)
    monkeypatch.setattr(model, "predict_on_batch", None)
    monkeypatch.setattr(frozen, "_run", None)
    for one in model, frozen:
        np.testing.assert_array_equal(generate(one, START, 3, temperature=0), expected)


def test_a_cell_attends_to_a_source_of_any_length():
    class Attending(keras.Layer):
        state_size = 4

        def call(self, x, states, constants):
            weights = keras.ops.softmax(keras.ops.sum(constants[0] * states[0][:, None], -1))
            y = keras.ops.tanh(x + keras.ops.sum(weights[..., None] * constants[0], 1))
            return y, [y]

    source, target = (keras.Input((None,), dtype="int32") for _ in range(2))
    memory, x = layers.Embedding(SIZE, 4)(source), layers.Embedding(SIZE, 4)(target)
    x = keras_rnn.RNN(Attending(), return_sequences=True)(x, constants=[memory])
    model = sharpened(keras.Model([source, target], layers.Dense(SIZE)(x)), 0)
    expected = plain_loop(model, START, 3, others=[SOURCE])
    for one in both(model):
        np.testing.assert_array_equal(generate(one, [SOURCE, START], 3, temperature=0), expected)


def test_a_subclassed_model():
    class Wrapped(keras.Model):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def call(self, tokens):
            return self.inner(tokens)

    model = Wrapped(small("softmax"))
    expected = plain_loop(model, SOURCE, 3)
    np.testing.assert_array_equal(generate(model, SOURCE, 3, temperature=0), expected)
    with pytest.raises(ValueError, match=r"has the shape \(0,\)"):
        generate(model, [], 3)


def test_feed_names_the_input_that_gets_the_tokens():
    inner = translator("none")
    named = dict(zip(("source", "decoded"), inner.inputs, strict=True))
    expected = plain_loop(inner, START, 4, others=[SOURCE])
    for one in both(keras.Model(named, inner.output)):
        prompt = {"decoded": START, "source": SOURCE}
        for feed in None, 0, "decoded":
            tokens = generate(one, prompt, 4, temperature=0, feed=feed)
            np.testing.assert_array_equal(tokens, expected)
        with pytest.raises(ValueError, match="'source': it is an encoder's input"):
            generate(one, prompt, 4, feed="source")
        with pytest.raises(ValueError, match="equally many rows"):
            generate(one, prompt | {"decoded": [[1]]}, 4)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1, 2], {}, r"Add the batch axis"),
        ([[1, 2], [3]], {}, "differ in length"),
        (np.zeros((1, 0)), {}, "is empty"),
        ([[1, SIZE]], {}, "has the token 7, and the model knows only 0 to 6"),
        ([[-1]], {}, "has the token -1"),
        ([[1.5]], {}, "not whole"),
        ([[np.nan]], {}, "not whole"),
        ("hello", {}, "Encode the text first"),
        (np.ones((1, 2, SIZE)), {}, "not one-hot"),
        ([[1]], {"temperature": -1}, "`temperature` must be"),
        ([[1]], {"top_k": 0}, "`top_k` must be"),
        ([[1]], {"top_p": 1.5}, "`top_p` must be"),
        ([[1]], {"beams": 2, "top_k": 3}, "draws nothing"),
        ([[1]], {"beams": 10**12}, "Pass fewer rows or `beams`"),
        ([[1]], {"stop": SIZE}, "`stop` must be below 7"),
        ([[1]], {"feed": "other"}, "`feed` must be"),
    ],
)
def test_a_bad_prompt_or_argument_is_refused(pair, prompt, options, message):
    for one in pair:
        with pytest.raises(ValueError, match=message):
            generate(one, prompt, 20, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: small(size=1), "a score for each token"),
        (lambda: small(size=3, vocabulary=50), "it takes 50 tokens"),
        (lambda: small(size=SIZE + 1), "a score for each token"),
        (lambda: small(length=4), r"pad_sequences\(prompt, 4\)"),
        (lambda: keras.Sequential([keras.Input((None, 1)), layers.GRU(SIZE)]), "takes 1 features"),
        (lambda: keras.Sequential([keras.Input((2,)), layers.Dense(2)]), "neither tokens nor"),
    ],
)
def test_a_model_that_cannot_generate_is_refused(make, message):
    for one in both(make()):
        with pytest.raises(ValueError, match=message):
            generate(one, [[1, 2]], 3)


def test_other_things_that_cannot_generate():
    with pytest.raises(TypeError, match="must be a Keras model"):
        generate("model.krnn", [[1]], 3)
    old = keras_rnn.load_frozen(DATA / "frozen_format_1_text.krnn")
    with pytest.raises(ValueError, match="Freeze it again"):
        generate(old, [[1]], 3)
    model = small()
    model.layers[-1].bias.assign(np.full(SIZE, np.nan))
    for temperature in 0, 1:
        with pytest.raises(ValueError, match="NaN"):
            generate(model, [[1]], 3, temperature=temperature)
