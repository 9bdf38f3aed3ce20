// What a replicated write costs at the least with plain copies: a thread on one CPU passes 4 KiB
// blocks to a thread on another, which copies each into three images and says so. There is no
// protocol and no checksum.
//
//   floor CLIENT_CPU SERVER_CPU DEPTH    prints the mean nanoseconds for each write
#define _GNU_SOURCE
#include <err.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define BLOCK_BYTES 4096
#define IMAGE_BLOCKS 65536
#define REPLICAS 3
#define QUEUE_BLOCKS 64
#define WRITES 200000

struct block { char bytes[BLOCK_BYTES]; };

static struct {
    _Alignas(BLOCK_BYTES) struct block queue[QUEUE_BLOCKS];
    _Alignas(128) atomic_int offered;
    _Alignas(128) atomic_int stored;
} channel;

// Not a constant, so that each copy is the C library's.
static volatile size_t block_bytes = BLOCK_BYTES;

static void run_on(const char *cpu) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(atoi(cpu), &cpus);
    if (sched_setaffinity(0, sizeof cpus, &cpus) != 0) err(1, "CPU %s", cpu);
}

static void *store_blocks(void *memory) {
    struct block (*images)[IMAGE_BLOCKS] = memory;
    uint32_t dice = 1;
    for (int done = 0; done < WRITES; done++) {
        while (atomic_load_explicit(&channel.offered, memory_order_acquire) == done) continue;
        dice ^= dice << 13, dice ^= dice >> 17, dice ^= dice << 5;
        for (int replica = 0; replica < REPLICAS; replica++)
            memcpy(&images[replica][dice % IMAGE_BLOCKS], &channel.queue[done % QUEUE_BLOCKS], block_bytes);
        atomic_store_explicit(&channel.stored, done + 1, memory_order_release);
    }
    return NULL;
}

int main(int count, char **arguments) {
    int depth = count == 4 ? atoi(arguments[3]) : 0;
    if (depth < 1 || depth > QUEUE_BLOCKS) errx(2, "usage: floor CLIENT_CPU SERVER_CPU DEPTH");
    size_t bytes = sizeof(struct block) * IMAGE_BLOCKS * REPLICAS;
    void *images = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (images == MAP_FAILED) err(1, "mapping the images");
    memset(images, 0xff, bytes);

    // The server inherits its CPU.
    pthread_t server;
    run_on(arguments[2]);
    if (pthread_create(&server, NULL, store_blocks, images) != 0) errx(1, "cannot start a thread");
    run_on(arguments[1]);

    static struct block data;
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int sent = 0; sent < WRITES; sent++) {
        while (sent - atomic_load_explicit(&channel.stored, memory_order_acquire) >= depth) continue;
        memcpy(&channel.queue[sent % QUEUE_BLOCKS], &data, block_bytes);
        atomic_store_explicit(&channel.offered, sent + 1, memory_order_release);
    }
    pthread_join(server, NULL);
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("%.0f\n", ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / WRITES);
}
