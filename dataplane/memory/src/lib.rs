//! Memory that a card, the kernel or another process also touches.

mod backlog;
mod buffer;
mod bus_guard;
mod core_pool;
mod image_map;
mod lent;
mod pool;
mod queue_pages;
mod quota;
mod region;
mod shared_map;
mod streaming;

pub use backlog::Backlog;
pub use buffer::{Buffer, BufferMut};
pub use core_pool::{CorePool, Share, ShareSize, Stock};
pub use image_map::ImageMap;
pub use pool::{
    Arena, BUFFER_BYTES_MAX, CLIENT_POOL_BYTES, LARGE_SENDS_MAX, MEDIUM_BUFFER_BYTES,
    POOL_BYTES_MIN, Pool, SMALL_BUFFER_BYTES,
};
pub use queue_pages::release_queue_pages;
pub use region::{Backing, Region};
pub use shared_map::{HUGE_PAGE_BYTES, SharedMap, collapse};
pub use streaming::prefetch;
