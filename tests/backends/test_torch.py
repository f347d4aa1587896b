"""What PyTorch can do with a stock layer, it can do with ours. Run with KERAS_BACKEND=torch."""

import sys
import threading

import keras
import pytest
from custom_cells import LayerNormGRU
from support import BACKEND, assert_close, normal, ours_and_stock, release_from, run_python

import keras_rnn
from keras_rnn.backends import framework
from keras_rnn.kernel import api, library

from .pairs import MASK, X, gru, lstm

if BACKEND != "torch":
    pytest.skip("needs KERAS_BACKEND=torch", allow_module_level=True)

import torch
import torch.utils.checkpoint
from torch import func
from torch.autograd import forward_ad, functional

MANY = torch.tensor(normal(2, *X.shape, seed=3))


@pytest.fixture
def passes(monkeypatch):
    """Those that ran on the kernel."""
    names = set()

    def spy_on(real):
        return lambda *arguments, **flags: names.add(real.__name__) or real(*arguments, **flags)

    def run_program(program, *arguments, real=api.run_program, **flags):
        if threading.current_thread() is threading.main_thread():  # The probe has its own.
            names.add("backward" if program.is_backward else "forward")
        return real(program, *arguments, **flags)

    library.load()
    for function in (api.forward, api.backward):
        monkeypatch.setattr(api, function.__name__, spy_on(function))
    monkeypatch.setattr(api, "run_program", run_program)
    return names


def weights_of(layer):
    return [weight.value for weight in layer.trainable_weights]


def score(f):
    return lambda x: f(x).sin().sum()


def gradients(loss, x, weights, **flags):
    return torch.autograd.grad(loss, [x, *weights], **flags)


def penalty(f, x, weights):
    first = gradients(score(f)(x), x, weights, create_graph=True)
    return gradients(sum(g.square().sum() for g in first), x, weights)


def in_place(f, x, weights):
    y = f(x)
    y += 1
    return gradients(y.square().sum(), x, weights)


def twice(f, x, weights):
    loss = score(f)(x)
    return gradients(loss, x, weights, retain_graph=True), gradients(loss, x, weights)


def checkpointed(f, x, weights):
    return gradients(
        torch.utils.checkpoint.checkpoint(score(f), x, use_reentrant=False), x, weights
    )


def dual(f, x, _):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, MANY[0]))))


def under(mode):
    return lambda f, x, _: mode()(f)(x)


FORWARD, BOTH = {"forward"}, {"forward", "backward"}
USES = {
    "no_grad": (under(torch.no_grad), FORWARD),
    "inference_mode": (under(torch.inference_mode), FORWARD),
    "strided": (lambda f, x, w: gradients(f(x.mT.contiguous().mT).sum(), x, w), BOTH),
    "in place": (in_place, BOTH),
    "retain_graph": (twice, BOTH),
    "checkpoint": (checkpointed, BOTH),
    "double backward": (penalty, BOTH),
    "batched gradients": (lambda f, x, _: functional.jacobian(f, x, vectorize=True), FORWARD),
    "forward mode": (dual, set()),
    "func.grad": (lambda f, x, _: func.grad(score(f))(x), set()),
    "func.vmap": (lambda f, x, _: func.vmap(func.grad(score(f)))(MANY), set()),
    "func.jvp": (lambda f, x, _: func.jvp(f, (x,), (MANY[0],)), set()),
    "func.hessian": (lambda f, x, _: func.hessian(score(f))(x), set()),
}


def custom():
    return ours_and_stock(lambda m: m.RNN(LayerNormGRU(6), return_sequences=True), X.shape)


@pytest.mark.parametrize("make", release_from(2, [gru, custom, lstm]))
@pytest.mark.parametrize("name", USES)
def test_a_use(name, make, passes, monkeypatch):
    monkeypatch.setattr(framework.current(), "fewest_steps", 1)  # X is too short to gain.
    use, on_kernel = USES[name]

    def run(layer):
        x = torch.tensor(X, requires_grad=True)
        return use(lambda x: layer(x, mask=MASK), x, weights_of(layer))

    assert_close(*map(run, make()))
    assert passes == on_kernel


def test_frozen_weights_and_one_tensor_as_both_states(passes):
    def derivatives(layer):
        layer.trainable = False
        state = torch.tensor(normal(3, 6), requires_grad=True)
        score = layer(X, initial_state=[state, state])[2].square().sum()
        (plain,) = torch.autograd.grad(score, state, retain_graph=True)
        (first,) = torch.autograd.grad(score, state, create_graph=True)
        return plain, first, torch.autograd.grad(first.sum(), state)

    assert_close(*map(derivatives, ours_and_stock(lambda m: m.LSTM(6, return_state=True), X.shape)))
    assert passes == BOTH


@pytest.mark.parametrize("compiler", release_from(1, ["aot_eager", "inductor"]))
def test_torch_compile(compiler, passes):
    ours, stock = gru()
    x = torch.tensor(X, requires_grad=True)
    actual = gradients(
        torch.compile(score(ours), backend=compiler, fullgraph=True)(x), x, weights_of(ours)
    )
    assert_close(actual, gradients(score(stock)(x), x, weights_of(stock)))
    assert passes == BOTH


def models(make=gru):
    return [keras.Sequential([keras.Input((5, 4), batch_size=3), layer]) for layer in make()]


@pytest.mark.parametrize(
    "record",
    [
        lambda model, x: torch.jit.trace(model, (x,), check_trace=False),
        lambda model, x: torch.export.export(model, (x,)).module(),
    ],
    ids=["jit.trace", "export"],
)
@pytest.mark.parametrize("make", [gru, custom])
def test_a_recorded_model_computes_anew_without_the_kernel(record, make, passes):
    ours, stock = models(make)
    assert_close(record(ours, torch.tensor(X))(MANY[0]), stock(MANY[0]))
    assert not passes


def test_model_export_to_onnx(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    ours, stock = models()
    ours(X)
    ours.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_close(session.run(None, {session.get_inputs()[0].name: X}), stock(X))


def test_the_kernel_takes_pytorchs_number_of_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert "threads: 1" in keras_rnn.explain(keras_rnn.GRU(1))


@pytest.mark.integration
@pytest.mark.skipif(library.threads() < 2, reason="needs two cores")
def test_threads_that_openmp_has_bound_to_cores_all_count():
    program = """
        import torch, keras_rnn
        torch.set_num_threads(2)
        print(keras_rnn.explain(keras_rnn.GRU(1)))
    """
    assert "threads: 2" in run_python(program, OMP_PLACES="threads", OMP_PROC_BIND="spread")


@pytest.mark.parametrize("offset", [1, 4])
def test_saved_tensors_may_come_back_at_another_address(offset, passes):
    def moved(tensor):
        memory = tensor.new_empty(tensor.numel() + offset)
        return memory[offset:].view(tensor.shape).copy_(tensor)

    gradients = []
    for layer in ours_and_stock(lambda m: m.LSTM(4), X.shape):
        x = torch.tensor(X, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, moved):
            y = layer(x)
        gradients.append(torch.autograd.grad(y.sum(), x))
    assert_close(*gradients)
    assert "backward" in passes


@pytest.mark.integration
@pytest.mark.skipif(library.threads() < 2, reason="needs two cores")
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork, and Linux's /proc")
def test_the_kernel_runs_on_pytorchs_threads_but_not_after_a_fork():
    program = """
        import os, signal, keras, numpy as np, torch, keras_rnn
        from keras_rnn.kernel import api

        torch.set_num_threads(2)
        ours, stock, x = keras_rnn.GRU(64), keras.layers.GRU(64), torch.randn(32, 50, 16)
        expected = stock(x).numpy(force=True)
        ours.build(x.shape)
        ours.set_weights(weights := stock.get_weights())
        torch.ones(10**6).sum()
        threads = os.listdir("/proc/self/task")
        np.testing.assert_allclose(ours(x).numpy(force=True), expected, atol=1e-5)
        print(os.listdir("/proc/self/task") == threads, flush=True)

        problem = api.Problem("gru", x.numpy(), [np.zeros_like(expected)], *weights, threads=2)
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(not np.allclose(api.forward(problem).final_states[0], expected, atol=1e-5))
        print(os.wait()[1])
    """
    assert run_python(program).split() == ["True", "0"]


def test_another_device_is_named():
    layer = keras_rnn.GRU(1)
    with keras.device("meta"):
        assert "portable, because it runs on the device 'meta'" in keras_rnn.explain(layer)


@pytest.mark.parametrize(("steps", "expected"), [(2, set()), (3, {"forward"})])
def test_a_call_on_very_few_steps_stays_in_pytorch(steps, expected, passes):
    ours, stock = gru()
    assert_close(ours(X[:, :steps]), stock(X[:, :steps]))
    assert passes == expected
