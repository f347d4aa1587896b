// TensorFlow's ops: glue between its tensors and the C API, in a library of its own.
#include <initializer_list>

#include "tf_call.h"

namespace keras_rnn {
namespace {

using tf::api;
using Specs = std::initializer_list<const char*>;
using Arrays = std::vector<keras_rnn_array>;

void check(keras_rnn_status status) {
  if (status == KERAS_RNN_OUT_OF_MEMORY) throw std::bad_alloc();
  if (status != KERAS_RNN_OK) throw std::invalid_argument(keras_rnn_error());
}

tf::Shape shape_of(const keras_rnn_array& array) { return {array.shape, array.shape + array.rank}; }

// The attributes and the first inputs, which both ops share.
template <tf::DataType kType>
class SequenceOp {
 public:
  static constexpr const char* kSharedAttributes[] = {
      "T: {float, double}",         "states: int >= 1",        "cell: string",
      "activation: string",         "gate_activation: string", "go_backwards: bool",
      "zero_output_for_mask: bool", "instruction_set: string", "threads: int >= 1"};
  static constexpr const char* kSharedInputs[] = {"x: T",
                                                  "initial_states: states * T",
                                                  "kernel: T",
                                                  "recurrent_kernel: T",
                                                  "bias: T",
                                                  "mask: bool",
                                                  "input_dropout: T",
                                                  "recurrent_dropout: T"};

 protected:
  explicit SequenceOp(const tf::Attributes& attributes)
      : cell_(attributes.word("cell")),
        activation_(attributes.word("activation")),
        gate_activation_(attributes.word("gate_activation")),
        instruction_set_(attributes.word("instruction_set")) {
    settings_.cell = cell_.c_str();
    settings_.activation = activation_.c_str();
    settings_.gate_activation = gate_activation_.c_str();
    settings_.instruction_set = instruction_set_.c_str();
    settings_.number_bytes = tf::size_of(kType);
    settings_.go_backwards = attributes.flag("go_backwards");
    settings_.zero_output_for_mask = attributes.flag("zero_output_for_mask");
    settings_.threads = attributes.number("threads");
    settings_.state_count = attributes.number("states");
  }

  // The problem points into `states`.
  keras_rnn_problem read_problem(tf::Call& call, Arrays& states, keras_rnn_sizes& sizes) const {
    keras_rnn_problem problem = settings_;
    problem.x = call.input();
    states = read_states(call);
    problem.initial_states = states.data();
    problem.kernel = call.input();
    problem.recurrent_kernel = call.input();
    problem.bias = call.optional_input();
    problem.mask = call.optional_input();
    problem.input_dropout = call.optional_input();
    problem.recurrent_dropout = call.optional_input();
    check(keras_rnn_measure(&problem, &sizes));
    return problem;
  }

  Arrays read_states(tf::Call& call) const {
    Arrays states(settings_.state_count);
    for (keras_rnn_array& state : states) state = call.input();
    return states;
  }

  Arrays make_states(tf::Call& call, const keras_rnn_sizes& sizes) const {
    Arrays states(settings_.state_count);
    for (keras_rnn_array& state : states) state = call.output(kType, {sizes.batch, sizes.units});
    return states;
  }

 private:
  const std::string cell_, activation_, gate_activation_, instruction_set_;
  keras_rnn_problem settings_ = {};
};

template <tf::DataType kType>
class ForwardOp : public SequenceOp<kType> {
 public:
  static constexpr const char* kName = "KerasRnnForward";

  explicit ForwardOp(const tf::Attributes& attributes)
      : SequenceOp<kType>(attributes),
        return_sequences_(attributes.flag("return_sequences")),
        save_(attributes.flag("save")) {}

  void compute(tf::Call& call) const {
    Arrays initial_states;
    keras_rnn_sizes sizes;
    const keras_rnn_problem problem = this->read_problem(call, initial_states, sizes);
    keras_rnn_results results;
    results.outputs =
        call.output(kType, {sizes.batch, sizes.steps, sizes.units}, return_sequences_ || save_);
    const Arrays final_states = this->make_states(call, sizes);
    results.final_states = final_states.data();
    // Bytes, so that no tape differentiates them and no numerics check reads their unused parts.
    results.saved = call.output(tf::kUint8, {sizes.saved_bytes}, save_);
    check(keras_rnn_forward(&problem, &results));
  }

 private:
  const bool return_sequences_, save_;
};

template <tf::DataType kType>
class BackwardOp : public SequenceOp<kType> {
 public:
  static constexpr const char* kName = "KerasRnnBackward";

  explicit BackwardOp(const tf::Attributes& attributes)
      : SequenceOp<kType>(attributes),
        input_gradient_(attributes.flag("input_gradient")),
        weight_gradients_(attributes.flag("weight_gradients")) {}

  void compute(tf::Call& call) const {
    Arrays initial_states;
    keras_rnn_sizes sizes;
    const keras_rnn_problem p = this->read_problem(call, initial_states, sizes);
    keras_rnn_gradients g;
    g.outputs = call.input();
    g.saved = call.input();
    g.d_outputs = call.optional_input();
    const Arrays d_final_states = this->read_states(call);
    g.d_final_states = d_final_states.data();

    g.d_x = call.output(kType, shape_of(p.x), input_gradient_);
    const Arrays d_initial_states = this->make_states(call, sizes);
    g.d_initial_states = d_initial_states.data();
    g.d_kernel = call.output(kType, shape_of(p.kernel), weight_gradients_);
    g.d_recurrent_kernel = call.output(kType, shape_of(p.recurrent_kernel), weight_gradients_);
    g.d_bias = call.output(kType, shape_of(p.bias), weight_gradients_ && p.bias.rank > 0);
    check(keras_rnn_backward(&p, &g));
  }

 private:
  const bool input_gradient_, weight_gradients_;
};

// Runs a step program, forward or backward. Its first input gives the batch size and the steps.
template <tf::DataType kType>
class ProgramOp {
 public:
  static constexpr const char* kName = "KerasRnnProgram";
  static constexpr const char* kSharedAttributes[] = {
      "T: {float, double}", "go_backwards: bool", "zero_output_for_mask: bool",
      "instruction_set: string", "threads: int >= 1"};
  static constexpr const char* kSharedInputs[] = {"mask: bool"};

  explicit ProgramOp(const tf::Attributes& attributes)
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
    settings_.number_bytes = tf::size_of(kType);
    settings_.go_backwards = attributes.flag("go_backwards");
    settings_.zero_output_for_mask = attributes.flag("zero_output_for_mask");
    settings_.only_last_output = attributes.flag("only_last_output");
    settings_.threads = attributes.number("threads");
    settings_.parameters.count = attributes.number("parameter_count");
    settings_.inputs.count = attributes.number("input_count");
    settings_.initial_states.count = attributes.number("state_count");
  }

  void compute(tf::Call& call) const {
    keras_rnn_pass pass = settings_;
    pass.mask = call.optional_input();
    const Arrays inputs = read(call, pass.inputs), parameters = read(call, pass.parameters),
                 initial_states = read(call, pass.initial_states);
    pass.saved = call.optional_input();
    if (inputs[0].rank < 2) throw std::invalid_argument("The first input must be a sequence.");
    pass.batch = inputs[0].shape[0], pass.steps = inputs[0].shape[1];

    Arrays outputs, final_states, gradients;
    for (std::int64_t i = 0; i < results_.output_count; ++i) {
      const std::int64_t timing = results_.output_timings[i], width = results_.output_widths[i];
      const bool is_per_row = timing == 1 || (timing == 2 && pass.only_last_output);
      outputs.push_back(call.output(kType, is_per_row ? tf::Shape{pass.batch, width}
                                                      : tf::Shape{pass.batch, pass.steps, width}));
    }
    for (const auto& state : initial_states) {
      final_states.push_back(call.output(kType, shape_of(state)));
    }
    for (std::int64_t i = 0; i < results_.gradient_count; ++i) {
      gradients.push_back(
          call.output(kType, shape_of(parameters.at(results_.gradient_parameters[i]))));
    }
    const bool saves = !results_.is_backward && results_.saved_width > 0;
    const keras_rnn_array saved = call.output(
        tf::kUint8, {pass.batch, pass.steps, results_.saved_width * pass.number_bytes}, saves);
    if (saves) pass.saved = saved;
    pass.outputs = {outputs.data(), results_.output_count};
    pass.final_states = {final_states.data(), pass.initial_states.count};
    pass.gradients = {gradients.data(), results_.gradient_count};
    check(keras_rnn_program_run(program_.get(), &pass));
  }

 private:
  // The list points into the result.
  static Arrays read(tf::Call& call, keras_rnn_list& list) {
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

template <class Op>
void register_kernel(tf::DataType type) {
  const auto create = [](tf::Construction* construction) -> void* {
    Op* op = nullptr;
    tf::report_errors(construction, api().OpKernelConstruction_Failure,
                      [&] { op = new Op(tf::Attributes(construction)); });
    return op;
  };
  const auto compute = [](void* op, tf::Context* context) {
    tf::report_errors(context, api().OpKernelContext_Failure, [&] {
      tf::Call call(context);
      static_cast<const Op*>(op)->compute(call);
    });
  };
  const auto destroy = [](void* op) { delete static_cast<Op*>(op); };

  const tf::OwnedStatus status;
  tf::KernelBuilder* builder = api().NewKernelBuilder(Op::kName, "CPU", create, compute, destroy);
  api().KernelBuilder_TypeConstraint(builder, "T", type, status);
  status.check();
  api().RegisterKernelBuilder(Op::kName, builder, status);
  status.check();
}

template <template <tf::DataType> class Op>
void register_op(Specs attributes, Specs inputs, Specs outputs) {
  tf::OpBuilder* builder = api().NewOpDefinitionBuilder(Op<tf::kFloat>::kName);
  const auto add_all = [&](auto add, const auto& specs) {
    for (const char* spec : specs) add(builder, spec);
  };
  add_all(api().OpDefinitionBuilderAddAttr, Op<tf::kFloat>::kSharedAttributes);
  add_all(api().OpDefinitionBuilderAddAttr, attributes);
  add_all(api().OpDefinitionBuilderAddInput, Op<tf::kFloat>::kSharedInputs);
  add_all(api().OpDefinitionBuilderAddInput, inputs);
  add_all(api().OpDefinitionBuilderAddOutput, outputs);
  // The shapes depend on flags, which a C shape function cannot read. Python sets them.
  api().OpDefinitionBuilderSetShapeInferenceFunction(builder,
                                                     api().ShapeInferenceContextSetUnknownShape);
  const tf::OwnedStatus status;
  api().RegisterOpDefinition(builder, status);
  status.check();
  register_kernel<Op<tf::kFloat>>(tf::kFloat);
  register_kernel<Op<tf::kDouble>>(tf::kDouble);
}

// tf.load_op_library collects the ops that a library registers while it loads.
const std::string registration_error = []() -> std::string {
  try {
    // The forward op only carries the two gradient flags, as a hint for its gradient function.
    register_op<ForwardOp>(
        {"return_sequences: bool", "save: bool", "input_gradient: bool", "weight_gradients: bool"},
        {}, {"outputs: T", "final_states: states * T", "saved: uint8"});
    register_op<BackwardOp>(
        {"input_gradient: bool", "weight_gradients: bool"},
        {"outputs: T", "saved: uint8", "d_outputs: T", "d_final_states: states * T"},
        {"d_x: T", "d_initial_states: states * T", "d_kernel: T", "d_recurrent_kernel: T",
         "d_bias: T"});
    // `hint`, and the forward pass's states that a backward op takes along, serve gradient
    // functions.
    register_op<ProgramOp>(
        {"code: string", "only_last_output: bool", "hint: string", "parameter_count: int >= 0",
         "input_count: int >= 1", "state_count: int >= 0", "output_count: int >= 0",
         "gradient_count: int >= 0", "earlier_count: int >= 0"},
        {"inputs: input_count * T", "parameters: parameter_count * T",
         "initial_states: state_count * T", "earlier_saved: uint8",
         "earlier_states: earlier_count * T"},
        {"outputs: output_count * T", "final_states: state_count * T",
         "gradients: gradient_count * T", "saved: uint8"});
    return "";
  } catch (const std::exception& error) {
    return error.what();
  }
}();

}  // namespace
}  // namespace keras_rnn

#pragma GCC visibility push(default)
extern "C" const char* keras_rnn_registration_error() {
  return keras_rnn::registration_error.c_str();
}
#pragma GCC visibility pop
