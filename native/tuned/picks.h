// The best tokens of logit rows, as the pick kernel leaves them.
#pragma once

#include <vector>

#include "../engine.h"

namespace flexspec::tuned {

struct alignas(8) Pick {
  int32_t id;
  float score;
};

// A score is a log-probability. But if the logits are only a part of the vocabulary's, it is the
// logit, and a row ends with one more entry, whose score is the log-sum-exp of that part.
struct Picks {
  Pick* entries;
  int top_k;
  bool is_part;

  int stride() const { return top_k + is_part; }
};

// From the whole vocabulary or its parts, in their order.
void write_picks(std::vector<Picks> const& parts, int rows, Scores scores);

}  // namespace flexspec::tuned
