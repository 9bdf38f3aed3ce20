//! Structured replies and `base:allocation`.
