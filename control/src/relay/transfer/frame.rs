//! The messages between two clusters, and their bytes.
//!
//! ```text
//! frame    stored length: u32, plain length: u32, CRC32C of the plain bytes: u32, stored bytes
//! plain    nothing, as a heartbeat; or 0 and a message as JSON; or 1, reached: u64 and pieces
//! piece    offset: u64, length: u32, and then 0 for zeros, or 1 and the data
//! ```
//! Numbers are little-endian. The stored bytes are an LZ4 block if they are fewer than the plain ones.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tercet_checksum::checksum;
use tercet_protocol::{CHUNK_BYTES, REGION_BYTES, SECTOR_BYTES, VolumeId};

use super::difference::{Batch, Piece};
use crate::catalog::Moment;
use crate::config::{Span, VolumeName};
use crate::support::refusal::Refusal;

pub(super) const VERSION: u32 = 1;
pub(super) const HEADER_BYTES: usize = 12;
const PLAIN_BYTES_MAX: usize = 1 << 20;
const JSON_BYTES_MAX: usize = 16 << 10;
/// Each side names no more than this many of its newest snapshots.
pub(super) const MOMENTS_MAX: usize = 16;

const JSON: u8 = 0;
const BATCH: u8 = 1;

/// The request in the handshake.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub mirror: u32,
}

/// A connection carries `Pair` and `Paired`; or `Open`, `Holds`, `Begin`, `From`, the batches and
/// `Stored`. `Refused` may take the place of any answer.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Message {
    Pair(Pairing),
    Paired {
        target: VolumeId,
    },
    Open {
        source: VolumeId,
        target: VolumeId,
    },
    Holds(Holdings),
    Begin {
        base: Option<Moment>,
        snapshot: Moment,
        size_bytes: u64,
        /// A volume may become restricted long after its mirror was added.
        is_restricted: bool,
    },
    From {
        offset: u64,
    },
    #[serde(skip)]
    Batch(Batch),
    Stored,
    Refused(Refusal),
}

/// Asks the far cluster to make a volume the target of a mirror.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Pairing {
    pub source: VolumeId,
    pub source_name: VolumeName,
    pub target_name: VolumeName,
    pub size_bytes: u64,
    pub max_lag: Span,
    pub snapshots: Vec<Moment>,
    /// The source has this mirror already.
    pub is_repeat: bool,
    pub overwrite: bool,
    /// The source is shut to clients that it does not name, so a new target must not be open.
    pub is_restricted: bool,
}

/// What the target has.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Holdings {
    pub size_bytes: u64,
    pub snapshots: Vec<Moment>,
    /// The snapshot of which it has a part.
    pub partial: Option<Moment>,
    pub may_send_all: bool,
}

pub(super) struct Header {
    pub stored_bytes: usize,
    pub plain_bytes: usize,
    sum: u32,
}

impl Header {
    pub(super) fn parse(bytes: [u8; HEADER_BYTES]) -> Result<Self> {
        let word = |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
        let (stored_bytes, plain_bytes) = (word(0) as usize, word(1) as usize);
        ensure!(
            stored_bytes <= plain_bytes && plain_bytes <= PLAIN_BYTES_MAX,
            "the peer has sent a frame of an impossible length"
        );
        Ok(Self { stored_bytes, plain_bytes, sum: word(2) })
    }
}

pub(super) fn heartbeat() -> Vec<u8> {
    pack(Vec::new())
}

pub(super) fn encode(message: &Message) -> Vec<u8> {
    let Message::Batch(Batch { pieces, reached }) = message else {
        let json = serde_json::to_vec(message).expect("a message is plain data");
        return pack([&[JSON], &json[..]].concat());
    };
    let mut plain = [&[BATCH][..], &reached.to_le_bytes()].concat();
    for piece in pieces {
        let range = piece.range();
        plain.extend_from_slice(&range.start.to_le_bytes());
        plain.extend_from_slice(&((range.end - range.start) as u32).to_le_bytes());
        plain.push(matches!(piece, Piece::Data { .. }).into());
        if let Piece::Data { bytes, .. } = piece {
            plain.extend_from_slice(bytes);
        }
    }
    pack(plain)
}

fn pack(plain: Vec<u8>) -> Vec<u8> {
    let compressed = lz4_flex::block::compress(&plain);
    let stored = if compressed.len() < plain.len() { &compressed } else { &plain };
    let header = [stored.len() as u32, plain.len() as u32, checksum(&plain)];
    [header.map(u32::to_le_bytes).as_flattened(), stored].concat()
}

/// `None` for a heartbeat.
pub(super) fn decode(header: &Header, stored: Vec<u8>) -> Result<Option<Message>> {
    const DAMAGED: &str = "a frame was damaged on its way";
    let mut plain = stored;
    if header.stored_bytes < header.plain_bytes {
        plain = lz4_flex::block::decompress(&plain, header.plain_bytes).context(DAMAGED)?;
    }
    ensure!(plain.len() == header.plain_bytes && checksum(&plain) == header.sum, DAMAGED);
    match plain.split_first() {
        None => Ok(None),
        Some((&JSON, json)) if json.len() <= JSON_BYTES_MAX => {
            serde_json::from_slice(json).context("the peer has sent a malformed message")
        }
        Some((&BATCH, bytes)) => {
            let batch = decode_batch(bytes).context("the peer has sent a malformed batch")?;
            Ok(Some(Message::Batch(batch)))
        }
        Some(_) => bail!("the peer has sent a malformed message"),
    }
}

fn decode_batch(bytes: &[u8]) -> Option<Batch> {
    let (&reached, mut rest) = bytes.split_first_chunk()?;
    let mut pieces = Vec::new();
    while !rest.is_empty() {
        let (&offset, after) = rest.split_first_chunk()?;
        let (&length, after) = after.split_first_chunk()?;
        let (offset, length) = (u64::from_le_bytes(offset), u32::from_le_bytes(length));
        let piece;
        (piece, rest) = match after.split_first()? {
            (0, after) if length <= REGION_BYTES => (Piece::Zeros { offset, length }, after),
            (1, after) if length <= CHUNK_BYTES => {
                let (bytes, after) = after.split_at_checked(length as usize)?;
                (Piece::Data { offset, bytes: bytes.into() }, after)
            }
            _ => return None,
        };
        let is_whole_sectors = (offset | u64::from(length)).is_multiple_of(SECTOR_BYTES.into());
        pieces.push((length > 0 && is_whole_sectors).then_some(piece)?);
    }
    let reached = u64::from_le_bytes(reached);
    reached.is_multiple_of(SECTOR_BYTES.into()).then_some(Batch { pieces, reached })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batch(bytes: Vec<u8>) -> Batch {
        let zeros = Piece::Zeros { offset: 1 << 20, length: 8192 };
        Batch { pieces: vec![Piece::Data { offset: 4096, bytes }, zeros], reached: 2 << 20 }
    }

    fn read(frame: &[u8]) -> Result<Option<Message>> {
        let (&header, rest) = frame.split_first_chunk().context("short")?;
        let header = Header::parse(header)?;
        decode(&header, rest.get(..header.stored_bytes).context("short")?.into())
    }

    fn samples() -> [Vec<u8>; 2] {
        let mut dice = fastrand::Rng::with_seed(1);
        [(0..1024).map(|_| dice.u8(..)).collect(), b"some text, again".repeat(64)]
    }

    #[test]
    fn a_frame_with_a_wrong_bit_never_gives_other_pieces() {
        for bytes in samples() {
            let frame = encode(&Message::Batch(batch(bytes.clone())));
            let is_same = |frame: &[u8]| match read(frame) {
                Ok(Some(Message::Batch(found))) => Some(found == batch(bytes.clone())),
                Ok(_) => Some(false),
                Err(_) => None,
            };
            assert_eq!(is_same(&frame), Some(true));
            for bit in 0..frame.len() * 8 {
                let mut damaged = frame.clone();
                damaged[bit / 8] ^= 1 << (bit % 8);
                assert_ne!(is_same(&damaged), Some(false), "bit {bit}");
            }
        }
    }

    #[test]
    fn any_batch_with_a_right_checksum_is_refused_or_within_the_limits() {
        let (mut dice, mut taken) = (fastrand::Rng::with_seed(2), 0);
        for _ in 0..20_000 {
            let mut plain = [&[BATCH][..], &[0; 8], &[0; 8], &[0, 2, 0, 0, 1], &[7; 512]].concat();
            (0..dice.usize(..3)).for_each(|_| plain[dice.usize(..22)] = dice.u8(..));
            plain.truncate(if dice.bool() { dice.usize(..plain.len()) } else { plain.len() });
            let Ok(Some(Message::Batch(batch))) = read(&pack(plain)) else { continue };
            taken += 1;
            for range in batch.pieces.iter().map(Piece::range) {
                assert!(range.start % 512 == 0 && range.end - range.start <= REGION_BYTES.into());
            }
        }
        assert!((1000..19_000).contains(&taken), "{taken}");
        let long = [u32::MAX, u32::MAX, 0].map(u32::to_le_bytes);
        assert!(Header::parse(long.as_flattened().try_into().unwrap()).err().is_some());
    }
}
