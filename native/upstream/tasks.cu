#include "flexflow/ffconst_utils.h"
#include "flexflow/ops/embedding.h"
#include "flexflow/ops/fused.h"
#include "flexflow/ops/linear.h"
#include "flexflow/ops/residual_layer_norm.h"
#include "flexflow/ops/residual_rms_norm.h"
#include "flexflow/ops/rms_norm.h"
#include "flexflow/ops/sigmoid_silu_multi.h"
#include "flexflow/ops/tree_inc_multihead_self_attention.h"
#include "flexflow/request_manager.h"
#include "flexflow/utils/cuda_helper.h"
#include "tasks.h"
#include "top_k.cuh"

namespace flexspec {
namespace {

using namespace FlexFlow;
using namespace Legion;
using Regions = std::vector<PhysicalRegion>;

constexpr TaskID kWriteWeight = CUSTOM_GPU_TASK_ID_1;
constexpr TaskID kReadScores = CUSTOM_GPU_TASK_ID_2;

struct WeightSource {
  DataType type;
  char const* const* parts;
};

struct LogitsShape {
  DataType type;
  int vocab;
};

// checkCUDA evaluates its argument again to print it, which would repeat the call.
void check(cudaError_t status) { checkCUDA(status); }

cudaStream_t task_stream() {
  cudaStream_t stream;
  check(get_legion_stream(&stream));
  return stream;
}

// Host memory that kernels can address: too little data moves to be worth separate copies.
int32_t* mapped_words(size_t count) {
  static void* memory = nullptr;
  static size_t capacity = 0;
  if (count > capacity) {
    if (memory) check(cudaFreeHost(memory));
    capacity = 2 * count;
    check(cudaHostAlloc(&memory, capacity * sizeof(int32_t),
                        cudaHostAllocMapped | cudaHostAllocPortable));
  }
  return static_cast<int32_t*>(memory);
}

// Upstream zeroes the token buffer here, but a pass reads only the rows that it has written.
void init_tokens_task(Task const*, Regions const&, Context, Runtime*) {}

void write_weight_task(Task const* task, Regions const& regions, Context context,
                       Runtime* runtime) {
  auto const& source = *static_cast<WeightSource const*>(task->args);
  auto const weight = helperGetGenericTensorAccessorWO(source.type, regions[0], task->regions[0],
                                                       FID_DATA, context, runtime);
  size_t const bytes = weight.domain.get_volume() * data_type_size(source.type);
  cudaStream_t const stream = task_stream();
  char const* const part = source.parts[task->index_point[0]];
  check(cudaMemcpyAsync(weight.ptr, part, bytes, cudaMemcpyDefault, stream));
  check(cudaStreamSynchronize(stream));
}

void upload_batch_task(Task const* task, Regions const&, Context context, Runtime* runtime) {
  RequestManager::load_batch_config_task(task, {}, context, runtime);
}

void layers_task(Task const* task, Regions const& regions, Context context, Runtime* runtime) {
  FusedOp::inference_task(task, regions, context, runtime);
  // Upstream does not check its launches. They ran on this thread, so a refused one shows here.
  check(cudaGetLastError());
}

void read_scores_task(Task const* task, Regions const& regions, Context context, Runtime* runtime) {
  if (task->index_point[0] > 0) return;  // every shard has all the logits
  auto const [type, vocab] = *static_cast<LogitsShape const*>(task->args);
  Readback const& out = *task->futures[0].get_result<Readback const*>();
  auto const logits = helperGetGenericTensorAccessorRO(type, regions[0], task->regions[0], FID_DATA,
                                                       context, runtime);
  cudaStream_t const stream = task_stream();
  size_t const count = out.rows.size(), picks = count * out.top_k;
  // Ids come first and start at zero, so they are valid whatever the kernel does.
  int32_t* const ids = mapped_words(2 * picks + count);
  float* const logprobs = reinterpret_cast<float*>(ids + picks);
  int32_t* const rows = ids + 2 * picks;
  std::fill_n(ids, 2 * picks, 0);
  std::copy(out.rows.begin(), out.rows.end(), rows);

  if (picks > 0 && type == DT_HALF)
    top_k_kernel<<<count, kTopKThreads, 0, stream>>>(logits.get_half_ptr(), vocab, rows, out.top_k,
                                                     ids, logprobs);
  else if (picks > 0)
    top_k_kernel<<<count, kTopKThreads, 0, stream>>>(logits.get_float_ptr(), vocab, rows, out.top_k,
                                                     ids, logprobs);
  size_t const row_bytes = vocab * data_type_size(type);
  for (size_t i = 0; out.logits && i < count; i++)
    check(cudaMemcpyAsync(static_cast<char*>(out.logits) + i * row_bytes,
                          static_cast<char const*>(logits.ptr) + out.rows[i] * row_bytes, row_bytes,
                          cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  check(cudaGetLastError());
  std::copy_n(ids, picks, out.ids);
  std::copy_n(logprobs, picks, out.logprobs);
}

template <auto body>
void register_gpu_task(TaskID id, char const* name) {
  TaskVariantRegistrar registrar(id, name);
  registrar.add_constraint(ProcessorConstraint(Processor::TOC_PROC));
  registrar.set_leaf();
  using Result = std::invoke_result_t<decltype(body), Task const*, Regions, Context, Runtime*>;
  if constexpr (std::is_void_v<Result>)
    Runtime::preregister_task_variant<body>(registrar, name);
  else
    Runtime::preregister_task_variant<Result, body>(registrar, name);
}

// The mapper takes only index launches that are tagged with their tensor's placement.
IndexLauncher launcher_on(ParallelTensor tensor, PrivilegeMode access, TaskID id,
                          TaskArgument argument, MappingTagID memory = 0) {
  IndexLauncher launcher(id, tensor->parallel_is, argument, ArgumentMap(), Predicate::TRUE_PRED,
                         false, 0, tensor->machine_view.hash());
  launcher
      .add_region_requirement(
          RegionRequirement(tensor->part, 0, access, EXCLUSIVE, tensor->region, memory))
      .add_field(FID_DATA);
  return launcher;
}

}  // namespace

void register_tasks() {
  register_gpu_task<UtilityTasks::init_cuda_task>(FF_INIT_TASK_ID, "init cuda");
  register_gpu_task<init_tokens_task>(CONSTANT_INIT_TASK_ID, "init tokens");
  register_gpu_task<Embedding::init_task>(EMBED_INIT_TASK_ID, "init embedding");
  register_gpu_task<Linear::init_task>(LINEAR_INIT_TASK_ID, "init linear");
  register_gpu_task<RMSNorm::init_task>(RMSNORM_INIT_TASK_ID, "init norm");
  register_gpu_task<ResidualRMSNorm::init_task>(RESIDUAL_RMSNORM_INIT_TASK_ID, "init residual");
  register_gpu_task<ResidualLayerNorm::init_task>(RESIDUAL_LAYERNORM_INIT_TASK_ID,
                                                  "init layer norm");
  register_gpu_task<SigmoidSiluMulti::init_task>(SIGMOID_SILU_MULTI_INIT_TASK_ID, "init silu");
  register_gpu_task<TreeIncMultiHeadSelfAttention::init_task>(
      TREE_INC_MULTIHEAD_SELF_ATTENTION_INIT_TASK_ID, "init attention");
  register_gpu_task<FusedOp::init_task>(FUSEDOP_INIT_TASK_ID, "init layers");
  register_gpu_task<write_weight_task>(kWriteWeight, "write weight");

  register_gpu_task<RequestManager::load_tokens_task>(RM_LOAD_TOKENS_TASK_ID, "load tokens");
  register_gpu_task<RequestManager::load_positions_task>(RM_LOAD_POSITION_TASK_ID,
                                                         "load positions");
  register_gpu_task<upload_batch_task>(RM_LOAD_BATCH_CONFIG_TASK_ID, "upload batch");
  // Upstream gives this task a concurrent barrier, for its all-reduce. Legion would create one for
  // every pass, and Realm never frees a barrier.
  register_gpu_task<layers_task>(FUSEDOP_INF_TASK_ID, "layers");
  register_gpu_task<Linear::inference_task>(LINEAR_INF_TASK_ID, "head");
  register_gpu_task<read_scores_task>(kReadScores, "read scores");
}

void write_weight(ParallelTensor weight, char const* const* parts, bool on_host) {
  WeightSource const source{weight->data_type, parts};
  auto launcher = launcher_on(weight, WRITE_ONLY, kWriteWeight, {&source, sizeof source},
                              on_host ? MAP_TO_ZC_MEMORY : 0);
  Runtime::get_runtime()->execute_index_space(Runtime::get_context(), launcher).wait_all_results();
}

void upload_batch(FFModel const& model, ParallelTensor first_output, Future const& batch) {
  auto launcher = launcher_on(first_output, WRITE_ONLY, RM_LOAD_BATCH_CONFIG_TASK_ID, {});
  MachineView const& cards = first_output->machine_view;
  for (int shard = 0; shard < cards.dim[0]; shard++)
    launcher.argument_map.set_point(
        DomainPoint(shard),
        TaskArgument(&model.handlers[cards.start_device_id + shard], sizeof(FFHandler)));
  launcher.add_future(batch);
  Runtime::get_runtime()->execute_index_space(Runtime::get_context(), launcher);
}

FutureMap read_scores(ParallelTensor logits, Future const& request) {
  LogitsShape const shape{logits->data_type, logits->dims[0].size / logits->dims[0].degree};
  auto launcher = launcher_on(logits, READ_ONLY, kReadScores, {&shape, sizeof shape});
  launcher.add_future(request);
  return Runtime::get_runtime()->execute_index_space(Runtime::get_context(), launcher);
}

}  // namespace flexspec
