// Whole sequences, forward and backward, over random configurations.
#include <algorithm>
#include <limits>
#include <random>

#include "buffer.h"
#include "check.h"
#include "lender.h"
#include "oracle.h"
#include "threads.h"

namespace keras_rnn::KERAS_RNN_TARGET {
template <class Real>
const Kernel<Real>* find_cell(std::string_view);
}

namespace {

using namespace keras_rnn;
using oracle::Array;

struct Cell {
  const char* name;
  Index states, gates;
};
constexpr Cell kCells[] = {
    {"gru", 1, 3}, {"gru_reset_before", 1, 3}, {"lstm", 2, 4}, {"rnn", 1, 1}};

struct Sizes {
  Index batch, steps, features, units;
};

Array random_array(std::mt19937& random, Index size, double scale) {
  Array array(size);
  for (auto& item : array) item.value = static_cast<float>(scale * (random() / 2147483648.0 - 1));
  return array;
}

oracle::Case draw_case(std::mt19937& random, Cell cell, Sizes sizes, bool is_smooth) {
  const auto [batch, steps, features, units] = sizes;
  oracle::Case c{};
  c.cell = cell.name, c.states = cell.states, c.gates = cell.gates;
  c.batch = batch, c.steps = steps, c.features = features, c.units = units;
  // In a large case, some unit would land within rounding of a kink.
  if (!is_smooth) c.options.activation = static_cast<Activation>(random() % 5);
  if (!is_smooth && random() % 2) c.options.gate_activation = Activation::kHardSigmoid;
  c.options.go_backwards = random() % 2;
  c.options.zero_output_for_mask = random() % 2;
  c.options.threads = 1 + random() % 6;
  c.x = random_array(random, batch * steps * features, 2);
  c.initial_states = random_array(random, c.states * batch * units, 1);
  c.kernel = random_array(random, features * c.gates * units, 2 / std::sqrt(features + 1));
  c.recurrent_kernel = random_array(random, units * c.gates * units, 1 / std::sqrt(units));
  c.bias = random_array(random, random() % 3 * c.gates * units, 1);
  const Index dropout_counts[] = {0, 0, 1, c.gates};
  c.input_dropout = random_array(random, dropout_counts[random() % 4] * batch * features, 1);
  c.recurrent_dropout = random_array(random, dropout_counts[random() % 4] * batch * units, 1);
  c.mask.resize(random() % 2 * batch * steps);
  for (auto& keep : c.mask) keep = random() % 3 != 0;
  if (random() % 3 == 0) {  // the kernel has a shortcut for this
    for (Index i = 0; i < batch * units; ++i) c.initial_states[i].value = 0;
  }
  if (random() % 3 == 0) {  // and for inputs that are mostly zeros, in some chunks or in all
    const Index dense_row = random() % (2 * batch * steps + 1);
    for (Index i = 0; i < batch * steps * features; ++i) {
      const Index row = i / features;
      if (row != dense_row && (i + 7 * row) % 13 != 0) c.x[i].value = 0;
    }
  }
  return c;
}

template <class Real>
std::vector<Real> values(const Array& array) {
  std::vector<Real> result;
  for (const auto& item : array) result.push_back(item.value);
  return result;
}

// NaN, so that a number which the kernel leaves unwritten fails its check.
template <class Real>
std::vector<Real> unwritten(std::size_t size) {
  return std::vector<Real>(size, std::numeric_limits<Real>::quiet_NaN());
}

// The states in an array of shape (states, B, H).
template <class Real>
States<Real> split(const oracle::Case& c, Real* array) {
  States<Real> states = {};
  for (Index i = 0; i < c.states; ++i) states[i] = array + i * c.batch * c.units;
  return states;
}

// Both passes of the kernel, for random gradients of its results.
template <class Real>
struct Passes {
  std::vector<Real> outputs, final_state, d_outputs, d_state, gradients[5];
  Tally forward, backward;
};

std::array<Array*, 5> sources_of(oracle::Case& c) {
  return {&c.x, &c.initial_states, &c.kernel, &c.recurrent_kernel, &c.bias};
}

template <class Function>
Tally count(Function function) {
  const Tally before = tally();
  function();
  return {tally().hires - before.hires, tally().barriers - before.barriers};
}

template <class Real>
Passes<Real> run_passes(oracle::Case& c, std::mt19937 random) {
  const auto& kernel = *KERAS_RNN_TARGET::find_cell<Real>(c.cell);
  CHECK(kernel.states == c.states && kernel.gates == c.gates, "%s", c.cell.c_str());
  Passes<Real> passes;
  auto& gradients = passes.gradients;
  std::vector<Real> inputs[5];
  for (int i = 0; i < 5; ++i) {
    inputs[i] = values<Real>(*sources_of(c)[i]);
    gradients[i] = unwritten<Real>(inputs[i].size());
  }
  const auto input_dropout = values<Real>(c.input_dropout);
  const auto recurrent_dropout = values<Real>(c.recurrent_dropout);
  const auto dropout = [&](const std::vector<Real>& factors, Index width) {
    return Dropout<Real>{factors.data(),
                         Index(factors.size()) / std::max<Index>(c.batch * width, 1)};
  };
  const Problem<Real> problem{c.options,
                              c.batch,
                              c.steps,
                              c.features,
                              c.units,
                              inputs[0].data(),
                              split<const Real>(c, inputs[1].data()),
                              inputs[2].data(),
                              inputs[3].data(),
                              inputs[4].data(),
                              Index(c.bias.size()) / (c.gates * c.units),
                              c.mask.empty() ? nullptr : c.mask.data(),
                              dropout(input_dropout, c.features),
                              dropout(recurrent_dropout, c.units)};

  auto& outputs = passes.outputs = unwritten<Real>(c.batch * c.steps * c.units);
  auto& final_state = passes.final_state = unwritten<Real>(c.initial_states.size());
  auto inferred_state = final_state;
  const Buffer saved(c.batch * c.steps * kernel.saved_width(c.units) * sizeof(Real));
  passes.forward = count([&] {
    kernel.forward(problem, {outputs.data(), split(c, final_state.data()), saved.as<Real>()});
  });
  kernel.forward(problem, {nullptr, split(c, inferred_state.data()), nullptr});
  CHECK(inferred_state == final_state, "%s", c.cell.c_str());

  const auto& d_outputs = passes.d_outputs = values<Real>(random_array(random, outputs.size(), 1));
  const auto& d_state = passes.d_state = values<Real>(random_array(random, final_state.size(), 1));
  passes.backward = count([&] {
    kernel.backward(problem,
                    {outputs.data(), saved.as<Real>(), d_outputs.data(), split(c, d_state.data()),
                     gradients[0].data(), split(c, gradients[1].data()), gradients[2].data(),
                     gradients[3].data(), gradients[4].data()});
  });
  return passes;
}

template <class Real>
void check_case(int seed, Cell cell, Sizes sizes, bool is_smooth) {
  const double tolerance = sizeof(Real) == 4 ? 2e-5 : 1e-12;
  std::mt19937 random(seed);
  oracle::Case c = draw_case(random, cell, sizes, is_smooth);
  const auto sources = sources_of(c);
  const Passes<Real> passes = run_passes<Real>(c, std::mt19937(random()));
  const auto& gradients = passes.gradients;

  // Along a random direction in each source, the gradient must give the oracle's slope.
  for (int source = 0; source < 5; ++source) {
    const Array direction = random_array(random, sources[source]->size(), 1);
    double slope = 0, squares = 0, expected_slope = 0;
    for (std::size_t i = 0; i < direction.size(); ++i) {
      (*sources[source])[i].slope = direction[i].value;
      slope += gradients[source][i] * direction[i].value;
      squares += std::pow(gradients[source][i], 2);
    }
    Array expected_outputs, expected_state;
    c.run(expected_outputs, expected_state);
    const auto compare = [&](const auto& actual, const Array& expected, const auto& weights) {
      for (std::size_t i = 0; i < actual.size(); ++i) {
        const double value = expected[i].value;
        CHECK(std::fabs(actual[i] - value) <= tolerance * (1 + std::fabs(value)),
              "seed %d: %g is not %g", seed, actual[i], value);
        expected_slope += weights[i] * expected[i].slope;
      }
    };
    compare(passes.outputs, expected_outputs, passes.d_outputs);
    compare(passes.final_state, expected_state, passes.d_state);
    CHECK(std::fabs(slope - expected_slope) <= tolerance * (1 + std::sqrt(squares)),
          "seed %d, source %d: slope %g is not %g", seed, source, slope, expected_slope);
    for (auto& item : *sources[source]) item.slope = 0;
  }
}

// Sizes that keep many threads busy are beyond the oracle, so one thread stands in for it.
void check_many_threads(int seed, Cell cell, Sizes sizes) {
  std::mt19937 random(seed);
  oracle::Case c = draw_case(random, cell, sizes, /*is_smooth=*/true);
  c.options.threads = 1;
  const Passes<double> expected = run_passes<double>(c, random);
  const Index threads = c.options.threads = seed % 2 ? 16 : 64;
  const Passes<double> actual = run_passes<double>(c, random);
  CHECK(actual.outputs == expected.outputs, "seed %d", seed);
  for (int source = 0; source < 5; ++source) {
    for (std::size_t i = 0; i < expected.gradients[source].size(); ++i) {
      CHECK(std::fabs(actual.gradients[source][i] - expected.gradients[source][i]) < 1e-10,
            "seed %d, source %d", seed, source);
    }
  }
  // A worker is hired to pack, to run the steps and to sum, and never for a single product.
  for (const Tally& pass : {actual.forward, actual.backward}) {
    CHECK(pass.hires >= 2 && pass.hires <= 4 * threads, "seed %d: %td", seed, pass.hires);
  }
}

// With fewer, as many and more threads than it asks for.
void check_borrowed_threads(int seed, Cell cell, Sizes sizes) {
  std::mt19937 random(seed);
  oracle::Case c = draw_case(random, cell, sizes, /*is_smooth=*/true);
  c.options.threads = 4;
  const Passes<float> expected = run_passes<float>(c, random);
  const Lender lenders[] = {lend<2>, lend<4>, lend<7>};
  borrow_threads_from(lenders[seed % 3]);
  const int before = borrowings;
  const Passes<float> actual = run_passes<float>(c, random);
  borrow_threads_from(nullptr);
  CHECK(borrowings > before, "seed %d", seed);
  CHECK(actual.outputs == expected.outputs, "seed %d", seed);
  for (int source = 0; source < 5; ++source) {
    CHECK(actual.gradients[source] == expected.gradients[source], "seed %d, %d", seed, source);
  }
}

}  // namespace

void test_sequences() {
  std::mt19937 random(0);
  const auto below = [&](Index limit) { return static_cast<Index>(random() % limit); };
  int seed = 0;
  const auto check_cells = [&](Sizes sizes, bool is_smooth) {
    for (const Cell& cell : kCells) {
      (below(2) ? check_case<float> : check_case<double>)(seed++, cell, sizes, is_smooth);
    }
  };
  for (int i = 0; i < 120; ++i) {
    const Sizes sizes{below(11), below(7), below(20), 1 + below(i % 5 ? 20 : 70)};
    check_cells(sizes, /*is_smooth=*/false);
  }
  // Several groups, several chunks, threads by rows, by columns, by both and by overlap, deep
  // products.
  const Sizes large[] = {{110, 9, 9, 33},  {1, 900, 20, 40},  {2, 2, 4200, 9},  {5, 150, 20, 40},
                         {1, 12, 30, 330}, {13, 3, 530, 290}, {1, 700, 24, 48}, {1, 1500, 8, 33}};
  for (const Sizes& sizes : large) check_cells(sizes, /*is_smooth=*/true);
  // Many parts, one team, and several teams with members that get fewer units than others.
  const Sizes wide[] = {{70, 60, 9, 40}, {2, 40, 30, 420}, {40, 24, 20, 250}};
  for (const Sizes& sizes : wide) {
    for (const Cell& cell : kCells) check_many_threads(seed++, cell, sizes);
    ++seed;
  }
  for (const Sizes& sizes : {Sizes{40, 60, 9, 40}, {2, 20, 30, 420}, {1, 1500, 24, 48}}) {
    for (const Cell& cell : {kCells[1], kCells[2]}) check_borrowed_threads(seed++, cell, sizes);
  }
}
