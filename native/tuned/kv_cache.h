// A model's keys and values: pages that slots take as their texts grow. A page has the same number
// on all cards. Their memory is allocated when it is first needed, so the rest stays free for
// others.
#pragma once

#include <list>
#include <set>

#include "architecture.h"
#include "device.h"

namespace flexspec::tuned {

class KvCache {
 public:
  // `shapes` has an entry for each card.
  KvCache(Settings const& settings, std::vector<Architecture> const& shapes);

  static size_t most_pages(Settings const& settings);

  // Gives each extension the cells that it needs, or throws CacheFull.
  void reserve(std::vector<Extension> const& extensions);
  // Takes back the pages beyond an extension's cells. Until its pass, moves may read them.
  void trim(Extension const& extension);
  void release(int slot);

  std::vector<int> const& pages_of(int slot) const { return slots_[slot]; }
  char* address(int card, int page) const { return addresses_[card][page]; }

 private:
  size_t pages() const { return addresses_[0].size(); }
  bool try_to_grow();
  void take_back(int slot, size_t kept);

  int const first_gpu_;
  size_t const most_pages_;
  std::vector<size_t> page_bytes_;  // by card
  size_t slab_pages_;
  std::list<std::list<Allocator>> slabs_;  // each with an allocation on every card
  std::vector<std::vector<char*>> addresses_;
  std::vector<std::vector<int>> slots_;
  std::set<int> free_;  // the lowest go first, so that the last slabs empty
};

}  // namespace flexspec::tuned
