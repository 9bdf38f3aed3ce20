//! Snapshots as clients read them.
