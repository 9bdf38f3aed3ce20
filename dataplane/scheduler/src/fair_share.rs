//! Holds a volume's requests back as far as its neighbours need. Times are in nanoseconds.
//!
//! A neighbour's request waits behind whatever is in the core's turn, its sockets and the disks'
//! queues. A budget of bytes in flight bounds that wait. Even so each request of a sequential client
//! would meet a full budget, so for such a neighbour the volume also leaves half of the time free.

use crate::{Account, LIGHT_BYTES, QUANTUM_BYTES, REQUEST_BYTES_MIN, Restraint};

/// What a volume that yields may have in flight, and may start between two rests.
const BUDGET_BYTES: u64 = 512 << 10;
/// With more in flight, a volume keeps its place in every queue without help.
pub const LONG_QUEUE_BYTES: u64 = 1 << 20;
const REST_MAX_NS: u64 = 50_000_000;
/// A volume that has had no answer for this long neither yields nor is yielded to. So it holds up
/// nobody, and what could free it, such as a trim, gets in.
const STALLED_AFTER_NS: u64 = 250_000_000;
/// How long a replica's request to yield lasts. That outlasts a rest, in which it sees no load.
pub const YIELD_NS: u64 = 2 * REST_MAX_NS;

/// What a request of this length counts as. Zeroing a long range is about as much work as one write.
#[inline]
fn cost_of(length: u32) -> u64 {
    u64::from(length).clamp(REQUEST_BYTES_MIN, QUANTUM_BYTES)
}

#[derive(Debug)]
pub struct FairShare {
    account: Account,
    requests: u32,
    in_flight_bytes: u64,
    turn_bytes: u64,
    /// Started since the last rest.
    burst_bytes: u64,
    /// The time for which it had more than a light load in flight, less the time for which it had not.
    owed_ns: u64,
    counted_until: u64,
    /// Its last answer, or the request that ended its idleness.
    progressed_at: u64,
    /// Until when replicas have asked for a budget, and for rests.
    yields_until: [u64; 2],
}

impl FairShare {
    pub fn new(account: Account) -> Self {
        Self {
            account,
            requests: 0,
            in_flight_bytes: 0,
            turn_bytes: 0,
            burst_bytes: 0,
            owed_ns: 0,
            counted_until: 0,
            progressed_at: 0,
            yields_until: [0; 2],
        }
    }

    #[inline]
    pub fn begin_turn(&mut self, now: u64) {
        self.turn_bytes = 0;
        if self.requests > 0 && now < self.stalls_at() {
            self.account.stay_active(now);
        }
    }

    fn stalls_at(&self) -> u64 {
        self.progressed_at + STALLED_AFTER_NS
    }

    /// Whether such a request would pass under any restraint.
    #[inline]
    pub fn is_light(&self, length: u32) -> bool {
        self.in_flight_bytes + cost_of(length) <= LIGHT_BYTES
    }

    /// `None` if a request may start. Otherwise when to ask again, unless an answer comes first.
    #[inline]
    pub fn holds_until(&mut self, length: u32, now: u64) -> Option<u64> {
        if self.is_light(length) { None } else { self.holds_heavy_until(now) }
    }

    #[inline(never)]
    fn holds_heavy_until(&mut self, now: u64) -> Option<u64> {
        let restraint = match self.yields_until {
            [_, until] if now < until => Restraint::Rests,
            [until, _] if now < until => self.account.restraint(now).max(Restraint::Budget),
            _ => self.account.restraint(now),
        };
        if restraint >= Restraint::Quantum && self.turn_bytes >= QUANTUM_BYTES {
            return Some(now);
        }
        if restraint < Restraint::Rests {
            (self.burst_bytes, self.owed_ns) = (0, 0);
        }
        if restraint < Restraint::Budget || (self.requests > 0 && self.stalls_at() <= now) {
            return None;
        }
        let must_rest = self.burst_bytes >= BUDGET_BYTES;
        if self.in_flight_bytes >= BUDGET_BYTES || (must_rest && self.is_loaded()) {
            return Some(self.stalls_at());
        }
        if must_rest {
            self.count_time(now);
            if self.owed_ns > 0 {
                return Some(now + self.owed_ns);
            }
            self.burst_bytes = 0;
        }
        None
    }

    #[inline]
    fn is_loaded(&self) -> bool {
        self.in_flight_bytes > LIGHT_BYTES
    }

    #[inline]
    fn count_time(&mut self, now: u64) {
        let elapsed = now.saturating_sub(self.counted_until);
        self.counted_until += elapsed;
        self.owed_ns = if self.is_loaded() {
            REST_MAX_NS.min(self.owed_ns + elapsed)
        } else {
            self.owed_ns.saturating_sub(elapsed)
        };
    }

    #[inline]
    pub fn start(&mut self, length: u32, now: u64) {
        let (cost, mut idle_ns) = (cost_of(length), 0);
        if self.requests == 0 {
            idle_ns = now.saturating_sub(std::mem::replace(&mut self.progressed_at, now));
        }
        self.count_time(now);
        self.requests += 1;
        self.in_flight_bytes += cost;
        self.turn_bytes += cost;
        if self.is_loaded() {
            self.burst_bytes += cost;
        }
        if self.in_flight_bytes > LONG_QUEUE_BYTES {
            self.account.note_content(now);
        }
        self.account.charge(cost, idle_ns, now);
    }

    /// Once for each request that has started. A refusal may come with a shorter length.
    #[inline]
    pub fn finish(&mut self, length: u32, now: u64) {
        self.count_time(now);
        self.requests -= 1;
        self.progressed_at = now;
        let most = u64::from(self.requests) * QUANTUM_BYTES;
        self.in_flight_bytes = self.in_flight_bytes.saturating_sub(cost_of(length)).min(most);
    }

    /// A volume that waits for its cap gets all that it may have.
    pub fn note_capped(&mut self, now: u64) {
        self.account.note_content(now);
    }

    /// For a replica that has a neighbour of its own.
    pub fn yield_for_replica(&mut self, with_rests: bool, now: u64) {
        self.yields_until[usize::from(with_rests)] = now + YIELD_NS;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;
    use crate::Ledger;

    const SECOND: u64 = 1_000_000_000;
    const TURN_NS: u64 = 5_000;
    const FLOOD: Load = Load { length: 128 << 10, depth: 64, think_ns: 0, is_stalled: false };
    const SEQUENTIAL: Load = Load { length: 4096, depth: 1, think_ns: 20_000, ..FLOOD };

    #[derive(Clone, Copy)]
    struct Load {
        length: u32,
        depth: u32,
        think_ns: u64,
        /// Its requests are never answered.
        is_stalled: bool,
    }

    #[derive(Default)]
    struct Outcome {
        bytes: u64,
        latencies: Vec<u64>,
    }

    impl Outcome {
        fn latency(&self, percentile: usize) -> u64 {
            self.latencies[self.latencies.len() * percentile / 100]
        }
    }

    /// Runs volumes on one disk, which moves a byte in a nanosecond and answers 100 µs later. Returns
    /// what each has done in the second of two seconds.
    fn run<const N: usize>(loads: [Load; N], is_asked_to_yield: bool) -> [Outcome; N] {
        let ledger = Ledger::default();
        let mut shares = loads.map(|_| FairShare::new(ledger.open_account()));
        let (mut outcomes, mut ready_at) = (loads.map(|_| Outcome::default()), [0; N]);
        let (mut queue, mut disk_free_at) = (VecDeque::<(u64, usize, u64)>::new(), 0);
        for now in (0..2 * SECOND).step_by(TURN_NS as usize) {
            for (index, (share, load)) in shares.iter_mut().zip(loads).enumerate() {
                share.begin_turn(now);
                if is_asked_to_yield {
                    share.yield_for_replica(true, now);
                }
                while ready_at[index] <= now
                    && share.requests < load.depth
                    && share.holds_until(load.length, now).is_none()
                {
                    share.start(load.length, now);
                    if !load.is_stalled {
                        disk_free_at = disk_free_at.max(now) + u64::from(load.length);
                        queue.push_back((disk_free_at + 100_000, index, now));
                    }
                }
            }
            while let Some(&(_, index, began)) = queue.front().filter(|first| first.0 <= now) {
                queue.pop_front();
                shares[index].finish(loads[index].length, now);
                ready_at[index] = now + loads[index].think_ns;
                if now >= SECOND {
                    outcomes[index].bytes += u64::from(loads[index].length);
                    outcomes[index].latencies.push(now - began);
                }
            }
        }
        outcomes.iter_mut().for_each(|outcome| outcome.latencies.sort_unstable());
        outcomes
    }

    fn percent_of_disk(outcome: &Outcome) -> u64 {
        (100 * outcome.bytes + SECOND / 2) / SECOND
    }

    #[test]
    fn a_volume_that_is_alone_or_beside_a_stalled_one_has_the_whole_disk() {
        assert_eq!(percent_of_disk(&run([FLOOD], false)[0]), 100);
        for load in [SEQUENTIAL, FLOOD] {
            let [flood, _] = run([FLOOD, Load { is_stalled: true, ..load }], false);
            assert_eq!(percent_of_disk(&flood), 100);
        }
    }

    #[test]
    fn a_sequential_client_keeps_its_median_beside_a_flood_of_any_size() {
        let [alone] = run([SEQUENTIAL], false);
        for flood in [FLOOD, Load { length: 16 << 10, depth: 256, ..FLOOD }] {
            let [flood, quiet] = run([flood, SEQUENTIAL], false);
            assert!(quiet.latency(50) <= 3 * alone.latency(50) / 2);
            assert!(quiet.latency(99) <= alone.latency(50) + BUDGET_BYTES + QUANTUM_BYTES);
            assert!(percent_of_disk(&flood) >= 35);
        }
    }

    #[test]
    fn an_occasional_client_waits_for_one_budget_and_costs_the_flood_little() {
        let [flood, quiet] = run([FLOOD, Load { think_ns: 5_000_000, ..SEQUENTIAL }], false);
        assert!(quiet.latency(99) <= 110_000 + BUDGET_BYTES);
        assert!(percent_of_disk(&flood) >= 98);
    }

    #[test]
    fn floods_share_the_whole_disk_even_if_one_has_a_short_queue() {
        assert_eq!(run([FLOOD; 2], false).each_ref().map(percent_of_disk), [50, 50]);
        let [deep, shallow] =
            run([FLOOD, Load { depth: 4, ..FLOOD }], false).each_ref().map(percent_of_disk);
        assert!(shallow >= 30 && deep >= 30 && deep + shallow >= 98, "{deep} and {shallow}");
    }

    #[test]
    fn a_replica_can_make_a_flood_rest_but_not_a_light_client() {
        assert!((35..=50).contains(&percent_of_disk(&run([FLOOD], true)[0])));
        assert_eq!(run([SEQUENTIAL], true)[0].bytes, run([SEQUENTIAL], false)[0].bytes);
    }

    #[test]
    fn a_stalled_volume_stops_yielding() {
        let mut share = FairShare::new(Ledger::default().open_account());
        (0..4).for_each(|_| share.start(128 << 10, 0));
        let mut holds_until = |now| {
            share.begin_turn(now);
            share.yield_for_replica(false, now);
            share.holds_until(4096, now)
        };
        assert_eq!(holds_until(1), Some(STALLED_AFTER_NS));
        assert_eq!(holds_until(STALLED_AFTER_NS), None);
    }
}
