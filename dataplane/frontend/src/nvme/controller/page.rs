//! The data of an Identify or a log page, put together field by field.

pub(super) struct Page(pub Vec<u8>);

impl Page {
    /// Of zeros.
    pub(super) fn new(bytes: usize) -> Self {
        Self(vec![0; bytes])
    }

    pub(super) fn bytes(&mut self, offset: usize, bytes: &[u8]) -> &mut Self {
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    /// Little-endian. Its field must be wide enough, and is otherwise left as zeros.
    pub(super) fn number(&mut self, offset: usize, value: impl Into<u64>) -> &mut Self {
        let value = value.into();
        let width = (u64::BITS - value.leading_zeros()).div_ceil(8) as usize;
        self.bytes(offset, &value.to_le_bytes()[..width])
    }

    /// ASCII, padded with spaces or cut.
    pub(super) fn text(&mut self, offset: usize, width: usize, text: &str) -> &mut Self {
        self.bytes(offset, format!("{text:width$.width$}").as_bytes())
    }
}
