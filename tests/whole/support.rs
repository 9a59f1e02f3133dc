use anyaccel::{CpuManager, Device, DeviceManager, Priority, Settings, Stream};

pub const MIB: usize = 1 << 20;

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
pub struct Gate(#[allow(dead_code)] std::sync::mpsc::Sender<()>);

impl Gate {
    pub fn close(stream: &Stream) -> Self {
        let (sender, receiver) = std::sync::mpsc::channel();
        let receiver = std::sync::Mutex::new(receiver);
        let body = move || _ = receiver.lock().unwrap().recv();
        let kernel =
            anyaccel::Kernel::new(&anyaccel::Program::source(""), "gate", body, stream.device()).unwrap();
        // SAFETY: the kernel takes no arguments.
        unsafe { kernel.launch(anyaccel::Grid::linear(1), (), stream) }.unwrap();
        Self(sender)
    }
}
