// Only barriers order accesses: bar.sync those of a block, and bar.warp.sync those of the lanes
// that it names. Shuffles and mma make lanes meet, but PTX promises nothing of memory around them.
// So the verdict does not depend on the order in which threads were run.
#include "races.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <ranges>
#include <string>
#include <vector>

namespace {

// FlexFlow's attention has 32 threads store each part of the query into `q_vecs`. They store the
// same value, so it does no harm.
constexpr char kExempt[] = "TreeIncMultiHeadAttention37compute_attention_kernel_fused_kernel";

// An access is aligned, so it stays inside one chunk.
constexpr unsigned kSharedBytes = 48 * 1024, kChunk = 16;

struct Access {
  uint16_t offset;
  uint8_t bytes;
  bool writes;
  uint16_t thread;
  uint32_t statement;
  uint32_t meeting;  // the thread's latest bar.warp.sync, as an index into `clocks_`
};

// For each lane, its latest meeting that is ordered before this one, or is this one.
using Clock = std::array<uint32_t, 32>;

// A bit for each byte.
struct Chunk {
  uint16_t touched, written;
};

std::string describe(Access const& access) {
  return "thread " + std::to_string(access.thread) + (access.writes ? " writes" : " reads") +
         " it (PTX statement " + std::to_string(access.statement) + ")";
}

class RaceCheck final : public Races {
 public:
  char const* kernel;

  void access(unsigned thread, unsigned offset, unsigned bytes, bool writes,
              unsigned statement) override {
    Chunk& chunk = chunks_[offset / kChunk];
    uint16_t const bits = ((1 << bytes) - 1) << offset % kChunk;
    overlaps_ |= (writes ? chunk.touched : chunk.written) & bits;
    chunk.touched |= bits;
    if (writes) chunk.written |= bits;
    used_chunks_ = std::max(used_chunks_, offset / kChunk + 1);
    Access& entry = log_.emplace_back();
    entry.offset = offset, entry.bytes = bytes, entry.writes = writes;
    entry.thread = thread, entry.statement = statement, entry.meeting = meetings_[thread];
  }

  void order_lanes(unsigned warp, uint32_t lanes) override {
    Clock joined{};
    for (int lane = 0; lane < 32; lane++) {
      if (!(lanes >> lane & 1)) continue;
      uint32_t& meeting = meetings_[32 * warp + lane];
      for (int i = 0; i < 32; i++) joined[i] = std::max(joined[i], clocks_[meeting][i]);
      joined[lane] = meeting = clocks_.size();
    }
    clocks_.push_back(joined);
  }

  void order_block() override {
    // The writes to a byte must form a chain, so the two around an access stand for them all.
    if (overlaps_)
      compare_with_last_writes(log_), compare_with_last_writes(std::views::reverse(log_));
    std::fill_n(chunks_, used_chunks_, Chunk{});
    if (clocks_.size() > 1) clocks_.resize(1), std::ranges::fill(meetings_, 0);
    log_.clear();
    used_chunks_ = overlaps_ = 0;
  }

 private:
  void compare_with_last_writes(auto&& accesses) const {
    std::vector<Access const*> last(used_chunks_ * kChunk);
    for (Access const& access : accesses) {
      if (!chunks_[access.offset / kChunk].written) continue;
      for (unsigned byte = access.offset; byte < access.offset + access.bytes; byte++) {
        if (Access const* const write = last[byte]; write && write->thread != access.thread)
          require_order(*std::min(write, &access), *std::max(write, &access), byte);
        if (access.writes) last[byte] = &access;
      }
    }
  }

  void require_order(Access const& first, Access const& second, unsigned byte) const {
    bool const share_a_warp = first.thread / 32 == second.thread / 32;
    if (share_a_warp && clocks_[second.meeting][first.thread % 32] > first.meeting) return;
    std::string const what = std::string(kRaceMessage) + " at byte " + std::to_string(byte) + ": " +
                             describe(first) + " and " + describe(second) +
                             ", with no barrier between them";
    fail(kernel, what.c_str());
  }

  // All since the block's last barrier.
  std::vector<Access> log_;
  std::vector<Clock> clocks_{Clock{}};
  uint32_t meetings_[1024] = {};
  Chunk chunks_[kSharedBytes / kChunk] = {};
  unsigned used_chunks_ = 0;
  unsigned overlaps_ = 0;  // usually no written byte is touched twice, and the log can be skipped
};

}  // namespace

Races* race_check_for(char const* kernel) {
  if (std::strstr(kernel, kExempt)) return nullptr;
  static auto* const check = new RaceCheck;
  return check->kernel = kernel, check;
}
