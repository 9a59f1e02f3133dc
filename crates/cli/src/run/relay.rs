//! Passing the ranks' output on in whole lines, each after its rank's label.

use std::io::{self, ErrorKind, Read, Write};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle};

/// A longer line is cut, so that a rank cannot fill the memory.
const LONGEST_LINE: usize = 1 << 20;

#[derive(Default)]
pub struct Relays(Vec<JoinHandle<io::Result<()>>>);

impl Relays {
    pub fn start(
        &mut self,
        from: impl Read + Send + 'static,
        to: impl Write + Send + 'static,
        label: &str,
    ) -> io::Result<()> {
        let label = label.to_owned();
        self.0.push(thread::Builder::new().spawn(move || relay(from, to, label.as_bytes()))?);
        Ok(())
    }

    /// Waits until all has been passed on.
    pub fn finish(self) -> io::Result<()> {
        let outcomes: Vec<_> = self.0.into_iter().filter_map(|thread| thread.join().ok()).collect();
        outcomes.into_iter().collect()
    }
}

fn relay(mut from: impl Read, mut to: impl Write, label: &[u8]) -> io::Result<()> {
    // Standard output and standard error are often one pipe, where long writes would mix.
    static TURN: Mutex<()> = Mutex::new(());
    let (mut pending, mut chunk, mut outcome) = (Vec::new(), vec![0; 1 << 16], Ok(()));
    loop {
        let count = match from.read(&mut chunk) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            count => count?,
        };
        pending.extend(&chunk[..count]);
        if !pending.is_empty() && (count == 0 || pending.len() > LONGEST_LINE) && !pending.contains(&b'\n') {
            pending.push(b'\n');
        }
        let lines = take_lines(&mut pending, label);
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        match to.write_all(&lines).and_then(|()| to.flush()) {
            // The rank finds its pipe closed, as it would without us.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return outcome,
            // A full disk must not stop the job.
            written => outcome = outcome.and(written),
        }
        if count == 0 {
            return outcome;
        }
    }
}

/// Removes the whole lines from `pending`, and labels them. A progress bar ends its lines with a carriage return.
fn take_lines(pending: &mut Vec<u8>, label: &[u8]) -> Vec<u8> {
    let (mut lines, mut start) = (Vec::new(), 0);
    for (at, &byte) in pending.iter().enumerate() {
        if byte == b'\n' || (byte == b'\r' && pending.get(at + 1).is_some_and(|&next| next != b'\n')) {
            lines.extend(label.iter().chain(&pending[start..=at]));
            start = at + 1;
        }
    }
    pending.drain(..start);
    lines
}
