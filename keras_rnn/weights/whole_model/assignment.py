"""Fills every layer of a model that was built again, or none."""

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from keras_rnn.weights.catalog import Hints
from keras_rnn.weights.files import WeightFile, explained
from keras_rnn.weights.registry import Holds
from keras_rnn.weights.torch_json import with_arrays
from keras_rnn.weights.whole_model import naming
from keras_rnn.weights.whole_model.keras_source import saved_source
from keras_rnn.weights.whole_model.matching import Matching, as_names
from keras_rnn.weights.whole_model.parts import Source
from keras_rnn.weights.whole_model.torch_source import is_module, torch_source

MAX_WEIGHTS, MAX_DEPTH = 20_000, 32


class _Assignment(dict[str, str | None]):
    """This dict prints as a table, with notes."""

    notes: Mapping[str, list[str]] = {}
    left_out: Sequence[str] = ()
    difference: float | None = None

    def __str__(self) -> str:
        rows = [
            (ours, "(kept as it was)" if theirs is None else f"<- {theirs or '(the source)'}")
            for ours, theirs in self.items()
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        notes = {ours: "; ".join(dict.fromkeys(own)) for ours, own in self.notes.items()}
        lines = [
            f"{ours:{widths[0]}}  {theirs:{widths[1]}}  {notes.get(ours, '')}"
            for ours, theirs in rows
        ]
        lines += [f"Left out of the source: {', '.join(self.left_out)}"] * bool(self.left_out)
        if self.difference is not None:
            lines.append(
                f"On sample_data, the outputs differ by {self.difference:.0e} of the largest."
            )
        return "\n".join(line.rstrip() for line in lines)


def assign_model(
    model: Any,
    source: Any,
    *,
    names: Mapping[Any, str | Sequence[str] | None] | None = None,
    sample_data: Any = None,
    as_built: Sequence[str] = (),
) -> dict[str, str | None]:
    """Fills all layers of a Keras model that you built again, from weights saved elsewhere.

    It converts the layouts of recurrent, dense, embedding, convolutional, normalization and
    attention layers. Layers are paired by kind and shape. Where several fit, equal names decide,
    and then their order, if that is the order in which they run.

    It assigns all or nothing, and refuses a layer whose arguments differ from those that the source
    shows. What has no weights, such as a pooling, is yours to build as it was. No code in a file
    runs. A live module may run on random input to settle a doubt, and is left as it was.

    Args:
        model: A built Keras 3 model or layer, of stock layers or ours.
        source: A PyTorch module, state_dict or checkpoint dict, whose tensors may all be nested
            lists. Or the path of a PyTorch or safetensors file, a state_dict in JSON, an `.h5` of
            Keras 1 or 2, a `.weights.h5`, a `.keras`, a TensorFlow 2 checkpoint or a SavedModel.
        names: `{name in the model: name in the source}`, for some layers or all. A name is that
            of a layer, of a nested model or module, or of one weight. Several layers may name one
            PyTorch stack, and a value may be a list. `{name: None}` keeps a layer of the model as
            it is, and `{None: [name, ...]}` leaves out weights of the source.
        sample_data: An input of the model, or a list or dict of them, if the source is a PyTorch
            module. Both run on it, which shows the order of their layers, and their outputs must
            agree. The module gets it with the channels or the time first where it needs that.
        as_built: Names of layers that are right as you built them, although the source suggests
            otherwise or cannot tell. A refusal gives the list, where this is a way to go on.

    Returns:
        `{name in the model: name in the source}` for each layer with weights, or None for one
        that `names` left as it was. `print` shows it as a table, with what was adjusted.

    Raises:
        ValueError: If a weight is left over on either side, or layers cannot be told apart, or a
            layer would compute something else than the source's; if the outputs on `sample_data`
            differ; if the model is not built; or if the file is damaged or holds NaN. The model is
            then unchanged.
        TypeError: If an argument is of another type than those above.
        FileNotFoundError: If there is no such file.

    Example:
        ```python
        import keras
        import numpy as np
        import torch

        from keras_rnn import weights

        embed = torch.nn.Embedding(50, 8)
        lstm = torch.nn.LSTM(8, 16, bidirectional=True, batch_first=True)
        head = torch.nn.Linear(32, 5)
        tagger = torch.nn.ModuleDict({"embed": embed, "lstm": lstm, "head": head})

        model = keras.Sequential([
            keras.Input((None,), dtype="int32"),
            keras.layers.Embedding(50, 8),
            keras.layers.Bidirectional(keras.layers.LSTM(16, return_sequences=True)),
            keras.layers.Dense(5),
        ])
        print(weights.assign_model(model, tagger.state_dict()))

        tokens = np.array([[3, 14, 15, 9]])
        expected = head(lstm(embed(torch.tensor(tokens)))[0]).detach().numpy()
        assert np.allclose(model.predict(tokens, verbose=0), expected, atol=1e-5)
        ```
    """
    from keras_rnn.weights.whole_model import choosing, targets  # They import Keras.

    _require_built(model)
    told = naming.checked(names)
    if not isinstance(as_built, (list, tuple, set)) or not all(
        isinstance(n, str) for n in as_built
    ):
        raise TypeError(f"`as_built` must be a list of layers' names. Received: {as_built!r:.200}")
    with ExitStack() as resources:
        found = _opened(source, resources)
        parts = targets.parts_of(model, found)
        matching = Matching(parts, found, told)
        done = choosing.chosen(model, found, matching, as_built, sample_data)
    for assumption in dict.fromkeys(done.assumptions):  # A filter may make one an error.
        warnings.warn(str(assumption), stacklevel=2)

    for variable, value in done.updates:
        variable.assign(value)
    for layer in {pair.target.layer for pair in done.pairs}:
        if hasattr(layer, "finalize_state"):  # A Normalization computes with copies.
            layer.finalize_state()
    result = _Assignment(as_names(done.pairs) | dict.fromkeys(p.name for p in matching.kept))
    result.notes, result.left_out = done.notes, [part.name for part in matching.left_out]
    result.difference = done.difference
    return result


def _require_built(model: Any) -> None:
    import keras

    if not isinstance(model, keras.Layer):
        raise TypeError(
            "Expected the Keras 3 model to fill, and then the source. Received: "
            f"{type(model).__module__}.{type(model).__name__}"
        )
    if not model.built or not model.weights:
        raise ValueError(
            f"{model.name!r} has no weights to fill yet. Begin it with a keras.Input, or call it "
            "once on an example."
        )


def _opened(source: Any, resources: ExitStack) -> Source:
    is_of_keras = hasattr(source, "get_weights")  # On the PyTorch backend, it is a module too.
    if is_module(source) and not is_of_keras:
        return _checked(torch_source(source))
    if isinstance(source, Mapping):
        with explained("a state_dict"):
            found = torch_source(source)
            # Beside tensors, a list is bookkeeping, such as the losses so far.
            return _checked(found if found.parts else torch_source(with_arrays(source)))
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(
            "`source` must be a path, or a PyTorch module, state_dict or checkpoint dict. Save a "
            "Keras model's weights first; for RNNWeights, use `assign`. Received: "
            f"{type(source).__name__}"
        )
    format, path = file = WeightFile.identify(Path(source), Hints())
    with explained(format.title, path):
        if format.holds is Holds.RECURRENT_LAYERS:
            raise ValueError(
                f"From this format ({format.title}), only recurrent layers are read. Use `load`, "
                "and then `assign`."
            )
        as_source = torch_source if format.holds is Holds.STATE_DICT else saved_source
        found = _checked(as_source(file.contents(resources)))
    naming_the_file = explained(format.title, path)
    for part in found.parts:
        part.weights = {
            r: w._replace(read=naming_the_file(w.read)) for r, w in part.weights.items()
        }
    return found


def _checked(source: Source) -> Source:
    count = sum(len(part.weights) for part in source.parts)
    depth = max((len(part.path) for part in source.parts), default=0)
    if count == 0:
        raise ValueError("The source holds no weights of a model.")
    if count > MAX_WEIGHTS or depth > MAX_DEPTH:
        raise ValueError(
            f"The source has {count:,} weights, up to {depth} levels deep, and the limits are "
            f"{MAX_WEIGHTS:,} and {MAX_DEPTH}. Pass the part of it that the model needs."
        )
    return source
