// Registers the ops with TensorFlow, from a library of its own.
#include "tf_call.h"

namespace keras_rnn {
namespace {

using tf::api;
using Specs = std::vector<const char*>;

Specs operator+(Specs first, const Specs& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

template <class Op, tf::DataType kType>
void register_kernel(const char* name) {
  const auto create = [](tf::Construction* construction) -> void* {
    Op* op = nullptr;
    tf::report_errors(construction, api().OpKernelConstruction_Failure, [&] {
      op = new Op(tf::OpRun::Attributes(construction), tf::size_of(kType));
    });
    return op;
  };
  const auto compute = [](void* op, tf::Context* context) {
    tf::report_errors(context, api().OpKernelContext_Failure, [&] {
      tf::OpRun call(context, kType);
      static_cast<const Op*>(op)->compute(call);
    });
  };
  const auto destroy = [](void* op) { delete static_cast<Op*>(op); };

  const tf::OwnedStatus status;
  tf::KernelBuilder* builder = api().NewKernelBuilder(name, "CPU", create, compute, destroy);
  api().KernelBuilder_TypeConstraint(builder, "T", kType, status);
  status.check();
  api().RegisterKernelBuilder(name, builder, status);
  status.check();
}

template <template <class> class Op>
void register_op(const char* name, const Specs& attributes, const Specs& inputs,
                 const Specs& outputs) {
  const Specs of_all = {"T: {float, double}", "go_backwards: bool", "zero_output_for_mask: bool",
                        "instruction_set: string", "threads: int >= 1"};
  tf::OpBuilder* builder = api().NewOpDefinitionBuilder(name);
  for (const char* spec : of_all + attributes) api().OpDefinitionBuilderAddAttr(builder, spec);
  for (const char* spec : inputs) api().OpDefinitionBuilderAddInput(builder, spec);
  for (const char* spec : outputs) api().OpDefinitionBuilderAddOutput(builder, spec);
  // The shapes depend on flags, which a C shape function cannot read. Python sets them.
  api().OpDefinitionBuilderSetShapeInferenceFunction(builder,
                                                     api().ShapeInferenceContextSetUnknownShape);
  const tf::OwnedStatus status;
  api().RegisterOpDefinition(builder, status);
  status.check();
  register_kernel<Op<tf::OpRun>, tf::kFloat>(name);
  register_kernel<Op<tf::OpRun>, tf::kDouble>(name);
}

// tf.load_op_library collects the ops that a library registers while it loads.
const std::string registration_error = []() -> std::string {
  try {
    // The forward op only carries the two gradient flags, as a hint for its gradient function.
    const Specs attributes = {"states: int >= 1",     "cell: string",
                              "activation: string",   "gate_activation: string",
                              "input_gradient: bool", "weight_gradients: bool"};
    const Specs inputs = {"x: T",
                          "initial_states: states * T",
                          "kernel: T",
                          "recurrent_kernel: T",
                          "bias: T",
                          "mask: bool",
                          "input_dropout: T",
                          "recurrent_dropout: T"};
    register_op<glue::ForwardOp>("KerasRnnForward",
                                 attributes + Specs{"return_sequences: bool", "save: bool"}, inputs,
                                 {"outputs: T", "final_states: states * T", "saved: uint8"});
    register_op<glue::BackwardOp>(
        "KerasRnnBackward", attributes,
        inputs + Specs{"outputs: T", "saved: uint8", "d_outputs: T", "d_final_states: states * T"},
        {"d_x: T", "d_initial_states: states * T", "d_kernel: T", "d_recurrent_kernel: T",
         "d_bias: T"});
    // `hint`, and the forward pass's states that a backward op takes along, serve gradient
    // functions.
    register_op<glue::ProgramOp>(
        "KerasRnnProgram",
        {"code: string", "only_last_output: bool", "hint: string", "parameter_count: int >= 0",
         "input_count: int >= 1", "state_count: int >= 0", "output_count: int >= 0",
         "gradient_count: int >= 0", "earlier_count: int >= 0"},
        {"mask: bool", "inputs: input_count * T", "parameters: parameter_count * T",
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

extern "C" KERAS_RNN_API const char* keras_rnn_registration_error() {
  return keras_rnn::registration_error.c_str();
}
