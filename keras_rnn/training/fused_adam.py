"""Adam's update in fewer ops than Keras's, which are a fifth of a small model's step."""

import contextlib
import functools
from typing import Any

import keras
import tensorflow as tf

from keras_rnn.ops.internals import overriding

# TensorFlow's one op for it always wakes its threads, which only pays from about this size on.
_SMALLEST_FOR_ONE_OP = 16_000


def fusing(optimizer: keras.Optimizer) -> contextlib.AbstractContextManager[None]:
    """Inside it, a plain Adam or AdamW applies the same equations to the same variables."""
    adam = getattr(optimizer, "inner_optimizer", optimizer)
    if type(adam) not in (keras.optimizers.Adam, keras.optimizers.AdamW) or adam.amsgrad:
        return contextlib.nullcontext()
    plain_update = adam.update_step
    has_threads = tf.config.threading.get_intra_op_parallelism_threads() != 1

    @functools.cache
    def scalars(dtype: tf.DType) -> list[tf.Tensor]:
        """Keras works these out again for each variable."""
        rate, beta1, beta2, epsilon, step = (
            tf.cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype)
            for value in (
                adam.learning_rate,
                adam.beta_1,
                adam.beta_2,
                adam.epsilon,
                adam.iterations + 1,
            )
        )
        power1, power2 = beta1**step, beta2**step
        return [
            power1,
            power2,
            rate,
            beta1,
            beta2,
            epsilon,
            rate * tf.sqrt(1 - power2) / (1 - power1),
        ]

    def update(gradient: tf.Tensor, variable: Any, learning_rate: Any) -> None:
        if variable.dtype not in (tf.float32, tf.float64):
            return plain_update(gradient, variable, learning_rate)
        index = adam._get_variable_index(variable)
        m, v = adam._momentums[index].value, adam._velocities[index].value
        power1, power2, rate, beta1, beta2, epsilon, corrected_rate = scalars(variable.dtype)
        if variable.shape.num_elements() >= _SMALLEST_FOR_ONE_OP or not has_threads:
            tf.raw_ops.ResourceApplyAdam(
                var=variable.handle,
                m=m.handle,
                v=v.handle,
                beta1_power=power1,
                beta2_power=power2,
                lr=rate,
                beta1=beta1,
                beta2=beta2,
                epsilon=epsilon,
                grad=gradient,
            )
            return
        new_m = m * beta1 + gradient * (1 - adam.beta_1)
        new_v = v * beta2 + tf.square(gradient) * (1 - adam.beta_2)
        m.assign(new_m, read_value=False)
        v.assign(new_v, read_value=False)
        variable.assign_sub(new_m * corrected_rate / (tf.sqrt(new_v) + epsilon), read_value=False)

    return overriding(adam, update_step=update)
