//! An NVMe host's bytes. The first says whether they are a TCP greeting, RDMA's private data, or
//! the PDUs of a queue: a new one, an admin queue or an I/O queue, which may have yet to authenticate.

#[path = "../../../system/support/nvme/chap.rs"]
pub(crate) mod chap;
#[path = "../../../system/support/nvme/command.rs"]
#[allow(dead_code, reason = "the system tests use the rest")]
pub(crate) mod command;
mod examples;
mod observer;
mod pdu;
mod target;

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use tercet_frontend::nvme::tcp::{Digests, greet};
use tercet_frontend::nvme::{DEPTH_MAX, rdma};

use crate::rig::on_core;
use command::{Command, number, property};
pub use examples::example;
use observer::Observer;
use target::Target;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    TcpGreeting,
    RdmaGreeting,
    Unconnected,
    Admin,
    Io,
}

/// What the first byte picks.
#[derive(Clone, Copy)]
struct Mode {
    kind: Kind,
    digests: Digests,
    /// Commands in flight have no order, so then nothing is predicted.
    is_pipelined: bool,
    is_discovery: bool,
    is_read_only: bool,
    /// Its Connect is asked for a key, which no input has.
    needs_key: bool,
}

impl Mode {
    fn of(byte: u8) -> Self {
        let bit = |index: u8| byte >> index & 1 == 1;
        let kind = match byte % 8 {
            0 if bit(3) => Kind::RdmaGreeting,
            0 => Kind::TcpGreeting,
            1 => Kind::Unconnected,
            2 | 3 => Kind::Admin,
            _ => Kind::Io,
        };
        let digests = Digests { header: bit(3) && bit(4), data: bit(4) };
        Self {
            kind,
            digests,
            is_pipelined: bit(5) && bit(6),
            is_discovery: byte % 8 == 3 && bit(7),
            is_read_only: byte % 8 == 4 && bit(7),
            needs_key: matches!(byte % 8, 2 | 5) && bit(7),
        }
    }
}

pub fn check(bytes: &[u8]) -> usize {
    let Some((&mode, stream)) = bytes.split_first() else { return 0 };
    let mode = Mode::of(mode);
    match mode.kind {
        Kind::TcpGreeting => check_tcp_greeting(stream),
        Kind::RdmaGreeting => check_rdma_greeting(stream),
        _ => check_queue(mode, &stream[..stream.len().min(64 << 10)]),
    }
}

/// A good one is welcomed with the digests that it asks for, and no other is.
fn check_tcp_greeting(stream: &[u8]) -> usize {
    let mut socket = tokio::io::join(stream, Vec::new());
    let outcome = pin!(greet(&mut socket)).poll(&mut Context::from_waker(Waker::noop()));
    let Poll::Ready(outcome) = outcome else { panic!("the greeting is stuck") };
    let fields = [0..1, 2..3, 4..8, 8..10, 10..11];
    let is_good =
        stream.len() >= 128 && fields.map(|field| number(&stream[field])) == [0, 128, 128, 0, 0];
    assert_eq!(outcome.is_ok(), is_good);
    let said = socket.writer();
    let Ok(Digests { header, data }) = outcome else {
        assert!(
            said.is_empty() || (said[0], number(&said[4..8])) == (pdu::TERMINATION, said.len())
        );
        return 0;
    };
    assert_eq!(u8::from(header) | u8::from(data) << 1, stream[11] & 3);
    assert_eq!(said[..12], [1, 0, 128, 0, 128, 0, 0, 0, 0, 0, 0, stream[11] & 3]);
    assert_eq!((said.len(), socket.reader().len()), (128, stream.len() - 128));
    1
}

/// What is accepted is a queue that a core can hold, of the size that the host will use.
fn check_rdma_greeting(data: &[u8]) -> usize {
    let asked = data.get(..32).filter(|data| data[..2] == [0, 0]);
    let asked = asked.map(|data| (number(&data[2..4]), number(&data[6..8]) + 1));
    let asked = asked.filter(|(_, depth)| (2..=DEPTH_MAX).contains(depth));
    match rdma::Greeting::parse(data) {
        Ok(greeting) => {
            assert_eq!(asked, Some((greeting.queue_number.into(), greeting.depth)));
            assert_eq!(usize::from(greeting.controller), number(&data[8..10]));
            assert_eq!(number(&greeting.reply()[..4]), greeting.depth << 16);
        }
        Err(refusal) => assert!(asked.is_none() && matches!(refusal.reply(), [0, 0, 1..=8, 0])),
    }
    asked.is_some().into()
}

/// Returns how many commands succeeded.
fn check_queue(mode: Mode, stream: &[u8]) -> usize {
    let setup = match mode.kind {
        Kind::Io => vec![examples::connect(1)],
        Kind::Admin if mode.needs_key => vec![examples::connect(0)],
        Kind::Admin => {
            vec![
                examples::connect(0),
                Command::set_property(property::CONFIGURATION, property::ENABLED),
            ]
        }
        _ => Vec::new(),
    };
    on_core(|poller, pool| {
        let (mut target, mut observer) = (Target::new(mode, poller, pool), Observer::new(mode));
        for command in &setup {
            let capsule = pdu::capsule(mode.digests, command);
            observer.note(&capsule, &target.exchange(&capsule));
        }
        assert_eq!(observer.successes, setup.len());
        if mode.is_pipelined {
            let said = target.exchange(stream);
            return pdu::split(&said).inspect(|pdu| _ = pdu::check(mode.digests, pdu)).count();
        }
        for sent in pdu::split(stream) {
            // In two parts, so that it must wait anywhere in a PDU.
            let (first, second) = sent.split_at(crc32c::crc32c(sent) as usize % sent.len());
            let said = [target.exchange(first), target.exchange(second)].concat();
            if target.is_closed() || !pdu::is_whole(mode.digests, sent) {
                assert!(pdu::split(&said).all(|pdu| pdu[0] == pdu::TERMINATION));
                break;
            }
            observer.note(sent, &said);
            if observer.is_lost {
                break;
            }
            observer.note_events(&target.change_subject());
        }
        let expected = target.live_image.take().unwrap_or(observer.image);
        assert!(target.image() == expected, "the volume is not what was answered");
        observer.successes
    })
}
