// The step program: any cell as a list of operations on rows of numbers.
//
// A program is one pass over a sequence; a cell's gradient is a second program, which runs from
// the last step to the first. kernel/program.py writes the words that `parse` reads.
#pragma once

#include <cstdint>
#include <vector>

#include "../kernel.h"

namespace keras_rnn {

constexpr std::int32_t kProgramVersion = 1;
// The most lanes of any instruction set. What is written in whole vectors starts at a multiple.
constexpr Index kPlaceUnit = 16;
constexpr Index whole_places(Index width) {
  return (width + kPlaceUnit - 1) / kPlaceUnit * kPlaceUnit;
}

// Each holds one line of numbers for...
enum Area {
  kShared,  // all rows: constants and parameters. Only read.
  kSaved,   // each step of each row; a forward program writes it for its gradient
  kChunk,   // each step of each row in the present chunk
  kStep,    // each running row: the states, and what one step alone needs
  kTotals,  // all rows: the gradients of kShared, at the same places
  kAreaCount,
  kAbsent = -1,
};

// The loop's instructions run step by step. The others run once for a chunk of steps.
enum Phase { kBeforeLoop, kInLoop, kAfterLoop, kPhaseCount };

// How an array's axes map to steps. Writing one is the adjoint of reading it.
enum class Timing {
  kInput,   // (B, T, width) in the input's order; zero at masked steps
  kRow,     // (B, width), the same at each step
  kOutput,  // (B, T, width) in processing order, or only the last; masked steps repeat or are zero
};

// clang-format off
enum class Opcode {
  // Number by number, on one operand,
  kNegate, kAbs, kSign, kFloor, kRound, kSqrt, kExp, kExpm1, kLog, kLog1p, kTanh, kSigmoid,
  kSoftplus, kErf, kErfc, kSin, kCos,
  // on two,
  kAdd, kSubtract, kMultiply, kDivide, kMaximum, kMinimum, kLess, kLessEqual, kEqual, kPower,
  kAtan2, kModulo, kTanhGradient, kSigmoidGradient, kTanhOfSum, kSigmoidOfSum,
  // and on three.
  kMultiplyAdd, kMultiplySubtract, kSelect,
  // Along the middle axis of (outer, count, inner), which `sizes` holds.
  kSpread, kSum, kMax, kCumsum, kReverseCumsum, kArgsort,
  // With a parameter: `sizes` holds its number, its first row and a count of rows.
  // kSlidingProduct is one for each operand that starts `stride` after the last, as in a
  // convolution, and gives each result whole places.
  kProduct, kTransposedProduct, kSlidingProduct, kLookup, kProductGradient, kLookupGradient,
  // kPick and kPut have `sizes[0]` numbers on the indexed side; kLoad and kStore name an array.
  // kCopyRuns joins runs of `sizes[0]` numbers that start `stride` apart.
  kCopy, kCopyRuns, kPick, kPut, kAccumulate, kLoad, kStore,
  // On a grid, whose three axes `sizes` holds. The variant of kBroadcast is the opcode that it
  // applies, and that of kMultiplySum the axis along which it sums.
  kBroadcast, kMultiplySum,
  // `sizes` holds the rows, the depth and the columns of each of several products. Bit k of the
  // variant says that operand k is stored transposed.
  kMatrixProduct,
  // No frozen model has the rest. More words may follow their operands.
  // This adds the outer product of its operands to a row's array. `sizes` holds the array's number
  // and the operands' widths.
  kStoreOuter,
  // These move a Box: out of an operand, added to zeros, and into a part of a result.
  kGather, kScatter, kPlace,
  // A Convolution and its transposed form add their second operand. In the first, a scalar is
  // a bias for all places. The gradient of the kernel reads the images and the result's gradient.
  kConvolution, kTransposedConvolution, kConvolutionGradient,
  kCount,
};
// clang-format on

struct Operand {
  Area area;
  Index offset;
  bool is_scalar;  // a whole vector of copies, which serves every column
};

struct Instruction {
  Opcode opcode;
  Index width;
  Index sizes[3], stride;
  Operand to, from[3];
  Index matrix = -1;  // among Program::matrices
  Index layout = -1;  // among Program::boxes or Program::convolutions

  // Instructions that have no stride keep these in its word.
  int variant() const { return stride & 0xff; }
  bool has_axis(int operand, int axis) const { return stride >> (8 + 3 * operand + axis) & 1; }
  // A kLoad of a row's array may skip all steps but the first, if nothing else writes to its place.
  bool is_once_for_each_row() const { return sizes[1] != 0; }
};

// Evenly spaced runs among `extent` numbers. The words are these three, and a list of the axes.
struct Box {
  static constexpr int kAxes = 4;
  struct Axis {
    Index count = 1, stride = 0;
  };
  Index first, extent, run;
  Axis axes[kAxes];
};

// Slides a kernel over the images of a row, which are (images, *sizes, groups * channels).
// The kernel is a matrix (taps * kernel_channels, filters), of whose channels some are read.
struct Convolution {
  struct Axis {
    Index size, places, taps, dilation, stride, before;  // All outside [0, size) is zero.
  };
  Opcode opcode;
  Index parameter, first_channel, channels;
  Index most_points;  // that Winograd's tiles may have on an axis
  Index images, groups;
  Axis axes[3];
  Index kernel_channels, filters;  // These are not among the words.

  Index inputs() const {
    return images * axes[0].size * axes[1].size * axes[2].size * groups * channels;
  }
};

struct Program {
  struct Constant {
    Index place;
    double value;
  };
  static constexpr Index kPerStep = -2;
  struct Parameter {
    Index rows, columns;
    Index place;  // in kShared; negative for a matrix
    bool has_gradient;

    // Its array then has a matrix for each step, in processing order, which only products read.
    bool is_per_step() const { return place == kPerStep; }
    // The whole array, as one matrix.
    Parameter over(Index steps) const {
      return {is_per_step() ? steps * rows : rows, columns, place, has_gradient};
    }
  };
  struct Sequence {
    Timing timing;
    Index width;

    bool is_per_row(bool only_last_output) const {
      return timing == Timing::kRow || (timing == Timing::kOutput && only_last_output);
    }
  };
  struct State {
    Index place, width;  // in kStep
  };
  // Rows of a parameter that products read.
  struct Matrix {
    Index parameter, first_row, rows;
    bool is_transposed;
  };

  bool is_backward;
  // For one step of one row, in numbers. Both passes have the same, and so the same schedule.
  Index work, recurrent_weights;
  Index lines[kAreaCount];
  std::vector<Constant> constants;
  std::vector<Parameter> parameters;
  std::vector<Sequence> inputs, outputs;
  std::vector<State> states;
  std::vector<Instruction> phases[kPhaseCount];
  std::vector<Matrix> matrices;
  std::vector<Box> boxes;
  std::vector<Convolution> convolutions;

  // An operand may start anywhere, so its last vector may reach beyond the line.
  Index stride(Area area) const { return lines[area] ? lines[area] + kPlaceUnit : 0; }
};

// Throws std::invalid_argument unless every instruction stays within its lines and parameters.
Program parse(const void* words, Index count);

// The arrays of one run, in the order and of the sizes that the program declares.
template <class Real>
struct Pass {
  Options options;
  bool only_last_output = false;
  Index batch = 0, steps = 0;
  const unsigned char* mask = nullptr;  // (B, T); optional
  std::vector<const Real*> parameters, inputs, initial_states;
  std::vector<Real*> outputs, final_states, gradients;
  Real* saved = nullptr;  // B * T * stride(kSaved), 64-byte aligned
};

// Returns false if an index was out of range, which leaves the results undefined.
template <class Real>
using Interpreter = bool (*)(const Program&, const Pass<Real>&);

// Null if the instruction set is not available.
template <class Real>
Interpreter<Real> find_interpreter(std::string_view instruction_set);

}  // namespace keras_rnn
