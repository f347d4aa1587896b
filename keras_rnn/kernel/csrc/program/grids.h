// The instructions that take a row for a grid of three axes, of which an operand may lack some.
// Such an operand is broadcast as it is read, so nothing as large as the grid has to hold it.
#pragma once

#include "short_axes.h"

namespace keras_rnn::KERAS_RNN_TARGET {

// Gives the lines along the last axis of one operand. Without that axis, each is one number.
template <class Real, bool has_last_axis>
class GridSource {
 public:
  KERAS_RNN_INLINE GridSource(const Instruction& i, const Frame<Real>& f, int k)
      : rows_(f[i.from[k]]) {
    const Index line = has_last_axis ? i.sizes[2] : 1;
    middle_stride_ = i.has_axis(k, 1) ? line : 0;
    first_stride_ = i.has_axis(k, 0) ? (i.has_axis(k, 1) ? i.sizes[1] : 1) * line : 0;
  }

  KERAS_RNN_INLINE void start(Index row, Index first) {
    line_ = rows_[row] + first * first_stride_;
  }
  void swap_axes() { std::swap(first_stride_, middle_stride_); }
  KERAS_RNN_INLINE void advance() { line_ += middle_stride_; }
  KERAS_RNN_INLINE Vec<Real> at(Index column) const {
    if constexpr (has_last_axis) return load(line_ + column);
    return splat(*line_);
  }

 private:
  Rows<Real> rows_;
  Index first_stride_, middle_stride_;
  const Real* line_ = nullptr;
};

// It writes no number beyond the result, and reads each before it writes it, so it works in place.
template <class Real, class Function, class... Sources>
__attribute__((noinline)) void map_grid(const Instruction& i, const Frame<Real>& f,
                                        Function function, Sources... sources) {
  constexpr Index lanes = kLanes<Real>;
  const Index firsts = i.sizes[0], middles = i.sizes[1], count = i.sizes[2], tail = count - lanes;
  for (Index row = 0; row < f.rows; ++row) {
    Real* to = f[i.to][row];
    for (Index first = 0; first < firsts; ++first) {
      (sources.start(row, first), ...);
      const auto for_lines = [&](auto write) __attribute__((always_inline)) {
        for (Index left = middles; left > 0; --left, to += count, (sources.advance(), ...)) write();
      };
      if (tail == 0) {
        for_lines([&] { store(function(sources.at(0)...), lanes, to); });
      } else if (tail < 0) {
        for_lines([&] { store(function(sources.at(0)...), count, to); });
      } else {
        for_lines([&] {
          const Vec<Real> last = function(sources.at(tail)...);
          for (Index k = 0; k < tail; k += lanes) store(function(sources.at(k)...), lanes, to + k);
          store(last, lanes, to + tail);
        });
      }
    }
  }
}

// Chooses the loop by which of the `count` operands have the last axis.
template <int count, class Real, class Function, class... Sources>
KERAS_RNN_INLINE void broadcast(const Instruction& i, const Frame<Real>& f, Function function,
                                Sources... sources) {
  constexpr int k = sizeof...(sources);
  if constexpr (k == count) {
    map_grid(i, f, function, sources...);
  } else if (i.has_axis(k, 2)) {
    broadcast<count>(i, f, function, sources..., GridSource<Real, true>(i, f, k));
  } else {
    broadcast<count>(i, f, function, sources..., GridSource<Real, false>(i, f, k));
  }
}

template <class Real>
__attribute__((noinline)) void broadcast(const Instruction& i, const Frame<Real>& f) {
  using V = Vec<Real>;
  switch (static_cast<Opcode>(i.variant())) {
    case Opcode::kAdd:
      return broadcast<2>(i, f, [](V a, V b) { return a + b; });
    case Opcode::kSubtract:
      return broadcast<2>(i, f, [](V a, V b) { return a - b; });
    case Opcode::kMultiply:
      return broadcast<2>(i, f, [](V a, V b) { return a * b; });
    case Opcode::kDivide:
      return broadcast<2>(i, f, [](V a, V b) { return a / b; });
    default:
      return broadcast<3>(i, f, [](V a, V b, V c) { return c + a * b; });
  }
}

// Four sums hide the latency of an addition.
constexpr int kPartialSums = 4;

// A single result fills its whole place, as that of `reduce` does.
template <bool b_has_last_axis, class Real>
__attribute__((noinline)) void sum_along_last(const Instruction& i, const Frame<Real>& f) {
  constexpr Index lanes = kLanes<Real>, block = kPartialSums * lanes;
  GridSource<Real, true> a(i, f, 0);
  GridSource<Real, b_has_last_axis> b(i, f, 1);
  const Index firsts = i.sizes[0], middles = i.sizes[1], count = i.sizes[2];
  const Index tail = (count - 1) / lanes * lanes, blocks = tail / block * block;
  const auto is_in_tail = lane_numbers<Real>() < Real(count - tail);
  alignas(kVectorBytes) Real lines[lanes * lanes] = {};
  for (Index row = 0; row < f.rows; ++row) {
    Real* to = f[i.to][row];
    Index waiting = 0;
    for (Index first = 0; first < firsts; ++first) {
      a.start(row, first), b.start(row, first);
      for (Index left = middles; left > 0; --left, a.advance(), b.advance()) {
        Vec<Real> sum = is_in_tail ? a.at(tail) * b.at(tail) : Vec<Real>{};
        if (tail > 0) {
          if (blocks > 0) {
            Vec<Real> sums[kPartialSums] = {sum};
            for (Index k = 0; k < blocks; k += block) {
#pragma GCC unroll 4
              for (int j = 0; j < kPartialSums; ++j) {
                sums[j] += a.at(k + j * lanes) * b.at(k + j * lanes);
              }
            }
            sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
          }
          for (Index k = blocks; k < tail; k += lanes) sum += a.at(k) * b.at(k);
        }
        vector_at(lines + waiting * lanes) = sum;
        if (++waiting < lanes) continue;
        vector_at(to) = sums_of<Real>(lines);
        to += lanes, waiting = 0;
      }
    }
    if (i.width == 1) {
      const Vec<Real> total = fold<Real>(vector_at(lines), [](auto x, auto y) { return x + y; });
      for (Index k = 0; k < kPlaceUnit; k += lanes) vector_at(to + k) = total;
    } else if (waiting > 0) {
      vector_at(to) = sums_of<Real>(lines);
    }
  }
}

// Sums `width` vectors of the last axis from `column` on, of which `to` takes `count` numbers.
template <int width, class Real, class A, class B>
KERAS_RNN_INLINE void sum_strip(A a, B b, Index middles, Index column, Index count, Real* to) {
  constexpr Index lanes = kLanes<Real>;
  constexpr int depth = (kPartialSums + width - 1) / width;
  Vec<Real> sums[depth][width] = {};
  const auto add_line = [&](Vec<Real>* totals) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int j = 0; j < width; ++j)
      totals[j] += a.at(column + j * lanes) * b.at(column + j * lanes);
    a.advance(), b.advance();
  };
  for (; middles >= depth; middles -= depth) {
#pragma GCC unroll 4
    for (int k = 0; k < depth; ++k) add_line(sums[k]);
  }
  for (; middles > 0; --middles) add_line(sums[0]);
#pragma GCC unroll 4
  for (int j = 0; j < width; ++j) {
#pragma GCC unroll 4
    for (int k = 1; k < depth; ++k) sums[0][j] += sums[k][j];
    store(sums[0][j], count - j * lanes, to + column + j * lanes);
  }
}

template <bool b_has_last_axis, class Real>
__attribute__((noinline)) void sum_of_lines(const Instruction& i, const Frame<Real>& f) {
  constexpr Index lanes = kLanes<Real>;
  GridSource<Real, true> a(i, f, 0);
  GridSource<Real, b_has_last_axis> b(i, f, 1);
  if (i.variant() == 0) a.swap_axes(), b.swap_axes();
  const Index firsts = i.sizes[1 - i.variant()], middles = i.sizes[i.variant()], count = i.sizes[2];
  for (Index row = 0; row < f.rows; ++row) {
    Real* to = f[i.to][row];
    for (Index first = 0; first < firsts; ++first, to += count) {
      a.start(row, first), b.start(row, first);
      Index k = 0;
      for (; count - k > 3 * lanes; k += 4 * lanes) sum_strip<4>(a, b, middles, k, count - k, to);
      for (; count - k > lanes; k += 2 * lanes) sum_strip<2>(a, b, middles, k, count - k, to);
      if (k < count) sum_strip<1>(a, b, middles, k, count - k, to);
    }
  }
}

// Sums a * b along one axis. The first operand has the last axis.
template <class Real>
void multiply_sum(const Instruction& i, const Frame<Real>& f) {
  const bool both = i.has_axis(1, 2);
  if (i.variant() == 2) return both ? sum_along_last<true>(i, f) : sum_along_last<false>(i, f);
  both ? sum_of_lines<true>(i, f) : sum_of_lines<false>(i, f);
}

}  // namespace keras_rnn::KERAS_RNN_TARGET
