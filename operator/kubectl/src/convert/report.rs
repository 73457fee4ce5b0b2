//! What a conversion leaves behind, a sentence each.

use super::expansion;

#[derive(Default)]
pub struct Report {
    notes: Vec<String>,
    obstacles: Vec<String>,
}

impl Report {
    /// For a change after which the job computes the same, on as many ranks, with the same files.
    pub fn note(&mut self, sentence: impl Into<String>) {
        self.notes.push(sentence.into());
    }

    /// For any other change. It fails the conversion, which goes on only to find the other obstacles.
    pub fn obstacle(&mut self, sentence: impl Into<String>) {
        self.obstacles.push(sentence.into());
    }

    /// The list of notes, or as the error that of obstacles. Each entry starts a line.
    pub fn finish(self) -> Result<String, String> {
        let list = |sentences: &[String]| {
            sentences.iter().map(|sentence| format!("\n  - {}", expansion::show(sentence))).collect()
        };
        if self.obstacles.is_empty() { Ok(list(&self.notes)) } else { Err(list(&self.obstacles)) }
    }
}
