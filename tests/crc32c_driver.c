/* Prints the chosen implementation, then, for each "start length seed" line on stdin,
   the CRC of that part of the file argv[1] by the chosen version and by the table. */
#include <stdint.h>
#include <stdio.h>

#include "crc32c.h"

static uint8_t data[1 << 17];

int main(int argc, char **argv) {
    FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
    if (!file) return 2;
    size_t size = fread(data, 1, sizeof data, file), start, length;
    unsigned seed;
    tfd_crc32c_init();
    puts(tfd_crc32c_name);
    while (scanf("%zu %zu %u", &start, &length, &seed) == 3) {
        if (start + length > size) return 2;
        printf("%u %u\n", (unsigned)tfd_crc32c(seed, data + start, length),
               (unsigned)tfd_crc32c_table(seed, data + start, length));
    }
    return 0;
}
