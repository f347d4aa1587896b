// Weights in the form that the product reads fastest, and the way back for their gradients.
#pragma once

#include <optional>
#include <vector>

#include "cell.h"
#include "product.h"

namespace keras_rnn::KERAS_RNN_TARGET {

// The input side or the recurrent side of a cell.
template <class Real>
struct Side {
  const Real* weights;  // (depth, G * H)
  Index depth, units;
  int gates;
  const int* slots;
  Dropout<Real> dropout;
  Index batch;
  bool is_input = false;

  Index width() const { return padded<Real>(units); }
  Index vectors() const { return width() / kLanes<Real>; }
  // Packed gates stand in the order of their slots.
  Index place(int gate) const { return slots[gate] - *std::min_element(slots, slots + gates); }
};

template <class Real>
Side<Real> input_side(const Layout& layout, const Problem<Real>& p) {
  return {p.kernel,           p.features,      p.units, layout.gates,
          layout.input_slots, p.input_dropout, p.batch, /*is_input=*/true};
}

template <class Real>
Side<Real> recurrent_side(const Layout& layout, const Problem<Real>& p) {
  return {p.recurrent_kernel,  p.units, p.units, layout.gates, layout.recurrent_slots,
          p.recurrent_dropout, p.batch};
}

// Rows of a parameter, as the packing functions take them: the weights of one gate.
template <class Real>
Side<Real> as_side(const Real* parameter, Index first_row, Index rows, Index columns) {
  static constexpr int kSlots[] = {0};
  return {parameter + first_row * columns, rows, columns, 1, kSlots, {}, 0};
}

// A matrix cut into panels one vector wide, each contiguous. A tile of any width reads them as
// plain streams, so one packing serves one row as well as many.
template <class Real>
struct Panels : Owned<Vectors, Real> {
  Panels(Index rows, Index vectors)
      : Owned<Vectors, Real>({nullptr, kLanes<Real>, stride(rows)}, vectors * stride(rows)) {}

  static Index stride(Index rows) { return spread_stride<Real>(rows * kLanes<Real>); }
};

// Calls function(first column, column count, panel) for the panels [begin, end) of all gates.
template <class Real, class Function>
void for_panels(const Side<Real>& side, Index begin, Index end, Function function) {
  const Index vectors = side.vectors();
  for (int gate = 0; gate < side.gates; ++gate) {
    const Index first = side.place(gate) * vectors;
    for (Index panel = std::max(begin, first); panel < std::min(end, first + vectors); ++panel) {
      const Index unit = (panel - first) * kLanes<Real>;
      function(gate * side.units + unit, std::min(kLanes<Real>, side.units - unit), panel);
    }
  }
}

// Calls function(first row, row count, column, column count, panel) for squares of the weights, on
// several threads. That way both layouts are touched in whole cache lines.
template <class Real, class Function>
void for_weight_squares(const Side<Real>& side, Team& team, Function function) {
  constexpr Index kVectorsPerShare = 4096;
  const Index panels = side.gates * side.vectors();
  const Index shares = std::clamp<Index>(panels * side.depth / kVectorsPerShare, 1, team.size());
  team.run_ranges(shares, panels, [&](Index begin, Index end) {
    for (Index row = 0; row < side.depth; row += kLanes<Real>) {
      const Index rows = std::min(kLanes<Real>, side.depth - row);
      for_panels(side, begin, end, [&](Index column, Index count, Index panel) {
        function(row, rows, column, count, panel);
      });
    }
  });
}

// (depth, G * width). Unless `pack`, weights that already consist of aligned vectors stay in place.
template <class Real>
class PackedWeights {
 public:
  PackedWeights(const Side<Real>& side, Team& team, bool pack) : side_(side) {
    const bool is_aligned = reinterpret_cast<std::uintptr_t>(side.weights) % kVectorBytes == 0;
    if (!pack && is_aligned && side.units == side.width()) return;
    const Vectors<Real> packed = panels_.emplace(side.depth, side.gates * side.vectors());
    const Rows<const Real> weights{side.weights, side.gates * side.units};
    const auto copy = [=](Index first, Index rows, Index column, Index count, Index panel) {
      for (Index row = first; row < first + rows; ++row) {
        if (count < kLanes<Real>) vector_at(packed.at(row, panel)) = Vec<Real>{};
        copy_row(weights[row] + column, count, packed.at(row, panel));
      }
    };
    for_weight_squares(side, team, copy);
  }

  bool is_in_slot_order() const { return panels_.has_value(); }

  Vectors<const Real> from_gate(int gate) const {
    if (panels_) return panels_->from(0, side_.place(gate) * side_.vectors()).read_only();
    return {side_.weights + gate * side_.units, side_.gates * side_.units, kLanes<Real>};
  }

 private:
  const Side<Real> side_;
  std::optional<Panels<Real>> panels_;
};

// (G * width, depth). The rows that pad a gate are never read.
template <class Real>
struct TransposedWeights : Panels<Real> {
  TransposedWeights(const Side<Real>& side, Team& team)
      : Panels<Real>(side.gates * side.width(), divide_up(side.depth, kLanes<Real>)) {
    constexpr Index lanes = kLanes<Real>;
    const Rows<const Real> weights{side.weights, side.gates * side.units};
    const Vectors<Real> packed = *this;
    const auto pack = [=](Index row, Index rows, Index column, Index count, Index panel) {
      Vec<Real>* const to = &vector_at(packed.at(panel * lanes, row / lanes));
      if (rows == lanes && count == lanes) return transpose_square(weights.from(row, column), to);
      for (Index i = 0; i < count; ++i) {
        for (Index k = 0; k < lanes; ++k) to[i][k] = k < rows ? weights[row + k][column + i] : 0;
      }
    };
    for_weight_squares(side, team, pack);
  }
};

// Adds up the packed gradients of all parts, always in the same order.
template <class Real>
void unpack_sum(const Side<Real>& side, const std::vector<Vectors<const Real>>& parts, Team& team,
                Real* gradient) {
  const Rows<Real> to{gradient, side.gates * side.units};
  const auto unpack = [&](Index first, Index rows, Index column, Index count, Index panel) {
    for (Index row = first; row < first + rows; ++row) {
      Vec<Real> sum = {};
      for (const auto& part : parts) sum += vector_at(part.at(row, panel));
      copy_row(reinterpret_cast<const Real*>(&sum), count, to[row] + column);
    }
  };
  for_weight_squares(side, team, unpack);
}

// Calls function(index in the bias, index in a line of slots) for every number of the bias.
template <class Real, class Function>
void for_bias(const Layout& layout, const Problem<Real>& p, Function function) {
  Index index = 0;
  for (Index row = 0; row < p.bias_rows; ++row) {
    for (int gate = 0; gate < layout.gates; ++gate) {
      const int slot = (row == 0 ? layout.input_slots : layout.recurrent_slots)[gate];
      for (Index unit = 0; unit < p.units; ++unit) {
        function(index++, slot * padded<Real>(p.units) + unit);
      }
    }
  }
}

}  // namespace keras_rnn::KERAS_RNN_TARGET
