//! Volumes that are made from raw images.
