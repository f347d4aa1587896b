"""Turns a causal model into one that takes a frame, or a chunk of frames, at a time."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_rnn.deploy.copies import HALF, in_float32
from keras_rnn.deploy.stream.graph import require_built_model
from keras_rnn.deploy.stream.plan import FramePlan
from keras_rnn.layers.walk import all_layers
from keras_rnn.ops.recurrence import Tensor


def streaming(model: keras.Model, *, chunk: int | None = None) -> keras.Model:
    """A model `[x_t, *states] -> [y_t, *states]` that shares the weights of `model`.

    Where `model` maps (B, T, F) to (B, T, Y), x_t is (B, F) and y_t is (B, Y), for any B. Several
    inputs or outputs come one after the other. States are in layer order and start as zeros:
    (B, H) for each state of a cell, and (B, P, ...) for a convolution that looks P frames back.

    With `chunk=N`, x_t is a block of frames (B, N, F) and y_t is (B, N, Y), with the same states.
    The model may then have strides and upsampling along time, which change the N of y_t; N must
    be a multiple of the total stride. Without a chunk there is no loop over time.

    A model in half or mixed precision gives a float32 copy. Raises a ValueError that names the
    layer if one looks ahead or across time, or is not known to treat each step alone.
    """
    require_built_model(model)
    return Step(in_float32(model, HALF), chunk).as_model()


@keras.saving.register_keras_serializable("keras_rnn")
class Streaming(keras.Model):
    """A functional model that takes a NumPy frame beside the state tensors that it returned."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        def convert(x: Any) -> Any:
            return ops.convert_to_tensor(x) if isinstance(x, np.ndarray) else x

        return super().__call__(keras.tree.map_structure(convert, inputs), *args, **kwargs)


@keras.saving.register_keras_serializable("keras_rnn")
class Step(keras.layers.Wrapper):
    """Runs a model on one frame or chunk: the only layer with weights in what `streaming` returns.

    Saved files hold the name of this class, in their configs and in the paths of their weights.
    """

    def __init__(self, layer: keras.Model, chunk: int | None = None, **kwargs: Any) -> None:
        is_count = isinstance(chunk, (int, np.integer)) and not isinstance(chunk, bool)
        if chunk is not None and not (is_count and chunk > 0):
            raise ValueError(
                "`chunk` must be the number of frames in each call, a positive integer, or None "
                f"for one frame without a time axis. Received: {chunk!r}"
            )
        if any(isinstance(inner, Step) for inner in all_layers(layer)):
            raise ValueError(
                f"Model '{layer.name}' already takes a frame at a time. Pass the model that "
                "`streaming` made it from."
            )
        super().__init__(layer, **{"autocast": False, "name": "step", "dtype": "float32"} | kwargs)
        self.built = True
        self.plan = FramePlan(layer, None if chunk is None else int(chunk))

    def call(self, inputs: list[Tensor]) -> list[Tensor]:
        return self.plan.run(inputs)

    def compute_output_spec(self, inputs: list[keras.KerasTensor]) -> list[keras.KerasTensor]:
        # Tracing, unlike arithmetic on shapes, finds now what would fail at the first frame.
        outputs = super().compute_output_spec(inputs)
        return [keras.KerasTensor((None, *y.shape[1:]), y.dtype) for y in outputs]

    def get_config(self) -> dict[str, Any]:
        chunk = self.plan.chunk  # left out if None, so that release 0.1 opens the file too
        return super().get_config() | ({} if chunk is None else {"chunk": chunk})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Step":
        model = keras.saving.deserialize_keras_object(config["layer"])
        if not model.built:  # Keras puts that off, but the plan needs the graph now
            model.build_from_config(config["layer"]["build_config"])
        return cls(**config | {"layer": model})

    def as_model(self) -> keras.Model:
        plan = self.plan
        time = () if plan.chunk is None else (plan.chunk,)
        inputs = [
            keras.Input(
                (*time, *x.shape[2:]) if plan.has_time(x) else x.shape[1:], dtype=x.dtype, name=name
            )
            for x, name in zip(plan.inputs + plan.states, plan.input_names, strict=True)
        ]
        outputs = [
            keras.layers.Identity(name=name, dtype=y.dtype, autocast=False)(y)
            for y, name in zip(self(inputs), plan.output_names, strict=True)
        ]
        return Streaming(inputs, outputs, name=f"{self.layer.name}_streaming")
