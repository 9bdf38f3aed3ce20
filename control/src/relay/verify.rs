//! `tercet verify`: runs one pass on the volume's core, and gathers what it finds into ranges.

use std::collections::BTreeMap;

use anyhow::Result;
use tercet_engine::VolumeCommand;
use tercet_protocol::{CHUNK_BYTES, Mismatch, Pass, ReplicaState};

use super::Term;
use crate::config::{Rate, Size};
use crate::runtime::Caller;
use crate::status::verification::{Outcome, Range, Report};
use crate::support::refusal::require;
use crate::support::word;

const RANGES_MAX: usize = 100_000;
const RANGES_RECORDED_MAX: usize = 20;

#[derive(Default)]
pub(super) struct Findings {
    ranges: BTreeMap<u64, Range>,
    mended_bytes: u64,
    differing_bytes: u64,
}

impl Findings {
    /// Chunks come nearly in order, so one may join the range before it, after it, or both.
    pub(super) fn add(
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

pub(super) async fn run(
    caller: &Caller,
    term: &Term,
    mends: bool,
    rate: Option<Rate>,
) -> Result<Report> {
    term.check_serving()?;
    require!(
        !term.is_verify_wanted.replace(true),
        Busy,
        "{} is being verified already",
        term.name()
    );
    term.announce_change();
    let verifying = term.verifying.lock().await;
    term.pass_result.take();
    term.findings.replace(Some(Findings::default()));
    let passed = pass(caller, term, mends, rate.unwrap_or_else(|| term.repair_rate.get())).await;
    _ = term.execute(VolumeCommand::EndVerification).await;
    let Findings { ranges, mended_bytes, differing_bytes } =
        term.findings.take().unwrap_or_default();
    let partly_compared_chunks = term.pass_result.take();
    if mends && partly_compared_chunks == Some(0) {
        term.scrub.has_forgotten_damage.set(false);
        term.scrub.note_finished();
    }
    drop(verifying);
    term.is_verify_wanted.set(false);
    term.announce_change();
    for Range { offset, length, replicas, outcome } in ranges.values().take(RANGES_RECORDED_MAX) {
        let cause =
            format!("{length} bytes at {offset} on {}: {}", replicas.join(", "), word(outcome));
        term.record_event(None, "mismatch", Some(cause));
    }
    passed?;
    let size_bytes = term.reported(|status| status.size_bytes).unwrap_or(0);
    let partly_compared_bytes =
        size_bytes.min(partly_compared_chunks.unwrap_or(0) * u64::from(CHUNK_BYTES));
    let losses = term.links().into_iter().filter_map(|link| term.report_of(&link));
    let lost_snapshot_blocks =
        losses.map(|replica| replica.lost_snapshot_blocks).max().unwrap_or(0);
    let mut summary = format!("{} differ, {} mended", Size(differing_bytes), Size(mended_bytes));
    if lost_snapshot_blocks > 0 {
        summary += &format!("; blocks of snapshots that are lost: {lost_snapshot_blocks}");
    }
    term.record_event(None, "verified", Some(summary));
    let (volume, ranges) = (term.name().to_string(), ranges.into_values().collect());
    Ok(Report {
        volume,
        size_bytes,
        partly_compared_bytes,
        mended_bytes,
        differing_bytes,
        lost_snapshot_blocks,
        ranges,
    })
}

async fn pass(caller: &Caller, term: &Term, mends: bool, rate: Rate) -> Result<()> {
    let name = term.name();
    let repair = || {
        let link = term
            .links()
            .into_iter()
            .find(|link| term.replica_state(link) == ReplicaState::Repairing)?;
        Some(format!("{name}: waiting for the repair of {}", link.address))
    };
    term.wait(caller, repair).await?;
    term.execute(VolumeCommand::Verify(Pass {
        mends,
        bytes_per_second: rate.bytes_per_second(),
        offset: 0,
    }))
    .await?;
    let progress = || {
        let findings = term.findings.borrow();
        let findings = findings.as_ref().filter(|_| term.pass_result.get().is_none())?;
        let (done, all) = term
            .reported(|status| (status.verified_bytes.unwrap_or(0), status.size_bytes))
            .unwrap_or_default();
        let waiting =
            term.check_serving().err().map_or_else(String::new, |error| format!("; {error}"));
        let found = Size(findings.differing_bytes + findings.mended_bytes);
        Some(format!(
            "{name}: compared {} of {}, and {found} differed{waiting}",
            Size(done),
            Size(all)
        ))
    };
    term.wait(caller, progress).await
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
