//! `anyaccel run`, with shell scripts for ranks.

use std::io::{BufRead, BufReader, Lines, Read};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyaccel_harness::{Sim, eventually};

use crate::{Outcome, assert_says, command, outcome_of, run};

/// The script finds the command under test in `$0`.
pub fn script(sim: &Sim, options: &str, script: &str) -> Command {
    let mut command = command(sim, &format!("run {options} -- sh -c").replace("  ", " "));
    let program = command.get_program().to_owned();
    command.arg(script).arg(program);
    command
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

/// Starts two ranks that each print a line of process ids, and waits for those.
fn start(options: &str, text: &str) -> (Child, Lines<BufReader<ChildStdout>>, Vec<u32>) {
    let mut command = script(&Sim::cuda().devices(2), options, text);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let ids = process_ids(&lines.by_ref().take(2).map(|line| line.unwrap() + " ").collect::<String>());
    (child, lines, ids)
}

fn process_ids(text: &str) -> Vec<u32> {
    let ids: Vec<_> = text.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    assert!(!ids.is_empty(), "{text}");
    ids
}

fn is_running(id: &u32) -> bool {
    std::fs::read_to_string(format!("/proc/{id}/stat")).is_ok_and(|status| !status.contains(") Z "))
}

fn signal(child: &Child, signal: i32) {
    // SAFETY: it takes no pointer, and the child has not been waited for.
    assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
}

#[test]
fn each_device_gets_a_rank_with_torchruns_variables_and_a_label() {
    let text = r#"printf '%s' "$RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR"; echo $MASTER_PORT >&2"#;
    let Outcome { code, out, err } = outcome_of(script(&Sim::cuda().devices(3), "", text));
    assert_eq!(code, Some(0));
    assert_eq!(
        sorted(&out),
        (0..3).map(|rank| format!("[rank {rank}] {rank} {rank} 3 3 127.0.0.1")).collect::<Vec<_>>()
    );
    let ports = process_ids(&err);
    assert_eq!(ports, [ports[0]; 3]);
    assert_eq!(outcome_of(script(&Sim::none(), "-n 2 --no-labels", "echo a")).out, "a\na\n");
}

#[test]
fn ranks_stay_within_the_cards_that_the_command_was_given() {
    let four = || Sim::cuda().devices(4);
    let ray = [
        ("ACCELERATE_TORCH_DEVICE", "cuda:2"),
        ("CUDA_VISIBLE_DEVICES", "0,1,2,3"),
        ("RANK", "1"),
        ("WORLD_SIZE", "2"),
        ("LOCAL_WORLD_SIZE", "2"),
    ];
    for (sim, options, devices) in [
        (four(), "-n 2", [0, 1]),
        (four().env("ANYACCEL_ASSIGNED_IDS", "3,1"), "", [3, 1]),
        (ray.into_iter().fold(four(), |sim, (name, value)| sim.env(name, value)), "", [2, 3]),
        (Sim::cuda(), "-n 2", [0, 0]),
    ] {
        let outcome = outcome_of(script(&sim, options, r#""$0" list | grep Selected"#));
        assert_eq!(
            sorted(&outcome.out),
            [0, 1].map(|rank| format!("[rank {rank}] Selected: cuda:{}", devices[rank]))
        );
    }
    let crowded = run(&four(), "run -n 5 true");
    assert_eq!(crowded.code, Some(1));
    assert_says(&crowded.err, &["5 ranks cannot each have one of 4"]);
}

#[test]
fn output_arrives_whole_and_unchanged() {
    let text = r#"head -c 300000 /dev/zero | tr '\0' $RANK; printf '\n\377a\rb\r\n'"#;
    let output = script(&Sim::none(), "-n 4", text).output().unwrap().stdout;
    let lines: Vec<_> = output.split(|&byte| byte == b'\n').collect();
    for rank in 0..4 {
        let label = format!("[rank {rank}] ");
        assert!(lines.contains(&(label.clone() + &rank.to_string().repeat(300_000)).as_bytes()));
        assert!(lines.contains(&&[label.as_bytes(), b"\xffa\r", label.as_bytes(), b"b\r"].concat()[..]));
    }
}

#[test]
fn the_first_failure_ends_the_others_and_gives_the_status() {
    for (failure, code) in [("exit 7", 7), ("kill -KILL $$", 137)] {
        let text = format!("[ $RANK = 1 ] && {failure}; exec sleep 600");
        let outcome = outcome_of(script(&Sim::none(), "-n 3 --grace 600", &text));
        assert_eq!(outcome.code, Some(code));
        assert_says(&outcome.err, &["rank 1 failed"]);
    }
    assert_eq!(run(&Sim::none(), "run -- /absent").code, Some(127));
    assert_eq!(run(&Sim::none(), "run -- /").code, Some(126));
    assert_eq!([run(&Sim::none(), "run").code, run(&Sim::none(), "run -n 0 true").code], [Some(2); 2]);
}

#[test]
fn signals_are_passed_on_and_a_rank_may_finish_its_work() {
    let text =
        "trap 'echo saving' USR1; trap 'echo saved; exit 0' TERM; echo $$; while :; do sleep 1 & wait; done";
    let (mut child, mut lines, _) = start("--grace 600", text);
    for (number, word) in [(libc::SIGUSR1, "saving"), (libc::SIGTERM, "saved")] {
        signal(&child, number);
        assert_eq!(lines.by_ref().take(2).filter(|line| line.as_ref().unwrap().ends_with(word)).count(), 2);
    }
    assert_eq!(child.wait().unwrap().code(), Some(0));
}

#[test]
fn a_rank_that_ignores_the_signal_is_killed_after_the_grace() {
    let (mut child, _lines, ids) = start("--grace 0", "trap '' TERM; sleep 600 & echo $$ $!; wait");
    signal(&child, libc::SIGTERM);
    assert_eq!(child.wait().unwrap().code(), Some(137));
    assert!(!ids.iter().any(is_running));
}

#[test]
fn nothing_that_the_ranks_started_is_left() {
    let outcome = outcome_of(script(&Sim::none(), "-n 2", "sleep 600 & echo $!; setsid sleep 600 & echo $!"));
    assert_eq!(outcome.code, Some(0));
    assert!(!process_ids(&outcome.out).iter().any(is_running));

    let (mut child, _lines, ids) = start("", "sleep 600 & echo $$ $!; wait");
    child.kill().unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));
    eventually(|| !ids.iter().any(is_running));
}

#[test]
fn a_reader_that_leaves_ends_the_ranks_as_a_pipe_would() {
    let mut child = script(&Sim::none(), "-n 2", "exec yes")
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 100]).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(128 + libc::SIGPIPE));
}
