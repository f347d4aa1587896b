"""Opens exported files as a deployer would, with nothing from keras_rnn."""

import numpy as np
import tensorflow as tf


def open_file(path):
    """Returns {input name: shape}, in the file's order, and a function from and to dicts."""
    if path.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        names = [y.name for y in session.get_outputs()]
        shapes = {x.name: x.shape for x in session.get_inputs()}
        return shapes, lambda feed: dict(zip(names, session.run(None, feed), strict=True))

    if path.suffix == ".tflite":
        from ai_edge_litert.interpreter import Interpreter

        lite = Interpreter(str(path))
        runner, names = lite.get_signature_runner(), [y["name"] for y in lite.get_output_details()]

        def run(feed):
            outputs = runner(**feed)
            return {name: outputs[name] for name in names}

        return {x["name"]: list(x["shape"]) for x in lite.get_input_details()}, run

    loaded = tf.saved_model.load(str(path))
    shapes = {spec.name: spec.shape.as_list() for spec in loaded.serve.input_signature}
    return shapes, lambda feed: {
        name: y.numpy() for name, y in loaded.signatures["serving_default"](**feed).items()
    }


def step_through(path, x):
    """The output for sequences `x`, from a streaming file with the default names."""
    shapes, run = open_file(path)
    states = {n: np.zeros((len(x), *s[1:]), "float32") for n, s in shapes.items() if n != "input"}
    history = []
    for frame in np.swapaxes(x, 0, 1):
        outputs = run({"input": np.ascontiguousarray(frame), **states})
        states = {name: outputs[f"next_{name}"] for name in states}
        history.append(outputs["output"])
    return np.stack(history, axis=1)
