/* Prints the chosen implementation, then, for each "start length seed" line on stdin,
   the CRC of that part of the file argv[1] by the chosen version, while copying, and by the table.
   Exits with 3 if a copy is wrong, or touches the bytes around it. */
#include <stdint.h>
#include <stdio.h>

#include "base/crc32c.h"

static uint8_t data[1 << 17], copy[sizeof data + 256], untouched[64];

int main(int argc, char **argv) {
    FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
    if (!file) return 2;
    size_t size = fread(data, 1, sizeof data, file), start, length;
    unsigned seed;
    tfd_crc32c_init();
    puts(tfd_crc32c_name);
    while (scanf("%zu %zu %u", &start, &length, &seed) == 3) {
        if (start + length > size) return 2;
        uint8_t *out = copy + 64 + seed % 64;
        memset(out - 64, 0, length + 128);
        printf("%u %u %u\n", (unsigned)tfd_crc32c(seed, data + start, length),
               (unsigned)tfd_crc32c_copy(seed, out, data + start, length),
               (unsigned)tfd_crc32c_table(seed, data + start, length));
        if (memcmp(out, data + start, length) || memcmp(out - 64, untouched, 64) || memcmp(out + length, untouched, 64))
            return 3;
    }
    return 0;
}
