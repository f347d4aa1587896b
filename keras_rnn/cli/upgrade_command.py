"""`keras-rnn upgrade`."""

from argparse import Namespace
from pathlib import Path

from keras_rnn.cli.arguments import Command
from keras_rnn.cli.startup import start_tensorflow
from keras_rnn.cli.terminal import printable
from keras_rnn.weights.catalog import Hints
from keras_rnn.weights.files import WeightFile, check_destination


def declare(command: Command) -> None:
    add = command(upgrade)
    add("old", type=Path, metavar="OLD", help="an .h5 or .keras file, or a SavedModel folder")
    add("new", type=Path, metavar="NEW.keras", help="the file to write")
    add("--overwrite", action="store_true", help="replace NEW.keras if it exists")


def upgrade(arguments: Namespace) -> None:
    """Save a whole model of any Keras as a .keras file with the fast layers."""
    if arguments.new.suffix != ".keras":
        raise ValueError(f"{arguments.new}: The new file's name must end in .keras.")
    check_destination(arguments.new, arguments.overwrite)
    WeightFile.identify(arguments.old, Hints())  # before the seconds that TensorFlow takes
    start_tensorflow()
    from keras_rnn.upgrade.loading import load_model, save_checked

    model = load_model(arguments.old)
    save_checked(model, arguments.new)
    state = "compiled" if model.compiled else "not compiled"
    sizes = f"{len(model.layers)} layers, {model.count_params():,} parameters, {state}"
    print(printable(f"Wrote {arguments.new}: {sizes}. Open it with keras_rnn.load_model."))
