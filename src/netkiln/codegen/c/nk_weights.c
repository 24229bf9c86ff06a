/* The bytes of weights.bin, as read-only data. */
#include "nk_model.h"

#ifdef NK_WEIGHTS_ARRAY

_Alignas(64) const unsigned char NK(weights)[] = {
#include "obj/weights.inc"
    0};

#else

#define QUOTE(text) #text
#define EXPAND_AND_QUOTE(text) QUOTE(text)
#define SYMBOL EXPAND_AND_QUOTE(__USER_LABEL_PREFIX__) EXPAND_AND_QUOTE(NK(weights))
#ifndef NK_WEIGHTS_FILE
#define NK_WEIGHTS_FILE "weights.bin"
#endif
#if defined(__wasm__)
#define BEGIN ".type " SYMBOL ",@object\n.section .rodata." SYMBOL ",\"\",@"
#define END ".size " SYMBOL ", . - " SYMBOL
#elif defined(__APPLE__)
#define BEGIN ".pushsection __TEXT,__const"
#define END ".popsection"
#else
#define BEGIN ".pushsection .rodata"
#define END ".popsection"
#endif

__asm__(BEGIN "\n"
        ".globl " SYMBOL "\n"
        ".balign 64\n" SYMBOL ":\n"
        ".incbin \"" NK_WEIGHTS_FILE "\"\n"
        ".byte 0\n" END);

#endif
