"""From a trained model to production: one frame at a time, and in files for other runtimes."""

from keras_rnn.deploy.formats import export
from keras_rnn.deploy.frozen import freeze
from keras_rnn.deploy.stream.model import streaming

__all__ = ["export", "freeze", "streaming"]
