//! What every part of a simulation shares: the clock, the dice, the trace and the tally of paths.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use tercet_protocol::{Instant, SECTOR_BYTES};

pub(crate) const SECTOR: usize = SECTOR_BYTES as usize;

pub(crate) type Payload = Rc<[u8]>;

/// What a sector holds: the number of the write, or 0.
pub(crate) type Value = u64;

/// A sector's first bytes, which are all that a write or a marker uses. The value comes first.
pub(crate) type Content = [u64; 5];

/// How often each path was reached.
pub(crate) type Paths = BTreeMap<&'static str, u64>;

pub(crate) fn content_of(value: Value) -> Content {
    [value, 0, 0, 0, 0]
}

pub(crate) fn encode(values: &[Value]) -> Payload {
    expand(&values.iter().map(|&value| content_of(value)).collect::<Vec<_>>())
}

pub(crate) fn expand(contents: &[Content]) -> Payload {
    let mut bytes = vec![0; contents.len() * SECTOR];
    for (sector, content) in bytes.chunks_mut(SECTOR).zip(contents) {
        sector[..size_of::<Content>()]
            .copy_from_slice(content.map(u64::to_le_bytes).as_flattened());
    }
    bytes.into()
}

pub(crate) fn condense(bytes: &[u8]) -> impl Iterator<Item = Content> {
    bytes
        .chunks(SECTOR)
        .map(|sector| std::array::from_fn(|word| u64::from_le_bytes(sector.as_chunks().0[word])))
}

pub(crate) fn decode(bytes: &[u8]) -> Vec<Value> {
    condense(bytes).map(|content| content[0]).collect()
}

pub(crate) struct Context {
    pub now: Cell<Instant>,
    pub paths: RefCell<Paths>,
    /// For each message.
    pub forgery_probability: Cell<f64>,
    dice: RefCell<fastrand::Rng>,
    is_tracing: bool,
}

impl Context {
    pub(crate) fn new(seed: u64, is_tracing: bool) -> Rc<Self> {
        let dice = fastrand::Rng::with_seed(seed).into();
        Rc::new(Self {
            now: Cell::default(),
            paths: RefCell::default(),
            forgery_probability: Cell::default(),
            dice,
            is_tracing,
        })
    }

    pub(crate) fn now(&self) -> Instant {
        self.now.get()
    }

    /// Otherwise no promise holds.
    pub(crate) fn are_peers_honest(&self) -> bool {
        self.forgery_probability.get() == 0.0
    }

    pub(crate) fn chance(&self, probability: f64) -> bool {
        probability > 0.0 && self.dice.borrow_mut().f64() < probability
    }

    pub(crate) fn below(&self, end: usize) -> usize {
        self.dice.borrow_mut().u64(..end as u64) as usize
    }

    pub(crate) fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub(crate) fn id(&self) -> [u8; 16] {
        self.dice.borrow_mut().u128(..).to_le_bytes()
    }

    /// Each power of two within the range of microseconds is about as likely as any other.
    pub(crate) fn span(&self, micros: Range<u64>) -> Duration {
        let mut dice = self.dice.borrow_mut();
        let low = micros.start << dice.u32(..(micros.end / micros.start).ilog2().max(1));
        Duration::from_nanos(dice.u64(low * 1000..low * 2000))
    }

    pub(crate) fn reach(&self, path: &'static str) {
        *self.paths.borrow_mut().entry(path).or_default() += 1;
    }

    pub(crate) fn count(&self, path: &str) -> u64 {
        self.paths.borrow().get(path).copied().unwrap_or(0)
    }

    pub(crate) fn trace(&self, event: fmt::Arguments<'_>) {
        if self.is_tracing {
            println!("{:>12.6} {event}", self.now().0 as f64 / 1e9);
        }
    }
}
