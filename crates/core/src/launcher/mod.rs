//! What the program that started this process says about the job.

mod job;
mod rank;
mod slurm;
mod variables;

pub use job::Launcher;
pub use rank::Rank;
pub(crate) use variables::Variables;
