//! The checksums of an image's blocks: a record for each chunk, in pages of a file of their own.
//!
//! A record names the stamp that its chunk had, and is believed only while the chunk has that stamp.
//! So a record that is old, damaged or missing can never vouch for wrong bytes, and a page may be
//! written at any time. It only has to be durable before its stamps are saved.

mod cache;
mod record;

pub(crate) use cache::SumCache;
pub(crate) use record::{ChunkSums, Pages};
