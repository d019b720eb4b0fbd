// Events. One is recorded on its own card, and any card may wait for it.
#include <mutex>
#include <set>

#include "streams.h"

namespace {

struct Event {
  Card& card;
  Marks marks;
};

std::mutex mutex;
auto& events = *new std::set<Event*>;

Event read(char const* call, Event* event) {
  std::lock_guard lock(mutex);
  if (!events.count(event)) fail(call, "invalid handle");
  return *event;
}

int create(Event** event, Card& card) {
  std::lock_guard lock(mutex);
  counter("events_open")++;
  return events.insert(*event = new Event{card}), 0;
}

int destroy(char const* call, Event* event) {
  std::lock_guard lock(mutex);
  if (!events.erase(event)) fail(call, "invalid handle");
  counter("events_open")--;
  return delete event, 0;
}

Stream& uncaptured(char const* call, Stream& stream) {
  if (is_capturing(stream)) fail(call, "not implemented in a capture");
  return stream;
}

int record(char const* call, Event* event, Card const& card, Marks marks) {
  if (Card const& owner = read(call, event).card; &owner != &card)
    fail(call, "an event of " + owner.name() + " is recorded on " + card.name());
  std::lock_guard lock(mutex);
  event->marks = std::move(marks);
  return card.status();
}

int record(char const* call, Event* event, Stream& stream) {
  return record(call, event, card_of(stream), marks_of(uncaptured(call, stream)));
}

int make_wait(char const* call, void* handle, Event* event) {
  Stream& stream = uncaptured(call, stream_at(call, handle));
  Marks const marks = read(call, event).marks;
  if (!are_reached(marks))
    enqueue(stream, {.join = [=] { return [=] { return are_reached(marks); }; }});
  return card_of(stream).status();
}

int finish(char const* call, Event* event, int (*wait)(char const*, Marks const&)) {
  if (int error = check_unsafe_call()) return error;
  auto const [card, marks] = read(call, event);
  return card.lost ? card.status() : wait(call, marks);
}

}  // namespace

API cudaEventCreateWithFlags(Event** event, unsigned) {
  RUNTIME_CALL;
  return create(event, card);
}
API cudaEventCreate(Event** event) { return cudaEventCreateWithFlags(event, 0); }
API cudaEventDestroy(Event* event) {
  RUNTIME_CALL;
  return destroy(__func__, event);
}
API cudaEventRecord(Event* event, void* stream) {
  RUNTIME_CALL;
  return record(__func__, event, current_cards_stream(__func__, stream));
}
API cudaStreamWaitEvent(void* stream, Event* event, unsigned) {
  RUNTIME_CALL;
  return make_wait(__func__, stream, event);
}
API cudaEventQuery(Event* event) {
  RUNTIME_CALL;
  return finish(__func__, event, poll);
}
API cudaEventSynchronize(Event* event) {
  RUNTIME_CALL;
  return finish(__func__, event, await);
}
UNIMPLEMENTED(cudaEventElapsedTime)  // linked for upstream's profiling

API cuEventCreate(Event** event, unsigned) {
  DRIVER_CALL;
  return create(event, card);
}
API cuEventDestroy_v2(Event* event) { return destroy(__func__, event); }
API cuEventRecord(Event* event, void* stream) {
  return record(__func__, event, stream_at(__func__, stream));
}
API cuCtxRecordEvent(Card* context, Event* event) {
  if (int error = check_device_call(*context)) return error;
  return record(__func__, event, *context, marks_of(*context));
}
API cuStreamWaitEvent(void* stream, Event* event, unsigned) {
  return make_wait(__func__, stream, event);
}
API cuEventQuery(Event* event) { return finish(__func__, event, poll); }
