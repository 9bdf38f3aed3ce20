//! Keeps one load on a volume, and times each request.

use std::time::Duration;

use anyhow::{Context, Result};
use tercet_control::config::Cores;

use super::content;
use super::flags::{Flags, Load};
use super::history::WriteHistory;
use super::queue::{Operation, Queue, Slots};
use super::target::Target;
use crate::latency::Latencies;
use crate::stopwatch::{Stopwatch, nanoseconds};

/// A sleep may overrun by this much, so the last of a wait for a due time is spent polling.
const SLEEP_SLACK_NS: u64 = 2_000_000;
/// How often a wait looks for an interruption.
const SLEEP_MAX_NS: u64 = 100_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Read,
    Write,
    Flush,
}

struct Pending {
    kind: Kind,
    offset: u64,
    since: u64,
}

#[derive(Default)]
pub(super) struct Tally {
    pub reads: Latencies,
    pub writes: Latencies,
    pub flushes: Latencies,
    pub seconds: f64,
    /// Due at `--rate`, but not sent even in twice the time.
    pub unsent: u64,
    pub empty_reads: u64,
}

/// When requests are to be sent.
struct Schedule {
    start: u64,
    length: u64,
    rate: Option<u64>,
    sent: u64,
}

impl Schedule {
    /// `None` once there are no more. Falling behind never moves the later ones, which would hide
    /// a stall from all but the requests that were in flight.
    fn next_due(&self, now: u64) -> Option<u64> {
        let due = match self.rate {
            None if self.sent == 0 => self.start,
            None => now,
            Some(rate) => {
                self.start + (u128::from(self.sent) * 1_000_000_000 / u128::from(rate)) as u64
            }
        };
        (self.sent == 0 || (due < self.start + self.length && now < self.start + 2 * self.length))
            .then_some(due)
    }

    fn unsent(&self) -> u64 {
        let all =
            (u128::from(self.length) * u128::from(self.rate.unwrap_or(0))).div_ceil(1_000_000_000);
        (all as u64).saturating_sub(self.sent)
    }
}

pub(super) struct Generator<'a> {
    target: &'a Target,
    flags: &'a Flags,
    load: Load,
    history: Option<&'a mut WriteHistory>,
    queue: Box<dyn Queue>,
    /// The free slots. They are apart, so that what was read is never written.
    for_reads: Vec<usize>,
    for_writes: Vec<usize>,
    /// By slot.
    pending: Vec<Option<Pending>>,
    in_flight: usize,
    blocks: u64,
    next_block: u64,
    unflushed: u64,
    dice: fastrand::Rng,
    watch: Stopwatch,
}

impl<'a> Generator<'a> {
    pub(super) fn new(
        target: &'a Target,
        flags: &'a Flags,
        load: Load,
        span: u64,
        history: Option<&'a mut WriteHistory>,
    ) -> Result<Self> {
        let [reads, writes] = [load.read_percent > 0, load.read_percent < 100]
            .map(|has| usize::from(has) * load.depth);
        let count = reads + writes;
        let mut queue = target.queue(Slots { count, bytes: load.bs })?;
        (reads..count).for_each(|slot| content::fill(queue.buffer(slot), || fastrand::u64(..)));
        Ok(Self {
            target,
            flags,
            load,
            history,
            queue,
            for_reads: (0..reads).collect(),
            for_writes: (reads..count).collect(),
            pending: (0..count).map(|_| None).collect(),
            in_flight: 0,
            blocks: span / load.bs as u64,
            next_block: 0,
            unflushed: 0,
            dice: fastrand::Rng::new(),
            watch: Stopwatch::start(),
        })
    }

    /// Sends for this long, and then waits for every answer.
    pub(super) fn run(&mut self, length: Duration) -> Result<Tally> {
        let (mut tally, spin) =
            (Tally::default(), self.flags.common.spin().map_or(u64::MAX, nanoseconds));
        let shares_cpu = self.flags.common.cores == Some(Cores::Any);
        let mut now = self.watch.read();
        let mut schedule =
            Schedule { start: now, length: nanoseconds(length), rate: self.load.rate, sent: 0 };
        let mut last_work = now;
        loop {
            let has_room = self.in_flight < self.load.depth;
            let due = if has_room { schedule.next_due(now) } else { None };
            if let Some(due) = due.filter(|&due| due <= now) {
                schedule.sent += u64::from(self.submit(self.load.rate.map(|_| due)) != Kind::Flush);
                last_work = now;
                continue;
            } else if due.is_none() && self.in_flight == 0 {
                break;
            }
            let timeout =
                if now - last_work < spin { Duration::ZERO } else { Self::free_time(due, now) };
            if self.in_flight == 0 && !timeout.is_zero() {
                std::thread::sleep(timeout);
            }
            let completion =
                self.queue.poll(if self.in_flight > 0 { timeout } else { Duration::ZERO })?;
            now = self.watch.read().max(now);
            match completion {
                Some((slot, result)) => {
                    self.complete(slot, result, now, &mut tally)?;
                    last_work = now;
                }
                None => {
                    let silence = if self.in_flight > 0 { now - last_work } else { 0 };
                    self.target.check_silence(Duration::from_nanos(silence))?;
                    if shares_cpu { std::thread::yield_now() } else { std::hint::spin_loop() }
                }
            }
        }
        tally.seconds = (now - schedule.start).max(schedule.length) as f64 / 1e9;
        tally.unsent = schedule.unsent();
        Ok(tally)
    }

    /// How long it may sleep.
    fn free_time(due: Option<u64>, now: u64) -> Duration {
        let free = due.map_or(SLEEP_MAX_NS, |due| (due - now).saturating_sub(SLEEP_SLACK_NS));
        Duration::from_nanos(free.min(SLEEP_MAX_NS))
    }

    fn next_offset(&mut self) -> u64 {
        if self.load.is_random() {
            self.next_block = self.dice.u64(..self.blocks);
        }
        loop {
            let offset = self.next_block * self.load.bs as u64;
            self.next_block =
                if self.next_block + 1 < self.blocks { self.next_block + 1 } else { 0 };
            if !self.history.as_ref().is_some_and(|history| history.is_in_flight(offset)) {
                return offset;
            }
        }
    }

    fn submit(&mut self, due: Option<u64>) -> Kind {
        const SPARE: &str = "there is a slot for each request in flight";
        let is_flush = Some(self.unflushed) == self.flags.flush_every;
        let offset = if is_flush { 0 } else { self.next_offset() };
        let (slot, kind, operation) = if is_flush {
            self.unflushed = 0;
            (self.for_writes.pop().expect(SPARE), Kind::Flush, Operation::Flush)
        } else if self.dice.u8(..100) < self.load.read_percent {
            (self.for_reads.pop().expect(SPARE), Kind::Read, Operation::Read { offset })
        } else {
            let slot = self.for_writes.pop().expect(SPARE);
            self.history
                .iter_mut()
                .for_each(|history| history.write(offset, self.queue.buffer(slot)));
            self.unflushed += 1;
            (slot, Kind::Write, Operation::Write { offset, fua: self.flags.fua })
        };
        if let Some(history) = self.history.as_mut().filter(|_| !is_flush) {
            history.set_in_flight(offset, true);
        }
        let since = due.filter(|_| !is_flush).unwrap_or_else(|| self.watch.read());
        (self.pending[slot], self.in_flight) =
            (Some(Pending { kind, offset, since }), self.in_flight + 1);
        self.queue.submit(slot, operation);
        kind
    }

    fn complete(
        &mut self,
        slot: usize,
        result: Result<()>,
        now: u64,
        tally: &mut Tally,
    ) -> Result<()> {
        let Pending { kind, offset, since } =
            self.pending[slot].take().expect("each completes once");
        self.in_flight -= 1;
        result.with_context(|| format!("a {kind:?} failed").to_lowercase())?;
        if let Some(history) = self.history.as_mut().filter(|_| kind != Kind::Flush) {
            history.set_in_flight(offset, false);
        }
        let (latencies, free) = match kind {
            Kind::Read => {
                let buffer = self.queue.buffer(slot);
                self.history.iter().try_for_each(|history| history.check(offset, buffer))?;
                tally.empty_reads += u64::from(buffer.starts_with(&[0; 64]));
                (&mut tally.reads, &mut self.for_reads)
            }
            Kind::Write => (&mut tally.writes, &mut self.for_writes),
            Kind::Flush => (&mut tally.flushes, &mut self.for_writes),
        };
        latencies.record(now.saturating_sub(since));
        free.push(slot);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_moves_no_due_time_and_what_stays_unsent_is_counted() {
        let mut schedule = Schedule { start: 50, length: 1_000_000, rate: Some(10_000), sent: 3 };
        assert_eq!([60, 1_500_000].map(|now| schedule.next_due(now)), [Some(300_050); 2]);
        assert_eq!((schedule.next_due(2_000_050), schedule.unsent()), (None, 7));
        schedule.sent = 10;
        assert_eq!((schedule.next_due(60), schedule.unsent()), (None, 0));
    }
}
