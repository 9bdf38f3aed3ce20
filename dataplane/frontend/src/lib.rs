//! Front ends. Each turns its wire format into [`Request`](tercet_protocol::Request)s, which it
//! passes to a volume through a [`Admission`].

#![forbid(unsafe_code)]

mod admission;
mod connection_table;
mod held_writes;
mod interface;
pub mod native;
pub mod nbd;
pub mod nvme;
mod throttle;
mod view;

pub use admission::{Admission, Traffic};
pub use connection_table::{CLIENTS_MAX, FrontendKind};
pub use interface::{ClientId, Frontend, FrontendEvent};
pub use throttle::{Caps, Throttle};
pub use view::{View, ViewError, split_export_name};
