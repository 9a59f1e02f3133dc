//! A manager's own methods are the ones that run, however it is held.

use std::sync::{Arc, LazyLock};

use anyaccel::{
    Availability, Backend, CpuManager, Device, DeviceManager, Error, Priority, Requirements, Result,
    Settings, Stream,
};

fn three_devices() -> Backend {
    let mut settings = Settings::default();
    settings.cpu_devices = 3;
    CpuManager::isolated(settings).unwrap().backend()
}

/// Takes the last device, keeps off the first, and makes only urgent streams.
struct Last(Backend);

impl DeviceManager for Last {
    fn backend(&self) -> Backend {
        self.0
    }

    fn name(&self) -> &'static str {
        "last"
    }

    fn device(&self, index: u32) -> Result<Device> {
        self.0.device(index.max(1))
    }

    fn assigned_device(&self) -> Result<Device> {
        self.device(2)
    }

    fn set_device(&self, device: Device) -> Result<()> {
        if device.index() == 0 { Err(Error::host("kept off")) } else { self.0.set_device(device) }
    }

    fn create_stream(&self, device: Device, _: Priority) -> Result<Stream> {
        self.0.create_stream(device, Priority::HIGH)
    }
}

static LAST: LazyLock<Last> = LazyLock::new(|| Last(three_devices()));
anyaccel::register_backend!(*LAST, order = 2000);

/// It would be the first choice, and its driver says that it is available.
struct Withdrawn;

impl DeviceManager for Withdrawn {
    fn backend(&self) -> Backend {
        static BACKEND: LazyLock<Backend> = LazyLock::new(three_devices);
        *BACKEND
    }

    fn name(&self) -> &'static str {
        "withdrawn"
    }

    fn availability(&self) -> Availability {
        Availability::Absent("it was withdrawn".into())
    }
}

anyaccel::register_backend!(Withdrawn, order = 0);

#[track_caller]
fn assert_is_last(manager: impl DeviceManager) {
    let device = manager.assigned_device().unwrap();
    assert_eq!((manager.name(), device.index()), ("last", 2));
    assert_eq!(manager.current_device().unwrap(), device, "a default method builds on the manager's own");
    assert_eq!(manager.create_stream(device, Priority::NORMAL).unwrap().priority().level(), -1);
    assert!(manager.set_device(manager.backend().device(0).unwrap()).is_err());
}

#[test]
fn own_methods_run_through_every_pointer() {
    let backend = three_devices();
    assert_is_last(Last(backend));
    assert_is_last(&Last(backend) as &dyn DeviceManager);
    assert_is_last(Box::new(Last(backend)) as Box<dyn DeviceManager>);
    assert_is_last(Arc::new(Box::new(&Last(backend))));
    assert_eq!(format!("{:?}", &Last(backend) as &dyn DeviceManager), "last");
}

#[test]
fn own_methods_of_a_registered_manager_run() {
    let manager = anyaccel::manager_for("last").unwrap();
    assert_is_last(manager);
    assert_eq!(manager.to_string(), "last");
    assert_eq!(anyaccel::select_device(Some("last"), Requirements::NONE).unwrap().index(), 2);

    assert!(manager.set_device(manager.backend().device(0).unwrap()).is_err());
    for (name, index) in [("0", 1), ("last", 2), ("last:0", 1)] {
        manager.set_device(Some(name.to_owned())).unwrap();
        assert_eq!(manager.current_device().unwrap().index(), index, "{name}");
    }
}

#[test]
fn selection_asks_the_registered_manager_whether_it_is_available() {
    assert_ne!(anyaccel::manager().unwrap().backend(), Withdrawn.backend());
    let message = anyaccel::select_device(Some("withdrawn"), Requirements::NONE).unwrap_err().to_string();
    assert!(message.contains("it was withdrawn"), "{message}");
}
