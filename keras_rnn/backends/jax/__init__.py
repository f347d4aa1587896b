"""Calls the kernel from JAX."""
