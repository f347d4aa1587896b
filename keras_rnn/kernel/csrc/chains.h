// Runs chains of work on threads of unequal speed.
//
// Cores differ: one is an efficiency core, or shares its hardware with another process. A chain's
// links depend on each other, so a fast thread cannot help with a slow thread's chain. But it can
// trade, and take that chain for its own shorter one. Who runs a link changes no result.
#pragma once

#include <functional>
#include <vector>

#include "kernel.h"

namespace keras_rnn {

// Calls run_link(chain, link) for every link below lengths[chain], in order within each chain.
void run_chains(const std::vector<Index>& lengths,
                const std::function<void(Index chain, Index link)>& run_link);

}  // namespace keras_rnn
