// Writes blocks with many requests in flight, from an event loop, and reads them back in one call.
// It overwrites the first 256 KiB of the relay's first volume.
//
//     cc blocks.c -o blocks $(pkg-config --cflags --libs tercet)
//     TERCET_SECRET_FILE=/etc/tercet/secret ./blocks tcp:node1:7500 tcp:node2:7500

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tercet.h>

enum { BLOCKS = 64, BLOCK_BYTES = 4096 };

static char written[BLOCKS][BLOCK_BYTES], found[BLOCKS][BLOCK_BYTES];

// Exits on a failure. Returns false for TERCET_AGAIN.
static bool check(tercet_status status) {
    if (status != TERCET_OK && status != TERCET_AGAIN) {
        fprintf(stderr, "blocks: %s\n", tercet_last_error());
        exit(1);
    }
    return status == TERCET_OK;
}

int main(int argc, char **argv) {
    tercet_options *options;
    check(tercet_options_new((const char *const *)argv + 1, argc - 1, &options));
    const char *secret_file = getenv("TERCET_SECRET_FILE");
    if (secret_file)
        check(tercet_options_secret_file(options, secret_file));
    tercet_client *client;
    check(tercet_open(options, &client));
    tercet_options_free(options);

    for (int block = 0; block < BLOCKS; block++) {
        snprintf(written[block], BLOCK_BYTES, "This is block %d.", block);
        check(tercet_submit_write(client, block * BLOCK_BYTES, written[block], BLOCK_BYTES, 0, NULL));
    }
    for (int left = BLOCKS; left > 0;) {
        tercet_completion completion;
        struct pollfd wake = {.events = POLLIN};
        if (check(tercet_poll(client, &completion))) {
            check(completion.status);
            left--;
        } else if (check(tercet_try_wait(client, &wake.fd))) {
            poll(&wake, 1, -1);
        }
    }
    check(tercet_flush(client));

    check(tercet_read(client, 0, found, sizeof found));
    tercet_close(client);
    if (memcmp(found, written, sizeof found) != 0) {
        fputs("blocks: another client has changed them\n", stderr);
        return 1;
    }
    printf("wrote and read %d blocks\n", BLOCKS);
    return 0;
}
