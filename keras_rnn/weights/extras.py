"""Libraries that only some formats need."""

import importlib
from typing import Any


def require(package: str, purpose: str) -> Any:
    """Imports `package`, or says how to install it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {package}, which did not import ({error}). Install it with "
            f"`pip install {package}`.",
            name=package,
        ) from error
