//! `anyaccel run`: one rank for each device of this machine.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(not(unix), path = "portable.rs")]
mod processes;
mod relay;
mod variables;

use std::ffi::OsString;
use std::io::{self, ErrorKind, IsTerminal};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use crate::output::Report;
use processes::Processes;
use relay::Relays;
use variables::Job;

#[derive(clap::Args)]
pub struct Arguments {
    /// How many ranks to start, up to 1024 [default: one for each device]
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1024))]
    ranks: Option<u32>,
    /// How long ranks may take to end, after a failure or a signal, before they are killed
    #[arg(long, value_name = "SECONDS", default_value_t = 10)]
    grace: u16,
    /// Do not put each rank's number before its lines
    #[arg(long)]
    no_labels: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// What can happen while the ranks run.
enum Event {
    Exited {
        rank: u32,
        status: ExitStatus,
    },
    /// A signal that asks the job to end has been passed on.
    #[cfg_attr(not(unix), allow(dead_code, reason = "the console tells every process itself"))]
    Interrupted,
}

pub fn run(arguments: &Arguments) -> Report {
    let mut report = Report::default();
    if let Err(cause) = launch(arguments, &mut report) {
        report.fail(cause);
    }
    report
}

fn launch(arguments: &Arguments, report: &mut Report) -> Result<(), Box<dyn std::error::Error>> {
    let job = Job::plan(arguments.ranks)?;
    let mut processes = Processes::new().map_err(|error| format!("cannot supervise processes: {error}"))?;
    let mut relays = Relays::default();
    let started = (0..job.size).try_for_each(|rank| {
        let mut command = Command::new(&arguments.command[0]);
        command.args(&arguments.command[1..]).stdout(Stdio::piped()).stderr(Stdio::piped());
        // The ranks are not the terminal's foreground, so reading from it would stop them.
        command.stdin(if rank == 0 && !io::stdin().is_terminal() { Stdio::inherit() } else { Stdio::null() });
        job.describe(rank, &mut command);
        let label = if arguments.no_labels { String::new() } else { format!("[rank {rank}] ") };
        let (out, err) = processes.spawn(rank, &mut command)?;
        relays.start(out, io::stdout(), &label).and_then(|()| relays.start(err, io::stderr(), &label))
    });
    match started {
        Ok(()) => {
            let grace = Duration::from_secs(arguments.grace.into());
            if let Some((rank, status)) = supervise(&mut processes, job.size, grace) {
                report.fail_with(processes::exit_code(status), format!("rank {rank} failed ({status})"));
            }
        }
        Err(error) => {
            let cause = format!("cannot start {:?}: {error}", arguments.command[0]);
            // As a shell does.
            report.fail_with(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }, cause);
        }
    }
    drop(processes);
    Ok(relays.finish().map_err(|error| format!("cannot write the output: {error}"))?)
}

/// Waits for all ranks, and gives the first that failed.
fn supervise(processes: &mut Processes, mut running: u32, grace: Duration) -> Option<(u32, ExitStatus)> {
    let (mut failure, mut is_ending, mut deadline) = (None, false, None);
    while running > 0 {
        let must_end = match processes.next(deadline) {
            Some(Event::Exited { rank, status }) => {
                running -= 1;
                if !status.success() {
                    failure.get_or_insert((rank, status));
                    // After a signal they have been asked already, and may be writing a checkpoint.
                    if !is_ending {
                        processes.ask_to_end();
                    }
                }
                !status.success()
            }
            Some(Event::Interrupted) => true,
            None => {
                processes.kill();
                deadline = None;
                false
            }
        };
        if must_end && !std::mem::replace(&mut is_ending, true) {
            deadline = Some(Instant::now() + grace);
        }
    }
    failure
}
