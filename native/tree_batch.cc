#include "tree_batch.h"

#include <algorithm>
#include <stdexcept>

namespace flexspec {
namespace {

using FlexFlow::BatchConfig;

void require(bool condition, char const* what) {
  if (!condition) throw std::invalid_argument(what);
}

// Word j belongs to node j, and its bit q says that row q of this pass may attend to that node.
void fill_mask(BatchConfig::BitMask& mask, Segment const& segment) {
  int const rows = segment.tokens.size(), nodes = segment.parents.size();
  require(nodes == segment.resident + rows, "each node needs a parent");
  require(rows <= 64 && nodes <= BatchConfig::MAX_SPEC_TREE_TOKEN_NUM, "the tree is too large");
  mask.non_tree_cache_size = segment.committed;
  std::fill_n(mask.mask, nodes, 0);
  for (int row = 0; row < rows; row++) mask.mask[segment.resident + row] = 1ULL << row;
  for (int node = nodes - 1; node >= 0; node--) {
    int const parent = segment.parents[node];
    require(parent < node, "parents come before their children");
    if (parent >= 0) mask.mask[parent] |= mask.mask[node];
  }
}

}  // namespace

void fill_batch(FlexFlow::TreeVerifyBatchConfig& batch, std::vector<Segment> const& segments,
                std::vector<Move> const& moves) {
  std::fill_n(batch.request_completed, BatchConfig::MAX_NUM_REQUESTS, true);
  batch.num_tokens = 0;
  int rank = 0, previous_slot = -1;
  for (Segment const& segment : segments) {
    int const rows = segment.tokens.size(), first_cell = segment.committed + segment.resident;
    require(previous_slot < segment.slot && segment.slot < BatchConfig::max_requests_per_batch(),
            "slots must exist and ascend");
    require(rows > 0 && segment.positions.size() == segment.tokens.size(),
            "a segment needs tokens, each with a position");
    require(batch.num_tokens + rows <= BatchConfig::max_tokens_per_batch(), "too many rows");
    require(first_cell + rows <= BatchConfig::max_sequence_length(), "the slot is full");
    previous_slot = segment.slot;

    batch.request_completed[segment.slot] = false;
    // This one field is indexed by rank among the active slots.
    batch.requestsInfo[rank++].batch_config_request_id = segment.slot;
    auto& request = batch.requestsInfo[segment.slot];
    request.first_token_offset_in_batch = batch.num_tokens;
    request.num_tokens_in_batch = rows;
    request.first_token_depth_in_request = first_cell;
    request.prompt_phase = segment.parents.empty();
    if (!request.prompt_phase) fill_mask(batch.causalMask[segment.slot], segment);
    for (int row = 0; row < rows; row++)
      batch.tokensInfo[batch.num_tokens++] = {segment.positions[row], segment.slot,
                                              segment.tokens[row]};
  }
  require(batch.num_tokens > 0, "a pass needs rows");

  require(moves.size() <= BatchConfig::MAX_NUM_TOKENS, "too many cells to move");
  batch.num_tokens_to_commit = 0;
  for (Move const& move : moves)
    batch.committed_tokens[batch.num_tokens_to_commit++] = {move.from, move.slot, move.to};
}

}  // namespace flexspec
