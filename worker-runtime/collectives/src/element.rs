//! The types of elements, and the operations that reduce them.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum DataType {
    Bool,
    Uint8,
    Int8,
    Uint16,
    Int16,
    Int32,
    Int64,
    Float16,
    Bfloat16,
    Float32,
    Float64,
}

impl DataType {
    /// Every type.
    pub const ALL: [Self; 11] = [
        Self::Bool,
        Self::Uint8,
        Self::Int8,
        Self::Uint16,
        Self::Int16,
        Self::Int32,
        Self::Int64,
        Self::Float16,
        Self::Bfloat16,
        Self::Float32,
        Self::Float64,
    ];

    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::Bool | Self::Uint8 | Self::Int8 => 1,
            Self::Uint16 | Self::Int16 | Self::Float16 | Self::Bfloat16 => 2,
            Self::Int32 | Self::Float32 => 4,
            Self::Int64 | Self::Float64 => 8,
        }
    }

    /// Whether it is a floating-point type.
    pub fn is_float(self) -> bool {
        self.is_half_precision() || matches!(self, Self::Float32 | Self::Float64)
    }

    /// Whether it is float16 or bfloat16.
    pub fn is_half_precision(self) -> bool {
        matches!(self, Self::Float16 | Self::Bfloat16)
    }
}

/// The name that NumPy and PyTorch use.
impl fmt::Display for DataType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// How an allreduce combines elements. Integers wrap around. On booleans, `Sum` and `Max` are
/// *or*, and the others are *and*.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReduceOp {
    /// The sum divided by the number of ranks. Integers are truncated toward zero.
    Average,
    /// The sum.
    Sum,
    /// The least element, or NaN if any is NaN.
    Min,
    /// The greatest element, or NaN if any is NaN.
    Max,
    /// The product.
    Product,
}

/// An allreduce computes `postscale × op(prescale × x)`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reduction {
    /// How elements are combined.
    pub op: ReduceOp,
    /// Applied to each rank's input.
    pub prescale: f64,
    /// Applied to the result.
    pub postscale: f64,
}

impl From<ReduceOp> for Reduction {
    fn from(op: ReduceOp) -> Self {
        Self { op, prescale: 1.0, postscale: 1.0 }
    }
}
