//! `--vhost-user`, with a front end that can stop at any point and break any rule.

use std::io::Read;
use std::os::unix::net::UnixStream;

use vhost::VhostBackend;
use vhost::vhost_user::VhostUserFrontend;

use super::front_end::{
    DISCARD, FLUSH, GET_ID, Guest, IN, INDIRECT, MEMORY_BYTES, NEXT, OUT, QUEUES, WRITABLE,
    WRITE_ZEROES, encode, header,
};
use super::{attach, spawn_attach};
use crate::support::cluster::{Cluster, Fabric};
use crate::support::process::{Process, bench};
use crate::support::{MIB, assert_same_bytes, noise, until};

const OK: u8 = 0;
const IO_ERROR: u8 = 1;
const UNSUPPORTED: u8 = 2;

fn start(flags: &[&str]) -> (Process, String, Cluster) {
    let cluster = Cluster::start(Fabric::Shm, "4MiB");
    let socket = cluster.scratch.path("disk.sock");
    (attach(&cluster, &[&["--vhost-user", &socket], flags].concat()), socket, cluster)
}

fn write(offset: usize, data: &[u8]) -> Vec<u8> {
    [&header(OUT, offset), data].concat()
}

fn zero(kind: u32, offset: usize, length: usize, flags: u32) -> Vec<u8> {
    let range = [offset as u64 / 512, u64::from(flags) << 32 | (length as u64 / 512)];
    [header(kind, 0), range.map(u64::to_le_bytes).concat()].concat()
}

#[test]
fn each_request_works_however_it_is_cut_and_a_bad_one_changes_nothing() {
    let (_process, socket, cluster) = start(&[]);
    let (mut guest, mut content) = (Guest::boot(&socket), noise(1, 4 * MIB));
    assert_eq!(guest.call(&write(0, &content), 0).0, OK);
    let sent = guest.send_in_segments(1, &write(512, &[7; 1024]), 0, 5);
    assert_eq!(guest.answer(&sent).0, OK);
    content[512..][..1024].fill(7);
    for (kind, offset, flags) in
        [(DISCARD, MIB, 0), (WRITE_ZEROES, 2 * MIB, 0), (WRITE_ZEROES, 3 * MIB, 1)]
    {
        assert_eq!(guest.call(&zero(kind, offset, 300 << 10, flags), 0).0, OK);
        content[offset..][..300 << 10].fill(0);
    }
    for (request, reply_bytes, status) in [
        (header(FLUSH, 0), 0, OK),
        (write(4 * MIB - 512, &[9; 256 << 10]), 0, IO_ERROR),
        (write(usize::MAX, &[9; 512]), 0, IO_ERROR),
        (write(0, &[9; 700]), 0, IO_ERROR),
        (write(0, &[9; 512]), 512, IO_ERROR),
        (header(IN, 4 * MIB), 512, IO_ERROR),
        (header(IN, 0)[..9].into(), 512, IO_ERROR),
        (header(99, 0), 0, UNSUPPORTED),
        (zero(DISCARD, 0, 4096, 1), 0, UNSUPPORTED),
        (zero(WRITE_ZEROES, 0, 4096, 2), 0, UNSUPPORTED),
        (zero(DISCARD, 3 * MIB, 2 * MIB, 0), 0, IO_ERROR),
    ] {
        assert_eq!(guest.call(&request, reply_bytes).0, status, "{:?}", &request[..9]);
    }
    let (id, serial) = (cluster.volume()["id"].take(), guest.call(&header(GET_ID, 0), 20));
    assert_eq!(serial, (OK, id.as_str().unwrap()[..20].into()));
    assert_same_bytes(&guest.call(&header(IN, 0), 4 * MIB).1, &content, "what the guest reads");
    assert_same_bytes(&cluster.client().read(0, 4 * MIB), &content, "the volume");
}

#[test]
fn a_restart_answers_each_open_request_once_and_announces_a_growth_that_it_missed() {
    let (mut process, socket, cluster) = start(&[]);
    let mut guest = Guest::boot(&socket);
    assert_eq!(guest.announced_bytes(), 4 * MIB);
    cluster.relay.freeze();
    let mut sent = Vec::new();
    for (index, queue) in (0..8).zip((0..QUEUES).cycle()) {
        sent.push(guest.send(queue, &write(index * 4096, &[index as u8 + 1; 4096]), 0));
        // This is answered at once, so the used ring no longer tells which requests are open.
        let overtaking = guest.send(queue, &header(GET_ID, 0), 20);
        assert_eq!(guest.answer(&overtaking).0, OK);
    }
    process.kill();
    sent.push(guest.send(0, &write(8 * 4096, &[9; 4096]), 0));
    cluster.relay.thaw();
    cluster.command("volume grow --size 6MiB").succeeds();
    process = attach(&cluster, &["--vhost-user", &socket]);
    guest.connect(&socket);
    sent.iter().for_each(|sent| assert_eq!(guest.answer(sent).0, OK));
    let content: Vec<_> = (1..=9).flat_map(|byte| [byte; 4096]).collect();
    assert_same_bytes(&cluster.client().read(0, content.len()), &content, "the volume");
    assert_eq!(guest.announced_bytes(), 6 * MIB);
    cluster.command("volume grow --size 8MiB").succeeds();
    assert_eq!(guest.announced_bytes(), 8 * MIB);
    for (queue, count) in [(0, 9), (1, 8)] {
        assert_eq!(guest.vmm.as_ref().unwrap().get_vring_base(queue).unwrap(), count);
        let mut used = guest.used(queue);
        used.sort_unstable();
        assert_eq!(used, Vec::from_iter(0..count as u16));
    }
    process.stop();
}

#[test]
fn a_queue_stops_only_once_its_requests_are_answered_and_a_busy_core_wants_no_kick() {
    let (_process, socket, cluster) = start(&["--poll=busy"]);
    let mut guest = Guest::boot(&socket);
    assert!(guest.is_polled(0));
    _ = guest.calls[0].read();
    cluster.relay.freeze();
    let [slow, quick] =
        [write(0, &[1; 512]), header(99, 0)].map(|request| guest.send(0, &request, 0));
    guest.answer(&quick);
    until("the interrupt", || guest.calls[0].read().ok());
    std::thread::scope(|scope| {
        let stop = scope.spawn(|| (guest.vmm.as_ref().unwrap().get_vring_base(0), guest.used(0)));
        cluster.relay.thaw();
        let (base, used) = stop.join().unwrap();
        assert_eq!((base.unwrap(), used.len()), (2, 2));
    });
    assert_eq!(guest.answer(&slow).0, OK);
    guest.start(0);
    assert_eq!(guest.call(&header(IN, 0), 512), (OK, vec![1; 512]));
}

#[test]
fn a_broken_queue_or_message_costs_only_its_guest_and_a_second_guest_is_refused() {
    let (mut process, socket, cluster) = start(&[]);
    let (outside, here) = (MEMORY_BYTES + 4096, MIB as u64);
    for (table, cause) in [
        (vec![(here, 16, NEXT, 0)], "a chain that loops"),
        (vec![(here, 16, NEXT, 7)], "a descriptor outside its table"),
        (vec![(here, 16, INDIRECT, 0)], "an indirect table inside another"),
        (vec![(here, 1, WRITABLE | NEXT, 1), (here, 16, 0, 0)], "a readable descriptor after"),
        (vec![(here, 16, 0, 0)], "no room for its status"),
    ] {
        let mut guest = Guest::boot(&socket);
        let address = guest.place(&encode(&table));
        guest.offer(1, (address, 16 * table.len() as u32, INDIRECT, 0));
        process.await_log(cause);
        assert_eq!(guest.call(&header(IN, 0), 512).0, OK);
    }
    let mut guest = Guest::boot(&socket);
    let (first, status) = (guest.place(&header(OUT, 0)), guest.place(&[0xff]));
    let table = [(first, 16, NEXT, 1), (outside, 512, NEXT, 2), (status, 1, WRITABLE, 0)];
    let address = guest.place(&encode(&table));
    let head = guest.offer(0, (address, 48, INDIRECT, 0));
    until("its answer", || guest.used(0).contains(&head).then_some(()));

    assert_eq!(UnixStream::connect(&socket).unwrap().read(&mut [0]).unwrap(), 0);
    process.await_log("refusing a second VMM");
    spawn_attach(&cluster, &["--vhost-user", &socket]).fails_with("is running");
    assert_eq!(guest.call(&header(IN, 0), 512), (OK, vec![0; 512]));

    let too_long = guest.region(2 * MEMORY_BYTES);
    guest.vmm.as_mut().unwrap().add_mem_region(&too_long).unwrap_err();
    process.await_log("a memory region is longer than its file");
    assert_eq!(Guest::boot(&socket).call(&header(FLUSH, 0), 0).0, OK);
    process.stop();
}

#[test]
fn the_blkio_driver_verifies_what_it_writes_and_a_read_only_disk_takes_nothing() {
    let (mut process, socket, cluster) = start(&[]);
    let flags = "--rw randrw --bs 4KiB,1MiB --depth 3 --verify --time 100ms --warmup 0s";
    let results = bench("volume", &format!("--connect vhost-user:{socket} {flags}"));
    assert!(results["runs"][1]["write"]["ops"].as_u64() > Some(0), "{results}");
    process.stop();
    let _process = attach(&cluster, &["--vhost-user", &socket, "--read-only"]);
    let before = cluster.client().read(0, 512);
    assert_eq!(Guest::boot(&socket).call(&write(0, &[1; 512]), 0).0, IO_ERROR);
    assert_eq!(cluster.client().read(0, 512), before);
}
