// The C API of step programs. Every array is checked here against what the program declares.
#include "../checks.h"
#include "../platform.h"
#include "program.h"

struct keras_rnn_program {
  keras_rnn::Program program;
  std::vector<int64_t> output_widths, output_timings, gradient_parameters;
};

namespace keras_rnn {
namespace {

// An array that begins with these axes, and has `width` numbers in the others.
void* checked_data(const char* name, const Array& array, const Shape& leading, Index width) {
  const Shape shape = shape_of(array);
  const bool fits = shape.size() >= leading.size() &&
                    std::equal(leading.begin(), leading.end(), shape.begin()) &&
                    std::all_of(shape.begin(), shape.end(), [](auto size) { return size >= 0; }) &&
                    checked_product({shape.begin() + leading.size(), shape.end()}) == width;
  Shape expected = leading;
  expected.push_back(width);
  if (!fits) reject(name, array, describe(expected));
  if (checked_product(expected) > 0) require_data(name, array);
  return array.data;
}

// Calls check(an array, what the program declares of it) for each, and lists the results.
template <class Item, class Declared, class Check>
std::vector<Item*> checked_list(const char* name, const keras_rnn_list& list,
                                const std::vector<Declared>& declared, Check check) {
  if ((list.items ? list.count : 0) != static_cast<Index>(declared.size())) {
    throw std::invalid_argument(std::string("`") + name + "` must hold " +
                                std::to_string(declared.size()) +
                                " arrays. Received: " + std::to_string(list.count));
  }
  std::vector<Item*> pointers;
  for (std::size_t i = 0; i < declared.size(); ++i) {
    pointers.push_back(static_cast<Item*>(check(name, list.items[i], declared[i])));
  }
  return pointers;
}

template <class Real>
Pass<Real> checked_pass(const keras_rnn_program& handle, const keras_rnn_pass& given) {
  const Program& program = handle.program;
  const Index batch = given.batch, steps = given.steps;
  if (batch < 0 || steps < 0) throw std::invalid_argument("`batch` or `steps` is negative.");
  checked_product({batch, steps});
  const auto parameter = [&](const char* name, const Array& array, Program::Parameter declared) {
    return checked_data(name, array, declared.is_per_step() ? Shape{steps} : Shape{},
                        declared.rows * declared.columns);
  };
  const auto gradient = [&](const char* name, const Array& array, Index number) {
    return parameter(name, array, program.parameters[number]);
  };
  const auto sequence = [&](const char* name, const Array& array, Program::Sequence declared) {
    const bool is_per_row = declared.is_per_row(given.only_last_output);
    return checked_data(name, array, is_per_row ? Shape{batch} : Shape{batch, steps},
                        declared.width);
  };
  const auto state = [&](const char* name, const Array& array, Program::State declared) {
    return checked_data(name, array, {batch}, declared.width);
  };

  Pass<Real> pass;
  pass.options.go_backwards = given.go_backwards;
  pass.options.zero_output_for_mask = given.zero_output_for_mask;
  pass.options.threads = checked_threads(given.threads);
  pass.only_last_output = given.only_last_output;
  pass.batch = batch, pass.steps = steps;
  if (is_given(given.mask)) {
    pass.mask = static_cast<unsigned char*>(checked_data("mask", given.mask, {batch, steps}, 1));
  }
  pass.parameters =
      checked_list<const Real>("parameters", given.parameters, program.parameters, parameter);
  pass.inputs = checked_list<const Real>("inputs", given.inputs, program.inputs, sequence);
  pass.initial_states =
      checked_list<const Real>("initial_states", given.initial_states, program.states, state);
  pass.outputs = checked_list<Real>("outputs", given.outputs, program.outputs, sequence);
  pass.final_states = checked_list<Real>("final_states", given.final_states, program.states, state);
  pass.gradients =
      checked_list<Real>("gradients", given.gradients, handle.gradient_parameters, gradient);
  if (const Index bytes = program.stride(kSaved) * sizeof(Real)) {
    pass.saved = static_cast<Real*>(checked_data("saved", given.saved, {batch, steps}, bytes));
    require_aligned(pass.saved);
  }
  return pass;
}

// A framework may map a large array afresh for each call, as XLA does. Faulting in its small pages
// would take longer than the steps that fill them.
void prepare_to_fill(void* data, Index bytes) {
  constexpr Index kPage = platform::kHugePage;
  if (kPage == 0 || bytes < 2 * kPage) return;
  const Index before = -reinterpret_cast<std::uintptr_t>(data) & (kPage - 1);
  platform::prefer_huge_pages(static_cast<char*>(data) + before, (bytes - before) & ~(kPage - 1));
}

template <class Real>
void run(const keras_rnn_program& handle, const keras_rnn_pass& given) {
  const std::string set = word(given.instruction_set);
  const Interpreter<Real> interpret = find_interpreter<Real>(set);
  if (!interpret) reject_instruction_set(set);
  const Program& program = handle.program;
  const Pass<Real> pass = checked_pass<Real>(handle, given);
  const Index column_bytes = pass.batch * pass.steps * sizeof(Real);
  if (!program.is_backward) prepare_to_fill(pass.saved, column_bytes * program.stride(kSaved));
  for (std::size_t i = 0; i < program.outputs.size(); ++i) {
    if (program.outputs[i].is_per_row(pass.only_last_output)) continue;
    prepare_to_fill(pass.outputs[i], column_bytes * program.outputs[i].width);
  }
  if (!interpret(program, pass)) {
    throw std::invalid_argument(
        "The cell looks up an index that is out of range. Check that each token is at least 0 and "
        "less than the number of rows of its embedding.");
  }
}

}  // namespace
}  // namespace keras_rnn

using keras_rnn::guarded;

keras_rnn_status keras_rnn_program_create(const void* code, size_t bytes,
                                          keras_rnn_program** program) {
  return guarded({code, program}, [&] {
    if (bytes == 0 || bytes % sizeof(int32_t) != 0) {
      throw std::invalid_argument("The step program is not valid: it ends early.");
    }
    keras_rnn_program made{keras_rnn::parse(code, bytes / sizeof(int32_t)), {}, {}, {}};
    for (const auto& output : made.program.outputs) {
      made.output_widths.push_back(output.width);
      made.output_timings.push_back(static_cast<int64_t>(output.timing));
    }
    for (std::size_t i = 0; i < made.program.parameters.size(); ++i) {
      if (made.program.parameters[i].has_gradient) made.gradient_parameters.push_back(i);
    }
    *program = new keras_rnn_program(std::move(made));
  });
}

void keras_rnn_program_destroy(keras_rnn_program* program) { delete program; }

keras_rnn_program_results keras_rnn_program_describe(const keras_rnn_program* p) {
  if (!p) return {};
  return {p->program.is_backward,
          p->program.stride(keras_rnn::kSaved),
          static_cast<int64_t>(p->output_widths.size()),
          static_cast<int64_t>(p->gradient_parameters.size()),
          p->output_widths.data(),
          p->output_timings.data(),
          p->gradient_parameters.data()};
}

keras_rnn_status keras_rnn_program_run(const keras_rnn_program* program,
                                       const keras_rnn_pass* pass) {
  return guarded({program, pass}, [&] {
    keras_rnn::with_number_type(pass->number_bytes, [&](auto number) {
      keras_rnn::run<decltype(number)>(*program, *pass);
    });
  });
}
