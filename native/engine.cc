#include "engine.h"

#include <stdexcept>

#include "all_reduce.h"
#include "flexflow/ffconst_utils.h"
#include "flexflow/request_manager.h"
#include "graphs.h"
#include "runtime.h"
#include "tasks.h"
#include "tree_batch.h"

namespace flexspec {
namespace {

using namespace FlexFlow;

// Touched only on the runtime's thread.
std::vector<FFModel*> models;
size_t staging_bytes = 0;
int first_gpu = 0, patience = 0;

InferenceManager& manager() { return *InferenceManager::get_inference_manager(); }

ParallelTensor output_of(Op const* op) { return manager().tensor_buffer[op->outputs[0]][0]; }

Layer const& layer_named(FFModel const& model, std::string const& name) {
  // FlexFlow appends a layer's number to its name.
  for (Layer const* layer : model.layers)
    if (layer->name == name + "_" + std::to_string(layer->layer_guid.id)) return *layer;
  throw std::invalid_argument("no layer is named " + name);
}

bool is_offloaded(Layer const& layer) {
  long long offload = 0;
  if (layer.op_type == OP_LINEAR) layer.get_int_property("offload", offload);
  return offload;
}

template <class FamilyShape>
int add_model(FamilyShape const& shape, Spread const& spread) {
  int id;
  in_runtime([&] {
    if (spread.shards > 1) connect_shards(first_gpu, spread.shards, spread.stages(), patience);
    FFConfig config;
    config.perform_fusion = true;
    config.workSpaceSize = 1 << 20;  // only cuDNN would use it
    // The first model sets this aside for all.
    config.cpu_offload = staging_bytes > 0;
    config.offload_reserve_space_size = staging_bytes;
    auto* model = new FFModel(config);
    build(*model, shape, spread);
    manager().compile_model_and_allocate_buffer(model);
    id = models.size();
    models.push_back(model);
  });
  return id;
}

}  // namespace

void start(Limits const& limits) {
  start_runtime(limits);
  first_gpu = limits.gpu;
  patience = limits.patience;
  staging_bytes = size_t(limits.staging_mib) << 20;
  RequestManager* sizes = RequestManager::get_request_manager();
  sizes->set_max_requests_per_batch(limits.slots);
  sizes->set_max_sequence_length(limits.cells);
  sizes->set_max_tokens_per_batch(limits.rows);
}

void stop() { stop_runtime(); }

int add_llama(LlamaShape const& shape, Spread const& spread) { return add_model(shape, spread); }
int add_opt(OptShape const& shape, Spread const& spread) { return add_model(shape, spread); }

void set_weight(int model, std::string const& name, bool is_bias, void const* data, size_t bytes) {
  in_runtime([&] {
    Layer const& layer = layer_named(*models.at(model), name);
    if (layer.numWeights <= is_bias) throw std::invalid_argument(name + " has no such weight");
    ParallelTensor const weight = layer.weights[is_bias]->parallel_tensor;
    size_t const all = weight->get_volume() * data_type_size(weight->data_type);
    size_t const part = all / weight->get_total_num_parts();
    if (bytes != all && bytes != part)
      throw std::invalid_argument("the weight of " + name + " has the wrong size");
    write_weight(weight, data, /*stride=*/bytes == all ? part : 0,
                 /*on_host=*/!is_bias && is_offloaded(layer));
  });
}

void prepare(int model) {
  in_runtime([&] { manager().init_operators_inference(models.at(model)); });
}

void forward(int id, std::vector<Segment> const& segments, std::vector<Move> const& moves,
             Readback const& readback) {
  auto const pass = [&] {
    FFModel* const model = models.at(id);
    static auto* const batch = new TreeVerifyBatchConfig();
    fill_batch(*batch, segments, moves);
    for (int row : readback.rows)
      if (row < 0 || row >= batch->num_tokens) throw std::invalid_argument("no such row");
    auto const work = Legion::Future::from_untyped_pointer(batch, sizeof *batch);
    auto const request = Legion::Future::from_value(&readback);

    // The launches never depend on the batch, so Legion can replay one trace per model.
    Legion::Runtime* const runtime = model->config.lg_hlr;
    Legion::TraceID const trace = id + 1;
    runtime->begin_trace(model->config.lg_ctx, trace);
    for (Op const* op : model->operators)
      if (op->op_type == OP_FUSED && output_of(op)->machine_view.start_device_id > 0)
        upload_batch(*model, output_of(op), work);
    manager().inference(model, 0, work);
    Legion::FutureMap const done = read_scores(output_of(model->operators.back()), request);
    runtime->end_trace(model->config.lg_ctx, trace);
    done.wait_all_results();
  };
  // All models share a card's metadata buffer and their activations, so passes must not overlap.
  in_runtime(pass, patience);
}

}  // namespace flexspec
