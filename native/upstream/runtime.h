// Legion inside someone else's process.
#pragma once

#include <functional>

namespace flexspec {

struct Limits {
  int gpu;       // CUDA's index of the first card
  int cards;     // with consecutive indices
  int pool_mib;  // on each card
  int offloaded_mib;
};

void start_runtime(Limits const& limits);
void stop_runtime();

// A Legion context is bound to one thread. Runs `work` there, waits, and rethrows what it throws.
// Nothing can stop a Legion task, so work that outlasts `patience` seconds ends the process.
void in_runtime(std::function<void()> const& work, int patience = 0);

}  // namespace flexspec
