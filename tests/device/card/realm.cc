// Realm's module. Its kernels for affine copies and fills are done as copies and fills.
#include <span>

#include "transfers.h"

namespace {

// Their parameters. Widths and row pitches count items, and a plane's pitch counts rows.
struct Strided {
  size_t pitch, rows;
  void* address;
  Side side(size_t item) const { return {address, pitch * item, pitch * item * rows}; }
};
struct Copies {
  struct Box {
    Strided from, to;
    size_t width, height, depth, items;
  } boxes[51];
  uint16_t count;
};
struct Fills {
  char value[16];
  uint16_t count;
  struct Rectangle {
    size_t pitch, items, width, height;
    void* address;
  } rectangles[101];
};

int run(char const* name, Copies const& copies, size_t item, Card const& card, void* stream) {
  for (auto const& box : std::span(copies.boxes, copies.count)) {
    for (void* address : {box.from.address, box.to.address})
      if (!card.maps(require_addressable(name, address, 1).card))
        fail(name, "touches another card's memory without peer access");
    Shape const shape{box.width * item, box.height, box.depth};
    if (int error = copy(name, box.to.side(item), box.from.side(item), shape, kInferred, stream))
      return error;
  }
  return 0;
}

int run(char const* name, Fills const& fills, size_t item, void* stream) {
  for (auto const& each : std::span(fills.rectangles, fills.count))
    if (int error = fill(name, {each.address, each.pitch * item}, {each.width * item, each.height},
                         {fills.value, item}, stream))
      return error;
  return 0;
}

}  // namespace

API cuModuleLoadDataEx(void const** module, uint32_t const* image) {
  if (*image != 0xBA55ED50) fail(__func__, "not a fat binary");
  return answer(module, image);
}

// A function's handle is its name.
API cuModuleGetFunction(char const** function, void*, char const* name) {
  return answer(function, strdup(name));
}

API cuOccupancyMaxPotentialBlockSize(int* grid, int* block) {
  return answer(grid, 1) | answer(block, 32);
}

API cuLaunchKernel(char const* name, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                   unsigned, void* stream, void** arguments) {
  DRIVER_CALL;
  current_cards_stream(name, stream);
  size_t bits;
  if (std::sscanf(name, "memcpy_affine_batch3D_%zu", &bits) == 1)
    return run(name, *static_cast<Copies*>(*arguments), bits / 8, card, stream);
  if (std::sscanf(name, "fill_affine_batch2D_%zu", &bits) == 1)
    return run(name, *static_cast<Fills*>(*arguments), bits / 8, stream);
  fail(name, "not implemented");
}
