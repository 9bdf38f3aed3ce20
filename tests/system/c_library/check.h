// What the C programs of these tests share. Their arguments are a secret file and relay addresses.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tercet.h>

#define MIB ((size_t)1 << 20)

#define CHECK(condition)                                                                  \
    do {                                                                                  \
        if (!(condition)) {                                                               \
            fprintf(stderr, "%s:%d: %s; last error: %s\n", __FILE__, __LINE__, #condition, \
                    tercet_last_error());                                                 \
            exit(1);                                                                      \
        }                                                                                 \
    } while (0)
#define OK(call) CHECK((call) == TERCET_OK)
#define FAILS(call, status, text) CHECK((call) == (status) && strstr(tercet_last_error(), text))

static inline tercet_options *options_from(int argc, char **argv) {
    tercet_options *options;
    OK(tercet_options_new((const char *const *)argv + 2, argc - 2, &options));
    OK(tercet_options_secret_file(options, argv[1]));
    return options;
}

// On a busy machine, valgrind may take longer over a handshake than a relay waits.
static inline tercet_status open_patiently(tercet_options *options, tercet_client **client) {
    tercet_status status = TERCET_UNREACHABLE;
    for (int attempt = 0; attempt < 20 && status == TERCET_UNREACHABLE; attempt++)
        status = tercet_open(options, client);
    return status;
}
