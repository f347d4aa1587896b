"""Makes findings of what a probe saw, by rules whose limits docs/diagnosis.md lists."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.backends.internals import get_keras_mask
from keras_rnn.batch.refusals import Refusal
from keras_rnn.diagnosis import data_checks
from keras_rnn.diagnosis.data_checks import Sample
from keras_rnn.diagnosis.probes import WINDOW, Inspection, Probe, Visit, is_squashed
from keras_rnn.diagnosis.scoring import Score
from keras_rnn.layers.drop_in import OURS
from keras_rnn.layers.explanation import LayerPath
from keras_rnn.layers.rnn import RNN
from keras_rnn.layers.walk import accepted_arguments, all_layers, is_custom, recurrent_layers

_MEMORY_GATES = "update", "forget"
_READ_MASKS = (
    *(keras.layers.RNN, keras.layers.Bidirectional, keras.layers.GlobalAveragePooling1D),
    *(keras.layers.Attention, keras.layers.MultiHeadAttention),
)
_SPOIL_GRADIENTS = "dead_units", "exploding_gradient", "saturated_units"
_LARGE_INPUT = 10  # This is a root mean square.
# These move each weight by about the learning rate in a step, however small its gradient is.
_ADAPTIVE = keras.optimizers.Adam, keras.optimizers.Nadam, keras.optimizers.RMSprop
_NORMALIZE = (
    "Standardize each feature, for example with a keras.layers.Normalization layer that you "
    "`adapt` to the training data."
)


class Finding(NamedTuple):
    """Names one thing that keeps a model from learning well, in the `findings` of a `Report`.

    Attributes:
        kind: One of `"cannot_run"`, `"non_finite_input"`, `"non_finite_target"`,
            `"non_finite_weights"`, `"non_finite_loss"`, `"unscaled_input"`, `"unscaled_target"`,
            `"wrong_output"`, `"wrong_targets"`, `"target_leak"`, `"no_gradient"`,
            `"high_learning_rate"`, `"unmasked_padding"`, `"dropped_mask"`, `"saturated_units"`,
            `"dead_units"`, `"exploding_gradient"`, `"vanishing_gradient"` and `"slow_path"`.
        layer: The name of the layer, or that of the model for a fault of the targets, the loss or
            the optimizer.
        message: The evidence, and what to do. If an earlier finding is the likely cause, it names
            that one instead of a remedy.

    Example:
        ```python
        import keras
        import numpy as np

        import keras_rnn

        model = keras.Sequential([keras.Input((None, 3)), keras_rnn.GRU(8)])
        x = np.random.randn(16, 20, 3)
        x[0, 5] = np.nan
        for finding in keras_rnn.diagnose(model, x).findings:
            print(finding.kind, finding.layer, finding.message)
        ```
    """

    kind: str
    layer: str
    message: str


def find(
    model: keras.Model, sample: Sample, seen: Inspection, score: Score, of_task: list[Finding]
) -> list[Finding]:
    """Lists causes before their effects. `of_task` are the findings on the loss and the targets."""
    # A model that has learned its task may saturate and forget as it likes.
    has_learned = data_checks.has_learned(sample, seen.outputs)
    optimizer = getattr(model, "optimizer", None)
    is_trained = optimizer is not None and int(optimizer.iterations.numpy()) > 0
    may_have_learned = is_trained and sample.y is None
    found = [*_unscaled(model, sample, seen), *of_task]
    found += _high_learning_rate(model, optimizer)
    found += [*_dropped_masks(seen)] or _unmasked_padding(sample, seen)
    # These harm a layer only through training.
    drift = _first_of(found, "high_learning_rate", "unscaled_target") if is_trained else None
    for visit in seen.visits:
        cause = _input_cause(found, [visit]) or drift
        for probe in visit.probes:
            found += _exploding(visit, probe, drift)
            if not has_learned:
                found += _dead(visit, probe, cause) or _saturated(
                    visit, probe, may_have_learned, cause
                )
    if not has_learned and not _first_of(found, "dead_units", "exploding_gradient"):
        found += [*_vanishing(model, sample, seen, may_have_learned, found)]
    if not _first_of(found, "wrong_output", "wrong_targets"):
        is_explained = score.error is None and _first_of(found, *_SPOIL_GRADIENTS)
        found[:0] = [] if is_explained else _of_score(model, score, has_learned)
    return found


def cannot_run(model: keras.Model, what: str, error: Exception) -> Finding:
    """Makes a finding of an error, without the list of arguments that Keras adds to it."""
    text = re.sub(r"\x1b\[[\d;]*m|\{\{.*?\}\}|\[Op:.*", "", str(error))
    text = " ".join(text.split("Arguments received by")[0].split())
    layers = all_layers(model)[1:]
    named = [a for a in layers if re.search(f"[\"']{re.escape(a.name)}[\"']", text)]
    called = [a for a in layers if f"calling {type(a).__name__}.call" in text]
    return Finding(
        "cannot_run",
        next((layer.name for layer in named + called), model.name),
        f"{what} cannot run on this data. {type(error).__name__}: {text[:600]}",
    )


def _of_score(model: keras.Model, score: Score, has_learned: bool) -> Iterator[Finding]:
    """Yields what is wrong with the loss, for when no other finding says why."""
    if isinstance(score.error, Refusal):
        yield Finding("dropped_mask", model.name, str(score.error))
    elif score.error is not None:
        yield cannot_run(model, "The loss", score.error)
    elif score.figures and not score.is_finite:
        yield Finding(
            "non_finite_loss",
            model.name,
            "The loss or its gradient is NaN or infinite. Look for a logarithm, a square root or a "
            "division in the loss or the model, and keep what goes into it above zero.",
        )
    elif score.figures.get("gradient_norm") == 0 and not has_learned:
        if score.figures["loss"] == 0 and "hinge" in str(model.loss).lower():
            return  # Every sample is beyond the margin.
        yield Finding(
            "no_gradient",
            model.name,
            "The gradient of every weight is zero, so training changes nothing. Look for layers "
            "with trainable=False, a last relu that is always 0, and rounding or an argmax in the "
            "model or the loss.",
        )


def _first_of(found: list[Finding], *kinds: str) -> str | None:
    return next((finding.kind for finding in found if finding.kind in kinds), None)


def _input_cause(found: list[Finding], visits: list[Visit]) -> str | None:
    """Returns "unscaled_input" if that was found, and any of these layers gets large inputs."""
    kind = _first_of(found, "unscaled_input")
    return kind if kind and any(_input_sizes(v).max() > _LARGE_INPUT for v in visits) else None


def _advice(remedy: str, cause: str | None) -> str:
    """Returns the remedy, or else points to the cause, from which the remedy would lead away."""
    if cause is None:
        return remedy
    return f"This is probably a result of {cause}, so fix that first and diagnose again."


def slow_layers(paths: list[LayerPath]) -> list[Finding]:
    """Lists the layers off the fast path. A model with none of ours is stock on purpose."""
    if not any(isinstance(path.layer, RNN) for path in paths):
        return []
    found = []
    for layer, text, _ in (path for path in paths if not path.is_fast):
        if isinstance(layer, RNN):
            remedy = "Remove that cause, and `keras_rnn.explain(model)` will say 'fused'."
        elif type(layer) in OURS:
            remedy = "Or take this layer from keras_rnn where you build the model."
        else:
            continue
        message = (
            f"Layer '{layer.name}' is off the fast path, and trains several times slower than it "
            f"could. It runs as: {text}. {remedy}"
        )
        found.append(Finding("slow_path", layer.name, message))
    return found


def non_finite(
    model: keras.Model, sample: Sample, seen: Inspection, score: Score
) -> Iterator[Finding]:
    found = [*_non_finite_data(model, sample, seen, score)]
    yield from found
    for layer in all_layers(model)[::-1]:  # The innermost layer that holds the weight comes first.
        if spoiled := [w.path for w in layer.weights if not data_checks.is_finite(w.numpy())]:
            owner = next((r for r in recurrent_layers(model) if layer in all_layers(r)), layer)
            remedy = (
                f"This is probably a result of {found[0].kind}. Fix that, and start again from new "
                "weights or a checkpoint."
                if found
                else "Start again from new weights or a checkpoint, with finite data, a lower "
                "learning rate and clipping."
            )
            yield Finding(
                "non_finite_weights",
                owner.name,
                f"The weight '{spoiled[0]}' of layer '{owner.name}' holds NaN or infinity, so "
                f"training has diverged. {remedy}",
            )
            return


def _non_finite_data(
    model: keras.Model, sample: Sample, seen: Inspection, score: Score
) -> Iterator[Finding]:
    reached = [v.layer.name for v in seen.visits if not data_checks.is_finite(v.valid_inputs())]
    # A model may mask such values or fill them in, so they count only if they have an effect.
    if sample.bad_inputs and not score.copes_with_inputs:
        name = next(iter(reached or [visit.layer.name for visit in seen.visits]), model.name)
        yield Finding(
            "non_finite_input",
            name,
            f"The input of layer '{name}' holds NaN or infinity: {sample.bad_inputs}. One such "
            "value turns every weight into NaN. Fill those values in, or set their time steps to "
            "zero and put a Masking layer first.",
        )
    if sample.bad_targets and not score.is_finite:
        yield Finding(
            "non_finite_target",
            model.name,
            f"The targets hold NaN or infinity: {sample.bad_targets}. Remove those samples, or "
            "fill the values in; a sample weight of zero does not help.",
        )


def _input_sizes(visit: Visit) -> np.ndarray:
    """Returns the root mean square of each input feature."""
    values = np.nan_to_num(visit.valid_inputs(), posinf=0, neginf=0)  # A cell may fill these in.
    return np.sqrt(np.einsum("ij,ij->j", values, values, dtype=np.float64) / len(values))


def _unscaled(model: keras.Model, sample: Sample, seen: Inspection) -> Iterator[Finding]:
    for visit in seen.visits:
        if not visit.probes:
            continue
        sizes, name = _input_sizes(visit), visit.layer.name
        evidence = None
        if (large := np.flatnonzero(sizes > _LARGE_INPUT)).size:
            evidence = (
                f"{large.size} of its {sizes.size} input features have a root mean square above "
                f"{_LARGE_INPUT}; feature {sizes.argmax()} has {sizes.max():.3g}"
            )
        elif visit is seen.visits[0] and 0 < sizes.max() < 1e-3:
            evidence = f"its largest input feature has a root mean square of only {sizes.max():.2g}"
        if evidence:
            message = f"Layer '{name}' expects inputs of about size 1, but {evidence}. {_NORMALIZE}"
            yield Finding("unscaled_input", name, message)
        if evidence or any(_exploding(visit, probe) for probe in visit.probes):
            break  # What later layers get follows from this.
    if found := data_checks.oversized_targets(sample, seen.outputs):
        yield Finding(
            "unscaled_target",
            model.name,
            f"The targets have a root mean square of {found[0]:.3g}, and the outputs of "
            f"'{model.name}' only {found[1]:.3g}, which takes many updates to make up. Standardize "
            "the targets, and scale the predictions back.",
        )


def _high_learning_rate(model: keras.Model, optimizer: keras.Optimizer | None) -> Iterator[Finding]:
    if isinstance(optimizer, _ADAPTIVE) and (rate := float(optimizer.learning_rate)) > 0.2:
        yield Finding(
            "high_learning_rate",
            model.name,
            f"The learning rate is {rate:.2g}, and {type(optimizer).__name__} changes each weight "
            "by about that much in one training step. Start again with 0.001 to 0.01.",
        )


def _dropped_masks(seen: Inspection) -> Iterator[Finding]:
    obeyed = {id(visit.layer) for visit in seen.visits if visit.mask is not None}
    for index, call in enumerate(seen.calls):
        layer, mask, output = call.layer, call.mask, call.output
        if mask is None or not tf.is_tensor(output) or np.all(mask):
            continue
        padding = f"{1 - np.mean(mask):.0%} of the time steps are padding"
        is_swappable = type(layer) in OURS
        if (
            (inside := recurrent_layers(layer))
            and is_swappable
            and not obeyed & set(map(id, inside))
        ):
            effect = "it runs over the padding"
        elif output.shape.rank < 3 or get_keras_mask(output) is not None:
            continue
        elif is_custom(layer) and accepted_arguments(layer, mask=mask):
            continue  # The layer may have used the mask up.
        elif later := [
            c.layer.name
            for c in seen.calls[index + 1 :]
            if c.mask is None and isinstance(c.layer, _READ_MASKS)
        ]:
            effect = f"layer '{later[0]}' takes the padding for data"
        elif any(
            len(y.shape) > 2 and y.shape[:2] == mask.shape and get_keras_mask(y) is None
            for y in keras.tree.flatten(seen.outputs)
        ):
            effect = "the loss and the metrics count the padding"
        else:
            continue
        remedy = (
            "Use keras_rnn's layer, which keeps the mask: "
            "model = keras_rnn.accelerate(model, fix_masks=True)."
            if is_swappable
            else "If it keeps the number of time steps, set its `supports_masking = True` before "
            "you build the model; otherwise give the later layer a `mask=` of its own."
        )
        yield Finding(
            "dropped_mask",
            layer.name,
            f"Layer '{layer.name}' ({type(layer).__name__}) is given a mask and drops it, so "
            f"{effect}; {padding}. {remedy}",
        )


def _unmasked_padding(sample: Sample, seen: Inspection) -> Iterator[Finding]:
    unmasked = [visit for visit in seen.visits if visit.mask is None]
    if not unmasked:
        return
    sequences = [(visit, visit.x) for visit in unmasked]
    if len(unmasked) == len(seen.visits):  # Layers in front may have blurred the padding.
        sequences[:0] = [(unmasked[0], x) for x in sample.sequences(unmasked[0].x.shape[1])]
    for visit, x in sequences:
        if padding := data_checks.padding_of(x):
            yield Finding(
                "unmasked_padding",
                visit.layer.name,
                f"Layer '{visit.layer.name}' gets no mask, but its sequences look padded: "
                f"{padding.share:.0%} of the time steps are one repeated value at the "
                f"{padding.side} of a sequence. Put keras.layers.Masking(mask_value) first, or "
                "give the Embedding mask_zero=True.",
            )
            return


def _exploding(visit: Visit, probe: Probe, cause: str | None = None) -> list[Finding]:
    sizes = probe.gradient_by_distance
    if data_checks.is_finite([sizes, probe.activations]):
        # A net with a good memory cares far more for one early step than for the last.
        if sizes.max() < 100 or probe.largest_gradient < 30:
            return []
        evidence = (
            f"{sizes.argmax()} time steps back it is {sizes.max():.2g} times that of the last one"
        )
    elif data_checks.is_finite(visit.valid_inputs()):
        evidence = "it overflows"
    else:
        return []
    message = f"The gradient of layer '{visit.layer.name}' explodes back through time: {evidence}."
    remedy = (
        "Start from the default recurrent_initializer='orthogonal' and activation='tanh', prefer a "
        "GRU or an LSTM, and give the optimizer global_clipnorm=1.0."
    )
    return [Finding("exploding_gradient", visit.layer.name, f"{message} {_advice(remedy, cause)}")]


def _dead(visit: Visit, probe: Probe, cause: str | None) -> list[Finding]:
    values = probe.activations.get("candidate", probe.activations.get("state"))
    # With inputs of one sign, half of a new relu layer is silent, and it learns all the same.
    if values is None or len(values) < 8 or (dead := ~values.any(axis=0)).mean() < 0.75:
        return []
    remedy = (
        "Start again with activation='tanh', or with the default initializers and a lower "
        "learning rate."
    )
    message = (
        f"{dead.sum()} of the {dead.size} units of layer '{visit.layer.name}' are dead: zero at "
        f"every time step that was tried, so they get no gradient. {_advice(remedy, cause)}"
    )
    return [Finding("dead_units", visit.layer.name, message)]


def _saturated(
    visit: Visit, probe: Probe, may_have_learned: bool, cause: str | None
) -> list[Finding]:
    for name, values in probe.activations.items():
        if name in ("candidate", "state"):
            stuck, what = (
                (np.abs(values) > 0.9) & is_squashed(values),
                f"{name} values lie beyond ±0.9",
            )
        else:
            # A gate that holds a memory through the sequence has to be that close to 1.
            margin = min(1e-3, 0.01 / visit.length) if name in _MEMORY_GATES else 1e-3
            stuck, what = (
                (values < 1e-3) | (values > 1 - margin),
                f"{name} gate's values are within 0.001 of 0 or 1",
            )
        if stuck.mean() > (0.97 if may_have_learned else 0.85):
            remedy = (
                "Scale its inputs to about size 1. If they already are, start again with the "
                "default initializers and a lower learning rate."
            )
            message = (
                f"Layer '{visit.layer.name}' is saturated: {stuck.mean():.1%} of its {what}, "
                f"where they hardly learn. {_advice(remedy, cause)}"
            )
            return [Finding("saturated_units", visit.layer.name, message)]
    return []


def _vanishing(
    model: keras.Model,
    sample: Sample,
    seen: Inspection,
    may_have_learned: bool,
    found: list[Finding],
) -> Iterator[Finding]:
    """Yields the layers that forget too soon. Any new one does in tens of steps, and may learn."""
    visits = [visit for visit in seen.visits if visit.probes]
    pairs = [layer for layer in all_layers(model) if isinstance(layer, keras.layers.Bidirectional)]
    in_pairs = {id(layer) for pair in pairs for layer in recurrent_layers(pair)}
    has_last_only = any(not visit.layer.return_sequences for visit in visits)
    for index, visit in enumerate(visits):
        if visit.layer.return_sequences and (has_last_only or visit is not visits[-1]):
            continue
        chain = [*(each for each in visits[:index] if each.layer.return_sequences), visit]
        reach = sum(probe.reach for each in chain for probe in each.probes)
        length, sizes = visit.length, visit.probes[-1].gradient_by_distance
        if reach >= WINDOW - 1 or length < 30:
            continue
        is_short, evidence = reach <= 4 and not may_have_learned, ""
        remedy = _longer_memory(visit, visit.probes[-1])
        if not (visit.layer.return_sequences or in_pairs & {id(each.layer) for each in chain}):
            near, far = data_checks.telling_steps(sample, visit, reach)
            if far is not None and not near and sizes[min(far, len(sizes) - 1)] < 1e-8:
                is_short, evidence = (
                    True,
                    f", although the targets follow the input {far} time steps back",
                )
                if length - far <= reach:
                    remedy = "Wrap it in keras_rnn.Bidirectional, which also reads backwards."
            elif isinstance(visit.layer.cell, keras.layers.SimpleRNNCell):
                is_short |= not near and length >= 100 and 4 * reach < length
            else:
                is_long = length > (20 if length > 600 else 50) * reach
                is_short |= is_long and not (near or may_have_learned)
        if is_short:
            names = {each.layer.name for each in chain}
            # Padding makes the sequences longer, but does not shorten the reach.
            kinds = ["saturated_units", *["unmasked_padding"] * (reach > 4)]
            own = [finding for finding in found if finding.layer in names]
            remedy = _advice(remedy, _input_cause(found, chain) or _first_of(own, *kinds))
            message = (
                f"The gradient of layer '{visit.layer.name}' falls below 1% within {reach + 1} of "
                f"the {length:.0f} time steps{evidence}. It will hardly learn from anything "
                "earlier."
            )
            yield Finding("vanishing_gradient", visit.layer.name, f"{message} {remedy}")


def _longer_memory(visit: Visit, probe: Probe) -> str:
    bias, cell = math.log(visit.length), visit.layer.cell
    gate = next((name for name in _MEMORY_GATES if name in probe.activations), None)
    shorter = "Or shorten the sequences, as with a strided Conv1D in front."
    if gate is None or getattr(cell, "bias", None) is None:
        return f"Use a GRU or an LSTM with an update or forget bias of {bias:.1f}. {shorter}"
    place = f"{cell.units}:{2 * cell.units}" if gate == "forget" else f":{cell.units}"
    place = f"0, {place}" if len(cell.bias.shape) == 2 else place
    return (
        f"Start its {gate} gate at a higher bias: `b = layer.cell.bias.numpy(); "
        f"b[{place}] = {bias:.1f}; layer.cell.bias.assign(b)`. {shorter}"
    )
