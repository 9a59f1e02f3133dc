//! What the program that started this process says about the job.

#[allow(dead_code)]
mod detect;
mod hydra;
#[allow(dead_code)]
mod meeting;
mod pals;
mod rank;
mod slurm;
mod variables;

pub use detect::Launcher;
pub use rank::Rank;
pub(crate) use variables::Variables;
