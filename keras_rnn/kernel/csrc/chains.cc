#include "chains.h"

#include <atomic>
#include <chrono>
#include <thread>

#include "buffer.h"
#include "threads.h"

namespace keras_rnn {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::microseconds kColdCacheTime{20};

struct alignas(kCacheLine) Chain {
  enum : Index { kOpen = -1, kClosed = -2 };
  std::atomic<Index> left{0};
  std::atomic<Clock::duration> pace{};  // the mean time that its thread takes for a link
  // Open while a thread runs the chain. Another thread may then put its own chain's number here.
  std::atomic<Index> offer{kClosed};

  bool change(Index from, Index to) { return offer.compare_exchange_strong(from, to); }
};

class ChainRunner {
 public:
  explicit ChainRunner(const std::vector<Index>& lengths)
      : lengths_(lengths), chains_(lengths.size()) {
    for (std::size_t i = 0; i < lengths.size(); ++i) chains_[i].left = lengths[i];
  }

  void run(Index mine, const std::function<void(Index, Index)>& run_link) {
    const auto start = Clock::now();
    chains_[mine].offer = Chain::kOpen;
    for (Index links_run = 1; chains_[mine].left > 0; ++links_run) {
      run_link(mine, lengths_[mine] - chains_[mine].left);
      --chains_[mine].left;
      chains_[mine].pace = (Clock::now() - start) / links_run;
      const Index offered = chains_[mine].offer;
      if (offered >= 0 && chains_[mine].change(offered, Chain::kClosed)) {
        mine = offered;
        chains_[mine].offer = Chain::kOpen;
      } else {
        mine = trade_if_faster(mine);
      }
    }
  }

 private:
  Index trade_if_faster(Index mine) {
    // One other chain at a time: with many threads, reading all would cost more than a link.
    const Index count = chains_.size(), left = chains_[mine].left;
    const Index theirs = (mine + 1 + left % (count - 1)) % count;
    const Index lead = chains_[theirs].left - left;
    const Clock::duration their_pace = chains_[theirs].pace;
    const Clock::duration gain = lead * (their_pace - chains_[mine].pace.load());
    // A trade costs a wait for their link to end, and a cold cache on both sides.
    if (lead <= left / 2 || gain < their_pace + kColdCacheTime) return mine;

    if (!chains_[mine].change(Chain::kOpen, Chain::kClosed)) return mine;
    if (chains_[theirs].change(Chain::kOpen, mine)) {
      // A thread that takes longer than this is not slow but stopped, and worth no wait.
      const auto deadline = Clock::now() + 2 * their_pace;
      while (chains_[theirs].offer == mine && Clock::now() < deadline) std::this_thread::yield();
      if (!chains_[theirs].change(mine, Chain::kOpen)) mine = theirs;
    }
    chains_[mine].offer = Chain::kOpen;
    return mine;
  }

  const std::vector<Index>& lengths_;
  std::vector<Chain> chains_;
};

}  // namespace

void run_chains(const std::vector<Index>& lengths,
                const std::function<void(Index, Index)>& run_link) {
  if (lengths.size() == 1) {
    for (Index link = 0; link < lengths[0]; ++link) run_link(0, link);
    return;
  }
  ChainRunner runner(lengths);
  Team team(lengths.size());
  team.run(team.size(), [&](Index chain) { runner.run(chain, run_link); });
}

}  // namespace keras_rnn
