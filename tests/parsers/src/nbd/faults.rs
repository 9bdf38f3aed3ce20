//! What a client is told when the volume fails its requests.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use tercet_frontend::nbd::{Clients, Dialect};
use tercet_frontend::{Admission, ClientId, Frontend, Traffic};
use tercet_memory::Buffer;
use tercet_protocol::{Geometry, Request, RequestError, Tag};

use super::{CHUNK_MAGIC, READ, REQUEST_MAGIC, SIMPLE_MAGIC, TRIM, number};
use crate::rig::{Rig, on_core};

const MIB: u64 = 1 << 20;
/// The one sector that does not hold zeros.
const MARKED: u64 = 9 * MIB;

fn request(kind: u64, cookie: u64, offset: u64, length: u64) -> Vec<u8> {
    let kind = (kind as u32).to_be_bytes();
    let words = [cookie, offset].map(u64::to_be_bytes);
    [&REQUEST_MAGIC, &kind, words.as_flattened(), &(length as u32).to_be_bytes()].concat()
}

/// All that the server says to `stream`, if `fail` picks the volume's errors from their data.
fn replies(
    stream: &[u8],
    is_structured: bool,
    fail: impl Fn(Option<&Buffer>) -> Option<RequestError>,
) -> Vec<u8> {
    on_core(|poller, pool| {
        let (mut client, server) = UnixStream::pair().unwrap();
        client.write_all(stream).and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
        client.set_nonblocking(true).unwrap();
        let mut rig = Rig::serving_shaped(Geometry::standard(12 * MIB), pool);
        let payload = pool.copy_of(&[9; 512]).unwrap();
        rig.relay.submit(Tag(0), Request::Write { offset: MARKED, payload, fua: false });
        while rig.relay.poll_completion().is_none() {
            assert!(rig.turn(&mut |_, _| {}));
        }
        let (mut clients, mut said) = (Clients::new(&Default::default()), Vec::new());
        let dialect = Dialect { is_structured, ..Dialect::default() };
        clients.add(ClientId(0), OwnedFd::from(server).into(), dialect, poller).unwrap();
        let (pool, traffic) = (&pool.keeping_headroom(), &Traffic::default());
        let throttle = &mut Default::default();
        while !clients.is_empty() {
            let mut worked = poller.poll();
            let admission = &mut Admission { relay: &mut rig.relay, pool, traffic, throttle };
            worked |= clients.take_requests(tercet_protocol::Instant(0), admission, &mut drop)
                | rig.turn(&mut |_, _| {});
            while let Some(mut done) = rig.relay.poll_completion() {
                if let Some(error) = fail(done.result.as_ref().unwrap().as_ref()) {
                    done.result = Err(error);
                }
                clients.complete(done, traffic);
            }
            worked |= clients.send_replies(traffic, &mut drop);
            let before = said.len();
            _ = client.read_to_end(&mut said);
            assert!(worked || said.len() > before, "the connection is stuck");
        }
        said
    })
}

fn bad_if_marked(data: Option<&Buffer>) -> Option<RequestError> {
    data.filter(|data| data.contains(&9)).map(|_| RequestError::BadBlock)
}

/// Reads that meet the marked sector at their start, in a later piece, and beyond what a simple
/// reply holds back; each followed by one of the same length that misses it.
fn reads() -> Vec<(u64, u64)> {
    let shapes = [(0, 512), (0, MIB), (MIB, 2 * MIB), (4 * MIB - 512, 4 * MIB), (8 * MIB, 9 * MIB)];
    shapes.iter().flat_map(|&(lead, length)| [(MARKED - lead, length), (0, length)]).collect()
}

fn stream_of(reads: &[(u64, u64)]) -> Vec<u8> {
    (0..).zip(reads).flat_map(|(cookie, read)| request(READ, cookie, read.0, read.1)).collect()
}

#[test]
fn a_bad_block_anywhere_in_a_read_costs_no_simple_connection() {
    let said = replies(&stream_of(&reads()), false, bad_if_marked);
    let mut rest = &said[..];
    for (cookie, (_, length)) in (0..).zip(reads()) {
        let (error, data_bytes) = if cookie % 2 == 0 { (5, 0) } else { (0, length as usize) };
        let header = [0..4, 4..8, 8..16].map(|field| number(&rest[field]));
        assert_eq!(header, [SIMPLE_MAGIC, error, cookie]);
        assert!(rest[16..][..data_bytes].iter().all(|&byte| byte == 0));
        rest = &rest[16 + data_bytes..];
    }
    assert!(rest.is_empty());
}

#[test]
fn a_bad_block_anywhere_in_a_read_ends_its_structured_reply_with_an_error() {
    let said = replies(&stream_of(&reads()), true, bad_if_marked);
    let (mut rest, mut errors) = (&said[..], Vec::new());
    while !rest.is_empty() {
        assert_eq!([0..4, 8..16].map(|at| number(&rest[at])), [CHUNK_MAGIC, errors.len() as u64]);
        if number(&rest[4..6]) == 1 {
            errors.push(if number(&rest[6..8]) == 0x8001 { number(&rest[20..24]) } else { 0 });
        }
        rest = &rest[20 + number(&rest[16..20]) as usize..];
    }
    assert_eq!(errors, [5, 0].repeat(reads().len() / 2));
}

#[test]
fn full_disks_are_no_space() {
    let said = replies(&request(TRIM, 0, 0, 512), false, |_| Some(RequestError::NoSpace));
    assert_eq!((said.len(), number(&said[4..8])), (16, 28));
}

#[test]
fn the_loss_of_the_volume_to_another_relay_is_never_a_reply() {
    for error in [RequestError::Fenced, RequestError::Superseded] {
        for is_structured in [false, true] {
            for kind in [READ, TRIM] {
                assert_eq!(replies(&request(kind, 0, 0, 512), is_structured, |_| Some(error)), []);
            }
        }
    }
}
