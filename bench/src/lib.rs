//! `tercet bench`: load for a volume or a bare fabric, and what it measured.

#![deny(unsafe_code)]

pub mod compare;
pub mod fabric;
mod flags;
mod latency;
mod plot;
mod progress;
mod report;
mod stopwatch;
pub mod volume;
