//! How a command ends.

use tercet_protocol::RequestError;

/// The status field without its phase bit: the code, its type, and "do not retry".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status(pub u16);

const DO_NOT_RETRY: u16 = 0x4000;

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub(super) const INVALID_OPCODE: Self = Self::fatal(0x01);
    pub(super) const INVALID_FIELD: Self = Self::fatal(0x02);
    pub(super) const INTERNAL: Self = Self::fatal(0x06);
    pub(super) const FAILED_FUSED: Self = Self::fatal(0x09);
    pub(super) const MISSING_FUSED: Self = Self::fatal(0x0a);
    pub(super) const INVALID_NAMESPACE: Self = Self::fatal(0x0b);
    pub const SEQUENCE_ERROR: Self = Self::fatal(0x0c);
    pub(super) const SGL_LENGTH: Self = Self::fatal(0x0f);
    pub(super) const SGL_TYPE: Self = Self::fatal(0x11);
    pub(super) const ATOMIC_UNIT_EXCEEDED: Self = Self::fatal(0x14);
    pub(super) const SGL_OFFSET: Self = Self::fatal(0x16);
    pub(super) const HOST_ID_FORMAT: Self = Self::fatal(0x18);
    pub(super) const WRITE_PROTECTED: Self = Self::fatal(0x20);
    pub(super) const TRANSIENT_TRANSPORT_ERROR: Self = Self(0x22);
    pub(super) const OUT_OF_RANGE: Self = Self::fatal(0x80);
    const CAPACITY_EXCEEDED: Self = Self::fatal(0x81);
    const NOT_READY: Self = Self::fatal(0x82);
    pub(super) const RESERVATION_CONFLICT: Self = Self::fatal(0x83);
    pub(super) const TOO_MANY_EVENT_REQUESTS: Self = Self::fatal(0x105);
    pub(super) const INVALID_LOG_PAGE: Self = Self::fatal(0x109);
    pub(super) const NOT_SAVEABLE: Self = Self::fatal(0x10d);
    pub(super) const NOT_CHANGEABLE: Self = Self::fatal(0x10e);
    pub(super) const CONNECT_FORMAT: Self = Self::fatal(0x180);
    pub const CONNECT_BUSY: Self = Self(0x181);
    pub(super) const CONNECT_PARAMETER: Self = Self::fatal(0x182);
    pub const CONNECT_HOST: Self = Self::fatal(0x184);
    pub(super) const AUTHENTICATION_REQUIRED: Self = Self::fatal(0x191);
    const WRITE_FAULT: Self = Self::fatal(0x280);
    pub(super) const UNRECOVERED_READ: Self = Self::fatal(0x281);
    pub(super) const COMPARE_FAILURE: Self = Self::fatal(0x285);
    /// With "do not retry", the host would fail the I/O and not look for another path.
    pub const INACCESSIBLE: Self = Self(0x302);

    /// For a refused Connect whose cause may pass. At "do not retry", Linux deletes a controller that
    /// is reconnecting, whatever its `ctrl_loss_tmo`.
    #[must_use]
    pub const fn retryable(self) -> Self {
        Self(self.0 & !DO_NOT_RETRY)
    }

    const fn fatal(code: u16) -> Self {
        Self(code | DO_NOT_RETRY)
    }
}

impl From<RequestError> for Status {
    fn from(error: RequestError) -> Self {
        match error {
            RequestError::Fenced | RequestError::Superseded => Self::INACCESSIBLE,
            RequestError::NoQuorum => Self::INTERNAL,
            RequestError::Lost | RequestError::Unwritable => Self::WRITE_FAULT,
            RequestError::BadBlock => Self::UNRECOVERED_READ,
            RequestError::NoSpace => Self::CAPACITY_EXCEEDED,
            RequestError::ReadOnly => Self::WRITE_PROTECTED,
            RequestError::NoSnapshot => Self::INVALID_NAMESPACE,
            RequestError::NotWhole => Self::NOT_READY,
            RequestError::Reserved => Self::RESERVATION_CONFLICT,
            RequestError::Miscompare => Self::COMPARE_FAILURE,
        }
    }
}
