"""Runs a cell over a whole sequence, on the fused, compiled, cuDNN or portable path."""

# Loading Keras imports our layers, which import the modules here. So it has to happen before any
# of those modules is half-way through its own import.
import keras  # noqa: F401
