//! anyaccel's side of the rows that move data.

use std::sync::Arc;

use anyaccel::{
    Buffer, CpuManager, Device, DeviceManager, Layout, PinnedBuffer, Pod, Prefetcher, Stream, View,
};

use super::cases::{Case, Operation, Slice};
use crate::Result;
use crate::gpu;

// As in `peers/data.py`.
const PERIOD: usize = 65_521;
const WINDOWS: usize = 16;
const WINDOW: usize = 4096;
const BATCHES: usize = 8;
const DEPTH: usize = 2;

/// Bytes that are no NaN in any type.
fn pattern(bytes: usize) -> Vec<u8> {
    Vec::from_iter((0..PERIOD).map(|index| (index * index % PERIOD % 61 + 1) as u8))
        .repeat(bytes / PERIOD + 1)
}

/// The memory of all cases. Each works on the start of some of it.
pub struct Arrays {
    stream: Stream,
    src: Buffer<u8>,
    dst: Buffer<u8>,
    host_src: Vec<u8>,
    host_dst: Vec<u8>,
    pinned_src: PinnedBuffer<u8>,
    pinned_dst: PinnedBuffer<u8>,
    /// What a call has made, or has owned.
    made: Option<Buffer<u8>>,
    made_on_host: Vec<u8>,
}

pub type Call = Box<dyn FnMut(&mut Arrays) -> anyaccel::Result<()>>;

impl Arrays {
    pub fn new(device: Device, [on_device, on_host]: [usize; 2]) -> Result<Self> {
        let (stream, host_src) = (gpu::stream(device)?, pattern(on_host));
        Ok(Self {
            src: Buffer::from_slice(&pattern(on_device), &stream)?,
            dst: Buffer::new(on_device, &stream)?,
            pinned_src: PinnedBuffer::from_slice(&host_src, device)?,
            pinned_dst: PinnedBuffer::new(on_host, device)?,
            host_dst: host_src.clone(),
            host_src,
            stream,
            made: None,
            made_on_host: Vec::new(),
        })
    }

    /// Clears what the case writes, and gives its call.
    pub fn prepare(&mut self, case: &Case) -> Result<Call> {
        let bytes = case.dst_bytes;
        self.dst.slice_mut(..bytes)?.fill(0, &self.stream)?;
        (self.made, self.made_on_host) = (None, Vec::new());
        match case.operation {
            Operation::Download => self.host_dst[..bytes].fill(0),
            Operation::DownloadPinned => self.pinned_dst.write()?[..bytes].fill(0),
            Operation::UploadOwned => {
                (self.made, self.made_on_host) =
                    (Some(Buffer::zeroed(bytes, &self.stream)?), self.host_src[..bytes].to_vec());
            }
            Operation::DownloadOwned => {
                (self.made, self.made_on_host) =
                    (Some(self.src.slice(..bytes)?.clone_to(&self.stream)?), vec![0; bytes]);
            }
            _ => {}
        }
        match case.element.size {
            1 => self.call::<u8>(case),
            2 => self.call::<u16>(case),
            4 => self.call::<f32>(case),
            8 => self.call::<i64>(case),
            _ => self.call::<[f32; 3]>(case),
        }
    }

    fn call<T: Pod>(&self, case: &Case) -> Result<Call> {
        let (bytes, src_bytes) = (case.dst_bytes, case.src_bytes);
        let owned = |it: &mut Self| {
            (it.made.take().expect("`prepare` has made it"), std::mem::take(&mut it.made_on_host))
        };
        Ok(match &case.operation {
            Operation::Fill => {
                let value: T = bytemuck::pod_read_unaligned(&self.host_src[..size_of::<T>()]);
                Box::new(move |it| it.dst.slice_mut(..bytes)?.cast()?.fill(value, &it.stream))
            }
            Operation::Strided { to, from } => {
                let (to, from) = (layout(to)?, layout(from)?);
                Box::new(move |it| {
                    let src = it.src.slice(..src_bytes)?.cast::<T>()?;
                    it.dst.slice_mut(..bytes)?.cast()?.copy_strided(&to, src, &from, &it.stream)
                })
            }
            Operation::CopyFrom => {
                Box::new(move |it| it.dst.slice_mut(..bytes)?.copy_from(it.src.slice(..bytes)?, &it.stream))
            }
            Operation::Zeroed => making(move |it| Buffer::zeroed(bytes, &it.stream)),
            Operation::CloneTo => making(move |it| it.src.slice(..bytes)?.clone_to(&it.stream)),
            Operation::CloneToCpu => {
                let cpu = CpuManager::new().device(0)?;
                making(move |it| it.stream.scope(|| it.src.slice(..bytes)?.clone_to(cpu)))
            }
            Operation::FromSlice => making(move |it| Buffer::from_slice(&it.host_src[..bytes], &it.stream)),
            Operation::Upload => {
                Box::new(move |it| it.dst.slice_mut(..bytes)?.upload(&it.host_src[..bytes], &it.stream))
            }
            Operation::Download => {
                Box::new(move |it| it.src.slice(..bytes)?.download(&mut it.host_dst[..bytes], &it.stream))
            }
            Operation::ToVec => {
                Box::new(move |it| it.src.slice(..bytes)?.to_vec(&it.stream).map(|all| it.made_on_host = all))
            }
            Operation::UploadPinned => Box::new(move |it| {
                it.dst.slice_mut(..bytes)?.upload_pinned(&it.pinned_src.slice(..bytes)?, &it.stream)
            }),
            Operation::DownloadPinned => Box::new(move |it| {
                it.src.slice(..bytes)?.download_pinned(&mut it.pinned_dst.slice_mut(..bytes)?, &it.stream)
            }),
            Operation::UploadOwned | Operation::DownloadOwned => {
                let is_upload = matches!(case.operation, Operation::UploadOwned);
                Box::new(move |it| {
                    let (buffer, host) = owned(it);
                    let (buffer, host) = match is_upload {
                        true => buffer.upload_owned(host, &it.stream).join()?,
                        false => buffer.download_owned(host, &it.stream).join()?,
                    };
                    (it.made, it.made_on_host) = (Some(buffer), host);
                    Ok(())
                })
            }
            Operation::Prefetch => {
                let batch = Arc::<[u8]>::from(&self.host_src[..bytes]);
                Box::new(move |it| {
                    for batch in Prefetcher::new(vec![batch.clone(); BATCHES], DEPTH, it.stream.device())? {
                        it.made = Some(batch?);
                    }
                    Ok(())
                })
            }
        })
    }

    /// Returns when all the calls' work has run.
    pub fn repeat(&mut self, call: &mut Call, count: usize) -> anyaccel::Result<()> {
        (0..count).try_for_each(|_| call(self))?;
        if let Some(made) = self.made.as_ref().filter(|made| made.device() != self.stream.device()) {
            made.device().manager().synchronize(made.device())?;
        }
        self.stream.synchronize()
    }

    /// Of windows all over what the case has written.
    pub fn checksum(&self, case: &Case) -> Result<f64> {
        let (bytes, mut sample) = (case.dst_bytes, Vec::new());
        for start in (0..WINDOWS).map(|window| bytes * window / WINDOWS) {
            let window = start..bytes.min(start + WINDOW);
            sample.extend(match case.operation {
                Operation::Download => self.host_dst[window].to_vec(),
                Operation::DownloadPinned => self.pinned_dst.read()?[window].to_vec(),
                Operation::ToVec | Operation::DownloadOwned => self.made_on_host[window].to_vec(),
                _ => View::from(self.made.as_ref().unwrap_or(&self.dst)).slice(window)?.to_vec(None)?,
            });
        }
        Ok(sample.into_iter().zip(1..).map(|(byte, weight)| u64::from(byte) * weight).sum::<u64>() as f64)
    }
}

fn making(make: impl Fn(&Arrays) -> anyaccel::Result<Buffer<u8>> + 'static) -> Call {
    Box::new(move |it| make(it).map(|made| it.made = Some(made)))
}

fn layout(slice: &Slice) -> anyaccel::Result<Layout> {
    let mut layout = Layout::new(&slice.shape)?;
    for (axis, &[start, end, step]) in slice.slices.iter().enumerate() {
        layout = layout.slice(axis, start..end, step)?;
    }
    layout.permute(&slice.axes)
}
