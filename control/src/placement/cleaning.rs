//! Deletes the copies that moves have left behind. The serving relay gives the order, by replica id and
//! epoch, and the host then checks that its copy holds nothing that the volume lacks.

use anyhow::{Context, Result, bail, ensure};
use tercet_protocol::{Epoch, Lineage, Rank, Record, ReplicaId, RunId, VolumeId};

use super::Fleet;
use crate::catalog::{self, Catalog, Cleanup, Destination, Environment, VolumeRecord};
use crate::config::{ReplicaAddress, Size, VolumeName};
use crate::rpc::{Discard, DiskReply, History, ReplicaRequest, Verdict};
use crate::support::refusal::{refusal, require};

/// A volume as the relay that serves it sees it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Standing {
    pub epoch: Epoch,
    pub members: Vec<ReplicaId>,
    /// Where each member is that is current.
    pub current: Vec<ReplicaAddress>,
    /// Some block is bad, or some member waits for a check.
    pub is_in_doubt: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Cleaned {
    NotNow,
    Deleted,
    /// There was no copy any more.
    Forgotten,
    Kept(String),
}

impl Standing {
    /// Whether the volume can do without its former members.
    fn is_sound(&self, record: &VolumeRecord) -> bool {
        record.is_at_rest()
            && !self.is_in_doubt
            && self.current.len() == self.members.len()
            && self.members.len() >= record.copies.unwrap_or(1)
    }
}

/// Each copy that a move has left on a host which is up.
pub(crate) fn leftovers(fleet: &Fleet, catalog: &Catalog) -> Vec<(VolumeId, Destination)> {
    let mut found = Vec::new();
    for host in fleet.hosts.iter().filter(|host| host.is_up()) {
        let ids = catalog.index().by_host.get(&host.name).into_iter().flat_map(|it| &it.leftovers);
        found.extend(ids.filter_map(|&id| Some((id, host.destination()?))));
    }
    found
}

fn check_same_disk(found: RunId, to: &Destination) -> Result<()> {
    require!(found == to.disk, ReplicaRefused, "it has started again on another directory");
    Ok(())
}

/// The replica whose copy of the volume is at this place. A disk that is not mounted must not pass for
/// one without a copy.
async fn replica_at(
    environment: &impl Environment,
    record: &VolumeRecord,
    place: &Destination,
) -> Result<Option<ReplicaId>> {
    let reply = environment.probe(&place.address, &record.name).await?;
    check_same_disk(reply.disk, place)?;
    Ok(reply.copy.filter(|copy| copy.identity.id == record.id).map(|copy| copy.replica))
}

/// Fails unless the address leads to the expected directory, and that has the space for new data.
pub(crate) async fn check_disk(
    environment: &impl Environment,
    name: &VolumeName,
    to: &Destination,
    needed_bytes: u64,
) -> Result<()> {
    let reply =
        DiskReply::decode(&environment.ask(&to.address, name, ReplicaRequest::Disk).await?)?;
    check_same_disk(reply.disk, to)?;
    require!(
        needed_bytes <= reply.usable_bytes,
        NoRoom,
        "it has {} to spare, and the copy needs {}",
        Size(reply.usable_bytes),
        Size(needed_bytes)
    );
    Ok(())
}

/// Asks the current members for the volume's history.
pub(crate) async fn history_of(
    environment: &impl Environment,
    record: &VolumeRecord,
    standing: &Standing,
) -> Result<History> {
    let mut outcome = Err(anyhow::anyhow!("no member is current"));
    for address in &standing.current {
        let request = ReplicaRequest::History { id: record.id };
        outcome = environment.ask(address, &record.name, request).await.and_then(|reply| {
            let history: History = serde_json::from_slice(&reply).context("a malformed reply")?;
            ensure!(history.rank().epoch == standing.epoch, "{address} is in another epoch");
            Ok(history)
        });
        if outcome.is_ok() {
            break;
        }
    }
    // A member's trouble is no fault of the host that the caller is dealing with, so it has no code.
    outcome.map_err(|error| anyhow::anyhow!("{error:#}"))
}

async fn ask_to_discard(
    environment: &impl Environment,
    record: &VolumeRecord,
    address: &ReplicaAddress,
    order: Discard,
) -> Result<Verdict> {
    let reply =
        environment.ask(address, &record.name, ReplicaRequest::Discard(order.into())).await?;
    serde_json::from_slice(&reply).context("a malformed reply")
}

fn cleanup_at<'a>(record: &'a VolumeRecord, address: &ReplicaAddress) -> Option<&'a Cleanup> {
    record.cleanups().find(|(at, _)| *at == address).map(|(_, cleanup)| cleanup)
}

/// Fails if the place has a former member's copy that a repair must not overwrite.
pub(crate) async fn check_reusable(
    environment: &impl Environment,
    record: &VolumeRecord,
    place: &Destination,
    (standing, history): (&Standing, &History),
) -> Result<()> {
    let (address, found) = (&place.address, replica_at(environment, record, place).await?);
    let Some(replica) = found.filter(|it| !standing.members.contains(it)) else { return Ok(()) };
    let question = Discard {
        id: record.id,
        replica,
        history: history.clone(),
        earlier: cleanup_at(record, address).and_then(|cleanup| cleanup.history.clone()),
        is_question: true,
    };
    if let Verdict::Keep(cause) = ask_to_discard(environment, record, address, question).await? {
        return Err(refusal!(ReplicaOccupied, "its old copy of the volume is kept, since {cause}"));
    }
    Ok(())
}

/// Takes one step for the copy that a volume has left at this place. `standing` is `None` unless this
/// relay serves the volume.
pub(crate) async fn clean(
    environment: &impl Environment,
    id: VolumeId,
    place: &Destination,
    standing: impl Fn() -> Option<Standing>,
) -> Result<Cleaned> {
    let address = &place.address;
    let sound = || {
        let record = environment.catalog().get(id)?;
        let standing = standing().filter(|standing| standing.is_sound(&record))?;
        Some((cleanup_at(&record, address)?.clone(), record, standing))
    };
    let Some((cleanup, record, before)) = sound() else { return Ok(Cleaned::NotNow) };
    let edit = async |change: &dyn Fn(&mut Option<Box<Cleanup>>)| {
        catalog::update(environment, id, |newest| {
            require!(newest.is_at_rest(), Busy, "its members are changing");
            let copy = newest.spare_copies.iter_mut().find(|copy| copy.address == *address);
            change(&mut copy.context("it has rejoined")?.cleanup);
            newest.spare_copies.retain(|copy| copy.address != *address || copy.cleanup.is_some());
            Ok(())
        })
        .await
    };
    let Some(replica) = replica_at(environment, &record, place).await? else {
        let blank = ReplicaRequest::Delete { id, if_unused: true };
        environment.ask(address, &record.name, blank).await?;
        return edit(&|cleanup| *cleanup = None).await.map(|()| Cleaned::Forgotten);
    };
    if cleanup.kept_because.is_some() {
        return Ok(Cleaned::NotNow);
    }
    ensure!(!before.members.contains(&replica), "it leads to member {replica}");
    let history = history_of(environment, &record, &before).await?;
    edit(&|cleanup| cleanup.iter_mut().for_each(|it| it.condemned = Some(replica))).await?;
    if sound().is_none_or(|(.., now)| now != before) {
        return Ok(Cleaned::NotNow);
    }
    let order = Discard { id, replica, history, earlier: cleanup.history, is_question: false };
    match ask_to_discard(environment, &record, address, order).await? {
        Verdict::Expendable => edit(&|cleanup| *cleanup = None).await.map(|()| Cleaned::Deleted),
        Verdict::Keep(cause) => {
            let keep = |it: &mut Box<Cleanup>| it.kept_because = Some(cause.clone());
            edit(&|cleanup| cleanup.iter_mut().for_each(keep)).await?;
            Ok(Cleaned::Kept(cause))
        }
    }
}

/// Whether the history says what followed this rank's epoch, or is in that epoch and has got as far.
fn covers(history: &History, rank: Rank) -> bool {
    (history.rank().epoch == rank.epoch && rank <= history.rank())
        || history.origins().any(|origin| (origin.rank.epoch..origin.epoch).contains(&rank.epoch))
}

/// The host's own check of an order. An error says that the order is stale or wrong.
pub(crate) fn judge(order: &Discard, copy: Option<&Record>) -> Result<Verdict> {
    // The relay has just seen the copy, so its disk may have been unmounted since.
    let copy = copy.context("it holds no such copy")?;
    let (rank, promised) = (order.history.rank(), copy.promise.epoch);
    ensure!((copy.volume, copy.replica) == (order.id, order.replica), "it holds another copy");
    ensure!(!order.history.members.contains(&copy.replica), "its copy is a member");
    if promised > rank.epoch {
        bail!(
            "its copy has promised epoch {}, and the order is from epoch {}",
            promised.0,
            rank.epoch.0
        );
    }
    let histories = || std::iter::once(&order.history).chain(&order.earlier);
    let is_fork = histories().flat_map(History::origins).any(|origin| {
        let mut lineage = Lineage::default();
        lineage.origins.push(origin);
        lineage.excludes(copy)
    });
    if is_fork {
        return Ok(Verdict::Keep("it holds flushed writes that the volume's history lacks".into()));
    }
    ensure!(copy.rank <= rank, "its copy has {}, and the order knows only {rank}", copy.rank);
    let has_joined = copy.rank != Rank::default();
    if has_joined && !histories().any(|history| covers(history, copy.rank)) {
        return Ok(Verdict::Keep("it is too old to be compared with the volume's history".into()));
    }
    Ok(Verdict::Expendable)
}

#[cfg(test)]
mod tests {
    use tercet_protocol::{Geometry, Origin, Seq};

    use super::*;

    const FORMER: ReplicaId = ReplicaId([9; 16]);

    fn rank((epoch, seq): (u64, u64)) -> Rank {
        Rank { epoch: Epoch(epoch), seq: Seq(seq) }
    }

    /// A copy that has got this far, and knows that all of it is durable.
    fn copy(replica: ReplicaId, reached: (u64, u64)) -> Record {
        let members = [replica].into_iter().collect();
        let mut record =
            Record::new(VolumeId([1; 16]), replica, Geometry::standard(1 << 20), members);
        (record.rank, record.promise.epoch) = (rank(reached), Epoch(reached.0));
        record.committed = (reached.0 > 0).then_some(Seq(reached.1));
        record
    }

    /// Each epoch from `first` to `last` has begun after write 10 of the one before.
    fn history(first: u64, last: u64) -> History {
        let mut member = copy(ReplicaId([2; 16]), (last, 5));
        let origin = |epoch| Origin { epoch: Epoch(epoch), run: 1, rank: rank((epoch - 1, 10)) };
        member.lineage.origins.extend((first..=last).map(origin));
        History::of(&member)
    }

    fn verdict(copy: Option<&Record>, history: History, earlier: Option<History>) -> String {
        let order = Discard {
            id: VolumeId([1; 16]),
            replica: FORMER,
            history,
            earlier,
            is_question: false,
        };
        judge(&order, copy).map_or_else(|error| format!("refused: {error}"), |it| format!("{it:?}"))
    }

    #[test]
    fn a_host_deletes_only_a_copy_that_the_history_is_known_to_include() {
        for (reached, earlier, expected) in [
            ((0, 0), None, "Expendable"),
            ((6, 10), None, "Expendable"),
            ((9, 5), None, "Expendable"),
            ((6, 11), None, "flushed writes"),
            ((9, 6), None, "refused: its copy has write 6"),
            ((10, 0), None, "refused: its copy has promised epoch 10"),
            ((2, 10), None, "too old"),
            ((2, 5), Some(history(1, 2)), "Expendable"),
            ((2, 6), Some(history(1, 2)), "too old"),
            ((2, 10), Some(history(1, 3)), "Expendable"),
            ((2, 11), Some(history(1, 3)), "flushed writes"),
        ] {
            let found = verdict(Some(&copy(FORMER, reached)), history(5, 9), earlier);
            assert!(found.contains(expected), "{reached:?}: {found}");
        }
        let own = copy(FORMER, (9, 5));
        assert!(verdict(None, history(5, 9), None).contains("refused: it holds no such copy"));
        assert!(verdict(Some(&own), History::of(&own), None).contains("is a member"));
        assert!(
            verdict(Some(&copy(ReplicaId([3; 16]), (9, 5))), history(5, 9), None)
                .contains("another copy")
        );
    }
}
