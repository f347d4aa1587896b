// The three products of one side of a cell: forward, back to its operand, and to its weights.
// Dropout lives here, because a mask for each gate splits a product into one for each gate.
#pragma once

#include "packing.h"
#include "schedule.h"

namespace keras_rnn::KERAS_RNN_TARGET {

// The rows of a product, and the gates that it covers.
struct Span {
  const Entry* entries;
  Index rows;
  int first_gate, gates;
};

// Some of a product's columns, as whole vectors: the same ones of each gate.
struct Columns {
  Index begin, end;

  Index count() const { return end - begin; }
};

// One for each side, and for each thread that calls it. A `team` shares its products.
template <class Real>
class alignas(kCacheLine) Connection {
 public:
  Connection(const Side<Real>& side, Index max_rows, Team* team)
      : side_(side), team_(team), dropped_(side.dropout.count ? max_rows : 0, side.depth) {}

  // slots = operand * weights + addend
  KERAS_RNN_INLINE void forward(const Span& span, Columns units, Rows<const Real> operand,
                                const PackedWeights<Real>& weights, Rows<const Real> addend,
                                Rows<Real> slots) {
    reversed_ = !reversed_;
    const bool skips_zeros = side_.is_input && is_sparse(operand, span.rows, side_.depth);
    const bool is_adjacent = weights.is_in_slot_order() && units.count() == side_.vectors();
    for_runs(span, /*one_by_one=*/!is_adjacent, [&](int gate, int gates) {
      const Rows<const Real> a = drop(span, gate, operand);
      const Index column = side_.slots[gate] * side_.width() + units.begin * kLanes<Real>;
      const Product<Real> product{span.rows,
                                  side_.depth,
                                  gates * units.count(),
                                  {a.data, a.stride, 1},
                                  weights.from_gate(gate).from(0, units.begin),
                                  as_vectors(addend.from(0, column)),
                                  as_vectors(slots.from(0, column))};
      skips_zeros ? multiply_sparse(product) : multiply(product, team_, reversed_);
    });
  }

  // d_operand = d_slots * weights^T, added to what is there if `add`
  KERAS_RNN_INLINE void backward(const Span& span, Columns columns, Rows<const Real> d_slots,
                                 const TransposedWeights<Real>& weights, Rows<Real> d_operand,
                                 bool add) {
    reversed_ = !reversed_;
    // Padding lanes are left out of the sum: after an infinite input they hold NaN.
    const bool has_padding = side_.units != side_.width();
    // A single tile has no columns to reverse, so its gates take turns in the cache instead.
    const bool is_one_tile = span.rows == 1 && columns.count() <= kLongestSide;
    for_runs(span, /*one_by_one=*/has_padding || is_one_tile, [&](int gate, int gates) {
      const bool dropout = side_.dropout.count > 0;
      const Vectors<Real> c =
          as_vectors(dropout ? dropped_.from(0) : d_operand).from(0, columns.begin);
      multiply<Real>({span.rows,
                      gates * side_.units,
                      columns.count(),
                      {d_slots.data + side_.slots[gate] * side_.width(), d_slots.stride, 1},
                      weights.from(side_.place(gate) * side_.width(), columns.begin).read_only(),
                      add && !dropout ? c.read_only() : zeros<Real>(),
                      c},
                     team_, reversed_);
      if (dropout) scale(span, gate, columns, dropped_.read_only(), d_operand, add);
      add = true;
    });
  }

  // d_weights = operand^T * d_slots, added to what is there if `add`
  void weight_gradient(const Span& span, Rows<const Real> operand, Rows<const Real> d_slots,
                       Vectors<Real> d_weights, bool add) {
    const bool skips_zeros = side_.is_input && is_sparse(operand, span.rows, side_.depth);
    for_runs(span, /*one_by_one=*/false, [&](int gate, int gates) {
      const Rows<const Real> a = drop(span, gate, operand);
      const Vectors<Real> c = d_weights.from(0, side_.place(gate) * side_.vectors());
      const Product<Real> product{side_.depth,
                                  span.rows,
                                  gates * side_.vectors(),
                                  {a.data, 1, a.stride},
                                  as_vectors(d_slots.from(0, side_.slots[gate] * side_.width())),
                                  add ? c.read_only() : zeros<Real>(),
                                  c};
      skips_zeros ? multiply_sparse(product) : multiply(product, team_);
    });
  }

  Columns operand_columns() const { return {0, divide_up(side_.depth, kLanes<Real>)}; }

 private:
  // Calls function(the gate with the lowest slot, gate count) for each product that a span needs.
  template <class Function>
  KERAS_RNN_INLINE void for_runs(const Span& span, bool one_by_one, Function function) const {
    const bool splits = one_by_one || side_.dropout.count > 1;
    const int* first = side_.slots + span.first_gate;
    const int lowest = std::min_element(first, first + span.gates) - side_.slots;
    for (int i = 0; i < (splits ? span.gates : 1); ++i) {
      const int gate = span.first_gate + (reversed_ ? span.gates - 1 - i : i);
      function(splits ? gate : lowest, splits ? 1 : span.gates);
    }
  }

  Rows<const Real> drop(const Span& span, int gate, Rows<const Real> operand) const {
    if (side_.dropout.count == 0) return operand;
    scale(span, gate, operand_columns(), operand, dropped_, /*add=*/false);
    return dropped_.read_only();
  }

  void scale(const Span& span, int gate, Columns columns, Rows<const Real> from, Rows<Real> to,
             bool add) const {
    const Index depth = side_.depth, mask = side_.dropout.count > 1 ? gate : 0;
    const Rows<const Real> factors{side_.dropout.factors + mask * side_.batch * depth, depth};
    const Index begin = columns.begin * kLanes<Real>;
    const Index end = std::min(columns.end * kLanes<Real>, depth);
    for (Index i = 0; i < span.rows; ++i) {
      const Real* __restrict factor = factors[span.entries[i].row];
      const Real* __restrict source = from[i];
      Real* __restrict target = to[i];
      if (add) {
        for (Index k = begin; k < end; ++k) target[k] += source[k] * factor[k];
      } else {
        for (Index k = begin; k < end; ++k) target[k] = source[k] * factor[k];
      }
    }
  }

  const Side<Real> side_;
  Team* const team_;
  const Scratch<Real> dropped_;
  bool reversed_ = false;
};

}  // namespace keras_rnn::KERAS_RNN_TARGET
