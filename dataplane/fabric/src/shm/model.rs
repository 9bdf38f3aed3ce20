//! loom runs the shipped rings and their sleep handshake through every order of events that the
//! memory model allows, up to a few preemptions. It fails on a data race, and on a sleep without end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, fence};
use loom::sync::{Condvar, Mutex};

use super::rings::{Consumer, DESCRIPTORS, HALF_BYTES, Memory, Producer, Rings};

const LINE: usize = 64;
const DEPTH: usize = 2;
const PAYLOAD_LINES: usize = 3;
const FIRST_PAYLOAD: usize = DESCRIPTORS + 256 * LINE;

struct Cells {
    words: BTreeMap<usize, AtomicU64>,
    /// A header, or one line of a payload. Only its first byte is kept.
    pieces: BTreeMap<usize, UnsafeCell<u8>>,
}

// SAFETY: loom checks each access to a piece, and fails the test on a race.
unsafe impl Sync for Cells {}

#[derive(Clone)]
struct Model(Arc<Cells>);

impl Model {
    fn new() -> Self {
        let in_both = |offsets: Vec<usize>| {
            offsets.into_iter().flat_map(|offset| [offset, HALF_BYTES + offset])
        };
        let slots = || (0..DEPTH).map(|slot| DESCRIPTORS + slot * LINE);
        let lines = (0..PAYLOAD_LINES).map(|line| FIRST_PAYLOAD + line * LINE);
        Self(Arc::new(Cells {
            words: in_both(slots().chain([0, 128, 256]).collect())
                .map(|offset| (offset, AtomicU64::new(0)))
                .collect(),
            pieces: in_both(slots().map(|slot| slot + 8).chain(lines).collect())
                .map(|offset| (offset, UnsafeCell::new(0)))
                .collect(),
        }))
    }
}

impl Memory for Model {
    const DEPTH: usize = DEPTH;
    const PAYLOAD_RING_BYTES: u64 = (PAYLOAD_LINES * LINE) as u64;

    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.0.words[&offset].load(order)
    }

    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.0.words[&offset].store(value, order);
    }

    fn swap(&self, offset: usize, value: u64, order: Ordering) -> u64 {
        self.0.words[&offset].swap(value, order)
    }

    fn fence(&self) {
        fence(Ordering::SeqCst);
    }

    fn copy_in(&self, offset: usize, bytes: &[u8]) {
        for (offset, line) in (offset..).step_by(LINE).zip(bytes.chunks(LINE)) {
            // SAFETY: the pointer is valid inside the closure, and loom checks for races.
            self.0.pieces[&offset].with_mut(|piece| unsafe { *piece = line[0] });
        }
    }

    fn copy_out(&self, offset: usize, bytes: &mut [u8]) {
        for (offset, line) in (offset..).step_by(LINE).zip(bytes.chunks_mut(LINE)) {
            // SAFETY: as in `copy_in`.
            line.fill(self.0.pieces[&offset].with(|piece| unsafe { *piece }));
        }
    }
}

#[derive(Default)]
struct Doorbell(Mutex<bool>, Condvar);

struct Side {
    rings: Rings<Model>,
    own: Arc<Doorbell>,
    peer: Arc<Doorbell>,
}

impl Side {
    fn flush(&self, has_produced: bool) {
        if self.rings.take_need_to_wake_peer(has_produced) {
            *self.peer.0.lock().unwrap() = true;
            self.peer.1.notify_one();
        }
    }

    /// The steps of `Poller::try_wait` and `sleep`, until `turn` has worked.
    fn until(&self, mut turn: impl FnMut() -> bool) {
        let mut worked = turn();
        while !worked {
            self.rings.set_asleep(true);
            fence(Ordering::SeqCst);
            worked = turn();
            if !worked {
                let mut is_rung = self.own.0.lock().unwrap();
                while !std::mem::take(&mut *is_rung) {
                    is_rung = self.own.1.wait(is_rung).unwrap();
                }
            }
            self.rings.set_asleep(false);
        }
    }
}

/// Each side sleeps whenever it can do nothing: the consumer for a message, the producer for room.
fn check(lengths: &'static [usize]) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(move || {
        let (memory, doorbells) = (Model::new(), [(); 2].map(|()| Arc::<Doorbell>::default()));
        let [sender, receiver] = [0, 1].map(|side| Side {
            rings: Rings::new(memory.clone(), side == 0),
            own: doorbells[side].clone(),
            peer: doorbells[1 - side].clone(),
        });
        let producing = loom::thread::spawn(move || {
            let mut producer = Producer::new();
            for (mark, &length) in (1..).zip(lengths) {
                sender.until(|| producer.push(&sender.rings, &[mark; 40], &vec![mark; length]));
                sender.flush(true);
            }
        });
        let mut consumer = Consumer::default();
        for (mark, &length) in (1..).zip(lengths) {
            receiver.until(|| {
                consumer
                    .peek(&receiver.rings)
                    .unwrap()
                    .inspect(|&found| assert_eq!(found, length))
                    .is_some()
            });
            let mut payload = vec![0; length];
            assert_eq!(
                (consumer.pop(&receiver.rings, &mut payload), payload),
                ([mark; 40], vec![mark; length])
            );
            consumer.publish(&receiver.rings);
            receiver.flush(false);
        }
        producing.join().unwrap();
    });
}

#[test]
fn descriptors_are_reused_only_once_consumed() {
    check(&[0, 0, 0]);
}

#[test]
fn payloads_wrap_around_without_a_race() {
    check(&[LINE, 2 * LINE, LINE]);
}
