//! `tercet rebalance`. It orders each move only when the hosts have a turn free, so an interruption
//! leaves few to finish, and the next run goes on from there.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tercet_protocol::VolumeId;

use super::copies;
use crate::catalog::{self, VolumeRecord};
use crate::placement::{Balancer, Need, Obstacle, Transfer, balance_relays};
use crate::relay::Relay;
use crate::runtime::Caller;
use crate::support::refusal::{ErrorCode, Refusal, refusal, require};

/// How long planning keeps the control thread at a time.
const TURN: Duration = Duration::from_millis(2);
/// A plan moves each copy once at most, so a second may still find something.
const ROUNDS_MAX: usize = 8;
const LINES_MAX: usize = 100;
/// How many of the planned moves are offered a turn at each look.
const LOOK_AHEAD: usize = 1024;

fn report(summary: String, mut lines: Vec<String>) -> String {
    let rest = lines.len().saturating_sub(LINES_MAX);
    lines.truncate(LINES_MAX);
    lines.extend((rest > 0).then(|| format!("and {rest} more")));
    lines.iter().fold(summary, |text, line| format!("{text}\n  {line}"))
}

impl Relay {
    /// With neither `copies` nor `relays`, it evens out both.
    pub(crate) async fn rebalance(
        self: &Rc<Self>,
        caller: &Caller,
        (copies, relays): (bool, bool),
        dry_run: bool,
    ) -> Result<String> {
        let mut parts = Vec::new();
        if copies || !relays {
            parts.push(self.rebalance_copies(caller, dry_run).await?);
        }
        if relays || !copies {
            parts.push(self.rebalance_relays(caller, dry_run).await?);
        }
        parts.extend(dry_run.then(|| "Nothing has been changed.".into()));
        Ok(parts.join("\n"))
    }

    fn name_or_id(&self, id: VolumeId) -> String {
        self.label_of(id).map_or_else(|| id.to_string(), |label| label.to_string())
    }

    async fn rebalance_relays(&self, caller: &Caller, dry_run: bool) -> Result<String> {
        let etcd = self.cluster()?;
        let handovers = balance_relays(&etcd.snapshot(), &self.catalog.borrow());
        let line =
            |&(id, to)| format!("{} to {}", self.name_or_id(id), etcd.snapshot().name_of(to));
        let (lines, count): (Vec<_>, _) = (handovers.iter().map(line).collect(), handovers.len());
        if !dry_run {
            self.hand_over_to(caller, handovers).await?;
        }
        let volumes = if count == 1 { "volume" } else { "volumes" };
        let summary = match count {
            0 => "no volume needs another relay".into(),
            _ if dry_run => format!("would hand over {count} {volumes}"),
            _ => format!("handed over {count} {volumes}"),
        };
        Ok(report(summary, lines))
    }

    async fn plan_transfers(&self) -> Result<Vec<Transfer>> {
        let balancer = Balancer::new(&self.cluster()?.snapshot(), &self.catalog.borrow());
        let (mut transfers, mut turn) = (Vec::new(), Instant::now());
        for step in balancer {
            transfers.extend(step);
            if turn.elapsed() > TURN {
                tokio::task::yield_now().await;
                turn = Instant::now();
            }
        }
        Ok(transfers)
    }

    async fn rebalance_copies(self: &Rc<Self>, caller: &Caller, dry_run: bool) -> Result<String> {
        let mut done = Vec::new();
        for _ in 0..ROUNDS_MAX {
            let (planned, before) = (self.plan_transfers().await?, done.len());
            done.extend(if dry_run { planned } else { self.transfer(caller, planned).await? });
            if dry_run || done.len() == before {
                break;
            }
        }
        let summary = match done.len() {
            0 => "no copy needs another host".into(),
            count if dry_run => format!("would move {}", copies(count)),
            count => format!("moved {}", copies(count)),
        };
        let line =
            |it: &Transfer| format!("{} from {} to {}", self.name_or_id(it.id), it.from, it.to);
        Ok(report(summary, done.iter().map(line).collect()))
    }

    /// Returns those that were made. It skips each that events have overtaken.
    async fn transfer(
        self: &Rc<Self>,
        caller: &Caller,
        mut waiting: Vec<Transfer>,
    ) -> Result<Vec<Transfer>> {
        let (total, mut open, mut done) = (waiting.len(), Vec::<Transfer>::new(), Vec::new());
        loop {
            for transfer in std::mem::take(&mut open) {
                let Some(record) = self.catalog.borrow().get(transfer.id) else { continue };
                match record.failed_move() {
                    Some((_, cause)) => {
                        let (name, to) = (&record.name, &transfer.to);
                        return Err(refusal!(
                            ReplicaRefused,
                            "{name} could not be moved to {to}: {cause}"
                        ));
                    }
                    None if record.open_move().is_some() => open.push(transfer),
                    None => done.push(transfer),
                }
            }
            open.extend(self.order_transfers(&mut waiting).await?);
            let Some(next) = open.first().or(waiting.first()) else { return Ok(done) };
            let name = self.name_or_id(next.id);
            let progress = format!("moved {} of {}; waiting for {name}", done.len(), copies(total));
            self.pause(caller, progress).await?;
        }
    }

    /// Orders those that have a turn, and returns them.
    async fn order_transfers(
        self: &Rc<Self>,
        waiting: &mut Vec<Transfer>,
    ) -> Result<Vec<Transfer>> {
        let (etcd, mut fleet, mut ordered) = (self.cluster()?, self.fleet(), Vec::new());
        fleet.count_moves(&self.catalog.borrow(), |id| etcd.snapshot().owner(id).is_some());
        let rest = waiting.split_off(waiting.len().min(LOOK_AHEAD));
        for transfer in std::mem::take(waiting) {
            let Some(record) = self.catalog.borrow().get(transfer.id) else { continue };
            let order = match transfer.order(&fleet, &record) {
                Ok(order) => order,
                Err(obstacle) => {
                    let passes = matches!(obstacle, Obstacle::Busy | Obstacle::Changing);
                    waiting.extend(passes.then_some(transfer));
                    continue;
                }
            };
            let write = |newest: &mut VolumeRecord| {
                let is_same = newest.is_at_rest() && newest.replicas == record.replicas;
                require!(is_same, Busy, "its members are changing");
                newest.last_move = Some(order.clone().into());
                Ok(())
            };
            match catalog::update(self, record.id, write).await {
                Ok(()) => {
                    fleet.count_move(&record, &order);
                    let target = fleet.number_of(&transfer.to);
                    target.into_iter().for_each(|it| fleet.promise(it, Need::of(&record)));
                    ordered.push(transfer);
                }
                Err(error) => match Refusal::of(&error).code {
                    ErrorCode::Busy | ErrorCode::NoSuchVolume => waiting.push(transfer),
                    _ => return Err(error),
                },
            }
        }
        waiting.extend(rest);
        Ok(ordered)
    }
}
