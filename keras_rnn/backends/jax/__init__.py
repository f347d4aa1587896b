"""The kernel on JAX."""
