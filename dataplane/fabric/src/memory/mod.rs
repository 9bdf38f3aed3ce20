//! Memory that a card, the kernel or another process also touches.

mod bus_guard;
mod image_map;
mod lent;
mod pool;
mod region;
mod shared_map;
mod streaming;

pub use image_map::ImageMap;
pub(crate) use pool::LARGE_SENDS_MAX;
pub use pool::{
    Arena, BUFFER_BYTES_MAX, Backlog, Buffer, BufferMut, CLIENT_POOL_BYTES, POOL_BYTES_MIN, Pool,
    SMALL_BUFFER_BYTES,
};
pub use region::{Backing, Region};
pub use shared_map::{HUGE_PAGE_BYTES, SharedMap, collapse};
pub use streaming::prefetch;
