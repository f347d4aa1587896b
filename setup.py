"""Builds the kernel. Everything else about the package is in setup.cfg."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("keras_rnn/kernel/csrc")
CORE = [
    file for part in ("", "program", "frozen") for file in sorted((SOURCES / part).glob("*.cc"))
]
# The Makefile repeats these flags, for the C library.
FLAGS = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fno-math-errno"]
FLAGS += ["-fPIC", "-fvisibility=hidden", "-pthread"]
X86_TARGETS = {
    "avx2": ["-mavx2", "-mfma"],
    "avx512": ["-mavx2", "-mfma", "-mavx512f", "-mavx512dq"],
}
# keras_rnn/kernel/library.py knows these names, and tells the user why there is no kernel.
TENSORFLOW_GLUE = "libkeras_rnn_tensorflow.so"
XLA_GLUE = "libkeras_rnn_xla.so"
PYTHON_GLUE = "_frozen.abi3.so"
FAILURE_NOTE = "build_failure.txt"


class BuildError(Exception):
    pass


def find_compiler() -> list[str]:
    candidates = [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    for candidate in candidates:
        command = shlex.split(candidate)
        if shutil.which(command[0]):
            return command
    raise BuildError(f"no C++ compiler was found (tried {', '.join(candidates)})")


def run(command: list[str]) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        print(shlex.join(command), result.stderr, sep="\n", file=sys.stderr)
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        detail = errors[0] if errors else f"exit status {result.returncode}"
        raise BuildError(f"{command[0]} failed: {detail}")


def translation_units() -> dict[str, list[str]]:
    """Object name -> compiler arguments, in link order.

    The linker keeps the first copy of an inline function from the standard library, so code that
    every processor runs must come before code built for wider vectors.
    """
    is_x86 = platform.machine() == "x86_64"
    define = ["-DKERAS_RNN_X86_TARGETS"] if is_x86 else []
    units = {
        "_".join(source.relative_to(SOURCES).parts): [*define, str(source)]
        for source in CORE
        if source.stem != "target"
    }
    for name, flags in {"baseline": [], **(X86_TARGETS if is_x86 else {})}.items():
        units[name] = [f"-DKERAS_RNN_TARGET={name}", *flags, str(SOURCES / "target.cc")]
    return units


def link_flags(library: Path, scratch: Path, exported: str = "keras_rnn_*") -> list[str]:
    """Exports only our own functions, so that no other library binds to code for wider vectors."""
    if sys.platform == "darwin":
        flags = ["-dynamiclib", "-undefined", "dynamic_lookup"]
        flags += [f"-Wl,-exported_symbol,_{exported}"]
        flags += [f"-Wl,-install_name,@loader_path/{library.name}"]
    else:
        script = scratch / "exports.map"
        script.write_text(f"{{ global: {exported}; local: *; }};\n")
        flags = ["-shared", f"-Wl,--version-script={script}"]
        flags += [f"-Wl,-soname,{library.name}", "-Wl,-rpath,$ORIGIN"]
    libraries = ["-ldl"] if sys.platform == "linux" else []
    return [*flags, *libraries, *shlex.split(os.environ.get("LDFLAGS", "")), "-o", str(library)]


def build_kernel(library: Path, scratch: Path) -> None:
    """TensorFlow takes ops only from a library that it loads itself, so its glue stands apart."""
    if sys.platform == "win32":
        raise BuildError("the kernel has no Windows build")
    compiler = [*find_compiler(), *FLAGS]
    units = {str(scratch / f"{name}.o"): unit for name, unit in translation_units().items()}
    glue_sources = {TENSORFLOW_GLUE: "tensorflow/tf_ops.cc", XLA_GLUE: "xla/xla_handlers.cc"}
    glue = {str(scratch / f"{name}.o"): [str(SOURCES / cc)] for name, cc in glue_sources.items()}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        commands = [[*compiler, "-c", *unit, "-o", o] for o, unit in (units | glue).items()]
        list(pool.map(run, commands))
    run([*compiler, *units, *link_flags(library, scratch)])
    for name, unit in zip(glue_sources, glue, strict=True):
        run([*compiler, unit, str(library), *link_flags(library.with_name(name), scratch)])


def build_python_glue(library: Path, scratch: Path) -> None:
    """Last, since only frozen models need it, and only it needs Python's and numpy's headers."""
    import numpy

    includes = sysconfig.get_path("include"), sysconfig.get_path("platinclude"), numpy.get_include()
    flags = [*FLAGS, *(f"-I{folder}" for folder in includes)]
    flags += [str(SOURCES / "python/frozen_module.cc"), str(library)]
    run(
        [*find_compiler(), *flags, *link_flags(library.with_name(PYTHON_GLUE), scratch, "PyInit_*")]
    )


def is_up_to_date(built: list[Path]) -> bool:
    changed = max(source.stat().st_mtime for source in (Path(__file__), *SOURCES.rglob("*")))
    return all(file.exists() and file.stat().st_mtime > changed for file in built)


class BuildKernel(build_ext):
    """Leaves either the libraries or a note of why not; the install succeeds both ways."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def run(self) -> None:
        library = Path(self.get_ext_fullpath(self.extensions[0].name))
        note = library.with_name(FAILURE_NOTE)
        for folder in (library.parent, Path(self.build_temp)):
            folder.mkdir(parents=True, exist_ok=True)
        built = [library, *map(library.with_name, (TENSORFLOW_GLUE, XLA_GLUE, PYTHON_GLUE))]
        if self.editable_mode and is_up_to_date(built):  # each extra installs the package again
            return
        for old in (*built, note):
            old.unlink(missing_ok=True)
        try:
            build_kernel(library, Path(self.build_temp))
            build_python_glue(library, Path(self.build_temp))
        except (BuildError, ImportError, OSError) as error:
            note.write_text(str(error), encoding="utf-8")
            missing = "frozen models" if library.exists() else "its fast kernel"
            self.warn(f"keras_rnn is installed without {missing}: {error}")


setup(
    ext_modules=[Extension("keras_rnn.kernel.libkeras_rnn", list(map(str, CORE)))],
    cmdclass={"build_ext": BuildKernel},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},  # one wheel serves every Python
)
