// A card: its context, our one stream, cuBLAS and memory.
#pragma once

#include <cublas_v2.h>
#include <cuda_runtime_api.h>

#include <memory>

namespace flexspec::tuned {

void check(cudaError_t status);
void check(cublasStatus_t status);

using Memory = std::unique_ptr<char, cudaError_t (*)(void*)>;
Memory device_memory(size_t bytes);
Memory pinned_memory(size_t bytes);

// Makes a card current on this thread for a while. cudaSetDevice would not do: to go back to
// device 0 with it creates a context there, on a card that the user may have left to others.
class CurrentCard {
 public:
  explicit CurrentCard(int gpu);
  CurrentCard(CurrentCard const&) = delete;
  ~CurrentCard();
};

// Lives as long as the process. Passes never overlap, so the models share its scratch.
class Device {
 public:
  // The card must be current.
  explicit Device(int gpu);

  int gpu() const { return gpu_; }
  cudaStream_t stream() const { return stream_; }
  float* attention_parts() const { return reinterpret_cast<float*>(attention_parts_.get()); }

  void copy(void* to, void const* from, size_t bytes, cudaMemcpyKind kind) const;
  // Also reports a launch that was refused.
  void wait() const;
  bool is_idle() const;
  // The second holds our stream back until the other card's has reached its last mark.
  void mark() const;
  void follow(Device const& other) const;
  // y[rows][outputs] = x[rows][inputs] times the transpose of matrix[outputs][inputs].
  void multiply(bool half, void const* matrix, int outputs, int inputs, void const* x, int x_stride,
                int rows, void* y) const;

 private:
  int gpu_;
  Memory workspace_, attention_parts_;
  cudaStream_t stream_;
  cudaEvent_t mark_;
  cublasHandle_t blas_;
};

}  // namespace flexspec::tuned
