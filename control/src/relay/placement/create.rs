//! The relay's part in placing a new volume, and in changing how many copies one has.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use tercet_protocol::{MEMBERS_MAX, VolumeId};

use super::copies;
use crate::catalog::{self, VolumeRecord};
use crate::config::{ReplicaAddress, VolumeConfig};
use crate::placement::{self, Fleet, Need, Obstacle, Site, next_move};
use crate::relay::Relay;
use crate::runtime::Caller;
use crate::support::list;
use crate::support::refusal::{refusal, require};

impl Site for Rc<Relay> {
    fn fleet(&self) -> Fleet {
        Relay::fleet(self)
    }

    async fn pause(&self, time: Duration) {
        tokio::time::sleep(time).await;
    }
}

fn check_count(count: usize) -> Result<()> {
    require!(
        (1..=MEMBERS_MAX).contains(&count),
        InvalidArgument,
        "a volume has 1 to {MEMBERS_MAX} copies, not {count}"
    );
    Ok(())
}

impl Relay {
    pub(in crate::relay) fn has_hosts(&self) -> bool {
        let is_listed = |etcd: &super::Etcd| etcd.snapshot().hosts().any(|it| !it.1.is_removed);
        self.etcd.as_ref().is_some_and(is_listed)
    }

    /// The addresses of the hosts that take new copies.
    pub(in crate::relay) fn open_hosts(&self) -> Vec<ReplicaAddress> {
        let hosts = self.fleet().hosts.into_iter().filter(|host| host.takes_copies());
        hosts.map(|host| host.registration().address.clone()).collect()
    }

    pub(in crate::relay) async fn place(
        self: &Rc<Self>,
        config: &VolumeConfig,
        (count, need): (usize, Need),
        creating: impl Fn(&mut VolumeRecord),
    ) -> Result<VolumeId> {
        check_count(count)?;
        self.cluster()?.until_settled(self).await?;
        let placing = self.placement.placing.lock().await;
        let record = placement::create(self, config, (count, need), creating).await?;
        drop(placing);
        catalog::finish_creation(self, &record).await
    }

    /// Where a placed volume's copies are, as the end of a sentence.
    pub(in crate::relay) fn describe_places(&self, id: VolumeId) -> String {
        let record = self.catalog.borrow().get(id).filter(|record| record.copies.is_some());
        let (Some(record), fleet) = (record, self.fleet()) else { return String::new() };
        let hosts: Vec<_> = record.replicas.iter().filter_map(|it| fleet.number_with(it)).collect();
        let names =
            record.replicas.iter().map(|it| it.host.clone().unwrap_or(it.address.to_string()));
        let shares_zone = hosts.iter().any(|&number| fleet.neighbours(number, &hosts) > 0);
        let caveat = if shares_zone { "; some of these share a zone" } else { "" };
        format!(" on {}{caveat}", list(names))
    }

    /// Sets the number of copies. A volume that was placed by address becomes the cluster's, with each
    /// copy that is on a registered host.
    pub(in crate::relay) fn set_copies(
        &self,
        record: &mut VolumeRecord,
        count: usize,
    ) -> Result<()> {
        check_count(count)?;
        self.cluster()?;
        let (fleet, name) = (self.fleet(), record.name.clone());
        require!(
            !record.is_changing_members() || record.open_move().is_some(),
            Busy,
            "the members of {name} are being changed; wait for that"
        );
        for replica in record.replicas.iter_mut().filter(|_| record.copies.is_none()) {
            replica.host =
                fleet.number_with(replica).map(|number| fleet.hosts[number].name.clone());
        }
        let pinned = record.replicas.iter().filter(|replica| replica.host.is_none()).count();
        require!(
            count >= pinned,
            InvalidArgument,
            "{name} has {} placed by address, which only `tercet member remove` takes away",
            copies(pinned)
        );
        let mut hosts: Vec<_> =
            record.replicas.iter().filter_map(|it| fleet.number_with(it)).collect();
        for possible in record.replicas.len()..count {
            hosts.push(fleet.choose(Need::of(record), &hosts, |_| true).ok_or_else(|| {
                let possible = copies(possible);
                refusal!(
                    NoRoom,
                    "the hosts have room for only {possible} of {name}; see `tercet host list`"
                )
            })?);
        }
        record.copies = Some(count);
        if record.failed_move().is_some() {
            record.last_move = None;
        }
        Ok(())
    }

    /// Waits until the volume has as many copies as it should.
    pub(in crate::relay) async fn await_copies(&self, caller: &Caller, id: VolumeId) -> Result<()> {
        loop {
            let record = self.catalog.borrow().get(id).filter(|record| record.is_active());
            let record =
                record.ok_or_else(|| refusal!(NoSuchVolume, "the volume has been deleted"))?;
            if record.is_at_rest() && record.copies == Some(record.replicas.len()) {
                return Ok(());
            }
            let next = next_move(&self.fleet(), &self.cluster()?.snapshot(), &record, true);
            let obstacle = next.err().unwrap_or(Obstacle::Busy);
            let text = format!("{} {obstacle}", record.name);
            if let Some(code) = obstacle.code() {
                return Err(code.with(format!("{text}; the cluster goes on trying")));
            }
            self.pause(caller, text).await?;
        }
    }
}
