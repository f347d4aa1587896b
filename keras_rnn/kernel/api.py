"""Calls the C API on numpy arrays. csrc/keras_rnn.h gives the shape and meaning of each."""

import ctypes
import functools
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keras_rnn.kernel import library
from keras_rnn.kernel.program import Program, Timing

_SMALLEST_REUSED = 32 << 10  # bytes; as in csrc/buffer.cc
_OUT_OF_MEMORY = 2
_MOST_PROGRAMS = 256  # The kernel keeps so many loaded.


@dataclass(frozen=True)
class Problem:
    """A problem is a cell and a sequence. All numbers take the dtype of x, float32 or float64."""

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
    instruction_set: str | None = None  # the one that `library` chooses
    threads: int = 0  # all that the process may use


class Results(NamedTuple):
    outputs: np.ndarray | None
    final_states: list[np.ndarray]
    saved: np.ndarray | None


class Gradients(NamedTuple):
    x: np.ndarray | None
    initial_states: list[np.ndarray]
    kernel: np.ndarray | None
    recurrent_kernel: np.ndarray | None
    bias: np.ndarray | None


class ProgramResults(NamedTuple):
    outputs: list[np.ndarray]
    final_states: list[np.ndarray]
    gradients: list[np.ndarray]
    saved: np.ndarray | None


def forward(problem: Problem, *, return_sequences: bool = True, save: bool = False) -> Results:
    """`save` keeps what `backward` needs, which includes the outputs."""
    packed, sizes, dtype = _pack(problem), _Sizes(), problem.x.dtype
    _call("keras_rnn_measure", packed, sizes)
    results = Results(
        _empty((sizes.batch, sizes.steps, sizes.units), dtype)
        if return_sequences or save
        else None,
        [_empty((sizes.batch, sizes.units), dtype) for _ in problem.initial_states],
        _allocate(sizes.saved_bytes) if save else None,
    )
    arrays = _array(results.outputs), _arrays(results.final_states), _array(results.saved)
    _call("keras_rnn_forward", packed, _Results(*arrays))
    return results


def backward(
    problem: Problem,
    results: Results,
    d_outputs: np.ndarray | None,
    d_final_states: Sequence[np.ndarray],
    *,
    input_gradient: bool = True,
    weight_gradients: bool = True,
) -> Gradients:
    packed, dtype = _pack(problem), problem.x.dtype
    if len(d_final_states) != len(problem.initial_states):
        raise ValueError("`d_final_states` must hold one array for each state.")
    weights = problem.kernel, problem.recurrent_kernel, problem.bias
    gradients = Gradients(
        _empty(problem.x.shape, dtype) if input_gradient else None,
        [_empty(state.shape, dtype) for state in problem.initial_states],
        *(_empty(w.shape, dtype) if weight_gradients and w is not None else None for w in weights),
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


def run_program(
    program: Program,
    inputs: Sequence[np.ndarray],
    parameters: Sequence[np.ndarray] = (),
    states: Sequence[np.ndarray] = (),
    *,
    code: bytes | None = None,
    saved: np.ndarray | None = None,
    mask: np.ndarray | None = None,
    go_backwards: bool = False,
    zero_output_for_mask: bool = False,
    only_last_output: bool = False,
    threads: int = 1,
    instruction_set: str | None = None,
) -> ProgramResults:
    """Runs a step program in the dtype of the first input, which is (B, T, ...).

    A backward program takes what its forward program `saved`, and gradients in place of `states`.
    `code` is the encoded program, if the caller has kept that.
    """
    dtype, (batch, steps) = inputs[0].dtype, inputs[0].shape[:2]
    if saved is None:
        count = program.saved_width * dtype.itemsize
        saved = _allocate(batch * steps * count).reshape(batch, steps, count) if count else None
    leading = {Timing.INPUT: (batch, steps), Timing.ROW: (batch,)}
    leading[Timing.OUTPUT] = leading[Timing.ROW if only_last_output else Timing.INPUT]
    results = ProgramResults(
        [_empty((*leading[timing], width), dtype) for timing, width in program.outputs],
        [_empty(h.shape, dtype) for h in states],
        [
            _empty(x.shape, dtype)
            for x, declared in zip(parameters, program.parameters, strict=True)
            if declared.has_gradient
        ],
        saved,
    )
    name = (instruction_set or library.instruction_set()).encode()
    flags = go_backwards, zero_output_for_mask, threads, only_last_output
    lists = [_List(_arrays(x, dtype), len(x)) for x in (parameters, inputs, states, *results[:3])]
    run = _Pass(
        name, dtype.itemsize, *flags, batch, steps, _array(mask, bool), *lists, _array(saved)
    )
    functions = library.unchecked().functions
    handle = _loaded(functions, code or program.encode())
    _check(functions.keras_rnn_program_run(handle, ctypes.byref(run)))
    return results


@functools.lru_cache(_MOST_PROGRAMS)
def _loaded(functions: Any, code: bytes) -> ctypes.c_void_p:
    """Returns the kernel's handle of a program, which lasts while anything refers to it."""
    handle = ctypes.c_void_p()
    _check(
        functions.keras_rnn_program_create(code, ctypes.c_size_t(len(code)), ctypes.byref(handle))
    )
    address = ctypes.c_void_p(handle.value)
    weakref.finalize(handle, functions.keras_rnn_program_destroy, address).atexit = False
    return handle


@functools.cache
def saved_width(
    cell: str, instruction_set: str, dtype: str, states: int, units: int, columns: int
) -> int:
    """Returns the bytes that `forward` saves for each row and step, given the kernel's columns."""
    shapes = (1, 1, 1), (1, units), (1, columns), (units, columns)
    x, state, *kernels = (np.empty(shape, dtype) for shape in shapes)
    problem = Problem(
        cell, x, [state] * states, kernels[0], kernels[1], instruction_set=instruction_set
    )
    _call("keras_rnn_measure", _pack(problem), sizes := _Sizes())
    return sizes.saved_bytes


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


class _List(ctypes.Structure):
    _fields_ = ("items", _States), ("count", ctypes.c_int64)


class _Pass(ctypes.Structure):
    _fields_ = (
        ("instruction_set", ctypes.c_char_p),
        *_fields(ctypes.c_int32, "number_bytes go_backwards zero_output_for_mask threads"),
        ("only_last_output", ctypes.c_int32),
        *_fields(ctypes.c_int64, "batch steps"),
        ("mask", _Array),
        *_fields(_List, "parameters inputs initial_states outputs final_states gradients"),
        ("saved", _Array),
    )


def _pack(problem: Problem) -> _Problem:
    dtype = problem.x.dtype
    if dtype not in (np.float32, np.float64):
        raise ValueError(f"`x` must be float32 or float64. Received: {dtype}")
    instruction_set = problem.instruction_set or library.instruction_set()
    names = problem.cell, problem.activation, problem.gate_activation, instruction_set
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
    values = np.asarray(values, dtype, "C")
    values = values if values.flags.aligned else values.copy()
    # A structure keeps a ctypes array alive, and that keeps the numpy array, which may be a copy.
    memory: Any = (ctypes.c_char * values.nbytes).from_address(values.ctypes.data)
    memory.owner = values
    return _Array(memory, (ctypes.c_int64 * values.ndim)(*values.shape), values.ndim)


def _arrays(states: Sequence[np.ndarray], dtype: Any = None) -> Any:
    return (_Array * len(states))(*(_array(state, dtype) for state in states))


def _empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    count = math.prod(shape) * dtype.itemsize
    if count < _SMALLEST_REUSED:
        return np.empty(shape, dtype)
    return _allocate(count).view(dtype).reshape(shape)


def _allocate(count: int) -> np.ndarray:
    """Returns aligned bytes that the kernel reuses, where numpy would fault in fresh pages."""
    functions, data = library.unchecked().functions, ctypes.c_void_p()
    handle = functions.keras_rnn_allocate(ctypes.c_size_t(count), ctypes.byref(data))
    if not (handle and data.value):
        raise MemoryError("keras_rnn ran out of memory. Use fewer rows or steps per batch.")
    memory: Any = (ctypes.c_uint8 * count).from_address(data.value)
    weakref.finalize(memory, functions.keras_rnn_release, ctypes.c_void_p(handle)).atexit = False
    return np.frombuffer(memory, np.uint8)


def _call(name: str, *structures: ctypes.Structure) -> None:
    _check(getattr(library.unchecked().functions, name)(*map(ctypes.byref, structures)))


def _check(status: int) -> None:
    if status:
        error = MemoryError if status == _OUT_OF_MEMORY else ValueError
        raise error(library.unchecked().functions.keras_rnn_error().decode(errors="replace"))
