//! Another thread's work on a `&` buffer, in the middle of a launch that may write it.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Duration;

use anyaccel::{Buffer, DeviceManager, Grid, Kernel, Priority, Program, Stream};
use anyaccel_attributes::compiler_test;
use anyaccel_harness::eventually;

use crate::cpu;

const CHANCE: Duration = Duration::from_millis(100);

fn streams() -> [Stream; 3] {
    let device = cpu(|settings| settings.kernel_cache = false);
    [(); 3].map(|()| device.manager().create_stream(device, Priority::NORMAL).unwrap())
}

/// Holds up a stream until the result is dropped.
fn hold(stream: &Stream) -> mpsc::Sender<()> {
    let (gate, opened) = mpsc::channel();
    let opened = Mutex::new(opened);
    let wait = move || _ = opened.lock().unwrap().recv();
    let kernel = Kernel::new(&Program::source(""), "hold", wait, stream.device()).unwrap();
    // SAFETY: it has no arguments.
    unsafe { kernel.launch(Grid::linear(1), (), stream) }.unwrap();
    gate
}

/// Calls `other` while another thread is within the driver's call that launches a write to `word`. The CPU runs a
/// program's constructors in its first launch, and this one waits.
fn during_a_launch(word: &Buffer<u32>, stream: &Stream, other: impl FnOnce()) {
    let stage = &AtomicU32::new(0);
    let program = Program::source(
        "__attribute__((constructor)) static void linger() { volatile unsigned* stage = STAGE; for (*stage = 1; *stage == 1;) {} }
        __global__ void set(unsigned* word) { *word = 1; }",
    );
    let program = program.define("STAGE", format!("(unsigned*){:p}", stage.as_ptr()));
    let kernel = Kernel::from_source(&program, "set", stream.device()).unwrap();
    thread::scope(|scope| {
        let await_the_launch = move || eventually(|| stage.load(SeqCst) != 0);
        // First, since no thread can start while a constructor runs.
        let (started, has_started) = mpsc::channel();
        scope.spawn(move || {
            started.send(()).unwrap();
            await_the_launch();
            thread::sleep(CHANCE);
            stage.store(2, SeqCst);
        });
        has_started.recv().unwrap();
        scope.spawn(|| {
            // SAFETY: it writes one word, which the tests do not look at until it has run.
            let launched = unsafe { kernel.launch(Grid::new([1], [1]), (word,), stream) };
            stage.store(2, SeqCst);
            launched.unwrap();
        });
        await_the_launch();
        other();
    });
}

#[compiler_test]
fn a_reader_on_another_stream_waits_for_the_launch() {
    let [a, b, _] = streams();
    let (word, mut copy) = (Buffer::zeroed(1, &a).unwrap(), Buffer::zeroed(1, &b).unwrap());
    during_a_launch(&word, &a, || copy.copy_from(&word, &b).unwrap());
    assert_eq!(copy.to_vec(None).unwrap(), [1]);
}

#[compiler_test]
fn a_reader_that_needed_no_claim_is_not_forgotten() {
    let [a, b, c] = streams();
    let (mut word, mut copy) = (Buffer::zeroed(1, &a).unwrap(), Buffer::zeroed(1, &a).unwrap());
    a.synchronize().unwrap();
    let gate = hold(&a);
    during_a_launch(&word, &b, || copy.copy_from(&word, &a).unwrap());
    word.fill(2, &c).unwrap();
    thread::sleep(CHANCE);
    assert!(!c.query().unwrap());
    drop(gate);
    assert!(copy.to_vec(None).unwrap()[0] < 2);
}
