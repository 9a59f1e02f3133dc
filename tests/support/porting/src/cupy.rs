//! The table for CuPy.

use std::time::Duration;

use anyaccel::{Buffer, DeviceManager, Grid, Kernel, Layout, Priority, Program, Result, Wait};
use serde_json::json;

use crate::row;

const SOURCE: &str = include_str!("kernels.cu");

pub fn rows() -> Result<()> {
    let manager = anyaccel::manager()?;
    let device = manager.assigned_device()?;
    let side = manager.create_stream(device, Priority::NORMAL)?;
    let program = Program::source(SOURCE).define("STEP", 3).instantiate("step<int>");
    let run = |name| {
        let (kernel, mut data) =
            (Kernel::from_source(&program, name, device)?, Buffer::<i32>::zeroed(2, device)?);
        // SAFETY: each of the two threads writes its own element.
        unsafe { kernel.launch(Grid::new([1], [2]), (&mut data,), None) }?;
        Ok(json!(data.to_vec(None)?))
    };

    row("with cupy.cuda.Device(0)", || {
        let within = side.scope(|| manager.current_stream(device))?;
        Ok(json!([device.scope(|| manager.current_device())?.index(), within == side]))
    });
    row("Stream(non_blocking=True)", || {
        Ok(json!(
            [&side, &manager.default_stream(device)?].map(|stream| stream.raw().as_ptr::<()>().is_null())
        ))
    });
    row("stream.launch_host_func", || {
        let (sender, receiver) = std::sync::mpsc::channel();
        side.record()?.on_complete(move |outcome| _ = sender.send(outcome.is_ok()));
        Ok(json!(receiver.recv_timeout(Duration::from_secs(10)).ok()))
    });
    row("cupy.asarray(x)", || {
        let (mut data, mut host) = (Buffer::from_slice(&[1, 2], device)?, [0; 2]);
        let copy = data.clone_to(device)?;
        data.upload(&[3, 4], None)?;
        data.download(&mut host, None)?;
        Ok(json!([host, copy.to_vec(None)?]))
    });
    row("a[1:3, ::2] = b", || {
        let (mut a, b) = (Buffer::zeroed(12, device)?, Buffer::from_slice(&[1, 2, 3, 4], device)?);
        let within_a = Layout::new(&[3, 4])?.slice(0, 1..3, 1)?.slice(1, .., 2)?;
        a.copy_strided(&within_a, &b, &Layout::new(&[2, 2])?, None)?;
        Ok(json!(a.to_vec(None)?))
    });
    row("a.view(dtype)", || Ok(json!(Buffer::from_slice(&[1f32], device)?.cast::<u16>()?.to_vec(None)?)));
    row("RawKernel(code, name)", || run("count"));
    row("RawModule(options=…, name_expressions=…)", || run("step<int>"));
    row("Device().attributes", || {
        let (properties, kernel) = (device.properties()?, Kernel::from_source(&program, "count", device)?);
        Ok(json!([properties.processors, properties.warp_size, kernel.limits().threads_per_block]))
    });
    Ok(())
}
