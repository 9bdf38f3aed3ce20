//! Front doors. Each turns its wire format into [`Request`](tercet_protocol::Request)s, which it
//! passes to a volume through a [`Gate`].

#![forbid(unsafe_code)]

mod gate;
pub mod native;
pub mod nbd;
pub mod nvme;
mod parked;
mod roster;

pub use gate::{Gate, Traffic};
pub use roster::{CLIENTS_MAX, Door};
