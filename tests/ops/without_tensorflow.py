"""Our layers train, save, load and stream as stock ones do. For JAX or PyTorch, by itself."""

import sys

import keras
import numpy as np
from keras import layers, ops

import keras_rnn

random = np.random.default_rng(0)
tokens = random.integers(0, 9, (8, 6))


def assert_close(ours, stock):
    for a, b in zip(keras.tree.flatten(ours), keras.tree.flatten(stock), strict=True):
        np.testing.assert_allclose(ops.convert_to_numpy(a), ops.convert_to_numpy(b), atol=1e-5)


def ours_and_stock(make, x):
    pair = make(keras_rnn), make(layers)
    pair[0](x), pair[1](x)
    pair[0].set_weights(pair[1].get_weights())
    return pair


def fit_a_cell_by_hand():
    class ByHand(keras.Model):
        def __init__(self):
            super().__init__()
            self.cell = keras_rnn.SimpleRNNCell(2, dropout=0.1, recurrent_dropout=0.1, seed=1)
            self.cell.build((None, 5))

        def call(self, x, training=False):
            states = [ops.zeros((ops.shape(x)[0], 2))]
            for frame in ops.unstack(x, axis=1):
                y, states = self.cell(frame, states, training=training)
            return y

    model = ByHand()
    model.cell.set_weights([np.zeros(weight.shape) for weight in model.cell.weights])
    model.compute_output_spec(keras.KerasTensor((4, 3, 5)))  # whose masks have no values
    model(np.ones((4, 3, 5), "float32"), training=True)
    kept = ops.convert_to_numpy(model.cell.get_dropout_mask(None))
    assert set(np.round(kept * 9).flat) <= {0, 10}
    assert kept.any()
    model.compile(keras.optimizers.SGD(0.1), "mse")
    data = np.ones((10, 3, 5), "float32"), np.ones((10, 2))
    history = model.fit(*data, batch_size=4, epochs=3, validation_data=data, verbose=0).history
    assert history["val_loss"][-1] < 0.2  # from 1


def main(path):
    fit_a_cell_by_hand()

    def masked(*rest):
        front = [keras.Input((6,), dtype="int32"), layers.Embedding(9, 4, mask_zero=True)]
        return keras.Sequential([*front, *rest])

    flags = {"return_sequences": True}
    stock = masked(
        layers.Bidirectional(layers.GRU(3, **flags)), layers.LSTM(3, **flags), layers.Softmax()
    )
    stock.compile(keras.optimizers.SGD(0.5), "mse")
    kept, fixed = (keras_rnn.accelerate(stock, fix_masks=fix) for fix in (False, True))
    y = random.random((8, 6))[..., None].repeat(3, -1)
    for model in (stock, kept, fixed):
        assert np.isfinite(model.train_on_batch(tokens, y))
    assert_close(kept.get_weights(), stock.get_weights())
    kept.save(path)
    loaded = keras.saving.load_model(path)
    assert type(loaded.layers[2]) is keras_rnn.LSTM
    assert_close(loaded(tokens), stock(tokens))

    x = random.normal(size=(8, 6, 2)).astype("float32")
    call = {"initial_state": x[:, 0], "mask": tokens > 3}
    for flags in ({}, {"return_sequences": True}):
        layer = layers.GRU(2, **flags)
        expected = layer(x, **call)
        assert_close(keras_rnn.accelerate(layer, fix_masks=False)(x, **call), expected)

    model = keras.Sequential([keras.Input((None, 2)), keras_rnn.GRU(3, return_sequences=True)])
    step, state = keras_rnn.streaming(model), np.zeros((8, 3), "float32")
    for frame in x.swapaxes(0, 1):
        output, state = keras.tree.flatten(step([frame, state]))
    assert_close(output, model(x)[:, -1])
    assert "): fused (" in keras_rnn.explain(model)
    with np.testing.assert_raises_regex(ImportError, "diagnose need Keras's tensorflow"):
        keras_rnn.Monitor("logs")
    assert sys.modules.get("tensorflow") is None


if __name__ == "__main__":
    main(sys.argv[1])
