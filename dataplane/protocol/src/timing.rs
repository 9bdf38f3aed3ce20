//! How long requests take, and where. No rule depends on any of it.

use std::time::Duration;

use crate::{Instant, Seq};

/// A replica reports a time in units of 2^this ns, so that 32 bits hold over four minutes.
const UNIT_BITS: u32 = 6;
const TIMES_KEPT: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RequestKind {
    /// A question about holes too.
    Read,
    /// A zeroing too.
    Write,
    Flush,
}

/// A request as it was submitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Submission {
    pub kind: RequestKind,
    pub offset: u64,
    pub length: u32,
    pub at: Instant,
}

/// How long a replica took over something, from its arrival there until the answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Spent(pub(crate) u32);

impl Spent {
    pub(crate) fn between(arrival: Instant, now: Instant) -> Self {
        Self((now.0.saturating_sub(arrival.0) >> UNIT_BITS).try_into().unwrap_or(u32::MAX))
    }

    pub fn duration(self) -> Duration {
        Duration::from_nanos(u64::from(self.0) << UNIT_BITS)
    }
}

/// A replica's answer that let a request complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decider {
    pub link: usize,
    pub spent: Spent,
    /// When the newest request that the answer covers was submitted, which `spent` is about.
    pub submitted: Instant,
}

/// When each of a stream's last writes came.
#[derive(Debug)]
pub(crate) struct Arrivals(Box<[Instant; TIMES_KEPT]>);

impl Arrivals {
    pub(crate) fn new() -> Self {
        Self(Box::new([Instant(0); _]))
    }

    #[inline]
    pub(crate) fn note(&mut self, seq: Seq, now: Instant) {
        self.0[seq.0 as usize % TIMES_KEPT] = now;
    }

    /// For a write that is no longer kept, the time of the oldest that is.
    #[inline]
    pub(crate) fn of(&self, seq: Seq, newest: Seq) -> Instant {
        self.0[seq.0.max(newest.0.saturating_sub(TIMES_KEPT as u64 - 1)) as usize % TIMES_KEPT]
    }
}

/// What a replica has been asked, since its process opened it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub reads: u64,
    /// Zeroings too.
    pub writes: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
}
