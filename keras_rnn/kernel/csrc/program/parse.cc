// Reads a program and proves that it stays in its memory. The interpreter checks only indices.
#include <map>
#include <tuple>

#include "program.h"
#include "words.h"

namespace keras_rnn {
namespace {

class Parser : WordReader {
 public:
  Parser(const void* words, Index count)
      : WordReader(words, count, "The step program is not valid") {}

  Program parse() {
    require(next() == kProgramVersion, "it is from another version of keras_rnn");
    p_.is_backward = within(0, 1);
    p_.work = within(0, INT32_MAX);
    p_.recurrent_weights = within(0, INT32_MAX);
    for (Area area : {kShared, kSaved, kChunk, kStep}) {
      p_.lines[area] = within(0, kLongestLine);
      require(p_.lines[area] % kPlaceUnit == 0, "a line is no whole number of vectors");
    }
    p_.lines[kTotals] = p_.is_backward ? p_.lines[kShared] : 0;
    list(p_.constants, [&] { return constant(); });
    list(p_.parameters, [&] { return parameter(); });
    list(p_.inputs, [&] { return sequence(); });
    list(p_.outputs, [&] { return sequence(); });
    list(p_.states, [&] { return state(); });
    stores_.resize(p_.outputs.size());
    for (Phase phase : {kBeforeLoop, kInLoop, kAfterLoop}) {
      phase_ = phase;
      list(p_.phases[phase], [&] { return instruction(); });
    }
    for (std::size_t i = 0; i < stores_.size(); ++i) {
      const bool is_a_sum = p_.outputs[i].timing == Timing::kRow;
      require(is_a_sum || stores_[i] == 1, "an output is not stored exactly once");
    }
    require_end();
    return std::move(p_);
  }

 private:
  template <class Item>
  const Item& item(const std::vector<Item>& items, Index index) const {
    require(index < static_cast<Index>(items.size()), "it names an array that it does not declare");
    return items[index];
  }

  void fits(Area area, Index offset, Index extent, bool is_aligned) const {
    require(extent > 0 && offset + extent <= p_.lines[area], "a value lies outside its line");
    require(!is_aligned || offset % kPlaceUnit == 0, "a value is not aligned");
  }

  Program::Constant constant() {
    Program::Constant constant{within(0, kLongestLine), 0};
    fits(kShared, constant.place, kPlaceUnit, true);
    const std::int32_t halves[] = {next(), next()};
    std::memcpy(&constant.value, halves, sizeof constant.value);
    return constant;
  }

  Program::Parameter parameter() {
    const Program::Parameter given{within(1, kMaxLine), within(1, kMaxLine),
                                   within(Program::kPerStep, kLongestLine),
                                   within(0, p_.is_backward) != 0};
    if (given.place >= 0) fits(kShared, given.place, given.rows * given.columns, true);
    return given;
  }

  Program::Sequence sequence() { return {up_to(Timing::kOutput), within(1, kMaxLine)}; }

  Program::State state() {
    const Program::State given{within(0, kLongestLine), within(1, kMaxLine)};
    fits(kStep, given.place, given.width, true);
    return given;
  }

  Operand operand() {
    const Operand given{static_cast<Area>(within(kAbsent, kAreaCount - 1)), within(0, kLongestLine),
                        within(0, 1) != 0};
    require(given.area != kStep || phase_ == kInLoop, "a step's value is used outside the loop");
    return given;
  }

  void reads(const Operand& from, Index extent, bool is_aligned = false) const {
    require(from.area != kAbsent && from.area != kTotals, "an operand cannot be read");
    require(!from.is_scalar, "an operation takes no scalar");
    fits(from.area, from.offset, extent, is_aligned);
  }

  void reads_elementwise(const Operand& from, Index width) const {
    reads({from.area, from.offset, false}, from.is_scalar ? kPlaceUnit : width);
  }

  void writes(const Operand& to, Index extent, bool is_aligned = true) const {
    const bool saves = to.area == kSaved && !p_.is_backward;
    require(saves || to.area == kChunk || to.area == kStep, "a result cannot be written");
    fits(to.area, to.offset, extent, is_aligned);
  }

  Instruction instruction() {
    Instruction i{static_cast<Opcode>(within(0, static_cast<int>(Opcode::kCount) - 1)),
                  within(1, kMaxLine),
                  {within(0, kMaxLine), within(0, kMaxLine), within(0, kMaxLine)},
                  within(0, kMaxLine),
                  operand(),
                  {operand(), operand(), operand()}};
    if (i.opcode < Opcode::kSpread) {
      const int count = i.opcode < Opcode::kAdd ? 1 : i.opcode < Opcode::kMultiplyAdd ? 2 : 3;
      for (int k = 0; k < count; ++k) reads_elementwise(i.from[k], i.width);
      writes(i.to, i.width);
    } else if (i.opcode < Opcode::kProduct) {
      check_along_axis(i);
    } else if (i.opcode < Opcode::kCopy) {
      check_with_parameter(i);
    } else if (i.opcode < Opcode::kBroadcast) {
      check_move(i);
    } else if (i.opcode < Opcode::kMatrixProduct) {
      check_grid(i);
    } else if (i.opcode == Opcode::kMatrixProduct) {
      check_matrix_product(i);
    } else if (i.opcode == Opcode::kStoreOuter) {
      check_store_outer(i);
    } else if (i.opcode < Opcode::kConvolution) {
      read_box(i);
    } else {
      read_convolution(i);
    }
    return i;
  }

  void check_along_axis(const Instruction& i) const {
    const auto [outer, count, inner] = i.sizes;
    const Index reduced = outer * inner;
    require(reduced <= kMaxLine, "a value lies outside its line");
    const bool reduces = i.opcode == Opcode::kSum || i.opcode == Opcode::kMax;
    require(count > 0 && i.width == reduced * (reduces ? 1 : count), "sizes do not agree");
    require(inner == 1 || i.opcode != Opcode::kArgsort, "it sorts along an inner axis");
    reads(i.from[0], reduced * (i.opcode == Opcode::kSpread ? 1 : count));
    writes(i.to, i.width);
  }

  void check_grid(const Instruction& i) const {
    const auto [firsts, middles, count] = i.sizes;
    const Index size = product({firsts, middles, count});
    const auto applied = static_cast<Opcode>(i.variant());
    const bool sums = i.opcode == Opcode::kMultiplySum;
    const bool has_addend = !sums && applied == Opcode::kMultiplyAdd;
    require(sums ? i.variant() < 3 && i.has_axis(0, 2)
                 : has_addend || (applied >= Opcode::kAdd && applied <= Opcode::kDivide),
            "an operation has no such variant");
    require(i.width == (sums ? size / i.sizes[i.variant()] : size), "sizes do not agree");
    for (int k = 0; k < 2 + has_addend; ++k) {
      Index extent = 1;
      for (int axis = 0; axis < 3; ++axis) extent *= i.has_axis(k, axis) ? i.sizes[axis] : 1;
      reads(i.from[k], extent);
    }
    writes(i.to, i.width);
  }

  void check_matrix_product(const Instruction& i) const {
    const auto [rows, depth, columns] = i.sizes;
    require(rows * columns > 0 && i.width % (rows * columns) == 0, "sizes do not agree");
    reads(i.from[0], i.width / columns * depth);
    reads(i.from[1], i.width / rows * depth);
    writes(i.to, i.width);
  }

  void check_store_outer(const Instruction& i) const {
    const auto [number, height, width] = i.sizes;
    const Program::Sequence& array = item(p_.outputs, number);
    require(array.timing == Timing::kRow && phase_ != kInLoop, "it adds to no row's array");
    require(i.width == array.width && i.width == height * width, "sizes do not agree");
    reads(i.from[0], height);
    reads(i.from[1], width);
  }

  void check_with_parameter(Instruction& i) {
    const auto [number, first_row, rows] = i.sizes;
    const Program::Parameter& matrix = item(p_.parameters, number);
    require(matrix.place < 0 && rows > 0 && first_row + rows <= matrix.rows,
            "it names rows that a matrix does not have");
    const bool is_transposed = i.opcode == Opcode::kTransposedProduct;
    const bool slides = i.opcode == Opcode::kSlidingProduct;
    const Index result = is_transposed ? rows
                         : slides      ? whole_places(matrix.columns)
                                       : matrix.columns;
    require(slides ? i.width % result == 0 : i.width == result, "sizes do not agree");
    const Index travel = (i.width / result - 1) * i.stride;
    const bool is_lookup = i.opcode == Opcode::kLookup || i.opcode == Opcode::kLookupGradient;
    require(!matrix.is_per_step() || !(is_lookup || slides), "only products take such a matrix");
    reads(i.from[0], is_lookup ? 1 : is_transposed ? matrix.columns : travel + rows);
    if (i.opcode >= Opcode::kProductGradient) {
      require(matrix.has_gradient, "it adds to a gradient that it does not declare");
      return reads(i.from[1], i.width, true);
    }
    writes(i.to, i.width);
    if (is_lookup) return;
    if (i.from[1].area != kAbsent) reads(i.from[1], i.width, true);
    const auto [found, is_new] =
        matrices_.try_emplace({number, first_row, rows, is_transposed}, p_.matrices.size());
    if (is_new) p_.matrices.push_back({number, first_row, rows, is_transposed});
    i.matrix = found->second;
  }

  void check_move(const Instruction& i) {
    if (i.opcode == Opcode::kLoad || i.opcode == Opcode::kStore) {
      const bool loads = i.opcode == Opcode::kLoad;
      const Program::Sequence& array = item(loads ? p_.inputs : p_.outputs, i.sizes[0]);
      require(i.width == array.width, "sizes do not agree");
      if (loads) return writes(i.to, i.width);
      ++stores_[i.sizes[0]];
      return reads(i.from[0], i.width);
    }
    if (i.opcode == Opcode::kAccumulate) {
      require(i.to.area == kTotals, "a result cannot be written");
      fits(kTotals, i.to.offset, i.width, true);
      reads_elementwise(i.from[0], i.width);
      if (i.from[1].area != kAbsent) reads_elementwise(i.from[1], i.width);
    } else if (i.opcode == Opcode::kCopy) {
      reads(i.from[0], i.width);
      writes(i.to, i.width, /*is_aligned=*/false);
    } else if (i.opcode == Opcode::kCopyRuns) {
      const Index run = i.sizes[0];
      require(run > 0 && i.width % run == 0, "sizes do not agree");
      reads(i.from[0], (i.width / run - 1) * i.stride + run);
      writes(i.to, i.width);
    } else {
      const bool picks = i.opcode == Opcode::kPick;
      reads(i.from[0], picks ? i.sizes[0] : i.width);
      reads(i.from[1], i.width);
      writes(i.to, picks ? i.width : i.sizes[0]);
    }
  }

  Index product(std::initializer_list<Index> factors) const {
    Index total = 1;
    for (Index factor : factors) {
      total *= factor;
      require(0 < total && total <= kMaxLine, "a value lies outside its line");
    }
    return total;
  }

  void read_box(Instruction& i) {
    Box box{i.sizes[0], i.sizes[1], i.sizes[2], {}};
    require(i.stride <= Box::kAxes, "a box has too many axes");
    Index count = box.run, lowest = box.first, end = box.first + box.run;
    for (Index k = Box::kAxes - i.stride; k < Box::kAxes; ++k) {
      const Box::Axis axis = box.axes[k] = {within(1, kMaxLine), within(-kMaxLine, kMaxLine)};
      count = product({count, axis.count});
      (axis.stride < 0 ? lowest : end) += (axis.count - 1) * axis.stride;
    }
    require(count == i.width && lowest >= 0 && end <= box.extent, "sizes do not agree");
    const bool gathers = i.opcode == Opcode::kGather;
    reads(i.from[0], gathers ? box.extent : i.width);
    writes(i.to, gathers ? i.width : box.extent);
    i.layout = p_.boxes.size();
    p_.boxes.push_back(box);
  }

  void read_convolution(Instruction& i) {
    const auto size = [&] { return within(1, kMaxLine); };
    Convolution c{i.opcode, i.sizes[0], i.sizes[1], i.sizes[2], i.stride, size(), size(), {}, 0, 0};
    const Program::Parameter& kernel = item(p_.parameters, c.parameter);
    Index inputs = product({c.images, c.groups, c.channels}), taps = 1;
    Index outputs = product({c.images, kernel.columns});
    for (auto& axis : c.axes) {
      axis = {size(), size(), size(), size(), size(), within(-kMaxLine, kMaxLine)};
      inputs = product({inputs, axis.size}), outputs = product({outputs, axis.places});
      taps = product({taps, axis.taps});
      product({axis.taps, axis.dilation});
    }
    c.kernel_channels = kernel.rows / taps, c.filters = kernel.columns;
    require(kernel.place < 0 && !kernel.is_per_step() && kernel.rows % taps == 0 &&
                c.filters % c.groups == 0 && c.first_channel + c.channels <= c.kernel_channels,
            "it names rows that a matrix does not have");
    const bool is_transposed = i.opcode == Opcode::kTransposedConvolution;
    require(i.width == (is_transposed ? inputs : outputs), "sizes do not agree");
    reads(i.from[0], is_transposed ? outputs : inputs);
    if (i.opcode == Opcode::kConvolutionGradient) {
      require(kernel.has_gradient, "it adds to a gradient that it does not declare");
      reads(i.from[1], i.width);
    } else {
      writes(i.to, i.width);
      const auto [area, offset, is_bias] = i.from[1];
      if (area != kAbsent)
        reads({area, offset, is_bias && is_transposed}, is_bias ? c.filters : i.width);
    }
    i.layout = p_.convolutions.size();
    p_.convolutions.push_back(c);
  }

  Program p_ = {};
  Phase phase_ = kBeforeLoop;
  std::vector<int> stores_;
  std::map<std::tuple<Index, Index, Index, bool>, Index> matrices_;
};

}  // namespace

Program parse(const void* words, Index count) { return Parser(words, count).parse(); }

}  // namespace keras_rnn
