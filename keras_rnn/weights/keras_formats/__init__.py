"""Live Keras layers, and the files of Keras 1, 2 and 3."""
