// Convolutions and boxes against scalar loops. Damaged ones may be refused, but never stray.
#include "program/convolution.h"

#include <cmath>
#include <random>
#include <set>
#include <stdexcept>
#include <tuple>

#include "check.h"

namespace {

using namespace keras_rnn;
using Words = std::vector<int32_t>;
template <class Real>
using Arrays = std::vector<std::vector<Real>>;

std::mt19937 generator(2);
Index below(Index end) { return generator() % end; }
Index one_of(std::initializer_list<Index> items) { return items.begin()[below(items.size())]; }

// A backward program without states. Its chunk line holds the inputs and then the outputs.
class Source {
 public:
  Source(std::vector<Index> inputs, std::vector<Index> outputs) : inputs_(inputs.size()) {
    for (const auto& widths : {inputs, outputs}) {
      for (Index width : widths) widths_.push_back(width);
    }
    for (Index i = 0; i < inputs_; ++i) add(Opcode::kLoad, widths_[i], {i, 0, 0, 0}, {i, -1, -1});
  }

  // The operands are numbers of arrays, or -1. Sizes beyond the fourth follow them.
  void add(Opcode opcode, Index width, std::vector<Index> sizes, std::vector<Index> operands,
           bool has_bias = false) {
    append(code_, {static_cast<Index>(opcode), width, sizes[0], sizes[1], sizes[2], sizes[3]});
    operands.push_back(-1);
    for (int k = 0; k < 4; ++k) {
      const bool is_absent = operands[k] < 0;
      append(code_, {is_absent ? kAbsent : kChunk, place(operands[k]), k == 2 && has_bias});
    }
    append(code_, {sizes.begin() + 4, sizes.end()});
    ++count_;
  }

  // The work that it declares is enough for any number of threads.
  Words words(Index kernel_rows, Index kernel_columns) {
    const Index arrays = widths_.size();
    for (Index i = inputs_; i < arrays; ++i) {
      add(Opcode::kStore, widths_[i], {i - inputs_, 0, 0, 0}, {-1, i, -1});
    }
    Words all;
    append(all, {kProgramVersion, 1, 1 << 30, 1 << 30, 0, 0, place(arrays), 1024});
    append(all, {0, 1, kernel_rows, kernel_columns, -1, 1});
    for (Index i = 0; i < arrays; ++i) {
      if (i == 0 || i == inputs_) append(all, {i == 0 ? inputs_ : arrays - inputs_});
      append(all, {0, widths_[i]});
    }
    append(all, {1, 0, 1024, count_});  // A team takes no more members than a state has lines.
    all.insert(all.end(), code_.begin(), code_.end());
    append(all, {0, 0});
    return all;
  }

 private:
  static void append(Words& to, const std::vector<Index>& words) {
    for (Index word : words) to.push_back(word);
  }

  Index place(Index array) const {
    Index total = 0;
    for (Index i = 0; i < array; ++i) total += whole_places(widths_[i]);
    return total;
  }

  const Index inputs_;
  std::vector<Index> widths_;
  Words code_;
  Index count_ = 0;
};

template <class Real>
struct Run {
  Run(const Words& words, Index batch, Index steps, int threads) {
    const Program program = parse(words.data(), words.size());
    const auto random = [](Index count) {
      std::vector<Real> made(count);
      for (Real& number : made) number = below(2001) / Real{1000} - 1;
      return made;
    };
    const Program::Parameter& matrix = program.parameters[0];
    kernel = random(matrix.rows * matrix.columns), gradient = random(kernel.size());
    for (const auto& each : program.inputs) inputs.push_back(random(batch * steps * each.width));
    for (const auto& each : program.outputs) outputs.push_back(random(batch * steps * each.width));
    // The first row is all zeros, and the second has some empty windows.
    if (batch > 1) std::fill_n(inputs[0].begin(), program.inputs[0].width * 8 / 5, Real{0});
    std::vector<Real> first(batch * program.states[0].width), last = first;
    Pass<Real> pass;
    pass.options.threads = threads;
    pass.batch = batch, pass.steps = steps;
    pass.parameters = {kernel.data()}, pass.gradients = {gradient.data()};
    pass.initial_states = {first.data()}, pass.final_states = {last.data()};
    for (auto& each : inputs) pass.inputs.push_back(each.data());
    for (auto& each : outputs) pass.outputs.push_back(each.data());
    find_interpreter<Real>("tested")(program, pass);
  }

  std::vector<Real> kernel, gradient;
  Arrays<Real> inputs, outputs;
};

template <class Real>
void check_close(const std::vector<Real>& actual, const std::vector<double>& expected,
                 const char* name) {
  double largest = 1;
  for (double number : expected) largest = std::max(largest, std::fabs(number));
  for (std::size_t i = 0; i < expected.size(); ++i) {
    CHECK(std::fabs(actual[i] - expected[i]) <= largest * (sizeof(Real) == 4 ? 1e-5 : 1e-13),
          "%s[%zu] is %g, not %g", name, i, double{actual[i]}, expected[i]);
  }
}

Index places(const Convolution& c) {
  return c.images * c.axes[0].places * c.axes[1].places * c.axes[2].places;
}

// The inputs are x, the result's gradient and two addends. The outputs are y and x's gradient.
Words convolving(const Convolution& c, bool adds, bool has_bias) {
  const Index x = c.inputs(), y = places(c) * c.filters;
  std::vector<Index> sizes = {0, c.first_channel, c.channels, c.most_points, c.images, c.groups};
  Index taps = 1;
  for (const auto& a : c.axes) {
    for (Index word : {a.size, a.places, a.taps, a.dilation, a.stride, a.before}) {
      sizes.push_back(word);
    }
    taps *= a.taps;
  }
  Source source({x, y, has_bias ? c.filters : y, x}, {y, x});
  source.add(Opcode::kConvolution, y, sizes, {4, 0, adds ? 2 : -1}, has_bias);
  source.add(Opcode::kTransposedConvolution, x, sizes, {5, 1, adds ? 3 : -1});
  source.add(Opcode::kConvolutionGradient, y, sizes, {-1, 0, 1});
  return source.words(taps * c.kernel_channels, c.filters);
}

template <class Real>
void check_convolution(const Convolution& c, Index batch, Index steps, int threads) {
  const bool adds = below(3), has_bias = below(2);
  const Run<Real> run(convolving(c, adds, has_bias), batch, steps, threads);
  const auto &x = run.inputs[0], &d = run.inputs[1];
  std::vector<double> y(d.size()), dx(x.size()), dw(run.kernel.size());
  for (std::size_t i = 0; adds && i < dx.size(); ++i) dx[i] = run.inputs[3][i];
  const Index taps = dw.size() / c.filters / c.kernel_channels, width = c.filters / c.groups;
  for (Index place = 0; place < batch * steps * places(c); ++place) {
    for (Index k = 0; adds && k < c.filters; ++k) {
      y[place * c.filters + k] =
          run.inputs[2][(has_bias ? place / places(c) : place) * c.filters + k];
    }
    for (Index tap = 0; tap < taps; ++tap) {
      Index other_places = place, other_taps = tap, met = 0, pitch = 1;
      bool is_inside = true;
      for (const auto& a : {c.axes[2], c.axes[1], c.axes[0]}) {
        const Index at = other_places % a.places * a.stride + other_taps % a.taps * a.dilation;
        is_inside &= at >= a.before && at - a.before < a.size;
        met += (at - a.before) * pitch;
        other_places /= a.places, other_taps /= a.taps, pitch *= a.size;
      }
      met += other_places * pitch;
      for (Index channel = 0; is_inside && channel < c.groups * c.channels; ++channel) {
        const Index i = met * c.groups * c.channels + channel, first = channel / c.channels * width;
        const Index row = tap * c.kernel_channels + c.first_channel + channel % c.channels;
        for (Index k = first; k < first + width; ++k) {
          const Index o = place * c.filters + k, w = row * c.filters + k;
          y[o] += double{x[i]} * run.kernel[w];
          dx[i] += double{d[o]} * run.kernel[w];
          dw[w] += double{x[i]} * d[o];
        }
      }
    }
  }
  check_close(run.outputs[0], y, "y");
  check_close(run.outputs[1], dx, "dx");
  check_close(run.gradient, dw, "dw");
}

Convolution random_convolution(bool suits_tiles) {
  Convolution c = {};
  c.most_points = one_of({4, 6, 6}), c.images = one_of({1, 1, 2});
  c.groups = suits_tiles ? 1 : one_of({1, 1, 2, 21});
  c.channels = suits_tiles ? one_of({8, 13, 16, 17}) : one_of({1, 1, 3, 16});
  c.first_channel = below(2), c.kernel_channels = c.first_channel + c.channels + below(2);
  c.filters = c.groups * (c.groups > 1 ? one_of({1, 1, 5}) : one_of({1, 7, 16, 35}));
  const Index rank = 1 + below(3), taps = one_of({3, 3, 5});
  for (int k = 0; k < 3; ++k) {
    auto& a = c.axes[k] = {1, 1, 1, 1, 1, 0};
    if (k < 3 - rank) continue;
    const bool is_tiled = suits_tiles && (k == 2 || (k == 1 && below(4)));
    a.taps = is_tiled ? taps : 1 + below(3);
    if (!is_tiled) a.dilation = one_of({1, 1, 2}), a.stride = one_of({1, 1, 2});
    a.size = is_tiled ? 6 + below(rank == 1 ? 40 : 7) : 1 + below(5), a.before = below(4) - 1;
    a.places = std::max<Index>(a.size / a.stride + below(3) - 1, 1);
  }
  return c;
}

void test_random_convolutions() {
  using namespace KERAS_RNN_TARGET;
  std::set<std::tuple<Index, Index, bool>> tiles;
  for (int i = 0; i < 160; ++i) {
    const Convolution c = random_convolution(i % 2);
    const Index batch = one_of({1, 1, 3}), steps = 3;
    const int threads = one_of({1, 3});
    below(2) ? check_convolution<float>(c, batch, steps, threads)
             : check_convolution<double>(c, batch, steps, threads);
    if (const Index points = choose_points(c, batch * steps, 1)) {
      tiles.insert({points, c.axes[2].taps, may_tile(c, 1)});
    }
  }
  CHECK(tiles.size() == 6, "only %zu kinds of tiles", tiles.size());
}

// These have several blocks and strips, and enough work for each member of a team.
void test_large_convolutions() {
  for (Index most_points : {0, 6}) {
    const Convolution::Axis flat{1, 1, 1, 1, 1, 0}, same{39, 39, 3, 1, 1, 1};
    const Convolution c{{}, 0, 0, 9, most_points, 1, 1, {flat, same, same}, 9, 100};
    for (int threads : {1, 3}) check_convolution<float>(c, 1, 1, threads);
  }
  const Convolution::Axis flat{1, 1, 1, 1, 1, 0}, line{30, 30, 1, 1, 1, 0};
  check_convolution<float>({{}, 0, 0, 5, 0, 1, 1, {flat, flat, line}, 5, 1100}, 2, 2, 1);
}

// The box has 3 x 2 runs of 5 among 40 numbers. It goes backwards, and its runs overlap.
Words moving() {
  const std::vector<Index> box = {24, 40, 5, 2, 3, -11, 2, 3};
  Source source({40, 30}, {30, 40});
  source.add(Opcode::kGather, 30, box, {2, 0, -1});
  source.add(Opcode::kScatter, 30, box, {3, 1, -1});
  source.add(Opcode::kPlace, 6, {0, 30, 2, 1, 3, 10}, {2, 1, -1});
  return source.words(1, 1);
}

void test_boxes() {
  const Run<float> run(moving(), 1, 1, 1);
  std::vector<double> gathered(30), scattered(40);
  for (int i = 0; i < 30; ++i) {
    const int at = 24 - i / 10 * 11 + i / 5 % 2 * 3 + i % 5;
    gathered[i] = i % 10 < 2 ? run.inputs[1][i / 10 * 2 + i % 10] : run.inputs[0][at];
    scattered[at] += run.inputs[1][i];
  }
  check_close(run.outputs[0], gathered, "gathered");
  check_close(run.outputs[1], scattered, "scattered");
}

void test_damaged(const Words& good) {
  int refused = 0;
  for (std::size_t at = 0; at < good.size(); ++at) {
    for (int32_t value : {-12, -1, 0, 1, 2, 3, 5, 16, 41, INT32_MAX, INT32_MIN}) {
      Words words = good;
      words[at] = value;
      try {
        const Program program = parse(words.data(), words.size());
        const auto is_input = [](auto each) { return each.timing == Timing::kInput; };
        const bool has_these_arrays =
            program.parameters.size() == 1 && program.states.size() == 1 &&
            !program.lines[kSaved] &&
            std::all_of(program.inputs.begin(), program.inputs.end(), is_input);
        if (has_these_arrays) Run<float>(words, 2, 2, 1);
      } catch (const std::invalid_argument&) {
        ++refused;
      }
    }
  }
  CHECK(refused > 500, "only %d were refused", refused);
}

}  // namespace

void test_convolutions() {
  test_random_convolutions();
  test_large_convolutions();
  test_boxes();
  test_damaged(moving());
  const Convolution::Axis flat{1, 1, 1, 1, 1, 0}, same{8, 8, 3, 1, 1, 1}, odd{5, 2, 2, 2, 2, 0};
  test_damaged(convolving({{}, 0, 0, 8, 6, 1, 1, {flat, same, same}, 8, 6}, true, true));
  test_damaged(convolving({{}, 0, 1, 2, 0, 2, 3, {odd, flat, odd}, 3, 6}, true, false));
}
