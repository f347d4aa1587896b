"""Defines optimizers that take Keras 2's steps. Saved models name them, so never rename one.

A model gets one only where Keras 3's own would take other steps.
"""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_rnn.backends import internals
from keras_rnn.backends.recurrence import Tensor

# How Keras 3 holds a weight otherwise than Keras 2 did. Each key may be missing.
#   "scales": what each gate's columns have been multiplied by.
#   "copies": how many equal weights it is the sum of.
#   "is_lazy": for an embedding, whether a row that the batch does not use stays as it is.
#   "is_summed": for an embedding, whether a repeated row's gradients are added before clipping.
Conversion = dict[str, Any]

# The state that each has for a weight, in its order. Keras 2.11 and later interleave each group.
SLOTS: dict[str, list[tuple[str, ...]]] = {
    "Adadelta": [("accumulated_grad", "accumulated_delta_var")],
    "Adafactor": [],
    "Adagrad": [("accumulator",)],
    "Adam": [("momentum", "velocity"), ("velocity_hat",)],
    "AdamW": [("momentum", "velocity"), ("velocity_hat",)],
    "Adamax": [("momentum", "norm")],
    "Ftrl": [("accumulator", "linear")],
    "Lion": [("momentum",)],
    "Nadam": [("momentum", "velocity")],
    "RMSprop": [("velocity",), ("momentum",), ("average_gradient",)],
    "SGD": [("momentum",)],
}
_FEATURE = "the training steps of Keras 2"


def is_known(cls: Any) -> bool:
    """Returns whether the class is one of these, or a stock optimizer of any backend."""
    is_stock = getattr(cls, "__module__", "").partition(".")[0] in ("keras", "keras_rnn")
    return is_stock and cls.__name__ in SLOTS


def slots(optimizer: keras.Optimizer, name: str) -> list[keras.Variable]:
    """Returns its variable of that name for each weight, or none if its settings need none."""
    return [one for one in optimizer.variables if one.name.endswith(f"_{name}")]


def _scales(conversion: Conversion, like: Tensor) -> Any:
    if "scales" not in conversion:
        return 1.0
    scales = conversion["scales"]
    return ops.convert_to_tensor(np.repeat(scales, like.shape[-1] // len(scales)), like.dtype)


def _converted(gradient: Tensor, conversion: Conversion) -> Tensor:
    if conversion.get("is_summed"):
        return ops.add(gradient, 0.0)  # That makes a sparse gradient dense.
    # Each is multiplied, since inside a `tf.cond` all must be tensors of one graph.
    return ops.multiply(gradient, _scales(conversion, gradient))


def nadam_momentum(beta_1: float, decay: float, step: Any) -> Any:
    return beta_1 * (1 - 0.5 * 0.96 ** (decay * step))


class _Keras2Steps(keras.optimizers.Optimizer):
    """Steps each weight as Keras 2 held it, so that its state too stays as that had it.

    Args:
        conversions: One for each weight, in the order in which `build` gets them.
        is_legacy: Whether to use the formulas from before Keras 2.11.
    """

    def __init__(
        self, conversions: list[Conversion] | None = None, is_legacy: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.conversions, self.is_legacy = list(conversions or []), is_legacy

    def get_config(self) -> dict[str, Any]:
        conversions = list(map(dict, self.conversions))
        return super().get_config() | {"conversions": conversions, "is_legacy": self.is_legacy}

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built and len(variables) != len(self.conversions):  # They are other weights.
            self.conversions = [{} for _ in variables]
        super().build(variables)

    def apply(self, grads: list[Any], trainable_variables: Any = None) -> Any:
        """Converts the gradients before Keras clips them."""
        conversions = self.conversions
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
            if not self.built:
                self.build(trainable_variables)
            conversions = [self.conversions[self._index(one)] for one in trainable_variables]
        grads = [
            None if one is None else _converted(one, own)
            for one, own in zip(grads, conversions, strict=True)
        ]
        return super().apply(grads, trainable_variables)

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        own, gradient = self.conversions[self._index(variable)], ops.cast(gradient, variable.dtype)
        if "is_lazy" in own or self.is_legacy:
            # On TensorFlow it may list a row once for each use, and Keras 3 squares those singly.
            gradient = ops.add(ops.zeros(variable.shape, variable.dtype), gradient)
        if own.get("is_lazy"):
            is_used = ops.any(ops.not_equal(gradient, 0), axis=-1, keepdims=True)
            kept = [(one, ops.multiply(one, 1.0)) for one in self._lazy_state(variable)]
            self._step(gradient, variable, learning_rate)
            for one, before in kept:
                self.assign(one, ops.where(is_used, ops.convert_to_tensor(one), before))
        elif "scales" in own or "copies" in own:
            factor = _scales(own, variable) * own.get("copies", 1)
            self.assign(variable, ops.divide(variable, factor))
            self._step(gradient, variable, learning_rate)
            self.assign(variable, ops.multiply(variable, factor))
        else:
            self._step(gradient, variable, learning_rate)

    def _step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        if self.is_legacy:
            rate = ops.cast(learning_rate, variable.dtype)
            self.assign_sub(variable, rate * self._legacy_direction(gradient, variable))
        else:
            super().update_step(gradient, variable, learning_rate)

    def _legacy_direction(self, gradient: Tensor, variable: Any) -> Tensor:
        raise NotImplementedError

    def _lazy_state(self, variable: Any) -> list[Any]:
        names = (name for group in SLOTS[type(self).__name__] for name in group)
        return [variable, *(self._slot(variable, name) for name in names if slots(self, name))]

    def _index(self, variable: Any) -> int:
        return internals.private(self, "_get_variable_index", _FEATURE)(variable)

    def _slot(self, variable: Any, name: str) -> keras.Variable:
        return slots(self, name)[self._index(variable)]

    def _averaged(self, variable: Any, name: str, value: Tensor, decay: float) -> Tensor:
        slot = self._slot(variable, name)
        self.assign(slot, average := decay * slot + (1 - decay) * value)
        return average


class RMSprop(_Keras2Steps, keras.optimizers.RMSprop):
    def _legacy_direction(self, gradient: Tensor, variable: Any) -> Tensor:
        """Returns the direction of a step, with epsilon outside the root."""
        square = self._averaged(variable, "velocity", gradient * gradient, self.rho)
        if self.centered:
            square -= self._averaged(variable, "average_gradient", gradient, self.rho) ** 2
        return gradient / (ops.sqrt(square) + self.epsilon)


class Adagrad(_Keras2Steps, keras.optimizers.Adagrad):
    def _legacy_direction(self, gradient: Tensor, variable: Any) -> Tensor:
        """Returns the direction of a step, with epsilon outside the root."""
        self.assign_add(total := self._slot(variable, "accumulator"), gradient * gradient)
        return gradient / (ops.sqrt(total) + self.epsilon)


class Nadam(_Keras2Steps, keras.optimizers.Nadam):
    def __init__(self, schedule_decay: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.schedule_decay = schedule_decay
        # This is the product of the momenta of all steps so far.
        self.product = self.add_variable(
            (), "ones", name="product", aggregation="only_first_replica"
        )

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"schedule_decay": self.schedule_decay}

    def apply(self, grads: list[Any], trainable_variables: Any = None) -> Any:
        result = super().apply(grads, trainable_variables)
        self.product.assign(self.product * self._momentum(0, self.product.dtype))
        return result

    def _legacy_direction(self, gradient: Tensor, variable: Any) -> Tensor:
        """Returns the direction of a step, with a momentum that grows more slowly than today's."""
        now, following = (self._momentum(ahead, variable.dtype) for ahead in (1, 2))
        product = ops.cast(self.product, variable.dtype) * now
        mean = self._averaged(variable, "momentum", gradient, self.beta_1)
        square = self._averaged(variable, "velocity", gradient * gradient, self.beta_2)
        square /= 1 - self.beta_2 ** ops.cast(self.iterations + 1, variable.dtype)
        mean = (1 - now) * gradient / (1 - product) + following * mean / (1 - product * following)
        return mean / (ops.sqrt(square) + self.epsilon)

    def _momentum(self, ahead: int, dtype: Any) -> Tensor:
        step = ops.cast(self.iterations + ahead, dtype)
        return nadam_momentum(self.beta_1, self.schedule_decay, step)

    def _lazy_state(self, variable: Any) -> list[Any]:
        return [variable]


def _registered(name: str) -> Any:
    """Returns the registered subclass of a stock optimizer, which keeps the stock name."""
    own = {cls.__name__: cls for cls in (Adagrad, Nadam, RMSprop)}.get(name)
    bases = _Keras2Steps, getattr(keras.optimizers, name)
    cls = own or type(name, bases, {"__module__": __name__})
    return keras.saving.register_keras_serializable("keras_rnn", f"Keras2{name}")(cls)


CLASSES = {name: _registered(name) for name in SLOTS}
globals().update(CLASSES)  # That is where pickle looks for them.
