// A warp's matrix products of 16-bit factors, with sums in float32.
#pragma once

#include "primitives.cuh"

namespace flexspec::tuned {

#ifdef __CUDA_ARCH__
constexpr int kArch = __CUDA_ARCH__;
#else
constexpr int kArch = 0;
#endif

template <class T>
constexpr bool kHasTensorCores = (kIsHalf<T> && kArch >= 750) || (kIsBfloat<T> && kArch >= 800);

#define MMA(shape, type, factors, ...)                                                  \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                  \
               ".f32 {%0, %1, %2, %3}, " factors ", {%0, %1, %2, %3};"                  \
               : "+f"(sums[0][0]), "+f"(sums[0][1]), "+f"(sums[1][0]), "+f"(sums[1][1]) \
               : __VA_ARGS__)

// Adds A (16 by 8) times B (8 by 8) to `sums`. Lane 4g + t holds items 2t and 2t + 1 of: rows g
// and g + 8 of A, column g of B, and rows g and g + 8 of the sums.
template <class T>
__device__ __forceinline__ void add_product(float (&sums)[2][2], uint32_t upper, uint32_t lower,
                                            uint32_t column) {
  if constexpr (kIsHalf<T>)
    MMA("m16n8k8", "f16", "{%4, %5}, {%6}", "r"(upper), "r"(lower), "r"(column));
  else
    MMA("m16n8k8", "bf16", "{%4, %5}, {%6}", "r"(upper), "r"(lower), "r"(column));
}

// Two such products, in the time of one from sm_80 on.
template <class T>
__device__ __forceinline__ void add_products(float (&sums)[2][2], uint2 upper, uint2 lower,
                                             uint2 column) {
  if constexpr (kArch < 800) {
    add_product<T>(sums, upper.x, lower.x, column.x);
    add_product<T>(sums, upper.y, lower.y, column.y);
  } else if constexpr (kIsHalf<T>) {
    MMA("m16n8k16", "f16", "{%4, %5, %6, %7}, {%8, %9}", "r"(upper.x), "r"(lower.x), "r"(upper.y),
        "r"(lower.y), "r"(column.x), "r"(column.y));
  } else {
    MMA("m16n8k16", "bf16", "{%4, %5, %6, %7}, {%8, %9}", "r"(upper.x), "r"(lower.x), "r"(upper.y),
        "r"(lower.y), "r"(column.x), "r"(column.y));
  }
}

#undef MMA

}  // namespace flexspec::tuned
