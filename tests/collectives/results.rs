//! What each operation delivers, and what it refuses.

use anyaccel::{Error, Number, Reduction};
use anyaccel::{bf16, f16};

use super::*;

const SHARE: usize = 5;

/// Small and different on each rank, so that every reduction is exact and unlike the others.
fn value(rank: usize, index: usize) -> f64 {
    [[1, 4, 2, 5], [3, 1, 6, 2], [2, 2, 1, 3]][index % 3][(rank + index / 3) % 4].into()
}

fn check_each_operation<T: Number + PartialEq + std::fmt::Debug>(world: &Communicator, make: fn(f64) -> T) {
    let (rank, size, device) = (world.rank().get() as usize, world.size() as usize, world.device());
    let input = |len| {
        Buffer::from_slice(&(0..len).map(|i| make(value(rank, i))).collect::<Vec<_>>(), device).unwrap()
    };
    let output = |len| Buffer::<T>::zeroed(len, device).unwrap();
    let check = |what: &str, buffer: Buffer<T>, expected: &dyn Fn(usize) -> f64| {
        let expected: Vec<_> = (0..buffer.len()).map(|i| make(expected(i))).collect();
        assert_eq!(buffer.to_vec(None).unwrap(), expected, "{what} of {} on rank {rank}", T::TYPE);
    };
    let root = size - 1;
    for reduction in [Reduction::Sum, Reduction::Product, Reduction::Min, Reduction::Max, Reduction::Average]
    {
        let reduced = |i| {
            let values = (0..size).map(|rank| value(rank, i));
            match reduction {
                Reduction::Sum => values.sum(),
                Reduction::Product => values.product(),
                Reduction::Min => values.fold(f64::MAX, f64::min),
                Reduction::Max => values.fold(0.0, f64::max),
                _ => values.sum::<f64>() / size as f64,
            }
        };
        let (mut everywhere, mut at_root, mut part) = (input(SHARE), input(SHARE), output(SHARE));
        world.all_reduce(&mut everywhere, reduction).unwrap();
        world.reduce(&mut at_root, reduction, root as u32).unwrap();
        world.reduce_scatter(&input(SHARE * size), &mut part, reduction).unwrap();
        check(&format!("all_reduce by {reduction}"), everywhere, &reduced);
        check("reduce", at_root, &|i| if rank == root { reduced(i) } else { value(rank, i) });
        check("reduce_scatter", part, &|i| reduced(rank * SHARE + i));
        let mut flat = input(SHARE * size);
        world
            .reduce_scatter_in_place(&mut flat, reduction)
            .and(world.all_gather_in_place(&mut flat))
            .unwrap();
        check("reduce_scatter and all_gather in place", flat, &reduced);
    }
    let (mut copy, mut gathered, mut traded) = (input(SHARE), output(SHARE * size), output(SHARE * size));
    let (own, mut passed, previous) = (input(SHARE), output(SHARE), (rank + size - 1) % size);
    world.broadcast(&mut copy, root as u32).unwrap();
    world.all_gather(&own, &mut gathered).unwrap();
    world.all_to_all(&input(SHARE * size), &mut traded).unwrap();
    world.all_reduce(&mut output(0), Reduction::Sum).unwrap();
    let ring = world.group(|group| {
        group.send(&own, ((rank + 1) % size) as u32)?;
        group.receive(&mut passed, previous as u32)
    });
    ring.and(world.barrier()).unwrap();
    check("broadcast", copy, &|i| value(root, i));
    check("all_gather", gathered, &|i| value(i / SHARE, i % SHARE));
    check("all_to_all", traded, &|i| value(i / SHARE, rank * SHARE + i % SHARE));
    check("a ring", passed, &|i| value(previous, i));
}

/// The operations that only move data, on a type that no engine need know.
fn check_moving<T: anyaccel::Pod + PartialEq + std::fmt::Debug>(world: &Communicator, make: fn(u8, u8) -> T) {
    let (rank, size, device) = (world.rank().get() as usize, world.size() as usize, world.device());
    let values = |rank: usize, range: std::ops::Range<usize>| range.map(move |i| make(rank as u8, i as u8));
    let own = |len| Buffer::from_slice(&Vec::from_iter(values(rank, 0..len)), device).unwrap();
    let check = |what: &str, buffer: Buffer<T>, expected: Vec<T>| {
        assert_eq!(buffer.to_vec(None).unwrap(), expected, "{what} on rank {rank}");
    };
    let (root, all) = (size - 1, if rank == size - 1 { SHARE * size } else { 0 });
    let (mut copy, mut gathered, mut dealt) = (own(SHARE), own(all), own(SHARE));
    world.broadcast(&mut copy, root as u32).unwrap();
    world.gather(&own(SHARE), &mut gathered, root as u32).unwrap();
    world.scatter(&own(all), &mut dealt, root as u32).unwrap();
    check("broadcast", copy, values(root, 0..SHARE).collect());
    check("gather", gathered, (0..size).flat_map(|from| values(from, 0..SHARE)).take(all).collect());
    check("scatter", dealt, values(root, rank * SHARE..(rank + 1) * SHARE).collect());

    let len = |from: usize, to: usize| (2 * from + to + 1) % 3;
    let (sent, received): (Vec<_>, Vec<_>) = (0..size).map(|peer| (len(rank, peer), len(peer, rank))).unzip();
    let mut traded = own(received.iter().sum());
    world.all_to_all_uneven(&own(sent.iter().sum()), &sent, &mut traded, &received).unwrap();
    let start = |from| (0..rank).map(|to| len(from, to)).sum::<usize>();
    let expected = (0..size).flat_map(|from| values(from, start(from)..start(from) + len(from, rank)));
    check("all_to_all_uneven", traded, expected.collect());
}

fn check_each_type(world: &Communicator) {
    macro_rules! plain {
        ($($number:ty),*) => { $(check_each_operation(world, |x| x as $number);)* };
    }
    plain!(i8, u8, i32, u32, i64, u64, f32);
    check_each_operation(world, f16::from_f64);
    check_each_operation(world, bf16::from_f64);
    check_each_operation(world, |x| x);
    check_moving(world, |rank, index| u16::from_le_bytes([rank, index]));
    check_moving(world, |rank, index| [rank, index, 7]);
    check_moving(world, |rank, index| f32::from(rank) + f32::from(index) / 64.0);
    if world.device().to_string().starts_with("cpu") {
        plain!(i16, u16);
    }
}

#[test]
fn every_operation_reduction_and_type_gives_its_result_on_every_engine() {
    for machine in machines(4) {
        machine.run(|_| drop(on_threads(&ranks(), check_each_type)));
    }
}

#[test]
fn ranks_that_share_an_id_give_the_same_results_also_when_checked() {
    for machine in [cpu(2), Sim::cuda().devices(2)] {
        machine.run(|_| {
            for checked in [false, true] {
                on_threads(&separate_ranks(&Communicator::options().checked(checked)), check_each_type);
            }
        });
    }
}

#[test]
fn the_cpu_moves_more_than_its_rings_hold_among_any_number_of_ranks() {
    for size in [2, 3] {
        cpu(size).run(|_| {
            on_threads(&separate_ranks(&Communicator::options()), |world| {
                let (rank, size, len) = (world.rank().get(), world.size(), 300_001);
                let counting = |len: u32, scale: u32| (0..len).map(|i| i * scale).collect::<Vec<_>>();
                let [mut sums, mut flat] = [len, len * size]
                    .map(|len| Buffer::from_slice(&counting(len, rank + 1), world.device()).unwrap());
                world.all_reduce(&mut sums, Reduction::Sum).unwrap();
                world.reduce_scatter_in_place(&mut flat, Reduction::Max).unwrap();
                world.all_gather_in_place(&mut flat).unwrap();
                assert!(sums.to_vec(None).unwrap() == counting(len, size * (size + 1) / 2));
                assert!(flat.to_vec(None).unwrap() == counting(len * size, size));
            });
        });
    }
}

#[test]
fn with_no_launcher_a_program_is_a_world_of_one_and_needs_no_engine() {
    Sim::cuda().without_library("NCCL").run(|_| {
        let world = Communicator::join(devices()[0]).unwrap();
        assert_eq!((world.rank().get(), world.size()), (0, 1));
        check_each_type(&world);
    });
}

#[test]
fn bad_arguments_are_refused_and_the_communicator_goes_on() {
    Sim::cuda().devices(2).run(|_| {
        let ranks = ranks();
        let (first, sum) = (&ranks[0], Reduction::Sum);
        let (mut three, mut four) = (filled(first, 1.0, 3), filled(first, 1.0, 4));
        assert_fails(first.all_gather(&three, &mut four), "expected 6 elements, found 4");
        assert_fails(first.reduce_scatter(&four, &mut three, sum), "expected 6 elements, found 4");
        assert_fails(first.all_to_all(&four, &mut three), "length mismatch");
        assert_fails(first.all_to_all(four.slice(1..).unwrap(), &mut three), "equally among 2 ranks");
        assert_fails(first.all_gather_in_place(&mut three), "pad them");
        assert_fails(first.gather(&three, &mut four, 0), "expected 6 elements, found 4");
        assert_fails(first.scatter(&four, &mut three, 2), "the ranks are 0 to 1");
        assert_fails(first.all_to_all_uneven(&four, &[4], &mut three, &[1, 2]), "needs 2 lengths");
        assert_fails(
            first.all_to_all_uneven(&four, &[5, usize::MAX], &mut three, &[1, 2]),
            "length mismatch",
        );
        assert_fails(first.all_to_all_uneven(&four, &[2, 2], &mut three, &[1, 2]), "sends to itself");
        assert_fails(first.broadcast(&mut four, 2), "the ranks are 0 to 1");
        assert_fails(first.send(&four, 0), "in the same group");
        assert_fails(ranks[1].all_reduce(&mut four, sum), "belongs to cuda:0");
        assert_fails(first.group(|group| group.send(&four, 1).and(group.send(&three, 7))), "rank 7");
        let short = first.all_reduce(&mut Buffer::<i16>::new(1, first.device()).unwrap(), sum);
        assert!(matches!(short, Err(Error::Unsupported { .. })));
        let captured =
            anyaccel::Graph::capture(first.device(), || first.all_reduce(&mut four, sum).map(drop));
        assert!(matches!(captured, Err(Error::NotCapturable { .. })));
        assert_holds(&first.transfer(&four, &ranks[1]).unwrap(), 1.0);
    });
}

#[test]
fn a_communicator_that_cannot_be_formed_says_why() {
    Sim::cuda().devices(2).without_library("NCCL").run(|_| {
        let all = devices();
        assert_fails(Communicator::for_devices(&all), "ANYACCEL_NCCL_LIBRARY");
        assert_fails(
            Communicator::for_devices(&[all[0], all[1], all[0]]),
            "ranks 0 and 2 are on the same device",
        );
        assert_fails(Communicator::for_devices(&[]), "at least one device");
    });
    Sim::hip().run(|_| {
        let id = CommunicatorId::from_bytes([1, 2, 3]);
        assert_fails(Communicator::with_id(devices()[0], &id, 0, 2), "not made by this backend");
        assert_fails(Communicator::with_id(devices()[0], &id, 2, 2), "rank 2 of 2");
    });
    cpu(1).run(|_| {
        let id = CommunicatorId::from_bytes(
            [CommunicatorId::new(devices()[0]).unwrap().as_bytes(), b"?"].concat(),
        );
        assert_fails(Communicator::with_id(devices()[0], &id, 1, 2), "across machines CPU ranks need MPI");
    });
    let by_mpi = cpu(1).env("RANK", "0").env("WORLD_SIZE", "2").env("ANYACCEL_CPU_MPI", "1");
    let without = by_mpi.env("ANYACCEL_MPI_LIBRARY", "/absent.so");
    without.run(|_| assert_fails(Communicator::join(devices()[0]), "set ANYACCEL_MPI_LIBRARY"));
}
