// TensorFlow's attributes, inputs and outputs as C++ values, with errors as exceptions.
#pragma once

#include "../framework_ops.h"
#include "tf_api.h"

namespace keras_rnn::tf {

using glue::Holds, glue::Shape;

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
    report(kResourceExhausted, glue::kOutOfMemory);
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

class OpRun : public glue::OpRunBase<OpRun> {
 public:
  using Attributes = tf::Attributes;

  OpRun(Context* context, DataType numbers) : context_(context), numbers_(numbers) {}

  // TensorFlow has checked its type.
  keras_rnn_array input(Holds = Holds::kNumbers) {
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

  // The memory is the kernel's, since TensorFlow's allocator would fetch fresh pages for each large
  // result.
  keras_rnn_array output(Shape shape, bool wanted = true, Holds holds = Holds::kNumbers) {
    if (!wanted) shape = {0};
    const DataType type = holds == Holds::kNumbers ? numbers_ : kUint8;
    const std::size_t bytes = count_of(shape, size_of(type));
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

  Context* context_;
  DataType numbers_;
  OwnedStatus status_;
  int inputs_ = 0, outputs_ = 0;
};

}  // namespace keras_rnn::tf
