"""Calls the kernel from PyTorch."""
