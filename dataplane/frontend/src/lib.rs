//! Front doors. Each turns its wire format into [`Request`](tercet_protocol::Request)s, which it
//! passes to a volume through a [`Gate`].

#![forbid(unsafe_code)]

mod gate;
pub mod nbd;

pub use gate::{Gate, Traffic};
