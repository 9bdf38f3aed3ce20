//! Decides which of a core's volumes and connections get a turn, and wakes a core that sleeps.

#![forbid(unsafe_code)]

mod run_queue;
mod waker;

pub use run_queue::{RunQueue, WakeFlag};
pub use waker::Waker;
