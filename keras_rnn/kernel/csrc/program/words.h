// Reads 32-bit words that nothing vouches for.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "../kernel.h"

namespace keras_rnn {

// Small enough that no product of two or three sizes overflows once each pair has been checked.
constexpr Index kMaxLine = 1 << 24;
// A line of a step program holds several values of that size.
constexpr Index kLongestLine = 1 << 26;
constexpr Index kWordBytes = 4;

// Throws std::invalid_argument, with a message that begins with `fault`.
class WordReader {
 public:
  WordReader(const void* words, Index count, const char* fault)
      : words_(static_cast<const char*>(words)), count_(count), fault_(fault) {}

  void require(bool condition, const char* cause) const {
    if (condition) return;
    throw std::invalid_argument(std::string(fault_) + ": " + cause + " (before word " +
                                std::to_string(position_) + ").");
  }

  void require_end() const { require(position_ == count_, "words are left over"); }

  const char* take(Index count) {
    require(count <= count_ - position_, "it ends early");
    position_ += count;
    return words_ + (position_ - count) * kWordBytes;
  }

  std::int32_t next() {
    std::int32_t word;
    std::memcpy(&word, take(1), sizeof word);
    return word;
  }

  Index within(Index lowest, Index highest) {
    const Index value = next();
    require(lowest <= value && value <= highest, "a number is out of range");
    return value;
  }

  template <class Enum>
  Enum up_to(Enum last) {
    return static_cast<Enum>(within(0, static_cast<Index>(last)));
  }

  template <class Item, class Read>
  void list(std::vector<Item>& items, Read read) {
    for (Index left = within(0, count_); left > 0; --left) items.push_back(read());
  }

 private:
  const char* const words_;
  const Index count_;
  const char* const fault_;
  Index position_ = 0;
};

}  // namespace keras_rnn
