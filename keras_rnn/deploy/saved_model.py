"""SavedModel folders."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_rnn.deploy.tracing import Endpoint, Runner

SIGNATURE = "serving_default"


def write(endpoint: Endpoint, path: Path, metadata: Mapping[str, str]) -> None:
    def serve(*inputs: Any) -> dict[str, Any]:
        return dict(zip(endpoint.output_names, endpoint.run(list(inputs)), strict=True))

    archive = keras.export.ExportArchive()
    archive.track(endpoint.model)
    archive.add_endpoint("serve", serve, input_signature=endpoint.inputs)
    archive.write_out(str(path), verbose=False)
    if metadata:
        (path / "assets.extra").mkdir()  # the folder that the format sets aside for such files
        (path / "assets.extra/metadata.json").write_text(json.dumps(dict(metadata)))


def load(endpoint: Endpoint, path: Path) -> Runner:
    loaded = tf.saved_model.load(str(path))

    def run(inputs: list[Any]) -> list[Any]:
        named = zip(endpoint.input_names, map(tf.constant, inputs), strict=True)
        outputs = loaded.signatures[SIGNATURE](**dict(named))
        return [outputs[name].numpy() for name in endpoint.output_names]

    return run
