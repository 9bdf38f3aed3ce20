//! Keeps idle connections and volumes out of a core's turns.
//!
//! A member that has had nothing to do is parked, and costs nothing until one of its sources raises its
//! wake flag or its deadline comes. Wake flags nest, so a connection's also wakes its volume.

use std::cell::{Cell, RefCell};
use std::cmp::Ordering;
use std::rc::Rc;

/// Tells a run queue that a member has work. The flag stays raised while the member is awake, so
/// raising it again is one load.
#[derive(Clone, Debug, Default)]
pub struct WakeFlag(Rc<FlagState>);

#[derive(Debug, Default)]
struct FlagState {
    is_lowered: Cell<bool>,
    parent: Option<WakeFlag>,
    /// A member's place in its run queue, for as long as it is there.
    index: Cell<Option<usize>>,
    /// In a run queue's own flag, the places of the parked members whose flags have been raised.
    raised: RefCell<Vec<usize>>,
}

impl WakeFlag {
    fn under(parent: &Self) -> Self {
        parent.raise();
        Self(Rc::new(FlagState { parent: Some(parent.clone()), ..FlagState::default() }))
    }

    #[inline]
    pub fn raise(&self) {
        if self.is_lowered() {
            self.raise_lowered();
        }
    }

    #[inline(never)]
    fn raise_lowered(&self) {
        let mut next = Some(self);
        while let Some(wake_flag) = next.filter(|wake_flag| wake_flag.is_lowered()) {
            wake_flag.0.is_lowered.set(false);
            next = wake_flag.0.parent.as_ref();
            if let Some((queue, index)) = next.zip(wake_flag.0.index.get()) {
                queue.0.raised.borrow_mut().push(index);
            }
        }
    }

    #[inline]
    pub fn is_lowered(&self) -> bool {
        self.0.is_lowered.get()
    }
}

#[derive(Debug)]
struct Entry<T> {
    member: T,
    wake_flag: WakeFlag,
    /// `None` while it is awake.
    parked_until: Option<u64>,
    has_worked: bool,
}

impl<T> Entry<T> {
    /// This counts as work. The member may have been changed after its turn, and must not be parked
    /// before it has had another.
    fn wake(&mut self) -> &mut T {
        self.wake_flag.raise();
        self.has_worked = true;
        &mut self.member
    }
}

/// Members in the order of their arrival. Whatever reaches one mutably wakes it.
#[derive(Debug)]
pub struct RunQueue<T> {
    entries: Vec<Entry<T>>,
    awake: Vec<usize>,
    /// Raised along with the flag of any parked member.
    wake_flag: WakeFlag,
    next_deadline: u64,
}

impl<T> RunQueue<T> {
    /// `parent` is the wake flag of the member that holds this run queue, if one does.
    pub fn new(parent: &WakeFlag) -> Self {
        let wake_flag = WakeFlag::under(parent);
        Self { entries: Vec::new(), awake: Vec::new(), wake_flag, next_deadline: u64::MAX }
    }

    /// The member must have all its sources raise the wake flag.
    pub fn add(&mut self, make: impl FnOnce(&WakeFlag) -> T) {
        let wake_flag = WakeFlag::under(&self.wake_flag);
        wake_flag.0.index.set(Some(self.entries.len()));
        let member = make(&wake_flag);
        self.entries.push(Entry { member, wake_flag, parked_until: None, has_worked: true });
        // So that waking never allocates.
        self.awake.reserve(self.entries.len() - self.awake.len());
        self.wake_flag.0.raised.borrow_mut().reserve(self.entries.len());
        self.awake.push(self.entries.len() - 1);
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn all_parked(&self) -> bool {
        self.awake.is_empty() && self.wake_flag.is_lowered()
    }

    pub fn awake_count(&self) -> usize {
        self.awake.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().map(|entry| &entry.member)
    }

    pub fn iter_awake(&self) -> impl Iterator<Item = &T> {
        self.awake.iter().map(|&index| &self.entries[index].member)
    }

    pub fn wake_all(&mut self) {
        self.entries.iter_mut().for_each(|entry| _ = entry.wake());
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.wake_all();
        self.entries.iter_mut().map(|entry| &mut entry.member)
    }

    /// For members that arrived in the order that `compare` sees.
    pub fn search(&mut self, mut compare: impl FnMut(&T) -> Ordering) -> Option<&mut T> {
        let index = self.entries.binary_search_by(|entry| compare(&entry.member)).ok()?;
        Some(self.entries[index].wake())
    }

    pub fn find(&mut self, mut matches: impl FnMut(&T) -> bool) -> Option<&mut T> {
        let index = self.entries.iter().position(|entry| matches(&entry.member))?;
        Some(self.entries[index].wake())
    }

    /// The member that was given this wake flag.
    pub fn member_with(&mut self, wake_flag: &WakeFlag) -> Option<&mut T> {
        let entry = self.entries.get_mut(wake_flag.0.index.get()?)?;
        Rc::ptr_eq(&entry.wake_flag.0, &wake_flag.0).then(|| entry.wake())
    }

    /// Wakes up to `count` members from place `first` on, and returns where the next call goes on.
    pub fn wake_some(&mut self, first: usize, count: usize) -> usize {
        let total = self.entries.len();
        let places = (first..first + count.min(total)).map(|place| place % total);
        places.for_each(|place| self.entries[place].wake_flag.raise());
        (first + count).checked_rem(total).unwrap_or(0)
    }

    /// Wakes all the others.
    pub fn remove(&mut self, mut matches: impl FnMut(&T) -> bool) -> Option<T> {
        let index = self.entries.iter().position(|entry| matches(&entry.member))?;
        self.unpark_flagged();
        let removed = self.entries.remove(index);
        removed.wake_flag.0.index.set(None);
        self.retain(|_| true);
        Some(removed.member)
    }

    /// Wakes all that it keeps.
    #[cold]
    #[inline(never)]
    pub fn retain(&mut self, mut keeps: impl FnMut(&mut T) -> bool) {
        for entry in &mut self.entries {
            entry.wake();
            entry.parked_until = None;
            if !keeps(&mut entry.member) {
                entry.wake_flag.0.index.set(None);
            }
        }
        self.drop_removed();
    }

    /// Asks only the members that are awake, and wakes no other.
    #[cold]
    #[inline(never)]
    pub fn retain_awake(&mut self, mut keeps: impl FnMut(&mut T) -> bool) {
        self.unpark_flagged();
        let mut has_removed = false;
        for &index in &self.awake {
            let entry = &mut self.entries[index];
            if !keeps(&mut entry.member) {
                entry.wake_flag.0.index.set(None);
                has_removed = true;
            }
        }
        if has_removed {
            self.drop_removed();
        }
    }

    /// Drops the members that have lost their places, and numbers the rest again.
    fn drop_removed(&mut self) {
        self.entries.retain(|entry| entry.wake_flag.0.index.get().is_some());
        self.wake_flag.0.raised.borrow_mut().clear();
        self.awake.clear();
        for (index, entry) in self.entries.iter_mut().enumerate() {
            entry.wake_flag.0.index.set(Some(index));
            if !entry.wake_flag.is_lowered() {
                entry.parked_until = None;
                self.awake.push(index);
            }
        }
    }

    /// Gives each member that is awake a turn, which says whether it did anything.
    #[inline]
    pub fn take_turns(&mut self, mut turn: impl FnMut(&mut T) -> bool) -> bool {
        if !self.wake_flag.is_lowered() {
            self.unpark_flagged();
        }
        let mut worked = false;
        for &index in &self.awake {
            let entry = &mut self.entries[index];
            if turn(&mut entry.member) {
                (entry.has_worked, worked) = (true, true);
            }
        }
        worked
    }

    #[cold]
    #[inline(never)]
    fn unpark_flagged(&mut self) {
        self.wake_flag.0.is_lowered.set(true);
        for index in self.wake_flag.0.raised.borrow_mut().drain(..) {
            if self.entries[index].parked_until.take().is_some() {
                self.awake.push(index);
            }
        }
    }

    /// The first `count` of the last turns come last from now on.
    pub fn rotate(&mut self, count: usize) {
        if count < self.awake.len() {
            self.awake.rotate_left(count);
        }
    }

    /// Parks those that have done nothing since the last call, if `settle` gives them a time to
    /// wake. It must give none to a member that has work which no wake flag will announce.
    pub fn park_idle(&mut self, mut settle: impl FnMut(&mut T) -> Option<u64>) {
        self.awake.retain(|&index| {
            let entry = &mut self.entries[index];
            let has_worked = std::mem::take(&mut entry.has_worked);
            entry.parked_until = settle(&mut entry.member).filter(|_| !has_worked);
            let Some(deadline) = entry.parked_until else { return true };
            entry.wake_flag.0.is_lowered.set(true);
            self.next_deadline = self.next_deadline.min(deadline);
            false
        });
    }

    #[inline]
    pub fn wake_due(&mut self, now: u64) {
        if self.next_deadline > now {
            return;
        }
        self.next_deadline = u64::MAX;
        for entry in &self.entries {
            match entry.parked_until {
                Some(deadline) if deadline <= now => entry.wake_flag.raise(),
                Some(deadline) => self.next_deadline = self.next_deadline.min(deadline),
                None => {}
            }
        }
    }

    /// The earliest of all members, where `of` gives that of one that is awake.
    pub fn deadline(&self, of: impl Fn(&T) -> u64) -> u64 {
        let awake = self.awake.iter().map(|&index| of(&self.entries[index].member));
        awake.fold(self.next_deadline, u64::min)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn visited(run_queue: &mut RunQueue<(u64, WakeFlag)>) -> Vec<u64> {
        let mut names = Vec::new();
        run_queue.take_turns(|(name, _)| {
            names.push(*name);
            false
        });
        names
    }

    fn resting(parent: &WakeFlag) -> RunQueue<(u64, WakeFlag)> {
        let mut run_queue = RunQueue::new(parent);
        (0..4).for_each(|name| run_queue.add(|wake_flag| (name, wake_flag.clone())));
        for _ in 0..2 {
            assert_eq!(visited(&mut run_queue), [0, 1, 2, 3]);
            run_queue.park_idle(|(name, _)| Some(100 + *name));
        }
        assert!(run_queue.all_parked());
        run_queue
    }

    #[test]
    fn a_wake_flag_or_a_deadline_wakes_its_member_alone() {
        let mut run_queue = resting(&WakeFlag::default());
        run_queue.wake_due(99);
        assert_eq!(visited(&mut run_queue), [0; 0]);
        run_queue.iter().nth(2).unwrap().1.raise();
        assert_eq!(visited(&mut run_queue), [2]);
        run_queue.wake_due(100);
        assert_eq!((visited(&mut run_queue), run_queue.deadline(|_| 500)), (vec![2, 0], 101));
    }

    #[test]
    fn a_member_stays_awake_while_it_works_or_has_not_settled() {
        let mut run_queue = resting(&WakeFlag::default());
        run_queue.wake_due(200);
        run_queue.take_turns(|(name, _)| *name == 1);
        run_queue.park_idle(|(name, _)| (*name != 3).then_some(u64::MAX));
        assert_eq!(visited(&mut run_queue), [1, 3]);
    }

    #[test]
    fn a_member_that_is_reached_late_in_a_turn_gets_another() {
        type Reach = fn(&mut RunQueue<(u64, WakeFlag)>);
        let ways: [Reach; 5] = [
            RunQueue::wake_all,
            |run_queue| _ = run_queue.iter_mut(),
            |run_queue| _ = run_queue.find(|(name, _)| *name == 2),
            |run_queue| _ = run_queue.search(|(name, _)| name.cmp(&2)),
            |run_queue| run_queue.retain(|_| true),
        ];
        for (way, reach) in ways.into_iter().enumerate() {
            let mut run_queue = resting(&WakeFlag::default());
            reach(&mut run_queue);
            visited(&mut run_queue);
            run_queue.park_idle(|_| Some(u64::MAX));
            assert!(visited(&mut run_queue).contains(&2), "way {way}");
        }
    }

    #[test]
    fn a_wake_flag_wakes_the_holder_of_its_run_queue_too() {
        let mut outer = RunQueue::new(&WakeFlag::default());
        outer.add(resting);
        for _ in 0..2 {
            outer.take_turns(|_| false);
            outer.park_idle(|inner| inner.all_parked().then_some(u64::MAX));
        }
        assert!(outer.all_parked());
        outer.iter().flat_map(RunQueue::iter).nth(1).unwrap().1.raise();
        assert!(outer.take_turns(|inner| visited(inner) == [1]));
    }
}
