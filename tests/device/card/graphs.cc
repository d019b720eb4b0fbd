// The capture of streams, and the replay of graphs.
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "streams.h"

namespace {

enum CaptureMode { kGlobal, kThreadLocal, kRelaxed };

struct Graph {
  Card& card;
  Tally tally{};
  std::vector<Work> steps;
};
using Graphs = std::map<Graph const*, std::shared_ptr<Graph const>>;

struct Capture {
  CaptureMode mode;
  Graph graph;
  std::thread::id thread = std::this_thread::get_id();
  bool spoilt = false;
  bool is_ours() const { return thread == std::this_thread::get_id(); }
};

std::recursive_mutex mutex;
auto& captures = *new std::map<Stream*, Capture>;
std::atomic<size_t> open_captures;  // spares most launches the lock
auto& graphs = *new Graphs;
auto& executables = *new Graphs;

Graph const* add(Graphs& known, Graph graph) {
  auto const made = std::make_shared<Graph const>(std::move(graph));
  std::lock_guard lock(mutex);
  counter("graphs_open")++;
  return known.emplace(made.get(), made).first->first;
}

std::shared_ptr<Graph const> find(char const* call, Graphs const& known, Graph const* handle) {
  std::lock_guard lock(mutex);
  auto const found = known.find(handle);
  if (found == known.end()) fail(call, "invalid handle");
  return found->second;
}

void destroy(char const* call, Graphs& known, Graph const* handle) {
  std::lock_guard lock(mutex);
  if (!known.erase(handle)) fail(call, "invalid handle");
  counter("graphs_open")--;
}

template <class Predicate>
int spoil_captures(int error, Predicate forbids) {
  std::lock_guard lock(mutex);
  int status = 0;
  for (auto& [stream, capture] : captures)
    if (forbids(capture)) capture.spoilt = true, status = error;
  return report(status);
}

int spoil_captures_on(Card const& card, int error) {
  return spoil_captures(error,
                        [&](Capture const& capture) { return &capture.graph.card == &card; });
}

}  // namespace

bool is_capturing(Stream& stream) {
  std::lock_guard lock(mutex);
  return captures.count(&stream);
}

void forget_capture(Stream& stream) {
  std::lock_guard lock(mutex);
  open_captures -= captures.erase(&stream);
}

int refuse_in_capture(Stream& stream, int error) {
  std::lock_guard lock(mutex);
  if (!is_capturing(stream)) return 0;
  captures.at(&stream).spoilt = true;
  return report(error);
}

int check_unsafe_call() {
  return spoil_captures(kCaptureUnsupported, [](Capture const& capture) {
    return capture.is_ours() ? capture.mode != kRelaxed : capture.mode == kGlobal;
  });
}

int check_device_call(Card const& card) { return spoil_captures_on(card, kCaptureUnsupported); }

std::optional<int> capture(char const* call, Stream& stream, Work& work) {
  if (!open_captures) return {};
  std::lock_guard lock(mutex);
  if (is_legacy(stream))
    if (int error = spoil_captures_on(card_of(stream), kCaptureImplicit)) return error;
  if (!captures.count(&stream)) return {};
  Capture& capture = captures.at(&stream);
  if (capture.spoilt) return report(kCaptureInvalidated);
  if (is_told_to_fail(call, capture.graph.card.index))
    return refuse_in_capture(stream, kCaptureUnsupported);
  capture.graph.tally += work.tally;
  if (work.run || work.join) capture.graph.steps.push_back(std::move(work));
  return 0;
}

API cudaStreamBeginCapture(void* handle, CaptureMode mode) {
  RUNTIME_CALL;
  Stream& stream = current_cards_stream(__func__, handle);
  if (is_legacy(stream) || is_told_to_fail(__func__, card.index))
    return report(kCaptureUnsupported);
  std::lock_guard lock(mutex);
  if (!captures.emplace(&stream, Capture{mode, {card}}).second) return report(kIllegalState);
  return open_captures++, 0;
}

API cudaStreamEndCapture(void* handle, Graph const** graph) {
  Stream& stream = stream_at(__func__, handle);
  std::lock_guard lock(mutex);
  auto const ended = captures.extract(&stream);
  open_captures = captures.size();
  *graph = nullptr;
  RUNTIME_CALL;
  if (!ended) return report(kIllegalState);
  Capture& capture = ended.mapped();
  if (capture.mode != kRelaxed && !capture.is_ours()) return report(kCaptureWrongThread);
  if (capture.spoilt || is_told_to_fail(__func__, card.index)) return report(kCaptureInvalidated);
  return answer(graph, add(graphs, std::move(capture.graph)));
}

API cudaStreamIsCapturing(void* handle, int* status) {
  RUNTIME_CALL;
  Stream* const stream = &stream_at(__func__, handle);
  std::lock_guard lock(mutex);
  return answer(status, captures.count(stream) ? 1 + captures.at(stream).spoilt : 0);
}

API cudaGraphInstantiateWithFlags(Graph const** executable, Graph const* handle,
                                  unsigned long long flags) {
  RUNTIME_CALL;
  if (flags) fail(__func__, "not implemented for these flags");
  if (!handle) return report(kInvalidValue);
  auto const graph = find(__func__, graphs, handle);
  if (is_told_to_fail(__func__, card.index)) return report(kOutOfMemory);
  return answer(executable, add(executables, *graph));
}

API cudaGraphUpload(Graph const* executable, void* stream) {
  RUNTIME_CALL;
  require_current(__func__, "the graph", find(__func__, executables, executable)->card);
  if (is_told_to_fail(__func__, card.index)) return report(kOutOfMemory);
  return refuse_in_capture(current_cards_stream(__func__, stream), kCaptureUnsupported);
}

API cudaGraphLaunch(Graph const* executable, void* handle) {
  RUNTIME_CALL;
  auto const graph = find(__func__, executables, executable);
  Stream& stream = current_cards_stream(__func__, handle);
  require_current(__func__, "the graph", graph->card);
  if (is_told_to_fail(__func__, card.index)) return report(kOutOfMemory);
  if (int error = refuse_in_capture(stream, kCaptureUnsupported)) return error;
  if (int error = submit(__func__, stream, {graph->tally})) return error;
  for (Work const& step : graph->steps) enqueue(stream, step);
  return 0;
}

// A lost card's graphs go too, since NCCL waits for that.
API cudaGraphDestroy(Graph const* graph) {
  destroy(__func__, graphs, graph);
  RUNTIME_CALL;
  return 0;
}
API cudaGraphExecDestroy(Graph const* executable) {
  destroy(__func__, executables, executable);
  RUNTIME_CALL;
  return 0;
}
