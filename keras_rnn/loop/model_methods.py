"""Implements our models' `fit`, `evaluate` and `predict`, with Keras's arguments and results.

The step is Keras's own traced function, so a model's `train_step` and `jit_compile` hold as ever.
"""

import functools
import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.callbacks import CallbackList

from keras_rnn.backends.internals import KERAS_RELEASE, private
from keras_rnn.loop.batches import Batches, as_declared, can_group, groups
from keras_rnn.loop.choice import FEATURE, is_stock
from keras_rnn.loop.epochs import Logs, Loop, Steps
from keras_rnn.loop.multi_step import MultiStep, Outcome
from keras_rnn.loop.updates import quicker_updates

_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}
_TRAINER = "keras.src.backend.tensorflow.trainer"


class _KerasParts:
    """Looks up the private parts of Keras that our loop calls. Methods take the model first."""

    def __init__(self) -> None:
        slicing, model = "keras.src.trainers.data_adapters.array_slicing", keras.Model
        self.split = private(slicing, "train_validation_split", FEATURE)
        self.as_numbers = private("keras.src.utils.python_utils", "pythonify_logs", FEATURE)
        self.join = private(_TRAINER, "potentially_ragged_concat", FEATURE)
        self.to_numpy = private(_TRAINER, "convert_to_np_if_not_ragged", FEATURE)
        self.require_compiled = private(model, "_assert_compile_called", FEATURE)
        self.final_logs = private(model, "_get_metrics_result_or_logs", FEATURE)
        self.in_order = private(model, "_flatten_metrics_in_order", FEATURE)


_parts = functools.cache(_KerasParts)


def look_up_private_names() -> None:
    """Raises `UnsupportedRelease` if this Keras lacks one that the loop needs."""
    _parts()
    batches = Batches(x=np.zeros(1), shuffle=True)
    private(type(batches.epochs), "_get_iterator", FEATURE)
    batches.executions()


def fit(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: Any = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: Any = True,
    class_weight: Any = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: Any = 1,
) -> keras.callbacks.History:
    _parts().require_compiled(model, "fit")
    if (most := keras.config.max_epochs()) and most < epochs:
        warnings.warn(f"Limiting epochs to {most}", stacklevel=3)
        epochs = most
    data = x, y, sample_weight
    if validation_split and validation_data is None:
        data, validation_data = _parts().split(data, validation_split)
    validation = None
    if validation_data is not None:
        validation = _named(keras.utils.unpack_x_y_sample_weight(validation_data))
        validation |= {"batch_size": validation_batch_size or batch_size, "steps": validation_steps}
    options = {"batch_size": batch_size, "shuffle": shuffle, "class_weight": class_weight}
    loop = _ModelLoop(model, validation, steps_per_epoch, **_named(data), **options)
    loop.hooks = loop.begin(callbacks, verbose, epochs=epochs, add_history=True)
    first = vars(model).get("_initial_epoch") or initial_epoch  # BackupAndRestore sets it.
    logs = loop.run_epochs(range(first, epochs), validation_freq if validation else ())
    loop.finish(model.optimizer if epochs > 0 else None, logs)
    return model.history


def evaluate(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    verbose: Any = "auto",
    sample_weight: Any = None,
    steps: int | None = None,
    callbacks: Any = None,
    return_dict: bool = False,
    **kwargs: Any,
) -> Any:
    _parts().require_compiled(model, "evaluate")
    if kwargs:
        raise ValueError(f"Arguments not recognized: {kwargs}")
    data = _named((x, y, sample_weight))
    logs = ModelSteps(model, "test", steps, **data, batch_size=batch_size).score(callbacks, verbose)
    return logs if return_dict else _parts().in_order(model, logs)


def predict(
    model: keras.Model,
    x: Any,
    batch_size: int | None = None,
    verbose: Any = "auto",
    steps: int | None = None,
    callbacks: Any = None,
) -> Any:
    run = _Predictions(model, steps, x=x, batch_size=batch_size)
    run.run(hooks := run.begin(callbacks, verbose))
    hooks.on_predict_end()
    if not run.outputs:
        raise ValueError("There is nothing to predict on, because `x` holds no batch.")
    return keras.tree.map_structure(_parts().to_numpy, _joined(run.outputs))


def _joined(outputs: list[Any]) -> Any:
    if len(outputs) == 1:
        return outputs[0]
    return keras.tree.map_structure(lambda *parts: _parts().join(list(parts)), *outputs)


def _named(data: Any) -> dict[str, Any]:
    return dict(zip(("x", "y", "sample_weight"), data, strict=True))


class ModelSteps(Steps):
    """Runs a model's `train_function`, `test_function` or `predict_function` over some data."""

    def __init__(self, model: keras.Model, kind: str, steps: int | None, **data: Any) -> None:
        super().__init__(kind)
        self.model, self._stride = model, model.steps_per_execution
        self._batches = Batches(steps_per_epoch=steps, steps_per_execution=self._stride, **data)
        self._logs: Any = {}
        self._first: Any = None  # This is the number of the step at which the next group begins.
        self.iterator: Any = None

    def begin(self, callbacks: Any, verbose: Any, epochs: int = 1, **options: Any) -> CallbackList:
        """Returns the callbacks, once they have been told that a run begins."""
        model, self._logs = self.model, {}
        if not isinstance(callbacks, CallbackList):
            options |= {"verbose": verbose, "epochs": epochs, "steps": self.length}
            callbacks = CallbackList(callbacks, add_progbar=verbose != 0, model=model, **options)
        getattr(model, f"make_{self.kind}_function")()
        if vars(model).get(_FLAGS[self.kind]) is not False:  # Keras tracks each assignment, slowly.
            setattr(model, _FLAGS[self.kind], False)
        getattr(callbacks, f"on_{self.kind}_begin")()
        return callbacks

    def run(self, hooks: CallbackList) -> None:
        self._executions = self._batches.executions()
        with self._batches.epochs.catch_stop_iteration():
            super().run(hooks)

    def results(self, hooks: CallbackList) -> Logs:
        """Runs one pass, and returns its metrics."""
        self.run(hooks)
        return _parts().final_logs(self.model, self._logs)

    def score(self, callbacks: Any, verbose: Any) -> Logs:
        """Runs a whole evaluation, and returns its metrics."""
        self._batches.epochs.reset()
        hooks = self.begin(callbacks, verbose)
        self.model.reset_metrics()
        logs = self.results(hooks)
        # Earlier releases return the tensors of a model's own `test_step`.
        if KERAS_RELEASE >= (3, 14):
            logs = _parts().as_numbers(logs)
        hooks.on_test_end(logs)
        return logs

    @property
    def length(self) -> int | None:
        return self._batches.epochs.num_batches

    @property
    def is_stopped(self) -> bool:
        return getattr(self.model, _FLAGS[self.kind])

    def next_step(self) -> int | None:
        self._first, _, self.iterator = next(self._executions, (None, None, None))
        return self._first

    def run_group(self, limit: int) -> int:
        function, length = getattr(self.model, f"{self.kind}_function"), self.length
        left = length if length and length > 0 else math.inf  # With -1, the data decides.
        wanted = math.ceil(min(limit, left - self._first) / self._stride)
        try:
            # A Monitor puts itself around the function, and shortens the groups.
            watch = getattr(function, "watch_group", None)
            executions = watch(self, wanted) if watch else self.execute(function, wanted)
        except tf.errors.OutOfRangeError:
            raise StopIteration from None
        for _ in itertools.islice(self._executions, executions - 1):
            pass
        return executions * self._stride

    def execute(self, function: Callable[..., Any], wanted: int) -> int:
        """Runs up to so many of the model's `steps_per_execution`, and returns how many it ran."""
        if not (is_stock(function) and can_group(self.iterator)):
            self._call_once(function)
            return 1
        step = vars(function).get("multi_step")
        if step is None:  # It lasts as long as the function, which `compile` discards.
            step = vars(function)["multi_step"] = MultiStep(
                functools.partial(self._step, self.model, function)
            )
        widen = functools.partial(as_declared, self.iterator) if self._is_traced_wide() else list
        done = 0
        for group in groups(self.iterator, wanted * self._stride):
            self._keep(step(group, widen=widen))
            done += group.count
        if not done:
            raise StopIteration
        return math.ceil(done / self._stride)

    def logs(self) -> Logs:
        return self._logs

    @staticmethod
    def _step(model: keras.Model, function: Callable[..., Any], batch: Any, _: Any) -> Outcome:
        """Traces Keras's function on one batch. It is static, so that no trace holds the data."""
        return Outcome(last=function(iter([batch])))

    def _keep(self, outcome: Outcome) -> None:
        self._logs = outcome.last

    def _call_once(self, function: Callable[..., Any]) -> None:
        self._logs = function(self.iterator)

    def _is_traced_wide(self) -> bool:
        """Returns whether to trace for the shapes that the data declares, and not for a batch's."""
        # In the first two cases Keras does so too.
        return self._stride > 1 or KERAS_RELEASE < (3, 16) or self._saves_a_trace()

    def _saves_a_trace(self) -> bool:
        """Returns whether a smaller last batch can share the others' trace and change no number."""
        if not isinstance(self.model, (keras.Function, keras.Sequential)):
            return False  # Its `outputs`, if it has any, are something of the user's.
        return self._batches.has_last_batch and len(getattr(self.model, "outputs", None) or ()) == 1


class _Predictions(ModelSteps):
    """Runs a model's `predict_function`, and collects the outputs of each call."""

    def __init__(self, model: keras.Model, steps: int | None, **data: Any) -> None:
        super().__init__(model, "predict", steps, **data)
        self.outputs: list[Any] = []

    def run_group(self, limit: int) -> int:
        self._earlier_outputs = len(self.outputs)
        return super().run_group(limit)

    def logs(self) -> Logs:
        return {"outputs": _joined(self.outputs[self._earlier_outputs :])}

    @staticmethod
    def _step(model: keras.Model, function: Callable[..., Any], batch: Any, _: Any) -> Outcome:
        return Outcome(each=function([batch]))

    def _keep(self, outcome: Outcome) -> None:
        self.outputs += outcome.each

    def _call_once(self, function: Callable[..., Any]) -> None:
        if not (batches := list(itertools.islice(self.iterator, self._stride))):
            raise StopIteration
        self.outputs.append(function(batches))

    def _is_traced_wide(self) -> bool:
        return self._saves_a_trace()


class _ModelLoop(ModelSteps, Loop):
    """Runs the epochs of `model.fit`. `validation` holds the arguments of its `ModelSteps`."""

    def __init__(self, model: keras.Model, validation: Any, steps: int | None, **data: Any) -> None:
        super().__init__(model, "train", steps, **data)
        self._batches.epochs.reset()
        self._validation = functools.cache(lambda: ModelSteps(model, "test", **validation))

    def train(self, epoch: int) -> Logs:
        self.model.reset_metrics()
        self.hooks.on_epoch_begin(epoch)
        return dict(self.results(self.hooks))

    def validate(self) -> Logs:
        return self._validation().score(self.hooks, verbose=0)

    @staticmethod
    def _step(model: keras.Model, function: Callable[..., Any], batch: Any, _: Any) -> Outcome:
        with quicker_updates(model.optimizer):
            return Outcome(last=function(iter([batch])))
