//! The shipped protocol and store, over a simulated network, clock and disk. A seed decides
//! everything, so any failure can be replayed. `docs/development.md` says how.

#![forbid(unsafe_code)]

mod chaos;
mod context;
mod damage;
mod disk;
mod ending;
mod file;
mod forgery;
mod hardware;
mod kept_files;
mod network;
mod oracle;
mod relay_host;
mod replica_host;
mod reservations;
mod scenarios;
mod seeds;
mod snapshot_client;
mod snapshots;
mod world;
