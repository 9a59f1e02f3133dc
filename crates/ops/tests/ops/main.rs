//! Each test runs on the device that `ANYACCEL_DEVICE` names, or else on the CPU and on each simulated GPU.

mod attention;
mod convert;
mod linear;
mod random;
mod safetensors;

use anyaccel::{Device, Requirements};

fn device(name: Option<&str>) -> Device {
    anyaccel::select_device(name, Requirements::NONE).unwrap()
}

fn cpu() -> Device {
    device(Some("cpu"))
}

fn on_each_device(test: impl Fn(Device)) {
    if std::env::var_os("ANYACCEL_DEVICE").is_some() {
        return test(device(None));
    }
    #[cfg(not(target_os = "linux"))]
    test(cpu());
    #[cfg(target_os = "linux")]
    {
        use anyaccel_harness::Sim;
        for (machine, name) in [(Sim::none(), "cpu"), (Sim::cuda(), "cuda"), (Sim::hip(), "hip")] {
            machine.run(|_| test(device(Some(name))));
        }
    }
}
