#include "shard.h"

#include <algorithm>

namespace flexspec::tuned {
namespace {

// The head takes this many rows at a time, because a row of logits is large.
constexpr int kHeadRows = 128;

size_t picks_bytes(Architecture const& shape, int most_picks) {
  return shape.is_last_stage ? (most_picks + kHeadRows) * sizeof(Pick) : 0;
}

}  // namespace

Shard::Shard(Teammate mate, Settings const& settings, Architecture const& shape)
    : mate_(mate),
      device_(mate.device()),
      settings_(settings),
      shape_(shape),
      kernels_{shape_, device_.stream()},
      weights_(shape_),
      keys_bytes_(shape.item_bytes() * settings.slots * shape.kv_heads * settings.cells *
                  shape.head_size),
      most_picks_(std::max(shape.whole_vocab, 64 * kHeadRows)),
      cache_(device_memory(2 * shape.layers * keys_bytes_)),
      staging_(device_memory(weights_.largest_on_host)),
      frequencies_(device_memory(shape.frequencies.size() * sizeof(float))),
      rotations_(device_memory(2 * shape.frequencies.size() * sizeof(float) * settings.rows)),
      residual_(rows_of(shape.hidden)),
      normed_(rows_of(shape.hidden)),
      wide_(rows_of(std::max(shape.qkv_width(), shape.up_width()))),
      attended_(rows_of(shape.attention_width())),
      update_(rows_of(shape.hidden)),
      logits_(
          device_memory(shape.is_last_stage ? shape.item_bytes() * kHeadRows * shape.vocab : 0)),
      picks_(device_memory(picks_bytes(shape, most_picks_))),
      downloaded_picks_(pinned_memory(picks_bytes(shape, most_picks_))),
      handed_over_(pinned_memory(
          shape.is_last_stage ? 0 : shape.item_bytes() * settings.rows * shape.hidden)),
      writer_(device_, settings, shape_),
      graphs_(mate, settings.graphs, settings.graph_upload) {
  if (!frequencies_) return;
  device_.copy(frequencies_.get(), shape.frequencies.data(),
               shape.frequencies.size() * sizeof(float), cudaMemcpyHostToDevice);
  device_.wait();
}

Memory Shard::rows_of(size_t width) const {
  return device_memory(settings_.rows * width * shape_.item_bytes());
}

LayerCache Shard::cache_of(int layer) const {
  char* const keys = cache_.get() + 2 * layer * keys_bytes_;
  return {keys, keys + keys_bytes_, settings_.cells};
}

void Shard::launch(std::vector<Piece> const& pieces, Shard const* before) {
  batch_ = writer_.upload(pieces);
  int const rows = batch_.rows.size;
  if (batch_.moves.size > 0) kernels_.move_cells(batch_, cache_of(0), settings_.slots);
  size_t const bytes = shape_.item_bytes() * rows * shape_.hidden;
  if (before) {
    device_.follow(before->device_);
    device_.copy(residual_.get(), before->handed_over_.get(), bytes, cudaMemcpyHostToDevice);
  }
  if (rows > kLargestBucket)
    launch_layers();
  else
    graphs_.run({rows, batch_.tile}, [this] { launch_layers(); });
  check(cudaGetLastError());
  if (shape_.is_last_stage) return;
  device_.copy(handed_over_.get(), residual_.get(), bytes, cudaMemcpyDeviceToHost);
  device_.mark();
}

// Rows that only pad the pass hold rubbish, which never reaches another row or the cache.
void Shard::launch_layers() const {
  int const rows = batch_.rows.size, hidden = shape_.hidden;
  auto* const rotations = reinterpret_cast<float*>(rotations_.get());
  auto const add_up = [&](Memory const& parts) {
    mate_.add_up(parts.get(), size_t(rows) * hidden, shape_.half);
  };

  if (weights_.tokens || frequencies_)
    kernels_.embed(batch_.rows, {weights_.tokens, weights_.positions,
                                 reinterpret_cast<float const*>(frequencies_.get()),
                                 residual_.get(), rotations});
  if (weights_.tokens) add_up(residual_);
  for (int i = 0; i < shape_.layers; i++) {
    Layer const& layer = weights_.layers[i];
    add_and_norm(i > 0 ? &weights_.layers[i - 1].down : nullptr, layer.attention_norm);
    multiply(layer.qkv, normed_, hidden, rows, wide_);
    kernels_.fill_cache(batch_.rows, wide_.get(), layer.qkv.bias, rotations, cache_of(i));
    kernels_.attend(batch_, wide_.get(), cache_of(i), device_.attention_parts(), attended_.get());
    multiply(layer.out, attended_, shape_.attention_width(), rows, update_);
    add_up(update_);
    add_and_norm(&layer.out, layer.feed_forward_norm);
    multiply(layer.up, normed_, hidden, rows, wide_);
    kernels_.activate(rows, wide_.get(), layer.up.bias);
    multiply(layer.down, wide_, shape_.up_width(), rows, update_);
    add_up(update_);
  }
  // Only for the addition, after which the next stage needs nothing but the residual.
  Layer const& last = weights_.layers.back();
  if (!shape_.is_last_stage) add_and_norm(&last.down, last.feed_forward_norm);
}

void Shard::add_and_norm(Linear const* previous, Norm const& norm) const {
  kernels_.add_and_norm(batch_.rows.size, {residual_.get(), previous ? update_.get() : nullptr,
                                           previous ? previous->bias : nullptr, norm.weight,
                                           norm.bias, nullptr, normed_.get()});
}

int Shard::most_rows_scored(int top_k) const { return std::min(kHeadRows, most_picks_ / top_k); }

void Shard::score(int first, int rows, int top_k, void* logits) {
  Norm const& norm = weights_.final_norm;
  kernels_.add_and_norm(rows, {residual_.get(), update_.get(), weights_.layers.back().down.bias,
                               norm.weight, norm.bias, batch_.asked.data + first, normed_.get()});
  multiply(weights_.head, normed_, shape_.hidden, rows, logits_);
  downloaded_ = {reinterpret_cast<Pick*>(downloaded_picks_.get()), std::min(top_k, shape_.vocab),
                 /*is_part=*/!mate_.is_alone()};
  Picks on_card = downloaded_;
  on_card.entries = reinterpret_cast<Pick*>(picks_.get());
  kernels_.pick(rows, logits_.get(), on_card);
  device_.copy(downloaded_.entries, on_card.entries, sizeof(Pick) * rows * on_card.stride(),
               cudaMemcpyDeviceToHost);

  size_t const item = shape_.item_bytes(), width = item * shape_.vocab;
  if (logits && mate_.is_alone()) {
    device_.copy(logits, logits_.get(), rows * width, cudaMemcpyDeviceToHost);
  } else if (logits) {
    wait();  // a copy to pageable memory would wait too, but for ever if a card were lost
    check(cudaMemcpy2DAsync(static_cast<char*>(logits) + item * shape_.first_token,
                            item * shape_.whole_vocab, logits_.get(), width, width, rows,
                            cudaMemcpyDeviceToHost, device_.stream()));
  }
  wait();
}

void Shard::multiply(Linear const& linear, Memory const& x, int x_stride, int rows,
                     Memory const& y) const {
  void const* matrix = linear.matrix;
  if (linear.is_on_host) {
    size_t const bytes = shape_.item_bytes() * linear.outputs * linear.inputs;
    device_.copy(staging_.get(), matrix, bytes, cudaMemcpyHostToDevice);
    matrix = staging_.get();
  }
  device_.multiply(shape_.half, matrix, linear.outputs, linear.inputs, x.get(), x_stride, rows,
                   y.get());
}

}  // namespace flexspec::tuned
