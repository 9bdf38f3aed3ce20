//! An NBD client's bytes: the handshake if the first is odd, and otherwise requests.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use fastrand::Rng;
use tercet_frontend::nbd::{Clients, Export, negotiate};
use tercet_frontend::{Gate, Traffic};

use crate::rig::{GEOMETRY, Rig, on_core};

const REQUEST_MAGIC: [u8; 4] = 0x2560_9513_u32.to_be_bytes();
const OPTION_REPLY_MAGIC: [u8; 8] = 0x0003_e889_0455_65a9_u64.to_be_bytes();
const WRITE: u64 = 1;
const DISCONNECT: u64 = 2;

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

pub fn check(bytes: &[u8]) -> usize {
    match bytes.split_first() {
        Some((mode, stream)) if mode % 2 == 1 => check_handshake(stream),
        Some((_, stream)) => check_requests(&stream[..stream.len().min(64 << 10)]),
        None => 0,
    }
}

/// All that the server says is whole replies, and it grants no export that takes no client.
fn check_handshake(stream: &[u8]) -> usize {
    let export = |name: &str, size_bytes| Export { name: name.into(), size_bytes };
    let exports = || vec![export("a", Ok(1 << 20)), export("b", Err("not now".into()))];
    let mut socket = tokio::io::join(stream, Vec::new());
    let outcome =
        pin!(negotiate(&mut socket, exports)).poll(&mut Context::from_waker(Waker::noop()));
    assert!(matches!(outcome, Poll::Ready(Ok(None | Some(0)) | Err(_))));
    let (mut said, mut count) = (&socket.writer()[18..], 0);
    while said.starts_with(&OPTION_REPLY_MAGIC) {
        said = &said[20 + number(&said[16..20]) as usize..];
        count += 1;
    }
    let is_granted = matches!(outcome, Poll::Ready(Ok(Some(_))));
    assert!(said.is_empty() || (is_granted && [10, 134].contains(&said.len())));
    count
}

/// By the specification: how many requests are answered, and with how much data. `None` for a stream
/// with garbage, whose connection may close at any point.
fn expected_replies(mut stream: &[u8]) -> Option<(usize, usize)> {
    let (mut count, mut data_bytes) = (0, 0);
    while let Some((header, rest)) = stream.split_at_checked(28) {
        let [flags, kind, offset, length] =
            [4..6, 6..8, 16..24, 24..28].map(|field| number(&header[field]));
        if header[..4] != REQUEST_MAGIC {
            return None;
        } else if kind == DISCONNECT {
            break;
        }
        let is_inside = offset.checked_add(length).is_some_and(|end| end <= GEOMETRY.size_bytes);
        let is_good_read = kind == 0 && flags <= 1 && is_inside && (offset | length) % 512 == 0;
        (count, data_bytes) = (count + 1, data_bytes + usize::from(is_good_read) * length as usize);
        stream = rest.get(if kind == WRITE { length as usize } else { 0 }..).unwrap_or_default();
    }
    Some((count, data_bytes))
}

fn check_requests(stream: &[u8]) -> usize {
    on_core(|poller, pool| {
        let (mut client, server) = UnixStream::pair().unwrap();
        client.write_all(stream).and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
        client.set_nonblocking(true).unwrap();
        let (mut rig, mut clients, mut said) =
            (Rig::serving(pool), Clients::new(&Default::default()), Vec::new());
        clients.add(server.into(), poller).unwrap();
        let (pool, traffic) = (&pool.keeping_reserve(), &Traffic::default());
        let stall = &mut Default::default();
        while !clients.is_empty() {
            let mut worked = poller.poll();
            worked |= clients.take_requests(
                &mut Gate { relay: &mut rig.relay, pool, traffic, stall },
                &mut |_| {},
            );
            worked |= rig.turn(&mut |_, _| {});
            std::iter::from_fn(|| rig.relay.poll_completion())
                .for_each(|done| clients.complete(done));
            worked |= clients.send_replies(&mut |_| {});
            let before = said.len();
            _ = client.read_to_end(&mut said);
            assert!(worked || said.len() > before, "the connection is stuck");
        }
        let Some((count, data_bytes)) = expected_replies(stream) else { return 0 };
        assert_eq!(said.len(), count * 16 + data_bytes);
        count
    })
}

pub fn example(dice: &mut Rng) -> Vec<u8> {
    let is_handshake = dice.u8(..3) == 0;
    let mut bytes = if is_handshake { vec![1, 0, 0, 0, dice.u8(1..4)] } else { vec![0] };
    for _ in 0..dice.usize(1..12) {
        if is_handshake {
            let (option, name) = (
                dice.choice([1u32, 2, 3, 3, 5, 6, 6, 6, 7, 8]).unwrap(),
                dice.choice(["", "a", "b", "c"]).unwrap(),
            );
            let data = match option {
                1 => name.into(),
                6 | 7 => {
                    [&(name.len() as u32).to_be_bytes(), name.as_bytes(), &[0, 1, 0, dice.u8(..4)]]
                        .concat()
                }
                _ => Vec::new(),
            };
            bytes.extend(
                [
                    &b"IHAVEOPT"[..],
                    &option.to_be_bytes(),
                    &(data.len() as u32).to_be_bytes(),
                    &data,
                ]
                .concat(),
            );
        } else {
            let kind = dice.choice([0, 0, 1, 1, 3, 4, 6, 9]).unwrap();
            let sectors = if kind == 3 {
                0
            } else if kind == WRITE {
                dice.u32(..3)
            } else {
                dice.u32(..300)
            };
            let offset = if kind == 3 { 0 } else { dice.u64(..400) * 512 };
            bytes.extend(REQUEST_MAGIC.into_iter().chain([0, dice.u8(..3), 0, kind as u8]));
            bytes.extend([dice.u64(..), offset].map(u64::to_be_bytes).as_flattened());
            bytes.extend((sectors * 512).to_be_bytes());
            bytes.resize(bytes.len() + usize::from(kind == WRITE) * sectors as usize * 512, 7);
        }
    }
    bytes
}
