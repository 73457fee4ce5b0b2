//! The collectives of one comparison.

use std::collections::HashMap;

use roundel_engine::SetId;

use super::finding::{Difference, Finding};
use super::verdict::{Verdict, most_agreed_with};
use crate::{Replica, ReplicaKind, Replicas, Result, Session, checksum};

pub(super) struct Comparison<'a> {
    session: &'a Session,
    replicas: &'a dyn Replicas,
    /// There are none on a rank that has no say, such as one that has come to join.
    own: Option<Vec<Replica>>,
}

impl<'a> Comparison<'a> {
    pub(super) fn new(session: &'a Session, replicas: &'a dyn Replicas, own: Option<Vec<Replica>>) -> Self {
        Self { session, replicas, own }
    }

    fn digest(&self) -> Option<u32> {
        let values = self.own.as_ref()?.iter().flat_map(|replica| replica.value.to_le_bytes());
        Some(checksum(&values.collect::<Vec<_>>()))
    }

    /// One maximum gives the largest digest and the smallest. The zeros of a rank in `join` change neither.
    pub(super) fn digests_agree(&self) -> Result<bool> {
        let own = self.digest().map_or([0; 2], |digest| [digest, !digest]).map(i64::from);
        let extremes = self.session.allreduce_max(SetId::GLOBAL, "elastic.replicas", &own)?;
        Ok(extremes[0] as u32 == !(extremes[1] as u32))
    }

    /// Whether some rank sits in `join`, and so can take part in nothing but allreduces.
    pub(super) fn has_absent_ranks(&self) -> Result<bool> {
        let topology = self.session.topology();
        let presence = self.any((0..topology.size).map(|rank| rank == topology.rank))?;
        Ok(presence.contains(&false))
    }

    /// For each of the `flags`, whether it is set on any rank.
    pub(super) fn any(&self, flags: impl IntoIterator<Item = bool>) -> Result<Vec<bool>> {
        let own: Vec<_> = flags.into_iter().map(i64::from).collect();
        if own.is_empty() {
            return Ok(Vec::new());
        }
        let agreed = self.session.allreduce_max(SetId::GLOBAL, "elastic.replicas.flags", &own)?;
        Ok(agreed.into_iter().map(|flag| flag != 0).collect())
    }

    /// Looks for a rank that most others agree with, and finds out how the rest differ from it.
    pub(super) fn examine(&self) -> Result<Verdict> {
        let digests = self.session.allgather("elastic.replicas.digests", &self.digest())?;
        let voters = digests.iter().flatten().count();
        let first = self.hold_against(most_agreed_with(&digests), voters)?;
        // Where every rank rounds in its own way, no two digests are equal, and the first may be the odd one.
        let dissenter = first.faulty_ranks().next().filter(|_| !first.has_majority() && voters > 2);
        let second = dissenter.map(|rank| self.hold_against(rank, voters)).transpose()?;
        Ok(second.filter(Verdict::has_majority).unwrap_or(first))
    }

    fn hold_against(&self, reference: usize, voters: usize) -> Result<Verdict> {
        let shown = self.own.clone().filter(|_| self.session.topology().rank == reference);
        let theirs = self.session.allgather("elastic.replicas.list", &shown)?.swap_remove(reference);
        let (settings, weights): (Vec<_>, Vec<_>) =
            theirs.iter().flatten().partition(|replica| replica.kind == ReplicaKind::Setting);
        let own: HashMap<_, _> = self.own.iter().flatten().map(|each| (&each.key, each.value)).collect();
        let other_value =
            |replica: &Replica| own.get(&replica.key).copied().filter(|own| *own != replica.value);

        let differs = self.any(weights.iter().map(|weight| other_value(weight).is_some()))?;
        let mut measured = Vec::new();
        for (weight, _) in weights.into_iter().zip(differs).filter(|(_, differs)| *differs) {
            let distance = self.replicas.distance(&weight.key, reference)?;
            measured
                .push((weight, if other_value(weight).is_some() { distance } else { Default::default() }));
        }
        let is_written = self.any(
            measured
                .iter()
                .map(|(weight, distance)| weight.kind == ReplicaKind::Frozen && distance.elements > 1),
        )?;
        let (mut compared, mut written_by_rank) = (Vec::new(), Vec::new());
        for ((weight, distance), is_written) in measured.into_iter().zip(is_written) {
            if is_written {
                written_by_rank.push(weight.key.clone());
            } else {
                compared.push((weight, distance));
            }
        }

        let of_settings = settings.into_iter().filter_map(|setting| {
            let own = f64::from_bits(other_value(setting)?);
            Some(Finding::of_setting(&setting.name, own, f64::from_bits(setting.value)))
        });
        let finding = Finding::most_telling(of_settings.chain(Finding::of_weights(&compared)));
        Ok(Verdict {
            reference,
            voters,
            findings: self.session.allgather("elastic.replicas.findings", &finding)?,
            weights: compared.iter().map(|(weight, _)| weight.key.clone()).collect(),
            written_by_rank,
        })
    }

    /// Gives the ranks that differ what the reference holds.
    pub(super) fn heal(&self, verdict: &Verdict) -> Result<()> {
        let own = verdict.difference_of(self.session.topology().rank);
        for key in &verdict.weights {
            self.replicas.share_weight(key, verdict.reference, own.is_some())?;
        }
        // A fault may have begun in the optimizer's state. Rounding there does not add up as in weights.
        let needs_optimizers = |difference| difference > Some(Difference::RoundedWeights);
        if needs_optimizers(verdict.worst()) {
            self.replicas.share_optimizers(verdict.reference, needs_optimizers(own))?;
        }
        // As in a commit, this shows that no rank has aborted a GPU collective and passed wrong values on.
        self.session.synchronize()?;
        self.session.allreduce_max(SetId::GLOBAL, "elastic.replicas.healed", &[0])?;
        Ok(())
    }
}
