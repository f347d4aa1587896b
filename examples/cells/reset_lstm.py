"""An LSTM that starts afresh where an episode begins, for reinforcement learning."""

import keras
from keras import ops


@keras.saving.register_keras_serializable("gallery")
class ResetLSTMCell(keras.Layer):
    """The last feature is 1 at the first time step of an episode, and otherwise 0."""

    def __init__(self, units, **kwargs):
        super().__init__(**kwargs)
        self.state_size = [units, units]
        self.lstm = keras.layers.LSTMCell(units, dtype=self.dtype_policy)

    def build(self, shape):
        self.lstm.build((shape[0], shape[-1] - 1))

    def call(self, x, states):
        observation, begins = x[:, :-1], x[:, -1:] > 0.5
        return self.lstm(observation, [ops.where(begins, 0.0, state) for state in states])
