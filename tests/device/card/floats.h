// The 16-bit floats, which g++ 12 converts one at a time or lacks.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

using Half = _Float16;
// Eight at any address. Parsing immintrin.h would slow down every kernel's compilation.
using Floats [[gnu::vector_size(32), gnu::aligned(4)]] = float;
using Shorts [[gnu::vector_size(16), gnu::aligned(2)]] = short;

struct Bfloat16 {
  uint16_t bits;

  Bfloat16() = default;
  Bfloat16(float value) {
    uint32_t const whole = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fff : (whole + 0x7fff + (whole >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

inline void widen(Half const* values, size_t count, float* wide) {
  size_t done = 0;
#ifdef __F16C__
  for (; done + 8 <= count; done += 8)
    *(Floats*)(wide + done) = __builtin_ia32_vcvtph2ps256(*(Shorts const*)(values + done));
#endif
  for (; done < count; done++) wide[done] = values[done];
}

inline void widen(Bfloat16 const* values, size_t count, float* wide) {
  auto const* const bits = reinterpret_cast<uint16_t const*>(values);
  auto* const words = reinterpret_cast<uint32_t*>(wide);
#pragma omp simd
  for (size_t i = 0; i < count; i++) words[i] = uint32_t(bits[i]) << 16;
}
