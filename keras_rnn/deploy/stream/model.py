"""Makes of a model one that takes a frame, or a chunk of frames, at a time."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_rnn.backends.recurrence import Tensor
from keras_rnn.deploy.plan.planning import Plan
from keras_rnn.deploy.requirements import require_built_model
from keras_rnn.layers.copying import HALF, in_float32
from keras_rnn.layers.walk import all_layers


def streaming(model: keras.Model, *, chunk: int | None = None) -> keras.Model:
    """Makes a Keras model that takes one frame (time step) at a time, and passes its states along.

    The states start as zeros, and are in layer order: `(batch, units)` for each state of a cell,
    and `(batch, P, ...)` for a convolution that looks P frames back. It works on any backend. For
    the lowest latency, use `keras_rnn.freeze` instead.

    Args:
        model: A built Sequential or functional model that looks at most a few frames ahead.
        chunk: Takes so many frames in each call, as `(batch, chunk, features)`, instead of one
            frame as `(batch, features)`. A model with strides or upsampling along time needs a
            chunk, which must be a multiple of the total stride.

    Returns:
        A `keras.Model` from `[frame, *states]` to `[output, *states]`, for any batch size. Several
        inputs or outputs come one after the other, before the states, and its `.inputs` have their
        shapes. It shares the weights of `model`, except that a model in half or mixed precision
        gives a float32 copy. Its outputs lag by `.delay` input frames, and are zeros until then.

    Raises:
        TypeError: If `model` is not a `keras.Model`.
        ValueError: If a layer needs the whole sequence, or is not known to treat each time step
            alone; if the model is subclassed or not built; or if `chunk` does not fit.

    Example:
        ```python
        import keras
        import numpy as np

        import keras_rnn

        gru = keras_rnn.GRU(8, return_sequences=True)
        model = keras.Sequential([keras.Input((None, 3)), gru])
        x = np.random.rand(1, 5, 3).astype("float32")

        step = keras_rnn.streaming(model)
        states = [np.zeros((1, *state.shape[1:]), "float32") for state in step.inputs[1:]]
        for t in range(5):
            y, *states = step([x[:, t], *states])
        assert np.allclose(y, model(x)[:, -1], atol=1e-5)
        ```
    """
    require_built_model(model)
    return StreamingLayer(in_float32(model, HALF), chunk).as_model()


@keras.saving.register_keras_serializable("keras_rnn")
class Streaming(keras.Model):
    """This functional model takes a NumPy frame beside the state tensors that it returned."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # Keras saves the graph only with this signature.

    @property
    def delay(self) -> int:
        """Returns the number of input frames by which the outputs lag."""
        return next(one.plan.delay for one in self.layers if isinstance(one, StreamingLayer))

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        def convert(x: Any) -> Any:
            return ops.convert_to_tensor(x) if isinstance(x, np.ndarray) else x

        return super().__call__(keras.tree.map_structure(convert, inputs), *args, **kwargs)


@keras.saving.register_keras_serializable("keras_rnn", "Step")
class StreamingLayer(keras.layers.Wrapper):
    """Runs a model on one frame or chunk. In what `streaming` returns, it holds all the weights."""

    def __init__(self, layer: keras.Model, chunk: int | None = None, **kwargs: Any) -> None:
        is_count = isinstance(chunk, (int, np.integer)) and not isinstance(chunk, bool)
        if chunk is not None and not (is_count and chunk > 0):
            raise ValueError(
                "`chunk` must be the number of frames in each call, a positive integer, or None "
                f"for one frame without a time axis. Received: {chunk!r}"
            )
        if any(isinstance(inner, StreamingLayer) for inner in all_layers(layer)):
            raise ValueError(
                f"Model '{layer.name}' already takes a frame at a time. Pass the model that "
                "`streaming` made it from."
            )
        super().__init__(layer, **{"autocast": False, "name": "step", "dtype": "float32"} | kwargs)
        self.built = True
        self.plan = Plan(layer, None if chunk is None else int(chunk))
        self.plan.require_whole_frames()

    def call(self, inputs: list[Tensor]) -> list[Tensor]:
        return self.plan.run(inputs)

    def compute_output_spec(self, inputs: list[keras.KerasTensor]) -> list[keras.KerasTensor]:
        # Tracing, unlike arithmetic on shapes, finds now what would fail at the first frame.
        outputs = super().compute_output_spec(inputs)
        return [keras.KerasTensor((None, *y.shape[1:]), y.dtype) for y in outputs]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"chunk": self.plan.chunk}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "StreamingLayer":
        model = keras.saving.deserialize_keras_object(config["layer"])
        if not model.built:  # Keras puts that off, but the plan needs the graph now.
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


# Keras names a layer's weights in a file after its class, and stored files have this name there.
StreamingLayer.__name__ = "Step"
