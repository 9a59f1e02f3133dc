//! A connection to a store, ours or PyTorch's. No call waits without a limit.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use socket2::{SockRef, TcpKeepalive};

use super::wire::{Command, LONGEST_VALUE, MAGIC, MOST_KEYS, NOT_READY, READY};

/// Keys are given whole, with the `/` that PyTorch's client puts before each.
pub(super) struct Client {
    socket: TcpStream,
    /// How long a store may take over a reply that it can give at once.
    pub(super) patience: Duration,
}

/// Sends small messages at once, and notices a machine that has vanished.
pub(super) fn tune(socket: SockRef<'_>) -> io::Result<()> {
    let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(30));
    #[cfg(any(target_os = "linux", target_os = "macos", windows))]
    let keepalive = keepalive.with_interval(Duration::from_secs(10));
    socket.set_tcp_nodelay(true).and(socket.set_tcp_keepalive(&keepalive))
}

impl Client {
    pub(super) fn connect(address: SocketAddr, patience: Duration) -> io::Result<Self> {
        let socket = TcpStream::connect_timeout(&address, patience)?;
        // While nothing listens on a local port, a call to it can be given that very port as its own.
        if socket.local_addr()? == address {
            SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
            return Err(ErrorKind::ConnectionRefused.into());
        }
        tune((&socket).into())?;
        socket.set_write_timeout(Some(patience))?;
        let mut client = Self { socket, patience };
        let nonce = fastrand::u32(..);
        client.send([Command::Validate(MAGIC), Command::Ping(nonce)])?;
        if client.array()? == nonce.to_ne_bytes() { Ok(client) } else { Err(not_a_store()) }
    }

    pub(super) fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.send([Command::Set(key.as_bytes(), value)])
    }

    /// Sets a key unless it has a value, and gives the value that it then has.
    pub(super) fn set_once(&mut self, key: &str, desired: &[u8]) -> io::Result<Vec<u8>> {
        self.send([Command::CompareAndSet { key: key.as_bytes(), expected: &[], desired }])?;
        self.blob()
    }

    /// The value of a key that exists.
    pub(super) fn get(&mut self, key: &str) -> io::Result<Vec<u8>> {
        self.send([Command::Get(key.as_bytes())])?;
        self.blob()
    }

    /// The value of each key that exists, in few round trips.
    pub(super) fn get_all(&mut self, keys: &[String]) -> io::Result<Vec<Option<Vec<u8>>>> {
        let mut values = Vec::with_capacity(keys.len());
        for keys in keys.chunks(MOST_KEYS) {
            let present = self.check_each(keys)?;
            let existing = keys.iter().zip(&present).filter(|(_, present)| **present);
            self.send(existing.map(|(key, _)| Command::Get(key.as_bytes())))?;
            for present in present {
                values.push(present.then(|| self.blob()).transpose()?);
            }
        }
        Ok(values)
    }

    /// Whether each key exists.
    pub(super) fn check_each(&mut self, keys: &[String]) -> io::Result<Vec<bool>> {
        let mut replies = vec![0; keys.len()];
        for (keys, replies) in keys.chunks(MOST_KEYS).zip(replies.chunks_mut(MOST_KEYS)) {
            self.send(keys.iter().map(|key| Command::Check(vec![key.as_bytes()])))?;
            self.read(replies, self.patience)?;
        }
        Ok(replies.into_iter().map(|reply| reply == READY).collect())
    }

    /// Whether all keys exist by `deadline`.
    pub(super) fn wait(&mut self, keys: &[String], deadline: Instant) -> io::Result<bool> {
        for keys in keys.chunks(MOST_KEYS) {
            self.start_waiting(keys)?;
            let mut reply = [NOT_READY];
            let ready = match self.read(&mut reply, deadline.saturating_duration_since(Instant::now())) {
                Err(error) if error.kind() == ErrorKind::TimedOut => self.cancel_wait()?,
                outcome => outcome.map(|()| reply == [READY])?,
            };
            if !ready {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(super) fn start_waiting(&mut self, keys: &[String]) -> io::Result<()> {
        self.send([Command::Wait(keys.iter().map(String::as_bytes).collect())])
    }

    /// Whether the wait that was started has ended. It does not block.
    pub(super) fn poll_wait(&mut self) -> io::Result<bool> {
        self.socket.set_nonblocking(true)?;
        let outcome = self.socket.read_exact(&mut [0]);
        self.socket.set_nonblocking(false)?;
        match outcome {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Ends the wait that was started, and tells whether its keys came meanwhile.
    pub(super) fn cancel_wait(&mut self) -> io::Result<bool> {
        self.send([Command::CancelWait])?;
        let came = self.array()? == [READY];
        if came {
            self.array::<1>()?;
        }
        Ok(came)
    }

    pub(super) fn send<'a>(&mut self, requests: impl IntoIterator<Item = Command<'a>>) -> io::Result<()> {
        let mut bytes = Vec::new();
        requests.into_iter().for_each(|request| request.encode(&mut bytes));
        self.socket.write_all(&bytes)
    }

    fn blob(&mut self) -> io::Result<Vec<u8>> {
        let length = u64::from_ne_bytes(self.array()?);
        if length > LONGEST_VALUE as u64 {
            return Err(not_a_store());
        }
        let mut blob = vec![0; length as usize];
        self.read(&mut blob, self.patience).map(|()| blob)
    }

    fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read(&mut bytes, self.patience).map(|()| bytes)
    }

    fn read(&mut self, bytes: &mut [u8], timeout: Duration) -> io::Result<()> {
        self.socket.set_read_timeout(Some(timeout.max(Duration::from_millis(1))))?;
        self.socket.read_exact(bytes).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                io::Error::new(ErrorKind::TimedOut, "no reply came")
            }
            ErrorKind::UnexpectedEof => io::Error::new(error.kind(), "the connection was closed"),
            _ => error,
        })
    }
}

fn not_a_store() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "what listens there is not a store")
}
