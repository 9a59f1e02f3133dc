//! The ranks, where there are no signals or process groups. What they start is their own to end.

use std::io;
use std::process::{Child, ChildStderr, ChildStdout, Command, ExitStatus};
use std::time::{Duration, Instant};

use super::Event;

pub struct Processes(Vec<(u32, Child)>);

impl Processes {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Vec::new()))
    }

    pub fn spawn(&mut self, rank: u32, command: &mut Command) -> io::Result<(ChildStdout, ChildStderr)> {
        let mut child = command.spawn()?;
        let pipes = child.stdout.take().zip(child.stderr.take());
        self.0.push((rank, child));
        pipes.ok_or(io::ErrorKind::BrokenPipe.into())
    }

    /// Waits for a rank to end, or until the deadline.
    pub fn next(&mut self, deadline: Option<Instant>) -> Option<Event> {
        while deadline.is_none_or(|deadline| Instant::now() < deadline) {
            let mut ranks = self.0.iter_mut().enumerate();
            if let Some((at, status)) = ranks.find_map(|(at, (_, child))| Some((at, child.try_wait().ok()??)))
            {
                return Some(Event::Exited { rank: self.0.remove(at).0, status });
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        None
    }

    pub fn ask_to_end(&mut self) {
        self.kill();
    }

    pub fn kill(&mut self) {
        // This fails only for one that has ended.
        self.0.iter_mut().for_each(|(_, child)| drop(child.kill()));
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        self.kill();
    }
}

pub fn exit_code(status: ExitStatus) -> u8 {
    status.code().and_then(|code| code.try_into().ok()).unwrap_or(1)
}
