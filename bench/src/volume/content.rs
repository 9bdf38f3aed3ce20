//! What the benchmark writes. Each sector follows from a key that it carries, so it can be told from
//! anything else, even after a torn write.

use tercet_client::SECTOR_BYTES;

const MAGIC: [u8; 8] = *b"tercetb1";

/// SplitMix64's last step.
pub(super) const fn scramble(mut word: u64) -> u64 {
    word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}

/// Added to the key. Later versions must know this data too, so it never changes.
const NOISE: [u64; SECTOR_BYTES / 8 - 1] = {
    let (mut noise, mut index) = ([0; _], 1);
    while index < noise.len() {
        noise[index] = scramble(index as u64);
        index += 1;
    }
    noise
};

type Sector = [u8; SECTOR_BYTES];

pub(super) fn sector(key: u64) -> Sector {
    let mut sector = [0; SECTOR_BYTES];
    let words = sector.as_chunks_mut().0;
    words[0] = MAGIC;
    for (word, noise) in words[1..].iter_mut().zip(NOISE) {
        *word = key.wrapping_add(noise).to_le_bytes();
    }
    sector
}

pub(super) fn fill(bytes: &mut [u8], mut next_key: impl FnMut() -> u64) {
    bytes.as_chunks_mut().0.fill_with(|| sector(next_key()));
}

/// The offset of the first sector that is neither zeros nor a benchmark's.
pub(super) fn find_foreign(bytes: &[u8]) -> Option<usize> {
    let is_foreign = |found: &Sector| {
        *found != [0; SECTOR_BYTES] && *found != sector(u64::from_le_bytes(found.as_chunks().0[1]))
    };
    Some(bytes.as_chunks().0.iter().position(is_foreign)? * SECTOR_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_changed_byte_makes_a_sector_foreign() {
        let mut bytes = [sector(7), [0; SECTOR_BYTES]].concat();
        assert_eq!(find_foreign(&bytes), None);
        for index in 0..bytes.len() {
            bytes[index] ^= 1;
            assert_eq!(find_foreign(&bytes), Some(index - index % SECTOR_BYTES));
            bytes[index] ^= 1;
        }
    }
}
