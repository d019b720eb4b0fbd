#pragma once

#include <chrono>
#include <future>

namespace flexspec {

// Second by second, so that the time for which a job is suspended does not count.
template <class Result>
bool ends_within(std::future<Result> const& work, int seconds) {
  while (seconds-- > 0)
    if (work.wait_for(std::chrono::seconds(1)) == std::future_status::ready) return true;
  return false;
}

}  // namespace flexspec
