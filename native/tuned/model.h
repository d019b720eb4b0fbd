// A model: one shard on the first card, or one on every card. It checks and splits the work.
#pragma once

#include "shard.h"

namespace flexspec::tuned {

class Model {
 public:
  Model(Team& team, Settings const& settings, std::vector<Architecture> shapes);

  // After std::bad_alloc, it can be called again.
  void allocate();
  void set_weight(int card, std::string const& name, void const* data, size_t bytes) const;
  std::string forward(std::vector<Extension> const& extensions, Scores scores);

 private:
  void require_valid(Extension const& extension) const;
  void run_pass(std::vector<Piece> const& pieces, Scores& scores);
  void score(int first, int rows, Scores& scores);
  template <class Work>
  void on_stage(int stage, Work work);

  Team& team_;
  Settings const& settings_;
  std::vector<Architecture> shapes_;
  int const width_, stages_;  // the first is the number of cards in a stage
  std::vector<std::unique_ptr<Shard>> shards_;
  std::vector<Picks> picks_;
};

}  // namespace flexspec::tuned
