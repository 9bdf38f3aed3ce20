//! What a relay's client does with snapshots, and how each answer is judged.

use std::ops::Range;

use tercet_protocol::{
    AccessState, Blocks, Geometry, Maker, Mode, Relay, Request, RequestError, Snapshot,
    SnapshotChange, SnapshotQuery, Tag,
};

use crate::context::{Context, Payload, SECTOR, decode};
use crate::oracle::{Client, Invocation};
use crate::snapshots::Moment;
use crate::world::Judge;

/// A number picks one of the snapshots that there are when it is submitted, from the oldest on.
#[derive(Clone, Debug)]
pub(crate) enum SnapshotAction {
    Take,
    Delete(usize),
    RollBack(usize),
    /// Raises the access list's revision by this much.
    Revoke(u64),
    Read(usize, Range<usize>),
    Map(usize, Range<usize>),
    Compare([usize; 2], Range<usize>),
}

impl SnapshotAction {
    pub(crate) fn is_query(&self) -> bool {
        matches!(self, Self::Read(..) | Self::Map(..) | Self::Compare(..))
    }

    /// Returns the action with the moments that it has picked in place of its numbers. `None` if the
    /// relay would not take it.
    pub(crate) fn submit(
        self,
        relay: &mut Relay<Payload>,
        judge: &mut Judge,
        tag: Tag,
    ) -> Option<Self> {
        let table = relay.snapshots().clone();
        let pick = |number: usize| table.list.get(number.checked_rem(table.list.len())?);
        let moment = |snapshot: &Snapshot| snapshot.created_ns as usize;
        let mut ask = |query, sectors: &Range<usize>| {
            let (offset, length) =
                ((sectors.start * SECTOR) as u64, (sectors.len() * SECTOR) as u32);
            relay.submit(
                tag,
                Request::Snapshot { query, offset, length, reservation: Payload::default() },
            );
        };
        Some(match self {
            Self::Take => {
                let name = tag.0.to_string();
                let create = SnapshotChange::Create { name, created_ns: tag.0, maker: Maker::User };
                relay.change_snapshots(tag, create).ok().map(|()| Self::Take)?
            }
            Self::Delete(number) => {
                relay.change_snapshots(tag, SnapshotChange::Delete(pick(number)?.id)).ok()?;
                judge.snapshots.try_deletion(pick(number)?.created_ns);
                Self::Delete(moment(pick(number)?))
            }
            Self::RollBack(number) => {
                let snapshot = pick(number).filter(|it| judge.snapshots.is_known(it.created_ns))?;
                relay
                    .change_snapshots(tag, SnapshotChange::SetMode(Mode::RollingBack(snapshot.id)))
                    .ok()?;
                Self::RollBack(moment(snapshot))
            }
            Self::Revoke(step) => {
                let revision = table.access.revision + step;
                let access = AccessState { revision, ..table.access };
                relay.change_snapshots(tag, SnapshotChange::SetAccess(access)).ok()?;
                Self::Revoke(revision)
            }
            Self::Read(number, sectors) => {
                ask(SnapshotQuery::Data(pick(number)?.id), &sectors);
                Self::Read(moment(pick(number)?), sectors)
            }
            Self::Map(number, sectors) => {
                ask(SnapshotQuery::Map(pick(number)?.id), &sectors);
                Self::Map(moment(pick(number)?), sectors)
            }
            Self::Compare([older, newer], sectors) => {
                let [older, newer] = [pick(older)?, pick(newer)?];
                ask(SnapshotQuery::Changes { older: older.id, newer: Some(newer.id) }, &sectors);
                Self::Compare([older, newer].map(moment), sectors)
            }
        })
    }

    /// For an action that [`submit`](Self::submit) has returned.
    pub(crate) fn judge(
        self,
        (context, geometry): (&Context, Geometry),
        judge: &mut Judge,
        (tag, invocation, client): (Tag, &Invocation, Client),
        result: Result<&[u8], RequestError>,
    ) {
        // The index of a sector's chunk in the answer, and of its block there.
        let place = |sectors: &Range<usize>, sector: usize| {
            let [(first, _), (chunk, block)] =
                [sectors.start, sector].map(|it| geometry.block_at((it * SECTOR) as u64));
            ((chunk - first) as usize, block)
        };
        let path = match (self, result) {
            (Self::Take, Ok(_)) => {
                judge.confirm_snapshot(tag.0, invocation, client.epoch);
                "a snapshot was taken"
            }
            (Self::Delete(moment), Ok(_)) => {
                judge.snapshots.confirm_deletion(moment as Moment, client.epoch);
                "a snapshot was deleted"
            }
            (Self::Revoke(revision), Ok(_)) => {
                judge.snapshots.confirm_access(revision, client.epoch);
                "an access list was stored"
            }
            (Self::RollBack(_), Ok(_)) => "a rollback began",
            (Self::Take | Self::Delete(_) | Self::RollBack(_) | Self::Revoke(_), Err(_)) => {
                "a change of snapshots was cut short"
            }
            (Self::Read(moment, sectors), Ok(bytes)) => {
                for (sector, value) in sectors.zip(decode(bytes)) {
                    judge.see_snapshot(moment as Moment, sector, value);
                }
                "a snapshot was read"
            }
            (Self::Map(moment, sectors), Ok(flags)) => {
                for sector in
                    sectors.clone().filter(|&sector| flags[place(&sectors, sector).0] == 0)
                {
                    judge.see_snapshot(moment as Moment, sector, 0);
                }
                "a snapshot was mapped"
            }
            (Self::Compare(moments, sectors), Ok(changes)) => {
                judge.see_changes(
                    moments.map(|moment| moment as Moment),
                    sectors.clone(),
                    |sector| {
                        let (chunk, block) = place(&sectors, sector);
                        Blocks::from_le_bytes(changes.as_chunks().0[chunk]) >> block & 1 == 1
                    },
                );
                "two snapshots were compared"
            }
            (Self::Read(_, sectors), Err(RequestError::BadBlock)) => {
                judge.snapshots.failed_reads.push(sectors);
                "a read of a snapshot failed for a bad block"
            }
            (action, Err(RequestError::BadBlock)) => panic!("{action:?} reads no block"),
            (_, Err(RequestError::NoSnapshot)) => "a snapshot went while it was being read",
            (_, Err(_)) => return,
        };
        context.reach(path);
    }
}
