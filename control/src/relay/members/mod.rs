//! Changes of members. A command checks one and writes it into the volume's record. The volume's
//! relay then carries it through: this one, the same after a crash, or a successor.

mod command;
mod relocate;
mod steps;

use std::rc::Rc;

use anyhow::Result;

use super::{Relay, Term, links};
use crate::catalog::{self, VolumeRecord};
use crate::support::refusal::require;
pub(super) use command::change;
pub(super) use steps::drive;

/// Changes the record, and then the term's links to match. The caller holds `changing`.
async fn edit(
    relay: &Rc<Relay>,
    term: &Rc<Term>,
    mut change: impl FnMut(&mut VolumeRecord),
) -> Result<()> {
    let if_active = |record: &mut VolumeRecord| {
        require!(record.is_active(), NoSuchVolume, "{} has been deleted", record.name);
        change(record);
        Ok(())
    };
    catalog::update(relay, term.id, if_active).await?;
    links::follow_record(relay, term).await
}
