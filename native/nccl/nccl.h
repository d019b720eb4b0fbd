// The part of NCCL 2's interface that the engine uses. NCCL is neither needed to build nor linked:
// the first call opens it, so a process that splits no tensor never does.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <stdexcept>
#include <vector>

using ncclComm_t = struct ncclComm*;
enum ncclResult_t : int { ncclSuccess = 0 };
enum ncclDataType_t : int { ncclHalf = 6, ncclFloat = 7, ncclBfloat16 = 9 };
enum ncclRedOp_t : int { ncclSum = 0 };

// Each throws std::runtime_error if the library or the function is missing.
ncclResult_t ncclCommInitAll(ncclComm_t* communicators, int count, int const* gpus);
ncclResult_t ncclCommDestroy(ncclComm_t communicator);
ncclResult_t ncclCommAbort(ncclComm_t communicator);
ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* error);
ncclResult_t ncclAllReduce(void const* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t communicator, cudaStream_t stream);
char const* ncclGetErrorString(ncclResult_t result);
char const* ncclGetLastError(ncclComm_t communicator);

namespace flexspec {

// Throws std::runtime_error with NCCL's own words.
void check_nccl(ncclResult_t result);
std::runtime_error nccl_silence(int seconds);

// A communicator for each of `count` cards from `first_gpu` on. NCCL's start uses sockets, and can
// hang, so this gives up after `patience` seconds.
std::vector<ncclComm_t> connect_cards(int first_gpu, int count, int patience);

}  // namespace flexspec
