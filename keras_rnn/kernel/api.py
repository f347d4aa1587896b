"""The C API on numpy arrays. csrc/keras_rnn.h gives the shape and meaning of each."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keras_rnn.kernel import library

_ALIGNMENT = 64
_OUT_OF_MEMORY = 2


@dataclass(frozen=True)
class Problem:
    """A cell and a sequence. All numbers are converted to the dtype of x, float32 or float64."""

    cell: str
    x: np.ndarray
    initial_states: Sequence[np.ndarray]
    kernel: np.ndarray
    recurrent_kernel: np.ndarray
    bias: np.ndarray | None = None
    mask: np.ndarray | None = None
    input_dropout: np.ndarray | None = None
    recurrent_dropout: np.ndarray | None = None
    activation: str = "tanh"
    gate_activation: str = "sigmoid"
    go_backwards: bool = False
    zero_output_for_mask: bool = False
    threads: int = 0  # all that the process may use


class Results(NamedTuple):
    outputs: np.ndarray
    final_states: list[np.ndarray]
    saved: np.ndarray | None


class Gradients(NamedTuple):
    x: np.ndarray
    initial_states: list[np.ndarray]
    kernel: np.ndarray
    recurrent_kernel: np.ndarray
    bias: np.ndarray | None


def forward(problem: Problem, *, save: bool = False) -> Results:
    """`save` keeps what `backward` needs."""
    packed, sizes, dtype = _pack(problem), _Sizes(), problem.x.dtype
    _call("keras_rnn_measure", packed, sizes)
    results = Results(
        np.empty((sizes.batch, sizes.steps, sizes.units), dtype),
        [np.empty((sizes.batch, sizes.units), dtype) for _ in problem.initial_states],
        _aligned_bytes(sizes.saved_bytes) if save else None,
    )
    arrays = _array(results.outputs), _arrays(results.final_states), _array(results.saved)
    _call("keras_rnn_forward", packed, _Results(*arrays))
    return results


def backward(
    problem: Problem,
    results: Results,
    d_outputs: np.ndarray | None,
    d_final_states: Sequence[np.ndarray],
) -> Gradients:
    packed, dtype = _pack(problem), problem.x.dtype
    if len(d_final_states) != len(problem.initial_states):
        raise ValueError("`d_final_states` must hold one array for each state.")
    gradients = Gradients(
        np.empty(problem.x.shape, dtype),
        [np.empty(state.shape, dtype) for state in problem.initial_states],
        np.empty(problem.kernel.shape, dtype),
        np.empty(problem.recurrent_kernel.shape, dtype),
        None if problem.bias is None else np.empty(problem.bias.shape, dtype),
    )
    arrays = _Gradients(
        _array(results.outputs, dtype),
        _array(results.saved),
        _array(d_outputs, dtype),
        _arrays(d_final_states, dtype),
        _array(gradients.x),
        _arrays(gradients.initial_states),
        *map(_array, (gradients.kernel, gradients.recurrent_kernel, gradients.bias)),
    )
    _call("keras_rnn_backward", packed, arrays)
    return gradients


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Array(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.POINTER(ctypes.c_char)),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("rank", ctypes.c_int64),
    )


_States = ctypes.POINTER(_Array)


class _Problem(ctypes.Structure):
    _fields_ = (
        *_fields(ctypes.c_char_p, "cell activation gate_activation instruction_set"),
        *_fields(ctypes.c_int32, "number_bytes go_backwards zero_output_for_mask threads"),
        ("x", _Array),
        ("state_count", ctypes.c_int64),
        ("initial_states", _States),
        *_fields(_Array, "kernel recurrent_kernel bias mask input_dropout recurrent_dropout"),
    )


class _Sizes(ctypes.Structure):
    _fields_ = _fields(ctypes.c_int64, "batch steps features units saved_bytes")


class _Results(ctypes.Structure):
    _fields_ = ("outputs", _Array), ("final_states", _States), ("saved", _Array)


class _Gradients(ctypes.Structure):
    _fields_ = (
        *_fields(_Array, "outputs saved d_outputs"),
        ("d_final_states", _States),
        ("d_x", _Array),
        ("d_initial_states", _States),
        *_fields(_Array, "d_kernel d_recurrent_kernel d_bias"),
    )


def _pack(problem: Problem) -> _Problem:
    if failure := library.load().failure:
        raise RuntimeError(f"keras_rnn has no kernel, because {failure}. Install it again.")
    dtype = problem.x.dtype
    if dtype not in (np.float32, np.float64):
        raise ValueError(f"`x` must be float32 or float64. Received: {dtype}")
    names = problem.cell, problem.activation, problem.gate_activation, library.instruction_set()
    return _Problem(
        *(name.encode() for name in names),
        dtype.itemsize,
        problem.go_backwards,
        problem.zero_output_for_mask,
        library.threads(problem.threads),
        _array(problem.x),
        len(problem.initial_states),
        _arrays(problem.initial_states, dtype),
        _array(problem.kernel, dtype),
        _array(problem.recurrent_kernel, dtype),
        _array(problem.bias, dtype),
        _array(problem.mask, bool),
        _array(problem.input_dropout, dtype),
        _array(problem.recurrent_dropout, dtype),
    )


def _array(values: np.ndarray | None, dtype: Any = None) -> _Array:
    if values is None:
        return _Array()
    values = np.require(values, dtype, ("C_CONTIGUOUS", "ALIGNED"))
    # A structure keeps a ctypes array alive, and that keeps the numpy array, which may be a copy.
    memory: Any = (ctypes.c_char * values.nbytes).from_address(values.ctypes.data)
    memory.owner = values
    return _Array(memory, (ctypes.c_int64 * values.ndim)(*values.shape), values.ndim)


def _arrays(states: Sequence[np.ndarray], dtype: Any = None) -> Any:
    return (_Array * len(states))(*(_array(state, dtype) for state in states))


def _aligned_bytes(count: int) -> np.ndarray:
    spacious = np.empty(count + _ALIGNMENT, np.uint8)
    return spacious[-spacious.ctypes.data % _ALIGNMENT :][:count]


def _call(name: str, *structures: ctypes.Structure) -> None:
    functions = library.load().functions
    if status := getattr(functions, name)(*map(ctypes.byref, structures)):
        error = MemoryError if status == _OUT_OF_MEMORY else ValueError
        raise error(functions.keras_rnn_error().decode(errors="replace"))
