// One card's share of a model: its memory and its launches. The card must be current.
// backends/flexflow/tuned_layout.py plans for the same allocations.
#pragma once

#include "batch_writer.h"
#include "graph_cache.h"
#include "kernels.h"
#include "team.h"
#include "weights.h"

namespace flexspec::tuned {

class Shard {
 public:
  Shard(Teammate mate, Settings const& settings, Architecture const& shape);

  void set_weight(std::string const& name, void const* data, size_t bytes) const {
    weights_.set(device_, name, data, bytes);
  }

  // Starts a pass. `before` is the shard that hands over the rows, unless this one embeds them.
  void launch(std::vector<Piece> const& pieces, Shard const* before);
  void wait() const { mate_.wait(); }
  std::string take_capture_failure() { return graphs_.take_failure(); }

  // The rest is for the last stage, after `launch`.
  int rows_asked() const { return batch_.asked.size; }
  int most_rows_scored(int top_k) const;
  // Waits for the result. Whole rows of `logits`, if given, get this shard's columns.
  void score(int first, int rows, int top_k, void* logits);
  Picks picks() const { return downloaded_; }

 private:
  void launch_layers() const;
  void add_and_norm(Linear const* previous, Norm const& norm) const;
  void multiply(Linear const& linear, Memory const& x, int x_stride, int rows,
                Memory const& y) const;
  LayerCache cache_of(int layer) const;
  Memory rows_of(size_t width) const;

  Teammate const mate_;
  Device const& device_;
  Settings const& settings_;
  Architecture const shape_;
  Kernels const kernels_;
  Weights const weights_;
  size_t const keys_bytes_;  // of one layer
  int const most_picks_;
  Memory const cache_, staging_, frequencies_, rotations_;
  // `wide_` holds the queries, keys and values, and later the feed-forward's inner rows.
  Memory const residual_, normed_, wide_, attended_, update_;
  Memory const logits_, picks_, downloaded_picks_;
  // The residual, on its way to the next stage. It goes by the host, because on some boards a
  // direct copy reports success and drops the data.
  Memory const handed_over_;
  BatchWriter writer_;
  GraphCache graphs_;
  Batch batch_{};
  Picks downloaded_{};
};

}  // namespace flexspec::tuned
