// NVML, for builds and tools that ask what is installed.
#include "settings.h"

namespace {

constexpr int kInvalidArgument = 2;

// A card's handle is its index plus one.
int index_of(size_t handle) { return handle - 1; }

int answer_text(char* out, unsigned size, char const* text) {
  std::snprintf(out, size, "%s", text);
  return 0;
}

}  // namespace

SUCCEEDS(nvmlInit_v2)
SUCCEEDS(nvmlInitWithFlags)
SUCCEEDS(nvmlShutdown)

API nvmlSystemGetCudaDriverVersion(int* version) { return *version = driver_version(), 0; }
API nvmlSystemGetCudaDriverVersion_v2(int* version) { return *version = driver_version(), 0; }
API nvmlSystemGetDriverVersion(char* out, unsigned size) {
  return answer_text(out, size,
                     driver_version() >= 13000   ? "580.0"
                     : driver_version() >= 12000 ? "570.0"
                                                 : "520.0");
}

API nvmlDeviceGetCount_v2(unsigned* count) { return answer(count, installed_cards()); }
API nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t* handle) {
  return index < unsigned(installed_cards()) ? answer(handle, index + 1) : kInvalidArgument;
}
API nvmlDeviceGetName(size_t, char* out, unsigned size) {
  return answer_text(out, size, kCardName);
}
API nvmlDeviceGetUUID(size_t handle, char* out, unsigned size) {
  return answer_text(out, size, card_uuid(index_of(handle)).c_str());
}
API nvmlDeviceGetCudaComputeCapability(size_t handle, int* major, int* minor) {
  int const arch = card_arch(index_of(handle));
  return answer(major, arch / 10) | answer(minor, arch % 10);
}
API nvmlDeviceGetMemoryInfo(size_t handle, unsigned long long* total_free_used) {
  total_free_used[0] = total_free_used[1] = card_bytes(index_of(handle));
  total_free_used[2] = 0;
  return 0;
}
