"""Makes a run fit to resume, or says why it is not. No file is ever written over."""

import itertools
from collections.abc import Callable
from typing import Any

from keras_rnn.checkpoints import BEST, LAST, read_last
from keras_rnn.files import write
from keras_rnn.text import shell, trained
from keras_rnn.text.run import START_AGAIN, Parts, Run


def require_checkpoint(run: Run) -> None:
    """Refuses a trained run without a last checkpoint, which would be trained anew and replaced."""
    last, best = run.checkpoint_dir / LAST, run.checkpoint_dir / BEST
    copy = f"go on from the best checkpoint, after {shell.copy_command(best, last)}"
    checkpoint = read_last(run.checkpoint_dir, with_best=copy, without=START_AGAIN)
    if checkpoint is None and run.results:
        raise ValueError(
            f"{last} is missing, so the run cannot go on. Restore it, or {START_AGAIN}."
        )
    if checkpoint and not trained.are_of(run, trained.weights_in(checkpoint)):
        raise ValueError(
            f"{last} is of another model than run.json describes. Restore whichever was changed, "
            f"or {START_AGAIN}."
        )


def restore_parts(run: Run, parts: Parts, tell: Callable[[str], None]) -> bool:
    """Writes lost text again from `parts`. Returns False if those are not the run's own."""
    stored = run.stored_parts()
    checksums: Any = run.part_checksums or [part and part.checksum for part in stored]
    if any(own not in (None, part.checksum) for own, part in zip(checksums, parts, strict=True)):
        return False
    for path, old, part in zip(run.part_paths, stored, parts, strict=True):
        if old is not None:
            continue
        if path.exists():  # What looks damaged may be somebody's edit.
            names = (path.with_name(f"damaged-{n}.{path.name}") for n in itertools.count(1))
            kept = path.rename(next(name for name in names if not name.exists()))
            tell(f"{path} is damaged, or was edited. It is kept as {kept.name}.")
        write(path, part.utf8)
        tell(f"Wrote {path} again.")
    return True
