"""Cells that convolve, pool or take from each sample, against stock Keras."""

import keras
import pytest
import tensorflow as tf
from cells.cell_support import Wrapping, check, rarely
from keras import ops
from support import assert_close, normal, op_types, ours_and_stock

pytestmark = pytest.mark.integration
FIRST = "channels_first"


class OnImages(keras.Layer):
    """Its state is flat. `function(images, kernel)` sees it as images of this shape."""

    def __init__(self, function, shape, kernel, **kwargs):
        super().__init__(**kwargs)
        self.function, self.shape, self.kernel_shape = function, shape, kernel
        self.inner = Wrapping(self.apply, int(ops.prod(shape)), dtype=self.dtype)
        self.state_size = self.inner.state_size

    def build(self, shape):
        self.inner.build(shape)
        self.kernel = self.add_weight(shape=self.kernel_shape)

    def apply(self, a, _):
        return self.function(ops.reshape(a, (-1, *self.shape)), ops.convert_to_tensor(self.kernel))

    def call(self, x, states):
        return self.inner.call(x, states)


def conv(**options):
    return lambda x, kernel: ops.conv(x, kernel, **options)


def pools(*arguments, **options):
    return lambda x, _: [
        pool(x, *arguments, **options) for pool in (ops.max_pool, ops.average_pool)
    ]


def explicitly_padded(x, kernel):
    return tf.nn.conv2d(x, kernel, [1, 2], [[0, 0], [2, 0], [1, 3], [0, 0]])


def dilated_directly(x, kernel):
    return tf.nn.conv2d(x, kernel, 1, "SAME", dilations=[2, 1])


def depthwise(x, kernel):
    return ops.depthwise_conv(x, kernel, 2, "same")


def biased_with_channels_first(x, kernel):
    return tf.nn.bias_add(x, kernel, "NCHW")


@pytest.mark.parametrize(
    ("function", "shape", "kernel"),
    [
        (conv(padding="same", strides=2), (9, 3), (4, 3, 2)),
        (conv(padding="same", dilation_rate=(2, 3)), (5, 4, 2), (3, 2, 2, 3)),
        (conv(padding="same", data_format=FIRST), (2, 5, 4), (3, 3, 2, 3)),
        (depthwise, (5, 4, 2), (3, 2, 2, 2)),
        (pools(3, 2, "same"), (5, 4, 2), (1,)),
        rarely(conv(), (3, 4, 3, 2), (2, 3, 2, 2, 3)),
        rarely(conv(padding="same"), (4, 3, 4), (3, 3, 2, 6)),
        rarely(conv(strides=(2, 1, 1), data_format=FIRST), (2, 4, 3, 3), (2, 2, 2, 2, 3)),
        rarely(conv(padding="same", dilation_rate=2), (3, 4, 3, 2), (2, 2, 2, 2, 3)),
        rarely(explicitly_padded, (4, 4, 2), (3, 2, 2, 3)),
        rarely(dilated_directly, (5, 4, 2), (3, 2, 2, 3)),
        rarely(pools(2), (8, 3), (1,)),
        rarely(pools(2, 1, "same"), (3, 3, 3, 2), (1,)),
        rarely(pools(2, data_format=FIRST), (2, 4, 4), (1,)),
        rarely(biased_with_channels_first, (2, 4, 4), (2,)),
        rarely(lambda x, _: tf.image.resize(x, (5, 7)), (3, 4, 2), (1,)),
        rarely(lambda x, kernel: x @ kernel, (260, 1), (1, 2)),
    ],
)
def test_operations_on_images_match_stock(function, shape, kernel):
    check(lambda dtype: OnImages(function, shape, kernel, dtype=dtype), dtype="float32")


def test_taking_by_positions_of_each_sample():
    def family(a, cell):
        pairs = ops.reshape(a, (-1, 2, 3))
        order = tf.math.top_k(a, 2).indices
        return [
            ops.take_along_axis(a, order, 1),
            ops.take_along_axis(a, -1 - order, -1),
            ops.take_along_axis(pairs, tf.argmax(pairs, 1, "int32")[:, None], 1),
            tf.gather(pairs, order[:, :, None] % 3, axis=2, batch_dims=1),
            tf.gather(pairs, tf.argmax(a[:, :2], 1), batch_dims=1),
        ]

    check(lambda dtype: Wrapping(family, dtype=dtype))


def test_second_derivatives_of_a_convolution_between_moves():
    def function(x, kernel):
        y = ops.conv(ops.concatenate([x, ops.sin(x)], -1), kernel, (1, 2), "same")
        return ops.multiply(*ops.split(y, 2, -1))

    ours, stock = ours_and_stock(
        lambda module: module.RNN(
            OnImages(function, (4, 5, 2), (3, 3, 4, 4), dtype="float64"),
            unroll=True,
            dtype="float64",
        ),
        (2, 2, 3),
    )
    x = tf.constant(normal(2, 2, 3, dtype="float64"))

    def penalty_gradients(layer):
        weights = [variable.value for variable in layer.trainable_variables]
        first = tf.gradients(tf.sin(layer(x)), [x, *weights])
        return tf.gradients([gradient**2 for gradient in first], [x, *weights])

    compiled = tf.function(lambda: penalty_gradients(ours)).get_concrete_function()
    assert "KerasRnnProgram" in op_types(compiled)
    assert_close(compiled(), tf.function(lambda: penalty_gradients(stock))(), 1e-10)
