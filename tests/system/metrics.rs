//! `--metrics`, the alert rules and the dashboard.
