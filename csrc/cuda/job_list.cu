#include "cuda/job_list.h"

namespace shardemb::gpu {
namespace {

struct Parcel {
  uint64_t words[kLongListBytes / sizeof(uint64_t)];
};

// One thread a word.
__global__ void upload_kernel(const Parcel __grid_constant__ parcel, int64_t words, uint64_t* to) {
  const int64_t word = thread_index(blockIdx.x);
  if (word < words) to[word] = parcel.words[word];
}

}  // namespace

const char* upload(Context& context, const std::vector<char>& bytes) {
  uint64_t* copy = allocate<uint64_t>(context, ceil_div(bytes.size(), sizeof(uint64_t)));
  for (size_t done = 0; done < bytes.size(); done += sizeof(Parcel)) {
    const size_t size = std::min(sizeof(Parcel), bytes.size() - done);
    const int64_t words = ceil_div(size, sizeof(uint64_t));
    Parcel parcel{};
    memcpy(parcel.words, bytes.data() + done, size);
    launch(context, upload_kernel, blocks_for(words), parcel, words,
           copy + done / sizeof(uint64_t));
  }
  return reinterpret_cast<const char*>(copy);
}

}  // namespace shardemb::gpu
