// Copies and fills.
#include "transfers.h"

namespace {

enum MemoryType { kUnified = 4 };

// CUDA_MEMCPY2D and CUDA_MEMCPY3D.
struct Copy2D {
  struct {
    size_t x, y;
    MemoryType type;
    void *host, *device, *array;
    size_t pitch;
  } from, to;
  size_t width, height;
};
struct Copy3D {
  struct {
    size_t x, y, z, level;
    MemoryType type;
    void *host, *device, *array, *reserved;
    size_t pitch, height;
  } from, to;
  size_t width, height, depth;
};

Card* owner(void const* address) { return allocation_at(uint64_t(address)).card; }

Direction infer(void const* to, void const* from) {
  if (owner(from)) return owner(to) ? kDeviceToDevice : kDeviceToHost;
  return owner(to) ? kHostToDevice : kHostToHost;
}

template <class T>
std::string bytes_of(T value) {
  return {reinterpret_cast<char*>(&value), sizeof value};
}

void require_plain(char const* call, MemoryType type, size_t offsets) {
  if (type != kUnified || offsets) fail(call, "implemented only for unified addresses at offset 0");
}

}  // namespace

int copy(char const* call, Side to, Side from, Shape shape, Direction direction, void* handle) {
  if (shape.height > 1 && std::min(to.pitch, from.pitch) < shape.width)
    return report(kInvalidPitch);
  if (direction == kInferred) direction = infer(to.address, from.address);
  auto check = [=] {
    Allocation target{}, source{};
    if (direction != kDeviceToHost) target = require_addressable(call, to.address, to.span(shape));
    if (direction == kDeviceToHost || direction == kDeviceToDevice)
      source = require_addressable(call, from.address, from.span(shape));
    return std::pair(target.card, source.card);
  };
  auto const [target, source] = check();
  for (Card const* card : {target, source})
    if (card && card->lost) return card->status();
  Stream& stream = stream_at(call, handle);
  if ((direction == kDeviceToHost && !is_addressable(to.address, to.span(shape))) ||
      (!source && !is_addressable(from.address, from.span(shape)))) {
    if (int error = refuse_in_capture(stream, kCaptureUnsupported)) return error;
    // With pageable memory, the call may block until the stream gets there.
    if (int error = await(call, marks_of(stream))) return error;
  }
  Work work{};
  if (direction == kHostToDevice) work.tally.uploaded = shape.bytes();
  if (direction == kDeviceToHost) work.tally.downloaded = shape.bytes();
  if (direction == kDeviceToDevice) work.tally.read = work.tally.written = shape.bytes();
  if (target && source && target != source) work.tally.sent = shape.bytes();
  if (card_computes() || direction == kDeviceToHost)
    work.run = [=] {
      check();
      for (size_t z = 0; z < shape.depth; z++)
        for (size_t y = 0; y < shape.height; y++)
          std::memmove(to.row(y, z), from.row(y, z), shape.width);
    };
  return submit(call, stream, std::move(work));
}

int fill(char const* call, Side to, Shape shape, std::string item, void* handle) {
  Stream& stream = current_cards_stream(call, handle);
  auto check = [=, &card = card_of(stream)] {
    require_reachable(call, card, to.address, to.span(shape));
  };
  check();
  Work work{{.written = shape.bytes()}};
  if (card_computes())
    work.run = [=] {
      check();
      for (size_t y = 0; y < shape.height; y++) {
        char* const row = to.row(y, 0);
        if (item.size() == 1)
          std::memset(row, item[0], shape.width);
        else
          for (size_t x = 0; x < shape.width; x += item.size()) item.copy(row + x, item.size());
      }
    };
  return submit(call, stream, std::move(work));
}

API cudaMemcpyAsync(void* to, void const* from, size_t bytes, Direction direction, void* stream) {
  RUNTIME_CALL;
  return copy(__func__, {to}, {from}, {bytes}, direction, stream);
}
API cudaMemcpy2DAsync(void* to, size_t to_pitch, void const* from, size_t from_pitch, size_t width,
                      size_t height, Direction direction, void* stream) {
  RUNTIME_CALL;
  return copy(__func__, {to, to_pitch}, {from, from_pitch}, {width, height}, direction, stream);
}
API cudaMemcpyPeerAsync(void* to, int to_device, void const* from, int from_device, size_t bytes,
                        void* stream) {
  RUNTIME_CALL;
  if (!visible_card(to_device) || !visible_card(from_device)) return report(kInvalidDevice);
  if (bytes && (owner(to) != visible_card(to_device) || owner(from) != visible_card(from_device)))
    fail(__func__, "the memory is not on the cards that the call names");
  if (int error = refuse_in_capture(stream_at(__func__, stream), kCaptureUnsupported)) return error;
  return copy(__func__, {to}, {from}, {bytes}, kDeviceToDevice, stream);
}
API cudaMemsetAsync(void* to, int value, size_t bytes, void* stream) {
  RUNTIME_CALL;
  return fill(__func__, {to}, {bytes}, bytes_of<uint8_t>(value), stream);
}
UNIMPLEMENTED(cudaMemcpy)  // linked for upstream's debugging

API cuMemcpyAsync(void* to, void const* from, size_t bytes, void* stream) {
  DRIVER_CALL;
  return copy(__func__, {to}, {from}, {bytes}, kInferred, stream);
}
API cuMemcpy2DAsync_v2(Copy2D const* what, void* stream) {
  DRIVER_CALL;
  auto const& [from, to, width, height] = *what;
  for (auto const& side : {from, to}) require_plain(__func__, side.type, side.x | side.y);
  return copy(__func__, {to.device, to.pitch}, {from.device, from.pitch}, {width, height},
              kInferred, stream);
}
API cuMemcpy3DAsync_v2(Copy3D const* what, void* stream) {
  DRIVER_CALL;
  auto const& [from, to, width, height, depth] = *what;
  for (auto const& side : {from, to}) require_plain(__func__, side.type, side.x | side.y | side.z);
  return copy(__func__, {to.device, to.pitch, to.pitch * to.height},
              {from.device, from.pitch, from.pitch * from.height}, {width, height, depth},
              kInferred, stream);
}
API cuMemsetD8Async(void* to, uint8_t value, size_t count, void* stream) {
  DRIVER_CALL;
  return fill(__func__, {to}, {count}, bytes_of(value), stream);
}
#define FILL_2D(name, Item)                                                                      \
  API name(void* to, size_t pitch, Item value, size_t width, size_t height, void* stream) {      \
    DRIVER_CALL;                                                                                 \
    return fill(__func__, {to, pitch}, {width * sizeof value, height}, bytes_of(value), stream); \
  }
FILL_2D(cuMemsetD2D8Async, uint8_t)
FILL_2D(cuMemsetD2D16Async, uint16_t)
FILL_2D(cuMemsetD2D32Async, uint32_t)
