// Legion inside someone else's process.
#pragma once

#include <functional>

namespace flexspec {

void start_runtime(int gpu, int pool_mib, int offloaded_mib);
void stop_runtime();

// A Legion context is bound to one thread. Runs `work` there, waits, and rethrows what it throws.
void in_runtime(std::function<void()> const& work);

}  // namespace flexspec
