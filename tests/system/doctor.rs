//! `tercet doctor` and `serve --check`.
