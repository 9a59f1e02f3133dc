//! How collectives are ordered with other work, and with each other.

use anyaccel::{Priority, Reduction, Wait};

use super::*;

/// Two ranks that have made their first exchange, each with a buffer.
fn warm_pair() -> (Vec<Communicator>, [Buffer<f32>; 2]) {
    let ranks = ranks();
    on_threads(&ranks, |rank| rank.barrier().unwrap());
    let buffers = [filled(&ranks[0], 1.0, LARGE), filled(&ranks[1], 2.0, LARGE)];
    (ranks, buffers)
}

fn sum(ranks: &[Communicator], buffers: &mut [Buffer<f32>]) -> Vec<anyaccel::Event> {
    ranks.iter().zip(buffers).map(|(rank, buffer)| rank.all_reduce(buffer, Reduction::Sum).unwrap()).collect()
}

fn stream_on(rank: &Communicator) -> anyaccel::Stream {
    rank.device().manager().create_stream(rank.device(), Priority::NORMAL).unwrap()
}

#[test]
fn a_collective_waits_for_its_input_and_readers_wait_for_it() {
    Sim::cuda().devices(2).run(|sim| {
        let (ranks, mut buffers) = warm_pair();
        let (writer, reader) = (stream_on(&ranks[0]), stream_on(&ranks[1]));
        let gate = sim.hold(writer.raw().0);
        buffers[0].fill(10.0, &writer).unwrap();
        let events = sum(&ranks, &mut buffers);
        let copy = buffers[1].clone_to(&reader).unwrap();
        assert!(events[1].wait_timeout(std::time::Duration::from_millis(100)).is_err());
        gate.release();
        assert_holds(&copy, 12.0);
    });
}

#[test]
fn work_on_the_next_bucket_goes_on_while_an_all_reduce_is_held() {
    Sim::cuda().devices(2).run(|sim| {
        let (ranks, [first, other]) = warm_pair();
        let [bucket, mut next] = first.split(&[LARGE / 2; 2]).unwrap().try_into().unwrap();
        let mut buckets = [bucket, other.split(&[LARGE / 2; 2]).unwrap().remove(0)];
        let gate = sim.hold(ranks[0].stream().raw().0);
        let events = sum(&ranks, &mut buckets);
        next.fill(7.0, None).unwrap();
        assert_holds(&next, 7.0);
        assert!(!events[0].is_complete().unwrap());
        gate.release();
        assert_holds(&buckets[0], 3.0);
    });
}

#[test]
fn a_held_collective_does_not_wait_for_the_input_of_a_later_one() {
    Sim::cuda().devices(2).run(|sim| {
        let (ranks, [mut early, mut other]) = warm_pair();
        let (mut late, writer) = (filled(&ranks[0], 0.0, LARGE), stream_on(&ranks[0]));
        let gate = sim.hold(writer.raw().0);
        late.fill(5.0, &writer).unwrap();
        ranks[0].all_reduce(&mut early, Reduction::Sum).unwrap();
        ranks[0].all_reduce(&mut late, Reduction::Sum).unwrap();
        ranks[1].all_reduce(&mut other, Reduction::Sum).unwrap();
        assert_holds(&early, 3.0);
        ranks[1].all_reduce(&mut other, Reduction::Sum).unwrap();
        gate.release();
        assert_holds(&other, 8.0);
    });
}

#[test]
fn an_input_that_is_dropped_is_not_reused_before_it_is_sent() {
    Sim::cuda().devices(2).run(|_| {
        let (ranks, [input, mut output]) = warm_pair();
        ranks[0].send(&input, 1).unwrap();
        drop(input);
        assert_holds(&filled(&ranks[0], 9.0, LARGE), 9.0);
        ranks[1].receive(&mut output, 0).unwrap();
        assert_holds(&output, 1.0);
    });
}

#[test]
fn issuing_device_by_device_never_deadlocks() {
    for machine in machines(3) {
        machine.run(|_| {
            let ranks = ranks();
            let mut buffers: Vec<_> = ranks.iter().map(|rank| filled(rank, 1.0, 64)).collect();
            for (rank, buffer) in ranks.iter().zip(&mut buffers).rev() {
                rank.all_reduce(&mut *buffer, Reduction::Sum).unwrap();
                rank.all_reduce(buffer, Reduction::Sum).unwrap();
                rank.start_barrier().unwrap();
            }
            buffers.iter().for_each(|buffer| assert_holds(buffer, 9.0));

            // A relay, issued from its middle, and then sends that cross.
            buffers[0].fill(4.0, None).unwrap();
            ranks[1].receive(&mut buffers[1], 0).unwrap();
            ranks[1].send(&buffers[1], 2).unwrap();
            ranks[2].receive(&mut buffers[2], 1).unwrap();
            ranks[0].send(&buffers[0], 1).unwrap();
            assert_holds(&buffers[2], 4.0);
            for (rank, peer) in [(0, 1), (1, 0)] {
                ranks[rank].send(&filled(&ranks[rank], rank as f32, 64), peer).unwrap();
                ranks[rank].receive(&mut buffers[rank], peer).unwrap();
            }
            assert_holds(&buffers[0], 1.0);
            assert_holds(&buffers[1], 0.0);
        });
    }
}

#[test]
fn a_group_is_queued_only_when_it_ends() {
    Sim::cuda().devices(2).run(|sim| {
        let (ranks, [mut first, mut second]) = warm_pair();
        ranks[1].all_reduce(&mut second, Reduction::Sum).unwrap();
        sim.reset_calls();
        let grouped = ranks[0].group(|group| {
            group.all_reduce(&mut first, Reduction::Sum)?;
            assert_eq!(sim.count("ncclAllReduce"), 0);
            Ok(())
        });
        grouped.unwrap().wait().unwrap();
        assert_eq!((sim.count("ncclAllReduce"), sim.count("ncclGroupEnd")), (2, 1));
    });
}

#[test]
fn each_communicator_has_its_own_urgent_stream_unless_multistream_is_off() {
    Sim::cuda().devices(2).run(|_| {
        let (first, second) = (ranks(), ranks());
        let urgent = first[0].device().manager().create_stream(first[0].device(), Priority::HIGH).unwrap();
        assert_eq!(first[0].stream().priority(), urgent.priority());
        assert!(first[0].stream() != second[0].stream() && *first[0].stream() != urgent);
    });
    for machine in machines(2) {
        machine.env("NCCL_USE_MULTISTREAM", "False").run(|_| {
            let (ranks, mut buffers) = warm_pair();
            let device = ranks[1].device();
            assert_eq!(*ranks[1].stream(), device.manager().default_stream(device).unwrap());
            sum(&ranks, &mut buffers);
            assert_holds(&buffers[1], 3.0);
        });
    }
}

#[test]
fn dropping_the_ranks_finishes_their_work_and_releases_the_engine() {
    Sim::cuda().devices(2).delays(1).run(|sim| {
        let (ranks, mut buffers) = warm_pair();
        let events = sum(&ranks, &mut buffers);
        drop(ranks);
        assert!(events.iter().all(|event| event.is_complete().unwrap()));
        assert_eq!((sim.live().communicators, sim.count("ncclCommAbort")), (0, 0));
    });
}

#[test]
fn two_threads_with_a_communicator_each_can_share_the_default_streams() {
    for machine in [cpu(2), Sim::cuda().devices(2)] {
        for setting in ["NCCL_USE_MULTISTREAM", "ANYACCEL_MULTISTREAM"] {
            machine.clone().env(setting, "0").run(|_| {
                on_threads(&[1.0, 2.0], |&value| {
                    let mut devices = devices();
                    devices.rotate_left(value as usize % 2);
                    let options = Communicator::options().timeout(std::time::Duration::from_secs(20));
                    let ranks = options.for_devices(&devices).unwrap();
                    let mut data: Vec<_> = ranks.iter().map(|rank| filled(rank, value, 1)).collect();
                    for _ in 0..500 {
                        for (rank, data) in ranks.iter().zip(&mut data) {
                            rank.all_reduce(data, Reduction::Max).unwrap();
                        }
                        // A wait for the other device must not come between the other thread's two parts either.
                        assert_holds(&filled(&ranks[0], value, 1).clone_to(devices[1]).unwrap(), value);
                    }
                    assert_holds(&data[0], value);
                });
            });
        }
    }
}

#[test]
fn waiting_for_a_held_collective_does_not_lock_the_captured_buffers_that_its_counterpart_needs() {
    type Use = fn(&Communicator, &mut anyaccel::Graph, &Buffer<f32>, &Buffer<f32>) -> Result<()>;
    let uses: [Use; 3] = [
        |_, step, _, _| step.replay(None),
        |rank, _, weights, sum| stream_on(rank).lend((weights, sum), |_, _| ()),
        |rank, _, weights, sum| {
            let alone = Communicator::for_devices(&[rank.device()])?.remove(0);
            let mut copies = [filled(rank, 0.0, 1), filled(rank, 0.0, 1)];
            let copied = alone.group(|group| {
                let mut pairs = [weights, sum].into_iter().zip(&mut copies);
                pairs.try_for_each(|(input, copy)| group.all_gather(input, copy))
            });
            copied.map(drop)
        },
    ];
    cpu(2).run(|_| {
        for use_both in uses {
            let options = Communicator::options().timeout(std::time::Duration::from_secs(20));
            let ranks = options.for_devices(&devices()).unwrap();
            let [weights, mut sum, mut output] = [5.0, 1.0, 0.0].map(|value| filled(&ranks[0], value, 1));
            let step = || output.copy_from(&weights, None).and_then(|()| output.copy_from(&sum, None));
            let mut step = anyaccel::Graph::capture(ranks[0].device(), step).unwrap();
            let held = ranks[0].all_reduce(&mut sum, Reduction::Sum).unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    // Meanwhile the other thread begins to wait. If it is later still, nothing is shown.
                    assert!(held.wait_timeout(std::time::Duration::from_millis(100)).is_err());
                    let mut copy = weights.clone_to(ranks[1].device()).unwrap();
                    ranks[1].all_reduce(&mut copy, Reduction::Sum).unwrap();
                });
                use_both(&ranks[0], &mut step, &weights, &sum).unwrap();
            });
            assert_holds(&sum, 6.0);
        }
    });
}
