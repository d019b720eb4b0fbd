#include "device.h"

#include <cuda.h>
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "batch.h"

namespace flexspec::tuned {
namespace {

// What NVIDIA recommends for its largest cards.
constexpr size_t kWorkspaceBytes = 32 << 20;

// The engine does not link the driver, so that it loads on a machine that has none.
template <class... Arguments>
auto driver_function(char const* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* const function = driver ? dlsym(driver, name) : nullptr;
  if (!function) throw std::runtime_error(std::string("the NVIDIA driver lacks ") + name);
  return reinterpret_cast<CUresult (*)(Arguments...)>(function);
}

void check_driver(CUresult status) {
  if (status == CUDA_ERROR_OUT_OF_MEMORY) throw std::bad_alloc();
  if (status != CUDA_SUCCESS) throw std::runtime_error("driver error " + std::to_string(status));
}

CUcontext primary_context(int gpu) {
  static std::mutex& mutex = *new std::mutex;
  static auto& contexts = *new std::map<int, CUcontext>;  // threads may outlive static objects
  std::lock_guard const lock(mutex);
  CUcontext& context = contexts[gpu];
  if (context) return context;
  CUdevice device;
  check_driver(driver_function<CUdevice*, int>("cuDeviceGet")(&device, gpu));
  check_driver(driver_function<CUcontext*, CUdevice>("cuDevicePrimaryCtxRetain")(&context, device));
  return context;
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next user of CUDA on this thread would take it for theirs
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  throw std::runtime_error(cudaGetErrorString(status));
}

void check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_ALLOC_FAILED) throw std::bad_alloc();
  if (status != CUBLAS_STATUS_SUCCESS)
    throw std::runtime_error("cuBLAS error " + std::to_string(status));
}

Memory device_memory(size_t bytes) {
  void* memory = nullptr;
  if (bytes) check(cudaMalloc(&memory, bytes));
  return {static_cast<char*>(memory), cudaFree};
}

Memory pinned_memory(size_t bytes) {
  void* memory = nullptr;
  if (bytes) check(cudaHostAlloc(&memory, bytes, cudaHostAllocDefault));
  return {static_cast<char*>(memory), cudaFreeHost};
}

CurrentCard::CurrentCard(int gpu) {
  static auto const push = driver_function<CUcontext>("cuCtxPushCurrent_v2");
  check_driver(push(primary_context(gpu)));
  cudaGetLastError();  // one that others left on this thread
}

CurrentCard::~CurrentCard() {
  static auto const pop = driver_function<CUcontext*>("cuCtxPopCurrent_v2");
  CUcontext ours;
  pop(&ours);
}

Device::Device(int gpu)
    : gpu_(gpu),
      workspace_(device_memory(kWorkspaceBytes)),
      attention_parts_(device_memory(kAttentionPartFloats * sizeof(float))) {
  // A blocking stream could not be captured while another thread uses the default stream.
  check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  check(cudaEventCreateWithFlags(&mark_, cudaEventDisableTiming));
  check(cublasCreate(&blas_));
  // By default it may split a long sum, and round the parts to float16.
  check(cublasSetMathMode(blas_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  check(cublasSetStream(blas_, stream_));
  // After the stream, which resets it. Without it, cuBLAS would allocate inside every graph.
  check(cublasSetWorkspace(blas_, workspace_.get(), kWorkspaceBytes));
}

void Device::copy(void* to, void const* from, size_t bytes, cudaMemcpyKind kind) const {
  check(cudaMemcpyAsync(to, from, bytes, kind, stream_));
}

void Device::wait() const {
  check(cudaStreamSynchronize(stream_));
  check(cudaGetLastError());
}

bool Device::is_idle() const {
  cudaError_t const status = cudaStreamQuery(stream_);
  if (status == cudaErrorNotReady)
    cudaGetLastError();
  else
    check(status);
  return status == cudaSuccess;
}

void Device::mark() const { check(cudaEventRecord(mark_, stream_)); }

void Device::follow(Device const& other) const { check(cudaStreamWaitEvent(stream_, other.mark_)); }

void Device::multiply(bool half, void const* matrix, int outputs, int inputs, void const* x,
                      int x_stride, int rows, void* y) const {
  check(cudaGetLastError());  // of the kernel before, which cuBLAS might clear
  // In cuBLAS's default pointer mode, a graph records the values of these.
  float const one = 1, zero = 0;
  cudaDataType const type = half ? CUDA_R_16F : CUDA_R_32F;
  check(cublasGemmEx(blas_, CUBLAS_OP_T, CUBLAS_OP_N, outputs, rows, inputs, &one, matrix, type,
                     inputs, x, type, x_stride, &zero, y, type, outputs, CUBLAS_COMPUTE_32F,
                     CUBLAS_GEMM_DEFAULT));
}

}  // namespace flexspec::tuned
