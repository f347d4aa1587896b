"""`diagnose` measures a model's recurrent layers, and reports what the figures say is wrong."""

import base64
import html
import importlib.util
import io
import textwrap
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from keras_rnn.backends.internals import UnsupportedRelease
from keras_rnn.batch.arrays import as_tensors, common_rows, probe_batch, refuse_dataset_beside_y
from keras_rnn.batch.carried_state import preserved
from keras_rnn.batch.losses import Losses, compiled_losses
from keras_rnn.batch.refusals import require_tensorflow
from keras_rnn.diagnosis import findings, leaks, loss_checks, probes
from keras_rnn.diagnosis.data_checks import Sample
from keras_rnn.diagnosis.findings import Finding
from keras_rnn.diagnosis.scoring import Score, score
from keras_rnn.layers.explanation import describe_paths
from keras_rnn.layers.walk import recurrent_layers, require_keras_3

_WIDTH = 100
_NOT_CHECKED = (
    "If it still does not learn, try a higher learning rate and more epochs, and check that the "
    "right layers are trainable and that x and y are in the same order."
)


@dataclass(repr=False)
class Report:
    """`keras_rnn.diagnose` returns this. Print it, or let a notebook show it with plots.

    Attributes:
        findings: What is wrong, with causes before their effects. It is empty if nothing was found.
        figures: The measurements, under the names that they have in TensorBoard. With targets and
            a compiled model, `"loss"` and `"gradient_norm"` are among them.

    Example:
        ```python
        import keras
        import numpy as np

        import keras_rnn

        model = keras.Sequential([keras.Input((None, 3)), keras_rnn.GRU(8, name="gru")])
        report = keras_rnn.diagnose(model, np.random.randn(16, 50, 3))
        print(report.figures["gradient_through_time/gru/reach"])  # in time steps
        ```
    """

    findings: list[Finding]
    figures: dict[str, float]
    _probes: list[probes.Probe] = field(default_factory=list)
    _paths: str = ""

    def __repr__(self) -> str:
        lines = [textwrap.fill(self._headline(), _WIDTH)]
        for finding in self.findings:
            lines += ["", f"{finding.kind}:", _wrapped(finding.message)]
        lines += ["", "Figures:", *(_wrapped(line) for line in self._summary())]
        return "\n".join(
            lines
            + (["", "Speed:", *map(_wrapped, self._paths.splitlines())] if self._paths else [])
        )

    def _repr_html_(self) -> str:
        items = (f"<li><b>{f.kind}</b>: {html.escape(f.message)}</li>" for f in self.findings)
        text = html.escape("\n".join([*self._summary(), self._paths]))
        parts = [f"<p><b>{self._headline()}</b></p><ul>{''.join(items)}</ul><pre>{text}</pre>"]
        if importlib.util.find_spec("matplotlib") is None:
            parts.append("<p>For plots, run <code>pip install matplotlib</code>.</p>")
        elif self._probes:
            picture = base64.b64encode(_plotted(self._probes)).decode()
            parts.append(f'<img alt="Gradients and gates" src="data:image/png;base64,{picture}">')
        return "".join(parts)

    def _headline(self) -> str:
        count = len(self.findings)
        return f"{count} finding{'s' * (count > 1)}." if count else f"No findings. {_NOT_CHECKED}"

    def _summary(self) -> list[str]:
        lines = [
            f"{name}: {self.figures[name]:.4g}"
            for name in ("loss", "gradient_norm")
            if name in self.figures
        ]
        for probe in self._probes:
            if np.isnan(probe.gradient_by_distance).any():
                lines.append(f"{probe.name}: the gradient is NaN")
                continue
            parts = [f"the gradient reaches {probe.reach} time steps back"]
            for gate, values in probe.activations.items():
                parts.append(
                    f"{gate} {sum(probes.saturation(gate, values).values()):.0%} saturated"
                )
            prefix = f"spectral_radius/{probe.name}/"
            if radii := [value for tag, value in self.figures.items() if tag.startswith(prefix)]:
                parts.append(f"spectral radius up to {max(radii):.2f}")
            lines.append(f"{probe.name}: {', '.join(parts)}")
        return lines


def diagnose(model: keras.Model, x: Any, y: Any = None) -> Report:
    """Finds out why a recurrent model does not learn, by running it on some of its data.

    It looks for a model or loss that cannot run, NaN, inputs and targets that are not normalized, a
    loss that does not fit the last activation or the targets, targets that the model can read in
    its input, a learning rate that is far too high, padding without a mask, vanishing and exploding
    gradients, saturated and dead units, and layers that miss the fast kernel. It takes Keras's own
    layers and custom cells too, and changes no weight or state. Its rules are rules of thumb: a
    model without findings may still fail to learn.

    Args:
        model: A Keras model, new or trained.
        x: Inputs as for `model.fit`. Of a dataset or generator, one batch is read.
        y: The targets. Pass them if you can: they show whether the model has learned its task, and
            whether time steps that matter get no gradient.

    Returns:
        A report to print, with `.findings` and `.figures`.

    Raises:
        TypeError: If `model` is not a Keras model.
        ValueError: If the model has no recurrent layer, the data is empty, or `x` and `y` differ in
            their number of sequences.
        RuntimeError: If Keras's backend is not TensorFlow.

    Example:
        ```python
        import keras
        import numpy as np

        import keras_rnn

        model = keras.Sequential([keras.Input((None, 3)), keras_rnn.GRU(8)])
        x = 1000 * np.random.rand(16, 50, 3)  # not normalized
        report = keras_rnn.diagnose(model, x)
        print(report)
        assert report.findings[0].kind == "unscaled_input"
        ```
    """
    require_tensorflow("diagnose", "call keras_rnn.explain(model) to check its speed alone")
    require_keras_3(model)
    if y is None:
        x, y = probe_batch(x, model)
    else:
        refuse_dataset_beside_y(x)
        x, y = as_tensors(x), as_tensors(y)
    common_rows((x, y))
    sample = Sample.of(model, x, y)
    try:
        if not model.built:
            model(sample.on_probe_rows(x))
        with preserved(model):
            probes.record(model, sample.on_probe_rows(sample.x), None)
    except UnsupportedRelease:
        raise
    except Exception as error:  # The user's layers may raise anything.
        return Report([findings.cannot_run(model, "The model", error)], {})
    if not recurrent_layers(model):
        raise ValueError(f"'{model.name}' has no recurrent layer to diagnose.")
    with preserved(model):
        report = examine(model, sample, None, compiled_losses(model), with_loss=True)
    paths = describe_paths(model)
    report.findings += findings.slow_layers(paths)
    report._paths = "\n".join(path.line for path in paths)
    return report


def examine(
    model: keras.Model, sample: Sample | None, state: Any, losses: Losses | None, *, with_loss: bool
) -> Report:
    """Probes the model and applies every rule. Without a sample it measures only the weights."""
    figures = {f"spectral_radius/{name}": r for name, r in probes.spectral_radii(model).items()}
    if sample is None:
        return Report([], figures)
    is_scored = with_loss or sample.bad_inputs or sample.bad_targets
    scored = score(model, sample, state, losses) if is_scored else Score({})
    figures |= scored.figures if with_loss else {}
    seen = probes.inspect(model, *sample.on_probe_rows((sample.x, state)))
    with np.errstate(all="ignore"):  # A broken model overflows.
        for probe in seen.probes:
            for gate, values in probe.activations.items():
                for side, share in probes.saturation(gate, values).items():
                    figures[f"saturation/{probe.name}/{gate}{side}"] = float(share)
            tag, sizes = f"gradient_through_time/{probe.name}", probe.gradient_by_distance
            figures[f"{tag}/reach"] = probe.reach
            figures |= {
                f"{tag}/{d}_back": float(sizes[d]) for d in (1, 10, 100, 1000) if d < len(sizes)
            }
        if broken := [*findings.non_finite(model, sample, seen, scored)]:
            return Report(broken, figures, seen.probes)  # Every other figure is then NaN.
        of_task = [
            *loss_checks.find(model, sample, seen, losses),
            *leaks.find(model, sample, state),
        ]
        return Report(findings.find(model, sample, seen, scored, of_task), figures, seen.probes)


def _wrapped(text: str) -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
    )


def _plotted(found: list[probes.Probe]) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.4 * len(found)), layout="constrained")
    for probe, (left, right) in zip(
        found, figure.subplots(len(found), 2, squeeze=False), strict=True
    ):
        left.semilogy(np.clip(probe.gradient_by_distance, 1e-12, 1e12))
        left.set(xlabel="time steps back", ylabel="gradient, relative")
        left.set_title(probe.name, parse_math=False)
        for gate, values in probe.activations.items():
            right.hist(
                np.clip(values[np.isfinite(values)], -1e6, 1e6).astype(float),
                40,
                histtype="step",
                label=gate,
            )
        right.set(xlabel="value", yticks=[])
        right.legend(frameon=False)
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()
