// Streams: the order of their work, and waiting for it.
#include "streams.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <set>

using Clock = std::chrono::steady_clock;

struct Stream {
  Card& card;
  bool legacy = false;
  std::deque<Work> queue;  // the first has been started if `running` or `awaited`
  uint64_t finished = 0;   // of the work that has been through the queue
  bool running = false;
  Condition awaited;
  Clock::time_point awaited_since;
  std::atomic<bool> destroyed;
};

namespace {

// Long enough that a thread which polls leaves the processor to those that compute.
constexpr std::chrono::microseconds kPollTime(500);

std::recursive_mutex mutex;
auto& progress = *new std::condition_variable_any;
auto& streams = *new std::set<Stream*>;
auto& busy = *new std::set<Stream*>;  // those with a queue

Stream& legacy_stream(Card const& card) {
  static auto& all = *[] {
    auto* const made = new std::deque<Stream>;
    for (Card& each : cards()) made->emplace_back(each, true);
    return made;
  }();
  return all[card.index];
}

bool can_advance(Stream const* stream) {
  return !stream->running && !stream->card.lost && (!stream->awaited || stream->awaited());
}

void finish_first(Stream& stream) {
  stream.awaited = nullptr;
  stream.queue.pop_front();
  stream.finished++;
  if (stream.queue.empty()) busy.erase(&stream), progress.notify_all();
}

void require_patience(char const* call) {
  std::chrono::duration<double> const limit(patience_seconds());
  for (Stream const* stream : busy)
    if (stream->awaited && !stream->card.lost && Clock::now() - stream->awaited_since > limit)
      fail(call, "would hang: " + stream->card.name() +
                     " waits for a rank that never joins its collective, or for an event");
}

int status_of(Marks const& marks) {
  for (Mark mark : marks)
    if (int error = mark.stream->card.status()) return error;
  return are_reached(marks) ? 0 : kNotReady;
}

int wait_briefly(Marks const& marks, std::unique_lock<std::recursive_mutex>& lock) {
  if (status_of(marks) == kNotReady) progress.wait_for(lock, kPollTime);
  return status_of(marks);
}

int finish(char const* call, void* handle, int (*wait)(char const*, Marks const&)) {
  Stream& stream = stream_at(call, handle);
  if (int error = refuse_in_capture(stream, kCaptureUnsupported)) return error;
  if (int error = check_unsafe_call()) return error;
  if (int error = stream.card.status()) return error;
  return wait(call, marks_of(stream));
}

int synchronize_device(char const* call, Card const& card) {
  if (int error = check_device_call(card)) return error;
  return await(call, marks_of(card));
}

}  // namespace

Stream* new_stream(Card& card) {
  std::lock_guard lock(mutex);
  counter("streams_open")++;
  return *streams.insert(new Stream{card}).first;
}

int delete_stream(void* handle) {
  Stream& stream = stream_at("destroying a stream", handle);
  forget_capture(stream);
  std::lock_guard lock(mutex);
  if (!streams.erase(&stream)) fail("destroying a stream", "invalid handle");
  stream.destroyed = true;
  counter("streams_open")--;
  return 0;  // it stays allocated, so that its work ends and no later stream has this handle
}

Stream& stream_at(char const* call, void* handle, Card* card) {
  if (uint64_t(handle) <= 1) return legacy_stream(card ? *card : current_card());
  thread_local Stream* recent;  // spares most launches the lock
  if (handle == recent && !recent->destroyed) return *recent;
  std::lock_guard lock(mutex);
  if (!streams.count(static_cast<Stream*>(handle))) fail(call, "invalid handle");
  return *(recent = static_cast<Stream*>(handle));
}

Stream& current_cards_stream(char const* call, void* handle) {
  Stream& stream = stream_at(call, handle);
  require_current(call, "the stream", stream.card);
  return stream;
}

Card& card_of(Stream const& stream) { return stream.card; }
bool is_legacy(Stream const& stream) { return stream.legacy; }

void advance_streams() {
  std::unique_lock lock(mutex);
  for (;;) {
    auto const found = std::ranges::find_if(busy, can_advance);
    if (found == busy.end()) return;
    Stream& stream = **found;
    if (!stream.awaited) {
      Work const& work = stream.queue.front();
      stream.running = true;
      lock.unlock();
      if (work.run) work.run();
      Condition awaited = work.join ? work.join() : nullptr;
      lock.lock();
      stream.running = false;
      stream.awaited = std::move(awaited), stream.awaited_since = Clock::now();
      if (stream.awaited) continue;
    }
    finish_first(stream);
  }
}

void enqueue(Stream& stream, Work const& work) {
  if (!work.run && !work.join) return;
  std::unique_lock lock(mutex);
  if (stream.queue.empty() && !work.join) return lock.unlock(), work.run();
  stream.queue.push_back(work);
  busy.insert(&stream);
  lock.unlock();
  advance_streams();
}

int submit(char const* call, Stream& stream, Work&& work) {
  if (int error = stream.card.status()) return error;
  if (std::optional<int> const status = capture(call, stream, work)) return *status;
  count(stream.card, work.tally);
  return enqueue(stream, work), 0;
}

Marks marks_of(Stream& stream) {
  std::lock_guard lock(mutex);
  if (stream.queue.empty()) return {};
  return {{&stream, stream.finished + stream.queue.size()}};
}

Marks marks_of(Card const& card) {
  std::lock_guard lock(mutex);
  Marks marks;
  for (Stream* stream : busy)
    if (&stream->card == &card) marks.push_back(marks_of(*stream)[0]);
  return marks;
}

bool are_reached(Marks const& marks) {
  std::lock_guard lock(mutex);
  return std::ranges::all_of(marks,
                             [](Mark mark) { return mark.stream->finished >= mark.position; });
}

int await(char const* call, Marks const& marks) {
  if (marks.empty()) return 0;
  std::unique_lock lock(mutex);
  int status;
  while ((status = wait_briefly(marks, lock)) == kNotReady) require_patience(call);
  return status;
}

int poll(char const* call, Marks const& marks) {
  if (marks.empty()) return 0;
  std::unique_lock lock(mutex);
  int const status = wait_briefly(marks, lock);
  auto is_faulty = [](Card const& card) { return card.lost || card.stalled; };
  // With a faulty card, it is for the caller to give up.
  if (status == kNotReady && std::ranges::none_of(cards(), is_faulty)) require_patience(call);
  return status;
}

API cudaStreamCreateWithFlags(Stream** stream, unsigned) {
  RUNTIME_CALL;
  return answer(stream, new_stream(card));
}
API cudaStreamDestroy(void* stream) {
  RUNTIME_CALL;
  return delete_stream(stream);
}
API cudaStreamSynchronize(void* stream) {
  RUNTIME_CALL;
  return finish(__func__, stream, await);
}
API cudaStreamQuery(void* stream) {
  RUNTIME_CALL;
  return finish(__func__, stream, poll);
}
API cudaDeviceSynchronize() {
  RUNTIME_CALL;
  return synchronize_device(__func__, card);
}

API cuStreamCreate(Stream** stream, unsigned) {
  DRIVER_CALL;
  return answer(stream, new_stream(card));
}
API cuStreamCreateWithPriority(Stream** stream, unsigned flags, int) {
  return cuStreamCreate(stream, flags);
}
API cuStreamDestroy_v2(void* stream) { return delete_stream(stream); }
API cuStreamSynchronize(void* stream) { return finish(__func__, stream, await); }
API cuStreamQuery(void* stream) { return finish(__func__, stream, poll); }
API cuCtxSynchronize() {
  DRIVER_CALL;
  return synchronize_device(__func__, card);
}
API cuStreamAddCallback(void* stream, void (*callback)(void*, int, void*), void* data, unsigned) {
  return submit(__func__, stream_at(__func__, stream), {.run = [=] { callback(stream, 0, data); }});
}
API cuLaunchHostFunc(void* stream, void (*callback)(void*), void* data) {
  return submit(__func__, stream_at(__func__, stream), {.run = [=] { callback(data); }});
}
