//! These run on the assigned device. A test of several ranks starts them as threads on the CPU; under a launcher,
//! where the tests must run one at a time, each process is one rank.

use std::time::Duration;

use anyaccel::{Communicator, CommunicatorId, CommunicatorOptions, DeviceManager, Error, Launcher, Result};
use anyaccel_burn::{DataParallel, assigned_device, device_for};
use burn::module::{Module, Param, ParamId, RunningState};
use burn::optim::{GradientsParams, SgdConfig};
use burn::tensor::{Bool, DType, Device, Int, Tensor, TensorData};

const BUCKET: usize = 1 << 20;

fn options() -> CommunicatorOptions {
    Communicator::options().timeout(Duration::from_secs(60))
}

fn on_two_threads(run: impl Fn(Communicator) + Sync) {
    let cpu = anyaccel::CpuManager::new().device(0).unwrap();
    let id = CommunicatorId::new(cpu).unwrap();
    std::thread::scope(|scope| {
        for rank in 0..2 {
            let (id, run) = (&id, &run);
            scope.spawn(move || run(options().with_id(cpu, id, rank, 2).unwrap()));
        }
    });
}

fn on_two_ranks(test: impl Fn(u32, Communicator, &Device) -> Result<()> + Sync) {
    let run = |world: Communicator| {
        assert_eq!(world.size(), 2);
        let device = device_for(world.device()).unwrap().autodiff();
        test(world.rank().get(), world, &device).unwrap();
    };
    match Launcher::detect().unwrap() {
        Some(_) => run(options().join(anyaccel::manager().unwrap().assigned_device().unwrap()).unwrap()),
        None => on_two_threads(run),
    }
}

/// `first`, `first + 1` and so on.
fn counting<const D: usize>(first: u32, shape: [usize; D], dtype: DType, device: &Device) -> Tensor<D> {
    let values = (first..).take(shape.iter().product()).map(|value| value as f32).collect();
    Tensor::from_data(TensorData::new(values, shape), (device, dtype))
}

fn from(first: u32, len: usize) -> Vec<f32> {
    (first..).take(len).map(|value| value as f32).collect()
}

fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data().iter().collect()
}

fn weight<const D: usize>(first: u32, shape: [usize; D], device: &Device) -> Param<Tensor<D>> {
    Param::from_tensor(counting(first, shape, DType::F32, device))
}

/// The gradients of `weights`, whose mean over two ranks counts from 1.
fn gradients_of<'a>(rank: u32, weights: impl IntoIterator<Item = &'a Param<Tensor<2>>>) -> GradientsParams {
    let mut gradients = GradientsParams::new();
    for weight in weights {
        gradients
            .register(weight.id, counting(2 * rank, weight.dims(), weight.dtype(), &weight.device().inner()));
    }
    gradients
}

fn found(gradients: &GradientsParams, weight: &Param<Tensor<2>>) -> Option<Vec<f32>> {
    let gradient = gradients.get::<2>(weight.id)?;
    assert_eq!((gradient.dims(), gradient.dtype()), (weight.dims(), weight.dtype()));
    Some(values(gradient))
}

fn message<T>(outcome: Result<T>) -> String {
    outcome.err().expect("it should fail").to_string()
}

#[test]
fn one_rank_keeps_its_batch_and_its_gradients() -> Result<()> {
    let device = assigned_device()?.autodiff();
    let mut model = weight(7, [2, 3], &device);
    let parallel = DataParallel::join(&mut model, &device)?;
    assert_eq!(parallel.goes_through_host(), anyaccel::manager()?.name() == "cpu");
    assert_eq!(values(parallel.shard(model.val())?), from(7, 6));
    let mut gradients = gradients_of(0, [&model]);
    parallel.average(&mut gradients)?;
    assert_eq!(found(&gradients, &model), Some(from(0, 6)));
    Ok(())
}

#[test]
fn one_rank_refuses_what_several_would() -> Result<()> {
    let device = assigned_device()?.autodiff();
    let mut model = weight(0, [2, 3], &device);
    let (id, plain) = (model.id, model.val().inner());
    for (id, gradient) in [(ParamId::new(), plain.clone()), (id, plain.transpose())] {
        let parallel = DataParallel::join(&mut model, &device)?;
        let mut gradients = GradientsParams::new();
        gradients.register(id, gradient);
        assert!(matches!(parallel.average(&mut gradients), Err(Error::InvalidArgument { .. })));
        assert_eq!(gradients.len(), 1);
    }
    Ok(())
}

#[derive(Module, Debug)]
struct EveryKind {
    trained: Param<Tensor<2>>,
    frozen: Param<Tensor<1>>,
    half: Param<Tensor<1>>,
    running: RunningState<Tensor<1>>,
    indices: Param<Tensor<1, Int>>,
    mask: Param<Tensor<1, Bool>>,
}

#[test]
fn ranks_start_with_every_tensor_of_rank_0() {
    on_two_ranks(|rank, world, device| {
        let mut model = EveryKind {
            trained: weight(rank, [3, 5], device),
            frozen: weight(10 + rank, [4], device).set_require_grad(false),
            half: Param::from_tensor(counting(20 + rank, [3], DType::F16, device)),
            running: RunningState::new(counting(30 + rank, [2], DType::F32, device)),
            indices: Param::initialized(ParamId::new(), Tensor::from_data([rank as i32, -5], device)),
            mask: Param::initialized(ParamId::new(), Tensor::from_data([rank == 0, rank == 1], device)),
        };
        let id = model.trained.id;
        DataParallel::new(&mut model, device, world, BUCKET)?;
        assert_eq!((values(model.trained.val()), model.trained.id), (from(0, 15), id));
        assert_eq!(values(model.frozen.val()), from(10, 4));
        assert_eq!((values(model.half.val()), model.half.dtype()), (from(20, 3), DType::F16));
        assert_eq!(values(model.running.value()), from(30, 2));
        assert!(model.indices.val().into_data().iter::<i32>().eq([0, -5]));
        assert!(model.mask.val().into_data().iter::<bool>().eq([true, false]));
        assert!(model.trained.is_require_grad() && !model.frozen.is_require_grad());
        Ok(())
    });
}

#[test]
fn ranks_start_with_the_quantized_weights_of_rank_0() {
    on_two_ranks(|rank, world, device| {
        let plain = device.clone().inner();
        let scheme = plain.settings().quantization.scheme;
        let quantized = |first| counting(first, [4, 32], DType::F32, &plain).quantize_dynamic(&scheme);
        let mut model = Param::initialized(ParamId::new(), quantized(100 * rank));
        DataParallel::new(&mut model, device, world, BUCKET)?;
        assert_eq!(model.dtype(), quantized(0).dtype());
        assert_eq!(values(model.val().dequantize()), values(quantized(0).dequantize()));
        Ok(())
    });
}

#[test]
fn ranks_keep_gradient_checkpointing() {
    on_two_ranks(|rank, world, device| {
        let device = device.clone().gradient_checkpointing();
        let mut model = weight(rank, [2, 2], &device);
        DataParallel::new(&mut model, &device, world, BUCKET)?;
        assert_eq!(model.gradient_checkpointing_strategy(), device.gradient_checkpointing_strategy());
        Ok(())
    });
}

#[test]
fn ranks_average_every_type_in_many_buckets() {
    on_two_ranks(|rank, world, device| {
        let types = [DType::F32, DType::F16, DType::BF16, DType::F64];
        let shapes = [[1, 1], [3, 5], [7, 33], [2, 64], [5, 1], [0, 3]];
        let all = shapes.into_iter().flat_map(|shape| types.map(|dtype| counting(0, shape, dtype, device)));
        let mut model = Vec::from_iter(all.map(Param::from_tensor));
        let parallel = DataParallel::new(&mut model, device, world, 1024)?;
        let mut gradients = gradients_of(rank, &model);
        parallel.average(&mut gradients)?;
        for weight in &model {
            assert_eq!(found(&gradients, weight), Some(from(1, weight.shape().num_elements())));
        }
        Ok(())
    });
}

#[test]
fn ranks_average_gradients_of_many_pieces() {
    on_two_ranks(|rank, world, device| {
        let shapes = [[1, 16_384], [1, 50_003], [1, 16_385], [3, 20_001], [301, 197], [999, 36]];
        let mut model = Vec::from_iter(shapes.map(|shape| weight(0, shape, device)));
        let parallel = DataParallel::new(&mut model, device, world, BUCKET)?;
        let mut gradients = gradients_of(rank, &model);
        parallel.average(&mut gradients)?;
        for weight in &model {
            assert!(found(&gradients, weight) == Some(from(1, weight.shape().num_elements())));
        }
        Ok(())
    });
}

#[test]
fn ranks_average_views_and_leave_shared_memory_alone() {
    on_two_ranks(|rank, world, device| {
        let mut model = Vec::from_iter((0..6).map(|_| weight(0, [6, 20], device)));
        let parallel = DataParallel::new(&mut model, device, world, BUCKET)?;
        let plain = device.clone().inner();
        let shared = counting(2 * rank, [6, 20], DType::F32, &plain);
        let views = |first: u32, shared: &Tensor<2>| {
            [
                shared.clone(),
                shared.clone(),
                counting(first, [20, 6], DType::F32, &plain).transpose(),
                counting(first, [1, 20], DType::F32, &plain).expand([6, 20]),
                counting(first, [9, 50], DType::F32, &plain).narrow(0, 2, 6).narrow(1, 3, 20),
                // With fusion, this is not yet computed.
                shared.clone() * 3.0 + 1.0,
            ]
        };
        let mut gradients = GradientsParams::new();
        model
            .iter()
            .zip(views(2 * rank, &shared))
            .for_each(|(weight, view)| gradients.register(weight.id, view));
        parallel.average(&mut gradients)?;
        for (weight, mean) in model.iter().zip(views(1, &counting(1, [6, 20], DType::F32, &plain))) {
            assert_eq!(found(&gradients, weight), Some(values(mean)));
        }
        assert_eq!(values(shared), from(2 * rank, 120));

        // Work in place on one mean leaves its neighbours in the bucket as they are.
        assert_eq!(values(gradients.remove::<2>(model[0].id).unwrap() + 5.0), from(6, 120));
        assert_eq!(values(gradients.remove::<2>(model[1].id).unwrap() + 2.0), from(3, 120));
        Ok(())
    });
}

#[test]
fn ranks_wait_for_busy_streams_and_keep_earlier_means() {
    on_two_ranks(|rank, world, device| {
        // Long enough on a GPU that the last sum is still to run when the host gets to the average.
        let (len, sums) = if world.device().manager().name() == "cpu" { (100, 2) } else { (1 << 28, 100) };
        let mut model = weight(0, [4, 25], device);
        let parallel = DataParallel::new(&mut model, device, world, BUCKET)?;
        let plain = device.clone().inner();
        let late = |step: u32| {
            let mut large = Tensor::<1>::full([len], 2 * rank + step, &plain);
            for _ in 0..sums {
                large = large + 1.0;
                plain.flush().unwrap();
            }
            large.narrow(0, 0, 100).reshape([4, 25]) + 0.0
        };
        let mut steps = Vec::new();
        for step in 0..6 {
            let mut gradients = GradientsParams::new();
            // Each thread has a stream of its own.
            let on_another = || std::thread::scope(|scope| scope.spawn(|| late(step)).join().unwrap());
            gradients.register(model.id, if step % 2 == 0 { late(step) } else { on_another() });
            parallel.average(&mut gradients)?;
            steps.push(gradients);
        }
        for (step, gradients) in (0..).zip(&steps) {
            assert_eq!(found(gradients, &model), Some(vec![(1 + step + sums) as f32; 100]));
        }
        Ok(())
    });
}

#[test]
fn ranks_count_a_missing_gradient_as_zero_unless_all_lack_it() {
    on_two_ranks(|rank, world, device| {
        let mut model =
            Vec::from_iter((0..5).map(|index| weight(0, [1, 2], device).set_require_grad(index < 3)));
        let parallel = DataParallel::new(&mut model, device, world, BUCKET)?;
        // These leave other values in the memory that the next buckets get.
        parallel.average(&mut gradients_of(rank, &model))?;
        // The fourth was frozen at the start.
        let held: &[usize] = if rank == 0 { &[0] } else { &[2, 3] };
        let mut gradients = gradients_of(rank, held.iter().map(|&index| &model[index]));
        parallel.average(&mut gradients)?;
        let means = Vec::from_iter(model.iter().map(|weight| found(&gradients, weight)));
        assert_eq!(means, [Some(vec![0.0, 0.5]), None, Some(vec![1.0, 1.5]), Some(vec![1.0, 1.5]), None]);
        Ok(())
    });
}

#[test]
fn ranks_add_up_the_gradients_of_tied_weights() {
    on_two_ranks(|rank, world, device| {
        let tied = weight(rank, [1, 2], device);
        // It has the same id, as a layer that was cloned and then changed has.
        let changed = tied.clone().map(|_| counting(5 + rank, [1, 2], DType::F32, device));
        let mut model = vec![tied.clone(), tied, changed];
        let parallel = DataParallel::new(&mut model, device, world, BUCKET)?;
        assert_eq!(
            Vec::from_iter(model.iter().flat_map(|weight| values(weight.val()))),
            [0., 1., 0., 1., 5., 6.]
        );
        let loss = (model[0].val() * (2 * rank) + model[1].val() * 10.0).sum();
        let mut gradients = GradientsParams::from_grads(loss.backward(), &model);
        parallel.average(&mut gradients)?;
        assert_eq!(found(&gradients, &model[0]), Some(vec![11.0; 2]));
        Ok(())
    });
}

#[derive(Module, Debug)]
struct Forwards {
    first: Param<Tensor<2>>,
    second: Param<Tensor<2>>,
}

#[derive(Module, Debug)]
struct Backwards {
    second: Param<Tensor<2>>,
    first: Param<Tensor<2>>,
}

#[test]
fn ranks_match_parameters_by_name_and_not_by_order() {
    on_two_ranks(|rank, world, device| {
        let (first, second) = (weight(rank, [1, 2], device), weight(10 + rank, [1, 2], device));
        let (parallel, first, second) = if rank == 0 {
            let mut model = Forwards { first, second };
            (DataParallel::new(&mut model, device, world, BUCKET)?, model.first, model.second)
        } else {
            let mut model = Backwards { second, first };
            (DataParallel::new(&mut model, device, world, BUCKET)?, model.first, model.second)
        };
        assert_eq!((values(first.val()), values(second.val())), (from(0, 2), from(10, 2)));
        let mut gradients = gradients_of(rank, [&first]);
        parallel.average(&mut gradients)?;
        assert_eq!((found(&gradients, &first), found(&gradients, &second)), (Some(from(1, 2)), None));
        Ok(())
    });
}

#[test]
fn ranks_whose_models_differ_are_refused() {
    on_two_ranks(|rank, world, device| {
        let usual = || weight(rank, [2, 3], device);
        let tied = usual();
        let differences = [
            (vec![usual(), weight(1, [3, 2], device)], BUCKET),
            (vec![usual(), Param::from_tensor(counting(1, [2, 3], DType::F16, device))], BUCKET),
            (vec![usual(), usual().set_require_grad(false)], BUCKET),
            (vec![tied.clone(), tied], BUCKET),
            (vec![usual()], BUCKET),
            (vec![usual(), usual()], 1),
        ];
        for odd in differences {
            let (mut model, bucket) = if rank == 1 { odd } else { (vec![usual(), usual()], BUCKET) };
            let refusal = message(DataParallel::new(&mut model, device, world.split(0, 0)?, bucket));
            assert!(refusal.contains("ranks 0 and 1 differ"), "{refusal}");
            assert_eq!(values(model[0].val()), from(rank, 6));
        }
        Ok(())
    });
}

#[derive(Module, Debug)]
struct WithConstants {
    trained: Param<Tensor<2>>,
    running: RunningState<Tensor<1>>,
    projections: Vec<Tensor<2>>,
    indices: Tensor<1, Int>,
    #[module(skip)]
    own: Tensor<1>,
}

#[test]
fn ranks_whose_plain_tensors_differ_are_refused() {
    on_two_ranks(|rank, world, device| {
        let model_with = |first: u32, index: u32| WithConstants {
            trained: weight(rank, [2, 3], device),
            running: RunningState::new(counting(7 + rank, [2], DType::F32, device)),
            projections: vec![counting(first, [2, 2], DType::F32, device)],
            indices: Tensor::from_data([index as i32], device),
            own: counting(rank, [1], DType::F32, device),
        };
        for mut model in [model_with(rank, 0), model_with(0, rank)] {
            let refusal = message(DataParallel::new(&mut model, device, world.split(0, 0)?, BUCKET));
            assert!(refusal.contains("ranks 0 and 1 differ in the model's plain"), "{refusal}");
            assert_eq!(values(model.running.value()), from(7 + rank, 2));
        }
        let mut model = model_with(3, 3);
        DataParallel::new(&mut model, device, world, BUCKET)?;
        assert_eq!((values(model.running.value()), values(model.own)), (from(7, 2), from(rank, 1)));
        Ok(())
    });
}

/// Rank 1 spoils its gradients. Both ranks must fail, and keep what they had.
fn both_fail(spoil: fn(&mut GradientsParams, &Param<Tensor<2>>, &DataParallel), cause: &str) {
    on_two_ranks(|rank, world, device| {
        let mut model = vec![weight(0, [2, 3], device), weight(0, [2, 3], device)];
        let parallel = DataParallel::new(&mut model, device, world, BUCKET)?;
        let mut gradients = gradients_of(rank, &model);
        // Rank 0 may yet be leaving this when the abort comes.
        let _ = parallel.communicator().barrier();
        if rank == 1 {
            spoil(&mut gradients, &model[1], &parallel);
        }
        let failure = message(parallel.average(&mut gradients));
        assert!(failure.contains(if rank == 1 { cause } else { "aborted" }), "{failure}");
        assert_eq!(found(&gradients, &model[0]), Some(from(2 * rank, 6)));
        Ok(())
    });
}

#[test]
fn ranks_fail_together_after_an_abort() {
    both_fail(|_, _, parallel| parallel.communicator().abort(), "aborted");
}

#[test]
fn ranks_fail_together_on_a_gradient_with_an_unknown_id() {
    both_fail(|all, weight, _| all.register(ParamId::new(), weight.val().inner()), "belong to no parameter");
}

#[test]
fn ranks_fail_together_on_a_gradient_of_another_shape() {
    both_fail(
        |all, weight, _| all.register(weight.id, weight.val().inner().transpose()),
        "gradient of \"1\"",
    );
}

#[test]
fn ranks_fail_together_when_burn_panics() {
    both_fail(|all, weight, _| all.register(weight.id, weight.val().inner().reshape([6])), "burn panicked");
}

#[test]
fn ranks_with_shares_of_a_batch_take_the_step_of_the_whole() {
    on_two_ranks(|rank, world, device| {
        let mut model = weight(rank, [1, 2], device);
        let parallel = DataParallel::new(&mut model, device, world, BUCKET)?;
        let batch = counting(0, [4, 2], DType::F32, device);
        let uneven = parallel.shard(batch.clone().narrow(0, 0, 3));
        assert!(matches!(uneven, Err(Error::InvalidArgument { reason, .. }) if reason.contains("3 rows")));
        let share = parallel.shard(batch)?;
        assert_eq!(values(share.clone()), from(4 * rank, 4));
        let mut gradients = GradientsParams::from_grads((share * model.val()).mean().backward(), &model);
        parallel.average(&mut gradients)?;
        let model = SgdConfig::new().init().step(1.0, model, gradients);
        assert_eq!(values(model.val()), [0.0 - 12.0 / 8.0, 1.0 - 16.0 / 8.0]);
        Ok(())
    });
}

#[test]
fn threads_go_through_the_host_when_the_communicator_is_there() -> Result<()> {
    let device = assigned_device()?.autodiff();
    on_two_threads(|world| {
        let rank = world.rank().get();
        let mut model = weight(rank, [3, 5], &device);
        let parallel = DataParallel::new(&mut model, &device, world, BUCKET).unwrap();
        assert!(parallel.goes_through_host());
        let mut gradients = gradients_of(rank, [&model]);
        parallel.average(&mut gradients).unwrap();
        assert_eq!(found(&gradients, &model), Some(from(1, 15)));
    });
    Ok(())
}
