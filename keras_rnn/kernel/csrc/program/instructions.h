// A step program's parameters, and all its instructions that touch no array but those.
#pragma once

#include <deque>
#include <map>
#include <tuple>

#include "../packing.h"
#include "boxes.h"
#include "grids.h"

namespace keras_rnn::KERAS_RNN_TARGET {

// Packs each matrix once, however many programs read it.
template <class Real>
class PackedMatrices {
 public:
  PackedMatrices(Index threads, bool pack) : threads_(threads), pack_(pack) {}

  Vectors<const Real> find(const Side<Real>& side, bool is_transposed) {
    const auto [place, is_new] =
        found_.try_emplace({side.weights, side.depth, side.units, is_transposed});
    if (!is_new) return place->second;
    Team team(threads_);
    return place->second = is_transposed ? transposed_.emplace_back(side, team).read_only()
                                         : packed_.emplace_back(side, team, pack_).from_gate(0);
  }

 private:
  const Index threads_;
  const bool pack_;
  std::map<std::tuple<const Real*, Index, Index, bool>, Vectors<const Real>> found_;
  std::deque<PackedWeights<Real>> packed_;
  std::deque<TransposedWeights<Real>> transposed_;
};

// The constants and the parameters, in the forms that instructions read.
template <class Real>
struct BoundParameters {
  BoundParameters(const Program& program, const std::vector<const Real*>& parameters,
                  PackedMatrices<Real>& packed, Index steps = 1)
      : shared(1, program.stride(kShared)), raw(parameters) {
    shared.clear();
    for (const auto& constant : program.constants) {
      std::fill_n(shared.data + constant.place, kPlaceUnit, static_cast<Real>(constant.value));
    }
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const auto [rows, columns, place, has_gradient] = program.parameters[i];
      if (place < 0) continue;
      if (rows * columns == 1) std::fill_n(shared.data + place, kPlaceUnit, *parameters[i]);
      std::copy_n(parameters[i], rows * columns, shared.data + place);
    }
    for (const auto& [number, first_row, rows, is_transposed] : program.matrices) {
      const Program::Parameter& given = program.parameters[number];
      auto& copies = matrices.emplace_back();
      for (Index row = first_row; row < given.over(steps).rows; row += given.rows) {
        const Side<Real> side = as_side(parameters[number], row, rows, given.columns);
        copies.push_back(packed.find(side, is_transposed));
      }
    }
  }

  const Scratch<Real> shared;
  const std::vector<const Real*> raw;
  std::vector<std::vector<Vectors<const Real>>> matrices;  // one of each, or one for each step
};

// Runs one instruction at a time. `team` and `reversed` are those of `multiply`.
template <class Real>
struct Processor {
  const Program& program;
  const BoundParameters<Real>& parameters;
  Team* const team;
  bool reversed = false;
  bool indices_fit = true;

  KERAS_RNN_INLINE void execute(const Instruction& i, const Frame<Real>& f) {
    switch (i.opcode) {
      case Opcode::kProduct:
      case Opcode::kTransposedProduct:
        return product(i, f);
      case Opcode::kSlidingProduct:
        return sliding_product(i, f);
      case Opcode::kLookup:
        return look_up(i, f, [&](Index row, Index found) {
          copy_row(parameters.raw[i.sizes[0]] + found * i.width, i.width, f[i.to][row]);
        });
      case Opcode::kSpread:
      case Opcode::kSum:
        if (along_a_short_axis(i, f)) return;
        break;
      case Opcode::kBroadcast:
        return broadcast(i, f);
      case Opcode::kMultiplySum:
        return multiply_sum(i, f);
      case Opcode::kMatrixProduct:
        return matrix_product(i, f);
      case Opcode::kPick:
      case Opcode::kPut:
        indices_fit &= pick_or_put(i, f);
        return;
      case Opcode::kGather:
      case Opcode::kScatter:
      case Opcode::kPlace:
        return move_box(i, program.boxes[i.layout], f);
      default:
        break;
    }
    compute(i, f);
  }

  // Calls use(a row of the frame, the row of the matrix that it names).
  template <class Use>
  void look_up(const Instruction& i, const Frame<Real>& f, Use use) {
    for (Index row = 0; row < f.rows && indices_fit; ++row) {
      const Real index = *f[i.from[0]][row];
      indices_fit = is_index(index, i.sizes[2]);
      if (indices_fit) use(row, i.sizes[1] + static_cast<Index>(index));
    }
  }

  void product(const Instruction& i, const Frame<Real>& f, Index position = 0) const {
    const Rows<Real> a = f[i.from[0]];
    const bool is_transposed = i.opcode == Opcode::kTransposedProduct;
    multiply<Real>(
        {f.rows,
         is_transposed ? program.parameters[i.sizes[0]].columns : i.sizes[2],
         divide_up(i.width, kLanes<Real>),
         {a.data, a.stride, 1},
         parameters.matrices[i.matrix][position],
         i.from[1].area == kAbsent ? zeros<Real>() : as_vectors(f[i.from[1]].read_only()),
         as_vectors(f[i.to])},
        team, reversed);
  }

  void sliding_product(const Instruction& i, const Frame<Real>& f) const {
    const Index columns = program.parameters[i.sizes[0]].columns, place = whole_places(columns);
    for (Index row = 0; row < f.rows; ++row) {
      multiply<Real>(
          {i.width / place,
           i.sizes[2],
           divide_up(columns, kLanes<Real>),
           {f[i.from[0]][row], i.stride, 1},
           parameters.matrices[i.matrix][0],
           i.from[1].area == kAbsent ? zeros<Real>()
                                     : as_vectors<const Real>({f[i.from[1]][row], place}),
           as_vectors<Real>({f[i.to][row], place})},
          team, reversed);
    }
  }
};

}  // namespace keras_rnn::KERAS_RNN_TARGET
