//! An NBD client's bytes in the handshake. Where TLS would start, the same stream goes on.

use std::cell::Cell;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use tercet_frontend::View;
use tercet_frontend::nbd::{
    Choice, Dialect, Export, Exports, greet, greet_requiring_tls, negotiate,
};
use tercet_protocol::{Maker, Mode, SnapshotChange, SnapshotId, Snapshots};

use super::{OLDER, number};

const REPLY_MAGIC: [u8; 8] = 0x0003_e889_0455_65a9_u64.to_be_bytes();
const GREETING_BYTES: usize = 18;
const ABORT: u64 = 2;
const STARTTLS: u64 = 5;
const ACK: u64 = 1;
const INVALID: u64 = 1 << 31 | 3;
const TLS_REQUIRED: u64 = 1 << 31 | 5;

/// `g` is read-only, `h` has one writer, and `i` admits nobody.
#[derive(Default)]
struct Volumes {
    admissions: Cell<usize>,
}

impl Exports for Volumes {
    type Reservation = ();

    fn list(&self) -> Vec<Export> {
        let create = |table: Snapshots, name: &str| {
            let change =
                SnapshotChange::Create { name: name.into(), created_ns: 0, maker: Maker::User };
            table.changed(change, 1 << 19).unwrap()
        };
        let export = |name: &str| {
            let mode = match name {
                "d" => Mode::Receiving { shown: Some(SnapshotId(2)) },
                "e" => Mode::RollingBack(OLDER),
                _ => Mode::Writable,
            };
            let snapshots = ["x", "y"].into_iter().fold(Snapshots::default(), create);
            Export {
                name: name.into(),
                is_read_only: name == "g",
                has_one_writer: name == "h",
                size_bytes: if name == "b" { Err("not now".into()) } else { Ok(1 << 20) },
                live_refusal: (name == "f").then(|| "not yet".into()),
                snapshots: Snapshots { mode, ..snapshots }.into(),
            }
        };
        ["a", "b", "d", "e", "f", "g", "h", "i"].map(export).into()
    }

    fn find(&self, name: Option<&str>) -> Option<Export> {
        self.list().into_iter().find(|export| export.name == name.unwrap_or("a"))
    }

    async fn admit(&self, choice: &Choice) -> Result<(), String> {
        if choice.volume == "i" {
            return Err("it is taken".into());
        }
        self.admissions.set(self.admissions.get() + 1);
        Ok(())
    }
}

fn finish<T>(work: impl Future<Output = T>) -> T {
    let outcome = pin!(work).poll(&mut Context::from_waker(Waker::noop()));
    let Poll::Ready(outcome) = outcome else { panic!("the handshake is stuck") };
    outcome
}

/// Takes the next reply's option, kind and data off what the server has said.
fn take_reply<'a>(said: &mut &'a [u8]) -> Option<(u64, u64, &'a [u8])> {
    let rest = said.strip_prefix(&REPLY_MAGIC)?;
    let data;
    (data, *said) = rest[12..].split_at(number(&rest[8..12]) as usize);
    Some((number(&rest[..4]), number(&rest[4..8]), data))
}

pub(super) fn check(stream: &[u8], requires_tls: bool) -> usize {
    let mut socket = tokio::io::join(stream, Vec::new());
    let greeted = match requires_tls {
        true => finish(greet_requiring_tls(&mut socket)).ok().flatten(),
        false => finish(greet(&mut socket)).ok(),
    };
    let (unread, in_the_clear) = socket.into_inner();
    let read = &stream[..stream.len() - unread.len()];
    let count =
        check_before_tls(read, &in_the_clear[GREETING_BYTES..], requires_tls && greeted.is_some());
    let Some(greeted) = greeted else { return count };
    let (mut socket, volumes) = (tokio::io::join(unread, Vec::new()), Volumes::default());
    let outcome = finish(negotiate(&mut socket, greeted, &volumes));
    let choice = outcome.ok().flatten().map(|(choice, ())| choice);
    assert_eq!(volumes.admissions.get(), usize::from(choice.is_some()));
    count + check_options(socket.writer(), choice, requires_tls)
}

/// Nothing but refusals comes before TLS, and what follows STARTTLS is left for TLS to read.
fn check_before_tls(read: &[u8], mut said: &[u8], has_started: bool) -> usize {
    let replies: Vec<_> = std::iter::from_fn(|| take_reply(&mut said)).collect();
    assert!(said.is_empty());
    for (index, &(option, kind, _)) in replies.iter().enumerate() {
        let is_last = index + 1 == replies.len();
        let expected = match option {
            STARTTLS if is_last && has_started => ACK,
            STARTTLS => INVALID,
            ABORT if is_last => ACK,
            _ => TLS_REQUIRED,
        };
        assert_eq!(kind, expected);
    }
    if has_started {
        assert!(replies.last().is_some_and(|reply| reply.0 == STARTTLS) && read[3] & 1 == 1);
        assert!(read.ends_with(b"IHAVEOPT\0\0\0\x05\0\0\0\0"));
    }
    replies.len()
}

/// All that the server says is whole replies, it grants no export that takes no client, and the
/// dialect has nothing that it did not agree to here.
fn check_options(mut said: &[u8], choice: Option<Choice>, has_tls: bool) -> usize {
    let (mut is_structured, mut selecting, mut selected, mut count) = (false, 0, 0, 0);
    let mut size_and_flags = &[][..];
    while let Some((option, kind, data)) = take_reply(&mut said) {
        is_structured |= (option, kind) == (8, ACK);
        assert_ne!(kind, TLS_REQUIRED);
        match (option, kind) {
            (STARTTLS, _) => assert_eq!(kind, if has_tls { INVALID } else { 1 << 31 | 1 }),
            (10, 4) => {
                selecting += 1;
                assert_eq!(number(&data[..4]), selecting as u64);
            }
            (10, _) => selected = std::mem::take(&mut selecting),
            (7, 3) if data[..2] == [0, 0] => size_and_flags = &data[2..],
            _ => {}
        }
        count += 1;
    }
    assert!(said.is_empty() || (choice.is_some() && [10, 134].contains(&said.len())));
    let Some(Choice { volume, dialect: Dialect { is_structured: agreed, contexts, view } }) =
        choice
    else {
        assert!(size_and_flags.is_empty());
        return count;
    };
    match view {
        View::Live => assert!(volume == "a" || volume == "h"),
        View::ReadOnly => assert_eq!(volume, "g"),
        _ => assert!(view.snapshot().is_some() && volume != "b" && volume != "i"),
    }
    assert_eq!(agreed, is_structured);
    assert!(contexts.is_empty() || contexts.len() == selected);
    let told = if said.is_empty() { size_and_flags } else { said };
    assert_eq!(number(&told[..8]), if view.snapshot().is_some() { 1 << 19 } else { 1 << 20 });
    assert_eq!(told[9] & 2 != 0, view != View::Live);
    assert!(view != View::Live || (told[8] & 1 == 0) == (volume == "h"));
    count
}
