//! Decides which pass over a volume is due. It does no I/O, and reads no clock.

use std::time::Duration;

use tokio::time::Instant;

/// Whoever has changed an image may not have finished.
const CHECK_DELAY: Duration = Duration::from_secs(5);
const RETRY_FIRST: Duration = Duration::from_secs(5);
const RETRY_FACTOR: u32 = 4;
const RETRY_LONGEST: Duration = Duration::from_secs(3600);

/// The most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Duty {
    /// A pass for a replica that is damaged or was changed. It always starts from 0.
    Check,
    /// A scrub that gives a replica its first checksums.
    Summing,
    Scrub,
}

/// All that the choice depends on, but time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Facts {
    /// The volume serves, and no `verify` wants it.
    pub is_free: bool,
    pub is_repairing: bool,
    pub needs_check: bool,
    pub needs_sums: bool,
    /// What an interrupted pass was for, if that is still wanted.
    pub unfinished: Option<Duty>,
    pub scrub_at: Option<Instant>,
}

/// A reason for a pass, which the pass should end.
#[derive(Debug, Default)]
struct Need {
    due_at: Option<Instant>,
    passes: u32,
}

impl Need {
    fn follow(&mut self, is_there: bool, first_at: Instant) {
        if is_there {
            self.due_at.get_or_insert(first_at);
        } else {
            *self = Self::default();
        }
    }

    fn back_off(&mut self, now: Instant) {
        let pause = RETRY_FIRST.saturating_mul(RETRY_FACTOR.saturating_pow(self.passes));
        self.due_at = Some(now + pause.min(RETRY_LONGEST));
        self.passes = self.passes.saturating_add(1);
    }
}

#[derive(Debug, Default)]
pub(super) struct Schedule {
    check: Need,
    sums: Need,
}

impl Schedule {
    /// What is to run now, and when time alone may change that.
    pub(super) fn decide(
        &mut self,
        facts: Facts,
        running: Option<Duty>,
        now: Instant,
    ) -> (Option<Duty>, Option<Instant>) {
        self.check.follow(facts.needs_check, now + CHECK_DELAY);
        self.sums.follow(facts.needs_sums, now);
        let times = [self.check.due_at, self.sums.due_at, facts.scrub_at];
        let [check, sums, scrub] = times.map(|time| time.is_some_and(|time| time <= now));
        let duty = match () {
            () if !facts.is_free => None,
            () if check => Some(Duty::Check),
            // Only an unbroken pass vouches for the checksums, so a repair does not pause it.
            () if running == Some(Duty::Summing) => running,
            () if facts.is_repairing => None,
            () if sums => Some(Duty::Summing),
            () => facts.unfinished.or(scrub.then_some(Duty::Scrub)),
        };
        (duty, times.into_iter().flatten().filter(|&time| time > now).min())
    }

    /// The replicas report a moment later whether the pass has ended their need.
    pub(super) fn note_finished(&mut self, duty: Duty, now: Instant) {
        match duty {
            Duty::Check => self.check.back_off(now),
            Duty::Summing => self.sums.back_off(now),
            Duty::Scrub => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn free() -> Facts {
        Facts { is_free: true, ..Facts::default() }
    }

    #[test]
    fn a_check_waits_for_the_writer_and_backs_off_until_its_need_has_gone() {
        let (mut schedule, mut now) = (Schedule::default(), Instant::now());
        let changed = Facts { needs_check: true, ..free() };
        for seconds in [5, 5, 20, 80, 320, 1280, 3600, 3600] {
            let due = now + Duration::from_secs(seconds);
            assert_eq!(schedule.decide(changed, None, now), (None, Some(due)));
            now = due;
            assert_eq!(schedule.decide(changed, None, now).0, Some(Duty::Check));
            schedule.note_finished(Duty::Check, now);
        }
        assert_eq!(schedule.decide(free(), None, now), (None, None));
        assert_eq!(schedule.decide(changed, None, now), (None, Some(now + CHECK_DELAY)));
    }

    #[test]
    fn a_scrub_gives_way_to_repairs_to_verify_and_to_first_checksums() {
        let now = Instant::now();
        let decide = |facts, running| Schedule::default().decide(facts, running, now).0;
        let (due, scrub) = (Facts { scrub_at: Some(now), ..free() }, Some(Duty::Scrub));
        assert_eq!(decide(due, None), scrub);
        assert_eq!(decide(Facts { scrub_at: Some(now + RETRY_FIRST), ..due }, None), None);
        assert_eq!(decide(Facts { unfinished: scrub, ..free() }, None), scrub);
        assert_eq!(decide(Facts { is_free: false, ..due }, scrub), None);
        let (repairing, summing) = (Facts { is_repairing: true, ..due }, Some(Duty::Summing));
        assert_eq!(decide(repairing, scrub), None);
        assert_eq!(decide(repairing, summing), summing);
        assert_eq!(decide(Facts { needs_sums: true, ..due }, scrub), summing);
    }
}
