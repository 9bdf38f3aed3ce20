//! One TCP queue with all that is behind it: a unbound queues, a controller and a volume on the rig.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use tercet_fabric::{Poller, VolumeKey};
use tercet_frontend::nvme::{
    AUTHENTICATION_REQUIRED, AnaState, Answer, Arrival, Authenticator, Clients, Command, Connect,
    Controller, Directory, Instruction, Namespace, Port, QueueBinding, QueueId, Report, Slot,
    Status, Subject, TransportKind, UnboundQueues, Verdict,
};
use tercet_frontend::{Admission, Frontend, FrontendEvent, Traffic, View};
use tercet_memory::Pool;
use tercet_protocol::{Geometry, HostId, Request, Tag};

use super::Mode;
use crate::rig::Rig;

pub(super) const VOLUME_BYTES: usize = (160 << 10) + 512;
const QUEUE: QueueId = QueueId(0);

/// So that a read or a zeroing in the wrong place shows.
pub(super) fn first_image() -> Vec<u8> {
    (0..VOLUME_BYTES / 512).map(|block| [block as u8 | 1; 512]).collect::<Vec<_>>().concat()
}

fn port() -> Port {
    Port { transport: TransportKind::Tcp, address: ([0; 16], 4420).into() }
}

pub(super) struct Target<'a> {
    host: UnixStream,
    poller: &'a mut Poller,
    pool: Pool,
    traffic: Traffic,
    rig: Rig,
    unbound: UnboundQueues,
    clients: Clients,
    controller: Option<Controller>,
    authenticator: Option<Authenticator>,
    subject: Subject,
    view: View,
    /// What the volume holds, if the queue reads a snapshot of its first image.
    pub live_image: Option<Vec<u8>>,
    is_connected: bool,
    is_closed: bool,
}

impl<'a> Target<'a> {
    pub(super) fn new(mode: Mode, poller: &'a mut Poller, pool: &Pool) -> Self {
        let (host, socket) = UnixStream::pair().unwrap();
        host.set_nonblocking(true).unwrap();
        let (mut unbound, arrival) =
            (UnboundQueues::new(pool.clone()), Arrival::Tcp(socket.into(), mode.digests));
        unbound.add(QUEUE, arrival, poller, &mut |_, report| panic!("{report:?}"));
        let volume = Subject::Volume(Namespace {
            has_volatile_cache: true,
            nqn: "nqn.volume".into(),
            id: [1; 16],
            view: View::Live,
            size_bytes: VOLUME_BYTES as u64,
            state: AnaState::Optimized,
            usage: Default::default(),
        });
        let directory = Directory { subsystems: Vec::new(), ports: vec![port(); 2] };
        let mut target = Self {
            host,
            poller,
            pool: pool.keeping_headroom(),
            traffic: Traffic::default(),
            rig: Rig::serving_shaped(Geometry::standard(VOLUME_BYTES as u64), pool),
            unbound,
            clients: Clients::new(&Default::default(), pool.keeping_headroom()),
            controller: None,
            authenticator: (mode.needs_key)
                .then(|| Authenticator::new(&VolumeKey::new([1; 16], [1; 32]), "host", "volume")),
            subject: if mode.is_discovery { Subject::Discovery(directory) } else { volume },
            view: View::Live,
            live_image: None,
            is_connected: false,
            is_closed: false,
        };
        for (offset, piece) in (0..).step_by(128 << 10).zip(first_image().chunks(128 << 10)) {
            let payload = pool.copy_of(piece).unwrap();
            target.ask_volume(Request::Write { offset, payload, fua: false });
        }
        if mode.is_read_only {
            target.view = target.rig.take_snapshot("shown");
            let payload = pool.copy_of(&[0xee; 8192]).unwrap();
            target.ask_volume(Request::Write { offset: 0, payload, fua: false });
            target.live_image = Some(target.image());
        }
        target
    }

    fn ask_volume(&mut self, request: Request<tercet_memory::Buffer>) -> Vec<u8> {
        // The queue's host is the only one that can have reserved the volume.
        let host = self.rig.relay.snapshots().reservations.registrants.first().map(|it| it.host);
        self.rig.relay.submit_as(host, Tag(0), request);
        while self.rig.turn(&mut |_, _| {}) {}
        let data = self.rig.relay.poll_completion().unwrap().result.unwrap();
        data.map_or_else(Vec::new, |data| data.to_vec())
    }

    pub(super) fn image(&mut self) -> Vec<u8> {
        let piece = |offset: usize| {
            let length = (VOLUME_BYTES - offset).min(128 << 10);
            let reservation = self.pool.allocate(length).unwrap().freeze();
            self.ask_volume(Request::Read {
                offset: offset as u64,
                length: length as u32,
                reservation,
            })
        };
        (0..VOLUME_BYTES).step_by(128 << 10).map(piece).collect::<Vec<_>>().concat()
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Returns all that it says until it has nothing left to do.
    pub(super) fn exchange(&mut self, bytes: &[u8]) -> Vec<u8> {
        assert!(self.is_closed || self.host.write_all(bytes).is_ok());
        let mut said = Vec::new();
        loop {
            let (worked, before) = (self.turn(), said.len());
            _ = self.host.read_to_end(&mut said);
            if !worked && said.len() == before {
                return said;
            }
        }
    }

    /// Gives an admin queue cause for events, and returns what it then says.
    pub(super) fn change_subject(&mut self) -> Vec<u8> {
        let Some(controller) = &mut self.controller else { return Vec::new() };
        match &mut self.subject {
            Subject::Discovery(directory) => directory.subsystems.push("n".repeat(223)),
            Subject::Volume(namespace) => {
                namespace.size_bytes += 512;
                let is_optimized = namespace.state == AnaState::Optimized;
                namespace.state =
                    if is_optimized { AnaState::Inaccessible } else { AnaState::Optimized };
            }
        }
        controller.begin_flush();
        controller.note_flushed();
        controller.update(self.subject.clone());
        self.announce_events();
        self.exchange(&[])
    }

    fn turn(&mut self) -> bool {
        let Self { poller, pool, traffic, rig, unbound, clients, .. } = self;
        let (mut reports, throttle) = (Vec::new(), &mut Default::default());
        let report = &mut |event| match event {
            FrontendEvent::Nvme(_, report) => reports.push(report),
            other => panic!("{other:?} is not about NVMe"),
        };
        let mut worked = poller.poll();
        worked |= clients.take_requests(
            tercet_protocol::Instant(0),
            &mut Admission { relay: &mut rig.relay, pool, traffic, throttle },
            report,
        );
        worked |= rig.turn(&mut |_, _| {});
        // Replicas may answer the parts of a read in any order.
        let completions: Vec<_> = std::iter::from_fn(|| rig.relay.poll_completion()).collect();
        for completion in completions.into_iter().rev() {
            clients.complete(completion, traffic);
            worked = true;
        }
        worked |= clients.send_replies(traffic, report);
        worked |= unbound.take_turns(traffic, &mut |_, report| reports.push(report));
        for report in reports {
            assert!(!self.is_closed, "a report after the last");
            match report {
                Report::Command(slot, command, data) => self.answer(slot, &command, &data),
                Report::Closed(_) => self.is_closed = true,
                Report::TookOver => panic!("it is no spare"),
            }
        }
        worked
    }

    fn answer(&mut self, slot: Slot, command: &Command, data: &[u8]) {
        let answer = if command.is_connect() {
            Some(self.connect(command, data))
        } else if let Some(authenticator) = &mut self.authenticator {
            assert!(command.is_authentication(), "it has got past a locked queue");
            let (answer, verdict) = authenticator.handle(command, data);
            assert_ne!(verdict, Some(Verdict::Proved));
            Some(answer)
        } else {
            self.controller.as_mut().expect("an admin queue").handle(slot, command, Instant::now())
        };
        answer.into_iter().for_each(|answer| self.instruct(Instruction::Answer(slot, answer)));
        self.announce_events();
    }

    fn connect(&mut self, command: &Command, data: &[u8]) -> Answer {
        let connect = match Connect::parse(command, data) {
            _ if self.is_connected => return Status::SEQUENCE_ERROR.into(),
            Ok(connect) => connect,
            Err((refusal, _)) => return refusal,
        };
        assert!(connect.host.len() <= 223 && (1..=223).contains(&connect.subsystem.len()));
        self.is_connected = true;
        if connect.queue_number == 0 {
            self.controller =
                Some(Controller::new(1, &connect, port(), self.subject.clone(), Instant::now()));
        } else {
            let binding = QueueBinding {
                host: 0,
                host_id: HostId(connect.host_id),
                controller: 1,
                view: self.view,
                is_spare: false,
                usage: Default::default(),
                #[cfg(feature = "verbs")]
                pool: None,
            };
            self.clients.admit(&mut self.unbound, QUEUE, binding);
        }
        Answer::with(1 | self.authenticator.as_ref().map_or(0, |_| AUTHENTICATION_REQUIRED))
    }

    fn announce_events(&mut self) {
        while let Some(instruction) = self.controller.as_mut().and_then(Controller::poll_event) {
            self.instruct(instruction);
        }
    }

    fn instruct(&mut self, instruction: Instruction) {
        let report = &mut |_, report| panic!("{report:?}");
        if self.clients.is_empty() {
            self.unbound.execute(QUEUE, instruction, &self.traffic, report);
        } else {
            self.clients.execute(QUEUE, instruction, &self.traffic, report);
        }
    }
}
