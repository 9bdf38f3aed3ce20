//! Errors that carry a stable code, for programs that run commands with `--json`.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Why a command failed. The names are a promise to users, and `docs/changes.md` explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ErrorCode {
    Ambiguous,
    Busy,
    Conflict,
    EtcdUnavailable,
    GrantExists,
    InUse,
    InvalidArgument,
    LimitReached,
    MirrorUnreachable,
    NeedsConfirmation,
    NoRoom,
    NoSuchClient,
    NoSuchGrant,
    NoSuchHost,
    NoSuchMember,
    NoSuchRelay,
    NoSuchSnapshot,
    NoSuchVolume,
    NotARelay,
    NotRunning,
    NotServing,
    NothingToDo,
    Interrupted,
    ReadOnly,
    ReplicaOccupied,
    ReplicaRefused,
    ReplicaUnreachable,
    SnapshotExists,
    StorageFailed,
    Unauthorized,
    VolumeExists,
    WouldLoseMajority,
    #[serde(other)]
    Other,
}

/// An error with its code.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub code: ErrorCode,
    pub message: String,
}

impl Refusal {
    /// The whole text of an error, with the code of the refusal that caused it.
    pub fn of(error: &anyhow::Error) -> Self {
        let code = error.downcast_ref::<Self>().map_or(ErrorCode::Other, |refusal| refusal.code);
        Self { code, message: format!("{error:#}") }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Refusal {}

impl ErrorCode {
    pub fn with(self, message: impl Into<String>) -> anyhow::Error {
        Refusal { code: self, message: message.into() }.into()
    }

    /// Gives this code to an error from elsewhere, as in `map_err(code.wrap())`.
    pub fn wrap<E: fmt::Display>(self) -> impl Fn(E) -> anyhow::Error {
        move |error| self.with(format!("{error:#}"))
    }
}

/// An error with a code: `refusal!(NoSuchVolume, "there is no {name}")`.
macro_rules! refusal {
    ($code:ident, $($text:tt)+) => {
        $crate::support::refusal::ErrorCode::$code.with(format!($($text)+))
    };
}

/// Returns an error with a code unless the condition holds.
macro_rules! require {
    ($condition:expr, $code:ident, $($text:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::support::refusal::ErrorCode::$code.with(format!($($text)+)));
        }
    };
}

pub(crate) use {refusal, require};
