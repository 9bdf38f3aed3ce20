//! Messages that are wrong though their checksums are right. A peer that sends them can spoil the
//! data, so all that is demanded is that nobody panics or spins.

use tercet_protocol::Header;

use crate::chaos::Chaos;
use crate::context::{Context, Payload, SECTOR};

/// The offsets and lengths of the epoch, first, second, length and round.
const FIELDS: [(usize, usize); 5] = [(4, 4), (8, 8), (16, 8), (24, 4), (28, 4)];

fn crc32c(bytes: &[u8]) -> [u8; 4] {
    let shift = |sum: u32, _| (sum >> 1) ^ ((sum & 1) * 0x82f6_3b78);
    let sum = bytes.iter().fold(!0, |sum, &byte| (0..8).fold(sum ^ u32::from(byte), shift));
    (!sum).to_le_bytes()
}

fn distort(context: &Context, field: &mut [u8]) {
    let mut word = [0; 8];
    word[..field.len()].copy_from_slice(field);
    let old = u64::from_le_bytes(word);
    let near = context.pick(&[0, old, old, u64::MAX, 1 << 32, 1 << 63]);
    let step = context.pick(&[0, 1, -1, 2, -2, SECTOR as i64, -(SECTOR as i64)]);
    field.copy_from_slice(&near.wrapping_add_signed(step).to_le_bytes()[..field.len()]);
}

fn seal(header: &mut Header, payload: &[u8]) {
    header[32..36].copy_from_slice(&crc32c(payload));
    let sum = crc32c(&header[..36]);
    header[36..].copy_from_slice(&sum);
}

pub(crate) fn forge(context: &Context, header: &mut Header, payload: &mut Option<Payload>) {
    let mut bytes = payload.as_deref().unwrap_or_default().to_vec();
    match context.below(8) {
        0 => header[0] = (header[0] & 64) + 1 + context.below(19) as u8,
        1 => header[1 + context.below(2)] = context.below(18) as u8,
        2 => bytes.resize(context.pick(&[0, 8, 16, 32, 128, SECTOR, 2 * SECTOR]), 0xff),
        3 | 4 if !bytes.is_empty() => {
            let start = context.below(bytes.len()) & !7;
            let end = bytes.len().min(start + 8);
            distort(context, &mut bytes[start..end]);
        }
        _ => {
            let (start, length) = context.pick(&FIELDS);
            distort(context, &mut header[start..][..length]);
        }
    }
    seal(header, &bytes);
    *payload = (!bytes.is_empty()).then(|| bytes.into());
}

#[test]
fn forged_messages_cause_no_panic() {
    let mut refused = 0;
    for seed in 0..300 {
        println!("seed {seed}");
        let context = Context::new(seed, false);
        context.forgery_probability.set(context.pick(&[0.002, 0.01, 0.05]));
        Chaos::new(context.clone()).run();
        refused += context.count("a forged message was refused");
    }
    assert!(refused > 0, "no forgery got past the checksums");
}
