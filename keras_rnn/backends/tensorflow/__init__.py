"""Calls the kernel from TensorFlow, and imports TensorFlow's traces for the compiler."""
