//! CRC32C of whole pages, on the processor's CRC unit and its carry-less multiplier at once. Each
//! alone does about eight bytes a cycle.
//!
//! A page is four runs. The first is folded in vectors, and the other three go through the CRC
//! instruction side by side. Each run's sum is then moved to the page's end, where they add up.

use std::arch::x86_64::*;
use std::mem::transmute;

const PAGE_BYTES: usize = 4096;
type Page = [u8; PAGE_BYTES];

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

/// Moves `sum` forward onto `next`, which lies as far on as `movers` are for.
#[target_feature(enable = "pclmulqdq")]
fn fold_lane(sum: __m128i, next: __m128i, movers: __m128i) -> __m128i {
    let (low, high) =
        (_mm_clmulepi64_si128(sum, movers, 0), _mm_clmulepi64_si128(sum, movers, 0x11));
    _mm_xor_si128(_mm_xor_si128(low, next), high)
}

/// What a CRC becomes after so many zeros, before the last reduction.
#[target_feature(enable = "pclmulqdq")]
fn moved<const BYTES: usize>(crc: u64) -> u64 {
    let mover = _mm_cvtsi64_si128(const { mover(BYTES) });
    _mm_cvtsi128_si64(_mm_clmulepi64_si128(_mm_cvtsi64_si128(crc as i64), mover, 0)) as u64
}

/// The ways to add a page to a CRC's register that this processor has, the fastest first.
#[inline]
pub(crate) fn kernels() -> impl Iterator<Item = fn(u32, &Page) -> u32> {
    let has_narrow = is_x86_feature_detected!("avx") && is_x86_feature_detected!("pclmulqdq");
    let has_wide =
        has_narrow && is_x86_feature_detected!("avx2") && is_x86_feature_detected!("vpclmulqdq");
    // SAFETY: it is given out only where the processor has its features.
    let wide: fn(u32, &Page) -> u32 = |state, page| unsafe { append_wide(state, page) };
    // SAFETY: likewise.
    let narrow: fn(u32, &Page) -> u32 = |state, page| unsafe { append_narrow(state, page) };
    has_wide.then_some(wide).into_iter().chain(has_narrow.then_some(narrow))
}

/// For a multiplier that takes two lanes at once.
#[target_feature(enable = "avx2,pclmulqdq,vpclmulqdq")]
fn append_wide(state: u32, page: &Page) -> u32 {
    let fold = |sum, next, movers| {
        let movers = _mm256_broadcastsi128_si256(movers);
        let (low, high) =
            (_mm256_clmulepi64_epi128(sum, movers, 0), _mm256_clmulepi64_epi128(sum, movers, 0x11));
        _mm256_xor_si256(_mm256_xor_si256(low, next), high)
    };
    // SAFETY: any 32 bytes are a vector.
    let load = |bytes| unsafe { transmute::<[u8; 32], __m256i>(bytes) };
    append(state, page, load, fold, |sum| {
        [_mm256_castsi256_si128(sum), _mm256_extracti128_si256(sum, 1)]
    })
}

/// For a multiplier that takes one lane: Intel's before Ice Lake, and AMD's before Zen 3.
#[target_feature(enable = "avx,pclmulqdq")]
fn append_narrow(state: u32, page: &Page) -> u32 {
    let fold = |sum: [_; 2], next: [_; 2], movers| {
        [fold_lane(sum[0], next[0], movers), fold_lane(sum[1], next[1], movers)]
    };
    // SAFETY: any 32 bytes are two vectors.
    let load = |bytes| unsafe { transmute::<[u8; 32], [__m128i; 2]>(bytes) };
    append(state, page, load, fold, |sum| sum)
}

/// `state` is the CRC's register, without the inversions at its start and end. A `Pair` holds two
/// lanes, and `fold` is [`fold_lane`] for each.
#[inline]
#[target_feature(enable = "pclmulqdq,sse4.2")]
fn append<Pair: Copy>(
    state: u32,
    page: &Page,
    load: impl Fn([u8; 32]) -> Pair,
    fold: impl Fn(Pair, Pair, __m128i) -> Pair,
    lanes: impl Fn(Pair) -> [__m128i; 2],
) -> u32 {
    let (folded, runs) = page.split_at((STEPS + 1) * FOLD_BYTES);
    let (pairs, words) = (folded.as_chunks::<32>().0, runs.as_chunks::<8>().0);
    let mut sums = [load(pairs[0]), load(pairs[1]), load(pairs[2]), load(pairs[3])];
    let mut crcs = [0; 3];
    for step in 0..STEPS {
        for (index, sum) in sums.iter_mut().enumerate() {
            *sum = fold(*sum, load(pairs[4 * (step + 1) + index]), lane_movers::<FOLD_BYTES>());
        }
        for word in 0..STEP_WORDS {
            for (run, crc) in crcs.iter_mut().enumerate() {
                let next = words[(run * STEPS + step) * STEP_WORDS + word];
                *crc = _mm_crc32_u64(*crc, u64::from_le_bytes(next));
            }
        }
    }
    let even = fold(sums[0], sums[2], lane_movers::<64>());
    let odd = fold(sums[1], sums[3], lane_movers::<64>());
    let [low, high] = lanes(fold(even, odd, lane_movers::<32>()));
    let lane = fold_lane(low, high, lane_movers::<16>());
    let first = _mm_crc32_u64(0, _mm_extract_epi64(lane, 0) as u64);
    let first = _mm_crc32_u64(first, _mm_extract_epi64(lane, 1) as u64);
    let earlier = moved::<PAGE_BYTES>(state.into())
        ^ moved::<{ 3 * RUN_BYTES }>(first)
        ^ moved::<{ 2 * RUN_BYTES }>(crcs[0])
        ^ moved::<RUN_BYTES>(crcs[1]);
    (_mm_crc32_u64(0, earlier) ^ crcs[2]) as u32
}
