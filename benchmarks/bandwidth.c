/* Reads memory as fast as one thread can: whole cache lines, in several streams at once. */
#include <stddef.h>
#include <stdint.h>

typedef uint64_t words __attribute__((vector_size(32), aligned(8)));

uint64_t read_memory(const words *data, size_t bytes, int streams) {
    const size_t count = bytes / sizeof *data / streams / 2 * 2;
    words even = {0}, odd = {0};
    for (size_t i = 0; i < count; i += 2)
        for (int stream = 0; stream < streams; stream++) {
            const words *line = data + stream * count + i;
            __builtin_prefetch(line + 32);
            even ^= line[0], odd ^= line[1];
        }
    even ^= odd;
    return even[0] ^ even[1] ^ even[2] ^ even[3];
}
