// Checks the caller's buffers, and converts between their types and the model's numbers.
#pragma once

#include <cmath>
#include <cstdio>
#include <limits>

#include "../checks.h"
#include "model.h"

namespace keras_rnn {

// Calls use(the buffer's data, as a pointer of its type).
template <class Use>
void with_data(const keras_rnn_buffer& buffer, Use use) {
  if (buffer.type == KERAS_RNN_FLOAT32) return use(static_cast<float*>(buffer.data));
  if (buffer.type == KERAS_RNN_FLOAT64) return use(static_cast<double*>(buffer.data));
  if (buffer.type == KERAS_RNN_INT32) return use(static_cast<std::int32_t*>(buffer.data));
  if (buffer.type == KERAS_RNN_INT64) return use(static_cast<std::int64_t*>(buffer.data));
  use(static_cast<std::uint8_t*>(buffer.data));
}

// The messages stand apart, so that the checks themselves take a few instructions.
[[noreturn]] __attribute__((noinline)) inline void refuse_count(const char* what, Index given,
                                                                Index count) {
  throw std::invalid_argument("The model has " + std::to_string(count) + " " + what +
                              ". Received: " + std::to_string(given));
}

[[noreturn]] __attribute__((noinline)) inline void refuse_size(const Port& port, Index given,
                                                               Index rows, Index size) {
  throw std::invalid_argument("'" + port.name + "' must have " + std::to_string(rows) + " x " +
                              std::to_string(size) +
                              " numbers. Received: " + std::to_string(given));
}

[[noreturn]] __attribute__((noinline)) inline void refuse_data(const Port& port) {
  throw std::invalid_argument("The buffer for '" + port.name + "' has no data, or no type.");
}

inline void check_count(const char* what, Index given, const std::vector<Port>& ports) {
  if (given != static_cast<Index>(ports.size())) refuse_count(what, given, ports.size());
}

inline void check_buffer(const Port& port, const keras_rnn_buffer& buffer, Index rows, Index size) {
  Index count;
  if (__builtin_mul_overflow(rows, size, &count) || buffer.count != count) {
    refuse_size(port, buffer.count, rows, size);
  }
  if (buffer.type < 0 || buffer.type > KERAS_RNN_BOOL || (count > 0 && !buffer.data))
    refuse_data(port);
}

// Before anything runs, so that a bad token leaves a stream as it was.
template <class Real>
void check_integers(const Port& port, const keras_rnn_buffer& buffer) {
  const bool is_integer = port.type == KERAS_RNN_INT32 || port.type == KERAS_RNN_INT64;
  if (!is_integer && !port.detail) return;
  const bool is_any = port.detail == kAnyInteger, has_tokens = port.detail && !is_any;
  constexpr double kLargestExact = std::int64_t{1} << std::numeric_limits<Real>::digits;
  const double end = is_any       ? (port.type == KERAS_RNN_INT32 ? 0x1p31 : 0x1p63)
                     : has_tokens ? port.detail
                                  : kLargestExact;
  const double lowest = has_tokens ? 0 : !is_any - end;
  with_data(buffer, [&](const auto* data) {
    for (Index i = 0; i < buffer.count; ++i) {
      const double value = data[i];
      if (value >= lowest && value < end && (!is_integer || value == std::int64_t(value))) continue;
      char range[128];
      std::snprintf(range, sizeof range, " from %.17g to %.17g. Received: %.17g", lowest, end - 1,
                    value);
      throw std::invalid_argument("'" + port.name + "' must hold " +
                                  (has_tokens ? "tokens" : "whole numbers") + range);
    }
  });
}

// As if the numbers had been converted to the port's type first.
template <class Real>
void read_buffer(const Port& port, const keras_rnn_buffer& from, Index first, Index count,
                 Real* to) {
  with_data(from, [&](const auto* data) {
    data += first;
    if (port.type == KERAS_RNN_BOOL) {
      for (Index i = 0; i < count; ++i) to[i] = data[i] != 0;
    } else if (port.type == KERAS_RNN_FLOAT32) {
      for (Index i = 0; i < count; ++i) to[i] = static_cast<float>(data[i]);
    } else {
      std::copy_n(data, count, to);
    }
  });
}

template <class Real>
void write_buffer(const Real* from, Index count, const keras_rnn_buffer& to, Index first) {
  with_data(to, [&](auto* data) {
    using Item = std::remove_pointer_t<decltype(data)>;
    data += first;
    if constexpr (std::is_floating_point_v<Item>) {
      std::copy_n(from, count, data);
    } else if constexpr (sizeof(Item) == 1) {
      for (Index i = 0; i < count; ++i) data[i] = from[i] != 0;
    } else {
      constexpr Item kLowest = std::numeric_limits<Item>::min();  // TensorFlow's answer for NaN too
      for (Index i = 0; i < count; ++i) {
        data[i] = std::abs(from[i]) < -Real(kLowest) ? static_cast<Item>(from[i]) : kLowest;
      }
    }
  });
}

}  // namespace keras_rnn
