//! The commands of docs/backup.md.
