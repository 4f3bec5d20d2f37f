// Rows in a mapped file. A fault waits for the disk to read one page, whereas pages that are asked
// for together are read side by side, several times as fast.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "common/dtype.h"

namespace shardemb {

struct MappedRows {
  const char* first;
  int64_t row_bytes;
  uint32_t rows;
  int64_t most_samples = 64;
  uintptr_t page_size = getpagesize();

  // Asks for those of row_at(0) .. row_at(count - 1) that are not in memory, without waiting for
  // them, and returns how many those are. `row_at` gives `rows` or more for none.
  //
  // Asking costs more than reading a row that is there, so a sample goes first. One of 64 seldom
  // misses a share of absent rows whose faults would cost more than the asking.
  template <class RowAt>
  int64_t ask_for(int64_t count, const RowAt& row_at) const {
    const int64_t samples = smaller<int64_t>(ceil_div(count, 32), most_samples);
    bool is_cold = false;
    for (int64_t i = 0; i < samples && !is_cold; ++i) {
      const uint32_t row = row_at((2 * i + 1) * count / (2 * samples));
      is_cold = row < rows && !is_in_memory(page_of(row, 0));
    }
    if (!is_cold) return 0;
    std::vector<uint32_t> wanted(count);
    for (int64_t i = 0; i < count; ++i) wanted[i] = row_at(i);
    std::sort(wanted.begin(), wanted.end());
    wanted.erase(std::unique(wanted.begin(), wanted.end()), wanted.end());

    int64_t missing = 0;
    uintptr_t done = 0;
    bool is_missing = false;
    for (const uint32_t row : wanted) {
      if (row >= rows) break;
      const uintptr_t start = larger(page_of(row, 0), done), last = page_of(row, row_bytes - 1);
      if (start <= last) {
        done = last + page_size;
        is_missing = !is_in_memory(start) || (start < last && !is_in_memory(last));
        if (is_missing) madvise(reinterpret_cast<void*>(start), done - start, MADV_WILLNEED);
      }
      missing += is_missing;
    }
    return missing;
  }

 private:
  uintptr_t page_of(uint32_t row, int64_t byte) const {
    return reinterpret_cast<uintptr_t>(first + row * row_bytes + byte) & -page_size;
  }

  static bool is_in_memory(uintptr_t page) {
    unsigned char flags = 0;
    return mincore(reinterpret_cast<void*>(page), 1, &flags) == 0 && flags & 1;
  }
};

}  // namespace shardemb
