// The engine's cards, numbered from 0 stage by stage, and NCCL between those of a stage.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "../nccl/nccl.h"
#include "crew.h"
#include "device.h"
#include "tuned.h"

namespace flexspec::tuned {

// Lives as long as the process.
class Team {
 public:
  explicit Team(Settings const& settings) : settings_(settings) {}

  // Opens the cards and connects them. After std::bad_alloc, it can be called again.
  void prepare();
  Device const& device(int card) const { return devices_[card]; }

  // Runs on all cards of a stage at once, each current on a thread of its own: one thread that
  // launched every card's graph could block in the first, whose collectives wait for the others.
  // A failure is final, and is thrown as a std::runtime_error that names the card.
  void run(int stage, std::function<void(int card)> const& work);

 private:
  friend class Teammate;

  void connect(int stage);
  void try_connection(int card, size_t count);
  void abort_collectives() const;

  Settings const& settings_;
  std::deque<Device> devices_;
  std::vector<ncclComm_t> communicators_;
  std::optional<Crew> crew_;
  bool is_prepared_ = false;
};

struct Outvoted : std::exception {};

// A card among those that share its layers, inside Team::run. Or a card that shares them with none.
class Teammate {
 public:
  Teammate(Team& team, int card, bool is_alone) : team_(team), card_(card), is_alone_(is_alone) {}

  Device const& device() const { return team_.device(card_); }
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
  void add_up(void* items, size_t count, bool half) const;
  // For the stream, which would never end if another card were lost.
  void wait() const;

 private:
  Team& team_;
  int card_;
  bool is_alone_;
};

}  // namespace flexspec::tuned
