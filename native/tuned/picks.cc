#include "picks.h"

#include <cmath>

namespace flexspec::tuned {
namespace {

struct Queue {
  Pick const *next, *end;
};

// NaN if a part's is.
double log_sum_exp(std::vector<Queue> const& queues) {
  double highest = -INFINITY, sum = 0;
  for (Queue const& queue : queues) highest = std::fmax(highest, queue.end->score);
  for (Queue const& queue : queues) sum += std::exp(queue.end->score - highest);
  return highest + std::log(sum);
}

// A tie goes to the earlier part, whose ids are lower.
Pick take_best(std::vector<Queue>& queues) {
  Queue* best = nullptr;
  for (Queue& queue : queues)
    if (queue.next != queue.end && (!best || queue.next->score > best->next->score)) best = &queue;
  return *best->next++;
}

}  // namespace

void write_picks(std::vector<Picks> const& parts, int rows, Scores scores) {
  auto const write = [&](Pick pick, double offset) {
    *scores.ids++ = pick.id;
    *scores.logprobs++ = pick.score - offset;
  };
  if (parts.size() == 1) {
    for (int i = 0; i < rows * scores.top_k; i++) write(parts[0].entries[i], 0);
    return;
  }
  std::vector<Queue> queues;
  for (int row = 0; row < rows; row++) {
    queues.clear();
    for (Picks const& part : parts) {
      Pick const* const first = part.entries + row * part.stride();
      queues.push_back({first, first + part.top_k});
    }
    double const total = log_sum_exp(queues);
    for (int rank = 0; rank < scores.top_k; rank++) write(take_best(queues), total);
  }
}

}  // namespace flexspec::tuned
