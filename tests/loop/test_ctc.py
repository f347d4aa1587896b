"""Our CTC loss beside Keras's and PyTorch's."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, normal, randomize

import keras_rnn

pytestmark = pytest.mark.integration


def loss_and_gradient(loss, labels, logits, **options):
    logits = tf.convert_to_tensor(logits)
    with tf.GradientTape() as tape:
        tape.watch(logits)
        values = loss(labels, logits, **options)
        total = tf.reduce_sum(values * tf.cast(tf.range(1, tf.size(values) + 1), values.dtype))
    return values, tape.gradient(total, logits)


@pytest.mark.parametrize(
    ("labels", "steps"),
    [
        pytest.param([[1, 2, 3], [2, 2, 0], [0, 0, 0]], 9, id="padded, repeated and empty"),
        pytest.param([[1, 1, 1], [1, 2, 3], [3, 3, 0]], 3, id="impossible and just possible"),
        pytest.param([[0, 0, 2], [1, 0, 2], [0, 3, 3]], 7, id="zeros before and inside"),
        pytest.param([[1, 7, 2], [2, -1, -1], [4, 4, 0]], 8, id="no class"),
        pytest.param([[1], [0], [2]], 1, id="one step"),
        pytest.param([[1, 2, 3] * 12, [3] * 20 + [0] * 16, [2] + [0] * 35], 130, id="long"),
    ],
)
@pytest.mark.parametrize("scale", [1, 30])
@pytest.mark.release(but=6)
def test_the_loss_and_its_gradient_are_keras_s(labels, steps, scale):
    arguments = np.array(labels), scale * normal(3, steps, 4)
    found, expected = (
        loss_and_gradient(kind(reduction=None), *arguments)
        for kind in (keras_rnn.CTC, keras.losses.CTC)
    )
    np.testing.assert_allclose(found[0], expected[0], 1e-5, 1e-5)
    assert_close(found[1], expected[1], 5e-4)


def test_it_is_pytorch_s():
    torch = pytest.importorskip("torch")
    labels, logits = np.random.default_rng(0).integers(1, 9, (4, 40)), normal(4, 200, 9)
    labels[1, 25:], source = 0, torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    lengths = [200] * 4, np.count_nonzero(labels, axis=1).tolist()
    log_p = source.log_softmax(-1).transpose(0, 1)
    expected = torch.nn.functional.ctc_loss(log_p, torch.tensor(labels), *lengths, reduction="none")
    (expected * torch.arange(1, 5)).sum().backward()
    found = loss_and_gradient(keras_rnn.CTC(reduction=None), labels, logits)
    assert_close(found, [expected, source.grad])


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_dtypes_and_weights_are_treated_as_in_keras(dtype):
    labels, logits = np.array([[1, 2], [3, 0]], "uint8"), tf.cast(normal(2, 6, 4), dtype)
    found, expected = (
        loss_and_gradient(kind(dtype=dtype), labels, logits, sample_weight=np.array([1, 3]))
        for kind in (keras_rnn.CTC, keras.losses.CTC)
    )
    assert [x.dtype for x in found] == [x.dtype for x in expected]
    found, expected = ([tf.cast(x, "float64") for x in each] for each in (found, expected))
    assert_close(found, expected, 1e-4 if dtype == "float64" else 2e-2)


def test_a_wrong_rank_gets_keras_s_message():
    with pytest.raises(ValueError, match="Targets `y_true` are expected"):
        keras_rnn.CTC()(np.ones((2, 3, 1)), normal(2, 6, 4))


def speech(m, loss, **options):
    layers = [keras.layers.Masking(), keras_rnn.GRU(4, return_sequences=True)]
    model = randomize(m.Sequential([keras.Input((None, 3)), *layers]))
    model.compile(keras.optimizers.SGD(0.1), loss, **options)
    return model


@pytest.mark.release(but=1)
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_model_trains_as_with_keras_s(jit_compile):
    x, y = normal(5, 7, 3), np.array([[1, 2], [3, 0], [2, 2], [1, 0], [3, 1]])
    x[0, 5:] = 0
    ours, theirs = speech(keras_rnn, "ctc", jit_compile=jit_compile), speech(keras, "ctc")
    found, expected = (m.fit(x, y, 2, 2, verbose=0).history for m in (ours, theirs))
    assert type(ours.loss) is keras_rnn.CTC
    assert_close([found, ours.get_weights()], [expected, theirs.get_weights()])


def test_accelerate_swaps_it_and_to_stock_swaps_it_back(tmp_path):
    stock = speech(keras, [keras.losses.CTC(reduction="sum", name="letters")])
    stock.optimizer.iterations.assign(7)
    keras_rnn.accelerate(stock, fix_masks=True).save(tmp_path / "model.keras")
    fast = keras.saving.load_model(tmp_path / "model.keras")
    for model, module in (stock, keras.losses), (fast, keras_rnn):
        assert type(model.loss[0]) is module.CTC
    plain = keras_rnn.to_stock(fast)
    assert type(plain.loss[0]) is keras.losses.CTC
    assert plain.loss[0].get_config() == stock.loss[0].get_config()
    assert int(plain.optimizer.iterations) == 7


def test_the_logits_of_one_sequence_do_not_serve_the_labels_of_two():
    with pytest.raises(tf.errors.InvalidArgumentError):
        keras_rnn.CTC()(np.ones((2, 3), "int32"), np.zeros((1, 6, 4), "float32"))
