// The three ops that a framework gets: from its attributes and tensors to the C API.
//
// An `OpRun` is one run of an op. Its inputs are read, and its outputs made, in order. An optional
// tensor that is left out has shape (0,).
#pragma once

#include <deque>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

#include "keras_rnn.h"

namespace keras_rnn::glue {

using Shape = std::vector<std::int64_t>;
using Arrays = std::vector<keras_rnn_array>;

inline void check(keras_rnn_status status) {
  if (status == KERAS_RNN_OUT_OF_MEMORY) throw std::bad_alloc();
  if (status != KERAS_RNN_OK) throw std::invalid_argument(keras_rnn_error());
}

inline Shape shape_of(const keras_rnn_array& array) {
  return {array.shape, array.shape + array.rank};
}

enum class Holds { kNumbers, kMask, kSaved };

constexpr const char* kOutOfMemory =
    "keras_rnn ran out of memory. Use fewer rows or steps per batch.";

// What the calls of every framework share.
template <class OpRun>
class OpRunBase {
 public:
  keras_rnn_array optional_input(Holds holds = Holds::kNumbers) {
    const keras_rnn_array array = static_cast<OpRun*>(this)->input(holds);
    return array.rank == 1 && array.shape[0] == 0 ? keras_rnn_array{} : array;
  }

  keras_rnn_array flat(const keras_rnn_array& given) {
    return array(given.data, {count_of(shape_of(given))});
  }

 protected:
  keras_rnn_array array(void* data, Shape shape) {
    const Shape& kept = shapes_.emplace_back(std::move(shape));
    return {data, kept.data(), static_cast<std::int64_t>(kept.size())};
  }

  static std::int64_t count_of(const std::int64_t* shape, std::int64_t rank, std::int64_t times) {
    for (std::int64_t axis = 0; axis < rank; ++axis) {
      if (__builtin_mul_overflow(times, shape[axis], &times)) throw std::bad_alloc();
    }
    return times;
  }

  static std::int64_t count_of(const Shape& shape, std::int64_t times = 1) {
    return count_of(shape.data(), shape.size(), times);
  }

 private:
  std::deque<Shape> shapes_;
};

// The attributes and the first inputs, which the forward and the backward op share.
template <class OpRun>
class SequenceOp {
 protected:
  SequenceOp(const typename OpRun::Attributes& attributes, int number_bytes)
      : cell_(attributes.word("cell")),
        activation_(attributes.word("activation")),
        gate_activation_(attributes.word("gate_activation")),
        instruction_set_(attributes.word("instruction_set")) {
    settings_.cell = cell_.c_str();
    settings_.activation = activation_.c_str();
    settings_.gate_activation = gate_activation_.c_str();
    settings_.instruction_set = instruction_set_.c_str();
    settings_.number_bytes = number_bytes;
    settings_.go_backwards = attributes.flag("go_backwards");
    settings_.zero_output_for_mask = attributes.flag("zero_output_for_mask");
    settings_.threads = attributes.number("threads");
    settings_.state_count = attributes.number("states");
  }

  // The problem points into `states`.
  keras_rnn_problem read_problem(OpRun& call, Arrays& states, keras_rnn_sizes& sizes) const {
    keras_rnn_problem problem = settings_;
    problem.x = call.input();
    states = read_states(call);
    problem.initial_states = states.data();
    problem.kernel = call.input();
    problem.recurrent_kernel = call.input();
    problem.bias = call.optional_input();
    problem.mask = call.optional_input(Holds::kMask);
    problem.input_dropout = call.optional_input();
    problem.recurrent_dropout = call.optional_input();
    check(keras_rnn_measure(&problem, &sizes));
    return problem;
  }

  Arrays read_states(OpRun& call) const {
    Arrays states(settings_.state_count);
    for (keras_rnn_array& state : states) state = call.input();
    return states;
  }

  Arrays make_states(OpRun& call, const keras_rnn_sizes& sizes) const {
    Arrays states(settings_.state_count);
    for (keras_rnn_array& state : states) state = call.output({sizes.batch, sizes.units});
    return states;
  }

 private:
  const std::string cell_, activation_, gate_activation_, instruction_set_;
  keras_rnn_problem settings_ = {};
};

template <class OpRun>
class ForwardOp : public SequenceOp<OpRun> {
 public:
  ForwardOp(const typename OpRun::Attributes& attributes, int number_bytes)
      : SequenceOp<OpRun>(attributes, number_bytes),
        return_sequences_(attributes.flag("return_sequences")),
        save_(attributes.flag("save")) {}

  void compute(OpRun& call) const {
    Arrays initial_states;
    keras_rnn_sizes sizes;
    const keras_rnn_problem problem = this->read_problem(call, initial_states, sizes);
    keras_rnn_results results;
    results.outputs =
        call.output({sizes.batch, sizes.steps, sizes.units}, return_sequences_ || save_);
    const Arrays final_states = this->make_states(call, sizes);
    results.final_states = final_states.data();
    // Bytes, so that no tape differentiates them and no numerics check reads their unused parts.
    results.saved = call.output({sizes.saved_bytes}, save_, Holds::kSaved);
    check(keras_rnn_forward(&problem, &results));
  }

 private:
  const bool return_sequences_, save_;
};

template <class OpRun>
class BackwardOp : public SequenceOp<OpRun> {
 public:
  BackwardOp(const typename OpRun::Attributes& attributes, int number_bytes)
      : SequenceOp<OpRun>(attributes, number_bytes),
        input_gradient_(attributes.flag("input_gradient")),
        weight_gradients_(attributes.flag("weight_gradients")) {}

  void compute(OpRun& call) const {
    Arrays initial_states;
    keras_rnn_sizes sizes;
    const keras_rnn_problem p = this->read_problem(call, initial_states, sizes);
    keras_rnn_gradients g;
    g.outputs = call.input();
    g.saved = call.flat(call.input(Holds::kSaved));
    g.d_outputs = call.optional_input();
    const Arrays d_final_states = this->read_states(call);
    g.d_final_states = d_final_states.data();

    g.d_x = call.output(shape_of(p.x), input_gradient_);
    const Arrays d_initial_states = this->make_states(call, sizes);
    g.d_initial_states = d_initial_states.data();
    g.d_kernel = call.output(shape_of(p.kernel), weight_gradients_);
    g.d_recurrent_kernel = call.output(shape_of(p.recurrent_kernel), weight_gradients_);
    g.d_bias = call.output(shape_of(p.bias), weight_gradients_ && p.bias.rank > 0);
    check(keras_rnn_backward(&p, &g));
  }

 private:
  const bool input_gradient_, weight_gradients_;
};

// Runs a step program, forward or backward. Its first input gives the batch size and the steps.
template <class OpRun>
class ProgramOp {
 public:
  ProgramOp(const typename OpRun::Attributes& attributes, int number_bytes)
      : instruction_set_(attributes.word("instruction_set")) {
    const std::string code = attributes.word("code");
    keras_rnn_program* program = nullptr;
    check(keras_rnn_program_create(code.data(), code.size(), &program));
    program_.reset(program);
    results_ = keras_rnn_program_describe(program);
    if (results_.output_count != attributes.number("output_count") ||
        results_.gradient_count != attributes.number("gradient_count")) {
      throw std::invalid_argument("The op has other results than its step program.");
    }
    settings_.instruction_set = instruction_set_.c_str();
    settings_.number_bytes = number_bytes;
    settings_.go_backwards = attributes.flag("go_backwards");
    settings_.zero_output_for_mask = attributes.flag("zero_output_for_mask");
    settings_.only_last_output = attributes.flag("only_last_output");
    settings_.threads = attributes.number("threads");
    settings_.parameters.count = attributes.number("parameter_count");
    settings_.inputs.count = attributes.number("input_count");
    settings_.initial_states.count = attributes.number("state_count");
  }

  void compute(OpRun& call) const {
    keras_rnn_pass pass = settings_;
    pass.mask = call.optional_input(Holds::kMask);
    const Arrays inputs = read(call, pass.inputs), parameters = read(call, pass.parameters),
                 initial_states = read(call, pass.initial_states);
    pass.saved = call.optional_input(Holds::kSaved);
    if (inputs[0].rank < 2) throw std::invalid_argument("The first input must be a sequence.");
    pass.batch = inputs[0].shape[0], pass.steps = inputs[0].shape[1];

    Arrays outputs, final_states, gradients;
    for (std::int64_t i = 0; i < results_.output_count; ++i) {
      const std::int64_t timing = results_.output_timings[i], width = results_.output_widths[i];
      const bool is_per_row = timing == 1 || (timing == 2 && pass.only_last_output);
      outputs.push_back(call.output(is_per_row ? Shape{pass.batch, width}
                                               : Shape{pass.batch, pass.steps, width}));
    }
    for (const auto& state : initial_states) {
      final_states.push_back(call.output(shape_of(state)));
    }
    for (std::int64_t i = 0; i < results_.gradient_count; ++i) {
      gradients.push_back(call.output(shape_of(parameters.at(results_.gradient_parameters[i]))));
    }
    const bool saves = !results_.is_backward && results_.saved_width > 0;
    const keras_rnn_array saved = call.output(
        {pass.batch, pass.steps, results_.saved_width * pass.number_bytes}, saves, Holds::kSaved);
    if (saves) pass.saved = saved;
    pass.outputs = {outputs.data(), results_.output_count};
    pass.final_states = {final_states.data(), pass.initial_states.count};
    pass.gradients = {gradients.data(), results_.gradient_count};
    check(keras_rnn_program_run(program_.get(), &pass));
  }

 private:
  // The list points into the result.
  static Arrays read(OpRun& call, keras_rnn_list& list) {
    Arrays arrays(list.count);
    for (keras_rnn_array& array : arrays) array = call.input();
    list.items = arrays.data();
    return arrays;
  }

  const std::string instruction_set_;
  std::unique_ptr<keras_rnn_program, void (*)(keras_rnn_program*)> program_{
      nullptr, keras_rnn_program_destroy};
  keras_rnn_program_results results_ = {};
  keras_rnn_pass settings_ = {};
};

}  // namespace keras_rnn::glue
