//! The client through which relays and hosts reach etcd.

#[cfg_attr(not(feature = "etcd"), path = "no_client.rs")]
mod client;

use std::time::Duration;

use anyhow::Result;

use crate::election::{Key, Snapshot, Value};
use crate::log::Log;
pub(crate) use client::Connection;

/// The time allowed for a request that etcd must write to its disks.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(5);

/// A key that etcd has written or deleted. The error says why its value cannot be read.
pub(crate) struct Change {
    pub key: Key,
    value: Result<Option<Value>>,
    revision: i64,
}

/// How long a lease lasts, and how it is kept.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "etcd"), allow(dead_code, reason = "only etcd's client has leases"))]
pub(crate) struct LeaseTerms {
    pub seconds: i64,
    /// The pause after each renewal.
    pub renew_every: Duration,
    /// How long a renewal may take. This leaves time to renew the lease through another endpoint.
    pub renewal_timeout: Duration,
}

pub(crate) fn apply(log: &Log, snapshot: &mut Snapshot, changes: Vec<Change>) {
    for Change { key, value, revision } in changes {
        match value {
            Ok(value) => snapshot.apply(key, value, revision),
            Err(error) => {
                log.warn(format!("etcd's key {:?} is left as it is: {error:#}", key.to_string()));
                snapshot.note_unreadable(key);
            }
        }
    }
}
