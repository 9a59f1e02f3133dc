use std::thread;

use anyaccel_harness::{Control, Sim, eventually};

use crate::calls::{assert_holds, call, make, ok, open, upload};

const I32: usize = 2;

struct Rank {
    number: usize,
    communicator: usize,
    stream: usize,
}

/// Runs `body` for each of two ranks, on threads of their own.
fn on_two_ranks(body: impl Fn(&Control, Rank) + Sync) {
    Sim::cuda().devices(2).delays(3).run(|sim| {
        let mut communicators = [0usize; 2];
        ok!(sim, "ncclCommInitAll", communicators.as_mut_ptr(), 2, 0);
        thread::scope(|scope| {
            for (number, communicator) in communicators.into_iter().enumerate() {
                let body = &body;
                scope.spawn(move || body(sim, Rank { number, communicator, stream: open(sim, number) }));
            }
        });
    });
}

fn asynchronous_error(sim: &Control, communicator: usize) -> i32 {
    let mut error = 0;
    ok!(sim, "ncclCommGetAsyncError", communicator, &raw mut error);
    error
}

#[test]
fn every_operation_gives_its_result() {
    on_two_ranks(|sim, Rank { number, communicator, stream }| {
        let (from, to) = (upload(sim, &[[1, 8], [5, 2]][number], stream), upload(sim, &[0; 4], stream));
        let check = |expected: [&[i32]; 2]| assert_holds(sim, to, stream, expected[number]);
        for (op, result) in [[6, 10], [5, 16], [5, 8], [1, 2], [3, 5]].iter().enumerate() {
            ok!(sim, "ncclAllReduce", from, to, 2, I32, op, communicator, stream);
            check([result; 2].map(|result| &result[..]));
        }
        ok!(sim, "ncclReduce", from, to, 2, I32, 0, 1, communicator, stream);
        check([&[3, 5], &[6, 10]]);
        ok!(sim, "ncclBroadcast", from, to, 2, I32, 1, communicator, stream);
        check([&[5, 2]; 2]);
        ok!(sim, "ncclReduceScatter", from, to, 1, I32, 0, communicator, stream);
        check([&[6], &[10]]);
        ok!(sim, "ncclAllGather", from, to, 2, I32, communicator, stream);
        check([&[1, 8, 5, 2]; 2]);
        ok!(sim, "ncclAlltoAll", from, to, 1, I32, communicator, stream);
        check([&[1, 5], &[8, 2]]);
        ok!(sim, "ncclGroupStart");
        ok!(sim, "ncclSend", from, 2, I32, 1 - number, communicator, stream);
        ok!(sim, "ncclRecv", to, 2, I32, 1 - number, communicator, stream);
        ok!(sim, "ncclGroupEnd");
        check([&[5, 2], &[1, 8]]);
        // 1 + 1 in f16 and in bf16.
        for (element, one) in [(6, 0x3c00u16), (9, 0x3f80)] {
            let value = upload(sim, &[one], stream);
            ok!(sim, "ncclAllReduce", value, value, 1, element, 0, communicator, stream);
            assert_holds(sim, value, stream, &[0x4000u16]);
        }
    });
}

#[test]
fn counts_that_differ_give_garbage_and_no_error() {
    on_two_ranks(|sim, Rank { number, communicator, stream }| {
        let memory = upload(sim, &[0; 2], stream);
        ok!(sim, "ncclAllReduce", memory, memory, 1 + number, I32, 0, communicator, stream);
        assert_holds(sim, memory, stream, &[0x5555_5555]);
        assert_eq!(asynchronous_error(sim, communicator), 0);
    });
}

#[test]
#[should_panic = "did not end within"]
fn a_first_collective_outside_a_group_blocks_the_host() {
    Sim::cuda().devices(2).timeout(std::time::Duration::from_millis(500)).run(|sim| {
        let (mut communicators, stream) = ([0usize; 2], open(sim, 0));
        ok!(sim, "ncclCommInitAll", communicators.as_mut_ptr(), 2, 0);
        call!(sim, "ncclAllReduce", 0, 0, 0, I32, 0, communicators[0], stream);
    });
}

#[test]
fn aborting_ends_an_operation_that_a_peer_never_joins() {
    Sim::hip().devices(2).run(|sim| {
        let (mut ranks, first) = ([0usize; 2], make!(sim, "hipStreamCreateWithFlags", 1));
        ok!(sim, "ncclCommInitAll", ranks.as_mut_ptr(), 2, 0);
        ok!(sim, "ncclGroupStart");
        ok!(sim, "ncclAllReduce", 0, 0, 0, I32, 0, ranks[0], first);
        ok!(sim, "ncclAllReduce", 0, 0, 0, I32, 0, ranks[1], 0);
        ok!(sim, "ncclGroupEnd");
        ok!(sim, "ncclAllReduce", 0, 0, 0, I32, 0, ranks[0], first);
        assert_eq!(call!(sim, "hipStreamQuery", first), 600);
        ok!(sim, "ncclCommAbort", ranks[0]);
        ok!(sim, "hipStreamSynchronize", first);
        assert_eq!((asynchronous_error(sim, ranks[1]), sim.live().communicators), (6, 1));
    });
}

#[test]
fn a_non_blocking_join_is_in_progress_until_all_ranks_have_called() {
    Sim::cuda().devices(2).run(|sim| {
        #[repr(C)]
        #[derive(Clone, Copy)]
        struct Id([u8; 128]);
        #[repr(C)]
        struct Config(usize, u32, u32, i32);
        type Init = unsafe extern "C" fn(*mut usize, i32, Id, i32, &Config) -> i32;

        let mut id = Id([0; 128]);
        ok!(sim, "ncclGetUniqueId", &raw mut id);
        let join = |rank| {
            let (mut handle, config) = (0, Config(size_of::<Config>(), 0xcafe_beef, 21400, 0));
            open(sim, rank);
            // SAFETY: this is the function's type.
            unsafe {
                sim.library().get::<Init>("ncclCommInitRankConfig").unwrap()(
                    &mut handle,
                    2,
                    id,
                    rank as i32,
                    &config,
                )
            };
            handle
        };
        let first = join(0);
        assert_eq!(asynchronous_error(sim, first), 7);
        join(1);
        eventually(|| asynchronous_error(sim, first) != 7);
        assert_eq!(asynchronous_error(sim, first), 0);
    });
}
