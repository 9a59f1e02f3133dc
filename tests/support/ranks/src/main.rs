//! One rank of a check across processes. The first argument names the check; the scripts start the ranks.

mod differing;
mod disagreement;
mod mesh;
mod relay;
mod results;
mod sharded;
mod timing;
mod trouble;

use std::process::ExitCode;
use std::time::Instant;

use anyaccel::{Communicator, DeviceManager, Error, Result};

fn run(arguments: &[String]) -> Result<()> {
    let argument = |index: usize| arguments.get(index).map_or("", String::as_str);
    let (check, number) = (argument(0), |index| argument(index).parse::<u32>().map_err(Error::host));
    let manager = anyaccel::manager()?;
    if check == "results-in-one-process" {
        let ranks = Communicator::for_devices(&manager.devices()?)?;
        return std::thread::scope(|scope| {
            let threads: Vec<_> = ranks.iter().map(|rank| scope.spawn(|| results::print(rank))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("no rank panics"))
        });
    }
    if check == "timing" {
        timing::open_in_turn(manager.assigned_device()?)?;
    }
    let world = Communicator::join(manager.assigned_device()?)?;
    match check {
        "results" => results::print(&world),
        // With the ranks along `tensor`, and `graph` or `eager`.
        "sharded" => sharded::train(&world, number(1)?, argument(2) == "graph")
            .map(|[first, last]| println!("first loss {first:.6}, final loss {last:.6}")),
        "mesh-loses" => mesh::lose_a_rank(&world, argument(1), number(2)?, argument(3) == "graph"),
        "timing" => timing::print(&world),
        "timing-of-a-call" => timing::print_of_a_call(&world),
        "timing-on-the-host" => timing::print_on_the_host(&world),
        "last-dies" => trouble::die(&world, world.size() - 1, 5),
        "last-dies-unconnected" => trouble::die(&world, world.size() - 1, 0),
        "first-dies" => trouble::die(&world, 0, 5),
        "last-leaves" => trouble::leave(&world),
        "sender-leaves" => trouble::leave_after_sending(&world),
        "mismatch" => trouble::mismatch(&world),
        "differing" => differing::WAYS.into_iter().try_for_each(|way| {
            let has_graphs = manager.capabilities().collectives.graphs;
            if way.0 != "graph" || has_graphs {
                differing::is_refused(&Communicator::join(world.device())?, way)?;
                println!("refused: {}", way.0);
            }
            Ok(())
        }),
        // With an empty folder.
        "relay-with-ids" => relay::with_ids(&world, argument(1).as_ref()),
        "relay-joined" => {
            let second = Communicator::join(world.device())?;
            relay::relay(world, second, argument(1).as_ref())
        }
        "relay-split" => {
            let second = world.split(0, 0)?;
            relay::relay(world, second, argument(1).as_ref())
        }
        "disagreements" => disagreement::provoke(&world),
        "stall-and-rebuild" => trouble::stall_and_rebuild(world),
        "passed-on" => trouble::pass_on(&world),
        "restart" => trouble::restart(&world),
        _ => Err(Error::host(format!("no check is called {check:?}"))),
    }
}

fn main() -> ExitCode {
    let start = Instant::now();
    let Err(error) = run(&std::env::args().skip(1).collect::<Vec<_>>()) else { return ExitCode::SUCCESS };
    println!("error after {:.1} s: {error}", start.elapsed().as_secs_f64());
    ExitCode::FAILURE
}
