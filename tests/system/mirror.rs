//! A distant copy of a volume.
