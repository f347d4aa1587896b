// Spreads and sums along a last axis of 2, 4 or 8 numbers, of which a vector holds several.
#pragma once

#include "arithmetic.h"

namespace keras_rnn::KERAS_RNN_TARGET {

// Every second lane of a and then of b, from lane `first` on.
template <int first, class V, std::size_t... lane>
KERAS_RNN_INLINE V every_second(V a, V b, std::index_sequence<lane...>) {
  constexpr std::size_t lanes = sizeof...(lane);
  return V{(2 * lane < lanes ? a : b)[(2 * lane + first) % lanes]...};
}

// Lane k of the result is the sum of run k of `count` numbers. That takes one addition for each
// vector, where `fold` takes one for each halving.
template <class Real, int count = kLanes<Real>>
KERAS_RNN_INLINE Vec<Real> sums_of(const Real* runs) {
  if constexpr (count == 1) {
    return load(runs);
  } else {
    constexpr auto lanes = std::make_index_sequence<kLanes<Real>>();
    const Vec<Real> a = sums_of<Real, count / 2>(runs);
    const Vec<Real> b = sums_of<Real, count / 2>(runs + count / 2 * kLanes<Real>);
    return every_second<0>(a, b, lanes) + every_second<1>(a, b, lanes);
  }
}

// Lane k of the result is lane k / each % period of x.
template <int each, int period, class V, std::size_t... lane>
KERAS_RNN_INLINE V repeat_lanes(V x, std::index_sequence<lane...>) {
  return V{x[lane / each % period]...};
}

// Returns false unless the instruction's last axis has this `size`, and fills whole vectors.
template <int size, class Real>
__attribute__((noinline)) bool along_short_axis(const Instruction& i, const Frame<Real>& f) {
  constexpr Index lanes = kLanes<Real>;
  constexpr auto all = std::make_index_sequence<lanes>();
  const Index outer = i.sizes[0], count = i.sizes[1], inner = i.sizes[2];
  const bool is_last = inner == 1 && count == size && outer >= lanes;
  if (!is_last && (inner != size || count * size % lanes != 0)) return false;
  for (Index row = 0; row < f.rows; ++row) {
    const Real* from = f[i.from[0]][row];
    Real* to = f[i.to][row];
    if (is_last && i.opcode == Opcode::kSpread) {
      for (Index k = 0; k < outer * size; k += lanes) {
        vector_at(to + k) = repeat_lanes<size, lanes>(load(from + k / size), all);
      }
    } else if (is_last) {
      for (Index k = 0; k < outer; k += lanes) {
        const Index first = std::min(k, outer - lanes);
        store(sums_of<Real, size>(from + first * size), lanes, to + first);
      }
    } else if (i.opcode == Opcode::kSpread) {
      for (Index group = 0; group < outer; ++group, from += size, to += count * size) {
        const Vec<Real> copies = repeat_lanes<1, size>(load(from), all);
        for (Index k = 0; k < count * size; k += lanes) vector_at(to + k) = copies;
      }
    } else {
      for (Index group = 0; group < outer; ++group, from += count * size, to += size) {
        Vec<Real> total = load(from);
        for (Index k = lanes; k < count * size; k += lanes) total += load(from + k);
        store(fold<Real, lanes / 2, size>(total, [](auto a, auto b) { return a + b; }), size, to);
      }
    }
  }
  return true;
}

// Runs a kSpread or a kSum if it can, and says whether it did.
template <class Real, int size = kLanes<Real> / 2>
KERAS_RNN_INLINE bool along_a_short_axis(const Instruction& i, const Frame<Real>& f) {
  if constexpr (size < 2) {
    return false;
  } else if (i.sizes[i.sizes[2] == 1 ? 1 : 2] == size) {
    return along_short_axis<size>(i, f);
  } else {
    return along_a_short_axis<Real, size / 2>(i, f);
  }
}

}  // namespace keras_rnn::KERAS_RNN_TARGET
