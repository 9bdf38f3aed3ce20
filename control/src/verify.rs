//! `tercet verify`: runs one pass on the volume's core, and gathers what it finds into ranges.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tercet_engine::VolumeCommand;
pub use tercet_protocol::Outcome;
use tercet_protocol::{CHUNK_BYTES, Mismatch, Pass, ReplicaState};

use crate::admin::Caller;
use crate::config::{Rate, Size};
use crate::node::Node;
use crate::status::word;
use crate::volume::Volume;

const RANGES_MAX: usize = 100_000;
const RANGES_RECORDED_MAX: usize = 20;

/// Its field names are the JSON's, and so a promise to users.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub volume: String,
    pub size_bytes: u64,
    /// Compared without some member, which was not current.
    pub partly_compared_bytes: u64,
    pub mended_bytes: u64,
    /// They still do.
    pub differing_bytes: u64,
    /// In order. The totals also count what lies beyond the limit on these.
    pub ranges: Vec<Range>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Range {
    pub offset: u64,
    pub length: u64,
    /// Those whose copy was bad.
    pub replicas: Vec<String>,
    pub outcome: Outcome,
}

#[derive(Default)]
pub(crate) struct Findings {
    ranges: BTreeMap<u64, Range>,
    mended_bytes: u64,
    differing_bytes: u64,
}

impl Findings {
    /// Chunks come nearly in order, so one may join the range before it, after it, or both.
    pub(crate) fn add(
        &mut self,
        Mismatch { offset, length, outcome, .. }: Mismatch,
        replicas: Vec<String>,
    ) {
        let mut range = Range { offset, length: length.into(), replicas, outcome };
        *(if outcome == Outcome::Mended {
            &mut self.mended_bytes
        } else {
            &mut self.differing_bytes
        }) += range.length;
        let before = self.ranges.range(..offset).next_back().map(|(&start, _)| start);
        for start in before.into_iter().chain([offset + range.length]) {
            let joins = |other: &Range| {
                (other.outcome, &other.replicas) == (outcome, &range.replicas)
                    && (start > offset || start + other.length == offset)
            };
            if self.ranges.get(&start).is_some_and(joins) {
                range.length += self.ranges.remove(&start).map_or(0, |other| other.length);
                range.offset = range.offset.min(start);
            }
        }
        if self.ranges.len() < RANGES_MAX {
            self.ranges.insert(range.offset, range);
        }
    }
}

pub(crate) async fn run(
    node: &Node,
    caller: &Caller,
    volume: &Volume,
    mends: bool,
    rate: Option<Rate>,
) -> Result<Report> {
    volume.check_serving()?;
    ensure!(!volume.is_verify_wanted.replace(true), "{} is being verified already", volume.name());
    node.announce_change_of(volume);
    let verifying = volume.verifying.lock().await;
    volume.pass_result.take();
    volume.findings.replace(Some(Findings::default()));
    let passed =
        pass(node, caller, volume, mends, rate.unwrap_or_else(|| volume.repair_rate.get())).await;
    _ = volume.order(node, VolumeCommand::EndVerification).await;
    let Findings { ranges, mended_bytes, differing_bytes } =
        volume.findings.take().unwrap_or_default();
    let partly_compared_chunks = volume.pass_result.take();
    if mends && partly_compared_chunks == Some(0) {
        volume.scrub.has_forgotten_damage.set(false);
        volume.scrub.note_finished();
    }
    drop(verifying);
    volume.is_verify_wanted.set(false);
    node.announce_change_of(volume);
    for Range { offset, length, replicas, outcome } in ranges.values().take(RANGES_RECORDED_MAX) {
        let cause =
            format!("{length} bytes at {offset} on {}: {}", replicas.join(", "), word(outcome));
        volume.record(node, None, "mismatch", Some(cause));
    }
    passed?;
    let size_bytes = volume.reported(|status| status.size_bytes).unwrap_or(0);
    let partly_compared_bytes =
        size_bytes.min(partly_compared_chunks.unwrap_or(0) * u64::from(CHUNK_BYTES));
    let summary = format!("{} differ, {} mended", Size(differing_bytes), Size(mended_bytes));
    volume.record(node, None, "verified", Some(summary));
    let (volume, ranges) = (volume.name().to_string(), ranges.into_values().collect());
    Ok(Report { volume, size_bytes, partly_compared_bytes, mended_bytes, differing_bytes, ranges })
}

async fn pass(
    node: &Node,
    caller: &Caller,
    volume: &Volume,
    mends: bool,
    rate: Rate,
) -> Result<()> {
    let name = volume.name();
    let repair = || {
        let link = volume
            .links()
            .into_iter()
            .find(|link| volume.replica_state(link) == ReplicaState::Repairing)?;
        Some(format!("{name}: waiting for the repair of {}", link.address))
    };
    caller.wait_with(node, volume, repair).await?;
    volume
        .order(
            node,
            VolumeCommand::Verify(Pass {
                mends,
                bytes_per_second: rate.bytes_per_second(),
                offset: 0,
            }),
        )
        .await??;
    let progress = || {
        let findings = volume.findings.borrow();
        let findings = findings.as_ref().filter(|_| volume.pass_result.get().is_none())?;
        let (done, all) = volume
            .reported(|status| (status.verified_bytes.unwrap_or(0), status.size_bytes))
            .unwrap_or_default();
        let waiting =
            volume.check_serving().err().map_or_else(String::new, |error| format!("; {error}"));
        let found = Size(findings.differing_bytes + findings.mended_bytes);
        Some(format!(
            "{name}: compared {} of {}, and {found} differed{waiting}",
            Size(done),
            Size(all)
        ))
    };
    caller.wait_with(node, volume, progress).await
}

#[cfg(test)]
mod tests {
    use tercet_protocol::Links;

    use super::*;

    #[test]
    fn neighbours_join_in_any_order_unless_they_differ_in_other_ways() {
        let mut findings = Findings::default();
        for (offset, replica) in [(20, "a"), (0, "a"), (10, "a"), (30, "b"), (50, "b")] {
            let mismatch = Mismatch {
                offset,
                length: 10,
                links: Links::default(),
                outcome: Outcome::Differs,
                is_verified: true,
                is_news: true,
            };
            findings.add(mismatch, vec![replica.into()]);
        }
        let ranges: Vec<_> =
            findings.ranges.values().map(|range| (range.offset, range.length)).collect();
        assert_eq!((ranges, findings.differing_bytes), (vec![(0, 30), (30, 10), (50, 10)], 50));
    }
}
