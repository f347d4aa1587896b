"""PyTorch's state_dict, and the files that hold one."""
