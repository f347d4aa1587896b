"""Seeded models for any Keras from 1.2 on. As a script, it saves them with what they computed.

    python old_models.py MODULE FOLDER SEEDS

MODULE is keras, tensorflow.keras or tf_keras. It must run on Python 3.7, which the old ones need.
"""

import importlib
import os
import random
import re
import sys

import numpy as np

STEPS, WORDS = 7, 11


class Generator:
    def __init__(self, keras, seed):
        self.keras, self.layers, self.random = keras, keras.layers, random.Random(seed)
        self.numbers = np.random.RandomState(seed)
        self.is_tensorflow = keras.__name__ != "keras"
        release = importlib.import_module("tensorflow") if self.is_tensorflow else keras
        self.release = tuple(map(int, re.findall(r"\d+", release.__version__)[:2]))

    def pick(self, *choices):
        return self.random.choice(choices)

    def since(self, tensorflow, standalone=(9,)):
        return self.release >= (tensorflow if self.is_tensorflow else standalone)

    def sequences(self, *shape):
        return self.numbers.randn(4, STEPS, *shape).astype("float32")

    def words(self):
        x = self.numbers.randint(1, WORDS, (4, STEPS))
        x[0, 4:] = x[1, :2] = x[2, 3] = 0
        return x.astype("int32")

    def recurrent(self, units=None, kind=None, **arguments):
        kind = kind or self.pick("GRU", "LSTM", "SimpleRNN")
        if kind != "SimpleRNN" and self.pick(False, True):
            arguments["recurrent_activation"] = self.pick("sigmoid", "hard_sigmoid")
        if kind == "GRU" and self.since((1, 13), (2, 2)):
            arguments["reset_after"] = self.pick(False, True)
        if self.pick(False, False, True):
            arguments["kernel_regularizer"] = self.keras.regularizers.l2(0.01)
        arguments["use_bias"] = self.pick(True, True, False)
        is_savable = not self.is_tensorflow or self.release != (2, 1)
        arguments["dropout"] = self.pick(0.0, 0.2) * is_savable
        return getattr(self.layers, kind)(units or self.pick(3, 4), **arguments)

    def maybe_both_ways(self, layer):
        mode = self.pick(None, "concat", "concat", "sum", "ave")
        return self.layers.Bidirectional(layer, merge_mode=mode) if mode else layer

    def activation(self):
        layers = self.layers
        return self.pick(
            lambda: layers.Activation("hard_sigmoid"),
            lambda: layers.LeakyReLU(alpha=0.1),
            lambda: layers.ThresholdedReLU(theta=0.01),
            lambda: layers.ELU(alpha=0.5),
            lambda: layers.Activation("relu"),
        )()

    def forecaster(self):
        layers, model = self.layers, self.keras.models.Sequential()
        model.add(self.recurrent(return_sequences=True, input_shape=(STEPS, 2)))
        model.add(self.pick(layers.BatchNormalization, lambda: layers.Dropout(0.1))())
        model.add(self.maybe_both_ways(self.recurrent(go_backwards=self.pick(False, True))))
        if self.pick(False, True):
            model.add(layers.RepeatVector(3))
            model.add(self.recurrent(return_sequences=True))
            model.add(layers.TimeDistributed(layers.Dense(2)))
            model.add(layers.Flatten())
        model.add(self.activation())
        model.add(layers.Dense(2, activation=self.pick(None, "hard_sigmoid")))
        model.compile(self.pick("adam", "rmsprop", "sgd"), "mse", metrics=["mae"])
        return model, [self.sequences(2)]

    def tagger(self):
        layers = self.layers
        words = layers.Input((self.pick(None, STEPS),), dtype="int32")
        features = layers.Input((self.keras.backend.int_shape(words)[1], 4))
        embedding = layers.Embedding(WORDS, 4, mask_zero=True)
        x = self.pick(embedding, self.keras.models.Sequential([embedding, layers.Dense(4)]))(words)
        other = layers.Masking()(features) if self.pick(False, True) else features
        x = self.pick(layers.Concatenate, layers.Add, layers.Multiply, layers.Maximum)()([x, other])
        x = self.maybe_both_ways(self.recurrent(return_sequences=True))(x)
        y = self.recurrent(self.keras.backend.int_shape(x)[-1], return_sequences=True)(x)
        x = self.pick(layers.Add, layers.Average, layers.Concatenate)()([x, y])
        if self.since((2, 1)) and self.pick(False, True):
            x = layers.LayerNormalization()(x)
        head = layers.Dense(3, activation="softmax")
        tags = (layers.TimeDistributed(head) if self.pick(False, True) else head)(x)
        model = self.keras.models.Model([words, features], [tags, self.recurrent()(x)])
        model.compile("adam", ["categorical_crossentropy", "logcosh"], loss_weights=[1.0, 0.5])
        extra = self.sequences(4)
        extra[0, 5:] = extra[3, 1] = 0
        return model, [self.words(), extra]

    def translator(self):
        layers, kind = self.layers, self.pick("GRU", "LSTM")
        source, target = (layers.Input((None,), dtype="int32") for _ in range(2))
        embedding = layers.Embedding(WORDS, 3, mask_zero=self.pick(False, True, True))
        encoder = self.recurrent(4, kind, return_sequences=True, return_state=True)
        if self.since((1, 13), (2, 2)) and self.pick(False, True):
            memory, *both = layers.Bidirectional(encoder)(embedding(source))
            half = len(both) // 2
            states = [layers.Concatenate()([both[n], both[half + n]]) for n in range(half)]
        else:
            memory, *states = encoder(embedding(source))
        units = self.keras.backend.int_shape(memory)[-1]
        decoder = self.recurrent(units, kind, return_sequences=True)
        x = decoder(embedding(target), initial_state=states)
        if self.since((2, 1)):
            attention = self.pick(layers.Attention, layers.AdditiveAttention, None)
            if attention is None and self.since((2, 4)):
                x = layers.Add()([x, layers.MultiHeadAttention(2, 3)(x, memory)])
            elif attention:
                x = layers.Concatenate()([x, attention(use_scale=True)([x, memory])])
        model = self.keras.models.Model([source, target], layers.Dense(5, activation="softmax")(x))
        model.compile("rmsprop", "categorical_crossentropy", metrics=["accuracy"])
        targets = self.words()[::-1].copy()
        targets[:, 0] = 1  # before Keras 2.3, leading padding gave the initial state
        return model, [self.words(), targets]

    def convolutional(self):
        layers, models = self.layers, self.keras.models
        if self.pick(False, True):
            frames, x = layers.Input((STEPS, 6, 6, 2)), self.sequences(6, 6, 2)
            front = models.Sequential()
            front.add(layers.Conv2D(3, 3, padding="same", input_shape=(6, 6, 2)))
            front.add(layers.BatchNormalization())
            front.add(layers.SeparableConv2D(3, 2))
            front.add(layers.MaxPooling2D())
            front.add(layers.Flatten())
            y = layers.TimeDistributed(front)(frames)
        else:
            frames, x = layers.Input((STEPS, 3)), self.sequences(3)
            y = layers.Conv1D(4, 2, padding=self.pick("causal", "same", "valid"))(frames)
            y = layers.BatchNormalization()(self.activation()(y))
            y = layers.SpatialDropout1D(0.1)(layers.MaxPooling1D(2)(y))
        y = self.maybe_both_ways(self.recurrent(return_sequences=True))(y)
        y = self.pick(layers.GlobalMaxPooling1D, layers.GlobalAveragePooling1D, layers.Flatten)()(y)
        model = models.Model(frames, layers.Dense(1, activation="sigmoid")(y))
        model.compile(self.keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["acc"])
        return model, [x]

    def siamese(self):
        """A nested model that is called twice, with frozen layers among others of their shapes."""
        layers, models = self.layers, self.keras.models
        parts = [
            layers.Dense(3, trainable=self.pick(False, True)),
            layers.BatchNormalization(),
            layers.Dense(3),
            self.recurrent(3, return_sequences=True),
            layers.BatchNormalization(trainable=self.pick(False, True)),
            layers.Dense(3),
        ]
        if self.since((1, 13), (2, 2)) and self.pick(False, True):
            parts.append(layers.RNN([layers.LSTMCell(3), layers.GRUCell(3)]))
        else:
            parts.append(self.recurrent())
        if self.pick(False, True):
            inner = models.Sequential([layers.InputLayer((STEPS, 3)), *parts])
        else:
            y = x = layers.Input((STEPS, 3))
            for part in parts:
                y = part(y)
            inner = models.Model(x, y)
        inner.trainable = self.pick(True, True, False) and inner.trainable
        left, right = layers.Input((STEPS, 3)), layers.Input((STEPS, 3))
        pair = [inner(left), inner(layers.Masking()(right) if self.since((2, 0)) else right)]
        y = self.pick(lambda: layers.Dot(1, normalize=True), layers.Subtract)()(pair)
        model = models.Model([left, right], layers.Dense(2)(y))
        model.compile("adam", "mae")
        padded = self.sequences(3)
        padded[0, 4:] = 0
        return model, [self.sequences(3), padded]

    def with_operators(self):
        if not self.since((2, 0)):
            return None
        tf, layers = importlib.import_module("tensorflow"), self.layers
        inputs = layers.Input((self.pick(None, STEPS), 4))
        x = self.recurrent(4, return_sequences=True)((inputs - [0.5, 0, 1, 2]) / 2.0)

        def heads(x):
            shape = tf.shape(x)
            return tf.reshape(tf.reshape(x, [shape[0] * shape[1], 2, 2]), [shape[0], shape[1], 4])

        def time_major(x):
            layer = self.recurrent(4, return_sequences=True, time_major=True)
            return tf.transpose(layer(tf.transpose(x, [1, 0, 2])), [1, 0, 2])

        steps = [
            heads,
            time_major,
            lambda x: x + inputs * 2,
            lambda x: 1 - tf.tanh(x[:, ::-1]),
            lambda x: tf.concat(tf.split(x, 2, axis=-1)[::-1], axis=-1),
            lambda x: tf.matmul(tf.nn.softmax(tf.matmul(x, x, transpose_b=True)), x),
            lambda x: x - tf.reduce_mean(x, axis=1, keepdims=True),
            lambda x: x * tf.expand_dims(tf.sigmoid(tf.reduce_max(x, axis=-1)), -1),
            lambda x: tf.maximum(tf.square(x), 0.01) * tf.cast(inputs > 0, "float32"),
            lambda x: tf.stack(tf.unstack(x, axis=2)[::-1], axis=-1),
            lambda x: tf.math.l2_normalize(x, axis=-1) + tf.tile(x[:, :, :2], [1, 1, 2]),
            lambda x: tf.clip_by_value(x, -0.2, 0.3) + x[:, -1:, :],
        ]
        for step in self.random.sample(steps, 6):
            x = step(x)
        x = self.recurrent(return_sequences=True)(x)
        model = self.keras.models.Model(inputs, layers.Dense(2)(x[:, -1]))
        model.compile("adam", self.keras.losses.Huber(0.5))
        return model, [self.sequences(4)]

    def states(self):
        """With what only Keras outside TensorFlow did with masked steps, stacks and pixels."""
        layers, x, h = self.layers, self.layers.Input((STEPS, 2)), self.layers.Input((2,))
        masked, shared = layers.Masking()(x), layers.Dense(2)
        outputs = [
            layers.GRU(2, return_sequences=True)(masked, initial_state=h),
            layers.LSTM(2, go_backwards=True)(masked, initial_state=[h, layers.Dense(2)(h)]),
            layers.TimeDistributed(shared)(layers.TimeDistributed(shared)(x)),
            layers.Dense(2, activity_regularizer=self.keras.regularizers.l2(0.1))(h),
        ]
        if self.since((9,), (2, 2)):
            cells = [[layers.SimpleRNNCell(2), layers.LSTMCell(2)] for _ in range(2)]
            last, *states = layers.RNN(cells[0], return_state=True)(masked)
            decoder = layers.RNN(cells[1], return_sequences=True)
            outputs += [last, decoder(masked, initial_state=states), layers.Concatenate()(states)]
        if self.since((9,), (2, 2)) and self.keras.__version__ != "2.2.2":
            grown = layers.UpSampling2D((2, 3), interpolation="bilinear")
            outputs.append(grown(layers.Reshape((STEPS, 2, 1))(x)))
        model = self.keras.models.Model([x, h], outputs)
        model.compile("sgd", "mse")
        padded = self.sequences(2)
        padded[0, 4:] = padded[1, :2] = padded[2] = 0
        return model, [padded, self.sequences(2)[:, 0]]

    def keras1(self):
        layers, model = self.layers, self.keras.models.Sequential()
        mode, l2 = self.pick("cpu", "gpu", "mem"), self.keras.regularizers.l2(0.01)
        model.add(layers.Embedding(WORDS, 4, input_length=STEPS, dropout=0.1))
        model.add(layers.Convolution1D(3, 2, border_mode="same", activation="relu"))
        model.add(layers.MaxPooling1D(pool_length=2))
        model.add(layers.BatchNormalization())
        first = self.pick(layers.GRU, layers.LSTM, layers.SimpleRNN)
        model.add(layers.Bidirectional(first(3, return_sequences=True, consume_less=mode)))
        model.add(layers.TimeDistributed(layers.Dense(3, W_regularizer=l2)))
        model.add(self.pick(layers.GRU, layers.LSTM)(4, dropout_W=0.1, consume_less=mode))
        model.add(layers.Dropout(0.2))
        model.add(layers.Dense(2, activation="softmax"))
        model.compile("adam", "categorical_crossentropy", metrics=["accuracy"])
        return model, [self.words()]

    def keras3(self):
        """With each layer whose treatment of masks has changed since Keras 3.0."""
        layers, ops = self.layers, self.keras.ops
        words = layers.Input((STEPS,), dtype="int32")
        x, y = (layers.Embedding(WORDS, 3, mask_zero=True)(words) for _ in range(2))
        plain = layers.Embedding(WORDS, 3)(words)
        sequences = [
            layers.Add()([x, layers.GRU(3, return_sequences=True)(x)]) * 2,
            layers.Concatenate()([x, layers.Multiply()([x, plain])]),
            layers.Softmax()(plain, mask=ops.expand_dims(ops.greater(words, 0), -1)),
            layers.MultiHeadAttention(1, 2, dropout=0.1)(y, y),
            layers.Maximum()([x, layers.Dense(3)(x)]),
        ]
        last = layers.SimpleRNN(2)(sequences[-1])
        model = self.keras.Model(words, [*sequences, last])
        model.compile("sgd", "mse")
        model.optimizer.build(model.trainable_variables)
        return model, [self.words()]


KINDS = "forecaster", "tagger", "translator", "convolutional", "siamese", "with_operators"
FAIL_IN_TENSORFLOW_2_1 = ("convolutional", ".tf"), ("siamese", ".h5"), ("with_operators", ".h5")


def generate(keras, kind, seed):
    """The model, with weights that no initializer would give, and inputs for it."""
    generator = Generator(keras, seed)
    made = getattr(generator, kind)()
    for weight in made[0].weights if made and hasattr(made[0], "weights") else []:
        values = generator.numbers.uniform(-0.7, 0.7, tuple(map(int, weight.shape)))
        is_positive = "variance" in weight.name or "running_std" in weight.name
        if kind == "keras3":
            weight.assign(values)
        else:
            keras.backend.set_value(weight, values + is_positive)
    return made


def save_in_mid_training(keras, folder):
    """Saves a model for each optimizer, with its targets and its outputs after two more steps.

    Outside TensorFlow, a step may read weights and the count of steps after it has changed them.
    With small steps late in training, that hardly matters.
    """
    layers, generator = keras.layers, Generator(keras, 0)
    x, targets = generator.words(), generator.sequences()[:, :2]
    for name in ("Adadelta", "Adagrad", "Adam", "Adamax", "Nadam", "RMSprop", "SGD"):
        arguments = {"momentum": 0.9} if name == "SGD" else {}
        if name in ("Adam", "SGD") and generator.since((2, 3), (2, 0)):
            arguments["clipnorm"] = 0.01  # which fails in Keras 1, and TensorFlow 2.1 ignored
        model = keras.models.Sequential()
        model.add(layers.Embedding(WORDS, 3, input_length=STEPS))
        model.add(layers.LSTM(2))
        model.add(layers.Dense(2))
        rate = 0.05 if name in ("Adadelta", "SGD") else 0.001
        model.compile(getattr(keras.optimizers, name)(rate, **arguments), "mse")
        for _ in range(100):
            model.train_on_batch(x, targets)
        path = os.path.join(folder, f"trained_{name}")
        model.save(path + ".h5")
        before = model.predict(x, verbose=0)
        for _ in range(2):
            model.train_on_batch(x, targets)
        np.savez(path + ".npz", x, y0=before, targets=targets, later=model.predict(x, verbose=0))
        keras.backend.clear_session()


def save_all(keras, folder, seeds):
    probe = Generator(keras, 0)
    suffixes = [".h5"] + [".tf"] * probe.since((2, 1)) + [".keras"] * probe.since((2, 13))
    kinds = list(KINDS) if probe.since((1, 0), (2, 0)) else ["keras1"]
    if not probe.is_tensorflow and probe.since((9,), (2, 0)):
        kinds.append("states")
    if probe.since((9,), (3, 0)):
        kinds, suffixes = ["keras3"], [".keras"] + [".h5"] * probe.since((9,), (3, 3))
    for kind in kinds:
        for seed in seeds:
            if not probe.since((1, 0), (2, 1)) and kind != "keras1":
                keras.backend.set_learning_phase(0)  # or Keras 2.0 asks for it at random
            made = generate(keras, kind, seed)
            if made is None:
                continue
            model, inputs = made
            outputs = model.predict(inputs if inputs[1:] else inputs[0], verbose=0)
            outputs = outputs if isinstance(outputs, list) else [outputs]
            path = os.path.join(folder, f"{kind}_{seed}")
            np.savez(path + ".npz", *inputs, **{f"y{n}": y for n, y in enumerate(outputs)})
            for suffix in suffixes:
                if probe.release == (2, 1) and (kind, suffix) in FAIL_IN_TENSORFLOW_2_1:
                    continue
                is_traced = suffix != ".tf" or not probe.since((2, 4)) or seed == 1
                model.save(path + suffix, **({} if is_traced else {"save_traces": False}))
            keras.backend.clear_session()
    if kinds != ["keras3"]:
        save_in_mid_training(keras, folder)


if __name__ == "__main__":
    os.makedirs(sys.argv[2], exist_ok=True)
    save_all(importlib.import_module(sys.argv[1]), sys.argv[2], range(int(sys.argv[3])))
