"""Spells advice so that this system's shell can run it."""

import re
import shlex
import sys
from pathlib import Path


def copy_command(source: Path, target: Path) -> str:
    return f"`{'copy' if sys.platform == 'win32' else 'cp'} {quoted(source)} {quoted(target)}`"


def quoted(path: Path) -> str:
    text = str(path)
    if sys.platform == "win32":  # cmd.exe takes no single quotes, and no name has a double one.
        return text if re.fullmatch(r"[\w.:\\~-]+", text) else f'"{text}"'
    if text.isprintable():
        return shlex.quote(text)
    # A shell reads `$'\033'` as the character that must not be printed.
    plain = (chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\{b:03o}" for b in bytes(path))
    return f"$'{''.join(plain)}'"


def for_tensorboard(folder: Path) -> Path:
    """Returns the folder's short name on Windows, where TensorBoard finds only ASCII paths."""
    if sys.platform == "win32" and not str(whole := folder.absolute()).isascii():
        import ctypes

        short = ctypes.create_unicode_buffer(2**15)
        ctypes.windll.kernel32.GetShortPathNameW(str(whole), short, len(short))
        return Path(short.value or folder)
    return folder
