//! Building one of cuDNN's graphs of operations, and a plan for it. The numbers are those of `cudnn_graph.h`.

use super::library::{Cudnn, Descriptor, Outcome, Raw, Value};

pub(super) const FLOAT: i32 = 0;
pub(super) const HALF: i32 = 2;
pub(super) const INT32: i32 = 4;
pub(super) const BFLOAT16: i32 = 9;
pub(super) const BOOLEAN: i32 = 11;

#[derive(Clone, Copy)]
pub(super) enum Pointwise {
    Add = 0,
    Multiply = 1,
    Divide = 6,
    Subtract = 9,
    Exp = 13,
    Log = 15,
    Identity = 21,
    AtLeast = 303,
    Less = 304,
    And = 400,
    Index = 501,
    Select = 601,
}

#[derive(Clone, Copy)]
pub(super) enum Reduce {
    Sum = 0,
    Max = 3,
}

/// The sizes and strides of sequences, heads, rows and columns.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Form {
    pub sizes: [i64; 4],
    pub strides: [i64; 4],
}

impl Form {
    pub fn dense(sizes @ [_, heads, rows, columns]: [i64; 4]) -> Self {
        Self { sizes, strides: [heads * rows * columns, rows * columns, columns, 1] }
    }

    pub fn transposed(mut self) -> Self {
        self.sizes.swap(2, 3);
        self.strides.swap(2, 3);
        self
    }
}

#[derive(Clone, Copy)]
pub(super) struct Tensor {
    raw: Raw,
    pub form: Form,
}

/// Descriptors, of which each may refer to those before it.
#[derive(Default)]
struct Descriptors(Vec<Descriptor>);

impl Drop for Descriptors {
    fn drop(&mut self) {
        while self.0.pop().is_some() {}
    }
}

pub(super) struct Graph {
    cudnn: &'static Cudnn,
    descriptors: Descriptors,
    operations: Vec<Raw>,
    /// The tensors that a call must give addresses for.
    ids: Vec<i64>,
}

/// The ids of tensors that exist only within the graph start here.
const FIRST_INNER_ID: i64 = 100;
const MOST_ENGINES: usize = 16;

impl Graph {
    pub fn new(cudnn: &'static Cudnn) -> Self {
        Self { cudnn, descriptors: Descriptors::default(), operations: Vec::new(), ids: Vec::new() }
    }

    fn add(&mut self, kind: i32, attributes: &[(i32, Value)]) -> Outcome<Raw> {
        // SAFETY: the values name only a handle that is never destroyed, and earlier descriptors of this graph.
        let made = unsafe { Descriptor::new(self.cudnn, kind, attributes) }?;
        let raw = made.raw;
        self.descriptors.0.push(made);
        Ok(raw)
    }

    fn tensor(&mut self, id: i64, element: i32, form: Form, is_scalar: bool) -> Outcome<Tensor> {
        let attributes = [
            (900, Value::Integers(&[16])), // the alignment
            (901, Value::DataType(element)),
            (902, Value::Integers(&form.sizes)),
            (903, Value::Integers(&form.strides)),
            (906, Value::Integers(&[id])),
            (907, Value::Boolean(id >= FIRST_INNER_ID)), // virtual
            (908, Value::Boolean(is_scalar)),            // passed by value
        ];
        self.ids.extend((id < FIRST_INNER_ID).then_some(id));
        Ok(Tensor { raw: self.add(17, &attributes)?, form })
    }

    /// A tensor in device memory.
    pub fn stored(&mut self, id: i64, element: i32, form: Form) -> Outcome<Tensor> {
        self.tensor(id, element, form, false)
    }

    /// An `f32` in host memory.
    pub fn scalar(&mut self, id: i64) -> Outcome<Tensor> {
        self.tensor(id, FLOAT, Form::dense([1; 4]), true)
    }

    /// A tensor that exists only within the graph.
    pub fn inner(&mut self, element: i32, form: Form) -> Outcome<Tensor> {
        self.tensor(FIRST_INNER_ID + self.descriptors.0.len() as i64, element, form, false)
    }

    /// `attributes` name the given tensors, in order.
    fn operation(
        &mut self,
        kind: i32,
        details: Option<(i32, Raw)>,
        attributes: &[i32],
        tensors: &[Option<Tensor>],
    ) -> Outcome<()> {
        let tensors =
            attributes.iter().zip(tensors).filter_map(|(&name, tensor)| Some((name, tensor.as_ref()?.raw)));
        let attributes: Vec<_> =
            tensors.chain(details).map(|(name, raw)| (name, Value::Descriptor(raw))).collect();
        let operation = self.add(kind, &attributes)?;
        self.operations.push(operation);
        Ok(())
    }

    /// `precision` is the type that it computes in. Only [`Pointwise::Index`] has an axis.
    pub fn pointwise_into(
        &mut self,
        (mode, precision, axis): (Pointwise, i32, Option<i64>),
        inputs: &[Tensor],
        output: Tensor,
    ) -> Outcome<Tensor> {
        let mut attributes = vec![(0, Value::PointwiseMode(mode as i32)), (1, Value::DataType(precision))];
        attributes.extend(axis.map(|_| (9, Value::Integers(axis.as_slice()))));
        let details = self.add(0, &attributes)?;
        let tensors: Vec<_> = [output].iter().chain(inputs).copied().map(Some).collect();
        self.operation(13, Some((750, details)), &[753, 751, 752, 758], &tensors).map(|()| output)
    }

    /// Computes in the type of its result, which has the form of the first input.
    pub fn pointwise(&mut self, mode: Pointwise, element: i32, inputs: &[Tensor]) -> Outcome<Tensor> {
        let output = self.inner(element, inputs[0].form)?;
        self.pointwise_into((mode, element, None), inputs, output)
    }

    /// `lengths` replace the sizes m, n and k for each sequence.
    pub fn product(&mut self, [a, b, c]: [Tensor; 3], [m, n, k]: [Option<Tensor>; 3]) -> Outcome<Tensor> {
        let details = self.add(18, &[(1500, Value::DataType(FLOAT))])?;
        let tensors = [Some(a), Some(b), Some(c), m, n, k];
        self.operation(19, Some((1523, details)), &[1520, 1521, 1522, 1525, 1526, 1527], &tensors).map(|()| c)
    }

    /// Reduces the axes on which the output is shorter.
    pub fn reduce(&mut self, operator: Reduce, input: Tensor, output: Tensor) -> Outcome<Tensor> {
        let details =
            self.add(21, &[(1600, Value::Reduction(operator as i32)), (1601, Value::DataType(FLOAT))])?;
        self.operation(22, Some((1612, details)), &[1610, 1611], &[Some(input), Some(output)])
            .map(|()| output)
    }

    pub fn transpose(&mut self, input: Tensor, element: i32) -> Outcome<Tensor> {
        let output = self.inner(element, input.form.transposed())?;
        self.operation(31, None, &[2200, 2201], &[Some(input), Some(output)]).map(|()| output)
    }

    /// What cuDNN's heuristic offers, best first. The attributes name the card to the graph, or to the heuristic.
    pub fn engines(
        &mut self,
        of_graph: &[(i32, Value)],
        of_heuristic: &[(i32, Value)],
    ) -> Outcome<Vec<Descriptor>> {
        let operations = std::mem::take(&mut self.operations);
        let graph = self.add(15, &[&[(801, Value::Descriptors(&operations))], of_graph].concat())?;
        self.add(
            4,
            &[&[(200, Value::HeuristicMode(3)), (201, Value::Descriptor(graph))], of_heuristic].concat(),
        )?;
        let empty = (0..MOST_ENGINES).map(|_| Descriptor::empty(self.cudnn, 3)).collect::<Outcome<_>>()?;
        self.last().descriptors(202, empty)
    }

    /// Compiles the first engine that builds.
    pub fn into_plan(mut self, handle: Raw) -> Outcome<Plan> {
        let engines = self.engines(&[(800, Value::Handle(handle))], &[])?;
        let mut refusal = "it has no engine for them".to_owned();
        for engine in engines {
            let attributes = [(400, Value::Handle(handle)), (401, Value::Descriptor(engine.raw))];
            self.descriptors.0.push(engine);
            match self.add(5, &attributes) {
                Ok(raw) => {
                    let workspace = self.last().integer(402)? as usize;
                    return Ok(Plan { raw, workspace, graph: self });
                }
                Err(cause) => refusal = cause,
            }
        }
        Err(refusal)
    }

    fn last(&self) -> &Descriptor {
        &self.descriptors.0[self.descriptors.0.len() - 1]
    }
}

pub(super) struct Plan {
    raw: Raw,
    /// In bytes.
    pub workspace: usize,
    graph: Graph,
}

// SAFETY: its pointers are to its own descriptors, which belong to no thread.
unsafe impl Send for Plan {}

impl Plan {
    /// Queues it on the handle's stream.
    ///
    /// # Safety
    /// It was made with this handle, whose device is current. `address` gives each tensor of the graph, and they and the
    /// workspace stay allocated until it has run.
    pub unsafe fn execute(&self, handle: Raw, address: impl Fn(i64) -> u64, workspace: u64) -> Outcome<()> {
        let Graph { cudnn, ids, .. } = &self.graph;
        let addresses: Vec<u64> = ids.iter().copied().map(address).collect();
        let attributes = [
            (1000, Value::Integers(ids)),
            (1001, Value::Addresses(&addresses)),
            (1003, Value::Addresses(&[workspace])),
        ];
        // SAFETY: the values name no descriptor, and the rest is passed on to the caller.
        unsafe {
            let arguments = Descriptor::new(cudnn, 16, &attributes)?;
            cudnn.check((cudnn.cudnnBackendExecute)(handle, self.raw, arguments.raw))
        }
    }
}
