//! Decides which of a core's volumes and connections get a turn and how much each may start, and wakes
//! a core that sleeps.

#![forbid(unsafe_code)]

mod fair_share;
mod ledger;
mod run_queue;
mod token_bucket;
mod waker;

pub use fair_share::{FairShare, LONG_QUEUE_BYTES, YIELD_NS};
pub use ledger::{Account, LIGHT_BYTES, Ledger, QUANTUM_BYTES, REQUEST_BYTES_MIN, Restraint};
pub use run_queue::{RunQueue, WakeFlag};
pub use token_bucket::TokenBucket;
pub use waker::Waker;
