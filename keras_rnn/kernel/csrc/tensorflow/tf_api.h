// The few functions of TensorFlow's C API that the op needs, looked up in the running process.
// The build thus needs no TensorFlow, and one binary serves every release; the C++ API would not.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "../platform.h"

namespace keras_rnn::tf {

struct Status;
struct Tensor;
struct OpBuilder;
struct KernelBuilder;
struct Construction;
struct Context;
struct ShapeContext;

enum DataType { kFloat = 1, kDouble = 2, kUint8 = 4 };
enum Code { kOk = 0, kInvalidArgument = 3, kResourceExhausted = 8 };

class Api {
  struct Symbol {
    void* address;
    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  static Symbol find(const char* name) {
    if (void* address = platform::find_in_tensorflow(name)) return {address};
    throw std::runtime_error(std::string("this TensorFlow does not export ") + name);
  }

 public:
  // clang-format off
#define KERAS_RNN_IMPORT(result, name, ...) result (*const name)(__VA_ARGS__) = find("TF_" #name)
  KERAS_RNN_IMPORT(Status*, NewStatus, void);
  KERAS_RNN_IMPORT(void, DeleteStatus, Status*);
  KERAS_RNN_IMPORT(void, SetStatus, Status*, int, const char*);
  KERAS_RNN_IMPORT(int, GetCode, const Status*);
  KERAS_RNN_IMPORT(const char*, Message, const Status*);

  KERAS_RNN_IMPORT(Tensor*, NewTensor, DataType, const std::int64_t*, int, void*, std::size_t,
                   void (*)(void*, std::size_t, void*), void*);
  KERAS_RNN_IMPORT(void, DeleteTensor, Tensor*);
  KERAS_RNN_IMPORT(int, NumDims, const Tensor*);
  KERAS_RNN_IMPORT(std::int64_t, Dim, const Tensor*, int);
  KERAS_RNN_IMPORT(void*, TensorData, const Tensor*);

  KERAS_RNN_IMPORT(OpBuilder*, NewOpDefinitionBuilder, const char*);
  KERAS_RNN_IMPORT(void, OpDefinitionBuilderAddAttr, OpBuilder*, const char*);
  KERAS_RNN_IMPORT(void, OpDefinitionBuilderAddInput, OpBuilder*, const char*);
  KERAS_RNN_IMPORT(void, OpDefinitionBuilderAddOutput, OpBuilder*, const char*);
  KERAS_RNN_IMPORT(void, OpDefinitionBuilderSetShapeInferenceFunction, OpBuilder*,
                   void (*)(ShapeContext*, Status*));
  KERAS_RNN_IMPORT(void, ShapeInferenceContextSetUnknownShape, ShapeContext*, Status*);
  KERAS_RNN_IMPORT(void, RegisterOpDefinition, OpBuilder*, Status*);

  KERAS_RNN_IMPORT(KernelBuilder*, NewKernelBuilder, const char*, const char*,
                   void* (*)(Construction*), void (*)(void*, Context*), void (*)(void*));
  KERAS_RNN_IMPORT(void, KernelBuilder_TypeConstraint, KernelBuilder*, const char*, DataType, Status*);
  KERAS_RNN_IMPORT(void, RegisterKernelBuilder, const char*, KernelBuilder*, Status*);

  KERAS_RNN_IMPORT(void, OpKernelConstruction_GetAttrBool, Construction*, const char*,
                   unsigned char*, Status*);
  KERAS_RNN_IMPORT(void, OpKernelConstruction_GetAttrInt32, Construction*, const char*,
                   std::int32_t*, Status*);
  KERAS_RNN_IMPORT(void, OpKernelConstruction_GetAttrString, Construction*, const char*, char*,
                   std::size_t, Status*);
  KERAS_RNN_IMPORT(void, OpKernelConstruction_GetAttrSize, Construction*, const char*,
                   std::int32_t*, std::int32_t*, Status*);
  KERAS_RNN_IMPORT(void, OpKernelConstruction_Failure, Construction*, Status*);

  KERAS_RNN_IMPORT(void, GetInput, Context*, int, Tensor**, Status*);
  KERAS_RNN_IMPORT(void, SetOutput, Context*, int, const Tensor*, Status*);
  KERAS_RNN_IMPORT(void, OpKernelContext_Failure, Context*, Status*);
#undef KERAS_RNN_IMPORT
  // clang-format on
};

// Throws std::runtime_error if a function is missing.
inline const Api& api() {
  static const Api instance;
  return instance;
}

}  // namespace keras_rnn::tf
