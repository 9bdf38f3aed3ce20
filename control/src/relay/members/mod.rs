//! Changes of members. A command checks one and writes it into the volume's record. The volume's
//! relay then carries it through: this one, the same after a crash, or a successor.

mod command;
mod moves;
mod relocate;
mod steps;

use std::rc::Rc;

use anyhow::Result;

use super::{Relay, Term, links};
use crate::catalog::{self, VolumeRecord};
use crate::support::refusal::require;
pub(super) use command::change;
pub(super) use moves::standing;

/// Runs for as long as the term lasts.
pub(super) async fn drive(relay: Rc<Relay>, term: Rc<Term>) -> Result<()> {
    tokio::try_join!(steps::follow(&relay, &term), moves::follow(&relay, &term)).map(drop)
}

/// Changes the record, and then the term's links to match. The caller holds `changing`.
async fn edit(
    relay: &Rc<Relay>,
    term: &Rc<Term>,
    mut change: impl FnMut(&mut VolumeRecord),
) -> Result<()> {
    let always = |record: &mut VolumeRecord| {
        change(record);
        Ok(())
    };
    try_edit(relay, term, always).await
}

/// As [`edit`], for a change that may refuse the newest record.
async fn try_edit(
    relay: &Rc<Relay>,
    term: &Rc<Term>,
    mut change: impl FnMut(&mut VolumeRecord) -> Result<()>,
) -> Result<()> {
    let if_active = |record: &mut VolumeRecord| {
        require!(record.is_active(), NoSuchVolume, "{} has been deleted", record.name);
        change(record)
    };
    catalog::update(relay, term.id, if_active).await?;
    links::follow_record(relay, term).await
}
