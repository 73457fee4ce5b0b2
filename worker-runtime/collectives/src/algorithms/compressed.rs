//! An allreduce of float32 that travels in half precision. It is converted a segment at a time, while
//! that is in the cache, and summed in float32.

use super::pairwise;
use super::partition::segments;
use crate::{DataType, Group, Mesh, Reducer, Reduction, Result};

pub(crate) fn compressed(
    mesh: &mut Mesh,
    group: Group<'_>,
    wire: DataType,
    reduction: Reduction,
    data: &mut [u8],
) -> Result<()> {
    let wide = Reducer::new(DataType::Float32, reduction, 1);
    let narrow = Reducer::new(wire, reduction, group.size());
    let mut halves = Vec::new();
    for segment in segments(data.len(), group.size() * mesh.chunk_bytes) {
        let segment = &mut data[segment];
        halves.resize(segment.len() / 2, 0);
        wide.prepare(segment);
        narrow.narrow_bytes(&mut halves, segment);
        if group.size() > 1 {
            pairwise::allreduce(mesh, group, &narrow, &mut halves)?;
        } else {
            narrow.finish(&mut halves);
        }
        narrow.widen_bytes(segment, &halves);
    }
    Ok(())
}
