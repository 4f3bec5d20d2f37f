// Memory that torch doesn't offer. One kind grows without a copy: the driver maps the pieces that
// there are to a longer range of addresses, and a new piece after them. The other is pinned host
// memory of any size, which torch would round up to a power of two.
#include "common/runtime.h"

#include <cuda.h>

#include <new>
#include <vector>

#include "cuda/launch.h"

namespace shardemb::gpu {
namespace {

// Looked up, not linked, so that the extension also loads on a machine without a driver.
template <class Function>
Function* find_in_driver(const char* name) {
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault));
  if (!address) throw std::runtime_error(std::string("shardemb: CUDA's driver has no ") + name);
  return reinterpret_cast<Function*>(address);
}

struct Driver {
#define SHARDEMB_DRIVER(member, name) \
  decltype(name)* const member = find_in_driver<decltype(name)>(#name)
  SHARDEMB_DRIVER(granularity, cuMemGetAllocationGranularity);
  SHARDEMB_DRIVER(create, cuMemCreate);
  SHARDEMB_DRIVER(release, cuMemRelease);
  SHARDEMB_DRIVER(reserve, cuMemAddressReserve);
  SHARDEMB_DRIVER(unreserve, cuMemAddressFree);
  SHARDEMB_DRIVER(map, cuMemMap);
  SHARDEMB_DRIVER(unmap, cuMemUnmap);
  SHARDEMB_DRIVER(set_access, cuMemSetAccess);
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

void check_driver(CUresult result) {
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw std::bad_alloc();
  if (result == CUDA_SUCCESS) return;
  throw std::runtime_error("shardemb: CUDA's driver could not map memory, with error " +
                           std::to_string(result));
}

struct Piece {
  CUmemGenericAllocationHandle handle;
  const size_t size;

  Piece(size_t bytes, const CUmemAllocationProp& kind) : size(bytes) {
    check_driver(driver().create(&handle, size, &kind, 0));
  }
  Piece(const Piece&) = delete;
  ~Piece() { driver().release(handle); }
};

struct MappedPieces : DeviceMemory {
  std::vector<std::shared_ptr<Piece>> pieces;
  size_t mapped = 0;  // of the pieces

  ~MappedPieces() override {
    for (size_t i = 0, at = address; i < mapped; at += pieces[i++]->size) {
      driver().unmap(at, pieces[i]->size);
    }
    if (address) driver().unreserve(address, size);
  }
};

std::unique_ptr<DeviceMemory> map(int device, size_t size, const DeviceMemory* smaller) {
  check(cudaSetDevice(device));  // this thread may have no context yet
  CUmemAllocationProp kind{};
  kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  kind.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  kind.location.id = device;
  size_t unit = 0;
  check_driver(driver().granularity(&unit, &kind, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));

  auto memory = std::make_unique<MappedPieces>();
  if (smaller) {
    memory->pieces = static_cast<const MappedPieces*>(smaller)->pieces;
    memory->size = smaller->size;
  }
  if (size > memory->size) {
    memory->pieces.push_back(std::make_shared<Piece>(round_up(size - memory->size, unit), kind));
    memory->size += memory->pieces.back()->size;
  }
  CUdeviceptr at = 0;
  check_driver(driver().reserve(&at, memory->size, unit, 0, 0));
  memory->address = at;
  for (const auto& piece : memory->pieces) {
    check_driver(driver().map(at, piece->size, 0, piece->handle, 0));
    at += piece->size;
    ++memory->mapped;
  }
  const CUmemAccessDesc access{kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check_driver(driver().set_access(memory->address, memory->size, &access, 1));
  return memory;
}

uint64_t capture_id(void* stream) {
  cudaStreamCaptureStatus status;
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, &id));
  return status == cudaStreamCaptureStatusActive ? id + 1 : 0;
}

// Drivers refuse very long ranges, and hold a lock while they pin one. No copy may span two chunks,
// so only kernels use these addresses.
constexpr size_t kPinnedAtOnce = size_t{1} << 30;

void unpin(int device, void* memory, size_t size) {
  int current = device;
  cudaGetDevice(&current);
  cudaSetDevice(device);
  cudaDeviceSynchronize();
  for (size_t at = 0; at < size; at += kPinnedAtOnce) {
    cudaHostUnregister(static_cast<char*>(memory) + at);
  }
  cudaSetDevice(current);
  cudaGetLastError();  // at exit, CUDA may have gone first
}

void pin(int device, void* memory, size_t size) {
  check(cudaSetDevice(device));
  for (size_t at = 0; at < size; at += kPinnedAtOnce) {
    void *const chunk = static_cast<char*>(memory) + at, *reached = nullptr;
    const cudaError_t error = cudaHostRegister(chunk, smaller(kPinnedAtOnce, size - at),
                                               cudaHostRegisterPortable | cudaHostRegisterMapped);
    if (error == cudaSuccess) cudaHostGetDevicePointer(&reached, chunk, 0);
    if (reached == chunk) continue;
    const std::string reason = error == cudaSuccess ? "this GPU gives host memory other addresses"
                                                    : cudaGetErrorString(error);
    unpin(device, memory, at + (error == cudaSuccess));
    throw std::runtime_error(reason);
  }
}

}  // namespace
}  // namespace shardemb::gpu

const shardemb::Runtime* shardemb_cuda_runtime() {
  using namespace shardemb::gpu;
  static const shardemb::Runtime runtime{map, capture_id, pin, unpin};
  return &runtime;
}
