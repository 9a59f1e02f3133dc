//! Attention as graphs of products and pointwise operations.
//!
//! cuDNN recognizes these patterns and runs each as a fused kernel. It does not recognize an equivalent graph with other
//! steps, another order or other types, so even the product with 1 must stay.

use super::graph::{BOOLEAN, FLOAT, Form, Graph, INT32, Pointwise, Reduce, Tensor};
use super::library::Outcome;

/// The tensors that a call gives addresses for.
#[derive(Clone, Copy)]
pub(super) enum Id {
    Queries = 1,
    Keys,
    Values,
    Output,
    LogSums,
    QueryLengths,
    KeyLengths,
    OutputGradient,
    QueryGradient,
    KeyGradient,
    ValueGradient,
    /// A temporary with an `f32` for each query.
    Expected,
    /// A temporary with an `f32` for each element of the queries.
    QuerySums,
    Scale,
    One,
    PaddingFill,
    CausalFill,
}

/// All that a plan depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Pattern {
    pub element: i32,
    pub is_causal: bool,
    pub has_lengths: bool,
    pub qkv: [Form; 3],
    pub output: Form,
    /// For the backward pass: those of the queries, keys, values and output.
    pub gradients: Option<[Form; 4]>,
}

/// What both passes start with.
struct Start {
    queries: Tensor,
    /// Transposed.
    keys: Tensor,
    output: Tensor,
    log_sums: Tensor,
    scale: Tensor,
    /// Of the queries and of the keys.
    lengths: [Option<Tensor>; 2],
    /// Scaled, and with the padding masked.
    scores: Tensor,
}

impl Pattern {
    pub fn build(&self, graph: &mut Graph) -> Outcome<()> {
        let start = self.start(graph)?;
        match self.gradients {
            None => self.forward(graph, &start),
            Some(gradients) => self.backward(graph, &start, gradients),
        }
    }

    fn start(&self, graph: &mut Graph) -> Outcome<Start> {
        let [batch, heads, rows, _] = self.output.sizes;
        let queries = graph.stored(Id::Queries as i64, self.element, self.qkv[0])?;
        let keys = graph.stored(Id::Keys as i64, self.element, self.qkv[1].transposed())?;
        let output = graph.stored(Id::Output as i64, self.element, self.output)?;
        let log_sums = graph.stored(Id::LogSums as i64, FLOAT, Form::dense([batch, heads, rows, 1]))?;
        let scale = graph.scalar(Id::Scale as i64)?;
        let mut lengths =
            |id: Id| self.has_lengths.then(|| graph.stored(id as i64, INT32, Form::dense([batch, 1, 1, 1])));
        let lengths = [lengths(Id::QueryLengths).transpose()?, lengths(Id::KeyLengths).transpose()?];

        let scores = graph.inner(FLOAT, Form::dense([batch, heads, rows, self.qkv[1].sizes[2]]))?;
        graph.product([queries, keys, scores], [lengths[0], lengths[1], None])?;
        let mut scores = graph.pointwise(Pointwise::Multiply, FLOAT, &[scores, scale])?;
        if let [Some(query_lengths), Some(key_lengths)] = lengths {
            let [row, column] = indices(graph, scores, INT32)?;
            let is_query = graph.pointwise(Pointwise::Less, BOOLEAN, &[row, query_lengths])?;
            let is_key = graph.pointwise(Pointwise::Less, BOOLEAN, &[column, key_lengths])?;
            let counts = graph.pointwise(Pointwise::And, BOOLEAN, &[is_query, is_key])?;
            let fill = graph.scalar(Id::PaddingFill as i64)?;
            scores = graph.pointwise(Pointwise::Select, FLOAT, &[scores, fill, counts])?;
        }
        Ok(Start { queries, keys, output, log_sums, scale, lengths, scores })
    }

    fn hide_later_keys(&self, graph: &mut Graph, start: &Start, scores: Tensor) -> Outcome<Tensor> {
        if !self.is_causal {
            return Ok(scores);
        }
        let [mut last_seen, column] = indices(graph, scores, FLOAT)?;
        if let [Some(query_lengths), Some(key_lengths)] = start.lengths {
            last_seen = graph.pointwise(Pointwise::Add, INT32, &[last_seen, key_lengths])?;
            last_seen = graph.pointwise(Pointwise::Subtract, INT32, &[last_seen, query_lengths])?;
        }
        let is_seen = graph.pointwise(Pointwise::AtLeast, BOOLEAN, &[last_seen, column])?;
        let fill = graph.scalar(Id::CausalFill as i64)?;
        graph.pointwise(Pointwise::Select, FLOAT, &[scores, fill, is_seen])
    }

    fn forward(&self, graph: &mut Graph, start: &Start) -> Outcome<()> {
        let scores = self.hide_later_keys(graph, start, start.scores)?;
        let (most, sum) =
            (graph.inner(FLOAT, start.log_sums.form)?, graph.inner(FLOAT, start.log_sums.form)?);
        graph.reduce(Reduce::Max, scores, most)?;
        let below = graph.pointwise(Pointwise::Subtract, FLOAT, &[scores, most])?;
        let exponentials = graph.pointwise(Pointwise::Exp, FLOAT, &[below])?;
        graph.reduce(Reduce::Sum, exponentials, sum)?;
        let log = graph.pointwise(Pointwise::Log, FLOAT, &[sum])?;
        graph.pointwise_into((Pointwise::Add, FLOAT, None), &[most, log], start.log_sums)?;
        let weights = graph.inner(self.element, scores.form)?;
        graph.pointwise_into((Pointwise::Divide, FLOAT, None), &[exponentials, sum], weights)?;

        let values = graph.stored(Id::Values as i64, self.element, self.qkv[2])?;
        graph.product([weights, values, start.output], [start.lengths[0], None, start.lengths[1]]).map(drop)
    }

    fn backward(&self, graph: &mut Graph, start: &Start, forms: [Form; 4]) -> Outcome<()> {
        let ([query_lengths, key_lengths], element) = (start.lengths, self.element);
        let d_output = graph.stored(Id::OutputGradient as i64, element, forms[3])?;
        let like_queries = Form::dense(self.output.sizes);

        // The weights' gradient, averaged by the weights, is that of the output times the output.
        let (terms, sum) = (graph.inner(FLOAT, like_queries)?, graph.inner(FLOAT, start.log_sums.form)?);
        graph.pointwise_into((Pointwise::Multiply, FLOAT, None), &[d_output, start.output], terms)?;
        graph.reduce(Reduce::Sum, terms, sum)?;
        let (one, expected) =
            (graph.scalar(Id::One as i64)?, graph.stored(Id::Expected as i64, FLOAT, sum.form)?);
        graph.pointwise_into((Pointwise::Multiply, FLOAT, None), &[sum, one], expected)?;

        let logs = graph.pointwise(Pointwise::Subtract, FLOAT, &[start.scores, start.log_sums])?;
        let logs = self.hide_later_keys(graph, start, logs)?;
        let weights = graph.pointwise(Pointwise::Exp, FLOAT, &[logs])?;
        let d_values = graph.stored(Id::ValueGradient as i64, element, forms[2])?;
        self.mix_queries(graph, start, [weights, d_output, d_values])?;

        let values = graph.stored(Id::Values as i64, element, self.qkv[2].transposed())?;
        let d_weights = graph.inner(FLOAT, weights.form)?;
        graph.product([d_output, values, d_weights], [query_lengths, key_lengths, None])?;
        let above = graph.pointwise(Pointwise::Subtract, FLOAT, &[d_weights, expected])?;
        let d_scores = graph.pointwise(Pointwise::Multiply, FLOAT, &[above, weights])?;
        let d_scores = graph.pointwise(Pointwise::Multiply, FLOAT, &[d_scores, start.scale])?;
        let d_keys = graph.stored(Id::KeyGradient as i64, element, forms[1])?;
        self.mix_queries(graph, start, [d_scores, start.queries, d_keys])?;

        let keys = graph.transpose(start.keys, element)?;
        let sums = graph.stored(Id::QuerySums as i64, FLOAT, like_queries)?;
        graph.product([d_scores, keys, sums], [query_lengths, None, key_lengths])?;
        let d_queries = graph.stored(Id::QueryGradient as i64, element, forms[0])?;
        graph.pointwise_into((Pointwise::Identity, FLOAT, None), &[sums], d_queries).map(drop)
    }

    /// `keys = weightsᵀ · queries`, summed over each group of heads.
    fn mix_queries(
        &self,
        graph: &mut Graph,
        start: &Start,
        [weights, queries, keys]: [Tensor; 3],
    ) -> Outcome<Tensor> {
        let (transposed, lengths) =
            (graph.transpose(weights, self.element)?, [start.lengths[1], None, start.lengths[0]]);
        let ([batch, key_heads, rows, size], heads) = (keys.form.sizes, queries.form.sizes[1]);
        if heads == key_heads {
            return graph.product([transposed, queries, keys], lengths);
        }
        let of_each_head = graph.inner(self.element, Form::dense([batch, heads, rows, size]))?;
        graph.product([transposed, queries, of_each_head], lengths)?;
        graph.reduce(Reduce::Sum, of_each_head, keys)
    }
}

/// The row and the column of each score.
fn indices(graph: &mut Graph, scores: Tensor, precision: i32) -> Outcome<[Tensor; 2]> {
    let mut along = |axis| {
        let index = graph.inner(INT32, scores.form)?;
        graph.pointwise_into((Pointwise::Index, precision, Some(axis)), &[scores], index)
    };
    Ok([along(2)?, along(3)?])
}

#[cfg(test)]
mod tests {
    use anyaccel::DeviceManager;

    use super::super::graph::{BFLOAT16, HALF};
    use super::super::library::{Cudnn, Descriptor, Value};
    use super::*;

    /// An H100 or an A100, by its compute capability.
    fn card(capability: u32) -> String {
        let (processors, shared) = if capability == 900 { (132, 232_448) } else { (108, 166_912) };
        serde_json::json!({
            "deviceVer": capability, "multiProcessorCount": processors, "maxSharedMemoryPerBlockOptin": shared,
            "warpSize": 32, "maxSharedMemoryPerBlock": 49152, "reservedSharedMemoryPerBlock": 1024,
            "maxRegistersPerSM": 65536, "regsPerBlock": 65536, "maxCtasPerSM": 32, "maxThreadsPerSM": 2048,
            "maxThreadsPerBlock": 1024, "maxBlockSize": [1024, 1024, 64], "maxGridSize": [i32::MAX, 65535, 65535],
            "totalGlobalMem": 80u64 << 30, "l2CacheSize": 40 << 20, "smClockRateKHz": 1_400_000, "memClockRateKHz": 1_500_000,
            "supportCoopLaunch": 1, "pciDeviceId": 0, "isTccDriver": 0, "cudaDeviceId": 0, "driverVer": 13000,
            "deviceName": "GPU",
        })
        .to_string()
    }

    #[test]
    #[ignore = "needs cuDNN, NVRTC and any libcuda, though no GPU"]
    fn the_real_library_has_an_engine_in_linear_memory_for_each_pattern() {
        let backend = anyaccel::manager_for("cpu").unwrap().backend();
        let cudnn = Box::leak(Box::new(Cudnn::find(backend).unwrap().unwrap()));
        for bits in 0..32 {
            let [is_causal, has_lengths, is_backward, is_grouped, is_hopper] =
                [1, 2, 4, 8, 16].map(|bit| bits & bit != 0);
            let (card, element) = if is_hopper { (card(900), BFLOAT16) } else { (card(800), HALF) };
            // SAFETY: the text names no descriptor.
            let card = unsafe { Descriptor::new(cudnn, 38, &[(2702, Value::Text(&card))]) }.unwrap();
            let [queries, keys] =
                [8, if is_grouped { 2 } else { 8 }].map(|heads| Form::dense([2, heads, 9001, 64]));
            let gradients = is_backward.then_some([queries, keys, keys, queries]);
            let pattern = Pattern {
                element,
                is_causal,
                has_lengths,
                qkv: [queries, keys, keys],
                output: queries,
                gradients,
            };
            let mut graph = Graph::new(cudnn);
            pattern.build(&mut graph).unwrap();
            let engines = graph.engines(&[], &[(204, Value::Descriptor(card.raw))]).unwrap();
            let workspace =
                engines.first().unwrap_or_else(|| panic!("no engine for {bits:05b}")).integer(303).unwrap();
            assert!(workspace < 9001 * 9001, "{bits:05b} needs {workspace} bytes");
        }
    }
}
