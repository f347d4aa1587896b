#include "buffer.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <new>

namespace keras_rnn {
namespace {

using Block = Buffer::Block;

constexpr std::size_t kSmallestKept = 32 << 10;  // malloc reuses smaller blocks well
constexpr std::size_t kMostKept = 256 << 20;
constexpr std::size_t kHugePage = 2 << 20;

Block allocate(std::size_t bytes) {
  const bool huge = bytes >= kHugePage;
  if (huge) bytes = (bytes + kHugePage - 1) / kHugePage * kHugePage;
  void* data = nullptr;
  if (posix_memalign(&data, huge ? kHugePage : kCacheLine, std::max<std::size_t>(bytes, 1)) != 0) {
    throw std::bad_alloc();
  }
#ifdef MADV_HUGEPAGE
  if (huge) madvise(data, bytes, MADV_HUGEPAGE);  // only a hint
#endif
  return {data, bytes};
}

// Free blocks, oldest first.
class Shelf {
 public:
  static Shelf& instance() {
    // Never destroyed: tensors may be freed while the process exits.
    static Shelf* const shelf = [] {
      auto* created = new Shelf;
      const auto unlock = [] { instance().mutex_.unlock(); };
      pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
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
    while (count_ == kCapacity || bytes_ + block.bytes > kMostKept) std::free(remove(0).data);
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

bool is_kept(std::size_t bytes) {
#ifdef __SANITIZE_ADDRESS__
  return false;  // a reused block would hide an overrun
#endif
  return bytes >= kSmallestKept && bytes <= kMostKept;
}

}  // namespace

Buffer::Buffer(std::size_t bytes) : block_{nullptr, 0} {
  if (is_kept(bytes)) block_ = Shelf::instance().take(bytes);
  if (!block_.data) block_ = allocate(bytes);
}

Buffer::~Buffer() {
  if (is_kept(block_.bytes)) {
    Shelf::instance().put(block_);
  } else {
    std::free(block_.data);
  }
}

}  // namespace keras_rnn
