"""Turns a causal model into one that takes a frame at a time."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_rnn.deploy import frames, names
from keras_rnn.deploy.graph import Value, functional_of, require_built_model, trace
from keras_rnn.deploy.plan import Plan
from keras_rnn.deploy.precision import HALF, in_float32
from keras_rnn.deploy.stages import Role
from keras_rnn.layers.walk import all_layers
from keras_rnn.ops.recurrence import Tensor


def streaming(model: keras.Model) -> keras.Model:
    """A loop-free model `[x_t, *states] -> [y_t, *states]` that shares the weights of `model`.

    Where `model` maps (B, T, F) to (B, T, Y), x_t is (B, F) and y_t is (B, Y), for any B. Several
    inputs or outputs come one after the other. States are in layer order and start as zeros:
    (B, H) for each state of a cell, and (B, N, F) for a convolution that looks N frames back.

    A model in half or mixed precision gives a float32 copy. Raises a ValueError that names the
    layer if one looks ahead or across time, or is not known to treat each step alone.
    """
    require_built_model(model)
    return Step(in_float32(model, HALF)).as_model()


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
    """Runs a model on one frame: the only layer with weights in what `streaming` returns."""

    def __init__(self, layer: keras.Model, **kwargs: Any) -> None:
        super().__init__(layer, **{"autocast": False, "name": "step", "dtype": "float32"} | kwargs)
        self.built = True
        self.schedule = Schedule(layer)

    def call(self, inputs: list[Tensor]) -> list[Tensor]:
        return self.schedule.run(inputs)

    def compute_output_spec(self, inputs: list[keras.KerasTensor]) -> list[keras.KerasTensor]:
        # Tracing, unlike arithmetic on shapes, finds now what would fail at the first frame.
        outputs = super().compute_output_spec(inputs)
        return [keras.KerasTensor((None, *y.shape[1:]), y.dtype) for y in outputs]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Step":
        model = keras.saving.deserialize_keras_object(config["layer"])
        if not model.built:  # Keras puts that off, but the schedule needs the graph now
            model.build_from_config(config["layer"]["build_config"])
        return cls(**config | {"layer": model})

    def as_model(self) -> keras.Model:
        schedule = self.schedule
        inputs = [
            keras.Input(schedule.frame_shape(x), dtype=x.dtype, name=name)
            for x, name in zip(schedule.inputs, schedule.input_names, strict=True)
        ]
        outputs = [
            keras.layers.Identity(name=name, dtype=y.dtype, autocast=False)(y)
            for y, name in zip(self(inputs), schedule.output_names, strict=True)
        ]
        return Streaming(inputs, outputs, name=f"{self.layer.name}_streaming")


class Schedule:
    """A model's plan, with the order and the names of what goes in and out at each frame."""

    def __init__(self, model: keras.Model) -> None:
        functional = _require_graph(model)
        self.graph = trace(functional)
        self.plan = Plan(self.graph)
        order = {id(layer): index for index, layer in enumerate(all_layers(model))}
        stages = [stage for stage in self.plan.stages if stage.states]
        stages.sort(key=lambda stage: order[id(stage.call.operation)])
        self.states = [state for stage in stages for state in stage.states]
        self.inputs = self.plan.inputs + self.states
        self.outputs = self.plan.outputs + [state for s in stages for state in s.next_states]

        state_names, next_names = names.state_names(len(self.states))
        taken = ["step", *state_names, *next_names]
        chosen = dict(
            zip(self.graph.inputs, names.chosen_names(functional._inputs_struct), strict=True)
        )
        inputs = names.complete([chosen[x] for x in self.plan.inputs], "input", taken)
        every = zip(self.graph.outputs, names.chosen_names(functional._outputs_struct), strict=True)
        kept = [name for y, name in every if y in self.plan.outputs]
        self.input_names = inputs + state_names
        self.output_names = names.complete(kept, "output", taken + inputs) + next_names

    def has_time(self, value: Value) -> bool:
        return self.plan.roles.get(value) is Role.SEQUENCE

    def frame_shape(self, value: Value) -> tuple[int | None, ...]:
        return value.shape[2 if self.has_time(value) else 1 :]

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        given = zip(self.inputs, inputs, strict=True)
        tensors = self.plan.run(
            {v: frames.add_time(x) if self.has_time(v) else x for v, x in given}
        )
        # Either way a new tensor, without the mask that the old one may carry.
        return [
            (frames.drop_time if self.has_time(y) else ops.copy)(tensors[y]) for y in self.outputs
        ]


def _require_graph(model: keras.Model) -> Any:
    if any(isinstance(layer, Step) for layer in all_layers(model)):
        raise ValueError(
            f"Model '{model.name}' already takes a frame at a time. Pass the model that "
            "`streaming` made it from."
        )
    functional = functional_of(model)
    if functional is None:
        raise ValueError(
            f"Cannot stream '{model.name}' ({type(model).__name__}): its `call` is Python code, "
            "which may look ahead. Make it functional, with the same weights: "
            "x = keras.Input((None, features)); model = keras.Model(x, model.call(x))"
        )
    return functional
