// XLA takes fresh memory for each run of a large program, and every small page of it then faults.
// That can take as long as the work, so a kernel asks for huge pages for its result, as NumPy does.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace jaxpad {

// It is only advice, for the huge pages that the result lies in. It changes nothing that they hold.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kPage = 2 << 20, kFewestBytes = 256 << 10;
  if (bytes < kFewestBytes) return;
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t first = start / kPage * kPage,
                       end = (start + bytes + kPage - 1) / kPage * kPage;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace jaxpad
