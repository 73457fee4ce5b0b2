//! The families of MPI libraries, and the types and operations that both name.

/// The two families of MPI libraries. A process must load one of its launcher's family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Abi {
    /// Handles are integers. MVAPICH, Intel MPI and Cray MPICH share it.
    Mpich,
    /// Handles are addresses.
    OpenMpi,
}

impl std::fmt::Display for Abi {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::Mpich => "MPICH",
            Self::OpenMpi => "Open MPI",
        })
    }
}

/// The types that MPI reduces for us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Element {
    Int32,
    Int64,
    Float32,
    Float64,
}

impl Element {
    pub(crate) fn size(self) -> usize {
        if matches!(self, Self::Int32 | Self::Float32) { 4 } else { 8 }
    }
}

/// The operations with which it reduces them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Op {
    Sum,
    Min,
    Max,
    Product,
}
