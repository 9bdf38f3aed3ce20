//! `tercet inspect` and `tercet recover`.
