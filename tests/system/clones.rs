//! Volumes that are made from snapshots.
