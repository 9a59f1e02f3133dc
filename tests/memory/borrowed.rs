//! Handing adopted memory back to its owner.

use std::sync::Arc;

use anyaccel::{Buffer, Communicator, DeviceManager, Error, Graph, Reduction};
use anyaccel_harness::Sim;

use super::support::{GLIMPSE, Gate, cpu, stream};

#[test]
fn no_range_or_part_of_a_buffer_that_forbids_it_is_captured() {
    let device = cpu(|_| ())[0];
    let plain = || Buffer::<u32>::zeroed(4, device).unwrap();
    for mut buffer in [plain(), Buffer::join(plain().split(&[1, 3]).unwrap()).unwrap()] {
        let mut other = plain();
        let refused = |outcome| assert!(matches!(outcome, Err(Error::NotCapturable { .. })), "{outcome:?}");
        refused(Graph::capture(device, || buffer.forbid_capture()));
        let graph = Graph::capture(device, || buffer.fill(1, None)).unwrap();
        assert!(buffer.forbid_capture().unwrap_err().to_string().contains("already uses"));
        drop(graph);
        buffer.forbid_capture().unwrap();
        refused(Graph::capture(device, || other.copy_from(&buffer, None)));
        let [_, mut range] = buffer.slices_mut([0..1, 1..4]).unwrap();
        refused(Graph::capture(device, || range.fill(1, None)));
        range.fill(2, None).unwrap();
        let mut parts = buffer.split(&[2, 2]).unwrap();
        refused(Graph::capture(device, || parts[0].fill(3, None)));
        assert_eq!(parts[0].to_vec(None).unwrap(), [0, 2]);
    }
}

#[test]
fn a_buffer_is_handed_back_only_once_its_graphs_are_gone() {
    let device = cpu(|_| ())[0];
    let captured = || {
        let mut buffer = Buffer::<u32>::zeroed(4, device).unwrap();
        (Graph::capture(device, || buffer.fill(1, None)).unwrap(), buffer)
    };
    let (_graph, buffer) = captured();
    assert!(buffer.hand_back(&stream(device)).unwrap_err().to_string().contains("a graph still uses"));
    let (graph, buffer) = captured();
    drop(graph);
    buffer.hand_back(&stream(device)).unwrap();
}

#[test]
fn the_owners_stream_waits_for_reads_and_writes_and_the_host_does_not() {
    let device = cpu(|_| ())[0];
    for writes in [false, true] {
        let (owners, ours) = (stream(device), stream(device));
        let mut buffer = Buffer::<u32>::zeroed(4, &owners).unwrap();
        let gate = Gate::close(&ours);
        if writes { buffer.fill(1, &ours) } else { buffer.clone_to(&ours).map(drop) }.unwrap();
        buffer.hand_back(&owners).unwrap();
        std::thread::sleep(GLIMPSE);
        assert!(!owners.query().unwrap());
        drop(gate);
        owners.synchronize().unwrap();
    }
}

#[test]
fn an_owner_is_dropped_before_the_work_has_run_only_if_all_was_handed_back_in_order() {
    let device = cpu(|_| ())[0];
    let (owners, ours) = (stream(device), stream(device));
    let memory = Buffer::<u32>::zeroed(4, &owners).unwrap();
    let gate = Gate::close(&ours);
    for (in_order, last_part, is_dropped) in [(true, 4, true), (true, 2, false), (false, 4, false)] {
        let owner = Arc::new(());
        // SAFETY: `memory` outlives all work, and its uses are on one stream.
        let mut buffer = unsafe { Buffer::<u32>::adopt(memory.raw(), 4, owner.clone(), &owners) }.unwrap();
        buffer.fill(1, &ours).unwrap();
        let part = buffer.split(&[4 - last_part, last_part]).unwrap().remove(1);
        // SAFETY: as above.
        if in_order { unsafe { part.hand_back_in_order(&owners) } } else { part.hand_back(&owners) }.unwrap();
        assert_eq!(Arc::strong_count(&owner) == 1, is_dropped);
        assert!(!owners.query().unwrap());
    }
    drop(gate);
    assert_eq!(memory.to_vec(&owners).unwrap(), [1; 4]);
}

#[test]
fn handing_back_waits_for_the_collectives_behind_the_contents_and_fails_with_them() {
    Sim::cuda().devices(2).run(|sim| {
        let ranks = Communicator::for_devices(&anyaccel::manager().unwrap().devices().unwrap()).unwrap();
        let owners = stream(ranks[0].device());
        let copy_of_a_sum = || {
            let mut sums = [0, 1].map(|rank| Buffer::<f32>::zeroed(1, ranks[rank].device()).unwrap());
            for (rank, sum) in ranks.iter().zip(&mut sums) {
                rank.all_reduce(sum, Reduction::Sum).unwrap();
            }
            sums[0].clone_to(&owners).unwrap()
        };
        copy_of_a_sum().hand_back(&owners).unwrap();

        let _gate = sim.hold_on(1, ranks[1].stream().raw().0);
        let unfinished = copy_of_a_sum();
        std::thread::scope(|scope| {
            let handing = scope.spawn(|| unfinished.hand_back(&owners));
            std::thread::sleep(GLIMPSE);
            assert!(!handing.is_finished());
            ranks[0].abort();
            assert!(matches!(handing.join().unwrap(), Err(Error::Aborted { .. })));
        });
    });
}
