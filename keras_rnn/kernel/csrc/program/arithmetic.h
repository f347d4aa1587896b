// The instructions that work on a step program's own lines, and touch no array.
#pragma once

#include "functions.h"
#include "program.h"

namespace keras_rnn::KERAS_RNN_TARGET {

// The rows that an instruction works on, in each area.
template <class Real>
struct Frame {
  Rows<Real> areas[kAreaCount];
  Index rows;

  Rows<Real> operator[](const Operand& operand) const {
    return areas[operand.area].from(0, operand.offset);
  }

  Frame part(Index begin, Index end) const {
    Frame found{{}, end - begin};
    for (int area = 0; area < kAreaCount; ++area) found.areas[area] = areas[area].from(begin);
    return found;
  }
};

template <class Real>
KERAS_RNN_INLINE Vec<Real> load(const Real* address) {
  typedef Real Unaligned __attribute__((vector_size(kVectorBytes), aligned(1), may_alias));
  return *reinterpret_cast<const Unaligned*>(address);
}

// The first `count` lanes, or all of them.
template <class Real>
KERAS_RNN_INLINE void store(Vec<Real> value, Index count, Real* to) {
  typedef Real Unaligned __attribute__((vector_size(kVectorBytes), aligned(1), may_alias));
  if (count >= kLanes<Real>) {
    *reinterpret_cast<Unaligned*>(to) = value;
  } else {
    copy_row(reinterpret_cast<const Real*>(&value), count, to);
  }
}

// An operand of an elementwise instruction.
template <class Real>
struct Source {
  KERAS_RNN_INLINE Source(const Frame<Real>& frame, const Operand& operand)
      : rows(frame[operand]), columns(operand.is_scalar ? 0 : -1) {}

  KERAS_RNN_INLINE Vec<Real> at(Index row, Index column) const {
    return load(rows[row] + (column & columns));
  }

  const Rows<Real> rows;
  const Index columns;
};

template <class Real, class Function, class... Sources>
KERAS_RNN_INLINE void map_sources(Rows<Real> to, Index rows, Index width, Function function,
                                  Sources... sources) {
  Index row = 0;
  do {
    Index column = 0;
    do {
      vector_at(to[row] + column) = function(sources.at(row, column)...);
    } while ((column += kLanes<Real>) < width);
  } while (++row < rows);
}

// `k` are the numbers of the operands that the function takes. There is at least one row.
template <int... k, class Real, class Function>
__attribute__((noinline)) void map(const Instruction& i, const Frame<Real>& f, Function function) {
  map_sources(f[i.to], f.rows, i.width, function, Source<Real>(f, i.from[k])...);
}

// For rare functions, which the C library computes one number at a time.
template <int... k, class Real, class Function>
__attribute__((noinline)) void map_numbers(const Instruction& i, const Frame<Real>& f,
                                           Function function) {
  for (Index row = 0; row < f.rows; ++row) {
    for (Index column = 0; column < i.width; ++column) {
      f[i.to][row][column] = function(f[i.from[k]][row][i.from[k].is_scalar ? 0 : column]...);
    }
  }
}

// to += the sum over the rows of a, or of a * b
template <class Real>
__attribute__((noinline)) void accumulate(const Instruction& i, const Frame<Real>& f) {
  const bool has_factor = i.from[1].area != kAbsent;
  const Source<Real> a(f, i.from[0]), b(f, i.from[has_factor]);
  Real* const to = f[i.to].data;
  for (Index column = 0, width = i.width, rows = f.rows; column < width; column += kLanes<Real>) {
    Vec<Real> sum = {};
    if (has_factor) {
      for (Index row = 0; row < rows; ++row) sum += a.at(row, column) * b.at(row, column);
    } else {
      for (Index row = 0; row < rows; ++row) sum += a.at(row, column);
    }
    vector_at(to + column) += sum;
  }
}

template <class Real>
__attribute__((noinline)) void copy(const Instruction& i, const Frame<Real>& f) {
  const Rows<Real> from = f[i.from[0]], to = f[i.to];
  for (Index row = 0, width = i.width, rows = f.rows; row < rows; ++row) {
    copy_row(from[row], width, to[row]);
  }
}

template <class Real>
__attribute__((noinline)) void copy_runs(const Instruction& i, const Frame<Real>& f) {
  const Index run = i.sizes[0], stride = i.stride, width = i.width;
  for (Index row = 0; row < f.rows; ++row) {
    const Real* from = f[i.from[0]][row];
    Real* const to = f[i.to][row];
    for (Index done = 0; done < width; done += run, from += stride) copy_row(from, run, to + done);
  }
}

template <class Real>
__attribute__((noinline)) void spread(const Instruction& i, const Frame<Real>& f) {
  const auto [outer, count, inner] = i.sizes;
  const Rows<Real> sources = f[i.from[0]], targets = f[i.to];
  for (Index row = 0, rows = f.rows; row < rows; ++row) {
    const Real* from = sources[row];
    Real* to = targets[row];
    for (Index group = 0; group < outer; ++group, from += inner, to += count * inner) {
      if (inner > 1) {
        for (Index k = 0; k < count; ++k) copy_row(from, inner, to + k * inner);
      } else {
        const Vec<Real> value = splat(*from);
        for (Index k = 0; k < count; k += kLanes<Real>) store(value, count - k, to + k);
      }
    }
  }
}

template <class Real>
KERAS_RNN_INLINE Vec<Real> lane_numbers() {
  Vec<Real> numbers;
  for (Index lane = 0; lane < kLanes<Real>; ++lane) numbers[lane] = lane;
  return numbers;
}

// A single result fills its whole place, so that it can serve as a scalar.
template <class Real, class Combine>
__attribute__((noinline)) void reduce(const Instruction& i, const Frame<Real>& f, Real neutral,
                                      Combine combine) {
  constexpr Index lanes = kLanes<Real>;
  const auto [outer, count, inner] = i.sizes;
  const Rows<Real> sources = f[i.from[0]], targets = f[i.to];
  const Index tail = (count - 1) / lanes * lanes;
  const auto is_in_tail = lane_numbers<Real>() < Real(count - tail);
  for (Index row = 0, rows = f.rows; row < rows; ++row) {
    const Real* from = sources[row];
    Real* to = targets[row];
    for (Index group = 0; group < outer; ++group, from += count * inner, to += inner) {
      if (inner == 1) {
        Vec<Real> total = is_in_tail ? load(from + tail) : splat(neutral);
        for (Index k = 0; k < tail; k += lanes) total = combine(total, load(from + k));
        total = fold<Real>(total, combine);
        if (outer > 1) *to = total[0];
        for (Index k = 0; outer == 1 && k < kPlaceUnit; k += lanes) vector_at(to + k) = total;
        continue;
      }
      for (Index column = 0; column < inner; column += lanes) {
        Vec<Real> total = load(from + column);
        for (Index k = 1; k < count; ++k) total = combine(total, load(from + k * inner + column));
        store(total, inner - column, to + column);
      }
    }
  }
}

// Calls function(from, to) at the start of each run of `count` numbers, `inner` apart.
template <class Real, class Function>
void for_runs(const Instruction& i, const Frame<Real>& f, Function function) {
  const auto [outer, count, inner] = i.sizes;
  for (Index row = 0; row < f.rows; ++row) {
    for (Index group = 0; group < outer; ++group) {
      for (Index first = group * count * inner, end = first + inner; first < end; ++first) {
        function(f[i.from[0]][row] + first, f[i.to][row] + first);
      }
    }
  }
}

template <class Real>
__attribute__((noinline)) void cumsum(const Instruction& i, const Frame<Real>& f, bool reversed) {
  const Index count = i.sizes[1], inner = i.sizes[2];
  const Index start = reversed ? (count - 1) * inner : 0, stride = reversed ? -inner : inner;
  for_runs(i, f, [=](const Real* from, Real* to) {
    Real sum = 0;
    for (Index k = 0, at = start; k < count; ++k, at += stride) to[at] = sum += from[at];
  });
}

// Positions along the axis, largest number first. NaN is largest, and equal ones keep their order.
// With a stride, only so many of each run need to be right.
template <class Real>
__attribute__((noinline)) void argsort(const Instruction& i, const Frame<Real>& f) {
  const Index count = i.sizes[1], sorted = i.stride > 0 ? std::min(i.stride, count) : count;
  for_runs(i, f, [&](const Real* from, Real* to) {
    const auto key = [=](Real position) {
      const Real value = from[static_cast<Index>(position)];
      return std::pair(value == value ? -value : -std::numeric_limits<Real>::infinity(), position);
    };
    for (Index k = 0; k < count; ++k) to[k] = k;
    // A heap sort, which stays in its range even if a program lets `to` overlap `from`.
    std::partial_sort(to, to + sorted, to + count, [&](Real a, Real b) { return key(a) < key(b); });
  });
}

template <class Real>
KERAS_RNN_INLINE bool is_index(Real value, Index count) {
  return value >= 0 && value < static_cast<Real>(count);
}

// to[k] = from[indices[k]], or its adjoint. Returns whether all indices were in range.
template <class Real>
__attribute__((noinline)) bool pick_or_put(const Instruction& i, const Frame<Real>& f) {
  const bool picks = i.opcode == Opcode::kPick;
  for (Index row = 0; row < f.rows; ++row) {
    const Real *from = f[i.from[0]][row], *indices = f[i.from[1]][row];
    Real* to = f[i.to][row];
    if (!picks) std::fill_n(to, i.sizes[0], Real{0});
    for (Index k = 0; k < i.width; ++k) {
      const Real index = indices[k];
      if (!is_index(index, i.sizes[0])) return false;
      if (picks) {
        to[k] = from[static_cast<Index>(index)];
      } else {
        to[static_cast<Index>(index)] += from[k];
      }
    }
  }
  return true;
}

// Comparisons give 0 or 1. In a gradient, y is the function's value and d the gradient after it.
template <class Real>
KERAS_RNN_INLINE void compute(const Instruction& i, const Frame<Real>& f) {
  using V = Vec<Real>;
  using O = Opcode;
  static constexpr Real one = 1, zero = 0;
  // clang-format off
  switch (i.opcode) {
    case O::kNegate: return map<0>(i, f, [](V x) { return -x; });
    case O::kAbs: return map<0>(i, f, [](V x) { return abs<Real>(x); });
    case O::kSign:
      return map<0>(i, f, [](V x) { return x > zero ? splat(one) : x < zero ? splat(-one) : x; });
    case O::kFloor: return map<0>(i, f, [](V x) { return floor<Real>(x); });
    case O::kRound: return map<0>(i, f, [](V x) { return round<Real>(x); });
    case O::kSqrt: return map<0>(i, f, [](V x) { return sqrt<Real>(x); });
    case O::kExp: return map<0>(i, f, [](V x) { return exp<Real>(x); });
    case O::kExpm1: return map<0>(i, f, [](V x) { return expm1<Real>(x); });
    case O::kLog: return map<0>(i, f, [](V x) { return log<Real>(x); });
    case O::kLog1p: return map<0>(i, f, [](V x) { return log1p<Real>(x); });
    case O::kTanh: return map<0>(i, f, [](V x) { return tanh<Real>(x); });
    case O::kSigmoid: return map<0>(i, f, [](V x) { return sigmoid<Real>(x); });
    case O::kSoftplus: return map<0>(i, f, [](V x) { return softplus<Real>(x); });
    case O::kErf:
      if constexpr (sizeof(Real) == 4) return map<0>(i, f, [](V x) { return erf(x); });
      else return map_numbers<0>(i, f, [](Real x) { return std::erf(x); });
    case O::kErfc:
      if constexpr (sizeof(Real) == 4) return map<0>(i, f, [](V x) { return erfc(x); });
      else return map_numbers<0>(i, f, [](Real x) { return std::erfc(x); });
    case O::kSin:
      if constexpr (sizeof(Real) == 4) return map<0>(i, f, [](V x) { return sin(x); });
      else return map_numbers<0>(i, f, [](Real x) { return std::sin(x); });
    case O::kCos:
      if constexpr (sizeof(Real) == 4) return map<0>(i, f, [](V x) { return cos(x); });
      else return map_numbers<0>(i, f, [](Real x) { return std::cos(x); });
    case O::kAdd: return map<0, 1>(i, f, [](V a, V b) { return a + b; });
    case O::kSubtract: return map<0, 1>(i, f, [](V a, V b) { return a - b; });
    case O::kMultiply: return map<0, 1>(i, f, [](V a, V b) { return a * b; });
    case O::kDivide: return map<0, 1>(i, f, [](V a, V b) { return a / b; });
    case O::kMaximum: return map<0, 1>(i, f, [](V a, V b) { return maximum(a, b); });
    case O::kMinimum: return map<0, 1>(i, f, [](V a, V b) { return minimum(a, b); });
    case O::kLess: return map<0, 1>(i, f, [](V a, V b) { return a < b ? splat(one) : V{}; });
    case O::kLessEqual: return map<0, 1>(i, f, [](V a, V b) { return a <= b ? splat(one) : V{}; });
    case O::kEqual: return map<0, 1>(i, f, [](V a, V b) { return a == b ? splat(one) : V{}; });
    case O::kPower: return map_numbers<0, 1>(i, f, [](Real a, Real b) { return std::pow(a, b); });
    case O::kAtan2: return map_numbers<0, 1>(i, f, [](Real a, Real b) { return std::atan2(a, b); });
    case O::kModulo: return map_numbers<0, 1>(i, f, [](Real a, Real b) { return modulo(a, b); });
    case O::kTanhGradient: return map<0, 1>(i, f, [](V y, V d) { return d * (one - y * y); });
    case O::kSigmoidGradient: return map<0, 1>(i, f, [](V y, V d) { return d * (y * (one - y)); });
    case O::kTanhOfSum: return map<0, 1>(i, f, [](V a, V b) { return tanh<Real>(a + b); });
    case O::kSigmoidOfSum: return map<0, 1>(i, f, [](V a, V b) { return sigmoid<Real>(a + b); });
    case O::kMultiplyAdd: return map<0, 1, 2>(i, f, [](V a, V b, V c) { return c + a * b; });
    case O::kMultiplySubtract: return map<0, 1, 2>(i, f, [](V a, V b, V c) { return c - a * b; });
    case O::kSelect: return map<0, 1, 2>(i, f, [](V c, V a, V b) { return c != zero ? a : b; });
    case O::kSpread: return spread(i, f);
    case O::kSum: return reduce(i, f, zero, [](V a, V b) { return a + b; });
    case O::kMax:
      return reduce(i, f, -std::numeric_limits<Real>::infinity(),
                    [](V a, V b) { return maximum(a, b); });
    case O::kCumsum: return cumsum(i, f, /*reversed=*/false);
    case O::kReverseCumsum: return cumsum(i, f, /*reversed=*/true);
    case O::kArgsort: return argsort(i, f);
    case O::kCopy: return copy(i, f);
    case O::kCopyRuns: return copy_runs(i, f);
    case O::kAccumulate: return accumulate(i, f);
    default: return;  // those that need parameters or arrays
  }
  // clang-format on
}

}  // namespace keras_rnn::KERAS_RNN_TARGET
