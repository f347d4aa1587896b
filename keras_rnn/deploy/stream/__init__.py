"""`streaming`: a causal model, one frame at a time. It needs only Keras."""
