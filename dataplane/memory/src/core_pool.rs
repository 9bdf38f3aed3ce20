//! A core's pool, in which each volume, image and connection has a share: a reserve and a cap.
//!
//! All shares borrow from the core's stock, which lies on huge pages and is registered with cards and
//! with the ring. A reserve is ordinary memory. It is touched only while the stock is short, so an
//! idle share costs nothing, and no number of stalled ones can starve another.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use crate::pool::{SIXTEENTHS, SIZES, buffer_counts, slabs};
use crate::quota::{Quota, Slab};
use crate::{POOL_BYTES_MIN, Pool, Region};

/// The buffers of each size that a share can always get, which make 6 MiB. They outlast a peer or a
/// local disk that hangs with some.
const RESERVE: [usize; 3] = [576, 48, 24];

/// How many buffers of each size a share is sure of, and how many it may have.
#[derive(Clone, Copy, Debug)]
pub struct ShareSize {
    reserve: [usize; 3],
    cap: [usize; 3],
    zero_copy_buffers: usize,
}

impl ShareSize {
    /// `zero_copy_buffers` are small ones that RDMA clients keep posted. They come on top of the
    /// cap.
    ///
    /// # Panics
    /// If the cap is below [`POOL_BYTES_MIN`].
    pub fn new(cap_bytes: usize, zero_copy_buffers: usize) -> Self {
        assert!(cap_bytes >= POOL_BYTES_MIN);
        let [reserve, cap] = [RESERVE, buffer_counts(cap_bytes, SIXTEENTHS)]
            .map(|[small, medium, large]| [small + zero_copy_buffers, medium, large]);
        Self { reserve, cap, zero_copy_buffers }
    }

    /// How many small buffers a share may take, apart from those for zero-copy receives.
    pub fn small_buffers(self) -> usize {
        self.cap[0] - self.zero_copy_buffers
    }

    /// A share may borrow only as many as it leaves, so this lets a busy one reach its cap while
    /// others hold some.
    fn stock(self) -> [usize; 3] {
        std::array::from_fn(|class| 2 * (self.cap[class] + self.reserve[class]))
    }

    pub fn stock_bytes(self) -> usize {
        bytes_of(self.stock())
    }

    pub fn reserve_bytes(self) -> usize {
        bytes_of(self.reserve)
    }
}

fn bytes_of(counts: [usize; 3]) -> usize {
    counts.into_iter().zip(SIZES).map(|(count, bytes)| count * bytes).sum()
}

/// A core's stock, as the control thread sees it.
#[derive(Debug)]
pub struct Stock {
    size: ShareSize,
    region: Arc<Region>,
}

impl Stock {
    pub fn new(size: ShareSize) -> io::Result<Self> {
        Ok(Self { size, region: Arc::new(Region::huge(size.stock_bytes())?) })
    }

    /// For registering with a card or with io_uring.
    pub fn region(&self) -> &Arc<Region> {
        &self.region
    }

    pub fn share(&self) -> io::Result<Share> {
        let reserve = Arc::new(Region::seldom_used(self.size.reserve_bytes())?);
        Ok(Share { size: self.size, stock: self.region.clone(), reserve })
    }
}

/// A share on its way to the core.
#[derive(Debug)]
pub struct Share {
    size: ShareSize,
    stock: Arc<Region>,
    reserve: Arc<Region>,
}

impl Share {
    pub fn stock(&self) -> &Arc<Region> {
        &self.stock
    }

    pub fn reserve(&self) -> &Arc<Region> {
        &self.reserve
    }
}

/// The core's own view of its stock. All shares of that stock must be opened by one of these.
#[derive(Debug, Default)]
pub struct CorePool(Option<[Rc<Slab>; 3]>);

impl CorePool {
    /// # Panics
    /// If the share is of another stock than the first was.
    pub fn open(&mut self, Share { size, stock, reserve }: Share) -> Pool {
        let shared = self.0.get_or_insert_with(|| {
            stock.claim();
            slabs(&stock, size.stock())
        });
        assert!(Arc::ptr_eq(&shared[0].region, &stock));
        let own = slabs(&reserve, size.reserve);
        Pool::with_quotas(std::array::from_fn(|class| {
            Quota::new(own[class].clone(), shared[class].clone(), size.cap[class])
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::super::quota::HEADROOM;
    use super::*;
    use crate::{BUFFER_BYTES_MAX, BufferMut};

    fn pools(count: usize) -> Vec<Pool> {
        let stock = Stock::new(ShareSize::new(POOL_BYTES_MIN, 0)).unwrap();
        let mut core = CorePool::default();
        (0..count).map(|_| core.open(stock.share().unwrap())).collect()
    }

    fn take_all(pool: &Pool, length: usize) -> Vec<BufferMut> {
        std::iter::from_fn(|| pool.allocate(length)).collect()
    }

    #[test]
    fn a_lone_share_reaches_its_cap_from_the_stock_and_no_more() {
        let pool = &pools(1)[0];
        let taken = SIZES.map(|bytes| take_all(pool, bytes));
        assert_eq!(taken.each_ref().map(Vec::len), buffer_counts(POOL_BYTES_MIN, SIXTEENTHS));
        assert!(taken.iter().flatten().all(|buffer| buffer.is_in(pool.region())));
        assert!(!pool.is_contended());
    }

    #[test]
    fn shares_that_stall_leave_every_other_its_reserve_and_no_buffer_is_handed_out_twice() {
        let pools = pools(100);
        let (last, others) = pools.split_last().unwrap();
        let mut held: Vec<_> =
            others.iter().flat_map(|pool| take_all(pool, BUFFER_BYTES_MAX)).collect();
        let admitted = take_all(&last.keeping_headroom(), BUFFER_BYTES_MAX);
        assert!(admitted.len() == RESERVE[2] - HEADROOM && last.is_contended());
        assert!(last.allocate_from_stock(BUFFER_BYTES_MAX).is_none());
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
    fn a_buffer_changes_pools_without_a_copy_unless_it_is_shared_or_the_stock_is_short() {
        let pools = pools(20);
        let (from, to) = (&pools[0], &pools[1]);
        let mut moved = from.copy_of(b"block").unwrap();
        let place = moved.as_ptr();
        assert!(to.adopt(&mut moved) && moved.as_ptr() == place);
        assert_eq!((from.buffers_in_use(), to.buffers_in_use()), (0, 1));

        let mut shared = moved.clone();
        assert!(from.adopt(&mut shared) && shared.as_ptr() != place && *shared == *b"block");

        let _held: Vec<_> = pools[2..].iter().map(|pool| take_all(pool, 1)).collect();
        assert!(to.adopt(&mut shared) && !shared.is_in(to.region()) && *shared == *b"block");
        let (_all, mut refused) = (take_all(to, 1), from.copy_of(b"late").unwrap());
        assert!(!to.adopt(&mut refused) && from.holds(&refused));
    }

    #[test]
    fn a_reserve_keeps_its_pages_while_it_is_in_use_or_pinned() {
        let stock = Stock::new(ShareSize::new(POOL_BYTES_MIN, 0)).unwrap();
        let (mut core, share) = (CorePool::default(), stock.share().unwrap());
        let others: Vec<_> = (0..20).map(|_| core.open(stock.share().unwrap())).collect();
        let _held: Vec<_> = others.iter().map(|pool| take_all(pool, 1)).collect();
        let (reserve, pool) = (share.reserve().clone(), core.open(share));
        let left_after_release = || {
            let buffer = pool.copy_of(b"x").unwrap();
            pool.release_unused();
            assert_eq!(*buffer, *b"x");
            drop(buffer);
            pool.release_unused();
            pool.allocate(1).unwrap()[0]
        };
        assert_eq!(left_after_release(), 0);
        reserve.pin();
        assert_eq!(left_after_release(), b'x');
    }
}
