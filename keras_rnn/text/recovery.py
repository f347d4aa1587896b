"""Makes a run fit to resume, or says why it is not. No file is ever written over."""

import itertools
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from keras_rnn.files import DamagedFile, catch_up, read_npz
from keras_rnn.text import shell, weights_file
from keras_rnn.text.run import START_AGAIN, Parts, Run, weights_in, write

Tell = Callable[[str], None]


def require_checkpoint(run: Run) -> None:
    """Without one, training would begin at step 0 and replace the model that is there."""
    last, best = run.last_checkpoint, run.best_checkpoint
    if not run.results:
        return
    if checkpoint := _sound(last):
        if weights_file.fit(weights_in(checkpoint), run.alphabet, run.architecture):
            return
        raise ValueError(
            f"{last} is of another model than run.json describes. Restore whichever was changed, "
            f"or {START_AGAIN}."
        )
    if _sound(best):
        copy = f"{shell.COPY} {shell.quoted(best)} {shell.quoted(last)}"
        advice = f"go on from the best checkpoint, after `{copy}`"
    elif run.results == [last]:
        advice = "remove it: the run has no model yet, and then resumes from step 0"
    else:
        advice = START_AGAIN
    fault = "damaged" if last.exists() else "missing"
    raise ValueError(
        f"{last} is {fault}, so the run cannot go on; nothing was changed. Restore it, or {advice}."
    )


def restore_parts(run: Run, parts: Parts, tell: Tell) -> bool:
    """Writes the missing or damaged text again, if `parts` is what the run was made with."""
    pairs = list(zip(run.part_paths, parts, strict=True))
    stored = [path for path in run.part_paths if path.exists()]
    wrong = [(path, part) for path, part in pairs if path not in stored or run.stored(path) != part]
    # Without checksums, a file that is still right shows that the data was split alike.
    if run.suspects(parts) or (not run.part_checksums and stored and len(wrong) == len(pairs)):
        return False
    for path, part in wrong:
        _set_aside(path, tell)
        write(path, part.utf8)
        tell(f"Wrote {path} again.")
    return True


def restore_weights(run: Run, tell: Tell) -> None:
    """From a checkpoint, since a run that is finished or past its best would not save again."""
    catch_up(run.weights_path)
    try:
        run.read_weights()
        return
    except (DamagedFile, FileNotFoundError):
        _set_aside(run.weights_path, tell)
    for path in (run.best_checkpoint, run.last_checkpoint):
        if (checkpoint := _sound(path)) and _has_reported(checkpoint):
            run.save_weights(weights_in(checkpoint))
            tell(f"Wrote {run.weights_path} again, from {path.name}.")
            return


def _sound(path: Path) -> dict[str, np.ndarray] | None:
    try:
        checkpoint = read_npz(path)
    except (FileNotFoundError, ValueError):
        return None
    return checkpoint if "description" in checkpoint else None


def _has_reported(checkpoint: dict[str, np.ndarray]) -> bool:
    return bool(json.loads(str(checkpoint["description"]))["history"]["history"]["step"])


def _set_aside(path: Path, tell: Tell) -> None:
    """What looks damaged may be somebody's edit."""
    if path.exists():
        names = (path.with_name(f"damaged-{number}.{path.name}") for number in itertools.count(1))
        kept = path.rename(next(name for name in names if not name.exists()))
        tell(f"{path} is damaged, or was edited. It is kept as {kept.name}.")
