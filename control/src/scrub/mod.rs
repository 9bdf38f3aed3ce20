//! The passes over a volume that nobody asks for: a check when a replica needs one, and a scrub by
//! the clock. Each is what `verify --repair` does.

mod record;
mod schedule;

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use tercet_engine::VolumeCommand;
use tercet_protocol::{CheckReason, Pass, ReplicaState, VolumeState};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};
use tracing::info;

use crate::catalogue::Publish;
use crate::config::{Rate, ScrubPeriod, Size};
use crate::node::Node;
use crate::status::{ScrubStatus, unix_ms};
use crate::volume::{Life, Volume};
pub(crate) use record::ScrubRecord;
use schedule::{Duty, Facts, Schedule};

/// How many passes of each kind a process runs at once.
const AT_ONCE: usize = 4;
const GENTLE_BYTES_PER_SECOND: u64 = 32 << 20;
/// The steady clock stands still while a machine is suspended, so the wall clock is asked too.
const WALL_CLOCK_EVERY: Duration = Duration::from_secs(600);
/// How often etcd hears of a scrub's progress.
const SHARE_EVERY: Duration = Duration::from_secs(10);

/// A process's permits for each [`Duty`].
pub(crate) struct Permits([Semaphore; 3]);

impl Default for Permits {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Semaphore::new(AT_ONCE)))
    }
}

/// One term's state.
pub(crate) struct Scrub {
    period: Option<Duration>,
    record: Cell<ScrubRecord>,
    /// When the next is due, by the steady clock.
    due_at: Cell<Option<Instant>>,
    running: Cell<Option<Duty>>,
    /// An earlier term knew of more damage than it could note, and no pass has found that again.
    pub has_forgotten_damage: Cell<bool>,
}

fn now_unix_ms() -> u64 {
    unix_ms(SystemTime::now())
}

impl Scrub {
    /// `records` are this relay's own and the catalogue's.
    pub(crate) fn new(period: ScrubPeriod, records: [Option<ScrubRecord>; 2]) -> Self {
        let scrub = Self {
            period: period.get(),
            record: Cell::new(ScrubRecord::newest(records, now_unix_ms())),
            due_at: Cell::new(None),
            running: Cell::new(None),
            has_forgotten_damage: Cell::new(false),
        };
        scrub.follow_wall_clock();
        scrub
    }

    pub(crate) fn record(&self) -> ScrubRecord {
        self.record.get()
    }

    /// The wall clock may bring a scrub forward, but never puts one off.
    fn follow_wall_clock(&self) {
        let left = self.period.map(|period| self.record().time_left(period, now_unix_ms()));
        let by_wall_clock = left.map(|left| Instant::now() + left);
        self.due_at.update(|due| due.into_iter().chain(by_wall_clock).min());
    }

    /// A pass that mends has reached the volume's end.
    pub(crate) fn note_finished(&self) {
        let finished = self.record().finished.saturating_add(1);
        let since_unix_ms = now_unix_ms();
        self.record.set(ScrubRecord { finished, since_unix_ms, ..ScrubRecord::default() });
        self.due_at.set(self.period.map(|period| Instant::now() + period));
    }

    pub(crate) fn status(&self, verified_bytes: Option<u64>) -> ScrubStatus {
        let (record, running) = (self.record(), self.running.get().is_some());
        let every_ms = self.period.map(|period| period.as_millis() as u64);
        ScrubStatus {
            running,
            bytes_done: verified_bytes.filter(|_| running).or(record.offset).unwrap_or(0),
            last_finished_unix_ms: (record.finished > 0).then_some(record.since_unix_ms),
            due_unix_ms: every_ms.map(|every| record.since_unix_ms.saturating_add(every)),
            every_ms,
        }
    }
}

fn facts_of(volume: &Volume) -> Facts {
    let (scrub, status) = (&volume.scrub, volume.status.borrow());
    let replicas = || status.iter().flat_map(|status| &status.replicas);
    let reasons = || {
        let current = replicas().filter(|replica| replica.state == ReplicaState::Current);
        current.filter_map(|replica| replica.needs_check)
    };
    let ScrubRecord { offset, is_summing, .. } = scrub.record();
    let unfinished =
        if is_summing { Some(Duty::Summing) } else { scrub.period.map(|_| Duty::Scrub) };
    Facts {
        is_free: volume.life.get() == Life::OnCore
            && volume.is_in(VolumeState::Serving)
            && !volume.is_verify_wanted.get(),
        is_repairing: replicas().any(|replica| replica.state == ReplicaState::Repairing),
        needs_check: scrub.has_forgotten_damage.get()
            || reasons().any(|reason| reason != CheckReason::Unsummed),
        needs_sums: reasons().any(|reason| reason == CheckReason::Unsummed),
        unfinished: offset.and(unfinished),
        scrub_at: scrub.due_at.get(),
    }
}

/// Returns what is due, once that is no longer `present`.
async fn next_duty(
    schedule: &mut Schedule,
    volume: &Volume,
    present: Option<Duty>,
) -> Option<Duty> {
    loop {
        volume.scrub.follow_wall_clock();
        let (facts, now) = (facts_of(volume), Instant::now());
        let (duty, look_at) = schedule.decide(facts, volume.scrub.running.get(), now);
        if duty != present {
            return duty;
        }
        let look_at = look_at.into_iter().fold(now + WALL_CLOCK_EVERY, Instant::min);
        _ = timeout_at(look_at, volume.until(|| facts_of(volume) != facts)).await;
    }
}

/// Runs for as long as the term lasts.
pub(crate) async fn run(node: Rc<Node>, volume: Rc<Volume>) -> Result<()> {
    let mut schedule = Schedule::default();
    loop {
        let Some(duty) = next_duty(&mut schedule, &volume, None).await else { continue };
        let _permit = tokio::select! {
            biased;
            _ = next_duty(&mut schedule, &volume, Some(duty)) => continue,
            permit = node.scrub_permits.0[duty as usize].acquire() => permit?,
        };
        let _verifying = volume.verifying.lock().await;
        let passed = pass(&node, &volume, &mut schedule, duty).await;
        volume.scrub.running.set(None);
        node.announce_change_of(&volume);
        // The volume has left its core.
        if passed.is_err() {
            return Ok(());
        }
    }
}

/// Ends early if something else is due.
async fn pass(node: &Node, volume: &Volume, schedule: &mut Schedule, duty: Duty) -> Result<()> {
    let (scrub, is_summing) = (&volume.scrub, duty == Duty::Summing);
    let record = scrub.record();
    let resumes = duty != Duty::Check && record.is_summing == is_summing;
    let offset = record.offset.filter(|_| resumes).unwrap_or(0);
    let (cap, bytes_per_second) = (volume.repair_rate.get(), rate_for(node, volume, duty));
    if offset > 0 {
        node.throttle.info(format!("{}: the scrub goes on from {}", volume.name(), Size(offset)));
    }
    volume.pass_result.take();
    volume
        .order(node, VolumeCommand::Verify(Pass { mends: true, bytes_per_second, offset }))
        .await??;
    scrub.running.set(Some(duty));
    let is_over = || {
        let offset = volume.reported(|status| status.verified_bytes).flatten();
        if offset.is_some() && duty != Duty::Check {
            scrub.record.update(|record| ScrubRecord { offset, is_summing, ..record });
        }
        volume.pass_result.get().is_some() || volume.repair_rate.get() != cap
    };
    tokio::select! {
        biased;
        () = volume.until(is_over) => {}
        _ = next_duty(schedule, volume, Some(duty)) => {}
    }
    volume.order(node, VolumeCommand::EndVerification).await??;
    let Some(partly) = volume.pass_result.take() else { return Ok(()) };
    schedule.note_finished(duty, Instant::now());
    if offset == 0 {
        scrub.has_forgotten_damage.set(false);
    }
    // A scrub that an absent member kept from counting would start again without end.
    if duty != Duty::Check || partly == 0 {
        scrub.note_finished();
    }
    report(node, volume, duty, partly);
    Ok(())
}

fn report(node: &Node, volume: &Volume, duty: Duty, partly: u64) {
    let mut cause = String::from(match duty {
        Duty::Check => "checked all data, as a replica needed",
        Duty::Summing => "compared all data, for its first checksums",
        Duty::Scrub => "checked all data",
    });
    if partly > 0 {
        cause += ", in part without some member";
    }
    if let Some(lost @ 1..) = volume.reported(|status| status.damage.lost_bytes) {
        cause += &format!("; {} have no good copy", Size(lost));
    }
    info!("{}: scrubbed: {cause}", volume.name());
    volume.record(node, None, "scrubbed", Some(cause));
}

fn rate_for(node: &Node, volume: &Volume, duty: Duty) -> u64 {
    let cap = volume.repair_rate.get().bytes_per_second();
    let by_default = || {
        let all = node.volumes.borrow().values().map(|other| needed_rate(other)).sum();
        default_rate(needed_rate(volume), all)
    };
    match duty {
        Duty::Check => cap,
        _ => volume.config.scrub_rate.map_or_else(by_default, Rate::bytes_per_second).min(cap),
    }
}

/// From the rates that one volume needs, and that all of the relay's need together.
fn default_rate(own: u64, all: u64) -> u64 {
    GENTLE_BYTES_PER_SECOND.max(own).max(all / AT_ONCE as u64)
}

/// At which its data is read within half its period.
fn needed_rate(volume: &Volume) -> u64 {
    let Some(period) = volume.scrub.period else { return 0 };
    let size = volume.reported(|status| status.size_bytes).unwrap_or(0);
    let spaces = volume.counters.links.iter().map(|counters| counters.space());
    let used = spaces.filter(|space| space.capacity > 0).map(|space| space.used).max();
    (used.unwrap_or(size).min(size) as f64 * 2.0 / period.as_secs_f64()) as u64
}

/// Keeps the record in etcd's catalogue, so that the next relay goes on from it.
pub(crate) async fn share(node: Rc<Node>, volume: Rc<Volume>) -> Result<()> {
    loop {
        let is_news = || {
            let shared = node.ledger.look(volume.name(), |known| known?.scrub);
            volume.is_in(VolumeState::Serving) && shared != Some(volume.scrub.record())
        };
        volume.until(is_news).await;
        let record = volume.scrub.record();
        // The term is ending, or the ledger's disk fails, which its other writers report.
        _ = volume.amend(&node, Publish::Later, |known| known.scrub = Some(record)).await;
        let has_finished = volume.until(|| volume.scrub.record().finished != record.finished);
        _ = tokio::time::timeout(SHARE_EVERY, has_finished).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_rate_is_gentle_unless_the_period_demands_more() {
        let gentle = GENTLE_BYTES_PER_SECOND;
        assert_eq!(default_rate(1, 1000), gentle);
        assert_eq!(default_rate(3 * gentle, 3 * gentle), 3 * gentle);
        assert_eq!(default_rate(1, 5 * AT_ONCE as u64 * gentle), 5 * gentle);
    }
}
