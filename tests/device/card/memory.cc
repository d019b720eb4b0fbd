// Allocations: lazy, counted against their card's size, and known to the bounds checks.
#include <sys/mman.h>

#include <map>
#include <mutex>

#include "streams.h"

namespace {

std::recursive_mutex mutex;
auto& allocations = *new std::map<uint64_t, Allocation>;

}  // namespace

size_t allocated_bytes(Card const* card) {
  std::lock_guard lock(mutex);
  size_t bytes = 0;
  for (auto const& [start, allocation] : allocations)
    if (allocation.card == card) bytes += allocation.range.bytes;
  return bytes;
}

size_t free_bytes(Card const& card) { return card_bytes(card.index) - allocated_bytes(&card); }

void add_allocation(void* address, size_t bytes, Card* card) {
  std::lock_guard lock(mutex);
  allocations[uint64_t(address)] = {{uint64_t(address), bytes}, card};
}

void remove_allocation(void* address) {
  std::lock_guard lock(mutex);
  if (!allocations.erase(uint64_t(address))) fail("free", "not an allocation");
}

int allocate(void** address, size_t bytes, Card* card) {
  if (int error = check_unsafe_call()) return error;
  std::lock_guard lock(mutex);
  if (!bytes) return *address = nullptr, 0;
  if (card && bytes > free_bytes(*card)) return report(kOutOfMemory);
  *address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return report(kOutOfMemory);
  add_allocation(*address, bytes, card);
  return 0;
}

int release(void* address) {
  if (int error = check_unsafe_call()) return error;
  if (!address) return 0;
  auto const [range, owner] = allocation_at(uint64_t(address));
  // As on a real card, this waits for all that was submitted.
  if (Card* const card = owner ? owner : current_context())
    if (int error = await("free", marks_of(*card))) return error;
  remove_allocation(address);
  return munmap(address, range.bytes);
}

Allocation allocation_at(uint64_t address) {
  std::lock_guard lock(mutex);
  auto found = allocations.upper_bound(address);
  if (found == allocations.begin() || !(--found)->second.range.holds(address, 1)) return {};
  return found->second;
}

bool is_addressable(void const* address, size_t bytes) {
  return !bytes || allocation_at(uint64_t(address)).range.holds(uint64_t(address), bytes);
}

Allocation require_addressable(char const* call, void const* address, size_t bytes) {
  if (!bytes) return {};
  Allocation const found = allocation_at(uint64_t(address));
  if (!found.range.holds(uint64_t(address), bytes))
    fail(call, "global memory access out of bounds");
  return found;
}

Range require_reachable(char const* call, Card const& card, void const* address, size_t bytes) {
  auto const [range, owner] = require_addressable(call, address, bytes);
  if (owner && owner != &card)
    fail(call, "runs on " + card.name() + " and touches the memory of " + owner->name());
  return range;
}
