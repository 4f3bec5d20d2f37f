// x86 forgives a misaligned access and a GPU doesn't. -fsanitize=alignment calls this handler,
// which takes the place of UBSan's own, so that the plain build needs no preloaded library.
#include <cstdio>
#include <cstdlib>

#include "scheduler.h"

struct TypeMismatch {
  const char* file;
  uint32_t line, column;
  const void* type;
  uint8_t alignment_log2, kind;
};

extern "C" void __ubsan_handle_type_mismatch_v1(void* details, void* address) {
  const auto& mismatch = *static_cast<const TypeMismatch*>(details);
  char message[512];
  snprintf(message, sizeof(message), "misaligned %d-byte access to %p at %s:%u",
           1 << mismatch.alignment_log2, address, mismatch.file, mismatch.line);
  if (emulator::running_thread >= 0) emulator::fault(message);
  fprintf(stderr, "%s, in host code\n", message);
  std::abort();
}
