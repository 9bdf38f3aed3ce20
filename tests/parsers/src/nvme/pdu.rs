//! NVMe/TCP's framing, by the specification.

use crc32c::crc32c;
use tercet_frontend::nvme::tcp::Digests;

use super::command::{Command, number, put};

pub(super) const TERMINATION: u8 = 3;
pub(super) const CAPSULE: u8 = 4;
pub(super) const RESPONSE: u8 = 5;
pub(super) const HOST_DATA: u8 = 6;
pub(super) const TARGET_DATA: u8 = 7;
pub(super) const READY_TO_TRANSFER: u8 = 9;

/// `fields` is the header after its common part.
pub(super) fn frame(digests: Digests, kind: u8, fields: &[u8], data: &[u8]) -> Vec<u8> {
    frame_part(digests, kind, fields, data, !data.is_empty() && kind != CAPSULE)
}

fn frame_part(digests: Digests, kind: u8, fields: &[u8], data: &[u8], is_last: bool) -> Vec<u8> {
    let has_data = !data.is_empty();
    let has_data_digest = digests.data && has_data;
    let flags = u8::from(digests.header) | u8::from(has_data_digest) << 1 | u8::from(is_last) << 2;
    let mut bytes = [&[kind, flags, 8 + fields.len() as u8, 0, 0, 0, 0, 0], fields].concat();
    let data_offset = bytes.len() + 4 * usize::from(digests.header);
    put(&mut bytes[3..4], data_offset * usize::from(has_data));
    put(&mut bytes[4..8], data_offset + data.len() + 4 * usize::from(has_data_digest));
    let digest = |is_on: bool, bytes: &[u8]| is_on.then(|| crc32c(bytes).to_le_bytes());
    bytes.extend(digest(digests.header, &bytes).iter().flatten());
    bytes.extend(data);
    bytes.extend(digest(has_data_digest, data).iter().flatten());
    bytes
}

pub(super) fn capsule(digests: Digests, command: &Command) -> Vec<u8> {
    frame(
        digests,
        CAPSULE,
        &command.entry,
        if command.is_in_capsule() { &command.data } else { &[] },
    )
}

/// By their own lengths. The last may be cut short.
pub(super) fn split(mut stream: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = stream.get(4..8).map_or(0, number).max(8).min(stream.len());
        stream.split_off(..length).filter(|pdu| !pdu.is_empty())
    })
}

/// Whether it has all that its lengths promise.
pub(super) fn is_whole(digests: Digests, pdu: &[u8]) -> bool {
    let head_bytes = || usize::from(pdu[2]) + 4 * usize::from(digests.header);
    pdu.len() >= 8 && pdu.len() == number(&pdu[4..8]) && pdu.len() >= head_bytes()
}

/// Of a PDU that the target has followed: its data, and whether that has the right digest.
pub(super) fn data_of(digests: Digests, pdu: &[u8]) -> (&[u8], bool) {
    let (header, rest) = pdu.split_at(pdu[2].into());
    assert!(!digests.header || rest[..4] == crc32c(header).to_le_bytes());
    if rest.len() == 4 * usize::from(digests.header) {
        return (&[], true);
    }
    let (data, digest) = pdu[pdu[3].into()..]
        .split_at(pdu.len() - usize::from(pdu[3]) - 4 * usize::from(digests.data));
    (data, !digests.data || digest == crc32c(data).to_le_bytes())
}

pub(super) fn is_last(pdu: &[u8]) -> bool {
    pdu[1] & 4 != 0
}

/// A PDU of the target's must be framed in the one way that Linux can follow. Returns its data.
pub(super) fn check(digests: Digests, pdu: &[u8]) -> &[u8] {
    let digests = if pdu[0] == TERMINATION { Digests::default() } else { digests };
    let (data, _) = data_of(digests, pdu);
    assert!(
        pdu == frame_part(digests, pdu[0], &pdu[8..24], data, !data.is_empty() && is_last(pdu))
    );
    match pdu[0] {
        TARGET_DATA => assert_eq!(number(&pdu[16..20]), data.len()),
        kind => {
            assert!([TERMINATION, RESPONSE, READY_TO_TRANSFER].contains(&kind) && data.is_empty())
        }
    }
    data
}
