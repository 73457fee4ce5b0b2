//! Checkpoints' bytes on their way between a store and Python's objects. They are never copied here.

mod buffers;
mod selection;
mod serializer;
mod source;

pub(crate) use selection::add_to;
pub(crate) use serializer::PythonSerializer;
