//! Keeps idle connections and volumes out of a core's turns.
//!
//! A member that has had nothing to do rests, and costs nothing until one of its sources rings its
//! bell or its deadline comes. Bells nest, so a connection's also wakes its volume.

use std::cell::Cell;
use std::cmp::Ordering;
use std::rc::Rc;

/// It stays rung for as long as its member is awake, so ringing is then one load.
#[derive(Clone, Debug, Default)]
pub struct Bell(Rc<Chime>);

#[derive(Debug, Default)]
struct Chime {
    is_silent: Cell<bool>,
    parent: Option<Bell>,
}

impl Bell {
    fn under(parent: &Self) -> Self {
        parent.ring();
        Self(Rc::new(Chime { is_silent: Cell::new(false), parent: Some(parent.clone()) }))
    }

    #[inline]
    pub(crate) fn ring(&self) {
        let mut next = Some(self);
        while let Some(bell) = next.filter(|bell| bell.is_silent()) {
            bell.0.is_silent.set(false);
            next = bell.0.parent.as_ref();
        }
    }

    #[inline]
    pub(crate) fn is_silent(&self) -> bool {
        self.0.is_silent.get()
    }
}

#[derive(Debug)]
struct Seat<T> {
    member: T,
    bell: Bell,
    /// `None` while it is awake.
    rests_until: Option<u64>,
    has_worked: bool,
}

impl<T> Seat<T> {
    /// This counts as work. The member may have been changed after its turn, and must not rest
    /// before it has had another.
    fn wake(&mut self) -> &mut T {
        self.bell.ring();
        self.has_worked = true;
        &mut self.member
    }
}

/// Members in the order of their arrival. Whatever reaches one mutably wakes it.
#[derive(Debug)]
pub struct Rota<T> {
    seats: Vec<Seat<T>>,
    awake: Vec<usize>,
    /// Rung when a resting member's is.
    bell: Bell,
    next_deadline: u64,
}

impl<T> Rota<T> {
    /// `parent` is the bell of the member that holds this rota, if one does.
    pub fn new(parent: &Bell) -> Self {
        let bell = Bell::under(parent);
        Self { seats: Vec::new(), awake: Vec::new(), bell, next_deadline: u64::MAX }
    }

    /// The member must have all its sources ring the bell.
    pub fn add(&mut self, make: impl FnOnce(&Bell) -> T) {
        let bell = Bell::under(&self.bell);
        let member = make(&bell);
        self.seats.push(Seat { member, bell, rests_until: None, has_worked: true });
        // So that waking never allocates.
        self.awake.reserve(self.seats.len() - self.awake.len());
        self.awake.push(self.seats.len() - 1);
    }

    pub fn is_empty(&self) -> bool {
        self.seats.is_empty()
    }

    pub fn all_rest(&self) -> bool {
        self.awake.is_empty() && self.bell.is_silent()
    }

    pub fn awake_count(&self) -> usize {
        self.awake.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.seats.iter().map(|seat| &seat.member)
    }

    pub fn wake_all(&mut self) {
        self.seats.iter_mut().for_each(|seat| _ = seat.wake());
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.wake_all();
        self.seats.iter_mut().map(|seat| &mut seat.member)
    }

    /// For members that arrived in the order that `compare` sees.
    pub fn search(&mut self, mut compare: impl FnMut(&T) -> Ordering) -> Option<&mut T> {
        let index = self.seats.binary_search_by(|seat| compare(&seat.member)).ok()?;
        Some(self.seats[index].wake())
    }

    pub fn find(&mut self, mut matches: impl FnMut(&T) -> bool) -> Option<&mut T> {
        let index = self.seats.iter().position(|seat| matches(&seat.member))?;
        Some(self.seats[index].wake())
    }

    /// Wakes all the others.
    pub fn remove(&mut self, mut matches: impl FnMut(&T) -> bool) -> Option<T> {
        let index = self.seats.iter().position(|seat| matches(&seat.member))?;
        let removed = self.seats.remove(index).member;
        self.retain(|_| true);
        Some(removed)
    }

    /// Wakes all that it keeps.
    #[cold]
    #[inline(never)]
    pub fn retain(&mut self, mut keeps: impl FnMut(&mut T) -> bool) {
        self.seats.retain_mut(|seat| keeps(&mut seat.member));
        for seat in &mut self.seats {
            seat.wake();
            seat.rests_until = None;
        }
        self.awake.clear();
        self.awake.extend(0..self.seats.len());
    }

    /// Gives each member that is awake a turn, which says whether it did anything.
    #[inline]
    pub fn take_turns(&mut self, mut turn: impl FnMut(&mut T) -> bool) -> bool {
        if !self.bell.is_silent() {
            self.answer_bells();
        }
        let mut worked = false;
        for &index in &self.awake {
            let seat = &mut self.seats[index];
            if turn(&mut seat.member) {
                (seat.has_worked, worked) = (true, true);
            }
        }
        worked
    }

    #[cold]
    #[inline(never)]
    fn answer_bells(&mut self) {
        self.bell.0.is_silent.set(true);
        for (index, seat) in self.seats.iter_mut().enumerate() {
            if !seat.bell.is_silent() && seat.rests_until.take().is_some() {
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

    /// Rests those that have done nothing since the last call, if `settle` gives them a time to
    /// wake. It must give none to a member that has work which no bell will announce.
    pub fn rest_idle(&mut self, mut settle: impl FnMut(&mut T) -> Option<u64>) {
        self.awake.retain(|&index| {
            let seat = &mut self.seats[index];
            let has_worked = std::mem::take(&mut seat.has_worked);
            seat.rests_until = settle(&mut seat.member).filter(|_| !has_worked);
            let Some(deadline) = seat.rests_until else { return true };
            seat.bell.0.is_silent.set(true);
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
        for seat in &self.seats {
            match seat.rests_until {
                Some(deadline) if deadline <= now => seat.bell.ring(),
                Some(deadline) => self.next_deadline = self.next_deadline.min(deadline),
                None => {}
            }
        }
    }

    /// The earliest of all members, where `of` gives that of one that is awake.
    pub fn deadline(&self, of: impl Fn(&T) -> u64) -> u64 {
        let awake = self.awake.iter().map(|&index| of(&self.seats[index].member));
        awake.fold(self.next_deadline, u64::min)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn visited(rota: &mut Rota<(u64, Bell)>) -> Vec<u64> {
        let mut names = Vec::new();
        rota.take_turns(|(name, _)| {
            names.push(*name);
            false
        });
        names
    }

    fn resting(parent: &Bell) -> Rota<(u64, Bell)> {
        let mut rota = Rota::new(parent);
        (0..4).for_each(|name| rota.add(|bell| (name, bell.clone())));
        for _ in 0..2 {
            assert_eq!(visited(&mut rota), [0, 1, 2, 3]);
            rota.rest_idle(|(name, _)| Some(100 + *name));
        }
        assert!(rota.all_rest());
        rota
    }

    #[test]
    fn a_bell_or_a_deadline_wakes_its_member_alone() {
        let mut rota = resting(&Bell::default());
        rota.wake_due(99);
        assert_eq!(visited(&mut rota), [0; 0]);
        rota.iter().nth(2).unwrap().1.ring();
        assert_eq!(visited(&mut rota), [2]);
        rota.wake_due(100);
        assert_eq!((visited(&mut rota), rota.deadline(|_| 500)), (vec![2, 0], 101));
    }

    #[test]
    fn a_member_stays_awake_while_it_works_or_has_not_settled() {
        let mut rota = resting(&Bell::default());
        rota.wake_due(200);
        rota.take_turns(|(name, _)| *name == 1);
        rota.rest_idle(|(name, _)| (*name != 3).then_some(u64::MAX));
        assert_eq!(visited(&mut rota), [1, 3]);
    }

    #[test]
    fn a_member_that_is_reached_late_in_a_turn_gets_another() {
        type Reach = fn(&mut Rota<(u64, Bell)>);
        let ways: [Reach; 5] = [
            Rota::wake_all,
            |rota| _ = rota.iter_mut(),
            |rota| _ = rota.find(|(name, _)| *name == 2),
            |rota| _ = rota.search(|(name, _)| name.cmp(&2)),
            |rota| rota.retain(|_| true),
        ];
        for (way, reach) in ways.into_iter().enumerate() {
            let mut rota = resting(&Bell::default());
            reach(&mut rota);
            visited(&mut rota);
            rota.rest_idle(|_| Some(u64::MAX));
            assert!(visited(&mut rota).contains(&2), "way {way}");
        }
    }

    #[test]
    fn a_bell_wakes_the_holder_of_its_rota_too() {
        let mut outer = Rota::new(&Bell::default());
        outer.add(resting);
        for _ in 0..2 {
            outer.take_turns(|_| false);
            outer.rest_idle(|inner| inner.all_rest().then_some(u64::MAX));
        }
        assert!(outer.all_rest());
        outer.iter().flat_map(Rota::iter).nth(1).unwrap().1.ring();
        assert!(outer.take_turns(|inner| visited(inner) == [1]));
    }
}
