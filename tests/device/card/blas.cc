// cuBLAS. Where a call lets cuBLAS give up precision, this one does, so that tests notice.
#include <pthread.h>

#include <algorithm>
#include <vector>

#include "floats.h"
#include "streams.h"

namespace {

enum Operation { kPlain, kTransposed };
enum DataType { kFloat = 0, kHalf = 2, kBfloat16 = 14 };
enum ComputeType { kComputeHalf = 64, kComputeFloat = 68 };
constexpr int kDefaultAlgorithm = -1, kDefaultTensorOp = 99;
constexpr int kAllocationFailed = 3, kBadValue = 7, kExecutionFailed = 13, kNotSupported = 15;

struct Handle {
  Card& card;
  void* stream = nullptr;
  bool destroyed = false;  // it stays allocated, so that a later use is noticed
};

Handle& known(char const* call, Handle* handle) {
  if (!handle || handle->destroyed) fail(call, "invalid handle");
  return *handle;
}

struct Precision {
  bool half_inputs, half_sums;
};

float const* as_floats(float const* values, size_t count, Precision precision, float* scratch) {
  if (!precision.half_inputs) return values;
  std::transform(values, values + count, scratch, [](float value) { return Half(value); });
  return scratch;
}

template <class T>
float const* as_floats(T const* values, size_t count, Precision, float* scratch) {
  return widen(values, count, scratch), scratch;
}

// Independent partial sums keep the processor busy, and do not depend on the batch.
float dot(float const* a, float const* b, int count, Precision precision) {
  constexpr int kLanes = 32;
  float sums[kLanes] = {}, total = 0;
  int i = 0;
  for (; !precision.half_sums && i + kLanes <= count; i += kLanes) {
#pragma GCC unroll 32
    for (int lane = 0; lane < kLanes; lane++) sums[lane] += a[i + lane] * b[i + lane];
  }
  for (; i < count; i++)
    total = precision.half_sums ? Half(total + a[i] * b[i]) : total + a[i] * b[i];
#pragma omp simd reduction(+ : total)
  for (int lane = 0; lane < kLanes; lane++) total += sums[lane];
  return total;
}

// The real library loads modules and runs heuristics on its caller's stack.
void require_stack() {
  static thread_local char const* const bottom = [] {
    pthread_attr_t attributes;
    void* address;
    size_t bytes;
    pthread_getattr_np(pthread_self(), &attributes);
    pthread_attr_getstack(&attributes, &address, &bytes);
    pthread_attr_destroy(&attributes);
    return static_cast<char const*>(address);
  }();
  if (static_cast<char const*>(__builtin_frame_address(0)) - bottom < 1 << 20)
    fail("cublasGemmEx", "called with less than 1 MiB of stack left");
}

// C = alpha * A^T B + beta * C, column-major.
template <class T, class Out>
void gemm(int m, int n, int k, float alpha, void const* a, size_t lda, void const* b, size_t ldb,
          float beta, void* c, size_t ldc, Precision precision) {
  std::vector<float> scratch(size_t(n + 1) * k);
  std::vector<float const*> columns(n);
  for (size_t j = 0; j < columns.size(); j++)
    columns[j] = as_floats(static_cast<T const*>(b) + j * ldb, k, precision, &scratch[(j + 1) * k]);
  for (int i = 0; i < m; i++) {
    float const* row = as_floats(static_cast<T const*>(a) + i * lda, k, precision, &scratch[0]);
    for (int j = 0; j < n; j++) {
      Out& out = static_cast<Out*>(c)[i + j * ldc];
      out = alpha * dot(row, columns[j], k, precision) + (beta ? beta * float(out) : 0);
    }
  }
}

template <class T>
auto gemm_into(DataType output) {
  return output == kFloat ? gemm<T, float> : gemm<T, T>;
}

size_t bytes_of(DataType type) { return type == kFloat ? 4 : 2; }

}  // namespace

API cublasCreate_v2(Handle** handle) {
  CALL_FAILING_WITH(kExecutionFailed);
  if (check_unsafe_call()) return kAllocationFailed;
  return counter("handles_open")++, answer(handle, new Handle{card});
}
API cublasDestroy_v2(Handle* handle) {
  known(__func__, handle).destroyed = true;
  return counter("handles_open")--, 0;
}
API cublasSetStream_v2(Handle* handle, void* stream) {
  return known(__func__, handle).stream = stream, 0;
}
API cublasSetWorkspace_v2(Handle* handle, void* workspace, size_t bytes) {
  CALL_FAILING_WITH(kExecutionFailed);
  require_reachable(__func__, known(__func__, handle).card, workspace, bytes);
  return uint64_t(workspace) % 256 ? kBadValue : 0;
}
API cublasGetMathMode(void*, int* mode) { return *mode = 0; }
API cublasSetMathMode(void*, int mode) {
  constexpr int kDefault = 0, kNoRoundedParts = 16;
  if (mode != kDefault && mode != kNoRoundedParts) fail(__func__, "not implemented for this mode");
  return 0;
}
UNIMPLEMENTED(cublasSgeam)

API cublasGemmEx(Handle* handle, Operation a_operation, Operation b_operation, int m, int n, int k,
                 void const* alpha, void const* a, DataType type, int lda, void const* b,
                 DataType b_type, int ldb, void const* beta, void* c, DataType c_type, int ldc,
                 ComputeType compute, int algorithm) {
  CALL_FAILING_WITH(kExecutionFailed);
  require_current(__func__, "the handle", known(__func__, handle).card);
  Stream& stream = current_cards_stream(__func__, handle->stream);
  bool const has_types =
      (type == kFloat || type == kHalf || type == kBfloat16) && b_type == type &&
      (compute == kComputeFloat ? c_type == type || c_type == kFloat
                                : compute == kComputeHalf && c_type == type && type != kBfloat16);
  if (!has_types || a_operation != kTransposed || b_operation != kPlain ||
      (algorithm != kDefaultAlgorithm && algorithm != kDefaultTensorOp))
    fail(__func__, "not implemented for these types, layouts or algorithm");
  if (type == kBfloat16 && card_arch(card.index) < 80) return kNotSupported;
  if (m < 1 || n < 1 || k < 1 || lda < k || ldb < k || ldc < m) fail(__func__, "invalid sizes");
  require_stack();
  Precision const precision{algorithm == kDefaultTensorOp, compute == kComputeHalf};
  auto scalar = [&](void const* value) {
    return precision.half_sums ? float(*static_cast<Half const*>(value))
                               : *static_cast<float const*>(value);
  };
  float const scale = scalar(alpha), kept = scalar(beta);
  size_t const size = bytes_of(type), c_size = bytes_of(c_type), outputs = c_size * m * n;
  auto check = [=, &card] {
    require_reachable("cublasGemmEx", card, a, (size_t(m - 1) * lda + k) * size);
    require_reachable("cublasGemmEx", card, b, (size_t(n - 1) * ldb + k) * size);
    require_reachable("cublasGemmEx", card, c, (size_t(n - 1) * ldc + m) * c_size);
  };
  check();
  Work work{{.products = 1, .read = size * (m + n) * k + (kept ? outputs : 0), .written = outputs}};
  if (card_computes())
    work.run = [=] {
      check();
      auto const multiply = type == kHalf       ? gemm_into<Half>(c_type)
                            : type == kBfloat16 ? gemm_into<Bfloat16>(c_type)
                                                : gemm<float, float>;
      if (card_paused() == Paused::kNothing)
        multiply(m, n, k, scale, a, lda, b, ldb, kept, c, ldc, precision);
      if (card_paused() == Paused::kProducts)
        for (size_t j = 0; j < size_t(n); j++)
          std::fill_n(static_cast<char*>(c) + j * ldc * c_size, m * c_size, 0);
    };
  return submit(__func__, stream, std::move(work)) ? kExecutionFailed : 0;
}
