// Every function refuses what is not allowed, says why, and leaves the client usable.

#include "check.h"

#define INVALID(call, text) FAILS(call, TERCET_INVALID, text)
#define IS_NULL(call, name) INVALID(call, "`" name "` is null")

static char data[1024];

static void options_are_checked(tercet_options *options) {
    tercet_options *bad = options;
    tercet_client *client = (tercet_client *)data;
    const char *addresses[] = {"udp:x", NULL, "\xff", "shm:absent.sock"};
    IS_NULL(tercet_options_new(addresses, 1, NULL), "options");
    IS_NULL(tercet_options_new(NULL, 1, &bad), "addresses");
    CHECK(bad == NULL);
    IS_NULL(tercet_options_new(addresses, 2, &bad), "addresses[i]");
    INVALID(tercet_options_new(addresses + 2, 1, &bad), "not UTF-8");
    INVALID(tercet_options_new(addresses, SIZE_MAX, &bad), "cannot be");
    for (size_t count = 0; count < 2; count++) {
        OK(tercet_options_new(addresses, count, &bad));
        INVALID(tercet_open(bad, &client), count ? "udp:x" : "no relay address");
        CHECK(client == NULL);
        tercet_options_free(bad);
    }
    OK(tercet_options_new(addresses + 3, 1, &bad));
    FAILS(tercet_open(bad, &client), TERCET_UNREACHABLE, "shm:absent.sock");
    OK(tercet_options_pool_bytes(bad, 1));
    INVALID(tercet_open(bad, &client), "16 MiB");
    tercet_options_free(bad);

    IS_NULL(tercet_options_volume(NULL, "a"), "options");
    IS_NULL(tercet_options_volume(options, NULL), "name");
    IS_NULL(tercet_options_secret(options, NULL, 1), "secret");
    IS_NULL(tercet_options_secret_file(options, NULL), "path");
    INVALID(tercet_options_secret_file(options, "absent"), "reading absent: No such file");
    INVALID(tercet_options_secret_file(options, "/dev/zero"), "at most 64 KiB");
    IS_NULL(tercet_options_encryption(options, NULL), "when");
    INVALID(tercet_options_encryption(options, "on"), "`auto`, `always` or `off`");
    IS_NULL(tercet_options_read_only(NULL), "options");
    IS_NULL(tercet_options_pool_bytes(NULL, 0), "options");
    IS_NULL(tercet_options_reconnect_timeout(NULL, 0), "options");
    IS_NULL(tercet_options_resend_writes(NULL, false), "options");
    IS_NULL(tercet_options_spin(NULL, 0), "options");
    IS_NULL(tercet_options_relaxed_ordering(NULL, false), "options");
    IS_NULL(tercet_options_traffic_class(NULL, 0), "options");
    IS_NULL(tercet_open(NULL, &client), "options");
    IS_NULL(tercet_open(options, NULL), "client");
    tercet_options_free(NULL);
    tercet_close(NULL);
}

// Each way to give a range. The reads and writes must fail before they touch `data`.
static void range_fails(tercet_client *client, uint64_t offset, size_t length, const char *text) {
    INVALID(tercet_read(client, offset, data, length), text);
    INVALID(tercet_write(client, offset, data, length, 0), text);
    INVALID(tercet_discard(client, offset, length, 0), text);
    INVALID(tercet_write_zeroes(client, offset, length, 0), text);
    INVALID(tercet_submit_read(client, offset, data, length, NULL), text);
    INVALID(tercet_submit_write(client, offset, data, length, 0, NULL), text);
    INVALID(tercet_submit_discard(client, offset, length, 0, NULL), text);
    INVALID(tercet_submit_write_zeroes(client, offset, length, 0, NULL), text);
}

static void requests_are_checked(tercet_client *client) {
    uint64_t size;
    bool is_read_only;
    tercet_completion completion;
    int fd;
    range_fails(NULL, 0, 512, "`client` is null");
    IS_NULL(tercet_flush(NULL), "client");
    IS_NULL(tercet_submit_flush(NULL, NULL), "client");
    IS_NULL(tercet_size(NULL, &size), "client");
    IS_NULL(tercet_is_read_only(NULL, &is_read_only), "client");
    IS_NULL(tercet_outage(NULL), "client");
    IS_NULL(tercet_poll(NULL, &completion), "client");
    IS_NULL(tercet_wait(NULL, &completion, 0), "client");
    IS_NULL(tercet_try_wait(NULL, &fd), "client");
    IS_NULL(tercet_size(client, NULL), "size_bytes");
    IS_NULL(tercet_is_read_only(client, NULL), "is_read_only");
    IS_NULL(tercet_poll(client, NULL), "completion");
    IS_NULL(tercet_wait(client, NULL, 0), "completion");
    IS_NULL(tercet_try_wait(client, NULL), "fd");
    IS_NULL(tercet_read(client, 0, NULL, 512), "data");
    IS_NULL(tercet_write(client, 0, NULL, 512, 0), "data");
    IS_NULL(tercet_submit_read(client, 0, NULL, 512, NULL), "data");
    IS_NULL(tercet_submit_write(client, 0, NULL, 512, 0, NULL), "data");
    INVALID(tercet_read(client, 0, data, SIZE_MAX - 511), "cannot be");
    INVALID(tercet_write(client, 0, data, 512, 3), "unknown flags 0x2");
    INVALID(tercet_submit_discard(client, 0, 512, 4, NULL), "unknown flags 0x4");

    OK(tercet_size(client, &size));
    range_fails(client, 1, 512, "whole sectors");
    range_fails(client, 0, 513, "whole sectors");
    range_fails(client, size - 512, 1024, "past the end");
    range_fails(client, 0, size + 512, "past the end");
    range_fails(client, UINT64_MAX - 511, 1024, "past the end");
    CHECK(tercet_wait(client, &completion, -1) == TERCET_AGAIN);

    // Empty requests complete too, and count until they are collected.
    for (size_t index = 0; index < TERCET_IN_FLIGHT_MAX; index++)
        OK(tercet_submit_read(client, size, NULL, 0, (void *)index));
    INVALID(tercet_submit_flush(client, NULL), "32768 requests are in flight");
    CHECK(tercet_try_wait(client, &fd) == TERCET_AGAIN);
    OK(tercet_write(client, size - 512, data, 512, 0));
    for (size_t index = 0; index < TERCET_IN_FLIGHT_MAX; index++) {
        OK(tercet_poll(client, &completion));
        CHECK(completion.status == TERCET_OK && completion.user_data == (void *)index);
    }
    CHECK(tercet_poll(client, &completion) == TERCET_AGAIN);
}

static void refusals_have_their_own_status(tercet_options *options) {
    tercet_client *client;
    tercet_completion completion;
    bool is_read_only;
    OK(tercet_options_read_only(options));
    OK(open_patiently(options, &client));
    OK(tercet_is_read_only(client, &is_read_only));
    CHECK(is_read_only);
    OK(tercet_submit_write(client, 0, data, 512, 0, data));
    OK(tercet_wait(client, &completion, -1));
    FAILS(completion.status, TERCET_READ_ONLY, "read-only");
    CHECK(completion.user_data == data);
    FAILS(tercet_discard(client, 0, 512, 0), TERCET_READ_ONLY, "read-only");
    tercet_close(client);

    OK(tercet_options_volume(options, "absent"));
    FAILS(open_patiently(options, &client), TERCET_REFUSED, "absent");
    OK(tercet_options_secret(options, "a wrong secret, long enough", 27));
    FAILS(open_patiently(options, &client), TERCET_REFUSED, "secret");
}

int main(int argc, char **argv) {
    tercet_options *options = options_from(argc, argv);
    options_are_checked(options);
    tercet_client *client;
    OK(open_patiently(options, &client));
    requests_are_checked(client);
    tercet_close(client);
    refusals_have_their_own_status(options);
    tercet_options_free(options);
    return 0;
}
