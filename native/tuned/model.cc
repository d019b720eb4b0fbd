#include "model.h"

#include <algorithm>
#include <stdexcept>

namespace flexspec::tuned {
namespace {

void require(bool condition, char const* what) {
  if (!condition) throw std::invalid_argument(what);
}

}  // namespace

Model::Model(Team& team, Settings const& settings, std::vector<Architecture> shapes)
    : team_(team),
      settings_(settings),
      shapes_(std::move(shapes)),
      width_(shapes_.size() > 1 ? settings.tensor : 1),
      stages_(shapes_.size() > 1 ? settings.pipeline : 1) {
  require(shapes_.size() == size_t(width_ * stages_), "a model needs one shard, or one a card");
  for (int stage = 0; stage < stages_; stage++) {
    Architecture* const own = &shapes_[stage * width_];
    int vocab = 0;
    for (int rank = 0; rank < width_; rank++) {
      own[rank].is_first_stage = stage == 0;
      own[rank].is_last_stage = stage == stages_ - 1;
      own[rank].first_token = vocab;
      vocab += own[rank].vocab;
    }
    for (int rank = 0; rank < width_; rank++) own[rank].whole_vocab = vocab;
  }
}

void Model::allocate() {
  team_.prepare();
  for (size_t card = shards_.size(); card < shapes_.size(); card++) {
    CurrentCard const current(team_.device(card).gpu());
    Teammate const mate(team_, card, /*is_alone=*/width_ == 1);
    shards_.push_back(std::make_unique<Shard>(mate, settings_, shapes_[card]));
  }
}

void Model::set_weight(int card, std::string const& name, void const* data, size_t bytes) const {
  Shard const& shard = *shards_.at(card);
  CurrentCard const current(team_.device(card).gpu());
  shard.set_weight(name, data, bytes);
}

std::string Model::forward(std::vector<Extension> const& extensions, Scores scores) {
  require(0 < scores.top_k && scores.top_k <= shapes_[0].whole_vocab, "top_k is out of range");
  for (Extension const& extension : extensions) require_valid(extension);
  std::vector<Piece> pieces;
  int room = settings_.rows;
  for (Extension const& extension : extensions) {
    for (int start = 0, count = extension.tokens.size(); start < count;) {
      int const taken = std::min(room, count - start);
      pieces.push_back({&extension, start, start + taken});
      start += taken;
      room -= taken;
      if (room > 0) continue;
      run_pass(pieces, scores);
      pieces.clear();
      room = settings_.rows;
    }
  }
  if (!pieces.empty()) run_pass(pieces, scores);
  std::string failure;
  for (auto const& shard : shards_)
    if (std::string own = shard->take_capture_failure(); !own.empty()) failure = own;
  return failure;
}

// A stray address on the card would end every use of CUDA in the process.
void Model::require_valid(Extension const& extension) const {
  auto const& [slot, committed, parents, tokens, asked, moves] = extension;
  auto const is_below = [](int64_t value, int64_t end) { return 0 <= value && value < end; };
  require(is_below(slot, settings_.slots), "no such slot");
  require(!tokens.empty() && tokens.size() <= parents.size(), "each token needs a parent");
  require(committed >= 0 && committed + parents.size() <= size_t(settings_.cells),
          "the slot is full");
  for (size_t node = 0; node < parents.size(); node++)
    require(is_below(parents[node] + 1, node + 1), "parents come before their children");
  for (int token : tokens) require(is_below(token, shapes_[0].whole_vocab), "no such token");
  for (int row : asked) require(is_below(row, tokens.size()), "no such row");
  for (auto const& move : moves)
    for (int cell : move) require(is_below(cell, settings_.cells), "no such cell");
}

template <class Work>
void Model::on_stage(int stage, Work work) {
  if (shards_.size() > 1) return team_.run(stage, work);
  CurrentCard const current(settings_.gpu);
  work(0);
}

// Every stage is launched before the first is waited for, so the cards never wait for the host.
void Model::run_pass(std::vector<Piece> const& pieces, Scores& scores) {
  for (int stage = 0; stage < stages_; stage++)
    on_stage(stage, [&](int card) {
      shards_[card]->launch(pieces, stage > 0 ? shards_[card - width_].get() : nullptr);
    });
  int const asked = shards_.back()->rows_asked();
  for (int stage = 0; stage < (asked > 0 ? stages_ - 1 : stages_); stage++)
    on_stage(stage, [&](int card) { shards_[card]->wait(); });

  // The head stays out of the graph, to fit the rows asked. It is launched while the layers run.
  int const most = shards_.back()->most_rows_scored(scores.top_k);
  for (int first = 0; first < asked; first += most)
    score(first, std::min(most, asked - first), scores);
}

// Leaves `scores` at the entry of the next row.
void Model::score(int first, int rows, Scores& scores) {
  on_stage(stages_ - 1,
           [&](int card) { shards_[card]->score(first, rows, scores.top_k, scores.logits); });
  picks_.clear();
  for (auto shard = shards_.end() - width_; shard != shards_.end(); ++shard)
    picks_.push_back((*shard)->picks());
  write_picks(picks_, rows, scores);
  size_t const row_bytes = shapes_[0].item_bytes() * shapes_[0].whole_vocab;
  if (scores.logits) scores.logits = static_cast<char*>(scores.logits) + rows * row_bytes;
}

}  // namespace flexspec::tuned
