//! The client through which relays and hosts reach etcd.

#[cfg(feature = "etcd")]
mod channel;
#[cfg_attr(not(feature = "etcd"), path = "no_client.rs")]
mod client;

use std::time::Duration;

use anyhow::Result;

use crate::election::{Key, Snapshot, Value};
use crate::log::Log;
pub(crate) use client::{Connection, examine};

/// The time allowed for a request that etcd must write to its disks.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(5);

/// What etcd says if a token has expired, if its users have changed since the token was given (in
/// two wordings), and if a request has no token.
const LOGIN_DUE: [&str; 4] = [
    "invalid auth token",
    "revision in header is old",
    "revision of auth store is old",
    "user name is empty",
];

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

/// Whether etcd has refused a request for want of a valid token.
pub(crate) fn asks_for_login(error: &anyhow::Error) -> bool {
    LOGIN_DUE.iter().any(|text| error.to_string().contains(text))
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
