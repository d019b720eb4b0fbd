// Attention for a full tile in 16 bits, which prompts and trees need. Sums are in float32.
#pragma once

#include <cmath>

#include "attention.cuh"
#include "tensor_cores.cuh"

namespace flexspec::tuned {

// Over the four lanes that share a row.
template <class Combine>
__device__ __forceinline__ float reduce_row(float value, Combine combine) {
  value = combine(value, exchange(value, 1));
  return combine(value, exchange(value, 2));
}

// Two warps share 16 queries. Both compute their scores, and each sums half of the head. A product
// does not mind the order of a head's items, so each lane takes adjacent ones, in one load.
template <class T, int kHead>
__device__ __forceinline__ void attend_on_tensor_cores(Attention<T, kHead> const& arrays,
                                                       Task const& task) {
  static_assert(kLargestTile == 32 && kAttentionWarps == 4);
  constexpr int kLoads = kHead / 32, kCellBlocks = kCellsPerStep / 8, kItems = kHead / 16;
  // The padding gives the lanes that load together different banks.
  __shared__ __align__(16) T keys[kCellsPerStep][kHead + 32];
  __shared__ __align__(16) T values[kCellsPerStep][kHead + 8];
  auto const four_pairs = [](T const* items) {
    return load_raw<2>(reinterpret_cast<uint2 const*>(items));
  };

  int const warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  int const first_query = warp / 2 * 16, first_item = warp % 2 * kHead / 2;
  bool const has_queries = first_query < task.queries;  // the same for a whole warp
  Steps<T, kHead> next{arrays, task};
  next.fetch_keys(), next.fetch_values();

  // `r` chooses between a lane's two queries, and `c` between its two columns.
  Pack<uint2, 2> queries[2][kLoads] = {};
  Viewer viewers[2];
  Softmax softmaxes[2];  // a lane's total is that of its own cells
#pragma unroll
  for (int r = 0; r < 2; r++) {
    int const query = first_query + g + 8 * r;
    viewers[r] = Viewer::of(arrays, task, query);
    softmaxes[r] = {kNoScore, 0};
    if (query >= task.queries) continue;
#pragma unroll
    for (int i = 0; i < kLoads; i++)
      queries[r][i] = four_pairs(arrays.input(task, query) + 32 * i + 8 * t);
  }
  // Column n of sums[i] is item first_item + n * kItems + i.
  float sums[kItems][2][2] = {};

  for (int first = arrays.begin_of(task); first < task.end; first += kCellsPerStep) {
    __syncthreads();  // the previous step's readers are done
    next.keys.land(keys), next.values.land(values);
    next.fetch_keys(), next.fetch_values();
    __syncthreads();
    if (!has_queries) continue;

    float scores[kCellBlocks][2][2] = {};
#pragma unroll
    for (int block = 0; block < kCellBlocks; block++) {
#pragma unroll
      for (int i = 0; i < kLoads; i++) {
        Pack<uint2, 2> const key = four_pairs(&keys[8 * block + g][32 * i + 8 * t]);
#pragma unroll
        for (int j = 0; j < 2; j++)
          add_products<T>(scores[block], queries[0][i][j], queries[1][i][j], key[j]);
      }
    }

    float highest[2] = {softmaxes[0].highest, softmaxes[1].highest};
#pragma unroll
    for (int block = 0; block < kCellBlocks; block++) {
#pragma unroll
      for (int c = 0; c < 2; c++) {
        int const cell = first + 8 * block + 2 * t + c;
        Visit const visit = cell < task.end ? arrays.visit_of(task, cell) : Visit{0, 0};
#pragma unroll
        for (int r = 0; r < 2; r++) {
          float& score = scores[block][r][c];
          score = viewers[r].sees(cell, visit) ? score * arrays.scale : -INFINITY;
          highest[r] = fmaxf(highest[r], score);
        }
      }
    }
#pragma unroll
    for (int r = 0; r < 2; r++) {
      highest[r] = reduce_row(highest[r], Highest());
      float const fade = exp2f(softmaxes[r].highest - highest[r]);
      softmaxes[r] = {highest[r], softmaxes[r].total * fade};
#pragma unroll
      for (int i = 0; i < kItems; i++) sums[i][r][0] *= fade, sums[i][r][1] *= fade;
    }

#pragma unroll
    for (int block = 0; block < kCellBlocks; block++) {
      uint32_t weights[2];
#pragma unroll
      for (int r = 0; r < 2; r++) {
        T const even = exp2f(scores[block][r][0] - highest[r]);
        T const odd = exp2f(scores[block][r][1] - highest[r]);
        softmaxes[r].total += float(even) + float(odd);
        weights[r] = pair_of(even, odd);
      }
      auto const even = load_raw<kItems>(&values[8 * block + 2 * t][first_item + g * kItems]);
      auto const odd = load_raw<kItems>(&values[8 * block + 2 * t + 1][first_item + g * kItems]);
#pragma unroll
      for (int i = 0; i < kItems; i++)
        add_product<T>(sums[i], weights[0], weights[1], pair_of(even[i], odd[i]));
    }
  }

#pragma unroll
  for (int r = 0; r < 2; r++) softmaxes[r].total = reduce_row(softmaxes[r].total, Sum());
#pragma unroll
  for (int r = 0; r < 2; r++) {
    int const query = first_query + g + 8 * r;
    if (query >= task.queries) return;
#pragma unroll
    for (int offset = 0; offset < 2 * kItems; offset += 4) {
      Pack<float, 4> sum;
#pragma unroll
      for (int j = 0; j < 4; j++) sum[j] = sums[offset % kItems + j][r][offset / kItems];
      arrays.finish(task, query, first_item + 2 * t * kItems + offset, sum, softmaxes[r]);
    }
  }
}

}  // namespace flexspec::tuned
