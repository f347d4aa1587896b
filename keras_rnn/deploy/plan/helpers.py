"""Defines the operations that deployment adds to a graph, each on behalf of one of the model's."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from keras import ops

from keras_rnn.backends.recurrence import Tensor
from keras_rnn.layers.graph import Call, ModelValue

if TYPE_CHECKING:
    from keras_rnn.deploy.plan.sliding import Sliding


class Helper:
    """A helper takes a list of tensors. Messages name the operation that it `stands_for`."""

    def __init__(self, stands_for: Any, function: Callable[..., Any] = ops.copy) -> None:
        self.stands_for, self._function = getattr(stands_for, "stands_for", stands_for), function

    def on(self, inputs: list[ModelValue], outputs: list[ModelValue]) -> Call:
        return Call(self, ((inputs,), {}), outputs)

    def call(self, inputs: list[Tensor]) -> Any:
        return self._function(*inputs)

    def __call__(self, inputs: list[Tensor]) -> Any:
        return self.call(inputs)


class EachStep(Helper):
    """Its function is known to treat each time step alone."""


class Slides(Helper):
    """Does what its `Sliding` describes, whose padding must be zeros or a mirror."""

    def __init__(self, stands_for: Any, sliding: "Sliding") -> None:
        super().__init__(stands_for)
        self.sliding = sliding

    def call(self, inputs: list[Tensor]) -> Tensor:
        (x,), sliding = inputs, self.sliding
        if sliding.before or sliding.after:
            widths = [(0, 0), (sliding.before, sliding.after), *[(0, 0)] * (len(x.shape) - 2)]
            x = ops.pad(x, widths, "reflect" if sliding.mirrored_taps else "constant")
        y, (first, last) = sliding.step(x), sliding.crop
        return y[:, first : -last or None] if first or last else y


class Peak(Helper):
    """Gives each row, as (B, 1, 1), the largest number of all rows and time steps."""

    def call(self, inputs: list[Tensor]) -> Tensor:
        (x,) = inputs
        return ops.zeros_like(x[:, :1, :1]) + ops.max(x)
