"""keras_rnn and stock Keras, through the same code, on the backend of this process."""

import logging
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import keras
import numpy as np
from cases import Case
from custom_cells import CELLS
from keras import ops
from peers import Prepared

# TensorFlow takes one function for each case for retracing.
logging.getLogger("tensorflow").setLevel("ERROR")
warnings.filterwarnings("ignore", ".*does not support masking")


class Job(NamedTuple):
    """`forward(call, *tensors)` gives a layer's results, where `call` is the layer or its twin."""

    layer: keras.Layer
    forward: Callable[..., list[Any]]
    tensors: list[Any]  # the input, any initial states, and any mask
    upstream: list[Any]  # for each result, in training
    watched: int  # so many of the tensors get gradients, and then the results are returned too


def ours(case: Case) -> Prepared:
    import keras_rnn

    path = keras_rnn.explain(keras_rnn.LSTM(1))
    if f"): {'cuDNN' if case.on_gpu else 'fused'}" not in path:
        raise RuntimeError(f"keras_rnn is not on its fast path: {path}")
    return prepare(case, keras_rnn, jit_compile=False)


def graph(case: Case) -> Prepared:
    """Stock Keras, as its backend runs by default: a graph, `jax.jit`, or PyTorch's eager mode."""
    return prepare(case, keras.layers, jit_compile=False)


def xla(case: Case) -> Prepared:
    return prepare(case, keras.layers, jit_compile=True)


def prepare(case: Case, module: ModuleType, jit_compile: bool) -> Prepared:
    keras.utils.set_random_seed(0)
    return on_this_backend(_job(case, _build_layer(case, module)), jit_compile, case.on_gpu)


def on_this_backend(job: Job, jit_compile: bool = False, on_gpu: bool = False) -> Prepared:
    if keras.backend.backend() == "tensorflow":
        return _on_tensorflow(job, jit_compile)
    return {"jax": _on_jax, "torch": _on_torch}[keras.backend.backend()](job, on_gpu)


def _job(case: Case, layer: keras.Layer) -> Job:
    def arrays(shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
        return [np.roll(case.normal(*shape), index) for index, shape in enumerate(shapes)]

    batch, _, _, units = case.shape
    state_count = case.initial_state * (1 + (case.layer == "LSTM")) * (1 + case.bidirectional)
    given = [case.x(), *arrays([(batch, units)] * state_count)]
    given += [case.mask_array()] if case.mask else []
    shapes = layer.compute_output_shape(case.shape[:3])
    shapes = shapes[: None if case.complete else 1] if layer.return_state else [shapes]
    upstream = [ops.convert_to_tensor(each, layer.compute_dtype) for each in arrays(shapes)]

    def forward(call: Any, x: Any, *others: Any) -> list[Any]:
        extra = {"initial_state": list(others[:state_count])} if state_count else {}
        extra |= {"mask": others[-1]} if case.mask else {}
        results = call(x, **extra, training=case.training)
        return list(results[: len(shapes)]) if layer.return_state else [results]

    tensors = [ops.convert_to_tensor(array, array.dtype.name) for array in given]
    return Job(layer, forward, tensors, upstream * case.training, case.complete * (1 + state_count))


def _on_tensorflow(job: Job, jit_compile: bool) -> Prepared:
    import tensorflow as tf

    @tf.function(jit_compile=jit_compile)
    def run(*arguments: tf.Tensor) -> list[tf.Tensor]:
        tensors, upstream = list(arguments[: len(job.tensors)]), arguments[len(job.tensors) :]
        if not upstream:
            return job.forward(job.layer, *tensors)
        with tf.GradientTape() as tape:
            tape.watch(tensors[: job.watched])
            results = job.forward(job.layer, *tensors)
        sources = [*job.layer.trainable_variables, *tensors[: job.watched]]
        return tape.gradient(results, sources, list(upstream)) + results * bool(job.watched)

    return lambda: run(*job.tensors, *job.upstream)


def _on_jax(job: Job, on_gpu: bool) -> Prepared:
    import jax

    if on_gpu:  # TensorFloat-32 rounds by as much as the check of the results allows.
        jax.config.update("jax_default_matmul_precision", "highest")
    weights, others = (
        [variable.value for variable in variables]
        for variables in (job.layer.trainable_variables, job.layer.non_trainable_variables)
    )

    @jax.jit
    def run(weights: list[Any], tensors: list[Any], upstream: list[Any]) -> list[Any]:
        def forward(weights: list[Any], watched: list[Any]) -> list[Any]:
            def call(*arguments: Any, **keywords: Any) -> Any:
                return job.layer.stateless_call(weights, others, *arguments, **keywords)[0]

            return job.forward(call, *watched, *tensors[job.watched :])

        if not upstream:
            return forward(weights, tensors[: job.watched])
        results, pull_back = jax.vjp(forward, weights, tensors[: job.watched])
        return jax.tree.leaves(pull_back(upstream)) + results * bool(job.watched)

    return lambda: jax.block_until_ready(run(weights, job.tensors, job.upstream))


def _on_torch(job: Job, on_gpu: bool) -> Prepared:
    import torch

    if on_gpu:  # See `_on_jax`.
        torch.backends.cudnn.allow_tf32 = False
    sources = [variable.value for variable in job.layer.trainable_variables]
    sources += [tensor.requires_grad_() for tensor in job.tensors[: job.watched]]

    def run() -> list[torch.Tensor]:
        with torch.set_grad_enabled(bool(job.upstream)):
            results = job.forward(job.layer, *job.tensors)
        if job.upstream:
            gradients = torch.autograd.grad(results, sources, job.upstream)
            results = [*gradients, *results * bool(job.watched)]
        if results[0].is_cuda:
            torch.cuda.synchronize()
        return results

    return run, lambda results: [result.detach().cpu().double().numpy() for result in results]


def _build_layer(case: Case, module: ModuleType) -> keras.Layer:
    units = case.shape[3]
    arguments = {"return_sequences": True, "dtype": case.dtype, **case.arguments}
    if case.layer == "RNN":
        layer = module.RNN(module.GRUCell(units), **arguments)
    elif case.layer == "stack":
        layer = module.RNN([module.GRUCell(units), module.GRUCell(units)], **arguments)
    elif case.layer in CELLS:
        layer = module.RNN(CELLS[case.layer](units), **arguments)
    else:
        layer = getattr(module, case.layer)(units, seed=1, **arguments)
    if case.initial_state and keras.backend.backend() == "jax":
        layer.fix_masks = False  # There a stock layer puts out that state before a row begins.
    if case.bidirectional:
        layer = module.Bidirectional(layer)
    layer.supports_masking = True
    layer.build(case.shape[:3])
    layer.set_weights([case.weight(*weight.shape) for weight in layer.weights])
    return layer
