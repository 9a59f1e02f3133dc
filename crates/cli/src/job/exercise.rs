//! What the ranks do together: each collective on known data, and then timed transfers.

use std::time::Instant;

use anyaccel::{Buffer, Communicator, Event, Reduction, Result, Wait};

/// The elements of one rank's part.
const PART: u32 = 257;
const ROUNDS: usize = 5;

/// Runs every operation, also after a wrong result, since the other ranks go on.
pub fn first_wrong_result(world: &Communicator) -> Result<Option<String>> {
    let (rank, size, device) = (world.rank().get(), world.size(), world.device());
    let (next, previous, last) = ((rank + 1) % size, (rank + size - 1) % size, size - 1);
    // Element `at` of a rank's input, and its sum over all ranks. Both stay far from overflowing.
    let value = |rank: u32, at: u32| rank % 1009 + at % 1013 + 1;
    let ranks_sum: u32 = (0..size).map(|rank| rank % 1009).sum();
    let sum = |at: u32| ranks_sum + size * value(0, at);
    let input =
        |len: u32| Buffer::from_slice(&(0..len).map(|at| value(rank, at)).collect::<Vec<_>>(), device);
    let (part, whole) = (input(PART)?, input(PART * size)?);

    type Operation<'a> = &'a dyn Fn(&mut Buffer<u32>) -> Result<Event>;
    let mut wrong = None;
    let mut check = |name: &str, len: u32, operation: Operation<'_>, expected: &dyn Fn(u32) -> u32| {
        let mut output = input(len)?;
        operation(&mut output)?;
        if let Some((at, found)) = (0..).zip(output.to_vec(None)?).find(|&(at, found)| found != expected(at))
        {
            wrong.get_or_insert(format!("{name} gave {found} for element {at}, not {}", expected(at)));
        }
        Result::<()>::Ok(())
    };
    check("all_reduce", PART, &|data| world.all_reduce(data, Reduction::Sum), &sum)?;
    check("broadcast", PART, &|data| world.broadcast(data, last), &|at| value(last, at))?;
    let reduced = |at| if rank == 0 { sum(at) } else { value(rank, at) };
    check("reduce", PART, &|data| world.reduce(data, Reduction::Sum, 0), &reduced)?;
    check("all_gather", PART * size, &|out| world.all_gather(&part, out), &|at| value(at / PART, at % PART))?;
    let scattered = |at| sum(rank * PART + at);
    check("reduce_scatter", PART, &|out| world.reduce_scatter(&whole, out, Reduction::Sum), &scattered)?;
    let exchanged = |at| value(at / PART, rank * PART + at % PART);
    check("all_to_all", PART * size, &|out| world.all_to_all(&whole, out), &exchanged)?;
    if size > 1 {
        let pass = |out: &mut Buffer<u32>| {
            world.group(|group| group.send(&part, next).and_then(|()| group.receive(out, previous)))
        };
        check("receive", PART, &pass, &|at| value(previous, at))?;
    }
    Ok(wrong)
}

/// The GB/s from the rank before this one.
pub fn receive_speed(world: &Communicator, bytes: usize) -> Result<f64> {
    let (rank, size, device) = (world.rank().get(), world.size(), world.device());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let (mut data, mut receive) = (Buffer::<f32>::zeroed(bytes / 4, device)?, 0.0);
    // Neighbours take turns, so that a slow link shows at its own end and holds up no other.
    let turn_of = |rank: u32| if rank == size - 1 && size % 2 == 1 { 2 } else { rank % 2 };
    for turn in 0..2 + size % 2 {
        let speed = bandwidth(
            bytes,
            || world.barrier(),
            || match turn {
                _ if turn == turn_of(rank) => world.send(&data, next)?.wait(),
                _ if turn == turn_of(previous) => world.receive(&mut data, previous)?.wait(),
                _ => Ok(()),
            },
        )?;
        if turn == turn_of(previous) {
            receive = speed;
        }
    }
    Ok(receive)
}

/// The GB/s that each rank of a ring would send and receive, which is how NCCL's own tests count.
pub fn all_reduce_speed(world: &Communicator, bytes: usize) -> Result<f64> {
    let (mut data, size) = (Buffer::<f32>::zeroed(bytes / 4, world.device())?, f64::from(world.size()));
    let speed = bandwidth(bytes, || world.barrier(), || world.all_reduce(&mut data, Reduction::Sum)?.wait())?;
    Ok(speed * 2.0 * (size - 1.0) / size)
}

/// The GB/s of the fastest round of `work`, each after `prepare`.
pub fn bandwidth(
    bytes: usize,
    prepare: impl Fn() -> Result<()>,
    mut work: impl FnMut() -> Result<()>,
) -> Result<f64> {
    let mut seconds = f64::INFINITY;
    for _ in 0..ROUNDS {
        prepare()?;
        let start = Instant::now();
        work()?;
        seconds = seconds.min(start.elapsed().as_secs_f64());
    }
    Ok(bytes as f64 / 1e9 / seconds.max(1e-9))
}
