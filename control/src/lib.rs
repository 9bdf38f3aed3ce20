//! The slow path. One thread starts the cores, makes their connections and answers commands.
//! Whatever may wait for a disk or a name server runs on further threads.
//!
//! The modules form layers, and each uses only those before it: `support`, `config`, `log`, `status`
//! and `admin`; `rpc`, `catalog`, `election` and `placement`, which decide and do no I/O of their own;
//! `etcd`; `runtime`; `http`; `replica`; `registration`;
//! `relay`; `frontends`; `observe`; `commands`; `api`; `process`.

#![forbid(unsafe_code)]

pub mod admin;
pub mod api;
mod catalog;
mod commands;
pub mod config;
pub mod doctor;
mod election;
mod etcd;
mod frontends;
mod http;
pub mod log;
mod observe;
mod placement;
mod process;
mod registration;
mod relay;
mod replica;
mod rpc;
mod runtime;
#[cfg(test)]
mod simulation;
pub mod status;
mod support;

pub use admin::query_status;
pub use process::{Ready, run, run_until};
pub use relay::known_replica_count;
pub use replica::offline;
pub use support::signals::{on_stop_signal, stop_signal};
