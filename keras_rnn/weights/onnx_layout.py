"""ONNX's names for the operators, the gates and the activations."""

OPERATORS = {"rnn": "RNN", "gru": "GRU", "lstm": "LSTM"}
ONNX_ORDER = {"rnn": "h", "gru": "zrn", "lstm": "iofg"}

# The name, followed by alpha and beta where the function takes them.
ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    "tanh": ("Tanh", ()),
    "sigmoid": ("Sigmoid", ()),
    "relu": ("Relu", ()),
    "softplus": ("Softplus", ()),
    "softsign": ("Softsign", ()),
    "elu": ("Elu", (1.0,)),
    "linear": ("Affine", (1.0, 0.0)),
    "keras2_hard_sigmoid": ("HardSigmoid", (0.2, 0.5)),  # ONNX's defaults, so it comes first
    "hard_sigmoid": ("HardSigmoid", (1 / 6, 0.5)),
}
