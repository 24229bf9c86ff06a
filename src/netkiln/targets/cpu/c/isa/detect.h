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
#define nk_has_i8mm() NK_HAS(getauxval(AT_HWCAP2), 1 << 13)
#elif defined(__APPLE__)
#include <stddef.h>
int sysctlbyname(const char *, void *, size_t *, void *, size_t);
#define nk_hwcap() (~0ul)

static inline int nk_has_i8mm(void) {
  int has = 0;
  size_t size = sizeof has;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &has, &size, NULL, 0) == 0 && has;
}
#else
#define nk_hwcap() (~0ul)
#define nk_has_i8mm() 1
#endif

#ifndef NK_PORTABLE_END
#define NK_PORTABLE_END
#endif

#define NK_HAS(word, bits) (((word) & (bits)) == (bits))

/* Which of the build's instruction sets runs here, counted from 1, or 0 if none does. A virtual
   machine takes many microseconds to answer, so the answer is kept. */
static int nk_cpu_level(void) {
  static int known = -1;
  int level = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (level < 0) __atomic_store_n(&known, level = NK_ISA_TEST, __ATOMIC_RELAXED);
  return level;
}
