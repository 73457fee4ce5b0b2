//! The ways to reduce, and the engine's operations that they stand for.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use roundel_collectives::Reduction;
use roundel_engine::{Error, Operation};

use crate::data_type::DataType;

/// How the ranks' elements are combined. The numbers are Horovod's constants, which saved graphs hold.
#[pyclass(frozen, eq, hash, from_py_object, module = "horovod._roundel")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum ReduceOp {
    Average = 0,
    Sum = 1,
    Adasum = 2,
    Min = 3,
    Max = 4,
    Product = 5,
}

impl ReduceOp {
    pub(crate) fn from_constant(constant: i64) -> Option<Self> {
        let all = [Self::Average, Self::Sum, Self::Adasum, Self::Min, Self::Max, Self::Product];
        all.into_iter().find(|op| *op as i64 == constant)
    }
}

/// A reduction that computes `postscale × op(prescale × x)`. It is immutable, so build it once.
#[pyclass(frozen, eq, get_all, module = "horovod._roundel")]
#[derive(PartialEq)]
pub(crate) struct ReduceSpec {
    pub(crate) op: ReduceOp,
    pub(crate) prescale: f64,
    pub(crate) postscale: f64,
    /// The type of half precision in which an allreduce sends float32 that is in host memory.
    pub(crate) wire: Option<DataType>,
}

#[pymethods]
impl ReduceSpec {
    #[new]
    #[pyo3(signature = (op, prescale = 1.0, postscale = 1.0, wire = None))]
    fn new(op: ReduceOp, prescale: f64, postscale: f64, wire: Option<DataType>) -> PyResult<Self> {
        let is_half = matches!(wire, Some(DataType::Float16 | DataType::Bfloat16));
        if wire.is_some() && (!is_half || op == ReduceOp::Adasum) {
            return Err(PyValueError::new_err("a wire type is float16 or bfloat16, and Adasum takes none"));
        }
        Ok(Self { op, prescale, postscale, wire })
    }
}

impl ReduceSpec {
    /// `None` for Adasum, which does not work element by element.
    pub(crate) fn elementwise(&self) -> Option<Reduction> {
        let op = match self.op {
            ReduceOp::Average => roundel_collectives::ReduceOp::Average,
            ReduceOp::Sum => roundel_collectives::ReduceOp::Sum,
            ReduceOp::Min => roundel_collectives::ReduceOp::Min,
            ReduceOp::Max => roundel_collectives::ReduceOp::Max,
            ReduceOp::Product => roundel_collectives::ReduceOp::Product,
            ReduceOp::Adasum => return None,
        };
        Some(Reduction { op, prescale: self.prescale, postscale: self.postscale })
    }

    pub(crate) fn allreduce(&self) -> Operation {
        match (self.elementwise(), self.wire) {
            (Some(reduction), None) => Operation::Allreduce(reduction),
            (Some(reduction), Some(wire)) => Operation::Compressed(reduction, wire.into()),
            (None, _) => Operation::Adasum { prescale: self.prescale, postscale: self.postscale },
        }
    }

    pub(crate) fn reducescatter(&self) -> roundel_engine::Result<Operation> {
        self.elementwise().map(Operation::Reducescatter).ok_or_else(|| {
            Error::Rejected(
                "reducescatter has no Adasum. It takes AVERAGE and SUM, and Min, Max and Product.".into(),
            )
        })
    }
}
