"""Holds the compiled kernel and its C API. Nothing here imports Keras or any of its backends."""
