//! `tercet status`, `top` and `events`.
