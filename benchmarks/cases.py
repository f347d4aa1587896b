"""What is measured, and the arrays that every contender is given."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

Shape = tuple[int, int, int, int]  # batch, steps, features, units

SEVEN_SHAPES: list[Shape] = [
    (1, 1000, 32, 64),
    (10, 100, 4, 7),
    (32, 16, 27, 50),
    (32, 100, 64, 128),
    (8, 1000, 16, 32),
    (64, 100, 128, 256),
    (64, 50, 512, 512),
]
OTHER_SHAPES: list[Shape] = [
    (7, 61, 13, 101),
    (32, 200, 1, 50),
    (1, 200, 40, 400),
    (256, 10, 20, 48),
    (4, 100, 100, 300),
    (1, 1, 128, 256),
]


@dataclass(frozen=True)
class Case:
    """Forward gives the outputs; training gives the weight gradients for a fixed upstream one."""

    shape: Shape
    training: bool
    # Or LSTM, SimpleRNN; "RNN" and "stack": one and two GRU cells in an RNN; or a custom cell.
    layer: str = "GRU"
    dtype: str = "float32"
    arguments: dict[str, Any] = field(default_factory=dict)
    mask: str | None = None
    initial_state: bool = False
    label: str = ""
    threads: int = 0  # for the C API and PyTorch; 0 is all
    # The rest is for Keras's layers and ours alone.
    bidirectional: bool = False
    complete: bool = False  # training gives the outputs and states too, and every input's gradient
    on_gpu: bool = False

    def __str__(self) -> str:
        return self.label or ", ".join(map(str, self.shape))

    def normal(self, *shape: int) -> np.ndarray:
        """The same numbers for the same shape, in every process."""
        dtype = "float64" if self.dtype == "float64" else "float32"
        return np.random.default_rng(shape).standard_normal(shape, dtype)

    def x(self) -> np.ndarray:
        return self.normal(*self.shape[:3])

    def weight(self, *shape: int) -> np.ndarray:
        return self.normal(*shape) * 0.5 / max(shape[0], 16) ** 0.5

    def weights(self) -> list[np.ndarray]:
        """Of a GRU or an LSTM, in Keras's layout."""
        features, units = self.shape[2:]
        bias = (4 * units,) if self.layer == "LSTM" else (2, 3 * units)
        return [self.weight(features, bias[-1]), self.weight(units, bias[-1]), self.weight(*bias)]

    def mask_array(self) -> np.ndarray | None:
        batch, steps = self.shape[:2]
        random = np.random.default_rng(0)
        right = np.arange(steps) < random.integers(steps // 2, steps + 1, (batch, 1))
        return {
            None: None,
            "right padding": right,
            "left padding": right[:, ::-1].copy(),
            "holes": random.random((batch, steps)) < 0.9,
            "empty rows": right & (np.arange(batch)[:, None] % 8 > 0),
        }[self.mask]


def option_cases() -> list[Case]:
    def case(label: str, **fields: Any) -> Case:
        return Case((32, 100, 64, 128), training=True, label=label, **fields)

    def argument(name: str, value: Any, **fields: Any) -> Case:
        return case(f"{name}={value}", arguments={name: value}, **fields)

    return [
        case("defaults"),
        case("RNN(GRUCell)", layer="RNN"),
        case("RNN of two GRUCells", layer="stack"),
        *(case(m, mask=m) for m in ("right padding", "left padding", "holes", "empty rows")),
        argument("zero_output_for_mask", True, mask="holes"),
        argument("go_backwards", True),
        argument("return_sequences", False),
        argument("return_state", True),
        argument("stateful", True),
        case("initial_state", initial_state=True),
        argument("use_bias", False),
        argument("reset_after", False),
        argument("dropout", 0.2),
        argument("recurrent_dropout", 0.2),
        case("both dropouts", arguments={"dropout": 0.2, "recurrent_dropout": 0.2}),
        *(argument("activation", name) for name in ("relu", "sigmoid", "hard_sigmoid", "linear")),
        argument("recurrent_activation", "hard_sigmoid"),
        *(case(policy, dtype=policy) for policy in ("mixed_float16", "mixed_bfloat16")),
    ]


CELL_SHAPES: list[Shape] = [(32, 100, 64, 128), (8, 500, 16, 32)]
FIVE_CELLS = ["PlainGRU", "LayerNormGRU", "PeepholeProjectedLSTM", "MinGRU", "DecayGRU"]


def cell_cases(names: list[str], shapes: list[Shape], training: bool = True) -> list[Case]:
    return [
        Case(shape, training, layer=name, label=f"{name} at {Case(shape, training)}")
        for shape in shapes
        for name in names
    ]
