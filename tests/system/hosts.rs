//! Replica hosts that register in etcd: placement, and the commands for hosts.

mod commands;
pub(crate) mod farm;
mod placing;
mod registering;
