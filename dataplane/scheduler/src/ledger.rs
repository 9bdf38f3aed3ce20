//! What a core's volumes and images have used lately, and so which of them must yield to another.
//!
//! Each active one enters its rate in the core's ledger, with what it asks of those that use more.
//! Entries expire by themselves, so an idle or stalled one costs nothing and restrains nobody. Times
//! are in nanoseconds.

use std::cell::RefCell;
use std::rc::Rc;

/// What a volume may start in one turn while another is active.
pub const QUANTUM_BYTES: u64 = 128 << 10;
/// A volume that has no more than this in flight is never held back.
pub const LIGHT_BYTES: u64 = 32 << 10;
/// The least that a request counts as.
pub const REQUEST_BYTES_MIN: u64 = 4 << 10;

/// A period has 2^this ns, which is 17 ms. An entry counts in its own period and the next.
const PERIOD_BITS: u32 = 24;
/// Each period makes up one in this many parts of a rate.
const SMOOTHING: u64 = 4;
/// A request that comes this soon after an answer has probably waited for that.
const THINK_TIME_MAX_NS: u64 = 1_000_000;
/// A prompt request scores one point. A client counts as sequential from half of the most.
const SCORE_MAX: u8 = 32;
const SCORE_LOST_WHEN_LATE: u8 = 8;

/// How far a volume is held back for its neighbours. Each includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Restraint {
    #[default]
    None,
    /// It starts one quantum in a turn. Any active neighbour asks for that.
    Quantum,
    /// It keeps few bytes in flight, for a neighbour that uses less and has a short queue.
    Budget,
    /// It also rests for as long as it has run, for such a neighbour that waits for each answer.
    Rests,
}

const ASKED: [Restraint; 3] = [Restraint::Quantum, Restraint::Budget, Restraint::Rests];

#[derive(Clone, Copy, Debug)]
struct Entry {
    account: u64,
    rate: u64,
}

#[derive(Debug, Default)]
struct Period {
    number: u64,
    /// For each of `ASKED`, the two accounts with the lowest rates, since none yields to itself.
    lowest: [[Option<Entry>; 2]; ASKED.len()],
}

#[derive(Debug, Default)]
struct State {
    periods: [Period; 2],
    accounts: u64,
}

/// One for each core. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Ledger(Rc<RefCell<State>>);

impl Ledger {
    pub fn open_account(&self) -> Account {
        let state = &mut *self.0.borrow_mut();
        state.accounts += 1;
        let (period, bytes, rate, entered, score, content_until) = Default::default();
        let (ledger, id) = (self.clone(), state.accounts);
        Account { ledger, id, period, bytes, rate, entered, score, content_until }
    }
}

/// One volume's or image's part in a ledger.
#[derive(Debug)]
pub struct Account {
    ledger: Ledger,
    id: u64,
    period: u64,
    /// In this period.
    bytes: u64,
    /// A moving average of the bytes in earlier periods.
    rate: u64,
    /// What it has asked for in this period.
    entered: Restraint,
    score: u8,
    /// Before this period, it asks no more of its neighbours than the quantum.
    content_until: u64,
}

impl Account {
    /// For requests that begin. `idle_ns` is how long the account had none in flight before them.
    #[inline]
    pub fn charge(&mut self, bytes: u64, idle_ns: u64, now: u64) {
        self.score = if idle_ns <= THINK_TIME_MAX_NS {
            SCORE_MAX.min(self.score + 1)
        } else {
            self.score.saturating_sub(SCORE_LOST_WHEN_LATE)
        };
        self.stay_active(now);
        self.bytes += bytes;
    }

    /// For one that has a long queue or waits for its cap. It would gain nothing if others yielded.
    pub fn note_content(&mut self, now: u64) {
        self.content_until = (now >> PERIOD_BITS) + 3;
    }

    /// Renews its entry, for requests that are still in flight.
    #[inline]
    pub fn stay_active(&mut self, now: u64) {
        let period = now >> PERIOD_BITS;
        let asked = match () {
            () if period < self.content_until => Restraint::Quantum,
            () if self.score < SCORE_MAX / 2 => Restraint::Budget,
            () => Restraint::Rests,
        };
        if self.period < period || self.entered < asked {
            self.enter(period, asked);
        }
    }

    #[cold]
    #[inline(never)]
    fn enter(&mut self, number: u64, asked: Restraint) {
        self.advance_to(number);
        let period = &mut self.ledger.0.borrow_mut().periods[self.period as usize % 2];
        if period.number < self.period {
            *period = Period { number: self.period, ..Period::default() };
        }
        let own = Some(Entry { account: self.id, rate: self.rate });
        let is_above = |entry: Option<Entry>| entry.is_none_or(|entry| entry.rate > self.rate);
        for (restraint, [first, second]) in ASKED.into_iter().zip(&mut period.lowest) {
            if restraint <= self.entered || restraint > asked {
                continue;
            }
            if is_above(*first) {
                *second = std::mem::replace(first, own);
            } else if is_above(*second) {
                *second = own;
            }
        }
        self.entered = asked;
    }

    fn advance_to(&mut self, period: u64) {
        // After that many, nothing is left of any rate.
        for _ in self.period..period.min(self.period + 128) {
            self.rate = (self.rate * (SMOOTHING - 1) + std::mem::take(&mut self.bytes)) / SMOOTHING;
            self.entered = Restraint::None;
        }
        self.period = self.period.max(period);
    }

    /// The most that any neighbour asks of it. It yields only to one that uses under two thirds as much.
    pub fn restraint(&mut self, now: u64) -> Restraint {
        self.advance_to(now >> PERIOD_BITS);
        // A flood shows within its first period.
        let rate = self.rate.max(self.bytes / SMOOTHING);
        let (state, mut most) = (self.ledger.0.borrow(), Restraint::None);
        for period in state.periods.iter().filter(|period| period.number + 1 >= self.period) {
            for (restraint, lowest) in ASKED.into_iter().zip(&period.lowest) {
                let other = lowest.iter().flatten().find(|entry| entry.account != self.id);
                let Some(other) = other else { break };
                if restraint == Restraint::Quantum || 3 * other.rate < 2 * rate {
                    most = most.max(restraint);
                }
            }
        }
        most
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: u64 = 1_000_000;
    const END: u64 = 300 * MILLISECOND;

    /// The restraints of two accounts, each of which has had these bytes in each millisecond.
    fn restraints(loads: [(u64, u64); 2], change: impl Fn(&mut Account, u64)) -> [Restraint; 2] {
        let ledger = Ledger::default();
        let mut accounts = loads.map(|_| ledger.open_account());
        for now in (0..END).step_by(MILLISECOND as usize) {
            change(&mut accounts[1], now);
            for (account, (bytes, idle_ns)) in accounts.iter_mut().zip(loads) {
                account.charge(bytes, idle_ns, now);
            }
        }
        accounts.map(|mut account| account.restraint(END))
    }

    #[test]
    fn only_the_heavier_yields_and_only_as_far_as_its_neighbour_gains() {
        use Restraint::{Budget, Quantum, Rests};
        let (flood, as_it_is) = ((1 << 20, 0), |_: &mut Account, _| {});
        assert_eq!(restraints([flood, (4096, 0)], as_it_is), [Rests, Quantum]);
        assert_eq!(restraints([flood, (4096, 2 * MILLISECOND)], as_it_is), [Budget, Quantum]);
        assert_eq!(restraints([flood, (4096, 0)], Account::note_content), [Quantum; 2]);
        assert_eq!(restraints([flood, (800 << 10, 0)], as_it_is), [Quantum; 2]);
    }

    #[test]
    fn idle_accounts_and_its_own_past_restrain_nobody() {
        let ledger = Ledger::default();
        let mut accounts: Vec<_> = (0..10_000).map(|_| ledger.open_account()).collect();
        accounts.iter_mut().for_each(|account| account.charge(4096, 0, 0));
        let flood = &mut accounts[5000];
        assert_ne!(flood.restraint(0), Restraint::None);
        for step in 40..400 {
            flood.charge(step * step * step, 0, step * MILLISECOND);
            assert_eq!(flood.restraint(step * MILLISECOND), Restraint::None);
        }
    }
}
