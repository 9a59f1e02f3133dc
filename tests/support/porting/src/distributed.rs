//! The table for `torch.distributed`, on two ranks.

use anyaccel::{Buffer, Communicator, DeviceManager, Mesh, Reduction, Result};
use serde_json::json;

pub fn rows() -> Result<()> {
    let device = anyaccel::manager()?.assigned_device()?;
    let world = Communicator::join(device)?;
    let rank = world.rank().get();
    let row = |name: &str, observe: &dyn Fn() -> Result<serde_json::Value>| {
        if rank == 1 { crate::row(name, observe) } else { drop(observe()) }
    };
    row("torchrun --nproc-per-node 2", &|| {
        Ok(json!(
            ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|name| std::env::var(name).ok())
        ))
    });
    row("init_process_group()", &|| Ok(json!([rank, world.size()])));
    row("all_reduce(t, async_op=True)", &|| {
        let mut data = Buffer::from_slice(&[rank + 1], device)?;
        world.all_reduce(&mut data, Reduction::Sum)?;
        Ok(json!(data.to_vec(None)?))
    });
    row("new_group", &|| {
        let alone = world.split(rank, 0)?;
        Ok(json!([alone.rank().get(), alone.size()]))
    });
    row("init_device_mesh", &|| {
        let mesh = Mesh::new(&world, &[("dp", 1), ("tp", 2)])?;
        Ok(json!([mesh.axis("dp")?.size(), mesh.axis("tp")?.rank().get()]))
    });
    row("flat.split(sizes)", &|| {
        let mut flat = Buffer::join(Buffer::<u32>::zeroed(3, device)?.split(&[1, 2])?)?;
        flat.part_mut(1)?.fill(1, None)?;
        world.all_reduce(&mut flat, Reduction::Sum)?;
        Ok(json!([flat.part(0)?.to_vec(None)?, flat.part(1)?.to_vec(None)?]))
    });
    row("all_to_all_single", &|| {
        let (input, own) =
            (Buffer::from_slice(&[0, 1, 2].map(|n| 10 * rank + n), device)?, rank as usize + 1);
        let (mut even, mut uneven) = (Buffer::new(2, device)?, Buffer::new(2 * own, device)?);
        world.all_to_all(input.slice(..2)?, &mut even)?;
        world.all_to_all_uneven(&input, &[1, 2], &mut uneven, &[own, own])?;
        Ok(json!([even.to_vec(None)?, uneven.to_vec(None)?]))
    });
    row("batch_isend_irecv", &|| {
        let (own, mut other) = (Buffer::from_slice(&[rank + 5], device)?, Buffer::<u32>::new(1, device)?);
        world.group(|group| {
            group.send(&own, 1 - rank)?;
            group.receive(&mut other, 1 - rank)
        })?;
        Ok(json!(other.to_vec(None)?))
    });
    row("DistributedSampler", &|| Ok(json!(world.shard(8)?.len())));
    row("TORCH_FR_BUFFER_SIZE", &|| Ok(json!(world.flight_record().contains("all_reduce"))));
    row("TORCH_DISTRIBUTED_DEBUG=DETAIL", &|| {
        let mut differing = Buffer::<f32>::zeroed(rank as usize + 1, device)?;
        let outcome = world.all_reduce(&mut differing, Reduction::Sum).and_then(|_| differing.to_vec(None));
        Ok(json!(outcome.is_err()))
    });
    Ok(())
}
