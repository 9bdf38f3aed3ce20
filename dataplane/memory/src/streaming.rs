//! Copies into memory that is not in the cache. An ordinary store first fetches the line that it
//! overwrites, which on most processors doubles the time, so these go around the cache.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{
    __m128i, __m256i, _MM_HINT_T1, _mm_loadu_si128, _mm_prefetch, _mm_sfence, _mm_stream_si128,
    _mm256_loadu_si256, _mm256_stream_si256,
};

#[cfg(target_arch = "x86_64")]
const LINE_BYTES: usize = 64;

/// Starts to fetch a value that will soon be used, and is probably not in the cache.
#[inline]
pub fn prefetch<T>(value: &T) {
    prefetch_bytes(std::ptr::from_ref(value).cast(), size_of::<T>() + LINE_BYTES - 1);
}

#[inline]
pub(crate) fn prefetch_bytes(start: *const i8, length: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..length).step_by(LINE_BYTES) {
        // SAFETY: every x86-64 processor has the instruction, which takes any address.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(start.wrapping_add(offset)) };
    }
    _ = (start, length);
}

/// Orders this thread's copies before its later loads and stores.
#[inline]
pub(crate) fn fence() {
    // SAFETY: every x86-64 processor has the instruction.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        _mm_sfence();
    }
}

/// # Safety
/// `target` is writable for the length of `bytes`, and does not overlap them. This thread calls
/// [`fence`] before it touches the target again, or lets another.
pub(crate) unsafe fn copy(bytes: &[u8], target: *mut u8) {
    #[cfg(target_arch = "x86_64")]
    if (target.addr() | bytes.len()).is_multiple_of(LINE_BYTES) {
        // SAFETY: the caller's promise, and whole aligned lines. AVX is used only where found.
        return unsafe {
            if streams_slowly() {
                prefetch_and_store(bytes, target);
            } else if is_x86_feature_detected!("avx") {
                stream_avx(bytes, target);
            } else {
                stream_sse2(bytes, target);
            }
        };
    }
    // SAFETY: the caller's promise.
    unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
}

/// Xeons from Skylake to Cooper Lake, which these features tell apart, fetch and store a line
/// sooner than they stream it.
#[cfg(target_arch = "x86_64")]
fn streams_slowly() -> bool {
    is_x86_feature_detected!("avx512bw") && !is_x86_feature_detected!("vpclmulqdq")
}

/// # Safety
/// As for [`stream_avx`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn prefetch_and_store(bytes: &[u8], target: *mut u8) {
    const AHEAD_BYTES: usize = 4096;
    let prefetch = |offset| _mm_prefetch::<_MM_HINT_T1>(target.wrapping_add(offset).cast());
    (0..bytes.len().min(AHEAD_BYTES)).step_by(LINE_BYTES).for_each(prefetch);
    for (index, line) in bytes.as_chunks::<LINE_BYTES>().0.iter().enumerate() {
        let ahead = index * LINE_BYTES + AHEAD_BYTES;
        if ahead < bytes.len() {
            prefetch(ahead);
        }
        // SAFETY: this is the line's place in the target.
        unsafe { target.cast::<[u8; LINE_BYTES]>().add(index).write(*line) }
    }
}

/// # Safety
/// As for [`copy`], with whole aligned lines.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream_avx(bytes: &[u8], target: *mut u8) {
    for (index, piece) in bytes.as_chunks::<32>().0.iter().enumerate() {
        // SAFETY: the load is of `piece`, and the store is at its place in the aligned target.
        unsafe {
            _mm256_stream_si256(
                target.cast::<__m256i>().add(index),
                _mm256_loadu_si256(piece.as_ptr().cast()),
            )
        }
    }
}

/// # Safety
/// As for [`stream_avx`].
#[cfg(target_arch = "x86_64")]
unsafe fn stream_sse2(bytes: &[u8], target: *mut u8) {
    for (index, piece) in bytes.as_chunks::<16>().0.iter().enumerate() {
        // SAFETY: as in `stream_avx`.
        unsafe {
            _mm_stream_si128(
                target.cast::<__m128i>().add(index),
                _mm_loadu_si128(piece.as_ptr().cast()),
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOM_BYTES: usize = 4352;

    #[repr(align(64))]
    struct Lines([u8; ROOM_BYTES]);

    fn check(start: usize, length: usize, copy: impl Fn(&[u8], *mut u8)) {
        let (mut target, mut source) = (Lines([0; _]), [0; ROOM_BYTES]);
        fastrand::fill(&mut source[3..][..length]);
        copy(&source[3..][..length], target.0[start..start + length].as_mut_ptr());
        fence();
        let mut expected = [0; ROOM_BYTES];
        expected[start..][..length].copy_from_slice(&source[3..][..length]);
        assert_eq!(target.0, expected, "{length} bytes at {start}");
    }

    #[test]
    fn any_range_is_copied_and_nothing_else() {
        for (start, length) in
            (0..130).flat_map(|start| (0..520).map(move |length| (start, length)))
        {
            // SAFETY: `check` gives a target of the source's length, in other memory.
            check(start, length, |bytes, target| unsafe { copy(bytes, target) });
        }
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn the_ways_of_other_processors_copy_the_same() {
        let mut ways: Vec<unsafe fn(&[u8], *mut u8)> = vec![stream_sse2];
        if is_x86_feature_detected!("avx") {
            ways.extend([stream_avx, prefetch_and_store]);
        }
        for way in ways {
            for length in [0, 64, 4096, 4160] {
                // SAFETY: as above; these are whole lines, and the processor has the features.
                check(64, length, |bytes, target| unsafe { way(bytes, target) });
            }
        }
    }
}
