//! A host, and the steps by which it gets a controller.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Instant;

use crc32c::crc32c;
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, connect, socket_with};

use super::WAIT_TIMEOUT;
use super::chap::{Transaction, failure_in};
use super::command::{Command, EVENT_MASK, QUEUE_COUNT, code, number, property, put};
use super::queue::{Answer, Queue};

pub(crate) const DISCOVERY: &str = "nqn.2014-08.org.nvmexpress.discovery";

/// In a Connect's result.
pub(crate) const MUST_AUTHENTICATE: usize = 1 << 17;

pub(crate) fn volume_nqn(name: &str) -> String {
    format!("nqn.2026-12.io.tercet:{name}")
}

#[derive(Clone)]
pub(crate) struct Host {
    pub target: SocketAddr,
    pub source: IpAddr,
    pub nqn: String,
    /// Its Host Identifier, if that is not to be made from its NQN.
    pub id: Option<usize>,
    pub subsystem: String,
    pub digests: u8,
    pub keep_alive_ms: usize,
    /// The texts for `--dhchap-secret` and `--dhchap-ctrl-secret`.
    pub secret: Option<String>,
    pub controller_secret: Option<String>,
}

impl Host {
    /// For vol0.
    pub(crate) fn at(address: &str) -> Self {
        Self {
            target: address.strip_prefix("tcp:").unwrap().parse().unwrap(),
            source: [127, 0, 0, 1].into(),
            nqn: "nqn.2026-12.test:host".into(),
            id: None,
            subsystem: volume_nqn("vol0"),
            digests: 0,
            keep_alive_ms: 0,
            secret: None,
            controller_secret: None,
        }
    }

    /// Another machine.
    pub(crate) fn named(&self, name: impl std::fmt::Display) -> Self {
        Self { nqn: format!("nqn.2026-12.test:{name}"), ..self.clone() }
    }

    /// A machine with an empty NQN, and this Host Identifier.
    pub(crate) fn nameless(&self, id: usize) -> Self {
        Self { nqn: String::new(), id: Some(id), ..self.clone() }
    }

    /// The same machine, from another loopback address.
    pub(crate) fn via(&self, last_byte: u8) -> Self {
        Self { source: [127, 0, 0, last_byte].into(), ..self.clone() }
    }

    pub(crate) fn to(&self, subsystem: &str) -> Self {
        Self { subsystem: subsystem.into(), ..self.clone() }
    }

    pub(crate) fn with_digests(&self, digests: u8) -> Self {
        Self { digests, ..self.clone() }
    }

    /// Each of its queues then authenticates, if the target asks for that.
    pub(crate) fn with_secrets(&self, secret: &str, controller_secret: Option<&str>) -> Self {
        let controller_secret = controller_secret.map(String::from);
        Self { secret: Some(secret.into()), controller_secret, ..self.clone() }
    }

    pub(crate) fn transaction(&self) -> Transaction {
        let secret = self.secret.as_ref().unwrap();
        Transaction::new([&self.nqn, &self.subsystem], secret, self.controller_secret.as_deref())
    }

    /// Stops before the greeting.
    pub(crate) fn dial(&self) -> io::Result<Queue> {
        let socket =
            socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        bind(&socket, &SocketAddr::new(self.source, 0))?;
        connect(&socket, &self.target)?;
        let stream = TcpStream::from(socket);
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
        stream.set_write_timeout(Some(WAIT_TIMEOUT))?;
        Ok(Queue::new(stream, self.digests))
    }

    /// Stops before Connect.
    pub(crate) fn greet(&self) -> io::Result<Queue> {
        self.dial()?.greet()
    }

    fn connect_command(&self, controller: usize, queue: usize, entries: usize) -> Command {
        let mut data = [0; 1024];
        put(&mut data[..4], self.id.unwrap_or_else(|| crc32c(self.nqn.as_bytes()) as usize));
        put(&mut data[16..18], controller);
        data[256..][..self.subsystem.len()].copy_from_slice(self.subsystem.as_bytes());
        data[512..][..self.nqn.len()].copy_from_slice(self.nqn.as_bytes());
        Command::fabrics(1).with(42..44, queue).with(44..46, entries - 1).carrying(&data)
    }

    pub(crate) fn admin_connect(&self) -> Command {
        self.connect_command(0xffff, 0, 32).with(48..52, self.keep_alive_ms)
    }

    pub(crate) fn io_connect(&self, controller: usize, queue: usize) -> Command {
        self.connect_command(controller, queue, 128)
    }

    /// Sends a Connect and authenticates if it must. Returns the controller's id too.
    #[track_caller]
    pub(crate) fn open(&self, connect: Command) -> Result<(usize, Queue), u16> {
        let mut queue = self.greet().unwrap();
        let result = queue.outcome_of(connect)?.result;
        let id = result & !MUST_AUTHENTICATE;
        assert!((1..=0xffef).contains(&id), "controller {id:#x}");
        if result & MUST_AUTHENTICATE != 0 {
            self.secret.as_ref().ok_or(code::AUTHENTICATION_REQUIRED)?;
            queue.authenticate(self.transaction())?;
        }
        Ok((id, queue))
    }

    /// A controller that is not enabled yet, or the status of the refusal.
    #[track_caller]
    pub(crate) fn connect(&self) -> Result<Controller, u16> {
        let (id, admin) = self.open(self.admin_connect())?;
        Ok(Controller { host: self.clone(), id, admin })
    }

    #[track_caller]
    pub(crate) fn enable(&self) -> Controller {
        let mut controller = self.connect().unwrap();
        controller.configure(property::ENABLED, 1);
        controller
    }

    /// A controller and its first I/O queue.
    #[track_caller]
    pub(crate) fn attach(&self) -> (Controller, Queue) {
        self.try_attach().unwrap()
    }

    /// As `attach`, or the status with which the controller was refused.
    #[track_caller]
    pub(crate) fn try_attach(&self) -> Result<(Controller, Queue), u16> {
        let mut controller = self.connect()?;
        controller.configure(property::ENABLED, 1);
        controller.admin.call(Command::set_feature(QUEUE_COUNT, 0x0003_0003));
        let queue = controller.io_queue(1);
        Ok((controller, queue))
    }
}

impl Queue {
    #[track_caller]
    fn outcome_of(&mut self, command: Command) -> Result<Answer, u16> {
        let answer = self.try_call(command).unwrap();
        if answer.status == 0 { Ok(answer) } else { Err(answer.status) }
    }

    /// Sends an authentication message, and fetches the target's next one.
    #[track_caller]
    pub(crate) fn exchange(&mut self, message: &[u8]) -> Result<Vec<u8>, u16> {
        self.outcome_of(Command::authentication_send(message))?;
        let next = self.outcome_of(Command::authentication_receive(4096))?.data;
        failure_in(&next).map_or(Ok(next), |why| Err(code::AUTHENTICATION_FAILURE | u16::from(why)))
    }

    #[track_caller]
    pub(crate) fn authenticate(&mut self, mut transaction: Transaction) -> Result<(), u16> {
        let challenge = self.exchange(&transaction.negotiate())?;
        let success = self.exchange(&transaction.reply(&challenge))?;
        if !transaction.accepts(&success) {
            self.call(Command::authentication_send(&transaction.failure()));
            return Err(code::WRONG_CONTROLLER);
        } else if transaction.is_mutual() {
            self.outcome_of(Command::authentication_send(&transaction.success()))?;
        }
        Ok(())
    }
}

pub(crate) struct Controller {
    host: Host,
    pub id: usize,
    pub admin: Queue,
}

impl Controller {
    #[track_caller]
    pub(crate) fn io_queue(&self, id: usize) -> Queue {
        let (controller, queue) = self.host.open(self.host.io_connect(self.id, id)).unwrap();
        assert_eq!(controller, self.id);
        queue
    }

    #[track_caller]
    pub(crate) fn property(&mut self, offset: usize) -> usize {
        self.admin.call(Command::get_property(offset)).result
    }

    /// Sets CC, and waits until CSTS is `status`.
    #[track_caller]
    pub(crate) fn configure(&mut self, configuration: usize, status: usize) {
        self.admin.call(Command::set_property(property::CONFIGURATION, configuration));
        let began = Instant::now();
        while self.property(property::STATUS) != status {
            assert!(began.elapsed() < WAIT_TIMEOUT, "CSTS never became {status:#x}");
        }
    }

    #[track_caller]
    pub(crate) fn identify(&mut self, structure: usize, namespace: usize) -> Vec<u8> {
        self.admin.call(Command::identify(structure, namespace)).data
    }

    #[track_caller]
    pub(crate) fn log(&mut self, page: usize, length: usize) -> Vec<u8> {
        self.admin.call(Command::get_log(page, 0, length)).data
    }

    #[track_caller]
    pub(crate) fn size_bytes(&mut self) -> usize {
        number(&self.identify(0, 1)[..8]) * 512
    }

    /// Of the one group, which must hold the one namespace.
    #[track_caller]
    pub(crate) fn ana_state(&mut self) -> u8 {
        let log = self.log(0x0c, 52);
        assert_eq!([8..10, 16..20, 20..24, 48..52].map(|field| number(&log[field])), [1; 4]);
        log[32]
    }

    /// Turns on all that it offers, and posts a request.
    #[track_caller]
    pub(crate) fn listen(&mut self) {
        let offered = number(&self.identify(1, 0)[92..96]);
        self.admin.call(Command::set_feature(EVENT_MASK, offered));
        self.admin.submit(Command::event_request());
    }

    /// The result of a request that was posted.
    #[track_caller]
    pub(crate) fn notice(&mut self) -> usize {
        let answer = self.admin.answer().unwrap();
        assert_eq!(answer.status, 0);
        answer.result
    }
}
