"""The kernel on PyTorch."""
