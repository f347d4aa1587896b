"""Encodes a step program for the kernel. csrc/program/program.h says what each part means."""

import math
import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

VERSION = 1
PLACE_UNIT = 16
MAX_LINE = 1 << 24
LONGEST_LINE = 1 << 26
MOST_BOX_AXES = 4
MATRIX, MATRIX_PER_STEP = -1, -2

# In the order of the kernel's opcodes.
ELEMENTWISE = (
    *("negate", "abs", "sign", "floor", "round", "sqrt", "exp", "expm1", "log", "log1p", "tanh"),
    *("sigmoid", "softplus", "erf", "erfc", "sin", "cos"),
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "less", "less_equal", "equal"),
    *("power", "atan2", "modulo", "tanh_gradient", "sigmoid_gradient"),
    *("tanh_of_sum", "sigmoid_of_sum", "multiply_add", "multiply_subtract", "select"),
)
OPERATIONS = (
    *ELEMENTWISE,
    *("spread", "sum", "max", "cumsum", "reverse_cumsum", "argsort"),
    *("product", "transposed_product", "sliding_product", "lookup"),
    *("product_gradient", "lookup_gradient", "copy", "copy_runs", "pick", "put", "accumulate"),
    *("load", "store"),
    *("broadcast", "multiply_sum", "matrix_product"),
    # No frozen model has the rest.
    *("store_outer", "gather", "scatter", "place"),
    *("convolution", "transposed_convolution", "convolution_gradient"),
)
# These may compute only as many numbers as they are wide, where the others fill whole vectors.
NUMBER_BY_NUMBER = "erf", "erfc", "sin", "cos", "power", "atan2", "modulo"


class Area(IntEnum):
    ABSENT = -1
    SHARED = 0
    SAVED = 1
    CHUNK = 2
    STEP = 3
    TOTALS = 4


class Phase(IntEnum):
    BEFORE_LOOP = 0
    IN_LOOP = 1
    AFTER_LOOP = 2


class Timing(IntEnum):
    INPUT = 0
    ROW = 1
    OUTPUT = 2


class Operand(NamedTuple):
    area: Area = Area.ABSENT
    offset: int = 0
    is_scalar: bool = False


class Box(NamedTuple):
    """A box is evenly spaced runs among `extent` numbers."""

    first: int
    extent: int
    run: int
    axes: tuple[tuple[int, int], ...]  # count, stride

    def words(self) -> tuple[int, ...]:
        return *self[:3], len(self.axes), *(word for axis in self.axes for word in axis)


class Slide(NamedTuple):
    """A slide takes a window to so many places on an axis. All outside its size counts as zero."""

    size: int
    places: int
    taps: int = 1
    dilation: int = 1
    stride: int = 1
    before: int = 0

    @property
    def reach(self) -> int:
        """Returns the length of the padded axis that the windows cover."""
        return (self.places - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def tap(self, number: int) -> slice:
        """Returns the places in the padded axis that this tap visits."""
        first = number * self.dilation
        return slice(first, first + (self.places - 1) * self.stride + 1, self.stride)


class Convolution(NamedTuple):
    """It reads some channels of a kernel, which is a matrix (taps * channels, filters)."""

    parameter: int
    first_channel: int
    channels: int  # of one group
    most_points: int  # of Winograd's tiles
    images: int
    groups: int
    slides: tuple[Slide, ...]

    @property
    def places(self) -> int:
        return self.images * math.prod(each.places for each in self.slides)

    @property
    def depth(self) -> int:
        return self.channels * math.prod(each.taps for each in self.slides)

    def words(self) -> tuple[int, ...]:
        slides = [Slide(1, 1), Slide(1, 1), *self.slides][-3:]
        return *self[:6], *(word for slide in slides for word in slide)


class Instruction(NamedTuple):
    operation: str
    width: int
    sizes: tuple[int, ...]  # A fourth is the stride. Any more follow the operands.
    to: Operand
    operands: tuple[Operand, ...]

    def words(self) -> list[int]:
        operands = [self.to, *self.operands, *[Operand()] * 3][:4]
        numbers = [OPERATIONS.index(self.operation), self.width, *[*self.sizes, 0, 0, 0, 0][:4]]
        return [*numbers, *(word for operand in operands for word in operand), *self.sizes[4:]]


class Parameter(NamedTuple):
    rows: int
    columns: int
    place: int  # in the shared line, or MATRIX, or MATRIX_PER_STEP
    has_gradient: bool


class Sequence(NamedTuple):
    timing: Timing
    width: int


@dataclass(frozen=True)
class Program:
    is_backward: bool
    work: int
    recurrent_weights: int
    lines: dict[Area, int]
    constants: list[tuple[int, float]]  # place, value
    parameters: list[Parameter]
    inputs: list[Sequence]
    outputs: list[Sequence]
    states: list[tuple[int, int]]  # place, width
    phases: list[list[Instruction]]

    @property
    def saved_width(self) -> int:
        """Returns the numbers for each row and step, as `Program::stride` in C++ has it."""
        line = self.lines[Area.SAVED]
        return line and line + PLACE_UNIT

    def encode(self) -> bytes:
        largest = np.iinfo(np.int32).max
        words = [VERSION, self.is_backward, min(self.work, largest)]
        words += [min(self.recurrent_weights, largest)]
        words += [self.lines[area] for area in (Area.SHARED, Area.SAVED, Area.CHUNK, Area.STEP)]
        constants = [(at, *struct.unpack("2i", struct.pack("d", x))) for at, x in self.constants]
        code = [[instruction.words() for instruction in phase] for phase in self.phases]
        lists: list[Any] = [constants, self.parameters, self.inputs, self.outputs, self.states]
        for items in (*lists, *code):
            words += [len(items), *(word for item in items for word in item)]
        return np.array(words, np.int32).tobytes()


def grid_word(variant: int, axes: list[list[bool]]) -> int:
    """Returns the last size of an instruction on a grid, from the axes that each operand has."""
    bits = (has_it for each in axes for has_it in each)
    return variant + sum(has_it << 8 + index for index, has_it in enumerate(bits))


def has_all_axes(sizes: tuple[int, ...], operand: int) -> bool:
    return all(sizes[axis] == 1 or sizes[3] >> 8 + 3 * operand + axis & 1 for axis in range(3))


def padded(width: int) -> int:
    return -(-width // PLACE_UNIT) * PLACE_UNIT
