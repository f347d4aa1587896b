#include "buffer.h"

#include <algorithm>
#include <new>

#include "platform.h"

#ifndef KERAS_RNN_INFERENCE_ONLY
#include <mutex>
#endif

namespace keras_rnn {
namespace {

using Block = Buffer::Block;

std::size_t alignment_of(std::size_t bytes) {
  return platform::kHugePage && bytes >= platform::kHugePage ? platform::kHugePage : kCacheLine;
}

Block allocate(std::size_t bytes) {
  const std::size_t alignment = alignment_of(bytes);
  const bool is_huge = alignment == platform::kHugePage;
  if (is_huge) bytes = (bytes + alignment - 1) / alignment * alignment;
  // On macOS this may be the system's `new`, whose exception our own C++ library would not know.
  void* const data = operator new(bytes, std::align_val_t{alignment}, std::nothrow);
  if (!data) throw std::bad_alloc();
  if (is_huge) platform::prefer_huge_pages(data, bytes);
  return {data, bytes};
}

void release(Block block) {
  operator delete(block.data, std::align_val_t{alignment_of(block.bytes)});
}

// Keeping blocks takes a lock, and a reused one would hide an overrun from the sanitizer.
#if defined(KERAS_RNN_INFERENCE_ONLY) || defined(__SANITIZE_ADDRESS__)

Block take(std::size_t bytes) { return allocate(bytes); }
void give_back(Block block) { release(block); }

#else

constexpr std::size_t kSmallestKept = 32 << 10;  // malloc reuses smaller blocks well
constexpr std::size_t kMostKept = 256 << 20;

// Free blocks, oldest first.
class Shelf {
 public:
  static Shelf& instance() {
    // Never destroyed: tensors may be freed while the process exits.
    static Shelf* const shelf = [] {
      auto* created = new Shelf;
      const auto unlock = [] { instance().mutex_.unlock(); };
      platform::at_fork([] { instance().mutex_.lock(); }, unlock, unlock);
      return created;
    }();
    return *shelf;
  }

  // The newest block that fits without much waste: it is the likeliest to be cached.
  Block take(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    for (int i = count_ - 1; i >= 0; --i) {
      if (blocks_[i].bytes >= bytes && blocks_[i].bytes / 2 <= bytes) return remove(i);
    }
    return {nullptr, 0};
  }

  void put(Block block) {
    const std::lock_guard lock(mutex_);
    while (count_ == kCapacity || bytes_ + block.bytes > kMostKept) release(remove(0));
    blocks_[count_++] = block;
    bytes_ += block.bytes;
  }

 private:
  static constexpr int kCapacity = 512;

  Block remove(int index) {
    const Block block = blocks_[index];
    std::copy(blocks_ + index + 1, blocks_ + count_, blocks_ + index);
    --count_;
    bytes_ -= block.bytes;
    return block;
  }

  std::mutex mutex_;
  Block blocks_[kCapacity];
  int count_ = 0;
  std::size_t bytes_ = 0;
};

bool is_kept(std::size_t bytes) { return bytes >= kSmallestKept && bytes <= kMostKept; }

Block take(std::size_t bytes) {
  const Block kept = is_kept(bytes) ? Shelf::instance().take(bytes) : Block{};
  return kept.data ? kept : allocate(bytes);
}

void give_back(Block block) {
  is_kept(block.bytes) ? Shelf::instance().put(block) : release(block);
}

#endif

}  // namespace

Buffer::Buffer(std::uint64_t bytes) {
  // Rounding it up to whole pages must not overflow, and size_t may have 32 bits.
  if (bytes > PTRDIFF_MAX) throw std::bad_alloc();
  block_ = take(bytes);
}

Buffer::~Buffer() { give_back(block_); }

}  // namespace keras_rnn
