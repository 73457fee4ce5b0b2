//! What one rank finds when it holds its replicas against another's. There is no I/O here.

use serde::{Deserialize, Serialize};

use crate::{Distance, Replica, ReplicaKind};

/// Ranks on different processors round differently, and their weights drift this many epsilons apart at most.
const MAX_ROUNDING_EPSILONS: f64 = 1000.0;
/// The limit for half precision, in which so many epsilons would be the whole weight.
const MAX_ROUNDING: f64 = 0.03;
/// A weight that is passing through zero keeps the rounding errors of its larger values. So it counts as at
/// least this share of the largest.
const MIN_MAGNITUDE_SHARE: f64 = 0.1;
/// An optimizer may derive a setting from gradients in single precision.
const MAX_SETTING_ROUNDING: f64 = 1e-5;

/// How a rank differs. The more telling kinds sort last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Difference {
    /// Several elements differ, all by so little that either rank's are right.
    RoundedWeights,
    RoundedSetting,
    /// That is the mark of a flipped bit, however small, since rounding and scripts change many.
    OneElement,
    Weights,
    Setting,
}

impl Difference {
    /// Whether one of the two ranks is wrong.
    pub(super) fn is_fault(self) -> bool {
        self >= Self::OneElement
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Finding {
    pub(super) difference: Difference,
    /// A clause that names the weight or the setting.
    pub(super) description: String,
}

impl Finding {
    pub(super) fn of_setting(name: &str, own: f64, theirs: f64) -> Self {
        let is_rounded = ((own - theirs) / theirs).abs() <= MAX_SETTING_ROUNDING;
        Self {
            difference: if is_rounded { Difference::RoundedSetting } else { Difference::Setting },
            description: format!("{name:?} is {own:?}, not {theirs:?}"),
        }
    }

    /// One for each of the `weights` that differs.
    pub(super) fn of_weights(weights: &[(&Replica, Distance)]) -> impl Iterator<Item = Self> {
        let trained = weights.iter().filter(|(replica, _)| replica.kind == ReplicaKind::Trained);
        let trained_elements: u64 = trained.clone().map(|(_, distance)| distance.elements).sum();
        let finite = |magnitude: f64| if magnitude.is_finite() { magnitude } else { 0.0 };
        let largest = trained.map(|(_, distance)| finite(distance.magnitude)).fold(0.0, f64::max);
        weights.iter().filter(|(_, distance)| distance.elements > 0).map(move |(replica, distance)| {
            let Distance { elements, gap, magnitude, epsilon } = *distance;
            let scale = finite(magnitude).max(MIN_MAGNITUDE_SHARE * largest);
            let difference = if trained_elements == 1 || replica.kind == ReplicaKind::Frozen {
                Difference::OneElement
            } else if gap <= scale * (MAX_ROUNDING_EPSILONS * epsilon).min(MAX_ROUNDING) {
                Difference::RoundedWeights
            } else {
                Difference::Weights
            };
            let description = match elements {
                1 => format!("one element of {:?} differs", replica.name),
                _ => format!("{elements} elements of {:?} differ", replica.name),
            };
            Self { difference, description }
        })
    }

    /// The first of the most telling kind.
    pub(super) fn most_telling(findings: impl Iterator<Item = Self>) -> Option<Self> {
        findings.min_by_key(|finding| std::cmp::Reverse(finding.difference))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SINGLE: f64 = f32::EPSILON as f64;

    fn difference(weights: &[(ReplicaKind, u64, f64, f64)]) -> Option<Difference> {
        let replicas: Vec<_> = weights
            .iter()
            .map(|each| Replica { key: "w".into(), name: "w".into(), kind: each.0, value: 0 })
            .collect();
        let distances = weights.iter().map(|&(_, elements, gap, epsilon)| Distance {
            elements,
            gap,
            magnitude: 1.0,
            epsilon,
        });
        let measured: Vec<_> = replicas.iter().zip(distances).collect();
        Finding::most_telling(Finding::of_weights(&measured)).map(|finding| finding.difference)
    }

    #[test]
    fn the_smallest_change_of_one_element_is_a_fault_and_of_several_is_rounding() {
        let lowest_bit = (ReplicaKind::Trained, 1, SINGLE, SINGLE);
        assert_eq!(difference(&[lowest_bit]), Some(Difference::OneElement));
        assert_eq!(difference(&[lowest_bit, lowest_bit]), Some(Difference::RoundedWeights));
        let frozen = (ReplicaKind::Frozen, 1, 0.0, 0.0);
        assert_eq!(difference(&[lowest_bit, lowest_bit, frozen]), Some(Difference::OneElement));
        assert_eq!(difference(&[(ReplicaKind::Trained, 0, 0.0, SINGLE)]), None);
    }

    #[test]
    fn rounding_is_bounded_by_the_type() {
        let of = |gap, epsilon| difference(&[(ReplicaKind::Trained, 9, gap, epsilon)]).unwrap();
        let bfloat16 = 2f64.powi(-7);
        for (gap, epsilon) in [(1e-5, f64::EPSILON), (1e-3, SINGLE), (0.1, bfloat16), (f64::INFINITY, SINGLE)]
        {
            assert_eq!(of(gap, epsilon), Difference::Weights);
        }
        assert_eq!([of(1e-5, SINGLE), of(bfloat16, bfloat16)], [Difference::RoundedWeights; 2]);
    }

    #[test]
    fn a_setting_is_rounded_only_in_its_last_digits() {
        let of = |own, theirs| Finding::of_setting("lr", own, theirs).difference;
        assert_eq!(of(0.1 + 0.2, 0.3), Difference::RoundedSetting);
        assert_eq!([of(1e-9, 1e-8), of(1e-9, 0.0), of(f64::NAN, 1.0)], [Difference::Setting; 3]);
    }
}
