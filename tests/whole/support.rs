use std::sync::mpsc;
use std::time::Duration;

use anyaccel::{CpuManager, Device, DeviceManager, Priority, Settings, Stream};

pub const MIB: usize = 1 << 20;
pub const PATIENCE: Duration = Duration::from_secs(10);
/// How long something that must not happen is given to happen.
pub const GLIMPSE: Duration = Duration::from_millis(200);

pub fn in_time<R: Send + 'static>(work: impl FnOnce() -> R + Send + 'static) -> R {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(work()));
    receiver.recv_timeout(PATIENCE).expect("it hangs")
}

/// The devices of a CPU backend that no other test shares.
pub fn cpu(configure: impl FnOnce(&mut Settings)) -> Vec<Device> {
    let mut settings = Settings::default();
    configure(&mut settings);
    CpuManager::isolated(settings).unwrap().devices().unwrap()
}

pub fn assigned() -> Device {
    anyaccel::manager().unwrap().assigned_device().unwrap()
}

pub fn stream(device: Device) -> Stream {
    device.manager().create_stream(device, Priority::NORMAL).unwrap()
}

/// Holds a CPU stream until it is dropped.
pub struct Gate(mpsc::Sender<()>);

impl Gate {
    pub fn close(stream: &Stream) -> Self {
        let (sender, receiver) = mpsc::channel();
        let receiver = std::sync::Mutex::new(receiver);
        let body = move || _ = receiver.lock().unwrap().recv();
        let kernel =
            anyaccel::Kernel::new(&anyaccel::Program::source(""), "gate", body, stream.device()).unwrap();
        // SAFETY: the kernel takes no arguments.
        unsafe { kernel.launch(anyaccel::Grid::linear(1), (), stream) }.unwrap();
        Self(sender)
    }

    /// For one that was captured: lets one replay through.
    #[allow(dead_code, reason = "only the tests of memory use it")]
    pub fn let_one_pass(&self) {
        self.0.send(()).unwrap();
    }
}

/// Runs `child` in a forked process. That leaves by `exit`, or by `_exit` to skip the exit handlers.
#[cfg(target_os = "linux")]
pub fn fork(child: impl FnOnce(), leave: unsafe extern "C" fn(libc::c_int) -> !) -> libc::pid_t {
    // SAFETY: the child only runs the closure, and never returns.
    unsafe {
        let pid = libc::fork();
        assert!(pid >= 0);
        if pid == 0 {
            libc::alarm(60);
            leave(std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).is_err().into());
        }
        pid
    }
}

/// Fails if the forked child panics or hangs.
#[cfg(target_os = "linux")]
pub fn join(child: libc::pid_t) {
    let mut status = -1;
    // SAFETY: `status` is writable.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
}
