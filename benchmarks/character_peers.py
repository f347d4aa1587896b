"""The character model of a run, trained again by others: (seconds, nats per character)."""

import itertools
import time
from pathlib import Path
from typing import Any

import numpy as np

from keras_rnn.text.corpus import Corpus
from keras_rnn.text.run import Run


def plain(folder: Path, _: Path) -> tuple[float, float]:
    """The classic recipe: a Python loop over time, a trace for each length, a flush each step."""
    import keras
    import tensorflow as tf

    start, run, random = time.perf_counter(), Run.open(folder), np.random.default_rng(0)
    symbols, units = len(run.alphabet), run.architecture.units
    items = [run.alphabet.encode([line.decode(), "\n"]) for line in run.corpora()[0].lines()]
    random.shuffle(items)
    shapes = (symbols, units), (units, units), (units,), (units, symbols), (symbols,)
    variables = [
        keras.Variable(random.uniform(0, 0.01 * (len(s) - 1), s), dtype="float64") for s in shapes
    ]
    kernel, recurrent_kernel, bias, output_kernel, output_bias = (v.value for v in variables)
    optimizer, writer = (
        keras.optimizers.Adam(1e-3),
        tf.summary.create_file_writer(f"{folder}/plain"),
    )
    optimizer.build(variables)

    def advance(x: Any, h: Any) -> tuple[Any, Any]:
        h = tf.tanh(tf.matmul(x, kernel) + tf.matmul(h, recurrent_kernel) + bias)
        return tf.matmul(h, output_kernel) + output_bias, h

    @tf.function
    def step(inputs: Any, targets: Any, h: Any) -> tuple[Any, Any]:
        with tf.GradientTape() as tape:
            loss = 0
            for t in range(len(inputs)):
                logits, h = advance(inputs[t : t + 1], h)
                loss += tf.nn.sparse_softmax_cross_entropy_with_logits(targets[t], logits[0])
        gradients = [tf.clip_by_value(g, -5, 5) for g in tape.gradient(loss, variables)]
        optimizer.apply(gradients, variables)
        return loss, h

    def sample() -> str:
        x, h, drawn = np.zeros((1, symbols)), np.zeros((1, units)), []
        while len(drawn) < 50 and 0 not in drawn:
            logits, h = advance(x, h)
            drawn.append(int(tf.random.categorical(logits, 1)[0, 0]))
            x = np.eye(symbols)[drawn[-1:]]
        return run.alphabet.decode(drawn)

    h, history = tf.zeros((1, units), tf.float64), []
    for number, item in zip(range(run.recipe.steps), itertools.cycle(items), strict=False):
        inputs = np.vstack([np.zeros(symbols), np.eye(symbols)[item[:-1]]])
        loss, h = step(inputs, item.astype(np.int32), h)
        with writer.as_default():
            tf.summary.scalar("loss", loss, number)
        writer.flush()
        history.append((float(loss), len(item)))
        if number % 2000 == 1999:
            [sample() for _ in range(7)]
    nats, characters = np.sum(history[-2000:], axis=0)
    return time.perf_counter() - start, nats / characters


def pytorch(folder: Path, test: Path) -> tuple[float, float]:
    """The same model, batches and optimizer; it is not charged for validation, logs or saving."""
    import torch
    from torch import nn

    from keras_rnn.text import batches, fitting

    run = Run.open(folder)
    shape, recipe = run.architecture, run.recipe
    symbols = run.alphabet.encode(run.corpora()[0].chunks())
    last = np.load(run.checkpoint_dir / "last.npz")
    steps = int(last["optimizer/0"])  # The run may have stopped early.
    start = time.perf_counter()
    torch.manual_seed(0)
    embedding = nn.Embedding(len(run.alphabet) + 1, shape.embedding_size)
    widths = [shape.embedding_size] + [shape.units] * (shape.layers - 1)
    layers = [getattr(nn, shape.cell.upper())(n, shape.units, batch_first=True) for n in widths]
    output = nn.Linear(shape.units, len(run.alphabet))
    parameters = list(nn.ModuleList([embedding, *layers, output]).parameters())
    optimizer = torch.optim.AdamW(
        parameters, recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, recipe.steps)

    def score(x: Any, y: Any, states: list[Any], training: bool) -> Any:
        x, y = torch.as_tensor(x).long(), torch.as_tensor(y).long()
        h = embedding(x)
        for index, layer in enumerate(layers):
            h, state = layer(h, states[index])
            states[index] = torch.utils._pytree.tree_map(torch.detach, state)
            h = h * nn.functional.dropout(torch.ones_like(h[:, :1]), shape.dropout, training)
        return nn.functional.cross_entropy(output(h[x > 0]), y[x > 0])

    def windows() -> Any:
        source = fitting.training_batches(symbols, recipe, max_steps=np.inf)
        for x, y, _ in itertools.chain.from_iterable(source.epoch(n, 0) for n in itertools.count()):
            states, size = [None] * len(layers), recipe.window or x.shape[1]
            for t in range(0, x.shape[1], size):
                yield x[:, t : t + size], y[:, t : t + size], states

    for window in itertools.islice(windows(), steps):
        optimizer.zero_grad()
        score(*window, training=True).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
    seconds = time.perf_counter() - start

    symbols = run.alphabet.encode(Corpus.read(test, run.mode).chunks())
    if run.mode == "list":
        source = batches.sorted_items(symbols, 2**16)
    else:
        source = batches.stretches(symbols, rows=1, window=len(symbols))
    with torch.no_grad():
        scored = ((x, score(x, y, [None] * len(layers), False)) for x, y, _ in source)
        return seconds, sum(float(mean) * np.count_nonzero(x) for x, mean in scored) / len(symbols)
