//! Snapshots on disks that fill, rot and lose power.
