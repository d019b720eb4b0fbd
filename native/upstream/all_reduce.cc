#include "all_reduce.h"

#include <pthread.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "../nccl/nccl.h"

namespace flexspec {
namespace {

struct Member {
  ncclComm_t communicator;
  // Not one of Legion's, which would be made anew for every pass and never freed.
  pthread_barrier_t* stage;
};

// By card. Like the models, they last as long as the process.
std::vector<Member> members;

}  // namespace

void connect_shards(int first_gpu, int shards, int stages, int patience) {
  while (members.size() < size_t(shards * stages)) {
    auto const communicators = connect_cards(first_gpu + members.size(), shards, patience);
    auto* const stage = new pthread_barrier_t;
    pthread_barrier_init(stage, nullptr, shards);
    for (ncclComm_t communicator : communicators) members.push_back({communicator, stage});
  }
}

void sum_over_shards(int card, void* values, size_t count, bool half, cudaStream_t stream) {
  auto const [communicator, stage] = members.at(card);
  // Of the kernels before, which NCCL might clear.
  if (cudaError_t error = cudaGetLastError())
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
  // NCCL's kernels wait for each other, and some CUDA calls wait for every card. So no thread may
  // be in such a call while only some of the kernels have been launched.
  pthread_barrier_wait(stage);
  check_nccl(ncclAllReduce(values, values, count, half ? ncclHalf : ncclFloat, ncclSum,
                           communicator, stream));
  pthread_barrier_wait(stage);
}

}  // namespace flexspec
