"""Has CMake build the kernel. Everything else about the package is in setup.cfg.

CXX names the compiler, and CXX=zig the one from PyPI, which is also taken where there is no other.
KERAS_RNN_TARGET_PYTHON is a folder with the headers of another platform's Python and numpy, for
which toolchain/dist.py builds.
"""

import configparser
import functools
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.absolute()
PLATFORM = sysconfig.get_platform()
IS_WINDOWS = PLATFORM.startswith("win")
IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))

# What zig calls each platform, with the oldest system that the kernel should run on.
ZIG_TARGETS = {
    "linux-x86_64": "x86_64-linux-gnu.2.17",
    "linux-aarch64": "aarch64-linux-gnu.2.17",
    "macosx-.*-arm64": "aarch64-macos.12.0",
    "macosx-.*-x86_64": "x86_64-macos.12.0",
    "win-amd64": "x86_64-windows-gnu",
    "win-arm64": "aarch64-windows-gnu",
}
ZIG, CMAKE, NINJA = "ziglang>=0.16,<0.18", "cmake>=3.21", "ninja"

# keras_rnn/kernel/library.py knows these names, and tells the user why there is no kernel.
SUFFIX = ".dll" if IS_WINDOWS else ".dylib" if PLATFORM.startswith("macosx") else ".so"
LIBRARIES = [f"libkeras_rnn{part}{SUFFIX}" for part in ("", "_tensorflow", "_xla")]
STABLE_MODULE = "_frozen.pyd" if IS_WINDOWS else "_frozen.abi3.so"
MODULE = "_frozen" + sysconfig.get_config_var("EXT_SUFFIX") if IS_FREE_THREADED else STABLE_MODULE
FAILURE_NOTE = "build_failure.txt"


class BuildError(Exception):
    pass


def output_of(*command: str, **options: object) -> str | None:
    """None if the command fails, or does not exist."""
    try:
        return subprocess.run(
            command, capture_output=True, check=True, errors="replace", **options
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


@functools.cache
def own_compiler() -> list[str] | None:
    """The user's compiler. On Windows only clang will do, though conda sets CXX to MSVC."""
    named = os.environ.get("CXX", "")
    if named == "zig" or (IS_WINDOWS and "clang++" not in named):
        return None
    if named:
        return [named] if shutil.which(named) else shlex.split(named, posix=os.name == "posix")
    trial = "-std=c++17", "-fsyntax-only", "-x", "c++", "-"
    for name in "c++", "g++", "clang++":
        # It may be too old, or be the stub of a Mac without Xcode's tools.
        if output_of(name, *trial, input="#include <variant>\nstd::variant<int> v;") is not None:
            return [name]
    return None


def zig_target() -> str | None:
    platform = PLATFORM
    if platform.endswith("universal2"):  # Python from python.org, on either kind of Mac
        platform = platform.replace("universal2", os.uname().machine)
    return next((zig for name, zig in ZIG_TARGETS.items() if re.fullmatch(name, platform)), None)


def missing_tools() -> list[str]:
    version = re.search(r"(\d+)\.(\d+)", output_of("cmake", "--version") or "0.0")
    is_missing = {
        CMAKE: tuple(map(int, version.groups())) < (3, 21),
        NINJA: not output_of("ninja", "--version"),
        ZIG: not own_compiler() and not importlib.util.find_spec("ziglang"),
    }
    return [tool for tool, missing in is_missing.items() if missing]


def tools_to_install() -> list[str]:
    """pip ends the install if it cannot get a build requirement, so it is asked first."""
    tools = missing_tools()
    if not tools or (ZIG in tools and not zig_target()):
        return []
    pip = sys.executable, "-m", "pip"
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    outside.pop("PYTHONNOUSERSITE", None)  # with these two, pip hides itself from a build
    if not output_of(*pip, "--version", env=outside):
        return tools
    with tempfile.TemporaryDirectory() as folder:
        options = "--no-deps", "--only-binary=:all:", "--retries=1", "--dest", folder
        is_available = output_of(*pip, "download", *options, *tools, env=outside) is not None
    return tools if is_available else []


def compiler_settings() -> dict[str, object]:
    if compiler := own_compiler():
        if not shutil.which(compiler[0]):
            raise BuildError(f"CXX names {compiler[0]}, which was not found")
        return {"CMAKE_CXX_COMPILER": [Path(shutil.which(compiler[0])), *compiler[1:]]}
    if not zig_target():
        raise BuildError(f"no C++ compiler was found, and PyPI has none for {PLATFORM}")
    package = Path(importlib.util.find_spec("ziglang").origin).parent
    zig = {"ZIG": package / ("zig.exe" if os.name == "nt" else "zig"), "ZIG_TARGET": zig_target()}
    return zig | {"CMAKE_TOOLCHAIN_FILE": ROOT / "toolchain/zig.cmake"}


def python_settings() -> dict[str, object]:
    if other := os.environ.get("KERAS_RNN_TARGET_PYTHON"):
        home = Path(other)
        includes = [next(home.glob("include/**/Python.h")).parent, home / "numpy/_core/include"]
    else:
        home = Path(sys.base_prefix)
        includes = [Path(sysconfig.get_path(name)) for name in ("include", "platinclude")]
        if numpy := importlib.util.find_spec("numpy"):
            includes += Path(numpy.origin).parent.glob("*core/include")
    version = "3" + f"{sys.version_info.minor}t" * IS_FREE_THREADED
    return {
        "KERAS_RNN_PYTHON_MODULE": MODULE,
        "KERAS_RNN_PYTHON_INCLUDES": includes,
        "KERAS_RNN_PYTHON_LIBRARY": home / f"libs/python{version}.lib",
        "KERAS_RNN_FREE_THREADED": IS_FREE_THREADED,
    }


def as_cmake(value: object) -> str:
    if isinstance(value, list):
        return ";".join(map(as_cmake, value))
    return value.as_posix() if isinstance(value, Path) else str(value)


def cmake(*arguments: object) -> None:
    command = ["cmake", *map(as_cmake, arguments)]
    environment = {name: value for name, value in os.environ.items() if name != "CXX"}
    result = subprocess.run(
        command, capture_output=True, encoding="utf-8", errors="replace", env=environment
    )
    if result.returncode:
        output = result.stdout + result.stderr
        print(shlex.join(command), output, sep="\n", file=sys.stderr)
        causes = re.findall(r".*\berror: .*", output) + re.findall(r"CMake Error.*\s+(.*)", output)
        detail = causes[0].strip() if causes else f"exit status {result.returncode}"
        raise BuildError(f"its build failed: {detail}")


def build(destination: Path, scratch: Path) -> None:
    if (tools := missing_tools()) and (ZIG not in tools or zig_target()):
        cause = "no C++ compiler was found, and " * (ZIG in tools)
        raise BuildError(f"{cause}pip did not provide {' and '.join(tools)}")
    settings = compiler_settings() | python_settings()
    definitions = [f"-D{name}={as_cmake(value)}" for name, value in settings.items()]
    cmake("-S", ROOT, "-B", scratch, "-G", "Ninja", *definitions)
    # The module comes last: only frozen models need it, and only it needs Python's headers.
    for target, files in (("all", LIBRARIES), ("keras_rnn_python", [MODULE])):
        cmake("--build", scratch, "--target", target)
        for name in files:
            shutil.copy(scratch / name, destination)


def is_up_to_date(built: list[Path]) -> bool:
    sources = [*ROOT.glob("keras_rnn/kernel/csrc/**/*"), ROOT / "CMakeLists.txt", Path(__file__)]
    changed = max(source.stat().st_mtime for source in sources)
    return all(file.exists() and file.stat().st_mtime > changed for file in built)


class BuildKernel(build_ext):
    """Leaves either the libraries or a note of why not; the install succeeds both ways."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + SUFFIX

    def run(self) -> None:
        folder = Path(self.get_ext_fullpath(self.extensions[0].name)).parent
        folder.mkdir(parents=True, exist_ok=True)
        built, note = [folder / name for name in (*LIBRARIES, MODULE)], folder / FAILURE_NOTE
        if self.editable_mode and is_up_to_date(built):  # each extra installs the package again
            return
        for old in (*built, note):
            old.unlink(missing_ok=True)
        try:
            # A fresh folder, since CMake would remember the tools of pip's last build.
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                build(folder, Path(scratch))
        except (BuildError, OSError) as error:
            note.write_text(str(error), encoding="utf-8")
            missing = "frozen models" if built[0].exists() else "its fast kernel"
            self.warn(f"keras_rnn is installed without {missing}: {error}")


def free_threaded_requirements() -> list[str]:
    """TensorFlow has no such build, and no marker in setup.cfg can tell that Python apart."""
    (config := configparser.ConfigParser()).read(ROOT / "setup.cfg", encoding="utf-8")
    lines = config["options"]["install_requires"].split("\n")
    return [
        line for line in lines if line and not line.startswith(("tensorflow", "tensorboard", "#"))
    ]


if IS_FREE_THREADED:
    for_this_python = {"install_requires": free_threaded_requirements()}
else:  # one wheel serves every other Python
    for_this_python = {"options": {"bdist_wheel": {"py_limited_api": "cp310"}}}

setup(
    ext_modules=[Extension("keras_rnn.kernel.libkeras_rnn", [])],
    cmdclass={"build_ext": BuildKernel},
    # pip runs egg_info to learn the build's requirements.
    setup_requires=tools_to_install() if "egg_info" in sys.argv else [],
    **for_this_python,
)
