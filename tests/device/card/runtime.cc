// The CUDA runtime API, and the calls behind nvcc's launch syntax.
#include <atomic>
#include <cstring>

#include "card.h"

namespace {

enum Direction { kHostToDevice = 1, kDeviceToHost = 2, kDeviceToDevice = 3, kInferred = 4 };

struct Configuration {
  Dim3 grid, block;
  size_t shared_bytes;
  void* stream;
};

thread_local Configuration pending;
std::atomic<size_t> uploaded_bytes;

}  // namespace

extern "C" [[gnu::visibility("default")]] void* __cudaRegisterFatBinary(void* binary) {
  return binary;
}
SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(__cudaRegisterVar)
API __cudaRegisterFunction(void*, void const* host_function, char*, char const* name) {
  return register_kernel(host_function, name), 0;
}

API __cudaPushCallConfiguration(Dim3 grid, Dim3 block, size_t shared_bytes, void* stream) {
  pending = {grid, block, shared_bytes, stream};
  return 0;
}
API __cudaPopCallConfiguration(Dim3* grid, Dim3* block, size_t* shared_bytes, void** stream) {
  *grid = pending.grid;
  *block = pending.block;
  *shared_bytes = pending.shared_bytes;
  *stream = pending.stream;
  return 0;
}
API __cudaGetKernel(void const** kernel, void const* host_function) {
  *kernel = host_function;
  return 0;
}
API cudaLaunchKernel(void const* kernel, Dim3 grid, Dim3 block, void** arguments, size_t shared) {
  return launch_kernel(kernel, grid, block, arguments, shared), 0;
}
API __cudaLaunchKernel(void const* kernel, Dim3 grid, Dim3 block, void** arguments, size_t shared) {
  return launch_kernel(kernel, grid, block, arguments, shared), 0;
}

API cudaHostAlloc(void** address, size_t bytes, unsigned) {
  return allocate(address, bytes, Memory::kHost);
}
API cudaFreeHost(void* address) { return release(address), 0; }
API cudaMemcpyAsync(void* to, void const* from, size_t bytes, Direction direction) {
  if (direction != kDeviceToHost) require_addressable("cudaMemcpyAsync", to, bytes);
  if (direction == kDeviceToHost || direction == kDeviceToDevice)
    require_addressable("cudaMemcpyAsync", from, bytes);
  if (direction == kHostToDevice) uploaded_bytes += bytes;
  if (card_computes() || direction == kDeviceToHost) std::memmove(to, from, bytes);
  return 0;
}

// For tests, in MiB.
API emulatedUploaded() { return uploaded_bytes >> 20; }
API emulatedPinned() { return allocated_bytes(Memory::kHost) >> 20; }
API emulatedOnDevice() { return allocated_bytes(Memory::kDevice) >> 20; }

// Whatever would be an error has aborted already.
SUCCEEDS(cudaGetLastError)
SUCCEEDS(cudaDeviceSynchronize)
SUCCEEDS(cudaStreamSynchronize)

// Linked for upstream's profiling and debugging.
UNIMPLEMENTED(cudaMemcpy)
UNIMPLEMENTED(cudaEventCreate)
UNIMPLEMENTED(cudaEventDestroy)
UNIMPLEMENTED(cudaEventElapsedTime)
UNIMPLEMENTED(cudaEventRecord)
UNIMPLEMENTED(cudaEventSynchronize)
