"""`streaming` runs a causal model a frame or a chunk at a time. It needs only Keras."""
