"""Calls the kernel from JAX, and imports JAX's traces for the compiler."""
