//! What `tercet doctor` examines.
