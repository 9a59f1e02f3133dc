//! What a launcher's variables say about where its ranks can meet.

use super::variables::Variables;
use super::{Launcher, hydra, pals, slurm};
use crate::{Error, Result};

impl Launcher {
    /// Whether all ranks are known to be on this node.
    pub(crate) fn is_on_one_node(&self) -> bool {
        self.local_world_size == Some(self.world_size)
    }

    /// `MASTER_ADDR`, or else for a job of several nodes the one that the launcher lists first.
    pub(crate) fn meeting_host(&self, variables: Variables<'_>) -> Result<Option<String>> {
        match variables.text("MASTER_ADDR") {
            None if self.is_on_one_node() => Ok(None),
            None if self.name == "pals" => Ok(pals::first_host(variables)),
            None if self.is_placed_by_slurm(variables) => slurm::first_node(variables),
            host => Ok(host),
        }
    }

    /// Whether the nodes of the Slurm step are the job's. Hydra starts a step with a proxy on each of its nodes.
    fn is_placed_by_slurm(&self, variables: Variables<'_>) -> bool {
        let spans_nodes = variables.text("SLURM_STEP_NUM_NODES").is_some_and(|nodes| nodes != "1");
        self.name == "slurm" || (self.name == "mpich" && spans_nodes)
    }

    /// Whether this rank is the one that listens at the meeting host. That is rank 0, unless Slurm has put it
    /// on another node than the first: no variable then tells the other nodes where it is.
    pub(crate) fn listens(&self, variables: Variables<'_>) -> Result<bool> {
        let by_slurm =
            !variables.has("MASTER_ADDR") && !self.is_on_one_node() && self.is_placed_by_slurm(variables);
        match (variables.text("SLURMD_NODENAME").filter(|_| by_slurm), self.local_rank) {
            (Some(here), Some(local)) => Ok(local == 0 && slurm::first_node(variables)? == Some(here)),
            _ => Ok(self.rank == 0),
        }
    }

    /// What tells this job from others on the same nodes. It is the same on all ranks, and may be empty.
    pub(crate) fn job_id(&self, variables: Variables<'_>) -> String {
        let names: &[&str] = match self.name {
            "openmpi" | "jsrun" => &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
            "slurm" | "mpich" => &["SLURM_JOB_ID", "SLURM_STEP_ID"],
            "flux" => &["FLUX_JOB_ID"],
            "pals" => &["PALS_APID"],
            _ => &[],
        };
        let proxy = (self.name == "mpich" && self.is_on_one_node()).then(hydra::proxy).flatten();
        let parts = names.iter().filter_map(|name| variables.text(name));
        parts.chain(proxy.map(|process| process.to_string())).map(|part| part + "/").collect()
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

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: &str = "SLURM_STEP_NUM_TASKS=5 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=n[04-05]";

    fn meeting(list: &str) -> (Option<String>, bool) {
        let variables = Variables::Listed(list);
        let job = Launcher::from_variables(variables).unwrap().unwrap();
        (job.meeting_host(variables).unwrap(), job.listens(variables).unwrap())
    }

    #[test]
    fn the_first_rank_of_the_first_node_listens_wherever_rank_0_is() {
        for (rank, local, node, listens) in
            [(0, 0, "n05", false), (1, 1, "n05", false), (3, 0, "n04", true), (4, 1, "n04", false)]
        {
            let task = format!("{STEP} SLURM_PROCID={rank} SLURM_LOCALID={local} SLURMD_NODENAME={node}");
            assert_eq!(meeting(&task), (Some("n04".into()), listens));
            assert_eq!(meeting(&format!("{task} MASTER_ADDR=head")), (Some("head".into()), rank == 0));
            let under_hydra = format!("{task} PMI_RANK={rank} PMI_SIZE=5 MPI_LOCALRANKID={local}");
            assert_eq!(meeting(&under_hydra), (Some("n04".into()), listens));
        }
    }

    #[test]
    fn a_job_on_one_node_needs_no_name() {
        let task = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_GTIDS=0,1 SLURM_STEP_NODELIST=alias";
        assert_eq!(meeting(task), (None, true));
    }

    #[test]
    fn torchruns_variables_give_the_port_and_the_agent() {
        let list = "RANK=0 WORLD_SIZE=2 MASTER_PORT=29500 TORCHELASTIC_USE_AGENT_STORE=True \
            TORCHELASTIC_RESTART_COUNT=2";
        let variables = Variables::Listed(list);
        let job = Launcher::from_variables(variables).unwrap().unwrap();
        assert_eq!(job.meeting_port(variables).unwrap(), Some(29500));
        assert!(job.meeting_port(Variables::Listed("MASTER_PORT=70000")).is_err());
        assert!(job.agent_hosts_store(variables));
        assert_eq!(job.restart_count(variables).unwrap(), 2);
    }
}
