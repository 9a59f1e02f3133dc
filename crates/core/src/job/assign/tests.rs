use super::*;
use crate::driver::{Availability, Capabilities, DeviceDriver, DriverResult};

/// A backend that shows the cards of a visibility list.
struct Cards(&'static str, &'static str);

// SAFETY: it opens no device.
unsafe impl Driver for Cards {
    fn name(&self) -> &'static str {
        self.0
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { kind: if self.0 == "cpu" { Kind::Cpu } else { Kind::Gpu }, ..Default::default() }
    }

    fn availability(&self, _: &Settings) -> Availability {
        Availability::Available
    }

    fn devices(&self, _: &Settings) -> DriverResult<Vec<DeviceInfo>> {
        let card = |id| DeviceInfo {
            physical_id: Some(PhysicalId::new(id)),
            uuid: Some(format!("GPU-a{id}ff")),
            is_host: id == "host",
            ..Default::default()
        };
        Ok(self.1.split(',').map(card).collect())
    }

    fn open(&self, _: u32, _: &Settings) -> DriverResult<Box<dyn DeviceDriver>> {
        panic!("assigning opened a device")
    }

    fn visibility(&self) -> Vec<(String, String)> {
        vec![("MASK".into(), self.1.into())]
    }
}

const FOUR: Cards = Cards("cuda", "4,5,6,7");
const THIRD: &str = "RANK=6 WORLD_SIZE=8 LOCAL_RANK=2 LOCAL_WORLD_SIZE=4";
const TASK: &str = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=3 SLURM_STEP_TASKS_PER_NODE=4";

fn given(cards: Cards, list: &str) -> Result<Vec<u32>, String> {
    let pairs = list.split(' ').filter_map(|pair| pair.split_once('='));
    let settings = Settings::from_variables(pairs.map(|(name, value)| (name.into(), value.into())));
    assign(&cards, &settings.unwrap(), Variables::Listed(list)).map_err(|error| error.to_string())
}

#[test]
fn each_rule_comes_before_the_next() {
    let mut list = String::new();
    for (more, index) in
        [("", 0), (THIRD, 2), ("ACCELERATE_TORCH_DEVICE=cuda:1", 1), ("ANYACCEL_DEVICE=gpu:3", 3)]
    {
        list = format!("{list} {more}");
        assert_eq!(given(FOUR, &list).unwrap(), [index], "{list}");
    }
}

#[test]
fn a_runtime_for_the_host_goes_to_ranks_only_by_its_index_or_where_there_is_no_card() {
    let message = given(Cards("opencl", "0,1,host"), "LOCAL_RANK=2").unwrap_err();
    assert!(message.contains("local rank 2 has no device"), "{message}");
    assert_eq!(given(Cards("opencl", "0,1,host"), "ANYACCEL_DEVICE=opencl:2").unwrap(), [2]);
    assert_eq!(given(Cards("opencl", "host,host"), "LOCAL_RANK=1").unwrap(), [1]);
    assert_eq!(given(Cards("opencl", "host"), THIRD).unwrap(), [0]);
}

#[test]
fn an_index_for_another_backend_is_left_alone() {
    assert_eq!(given(FOUR, "ANYACCEL_DEVICE=hip:3 ACCELERATE_TORCH_DEVICE=hpu:1").unwrap(), [0]);
    assert_eq!(given(Cards("cpu", "0"), "ANYACCEL_DEVICE=gpu:3").unwrap(), [0]);
    assert_eq!(given(Cards("hip", "0,1"), "ACCELERATE_TORCH_DEVICE=cuda:1").unwrap(), [1]);
}

#[test]
fn an_index_out_of_range_gives_the_count_and_the_mask() {
    for list in ["ANYACCEL_DEVICE=cuda:256", "ACCELERATE_TORCH_DEVICE=cuda:4"] {
        let message = given(FOUR, list).unwrap_err();
        assert!(message.contains(list) && message.contains("cuda shows 4 (MASK=4,5,6,7)"), "{message}");
    }
}

#[test]
fn physical_ids_map_to_their_positions() {
    assert_eq!(given(FOUR, "ANYACCEL_ASSIGNED_IDS=6").unwrap(), [2]);
    assert_eq!(given(FOUR, "ANYACCEL_ASSIGNED_IDS=7,gpu-A4").unwrap(), [3, 0]);
    assert_eq!(given(FOUR, "ANYACCEL_ASSIGNED_IDS=4,5 ACCELERATE_TORCH_DEVICE=cuda:1").unwrap(), [1, 0]);
    assert!(given(FOUR, "ANYACCEL_ASSIGNED_IDS=0").unwrap_err().contains("is not a visible device"));
    assert!(given(FOUR, "ANYACCEL_ASSIGNED_IDS=GPU-a").unwrap_err().contains("several"));
}

#[test]
fn a_task_takes_the_devices_that_are_bound_to_it() {
    assert_eq!(given(Cards("cuda", "3"), TASK).unwrap(), [0]);
    assert_eq!(given(Cards("cuda", "6,7"), &format!("{TASK} SLURM_GPUS_PER_TASK=a100:2")).unwrap(), [0, 1]);
    assert_eq!(given(Cards("cpu", "0"), &format!("{TASK} ANYACCEL_ASSIGNED_IDS=3")).unwrap(), [0]);
}

#[test]
fn every_rank_of_a_crowded_node_fails_unless_sharing() {
    for rank in 0..8 {
        let list = format!("RANK={rank} WORLD_SIZE=8 LOCAL_RANK={rank} LOCAL_WORLD_SIZE=8");
        let message = given(FOUR, &list).unwrap_err();
        assert!(message.contains("8 local ranks") && message.contains("shows 4"), "{message}");
        assert_eq!(given(FOUR, &format!("{list} ANYACCEL_SHARE_DEVICES=1")).unwrap(), [rank % 4]);
    }
}

#[test]
fn a_missing_local_rank_is_never_guessed() {
    assert!(given(FOUR, "RANK=1 WORLD_SIZE=2").unwrap_err().contains("LOCAL_RANK"));
    assert_eq!(given(Cards("cuda", "0"), "RANK=1 WORLD_SIZE=2").unwrap(), [0]);
    assert_eq!(given(FOUR, "LOCAL_RANK=3").unwrap(), [3]);
}

#[test]
fn a_steps_own_binding_counts_and_not_its_allocations() {
    let pair = "SLURM_STEP_GPUS=6,7 SLURM_GPUS_ON_NODE=8";
    for binding in ["", "SLURMD_TRES_BIND=gpu:per_task:2", "SLURMD_TRES_BIND=gres/gpu:mask_gpu:0x3,0xc"] {
        assert_eq!(given(Cards("cuda", "6,7"), &format!("{TASK} {pair} {binding}")).unwrap(), [0, 1]);
    }
    for shared in [
        "SLURM_GPUS_PER_TASK=4 SLURM_GPUS_ON_NODE=4",
        "SLURM_GPUS_PER_TASK=4 SLURMD_TRES_BIND=gpu:none",
        "SLURM_STEP_GPUS=4,5,6,7 SLURM_GPUS_ON_NODE=4",
        "SLURM_STEP_GPUS=4,5,6,7 SLURM_GPUS_ON_NODE=16 SLURMD_TRES_BIND=gpu:closest",
    ] {
        assert_eq!(given(FOUR, &format!("{TASK} {shared}")).unwrap(), [3], "{shared}");
    }
}

#[test]
fn a_ray_worker_gets_all_its_cards_and_no_others() {
    let worker = "RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 ACCELERATE_TORCH_DEVICE";
    assert_eq!(given(FOUR, &format!("{worker}=cuda:2")).unwrap(), [2, 3]);
    assert_eq!(given(FOUR, &format!("{worker}=cuda:0")).unwrap(), [0, 1]);
    assert_eq!(given(FOUR, &format!("{worker}=cuda:1")).unwrap(), [1]);
    assert_eq!(given(FOUR, &format!("{worker}=cuda:1 ANYACCEL_ASSIGNED_IDS=5,7")).unwrap(), [1, 3]);
    assert!(given(FOUR, &format!("{worker}=cpu")).unwrap_err().contains("was granted no cuda device"));
}
