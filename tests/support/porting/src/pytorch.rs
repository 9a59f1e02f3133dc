//! The table for PyTorch.

use std::time::{Duration, Instant};

use anyaccel::{
    Buffer, Device, DeviceManager, Error, Graph, GraphPool, Manager, MatMul, PinnedBuffer, Prefetcher,
    Priority, Requirements, Result, Settings, Stream, Wait, bf16,
};
use serde_json::json;

use crate::row;

const MIB: usize = 1 << 20;

pub fn rows() -> Result<()> {
    let manager = anyaccel::manager()?;
    let device = manager.assigned_device()?;
    devices(manager, device);
    // First, while no other row has left memory behind.
    memory(device);
    streams(manager, device)?;
    copies(manager, device);
    graphs(device);
    products(device)?;
    row("record_function", || {
        let stream = manager.current_stream(device)?;
        let range = stream.range("forward")?;
        Buffer::<f32>::zeroed(4, &stream)?.to_vec(None)?;
        drop(range);
        let path = Settings::current()?.trace.as_ref().ok_or_else(|| Error::invalid("set ANYACCEL_TRACE"))?;
        let is_traced = || std::fs::read_to_string(path).is_ok_and(|trace| trace.contains("\"forward\""));
        let start = Instant::now();
        while !is_traced() && start.elapsed() < Duration::from_secs(10) {
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(json!(is_traced()))
    });
    Ok(())
}

fn devices(manager: Manager, device: Device) {
    row("torch.cuda.is_available()", || Ok(json!(!anyaccel::accelerators()?.is_empty())));
    row("torch.cuda.device_count()", || Ok(json!(anyaccel::accelerators()?.len())));
    row("torch.device(\"cuda:0\")", || {
        Ok(json!(anyaccel::select_device(Some("cuda:0"), Requirements::NONE)?.to_string()))
    });
    row("torch.cuda.set_device(local_rank)", || {
        manager.set_device(manager.assigned_device()?)?;
        Ok(json!(manager.current_device()?.index()))
    });
    row("get_device_properties()", || {
        let info = device.info()?;
        Ok(json!([info.name, info.architecture, info.total_memory, device.memory_info()?.total]))
    });
    row("temperature()", || {
        let state = device.state()?;
        Ok(json!([state.temperature, state.power]))
    });
    row("torch.cuda.device(d)", || {
        let _context = manager.device_context(device)?;
        Ok(json!(manager.current_device()?.index()))
    });
}

fn memory(device: Device) {
    row("memory_allocated()", || {
        let _kept = Buffer::<u8>::new(1000, device)?;
        drop(Buffer::<u8>::new(4096, device)?);
        let before = device.memory_stats()?;
        device.reset_peak_memory()?;
        Ok(json!([before.live_bytes, before.peak_live_bytes, device.memory_stats()?.peak_live_bytes]))
    });
    row("empty_cache()", || {
        drop(Buffer::<u8>::new(64 * MIB, device)?);
        let was_cached = device.memory_stats()?.reserved_bytes >= 64 << 20;
        device.empty_cache()?;
        Ok(json!([was_cached, device.memory_stats()?.reserved_bytes]))
    });
    row("memory_snapshot()", || {
        let _kept = Buffer::<u8>::new(MIB, device)?;
        Ok(json!(device.memory_holders()?.iter().map(|holder| holder.bytes).collect::<Vec<_>>()))
    });
    row("expandable_segments:True", || {
        drop([Buffer::<u8>::new(100 * MIB, device)?, Buffer::new(100 * MIB, device)?]);
        let held = device.memory_stats()?.reserved_bytes;
        let _both = Buffer::<u8>::new(200 * MIB, device)?;
        Ok(json!(device.memory_stats()?.reserved_bytes - held))
    });
    row("set_per_process_memory_fraction", || {
        let is_refused = |mib| matches!(Buffer::<u8>::new(mib * MIB, device), Err(Error::OutOfMemory { .. }));
        Ok(json!([is_refused(900), is_refused(1100)]))
    });
}

fn streams(manager: Manager, device: Device) -> Result<()> {
    let side = manager.create_stream(device, Priority::NORMAL)?;
    let default = manager.default_stream(device)?;
    row("torch.cuda.Stream(priority=p)", || {
        let first = manager.pooled_stream(device, (-1).into())?;
        let mut pool_size = 1;
        while manager.pooled_stream(device, (-1).into())? != first {
            pool_size += 1;
        }
        Ok(json!([first.priority().level(), pool_size]))
    });
    row("torch.cuda.stream(s)", || {
        let context = manager.stream_context(&side)?;
        let within = manager.current_stream(device)?;
        drop(context);
        Ok(json!([within == side, manager.current_stream(device)? == default]))
    });
    row("current_stream()", || {
        let at_first = manager.current_stream(device)?;
        manager.set_current_stream(&side)?;
        let afterwards = manager.current_stream(device)?;
        manager.set_current_stream(&default)?;
        Ok(json!([at_first == default, afterwards == side]))
    });
    row("ExternalStream(s.cuda_stream)", || {
        // SAFETY: `side` is of this device, and outlives the result.
        Ok(json!(unsafe { Stream::adopt(device, side.raw()) }?.raw() == side.raw()))
    });
    row("c10::cuda::CUDAMultiStreamGuard", || {
        let context = manager.streams_context(std::slice::from_ref(&side))?;
        let within = manager.current_stream(device)?;
        drop(context);
        Ok(json!([within == side, manager.current_stream(device)? == default]))
    });
    row("CUDAStream::pack3", || Ok(json!(Stream::from_bits(side.to_bits())? == side)));
    row("s.wait_stream(t)", || {
        let mut written = Buffer::<f32>::zeroed(16 * MIB, &side)?;
        written.fill(7.0, &side)?;
        let read = written.slice(16 * MIB - 1..)?.clone_to(&default)?;
        drop(written);
        Ok(json!(read.to_vec(None)?))
    });
    row("e.query()", || {
        let start = side.record_timed()?;
        let _work = Buffer::<f32>::zeroed(16 * MIB, &side)?;
        let end = side.record_timed()?;
        end.wait()?;
        Ok(json!([end.is_complete()?, end.elapsed_since(&start)? > Duration::ZERO]))
    });
    row("torch.cuda.synchronize()", || {
        let _work = Buffer::<f32>::zeroed(16 * MIB, &side)?;
        manager.synchronize(device)?;
        Ok(json!(side.query()?))
    });
    Ok(())
}

fn copies(manager: Manager, device: Device) {
    let batches = || (0..3).map(|n| vec![n; 2]);
    row("torch.empty", || {
        let (empty, zeros) = (Buffer::<i32>::new(3, device)?, Buffer::<i32>::zeroed(2, device)?);
        Ok(json!([empty.len(), zeros.to_vec(None)?, Buffer::from_slice(&[1, 2], device)?.to_vec(None)?]))
    });
    row("t.pin_memory()", || {
        let mut buffer = Buffer::new(2, device)?;
        buffer.upload_pinned(&PinnedBuffer::from_slice(&[1, 2], device)?, None)?;
        Ok(json!(buffer.to_vec(None)?))
    });
    row("DataLoader(pin_memory=True)", || {
        let mut seen = Vec::new();
        for batch in Prefetcher::new(batches(), 2, device)? {
            seen.push(batch?.to_vec(None)?);
        }
        Ok(json!(seen))
    });
    row("static_input.copy_(next(batches))", || {
        let (mut prefetcher, mut input) = (Prefetcher::new(batches(), 2, device)?, Buffer::new(2, device)?);
        prefetcher.next_into(&mut input, None)?;
        prefetcher.next_into(&mut input, None)?;
        Ok(json!(input.to_vec(None)?))
    });
    row("t.__dlpack__()", || {
        let (buffer, stream) = (Buffer::from_slice(&[1, 2], device)?, manager.default_stream(device)?);
        let address = buffer.raw();
        // SAFETY: the export has made this stream wait, and nothing else has the memory.
        let back = unsafe { Buffer::<i32>::from_dlpack(buffer.into_dlpack(&[2], &stream)?, &stream) }?;
        Ok(json!([back.raw() == address, back.to_vec(None)?, device.to_dlpack()?]))
    });
}

fn graphs(device: Device) {
    row("torch.cuda.graph(g)", || {
        let mut input = Buffer::from_slice(&[1], device)?;
        let mut output = Buffer::<i32>::zeroed(1, device)?;
        let mut graph = Graph::capture(device, || output.copy_from(&input, None))?;
        let after_the_capture = output.to_vec(None)?;
        input.fill(2, None)?;
        graph.replay(None)?;
        Ok(json!([after_the_capture, output.to_vec(None)?]))
    });
    row("torch.cuda.graph(g, pool=handle)", || {
        let mut pool = GraphPool::new(device)?;
        let mut addresses = Vec::new();
        let mut step = || {
            addresses.push(Buffer::<u8>::zeroed(64 * MIB, device)?.raw());
            Ok(())
        };
        let _graphs = [pool.capture(&mut step)?, pool.capture(&mut step)?];
        Ok(json!(addresses[0] == addresses[1]))
    });
}

fn products(device: Device) -> Result<()> {
    let counting = |len: u8| Buffer::from_slice(&(0..len).map(f32::from).collect::<Vec<_>>(), device);
    row("a @ b", || {
        let (a, b, bias, mut c) = (counting(6)?, counting(12)?, counting(4)?, counting(8)?);
        let product = MatMul::new(2, 4, 3);
        product.run(&a, &b, &mut c, None)?;
        let plain = c.to_vec(None)?;
        product.transpose_b().run(&a, &b, &mut c, None)?;
        let transposed = c.to_vec(None)?;
        product.run_with_bias(&a, &b, &bias, &mut c, None)?;
        Ok(json!([plain, transposed, c.to_vec(None)?]))
    });
    row("torch.baddbmm", || {
        let (a, b, mut c) = (counting(12)?, counting(24)?, counting(16)?);
        MatMul::new(2, 4, 3).batches(2, [6, 12, 8]).alpha(2.0).beta(3.0).run(&a, &b, &mut c, None)?;
        Ok(json!(c.to_vec(None)?))
    });
    row("torch.mm(a, b, out_dtype=torch.float32)", || {
        // bf16 cannot hold the sum.
        let ones = Buffer::from_slice(&[bf16::ONE; 257], device)?;
        let mut sum = Buffer::<f32>::new(1, device)?;
        MatMul::new(1, 1, 257).run(&ones, &ones, &mut sum, None)?;
        Ok(json!(sum.to_vec(None)?))
    });
    let ones = Buffer::from_slice(&vec![1f32; 256 * 256], device)?;
    let a_little_more = Buffer::from_slice(&vec![1f32 + 1.0 / 4096.0; 256 * 256], device)?;
    row("allow_tf32", || {
        let (mut c, mut sums) = (Buffer::<f32>::new(256 * 256, device)?, Vec::new());
        for tf32 in [false, true] {
            MatMul::new(256, 256, 256).tf32(tf32).run(&a_little_more, &ones, &mut c, None)?;
            sums.push(c.to_vec(None)?[0]);
        }
        Ok(json!(sums))
    });
    Ok(())
}
