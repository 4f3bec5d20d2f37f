// One call of an op: checks its tensors, and is its kernels' context.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "common/kernels.h"

namespace shardemb {

using torch::stable::Tensor;
using Tensors = std::vector<Tensor>;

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
  void* matrix(int64_t at, int64_t rows, int64_t columns, int64_t stride) const;
  Integers integers(int64_t at, int64_t count) const;
  Reals reals(int64_t at, int64_t count) const;
  bool overlaps(const Buffer& other) const;
};

class Buffers {
 public:
  Buffers(const char* name, std::vector<Buffer> buffers)
      : name_(name), buffers_(std::move(buffers)) {}

  const Buffer& operator[](int64_t index) const {
    require(index >= 0 && index < size(), name_, " has ", size(), " tensors, so no number ", index);
    return buffers_[index];
  }
  int64_t size() const { return static_cast<int64_t>(buffers_.size()); }

 private:
  const char* name_;
  std::vector<Buffer> buffers_;
};

// The rows of an int64 matrix on the CPU, as structs of as many int64 fields.
template <class Row>
struct Plan {
  const Row* rows;
  int64_t size;

  const Row* begin() const { return rows; }
  const Row* end() const { return rows + size; }
};

class Call final : public Context {
 public:
  // A strided input is read through a contiguous copy; a strided output is refused.
  Buffer input(const Tensor& tensor, const char* name);
  Buffer output(const Tensor& tensor, const char* name);
  Buffers inputs(const Tensors& tensors, const char* name);
  Buffers outputs(const Tensors& tensors, const char* name);

  // The first element of a tensor of any strides, once it is known to be on the call's device.
  char* admit(const Tensor& tensor, const char* name, bool written);

  template <class Row>
  Plan<Row> plan(const Tensor& tensor, const char* name) {
    const void* rows = plan_data(tensor, name, sizeof(Row) / sizeof(int64_t));
    return {static_cast<const Row*>(rows), tensor.size(0)};
  }

  // Those of the device of the tensors seen so far, which becomes the current one.
  const Kernels& kernels();

  void* stream() const override;
  void* allocate(size_t bytes) override;

 private:
  struct Device {
    int32_t type, index;
  };

  const Tensor& contiguous(const Tensor& tensor);
  const void* plan_data(const Tensor& tensor, const char* name, int64_t columns);

  std::optional<Device> device_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  Tensors temporaries_;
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
