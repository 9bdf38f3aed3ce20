//! TLS records from a peer that has the keys, over a path that may change them.
//!
//! The first four bytes choose the side, the size of the reads and what the path does. Each record
//! follows as its type, its shape, the length of its content, and that content.

use std::io::ErrorKind;

use fastrand::Rng;
use tercet_fabric::fuzzing::{Record, tls_records};

const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
const DATA: u8 = 23;
const CONTENT_BYTES_MAX: usize = 1 << 14;

/// The bits of a record's shape.
const UPDATES_KEY: u8 = 1;
const IS_PADDED: u8 = 2;
const IS_LONG: u8 = 4;

fn parse(mut bytes: &[u8]) -> Vec<Record> {
    let mut records = Vec::new();
    while let Some((&[kind, shape, length], rest)) = bytes.split_first_chunk()
        && let Some((content, rest)) = rest.split_at_checked(length.into())
        && records.len() < 64
    {
        // A type of 0 would make the content's last byte the type.
        let kind = kind.max(1);
        let content = content.repeat(if shape & IS_LONG == 0 { 1 } else { 128 });
        let padding_bytes = if shape & IS_PADDED == 0 { 0 } else { shape.into() };
        records.push(Record {
            kind,
            content,
            padding_bytes,
            updates_key: shape & UPDATES_KEY != 0,
        });
        bytes = rest;
    }
    records
}

fn data_of(records: &[Record]) -> Vec<u8> {
    let data = records.iter().filter(|record| record.kind == DATA);
    data.flat_map(|record| record.content.iter().copied()).collect()
}

fn is_proper(Record { kind, content, padding_bytes, updates_key }: &Record) -> bool {
    content.len() + padding_bytes <= CONTENT_BYTES_MAX
        && matches!(
            (*kind, &content[..], updates_key),
            (DATA, _, false) | (HANDSHAKE, [24, 0, 0, 1, 0 | 1], true)
        )
}

/// All the data before the first improper record comes out, and none from a record that the path
/// has touched or from any after it.
pub fn check(bytes: &[u8]) -> usize {
    let Some((&[side, piece, fault, place], rest)) = bytes.split_first_chunk() else { return 0 };
    let (records, place) = (parse(rest), usize::from(place));
    let mut intact = records.len();
    let tamper = |sealed: &mut Vec<Vec<u8>>| {
        let Some(index) = place.checked_rem(sealed.len()) else { return };
        let (original, offset) = (sealed.clone(), usize::from(fault) % sealed[index].len());
        match fault % 10 {
            0 => sealed[index][offset] ^= 1 << (place % 8),
            1 => sealed[index][place % 5] ^= fault,
            2 => sealed.insert(index, original[index].clone()),
            3 => sealed[index..].rotate_left(1),
            4 => _ = sealed.remove(index),
            5 => sealed[index].truncate(offset),
            _ => {}
        }
        // By bytes, since what follows a cut may happen to equal what was cut off.
        let changed = sealed.concat();
        let mut rest = &changed[..];
        let is_next = |record: &&Vec<u8>| rest.split_off(..record.len()) == Some(&record[..]);
        intact = original.iter().take_while(is_next).count();
    };
    let piece_bytes = 1 + usize::from(piece) * usize::from(piece);
    let (received, end) = tls_records(&records, tamper, piece_bytes, side % 2 == 0);

    let updates = records.iter().filter(|record| record.updates_key).count();
    let proper = records[..intact].iter().take_while(|record| is_proper(record)).count();
    assert!(data_of(&records[..intact]).starts_with(&received));
    assert!(received.starts_with(&data_of(&records[..proper])) || updates > 32);
    assert!(matches!(end.kind(), ErrorKind::UnexpectedEof | ErrorKind::InvalidData));
    // These end a connection, whatever came before.
    let is_last = |record: &Record| match record.kind {
        ALERT => record.content.get(1) != Some(&90),
        DATA | HANDSHAKE => record.content.len() + record.padding_bytes > CONTENT_BYTES_MAX,
        _ => true,
    };
    let last = records.iter().position(is_last).unwrap_or(records.len());
    assert!(received.len() <= data_of(&records[..last]).len());
    proper
}

pub fn example(dice: &mut Rng) -> Vec<u8> {
    let mut bytes = vec![dice.u8(..), dice.u8(..), dice.u8(..), dice.u8(..)];
    for _ in 0..dice.u8(1..16) {
        let mut noise = vec![0; dice.usize(..132)];
        dice.fill(&mut noise);
        let padding = dice.u8(..) & !(UPDATES_KEY | IS_LONG);
        let records = match dice.u8(..24) {
            0 => vec![(ALERT, 0, vec![1, dice.choice([0, 20, 90]).unwrap()])],
            1 => vec![(HANDSHAKE, 0, vec![4, 0, 0, 3, 1]), (HANDSHAKE, 0, vec![2, 3])],
            2 => vec![(HANDSHAKE, 0, vec![24, 0]), (HANDSHAKE, UPDATES_KEY, vec![0, 1, 1])],
            3..7 => vec![(HANDSHAKE, UPDATES_KEY, vec![24, 0, 0, 1, dice.u8(..2)])],
            7..10 => vec![(DATA, IS_LONG, noise)],
            _ => vec![(DATA, 0, noise)],
        };
        for (kind, shape, content) in records {
            bytes.extend([kind, shape | padding, content.len() as u8]);
            bytes.extend(content);
        }
    }
    bytes
}
