"""Calls the kernel from PyTorch, and imports PyTorch's traces for the compiler."""
