//! CRC32C of whole pages, on the processor's CRC unit and its carry-less multiplier at once. Each
//! alone does about eight bytes a cycle.
//!
//! A page is four runs. The first is folded in vectors, and the other three go through the CRC
//! instruction side by side. Each run's sum is then moved to the page's end, where they add up.

use std::arch::x86_64::*;

const PAGE_BYTES: usize = 4096;

const STEPS: usize = 16;
/// What a step takes from each scalar run.
const STEP_WORDS: usize = 5;
const RUN_BYTES: usize = STEPS * STEP_WORDS * 8;
/// What a step takes from the folded run, which has one more to start with.
const FOLD_BYTES: usize = 128;
const _: () = assert!((STEPS + 1) * FOLD_BYTES + 3 * RUN_BYTES == PAGE_BYTES);

/// x to this power, modulo the Castagnoli polynomial, with its bits reflected as the CRC's are.
const fn power_of_x(exponent: usize) -> i64 {
    let (mut remainder, mut done) = (1_u32 << 31, 0);
    while done < exponent {
        remainder = (remainder >> 1) ^ ((remainder & 1) * 0x82f6_3b78);
        done += 1;
    }
    remainder as i64
}

/// A product of reflected numbers comes out times x, and a 32-bit factor in 64 bits adds x^32.
const fn mover(bytes: usize) -> i64 {
    power_of_x(8 * bytes - 33)
}

/// For the two halves of a 16-byte lane, of which the low one comes first in the data.
#[target_feature(enable = "sse2")]
fn lane_movers<const BYTES: usize>() -> __m128i {
    _mm_set_epi64x(const { mover(BYTES) }, const { mover(BYTES + 8) })
}

/// Moves each lane of `sum` forward onto that of `next`, which lies `BYTES` later.
#[target_feature(enable = "avx2,vpclmulqdq")]
fn fold<const BYTES: usize>(sum: __m256i, next: __m256i) -> __m256i {
    let movers = _mm256_broadcastsi128_si256(lane_movers::<BYTES>());
    let (low, high) =
        (_mm256_clmulepi64_epi128(sum, movers, 0), _mm256_clmulepi64_epi128(sum, movers, 0x11));
    _mm256_xor_si256(_mm256_xor_si256(low, next), high)
}

/// What a CRC becomes after so many zeros, before the last reduction.
#[target_feature(enable = "pclmulqdq")]
fn moved<const BYTES: usize>(crc: u64) -> u64 {
    let mover = _mm_cvtsi64_si128(const { mover(BYTES) });
    _mm_cvtsi128_si64(_mm_clmulepi64_si128(_mm_cvtsi64_si128(crc as i64), mover, 0)) as u64
}

#[target_feature(enable = "avx2")]
fn load(bytes: &[u8; 32]) -> __m256i {
    // SAFETY: these are 32 readable bytes, and the load needs no alignment.
    unsafe { _mm256_loadu_si256(bytes.as_ptr().cast()) }
}

/// `state` is the CRC's register, without the inversions at its start and end.
#[target_feature(enable = "avx2,pclmulqdq,sse4.2,vpclmulqdq")]
pub(crate) fn append(state: u32, page: &[u8; PAGE_BYTES]) -> u32 {
    let (folded, runs) = page.split_at((STEPS + 1) * FOLD_BYTES);
    let (vectors, words) = (folded.as_chunks::<32>().0, runs.as_chunks::<8>().0);
    let mut sums = [load(&vectors[0]), load(&vectors[1]), load(&vectors[2]), load(&vectors[3])];
    let mut crcs = [0; 3];
    for step in 0..STEPS {
        for (index, sum) in sums.iter_mut().enumerate() {
            *sum = fold::<FOLD_BYTES>(*sum, load(&vectors[4 * (step + 1) + index]));
        }
        for word in 0..STEP_WORDS {
            for (run, crc) in crcs.iter_mut().enumerate() {
                let next = words[(run * STEPS + step) * STEP_WORDS + word];
                *crc = _mm_crc32_u64(*crc, u64::from_le_bytes(next));
            }
        }
    }
    let sum = fold::<32>(fold::<64>(sums[0], sums[2]), fold::<64>(sums[1], sums[3]));
    let lane = fold::<16>(sum, _mm256_permute2x128_si256(sum, sum, 1));
    let first = _mm_crc32_u64(0, _mm256_extract_epi64(lane, 0) as u64);
    let first = _mm_crc32_u64(first, _mm256_extract_epi64(lane, 1) as u64);
    let earlier = moved::<PAGE_BYTES>(state.into())
        ^ moved::<{ 3 * RUN_BYTES }>(first)
        ^ moved::<{ 2 * RUN_BYTES }>(crcs[0])
        ^ moved::<RUN_BYTES>(crcs[1]);
    (_mm_crc32_u64(0, earlier) ^ crcs[2]) as u32
}
