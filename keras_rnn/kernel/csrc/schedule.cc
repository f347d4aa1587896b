#include "schedule.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace keras_rnn {

Schedule::Schedule(Index batch, Index steps, const unsigned char* mask, const Options& options,
                   const Cost& cost)
    : steps_(steps),
      mask_(mask),
      go_backwards_(options.go_backwards),
      cores_(options.threads),
      lengths_(batch, steps) {
  if (mask) find_valid_steps();
  const Index entries = std::accumulate(lengths_.begin(), lengths_.end(), Index{0});
  work_ = entries * cost.work();
  division_ = divide(batch, entries, cost, options.threads);
  deal_rows(division_.parts, cost.most_rows);
}

void Schedule::find_valid_steps() {
  positions_.resize(lengths_.size() * steps_);
  for (Index row = 0; row < static_cast<Index>(lengths_.size()); ++row) {
    Index length = 0;
    for (Index position = 0; position < steps_; ++position) {
      if (!is_masked(row, position)) positions_[row * steps_ + length++] = position;
    }
    lengths_[row] = length;
  }
}

void Schedule::deal_rows(Index part_count, Index most_rows) {
  std::vector<Index> order(lengths_.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](Index a, Index b) { return lengths_[a] > lengths_[b]; });

  // Dealing back and forth gives every part about the same number of steps.
  std::vector<std::vector<Index>> hands(part_count);
  for (Index i = 0; i < static_cast<Index>(order.size()); ++i) {
    const Index place = i % (2 * part_count);
    hands[std::min(place, 2 * part_count - 1 - place)].push_back(order[i]);
  }

  Index first_entry = 0;
  for (const auto& hand : hands) {
    auto& groups = parts_.emplace_back();
    const Index size = hand.size();
    const Index count = (size + most_rows - 1) / most_rows;
    for (Index i = 0; i < count; ++i) {
      RowGroup group =
          make_group({hand.begin() + size * i / count, hand.begin() + size * (i + 1) / count});
      group.first_entry = first_entry;
      first_entry += group.starts.back();
      widest_group_ = std::max<Index>(widest_group_, group.rows.size());
      longest_group_ = std::max(longest_group_, group.starts.back());
      groups.push_back(std::move(group));
    }
  }
}

RowGroup Schedule::make_group(std::vector<Index> rows) const {
  std::vector<Index> starts(lengths_[rows.front()] + 1);
  Index running = rows.size();
  for (Index step = 0; step < lengths_[rows.front()]; ++step) {
    while (lengths_[rows[running - 1]] <= step) --running;
    starts[step + 1] = starts[step] + running;
  }
  return {std::move(rows), std::move(starts)};
}

std::vector<Chunk> Schedule::chunks(Index part, Index capacity) const {
  std::vector<Chunk> chunks;
  for (const RowGroup& group : parts_[part]) {
    Chunk chunk{&group, 0, 0};
    do {
      chunk.begin = chunk.end;
      while (!chunk.is_last() && chunk.offset(chunk.end + 1) <= capacity) ++chunk.end;
      chunks.push_back(chunk);
    } while (!chunk.is_last());
  }
  return chunks;
}

void Schedule::list_entries(const Chunk& chunk, std::vector<Entry>& entries) const {
  const RowGroup& group = *chunk.group;
  entries.resize(chunk.offset(chunk.end));
  Entry* entry = entries.data();
  for (Index step = chunk.begin; step < chunk.end; ++step) {
    for (Index i = 0, running = group.running(step); i < running; ++i) {
      const Index row = group.rows[i];
      if (mask_) {
        const Index* position = &positions_[row * steps_ + step];
        *entry++ = {row, step > 0 ? position[-1] : -1, position[0],
                    step + 1 < lengths_[row] ? position[1] : steps_};
      } else {
        *entry++ = {row, step - 1, step, step + 1};
      }
    }
  }
}

}  // namespace keras_rnn
