// TensorFlow's attributes, inputs and outputs as C++ values, with errors as exceptions.
#pragma once

#include <deque>
#include <memory>
#include <new>
#include <vector>

#include "../keras_rnn.h"
#include "tf_api.h"

namespace keras_rnn::tf {

using Shape = std::vector<std::int64_t>;

inline int size_of(DataType type) { return type == kDouble ? 8 : type == kFloat ? 4 : 1; }

class OwnedStatus {
 public:
  operator Status*() const { return status_.get(); }

  void check() const {
    if (api().GetCode(*this) != kOk) throw std::runtime_error(api().Message(*this));
  }

 private:
  std::unique_ptr<Status, void (*)(Status*)> status_{api().NewStatus(), api().DeleteStatus};
};

// No exception may cross into TensorFlow: `fail` gets it as a status.
template <class Target, class Function>
void report_errors(Target* target, void (*fail)(Target*, Status*), Function function) {
  const auto report = [&](Code code, const char* message) {
    const OwnedStatus status;
    api().SetStatus(status, code, message);
    fail(target, status);
  };
  try {
    function();
  } catch (const std::bad_alloc&) {
    report(kResourceExhausted, "keras_rnn ran out of memory. Use fewer rows or steps per batch.");
  } catch (const std::exception& error) {
    report(kInvalidArgument, error.what());
  }
}

class Attributes {
 public:
  explicit Attributes(Construction* construction) : construction_(construction) {}

  bool flag(const char* name) const {
    unsigned char value = 0;
    api().OpKernelConstruction_GetAttrBool(construction_, name, &value, status_);
    status_.check();
    return value;
  }

  int number(const char* name) const {
    std::int32_t value = 0;
    api().OpKernelConstruction_GetAttrInt32(construction_, name, &value, status_);
    status_.check();
    return value;
  }

  std::string word(const char* name) const {
    std::int32_t items = 0, bytes = 0;
    api().OpKernelConstruction_GetAttrSize(construction_, name, &items, &bytes, status_);
    status_.check();
    std::string value(bytes, '\0');
    api().OpKernelConstruction_GetAttrString(construction_, name, value.data(), bytes, status_);
    status_.check();
    return value;
  }

 private:
  Construction* construction_;
  OwnedStatus status_;
};

// One run of an op. Inputs are read, and outputs made, in the order of its definition. An optional
// tensor that is left out has shape (0,).
class Call {
 public:
  explicit Call(Context* context) : context_(context) {}

  keras_rnn_array input() {
    Tensor* raw = nullptr;
    api().GetInput(context_, inputs_++, &raw, status_);
    status_.check();
    const OwnedTensor tensor(raw, api().DeleteTensor);  // the context keeps the data alive
    Shape shape(api().NumDims(raw));
    for (int axis = 0; axis < static_cast<int>(shape.size()); ++axis) {
      shape[axis] = api().Dim(raw, axis);
    }
    return array(api().TensorData(raw), std::move(shape));
  }

  keras_rnn_array optional_input() {
    const keras_rnn_array array = input();
    return array.rank == 1 && array.shape[0] == 0 ? keras_rnn_array{} : array;
  }

  // The memory is the kernel's, since TensorFlow's allocator would fetch fresh pages for each large
  // result.
  keras_rnn_array output(DataType type, Shape shape, bool wanted = true) {
    if (!wanted) shape = {0};
    std::size_t bytes = size_of(type);
    for (std::int64_t size : shape) {
      if (__builtin_mul_overflow(bytes, size, &bytes)) throw std::bad_alloc();
    }
    void* data = nullptr;
    void* handle = keras_rnn_allocate(bytes, &data);
    if (!handle) throw std::bad_alloc();
    const auto release = [](void*, std::size_t, void* handle) { keras_rnn_release(handle); };
    const OwnedTensor tensor(
        api().NewTensor(type, shape.data(), shape.size(), data, bytes, release, handle),
        api().DeleteTensor);
    if (!tensor) throw std::bad_alloc();
    api().SetOutput(context_, outputs_++, tensor.get(), status_);
    status_.check();
    return wanted ? array(api().TensorData(tensor.get()), std::move(shape)) : keras_rnn_array{};
  }

 private:
  using OwnedTensor = std::unique_ptr<Tensor, void (*)(Tensor*)>;

  keras_rnn_array array(void* data, Shape shape) {
    const Shape& kept = shapes_.emplace_back(std::move(shape));
    return {data, kept.data(), static_cast<std::int64_t>(kept.size())};
  }

  Context* context_;
  OwnedStatus status_;
  std::deque<Shape> shapes_;
  int inputs_ = 0, outputs_ = 0;
};

}  // namespace keras_rnn::tf
