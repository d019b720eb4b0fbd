// The driver API, under the versioned names that cuda.h maps calls to. Realm looks each one up
// and asserts when it calls one that is missing.
#include "card.h"

namespace {

enum Attribute {
  kMultiprocessors = 16,
  kPciBus = 33,
  kPciDevice = 34,
  kMemoryClock = 36,
  kMemoryBusWidth = 37,
  kUnifiedAddressing = 41,
  kPciDomain = 50,
  kMajor = 75,
  kMinor = 76,
  kPageableAccess = 88,
  kHostPointerForRegistered = 91,
  kVirtualMemory = 102,
  kRdmaWithVirtualMemory = 110,
  kRdma = 116,
  kFabricHandles = 128,
  kHostNuma = 134,
};

int index_of(int device) {
  if (!visible_card(device)) fail("a device's properties", "there is no such card");
  return visible_card(device)->index;
}

}  // namespace

API cuDriverGetVersion(int* version) { return answer(version, driver_version()); }
API cuGetErrorName(int, char const** name) { return answer(name, "emulated error"); }
API cuGetErrorString(int, char const** text) { return answer(text, "emulated error"); }

API cuDeviceGet(int* device, int ordinal) {
  return visible_card(ordinal) ? answer(device, ordinal) : kInvalidDevice;
}
API cuDeviceTotalMem_v2(size_t* bytes, int device) {
  return answer(bytes, card_bytes(index_of(device)));
}
API cuDeviceGetName(char* name, int size, int) {
  std::snprintf(name, size, "%s", kCardName);
  return 0;
}
API cuDeviceGetUuid_v2(char* uuid, int device) {
  std::memset(uuid, card_bus(index_of(device)), 16);
  return 0;
}
API cuDeviceGetUuid(char* uuid, int device) { return cuDeviceGetUuid_v2(uuid, device); }  // CUDA 12
API cuDeviceGetAttribute(int* value, Attribute attribute, int device) {
  if (!visible_card(device)) return kInvalidDevice;
  switch (attribute) {
    case kMajor:
      return answer(value, card_arch(index_of(device)) / 10);
    case kMinor:
      return answer(value, card_arch(index_of(device)) % 10);
    case kMemoryClock:
      return answer(value, 10'000'000);
    case kMemoryBusWidth:
      return answer(value, 256);
    case kMultiprocessors:
    case kUnifiedAddressing:
    case kHostPointerForRegistered:
    // A data-centre card has all of these, and they tempt Realm down other routes.
    case kPageableAccess:
    case kVirtualMemory:
    case kRdmaWithVirtualMemory:
    case kRdma:
    case kFabricHandles:
      return answer(value, 1);
    case kPciBus:
      return answer(value, card_bus(index_of(device)));
    case kPciDevice:
    case kPciDomain:
    case kHostNuma:
      return answer(value, 0);
  }
  fail("cuDeviceGetAttribute", "not implemented: " + std::to_string(attribute));
}

API cudaDeviceGetAttribute(int* value, Attribute attribute, int device) {
  return cuDeviceGetAttribute(value, attribute, device);
}

API cuCtxGetFlags(unsigned* flags) { return answer(flags, 0x4 | 0x8); }  // blocking, mapped host
API cuCtxGetStreamPriorityRange(int* least, int* most) {
  return answer(least, 0) | answer(most, 0);
}

API cuMemGetInfo_v2(size_t* free, size_t* total) {
  DRIVER_CALL;
  return answer(free, free_bytes(card)) | answer(total, card_bytes(card.index));
}
API cuMemAlloc_v2(void** address, size_t bytes) {
  DRIVER_CALL;
  return allocate(address, bytes, &card);
}
API cuMemHostAlloc(void** address, size_t bytes, unsigned) {
  DRIVER_CALL;
  return allocate(address, bytes, nullptr);
}
API cuMemFree_v2(void* address) { return release(address); }
API cuMemFreeHost(void* address) { return release(address); }
API cuMemHostRegister_v2(void* address, size_t bytes, unsigned) {
  return add_allocation(address, bytes, nullptr), 0;
}
API cuMemHostUnregister(void* address) { return remove_allocation(address), 0; }
API cuMemHostGetDevicePointer_v2(void** device, void* host, unsigned) {
  return is_addressable(host, 1) ? answer(device, host) : kInvalidValue;
}
SUCCEEDS(cuMemAdvise)
SUCCEEDS(cuMemAdvise_v2)
