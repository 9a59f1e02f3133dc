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
pub struct Gate(#[allow(dead_code)] mpsc::Sender<()>);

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
}
