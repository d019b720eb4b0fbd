// The best tokens of each logit row and their log-probabilities, one block per row.
#pragma once

#include <cmath>
#include <cstdint>

namespace flexspec {

constexpr int kTopKThreads = 256;

struct Candidate {
  float logit;
  int32_t id;
};

__device__ inline bool beats(Candidate a, Candidate b) {
  return a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
}

template <class Value, class Combine>
__device__ Value reduce_block(Value value, Combine combine) {
  __shared__ Value values[kTopKThreads];
  __syncthreads();
  values[threadIdx.x] = value;
  for (int half = kTopKThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half)
      values[threadIdx.x] = combine(values[threadIdx.x], values[threadIdx.x + half]);
  }
  __syncthreads();
  return values[0];
}

// A row with a NaN or an infinite best logit gets NaN log-probabilities.
template <class T>
__global__ void top_k_kernel(T const* logits, int vocab, int32_t const* rows, int k, int32_t* ids,
                             float* logprobs) {
  T const* row = logits + size_t(rows[blockIdx.x]) * vocab;
  Candidate previous{};
  float normalizer = 0;
  for (int rank = 0; rank < k; rank++) {
    Candidate best{-INFINITY, vocab - 1};
    for (int id = threadIdx.x; id < vocab; id += kTopKThreads) {
      Candidate const candidate{float(row[id]), id};
      if (beats(candidate, best) && (rank == 0 || beats(previous, candidate))) best = candidate;
    }
    previous = reduce_block(best, [](Candidate a, Candidate b) { return beats(a, b) ? a : b; });
    if (rank == 0) {
      float sum = 0;
      for (int id = threadIdx.x; id < vocab; id += kTopKThreads)
        sum += expf(float(row[id]) - previous.logit);
      normalizer = previous.logit + logf(reduce_block(sum, [](float a, float b) { return a + b; }));
    }
    if (threadIdx.x == 0) {
      ids[blockIdx.x * k + rank] = previous.id;
      logprobs[blockIdx.x * k + rank] = previous.logit - normalizer;
    }
  }
}

}  // namespace flexspec
