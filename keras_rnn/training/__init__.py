"""Training with a gradient tape, clipping, checkpoints and TensorBoard."""

from keras_rnn.training.monitor import Monitor
from keras_rnn.training.trainer import Trainer

__all__ = ["Monitor", "Trainer"]
