//! One client: a thread that keeps messages going to each of its servers, and times them.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tercet_fabric::{Endpoint, Poller};
use tercet_memory::Buffer;

use super::handshake::{PeerRole, Placement, Plan};
use super::station::{Site, Station, header, parse, sleep_unless};
use crate::flags::pin;
use crate::latency::Latencies;
use crate::stopwatch::{Stopwatch, nanoseconds};

/// A server that owes an answer for this long ends the benchmark.
const SILENCE_MAX_NS: u64 = 10_000_000_000;
/// The peak is the best of these.
const INTERVAL_NS: u64 = 100_000_000;

/// Between one client and one server.
#[derive(Serialize, Deserialize)]
pub(super) struct Measured {
    pub server: Placement,
    pub latencies: Latencies,
    pub nanoseconds: u64,
    /// Messages a second.
    pub peak: u64,
}

struct Pair {
    endpoint: Endpoint,
    /// When each unanswered message was sent.
    sent_at: VecDeque<u64>,
    answered: u64,
    /// Since the warm-up. A run lasts until there is one, even if the thread slept through its time.
    has_sent: bool,
    measured: Measured,
    interval_began: u64,
    interval_count: u64,
}

struct Client {
    pairs: Vec<Pair>,
    payload: Buffer,
    depth: usize,
    wants_echo: bool,
    watch: Stopwatch,
    now: u64,
    /// Messages that are sent from the first to the second are measured.
    start: u64,
    end: u64,
}

/// The results are in the order of the plan's servers.
pub(super) fn drive(site: &Site, plan: &Plan, cpu: Option<usize>) -> Result<Vec<Measured>> {
    let (mut station, depth) = (Station::new(site)?, plan.stream_depth.unwrap_or(1));
    let start = nanoseconds(plan.warmup);
    let mut pairs = Vec::new();
    for address in plan.check()? {
        let (endpoint, server) = station.connect(site, &address, PeerRole::Serve)?;
        let measured = Measured {
            server,
            latencies: Latencies::default(),
            nanoseconds: nanoseconds(plan.time),
            peak: 0,
        };
        let sent_at = VecDeque::with_capacity(depth);
        pairs.push(Pair {
            endpoint,
            sent_at,
            answered: 0,
            has_sent: false,
            measured,
            interval_began: start,
            interval_count: 0,
        });
    }
    let mut payload = station.pool.allocate(plan.size).expect("the pool is new");
    fastrand::fill(&mut payload);
    pin(cpu)?;
    let (payload, wants_echo, end) =
        (payload.freeze(), plan.stream_depth.is_none(), start + nanoseconds(plan.time));
    let mut client =
        Client { pairs, payload, depth, wants_echo, watch: Stopwatch::start(), now: 0, start, end };

    let (spin, mut last_work) = (site.spin.map_or(u64::MAX, nanoseconds), 0);
    let is_open = |pair: &Pair| !pair.has_sent || !pair.sent_at.is_empty();
    while client.now < end || client.pairs.iter().any(is_open) {
        let mut outcome = client.turn(&mut station.poller);
        if matches!(outcome, Ok(false)) && client.now - last_work >= spin {
            sleep_unless(&mut station.poller, |poller| {
                outcome = client.turn(poller);
                !matches!(outcome, Ok(false))
            });
        }
        match outcome {
            Ok(true) => last_work = client.now,
            Ok(false) => {}
            Err((index, error)) => return Err(error).context(plan.servers[index].clone()),
        }
    }
    Ok(client.pairs.into_iter().map(|pair| pair.measured).collect())
}

impl Client {
    /// An error comes with its server's place.
    fn turn(&mut self, poller: &mut Poller) -> Result<bool, (usize, anyhow::Error)> {
        let mut worked = poller.poll();
        for index in 0..self.pairs.len() {
            worked |= self.exchange(index).map_err(|error| (index, error))?;
        }
        Ok(worked)
    }

    fn exchange(&mut self, index: usize) -> Result<bool> {
        let pair = &mut self.pairs[index];
        let message = pair.endpoint.receive()?;
        self.now = self.watch.read().max(self.now);
        let (now, mut worked) = (self.now, message.is_some());
        let mut count = 0;
        if let Some(message) = message {
            count = parse(&message.header).0.wrapping_sub(pair.answered) as usize;
            let length = message.payload.map_or(0, |payload| payload.len());
            let fits = (1..=pair.sent_at.len()).contains(&count)
                && length == if self.wants_echo { self.payload.len() } else { 0 };
            ensure!(fits, "the server sent an answer that fits no message");
        }
        // The next ones leave before these are booked, so each round trip starts as the last ends.
        while (now < self.end || !pair.has_sent)
            && pair.sent_at.len() - count < self.depth
            && pair.endpoint.send(
                &header(pair.answered + pair.sent_at.len() as u64 + 1, self.wants_echo),
                Some(&self.payload),
            )
        {
            pair.sent_at.push_back(now);
            pair.has_sent = now >= self.start;
            worked = true;
        }
        worked |= pair.endpoint.flush()?;
        pair.book(count, self.start, now);
        ensure!(
            pair.sent_at.front().is_none_or(|oldest| now - oldest < SILENCE_MAX_NS),
            "the server has not answered for 10 s"
        );
        Ok(worked)
    }
}

impl Pair {
    fn book(&mut self, count: usize, start: u64, now: u64) {
        if count == 0 {
            return;
        }
        self.answered += count as u64;
        for sent_at in self.sent_at.drain(..count).filter(|&sent_at| sent_at >= start) {
            self.measured.latencies.record(now - sent_at);
            self.measured.nanoseconds = self.measured.nanoseconds.max(now - start);
            self.interval_count += 1;
        }
        if now >= self.interval_began + INTERVAL_NS {
            let length = now - std::mem::replace(&mut self.interval_began, now);
            let rate = std::mem::take(&mut self.interval_count) * 1_000_000_000 / length;
            self.measured.peak = self.measured.peak.max(rate);
        }
    }
}
