// NCCL, for the ranks of one process. A collective stops its stream until every rank has joined.
#include <algorithm>
#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "floats.h"
#include "streams.h"

namespace {

enum Result { kSuccess, kCudaError, kSystemError, kInternalError, kBadArgument, kBadUsage };
enum DataType { kHalf = 6, kFloat = 7, kBfloat16 = 9 };
constexpr int kSum = 0, kVersion = 22809;

struct UniqueId {
  char bytes[128];
};

struct Call {
  void const* from;
  void* to;
  size_t count;
  DataType type;
  bool captured;
  size_t bytes() const { return count * (type == kFloat ? 4 : 2); }
};

struct Collective {
  std::map<int, Call> calls;  // by rank
  std::atomic<bool> done;
};

struct Clique;

struct Communicator {
  Clique& clique;
  int rank;
  Card& card;
  uint64_t joined = 0;
  std::atomic<bool> ended;
  std::shared_ptr<char> graphs = std::make_shared<char>();  // shared with those that use it
};

struct Clique {
  size_t size;
  std::map<int, Communicator*> members;                  // by rank
  std::map<uint64_t, std::shared_ptr<Collective>> open;  // by how many came before
};

std::mutex mutex;
auto& cliques = *new std::map<std::string, Clique>;  // by unique id
auto& communicators = *new std::set<Communicator*>;  // never freed, so no handle comes twice

thread_local int group_depth;
thread_local std::vector<std::function<int()>> grouped;
std::atomic<char const*> last_error = "";

int refuse(Result result, char const* why) { return last_error = why, result; }

int now_or_at_groups_end(std::function<int()> action) {
  return group_depth ? (grouped.push_back(std::move(action)), kSuccess) : action();
}

Communicator& known(char const* call, Communicator* handle) {
  std::lock_guard lock(mutex);
  if (!communicators.count(handle)) fail(call, "invalid communicator, or one that has ended");
  return *handle;
}

void block_until(char const* call, char const* otherwise, Condition holds) {
  using namespace std::chrono;
  auto const limit = steady_clock::now() + duration<double>(patience_seconds());
  for (;; std::this_thread::sleep_for(1ms)) {
    if (std::lock_guard lock(mutex); holds()) return;
    if (steady_clock::now() > limit) fail(call, std::string("would hang: ") + otherwise);
  }
}

void await_graphs(char const* call, Communicator const& of) {
  block_until(call, "a graph that uses the communicator is never destroyed",
              [&] { return of.graphs.use_count() == 1; });
}

Communicator* enrol(char const* call, Clique& clique, int rank, Card& card) {
  if (clique.members.count(rank)) fail(call, "two communicators have the same rank");
  card.had_context = true;
  return clique.members[rank] = *communicators.insert(new Communicator{clique, rank, card}).first;
}

int check_cards(Clique const& clique) {
  std::set<Card*> used;
  for (auto [rank, member] : clique.members) {
    if (member->card.lost) return refuse(kCudaError, "a card is lost");
    if (!used.insert(&member->card).second) return refuse(kBadUsage, "two ranks share a card");
  }
  return kSuccess;
}

// As in a ring, each slice starts at another rank, and every addition is rounded.
template <class T>
void reduce(std::map<int, Call> const& calls) {
  size_t const ranks = calls.size(), count = calls.at(0).count;
  size_t const hops = ranks - sums_are_wrong();
  std::vector<T> sums(count);
  for (size_t slice = 0; slice < ranks; slice++)
    for (size_t hop = 1; hop <= hops; hop++) {
      T const* const values = static_cast<T const*>(calls.at((slice + hop) % ranks).from);
      for (size_t i = count * slice / ranks; i < count * (slice + 1) / ranks; i++)
        sums[i] = T(float(sums[i]) + float(values[i]));
    }
  for (auto const& [rank, call] : calls) std::ranges::copy(sums, static_cast<T*>(call.to));
}

auto reduce_as(DataType type) {
  return type == kHalf ? reduce<Half> : type == kBfloat16 ? reduce<Bfloat16> : reduce<float>;
}

void check_buffers(Card const& card, Call const& call) {
  require_reachable("ncclAllReduce", card, call.from, call.bytes());
  require_reachable("ncclAllReduce", card, call.to, call.bytes());
}

void require_agreement(Call const& one, Call const& other) {
  if (one.count != other.count) fail("ncclAllReduce", "the ranks disagree on the count");
  if (one.type != other.type) fail("ncclAllReduce", "the ranks disagree on the type");
  if (one.captured != other.captured)
    fail("ncclAllReduce", "the ranks disagree on whether it is in a graph");
}

Condition join(Communicator& self, Call call) {
  if (self.card.spend(self.card.collectives_left) || self.card.stalled)
    return [&self] { return self.ended.load(); };
  std::lock_guard lock(mutex);
  if (self.ended) return nullptr;
  Clique& clique = self.clique;
  auto& slot = clique.open[self.joined++];
  auto const collective = slot ? slot : slot = std::make_shared<Collective>();
  for (auto const& [rank, other] : collective->calls) require_agreement(call, other);
  collective->calls[self.rank] = call;
  auto is_gone = [](auto member) { return member.second->ended || member.second->card.lost; };
  if (collective->calls.size() == clique.size && std::ranges::none_of(clique.members, is_gone)) {
    for (auto [rank, member] : clique.members) check_buffers(member->card, collective->calls[rank]);
    if (card_computes() && card_paused() != Paused::kEverything)
      reduce_as(call.type)(collective->calls);
    clique.open.erase(self.joined - 1);
    collective->done = true;
  }
  return [collective, &self] { return collective->done || self.ended; };
}

// The last rank to end frees what they all hold, once no graph needs that.
int end(char const* call, Communicator& self) {
  std::unique_lock lock(mutex);
  communicators.erase(&self);
  counter("communicators_open")--;
  self.ended = true;
  auto const members = self.clique.members;
  bool const last = std::ranges::all_of(members, [](auto each) { return +each.second->ended; });
  lock.unlock();
  advance_streams();
  if (last)
    for (auto [rank, member] : members)
      if (!member->card.lost) await_graphs(call, *member);
  return kSuccess;
}

void await_collectives(char const* call, Communicator const& self) {
  block_until(call, "a collective is pending, which only ncclCommAbort ends", [&] {
    return self.card.lost || std::ranges::none_of(self.clique.open, [&](auto const& open) {
             return open.second->calls.contains(self.rank);
           });
  });
}

}  // namespace

API ncclGetVersion(int* version) { return answer(version, kVersion); }
API_RETURNING(char const*) ncclGetErrorString(Result result) {
  constexpr char const* kTexts[] = {
      "no error",       "unhandled cuda error", "unhandled system error",
      "internal error", "invalid argument",     "invalid usage"};
  return size_t(result) < std::size(kTexts) ? kTexts[result] : "unknown result code";
}
API_RETURNING(char const*) ncclGetLastError(Communicator*) { return last_error; }

API ncclGroupStart() { return group_depth++, kSuccess; }
API ncclGroupEnd() {
  if (!group_depth) return refuse(kBadUsage, "no group has been started");
  if (--group_depth) return kSuccess;
  for (auto const& action : std::exchange(grouped, {}))
    if (int error = action()) return error;
  return kSuccess;
}

API ncclGetUniqueId(UniqueId* id) {
  static std::atomic<int> made;
  *id = {};
  std::snprintf(id->bytes, sizeof id->bytes, "emulated %d", made++);
  return kSuccess;
}

API ncclCommInitRank(Communicator** handle, int size, UniqueId id, int rank) {
  if (rank < 0 || rank >= size) return refuse(kBadArgument, "the rank is out of range");
  std::unique_lock lock(mutex);
  Clique& clique = cliques.try_emplace({id.bytes, sizeof id.bytes}, size).first->second;
  if (clique.size != size_t(size)) fail(__func__, "the ranks disagree on how many they are");
  *handle = enrol(__func__, clique, rank, current_card());
  counter("communicators_open")++;
  lock.unlock();
  return now_or_at_groups_end([&clique] {
    block_until("ncclCommInitRank", "a rank never arrives",
                [&] { return clique.members.size() == clique.size; });
    return check_cards(clique);
  });
}

API ncclCommInitAll(Communicator** handles, int size, int const* devices) {
  if (size < 1) return refuse(kBadArgument, "there are no ranks");
  std::lock_guard lock(mutex);
  Clique& clique = *new Clique{size_t(size)};
  for (int rank = 0; rank < size; rank++) {
    Card* const card = visible_card(devices ? devices[rank] : rank);
    if (!card) return refuse(kBadArgument, "there is no such card");
    if (is_told_to_fail(__func__, card->index)) return refuse(kSystemError, "told to fail");
    enrol(__func__, clique, rank, *card);
  }
  if (int error = check_cards(clique)) return error;
  for (auto [rank, member] : clique.members) handles[rank] = member;
  counter("communicators_open") += size;
  return kSuccess;
}

// Within one machine, NCCL does not notice that a peer is gone.
API ncclCommGetAsyncError(Communicator* handle, Result* result) {
  return known(__func__, handle), answer(result, kSuccess);
}

// It ends the waits of its own rank alone, whose stream goes on with the sums undone.
API ncclCommAbort(Communicator* handle) {
  return handle ? end(__func__, known(__func__, handle)) : kSuccess;
}
API ncclCommFinalize(Communicator* handle) {
  await_collectives(__func__, known(__func__, handle));
  return await_graphs(__func__, *handle), kSuccess;
}
API ncclCommDestroy(Communicator* handle) {
  if (!handle) return kSuccess;
  await_collectives(__func__, known(__func__, handle));
  return end(__func__, *handle);
}

API ncclAllReduce(void const* from, void* to, size_t count, DataType type, int operation,
                  Communicator* communicator, void* handle) {
  Communicator& self = known(__func__, communicator);
  if (self.card.spend(self.card.calls_left)) return refuse(kCudaError, "the card is lost");
  if (operation != kSum || (type != kHalf && type != kFloat && type != kBfloat16))
    fail(__func__, "not implemented for this type or operation");
  Stream& stream = stream_at(__func__, handle, &self.card);
  if (&card_of(stream) != &self.card)
    fail(__func__, "the stream belongs to " + card_of(stream).name() +
                       ", and the communicator to " + self.card.name());
  Call const call{from, to, count, type, is_capturing(stream)};
  check_buffers(self.card, call);
  Work work{{.collectives = 1, .reduced = call.bytes()}};
  work.join = [&self, call, held = call.captured ? self.graphs : nullptr] {
    return join(self, call);
  };
  return now_or_at_groups_end([&stream, work] {
    return submit("ncclAllReduce", stream, Work(work)) ? refuse(kCudaError, "its launch failed")
                                                       : 0;
  });
}
