//! `tercet bench`: load for a volume or a bare fabric, and what it measured.

#![forbid(unsafe_code)]

pub mod fabric;
mod flags;
mod latency;
mod plot;
mod progress;
mod report;
mod stopwatch;
pub mod volume;
