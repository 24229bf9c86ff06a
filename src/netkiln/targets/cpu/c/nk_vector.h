/* Vector types, hints to the compiler, and the instruction set's header.

   Code and weights are laid out for vectors of NK_LANES lanes. The compiler's own target has
   NK_WIDTH, which may be fewer: a build then runs in narrower vectors, with the same integers. */
#ifndef NK_VECTOR_H
#define NK_VECTOR_H

#include "nk_isa.h"
#include "nk_math.h"

#define NK_NOINLINE __attribute__((noinline))

#ifdef __clang__
#define NK_RARE static __attribute__((noinline, unused))
#define NK_ROLLED
/* Given a count, clang spends the hint before inlining has made the loop's bounds constant. */
#define NK_UNROLLED _Pragma("clang loop unroll(full)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
/* A function that is seldom called, and so is compiled once for all its callers. */
#define NK_RARE static __attribute__((noinline, noclone, unused))
/* Keeps gcc from unrolling a short loop before it can vectorise it. */
#define NK_ROLLED _Pragma("GCC unroll 1")
#define NK_UNROLLED _Pragma("GCC unroll 64")
#pragma GCC diagnostic ignored "-Wpsabi"
#endif
/* A model may compare a tensor with itself. */
#pragma GCC diagnostic ignored "-Wtautological-compare"

/* Keeps the compiler from folding a pointer's arithmetic into the slower forms of address. */
#define NK_OPAQUE(pointer) __asm__("" : "+r"(pointer))

/* nk_fN holds N floats, and the others fill one register. */
#define NK_VECTOR_OF(type, bytes) type __attribute__((vector_size(bytes)))
typedef float nk_f1;
typedef NK_VECTOR_OF(float, 8) nk_f2;
typedef NK_VECTOR_OF(float, 16) nk_f4;
typedef NK_VECTOR_OF(float, 32) nk_f8;
typedef NK_VECTOR_OF(float, 64) nk_f16;

#if NK_WIDTH > 1
#define NK_REGISTER_OF(type) NK_VECTOR_OF(type, 4 * NK_WIDTH)
#define NK_CONVERT(x, type) __builtin_convertvector(x, type)
#else
#define NK_REGISTER_OF(type) type
#define NK_CONVERT(x, type) ((type)(x))
#endif
typedef NK_REGISTER_OF(int8_t) nk_bytes;
typedef NK_REGISTER_OF(int16_t) nk_shorts;
typedef NK_REGISTER_OF(uint16_t) nk_ushorts;
typedef NK_REGISTER_OF(int32_t) nk_ints;
typedef NK_REGISTER_OF(uint32_t) nk_words;
typedef NK_REGISTER_OF(float) nk_floats;

NK_INLINE nk_ints nk_all(int32_t x) { return (nk_ints){0} + x; }

NK_INLINE void nk_store_ints(void *to, nk_ints x) { memcpy(to, &x, sizeof x); }

NK_INLINE nk_ints nk_load_ints(const void *from) {
  nk_ints x;
  memcpy(&x, from, sizeof x);
  return x;
}

/* Asks for the cache lines of a run that will soon be needed. */
NK_INLINE void nk_fetch(const void *first, int bytes) {
  for (int i = 0; i < bytes; i += 64) __builtin_prefetch((const char *)first + i, 0, 2);
}

/* A dot product of bytes by way of int16, for the cases that a processor has no instruction for. */
NK_INLINE nk_ints nk_dot_widened(nk_ints c, nk_ints a, nk_ints w, int is_signed);

#include NK_ISA_HEADER
#include "isa/defaults.h"

/* A register tile holds `rows` x `vectors` sums, as `c[r * form.vectors + j]`. Each micro-kernel is
   inlined with a constant `form`, so these loops unroll and the sums stay in registers. */
#define NK_MAX_SUMS 32
#define NK_FOR(i, count) NK_UNROLLED for (int i = 0; i < (count); i++)
#define NK_FOR_ROWS(form) NK_FOR(r, (form).rows)
#define NK_FOR_VECTORS(form) NK_FOR(j, (form).vectors)
#define NK_FOR_SUMS(form) NK_FOR(i, (form).rows * (form).vectors)

#endif
