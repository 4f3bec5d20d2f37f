// One call of an op: checks its tensors, and is its kernels' context.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <memory>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "common/kernels.h"

namespace shardemb {

using torch::stable::Tensor;
using Tensors = std::vector<Tensor>;
using MaybeTensor = std::optional<Tensor>;
using MaybeTensors = std::optional<Tensors>;
// Some tensors that several ops take as one argument, each at a fixed place.
using Handle = std::vector<MaybeTensor>;
using Ints = std::vector<int64_t>;

// Throws what Python sees as a ValueError.
template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <class... Parts>
inline void require(bool condition, const Parts&... parts) {
  if (!condition) refuse(parts...);
}

// The kernels' name for a tensor's dtype; for one that they can't cast, the integer of its size.
DType dtype_of(const Tensor& tensor);
bool can_cast(const Tensor& tensor);
int32_t torch_dtype(const Tensor& tensor);

// The elements of a contiguous tensor. Each accessor refuses what lies outside them.
struct Buffer {
  const char* name;
  char* data;
  int64_t size;
  DType dtype;
  bool castable;

  void* range(int64_t at, int64_t count) const;
  void* range(int64_t at, int64_t count, DType expected) const;
  Bytes bytes(int64_t count) const;
  Integers integers(int64_t at, int64_t count) const;
  Reals reals(int64_t at, int64_t count) const;
  Reals reals(int64_t at, int64_t count, bool wide) const;

  template <class T>
  T* array(int64_t count) const {
    return static_cast<T*>(range(0, count, std::is_same_v<T, double> ? DType::F64 : DType::I64));
  }
};

class Call : public Context {
 public:
  virtual ~Call() = default;

  // An input that is strided or not aligned is read through a copy; such an output is refused.
  Buffer input(const Tensor& tensor, const char* name);
  Buffer output(const Tensor& tensor, const char* name);

  // The buffers of an all-to-all, which are uint8 tensors.
  Bytes read(const MaybeTensor& tensor);
  Exchange exchange(const MaybeTensor& sent, const MaybeTensor& received);

  // Whether an input was read through a copy, which doesn't outlive the call.
  bool made_copies() const { return made_copies_; }

  // The first element of a tensor of any strides, once it is known to be on the call's device.
  char* admit(const Tensor& tensor, const char* name, bool written);

  // Those of the device of the tensors seen so far, which becomes the current one.
  const Kernels& kernels();

  void* stream() const override;
  void* allocate(size_t bytes) override;
  Tensor empty(int64_t size, int32_t dtype) const;
  static Tensor empty_on_host(int64_t size, int32_t dtype);
  // The blob on the device, until the call ends. A call has at most one.
  const char* upload(Blob&& blob);

 private:
  struct Device {
    int32_t type, index;
  };
  struct Free {
    void operator()(void* memory) const { operator delete(memory, std::align_val_t{64}); }
  };

  char* locate(const Tensor& tensor, const char* name, bool written);
  Tensor empty(int64_t dims, const int64_t* sizes, const int64_t* strides, int32_t dtype) const;
  Tensor empty_like(const Tensor& tensor) const;  // contiguous

  std::optional<Device> device_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  Tensors temporaries_;
  std::vector<std::unique_ptr<void, Free>> host_scratch_;
  std::vector<char> uploaded_;
  bool made_copies_ = false;
};

// A count that the kernels hold in 32 bits.
inline int32_t small(int64_t value, const char* what) {
  require(value >= 0 && value < INT32_MAX, what, " must be from 0 to 2^31 - 2, not ", value);
  return static_cast<int32_t>(value);
}

// Defines an op, with `function` for the CPU and for CUDA.
using BoxedFunction = void (*)(StableIValue*, uint64_t, uint64_t);
bool define_op(const char* schema, BoxedFunction function);

}  // namespace shardemb
