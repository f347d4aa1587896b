"""From a trained model to production: one frame at a time, and in files for other runtimes."""

from keras_rnn.deploy.exporting import export
from keras_rnn.deploy.stepping import streaming

__all__ = ["export", "streaming"]
