"""Finding GPUs. A build asks NVML what is installed; a run asks CUDA what it may use."""

import ctypes
from dataclasses import dataclass

from ..errors import BackendError

_STUB_LIBRARY, _NO_DEVICE = 34, 100
_MAJOR, _MINOR = 75, 76


class NoGpuError(BackendError):
    def __init__(self, message: str, driver_is_broken: bool = False) -> None:
        super().__init__(message)
        self.driver_is_broken = driver_is_broken


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: int


@dataclass(frozen=True)
class Driver:
    cuda_major: int
    gpus: list[Gpu]


def query_nvml() -> Driver:
    """Every installed GPU, whatever CUDA_VISIBLE_DEVICES says."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        raise NoGpuError("there is no NVIDIA driver") from None
    except pynvml.NVMLError as error:
        raise NoGpuError(f"the NVIDIA driver fails: {error}", driver_is_broken=True) from None
    try:
        gpus = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
            gpus.append(Gpu(pynvml.nvmlDeviceGetName(handle), 10 * major + minor))
        if not gpus:
            raise NoGpuError("the NVIDIA driver sees no GPU")
        return Driver(pynvml.nvmlSystemGetCudaDriverVersion() // 1000, gpus)
    except pynvml.NVMLError as error:
        raise NoGpuError(f"the NVIDIA driver fails: {error}", driver_is_broken=True) from None
    finally:
        pynvml.nvmlShutdown()


def query_cuda() -> Driver:
    """The GPUs that this process may use, in CUDA's order."""
    cuda = _Cuda()
    gpus = []
    for index in range(cuda.integer("cuDeviceGetCount")):
        device = cuda.integer("cuDeviceGet", index)
        name = ctypes.create_string_buffer(256)
        cuda.call("cuDeviceGetName", name, len(name), device)
        major, minor = (
            cuda.integer("cuDeviceGetAttribute", key, device) for key in (_MAJOR, _MINOR)
        )
        gpus.append(Gpu(name.value.decode(), 10 * major + minor))
    if not gpus:
        raise NoGpuError("no GPU is visible")
    return Driver(cuda.integer("cuDriverGetVersion") // 1000, gpus)


def free_bytes(index: int) -> int:
    """Free memory once a context exists. CUDA knows it for MIG slices too, unlike NVML."""
    cuda = _Cuda()
    device = cuda.integer("cuDeviceGet", index)
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    cuda.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    try:
        cuda.call("cuCtxPushCurrent_v2", context)
        cuda.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        cuda.call("cuCtxPopCurrent_v2", ctypes.byref(context))
    finally:
        cuda.call("cuDevicePrimaryCtxRelease_v2", device)
    return free.value


class _Cuda:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise NoGpuError("there is no NVIDIA driver") from None
        self.call("cuInit", 0)

    def call(self, function: str, *arguments: object) -> None:
        status = getattr(self._library, function)(*arguments)
        if status in (_STUB_LIBRARY, _NO_DEVICE):
            raise NoGpuError("no GPU is visible")
        if status:
            text = ctypes.c_char_p()
            self._library.cuGetErrorString(status, ctypes.byref(text))
            cause = (text.value or b"unknown error").decode()
            raise NoGpuError(
                f"the NVIDIA driver fails in {function}: {cause} ({status}); check nvidia-smi",
                driver_is_broken=True,
            )

    def integer(self, function: str, *arguments: object) -> int:
        value = ctypes.c_int()
        self.call(function, ctypes.byref(value), *arguments)
        return value.value
