"""Runs a live PyTorch module and the Keras model on one input, and changes neither of them."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_rnn.layers.walk import all_layers, recurrent_layers
from keras_rnn.weights.core import Array
from keras_rnn.weights.whole_model.parts import Part

# A share of the largest output. A GPU may multiply float32 with 10 bits.
_TOLERANCE, _ON_A_GPU, _IN_16_BITS = 1e-4, 3e-3, 3e-2
_RANDOM_BATCH, _RANDOM_LENGTH = 3, 32


class Layout(NamedTuple):
    """This is one way in which PyTorch may order the axes of what Keras takes or gives."""

    to_torch: Callable[[Array], Array]
    to_keras: Callable[[Array], Array]


_AS_IT_IS = Layout(np.asarray, np.asarray)
_CHANNELS_FIRST = Layout(
    lambda x: np.moveaxis(x, -1, 1) if x.ndim > 2 else x,
    lambda x: np.moveaxis(x, 1, -1) if x.ndim > 2 else x,
)
_TIME_FIRST = Layout(*[lambda x: np.swapaxes(x, 0, 1) if x.ndim > 1 else x] * 2)


class _Reads(keras.StatelessScope):
    """Gives variables other values for one call, and notes the order in which they are read."""

    def __init__(self, values: Sequence[tuple[Any, Array]]) -> None:
        super().__init__(values)
        self.order: dict[int, int] = {}

    def get_current_value(self, variable: Any) -> Any:
        self.order.setdefault(id(variable), len(self.order))
        return super().get_current_value(variable)


class Trial:
    """This holds the module's outputs for a sample, and the order of the calls on each side."""

    def __init__(self, model: Any, module: Any, sample: Any) -> None:
        self._model, self._module = model, module
        inner = list(module.modules())
        has_channels = any(hasattr(m, "in_channels") or hasattr(m, "num_features") for m in inner)
        self._layouts = [_AS_IT_IS, *[_CHANNELS_FIRST] * has_channels]
        self._layouts += [_TIME_FIRST] * any(not getattr(m, "batch_first", True) for m in inner)
        self._calls: dict[int, int] = {}
        sample = _as_arrays(sample)
        self._x, self._reads = _results("The model", self._tried_in_keras, sample, self._layouts)[0]
        self._expected = _results("The module", self._tried_in_torch, self._x, self._layouts)

    def time_in_model(self, part: Part) -> float:
        """Returns when the part is first used, or infinity if it never is."""
        return min(self._reads.get(id(w.variable), math.inf) for w in part.weights.values())

    def time_in_source(self, part: Part) -> float:
        """Returns when the part is first used, or infinity if it never is."""
        owner = part.settings.get("owner")  # An attention uses its out_proj without calling it.
        users = [part.module, *[owner] * (getattr(owner, "out_proj", None) is part.module)]
        return min(self._calls.get(id(user), math.inf) for user in users)

    @property
    def tolerance(self) -> float:
        tensors = [one for one in self._module.parameters() if one.is_floating_point()]
        dtypes = [*(x.compute_dtype for x in all_layers(self._model)), *(x.dtype for x in tensors)]
        if any("float16" in str(dtype) for dtype in dtypes):
            return _IN_16_BITS
        devices = [getattr(x, "device", "cpu") for x in (*tensors, self._model.weights[0].value)]
        return _TOLERANCE if all("cpu" in str(one).lower() for one in devices) else _ON_A_GPU

    @property
    def is_telling(self) -> bool:
        """Returns whether the outputs vary with the input, so that equal ones are no accident."""
        outputs = (y for y in _leaves(self._expected[0]) if y.ndim and y.size)
        return any(np.ptp(y, axis=0).max() > 10 * self.tolerance * np.abs(y).max() for y in outputs)

    def difference(self, values: Sequence[tuple[Any, Array]]) -> float:
        """Returns how far the outputs differ with these weights, as a share of the largest."""
        outputs, _ = self._run_keras(self._x, values)
        return min(self._difference(outputs, expected) for expected in self._expected)

    def shapes(self) -> str:
        ours, theirs = self._run_keras(self._x, [])[0], self._expected[0]
        return " and ".join(str([y.shape for y in _leaves(one)]) for one in (ours, theirs))

    def _difference(self, outputs: Any, expected: Any) -> float:
        if isinstance(outputs, Mapping) and isinstance(expected, Mapping):
            expected = [expected[key] for key in outputs if key in expected] or expected
        ours, theirs = _leaves(outputs), _leaves(expected)
        choices = [[y] for y in theirs]
        if len(ours) != len(theirs):  # One side also returns states, which PyTorch stacks.
            choices = [theirs + [row for y in theirs if y.ndim == 3 for row in y]] * len(ours)
        distances = [
            min(
                (_distance(y, layout.to_keras(one)) for one in own for layout in self._layouts),
                default=math.inf,
            )
            for y, own in zip(ours, choices, strict=True)
        ]
        return max(distances, default=math.inf)

    def _tried_in_keras(self, sample: Any, layout: Layout) -> tuple[Any, dict[int, int]]:
        x = keras.tree.map_structure(layout.to_keras, sample)
        return x, self._run_keras(x, [])[1]

    def _run_keras(self, x: Any, values: Sequence[tuple[Any, Array]]) -> tuple[Any, dict[int, int]]:
        states = [layer.states for layer in recurrent_layers(self._model) if layer.stateful]
        zeros = [(state, np.zeros(state.shape)) for state in keras.tree.flatten(states)]
        with _Reads([*values, *zeros]) as reads:
            tensors = keras.tree.map_structure(keras.ops.convert_to_tensor, x)
            return self._model(tensors, training=False), reads.order

    def _tried_in_torch(self, sample: Any, layout: Layout) -> Any:
        import torch

        module, calls = self._module, dict[int, int]()
        floats = (one for one in module.state_dict().values() if torch.is_floating_point(one))
        like = next(floats, torch.zeros(0))

        def as_tensor(array: Array) -> Any:
            dtype = {"f": like.dtype, "b": torch.bool}.get(array.dtype.kind, torch.int64)
            return torch.tensor(layout.to_torch(array).copy()).to(like.device, dtype)

        def note(called: Any, _: Any) -> None:
            calls.setdefault(id(called), len(calls))

        x = keras.tree.map_structure(as_tensor, sample)
        with (
            _left_as_it_was(module),
            torch.nn.modules.module.register_module_forward_pre_hook(note),
        ):
            if isinstance(x, Mapping):
                outputs = module(**x)
            elif isinstance(x, list):
                outputs = module(*x)
            else:
                outputs = module(
                    *[x] * (3 if isinstance(module, torch.nn.MultiheadAttention) else 1)
                )
            # An output may be a view of a buffer that is about to be restored.
            outputs = (
                {key: _leaves(y) for key, y in outputs.items()}
                if isinstance(outputs, Mapping)
                else _leaves(outputs)
            )
        self._calls = self._calls or calls
        return outputs


def random_trial(model: Any, module: Any) -> Trial | None:
    """Returns a trial on random input of the model's shape, or None if that tells nothing."""
    random = np.random.default_rng(0)
    embeddings = [one for one in all_layers(model) if isinstance(one, keras.layers.Embedding)]

    def like(shape: Sequence[int | None], dtype: str) -> Array:
        sizes = [shape[0] or _RANDOM_BATCH, *(size or _RANDOM_LENGTH for size in shape[1:])]
        if "float" in dtype and not (embeddings and len(shape) == 2):
            return random.standard_normal(sizes, np.float32)
        return random.integers(min((one.input_dim for one in embeddings), default=2), size=sizes)

    with contextlib.suppress(Exception):  # Either side may need another input.
        inputs = [(x.shape, x.dtype) for x in getattr(model, "inputs", None) or ()]
        inputs = inputs or [(model.get_build_config()["input_shape"], "float32")]
        trial = Trial(model, module, [like(*one) for one in inputs])
        return trial if trial.is_telling else None
    return None


def _results(
    who: str, run: Callable[[Any, Layout], Any], sample: Any, layouts: list[Layout]
) -> list[Any]:
    """Returns a result for each layout in which it runs, and raises if there is none."""
    results, errors = [], []
    for layout in layouts:
        try:
            results.append(run(sample, layout))
        except Exception as error:  # It is the user's code, and may raise anything.
            errors.append(error)
    if not results:
        raise ValueError(
            f"Nothing was assigned. {who} cannot run on `sample_data`, which must be an input that "
            "both take: an array, a list of arguments, or a dict of keyword arguments. "
            f"({type(errors[0]).__name__}: {errors[0]})"
        ) from errors[0]
    return results


@contextlib.contextmanager
def _left_as_it_was(module: Any) -> Iterator[None]:
    """Puts the module in `eval()`, and afterwards undoes what `forward` or `max_norm` changed."""
    import torch

    held = [
        (one, dict(vars(one)), {"training": one.training, **dict(one.named_buffers(recurse=False))})
        for one in module.modules()
    ]
    tensors = [one.detach() for one in (*module.parameters(), *module.buffers())]
    copies = [(tensor, tensor.clone()) for tensor in tensors if not tensor.is_sparse]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            module.eval()
            yield
    finally:
        for one, attributes, assigned in held:
            for name in vars(one).keys() - attributes.keys():
                del vars(one)[name]
            vars(one).update(attributes)
            for name, value in assigned.items():
                setattr(one, name, value)
        for tensor, copy in copies:
            if not torch.equal(tensor, copy):
                tensor.copy_(copy)


def _as_arrays(sample: Any) -> Any:
    """Returns an array, or for several inputs a list or a dict of arrays."""
    if isinstance(sample, Mapping):
        return {key: _as_array(one) for key, one in sample.items()}
    if isinstance(sample, (list, tuple)) and all(hasattr(one, "shape") for one in sample):
        return _as_array(sample[0]) if len(sample) == 1 else list(map(_as_array, sample))
    return _as_array(sample)


def _as_array(value: Any) -> Array:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() else value
        return value.numpy().copy()
    return np.asarray(value)


def _leaves(outputs: Any) -> list[Array]:
    if isinstance(outputs, (Mapping, list, tuple)):
        items = outputs.values() if isinstance(outputs, Mapping) else outputs
        return [leaf for item in items for leaf in _leaves(item)]
    return [_as_array(outputs).astype(np.float64)] if hasattr(outputs, "shape") else []


def _distance(ours: Array, theirs: Array) -> float:
    """Returns the relative gap, or infinity for NaN or another shape, apart from axes of one."""
    if np.squeeze(ours).shape != np.squeeze(theirs).shape or not ours.size:
        return math.inf
    with np.errstate(all="ignore"):
        gap = np.abs(np.squeeze(ours) - np.squeeze(theirs)).max()
        return float(
            np.nan_to_num(gap and gap / np.abs(theirs).max(), nan=math.inf, posinf=math.inf)
        )
