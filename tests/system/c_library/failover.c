// Writes and reads through a growth, a failover and an outage. At each `await` the test does what is
// asked, and then sends SIGUSR1. The volume's last content goes to the file `expected`.

#include <poll.h>
#include <pthread.h>
#include <signal.h>

#include "check.h"

// More than the pool holds, so that requests also wait inside the library.
#define SIZE (8 * MIB)
#define WRITES 64
#define WRITE_BYTES (SIZE / WRITES)

static tercet_client *client;
static unsigned char *model;

// The library's threads already run when this first blocks the signal. If one of them did not block
// it too, the signal would end the process.
static void await(const char *request) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGUSR1);
    CHECK(pthread_sigmask(SIG_BLOCK, &signals, NULL) == 0);
    fprintf(stderr, "%s\n", request);
    int taken;
    CHECK(sigwait(&signals, &taken) == 0);
}

static void change_model(size_t offset, size_t length) {
    static uint64_t count;
    for (size_t word = offset; word < offset + length; word += 8) {
        uint64_t value = ++count * 0x9e3779b97f4a7c15;
        memcpy(model + word, &value, 8);
    }
}

// valgrind reports any byte that the read has not filled.
static void compare_with_model(void) {
    unsigned char *found = malloc(SIZE + 1);
    OK(tercet_read(client, 0, found + 1, SIZE));
    CHECK(memcmp(found + 1, model, SIZE) == 0);
    free(found);
}

// Sleeps only on the descriptor, which must never change.
static tercet_completion next_completion(void) {
    static int first_fd = -1;
    tercet_completion completion;
    while (tercet_poll(client, &completion) == TERCET_AGAIN) {
        struct pollfd wake = {.events = POLLIN};
        if (tercet_try_wait(client, &wake.fd) == TERCET_AGAIN)
            continue;
        first_fd = first_fd < 0 ? wake.fd : first_fd;
        CHECK(wake.fd == first_fd && poll(&wake, 1, -1) == 1);
    }
    return completion;
}

static void write_through_a_failover(void) {
    await("freeze the relay");
    change_model(0, SIZE);
    bool is_done[WRITES] = {0};
    for (size_t index = 0; index < WRITES; index++) {
        size_t offset = index * WRITE_BYTES;
        uint32_t flags = index % 2 ? TERCET_FUA : 0;
        OK(tercet_submit_write(client, offset, model + offset, WRITE_BYTES, flags, is_done + index));
    }
    tercet_completion completion;
    CHECK(tercet_poll(client, &completion) == TERCET_AGAIN);
    await("kill the relay");
    for (size_t count = 0; count < WRITES; count++) {
        completion = next_completion();
        OK(completion.status);
        CHECK(!*(bool *)completion.user_data);
        *(bool *)completion.user_data = true;
    }
    OK(tercet_flush(client));
    OK(tercet_outage(client));
    compare_with_model();
}

// A call that blocks passes submitted requests, and leaves their completions alone.
static void mix_all_commands(void) {
    unsigned char *found = malloc(MIB);
    OK(tercet_submit_read(client, 7 * MIB, found, MIB, NULL));
    OK(tercet_submit_discard(client, 512, 4096, 0, NULL));
    OK(tercet_submit_write_zeroes(client, MIB, 512, TERCET_FUA, NULL));
    OK(tercet_submit_flush(client, NULL));
    OK(tercet_discard(client, 2 * MIB, MIB, TERCET_FUA));
    OK(tercet_write_zeroes(client, 4 * MIB, MIB, 0));
    change_model(5 * MIB + 512, 129 * 1024);
    OK(tercet_write(client, 5 * MIB + 512, model + 5 * MIB + 512, 129 * 1024, TERCET_FUA));
    tercet_completion completion;
    for (int count = 0; count < 4; count++) {
        OK(tercet_wait(client, &completion, -1));
        OK(completion.status);
    }
    CHECK(tercet_wait(client, &completion, -1) == TERCET_AGAIN);
    CHECK(memcmp(found, model + 7 * MIB, MIB) == 0);
    free(found);
    memset(model + 512, 0, 4096);
    memset(model + MIB, 0, 512);
    memset(model + 2 * MIB, 0, MIB);
    memset(model + 4 * MIB, 0, MIB);
    compare_with_model();
}

static void *flush_until_admitted(void *unused) {
    while (tercet_flush(client) == TERCET_INVALID)
        sched_yield();
    return unused;
}

// Without a relay, `client` waits for ever, and `impatient` does not.
static void outlast_every_relay(tercet_client *impatient) {
    await("kill the last relay");
    OK(tercet_submit_write(impatient, 0, model, SIZE, 0, NULL));
    FAILS(tercet_write(impatient, 0, model, SIZE, 0), TERCET_UNREACHABLE, "no relay serves");
    tercet_completion completion;
    OK(tercet_wait(impatient, &completion, -1));
    CHECK(completion.status == TERCET_UNREACHABLE);
    FAILS(tercet_outage(impatient), TERCET_UNREACHABLE, "no relay serves");
    OK(tercet_submit_read(impatient, 0, model, SIZE, NULL));
    tercet_close(impatient);

    OK(tercet_submit_flush(client, NULL));
    CHECK(tercet_wait(client, &completion, 10) == TERCET_AGAIN);
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, flush_until_admitted, NULL) == 0);
    uint64_t size;
    while (tercet_size(client, &size) == TERCET_OK)
        sched_yield();
    FAILS(tercet_size(client, &size), TERCET_INVALID, "another call is using the client");
    await("start a relay");
    CHECK(pthread_join(thread, NULL) == 0);
    OK(next_completion().status);
}

int main(int argc, char **argv) {
    tercet_options *options = options_from(argc, argv);
    OK(open_patiently(options, &client));
    tercet_client *impatient;
    OK(tercet_options_reconnect_timeout(options, 100));
    OK(open_patiently(options, &impatient));
    tercet_options_free(options);

    uint64_t size;
    OK(tercet_size(client, &size));
    CHECK(size == SIZE / 2);
    await("grow the volume");
    OK(tercet_size(client, &size));
    CHECK(size == SIZE);
    OK(tercet_size(impatient, &size));
    CHECK(size == SIZE);

    model = malloc(SIZE);
    change_model(0, SIZE);
    OK(tercet_write(client, 0, model, SIZE, 0));
    write_through_a_failover();
    mix_all_commands();
    outlast_every_relay(impatient);
    tercet_close(client);

    FILE *file = fopen("expected", "w");
    CHECK(file && fwrite(model, SIZE, 1, file) == 1 && fclose(file) == 0);
    free(model);
    return 0;
}
