// Moves numbers between a run of a line and a box in it: a slice, a transposition, or both.
#pragma once

#include "matrices.h"

namespace keras_rnn::KERAS_RNN_TARGET {

// to += from, for exactly `count` numbers. Neither address need be aligned.
template <class Real, Index lanes = kLanes<Real>>
KERAS_RNN_INLINE void add_row(const Real* from, Index count, Real* to) {
  typedef Real Piece __attribute__((vector_size(lanes * sizeof(Real)), aligned(1), may_alias));
  for (; count >= lanes; count -= lanes, from += lanes, to += lanes) {
    *reinterpret_cast<Piece*>(to) += *reinterpret_cast<const Piece*>(from);
  }
  if constexpr (lanes > 1) {
    if (count > 0) add_row<Real, lanes / 2>(from, count, to);
  }
}

// Calls move(a run of the box, its length, the same run on the dense side), in the dense order.
template <class Real, class Move>
__attribute__((noinline)) void for_box(const Box& box, Index rows, Rows<Real> boxed,
                                       Rows<Real> dense, Move move) {
  const auto [a, b, c, d] = box.axes;
  const Index run = box.run;
  for (Index row = 0; row < rows; ++row) {
    Real* next = dense[row];
    for (Index i = 0; i < a.count; ++i) {
      for (Index j = 0; j < b.count; ++j) {
        for (Index k = 0; k < c.count; ++k, next += d.count * run) {
          Real* const first = boxed[row] + box.first + i * a.stride + j * b.stride + k * c.stride;
          if (run == 1) {
            for (Index l = 0; l < d.count; ++l) move(first + l * d.stride, 1, next + l);
          } else {
            for (Index l = 0; l < d.count; ++l) move(first + l * d.stride, run, next + l * run);
          }
        }
      }
    }
  }
}

// Gathers a box whose last two axes transpose a matrix.
template <class Real>
void gather_transposed(const Box& box, Index rows, Rows<Real> from, Rows<Real> to) {
  const auto [a, b, c, d] = box.axes;
  for (Index row = 0; row < rows; ++row) {
    Real* next = to[row];
    for (Index i = 0; i < a.count; ++i) {
      for (Index j = 0; j < b.count; ++j, next += c.count * d.count) {
        const Real* const first = from[row] + box.first + i * a.stride + j * b.stride;
        transpose_matrix<Real>({first, d.stride}, d.count, c.count, {next, d.count});
      }
    }
  }
}

template <class Real>
void move_box(const Instruction& i, const Box& box, const Frame<Real>& f) {
  const Rows<Real> from = f[i.from[0]], to = f[i.to];
  if (i.opcode == Opcode::kGather) {
    const auto& columns = box.axes[Box::kAxes - 2];
    if (box.run == 1 && columns.stride == 1) return gather_transposed(box, f.rows, from, to);
    return for_box(box, f.rows, from, to,
                   [](Real* boxed, Index run, Real* dense) { copy_row(boxed, run, dense); });
  }
  if (i.opcode == Opcode::kPlace) {
    return for_box(box, f.rows, to, from,
                   [](Real* boxed, Index run, Real* dense) { copy_row(dense, run, boxed); });
  }
  for (Index row = 0; row < f.rows; ++row) std::fill_n(to[row], box.extent, Real{0});
  for_box(box, f.rows, to, from,
          [](Real* boxed, Index run, Real* dense) { add_row(dense, run, boxed); });
}

}  // namespace keras_rnn::KERAS_RNN_TARGET
