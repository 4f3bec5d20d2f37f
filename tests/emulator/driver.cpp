// The driver's virtual memory, on the host's. A piece of memory is a file, so that it can be mapped
// to two addresses. As on a GPU, it doesn't start as zeros, and can't be used before access is set.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <string>

#include "cuda.h"
#include "cuda_runtime.h"

namespace {

constexpr size_t kUnit = 2 << 20;
constexpr int kNoMemory = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }
CUresult valid_if(bool condition) { return condition ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }
size_t size_of_file(int file) { return lseek(file, 0, SEEK_END); }

int64_t held = 0, room = INT64_MAX;
int64_t pinned_bytes = 0, most_pinned = INT64_MAX;
std::map<void*, size_t> pinned;

}  // namespace

EMULATOR_EXPORT int64_t emulator_held_bytes() { return held; }
EMULATOR_EXPORT void emulator_limit_pieces(int64_t bytes) { room = bytes; }
EMULATOR_EXPORT int64_t emulator_pinned_bytes() { return pinned_bytes; }
EMULATOR_EXPORT void emulator_limit_pinned(int64_t bytes) { most_pinned = bytes; }

cudaError_t cudaHostRegister(void* memory, size_t size, int) {
  if (static_cast<int64_t>(size) > most_pinned - pinned_bytes) return cudaErrorMemoryAllocation;
  pinned_bytes += pinned[memory] = size;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* memory) {
  pinned_bytes -= pinned.at(memory);
  pinned.erase(memory);
  return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void** reached, void* memory, int) {
  *reached = pinned.count(memory) ? memory : nullptr;
  return cudaSuccess;
}

CUresult cuMemGetAllocationGranularity(size_t* unit, const CUmemAllocationProp*, int) {
  *unit = kUnit;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp*,
                     int) {
  if (size == 0 || size % kUnit) return CUDA_ERROR_INVALID_VALUE;
  if (static_cast<int64_t>(size) > room) return CUDA_ERROR_OUT_OF_MEMORY;
  const int file = memfd_create("emulator", MFD_CLOEXEC);
  const std::string poison(kUnit, 0x7F);
  for (size_t done = 0; done < size; done += kUnit) {
    if (write(file, poison.data(), kUnit) != kUnit) return CUDA_ERROR_OUT_OF_MEMORY;
  }
  held += size;
  *handle = file;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  held -= size_of_file(handle);
  return valid_if(close(handle) == 0);
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t, CUdeviceptr, int) {
  void* const start = mmap(nullptr, size, PROT_NONE, kNoMemory, -1, 0);
  *address = reinterpret_cast<CUdeviceptr>(start);
  return valid_if(start != MAP_FAILED && size % kUnit == 0);
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  return valid_if(munmap(pointer(address), size) == 0);
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, int) {
  if (offset != 0 || size != size_of_file(handle)) return CUDA_ERROR_INVALID_VALUE;
  const int flags = MAP_SHARED | MAP_FIXED;
  return valid_if(mmap(pointer(address), size, PROT_NONE, flags, handle, 0) != MAP_FAILED);
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  const int flags = kNoMemory | MAP_FIXED;
  return valid_if(mmap(pointer(address), size, PROT_NONE, flags, -1, 0) != MAP_FAILED);
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc*, size_t) {
  return valid_if(mprotect(pointer(address), size, PROT_READ | PROT_WRITE) == 0);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** address, int, int) {
#define ENTRY(function)                          \
  {                                              \
    #function, reinterpret_cast<void*>(function) \
  }
  static const std::map<std::string, void*> functions{ENTRY(cuMemGetAllocationGranularity),
                                                      ENTRY(cuMemCreate),
                                                      ENTRY(cuMemRelease),
                                                      ENTRY(cuMemAddressReserve),
                                                      ENTRY(cuMemAddressFree),
                                                      ENTRY(cuMemMap),
                                                      ENTRY(cuMemUnmap),
                                                      ENTRY(cuMemSetAccess)};
  *address = functions.at(name);
  return cudaSuccess;
}
