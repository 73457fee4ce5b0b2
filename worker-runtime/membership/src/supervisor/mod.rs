//! What an agent does with its worker's processes.
