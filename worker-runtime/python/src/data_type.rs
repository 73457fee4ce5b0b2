//! The types of a tensor's elements, as Python names them.

use std::collections::BTreeMap;

use pyo3::prelude::*;

/// Declares the Python enum with the engine's variants, and the conversions between the two.
macro_rules! data_types {
    ($($variant:ident),*) => {
        /// The type of a tensor's elements.
        #[pyclass(frozen, eq, hash, from_py_object, module = "horovod._roundel")]
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        pub(crate) enum DataType {
            $($variant),*
        }

        impl From<DataType> for roundel_collectives::DataType {
            fn from(dtype: DataType) -> Self {
                match dtype {
                    $(DataType::$variant => Self::$variant),*
                }
            }
        }

        impl From<roundel_collectives::DataType> for DataType {
            fn from(dtype: roundel_collectives::DataType) -> Self {
                match dtype {
                    $(roundel_collectives::DataType::$variant => Self::$variant),*
                }
            }
        }
    };
}

data_types!(Bool, Uint8, Int8, Uint16, Int16, Int32, Int64, Float16, Bfloat16, Float32, Float64);

/// Every type, under the name that NumPy, PyTorch and TensorFlow all give it.
pub(crate) fn by_name() -> BTreeMap<String, DataType> {
    roundel_collectives::DataType::ALL.into_iter().map(|dtype| (dtype.to_string(), dtype.into())).collect()
}
