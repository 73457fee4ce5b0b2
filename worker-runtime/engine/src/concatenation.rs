//! Several tensors in host memory as one, such as a bucket of gradients.

use roundel_collectives::Segments;

use crate::tensor::HostMemory;

/// It is copied into one buffer only for a back end or an algorithm that needs that.
pub struct Concatenation<Part> {
    parts: Vec<Part>,
    /// While there is such a copy, it holds the elements, and the parts are stale.
    gathered: Option<Vec<u8>>,
}

impl<Part: HostMemory> Concatenation<Part> {
    /// The parts must not overlap.
    pub fn new(parts: Vec<Part>) -> Self {
        Self { parts, gathered: None }
    }

    fn all_parts(&mut self) -> Segments<'_> {
        self.parts.iter_mut().map(HostMemory::bytes).collect()
    }
}

impl<Part: HostMemory> HostMemory for Concatenation<Part> {
    fn bytes(&mut self) -> &mut [u8] {
        let parts = &mut self.parts;
        self.gathered
            .get_or_insert_with(|| parts.iter_mut().map(|part| &*part.bytes()).collect::<Vec<_>>().concat())
    }

    fn length(&mut self) -> usize {
        self.parts.iter_mut().map(HostMemory::length).sum()
    }

    fn segments(&mut self) -> Option<Segments<'_>> {
        self.gathered.is_none().then(|| self.all_parts())
    }

    fn flush(&mut self) {
        if let Some(gathered) = self.gathered.take() {
            self.all_parts().write(0, &gathered);
        }
    }
}
