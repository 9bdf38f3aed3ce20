//! The slow path. One thread starts the cores, makes their connections and answers `status`.
//! Whatever waits for a disk runs on further threads, so it delays neither this one nor a core.

#![forbid(unsafe_code)]

mod admin;
pub mod config;
mod devices;
pub mod doctor;
mod doors;
mod events;
mod greeting;
mod host;
pub mod journal;
mod ledger;
mod links;
mod metrics;
mod native;
mod node;
pub mod offline;
mod peers;
mod provision;
mod run;
mod signals;
pub mod status;
mod systemd;
mod throttle;
mod volume;

pub use admin::{VolumeChange, change_volume, query_status};
pub use ledger::known_replica_count;
pub use run::{Ready, run, run_until};
pub use signals::stop_signal;
