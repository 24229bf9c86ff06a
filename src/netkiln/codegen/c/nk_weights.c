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
#ifdef __APPLE__
#define SECTION "__TEXT,__const"
#else
#define SECTION ".rodata"
#endif

__asm__(".pushsection " SECTION "\n"
        ".globl " SYMBOL "\n"
        ".balign 64\n" SYMBOL ":\n"
        ".incbin \"weights.bin\"\n"
        ".byte 0\n"
        ".popsection");

#endif
