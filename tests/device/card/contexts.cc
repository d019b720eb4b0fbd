// Which cards a process sees, and which of them each thread is on.
#include <dlfcn.h>

#include <algorithm>
#include <sstream>

#include "card.h"

namespace {

// Without a destructor, since the process's exit handlers still make calls.
thread_local Card* stack[64];
thread_local size_t depth;

Card* named(std::string const& entry) {
  if (entry.starts_with("GPU-")) {
    auto matches = [&](Card const& card) { return card_uuid(card.index).starts_with(entry); };
    return std::ranges::count_if(cards(), matches) == 1 ? &*std::ranges::find_if(cards(), matches)
                                                        : nullptr;
  }
  char* end;
  size_t const index = std::strtoul(entry.c_str(), &end, 10);
  return end != entry.c_str() && index < cards().size() ? &cards()[index] : nullptr;
}

struct Visible {
  std::vector<Card*> list;
  int status = 0;
};

Visible read_visible() {
  Visible found;
  if (char const* const chosen = std::getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream entries(chosen);
    for (std::string entry; std::getline(entries, entry, ',') && named(entry);) {
      if (std::ranges::count(found.list, named(entry))) return {.status = kInvalidDevice};
      found.list.push_back(named(entry));
    }
  } else {
    for (Card& card : cards()) found.list.push_back(&card);
  }
  if (found.list.empty()) found.status = kNoDevice;
  return found;
}

Visible const& visible() {
  static auto const& found = *new Visible(read_visible());
  return found;
}

void set_current(Card* card) {
  card->had_context = true;
  depth = std::max<size_t>(depth, 1);
  stack[depth - 1] = card;
}

int ordinal_of(Card const& card) {
  return std::ranges::find(visible().list, &card) - visible().list.begin();
}

int enable_peer_access(Card& card, Card const& peer) {
  if (!cards_are_peers()) return kNoPeerAccess;
  if (card.maps(&peer)) return kPeerAccessIsOn;
  return card.peers |= uint64_t(1) << peer.index, 0;
}

}  // namespace

std::vector<Card>& cards() {
  static auto& all = *[] {
    auto* const made = new std::vector<Card>(installed_cards());
    for (size_t index = 0; index < made->size(); index++)
      (*made)[index].index = index, (*made)[index].stalled = card_stalls(index);
    return made;
  }();
  return all;
}

Card* visible_card(int ordinal) {
  return size_t(ordinal) < visible().list.size() ? visible().list[ordinal] : nullptr;
}

Card* current_context() { return depth ? stack[depth - 1] : nullptr; }

Card& current_card() {
  if (!depth) {
    if (!visible_card(0)) fail("the runtime", "no card is visible");
    set_current(visible_card(0));
  }
  return *stack[depth - 1];
}

void require_current(char const* call, char const* what, Card const& owner) {
  if (&owner != &current_card())
    fail(call, std::string(what) + " belongs to " + owner.name() + ", but " +
                   current_card().name() + " is current");
}

API cuInit(unsigned) {
  // Joining the global scope puts our runtime and cuBLAS calls ahead of NVIDIA's.
  dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
  return visible().status;
}
API cuDeviceGetCount(int* count) { return answer(count, visible().list.size()); }
API cudaGetDeviceCount(int* count) { return cuDeviceGetCount(count), report(visible().status); }

API cuDevicePrimaryCtxRetain(Card** context, int device) {
  if (!(*context = visible_card(device))) return kInvalidDevice;
  (*context)->had_context = true;
  return 0;
}
SUCCEEDS(cuDevicePrimaryCtxSetFlags_v2)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)

API cuCtxPushCurrent_v2(Card* context) {
  if (!context) return kInvalidContext;
  if (depth == std::size(stack)) fail(__func__, "contexts are pushed and never popped");
  return stack[depth++] = context, 0;
}
API cuCtxPopCurrent_v2(Card** context) {
  return depth ? answer(context, stack[--depth]) : kInvalidContext;
}
API cuCtxSetCurrent(Card* context) {
  if (context) return set_current(context), 0;
  return depth -= depth > 0, 0;
}
API cuCtxGetCurrent(Card** context) { return answer(context, current_context()); }
API cuCtxGetDevice(int* device) {
  return depth ? answer(device, ordinal_of(current_card())) : kInvalidContext;
}

API cudaSetDevice(int ordinal) {
  if (!visible_card(ordinal)) return report(kInvalidDevice);
  return set_current(visible_card(ordinal)), 0;
}
API cudaGetDevice(int* ordinal) { return answer(ordinal, depth ? ordinal_of(current_card()) : 0); }

API cuDeviceCanAccessPeer(int* can, int device, int peer) {
  if (!visible_card(device) || !visible_card(peer)) return kInvalidDevice;
  return answer(can, device != peer && cards_are_peers());
}
API cuCtxEnablePeerAccess(Card* peer, unsigned) {
  DRIVER_CALL;
  if (!peer || peer == &card) return kInvalidContext;
  return enable_peer_access(card, *peer);
}
API cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return report(cuDeviceCanAccessPeer(can, device, peer));
}
API cudaDeviceEnablePeerAccess(int peer, unsigned) {
  RUNTIME_CALL;
  if (!visible_card(peer) || visible_card(peer) == &card) return report(kInvalidDevice);
  return report(enable_peer_access(card, *visible_card(peer)));
}
