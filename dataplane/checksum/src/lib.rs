//! CRC32C. A write is summed once by the relay and once by each replica, so the two sizes that
//! matter have paths of their own. The processor's features are found at run time.

#[cfg(target_arch = "x86_64")]
mod pages;

#[inline]
pub fn checksum(bytes: &[u8]) -> u32 {
    if bytes.is_empty() { 0 } else { of_payload(bytes) }
}

/// The checksum of the bytes that had `sum`, and then these.
pub fn append(sum: u32, bytes: &[u8]) -> u32 {
    crc32c::crc32c_append(sum, bytes)
}

fn of_payload(bytes: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if let Some(append) = pages::kernels().next() {
        let (pages, rest) = bytes.as_chunks();
        let crc = !pages.iter().fold(!0, append);
        return if rest.is_empty() { crc } else { crc32c::crc32c_append(crc, rest) };
    }
    crc32c::crc32c(bytes)
}

/// Of the little-endian bytes of four words and a half. A header that has just been put together is
/// still in registers.
#[inline]
pub fn of_header(words: [u64; 4], last: u32) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("sse4.2") {
        let [first, second, third, fourth] = words;
        // SAFETY: the processor has the feature.
        return unsafe { of_words(first, second, third, fourth, last) };
    }
    let crc = crc32c::crc32c(words.map(u64::to_le_bytes).as_flattened());
    crc32c::crc32c_append(crc, &last.to_le_bytes())
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "sse4.2")]
fn of_words(first: u64, second: u64, third: u64, fourth: u64, last: u32) -> u32 {
    use std::arch::x86_64::{_mm_crc32_u32, _mm_crc32_u64};

    let half = _mm_crc32_u64(_mm_crc32_u64(u32::MAX.into(), first), second);
    !_mm_crc32_u32(_mm_crc32_u64(_mm_crc32_u64(half, third), fourth) as u32, last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_path_agrees_with_the_plain_one() {
        let mut bytes = vec![0; 132 << 10];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        let lengths = (0..=128 << 10).step_by(512).chain([1, 36, 4095, 4097, 8191]);
        for (start, length) in (0..67).cycle().zip(lengths) {
            let part = &bytes[start..][..length];
            assert_eq!(checksum(part), crc32c::crc32c(part), "{length} bytes from {start}");
        }
        for header in bytes.as_chunks::<36>().0 {
            let (words, last) = header.as_chunks();
            let words = std::array::from_fn(|index| u64::from_le_bytes(words[index]));
            assert_eq!(
                of_header(words, u32::from_le_bytes(last.try_into().unwrap())),
                crc32c::crc32c(header)
            );
        }
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn each_page_kernel_of_this_processor_agrees() {
        let mut bytes = vec![0; 64 << 12];
        fastrand::Rng::with_seed(2).fill(&mut bytes);
        for append in pages::kernels() {
            assert_eq!(!bytes.as_chunks().0.iter().fold(!0, append), crc32c::crc32c(&bytes));
        }
    }

    #[test]
    fn it_is_castagnoli() {
        assert_eq!(checksum(b"123456789"), 0xe306_9283);
    }
}
