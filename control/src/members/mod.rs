//! Changes of members. A command checks one and writes it down as an intent, which the volume's
//! relay then carries through: this one, the same after a crash, or a successor.

mod command;
mod relocate;
mod steps;

pub(crate) use command::change;
pub(crate) use steps::drive;
