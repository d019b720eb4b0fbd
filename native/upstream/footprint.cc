#include "footprint.h"

#include <algorithm>

#include "../numbers.h"

namespace flexspec {
namespace {

// FlexFlow's workspace and batch metadata, and alignment.
constexpr size_t kFixedBytes = 16 * kMib;

Footprint measure_share(Settings const& settings, Description const& decoder, Share const& share) {
  size_t const item = bytes_of(decoder.type), hidden = decoder.hidden, inner = share.intermediate;
  size_t const width = share.heads * decoder.head_size, vocab = decoder.vocab;
  size_t const norm = (1 + decoder.layer_norm) * hidden;
  bool const is_first = share.first_layer == 0;
  bool const is_last = share.first_layer + share.layers == decoder.layers;

  size_t const matrices = hidden * (4 * width + (2 + decoder.gated) * inner);
  size_t const vectors = 2 * norm + decoder.qkv_bias * (3 * width + inner + 2 * hidden);
  size_t const cache = 2 * width * settings.slots * settings.cells();
  size_t const tables = is_first * (vocab + decoder.position_offset + decoder.positions) * hidden +
                        is_last * (vocab * hidden + norm);
  // Each layer owns copies of QKV and of the attention's output, a buffer for each norm, and rotary
  // scratch in complex64. Without rotations it takes a little less.
  size_t const layer_scratch = (4 * width + 2 * hidden + 8) * item + 8 * width;
  // Layers take turns with the activations.
  size_t const activations = (is_first ? 7 : 9) * hidden + 4 * width + 3 * inner + is_last * vocab;
  size_t const all = (share.layers * (matrices + vectors + cache) + tables) * item +
                     settings.rows * (share.layers * layer_scratch + activations * item);
  size_t const offloaded = share.offloaded_layers * matrices * item;
  return {all - offloaded, offloaded};
}

}  // namespace

std::vector<Footprint> measure_pools(Settings const& settings, Specs const& specs) {
  std::vector<Footprint> cards(settings.tensor * settings.pipeline);
  size_t largest = 0;
  for (ModelSpec const& spec : specs)
    for (size_t card = 0; card < spec.shares.size(); card++) {
      Footprint const own = measure_share(settings, spec.description, spec.shares[card]);
      largest = std::max(largest, cards.at(card).on_card += own.on_card);
      cards[card].offloaded += own.offloaded;
    }
  for (Footprint& card : cards)
    card.on_card = round_up(kFixedBytes + largest, kMib) + staging_bytes(specs);
  return cards;
}

size_t staging_bytes(Specs const& specs) {
  size_t largest = 0;
  for (auto const& [decoder, shares, twin] : specs)
    for (Share const& share : shares) {
      size_t const outputs = std::max(3 * share.heads * decoder.head_size, share.intermediate);
      if (share.offloaded_layers)
        largest = std::max(largest, outputs * decoder.hidden * bytes_of(decoder.type));
    }
  return round_up(largest, kMib);
}

}  // namespace flexspec
