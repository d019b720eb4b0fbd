// NVML, for builds and tools that ask what is installed.
#include "card.h"

namespace {

constexpr int kInvalidArgument = 2;

char device;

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

API nvmlDeviceGetCount_v2(unsigned* count) { return *count = 1, 0; }
API nvmlDeviceGetHandleByIndex_v2(unsigned index, void** handle) {
  *handle = &device;
  return index ? kInvalidArgument : 0;
}
API nvmlDeviceGetName(void*, char* out, unsigned size) { return answer_text(out, size, kCardName); }
API nvmlDeviceGetUUID(void*, char* out, unsigned size) {
  return answer_text(out, size, "GPU-01010101-0101-0101-0101-010101010101");
}
API nvmlDeviceGetCudaComputeCapability(void*, int* major, int* minor) {
  *major = card_arch() / 10;
  *minor = card_arch() % 10;
  return 0;
}
API nvmlDeviceGetMemoryInfo(void*, unsigned long long* total_free_used) {
  total_free_used[0] = total_free_used[1] = card_bytes();
  total_free_used[2] = 0;
  return 0;
}
