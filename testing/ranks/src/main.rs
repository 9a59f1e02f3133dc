//! One rank of a check across processes. The first argument names the check; the scripts start the ranks.

mod disagreement;
mod results;
mod timing;
mod trouble;

use std::process::ExitCode;
use std::time::Instant;

use anyaccel::{Communicator, DeviceManager, Error, Result};

fn run(check: &str) -> Result<()> {
    let manager = anyaccel::manager()?;
    if check == "results-in-one-process" {
        let ranks = Communicator::for_devices(&manager.devices()?)?;
        return std::thread::scope(|scope| {
            let threads: Vec<_> = ranks.iter().map(|rank| scope.spawn(|| results::print(rank))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("no rank panics"))
        });
    }
    let world = Communicator::join(manager.assigned_device()?)?;
    match check {
        "results" => results::print(&world),
        "timing" => timing::print(&world),
        "timing-on-the-host" => timing::print_on_the_host(&world),
        "last-dies" => trouble::die(&world, world.size() - 1, 5),
        "last-dies-unconnected" => trouble::die(&world, world.size() - 1, 0),
        "first-dies" => trouble::die(&world, 0, 5),
        "last-leaves" => trouble::leave(&world),
        "mismatch" => trouble::mismatch(&world),
        "disagreements" => disagreement::provoke(&world),
        "stall-and-rebuild" => trouble::stall_and_rebuild(world),
        "passed-on" => trouble::pass_on(&world),
        "restart" => trouble::restart(&world),
        _ => Err(Error::host(format!("no check is called {check:?}"))),
    }
}

fn main() -> ExitCode {
    let start = Instant::now();
    let Err(error) = run(&std::env::args().nth(1).unwrap_or_default()) else { return ExitCode::SUCCESS };
    println!("error after {:.1} s: {error}", start.elapsed().as_secs_f64());
    ExitCode::FAILURE
}
