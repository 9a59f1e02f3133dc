//! What the vendors' libraries cannot do while a stream captures, ours or foreign code's.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};

use anyaccel::Graph;

use super::*;

/// Runs `body` while foreign code on this thread captures in global mode, as PyTorch does, and gives the status with
/// which that capture ends.
pub fn during_a_foreign_capture(sim: &Control, body: impl FnOnce()) -> c_int {
    let (stream, mut graph) = (stream(), 0);
    let [begin, end] = match device(0).manager().name() {
        "cuda" => ["cuStreamBeginCapture_v2", "cuStreamEndCapture"],
        _ => ["hipStreamBeginCapture", "hipStreamEndCapture"],
    };
    // SAFETY: those are the functions' types, and nothing else uses the stream.
    unsafe {
        let begin = *sim.library().get::<unsafe extern "C" fn(usize, c_int) -> c_int>(begin).unwrap();
        let end = *sim.library().get::<unsafe extern "C" fn(usize, *mut usize) -> c_int>(end).unwrap();
        assert_eq!(begin(stream.raw().0, 0), 0);
        body();
        end(stream.raw().0, &mut graph)
    }
}

#[test]
fn our_threads_and_calls_leave_a_foreign_capture_whole() {
    for machine in [Sim::cuda(), Sim::cuda().env("ANYACCEL_VIRTUAL_MEMORY", "0"), Sim::hip()] {
        machine.devices(2).delays(1).timeout(PATIENCE).run(|sim| {
            let work = |world: &Communicator| {
                let device = world.device();
                let stream = device.manager().create_stream(device, Priority::NORMAL).unwrap();
                let mut data = Buffer::from_slice(&vec![1f32; 1 << 20], &stream).unwrap();
                let called = std::sync::Arc::new(AtomicBool::new(false));
                let flag = called.clone();
                world.all_reduce(&mut data, Reduction::Sum).unwrap().wait().unwrap();
                stream.record().unwrap().on_complete(move |_| flag.store(true, Ordering::SeqCst));
                assert!(data.to_vec(&stream).unwrap().iter().all(|&sum| sum == 2.0));
                stream.synchronize().unwrap();
                assert!(stream.query().unwrap());
                eventually(|| called.load(Ordering::SeqCst));
                drop(data);
                device.empty_cache().unwrap();
            };
            assert_eq!(during_a_foreign_capture(sim, || on_two_ranks(work)), 0);
        });
    }
}

/// RCCL can be captured only on the capture's own stream, and NCCL only within one page.
#[test]
fn collectives_across_pages_are_captured() {
    const LEN: usize = 600_000;
    for machine in [Sim::cuda(), Sim::cuda().env("NCCL_GRAPH_REGISTER", "0"), Sim::hip()] {
        machine.devices(2).timeout(PATIENCE * 4).run(|sim| {
            on_two_ranks(|world| {
                let (device, rank) = (world.device(), world.device().index());
                let [mut sums, mut sent] = [(); 2].map(|()| Buffer::<u32>::zeroed(LEN, device).unwrap());
                let [mut gathered, mut shared] =
                    [(); 2].map(|()| Buffer::<u32>::zeroed(2 * LEN, device).unwrap());
                let step = || {
                    world.all_reduce(&mut sums, Reduction::Sum)?;
                    world.all_gather(&sums, &mut gathered)?;
                    world.broadcast(&mut sent, 1)?;
                    shared.fill(rank + 1, None)?;
                    world.all_gather_in_place(&mut shared).map(drop)
                };
                let mut graph = Graph::capture(device, step).unwrap();
                for round in 1..3 {
                    sums.fill(round + rank, None).and(sent.fill(10 * round + rank, None)).unwrap();
                    graph.replay(None).unwrap();
                    assert!(gathered.to_vec(None).unwrap() == vec![2 * round + 1; 2 * LEN]);
                    assert!(sent.to_vec(None).unwrap() == vec![10 * round + 1; LEN]);
                    assert!(shared.to_vec(None).unwrap() == [vec![1; LEN], vec![2; LEN]].concat());
                }
            });
            (0..2).for_each(|index| device(index).empty_cache().unwrap());
            // A communicator frees its own memory once its graphs are gone, and another thread may be destroying them.
            eventually(|| sim.live().allocations == 0);
        });
    }
}
