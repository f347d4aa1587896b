"""Pretends that there is a GPU, and computes on the CPU what each backend hands to cuDNN.

All of Keras's code above that call is real. A stand-in refuses what cuDNN is known to refuse.
"""

import functools
import importlib

import keras


def install(patch):
    """Patches with a function like `setattr`. Returns a list that gets each call's input dtype."""
    runs, backend = [], keras.backend.backend()
    rnn = importlib.import_module(f"keras.src.backend.{backend}.rnn")
    {"tensorflow": _on_tensorflow, "jax": _on_jax, "torch": _on_torch}[backend](patch, rnn, runs)
    return runs


def _on_tensorflow(patch, rnn, runs):
    """PyTorch's packed sequences stand in. They take no empty row, and put out zeros as padding."""
    import tensorflow as tf
    import torch

    def compute(name, lengths, x, params, *states):
        module = getattr(torch.nn, name)(x.shape[2], states[0].shape[2], batch_first=True)
        shapes = {key: each.shape for key, each in module.named_parameters()}
        parts = params.split([shape.numel() for shape in shapes.values()])
        weights = {key: part.view(shapes[key]) for key, part in zip(shapes, parts, strict=True)}
        packing = torch.nn.utils.rnn
        packed = packing.pack_padded_sequence(x, lengths.tolist(), True, False)
        states = tuple(state.transpose(0, 1) for state in states)
        arguments = packed, states if name == "LSTM" else states[0]
        y, final = torch.func.functional_call(module.to(x.dtype), weights, arguments)
        y, _ = packing.pad_packed_sequence(y, batch_first=True, total_length=x.shape[1])
        return y, *(state.transpose(0, 1) for state in keras.tree.flatten(final))

    def forward(name, lengths, *arrays):
        runs.append(arrays[0].dtype.name)
        with torch.no_grad():
            results = compute(name, lengths, *(torch.tensor(each).double() for each in arrays))
        return [each.numpy().astype(arrays[0].dtype) for each in results]

    def backward(name, count, lengths, *arrays):
        tensors = [torch.tensor(each).double().requires_grad_() for each in arrays]
        results = compute(name, lengths, *tensors[:count])
        gradients = torch.autograd.grad(results, tensors[:count], tensors[count:])
        return [each.numpy().astype(arrays[0].dtype) for each in gradients]

    def in_python(function, tensors, shapes):
        results = tf.numpy_function(function, tensors, [tensors[1].dtype] * len(shapes))
        return list(map(tf.ensure_shape, results, shapes))

    def op(input, input_h, input_c, params, sequence_lengths, rnn_mode, time_major, is_training):
        assert (time_major, is_training, sequence_lengths.dtype) == (False, True, tf.int32)
        name, states = rnn_mode.upper(), [input_h, input_c] if rnn_mode == "lstm" else [input_h]
        assert {each.dtype for each in (params, *states)} == {input.dtype}

        @tf.custom_gradient
        def run(*tensors):
            def gradients(*upstream):
                function = functools.partial(backward, name, len(tensors))
                shapes = [each.shape for each in tensors]
                return in_python(function, [sequence_lengths, *tensors, *upstream], shapes)

            shapes = [[*input.shape[:2], input_h.shape[2]], *(each.shape for each in states)]
            function = functools.partial(forward, name)
            return in_python(function, [sequence_lengths, *tensors], shapes), gradients

        y, *final = run(input, params, *states)
        return y, final[0], final[-1], None, None

    patch(tf.raw_ops, "CudnnRNNV3", op)
    patch(tf.config, "get_visible_devices", lambda _: ["GPU:0"])
    patch(tf.sysconfig, "get_build_info", lambda: {"is_cuda_build": True, "is_rocm_build": False})
    patch(rnn, "_is_gpu_available", lambda: True)


def _on_jax(patch, rnn, runs):
    """JAX's own reference stands in. Like the real call it has float32 and reverse mode alone."""
    import jax
    from jax.experimental import rnn as experimental

    def lstm(x, h, c, weights, lengths, *, input_size, hidden_size, num_layers, **settings):
        assert {each.dtype.name for each in (x, h, c, weights)} == {"float32"}
        assert x.shape[2] == input_size
        runs.append(x.dtype.name)
        sizes, both = (input_size, hidden_size, num_layers), settings["bidirectional"]
        assert weights.shape == (experimental.get_num_params_in_lstm(*sizes, both),)

        def reference(x, h, c, weights, lengths):
            parts = experimental.unpack_lstm_weights(weights, *sizes, both)
            return experimental.lstm_ref(x, h, c, *parts, lengths, *sizes, 0.0, both)

        run = jax.custom_vjp(reference)
        run.defvjp(functools.partial(jax.vjp, reference), lambda pull, d: (*pull(d)[:4], None))
        return run(x, h, c, weights, lengths)

    patch(experimental, "lstm", lstm)
    patch(rnn, "_is_gpu_available", lambda: True)


def _on_torch(patch, rnn, runs):
    """Keras hands a CPU's tensors to a loop. They go to its cuDNN call, which PyTorch can run."""
    from keras_rnn.backends.torch.backend import BACKEND

    def through(call, count):
        def run(x, *arguments):
            tensors, return_sequences = arguments[: count + 3], arguments[count + 5]
            assert {each.dtype for each in tensors} == {x.dtype}
            assert all(state.is_contiguous() for state in tensors[:count])
            runs.append(keras.backend.standardize_dtype(x.dtype))
            return call(x, *tensors, return_sequences, x.device)

        return run

    patch(rnn, "_fallback_gru", through(rnn._cudnn_gru, 1))
    patch(rnn, "_fallback_lstm", through(rnn._cudnn_lstm, 2))
    patch(rnn, "_is_cuda_cudnn_available", lambda: True)
    patch(BACKEND, "is_on_gpu", lambda: True)
