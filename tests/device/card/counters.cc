// What tests and benchmarks can read of the cards, and do to them. counters.py is the other end.
#include <map>
#include <mutex>

#include "card.h"

namespace {

constexpr std::pair<char const*, uint64_t Tally::*> kTallied[] = {
    {"kernels_run", &Tally::kernels},     {"products_run", &Tally::products},
    {"bytes_uploaded", &Tally::uploaded}, {"bytes_downloaded", &Tally::downloaded},
    {"bytes_read", &Tally::read},         {"bytes_written", &Tally::written},
    {"bytes_sent", &Tally::sent},         {"collectives_run", &Tally::collectives},
    {"bytes_reduced", &Tally::reduced},
};

std::mutex mutex;
auto& counters = *new std::map<std::string, std::atomic<uint64_t>>;
std::atomic<Paused> paused;

Tally& tally_of(Card const& card) {
  static auto* const tallies = new Tally[cards().size()]{};
  return tallies[card.index];
}

std::map<std::string, uint64_t> read_counters(int only) {
  std::map<std::string, uint64_t> values;
  std::lock_guard lock(mutex);
  for (Card const& card : cards()) {
    if (only >= 0 && card.index != only) continue;
    for (auto [name, field] : kTallied) values[name] += std::atomic_ref(tally_of(card).*field);
    values["bytes_on_device"] += allocated_bytes(&card);
    values["contexts"] += card.had_context;
  }
  if (only < 0) {
    values.insert(counters.begin(), counters.end());
    values["bytes_pinned"] = allocated_bytes(nullptr);
  }
  return values;
}

}  // namespace

Tally& Tally::operator+=(Tally const& part) {
  for (auto [name, field] : kTallied) this->*field += part.*field;
  return *this;
}

std::atomic<uint64_t>& counter(char const* name) {
  std::lock_guard lock(mutex);
  return counters[name];
}

void count(Card const& card, Tally const& tally) {
  Tally& total = tally_of(card);
#pragma GCC unroll 16
  for (auto [name, field] : kTallied)
    if (tally.*field) std::atomic_ref(total.*field) += tally.*field;
}

Paused card_paused() { return paused; }

API emulatedPause(Paused what) { return paused = what, 0; }

API emulatedCards() { return cards().size(); }

// A negative count never runs out.
API emulatedLose(int index, int calls, int collectives) {
  Card& card = cards().at(index);
  card.calls_left = calls, card.collectives_left = collectives;
  if (calls == 0) card.lost = true;
  return 0;
}

API emulatedStall(int index) { return cards().at(index).stalled = true, 0; }

// A line for each counter of that card, or of all if it is negative: its name and its value.
API_RETURNING(char const*) emulatedCounters(int card) {
  thread_local std::string text;
  text.clear();
  for (auto const& [name, value] : read_counters(card))
    text += name + " " + std::to_string(value) + "\n";
  return text.c_str();
}

// In MiB.
API emulatedUploaded() { return read_counters(-1)["bytes_uploaded"] >> 20; }
API emulatedPinned() { return allocated_bytes(nullptr) >> 20; }
API emulatedOnDevice() { return read_counters(-1)["bytes_on_device"] >> 20; }
