"""Imports the libraries that only some features need."""

import importlib
from typing import Any


def require(module: str, purpose: str, *, install: str | None = None) -> Any:
    """Imports `module`, or says to `pip install` it (or `install`, if that is named otherwise)."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module}, which did not import ({error}). Install it with "
            f"`pip install {install or module}`.",
            name=module,
        ) from error
