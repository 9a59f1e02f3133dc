//! One flat buffer, joined from parts that are ordered on their own.

use anyaccel::{Graph, Priority, Reduction, Wait};

use super::*;

fn flat(device: Device, value: f32, lens: &[usize]) -> Buffer<f32> {
    let whole = Buffer::from_slice(&vec![value; lens.iter().sum()], device).unwrap();
    Buffer::join(whole.split(lens).unwrap()).unwrap()
}

#[test]
fn a_collective_on_one_range_holds_up_work_on_that_range_alone_and_copies_nothing() {
    Sim::cuda().devices(2).run(|sim| {
        let ranks = ranks();
        on_threads(&ranks, |rank| rank.barrier().unwrap());
        let mut flats = [0, 1].map(|rank| flat(ranks[rank].device(), 1.0, &[2, 2, 0, 2, 2]));
        let gate = sim.hold(ranks[0].stream().raw().0);
        sim.reset_calls();
        for (rank, flat) in ranks.iter().zip(&mut flats) {
            rank.all_reduce(flat.slice_mut(2..6).unwrap(), Reduction::Sum).unwrap();
        }
        assert_eq!(sim.count("cuMemcpy"), 0);
        flats[0].slice_mut(6..).unwrap().fill(7.0, None).unwrap();
        flats[0].part_mut(0).unwrap().fill(4.0, None).unwrap();
        flats[0].slices_mut([0..2, 2..8]).unwrap()[0].fill(5.0, None).unwrap();
        assert_eq!(flats[0].part(4).unwrap().to_vec(None).unwrap(), [7.0; 2]);
        let all = flats[0].ready_event().unwrap();
        assert!(all.wait_timeout(std::time::Duration::from_millis(50)).is_err());
        gate.release();
        assert_eq!(flats[0].to_vec(None).unwrap(), [5.0, 5.0, 2.0, 2.0, 2.0, 2.0, 7.0, 7.0]);
    });
}

#[test]
fn joining_splitting_and_dropping_keep_each_parts_unfinished_work() {
    Sim::cuda().run(|sim| {
        let device = devices()[0];
        let held = device.manager().create_stream(device, Priority::NORMAL).unwrap();
        let mut parts = Buffer::<f32>::zeroed(6, device).unwrap().split(&[2, 2, 2]).unwrap();
        let (gate, address) = (sim.hold(held.raw().0), parts[0].raw());
        parts[1].fill(3.0, &held).unwrap();
        let [first, second] = Buffer::join(parts).unwrap().split(&[1, 5]).unwrap().try_into().unwrap();
        assert_holds(&first, 0.0);
        let mut whole = Buffer::join(vec![first, second]).unwrap();
        assert_eq!((whole.raw(), whole.len(), whole.part(2).unwrap().len()), (address, 6, 2));
        let copy = whole.clone_to(device).unwrap();
        assert!(copy.ready_event().unwrap().wait_timeout(std::time::Duration::from_millis(50)).is_err());
        gate.release();
        assert_eq!(copy.to_vec(None).unwrap(), [0.0, 0.0, 3.0, 3.0, 0.0, 0.0]);

        let gate = sim.hold(held.raw().0);
        whole.part_mut(3).unwrap().fill(9.0, &held).unwrap();
        drop(whole);
        let next = Buffer::<f32>::zeroed(6, device).unwrap();
        gate.release();
        held.synchronize().unwrap();
        assert_holds(&next, 0.0);
    });
}

#[test]
fn parts_that_graphs_have_captured_stay_ordered_with_their_replays_when_joined() {
    Sim::cuda().run(|sim| {
        let device = devices()[0];
        let held = device.manager().create_stream(device, Priority::NORMAL).unwrap();
        let mut parts = Buffer::<f32>::zeroed(4, device).unwrap().split(&[2, 2]).unwrap();
        let mut graph = Graph::capture(device, || parts[1].fill(4.0, None)).unwrap();
        let whole = Buffer::join(parts).unwrap();
        let gate = sim.hold(held.raw().0);
        graph.replay(&held).unwrap();
        assert_eq!(whole.part(0).unwrap().to_vec(None).unwrap(), [0.0; 2]);
        let copy = whole.clone_to(device).unwrap();
        assert!(copy.ready_event().unwrap().wait_timeout(std::time::Duration::from_millis(50)).is_err());
        gate.release();
        assert_eq!(copy.to_vec(None).unwrap(), [0.0, 0.0, 4.0, 4.0]);
    });
}

#[test]
fn after_an_abort_each_rank_reloads_its_shard_and_gathers_the_rest() {
    cpu(2).run(|_| {
        let old = ranks();
        let mut flats = [0, 1].map(|rank| flat(old[rank].device(), 1.0, &[1, 2, 1]));
        old[0].all_reduce(flats[0].slice_mut(1..).unwrap(), Reduction::Sum).unwrap();
        old[0].abort();
        assert_eq!(flats[0].part(0).unwrap().to_vec(None).unwrap(), [1.0]);
        assert_fails(flats[0].to_vec(None), "aborted");
        let new = ranks();
        assert_fails(new[0].all_gather_in_place(&mut flats[0]), "aborted");
        for (rank, flat) in new.iter().zip(&mut flats) {
            flat.slice_mut(rank.shard(4).unwrap())
                .unwrap()
                .fill(rank.rank().get() as f32 + 2.0, None)
                .unwrap();
            rank.all_gather_in_place(flat).unwrap();
        }
        assert_eq!(flats[0].to_vec(None).unwrap(), [2.0, 2.0, 3.0, 3.0]);
    });
}

#[test]
fn parts_that_are_no_neighbours_are_given_back() {
    cpu(1).run(|_| {
        let split =
            || Buffer::from_slice(&[1f32, 2.0, 3.0], devices()[0]).unwrap().split(&[1, 1, 1]).unwrap();
        let (mut gap, mut strangers) = (split(), split());
        strangers[1] = gap.remove(1);
        for parts in [gap, strangers] {
            let refused = Buffer::join(parts).unwrap_err();
            assert!(refused.to_string().contains("part 1 does not follow part 0"));
            assert_holds(&refused.into_inner()[0], 1.0);
        }
        assert!(Buffer::<f32>::join(Vec::new()).is_err());
        let mut whole = Buffer::join(split()).unwrap();
        assert_fails(whole.part(3), "no part 3 in a buffer of 3 parts");
        assert_fails(whole.parts_mut([1, 1]), "not all different");
        assert_fails(whole.cast::<[f32; 3]>().unwrap().part(1), "not a whole number");
    });
}
