import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from support import assert_close, logged_scalars, normal, randomize, reference

import keras_rnn
from keras_rnn import Trainer, weights

CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy


def token_model(mask_zero=False):
    embedding = keras.layers.Embedding(5, 3, mask_zero=mask_zero)
    layers = [embedding, keras_rnn.GRU(4, return_sequences=True), keras.layers.Dense(5)]
    return randomize(keras.Sequential([keras.Input((None,), dtype="int32"), *layers]))


def tokens(batch, steps, seed=0):
    return np.random.default_rng(seed).integers(0, 5, (batch, steps))


@pytest.mark.parametrize("case_index", [0, 1], ids=["clipping idle", "clipping active"])
def test_the_reference_step(case_index, on_both_paths):
    data = reference("rnn_train_step")
    case = data["cases"][case_index]
    names = ["kernel", "recurrent_kernel", "bias", "output_kernel", "output_bias"]

    def check():
        x, state = keras.Input((None, 4), dtype="float64"), keras.Input((5,), dtype="float64")
        rnn = keras_rnn.SimpleRNN(5, return_sequences=True, return_state=True, dtype="float64")
        y, new_state = rnn(x, initial_state=state)
        model = keras.Model([x, state], [keras.layers.Dense(4, dtype="float64")(y), new_state])
        model.set_weights([np.array(data["weights"][name]) for name in names])

        loss = CROSS_ENTROPY(from_logits=True, reduction="sum", dtype="float64")
        trainer = Trainer(model, keras.optimizers.SGD(0.01), loss, clip_value=case["clip_value"])
        result = trainer.step(
            np.eye(4)[[data["inputs"]]], [data["targets"]], state=[data["initial_state"]]
        )

        pairs = [(result.loss, case["loss"]), (result.state[0], case["last_state"])]
        pairs += zip(
            result.gradients, (case["clipped_gradients"][name] for name in names), strict=True
        )
        for actual, expected in pairs:
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-10)
        for actual, name in zip(model.get_weights(), names, strict=True):
            np.testing.assert_allclose(actual, case["weights_after_sgd"][name], rtol=0, atol=1e-8)

    on_both_paths(check)


@pytest.mark.parametrize("clipping", [{}, {"clip_value": 0.5}, {"clip_global_norm": 2.0}], ids=str)
def test_clipping_with_an_embedding_matches_pytorch(clipping):
    model, x, y = token_model(), tokens(8, 20), tokens(8, 20, seed=1) // 2
    embedding, gru, head = (
        torch.nn.Embedding(5, 3),
        torch.nn.GRU(3, 4, batch_first=True),
        torch.nn.Linear(4, 5),
    )
    parameters = [p for module in (embedding, gru, head) for p in module.parameters()]

    def as_torch_has_them():
        kernel, bias = model.layers[2].get_weights()
        canonical = weights.to_canonical(weights.from_keras(model.layers[1]))
        return [*model.layers[0].get_weights(), *canonical, kernel.T, bias]

    for parameter, array in zip(parameters, as_torch_has_them(), strict=True):
        parameter.data = torch.tensor(array)
    logits = head(gru(embedding(torch.tensor(x)))[0])
    loss = torch.nn.functional.cross_entropy(logits.mT, torch.tensor(y), reduction="sum")
    loss.backward()
    assert embedding.weight.grad.abs().max() > 0.5  # or there would be nothing to clip
    if "clip_value" in clipping:
        torch.nn.utils.clip_grad_value_(parameters, 0.5)
    if "clip_global_norm" in clipping:
        torch.nn.utils.clip_grad_norm_(parameters, 2.0)
    torch.optim.SGD(parameters, 0.1).step()

    loss_function = CROSS_ENTROPY(from_logits=True, reduction="sum")
    result = Trainer(model, keras.optimizers.SGD(0.1), loss_function, **clipping).step(x, y)
    assert_close([result.loss, result.gradients[0]], [loss.item(), embedding.weight.grad])
    assert_close(as_torch_has_them(), [parameter.detach() for parameter in parameters])


@pytest.mark.parametrize("convert", [np.asarray, tf.constant, np.ndarray.tolist])
@pytest.mark.integration
def test_new_lengths_do_not_retrace(convert):
    traces = []

    def loss(y, logits):
        traces.append(logits.shape)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))

    trainer = Trainer(token_model(), "adam", loss)
    for steps in range(1, 12):
        if steps == 3:
            traces.clear()
        trainer.step(convert(tokens(2, steps)), convert(tokens(2, steps)))
    assert not traces
    assert int(trainer.optimizer.iterations) == 11


@pytest.mark.parametrize("loss", ["mse", keras.losses.MeanSquaredError()], ids=["name", "object"])
def test_masks_sample_weights_and_penalties_count_as_in_fit(loss):
    def make():
        gru = keras_rnn.GRU(4, return_sequences=True, kernel_regularizer="l2")
        layers = [keras.layers.Embedding(5, 3, mask_zero=True), gru]
        return randomize(keras.Sequential([keras.Input((None,), dtype="int32"), *layers]))

    batch = tokens(3, 6), normal(3, 6, 4), np.abs(normal(3, 6))
    ours, fitted = make(), make()
    fitted.compile(keras.optimizers.SGD(0.5), loss)
    result = Trainer(ours, keras.optimizers.SGD(0.5), loss).step(*batch)
    assert_close(result.loss, fitted.train_on_batch(*batch))
    assert_close(ours.get_weights(), fitted.get_weights())


def test_a_huge_gradient_is_scaled_not_lost():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, use_bias=False)])
    trainer = Trainer(model, "sgd", lambda _, y: tf.reduce_sum(y), clip_global_norm=5.0)
    assert_close(trainer.step([[3e30, 4e30]], [0.0]).gradients, [np.array([[3.0], [4.0]])])


@pytest.mark.integration
def test_loss_scaling_does_not_change_what_is_clipped():
    def step(optimizer):
        model = token_model()
        trainer = Trainer(model, optimizer, CROSS_ENTROPY(from_logits=True), clip_value=0.01)
        return trainer.step(tokens(2, 5), tokens(2, 5)).gradients, model.get_weights()

    scaled = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.5))
    assert_close(step(scaled), step(keras.optimizers.SGD(0.5)))


@pytest.mark.integration
def test_every_step_reaches_tensorboard(tmp_path):
    loss = CROSS_ENTROPY(from_logits=True, reduction="sum")
    trainer = Trainer(token_model(), "adam", loss, clip_global_norm=0.25, log_dir=tmp_path)
    results = [trainer.step(tokens(2, 5), tokens(2, 5)) for _ in range(3)]
    trainer.flush()
    logged = logged_scalars(tmp_path)
    assert logged["loss"] == {step: float(result.loss) for step, result in enumerate(results)}
    assert min(logged["gradient_norm/before_clipping"].values()) > 0.3
    assert_close(list(logged["gradient_norm/after_clipping"].values()), [0.25] * 3)


@pytest.mark.parametrize(
    ("optimizer", "arguments", "message"),
    [
        ({"clipnorm": 1.0}, {"clip_value": 1.0}, "set twice"),
        ({}, {"clip_value": 1.0, "clip_global_norm": 1.0}, "not both"),
        ({}, {"clip_global_norm": 0}, "positive"),
    ],
)
def test_bad_clipping(optimizer, arguments, message):
    with pytest.raises(ValueError, match=message):
        Trainer(token_model(), keras.optimizers.SGD(**optimizer), "mse", **arguments)


def test_sample_weights_are_not_ignored():
    trainer = Trainer(token_model(), "sgd", lambda _, y: tf.reduce_sum(y))
    with pytest.raises(ValueError, match="`sample_weight` cannot act"):
        trainer.step(tokens(2, 5), tokens(2, 5), np.ones(2))


def test_a_stock_loss_keeps_the_digits_of_a_float64_model():
    model = keras.Sequential(
        [keras.Input((3,), dtype="float64"), keras.layers.Dense(1, dtype="float64")]
    )
    x = np.random.default_rng(0).random((4, 3))
    expected = np.mean((model(x) - x[:, :1]) ** 2)
    loss = Trainer(model, "sgd", keras.losses.MeanSquaredError()).step(x, x[:, :1]).loss
    np.testing.assert_allclose(loss, expected, 1e-12)
