/* Whether this processor has the instructions that the library was compiled for. The file that
   includes this is compiled without them, so that it can ask on any processor. */
#include "../nk_isa.h"

#if defined(__x86_64__) && NK_WIDTH > 1
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("no-sse3,no-bmi2"))), apply_to = function)
#define NK_PORTABLE_END _Pragma("clang attribute pop")
#else
#pragma GCC target("no-sse3,no-bmi2")
#endif

typedef struct {
  unsigned eax, ebx, ecx, edx;
} nk_cpuid_result;

static inline nk_cpuid_result nk_cpuid(unsigned leaf, unsigned subleaf) {
  nk_cpuid_result r;
  __asm__("cpuid" : "=a"(r.eax), "=b"(r.ebx), "=c"(r.ecx), "=d"(r.edx) : "a"(leaf), "c"(subleaf));
  return r;
}

/* The registers that the operating system saves, or 0 if it does not say. */
static inline unsigned nk_saved_registers(void) {
  unsigned low = 0, high;
  if (nk_cpuid(1, 0).ecx >> 27 & 1) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}
#elif defined(__linux__) && NK_WIDTH > 1
#include <sys/auxv.h>
#define nk_hwcap() getauxval(AT_HWCAP)
#else
#define nk_hwcap() (~0ul)
#endif

#ifndef NK_PORTABLE_END
#define NK_PORTABLE_END
#endif

#define NK_HAS(word, bits) (((word) & (bits)) == (bits))

/* A virtual machine takes many microseconds to answer, so the answer is kept. */
static int nk_cpu_is_supported(void) {
  static int known;
  int answer = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (!answer) __atomic_store_n(&known, answer = NK_ISA_TEST ? 1 : -1, __ATOMIC_RELAXED);
  return answer > 0;
}
