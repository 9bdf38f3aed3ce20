//! The passes over a volume that nobody asks for: a check when a replica needs one, and a scrub by
//! the clock. Each is what `verify --repair` does.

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

use super::{Life, Relay, Term};
use crate::catalog::{self, ScrubRecord};
use crate::config::{Rate, ScrubPeriod, Size};
use crate::status::ScrubStatus;
use crate::support::unix_ms;
use schedule::{Duty, Facts, Schedule};

/// How many passes of each kind a process runs at once.
const AT_ONCE: usize = 4;
const GENTLE_BYTES_PER_SECOND: u64 = 32 << 20;
/// The steady clock stands still while a machine is suspended, so the wall clock is asked too.
const WALL_CLOCK_EVERY: Duration = Duration::from_secs(600);
/// How often etcd hears of a scrub's progress.
const SHARE_EVERY: Duration = Duration::from_secs(10);

/// A process's permits for each [`Duty`].
pub(super) struct Permits([Semaphore; 3]);

impl Default for Permits {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Semaphore::new(AT_ONCE)))
    }
}

/// One term's state.
pub(super) struct Scrub {
    period: Cell<Option<Duration>>,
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
    pub(super) fn new(period: ScrubPeriod, records: [Option<ScrubRecord>; 2]) -> Self {
        let scrub = Self {
            period: Cell::new(period.get()),
            record: Cell::new(ScrubRecord::newest(records, now_unix_ms())),
            due_at: Cell::new(None),
            running: Cell::new(None),
            has_forgotten_damage: Cell::new(false),
        };
        scrub.follow_wall_clock();
        scrub
    }

    pub(super) fn record(&self) -> ScrubRecord {
        self.record.get()
    }

    /// The period may have been changed by a command or a config.
    pub(super) fn set_period(&self, period: ScrubPeriod) {
        if self.period.replace(period.get()) != period.get() {
            self.due_at.set(None);
            self.follow_wall_clock();
        }
    }

    /// The wall clock may bring a scrub forward, but never puts one off.
    fn follow_wall_clock(&self) {
        let left = self.period.get().map(|period| self.record().time_left(period, now_unix_ms()));
        let by_wall_clock = left.map(|left| Instant::now() + left);
        self.due_at.update(|due| due.into_iter().chain(by_wall_clock).min());
    }

    /// A pass that repairs has reached the volume's end.
    pub(super) fn note_finished(&self) {
        let finished = self.record().finished.saturating_add(1);
        let since_unix_ms = now_unix_ms();
        self.record.set(ScrubRecord { finished, since_unix_ms, ..ScrubRecord::default() });
        self.due_at.set(self.period.get().map(|period| Instant::now() + period));
    }

    pub(super) fn status(&self, verified_bytes: Option<u64>) -> ScrubStatus {
        let (record, running) = (self.record(), self.running.get().is_some());
        let every_ms = self.period.get().map(|period| period.as_millis() as u64);
        ScrubStatus {
            running,
            bytes_done: verified_bytes.filter(|_| running).or(record.offset).unwrap_or(0),
            last_finished_unix_ms: (record.finished > 0).then_some(record.since_unix_ms),
            due_unix_ms: every_ms.map(|every| record.since_unix_ms.saturating_add(every)),
            every_ms,
        }
    }
}

fn facts_of(term: &Term) -> Facts {
    let (scrub, status) = (&term.scrub, term.status.borrow());
    scrub.set_period(term.record().settings.scrub_every);
    let replicas = || status.iter().flat_map(|status| &status.replicas);
    let reasons = || {
        let current = replicas().filter(|replica| replica.state == ReplicaState::Current);
        current.filter_map(|replica| replica.needs_check)
    };
    let ScrubRecord { offset, is_summing, .. } = scrub.record();
    let unfinished =
        if is_summing { Some(Duty::Summing) } else { scrub.period.get().map(|_| Duty::Scrub) };
    Facts {
        is_free: term.life.get() == Life::OnCore
            && term.is_in(VolumeState::Serving)
            && !term.is_verify_wanted.get(),
        is_repairing: replicas().any(|replica| replica.state == ReplicaState::Repairing),
        needs_check: scrub.has_forgotten_damage.get()
            || reasons().any(|reason| reason != CheckReason::Unsummed),
        needs_sums: reasons().any(|reason| reason == CheckReason::Unsummed),
        unfinished: offset.and(unfinished),
        scrub_at: scrub.due_at.get(),
    }
}

/// Returns what is due, once that is no longer `present`.
async fn next_duty(schedule: &mut Schedule, term: &Term, present: Option<Duty>) -> Option<Duty> {
    loop {
        term.scrub.follow_wall_clock();
        let (facts, now) = (facts_of(term), Instant::now());
        let (duty, look_at) = schedule.decide(facts, term.scrub.running.get(), now);
        if duty != present {
            return duty;
        }
        let look_at = look_at.into_iter().fold(now + WALL_CLOCK_EVERY, Instant::min);
        _ = timeout_at(look_at, term.until(|| facts_of(term) != facts)).await;
    }
}

/// Runs for as long as the term lasts.
pub(super) async fn run(relay: Rc<Relay>, term: Rc<Term>) -> Result<()> {
    let mut schedule = Schedule::default();
    loop {
        let Some(duty) = next_duty(&mut schedule, &term, None).await else { continue };
        let _permit = tokio::select! {
            biased;
            _ = next_duty(&mut schedule, &term, Some(duty)) => continue,
            permit = relay.scrub_permits.0[duty as usize].acquire() => permit?,
        };
        let _verifying = term.verifying.lock().await;
        let passed = pass(&relay, &term, &mut schedule, duty).await;
        term.scrub.running.set(None);
        term.announce_change();
        // The volume has left its core.
        if passed.is_err() {
            return Ok(());
        }
    }
}

/// Ends early if something else is due.
async fn pass(relay: &Relay, term: &Term, schedule: &mut Schedule, duty: Duty) -> Result<()> {
    let (scrub, is_summing) = (&term.scrub, duty == Duty::Summing);
    let record = scrub.record();
    let resumes = duty != Duty::Check && record.is_summing == is_summing;
    let offset = record.offset.filter(|_| resumes).unwrap_or(0);
    let (cap, bytes_per_second) = (term.repair_rate.get(), rate_for(relay, term, duty));
    let given = term.record().settings.scrub_rate;
    if offset > 0 {
        term.log().info(format!("{}: the scrub goes on from {}", term.name(), Size(offset)));
    }
    term.pass_result.take();
    term.execute(VolumeCommand::Verify(Pass { mends: true, bytes_per_second, offset })).await?;
    scrub.running.set(Some(duty));
    let is_over = || {
        let offset = term.reported(|status| status.verified_bytes).flatten();
        if offset.is_some() && duty != Duty::Check {
            scrub.record.update(|record| ScrubRecord { offset, is_summing, ..record });
        }
        let has_new_rate = duty != Duty::Check && term.record().settings.scrub_rate != given;
        term.pass_result.get().is_some() || term.repair_rate.get() != cap || has_new_rate
    };
    tokio::select! {
        biased;
        () = term.until(is_over) => {}
        _ = next_duty(schedule, term, Some(duty)) => {}
    }
    term.execute(VolumeCommand::EndVerification).await?;
    let Some(partly) = term.pass_result.take() else { return Ok(()) };
    schedule.note_finished(duty, Instant::now());
    if offset == 0 {
        scrub.has_forgotten_damage.set(false);
    }
    // A scrub that an absent member kept from counting would start again without end.
    if duty != Duty::Check || partly == 0 {
        scrub.note_finished();
    }
    report(term, duty, partly);
    Ok(())
}

fn report(term: &Term, duty: Duty, partly: u64) {
    let mut cause = String::from(match duty {
        Duty::Check => "checked all data, as a replica needed",
        Duty::Summing => "compared all data, for its first checksums",
        Duty::Scrub => "checked all data",
    });
    if partly > 0 {
        cause += ", in part without some member";
    }
    if let Some(lost @ 1..) = term.reported(|status| status.damage.lost_bytes) {
        cause += &format!("; {} have no good copy", Size(lost));
    }
    info!("{}: scrubbed: {cause}", term.name());
    term.record_event(None, "scrubbed", Some(cause));
}

fn rate_for(relay: &Relay, term: &Term, duty: Duty) -> u64 {
    let cap = term.repair_rate.get().bytes_per_second();
    let by_default = || {
        let all = relay.terms.borrow().values().map(|other| needed_rate(other)).sum();
        default_rate(needed_rate(term), all)
    };
    match duty {
        Duty::Check => cap,
        _ => term
            .record()
            .settings
            .scrub_rate
            .map_or_else(by_default, Rate::bytes_per_second)
            .min(cap),
    }
}

/// A scrub's default rate, from what its volume needs and what all of the relay's need together.
fn default_rate(own: u64, all: u64) -> u64 {
    GENTLE_BYTES_PER_SECOND.max(own).max(all / AT_ONCE as u64)
}

/// The rate at which the volume's data is read within half of its scrub period.
fn needed_rate(term: &Term) -> u64 {
    let Some(period) = term.scrub.period.get() else { return 0 };
    let size = term.reported(|status| status.size_bytes).unwrap_or(0);
    let spaces = term.counters.links.iter().map(|counters| counters.space());
    let used = spaces.filter(|space| space.capacity > 0).map(|space| space.used).max();
    (used.unwrap_or(size).min(size) as f64 * 2.0 / period.as_secs_f64()) as u64
}

/// Keeps the record in etcd's catalogue, so that the next relay goes on from it.
pub(super) async fn share(relay: Rc<Relay>, term: Rc<Term>) -> Result<()> {
    loop {
        let is_news =
            || term.is_in(VolumeState::Serving) && term.record().scrub != Some(term.scrub.record());
        term.until(is_news).await;
        let record = term.scrub.record();
        // etcd is away, which the log has said. The next try is soon enough.
        _ = catalog::update(&relay, term.id, |stored| {
            stored.scrub = Some(record);
            Ok(())
        })
        .await;
        let has_finished = term.until(|| term.scrub.record().finished != record.finished);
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
