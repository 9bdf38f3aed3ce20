//! In steady state, neither a core nor a native client allocates.
//!
//! Dismissing a replica may allocate, and a busy machine can cause that. So a round counts only if
//! every replica was current throughout, and every round that counts must be clean.

mod attach;
mod counting;
#[path = "../in_process.rs"]
#[allow(dead_code, reason = "the fake device's tests use the rest")]
mod in_process;
#[path = "../system/support/nvme"]
#[allow(dead_code, reason = "the system tests use the rest")]
mod nvme {
    pub(crate) mod chap;
    pub(crate) mod command;
    pub(crate) mod host;
    pub(crate) mod queue;

    use crate::WAIT_TIMEOUT;
}

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use counting::{ALLOCATIONS, CORES_SEEN, IS_WATCHED};
use in_process::{Node, at_depth_32};
use nvme::command::Command;
use nvme::host::Host;
use nvme::queue::{Queue, pdu};
use tercet_client::{Client, Encryption, Options, Request};
use tercet_control::config::Config;
use tercet_control::status::ReplicaState;

const REGION_BYTES: u64 = 64 << 20;
/// The first is for the round that warms up. Each round after that begins with a region of its own.
const REGIONS: u64 = 5;
const VOLUME_BYTES: u64 = REGIONS * REGION_BYTES;
const WAIT_TIMEOUT: Duration = Duration::from_secs(120);
/// Far more than the news of a dismissal takes to reach the status.
const NEWS_DELAY_MAX: Duration = Duration::from_secs(5);

/// In the first 4 MiB after `base`.
fn native_round(client: &mut Client, base: u64) {
    at_depth_32(client, 3000, |client, number| {
        let length = [512, 4096, 4096, 16 << 10, 4096, 4096, 128 << 10][number as usize % 7];
        let (offset, buffer) = (base + number * 12_800 % (4 << 20), client.buffer(length).unwrap());
        match number % 500 {
            0 => Request::flush(),
            1 => Request::write(offset, buffer).fua(),
            2..10 => Request::zero(offset, length as u64),
            10..250 => Request::read(offset, buffer),
            _ => Request::write(offset, buffer),
        }
    });
}

/// Overwrites what the newest snapshot still shares with the image, and reads that snapshot.
fn snapshot_round(writer: &mut Client, reader: &mut Client, base: u64) {
    native_round(writer, base);
    at_depth_32(reader, 300, |client, number| {
        let length = [512, 4096, 16 << 10, 128 << 10][number as usize % 4];
        Request::read(base + number * 12_800, client.buffer(length).unwrap())
    });
}

fn open_nbd(relay: &Node, export: &str, contexts: &[&str]) -> UnixStream {
    open_nbd_at(relay.ready.nbd[0].to_string().strip_prefix("unix:").unwrap(), export, contexts)
}

/// With contexts, it asks for structured replies.
fn open_nbd_at(socket: &str, export: &str, contexts: &[&str]) -> UnixStream {
    let number = |number: usize| (number as u32).to_be_bytes().to_vec();
    let string = |text: &&str| [&number(text.len()), text.as_bytes()].concat();
    let option =
        |kind, data: &[u8]| [b"IHAVEOPT", &*number(kind), &number(data.len()), data].concat();
    let mut stream = UnixStream::connect(socket).unwrap();
    let mut exchange = |bytes: &[u8], answer_bytes: usize| {
        stream.write_all(bytes).unwrap();
        stream.read_exact(&mut vec![0; answer_bytes]).unwrap();
    };
    exchange(b"\0\0\0\x03", 18);
    if !contexts.is_empty() {
        exchange(&option(8, &[]), 20);
        let mut selection = [string(&export), number(contexts.len())].concat();
        selection.extend(contexts.iter().flat_map(string));
        let answer_bytes: usize = contexts.iter().map(|context| 24 + context.len()).sum();
        exchange(&option(10, &selection), answer_bytes + 20);
    }
    // NBD_OPT_EXPORT_NAME.
    exchange(&option(1, export.as_bytes()), 10);
    stream
}

fn send_nbd(stream: &mut UnixStream, kind: u64, number: u64) {
    let words = [0x2560_9513_0000_0000 + kind, number, number * 4096];
    stream.write_all(words.map(u64::to_be_bytes).as_flattened()).unwrap();
    stream.write_all(&4096_u32.to_be_bytes()).unwrap();
}

fn nbd_round(stream: &mut UnixStream) {
    let mut block = [7; 4096];
    for number in 0..500_u64 {
        let is_write = number % 2 == 1;
        send_nbd(stream, is_write.into(), number);
        stream.write_all(&block[..usize::from(is_write) * 4096]).unwrap();
        let mut reply = [0; 16];
        stream.read_exact(&mut reply).unwrap();
        assert_eq!(reply[4..8], [0; 4]);
        stream.read_exact(&mut block[..usize::from(!is_write) * 4096]).unwrap();
    }
}

fn structured_nbd_round(stream: &mut UnixStream) {
    let (mut header, mut payload) = ([0; 20], [0; 8 + 4096]);
    for number in 0..150 {
        // A read, a block status and an unknown command, each with the type of its chunks.
        let (kind, chunk_type) = [(0, 1_u16), (7, 5), (99, 0x8001)][number as usize % 3];
        send_nbd(stream, kind, number);
        // Until a chunk has the flag DONE.
        header[5] = 0;
        while header[5] == 0 {
            stream.read_exact(&mut header).unwrap();
            assert_eq!(header[6..8], chunk_type.to_be_bytes());
            let length = u32::from_be_bytes(*header.last_chunk().unwrap());
            stream.read_exact(&mut payload[..length as usize]).unwrap();
        }
    }
}

fn nvme_round(queue: &mut Queue) {
    let data = [7; 32 << 10];
    for batch in 0..20 {
        let offset = batch * 12_800;
        let commands = [
            Command::write(offset, &data[..4096]),
            Command::write(offset, &data),
            Command::write(offset, &data[..512]).fua(),
            Command::read(offset, 4096),
            Command::read(offset, 128 << 10),
            Command::write(offset, &data.repeat(9)),
            Command::read(offset, 1 << 20),
            Command::write_zeroes(offset, 8192),
            Command::deallocate(&[(offset, 512), (0, 4096)]),
            Command::flush(),
            Command::read(VOLUME_BYTES as usize, 512),
        ];
        let ids = commands.map(|command| queue.submit(command));
        for _ in ids {
            let answer = queue.answer().unwrap();
            assert_eq!(answer.status != 0, Some(&answer.id) == ids.last());
        }
        queue.call(Command::write_zeroes(0, 512));
        let [compare, write] = Command::compare_and_write(0, [0, 0]);
        let locking =
            [Command::compare(0, &[0; 512]), compare, write.solicited(), Command::report(64)];
        assert_eq!(queue.statuses_of(locking), [0; 4]);
    }
}

/// When each replica became current and how often it has been dismissed, if all are current.
fn standing(relay: &Node) -> Option<Vec<(u64, u64)>> {
    let replicas = relay.status().volumes.remove(0).replicas.into_iter();
    replicas
        .map(|replica| {
            let is_current = replica.state == ReplicaState::Current;
            is_current.then_some((replica.since_unix_ms, replica.disconnections))
        })
        .collect()
}

fn within<T>(limit: Duration, mut find: impl FnMut() -> Option<T>) -> Option<T> {
    let began = Instant::now();
    loop {
        let found = find();
        if found.is_some() || began.elapsed() > limit {
            return found;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn check(parent: &str, store: &str, fabric: &str) {
    let dir = tempfile::tempdir_in(parent).unwrap();
    let encryption = if fabric == "encrypted tcp" { Encryption::Always } else { Encryption::Off };
    let base = Config { store: store.parse().unwrap(), encryption, ..Config::default() };
    let place = |name: &str| match fabric {
        "tcp" | "encrypted tcp" => "tcp:127.0.0.1:0".into(),
        _ => format!("shm:{}/{name}.sock", dir.path().display()),
    };
    let (cores_before, mut replicas) = (CORES_SEEN.load(Relaxed), Vec::new());
    let addresses = ["a", "b", "c"].map(|name| {
        if fabric == "local" {
            return format!("local:{}/{name}", dir.path().display());
        }
        replicas.push(Node::replica(&dir.path().join(name), &base, &place(name)));
        replicas.last().unwrap().ready.listeners[0].to_string()
    });
    let base = Config { nvme: vec!["tcp:127.0.0.1:0".parse().unwrap()], ..base };
    let relay = Node::relay_of_size(
        VOLUME_BYTES,
        &dir.path().join("relay"),
        &base,
        &addresses,
        &place("native"),
    );
    assert_eq!(CORES_SEEN.load(Relaxed) - cores_before, replicas.len() as u64 + 1);
    let mut client = relay.client();
    let (mut nbd, mut structured_nbd) =
        (open_nbd(&relay, "", &[]), open_nbd(&relay, "", &["base:allocation"]));
    let host = Host::at(&relay.ready.nvme[0].to_string());
    let mut nvme =
        [0, pdu::BOTH_DIGESTS].map(|digests| host.named(digests).with_digests(digests).attach());

    let what = format!("{store} over {fabric}");
    assert_none_allocates(&relay, &what, |base| {
        IS_WATCHED.set(true);
        native_round(&mut client, base);
        nbd_round(&mut nbd);
        structured_nbd_round(&mut structured_nbd);
        IS_WATCHED.set(false);
        nvme.iter_mut().for_each(|(_, queue)| nvme_round(queue));
    });

    for name in ["old", "new"] {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_tercet"));
        command.args(["snapshot", "create", name, "--dir"]).arg(dir.path().join("relay"));
        assert!(command.status().unwrap().success());
    }
    let options = Options::new([relay.ready.native[0].to_string()]).secret(in_process::SECRET);
    let mut reader = options.volume("vol0/new").connect().unwrap();
    let contexts = ["base:allocation", "qemu:dirty-bitmap:old"];
    let mut exports = ["vol0", "vol0/new"].map(|export| open_nbd(&relay, export, &contexts));
    assert_none_allocates(&relay, &format!("{what}, with snapshots,"), |base| {
        IS_WATCHED.set(true);
        snapshot_round(&mut client, &mut reader, base);
        exports.iter_mut().for_each(structured_nbd_round);
        IS_WATCHED.set(false);
    });
}

/// `round` gets the offset of its region.
fn assert_none_allocates(relay: &Node, what: &str, mut round: impl FnMut(u64)) {
    let mut count_in = |region: u64| {
        let before = ALLOCATIONS.load(Relaxed);
        round(region * REGION_BYTES);
        ALLOCATIONS.load(Relaxed) - before
    };
    let all_current = || within(WAIT_TIMEOUT, || standing(relay)).expect("a replica stays out");
    all_current();
    count_in(0);
    let began = Instant::now();
    for region in 1..REGIONS {
        loop {
            let (before, count) = (all_current(), count_in(region));
            if count == 0 {
                break;
            }
            let has_changed = || (standing(relay).as_ref() != Some(&before)).then_some(());
            assert!(
                within(NEWS_DELAY_MAX, has_changed).is_some(),
                "{what} allocated {count} times in region {region}"
            );
            assert!(began.elapsed() < WAIT_TIMEOUT, "{what} keeps dismissing replicas");
        }
    }
}

/// One test, since the count is the process's.
#[test]
fn no_operation_allocates() {
    for fabric in ["local", "shm", "tcp", "encrypted tcp"] {
        check("/dev/shm", "mmap", fabric);
    }
    check("/var/tmp", "auto", "local");
    check("/var/tmp", "threads", "local");
    attach::check();
}
