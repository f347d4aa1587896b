"""Times `fit` and `predict` of whole programs, with the progress bar on, beside stock Keras.

Each contender has a process of its own. They take turns, so a slow spell hits all alike.
"""

import argparse
import contextlib
import io
import itertools
import os
import time
import warnings
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import numpy as np
from harness import PAUSE_SECONDS, burst, in_fresh_process, milliseconds, on_backend
from peak_memory import peak_megabytes

SIX = ["first_forecast", "prices", "reviews", "addition", "translation", "speech"]
OTHERS = ["weather", "tagging", "characters", "activities", "next_frame"]
MANY_ROWS = 2048


class Contender(NamedTuple):
    is_ours: bool
    backend: str = "tensorflow"
    jit_compile: bool | str = "auto"


# In each table, ours comes first.
TABLES = {
    "tensorflow": {
        "keras_rnn": Contender(True),
        "Keras": Contender(False),
        "Keras on JAX": Contender(False, "jax"),
    },
    "xla": {
        "keras_rnn": Contender(True, jit_compile=True),
        "Keras": Contender(False, jit_compile=True),
    },
    "jax": {"keras_rnn": Contender(True, "jax"), "Keras": Contender(False, "jax")},
    "torch": {"keras_rnn": Contender(True, "torch"), "Keras": Contender(False, "torch")},
}
MEASURES = {
    "epoch": "An epoch",
    "first": "The first epoch, with tracing",
    "row": "predict on one row",
    "rows": f"predict on {MANY_ROWS:,} rows",
}

_programs: dict[str, Any] = {}  # in a contender's process


def build(name: str, contender: Contender) -> tuple[Any, dict[str, Any]]:
    import keras
    import programs

    import keras_rnn

    warnings.filterwarnings("ignore", ".*does not support masking")
    keras.utils.set_random_seed(0)
    windows = keras_rnn if contender.is_ours else keras.utils
    model, compilation, arguments = getattr(programs, name)(windows)
    model.compile(**compilation, jit_compile=contender.jit_compile)
    return keras_rnn.accelerate(model) if contender.is_ours else model, arguments


def fit(model: Any, arguments: dict[str, Any], epochs: int) -> tuple[np.ndarray, list[float]]:
    """Returns the seconds and the loss of each epoch. The first includes the start of `fit`."""
    import keras

    ends = [time.perf_counter()]
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    callbacks = [*arguments.get("callbacks", []), clock]
    with contextlib.redirect_stdout(io.StringIO()):
        history = model.fit(**arguments | {"callbacks": callbacks}, epochs=epochs).history
    return np.diff(ends), history["loss"]


def measure(name: str, contender: Contender, what: str) -> Any:
    """Returns seconds, or for "loss" that of the last "first"."""
    if what == "first":
        _programs[name] = build(name, contender)
        seconds, _programs[name, "loss"] = fit(*_programs[name], epochs=1)
        return seconds[0]
    if what == "loss":
        return _programs[name, "loss"][0]
    model, arguments = _programs[name]
    if what == "epoch":
        return fit(model, arguments, epochs=3)[0][1:].mean()
    x = _rows_of(arguments["x"], 1 if what == "row" else MANY_ROWS)
    with contextlib.redirect_stdout(io.StringIO()):
        if (name, what) not in _programs:
            _programs[name, what] = model.predict(x)  # which traces
        return median(burst(lambda: model.predict(x), 0.2))


def _rows_of(x: Any, rows: int) -> Any:
    import keras

    x = next(iter(x))[0].numpy() if hasattr(x, "element_spec") else x
    return keras.tree.map_structure(lambda each: np.resize(each, (rows, *each.shape[1:])), x)


def time_table(table: str, names: list[str], measures: list[str], rounds: int) -> dict[Any, float]:
    """Returns the median seconds of each measure, program and contender."""
    contenders, samples = TABLES[table], {}
    with contextlib.ExitStack() as stack:
        processes = {c: stack.enter_context(on_backend(c.backend)) for c in contenders.values()}

        def ask(name: str, contender: Contender, what: str) -> float:
            time.sleep(PAUSE_SECONDS)
            return processes[contender].submit(measure, name, contender, what).result()

        for what in ["first", *(each for each in measures if each != "first")]:
            count = rounds if what != "first" else min(rounds, 3) if what in measures else 1
            for round_, name in itertools.product(range(count), names):
                for label in np.roll(list(contenders), round_):
                    samples.setdefault((what, name, label), []).append(
                        ask(name, contenders[label], what)
                    )
        for name in names:
            _require_equal_losses(name, contenders, [ask(name, c, "loss") for c in processes])
    return {key: median(times) for key, times in samples.items()}


def _require_equal_losses(name: str, contenders: dict[str, Contender], losses: list[float]) -> None:
    """Another backend draws other weights and shuffles otherwise, so it is only roughly alike."""
    ours = next(iter(contenders.values()))
    # On PyTorch, the mask of a Dropout layer depends on how its input lies in memory.
    close = 0.02 if ours.backend == "torch" else 1e-3
    for (label, contender), loss in zip(contenders.items(), losses, strict=True):
        if not np.isclose(loss, losses[0], close if contender.backend == ours.backend else 0.2):
            raise SystemExit(f"{label} and keras_rnn disagree on {name}: {loss}, {losses[0]}.")


def render(table: str, what: str, names: list[str], seconds: dict[Any, float]) -> str:
    ours, *peers = TABLES[table]
    rivals = {"vs Keras": peers[:1]} | ({"vs the faster": peers} if peers[1:] else {})
    rows = [["", ours, *peers, *rivals], ["---", *["--:"] * (1 + len(peers) + len(rivals))]]
    for group in ([n for n in names if n in SIX], [n for n in names if n not in SIX]):
        ratios = []
        for name in group:
            times = {label: seconds[what, name, label] for label in TABLES[table]}
            ratios.append([min(map(times.get, some)) / times[ours] for some in rivals.values()])
            cells = [*map(milliseconds, times.values()), *(f"{r:.2f}x" for r in ratios[-1])]
            rows.append([name, *cells])
        if means := [f"**{geometric_mean(c):.2f}x**" for c in zip(*ratios, strict=True)]:
            rows.append(["geometric mean", *[""] * (1 + len(peers)), *means])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([f"### {MEASURES[what]}, {table} (ms)", "", *lines, ""])


def memory(is_ours: bool, factor: int) -> float:
    """Returns the peak in MB, after an epoch and a prediction on so many times the rows."""
    model, arguments = build("characters", Contender(is_ours))
    x, y = (np.concatenate([arguments[name]] * factor) for name in "xy")
    fit(model, arguments | {"x": x, "y": y}, epochs=1)
    model.predict(x, verbose=0)
    return peak_megabytes()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"{', '.join(TABLES)} or memory")
    groups = {"six": SIX, "others": OTHERS} | {name: [name] for name in SIX + OTHERS}
    parser.add_argument("--programs", nargs="+", default=["six", "others"], choices=list(groups))
    parser.add_argument("--measures", nargs="+", default=list(MEASURES), choices=list(MEASURES))
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args(argv)
    if unknown := set(given.tables) - {*TABLES, "memory"}:
        parser.error(f"there is no table {unknown.pop()!r}")
    given.programs = [name for group in given.programs for name in groups[group]]
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for table in given.tables or ["tensorflow"]:
        if table == "memory":
            for label, is_ours in ("keras_rnn", True), ("Keras", False):
                small, large = (in_fresh_process(memory, is_ours, factor) for factor in (2, 20))
                print(f"{label}: {small:.0f} MB, and {large:.0f} MB at ten times the rows")
            continue
        seconds = time_table(table, given.programs, given.measures, given.rounds)
        for what in given.measures:
            print(render(table, what, given.programs, seconds), flush=True)


if __name__ == "__main__":
    main()
