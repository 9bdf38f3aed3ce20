//! Makes a replica of an image that is already there.
