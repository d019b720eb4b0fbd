// The engine's cards, numbered from 0 stage by stage, and NCCL between those of a stage.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "../engine.h"
#include "../nccl/nccl.h"
#include "crew.h"
#include "device.h"

namespace flexspec::tuned {

// The models of a load share it.
class Team {
 public:
  // Opens the cards and connects them.
  static std::shared_ptr<Team> open(Settings const& settings);

  Settings const& settings() const { return settings_; }
  bool has_failed() const { return crew_ && crew_->is_broken(); }
  // Throws the failure again.
  void require_unbroken() const {
    if (has_failed()) crew_->rethrow();
  }
  Device const& device(int card) const { return devices_[card]; }

  // Runs on all cards of a stage at once, each current on a thread of its own: one thread that
  // launched every card's graph could block in the first, whose collectives wait for the others.
  // A failure is final, and is thrown as a std::runtime_error that names the card.
  void run(int stage, std::function<void(int card)> const& work);

 private:
  friend class Teammate;

  explicit Team(Settings const& settings) : settings_(settings) {}
  ~Team();

  void prepare();
  void connect(int stage);
  void try_connection(int card, size_t count);
  void abort_collectives() const;

  Settings const settings_;
  std::deque<Device> devices_;
  std::vector<ncclComm_t> communicators_;
  std::optional<Crew> crew_;
};

struct Outvoted : std::exception {};

// A card among those that share its layers, inside Team::run. Or a card that shares them with none.
class Teammate {
 public:
  Teammate(Team& team, int card, bool is_alone) : team_(team), card_(card), is_alone_(is_alone) {}

  Device const& device() const { return team_.device(card_); }
  int card() const { return card_; }
  bool is_alone() const { return is_alone_; }

  // Waits for the others, and says whether all voted yes.
  bool agree(bool vote) const { return is_alone_ ? vote : team_.crew_->meet(vote); }

  // For what launches collectives. Between the first card's launch and the last one's, no thread
  // may load a kernel or allocate, because the driver could wait for the first card meanwhile.
  // Throws Outvoted if another card votes no instead of coming here.
  template <class Launch>
  void together(Launch launch) const {
    if (!agree(true)) throw Outvoted();
    launch();
    if (!agree(true)) throw Outvoted();
  }

  // Replaces the items with their sums over the cards.
  void add_up(void* items, size_t count, Type type) const;
  // For the stream, which would never end if another card were lost.
  void wait() const;

 private:
  Team& team_;
  int card_;
  bool is_alone_;
};

}  // namespace flexspec::tuned
