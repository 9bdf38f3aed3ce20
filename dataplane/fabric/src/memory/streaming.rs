//! Copies that go around the cache. An ordinary store first fetches the line that it overwrites,
//! which for a block of an image doubles the time.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{
    __m128i, __m256i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128, _mm256_loadu_si256,
    _mm256_stream_si256,
};

#[cfg(target_arch = "x86_64")]
const LINE_BYTES: usize = 64;

/// Orders this thread's copies before its later loads and stores.
#[inline]
pub(super) fn fence() {
    // SAFETY: every x86-64 processor has the instruction.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        _mm_sfence();
    }
}

/// # Safety
/// `target` is writable for the length of `bytes`, and does not overlap them. This thread calls
/// [`fence`] before it touches the target again, or lets another.
pub(super) unsafe fn copy(bytes: &[u8], target: *mut u8) {
    #[cfg(target_arch = "x86_64")]
    if (target.addr() | bytes.len()).is_multiple_of(LINE_BYTES) {
        // SAFETY: the caller's promise, and whole aligned lines. AVX is used only where found.
        return unsafe {
            if is_x86_feature_detected!("avx") {
                stream_avx(bytes, target);
            } else {
                stream_sse2(bytes, target);
            }
        };
    }
    // SAFETY: the caller's promise.
    unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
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

    #[repr(align(64))]
    struct Lines([u8; 1024]);

    fn check(start: usize, length: usize, copy: impl Fn(&[u8], *mut u8)) {
        let (mut target, mut source) = (Lines([0; _]), [0; 1024]);
        fastrand::fill(&mut source);
        copy(&source[3..][..length], target.0[start..start + length].as_mut_ptr());
        fence();
        let mut expected = [0; 1024];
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
    fn a_processor_without_avx_copies_the_same() {
        // SAFETY: as above, and these are whole lines.
        check(64, 512, |bytes, target| unsafe { stream_sse2(bytes, target) });
    }
}
