// Copies and fills of up to three dimensions. Sizes and pitches are in bytes.
#pragma once

#include "streams.h"

enum Direction { kHostToHost, kHostToDevice, kDeviceToHost, kDeviceToDevice, kInferred };

struct Shape {
  size_t width, height = 1, depth = 1;
  size_t bytes() const { return width * height * depth; }
};

struct Side {
  void const* address;
  size_t pitch, plane_pitch;
  char* row(size_t y, size_t z) const { return (char*)address + y * pitch + z * plane_pitch; }
  size_t span(Shape shape) const {
    return shape.bytes() ? row(shape.height - 1, shape.depth - 1) - row(0, 0) + shape.width : 0;
  }
};

// A copy may be on any card's stream, and between any two cards.
int copy(char const* call, Side to, Side from, Shape shape, Direction direction, void* stream);
int fill(char const* call, Side to, Shape shape, std::string item, void* stream);
