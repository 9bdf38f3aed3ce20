//! NBD's transmission phase, with clients that behave and clients that do not.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::fs::MetadataExt;
use std::thread;

use crate::support::cluster::{await_all_current, up};
use crate::support::nbd::{
    Client, DISCONNECT, EINVAL, ENOSPC, FLUSH, FUA, NO_HOLE, READ, Request, TRIM, WRITE,
    WRITE_ZEROES,
};
use crate::support::scratch::Scratch;
use crate::support::{MIB, assert_same_bytes, noise};

#[test]
fn a_bad_request_gets_its_error_and_changes_nothing() {
    let scratch = Scratch::in_memory();
    let (_tercet, mut client) = up(&scratch, &["--size", "64MiB"]);
    let (end, content) = (64 * MIB, noise(1, 8192));
    client.write(0, &content);
    for (request, error) in [
        (Request::new(READ, end, 512), EINVAL),
        (Request::new(WRITE, end - 512, 1024), ENOSPC),
        (Request::new(WRITE_ZEROES, end, 512), ENOSPC),
        (Request::new(TRIM, end, 512), EINVAL),
        (Request::new(WRITE, usize::MAX - 511, 1024), ENOSPC),
        (Request::new(READ, usize::MAX - 511, 1024), EINVAL),
        (Request::new(WRITE, 1, 512), EINVAL),
        (Request::new(WRITE, 0, 513), EINVAL),
        (Request::new(TRIM, 0, 100), EINVAL),
        (Request::new(READ, 0, 32 * MIB + 512), EINVAL),
        (Request::new(WRITE, 0, 32 * MIB + 512), EINVAL),
        (Request::new(99, 0, 512), EINVAL),
        (Request { flags: 0x80, ..Request::new(WRITE, 0, 512) }, EINVAL),
        (Request { flags: NO_HOLE, ..Request::new(TRIM, 0, 512) }, EINVAL),
        (Request::new(WRITE, 0, 0), 0),
        (Request { flags: FUA, ..Request::new(FLUSH, 0, 0) }, 0),
    ] {
        let payload = vec![0xee; if request.kind == WRITE { request.length as usize } else { 0 }];
        assert_eq!(client.call(Request { cookie: 9, ..request }, &payload), error, "{request:?}");
        assert_same_bytes(&client.read(0, 8192), &content, &format!("after {request:?}"));
    }
}

/// Pipelined requests that overlap, against a copy in memory.
fn random_requests_match_a_model(scratch: &Scratch, store: &str) {
    // Not a whole number of pages, chunks or regions.
    let size = 65 * MIB + 1536;
    let (mut tercet, mut client) = up(scratch, &["--size", &size.to_string(), "--store", store]);
    tercet.await_log(&format!("store {store}"));
    let (mut model, mut random) = (vec![0; size], fastrand::Rng::with_seed(7));
    for _ in 0..60 {
        let centre = random.choice([0, 64 * MIB - MIB / 2, size - MIB]).unwrap();
        for _ in 0..16 {
            let offset = centre + random.usize(..2048) * 512;
            let longest = random.choice([8, 64, 1024]).unwrap();
            let length = (random.usize(1..=longest) * 512).min(size - offset);
            let (kind, flags) =
                [(WRITE, 0), (WRITE, 0), (WRITE, FUA), (TRIM, 0), (WRITE_ZEROES, NO_HOLE)]
                    [random.usize(..5)];
            let payload = if kind == WRITE { noise(random.u64(..), length) } else { vec![] };
            model[offset..][..length].fill(0);
            model[offset..][..payload.len()].copy_from_slice(&payload);
            client.send(Request { flags, ..Request::new(kind, offset, length) }, &payload).unwrap();
        }
        (0..16).for_each(|_| assert_eq!(client.reply().unwrap(), (0, 0)));
        assert_same_bytes(&client.read(centre, MIB), &model[centre..][..MIB], "a read");
    }
    await_all_current(&scratch.path("up"));
    tercet.stop();
    for index in 0..3 {
        assert_same_bytes(
            &scratch.read(&format!("up/replica-{index}/vol0.img")),
            &model,
            "an image",
        );
    }
}

#[test]
fn the_uring_store_matches_a_model() {
    if std::fs::read_to_string("/proc/sys/kernel/io_uring_disabled").is_ok_and(|mode| mode != "0\n")
    {
        return crate::support::skip("io_uring is disabled");
    }
    random_requests_match_a_model(&Scratch::on_disk(), "uring");
}

#[test]
fn the_threads_store_matches_a_model() {
    random_requests_match_a_model(&Scratch::on_disk(), "threads");
}

#[test]
fn the_mmap_store_matches_a_model() {
    random_requests_match_a_model(&Scratch::in_memory(), "mmap");
}

#[test]
fn the_largest_requests_pass_through_a_smaller_pool() {
    let scratch = Scratch::in_memory();
    let (_tercet, mut client) = up(&scratch, &["--size", "8GiB"]);
    let (offset, content) = ((5 << 30) + 512, noise(3, 32 * MIB));
    client.write(offset, &content);
    assert_same_bytes(&client.read(offset, 32 * MIB), &content, "the read");
    assert_eq!(client.call(Request::new(TRIM, 4 << 30, (4 << 30) - 512), &[]), 0);
    assert_same_bytes(&client.read(offset, 32 * MIB), &vec![0; 32 * MIB], "the trimmed range");
    crate::support::until("the trim to free the space", || {
        let image = std::fs::metadata(scratch.path("up/replica-0/vol0.img")).unwrap();
        (image.blocks() * 512 < MIB as u64).then_some(())
    });
}

#[test]
fn a_trim_frees_what_a_zeroing_reserved() {
    let scratch = Scratch::in_memory();
    let (mut tercet, mut client) = up(&scratch, &["--size", "8MiB"]);
    for (offset, length) in [(0, 4 * MIB), (6 * MIB + 4096, 8192)] {
        let zeroing = Request { flags: NO_HOLE, ..Request::new(WRITE_ZEROES, offset, length) };
        assert_eq!(client.call(zeroing, &[]), 0);
        assert_same_bytes(&client.read(offset, length), &vec![0; length], "the zeroed range");
    }
    for offset in [0, 4 * MIB] {
        assert_eq!(client.call(Request::new(TRIM, offset, 4 * MIB), &[]), 0);
    }
    tercet.stop();
    assert_eq!(std::fs::metadata(scratch.path("up/replica-0/vol0.img")).unwrap().blocks(), 0);
}

#[test]
fn connections_share_one_volume() {
    let scratch = Scratch::in_memory();
    let (_tercet, mut reader) = up(&scratch, &["--size", "64MiB"]);
    thread::scope(|scope| {
        for index in 0..8 {
            let mut client = Client::connect(&scratch.path("up/nbd.sock"));
            scope.spawn(move || client.write(index * 8 * MIB, &noise(index as u64, 8 * MIB)));
        }
    });
    reader.flush();
    for index in 0..8 {
        let expected = noise(index as u64, 8 * MIB);
        assert_same_bytes(&reader.read(index * 8 * MIB, 8 * MIB), &expected, "another's write");
    }
}

#[test]
fn garbage_closes_that_connection_alone() {
    let scratch = Scratch::in_memory();
    let (tercet, mut bystander) = up(&scratch, &["--size", "1MiB"]);
    let mut client = Client::connect(&scratch.path("up/nbd.sock"));
    client.0.write_all(&noise(4, 100)).unwrap();
    client.assert_closed();
    tercet.await_log("magic number");
    assert_same_bytes(&bystander.read(0, MIB), &vec![0; MIB], "the volume");
}

#[test]
fn clients_that_stall_hold_up_no_one() {
    let scratch = Scratch::in_memory();
    let (_tercet, mut bystander) = up(&scratch, &["--size", "64MiB"]);
    let connect = || Client::connect(&scratch.path("up/nbd.sock"));
    // Together they ask for far more than the pool, and take or send almost none of it.
    let mut deaf: Vec<_> = (0..40).map(|_| connect()).collect();
    for client in &mut deaf {
        (0..4).for_each(|_| client.send(Request::new(READ, 32 * MIB, 32 * MIB), &[]).unwrap());
        crate::support::until("the reply to begin", || client.has_input().then_some(()));
    }
    let mut mute: Vec<_> = (0..100).map(|_| connect()).collect();
    for client in &mut mute {
        client.send(Request::new(WRITE, 32 * MIB, 32 * MIB), &[9; 100_000]).unwrap();
    }

    let content = noise(5, 32 * MIB);
    bystander.write(0, &content);
    assert_same_bytes(&bystander.read(0, 32 * MIB), &content, "the bystander's data");
    assert_eq!(deaf[0].reply().unwrap(), (0, 0));
    assert_same_bytes(&deaf[0].take(32 * MIB).unwrap(), &vec![0; 32 * MIB], "the late read");
}

#[test]
fn requests_before_a_goodbye_are_answered() {
    let scratch = Scratch::in_memory();
    let (_tercet, mut reader) = up(&scratch, &["--size", "1MiB"]);
    for (byte, says_goodbye) in [(1, true), (2, false)] {
        let mut client = Client::connect(&scratch.path("up/nbd.sock"));
        // More than a connection may have open at once.
        let write =
            |sector: usize| [Request::new(WRITE, sector * 512, 512).encode(), vec![byte; 512]];
        client.0.write_all(&(0..600).flat_map(write).collect::<Vec<_>>().concat()).unwrap();
        if says_goodbye {
            client.send(Request::new(DISCONNECT, 0, 0), &[]).unwrap();
        } else {
            client.0.shutdown(Shutdown::Write).unwrap();
        }
        (0..600).for_each(|_| assert_eq!(client.reply().unwrap(), (0, 0)));
        client.assert_closed();
        assert_same_bytes(&reader.read(0, 600 * 512), &vec![byte; 600 * 512], "the writes");
    }
}
