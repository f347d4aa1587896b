"""Implements `keras-rnn upgrade`."""

from argparse import Namespace
from pathlib import Path

from keras_rnn.cli.arguments import Command
from keras_rnn.cli.startup import start_tensorflow
from keras_rnn.cli.terminal import printable
from keras_rnn.weights.catalog import Hints
from keras_rnn.weights.files import WeightFile, check_destination


def declare(command: Command) -> None:
    add = command(upgrade)
    add(
        "old",
        type=Path,
        metavar="OLD",
        help="an .h5 or .keras file, a SavedModel folder, or a model.json",
    )
    add("new", type=Path, metavar="NEW.keras", help="the file to write")
    add("--weights", type=Path, metavar="FILE", help="the weights, if OLD is the text of to_json")
    add("--no-compile", action="store_true", help="leave out the loss and the optimizer")
    add("--overwrite", action="store_true", help="replace NEW.keras if it exists")


def upgrade(arguments: Namespace) -> None:
    """Save a whole model of any Keras as a .keras file with the fast layers."""
    if arguments.new.suffix != ".keras":
        raise ValueError(f"{arguments.new}: The new file's name must end in .keras.")
    check_destination(arguments.new, arguments.overwrite)
    # Before the seconds that TensorFlow takes.
    WeightFile.identify(arguments.weights or arguments.old, Hints())
    start_tensorflow()
    from keras_rnn.upgrade.loading import load_model
    from keras_rnn.upgrade.saving import save_checked

    model = load_model(arguments.old, compile=not arguments.no_compile, weights=arguments.weights)
    save_checked(model, arguments.new)
    state = "compiled" if model.compiled else "not compiled"
    sizes = f"{len(model.layers)} layers, {model.count_params():,} parameters, {state}"
    print(printable(f"Wrote {arguments.new}: {sizes}. Open it with keras_rnn.load_model."))
