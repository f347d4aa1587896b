"""Computes Keras's CTC loss on TensorFlow, in time that is linear in the number of labels.

TensorFlow multiplies by a full matrix of transitions at each step. But a path moves through the
states (blank, label 1, blank, label 2, ..., blank) by at most two at a time, so shifts will do.
B is the batch size, T the time steps, C the classes, L the labels and S = 2L + 1 the states.
"""

import math
from collections.abc import Callable

import tensorflow as tf

from keras_rnn.backends.tensorflow import xla

# TensorFlow lets a path begin or end in a wrong state at this price. So an impossible alignment
# has a loss of a little over 700, and a gradient.
_WRONG_END = math.log(1e-307)
_NEVER = -1e30  # Minus infinity would give NaN in a difference.
_FEWEST_STEPS, _FEWEST_STATES = 64, 32


def takes(labels: object, logits: object) -> bool:
    """Returns whether they are dense and of fitting shapes. Keras answers for all others."""
    shapes = [x.shape for x in (labels, logits) if isinstance(x, tf.Tensor)]
    return [s.rank for s in shapes] == [2, 3] and shapes[0][:1].is_compatible_with(shapes[1][:1])


def losses(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Returns the loss (B,) of labels (B, L) that are padded with 0, under logits (B, T, C)."""
    lengths = tf.math.count_nonzero(labels, axis=1, dtype=tf.int32)
    labels = tf.cast(labels, tf.int32)

    @tf.custom_gradient
    def of_logits(logits: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        log_p = tf.maximum(tf.nn.log_softmax(tf.stop_gradient(logits)), _NEVER)
        _, steps, classes = tf.unstack(tf.shape(logits))
        states = _between_blanks(labels)
        count = tf.shape(states)[1]
        # XLA compiles for each shape, so the steps and the states are padded to a few sizes.
        more_steps = [0, xla.rounded_up(steps, _FEWEST_STEPS) - steps]
        more_states = [0, xla.rounded_up(count, _FEWEST_STATES) - count]
        states = tf.pad(states, [[0, 0], more_states])
        # As in TensorFlow, a label that is no class is certain at each step, and has no gradient.
        symbols = tf.one_hot(states, classes)
        emitted = tf.pad(tf.matmul(log_p, symbols, transpose_b=True), [[0, 0], more_steps, [0, 0]])
        loss, visits = _loss_and_visits(emitted, states, lengths, tf.stack([steps, count]))

        def gradient(d_loss: tf.Tensor) -> tf.Tensor:
            return d_loss[:, None, None] * (tf.exp(log_p) - tf.matmul(visits[:, :steps], symbols))

        return loss, gradient

    loss = of_logits(tf.cast(logits, tf.float32))
    return tf.cast(loss, tf.float64) if logits.dtype == tf.float64 else loss


def _between_blanks(labels: tf.Tensor) -> tf.Tensor:
    """Returns the class of each state (B, S)."""
    rows, count = tf.unstack(tf.shape(labels))
    pairs = tf.pad(labels[:, :, None], [[0, 0], [0, 0], [1, 0]])
    return tf.pad(tf.reshape(pairs, (rows, 2 * count)), [[0, 0], [0, 1]])


@tf.function(
    input_signature=[
        tf.TensorSpec([None] * 3),
        *(tf.TensorSpec([None] * rank, tf.int32) for rank in (2, 1, 1)),
    ],
    jit_compile=tf.test.is_built_with_xla(),
    autograph=False,
)
def _loss_and_visits(
    emitted: tf.Tensor, states: tf.Tensor, lengths: tf.Tensor, sizes: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the loss (B,), and the probability that a path is in each state (B, T, S).

    `emitted` (B, T, S) is the log probability of each state's class. `sizes` are T and S without
    their padding. The pass from the end mirrors that from the start, so they share one loop.
    """
    steps, places = sizes[0], tf.range(tf.shape(states)[1])
    is_label, padding = places % 2 == 1, tf.where(places < sizes[1], 0.0, _NEVER)

    def both(forward: tf.Tensor, backward: tf.Tensor) -> tf.Tensor:
        return tf.concat([forward, tf.reverse(backward, [-1])], 0)

    def skips_from(shift: int) -> tf.Tensor:
        """A path may skip the blank between two labels, unless they are equal."""
        return tf.where(is_label & (states != tf.roll(states, shift, 1)), 0.0, _NEVER)

    def step(t: tf.Tensor, scores: tf.Tensor, offset: tf.Tensor, kept: tf.TensorArray) -> tuple:
        now, mirrored = (tf.gather(emitted, i, axis=1) + padding for i in (t, steps - 1 - t))
        moved = scores + both(now, mirrored)
        best = tf.reduce_max(moved, axis=1, keepdims=True)  # Scores near 0 keep their digits.
        return t + 1, _advanced(moved - best, skips), offset + best, kept.write(t, scores)

    skips, rows = both(skips_from(2), skips_from(-2)), tf.shape(states)[0]
    is_end = (places == 2 * lengths[:, None]) | (places == 2 * lengths[:, None] - 1)
    start = tf.where(tf.zeros_like(states) == places, 0.0, _WRONG_END)
    scores = both(_advanced(start, skips[:rows]), tf.where(is_end, 0.0, _WRONG_END))
    kept = tf.TensorArray(tf.float32, tf.shape(emitted)[1])
    values = 0, scores, tf.zeros_like(scores[:, :1]), kept
    _, scores, offset, kept = tf.while_loop(lambda t, *_: t < steps, step, values)

    before, after = tf.split(tf.transpose(kept.stack(), (1, 0, 2)), 2)
    mirrored_steps = tf.maximum(steps - 1 - tf.range(tf.shape(emitted)[1]), 0)
    after = tf.reverse(tf.gather(after, mirrored_steps, axis=1), [2])
    visits = tf.nn.softmax(before + emitted + padding + after)
    # The zeros that pad the labels emit blanks, but TensorFlow counts no visit of theirs.
    visits = tf.where((is_label & (states == 0))[:, None], 0.0, visits)
    return -(scores + offset)[rows:, -1], visits


def _advanced(scores: tf.Tensor, skips: tf.Tensor) -> tf.Tensor:
    """Returns the log probability of reaching each state in one move."""
    shifted = tf.pad(scores, [[0, 0], [2, 0]], constant_values=_NEVER)
    ways = scores, shifted[:, 1:-1], shifted[:, :-2] + skips
    best = tf.maximum(tf.maximum(ways[0], ways[1]), ways[2])
    return best + tf.math.log(sum(tf.exp(way - best) for way in ways))
