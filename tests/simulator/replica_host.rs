//! A replica's machine and process. Its turn is the engine's.

use std::cell::Cell;
use std::cell::{RefCell, RefMut};
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use tercet_protocol::{
    Answer, Geometry, HEARTBEAT, Instant, Operation, Path, Record, Replica, SESSIONS_MAX,
    SnapshotId, SnapshotQuery, Storage,
};
use tercet_store::{DirtyLimits, LoadError, Loaded, Stamp, Store};

use crate::context::{Context, SECTOR, Value, decode};
use crate::damage::{Harm, Sectors, blocks_around};
use crate::disk::SimulatedDisk;
use crate::hardware::{Files, Hardware};
use crate::network::{Arrival, End};
use crate::world::{Judge, Setup};

/// The bytes that each stamp of each chunk has stood for, on any replica.
pub(crate) type Meanings = HashMap<(u64, Stamp), Vec<Value>>;

struct Process {
    replica: Replica<Store<SimulatedDisk>>,
    sessions: [Option<End>; SESSIONS_MAX],
    wake_at: Option<Instant>,
    /// When a core would wake the image to look at its disk.
    next_look: Instant,
    is_stopping: bool,
    was_current: bool,
    last_snapshot: SnapshotId,
}

pub(crate) struct ReplicaHost {
    context: Rc<Context>,
    disk: SimulatedDisk,
    limits: DirtyLimits,
    process: Option<Process>,
    /// The last that its process had.
    pub record: Record,
    pub is_frozen: Rc<Cell<bool>>,
    /// It has lost power or had an I/O error, and has not been current since.
    pub is_damaged: bool,
}

impl ReplicaHost {
    pub(crate) fn new(context: Rc<Context>, record: Record, setup: &Setup) -> Self {
        let (hardware, limits) =
            (Hardware::formatted(context.clone(), &record, setup), setup.limits);
        let disk = SimulatedDisk(Rc::new(RefCell::new(hardware)));
        let mut host = Self {
            context,
            disk,
            limits,
            process: None,
            record,
            is_frozen: Rc::default(),
            is_damaged: false,
        };
        host.start();
        host
    }

    pub(crate) fn hardware(&self) -> RefMut<'_, Hardware> {
        self.disk.0.borrow_mut()
    }

    pub(crate) fn image(&self) -> Vec<Value> {
        self.hardware().files.image.cached.iter().map(|content| content[0]).collect()
    }

    pub(crate) fn harm(&self) -> Harm {
        self.hardware().harm
    }

    pub(crate) fn has_doubts(&self) -> bool {
        self.store().is_some_and(Storage::has_doubts)
    }

    /// Its machine is stopped, and returns to a snapshot.
    pub(crate) fn restore(&mut self, files: Files) {
        self.lose_power(0.0);
        self.hardware().files = files;
        self.hardware().lose_power(1.0);
    }

    pub(crate) fn store(&self) -> Option<&Store<SimulatedDisk>> {
        self.process.as_ref().map(|process| process.replica.storage())
    }

    pub(crate) fn is_listening(&self) -> bool {
        !self.is_frozen.get() && self.process.as_ref().is_some_and(|process| !process.is_stopping)
    }

    /// Unless it runs. A failing disk may keep it from starting.
    pub(crate) fn start(&mut self) {
        if self.process.is_some() {
            return;
        }
        match Loaded::load(&mut self.disk.clone(), self.limits) {
            Ok(loaded) => {
                self.record.geometry = loaded.record().geometry;
                self.process = Some(Process {
                    replica: Replica::new(Store::new(self.disk.clone(), loaded)),
                    sessions: Default::default(),
                    wake_at: Some(self.context.now()),
                    next_look: Instant(0),
                    is_stopping: false,
                    was_current: false,
                    last_snapshot: SnapshotId(0),
                });
            }
            Err(LoadError::Io(_)) => self.context.reach("a start failed"),
            Err(LoadError::Damage(damage)) => panic!("a replica cannot start: {damage}"),
        }
        self.is_damaged |= std::mem::take(&mut self.disk.0.borrow_mut().has_erred);
    }

    pub(crate) fn stop(&mut self) {
        if let Some(process) = &mut self.process {
            (process.is_stopping, process.wake_at) = (true, Some(self.context.now()));
            (0..SESSIONS_MAX).for_each(|session| process.close(session));
        }
    }

    pub(crate) fn kill(&mut self) {
        self.process = None;
        self.is_frozen.set(false);
        self.hardware().abandon_running(self.context.pick(&[0.0, 0.5, 1.0]));
        self.is_damaged |= std::mem::take(&mut self.disk.0.borrow_mut().has_erred);
    }

    /// Each unsynced sector survives with this probability.
    pub(crate) fn lose_power(&mut self, probability: f64) {
        if let Some(process) = self.process.take().filter(|_| self.context.chance(0.3)) {
            process.sessions.into_iter().flatten().for_each(End::vanish);
        }
        self.hardware().abandon_running(1.0);
        self.hardware().lose_power(probability);
        self.is_frozen.set(false);
        self.is_damaged = true;
    }

    pub(crate) fn accept(&mut self, end: End) {
        let process = self.process.as_mut().expect("it is listening");
        let vacant = process.sessions.iter().position(Option::is_none);
        let session = vacant.unwrap_or(usize::from(process.replica.owner() == Some(0)));
        process.close(session);
        end.stop_heartbeats_while(self.is_frozen.clone());
        process.sessions[session] = Some(end);
    }

    pub(crate) fn next_due(&self) -> Option<Instant> {
        let process = self.process.as_ref().filter(|_| !self.is_frozen.get())?;
        let replica = &process.replica;
        let sessions = process.sessions.iter().enumerate().filter_map(|(session, end)| {
            let end = end.as_ref()?;
            let arrival = end.next_arrival().filter(|_| replica.wants_input(session));
            if end.has_new_room() { Some(self.context.now()) } else { arrival }
        });
        let deadlines = [replica.owner().map(|_| process.next_look), replica.storage().deadline()];
        let others = [process.wake_at, self.hardware().next_due()].into_iter().chain(deadlines);
        sessions.chain(others.flatten()).min()
    }

    pub(crate) fn turn(&mut self, index: usize, judge: &mut Judge) {
        let (context, process) = (&self.context, self.process.as_mut().expect("it was due"));
        let now = context.now();
        process.replica.handle_time(now);
        process.next_look = now.next_multiple_of(HEARTBEAT);
        let mut worked = process.receive_messages(context, index);
        worked |= process.replica.storage_mut().poll(now);
        worked |= process.replica.handle_storage();
        worked |= process.speak();
        if context.are_peers_honest() {
            process.replica.check_invariants();
        }
        let has_stopped = process.is_stopping && process.replica.storage_mut().stop();

        let hardware = &mut *self.disk.0.borrow_mut();
        worked |= std::mem::take(&mut hardware.was_short);
        process.wake_at = worked.then(|| now + Duration::from_micros(1));
        let store = process.replica.storage();
        let is_current = store.progress().durable.is_some();
        self.is_damaged &= !is_current || process.was_current;
        self.is_damaged |= std::mem::take(&mut hardware.has_erred);
        let table = store.snapshot_state().table;
        let is_new = std::mem::replace(&mut process.last_snapshot, table.last_id) != table.last_id;
        if let Some(newest) =
            table.newest().filter(|_| is_new && process.was_current && context.are_peers_honest())
        {
            let image: Vec<_> =
                hardware.files.image.cached.iter().map(|content| content[0]).collect();
            judge.snapshots.note(newest.created_ns, &image, hardware.harm.any(), judge.excused);
        }
        process.was_current = is_current;
        // Any other write that fails stops the replica.
        let refused = std::mem::take(&mut hardware.refused);
        hardware.harm.unmended |= if is_current || store.fault().is_some() { 0 } else { refused };
        if self.record != *store.record() {
            self.record = store.record().clone();
            let Record { promise, rank, mixed, members, .. } = &self.record;
            context.trace(format_args!(
                "replica {index} stored promise {}, {rank}, {} members, mixed {mixed:?}; has {:?}",
                promise.epoch.0,
                members.len(),
                store.standing()
            ));
        }
        if has_stopped {
            context.reach("a replica stopped cleanly");
            hardware.note.take_if(|_| store.fault().is_none());
            self.process = None;
        }
    }

    /// Asks its store behind the relay's back, while that has nothing else to do. `None` for a bad block.
    pub(crate) fn ask(
        &mut self,
        query: SnapshotQuery,
        sectors: &Range<usize>,
    ) -> Option<Vec<Value>> {
        let process = self.process.as_mut().expect("it runs");
        let (offset, length) = ((sectors.start * SECTOR) as u64, (sectors.len() * SECTOR) as u32);
        let store = process.replica.storage_mut();
        store.push(Operation::Query { id: 0, query, offset, length });
        while store.answer().is_none() {
            self.context.now.set(self.context.now() + Duration::from_micros(200));
            store.poll(self.context.now());
        }
        let values = if let Some(Answer::Read { data, .. }) = store.answer() {
            Some(decode(data))
        } else {
            None
        };
        store.discard_answer();
        process.wake_at = Some(self.context.now());
        values
    }

    /// Outside the chunks that any disk has harmed.
    pub(crate) fn check_stamps(&self, index: usize, meanings: &mut Meanings, harmed: Sectors) {
        if !self.context.are_peers_honest() {
            return;
        }
        let (Some(store), geometry, image) = (self.store(), self.record.geometry, self.image())
        else {
            return;
        };
        for chunk in 0..geometry.chunks() {
            let Some(stamp) = store.settled_stamp(chunk).filter(|&stamp| stamp != Stamp::UNKNOWN)
            else {
                continue;
            };
            // With the zeros that a short last chunk gains when the volume grows.
            let bytes =
                Geometry { size_bytes: (image.len() * SECTOR) as u64, ..geometry }.bytes_of(chunk);
            let sectors = bytes.start as usize / SECTOR..bytes.end as usize / SECTOR;
            if harmed != 0 && blocks_around(geometry, sectors.clone()) & harmed != 0 {
                continue;
            }
            let held = &image[sectors];
            let first_seen =
                || if stamp == Stamp::ZEROS { vec![0; held.len()] } else { held.into() };
            let meant = meanings.entry((chunk, stamp)).or_insert_with(first_seen);
            assert_eq!(
                held, meant,
                "replica {index} has other bytes for {stamp:x?} of chunk {chunk}"
            );
        }
    }
}

impl Process {
    fn close(&mut self, session: usize) {
        self.sessions[session] = None;
        self.replica.handle_disconnect(session);
    }

    fn receive_messages(&mut self, context: &Context, index: usize) -> bool {
        let mut worked = false;
        for session in 0..SESSIONS_MAX {
            while self.replica.wants_input(session)
                && let Some(arrival) = self.sessions[session].as_ref().and_then(End::receive)
            {
                worked = true;
                let Arrival::Message(header, payload) = arrival else {
                    self.close(session);
                    break;
                };
                if let Err(violation) =
                    self.replica.handle_message(session, &header, payload, Path::Wire)
                {
                    context.trace(format_args!("replica {index} objects: {violation}"));
                    crate::world::expect_only_corruption(context, &violation);
                }
            }
        }
        worked
    }

    fn speak(&mut self) -> bool {
        let mut worked = false;
        for session in 0..SESSIONS_MAX {
            if self.replica.is_deposed(session) {
                self.close(session);
            } else if let Some(end) = &self.sessions[session] {
                end.forget_refusal();
                self.replica.transmit(session, |header, body| {
                    let was_taken = end.send(header, &body);
                    worked |= was_taken;
                    was_taken
                });
            }
        }
        worked
    }
}
