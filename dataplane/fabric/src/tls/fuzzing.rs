//! A peer that has the keys and sends anything, behind a path that changes anything.

use std::io::{self, IoSliceMut, Read};

use rustls::{CipherSuite, Side};

use super::keys::{Keys, Suite, TAG_BYTES};
use super::{HEADER_BYTES, Session};

/// One record, before it is encrypted.
#[derive(Clone, Debug)]
pub struct Record {
    pub kind: u8,
    pub content: Vec<u8>,
    pub padding_bytes: usize,
    /// Whether the sender changes its key after it.
    pub updates_key: bool,
}

/// Seals the records, lets `tamper` change them, and gives them to one side in reads of
/// `piece_bytes`. Returns all that came out, and how it ended.
pub fn fuzz_records(
    records: &[Record],
    tamper: impl FnOnce(&mut Vec<Vec<u8>>),
    piece_bytes: usize,
    is_client: bool,
) -> (Vec<u8>, io::Error) {
    let suite = Suite::of(CipherSuite::TLS13_AES_128_GCM_SHA256).expect("it is supported");
    let keys = || Keys::new(suite, &[7; 32]);
    let mut sender = keys();
    let seal = |Record { kind, content, padding_bytes, updates_key }: &Record| {
        let padding = vec![0; *padding_bytes];
        let mut record = [&[0; HEADER_BYTES], &content[..], &[*kind], &padding].concat();
        let (last, length) = (record[record.len() - 1], record.len() - HEADER_BYTES - 1);
        record.extend([0; TAG_BYTES]);
        sender.seal(&mut record, last, length);
        if *updates_key {
            sender.update();
        }
        record
    };
    let mut sealed = records.iter().map(seal).collect();
    tamper(&mut sealed);
    let side = if is_client { Side::Client } else { Side::Server };
    let (stream, mut session) = (sealed.concat(), Session::new(side, keys(), keys()));
    let (mut unread, mut received) = (&stream[..], Vec::new());
    loop {
        let read = |vacant: &mut [u8]| match (&mut unread).take(piece_bytes as u64).read(vacant)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            count => Ok(count),
        };
        let mut piece = [0; 1000];
        match session.receive(&mut [IoSliceMut::new(&mut piece)], read) {
            Ok(0) => unreachable!("no read has run dry"),
            Ok(count) => received.extend(&piece[..count]),
            Err(error) => return (received, error),
        }
    }
}
