"""Runs TensorFlow's operations on images in the forms that its CPU kernels have, with gradients.

Keras leaves the channels first and groups to XLA, and 3-D pooling has no float64. The check of a
compiled cell runs a trace eagerly in float64, and so needs all of those in simpler operations.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_rnn.backends.recurrence import Tensor

CONVOLUTIONS = "Conv2D", "Conv3D", "DepthwiseConv2dNative"
POOLING = "MaxPool", "AvgPool", "MaxPool3D", "AvgPool3D"


def run(name: str, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Returns `function(**arguments)`, which is any raw operation with this name."""
    if name not in (*CONVOLUTIONS, *POOLING) or not tf.executing_eagerly():
        return function(**arguments)
    x = arguments["value" if name == "AvgPool" else "input"]
    order = [*range(len(x.shape))]
    if arguments["data_format"][-1:] != b"C":
        order.append(order.pop(1))

    def spatial(items: Any) -> list[Any]:
        return [items[axis] for axis in order[1:-1]]

    x, strides = tf.transpose(x, order), spatial(arguments["strides"])
    padding = arguments["padding"].decode()
    if padding == "EXPLICIT":
        pairs = spatial(tf.reshape(arguments["explicit_paddings"], (-1, 2)))
        filler = x.dtype.min if name in POOLING else 0
        x, padding = tf.pad(x, [(0, 0), *pairs, (0, 0)], constant_values=filler), "VALID"
    if name in POOLING:
        pool = tf.nn.max_pool2d if "Max" in name else tf.nn.avg_pool2d
        y = _pool(pool, x, spatial(arguments["ksize"]), strides, padding)
    else:
        kernel, dilations = arguments["filter"], spatial(arguments["dilations"])
        if "Depthwise" in name:
            kernel = tf.reshape(kernel, (*kernel.shape[:2], 1, -1))
        y = _convolve(x, kernel, strides, dilations, padding)
    return tf.transpose(y, tf.argsort(order))


def _pool(
    pool: Callable[..., Tensor], x: Tensor, taps: list[int], strides: list[int], padding: str
) -> Tensor:
    """Pools the last two axes, and then any that comes before."""
    y = pool(tf.reshape(x, (-1, *x.shape[-3:])), taps[-2:], strides[-2:], padding)
    if len(taps) == 2:
        return y
    z = pool(tf.reshape(y, (*x.shape[:2], -1, x.shape[-1])), (taps[0], 1), (strides[0], 1), padding)
    return tf.reshape(z, (*z.shape[:2], *y.shape[1:]))


def _convolve(
    x: Tensor, kernel: Tensor, strides: list[int], dilations: list[int], padding: str
) -> Tensor:
    """A dilation becomes zeros between the taps."""
    for axis, dilation in enumerate(dilations):
        if dilation > 1:
            places = tf.range((kernel.shape[axis] - 1) * dilation + 1)
            is_tap = tf.reshape(places % dilation == 0, (-1, *[1] * (len(x.shape) - 1 - axis)))
            kernel = tf.where(is_tap, tf.gather(kernel, places // dilation, axis=axis), 0)
    groups = x.shape[-1] // kernel.shape[-2]
    pairs = zip(tf.split(x, groups, -1), tf.split(kernel, groups, -1), strict=True)
    convolve = tf.nn.conv2d if len(strides) == 2 else tf.nn.conv3d
    return tf.concat([convolve(*pair, [1, *strides, 1], padding) for pair in pairs], -1)
