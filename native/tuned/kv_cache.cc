#include "kv_cache.h"

#include <algorithm>

#include "../numbers.h"
#include "../passes.h"

namespace flexspec::tuned {
namespace {

constexpr size_t kSlabBytes = 64 << 20;
// Empty slabs that are kept for the next request, because allocating waits for the card.
constexpr size_t kSpareSlabs = 8;
// What growing leaves of a card that others have filled: cuBLAS and CUDA graphs still allocate.
constexpr size_t kLeftFreeBytes = 128 << 20;

size_t pages_for(size_t cells) { return divide_up<size_t>(cells, kPageCells); }

size_t pages_for(Extension const& extension) {
  return pages_for(extension.committed + extension.parents.size());
}

}  // namespace

KvCache::KvCache(Settings const& settings, std::vector<Architecture> const& shapes)
    : first_gpu_(settings.gpu),
      most_pages_(most_pages(settings)),
      addresses_(shapes.size()),
      slots_(settings.slots) {
  for (Architecture const& shape : shapes) page_bytes_.push_back(shape.page_bytes());
  size_t const largest = *std::max_element(page_bytes_.begin(), page_bytes_.end());
  slab_pages_ = std::max<size_t>(1, kSlabBytes / largest);
}

// A text of `cache_tokens` has room for any tree after it.
size_t KvCache::most_pages(Settings const& settings) {
  return std::min(pages_for(size_t(settings.cache_tokens) + settings.tree_nodes),
                  settings.slots * pages_for(settings.cells()));
}

void KvCache::reserve(std::vector<Extension> const& extensions) {
  size_t lacking = 0;
  for (Extension const& extension : extensions) {
    size_t const held = slots_[extension.slot].size();
    lacking += std::max(held, pages_for(extension)) - held;
    for (auto const& move : extension.moves)
      for (size_t cell : move) require(cell < held * kPageCells, "no such cell");
  }
  while (free_.size() < lacking)
    if (!try_to_grow()) throw CacheFull(pages() * kPageCells);
  for (Extension const& extension : extensions)
    for (auto& own = slots_[extension.slot]; own.size() < pages_for(extension);)
      own.push_back(free_.extract(free_.begin()).value());
}

void KvCache::trim(Extension const& extension) { take_back(extension.slot, pages_for(extension)); }

void KvCache::release(int slot) {
  take_back(slot, 0);
  size_t end = pages();  // of those in use
  for (auto page = free_.rbegin(); page != free_.rend() && size_t(*page) == end - 1; ++page) end--;
  size_t const kept = divide_up(end, slab_pages_) + kSpareSlabs;
  if (kept >= slabs_.size()) return;
  while (slabs_.size() > kept) slabs_.pop_back();
  free_.erase(free_.lower_bound(kept * slab_pages_), free_.end());
  for (auto& own : addresses_) own.resize(kept * slab_pages_);
}

bool KvCache::try_to_grow() {
  size_t const first = pages(), count = std::min(slab_pages_, most_pages_ - first);
  if (count == 0) return false;
  std::list<Allocator> slab;
  std::vector<char*> starts;
  try {
    for (size_t card = 0; card < page_bytes_.size(); card++) {
      size_t const bytes = count * page_bytes_[card];
      if (free_bytes(first_gpu_ + card) < bytes + kLeftFreeBytes) return false;
      starts.push_back(slab.emplace_back(first_gpu_ + card).on_card(bytes));
    }
  } catch (std::bad_alloc const&) {
    return false;
  }
  slabs_.push_back(std::move(slab));
  for (size_t page = 0; page < count; page++) {
    free_.insert(free_.end(), first + page);
    for (size_t card = 0; card < starts.size(); card++)
      addresses_[card].push_back(starts[card] + page * page_bytes_[card]);
  }
  return true;
}

void KvCache::take_back(int slot, size_t kept) {
  for (auto& own = slots_.at(slot); own.size() > kept; own.pop_back()) free_.insert(own.back());
}

}  // namespace flexspec::tuned
