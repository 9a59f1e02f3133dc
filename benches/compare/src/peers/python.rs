//! A peer in Python, which answers each line with a number.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use crate::Result;

pub struct Python {
    process: Child,
    requests: ChildStdin,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Python {
    pub fn start(script: &str, argument: impl AsRef<OsStr>) -> Result<Self> {
        let program = std::env::var_os("PYTHON").unwrap_or("python3".into());
        let mut process = Command::new(&program)
            .args(["-c", script])
            .arg(argument)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .map_err(|cause| format!("cannot start {program:?}: {cause}"))?;
        let (requests, answers) =
            process.stdin.take().zip(process.stdout.take()).ok_or("Python has no pipes")?;
        Ok(Self { process, requests, answers: BufReader::new(answers).lines() })
    }

    /// The process is stopped from its answer until the next request, as OpenMP's threads would go on spinning.
    pub fn ask(&mut self, request: &str) -> Result<f64> {
        self.let_run(true);
        let sent = writeln!(self.requests, "{request}");
        let answer = sent.ok().and_then(|()| self.answers.next());
        self.let_run(false);
        Ok(answer.ok_or("Python has ended; set PYTHON to one that has PyTorch and safetensors")??.parse()?)
    }

    #[cfg(unix)]
    fn let_run(&self, runs: bool) {
        use rustix::process::{Pid, Signal, kill_process};
        // It may have ended, which the next answer shows.
        let _ = kill_process(Pid::from_child(&self.process), if runs { Signal::CONT } else { Signal::STOP });
    }

    #[cfg(not(unix))]
    fn let_run(&self, _runs: bool) {}
}

impl Drop for Python {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
