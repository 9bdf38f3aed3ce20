//! Which hosts keep which copies: placing, healing, draining, evening out, and cleaning up.
//!
//! Like the election, it does no I/O of its own, so the simulation runs the very same code. One elected
//! relay, the *placer*, writes each move into the volume's record. The volume's own relay carries it
//! out as a change of members, so a wrong or stale order costs work and never data.

mod balance;
mod cleaning;
mod create;
mod fleet;
mod needs;
mod placer;
mod registration;

pub(crate) use balance::{Balancer, Transfer, balance_relays};
pub(crate) use cleaning::{
    Cleaned, Standing, check_disk, check_reusable, clean, history_of, judge, leftovers,
};
pub(crate) use create::{Site, admit, create};
pub(crate) use fleet::{Fleet, Host, Need};
pub(crate) use needs::{Obstacle, next_move};
pub(crate) use placer::{Event, Memory, Order, Situation, plan};
pub(crate) use registration::{Registrar, Step};

/// The most moves that one host takes part in at once, as a source or as the target.
pub(crate) const MOVES_PER_HOST: usize = 4;
