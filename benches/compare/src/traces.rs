//! Sequences of allocations and frees, for measuring how much memory an allocator holds.

/// Drops the buffer in `slot`. Unless `bytes` is 0, then allocates another on `stream` and fills its first
/// `filled` bytes on `user`.
#[repr(C)]
pub struct Step {
    pub slot: usize,
    pub bytes: usize,
    pub filled: usize,
    pub stream: usize,
    pub user: usize,
}

/// The most buffers that are alive in a trace.
pub const SLOTS: usize = 256;

pub fn peak_live(trace: &[Step]) -> usize {
    let mut live = [0; SLOTS];
    let after = |step: &Step| {
        live[step.slot] = step.bytes;
        live.iter().sum()
    };
    trace.iter().map(after).max().unwrap_or(0)
}

/// Sizes spread evenly over the powers from 512 bytes to 64 MiB. One buffer in eight is used on a second stream.
pub fn random(seed: u64) -> Vec<Step> {
    let mut random = fastrand::Rng::with_seed(seed);
    let step = |_| {
        let (slot, stream) = (random.usize(..SLOTS), random.usize(..4));
        let user = (stream + usize::from(random.u8(..8) == 0)) % 4;
        let bytes = (9.0 + 17.0 * random.f64()).exp2() as usize;
        Step { slot, bytes, filled: bytes, stream, user }
    };
    (0..5000).map(step).collect()
}

fn lengths() -> impl Iterator<Item = usize> {
    (128..=2048).step_by(32)
}

/// A transformer's steps, with lengths that grow from 128 to 2,048.
pub fn growing() -> Vec<Step> {
    transformer(lengths())
}

/// The same steps, shuffled.
pub fn mixed(seed: u64) -> Vec<Step> {
    let mut lengths: Vec<_> = lengths().collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut lengths);
    transformer(lengths)
}

/// The activations and gradients of GPT-2 small on 8 sequences, in bf16, with attention as plain products.
pub fn transformer(lengths: impl IntoIterator<Item = usize>) -> Vec<Step> {
    const BATCH: usize = 8;
    const WIDTH: usize = 768;
    const HEADS: usize = 12;
    const LAYERS: usize = 12;
    const VOCABULARY: usize = 50_257;
    let mut trace = Recorder { steps: Vec::new(), vacant: (0..SLOTS).collect() };
    for length in lengths {
        let tokens = BATCH * length;
        let (hidden, scores, weight) = (2 * tokens * WIDTH, 2 * tokens * HEADS * length, 2 * WIDTH * WIDTH);
        // Each operation: the bytes of its output, whether the backward pass needs that, and the bytes of its weights.
        let block = [
            (hidden, true, 4 * WIDTH),
            (3 * hidden, true, 3 * weight),
            (scores, false, 0),
            (scores, true, 0),
            (hidden, true, 0),
            (hidden, false, weight),
            (hidden, true, 0),
            (hidden, true, 4 * WIDTH),
            (4 * hidden, true, 4 * weight),
            (4 * hidden, true, 0),
            (hidden, false, 4 * weight),
            (hidden, true, 0),
        ];
        let logits = 2 * tokens * VOCABULARY;
        let head =
            [(hidden, true, 4 * WIDTH), (logits, false, 2 * WIDTH * VOCABULARY), (2 * logits, true, 0)];
        let operations = [&[(hidden, true, 0)][..], &block.repeat(LAYERS), &head].concat();

        let (mut saved, mut passing) = (Vec::new(), None);
        for &(bytes, is_saved, _) in &operations {
            let output = trace.allocate(bytes);
            trace.free(std::mem::replace(&mut passing, (!is_saved).then_some(output)));
            saved.push(is_saved.then_some(output));
        }
        let mut weight_gradients = Vec::new();
        for (&(bytes, _, weights), output) in operations.iter().zip(saved).rev() {
            let gradient = trace.allocate(bytes);
            weight_gradients.extend((weights > 0).then(|| trace.allocate(weights)));
            trace.free(passing.replace(gradient).into_iter().chain(output));
        }
        trace.free(passing.into_iter().chain(weight_gradients));
    }
    trace.steps
}

struct Recorder {
    steps: Vec<Step>,
    vacant: Vec<usize>,
}

impl Recorder {
    /// Only the start is filled, so that a trace's time is its allocator's.
    fn allocate(&mut self, bytes: usize) -> usize {
        let slot = self.vacant.pop().expect("a step has fewer live buffers than there are slots");
        self.steps.push(Step { slot, bytes, filled: 512, stream: 0, user: 0 });
        slot
    }

    fn free(&mut self, slots: impl IntoIterator<Item = usize>) {
        for slot in slots {
            self.steps.push(Step { slot, bytes: 0, filled: 0, stream: 0, user: 0 });
            self.vacant.push(slot);
        }
    }
}

/// Runs a trace on anyaccel, and gives the buffers that it leaves.
pub fn run(
    trace: &[Step],
    streams: &[anyaccel::Stream],
) -> anyaccel::Result<Vec<Option<anyaccel::Buffer<u8>>>> {
    let mut live = Vec::from_iter((0..SLOTS).map(|_| None));
    for step in trace {
        live[step.slot] = None;
        if step.bytes > 0 {
            let buffer = live[step.slot].insert(anyaccel::Buffer::new(step.bytes, &streams[step.stream])?);
            buffer.slice_mut(..step.filled)?.fill(1, &streams[step.user])?;
        }
    }
    Ok(live)
}
