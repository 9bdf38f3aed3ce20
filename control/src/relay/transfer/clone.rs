//! Creates a clone, and fills it. The election gives it to the relay of its source until it is full.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tercet_protocol::{Mode, SnapshotChange, Snapshots, VolumeId};
use tracing::info;

use super::difference::Difference;
use super::receiver::{Receiver, begin_if_new};
use super::{creation_of, delete_mirror_snapshots};
use crate::admin::NewVolume;
use crate::catalog::{self, Holder, Moment, Upstream, UpstreamKind};
use crate::config::{HostNqn, Size, SnapshotPath};
use crate::relay::{Relay, Term};
use crate::runtime::Caller;
use crate::support::refusal::{ErrorCode, Refusal, refusal, require};

const RETRY_EVERY: Duration = Duration::from_millis(250);

impl Relay {
    /// Creates a volume with a snapshot's bytes, and waits until it has them all.
    pub(crate) async fn create_clone(
        self: &Rc<Self>,
        caller: &Caller,
        from: &SnapshotPath,
        wanted_size: Option<Size>,
        wanted: &NewVolume,
    ) -> Result<String> {
        let source = self.served_term(&from.volume)?;
        let (table, record) = (source.served_snapshots()?, source.record());
        let snapshot = table.named(from.snapshot.as_str()).ok_or_else(|| {
            refusal!(NoSuchSnapshot, "{} has no snapshot named {}", from.volume, from.snapshot)
        })?;
        let size = Size(snapshot.size_bytes);
        require!(
            wanted_size.is_none_or(|wanted| wanted == size),
            InvalidArgument,
            "a clone has its snapshot's size, {} bytes; grow it afterwards",
            size.0
        );
        let (mut config, mut copies) = (wanted.config(size), wanted.copies);
        if config.replicas.is_empty() && copies.is_none() {
            copies = record.copies;
            let members = record.addresses().filter(|&it| Some(it) != record.joining.as_ref());
            config.replicas = members.filter(|_| copies.is_none()).cloned().collect();
        }
        // It has the same data, so it is to be no more open.
        if config.nvme_hosts.is_empty() && config.allow.is_empty() {
            // Keys are not inherited, and a host that needs one must not get in by its name alone.
            let needs_no_key =
                |host: &&HostNqn| record.grant_of(&Holder::NvmeHost((*host).clone())).is_none();
            config.nvme_hosts =
                record.settings.nvme_hosts.iter().filter(needs_no_key).cloned().collect();
            config.allow.clone_from(&record.settings.allow);
        }
        config.private |= record.settings.private || !record.grants.is_empty();
        let name = &wanted.volume;
        let kind = UpstreamKind::Clone(Moment::of(snapshot));
        let upstream =
            Upstream { id: record.id, name: record.name.clone(), kind, checkpoint: None };
        let id =
            self.create_from(caller, config, size, (copies, wanted.thick), Some(upstream)).await?;
        let awaited = || {
            let record = self.catalog.borrow().get(id).filter(|record| !record.is_gone())?;
            let status = self.filling_status(&record)?;
            let trouble = status.error.map(|error| format!("; {error}")).unwrap_or_default();
            let text = format!("filling {name}: {} of {size}{trouble}", Size(status.bytes_done));
            let is_gone = |table: Arc<Snapshots>| Moment::of(snapshot).find(&table).is_none();
            (!source.snapshots().is_some_and(is_gone)).then_some(text)
        };
        caller.wait(&self.runtime, awaited).await?;
        let record = self.catalog.borrow().get(id).filter(|record| !record.is_gone());
        let record = record.ok_or_else(|| refusal!(Interrupted, "{name} has been deleted"))?;
        require!(record.upstream.is_none(), NoSuchSnapshot, "{}", source_is_gone(&record.name));
        Ok(format!("created {name} of {size} from {from}{}", self.describe_places(id)))
    }

    /// Refuses to let a volume go, or one snapshot of it, while a clone is being filled from that.
    pub(crate) fn check_no_clone_needs(&self, id: VolumeId, snapshot: Option<&str>) -> Result<()> {
        let catalog = self.catalog.borrow();
        let mut clones = catalog.clones_of(id);
        match clones.find(|(_, moment)| snapshot.is_none_or(|name| name == moment.name)) {
            Some((clone, Moment { name, .. })) => Err(refusal!(
                InUse,
                "the clone {clone} is being filled from the snapshot {name}; wait for that, or delete the clone"
            )),
            None => Ok(()),
        }
    }
}

fn source_is_gone(clone: impl std::fmt::Display) -> String {
    format!("its snapshot has been deleted, so {clone} cannot be filled; delete it")
}

/// Ends when the volume is no unfilled clone.
pub(super) async fn keep_filling(relay: &Rc<Relay>, term: &Rc<Term>) {
    loop {
        let record = term.record();
        let Some((source, moment)) = record.clone_source() else { return };
        term.until(|| term.is_serving()).await;
        let filled = fill(relay, term, source, moment).await;
        // It waits for its source after each start and failover, which is no news.
        let is_news = |error: &&_| Refusal::of(error).code != ErrorCode::NotServing;
        if let Some(error) = filled.as_ref().err().filter(is_news) {
            term.log().warn(format!("{}: filling the clone: {error:#}", term.name));
        }
        term.transfers.note_outcome(&filled);
        term.announce_change();
        if filled.is_err() {
            tokio::time::sleep(RETRY_EVERY).await;
        }
    }
}

/// Each step is on the replicas, so a record that has gone back in time cannot repeat the filling.
async fn fill(relay: &Rc<Relay>, term: &Rc<Term>, source: VolumeId, moment: &Moment) -> Result<()> {
    begin_if_new(term).await?;
    if term.served_snapshots()?.mode == (Mode::Receiving { shown: None }) {
        copy(relay, term, source, moment).await?;
    }
    // A table that has had a snapshot tells a full clone from a new one.
    term.change_snapshots_with(|table| Ok(table.is_unused().then(|| creation_of(moment)))).await?;
    delete_mirror_snapshots(term, |snapshot| Moment::of(snapshot) == *moment).await?;
    catalog::update(relay, term.id, |record| {
        record.upstream = None;
        Ok(())
    })
    .await?;
    info!("{}: filled from the snapshot {}", term.name, moment.name);
    term.record_event(None, "filled", Some(format!("from the snapshot {}", moment.name)));
    Ok(())
}

async fn copy(relay: &Rc<Relay>, term: &Rc<Term>, source: VolumeId, moment: &Moment) -> Result<()> {
    let label = relay.label_of(source).with_context(|| source_is_gone(&term.name))?;
    let source = relay.term(source).filter(|source| source.is_serving());
    let source = source
        .ok_or_else(|| refusal!(NotServing, "it waits for one relay to serve {label} too"))?;
    let (table, io) = (source.served_snapshots()?, source.open_io().await?);
    let snapshot = moment.find(&table).with_context(|| source_is_gone(&term.name))?;
    let mut receiver =
        Receiver::begin((relay, term), None, moment.clone(), snapshot.size_bytes).await?;
    let mut difference = Difference::new((&source, &io), None, snapshot, receiver.offset());
    while let Some(batch) = difference.next().await? {
        receiver.write(&batch).await?;
    }
    receiver.finish(SnapshotChange::SetMode(Mode::Writable)).await
}
