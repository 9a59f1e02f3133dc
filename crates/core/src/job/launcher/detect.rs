//! Finding the launcher, and checking what it says.

use super::variables::{Number, Variables};
use super::{Rank, slurm};
use crate::{Error, Result};

/// This process's place in a job that torchrun, Ray Train, Open MPI or Slurm's `srun` started.
///
/// ```
/// # use anyaccel_core::Launcher;
/// match Launcher::detect()? {
///     Some(job) => println!("rank {} of {} under {}", job.rank, job.world_size, job.name),
///     None => println!("a single process"),
/// }
/// # Ok::<(), anyaccel_core::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launcher {
    /// `torchrun`, `ray`, `openmpi` or `slurm`.
    pub name: &'static str,
    /// This process's place in the job.
    pub rank: Rank,
    /// The number of processes in the job.
    pub world_size: u32,
    /// This process's place on its node, if the variables tell.
    pub local_rank: Option<Rank>,
    /// The number of the job's processes on this node, if the variables tell.
    pub local_world_size: Option<u32>,
}

/// The variables of a rank, a world size, a local rank and a local size.
type Names = [&'static str; 4];

const TORCH: Names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"];
const OPEN_MPI: Names = [
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
];

impl Launcher {
    /// Reads the environment. `None` means that no launcher started this process.
    ///
    /// All values come from one launcher: the innermost, when torchrun, Ray or Open MPI runs in a Slurm step.
    /// A value that is no number, or contradicts another, is an error that names its variable.
    pub fn detect() -> Result<Option<Self>> {
        Self::from_variables(Variables::Process)
    }

    pub(crate) fn from_variables(variables: Variables<'_>) -> Result<Option<Self>> {
        let (name, names) = if variables.has(TORCH[0]) {
            let ray = ["ACCELERATE_TORCH_DEVICE", "RAY_JOB_ID", "RAY_RAYLET_PID"];
            let ray = ray.iter().any(|name| variables.has(name)) && !variables.has("TORCHELASTIC_RUN_ID");
            (if ray { "ray" } else { "torchrun" }, TORCH)
        } else if variables.has(OPEN_MPI[0]) {
            ("openmpi", OPEN_MPI)
        } else if slurm::in_step(variables) {
            let step = "SLURM_STEP_NUM_TASKS";
            let size = if variables.has(step) { step } else { "SLURM_NTASKS" };
            ("slurm", ["SLURM_PROCID", size, "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"])
        } else {
            return Ok(None);
        };
        let Some(rank) = variables.number(names[0])? else { return Ok(None) };
        let missing = || rank.refuse(format!("is set without {}; set both or neither", names[1]));
        let size = variables.number(names[1])?.ok_or_else(missing)?;
        let local_rank = variables.number(names[2])?;
        let local_size =
            if name == "slurm" { slurm::local_size(variables)? } else { variables.number(names[3])? };
        check(&rank, &size, local_rank.as_ref(), local_size.as_ref())?;

        let local_world_size = local_size.map(|size| size.value).or((size.value == 1).then_some(1));
        let implied = match local_world_size {
            Some(1) => Some(0),
            Some(local) if local == size.value => Some(rank.value),
            _ => None,
        };
        Ok(Some(Self {
            name,
            rank: Rank::new(rank.value),
            world_size: size.value,
            local_rank: local_rank.map(|rank| rank.value).or(implied).map(Rank::new),
            local_world_size,
        }))
    }

    /// The variable in which this launcher gives the local rank.
    pub(crate) fn local_rank_variable(&self) -> &'static str {
        match self.name {
            "slurm" => "SLURM_LOCALID",
            "openmpi" => OPEN_MPI[2],
            _ => TORCH[2],
        }
    }

    /// The GPUs that the launcher shows to this rank alone, if it says so.
    pub(crate) fn gpus_per_task(&self, variables: Variables<'_>) -> Option<u32> {
        slurm::gpus_per_task(variables).filter(|_| self.name == "slurm")
    }

    /// `MASTER_ADDR`, or else the first host of the Slurm step that started the ranks.
    pub(crate) fn meeting_host(&self, variables: Variables<'_>) -> Result<Option<String>> {
        let nodes = "SLURM_STEP_NODELIST";
        match (variables.text("MASTER_ADDR"), variables.text(nodes)) {
            (None, Some(list)) if self.name == "slurm" => slurm::first_host(&list)
                .map(Some)
                .ok_or_else(|| Error::setting(nodes, &list, "is not a node list such as node[01-04]")),
            (host, _) => Ok(host),
        }
    }

    /// `MASTER_PORT`.
    pub(crate) fn meeting_port(&self, variables: Variables<'_>) -> Result<Option<u16>> {
        let Some(text) = variables.text("MASTER_PORT") else { return Ok(None) };
        match text.parse() {
            Ok(port @ 1..) => Ok(Some(port)),
            _ => Err(Error::setting("MASTER_PORT", &text, "is not a port from 1 to 65535")),
        }
    }

    /// How often torchrun has restarted the workers after a failure.
    pub(crate) fn restart_count(&self, variables: Variables<'_>) -> Result<u32> {
        Ok(variables.number("TORCHELASTIC_RESTART_COUNT")?.map_or(0, |count| count.value))
    }

    /// Whether torchrun's agent hosts the store, so that every rank is a client.
    pub(crate) fn agent_hosts_store(&self, variables: Variables<'_>) -> bool {
        let flag = variables.text("TORCHELASTIC_USE_AGENT_STORE");
        self.name == "torchrun" && flag.is_some_and(|flag| flag.eq_ignore_ascii_case("true") || flag == "1")
    }
}

fn check(rank: &Number, size: &Number, local: Option<&Number>, local_size: Option<&Number>) -> Result<()> {
    let below = |low: Option<&Number>, high: Option<&Number>| match (low, high) {
        (Some(low), Some(high)) if low.value >= high.value => {
            Err(low.refuse(format!("must be below {high}")))
        }
        _ => Ok(()),
    };
    below(Some(rank), Some(size))?;
    below(local, local_size)?;
    below(local, Some(size))?;
    match local_size {
        Some(local) if !(1..=size.value).contains(&local.value) => {
            Err(local.refuse(format!("must be from 1 to {size}")))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SRUN: &str = "SLURM_PROCID=6 SLURM_NTASKS=64 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=0 \
        SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_NODEID=3 SLURM_STEP_NODELIST=n[04-07]";
    const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 \
        OMPI_COMM_WORLD_LOCAL_SIZE=2";
    const TORCHRUN: &str = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4";

    fn detect(list: &str) -> Result<Option<Launcher>> {
        Launcher::from_variables(Variables::Listed(list))
    }

    fn place(list: &str) -> (&'static str, u32, u32, Option<u32>, Option<u32>) {
        let job = detect(list).unwrap().unwrap();
        (job.name, job.rank.get(), job.world_size, job.local_rank.map(Rank::get), job.local_world_size)
    }

    #[test]
    fn every_value_comes_from_the_innermost_launcher() {
        assert_eq!(place(SRUN), ("slurm", 6, 7, Some(0), Some(1)));
        assert_eq!(place(&format!("{SRUN} {MPIRUN}")), ("openmpi", 3, 4, Some(1), Some(2)));
        assert_eq!(place(&format!("{SRUN} {MPIRUN} {TORCHRUN}")), ("torchrun", 5, 8, Some(1), Some(4)));
        assert_eq!(place(&format!("{TORCHRUN} ACCELERATE_TORCH_DEVICE=cuda:1")).0, "ray");
        assert_eq!(place(&format!("{SRUN} RANK=1 WORLD_SIZE=2")), ("torchrun", 1, 2, None, None));
    }

    #[test]
    fn a_job_on_one_node_needs_no_local_rank() {
        assert_eq!(place("RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2").3, Some(1));
        assert_eq!(place("RANK=0 WORLD_SIZE=1"), ("torchrun", 0, 1, Some(0), Some(1)));
    }

    #[test]
    fn a_batch_script_without_srun_is_one_process() {
        assert_eq!(detect("SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8 WORLD_SIZE=8").unwrap(), None);
        assert_eq!(detect("RANK= WORLD_SIZE=").unwrap(), None);
    }

    #[test]
    fn a_bad_or_contradictory_value_names_its_variable() {
        for (job, change) in [
            (TORCHRUN, "RANK=five"),
            (TORCHRUN, "RANK=-1"),
            (TORCHRUN, "RANK=8"),
            (TORCHRUN, "WORLD_SIZE=0"),
            (TORCHRUN, "WORLD_SIZE="),
            (TORCHRUN, "WORLD_SIZE=4294967296"),
            (TORCHRUN, "LOCAL_RANK=4"),
            (TORCHRUN, "LOCAL_WORLD_SIZE=9"),
            (MPIRUN, "OMPI_COMM_WORLD_LOCAL_RANK=2"),
            (SRUN, "SLURM_LOCALID=1"),
            (SRUN, "SLURM_NODEID=4"),
            (SRUN, "SLURM_STEP_TASKS_PER_NODE=2(x"),
        ] {
            let message = detect(&format!("{job} {change}")).unwrap_err().to_string();
            assert!(message.contains(change.split('=').next().unwrap()), "{change}: {message}");
        }
    }

    #[test]
    fn ranks_meet_at_the_master_or_else_on_the_first_node() {
        let job = detect(SRUN).unwrap().unwrap();
        assert_eq!(job.meeting_host(Variables::Listed(SRUN)).unwrap().unwrap(), "n04");
        let list = format!("{SRUN} MASTER_ADDR=head MASTER_PORT=29500");
        assert_eq!(job.meeting_host(Variables::Listed(&list)).unwrap().unwrap(), "head");
        assert_eq!(job.meeting_port(Variables::Listed(&list)).unwrap(), Some(29500));
        assert!(job.meeting_port(Variables::Listed("MASTER_PORT=70000")).is_err());

        let job = detect(TORCHRUN).unwrap().unwrap();
        let elastic = Variables::Listed("TORCHELASTIC_USE_AGENT_STORE=True TORCHELASTIC_RESTART_COUNT=2");
        assert!(job.agent_hosts_store(elastic));
        assert_eq!(job.restart_count(elastic).unwrap(), 2);
    }
}
