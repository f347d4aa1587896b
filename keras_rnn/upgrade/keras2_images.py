"""Defines image layers that take Keras 2's pixels. Saved models name them, so never rename one."""

from typing import Any

import keras
from keras import ops

from keras_rnn.backends.recurrence import Tensor
from keras_rnn.upgrade.keras2_layers import variant


class _OnlyInTraining(keras.Layer):
    """This augmentation is idle in `model(x)`, where Keras 3's own would act."""

    def call(self, data: Tensor, training: bool = False) -> Tensor:
        return super().call(data, training=training)


class _Crop(keras.Layer):
    """This crop resizes the image's centre outside training, and where the image is too small."""

    def call(self, data: Tensor, training: bool = False) -> Tensor:
        images = ops.cast(data, self.compute_dtype)
        size = self.height, self.width
        spare = [have - need for have, need in zip(ops.shape(images)[-3:-1], size, strict=True)]

        def resized() -> Tensor:
            return ops.cast(keras.preprocessing.image.smart_resize(images, size), images.dtype)

        def cropped() -> Tensor:
            draws = keras.random.randint((2,), 0, 2**30, seed=self.generator)
            rows, columns = (ops.arange(size[n]) + draws[n] % (spare[n] + 1) for n in range(2))
            return ops.take(ops.take(images, rows, axis=-3), columns, axis=-2)

        if not training:
            return resized()
        if all(isinstance(one, int) for one in spare):
            return cropped() if min(spare) >= 0 else resized()
        return ops.cond(ops.minimum(*spare) >= 0, cropped, resized)


class _InFloats(keras.Layer):
    """This layer gives floats, where Keras 3 rounds the result for an image of integers."""

    def call(self, data: Tensor) -> Tensor:
        return super().call(ops.cast(data, self.compute_dtype))


class _FromCorners(keras.Layer):
    """This upsampling puts a pixel at its corner, as Keras did outside TensorFlow."""

    def call(self, inputs: Tensor) -> Tensor:
        first = 2 if self.data_format == "channels_first" else 1
        for axis, factor in enumerate(self.size, first):
            length = ops.shape(inputs)[axis]
            places = ops.arange(length * factor)
            below = ops.take(inputs, places // factor, axis)
            above = ops.take(inputs, ops.minimum(places // factor + 1, length - 1), axis)
            share = ops.cast(places % factor, inputs.dtype) / factor
            inputs = below + (above - below) * ops.reshape(share, [-1] + [1] * (3 - axis))
        return inputs


BilinearUpSampling = variant(_FromCorners, keras.layers.UpSampling2D)
# By the stock class that each replaces.
VARIANTS: dict[Any, type] = {
    keras.layers.RandomCrop: variant(_Crop, keras.layers.RandomCrop),
    keras.layers.Resizing: variant(_InFloats, keras.layers.Resizing),
} | {
    cls: variant(_OnlyInTraining, cls)
    for cls in (
        keras.layers.RandomBrightness,
        keras.layers.RandomContrast,
        keras.layers.RandomFlip,
        keras.layers.RandomRotation,
        keras.layers.RandomTranslation,
        keras.layers.RandomZoom,
    )
}
