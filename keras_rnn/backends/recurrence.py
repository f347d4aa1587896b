"""Defines what every path is given. B is the batch size, T steps, F features, H units, G gates."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from keras import backend, ops

Tensor: TypeAlias = Any  # of whichever backend Keras runs on
States: TypeAlias = list[Tensor]  # each (B, H); the first is h, which is also the output
Equations: TypeAlias = Callable[["Cell", Tensor, States], States]


_EQUATIONS: dict[str, Equations] = {}


def equations(kind: str) -> Callable[[Equations], Equations]:
    """Registers `(cell, input product, states) -> states` under the kernel's name for a cell."""

    def register(function: Equations) -> Equations:
        _EQUATIONS[kind] = function
        return function

    return register


@dataclass(frozen=True)
class Form:
    """A form holds all that the choice of a path needs to know of a cell."""

    kind: str
    activation: Callable[[Tensor], Tensor]
    gate_activation: Callable[[Tensor], Tensor]
    has_gate_dropout: bool = False  # each gate sees other dropped inputs or states


@dataclass(frozen=True)
class Options:
    return_sequences: bool = True
    go_backwards: bool = False
    zero_output_for_mask: bool = False
    unroll: bool = False
    training: bool = False
    use_cudnn: bool | str | None = None  # None for a layer that has no such argument
    compute_dtype: str | None = None  # which only cuDNN works in


@dataclass(frozen=True)
class Cell:
    """This holds a built-in cell's tensors for one call, all float32 or all float64."""

    form: Form
    kernel: Tensor  # (F, G * H)
    recurrent_kernel: Tensor  # (H, G * H)
    bias: Tensor | None = None  # (G * H,), or (2, G * H): input side, then recurrent side
    input_dropout: Tensor | None = None  # (1 or G, B, F)
    recurrent_dropout: Tensor | None = None  # (1 or G, B, H)
    _bias_rows: list[Tensor] = field(default_factory=list, init=False)

    @property
    def tensors(self) -> list[Tensor | None]:
        dropout = self.input_dropout, self.recurrent_dropout
        return [self.kernel, self.recurrent_kernel, self.bias, *dropout]

    @property
    def _biases(self) -> list[Tensor | None]:
        """Returns the input side's bias and the recurrent side's, which it splits only once."""
        if self.bias is None or len(self.bias.shape) == 1:
            return [self.bias, None]
        if not self._bias_rows:  # torch.compile cannot trace a cached_property
            self._bias_rows.extend((self.bias[0], self.bias[1]))
        return self._bias_rows

    def step(self, a: Tensor, states: States) -> States:
        """Returns the next states, from a step's input product `a` (B, G * H)."""
        return _EQUATIONS[self.form.kind](self, a, states)

    def input_product(self, x: Tensor) -> Tensor:
        """Maps (..., B, F) to (..., B, G * H), and adds the bias."""
        a = _dropped_product(x, self.kernel, self.input_dropout)
        bias, _ = self._biases
        return a if bias is None else a + bias

    def recurrent_product(self, h: Tensor, gates: slice | None = None) -> Tensor:
        """Maps (B, H) to (B, G * H), or to the columns of `gates`, and adds any second bias."""
        kernel, dropout = self.recurrent_kernel, self.recurrent_dropout
        _, bias = self._biases
        if gates is not None:
            columns = slice(gates.start * kernel.shape[0], gates.stop * kernel.shape[0])
            kernel = kernel[:, columns]
            bias = None if bias is None else bias[columns]
            dropout = dropout if dropout is None or dropout.shape[0] == 1 else dropout[gates]
        b = _dropped_product(h, kernel, dropout)
        return b if bias is None else b + bias


@dataclass(frozen=True)
class CustomCell:
    """This stands for any cell. Its inputs, outputs and states may be nested, and of any rank."""

    call: Callable[[Any, Any, Any], tuple[Any, Any]]  # (inputs, states, constants) -> both results
    owners: Callable[[], list[Any]] = list  # the objects whose attributes a call might change
    is_unrolled: bool = False
    takes_any_batch: bool = False  # the tensors are samples, whose number of rows is made up
    constants: Any = None
    holder: Any = None  # Its compilations are kept in this object.
    flags: Hashable = None  # This has whatever else decides what `call` does.
    is_ours: bool = False  # We wrote its step, so our tests stand for the check of its program.


def _dropped_product(operand: Tensor, kernel: Tensor, dropout: Tensor | None) -> Tensor:
    if dropout is None:
        return restore_dtype(operand, kernel) @ kernel
    blocks = ops.split(kernel, dropout.shape[0], axis=1)
    products = [
        _dropped_product(operand * dropout[i], block, None) for i, block in enumerate(blocks)
    ]
    return ops.concatenate(products, axis=-1)


def as_dtype(value: Tensor, dtype: str) -> Tensor:
    """Eagerly, a cast that changes nothing takes as long as a small step."""
    is_variable = hasattr(value, "assign")  # which the cast reads
    if is_variable or backend.standardize_dtype(value.dtype) != dtype:
        return ops.cast(value, dtype)
    return value


def restore_dtype(value: Tensor, like: Tensor) -> Tensor:
    """On JAX and PyTorch, Keras's operations round float64 to float32 unless x64_mode is set."""
    return value if value.dtype == like.dtype else ops.cast(value, like.dtype)


def known_sizes(shape: Iterable[Any]) -> tuple[int | None, ...]:
    """Returns a shape with None for each size that JAX or PyTorch traces as a symbol."""
    return tuple(size if isinstance(size, int) else None for size in shape)


def split_gates(a: Tensor, count: int) -> list[Tensor]:
    """PyTorch runs this eagerly at every step, where `ops.split` costs more than the split."""
    return a.chunk(count, -1) if hasattr(a, "chunk") else ops.split(a, count, axis=-1)


def select(mask: Tensor, values: Tensor, others: Tensor) -> Tensor:
    """Works as `ops.where` does, with a mask for the leading axes."""
    for _ in range(len(values.shape) - len(mask.shape)):
        mask = ops.expand_dims(mask, -1)
    return ops.where(mask, values, others)


def zero_masked(values: Tensor, mask: Tensor) -> Tensor:
    """Selects instead of multiplying, so that a masked NaN reaches no value and no gradient."""
    return select(mask, values, ops.zeros((), values.dtype))
