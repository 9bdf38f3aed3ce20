//! A volume's persistent reservation and its registrants, by NVMe's rules. They are part of the
//! [table](crate::Snapshots) in the stream, so every relay enforces them from its first request on.

use std::fmt;

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The most hosts that may be registered with one volume.
pub const REGISTRANTS_MAX: usize = 128;

/// An NVMe Host Identifier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostId(pub [u8; 16]);

/// Each has NVMe's number for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ReservationType {
    WriteExclusive = 1,
    ExclusiveAccess,
    WriteExclusiveRegistrantsOnly,
    ExclusiveAccessRegistrantsOnly,
    WriteExclusiveAllRegistrants,
    ExclusiveAccessAllRegistrants,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registrant {
    pub host: HostId,
    /// Never 0.
    pub key: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reservation {
    pub kind: ReservationType,
    /// `None` for the types that all registrants hold.
    holder: Option<HostId>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reservations {
    /// Counts registrations, preemptions and clearings, and wraps.
    pub generation: u32,
    /// What hosts have last asked for. The replicas keep everything either way.
    pub persists: bool,
    pub held: Option<Reservation>,
    /// Oldest first.
    pub registrants: Vec<Registrant>,
}

/// A `key` is the host's present one, or `None` if that is not to be checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReservationAction {
    Register {
        new_key: u64,
    },
    Unregister {
        key: Option<u64>,
    },
    Replace {
        key: Option<u64>,
        new_key: u64,
    },
    Acquire {
        key: u64,
        kind: ReservationType,
    },
    Preempt {
        key: u64,
        victim_key: u64,
        kind: ReservationType,
    },
    Release {
        key: u64,
        kind: ReservationType,
    },
    Clear {
        key: u64,
    },
    /// An operator's `Clear`. It conflicts once the generation is another, so it spares later hosts.
    ClearGeneration(u32),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReservationCommand {
    /// Zeros for an operator.
    pub host: HostId,
    pub action: Option<ReservationAction>,
    /// A new value for [`Reservations::persists`].
    pub persists: Option<bool>,
}

/// What a host is told of another's command. Each has NVMe's number for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notification {
    RegistrationPreempted = 1,
    ReservationReleased,
    ReservationPreempted,
}

/// A command that has been carried out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReservationChange {
    pub command: ReservationCommand,
    pub notified: Vec<(HostId, Notification)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReservationError {
    #[error("the command conflicts with the reservation or the registered keys")]
    Conflict,
    #[error("a key is 0, or the type is not the reservation's")]
    Invalid,
    #[error("a volume has at most {REGISTRANTS_MAX} registrants")]
    TooMany,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct StoredHead {
    generation: U32,
    persists: u8,
    /// 0 for no reservation.
    kind: u8,
    /// The holder's place among the registrants, from 1 on, or 0.
    holder: u8,
    count: u8,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct StoredRegistrant {
    host: [u8; 16],
    key: U64,
}

/// As a UUID, which is how hosts show it.
impl fmt::Display for HostId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(index, byte)| {
            write!(out, "{}{byte:02x}", if matches!(index, 4 | 6 | 8 | 10) { "-" } else { "" })
        })
    }
}

impl ReservationType {
    pub const ALL: [Self; 6] = [
        Self::WriteExclusive,
        Self::ExclusiveAccess,
        Self::WriteExclusiveRegistrantsOnly,
        Self::ExclusiveAccessRegistrantsOnly,
        Self::WriteExclusiveAllRegistrants,
        Self::ExclusiveAccessAllRegistrants,
    ];

    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|&kind| kind as u8 == number)
    }

    fn admits_registrants(self) -> bool {
        !matches!(self, Self::WriteExclusive | Self::ExclusiveAccess)
    }

    fn is_held_by_all(self) -> bool {
        matches!(self, Self::WriteExclusiveAllRegistrants | Self::ExclusiveAccessAllRegistrants)
    }

    fn lets_anyone_read(self) -> bool {
        matches!(
            self,
            Self::WriteExclusive
                | Self::WriteExclusiveRegistrantsOnly
                | Self::WriteExclusiveAllRegistrants
        )
    }
}

impl Reservation {
    fn new(kind: ReservationType, host: HostId) -> Self {
        Self { kind, holder: (!kind.is_held_by_all()).then_some(host) }
    }
}

impl ReservationCommand {
    pub fn new(host: HostId, action: ReservationAction) -> Self {
        Self { host, action: Some(action), persists: None }
    }
}

impl ReservationChange {
    /// Whether the command has taken this host's registration by a preemption.
    pub fn preempts(&self, host: HostId) -> bool {
        self.notified.contains(&(host, Notification::RegistrationPreempted))
    }
}

impl Reservations {
    pub(crate) const BYTES_MAX: usize =
        size_of::<StoredHead>() + REGISTRANTS_MAX * size_of::<StoredRegistrant>();

    pub fn key_of(&self, host: HostId) -> Option<u64> {
        self.registrants.iter().find(|it| it.host == host).map(|it| it.key)
    }

    pub fn is_holder(&self, host: HostId) -> bool {
        self.held.is_some_and(|held| {
            held.holder.map_or_else(|| self.key_of(host).is_some(), |holder| holder == host)
        })
    }

    /// `None` stands for a client that cannot register.
    pub fn lets_write(&self, host: Option<HostId>) -> bool {
        self.held.is_none_or(|Reservation { kind, holder }| match host {
            Some(host) if kind.admits_registrants() => self.key_of(host).is_some(),
            Some(host) => holder == Some(host),
            None => false,
        })
    }

    pub fn lets_read(&self, host: Option<HostId>) -> bool {
        self.held.is_some_and(|held| held.kind.lets_anyone_read()) || self.lets_write(host)
    }

    /// Carries the command out. One that fails changes nothing.
    pub fn apply(
        &mut self,
        command: ReservationCommand,
    ) -> Result<ReservationChange, ReservationError> {
        let mut notified = match command.action {
            Some(action) => self.act(command.host, action)?,
            None => Vec::new(),
        };
        notified.retain(|&(host, _)| host != command.host);
        self.persists = command.persists.unwrap_or(self.persists);
        Ok(ReservationChange { command, notified })
    }

    fn act(
        &mut self,
        host: HostId,
        action: ReservationAction,
    ) -> Result<Vec<(HostId, Notification)>, ReservationError> {
        use ReservationAction::*;
        use ReservationError::{Conflict, Invalid};

        let own_key = self.key_of(host);
        let claimed_key = match action {
            Register { .. } | ClearGeneration(_) => None,
            Unregister { key } | Replace { key, .. } => key,
            Acquire { key, .. } | Preempt { key, .. } | Release { key, .. } | Clear { key } => {
                Some(key)
            }
        };
        if claimed_key.is_some_and(|key| own_key != Some(key)) {
            return Err(Conflict);
        }
        let notified = match action {
            Register { new_key } if own_key.is_some_and(|key| key != new_key) => Err(Conflict),
            Register { new_key } | Replace { new_key, .. } => self.register(host, new_key),
            Unregister { .. } if own_key.is_none() => Err(Conflict),
            Unregister { .. } => {
                self.remove(|it| it.host == host);
                let is_released = self.held.is_some_and(|held| held.holder == Some(host));
                Ok(if is_released { self.release() } else { Vec::new() })
            }
            Preempt { victim_key, kind, .. } => self.preempt(host, victim_key, kind),
            ClearGeneration(generation) if generation != self.generation => Err(Conflict),
            Clear { .. } | ClearGeneration(_) => Ok(self.clear()),
            // These two leave the generation as it is.
            Acquire { kind, .. } => {
                let wanted = Reservation::new(kind, host);
                return (*self.held.get_or_insert(wanted) == wanted).then(Vec::new).ok_or(Conflict);
            }
            Release { .. } if !self.is_holder(host) => return Ok(Vec::new()),
            Release { kind, .. } => {
                let is_its = self.held.is_some_and(|held| held.kind == kind);
                return is_its.then(|| self.release()).ok_or(Invalid);
            }
        }?;
        self.generation = self.generation.wrapping_add(1);
        Ok(notified)
    }

    fn register(
        &mut self,
        host: HostId,
        key: u64,
    ) -> Result<Vec<(HostId, Notification)>, ReservationError> {
        let is_full = self.registrants.len() == REGISTRANTS_MAX;
        match self.registrants.iter_mut().find(|it| it.host == host) {
            // A preemption could not name it.
            _ if key == 0 => return Err(ReservationError::Invalid),
            Some(known) => known.key = key,
            None if is_full => return Err(ReservationError::TooMany),
            None => self.registrants.push(Registrant { host, key }),
        }
        Ok(Vec::new())
    }

    fn tell_all(&self, notification: Notification) -> Vec<(HostId, Notification)> {
        self.registrants.iter().map(|it| (it.host, notification)).collect()
    }

    /// A reservation of all registrants goes with the last of them.
    fn remove(&mut self, goes: impl Fn(&Registrant) -> bool) -> Vec<HostId> {
        let removed = self.registrants.extract_if(.., |it| goes(it)).map(|it| it.host).collect();
        self.held.take_if(|_| self.registrants.is_empty());
        removed
    }

    fn release(&mut self) -> Vec<(HostId, Notification)> {
        let was_shared = self.held.take().is_some_and(|held| held.kind.admits_registrants());
        if was_shared { self.tell_all(Notification::ReservationReleased) } else { Vec::new() }
    }

    pub(crate) fn clear(&mut self) -> Vec<(HostId, Notification)> {
        let notified = self.tell_all(Notification::ReservationPreempted);
        self.remove(|_| true);
        notified
    }

    fn preempt(
        &mut self,
        host: HostId,
        victim_key: u64,
        kind: ReservationType,
    ) -> Result<Vec<(HostId, Notification)>, ReservationError> {
        // The key 0 names the reservation that all registrants hold.
        let key_of_holder = |held: &Reservation| held.holder.map_or(Some(0), |it| self.key_of(it));
        let taken = self.held.filter(|held| key_of_holder(held) == Some(victim_key));
        let removed = match taken {
            Some(_) => self.remove(|it| it.host != host && [0, it.key].contains(&victim_key)),
            None if victim_key == 0 => return Err(ReservationError::Invalid),
            None => self.remove(|it| it.key == victim_key),
        };
        let mut notified: Vec<_> =
            removed.into_iter().map(|host| (host, Notification::RegistrationPreempted)).collect();
        match taken {
            // A host that mistypes a key must not believe that it has shut another out.
            None if notified.is_empty() => return Err(ReservationError::Conflict),
            None => {}
            Some(old) => {
                self.held = Some(Reservation::new(kind, host));
                if old.kind != kind {
                    notified.extend(self.tell_all(Notification::ReservationReleased));
                }
            }
        }
        Ok(notified)
    }

    pub(crate) fn encode(&self, bytes: &mut Vec<u8>) {
        let holder = self.held.and_then(|held| held.holder);
        let place = self.registrants.iter().position(|it| Some(it.host) == holder);
        let head = StoredHead {
            generation: self.generation.into(),
            persists: self.persists.into(),
            kind: self.held.map_or(0, |held| held.kind as u8),
            holder: place.map_or(0, |place| place as u8 + 1),
            count: self.registrants.len() as u8,
        };
        bytes.extend_from_slice(head.as_bytes());
        for &Registrant { host, key } in &self.registrants {
            bytes.extend_from_slice(StoredRegistrant { host: host.0, key: key.into() }.as_bytes());
        }
    }

    /// Also returns the bytes that follow. `None` for what [`encode`](Self::encode) never writes.
    pub(crate) fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (head, rest) = StoredHead::ref_from_prefix(bytes).ok()?;
        let (stored, rest) =
            <[StoredRegistrant]>::ref_from_prefix_with_elems(rest, head.count.into()).ok()?;
        let (generation, persists) = (head.generation.get(), head.persists == 1);
        let mut all = Self { generation, persists, ..Self::default() };
        for registrant in stored {
            all.register(HostId(registrant.host), registrant.key.get()).ok()?;
        }
        all.held = match (head.kind, usize::from(head.holder).checked_sub(1)) {
            (0, None) => None,
            (number, place) => {
                let kind = ReservationType::from_number(number)?;
                let place = (kind.is_held_by_all() == place.is_none()).then_some(place)?;
                Some(Reservation::new(kind, all.registrants.get(place.unwrap_or(0))?.host))
            }
        };
        (head.persists <= 1 && all.registrants.len() == stored.len()).then_some((all, rest))
    }
}
