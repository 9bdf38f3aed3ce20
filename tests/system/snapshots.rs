//! The commands for snapshots.
