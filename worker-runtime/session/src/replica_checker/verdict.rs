//! What follows from all ranks' findings. There is no I/O here.

use std::collections::HashMap;

use super::finding::{Difference, Finding};

const MAX_NAMED_RANKS: usize = 4;

/// The first rank of the largest group that has one digest. Ranks that have no say have no digest.
pub(super) fn most_agreed_with(digests: &[Option<u32>]) -> usize {
    let mut counts = HashMap::<_, usize>::new();
    for digest in digests.iter().flatten() {
        *counts.entry(digest).or_default() += 1;
    }
    let count_of = |rank: &usize| digests[*rank].map_or(0, |digest| counts[&digest]);
    (0..digests.len()).rev().max_by_key(count_of).unwrap_or_default()
}

/// How the ranks stand to one of them. It is the same on all.
pub(super) struct Verdict {
    pub(super) reference: usize,
    /// How many ranks have a say.
    pub(super) voters: usize,
    /// By rank.
    pub(super) findings: Vec<Option<Finding>>,
    /// The keys of the weights that differ on some rank, and should not.
    pub(super) weights: Vec<String>,
    /// Those of frozen weights that differ in several elements, which only the script can have done.
    pub(super) written_by_rank: Vec<String>,
}

impl Verdict {
    pub(super) fn difference_of(&self, rank: usize) -> Option<Difference> {
        self.findings[rank].as_ref().map(|finding| finding.difference)
    }

    pub(super) fn worst(&self) -> Option<Difference> {
        self.findings.iter().flatten().map(|finding| finding.difference).max()
    }

    pub(super) fn is_faulty(&self, rank: usize) -> bool {
        self.difference_of(rank).is_some_and(Difference::is_fault)
    }

    pub(super) fn faulty_ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.findings.len()).filter(|rank| self.is_faulty(*rank))
    }

    /// Whether more than half of the ranks hold what the reference does, but for rounding.
    pub(super) fn has_majority(&self) -> bool {
        2 * self.faulty_ranks().count() < self.voters
    }

    /// Sentences on the faulty ranks, or if there are none on those that have rounded differently.
    pub(super) fn describe(&self, step: u64) -> String {
        let has_fault = self.worst().is_some_and(Difference::is_fault);
        let mut named: Vec<_> = (self.findings.iter().enumerate())
            .filter_map(|(rank, finding)| Some((rank, finding.as_ref()?)))
            .filter(|(_, finding)| finding.difference.is_fault() == has_fault)
            .collect();
        named.sort_by_key(|(_, finding)| std::cmp::Reverse(finding.difference));
        let sentence = |(rank, Finding { description, .. }): &(usize, &Finding)| {
            format!("At step {step}, rank {rank} differs from rank {}: {description}.", self.reference)
        };
        let mut sentences: Vec<_> = named.iter().take(MAX_NAMED_RANKS).map(sentence).collect();
        if named.len() > MAX_NAMED_RANKS {
            sentences.push(format!("In all, {} ranks differ.", named.len()));
        }
        sentences.join(" ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(voters: usize, differences: &[Option<Difference>]) -> Verdict {
        let finding = |difference| Finding { difference, description: format!("{difference:?}") };
        let findings = differences.iter().map(|each| each.map(finding)).collect();
        Verdict { reference: 0, voters, findings, weights: Vec::new(), written_by_rank: Vec::new() }
    }

    #[test]
    fn the_reference_is_the_first_of_the_largest_group_and_never_a_rank_with_no_say() {
        assert_eq!(most_agreed_with(&[Some(1), Some(2), Some(2)]), 1);
        assert_eq!(most_agreed_with(&[Some(1), Some(2), None, None]), 0);
    }

    #[test]
    fn a_majority_is_more_than_half_of_the_ranks_that_have_a_say() {
        let (odd, rounded) = (Some(Difference::OneElement), Some(Difference::RoundedWeights));
        assert!(verdict(3, &[None, odd, rounded]).has_majority());
        assert!(!verdict(2, &[None, odd, None]).has_majority());
        assert!(!verdict(4, &[None, odd, odd, None]).has_majority());
    }

    #[test]
    fn faults_are_named_without_rounding_and_only_the_first_few() {
        let mut differences = vec![None, Some(Difference::RoundedWeights)];
        differences.extend([Some(Difference::Weights); 4].into_iter().chain([Some(Difference::Setting)]));
        let text = verdict(7, &differences).describe(3);
        assert!(
            text.starts_with("At step 3, rank 6 differs from rank 0: Setting. At step 3, rank 2 "),
            "{text}"
        );
        assert!(text.ends_with("rank 4 differs from rank 0: Weights. In all, 5 ranks differ."), "{text}");
    }
}
