//! Keeps one load on a volume, and times each request.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, Result};
use tercet_client::{Buffer, Client, Completion, Request};

use super::content;
use super::flags::{Flags, Load};
use super::ledger::Ledger;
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
    ledger: Option<&'a mut Ledger>,
    /// Apart, so that what was read is never written.
    for_reads: Vec<Buffer>,
    for_writes: Vec<Buffer>,
    client: Client,
    /// By ticket.
    pending: VecDeque<Option<Pending>>,
    first_ticket: u64,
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
        ledger: Option<&'a mut Ledger>,
    ) -> Result<Self> {
        let mut client = target.options.clone().spin(Duration::ZERO).connect()?;
        let for_reads = buffers(&mut client, load, load.read_percent > 0)?;
        let mut for_writes = buffers(&mut client, load, load.read_percent < 100)?;
        for_writes.iter_mut().for_each(|buffer| content::fill(buffer, || fastrand::u64(..)));
        Ok(Self {
            target,
            flags,
            load,
            ledger,
            for_reads,
            for_writes,
            client,
            pending: VecDeque::with_capacity(2 * load.depth),
            first_ticket: 0,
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
        let mut now = self.watch.read();
        let mut schedule =
            Schedule { start: now, length: nanoseconds(length), rate: self.load.rate, sent: 0 };
        let mut last_work = now;
        loop {
            let has_room = self.client.in_flight() < self.load.depth;
            let due = if has_room { schedule.next_due(now) } else { None };
            if let Some(due) = due.filter(|&due| due <= now) {
                schedule.sent += u64::from(self.submit(self.load.rate.map(|_| due)) != Kind::Flush);
                last_work = now;
                continue;
            } else if due.is_none() && self.client.in_flight() == 0 {
                break;
            }
            let completion =
                if now - last_work < spin { self.client.poll() } else { self.sleep(due, now) };
            now = self.watch.read().max(now);
            match completion {
                Some(completion) => {
                    self.complete(completion, now, &mut tally)?;
                    last_work = now;
                }
                None => {
                    self.target.check_alive()?;
                    std::hint::spin_loop();
                }
            }
        }
        tally.seconds = (now - schedule.start).max(schedule.length) as f64 / 1e9;
        tally.unsent = schedule.unsent();
        Ok(tally)
    }

    fn sleep(&mut self, due: Option<u64>, now: u64) -> Option<Completion> {
        let free = due.map_or(SLEEP_MAX_NS, |due| (due - now).saturating_sub(SLEEP_SLACK_NS));
        let free = Duration::from_nanos(free.min(SLEEP_MAX_NS));
        if self.client.in_flight() > 0 {
            return self.client.wait_timeout(free);
        }
        std::thread::sleep(free);
        self.client.poll()
    }

    fn next_offset(&mut self) -> u64 {
        if self.load.is_random() {
            self.next_block = self.dice.u64(..self.blocks);
        }
        loop {
            let offset = self.next_block * self.load.bs as u64;
            self.next_block =
                if self.next_block + 1 < self.blocks { self.next_block + 1 } else { 0 };
            if !self.ledger.as_ref().is_some_and(|ledger| ledger.is_in_flight(offset)) {
                return offset;
            }
        }
    }

    fn submit(&mut self, due: Option<u64>) -> Kind {
        const SPARE: &str = "there is a buffer for each request in flight";
        if Some(self.unflushed) == self.flags.flush_every {
            self.unflushed = 0;
            return self.send(Request::flush(), Kind::Flush, 0, None);
        }
        let offset = self.next_offset();
        let (request, kind) = if self.dice.u8(..100) < self.load.read_percent {
            (Request::read(offset, self.for_reads.pop().expect(SPARE)), Kind::Read)
        } else {
            let mut buffer = self.for_writes.pop().expect(SPARE);
            self.ledger.iter_mut().for_each(|ledger| ledger.write(offset, &mut buffer));
            self.unflushed += 1;
            let write = Request::write(offset, buffer);
            (if self.flags.fua { write.fua() } else { write }, Kind::Write)
        };
        self.ledger.iter_mut().for_each(|ledger| ledger.set_in_flight(offset, true));
        self.send(request, kind, offset, due)
    }

    fn send(&mut self, request: Request, kind: Kind, offset: u64, due: Option<u64>) -> Kind {
        self.pending.push_back(Some(Pending {
            kind,
            offset,
            since: due.unwrap_or_else(|| self.watch.read()),
        }));
        self.client.submit(request);
        kind
    }

    fn complete(&mut self, completion: Completion, now: u64, tally: &mut Tally) -> Result<()> {
        let place = (completion.ticket.0 - self.first_ticket) as usize;
        let Pending { kind, offset, since } =
            self.pending[place].take().expect("each completes once");
        while let Some(None) = self.pending.front() {
            self.pending.pop_front();
            self.first_ticket += 1;
        }
        completion.result.with_context(|| format!("a {kind:?} failed").to_lowercase())?;
        let latency = now.saturating_sub(since);
        let Some(buffer) = completion.buffer else {
            tally.flushes.record(latency);
            return Ok(());
        };
        self.ledger.iter_mut().for_each(|ledger| ledger.set_in_flight(offset, false));
        if kind == Kind::Read {
            self.ledger.iter().try_for_each(|ledger| ledger.check(offset, &buffer))?;
            tally.reads.record(latency);
            tally.empty_reads += u64::from(buffer.starts_with(&[0; 64]));
            self.for_reads.push(buffer);
        } else {
            tally.writes.record(latency);
            self.for_writes.push(buffer);
        }
        Ok(())
    }
}

/// From the pool if that has enough, since a read into one of those needs no copy.
fn buffers(client: &mut Client, load: Load, are_needed: bool) -> Result<Vec<Buffer>> {
    let count = if are_needed { load.depth } else { 0 };
    match (0..count).map(|_| client.buffer(load.bs)).collect() {
        Some(pooled) => Ok(pooled),
        None => Ok(client.register(vec![0; count * load.bs], load.bs)?),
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
