"""`keras-rnn info` prints versions and the state of the kernel."""

import platform
from argparse import Namespace

import keras_rnn
from keras_rnn.cli.arguments import Command
from keras_rnn.cli.startup import start_tensorflow


def declare(command: Command) -> None:
    command(info)


def info(_: Namespace) -> None:
    """Show versions, and whether the fused kernel loaded."""
    start_tensorflow()
    import keras
    import numpy
    import tensorflow as tf

    from keras_rnn.backends import framework
    from keras_rnn.kernel import library

    backend = framework.current()
    failure = backend.kernel_failure()
    facts = {module.__name__: module.__version__ for module in (keras_rnn, keras, tf, numpy)}
    facts["python"] = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    facts["fused kernel"] = f"not loaded: {failure}" if failure else "loaded"
    if not failure:
        available = ", ".join(library.load().instruction_sets)
        facts["instruction set"] = f"{library.instruction_set()} (available: {available})"
    facts["threads"] = backend.threads()
    facts["GPUs"] = len(tf.config.get_visible_devices("GPU"))
    facts["default layer"] = keras_rnn.explain(keras_rnn.GRU(1, name="gru"))
    for name, fact in facts.items():
        print(f"{name + ':':17}{fact}")
