// Streams. Work runs when it is submitted, unless its stream is being captured into a graph, or
// waits for a collective or an event. It then runs on the thread that ends the wait.
#pragma once

#include <functional>
#include <optional>

#include "card.h"

using Condition = std::function<bool()>;

struct Work {
  Tally tally;
  std::function<void()> run;        // empty if a card that computes nothing has nothing to do
  std::function<Condition()> join;  // instead of `run`: the stream stops until the result holds
};

struct Stream;

// All that a stream had been given at some moment.
struct Mark {
  Stream* stream;
  uint64_t position;
};
using Marks = std::vector<Mark>;

Stream* new_stream(Card& card);
int delete_stream(void* handle);
// The legacy stream is that of `card`, or else of the current one.
EXPORTED Stream& stream_at(char const* call, void* handle, Card* card = nullptr);
Stream& current_cards_stream(char const* call, void* handle);
EXPORTED Card& card_of(Stream const& stream);
bool is_legacy(Stream const& stream);

void enqueue(Stream& stream, Work const& work);  // whether or not the stream is being captured
EXPORTED void advance_streams();                 // after a condition has come to hold
Marks marks_of(Stream& stream);
Marks marks_of(Card const& card);
bool are_reached(Marks const& marks);

// These return an error code. An error also spoils the capture that caused it.
EXPORTED int submit(char const* call, Stream& stream, Work&& work);
int await(char const* call, Marks const& marks);
int poll(char const* call, Marks const& marks);

// graphs.cc
EXPORTED bool is_capturing(Stream& stream);
std::optional<int> capture(char const* call, Stream& stream, Work& work);  // empty: run it now
int refuse_in_capture(Stream& stream, int error);
int check_unsafe_call();  // an allocation, or a call that may block
int check_device_call(Card const& card);
void forget_capture(Stream& stream);
