"""A cell in a file of any Keras: its arrays, and its config if the file has one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras_rnn.weights.catalog import extra_weights
from keras_rnn.weights.core import Array, Canonical, cell_of
from keras_rnn.weights.keras_formats import configs, hdf5
from keras_rnn.weights.keras_formats.configs import Entry, Version
from keras_rnn.weights.keras_formats.layout import from_cudnn_layer_arrays, from_keras_arrays


class SavedCell(NamedTuple):
    shapes: list[tuple[int, ...]]  # a stock cell has kernel, recurrent_kernel and perhaps bias
    read: Callable[[], list[Array]]
    extras: Sequence[str] = ()  # the paths of other weights inside the cell
    entry: Entry | None = None

    @classmethod
    def of(cls, datasets: list[hdf5.Dataset], extras: Sequence[str] = ()) -> "SavedCell":
        return cls([d.shape for d in datasets], lambda: [hdf5.read(d) for d in datasets], extras)

    @property
    def kind(self) -> str | None:
        """By the shapes alone; None if no stock cell has them."""
        if len(self.shapes) not in (2, 3) or len(self.shapes[0]) != 2:
            return None
        (_, columns), recurrent_kernel, *bias = self.shapes
        kind = cell_of(recurrent_kernel[::-1])
        if kind is None or recurrent_kernel[1] != columns:
            return None
        double_biases: dict[str, list[tuple[int, ...]]] = {
            "rnn": [],
            "lstm": [(2 * columns,)],
            "gru": [(2 * columns,), (2, columns)],
        }
        return kind if not bias or bias[0] in [(columns,), *double_biases[kind]] else None

    @property
    def is_cudnn(self) -> bool:
        """Only the length of the bias gives a CuDNNGRU or CuDNNLSTM away."""
        return self.shapes[2:] == [(2 * self.shapes[0][1],)]

    @property
    def is_custom(self) -> bool:
        return self.entry is not None and configs.cell_kind(self.entry) is None

    @property
    def reset_after(self) -> bool | None:
        if self.kind != "gru":
            return None
        if len(self.shapes) == 3:
            return self.shapes[2] != self.shapes[0][1:]
        if self.entry is None:
            return None
        # A stock config without the key is from before the choice existed.
        return self.entry["config"].get("reset_after", None if self.is_custom else False)

    def checked_kind(self) -> str:
        what = configs.class_name(self.entry) if self.entry else "layer"
        if self.extras:
            raise extra_weights(what, self.extras)
        if not self.kind:
            raise ValueError(
                f"A {what} with weights of the shapes {self.shapes} is no plain GRU, LSTM or "
                "simple RNN. Peepholes, normalization, projections and convolutions are not read."
            )
        if self.entry:
            found = {"units": self.shapes[1][0], "use_bias": len(self.shapes) == 3}
            differs = any(self.entry["config"].get(key, found[key]) != found[key] for key in found)
            if differs or configs.cell_kind(self.entry) not in (None, self.kind):
                raise ValueError(f"The layer's weights, {self.shapes}, do not match its config.")
        return self.kind

    def arrays(self) -> Canonical:
        kind = self.checked_kind()
        return (from_cudnn_layer_arrays if self.is_cudnn else from_keras_arrays)(kind, self.read())

    def equations(self, version: Version) -> tuple[dict[str, Any], dict[str, Any]]:
        """What the file tells, and the defaults of its Keras for the rest."""
        if self.is_cudnn:
            return {}, {}
        told: dict[str, Any] = {"reset_after": self.reset_after}
        for name, function in configs.activations(self.entry).items():
            told[name] = version.activation(function)
        defaults: dict[str, Any] = {"activation": "tanh"}
        if self.kind != "rnn":
            defaults["recurrent_activation"] = version.default_gate(self.reset_after)
        if self.kind == "gru":
            defaults["reset_after"] = version.has_tensorflow_2_defaults
        if self.is_custom:
            defaults["cell"] = self.kind  # it may compute anything with such weights
        known = {name: told[name] for name in defaults if told.get(name) is not None}
        return known, {name: value for name, value in defaults.items() if name not in known}
