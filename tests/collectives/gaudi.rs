//! HCCL. A process has one Gaudi with one queue, so the second rank calls the simulated library directly.

use std::time::Duration;

use anyaccel::{Error, Number, Reduction, Wait};
use anyaccel::{bf16, f16};
use anyaccel_harness::Control;

use super::*;

#[repr(C)]
struct Id([u8; 1024], usize);

macro_rules! foreign {
    ($sim:expr, $name:ident($($value:expr => $kind:ty),*)) => {
        // SAFETY: the types are those of the library's function, and the arguments are live.
        assert_eq!(0, unsafe {
            $sim.library().get::<unsafe extern "C" fn($($kind),*) -> i32>(stringify!($name)).unwrap()($($value),*)
        })
    };
}

/// Our rank 0, and the foreign rank's communicator and stream.
fn pair(sim: &Control, options: &CommunicatorOptions) -> (Communicator, usize, usize) {
    let (device, mut peer, mut stream) = (devices()[0], 0, 0);
    let id = CommunicatorId::new(device).unwrap();
    foreign!(sim, synStreamCreateGeneric(&mut stream => &mut usize, 0 => u32, 0 => u32));
    let world = std::thread::scope(|scope| {
        let ours = scope.spawn(|| options.with_id(device, &id, 0, 2).unwrap());
        let id = Id(id.as_bytes().try_into().unwrap(), 1024);
        foreign!(sim, hcclCommInitRank(&mut peer => &mut usize, 2 => i32, id => Id, 1 => i32));
        ours.join().unwrap()
    });
    (world, peer, stream)
}

#[test]
fn hccls_own_constants_are_used() {
    fn check<T: Number + PartialEq + std::fmt::Debug>(sim: &Control, kind: i32, make: fn(u8) -> T) {
        let (world, peer, stream) = pair(sim, &Communicator::options());
        let buffer = |values: [u8; 2]| Buffer::from_slice(&values.map(make), world.device()).unwrap();
        let with_peer = |ours: &(dyn Fn(&mut Buffer<T>) -> Result<anyaccel::Event> + Sync),
                         theirs: &dyn Fn(u64, u64)| {
            let (mut data, input, output) = (buffer([1, 9]), buffer([5, 3]), buffer([0, 0]));
            world.stream().synchronize().unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| ours(&mut data).unwrap().wait().unwrap());
                theirs(input.raw(), output.raw());
                foreign!(sim, synStreamSynchronize(stream => usize));
            });
            data.to_vec(None).unwrap()
        };
        for (reduction, code, expected) in
            [(Reduction::Sum, 0, [6, 12]), (Reduction::Min, 2, [1, 3]), (Reduction::Max, 3, [5, 9])]
        {
            let reduced = with_peer(&|data| world.all_reduce(data, reduction), &|from, to| {
                foreign!(sim, hcclAllReduce(from => u64, to => u64, 2 => usize, kind => i32, code => i32, peer => usize, stream => usize));
            });
            assert_eq!(reduced, expected.map(make));
        }
        let traded = with_peer(&|data| world.all_to_all(&buffer([2, 4]), data), &|from, to| {
            foreign!(sim, hcclAlltoAll(from => u64, to => u64, 2 => usize, kind => i32, peer => usize, stream => usize));
        });
        assert_eq!(traded, [2, 5].map(make));
        let received = with_peer(&|data| world.receive(data, 1), &|from, _| {
            foreign!(sim, hcclSend(from => u64, 2 => usize, kind => i32, 0 => i32, peer => usize, stream => usize));
        });
        assert_eq!(received, [5, 3].map(make));
    }
    Sim::gaudi().run(|sim| {
        check(sim, 2, i32::from);
        check(sim, 3, u32::from);
        check(sim, 6, f16::from);
        check(sim, 7, f32::from);
        check(sim, 9, bf16::from);
    });
}

#[test]
fn what_hccl_lacks_is_unsupported() {
    Sim::gaudi().run(|sim| {
        let (world, ..) = pair(sim, &Communicator::options());
        let wide = world.all_reduce(&mut Buffer::<f64>::new(1, world.device()).unwrap(), Reduction::Sum);
        let lacking = [Reduction::Product, Reduction::Average]
            .map(|how| world.all_reduce(&mut filled(&world, 1.0, 1), how));
        assert!(
            lacking
                .into_iter()
                .chain([wide])
                .all(|outcome| matches!(outcome, Err(Error::Unsupported { .. })))
        );
    });
}

#[test]
fn a_deadline_holds_while_hccl_blocks_and_its_memory_is_never_reused() {
    Sim::gaudi().run(|sim| {
        let (world, ..) = pair(sim, &Communicator::options().timeout(Duration::from_millis(500)));
        let mut data = filled(&world, 1.0, 8);
        assert!(matches!(world.all_reduce(&mut data, Reduction::Sum), Err(Error::Timeout { .. })));
        assert_fails(data.fill(0.0, None), "did not finish");
        let address = data.raw();
        drop(data);
        assert_ne!(filled(&world, 1.0, 8).raw(), address);
    });
}
