//! A volume's slowest recent requests, from what its core has sampled.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::time::Duration;

use super::Term;
use crate::status::SlowRequest;
use crate::support::unix_ms;

const SHOWN_MAX: usize = 8;
const SHOWN_FOR: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Samples(RefCell<Vec<tercet_engine::SlowRequest>>);

/// The slowest first.
pub(super) fn of(term: &Term) -> Vec<SlowRequest> {
    let mut samples = term.slowest.0.borrow_mut();
    samples.extend(std::iter::from_fn(|| term.counters.slowest.pop()));
    samples.retain(|sample| sample.ended.elapsed().is_ok_and(|age| age < SHOWN_FOR));
    samples.sort_by_key(|sample| Reverse(sample.latency_ns));
    let describe = |&tercet_engine::SlowRequest { submission, ended, latency_ns, stages }| {
        let network_ns = stages.map(|stages| stages.network_ns.min(latency_ns));
        let link = stages.and_then(|stages| term.link_in(stages.link));
        SlowRequest {
            kind: submission.kind,
            offset: submission.offset,
            length: submission.length,
            unix_ms: unix_ms(ended),
            latency_ns,
            replica: link.map(|link| link.address.to_string()),
            disk_ns: network_ns.map(|network_ns| latency_ns - network_ns),
            network_ns,
        }
    };
    samples.iter().take(SHOWN_MAX).map(describe).collect()
}
