// Step programs: one against a scalar loop, and random ones, which may be refused but never stray.
#include "program/program.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <random>
#include <set>

#include "check.h"
#include "keras_rnn.h"

namespace {

using namespace keras_rnn;
using Words = std::vector<int32_t>;
using Handle = std::unique_ptr<keras_rnn_program, void (*)(keras_rnn_program*)>;

std::mt19937 generator(1);
int below(int end) { return generator() % end; }

struct Source {
  Words header;  // up to the lines
  std::vector<Words> constants, parameters, inputs, outputs, states, phases[kPhaseCount];

  Words words() const {
    Words all = header;
    for (const auto* list :
         {&constants, &parameters, &inputs, &outputs, &states, phases, phases + 1, phases + 2}) {
      all.push_back(list->size());
      for (const Words& item : *list) all.insert(all.end(), item.begin(), item.end());
    }
    return all;
  }
};

Words instruction(Opcode opcode, int width, Words sizes, std::vector<Words> operands) {
  Words words = {static_cast<int32_t>(opcode), width};
  sizes.resize(4);
  operands.resize(4, {kAbsent});
  words.insert(words.end(), sizes.begin(), sizes.end());
  for (Words& operand : operands) {
    operand.resize(3);
    words.insert(words.end(), operand.begin(), operand.end());
  }
  return words;
}

Handle create(const Words& words) {
  keras_rnn_program* program = nullptr;
  const auto status = keras_rnn_program_create(words.data(), words.size() * 4, &program);
  CHECK((status == KERAS_RNN_OK) == (program != nullptr), "%s", keras_rnn_error());
  return {program, keras_rnn_program_destroy};
}

// Random arrays for a program. Each has just its size, for the sanitizers.
template <class Real>
struct Run {
  Run(const Words& words, int64_t batch, int64_t steps, int flags) {
    const Program program = parse(words.data(), words.size());
    pass = {"tested", sizeof(Real), flags & 1, flags & 2, 3,  flags & 4, batch, steps,
            {},       {},           {},        {},        {}, {},        {},    {}};
    if (flags & 8) {
      pass.mask = array({batch, steps}, 1);
      std::generate_n(static_cast<char*>(pass.mask.data), batch * steps, [] { return below(4); });
    }
    const auto sequence = [&](Program::Sequence each) {
      return numbers(each.is_per_row(flags & 4) ? Shape{batch, each.width}
                                                : Shape{batch, steps, each.width});
    };
    for (const auto& each : program.parameters) {
      const Shape shape = {each.is_per_step() ? steps : 1, each.rows, each.columns};
      lists[0].push_back(numbers(shape));
      if (each.has_gradient) lists[5].push_back(numbers(shape));
    }
    for (const auto& each : program.inputs) lists[1].push_back(sequence(each));
    for (const auto& each : program.outputs) lists[3].push_back(sequence(each));
    for (const auto& each : program.states) {
      for (int i : {2, 4}) lists[i].push_back(numbers({batch, each.width}));
    }
    keras_rnn_list* targets[] = {&pass.parameters, &pass.inputs,       &pass.initial_states,
                                 &pass.outputs,    &pass.final_states, &pass.gradients};
    for (int i = 0; i < 6; ++i) *targets[i] = {lists[i].data(), Index(lists[i].size())};
    pass.saved = array({batch, steps, program.stride(kSaved) * Index{sizeof(Real)}}, 1);
  }

  using Shape = std::vector<int64_t>;

  keras_rnn_array array(Shape shape, std::size_t bytes) {
    for (int64_t size : shape) bytes *= size;
    void* data = nullptr;
    CHECK(posix_memalign(&data, 64, bytes + !bytes) == 0, "no memory");
    memory.emplace_back(std::memset(data, 0, bytes), std::free);
    const Shape& kept = shapes.emplace_back(std::move(shape));
    return {data, kept.data(), Index(kept.size())};
  }

  keras_rnn_array numbers(Shape shape) {
    Index count = 1;
    for (int64_t size : shape) count *= size;
    const keras_rnn_array made = array(shape, sizeof(Real));
    std::generate_n(static_cast<Real*>(made.data), count, [] { return below(200) / Real{100}; });
    return made;
  }

  const Real* at(int list, int item) const { return static_cast<Real*>(lists[list][item].data); }

  keras_rnn_pass pass;
  std::vector<keras_rnn_array> lists[6];
  std::vector<Shape> shapes;
  std::vector<std::unique_ptr<void, void (*)(void*)>> memory;
};

// h' = tanh(x W - mean(h) * v), with 5 features and 19 units.
Source example() {
  using O = Opcode;
  const double nineteen = 19;
  Words constant = {32, 0, 0};
  std::memcpy(&constant[1], &nineteen, sizeof nineteen);
  return {{kProgramVersion, 0, 1 << 20, 0, 48, 0, 48, 80},
          {constant},
          {{5, 19, -1, 0}, {1, 19, 0, 0}},
          {{0, 5}},
          {{2, 19}},
          {{0, 19}},
          {{instruction(O::kLoad, 5, {0}, {{kChunk, 0}}),
            instruction(O::kProduct, 19, {0, 0, 5}, {{kChunk, 16}, {kChunk, 0}})},
           {instruction(O::kSum, 1, {1, 19, 1}, {{kStep, 32}, {kStep, 0}}),
            instruction(O::kDivide, 1, {}, {{kStep, 32}, {kStep, 32}, {kShared, 32}}),
            instruction(O::kMultiplySubtract, 19, {},
                        {{kStep, 48}, {kStep, 32, 1}, {kShared, 0}, {kChunk, 16}}),
            instruction(O::kTanh, 19, {}, {{kStep, 0}, {kStep, 48}}),
            instruction(O::kStore, 19, {0}, {{kAbsent}, {kStep, 0}})},
           {}}};
}

void test_example() {
  const Words words = example().words();
  const Index batch = 53, steps = 9;
  const Run<double> run(words, batch, steps, /*flags=*/8);
  CHECK(keras_rnn_program_run(create(words).get(), &run.pass) == KERAS_RNN_OK, "%s",
        keras_rnn_error());
  for (Index row = 0; row < batch; ++row) {
    std::vector<double> h(run.at(2, 0) + row * 19, run.at(2, 0) + row * 19 + 19), output(19);
    for (Index at = row * steps; at < (row + 1) * steps; ++at) {
      double mean = 0;
      for (double each : h) mean += each / 19;
      for (int unit = 0; unit < 19; ++unit) {
        double sum = -mean * run.at(0, 1)[unit];
        for (int k = 0; k < 5; ++k) sum += run.at(1, 0)[at * 5 + k] * run.at(0, 0)[k * 19 + unit];
        if (static_cast<char*>(run.pass.mask.data)[at]) output[unit] = h[unit] = std::tanh(sum);
        CHECK(std::fabs(run.at(3, 0)[at * 19 + unit] - output[unit]) < 1e-13, "step %td", at);
      }
    }
    for (int unit = 0; unit < 19; ++unit) {
      CHECK(std::fabs(run.at(4, 0)[row * 19 + unit] - h[unit]) < 1e-13, "row %td", row);
    }
  }
}

void test_wrong_arrays() {
  const Words words = example().words();
  const Handle program = create(words);
  const auto refuses = [&](const char* cause, auto spoil) {
    Run<float> run(words, 2, 3, /*flags=*/8);
    spoil(run);
    CHECK(keras_rnn_program_run(program.get(), &run.pass) == KERAS_RNN_INVALID_ARGUMENT &&
              std::strstr(keras_rnn_error(), cause),
          "%s: %s", cause, keras_rnn_error());
  };
  refuses("`parameters` must hold 2", [](auto& run) { run.pass.parameters.count = 1; });
  refuses("`parameters` must have shape", [](auto& run) { run.lists[0][0] = run.lists[0][1]; });
  refuses("`inputs` must have shape (2, 3, 5)", [](auto& run) { run.lists[1][0].rank = 2; });
  refuses("`outputs` has a shape, but no", [](auto& run) { run.lists[3][0].data = nullptr; });
  refuses("`outputs` must have shape (2, 19)", [](auto& run) { run.pass.only_last_output = 1; });
  refuses("`mask` must have shape", [](auto& run) { run.pass.steps = 4; });
  refuses("negative", [](auto& run) { run.pass.batch = -2; });
  refuses("instruction set", [](auto& run) { run.pass.instruction_set = nullptr; });
  CHECK(keras_rnn_program_run(nullptr, nullptr) == KERAS_RNN_INVALID_ARGUMENT, "null");
}

void run_somehow(const Words& words, const Handle& program) {
  const auto run = [&](auto number) {
    const Run<decltype(number)> arrays(words, below(6), below(5), below(16));
    const auto status = keras_rnn_program_run(program.get(), &arrays.pass);
    CHECK(status == KERAS_RNN_OK || std::strstr(keras_rnn_error(), "index"), "%s",
          keras_rnn_error());
  };
  below(2) ? run(float{}) : run(double{});
}

void test_damaged_programs() {
  const Words good = example().words();
  for (std::size_t length = 1; length < good.size(); ++length) {
    CHECK(!create({good.begin(), good.begin() + length}), "cut to %zu words", length);
  }
  int refused = 0;
  for (std::size_t at = 0; at < good.size(); ++at) {
    for (int32_t value : {-2, -1, 0, 1, 2, 3, 4, 16, 17, 33, 64, 80, 200, INT32_MAX, INT32_MIN}) {
      Words words = good;
      words[at] = value;
      const Handle program = create(words);
      program ? run_somehow(words, program) : void(++refused);
    }
  }
  CHECK(refused > 1000, "only %d were refused", refused);
}

// Values often end just where their line does, or just beyond.
Words random_instruction(const Source& source) {
  const auto opcode = static_cast<Opcode>(below(static_cast<int>(Opcode::kStore)));
  Words sizes = {1 + below(3), 1 + below(9), 1 + below(3) * below(9)};
  int width = sizes[0] * sizes[2] * (below(2) ? sizes[1] : 1);
  if (opcode >= Opcode::kProduct && opcode < Opcode::kCopy) {
    const Words& matrix = source.parameters[0];
    sizes = {0, below(matrix[0]), 1 + below(matrix[0])};
    width = opcode == Opcode::kTransposedProduct ? sizes[2] : matrix[1];
    if (opcode == Opcode::kSlidingProduct) width = whole_places(width) * (1 + below(3));
  } else if (opcode == Opcode::kLoad) {
    sizes = {0}, width = source.inputs[0][1];
  }
  sizes.resize(3);
  sizes.push_back(below(20));
  std::vector<Words> operands;
  for (int i = 0; i < 4; ++i) {
    const int offsets[] = {0, 16 * below(4), 48 - width + below(2), below(48)};
    operands.push_back({below(kAreaCount + 1) - 1, offsets[below(4)], below(5) == 0});
  }
  return instruction(opcode, width, sizes, operands);
}

void test_random_programs() {
  std::set<int> opcodes;
  for (int i = 0; i < 200; ++i) {
    const int is_backward = below(2), width = 1 + below(48);
    Source source = {{kProgramVersion, is_backward, 1 << 28, below(2) << 28, 48, 48, 48, 48},
                     {{32, 0, 0}},
                     {{1 + below(40), 1 + below(48), -1, is_backward}, {1, width, 0, is_backward}},
                     {{below(3), 1 + below(48)}},
                     {{below(3), width}},
                     {{0, 1 + below(48)}},
                     {}};
    source.phases[kAfterLoop] = {instruction(Opcode::kStore, width, {0}, {{kAbsent}, {kChunk, 0}})};
    for (int tries = 0; tries < 400; ++tries) {
      auto& phase = source.phases[below(kPhaseCount)];
      phase.push_back(random_instruction(source));
      create(source.words()) ? void(opcodes.insert(phase.back()[0])) : phase.pop_back();
    }
    run_somehow(source.words(), create(source.words()));
  }
  CHECK(opcodes.size() == static_cast<int>(Opcode::kStore), "only %zu opcodes", opcodes.size());
}

// Runs one instruction on two operands that end with their line, beside `expected(a, b, column)`.
template <class Expected>
void check_instruction(Opcode opcode, int width, Words sizes, int a_size, int b_size,
                       Expected expected) {
  const int start = whole_places(width), given = whole_places(a_size + b_size);
  const int a = given - a_size, b = a - b_size;
  const auto source = [&](int shift) {
    const Words first = {kChunk, start + a + shift}, second = {kChunk, start + b};
    Source made;
    made.header = {kProgramVersion, 0, 1, 0, 0, 0, start + given, 0};
    made.inputs = {{0, given}}, made.outputs = {{0, width}};
    made.phases[0] = {instruction(Opcode::kLoad, given, {0}, {{kChunk, start}}),
                      instruction(opcode, width, sizes, {{kChunk, 0}, first, second, first}),
                      instruction(Opcode::kStore, width, {0}, {{kAbsent}, {kChunk, 0}})};
    return made;
  };
  CHECK(!create(source(1).words()), "opcode %d reads beyond its line", static_cast<int>(opcode));
  const Words words = source(0).words();
  const auto check = [&](auto number) {
    const Run<decltype(number)> run(words, 2, 1, /*flags=*/0);
    CHECK(keras_rnn_program_run(create(words).get(), &run.pass) == KERAS_RNN_OK, "%s",
          keras_rnn_error());
    for (int at = 0; at < 2 * width; ++at) {
      const auto* line = run.at(1, 0) + at / width * given;
      const double wanted = expected(line + a, line + b, at % width);
      CHECK(std::fabs(run.at(3, 0)[at] - wanted) <= 1e-5 * wanted, "opcode %d on %d, %d, %d: %d",
            static_cast<int>(opcode), sizes[0], sizes[1], sizes[2], at);
    }
  };
  below(2) ? check(float{}) : check(double{});
}

void test_grids() {
  for (int round = 0; round < 300; ++round) {
    const int shape[] = {1 + below(4), 1 + below(20), below(2) ? 1 + below(90) : 2 << below(6)};
    const int size = shape[0] * shape[1] * shape[2], a_axes = below(8), b_axes = below(8);
    // The place in an operand that has only these axes.
    const auto place = [&](int axes, int column) {
      int found = 0;
      for (int axis = 2, stride = 1; axis >= 0; column /= shape[axis--]) {
        if (axes >> axis & 1) found += column % shape[axis] * stride, stride *= shape[axis];
      }
      return found;
    };
    const auto sizes = [&](int variant, int axes) {
      return Words{shape[0], shape[1], shape[2], variant | axes << 8 | b_axes << 11 | axes << 14};
    };
    const auto extent = [&](int axes) { return place(axes, size - 1) + 1; };
    check_instruction(Opcode::kBroadcast, size, sizes(int(Opcode::kMultiplyAdd), a_axes),
                      extent(a_axes), extent(b_axes), [&](auto* a, auto* b, int k) {
                        return a[place(a_axes, k)] * (1.0 + b[place(b_axes, k)]);
                      });
    const int axis = below(3), inner = axis == 2 ? 1 : axis == 1 ? shape[2] : size / shape[0];
    const auto sum = [&](int k, auto term) {
      double total = 0;
      for (int j = 0; j < shape[axis]; ++j) {
        total += term((k / inner * shape[axis] + j) * inner + k % inner);
      }
      return total;
    };
    check_instruction(
        Opcode::kMultiplySum, size / shape[axis], sizes(axis, a_axes | 4), extent(a_axes | 4),
        extent(b_axes), [&](auto* a, auto* b, int k) {
          return sum(k, [&](int at) { return a[place(a_axes | 4, at)] * b[place(b_axes, at)]; });
        });
    const Words along = {size / shape[axis] / inner, shape[axis], inner};
    check_instruction(Opcode::kSum, size / shape[axis], along, size, 1,
                      [&](auto* a, auto*, int k) { return sum(k, [&](int at) { return a[at]; }); });
    check_instruction(Opcode::kSpread, size, along, size / shape[axis], 1,
                      [&](auto* a, auto*, int k) { return a[place(7 ^ 1 << axis, k)]; });
  }
}

void test_matrix_products() {
  for (int round = 0; round < 40; ++round) {
    const int rows = 1 + below(60), depth = 1 + below(80), columns = 1 + below(80);
    const int groups = 1 + below(2), variant = round % 4;
    const auto expected = [&](auto* a, auto* b, int at) {
      const int group = at / (rows * columns), i = at / columns % rows, j = at % columns;
      a += group * rows * depth, b += group * depth * columns;
      double total = 0;
      for (int k = 0; k < depth; ++k) {
        total += a[variant & 1 ? k * rows + i : i * depth + k] *
                 b[variant & 2 ? j * depth + k : k * columns + j];
      }
      return total;
    };
    check_instruction(Opcode::kMatrixProduct, groups * rows * columns,
                      {rows, depth, columns, variant}, groups * rows * depth,
                      groups * depth * columns, expected);
  }
}

// A row's array gets the outer products of x and x W, where W is another at each step.
void test_outer_products_and_a_matrix_for_each_step() {
  using O = Opcode;
  Source source = {
      {kProgramVersion, 0, 1, 0, 0, 0, 48, 0},
      {},
      {{5, 19, Program::kPerStep, 0}},
      {{0, 5}},
      {{1, 5 * 19}},
      {},
      {{instruction(O::kLoad, 5, {0}, {{kChunk, 32}}),
        instruction(O::kProduct, 19, {0, 0, 5}, {{kChunk, 0}, {kChunk, 32}}),
        instruction(O::kStoreOuter, 5 * 19, {0, 5, 19}, {{kAbsent}, {kChunk, 32}, {kChunk, 0}})}}};
  const Index batch = 53, steps = 9;
  const Run<double> run(source.words(), batch, steps, /*flags=*/8);
  CHECK(keras_rnn_program_run(create(source.words()).get(), &run.pass) == KERAS_RNN_OK, "%s",
        keras_rnn_error());
  for (Index at = 0; at < batch * 5 * 19; ++at) {
    double total = 0;
    for (Index step = 0, entry = at / (5 * 19) * steps; step < steps; ++step, ++entry) {
      const double *x = run.at(1, 0) + entry * 5, *w = run.at(0, 0) + step * 5 * 19 + at % 19;
      const bool is_valid = static_cast<char*>(run.pass.mask.data)[entry];
      for (int k = 0; is_valid && k < 5; ++k) total += x[at / 19 % 5] * x[k] * w[k * 19];
    }
    CHECK(std::fabs(run.at(3, 0)[at] - total) < 1e-11, "number %td", at);
  }
  source.phases[0][1][0] = static_cast<int>(O::kLookup);
  CHECK(!create(source.words()), "a lookup takes a matrix for each step");
}

}  // namespace

void test_programs() {
  test_grids();
  test_matrix_products();
  test_outer_products_and_a_matrix_for_each_step();
  test_example();
  test_wrong_arrays();
  test_damaged_programs();
  test_random_programs();
}
