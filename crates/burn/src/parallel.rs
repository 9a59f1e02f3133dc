//! Keeping the ranks' copies of a model the same.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyaccel::replicas::first_rank_to_differ;
use anyaccel::{Buffer, Communicator, DeviceManager, Error, Result};
use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::Module;
use burn::optim::GradientsParams;
use burn::tensor::kind::Basic;
use burn::tensor::{DType, Device, Tensor};

use crate::bucket::{self, Contribution};
use crate::device::gpu_of;
use crate::parameters::{Occurrence, Parameter, occurrences};
use crate::{constants, host, weights};

/// No reduction overlaps the backward pass, so smaller buckets would only be more collectives.
const BUCKET_BYTES: usize = 128 << 20;

/// Data-parallel training: every rank has a copy of the model and its own share of each batch.
///
/// Creating it gives all ranks the weights of rank 0. [`average`](Self::average) then keeps them the same.
pub struct DataParallel {
    communicator: Communicator,
    /// Without autodiff, as gradients are.
    device: Device,
    route: Route,
    /// Those that can have a gradient, each once.
    parameters: Vec<Parameter>,
    bucket_bytes: usize,
}

/// How gradients reach the communicator.
enum Route {
    Host,
    #[cfg(any(feature = "cuda", feature = "rocm"))]
    Cube(crate::cube::Gpu),
}

impl DataParallel {
    /// Joins the job that a launcher started, with buckets of 128 MiB. With no launcher it is a world of one.
    ///
    /// Call it on every rank once the model is built on `device` and loaded. Parameters are known by their ids, so
    /// [`average`](Self::average) refuses the gradients of those that are added later, or get other ids from a record.
    pub fn join<M: Module>(model: &mut M, device: &Device) -> Result<Self> {
        let (backend, index) = gpu_of(device).unwrap_or(("cpu", 0));
        let communicator = Communicator::join(anyaccel::manager_for(backend)?.device(index)?)?;
        Self::new(model, device, communicator, BUCKET_BYTES)
    }

    /// Like [`join`](Self::join), with a communicator and a bucket size of your own. A larger gradient gets a
    /// bucket to itself. Each rank needs its own thread or process.
    ///
    /// It is an error if the ranks differ in their bucket size, or in their parameters' names, shapes or types, in
    /// which are frozen or tied, or in the values of the model's plain `Tensor` fields.
    pub fn new<M: Module>(
        model: &mut M,
        device: &Device,
        communicator: Communicator,
        bucket_bytes: usize,
    ) -> Result<Self> {
        let device = device.clone().without_autodiff();
        let (route, all) = or_abort(&communicator, || {
            let all = occurrences(model);
            match all.iter().find(|occurrence| occurrence.device.clone().without_autodiff() != device) {
                Some(stray) => Err(Error::invalid(format!(
                    "the parameter {:?} is on {:?}, not on {device:?}; build the whole model there",
                    stray.parameter.path, stray.device
                ))),
                None => Ok((Route::between(&device, communicator.device()), all)),
            }
        })?;
        let parameters = (all.iter().enumerate())
            .filter(|(index, found)| found.first_with_id == *index && found.parameter.dtype.is_float())
            .map(|(_, found)| found.parameter.clone())
            .collect();
        let parallel = Self { communicator, device, route, parameters, bucket_bytes };
        let world = &parallel.communicator;
        if world.size() > 1 {
            let description =
                format!("{bucket_bytes}\n") + &String::from_iter(all.iter().map(Occurrence::describe));
            if let Some(rank) = or_abort(world, || first_rank_to_differ(world, &description))? {
                return Err(Error::invalid(format!(
                    "ranks 0 and {rank} differ in their parameters' names, shapes or types, in which are frozen or \
                     tied, or in their buckets; build the same model on every rank"
                )));
            }
            let compare = || first_rank_to_differ(world, &constants::summary(model, &parallel.device)?);
            if let Some(rank) = or_abort(world, compare)? {
                return Err(Error::invalid(format!(
                    "ranks 0 and {rank} differ in the model's plain `Tensor` fields, which burn lets nobody replace; \
                     make them frozen `Param`s, seed all ranks alike, or keep them apart with `#[module(skip)]`"
                )));
            }
            or_abort(world, || weights::broadcast(model, all, world))?;
            if parallel.goes_through_host() {
                tracing::warn!(
                    "gradients on {:?} are averaged through the host; they stay on the device only with \
                     anyaccel-burn's `cuda` or `rocm` feature, and a communicator on the same GPU",
                    parallel.device
                );
            }
        }
        Ok(parallel)
    }

    /// The communicator, for this rank's number, the number of ranks, and collectives of your own.
    pub fn communicator(&self) -> &Communicator {
        &self.communicator
    }

    /// Whether [`average`](Self::average) copies gradients to the host and back, when there are several ranks. It
    /// does unless the model is on CUDA or ROCm, this crate has that feature, and the communicator is on the same GPU.
    ///
    /// Joining then logs a warning, and ranks on several machines need MPI. The first weights always go through the host.
    /// On a GPU one kernel packs each bucket; without NVRTC or hipRTC, joining logs a warning and each gradient is one copy.
    pub fn goes_through_host(&self) -> bool {
        matches!(self.route, Route::Host)
    }

    /// This rank's share of a batch that every rank has: a run of its rows, along the first axis.
    ///
    /// It is an error if the ranks cannot have equal shares, as the mean of their gradients would then not be the
    /// batch's. To load only this rank's share, take its range from [`Communicator::shard`].
    pub fn shard<const D: usize, K: Basic>(&self, batch: Tensor<D, K>) -> Result<Tensor<D, K>> {
        let (rows, ranks) = (batch.shape().first().copied().unwrap_or(0), self.communicator.size());
        match self.communicator.shard(rows) {
            Ok(share) if !share.is_empty() => Ok(batch.narrow(0, share.start, share.len())),
            _ => Err(Error::invalid(format!(
                "a batch of {rows} rows cannot be shared equally by {ranks} ranks; \
                 give it a multiple of {ranks}, or leave out a short last batch"
            ))),
        }
    }

    /// Replaces each parameter's gradient with its mean over the ranks. Every rank calls it once for each step.
    ///
    /// A gradient that only some ranks have counts as zero on the others; one that none has stays absent. One that
    /// belongs to no parameter of the model, or differs from its parameter in shape, type or device, is an error,
    /// also in a world of one.
    ///
    /// It blocks until the means have arrived, as burn could not tell a failed collective's output from a good one.
    /// After an error `gradients` is as it was, and the other ranks fail too.
    pub fn average(&self, gradients: &mut GradientsParams) -> Result<()> {
        match self.communicator.size() {
            1 => or_abort(&self.communicator, || self.contributions(gradients).map(drop)),
            _ => self.__average(gradients),
        }
    }

    /// Does the work of `average` also in a world of one, for the benchmark. It may change in any release.
    #[doc(hidden)]
    pub fn __average(&self, gradients: &mut GradientsParams) -> Result<()> {
        let (all, means) = or_abort(&self.communicator, || {
            let all = self.contributions(gradients)?;
            self.means(&all).map(|means| (all, means))
        })?;
        for (parameter, mean) in means {
            (parameter.set_gradient)(gradients, parameter.id, mean);
        }
        match &self.route {
            Route::Host => drop(all),
            #[cfg(any(feature = "cuda", feature = "rocm"))]
            Route::Cube(gpu) => gpu.discard(all.into_iter().filter_map(|(_, gradient)| gradient).collect()),
        }
        Ok(())
    }

    fn means<'a>(&self, all: &[Contribution<'a>]) -> Result<Vec<(&'a Parameter, DispatchTensor)>> {
        if all.is_empty() {
            return Ok(Vec::new());
        }
        let stream = self.communicator.stream();
        // Which gradients exist is learned along with their means, which saves a round.
        let has = all.iter().flat_map(|(_, gradient)| f32::from(gradient.is_some()).to_ne_bytes());
        let mut holders = Buffer::from_slice(&Vec::from_iter(has), stream)?;
        let trained = all.iter().filter(|(parameter, _)| parameter.is_trained).cloned().collect();
        let mut of_trained = self.reduce(trained, Some(&mut holders))?.into_iter();
        let holders = holders.slice(..)?.cast::<f32>()?.to_vec(stream)?;

        let (mut means, mut unfrozen) = (Vec::new(), Vec::new());
        for ((parameter, gradient), holders) in all.iter().zip(holders) {
            let mean = if parameter.is_trained { of_trained.next() } else { None };
            match mean {
                _ if holders == 0.0 => {}
                Some(mean) => means.push((*parameter, mean)),
                None => unfrozen.push((*parameter, gradient.clone())),
            }
        }
        // What was frozen at the start travels only if it has a gradient after all.
        if !unfrozen.is_empty() {
            let parameters = Vec::from_iter(unfrozen.iter().map(|(parameter, _)| *parameter));
            means.extend(parameters.into_iter().zip(self.reduce(unfrozen, None)?));
        }
        Ok(means)
    }

    /// Every parameter that is not empty, with its checked gradient.
    fn contributions(&self, gradients: &GradientsParams) -> Result<Vec<Contribution<'_>>> {
        let with_gradient = |parameter: &Parameter| (parameter.gradient)(gradients, parameter.id);
        let mut all =
            Vec::from_iter(self.parameters.iter().map(|parameter| (parameter, with_gradient(parameter))));
        let mut unknown = gradients.len();
        for (parameter, gradient) in &all {
            let Some(gradient) = gradient else { continue };
            let found = (gradient.shape(), gradient.dtype(), gradient.device());
            let expected = (&parameter.shape, parameter.dtype, self.device.as_dispatch());
            if (&found.0, found.1, &found.2) != expected {
                return Err(Error::invalid(format!(
                    "the gradient of {:?} has the shape, type and device {found:?}, but its parameter had \
                     {expected:?} when the ranks joined",
                    parameter.path
                )));
            }
            unknown -= 1;
        }
        if unknown > 0 {
            return Err(Error::invalid(format!(
                "{unknown} of the gradients belong to no parameter that the model had when the ranks joined; \
                 load records and add layers first, as they bring new ids"
            )));
        }
        all.retain(|(parameter, _)| parameter.bytes() > 0);
        Ok(all)
    }

    /// The mean of each contribution, once it has arrived. `extra` holds `f32`s that are averaged with them.
    fn reduce(
        &self,
        contributions: Vec<Contribution<'_>>,
        extra: Option<&mut Buffer<u8>>,
    ) -> Result<Vec<DispatchTensor>> {
        let (buckets, stream) =
            (bucket::lay_out(contributions, self.bucket_bytes), self.communicator.stream());
        let start = |buffers: &mut [Buffer<u8>]| {
            let typed = buckets.iter().map(|bucket| bucket.dtype).zip(buffers);
            let mut typed = Vec::from_iter(typed.chain(extra.map(|extra| (DType::F32, extra))));
            bucket::start_averaging(&self.communicator, &mut typed)
        };
        match &self.route {
            Route::Host => host::reduce(&buckets, &self.device, stream, start),
            #[cfg(any(feature = "cuda", feature = "rocm"))]
            Route::Cube(gpu) => gpu.reduce(&buckets, stream, start),
        }
    }
}

impl Route {
    fn between(device: &Device, communicator: anyaccel::Device) -> Self {
        match gpu_of(device) == Some((communicator.manager().name(), communicator.index())) {
            #[cfg(any(feature = "cuda", feature = "rocm"))]
            true => crate::cube::Gpu::open(device, communicator).map_or(Self::Host, Self::Cube),
            _ => Self::Host,
        }
    }
}

/// A rank that fails alone would leave the others waiting until their deadline. burn fails by panicking.
fn or_abort<T>(communicator: &Communicator, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(Error::host(format!("burn panicked: {}", text.unwrap_or("no message"))))
    });
    outcome.inspect_err(|_| communicator.abort())
}

impl fmt::Debug for DataParallel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DataParallel")
            .field("communicator", &self.communicator)
            .field("goes_through_host", &self.goes_through_host())
            .finish_non_exhaustive()
    }
}
