//! Where a connection's open reads and writes keep their data.

use std::ops::Range;

use tercet_frontend::nbd::wire::PAYLOAD_BYTES_MAX;

pub(super) struct Staging {
    /// The kernel supplies only the pages that are touched.
    pub bytes: Box<[u8]>,
    /// In order.
    taken: Vec<Range<usize>>,
}

impl Staging {
    pub(super) fn new(requests_max: usize) -> Self {
        let bytes = vec![0; PAYLOAD_BYTES_MAX as usize].into();
        Self { bytes, taken: Vec::with_capacity(requests_max) }
    }

    /// The lowest gap that fits, which keeps small requests to a few pages.
    pub(super) fn take(&mut self, length: usize) -> Option<Range<usize>> {
        if length == 0 {
            return Some(0..0);
        }
        let (mut start, mut place) = (0, 0);
        while let Some(next) = self.taken.get(place).filter(|next| next.start - start < length) {
            (start, place) = (next.end, place + 1);
        }
        let range = Some(start..start + length).filter(|range| range.end <= self.bytes.len())?;
        self.taken.insert(place, range.clone());
        Some(range)
    }

    pub(super) fn give_back(&mut self, range: &Range<usize>) {
        self.taken.retain(|other| other != range);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_never_overlap_and_the_longest_fits_once_all_are_back() {
        let (mut staging, all) = (Staging::new(4), PAYLOAD_BYTES_MAX as usize);
        let [first, second, third] = [10, 20, 30].map(|length| staging.take(length).unwrap());
        staging.give_back(&second);
        assert_eq!([21, 20].map(|length| staging.take(length)), [Some(60..81), Some(10..30)]);
        assert_eq!(staging.take(all - 80), None);
        [first, second, third, 60..81].iter().for_each(|range| staging.give_back(range));
        assert_eq!(staging.take(all), Some(0..all));
    }
}
