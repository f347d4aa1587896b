"""Looks into the kernel of a wheel with LLVM's tools, which read the libraries of any system.

    python toolchain/check_wheel.py WHEEL...

setup.py succeeds without a kernel, and a library that needs what users lack would just not load.
"""

import fnmatch
import hashlib
import re
import struct
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple


class System(NamedTuple):
    suffix: str
    module: str
    has: tuple[str, ...]  # the libraries that are always there


SYSTEMS = {
    "manylinux": System(
        ".so", "_frozen.abi3.so", ("lib[cm].so.6", "libdl.so.2", "libpthread.so.0", "ld-linux-*")
    ),
    "macosx": System(".dylib", "_frozen.abi3.so", ("libsystem*",)),
    "win": System(".dll", "_frozen.pyd", ("kernel32.dll", "api-ms-win-crt-*", "python3.dll")),
}
ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
HEADER = Path(__file__).absolute().parents[1] / "keras_rnn/kernel/csrc/keras_rnn.h"
XLA_FUNCTIONS = {
    f"keras_rnn_xla_{name}"
    for name in ("forward", "backward", "program", "register", "of_tensorflow")
}
# zig's linker for macOS takes no list of exports. It adds two markers, and C++'s `new` and
# `delete`, of which the loader gives the whole process one copy, as it does for any library.
NEW_AND_DELETE = "_Z(n[wa]m|d[la]Pv)"
ALSO_ON_MACOS = f"__dso_handle$|_mh_dylib_header$|{NEW_AND_DELETE}"
STRING_DESTRUCTOR = "_ZNSt3__112basic_stringIc.*D1Ev$"


def require(condition: object, file: Path, fault: str) -> None:
    if not condition:
        sys.exit(f"{file.name} {fault}")


def output(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


def exports(file: Path, system: str) -> set[str]:
    if system == "win":
        return set(re.findall(r"Name: (\S+)", output("llvm-readobj", "--coff-exports", file)))
    if system == "macosx":
        trie = output("llvm-objdump", "--macho", "--exports-trie", file)
        names = re.findall(r"^0x\w+ +_(\S+)", trie, re.MULTILINE)
        return {name for name in names if not re.match(ALSO_ON_MACOS, name)}
    return set(output("llvm-nm", "--dynamic", "--defined-only", "--just-symbol-name", file).split())


def check(wheel: Path) -> None:
    tag = wheel.stem.rpartition("-")[2]
    name = tag.partition("_")[0]
    system, core = SYSTEMS[name], f"libkeras_rnn{SYSTEMS[name].suffix}"
    architecture = next(kind for end, kind in ARCHITECTURES.items() if tag.endswith(end))
    functions = {
        core: set(re.findall(r"\b(keras_rnn_\w+)\((?!\))", HEADER.read_text("utf-8"))),
        f"libkeras_rnn_tensorflow{system.suffix}": {"keras_rnn_registration_error"},
        f"libkeras_rnn_xla{system.suffix}": XLA_FUNCTIONS,
        system.module: {"PyInit__frozen"},
    }
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(wheel) as archive:
        archive.extractall(scratch)
        folder = Path(scratch, "keras_rnn/kernel")
        for note in folder.glob("build_failure.txt"):
            require(False, wheel, f"has no whole kernel: {note.read_text('utf-8')}")
        built = {file.name for file in folder.iterdir() if file.suffix != ".py"}
        require(built == set(functions), wheel, f"holds {sorted(built)}")
        for library, expected in functions.items():
            file = folder / library
            facts = output("llvm-readobj", "--needed-libs", file)
            require(f"Arch: {architecture}\n" in facts, file, f"is not for {architecture}")
            needed = facts.partition("NeededLibraries [")[2].rpartition("]")[0].lower().split()
            for path in needed:
                known = (*system.has, core, library)
                is_known = any(fnmatch.fnmatch(Path(path).name, one) for one in known)
                require(is_known, file, f"needs {path}")
            differing = exports(file, name) ^ expected
            require(not differing, file, f"lacks, or should not export, {sorted(differing)}")
            require(
                tempfile.gettempdir().encode() + b"/" not in file.read_bytes(),
                file,
                "holds a build path",
            )
            if name == "macosx":
                check_for_macos(file, tag)
            elif name == "manylinux" and library != core:
                dynamic = output("llvm-readelf", "--dynamic", file)
                require("path: [$ORIGIN]" in dynamic, file, f"does not look for {core} beside it")
    if name == "manylinux":
        audit = " ".join(output(sys.executable, "-m", "auditwheel", "show", wheel).split())
        require(f'following platform tag: "{tag}"' in audit, wheel, f"needs a newer Linux: {audit}")
    print(f"{wheel.name}: checked")


def check_for_macos(file: Path, tag: str) -> None:
    def dump(option: str) -> str:
        return output("llvm-objdump", "--macho", option, file)

    require(
        dump("--dylib-id").split()[-1] == f"@rpath/{file.name}", file, "has another install name"
    )
    used = set(re.findall(r"\t(\S+)", dump("--dylibs-used"))) - {f"@rpath/{file.name}"}
    expected = {"/usr/lib/libSystem.B.dylib"}
    if file.name != "libkeras_rnn.dylib":
        expected.add("@rpath/libkeras_rnn.dylib")
        require(dump("--rpaths").split()[1:] == ["@loader_path"], file, "has another search path")
    require(used == expected, file, f"needs {sorted(used)}")
    # Python's own functions are the only ones that may be left for the loader to find.
    for name in re.findall(r"(\S+) \(dynamically looked up\)", output("llvm-nm", "-m", file)):
        require(re.match("__?Py", name), file, f"leaves {name} undefined")
    # The loader may take these from the system's C++ library, so they must not depend on its state.
    for name in re.findall(r"pointer +\d+ +_(\S+)", dump("--weak-bind")):
        is_safe = re.match(f"{NEW_AND_DELETE}|{STRING_DESTRUCTOR}|_ZN9keras_rnn", name)
        require(is_safe, file, f"may mix two C++ libraries through {name}")
    commands = dump("--private-headers")
    oldest = ".".join(tag.split("_")[1:3])
    require(f"minos {oldest}\n" in commands, file, f"is not built for macOS {oldest}")
    signature = re.search(r"LC_CODE_SIGNATURE\s+cmdsize \d+\s+dataoff (\d+)", commands)
    is_signed = signature and signature_holds(file.read_bytes(), int(signature[1]))
    require(is_signed, file, "has no valid signature, without which Apple silicon ends the program")


def signature_holds(content: bytes, start: int) -> bool:
    """Whether its code directory has the SHA-256 of each page that comes before the signature."""
    magic, kind, offset = struct.unpack_from(">I8xII", content, start)
    if (magic, kind) != (0xFADE0CC0, 0):
        return False
    directory = content[start + offset :]
    hashes, pages, signed_bytes, page_bits = struct.unpack_from(">16xI8xII3xB", directory)
    page, signed = 1 << page_bits, content[:start]
    found = b"".join(
        hashlib.sha256(signed[at : at + page]).digest() for at in range(0, start, page)
    )
    return signed_bytes == start and found == directory[hashes : hashes + 32 * pages]


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        check(Path(argument))
