//! A core's pool, in which each volume and each image has a share: a reserve and a cap.
//!
//! The pool grows by segments, since a card or a ring registers memory at a fixed size. A share lies
//! in one segment. That has the reserves of all its places, and a stock from which they borrow.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use crate::pool::{SIXTEENTHS, SIZES, buffer_counts, slabs};
use crate::quota::{Quota, Slab};
use crate::{POOL_BYTES_MIN, Pool, Region};

/// The buffers of each size that a share can always get, which make 6 MiB. Most of the small ones are
/// for the receives that RDMA links keep posted. The others outlast a local disk that hangs with some.
const RESERVE: [usize; 3] = [576, 48, 24];
/// The places in a core's first segments, and in each later one. The first holds a relay with three images.
const PLACES: [usize; 4] = [4, 8, 16, 32];

/// How many buffers of each size a share is sure of, and how many more it may borrow.
#[derive(Clone, Copy, Debug)]
pub struct ShareSize {
    reserve: [usize; 3],
    borrowed_max: [usize; 3],
}

impl ShareSize {
    /// `zero_copy_buffers` are small ones that RDMA clients keep posted. They come on top of the
    /// cap.
    ///
    /// # Panics
    /// If the cap is below [`POOL_BYTES_MIN`].
    pub fn new(cap_bytes: usize, zero_copy_buffers: usize) -> Self {
        assert!(cap_bytes >= POOL_BYTES_MIN);
        let (cap, [small, middle, large]) = (buffer_counts(cap_bytes, SIXTEENTHS), RESERVE);
        Self {
            reserve: [small + zero_copy_buffers, middle, large],
            borrowed_max: std::array::from_fn(|class| cap[class] - RESERVE[class]),
        }
    }

    /// How many small buffers a share may take, apart from those for zero-copy receives.
    pub fn small_buffers(self) -> usize {
        RESERVE[0] + self.borrowed_max[0]
    }

    /// The size of each segment that a core needs for this many shares.
    pub fn segments_for(self, shares: usize) -> impl Iterator<Item = usize> {
        let mut places = 0;
        (0..)
            .take_while(move |&number| {
                let is_needed = places < shares;
                places += places_in(number);
                is_needed
            })
            .map(move |number| self.segment_bytes(number))
    }

    /// A share may borrow only as many as it leaves, so this lets a lone one reach its cap.
    fn stock(self, class: usize) -> usize {
        2 * self.borrowed_max[class]
    }

    fn counts(self, number: usize) -> [usize; 3] {
        std::array::from_fn(|class| places_in(number) * self.reserve[class] + self.stock(class))
    }

    fn segment_bytes(self, number: usize) -> usize {
        self.counts(number).into_iter().zip(SIZES).map(|(count, bytes)| count * bytes).sum()
    }
}

fn places_in(segment: usize) -> usize {
    PLACES[segment.min(PLACES.len() - 1)]
}

/// One segment, as the control thread sees it.
#[derive(Debug)]
pub struct Segment {
    number: usize,
    size: ShareSize,
    region: Arc<Region>,
    /// Each is taken for as long as somebody else holds a clone of it.
    places: Vec<Arc<()>>,
}

impl Segment {
    /// `number` counts a core's segments from 0.
    pub fn new(size: ShareSize, number: usize) -> io::Result<Self> {
        let region = Arc::new(Region::huge(size.segment_bytes(number))?);
        let places = (0..places_in(number)).map(|_| Arc::new(())).collect();
        Ok(Self { number, size, region, places })
    }

    /// For registering with a card or with io_uring.
    pub fn region(&self) -> &Arc<Region> {
        &self.region
    }

    /// `None` if all its places are taken. One is free again once its pool and all its buffers are gone.
    pub fn take_share(&mut self) -> Option<Share> {
        let place = self.places.iter().find(|place| Arc::strong_count(place) == 1)?.clone();
        Some(Share { segment: self.number, size: self.size, region: self.region.clone(), place })
    }
}

/// A place in a segment, on its way to the core.
#[derive(Debug)]
pub struct Share {
    segment: usize,
    size: ShareSize,
    region: Arc<Region>,
    place: Arc<()>,
}

impl Share {
    pub fn region(&self) -> &Arc<Region> {
        &self.region
    }
}

/// The core's own view of its segments. A segment's shares must all be opened by one of these.
#[derive(Debug, Default)]
pub struct CorePool {
    segments: Vec<[Rc<Slab>; 3]>,
}

impl CorePool {
    pub fn open(&mut self, Share { segment, size, region, place }: Share) -> Pool {
        let is_its = |slabs: &[Rc<Slab>; 3]| Arc::ptr_eq(&slabs[0].region, &region);
        let index = self.segments.iter().position(is_its).unwrap_or_else(|| {
            region.claim();
            let slabs = slabs(&region, size.counts(segment));
            (0..3).for_each(|class| slabs[class].lendable.set(size.stock(class)));
            self.segments.push(slabs);
            self.segments.len() - 1
        });
        Pool::with_quotas(std::array::from_fn(|class| {
            let slab = self.segments[index][class].clone();
            Quota::new(slab, size.reserve[class], size.borrowed_max[class], Some(place.clone()))
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::super::quota::HEADROOM;
    use super::*;
    use crate::{BUFFER_BYTES_MAX, BufferMut};

    fn full_segment() -> (Segment, CorePool, Vec<Pool>) {
        let mut segment = Segment::new(ShareSize::new(POOL_BYTES_MIN, 0), 0).unwrap();
        let mut core = CorePool::default();
        let pools = std::iter::from_fn(|| Some(core.open(segment.take_share()?))).collect();
        (segment, core, pools)
    }

    fn take_all(pool: &Pool, length: usize) -> Vec<BufferMut> {
        std::iter::from_fn(|| pool.allocate(length)).collect()
    }

    #[test]
    fn a_lone_share_reaches_its_cap_and_no_more() {
        let (_, _, pools) = full_segment();
        let taken = SIZES.map(|bytes| take_all(&pools[0], bytes));
        assert_eq!(taken.each_ref().map(Vec::len), buffer_counts(POOL_BYTES_MIN, SIXTEENTHS));
        assert!(!pools[0].is_contended());
    }

    #[test]
    fn shares_that_stall_leave_every_other_its_reserve_and_no_buffer_is_handed_out_twice() {
        let (_, _, pools) = full_segment();
        let (last, others) = pools.split_last().unwrap();
        let mut held: Vec<_> =
            others.iter().flat_map(|pool| take_all(pool, BUFFER_BYTES_MAX)).collect();
        let admitted = take_all(&last.keeping_headroom(), BUFFER_BYTES_MAX);
        assert!(admitted.len() > RESERVE[2] - HEADROOM && last.is_contended());
        held.extend(others.iter().flat_map(|pool| take_all(pool, BUFFER_BYTES_MAX)));
        let headroom = take_all(last, BUFFER_BYTES_MAX);
        assert_eq!(headroom.len(), HEADROOM);

        held.extend(admitted.into_iter().chain(headroom));
        held.sort_by_key(|buffer| buffer.as_ptr());
        assert!(held.windows(2).all(|pair| pair[0].as_ptr_range().end <= pair[1].as_ptr()));
        drop(held);
        assert!(pools.iter().all(|pool| pool.buffers_in_use() == 0));
        assert_eq!(take_all(last, BUFFER_BYTES_MAX).len(), 56);
    }

    #[test]
    fn a_place_is_free_only_once_its_last_buffer_is_back() {
        let (mut segment, _core, mut pools) = full_segment();
        let buffer = pools.pop().unwrap().copy_of(b"block");
        assert!(segment.take_share().is_none());
        drop(buffer);
        assert!(segment.take_share().is_some());
    }

    #[test]
    fn segments_grow_with_the_shares() {
        let mebibytes = |shares| -> Vec<_> {
            ShareSize::new(POOL_BYTES_MIN, 0)
                .segments_for(shares)
                .map(|bytes| bytes >> 20)
                .collect()
        };
        assert_eq!([0, 4, 5].map(mebibytes), [&[][..], &[44], &[44, 68]]);
        assert_eq!(mebibytes(61), [44, 68, 116, 212, 212]);
    }
}
