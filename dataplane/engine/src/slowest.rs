//! Times a volume's requests, and keeps the slowest of each heartbeat with its stages.

use std::time::SystemTime;

use tercet_protocol::{Decider, Instant, RequestKind, Submission};

use crate::VolumeCounters;

#[derive(Clone, Copy, Debug)]
pub struct SlowRequest {
    pub submission: Submission,
    /// To within a heartbeat.
    pub ended: SystemTime,
    pub latency_ns: u64,
    /// `None` if it waited for no replica's answer.
    pub stages: Option<Stages>,
}

#[derive(Clone, Copy, Debug)]
pub struct Stages {
    /// The replica whose answer completed the request.
    pub link: usize,
    /// The rest of the latency is that replica's own.
    pub network_ns: u64,
}

/// What is left of a round trip without the replica's own time.
#[inline]
pub(crate) fn network_ns(decider: Decider, received_at: Instant, is_loopback: bool) -> u64 {
    let round_trip =
        if is_loopback { 0 } else { received_at.0.saturating_sub(decider.submitted.0) };
    round_trip.saturating_sub(decider.spent.duration().as_nanos() as u64)
}

#[derive(Debug, Default)]
pub(crate) struct Slowest {
    latency_ns: u64,
    request: Option<(Submission, Option<Stages>)>,
}

impl Slowest {
    #[inline]
    pub(crate) fn record(
        &mut self,
        counters: &VolumeCounters,
        submission: Submission,
        now: Instant,
        stages: impl FnOnce() -> Option<Stages>,
    ) {
        let latency_ns = now.0.saturating_sub(submission.at.0);
        match submission.kind {
            RequestKind::Read => &counters.read,
            RequestKind::Write => &counters.write,
            RequestKind::Flush => &counters.flush,
        }
        .record(latency_ns);
        if latency_ns >= self.latency_ns {
            *self = Self { latency_ns, request: Some((submission, stages())) };
        }
    }

    /// Once a heartbeat.
    pub(crate) fn publish(&mut self, counters: &VolumeCounters) {
        if let Self { latency_ns, request: Some((submission, stages)) } = std::mem::take(self) {
            let ended = SystemTime::now();
            counters.slowest.force_push(SlowRequest { submission, ended, latency_ns, stages });
        }
    }
}
