"""Times the character model beside a peer, each in a fresh process, imports aside.

classic NAMES   --preset classic, beside the same recipe written the plain way
list NAMES      the defaults with every tenth line held out, beside the same model in PyTorch
text TEXT       the same with the last tenth of the characters held out
memory TEXT     how much memory training adds on TEXT repeated to 100 MB
"""

import argparse
import contextlib
import io
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import character_peers
from harness import in_fresh_process
from peak_memory import peak_megabytes


def command(*arguments: Any) -> str:
    from keras_rnn.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(list(map(str, arguments))) == 0
    return printed.getvalue()


def time_train(*arguments: Any) -> tuple[float, float, str]:
    """The seconds of the whole command, those of them spent on TensorBoard, and what it printed."""
    import keras_rnn.text.fitting  # noqa: F401
    from keras_rnn.diagnosis.dashboard import Dashboard

    logging = []

    def timed(method: Any) -> Any:
        def call(*arguments: Any) -> None:
            start = time.perf_counter()
            method(*arguments)
            logging.append(time.perf_counter() - start)

        return call

    for name in ("__init__", "settings", "steps", "diagnose"):
        setattr(Dashboard, name, timed(getattr(Dashboard, name)))
    start = time.perf_counter()
    printed = command("train", *arguments)
    return time.perf_counter() - start, sum(logging), printed


def compare(task: str, file: Path, folder: Path, flags: list[str]) -> None:
    training, test, run = folder / "training.txt", folder / "test.txt", folder / "run"
    text = file.read_text(encoding="utf-8")
    if task == "list":
        lines = text.splitlines()
        parts = "\n".join(x for i, x in enumerate(lines) if i % 10 != 9), "\n".join(lines[9::10])
    else:
        cut = len(text) if task == "classic" else len(text) * 9 // 10
        parts = text[:cut], text[cut:]
    for path, part in zip((training, test), parts, strict=True):
        path.write_text(part, encoding="utf-8")

    flags = [*flags, "--preset", "classic"] if task == "classic" else flags
    seconds, logging, printed = in_fresh_process(time_train, training, "--out", run, *flags)
    if task == "classic":
        nats = float(printed.rsplit(" per character", 1)[0].split()[-1])
    else:
        result = in_fresh_process(command, "evaluate", run, test, "--json", "--skip-unknown")
        nats = json.loads(result)["nats_per_char"]
    share = f"{logging / seconds:.1%} of it for TensorBoard"
    print(f"keras_rnn: {nats:.4f} nats per character in {seconds:.1f} s, {share}", flush=True)
    name = "plain" if task == "classic" else "pytorch"
    theirs, nats = in_fresh_process(getattr(character_peers, name), run, test)
    print(f"{name}: {nats:.4f} in {theirs:.1f} s, which is {theirs / seconds:.2f}x as long")


def added_megabytes(*arguments: Any) -> float:
    import keras  # noqa: F401

    before = peak_megabytes()
    command("train", *arguments)
    return peak_megabytes() - before


def main(argv: list[str] | None = None) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("task", choices=["classic", "list", "text", "memory"])
    parser.add_argument("file", type=Path)
    arguments, flags = parser.parse_known_args(argv)  # the others go to `keras-rnn train`
    with tempfile.TemporaryDirectory() as folder:
        if arguments.task != "memory":
            return compare(arguments.task, arguments.file, Path(folder), flags)
        content, large = arguments.file.read_bytes() + b"\n", Path(folder, "large.txt")
        large.write_bytes(content * (10**8 // len(content) + 1))
        flags = ["--out", Path(folder, "run"), "--steps", "200", *flags]
        print(f"{in_fresh_process(added_megabytes, large, *flags):,.0f} MB beyond TensorFlow")


if __name__ == "__main__":
    main()
