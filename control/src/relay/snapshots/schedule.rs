//! Takes a snapshot in each period, and deletes the oldest of its own. It goes by the settings and
//! the table alone, so the next relay goes on where this one has stopped.

use std::rc::Rc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use tercet_protocol::{Maker, Snapshot, SnapshotChange, Snapshots, VolumeId};
use tokio::time::{Instant, timeout};

use super::now_ns;
use crate::config::{SnapshotCount, SnapshotPeriod};
use crate::relay::{Relay, Term};

/// Overdue snapshots are spread over this time, since thousands may be found after an outage.
const CATCH_UP_WITHIN: Duration = Duration::from_secs(60);
const RETRY_LONGEST: Duration = Duration::from_secs(10);
/// A timer does not follow a change of the host's clock, so no sleep is longer than this.
const SLEEP_MAX: Duration = Duration::from_secs(600);

/// Divides time into periods. Each volume's begin at an offset of its own, so that volumes with one
/// setting do not all take their snapshots together.
#[derive(Clone, Copy)]
struct Periods {
    length_ns: u64,
    offset_ns: u64,
}

impl Periods {
    fn new(VolumeId(id): VolumeId, length: Duration) -> Self {
        let length_ns = length.as_nanos() as u64;
        Self { length_ns, offset_ns: (u128::from_le_bytes(id) % u128::from(length_ns)) as u64 }
    }

    fn number_at(self, time_ns: u64) -> u64 {
        time_ns.saturating_add(self.offset_ns) / self.length_ns
    }

    fn until_next(self, now_ns: u64) -> Duration {
        Duration::from_nanos(self.length_ns - (now_ns + self.offset_ns) % self.length_ns)
    }

    fn catch_up_delay(self) -> Duration {
        Duration::from_nanos(self.offset_ns % CATCH_UP_WITHIN.as_nanos() as u64)
    }

    /// A snapshot from a later period does not count, or one wrong clock could stop the schedule.
    fn is_due(self, table: &Snapshots, now_ns: u64) -> bool {
        let newest = scheduled(table).next_back();
        newest.is_none_or(|newest| self.number_at(newest.created_ns) != self.number_at(now_ns))
    }
}

fn scheduled(table: &Snapshots) -> impl DoubleEndedIterator<Item = &Snapshot> {
    table.list.iter().filter(|snapshot| snapshot.maker == Maker::Schedule)
}

/// Such as `auto-20270101T093000Z`, with a number after it if that name is taken.
fn name_at(table: &Snapshots, time_ns: u64) -> String {
    let time = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_nanos(time_ns));
    let plain = format!("auto-{}", time.to_string().replace(['-', ':'], ""));
    let mut names =
        [plain.clone()].into_iter().chain((2..).map(|count| format!("{plain}-{count}")));
    names.find(|name| table.named(name).is_none()).expect("a table is finite")
}

/// The schedule's settings, while it has any and may act.
fn orders(term: &Term) -> Option<(SnapshotPeriod, SnapshotCount)> {
    let settings = &term.record().settings;
    settings.snapshot_every.get()?;
    let may_act = term.snapshots().is_some_and(|table| term.check_writable(&table).is_ok());
    may_act.then_some((settings.snapshot_every, settings.snapshot_keep))
}

pub(in crate::relay) async fn keep_schedule(relay: Rc<Relay>, term: Rc<Term>) -> Result<()> {
    loop {
        term.until(|| orders(&term).is_some()).await;
        // Every volume has this task, so it must be small while it has nothing to do.
        Box::pin(follow(&relay, &term)).await;
        note_outcome(&term, Ok(()));
    }
}

/// Ends when the orders change.
async fn follow(relay: &Relay, term: &Term) {
    let given = orders(term);
    let Some((Some(length), keep)) = given.map(|(every, keep)| (every.get(), keep.get())) else {
        return;
    };
    let (periods, has_changed) = (Periods::new(term.id, length), || orders(term) != given);
    let catch_up = || periods.catch_up_delay().min(periods.until_next(now_ns()));
    let mut pause = catch_up();
    loop {
        _ = timeout(pause.min(SLEEP_MAX), term.until(has_changed)).await;
        if has_changed() {
            return;
        } else if !term.is_serving() {
            term.until(|| term.is_serving() || has_changed()).await;
            pause = catch_up();
            continue;
        }
        let (began, until_next) = (Instant::now(), periods.until_next(now_ns()));
        let outcome = take_and_prune(relay, term, periods, keep).await;
        pause = until_next.saturating_sub(began.elapsed());
        if outcome.is_err() {
            pause = pause.min(RETRY_LONGEST);
        }
        // An outage has its own state and events.
        if term.is_serving() {
            note_outcome(term, outcome);
        }
    }
}

/// Old snapshots go even if no new one could be taken, since they may be what is in its way.
async fn take_and_prune(relay: &Relay, term: &Term, periods: Periods, keep: usize) -> Result<()> {
    let take = |table: &Snapshots| {
        let created_ns = now_ns();
        let is_due = term.check_writable(table).is_ok() && periods.is_due(table, created_ns);
        let name = is_due.then(|| name_at(table, created_ns));
        Ok(name.map(|name| SnapshotChange::Create { name, created_ns, maker: Maker::Schedule }))
    };
    let taken = term.change_snapshots_with(take).await.map(drop);
    let surplus = |table: &Snapshots| {
        let may_prune = orders(term).is_some_and(|(_, now)| now.get() == keep);
        let mut old = scheduled(table).take(scheduled(table).count().saturating_sub(keep));
        let oldest = old.find(|it| relay.check_no_clone_needs(term.id, Some(&it.name)).is_ok());
        oldest.filter(|_| may_prune).map(|snapshot| SnapshotChange::Delete(snapshot.id))
    };
    while surplus(&*term.served_snapshots()?).is_some() {
        term.change_snapshots_with(|table| Ok(surplus(table))).await?;
    }
    taken
}

fn note_outcome(term: &Term, outcome: Result<()>) {
    let failure = outcome.err().map(|error| format!("{error:#}"));
    if term.snapshot_work.schedule_failure.replace(failure.clone()) == failure {
        return;
    }
    if let Some(cause) = failure {
        term.log().warn(format!("the schedule of snapshots has failed: {cause}"));
        term.record_event(None, "schedule-failed", Some(cause));
    }
    term.announce_change();
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);
    const HOUR_NS: u64 = HOUR.as_nanos() as u64;
    /// The start of 2027.
    const NOW_NS: u64 = 1_798_761_600_000_000_000;

    fn with(table: &Snapshots, created_ns: u64, maker: Maker) -> Snapshots {
        let name = name_at(table, created_ns);
        table.changed(SnapshotChange::Create { name, created_ns, maker }, 512).unwrap()
    }

    #[test]
    fn one_snapshot_is_due_in_each_period_whatever_users_take() {
        let periods = Periods::new(VolumeId([7; 16]), HOUR);
        let next_ns = NOW_NS + periods.until_next(NOW_NS).as_nanos() as u64;
        let table = with(&Snapshots::default(), NOW_NS, Maker::User);
        assert!(periods.is_due(&table, NOW_NS));
        let table = with(&table, NOW_NS, Maker::Schedule);
        assert!(!periods.is_due(&table, next_ns - 1));
        assert!(periods.is_due(&table, next_ns));
        assert_eq!(periods.until_next(next_ns), HOUR);
        let names = Vec::from_iter(table.list.iter().map(|snapshot| &*snapshot.name));
        assert_eq!(names, ["auto-20270101T000000Z", "auto-20270101T000000Z-2"]);
    }

    #[test]
    fn a_snapshot_from_a_wrong_clock_does_not_stop_the_schedule() {
        let periods = Periods::new(VolumeId([7; 16]), HOUR);
        let table = with(&Snapshots::default(), NOW_NS + 1000 * HOUR_NS, Maker::Schedule);
        assert!(periods.is_due(&table, NOW_NS));
        assert!(!periods.is_due(&with(&table, NOW_NS, Maker::Schedule), NOW_NS));
    }

    #[test]
    fn volumes_with_one_setting_take_turns() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut by_minute, mut overdue_by_second) = ([0; 61], [0; 60]);
        for _ in 0..10_000 {
            let periods = Periods::new(VolumeId(random.u128(..).to_le_bytes()), HOUR);
            by_minute[periods.until_next(NOW_NS).as_secs() as usize / 60] += 1;
            overdue_by_second[periods.catch_up_delay().as_secs() as usize] += 1;
        }
        assert!(by_minute.iter().chain(&overdue_by_second).all(|&count| count < 250));
    }
}
