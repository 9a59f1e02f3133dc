//! Finding the launcher, and checking what it says.

use std::sync::Once;

use super::variables::{NumberVariable, Variables};
use super::{Rank, hydra, pals, sagemaker, slurm};
use crate::job::grant::RAY_DEVICE;
use crate::{Error, Result};

/// This process's place in a job that a launcher started, such as torchrun, Ray Train, `mpirun` or `srun`.
///
/// ```
/// # use anyaccel_core::Launcher;
/// match Launcher::detect()? {
///     Some(job) => println!("rank {} of {} under {}", job.rank, job.world_size, job.name),
///     None => println!("a single process"),
/// }
/// # Ok::<(), anyaccel_core::Error>(())
/// ```
///
/// # The variables of each launcher
///
/// | Name | Rank | World size | Local rank | Local size | Id |
/// |---|---|---|---|---|---|
/// | `torchrun` (also by hand), `anyaccel run` | `RANK` | `WORLD_SIZE` | `LOCAL_RANK` | `LOCAL_WORLD_SIZE` | `TORCHELASTIC_RUN_ID` |
/// | `ray` | The same | The same | The same | The same | The port that Ray Train chose |
/// | `deepspeed` | The same | The same | The same | `LOCAL_SIZE` | None |
/// | `openmpi` | `OMPI_COMM_WORLD_RANK` | `…_SIZE` | `…_LOCAL_RANK` | `…_LOCAL_SIZE` | `PMIX_NAMESPACE` |
/// | `mpich` (also Intel MPI) | `PMI_RANK` | `PMI_SIZE` | `MPI_LOCALRANKID` | `MPI_LOCALNRANKS` | The address of `mpiexec`, on Linux; `I_MPI_HYDRA_UUID` |
/// | `flux` | `FLUX_TASK_RANK` | `FLUX_JOB_SIZE` | `FLUX_TASK_LOCAL_ID` | Known if `FLUX_JOB_NNODES` is 1 | `FLUX_JOB_ID` |
/// | `jsrun` | `JSM_NAMESPACE_RANK` | `…_SIZE` | `…_LOCAL_RANK` | `…_LOCAL_SIZE` | `PMIX_NAMESPACE` |
/// | `slurm` | `SLURM_PROCID` | `SLURM_STEP_NUM_TASKS`, else `SLURM_NTASKS` | `SLURM_LOCALID` | `SLURM_GTIDS`, else `SLURM_STEP_TASKS_PER_NODE` | `SLURM_JOB_ID` and `SLURM_STEP_ID` |
/// | `pals` | `PALS_RANKID` | `PMI_SIZE`, else the file `PALS_APINFO` | `PALS_LOCAL_RANKID` | `PALS_LOCAL_SIZE` | `PALS_APID` |
/// | `sagemaker` | The place of `SM_CURRENT_HOST` in `SM_HOSTS` | The number of hosts | 0 | 1 | `SM_HOSTS` |
///
/// - The first launcher that applies gives all values, so torchrun or `mpiexec` may run inside a Slurm step.
/// - A batch script without `srun` is one process, whatever `SLURM_NTASKS` says.
/// - A script that sets `RANK` under `srun` or `mpirun` keeps that launcher's id, if it started as many processes.
/// - A missing local rank is never guessed: with several devices to choose from, it is an error.
/// - To run alone where stray variables show a job, set `RANK=0` and `WORLD_SIZE=1`.
/// - Without `--no_local_rank`, DeepSpeed puts `--local_rank=N` before a program's arguments. The examples and the
///   `anyaccel` command accept that.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launcher {
    /// `anyaccel run`, `torchrun` (also its variables, set by hand), `ray`, `deepspeed`, `openmpi`, `mpich` (also
    /// Intel MPI), `flux`, `jsrun`, `slurm`, `pals` or `sagemaker`.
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
const DEEPSPEED: Names = [TORCH[0], TORCH[1], TORCH[2], "LOCAL_SIZE"];
const OPEN_MPI: Names = [
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
];
const JSRUN: Names =
    ["JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK", "JSM_NAMESPACE_LOCAL_SIZE"];
const PALS: Names = ["PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"];
/// Flux has no local size, but the number of nodes may imply it.
const FLUX: Names = ["FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", "FLUX_JOB_NNODES"];

/// Variables that count processes, so that above 1 they are a sign of a job.
const SIZES: [&str; 11] = [
    TORCH[1],
    TORCH[3],
    OPEN_MPI[1],
    hydra::NAMES[1],
    hydra::NAMES[3],
    FLUX[1],
    JSRUN[1],
    PALS[3],
    "MV2_COMM_WORLD_SIZE",
    "HOROVOD_SIZE",
    "AWS_BATCH_JOB_NUM_NODES",
];
/// Variables that number processes, so that above 0 they are.
const RANKS: [&str; 9] = [
    TORCH[2],
    "NODE_RANK",
    hydra::NAMES[0],
    FLUX[0],
    JSRUN[0],
    PALS[0],
    "PMI_ID",
    "PMIX_RANK",
    "ALPS_APP_PE",
];

impl Launcher {
    /// Reads the environment. `None` means that no launcher started this process.
    ///
    /// All values come from one launcher: the innermost, when another runs in a Slurm step. A value that is no
    /// number, or contradicts another, is an error that names its variable. Signs of a job that are not enough
    /// to go by, such as a world size with no rank, give `None` and a warning, and make
    /// [`join`](crate::Communicator::join) fail.
    pub fn detect() -> Result<Option<Self>> {
        Self::from_variables(Variables::Process)
    }

    pub(crate) fn from_variables(variables: Variables<'_>) -> Result<Option<Self>> {
        let job = match launchers(variables).next() {
            Some(("sagemaker", _)) => sagemaker::read(variables)?,
            Some((name, names)) => Self::read(name, names, variables)?,
            None => None,
        };
        if let Some(problem) = job.is_none().then(|| unreadable_job(variables)).flatten() {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| tracing::warn!("{problem}"));
        }
        Ok(job)
    }

    /// The job in which this process has other ranks to meet. `None` only if it is known to be alone.
    pub(crate) fn to_join() -> Result<Option<Self>> {
        match Self::detect()? {
            Some(job) => Ok((job.world_size > 1).then_some(job)),
            None => unreadable_job(Variables::Process).map_or(Ok(None), |reason| Err(Error::Join { reason })),
        }
    }

    fn read(name: &'static str, names: Names, variables: Variables<'_>) -> Result<Option<Self>> {
        let Some(rank) = variables.number(names[0])? else { return Ok(None) };
        let size = match (variables.number(names[1])?, name) {
            (Some(size), _) => Some(size),
            (None, "pals") => pals::world_size(variables),
            (None, "mpich" | "flux" | "jsrun") => None,
            (None, _) => return Err(rank.refuse(format!("is set without {}; set both or neither", names[1]))),
        };
        let Some(size) = size else { return Ok(None) };
        let local_rank = variables.number(names[2])?;
        let local_size = match name {
            "slurm" => slurm::local_size(variables)?,
            "flux" => variables.number(names[3])?.filter(|nodes| nodes.value == 1).map(|_| size.clone()),
            _ => variables.number(names[3])?,
        };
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
    pub(crate) fn local_rank_variable(&self, variables: Variables<'_>) -> &'static str {
        launchers(variables).next().map_or(TORCH, |(_, names)| names)[2]
    }

    /// Whether the launcher may bind each rank to cores of its own. The others leave all ranks the same cores.
    pub(crate) fn binds_cores(&self) -> bool {
        !matches!(self.name, "anyaccel run" | "torchrun" | "ray")
    }

    /// Whether the launcher shows the `visible` GPUs to this rank alone.
    pub(crate) fn binds_gpus(&self, visible: u32, variables: Variables<'_>) -> bool {
        self.name == "slurm" && slurm::binds_gpus(visible, self.local_world_size, variables)
    }
}

/// The launchers whose variables are set, the nearest first. Each may run inside those after it.
pub(super) fn launchers(variables: Variables<'_>) -> impl Iterator<Item = (&'static str, Names)> {
    let has = |name| variables.has(name);
    let with_torchs_names = match variables.text("TORCHELASTIC_RUN_ID") {
        Some(id) if id.starts_with("anyaccel-run-") => ("anyaccel run", TORCH),
        None if has("CROSS_SIZE") && has(DEEPSPEED[3]) => ("deepspeed", DEEPSPEED),
        None if has(RAY_DEVICE) || has("RAY_JOB_ID") || has("RAY_RAYLET_PID") => ("ray", TORCH),
        _ => ("torchrun", TORCH),
    };
    let tasks = if has("SLURM_STEP_NUM_TASKS") { "SLURM_STEP_NUM_TASKS" } else { "SLURM_NTASKS" };
    let all = [
        (has(TORCH[0]), with_torchs_names),
        (has(OPEN_MPI[0]), ("openmpi", OPEN_MPI)),
        (hydra::started(variables), ("mpich", hydra::NAMES)),
        (has(FLUX[0]), ("flux", FLUX)),
        (has(JSRUN[0]), ("jsrun", JSRUN)),
        (
            slurm::in_step(variables),
            ("slurm", ["SLURM_PROCID", tasks, "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"]),
        ),
        // On Cray's machines, Slurm and Flux set its variables beside their own.
        (has(PALS[0]), ("pals", PALS)),
        (has(hydra::NAMES[0]), ("mpich", hydra::NAMES)),
        (has(sagemaker::HOSTS), ("sagemaker", sagemaker::NAMES)),
    ];
    all.into_iter().filter_map(|(is_set, launcher)| is_set.then_some(launcher))
}

/// Says so if a variable shows that this process has siblings, although no launcher gives it a place among them.
fn unreadable_job(variables: Variables<'_>) -> Option<String> {
    let sign = |name, most_when_alone: i64| {
        let text = variables.text(name)?;
        let is_alone = text.parse::<i64>().is_ok_and(|number| number <= most_when_alone);
        (!is_alone).then(|| format!("{name}={}", text.escape_debug()))
    };
    let sign = SIZES
        .iter()
        .find_map(|name| sign(name, 1))
        .or_else(|| RANKS.iter().find_map(|name| sign(name, 0)))?;
    Some(format!(
        "{sign} suggests a job, but no known launcher gives this process both a rank and a world size; set RANK, \
         WORLD_SIZE, LOCAL_RANK and MASTER_ADDR, or to run alone, RANK=0 and WORLD_SIZE=1"
    ))
}

fn check(
    rank: &NumberVariable,
    size: &NumberVariable,
    local: Option<&NumberVariable>,
    local_size: Option<&NumberVariable>,
) -> Result<()> {
    let below = |low: Option<&NumberVariable>, high: Option<&NumberVariable>| match (low, high) {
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
    const SAGEMAKER: &str = r#"SM_HOSTS=["algo-1","algo-2"] SM_CURRENT_HOST=algo-2"#;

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
    fn sagemaker_has_a_rank_on_each_host_unless_a_launcher_runs_there() {
        assert_eq!(place(SAGEMAKER), ("sagemaker", 1, 2, Some(0), Some(1)));
        assert_eq!(place(&format!("{SAGEMAKER} {TORCHRUN}")), ("torchrun", 5, 8, Some(1), Some(4)));
        assert_eq!(detect(r#"SM_HOSTS=["algo-1"]"#).unwrap(), None);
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
            (SAGEMAKER, "SM_HOSTS=algo-1,algo-2"),
            (SAGEMAKER, "SM_CURRENT_HOST=algo-3"),
            (SRUN, "SLURM_LOCALID=1"),
            (SRUN, "SLURM_NODEID=4"),
            (SRUN, "SLURM_STEP_TASKS_PER_NODE=2(x"),
        ] {
            let message = detect(&format!("{job} {change}")).unwrap_err().to_string();
            assert!(message.contains(change.split('=').next().unwrap()), "{change}: {message}");
        }
    }

    #[test]
    fn other_launchers_are_known_by_their_own_variables() {
        let hydra = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";
        let flux =
            "FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1 FLUX_JOB_NNODES=2 PMI_RANK=3 PMI_SIZE=4";
        let pals = "PALS_RANKID=3 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 PMI_RANK=3 PMI_SIZE=4";
        let jsrun = "JSM_NAMESPACE_RANK=3 JSM_NAMESPACE_SIZE=4 JSM_NAMESPACE_LOCAL_RANK=1 \
            JSM_NAMESPACE_LOCAL_SIZE=2";
        for (list, name, local_size) in [
            (hydra.to_owned(), "mpich", Some(2)),
            (format!("{SRUN} {hydra}"), "mpich", Some(2)),
            (format!("{flux} FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2 {hydra}"), "mpich", Some(2)),
            (format!("{SRUN} {pals} {flux}"), "flux", None),
            (format!("MPI_LOCALRANKID=0 {flux} FLUX_JOB_NNODES=1"), "flux", Some(4)),
            (pals.to_owned(), "pals", Some(2)),
            (jsrun.to_owned(), "jsrun", Some(2)),
            ("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_SIZE=2 CROSS_SIZE=2".into(), "deepspeed", Some(2)),
        ] {
            assert_eq!(place(&list), (name, 3, 4, Some(1), local_size), "{list}");
        }
        assert_eq!(place(&format!("{SRUN} PMI_RANK=6 PMI_SIZE=7 PALS_RANKID=6")).0, "slurm");
    }

    #[test]
    fn a_job_that_cannot_be_read_is_noticed() {
        let no_size = format!("{SRUN} MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2 PMI_ID=0");
        for list in [
            "WORLD_SIZE=2",
            "WORLD_SIZE=two",
            "NODE_RANK=1",
            "PMIX_RANK=1",
            "PALS_RANKID=0 PALS_LOCAL_SIZE=4",
            &no_size,
        ] {
            assert_eq!(detect(list).unwrap(), None);
            assert!(unreadable_job(Variables::Listed(list)).is_some(), "{list}");
        }
        assert!(unreadable_job(Variables::Listed("WORLD_SIZE=1 LOCAL_RANK=-1 SLURM_NTASKS=8")).is_none());
    }

    #[test]
    fn a_heterogeneous_step_counts_the_tasks_of_its_own_node() {
        let step = "SLURM_PROCID=2 SLURM_LOCALID=2 SLURM_NODEID=0 SLURM_GTIDS=0,1,2 SLURM_STEP_NUM_TASKS=5 \
            SLURM_STEP_TASKS_PER_NODE=2,3";
        assert_eq!(place(step), ("slurm", 2, 5, Some(2), Some(3)));
    }
}
