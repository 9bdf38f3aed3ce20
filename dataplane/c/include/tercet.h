/* libtercet reads and writes a tercet volume over RDMA, shared memory or TCP. Its manual is c.md.
 *
 * Offsets and lengths are multiples of TERCET_SECTOR_BYTES. A client may be used from any thread,
 * but from one at a time. A null pointer is refused with TERCET_INVALID, unless noted. Any other
 * pointer must be valid for its type and length, and strings end in a zero byte. */

#ifndef TERCET_H
#define TERCET_H

/* Generated from dataplane/c/src by cbindgen. Do not edit. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Offsets and lengths are multiples of this.
#define TERCET_SECTOR_BYTES 512

// The most requests that a client may have submitted and not yet collected.
#define TERCET_IN_FLIGHT_MAX 32768

// A flag: the request completes only once it would survive a power loss.
#define TERCET_FUA 1

// How a call or a request ended. A write that failed may still take effect. Later versions may add
// values, which are failures.
typedef enum tercet_status {
  // Success.
  TERCET_OK = 0,
  // No failure: nothing has completed yet, or it is too early to sleep.
  TERCET_AGAIN = 1,
  // An argument is not allowed, or another thread is using the client. Nothing was done.
  TERCET_INVALID = 2,
  // No relay can be reached that serves the volume. Trying again may help.
  TERCET_UNREACHABLE = 3,
  // Every relay refuses the client, as for a wrong secret or volume, or a revoked key.
  TERCET_REFUSED = 4,
  // The connection ended with this write unanswered, and writes are not sent again.
  TERCET_INTERRUPTED = 5,
  // The volume has no majority of replicas.
  TERCET_NO_QUORUM = 6,
  // A majority of the replicas lost power, and writes that were not flushed may be lost.
  TERCET_WRITES_LOST = 7,
  // The process or its RDMA card lacks something, such as locked memory.
  TERCET_RESOURCES = 8,
  // No replica has an undamaged copy of the range, or too few can write it.
  TERCET_BAD_BLOCK = 9,
  // The replicas' disks are full.
  TERCET_NO_SPACE = 10,
  // The volume, the snapshot or the client is read-only.
  TERCET_READ_ONLY = 11,
  // The snapshot has been deleted.
  TERCET_NO_SNAPSHOT = 12,
  // The volume is being rolled back or filled.
  TERCET_NOT_WHOLE = 13,
  // The data was damaged between the client and the relay, each time that it was sent.
  TERCET_DAMAGED = 14,
  // An NVMe host has reserved the volume.
  TERCET_RESERVED = 15,
  // A bug in the library. The client can only be closed.
  TERCET_INTERNAL = 16,
} tercet_status;

// A connection to one volume, which follows it from relay to relay.
typedef struct tercet_client tercet_client;

// Where and how to connect. One value can open any number of clients, which do not need it
// afterwards.
typedef struct tercet_options tercet_options;

// The end of a request. Each request whose submission returned TERCET_OK has exactly one.
typedef struct tercet_completion {
  // As it was submitted. The library never looks at it.
  void *user_data;
  // If this is a failure, `tercet_last_error` has its cause.
  enum tercet_status status;
} tercet_completion;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The cause of this thread's last failed call, or of the last failed completion that it took, in
// UTF-8. It is never null, and lasts until the thread's next failure or its end.
const char *tercet_last_error(void);

// Makes options with `count` relay addresses, each `rdma:HOST:PORT`, `shm:PATH` or `tcp:HOST:PORT`.
// After a failure `*options` is null.
enum tercet_status tercet_options_new(const char *const *addresses,
                                      size_t count,
                                      struct tercet_options **options);

// Frees the options. It does nothing with null.
void tercet_options_free(struct tercet_options *options);

// A volume's name, or `VOLUME/SNAPSHOT` to read a snapshot. By default, the relay's first volume.
enum tercet_status tercet_options_volume(struct tercet_options *options, const char *name);

// The content of the relay's secret file, or of a key file from `tercet access grant`.
enum tercet_status tercet_options_secret(struct tercet_options *options,
                                         const void *secret,
                                         size_t length);

// Reads a secret file or a key file, and sets its content as `tercet_options_secret` does.
enum tercet_status tercet_options_secret_file(struct tercet_options *options, const char *path);

// When the client wants a `tcp:` connection encrypted: "auto", which is the default and means off
// loopback, "always" or "off". It is also encrypted if only the relay wants that.
enum tercet_status tercet_options_encryption(struct tercet_options *options, const char *when);

// Opens the volume only for reading. Such a client does not count on a volume with one writer.
enum tercet_status tercet_options_read_only(struct tercet_options *options);

// The memory that the data of requests passes through: from 16 MiB, the default, to 4 GiB. RDMA
// locks it.
enum tercet_status tercet_options_pool_bytes(struct tercet_options *options, size_t bytes);

// Requests fail once they have waited this long for a relay that serves. By default they wait for
// ever.
enum tercet_status tercet_options_reconnect_timeout(struct tercet_options *options,
                                                    uint32_t timeout_ms);

// By default an unanswered write is sent again after a reconnection, and so may take effect twice.
// If clients share sectors, turn that off, and such a write fails with TERCET_INTERRUPTED.
enum tercet_status tercet_options_resend_writes(struct tercet_options *options, bool resends);

// How long a call that blocks polls before it sleeps. By default, 50 microseconds.
enum tercet_status tercet_options_spin(struct tercet_options *options, uint32_t spin_us);

// Whether an RDMA card may place data in any order. By default it may, where it can.
enum tercet_status tercet_options_relaxed_ordering(struct tercet_options *options, bool is_allowed);

// The IP header's traffic class byte, for RDMA and TCP.
enum tercet_status tercet_options_traffic_class(struct tercet_options *options,
                                                uint8_t traffic_class);

// Tries each address once, and blocks meanwhile. After a failure `*client` is null.
enum tercet_status tercet_open(const struct tercet_options *options, struct tercet_client **client);

// Frees the client, which no other call may be using. It does not flush. Requests in flight may or
// may not take effect, and their memory is not touched again. It does nothing with null.
void tercet_close(struct tercet_client *client);

// Gives the volume's size. A growth shows at once.
enum tercet_status tercet_size(struct tercet_client *client, uint64_t *size_bytes);

// Gives whether writes are refused: for a snapshot, by the options, or by the client's key.
enum tercet_status tercet_is_read_only(struct tercet_client *client, bool *is_read_only);

// Returns TERCET_OK if the client had a relay when it last polled, and otherwise fails with the cause.
enum tercet_status tercet_outage(struct tercet_client *client);

// Reads `length` bytes at `offset` into `data`, which needs no alignment.
enum tercet_status tercet_read(struct tercet_client *client,
                               uint64_t offset,
                               void *data,
                               size_t length);

// Writes, and returns once a majority of the replicas has the data. It is atomic only for each
// sector. `flags` is 0 or TERCET_FUA.
enum tercet_status tercet_write(struct tercet_client *client,
                                uint64_t offset,
                                const void *data,
                                size_t length,
                                uint32_t flags);

// Makes a range read as zeros, and lets the replicas free its space. `flags` is 0 or TERCET_FUA.
enum tercet_status tercet_discard(struct tercet_client *client,
                                  uint64_t offset,
                                  uint64_t length,
                                  uint32_t flags);

// Makes a range read as zeros, and has the replicas keep space for it. `flags` is 0 or TERCET_FUA.
enum tercet_status tercet_write_zeroes(struct tercet_client *client,
                                       uint64_t offset,
                                       uint64_t length,
                                       uint32_t flags);

// Makes every write that has completed, on any client, survive a power loss.
enum tercet_status tercet_flush(struct tercet_client *client);

// Queues a `tercet_read`, which leaves in the next poll. Leave `data` alone until its completion.
enum tercet_status tercet_submit_read(struct tercet_client *client,
                                      uint64_t offset,
                                      void *data,
                                      size_t length,
                                      void *user_data);

// Queues a `tercet_write`. Keep `data` unchanged until its completion.
enum tercet_status tercet_submit_write(struct tercet_client *client,
                                       uint64_t offset,
                                       const void *data,
                                       size_t length,
                                       uint32_t flags,
                                       void *user_data);

// Queues a `tercet_discard`.
enum tercet_status tercet_submit_discard(struct tercet_client *client,
                                         uint64_t offset,
                                         uint64_t length,
                                         uint32_t flags,
                                         void *user_data);

// Queues a `tercet_write_zeroes`.
enum tercet_status tercet_submit_write_zeroes(struct tercet_client *client,
                                              uint64_t offset,
                                              uint64_t length,
                                              uint32_t flags,
                                              void *user_data);

// Queues a `tercet_flush`. It does not cover the writes that are still in flight.
enum tercet_status tercet_submit_flush(struct tercet_client *client, void *user_data);

// Sends what is queued, and gives the next completion, or returns TERCET_AGAIN. It never blocks.
enum tercet_status tercet_poll(struct tercet_client *client,
                               struct tercet_completion *completion);

// Blocks until the next completion. Returns TERCET_AGAIN if nothing is in flight, or after
// `timeout_ms`, which cancels nothing. A negative timeout never ends.
enum tercet_status tercet_wait(struct tercet_client *client,
                               struct tercet_completion *completion,
                               int timeout_ms);

// For the application's own event loop. After TERCET_OK it may sleep until `*fd` is readable, as long
// as this was its last call on the client. After TERCET_AGAIN it must call `tercet_poll` until that
// has nothing more, and ask again.
//
// The descriptor is the same every time. Do not read or close it.
enum tercet_status tercet_try_wait(struct tercet_client *client,
                                   int *fd);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TERCET_H */
