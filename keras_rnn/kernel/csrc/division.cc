#include "division.h"

#include <algorithm>
#include <cmath>

#include "threads.h"

namespace keras_rnn {
namespace {

// All times are in multiply-adds of whole vectors, of which a core does two in a cycle.

// About 100 us of arithmetic: less does not pay for waking a thread.
constexpr double kWorkPerThread = 400e3;
// For each level of a team's tree. Between two cores it took from 0.3 to 1.6 us.
constexpr double kBarrierTime = 7000;
// The bytes that arrive in the time of one: from the core's own cache, from the shared one, and
// from the cache of a core that has just written them.
constexpr double kNearBytes = 16, kFarBytes = 8, kForeignBytes = 4;
// What the shared cache gives all cores together: about 200 GB/s.
constexpr double kAllFarBytes = 32;
// The estimate is rough, so more threads must promise this much.
constexpr double kLeastGain = 1.02;

double estimate_time(double rows, double entries, const Cost& cost, Division division) {
  const auto [parts, threads, members] = division;
  const double part_rows = std::ceil(rows / parts), groups = std::ceil(part_rows / cost.most_rows);
  const double group_rows = part_rows / groups;
  const double share = std::ceil(1.0 * cost.most_members / members) / cost.most_members;

  const auto time_to_load = [&, all = parts * threads](double bytes) {
    const double near = std::min<double>(bytes, cached_bytes(cost.vector_bytes));
    return near / kNearBytes + (bytes - near) / std::min(kFarBytes, kAllFarBytes / all);
  };
  const double recurrent_work = share * cost.recurrent_work;
  // A convolution uses each weight many times.
  const double recurrent_bytes =
      std::min(recurrent_work * cost.vector_bytes, share * cost.weight_bytes);
  double step = std::max(group_rows * recurrent_work, time_to_load(recurrent_bytes));
  step += group_rows * (share * cost.cell_work + cost.serial_work);
  // The mean of the two passes. Backward, each chunk adds to the gradient of all the weights.
  const double gradient_bytes = cost.trains ? cost.weight_bytes : 0;
  const double bulk =
      group_rows * (cost.input_work + (cost.trains ? cost.recurrent_work / 2.0 : 0));
  step += time_to_load(share * gradient_bytes) * group_rows / cost.chunk_entries / 2;
  if (members > 1) {
    step += kBarrierTime * tree_levels(members) + group_rows * cost.state_bytes / kForeignBytes;
    step += share * bulk;
  } else if (threads > 1) {
    step = std::max(step, bulk / (threads - 1)) + group_rows * cost.entry_bytes / kForeignBytes;
  } else {
    step += bulk;
  }
  return entries / rows * groups * step + gradient_bytes / kForeignBytes / threads;
}

}  // namespace

Division divide(Index rows, Index entries, const Cost& cost, Index threads) {
  threads =
      std::clamp<double>(entries * cost.work() / kWorkPerThread, 1, std::min(threads, kMaxThreads));
  if (threads == 1) return {};
  // Each part has a chunk and a gradient of the weights. Together they take no more memory than
  // what training keeps anyway.
  const double part_bytes =
      cost.weight_bytes + cost.chunk_entries * std::max<Index>(cost.entry_bytes, 1);
  const double copies = cost.trains ? entries / part_bytes * cost.entry_bytes : threads;
  const Index most_parts = std::min<double>({std::max(copies, 2.0), 1.0 * rows, 1.0 * threads});

  Division best;
  double least = estimate_time(rows, entries, cost, best);
  const auto consider = [&](Division division) {
    const double time = estimate_time(rows, entries, cost, division);
    if (time * kLeastGain < least) best = division, least = time;
  };
  for (Index parts = most_parts; parts >= 1; --parts) {
    for (Index each = 1; each <= threads / parts; ++each) {
      consider({parts, each, 1});
      if (each > 1 && each <= cost.most_members) consider({parts, each, each});
    }
  }
  return best;
}

}  // namespace keras_rnn
