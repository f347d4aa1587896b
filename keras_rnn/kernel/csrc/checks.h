// What the functions of the C API share: checks that throw, and the way from those to a status.
#pragma once

#include <algorithm>
#include <cerrno>
#include <initializer_list>
#include <new>
#include <stdexcept>
#include <string>
#include <system_error>

#include "buffer.h"
#include "keras_rnn.h"
#include "kernel.h"

namespace keras_rnn {

using Array = keras_rnn_array;
using Shape = std::vector<std::int64_t>;

inline std::string describe(const Shape& shape) {
  std::string text = "(";
  for (std::int64_t size : shape) text += (text.size() > 1 ? ", " : "") + std::to_string(size);
  return text + (shape.size() == 1 ? ",)" : ")");
}

// An empty array may have huge dimensions, so products of dimensions can overflow.
inline std::int64_t checked_product(const Shape& factors) {
  if (std::count(factors.begin(), factors.end(), 0)) return 0;
  constexpr std::int64_t kLimit = std::int64_t{1} << 56;  // leaves room for the size of a number
  std::int64_t product = 1;
  for (std::int64_t factor : factors) {
    if (__builtin_mul_overflow(product, factor, &product) || product > kLimit) {
      throw std::bad_alloc();
    }
  }
  return product;
}

inline bool is_given(const Array& array) { return array.data || array.rank; }

inline Shape shape_of(const Array& array) {
  return array.shape && array.rank > 0 ? Shape(array.shape, array.shape + array.rank) : Shape();
}

[[noreturn]] inline void reject(const char* name, const Array& array, const std::string& expected) {
  throw std::invalid_argument(std::string("`") + name + "` must have shape " + expected +
                              ". Received: " + describe(shape_of(array)));
}

inline void require_data(const char* name, const Array& array) {
  if (array.data) return;
  throw std::invalid_argument(std::string("`") + name + "` has a shape, but no data.");
}

[[noreturn]] inline void reject_instruction_set(const std::string& name) {
  throw std::invalid_argument("This machine has no instruction set '" + name + "'.");
}

inline std::string word(const char* text) { return text ? text : ""; }

inline int checked_threads(int threads) {
  if (threads < 1) throw std::invalid_argument("`threads` must be at least 1.");
  return threads;
}

inline void require_aligned(const void* saved) {
  if (reinterpret_cast<std::uintptr_t>(saved) % kCacheLine != 0) {
    throw std::invalid_argument("`saved` must be aligned to 64 bytes, which a slice may not be.");
  }
}

// Calls use(a float) or use(a double).
template <class Use>
void with_number_type(int bytes, Use use) {
  if (bytes == sizeof(float)) return use(float{});
  if (bytes == sizeof(double)) return use(double{});
  throw std::invalid_argument("`number_bytes` must be 4, for float, or 8, for double.");
}

// Keeps the message for keras_rnn_error.
keras_rnn_status fail(keras_rnn_status status, const char* message);

// No exception may cross into C: it becomes a status.
template <class Function>
keras_rnn_status guarded(std::initializer_list<const void*> pointers, Function function) {
  try {
    if (std::count(pointers.begin(), pointers.end(), nullptr)) {
      throw std::invalid_argument("An argument is a null pointer.");
    }
    function();
    return KERAS_RNN_OK;
  } catch (const std::bad_alloc&) {
    return fail(KERAS_RNN_OUT_OF_MEMORY,
                "keras_rnn ran out of memory. Use fewer rows or steps per batch.");
  } catch (const std::system_error& error) {
    fail(KERAS_RNN_SYSTEM_ERROR, error.what());
    errno = error.code().value();
    return KERAS_RNN_SYSTEM_ERROR;
  } catch (const std::exception& error) {
    return fail(KERAS_RNN_INVALID_ARGUMENT, error.what());
  }
}

}  // namespace keras_rnn
