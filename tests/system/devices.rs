//! Replicas on block devices.
