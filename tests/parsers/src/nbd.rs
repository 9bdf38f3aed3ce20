//! An NBD client's bytes. If the first is odd they are a handshake, which needs TLS if bit 1 is set
//! too. Otherwise they are requests in the dialect that it picks.

#[cfg(test)]
mod faults;
mod handshake;

use std::io::{Read, Write};
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use fastrand::Rng;
use tercet_frontend::nbd::{Clients, Context, Dialect};
use tercet_frontend::{Admission, ClientId, Frontend, Traffic, View};
use tercet_protocol::{Geometry, Request, SnapshotId, Tag};

use crate::rig::{Rig, on_core};

const REQUEST_MAGIC: [u8; 4] = 0x2560_9513_u32.to_be_bytes();
const SIMPLE_MAGIC: u64 = 0x6744_6698;
const CHUNK_MAGIC: u64 = 0x668e_33ef;

const READ: u64 = 0;
const WRITE: u64 = 1;
const DISCONNECT: u64 = 2;
const TRIM: u64 = 4;
const WRITE_ZEROES: u64 = 6;
const BLOCK_STATUS: u64 = 7;
const FUA: u64 = 1;
const ONLY_ONE: u64 = 8;

/// Maps need chunks of the real size.
const CHUNK_BYTES: u64 = 128 << 10;
const VOLUME_BYTES: u64 = 3 * CHUNK_BYTES + 1536;
/// Holds data before the client comes. It is written between the two snapshots.
const WRITTEN: Range<u64> = CHUNK_BYTES + 512..CHUNK_BYTES + 1024;
const OLDER: SnapshotId = SnapshotId(1);
const NEWER: View = View::Snapshot { id: SnapshotId(2), size_bytes: VOLUME_BYTES };

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

pub fn check(bytes: &[u8]) -> usize {
    match bytes.split_first() {
        Some((mode, stream)) if mode % 2 == 1 => handshake::check(stream, mode & 2 != 0),
        Some((mode, stream)) => {
            let (all, count) = ([Context::Allocation, Context::ChangesSince(OLDER)], mode / 2 % 4);
            let dialect = Dialect {
                is_structured: count > 0,
                contexts: all[..usize::from(count.saturating_sub(1))].into(),
                view: if mode & 8 == 0 { View::Live } else { NEWER },
            };
            let stream = stream[..stream.len().min(64 << 10)].to_vec();
            check_requests(stream, &dialect)
        }
        None => 0,
    }
}

/// A request, and how far its reply has got.
struct Asked {
    kind: u64,
    flags: u64,
    /// Empty unless the range is one that a request may have.
    bytes: Range<u64>,
    bytes_answered: u64,
    contexts_answered: usize,
    is_done: bool,
}

impl Asked {
    fn is_good_read(&self) -> bool {
        self.kind == READ && self.flags <= FUA && !self.bytes.is_empty()
    }

    fn is_good_block_status(&self, dialect: &Dialect) -> bool {
        self.kind == BLOCK_STATUS
            && !dialect.contexts.is_empty()
            && self.flags & !(FUA | ONLY_ONE) == 0
            && !self.bytes.is_empty()
    }
}

/// By the specification, the requests that are answered. Each gets its index for a cookie. `None`
/// for a stream with garbage, whose connection may close at any point.
fn number_requests(mut stream: &mut [u8]) -> Option<Vec<Asked>> {
    let mut requests = Vec::new();
    while let Some((header, rest)) = stream.split_at_mut_checked(28) {
        let [flags, kind, offset, length] =
            [4..6, 6..8, 16..24, 24..28].map(|field| number(&header[field]));
        if header[..4] != REQUEST_MAGIC {
            return None;
        } else if kind == DISCONNECT {
            break;
        }
        header[8..16].copy_from_slice(&(requests.len() as u64).to_be_bytes());
        let is_inside = offset.checked_add(length).is_some_and(|end| end <= VOLUME_BYTES);
        let is_valid = is_inside && (offset | length) % 512 == 0;
        let bytes = if is_valid { offset..offset + length } else { 0..0 };
        requests.push(Asked {
            kind,
            flags,
            bytes,
            bytes_answered: 0,
            contexts_answered: 0,
            is_done: false,
        });
        stream =
            rest.get_mut(if kind == WRITE { length as usize } else { 0 }..).unwrap_or_default();
    }
    Some(requests)
}

fn overlap(left: &Range<u64>, right: &Range<u64>) -> bool {
    left.start < right.end && right.start < left.end
}

/// Requests in flight have no order, so an extent may show any of them, or none.
fn check_extents(context: Context, descriptors: &[u8], asked: &Asked, requests: &[Asked]) {
    let is_touched = |kinds: &[u64], bytes: &Range<u64>| {
        requests.iter().any(|other| kinds.contains(&other.kind) && overlap(&other.bytes, bytes))
    };
    let mut start = asked.bytes.start;
    for descriptor in descriptors.chunks(8) {
        let end = start + number(&descriptor[..4]);
        assert!(start < end && end <= asked.bytes.end && end.is_multiple_of(512));
        match number(&descriptor[4..]) {
            0 if context != Context::Allocation => {
                assert!(!overlap(&(start / 4096 * 4096..end.next_multiple_of(4096)), &WRITTEN));
            }
            state if context != Context::Allocation => {
                assert_eq!(state, 1);
                for block in start / 4096..end.div_ceil(4096) {
                    let bytes = block * 4096..(block + 1) * 4096;
                    assert!(
                        overlap(&bytes, &WRITTEN)
                            || is_touched(&[WRITE, TRIM, WRITE_ZEROES], &bytes)
                    );
                }
            }
            0 => {
                for chunk in start / CHUNK_BYTES..end.div_ceil(CHUNK_BYTES) {
                    let bytes = chunk * CHUNK_BYTES..(chunk + 1) * CHUNK_BYTES;
                    assert!(overlap(&bytes, &WRITTEN) || is_touched(&[WRITE], &bytes));
                }
            }
            3 if overlap(&(start..end), &WRITTEN) => {
                assert!(is_touched(&[TRIM, WRITE_ZEROES], &WRITTEN));
            }
            state => assert_eq!(state, 3),
        }
        start = end;
    }
    let is_one = asked.flags & ONLY_ONE != 0;
    assert!(if is_one { descriptors.len() == 8 } else { start == asked.bytes.end });
}

/// Each request has one whole reply, in a form that the dialect allows for it.
fn check_replies(mut said: &[u8], requests: &mut [Asked], dialect: &Dialect) {
    // No request changes a snapshot, so its bytes are known.
    let check_data = |data: &[u8], offset: u64| {
        let expected = |offset| if WRITTEN.contains(&offset) { [9; 512] } else { [0; 512] };
        let mut sectors = data.chunks(512).zip((offset..).step_by(512));
        assert!(dialect.view == View::Live || sectors.all(|(found, at)| found == expected(at)));
    };
    while !said.is_empty() {
        let index = number(&said[8..16]) as usize;
        let asked = &requests[index];
        assert!(!asked.is_done);
        let (is_read, is_map) = (asked.is_good_read(), asked.is_good_block_status(dialect));
        let read_bytes = if is_read { asked.bytes.end - asked.bytes.start } else { 0 };
        let (mut data_bytes, mut is_done, mut contexts_answered) =
            (0, true, asked.contexts_answered);
        let is_refused = dialect.view == NEWER && [WRITE, TRIM, WRITE_ZEROES].contains(&asked.kind);
        if number(&said[..4]) == SIMPLE_MAGIC {
            let is_ok = number(&said[4..8]) == 0;
            assert!(!dialect.is_structured || (is_ok && asked.kind != READ));
            assert!(if is_ok { asked.kind != BLOCK_STATUS } else { !is_read });
            assert!(!(is_ok && is_refused));
            data_bytes = read_bytes;
            check_data(&said[16..][..data_bytes as usize], asked.bytes.start);
            said = &said[16 + data_bytes as usize..];
        } else {
            assert!(number(&said[..4]) == CHUNK_MAGIC && dialect.is_structured);
            let (payload, rest) = said[20..].split_at(number(&said[16..20]) as usize);
            is_done = number(&said[4..6]) == 1;
            match number(&said[6..8]) {
                0 => assert!(is_done && payload.is_empty() && asked.kind == READ),
                1 => {
                    assert!(is_read && payload.len() > 8);
                    assert_eq!(number(&payload[..8]), asked.bytes.start + asked.bytes_answered);
                    data_bytes = payload.len() as u64 - 8;
                    check_data(&payload[8..], number(&payload[..8]));
                }
                5 => {
                    assert!(is_map && payload.len() % 8 == 4);
                    let context = dialect.contexts[contexts_answered];
                    contexts_answered += 1;
                    assert_eq!(number(&payload[..4]), contexts_answered as u64);
                    let changes = if dialect.view == View::Live { &requests[..] } else { &[] };
                    check_extents(context, &payload[4..], asked, changes);
                }
                kind => {
                    assert!(kind == 0x8001 && is_done && !is_read && !is_map);
                    assert!([1, 5, 22, 28].contains(&number(&payload[..4])) && payload.len() > 6);
                    assert_eq!(number(&payload[4..6]), payload.len() as u64 - 6);
                }
            }
            said = rest;
        }
        let asked = &mut requests[index];
        asked.bytes_answered += data_bytes;
        (asked.is_done, asked.contexts_answered) = (is_done, contexts_answered);
        let contexts = if is_map { dialect.contexts.len() } else { 0 };
        assert_eq!(is_done, (asked.bytes_answered, contexts_answered) == (read_bytes, contexts));
    }
    assert!(requests.iter().all(|asked| asked.is_done));
}

fn check_requests(mut stream: Vec<u8>, dialect: &Dialect) -> usize {
    let requests = number_requests(&mut stream);
    on_core(|poller, pool| {
        let (mut client, server) = UnixStream::pair().unwrap();
        client.write_all(&stream).and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
        client.set_nonblocking(true).unwrap();
        let mut rig = Rig::serving_shaped(Geometry::standard(VOLUME_BYTES), pool);
        let write = |rig: &mut Rig, byte| {
            let payload = pool.copy_of(&[byte; 512]).unwrap();
            rig.relay.submit(Tag(0), Request::Write { offset: WRITTEN.start, payload, fua: false });
            rig.await_completion();
        };
        let has_snapshots = dialect.view == NEWER || dialect.contexts.len() > 1;
        if has_snapshots {
            rig.take_snapshot("older");
        }
        write(&mut rig, 9);
        if has_snapshots {
            assert_eq!(rig.take_snapshot("newer"), NEWER);
            write(&mut rig, 8);
        }
        let (mut clients, mut said) = (Clients::new(&Default::default()), Vec::new());
        clients.add(ClientId(0), OwnedFd::from(server).into(), dialect.clone(), poller).unwrap();
        let (pool, traffic) = (&pool.keeping_headroom(), &Traffic::default());
        let throttle = &mut Default::default();
        while !clients.is_empty() {
            let mut worked = poller.poll();
            worked |= clients.take_requests(
                tercet_protocol::Instant(0),
                &mut Admission { relay: &mut rig.relay, pool, traffic, throttle },
                &mut |_| {},
            );
            worked |= rig.turn(&mut |_, _| {});
            std::iter::from_fn(|| rig.relay.poll_completion())
                .for_each(|done| clients.complete(done, traffic));
            worked |= clients.send_replies(traffic, &mut |_| {});
            let before = said.len();
            _ = client.read_to_end(&mut said);
            assert!(worked || said.len() > before, "the connection is stuck");
        }
        let Some(mut requests) = requests else { return 0 };
        check_replies(&said, &mut requests, dialect);
        requests.len()
    })
}

fn example_option(dice: &mut Rng) -> Vec<u8> {
    let string = |text: &str| [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat();
    let option = dice.choice([1u32, 2, 3, 5, 5, 5, 5, 6, 6, 7, 7, 8, 8, 8, 9, 10, 10, 10]).unwrap();
    let names = ["", "a", "a", "b", "c", "d", "e", "f", "g", "h", "i", "a/y", "b/x", "e/y", "a/z"];
    let name = dice.choice(names).unwrap();
    let data = match option {
        1 => name.into(),
        6 | 7 => [string(name), vec![0, 1, 0, dice.u8(..4)]].concat(),
        9 | 10 => {
            let (count, queries) = (
                dice.u8(..4),
                [
                    "base:allocation",
                    "base:",
                    "x-other:a",
                    "qemu:",
                    "qemu:dirty-bitmap:x",
                    "qemu:dirty-bitmap:y",
                ],
            );
            let mut data = [string(name), vec![0, 0, 0, count]].concat();
            data.extend((0..count).flat_map(|_| string(dice.choice(queries).unwrap())));
            data
        }
        _ => Vec::new(),
    };
    [b"IHAVEOPT", [option, data.len() as u32].map(u32::to_be_bytes).as_flattened(), &data].concat()
}

fn example_request(dice: &mut Rng) -> Vec<u8> {
    let kind = dice.choice([0, 0, 1, 1, 3, 4, 6, 7, 7, 9]).unwrap();
    let (offset, sectors) = match kind {
        3 => (0, 0),
        WRITE => (dice.u64(..800), dice.u32(..3)),
        _ => (dice.u64(..500), dice.u32(..500)),
    };
    let flags = dice.choice([0, 0, 1, if kind == BLOCK_STATUS { 8 } else { 2 }]).unwrap();
    let mut bytes = [REQUEST_MAGIC, [0, flags, 0, kind as u8]].concat();
    bytes.extend([0, offset * 512].map(u64::to_be_bytes).as_flattened());
    bytes.extend((sectors * 512).to_be_bytes());
    bytes.resize(bytes.len() + usize::from(kind == WRITE) * sectors as usize * 512, 7);
    bytes
}

pub fn example(dice: &mut Rng) -> Vec<u8> {
    let is_handshake = dice.u8(..3) == 0;
    let mode = if is_handshake { dice.choice([1, 3]).unwrap() } else { 2 * dice.u8(..8) };
    let mut bytes = if is_handshake { vec![mode, 0, 0, 0, dice.u8(1..4)] } else { vec![mode] };
    for _ in 0..dice.usize(1..12) {
        bytes.extend(if is_handshake { example_option(dice) } else { example_request(dice) });
    }
    bytes
}
