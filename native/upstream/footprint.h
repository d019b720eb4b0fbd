// What FlexFlow's operators allocate for the graphs of graphs.cc. They cannot say so themselves,
// and Legion's pool is fixed before they exist.
#pragma once

#include "../engine.h"

namespace flexspec {

constexpr size_t kMib = 1 << 20;

// Whole MiB, and the same on all cards, because Legion takes one size.
std::vector<Footprint> measure_pools(Settings const& settings, Specs const& specs);
// The part of each pool that offloaded matrices visit in turn.
size_t staging_bytes(Specs const& specs);

}  // namespace flexspec
