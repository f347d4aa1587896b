"""The converter against real cuDNN: `pytest -m gpu`. It needs only numpy and PyTorch with CUDA."""

import numpy as np
import pytest

from keras_rnn import weights

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not (torch.cuda.is_available() and torch.backends.cudnn.is_available()),
        reason="needs a GPU, and PyTorch with CUDA and cuDNN",
    ),
]


@pytest.fixture(params=[1, 3], ids="{} layers".format)
def layers(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["forward", "bidirectional"])
def bidirectional(request):
    return request.param


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(params=["GRU", "LSTM", "tanh", "relu"])
def module_and_weights(request, layers, bidirectional, dtype):
    torch.manual_seed(0)
    activation = request.param if request.param.islower() else None
    cls = torch.nn.RNN if activation else getattr(torch.nn, request.param)
    extra = {"nonlinearity": activation} if activation else {}
    module = cls(5, 7, layers, batch_first=True, bidirectional=bidirectional, **extra).to(dtype)
    w = weights.from_torch(module.state_dict(), activation=activation)
    module.cuda().flatten_parameters()
    return module, w


def test_cudnn_lays_its_buffer_out_as_to_cudnn_does(module_and_weights):
    module, w = module_and_weights
    storage = module.weight_ih_l0.untyped_storage()
    buffer = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    assert buffer.cpu().numpy().tobytes() == weights.to_cudnn(w).tobytes()


def test_cudnn_computes_what_run_does(module_and_weights):
    module, w = module_and_weights
    x = np.random.default_rng(0).normal(size=(3, 6, 5)).astype(w.dtype)
    # TF32 would round the products to ten bits.
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        on_gpu = torch.tensor(x).cuda()
        assert torch.backends.cudnn.is_acceptable(on_gpu)
        y = module(on_gpu)[0].cpu().numpy()
    np.testing.assert_allclose(w.run(x), y, rtol=0, atol=1e-5 if w.dtype == np.float32 else 1e-10)
