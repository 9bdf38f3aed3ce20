//! The slow path. One thread starts the cores, makes their connections and answers `status`.
//! Whatever waits for a disk runs on further threads, so it delays neither this one nor a core.

#![forbid(unsafe_code)]

pub mod admin;
mod catalogue;
mod changes;
pub mod config;
mod devices;
pub mod doctor;
mod doors;
mod events;
mod failover;
mod flapping;
mod greeting;
mod host;
mod images;
mod integrity;
pub mod journal;
mod known;
mod ledger;
mod links;
mod members;
mod metrics;
mod native;
mod node;
mod notes;
mod nvme;
pub mod offline;
mod peers;
mod pools;
mod provision;
mod run;
mod scrub;
mod service;
mod settings;
mod signals;
pub mod status;
mod systemd;
mod throttle;
pub mod verify;
mod volume;
mod waiting;

pub use admin::query_status;
pub use ledger::known_replica_count;
pub use run::{Ready, run, run_until};
pub use signals::{on_stop_signal, stop_signal};
