// Aligned memory, with large blocks kept for reuse: fresh pages cost a fault each, and for a
// mid-sized layer the faults would take about as long as the arithmetic.
#pragma once

#include <cstddef>
#include <cstdint>

namespace keras_rnn {

constexpr std::size_t kCacheLine = 64;

// Uninitialised, aligned to a cache line. Throws std::bad_alloc.
class Buffer {
 public:
  explicit Buffer(std::uint64_t bytes);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  template <class Item>
  Item* as() const {
    return static_cast<Item*>(block_.data);
  }

  struct Block {
    void* data;
    std::size_t bytes;
  };

 private:
  Block block_;
};

}  // namespace keras_rnn
