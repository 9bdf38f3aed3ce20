//! How full a replica's disk is.

/// Of the file system or device that holds a replica, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Space {
    /// What this image has allocated.
    pub used: u64,
    /// The sizes of all the images in its directory, or of the volume on its device.
    pub promised: u64,
    /// What this process could still allocate. The reserve does not count.
    pub free: u64,
    pub capacity: u64,
}
