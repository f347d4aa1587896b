"""Builds the sdist, and from it a checked wheel for each platform, on Linux. `make dist` runs this.

    python toolchain/dist.py [PLATFORM...]

It needs the packages that the Makefile installs, and micromamba and LLVM's tools on the PATH.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from check_wheel import check

ROOT = Path(__file__).absolute().parents[1]
OLDEST_PYTHON = "3.10"  # whose headers give a module that every later one loads


class Platform(NamedTuple):
    in_conda: str
    in_python: str
    tag: str


PLATFORMS = [
    Platform("linux-64", "linux-x86_64", "manylinux_2_17_x86_64"),
    Platform("linux-aarch64", "linux-aarch64", "manylinux_2_17_aarch64"),
    Platform("osx-arm64", "macosx-12.0-arm64", "macosx_12_0_arm64"),
    Platform("win-64", "win-amd64", "win_amd64"),
]


def run(*command: object, **variables: str) -> None:
    subprocess.run(list(map(str, command)), check=True, env=os.environ | variables)


def headers_for(platform: Platform) -> Path:
    """A folder with the Python and the numpy of that platform, whose headers are its own."""
    home = Path(sys.prefix, "pythons", platform.in_conda)
    if not (home / "numpy").exists():
        shutil.rmtree(home, ignore_errors=True)
        source = "--override-channels", "--channel=conda-forge", "--platform", platform.in_conda
        python = "--no-deps", f"python={OLDEST_PYTHON}"
        run("micromamba", "create", "--quiet", "--yes", "--prefix", home, *source, *python)
        kind = "--platform", platform.tag, "--python-version", OLDEST_PYTHON, "--only-binary=:all:"
        run(sys.executable, "-m", "pip", "install", "--quiet", "--target", home, *kind, "numpy>=2")
    return home


def build(kind: str, source: Path, to: Path, *options: str, **variables: str) -> None:
    command = sys.executable, "-m", "build", "--quiet", "--no-isolation", kind, "--outdir", to
    run(*command, *options, source, **variables)


def main(wanted: list[str]) -> None:
    platforms = [one for one in PLATFORMS if one.in_python in wanted or not wanted]
    if len(platforms) < len(set(wanted)):
        sys.exit(f"The platforms are {', '.join(one.in_python for one in PLATFORMS)}.")
    with tempfile.TemporaryDirectory() as scratch:
        made = Path(scratch, "dist")
        build("--sdist", ROOT, made)
        (sdist,) = made.iterdir()
        for platform in platforms:
            shutil.unpack_archive(sdist, unpacked := Path(scratch, platform.tag))
            build(
                "--wheel",
                *unpacked.iterdir(),
                made,
                f"--config-setting=--build-option=--plat-name={platform.tag}",
                CXX="zig",
                KERAS_RNN_TARGET_PYTHON=str(headers_for(platform)),
                _PYTHON_HOST_PLATFORM=platform.in_python,
            )
            check(*made.glob(f"*-cp310-abi3-{platform.tag}.whl"))
        # Only now, so that dist/ never holds a wheel that failed.
        shutil.rmtree(ROOT / "dist", ignore_errors=True)
        shutil.move(made, ROOT / "dist")


if __name__ == "__main__":
    main(sys.argv[1:])
