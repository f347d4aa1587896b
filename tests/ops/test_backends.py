"""The layers on JAX and PyTorch, in processes that cannot import TensorFlow."""

import textwrap

import pytest
from support import ROOT, release_from, run_python

pytestmark = pytest.mark.integration

WITHOUT_TENSORFLOW = f"""
import runpy, sys
sys.modules["tensorflow"] = None
globals().update(runpy.run_path({str(ROOT / "tests/ops/without_tensorflow.py")!r}))
"""


@pytest.fixture(params=release_from(1, ["torch", "jax"]))
def run(request):
    pytest.importorskip(request.param)
    return lambda code, *arguments: run_python(
        WITHOUT_TENSORFLOW + textwrap.dedent(code), *arguments, KERAS_BACKEND=request.param
    )


def test_training_saving_loading_and_streaming(run, tmp_path):
    assert run("main(sys.argv[1]); print('done')", tmp_path / "model.keras") == "done"


def test_cudnn_is_called_where_stock_calls_it(run):
    program = """
        import importlib, unittest.mock as mock
        x = random.normal(size=(2, 5, 3)).astype("float32")
        is_torch = keras.backend.backend() == "torch"
        for name in ("GRU", "LSTM")[: 1 + is_torch]:  # stock allows these without a GPU
            ours, stock = ours_and_stock(lambda m: getattr(m, name)(4, use_cudnn=True), x)
            assert_close(ours(x), stock(x))

        rnn = importlib.import_module(f"keras.src.backend.{keras.backend.backend()}.rnn")
        flags = {"return_sequences": True, "return_state": True}
        pairs = [
            ours_and_stock(lambda m: m.LSTM(4, go_backwards=True, **flags), x),
            ours_and_stock(lambda m: m.Bidirectional(m.LSTM(4, **flags)), x),
        ]
        expected = [stock(x) for _, stock in pairs]
        calls = []

        def spy(name):
            real = getattr(rnn, name)
            return mock.patch.object(rnn, name, lambda *a, **k: calls.append(name) or real(*a, **k))

        if is_torch:
            mock.patch.object(rnn, "_is_cuda_cudnn_available", lambda: True).start()
            ours = pairs[0][0]
            with spy("lstm"):  # a machine with a GPU, and Keras told to use the CPU
                ours(x)
                assert not calls
        sys.path.insert(0, sys.argv[1])
        runs = importlib.import_module("cudnn_stand_in").install(setattr)
        with spy("lstm"), spy("bidirectional_lstm"):
            assert_close([ours(x) for ours, _ in pairs], expected)
            print(*calls[:2])
        for ours, stock in pairs:
            runs.clear()
            mask = np.array([[0, 0, 1, 0, 1], [0, 0, 0, 0, 0]], bool)
            assert_close(ours(x, mask=mask), stock(x, mask=mask))
            assert len(runs) == len(ours.weights) // 3
        for _, stock in pairs:  # whichever order Keras's call returns the steps in
            assert_close(keras_rnn.accelerate(stock)(x), stock(x))
    """
    keras = pytest.importorskip("keras")
    if not hasattr(keras.layers.Bidirectional, "_call_fused_lstm"):
        pytest.skip("this Keras has no cuDNN call for both directions")
    assert run(program, ROOT / "tests") == "lstm bidirectional_lstm"
