//! `tercet host refill`: gives a new disk at an old address a copy of each volume that the old one had.
//! Only this command does so, since nothing else tells a new disk from one that is not mounted.

use std::rc::Rc;

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use tercet_protocol::{RunId, VolumeId};

use super::{copies, hosts};
use crate::catalog::{self, Destination, Environment, HostRecord, Move, Purpose, VolumeRecord};
use crate::config::ReplicaAddress;
use crate::placement::Host;
use crate::relay::Relay;
use crate::rpc::{DiskReply, ReplicaRequest};
use crate::runtime::Caller;
use crate::support::refusal::{ErrorCode, Refusal, refusal, require};

const ORDERS_AT_ONCE: usize = 32;

/// The new disk.
struct Disk {
    /// The registered host, if it is one.
    host: Option<String>,
    address: ReplicaAddress,
    id: RunId,
}

impl Disk {
    /// The address at which the volume has a member on this host.
    fn member_of<'a>(&self, record: &'a VolumeRecord) -> Option<&'a catalog::Replica> {
        let is_here = |it: &&catalog::Replica| {
            it.address == self.address || (it.host.is_some() && it.host == self.host)
        };
        record.replicas.iter().find(is_here).filter(|_| record.is_active())
    }
}

impl Relay {
    pub(super) async fn refill(self: &Rc<Self>, caller: &Caller, text: &str) -> Result<String> {
        if self.etcd.is_some() {
            self.cluster()?;
        }
        let (host, address) = self.find_disk(text)?;
        let mut records = self.volumes_at(host.as_deref(), &address);
        require!(
            host.is_some() || !records.is_empty(),
            NoSuchHost,
            "no host is registered at {address}, and no volume has a replica there"
        );
        let any =
            records.first().map_or_else(|| "none".parse().expect("a name"), |it| it.name.clone());
        let reply = self.ask(&address, &any, ReplicaRequest::Disk).await;
        let id = DiskReply::decode(&reply.with_context(|| address.to_string())?)?.disk;
        let (disk, mut ordered) = (Disk { host, address, id }, Vec::new());
        records.sort_by_cached_key(|record| self.current_members(record.id));
        let mut waiting: Vec<_> = records.iter().map(|record| record.id).collect();
        loop {
            let tries = stream::iter(std::mem::take(&mut waiting)).map(async |id| {
                match self.order_refill(id, &disk).await {
                    Err(error) if Refusal::of(&error).code == ErrorCode::Busy => Ok((id, None)),
                    outcome => outcome.map(|is_ordered| (id, Some(is_ordered))),
                }
            });
            for (id, is_ordered) in tries.buffered(ORDERS_AT_ONCE).try_collect::<Vec<_>>().await? {
                match is_ordered {
                    Some(true) => ordered.push(id),
                    Some(false) => {}
                    None => waiting.push(id),
                }
            }
            let Some(label) = waiting.first().map(|&id| self.label_of(id)) else { break };
            let label = label.map_or_else(String::new, |label| label.to_string());
            self.pause(caller, format!("waiting for a change of the members of {label}")).await?;
        }
        // This comes last, so that the host never counts as sound while it lacks copies for good.
        if let Some(name) = &disk.host {
            let accept = |_: &Host, record: &mut HostRecord| {
                (record.registration.disk, record.is_removed) = (Some(disk.id), false);
                Ok(())
            };
            self.edit_host(name, "host-refilled", accept).await?;
        }
        self.await_refills(caller, &disk, ordered).await
    }

    /// The registered host, if it is one, and where it runs.
    fn find_disk(&self, text: &str) -> Result<(Option<String>, ReplicaAddress)> {
        let fleet = self.fleet();
        match (hosts::find(&fleet, text), text.parse::<ReplicaAddress>()) {
            (Ok(Host { name, presence: Some(presence), .. }), _) => {
                Ok((Some(name.clone()), presence.registration.address.clone()))
            }
            (Ok(Host { name, .. }), _) => Err(refusal!(
                ReplicaUnreachable,
                "{name} is not running; start it on its new disk first"
            )),
            (Err(_), Ok(address)) => Ok((None, address.absolute())),
            (Err(error), Err(_)) => {
                Err(error.context("give a host's name, or a replica's address"))
            }
        }
    }

    fn volumes_at(&self, host: Option<&str>, address: &ReplicaAddress) -> Vec<Rc<VolumeRecord>> {
        let catalog = self.catalog.borrow();
        let placed = host.and_then(|host| catalog.index().by_host.get(host));
        let usages = placed.into_iter().chain(catalog.index().by_address.get(&address.to_string()));
        usages.flat_map(|usage| &usage.members).filter_map(|&id| catalog.get(id)).collect()
    }

    fn current_members(&self, id: VolumeId) -> usize {
        let view = self.term(id).and_then(|term| term.view());
        view.or_else(|| self.etcd.as_ref()?.view_of(id)).map_or(usize::MAX, |it| it.current_members)
    }

    /// Returns whether the volume is being refilled now. It need not be if the disk has its member.
    async fn order_refill(self: &Rc<Self>, id: VolumeId, disk: &Disk) -> Result<bool> {
        let Some(record) = self.catalog.borrow().get(id) else { return Ok(false) };
        let (name, address) = (&record.name, &disk.address);
        let Some(member) = disk.member_of(&record) else { return Ok(false) };
        if let Some(order) = record.open_move().filter(|order| order.purpose == Purpose::Refill)
            && order.to.as_ref().is_some_and(|to| to.disk == disk.id)
        {
            return Ok(true);
        }
        let busy = || refusal!(Busy, "its members are changing");
        if !record.is_at_rest() {
            return Err(busy());
        }
        let copy =
            self.probe(address, name).await.with_context(|| format!("{name} at {address}"))?.copy;
        if copy
            .is_some_and(|it| it.identity.id == id && member.id.is_none_or(|id| id == it.replica))
        {
            return Ok(false);
        }
        let to = Destination { host: member.host.clone(), address: address.clone(), disk: disk.id };
        let order = Move::new(Purpose::Refill, Some(member.address.clone()), Some(to));
        let write = |newest: &mut VolumeRecord| {
            if !newest.is_at_rest() || disk.member_of(newest) != Some(member) {
                return Err(busy());
            }
            newest.last_move = Some(order.clone().into());
            Ok(())
        };
        catalog::update(self, id, write).await.map(|()| true)
    }

    async fn await_refills(
        &self,
        caller: &Caller,
        disk: &Disk,
        mut open: Vec<VolumeId>,
    ) -> Result<String> {
        let place = disk.host.clone().unwrap_or_else(|| disk.address.to_string());
        let (count, mut failures) = (open.len(), Vec::new());
        loop {
            open.retain(|&id| {
                let Some(record) = self.catalog.borrow().get(id) else { return false };
                failures
                    .extend(record.failed_move().map(|it| format!("{}: {}", record.name, it.1)));
                record.open_move().is_some_and(|order| order.purpose == Purpose::Refill)
            });
            let Some(label) = open.first().map(|&id| self.label_of(id)) else { break };
            let label = label.map_or_else(String::new, |label| format!("; waiting for {label}"));
            let done = count - open.len();
            self.pause(caller, format!("refilled {done} of {} on {place}{label}", copies(count)))
                .await?;
        }
        if let Some(first) = failures.first() {
            let failed = failures.len();
            return Err(refusal!(
                ReplicaRefused,
                "{failed} of {} could not be refilled; run this again once that is mended. {first}",
                copies(count)
            ));
        }
        Ok(match count {
            0 => format!("{place} lacks no copy"),
            _ => format!("refilled {} on {place}", copies(count)),
        })
    }
}
