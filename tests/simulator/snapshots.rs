//! What each snapshot must hold, and for how long.
//!
//! A replica's image is noted as it takes a snapshot. Once that is answered, the oracle judges those
//! values as one read of the whole volume, and every later look at the snapshot must find them.

use std::collections::BTreeMap;
use std::ops::Range;

use tercet_protocol::{Epoch, Mode, Snapshot, SnapshotQuery, Snapshots, Storage};

use crate::context::{SECTOR, Value};
use crate::damage::{ROT, Sectors, blocks_around};
use crate::oracle::{Client, Invocation};
use crate::world::{Judge, World};

/// A snapshot's time, which is the tag of the request that took it.
pub(crate) type Moment = u64;
/// `None` for a sector that nobody has seen on a sound disk.
type Values = Vec<Option<Value>>;

#[derive(Default)]
pub(crate) struct History {
    /// What the replicas had as they took each.
    noted: BTreeMap<Moment, Values>,
    /// What clients may rely on.
    values: BTreeMap<Moment, Values>,
    /// The epoch that answered each creation, until a deletion is tried.
    created: BTreeMap<Moment, Epoch>,
    /// The same for deletions. One that has only been tried has the last epoch.
    deleted: BTreeMap<Moment, Epoch>,
    /// The newest revision of the access list that each epoch has stored.
    access: BTreeMap<Epoch, u64>,
    rolling_back_to: Option<Moment>,
    /// An operator has accepted a loss, which may include snapshots.
    pub may_be_gone: bool,
    /// A repair's target in doubt has become a source, and may have kept blocks that it could not check.
    pub may_have_lost_blocks: bool,
    pub failed_reads: Vec<Range<usize>>,
}

impl History {
    pub(crate) fn note(
        &mut self,
        moment: Moment,
        image: &[Value],
        harmed: Sectors,
        excused: Sectors,
    ) {
        let noted = self.noted.entry(moment).or_insert_with(|| vec![None; image.len()]);
        for (sector, (noted, &value)) in noted.iter_mut().zip(image).enumerate() {
            if (harmed | excused) >> sector & 1 == 0 {
                assert_eq!(*noted.get_or_insert(value), value, "two moments in sector {sector}");
            }
        }
    }

    pub(crate) fn try_deletion(&mut self, moment: Moment) {
        self.created.remove(&moment);
        self.deleted.entry(moment).or_insert(Epoch(u64::MAX));
    }

    pub(crate) fn confirm_deletion(&mut self, moment: Moment, epoch: Epoch) {
        self.deleted.insert(moment, epoch);
    }

    pub(crate) fn confirm_access(&mut self, revision: u64, epoch: Epoch) {
        self.access.insert(epoch, revision);
    }

    pub(crate) fn is_known(&self, moment: Moment) -> bool {
        self.values.get(&moment).is_some_and(|values| values.iter().all(Option::is_some))
    }

    /// For a table that a majority has stored in this epoch.
    fn check_table(&self, table: &Snapshots, epoch: Epoch) {
        for (_, &revision) in self.access.range(..epoch) {
            assert!(
                table.access.revision >= revision || self.may_be_gone,
                "a revocation is undone"
            );
        }
        let has = |moment: Moment| table.list.iter().any(|snapshot| snapshot.created_ns == moment);
        for (&moment, _) in self.created.iter().filter(|&(_, &since)| since < epoch) {
            assert!(has(moment) || self.may_be_gone, "snapshot {moment} has vanished");
        }
        for (&moment, _) in self.deleted.iter().filter(|&(_, &since)| since < epoch) {
            assert!(!has(moment) || self.may_be_gone, "snapshot {moment} is back");
        }
    }
}

impl Judge {
    fn is_judged(&self, sector: usize) -> bool {
        self.excused >> sector & 1 == 0
    }

    pub(crate) fn confirm_snapshot(&mut self, moment: Moment, taking: &Invocation, epoch: Epoch) {
        // A repair's target may have been the only one to take it and live.
        let noted = self.snapshots.noted.get(&moment).cloned().unwrap_or_default();
        for (sector, value) in noted.into_iter().enumerate() {
            if let Some(value) = value.filter(|_| self.is_judged(sector)) {
                self.oracle.read(&taking.of_sector(sector), epoch, &[value]);
                self.see_snapshot(moment, sector, value);
            }
        }
        if !self.snapshots.deleted.contains_key(&moment) {
            self.snapshots.created.insert(moment, epoch);
        }
    }

    /// One that was never answered holds whatever it is first seen to hold.
    pub(crate) fn see_snapshot(&mut self, moment: Moment, sector: usize, value: Value) {
        if self.is_judged(sector) {
            assert!(value < ROT, "snapshot {moment} has rot in sector {sector}");
            let values =
                self.snapshots.values.entry(moment).or_insert_with(|| vec![None; self.sectors]);
            let known = *values[sector].get_or_insert(value);
            assert_eq!(value, known, "sector {sector} of snapshot {moment}");
        }
    }

    /// `is_marked` says of a sector whether its block is among the changes.
    pub(crate) fn see_changes(
        &self,
        moments: [Moment; 2],
        sectors: Range<usize>,
        is_marked: impl Fn(usize) -> bool,
    ) {
        let [Some(older), Some(newer)] = moments.map(|moment| self.snapshots.values.get(&moment))
        else {
            return;
        };
        for sector in sectors.filter(|&sector| self.is_judged(sector) && !is_marked(sector)) {
            let are_equal = older[sector].zip(newer[sector]).is_none_or(|(old, new)| old == new);
            assert!(are_equal, "sector {sector} differs between {moments:?}, and is not marked");
        }
    }

    /// Clients can neither read nor write until a rollback has ended. So for them it is one durable
    /// write of the whole volume, as it begins.
    pub(crate) fn see_table(&mut self, table: &Snapshots, server: Client) {
        self.snapshots.check_table(table, server.epoch);
        let Mode::RollingBack(id) = table.mode else {
            return self.snapshots.rolling_back_to = None;
        };
        let moment = table.get(id).expect("a mode names only what there is").created_ns;
        if self.snapshots.rolling_back_to.replace(moment) != Some(moment) {
            for (sector, value) in self.snapshots.values[&moment].iter().enumerate() {
                let value = value.expect("only known ones are chosen");
                let write = self.oracle.invoke_write(server, sector..sector + 1, value);
                self.oracle.acknowledge(&write, server.epoch, true);
            }
        }
    }
}

impl World {
    /// Whether a snapshot may have lost some of these sectors.
    fn may_lack(&self, sectors: Range<usize>) -> bool {
        blocks_around(self.setup.geometry, sectors) & self.harmed_anywhere() != 0
            || self.judge.snapshots.may_have_lost_blocks
            || self.judge.has_wiped_kept_harm
            || self.replicas.iter().any(|host| host.harm().has_lost_kept_blocks)
    }

    pub(crate) fn judge_failed_snapshot_reads(&mut self) {
        for sectors in std::mem::take(&mut self.judge.snapshots.failed_reads) {
            assert!(self.may_lack(sectors.clone()), "a snapshot lacks {sectors:?} on sound disks");
        }
    }

    /// Once all is mended: each member has every snapshot, and lacks only the blocks that all do.
    pub(crate) fn check_snapshots(&mut self, relay: usize) {
        let (table, epoch) =
            (self.relay(relay).relay.snapshots().clone(), self.relay(relay).status.epoch);
        self.judge.snapshots.check_table(&table, Epoch(epoch.0 + 1));
        let members = self.relay(relay).relay.members().iter();
        let hosts: Vec<_> = members.filter_map(|&id| self.host_of(id)).collect();
        if *table == Default::default() {
            return;
        } else if self.may_lack(0..self.sectors()) {
            self.verify(relay, true);
        }
        let is_quiet = |world: &Self, host: usize| world.replicas[host].store().unwrap().is_quiet();
        self.expect("quiet", |world| hosts.iter().all(|&host| is_quiet(world, host)));
        for &host in &hosts {
            let own = self.replicas[host].store().unwrap().snapshot_state().table;
            assert_eq!(
                (&own.list, own.mode, own.access, &own.reservations),
                (&table.list, table.mode, table.access, &table.reservations),
                "the table of replica {host}"
            );
            let used = self.replicas[host].hardware().files.kept.used_sectors();
            let has_leaked = self.replicas[host].hardware().has_ever_erred;
            assert!(
                used == 0 || !table.list.is_empty() || has_leaked,
                "replica {host} keeps space"
            );
        }
        let per_block = self.setup.geometry.block_bytes() as usize / SECTOR;
        for snapshot in &table.list {
            let whole = 0..self.sectors();
            if self.count_holders(&hosts, snapshot, whole.clone()) == hosts.len() {
                continue;
            }
            for first in whole.clone().step_by(per_block) {
                let block = first..whole.end.min(first + per_block);
                let holders = self.count_holders(&hosts, snapshot, block.clone());
                let is_gone = holders == 0 && self.may_lack(block.clone());
                assert!(
                    holders == hosts.len() || is_gone,
                    "{holders} have {block:?} of {snapshot:?}"
                );
            }
        }
    }

    fn count_holders(
        &mut self,
        hosts: &[usize],
        snapshot: &Snapshot,
        sectors: Range<usize>,
    ) -> usize {
        let query = SnapshotQuery::Data(snapshot.id);
        let ask = |&host: &usize| self.replicas[host].ask(query, &sectors);
        let answers: Vec<_> = hosts.iter().filter_map(ask).collect();
        for (sector, &value) in answers.iter().flat_map(|values| sectors.clone().zip(values)) {
            self.judge.see_snapshot(snapshot.created_ns, sector, value);
        }
        self.context.reach("a snapshot was judged on each member");
        answers.len()
    }
}
