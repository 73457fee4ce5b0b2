//! How messages name ranks, and the values in which they differ.

use roundel_collectives::Rank;

/// More variants than this would bury the message.
const MAX_VARIANTS: usize = 4;

/// "a on rank 0, b on ranks 1-3", or `None` if all values are equal.
pub(crate) fn variants(values: impl Iterator<Item = (Rank, String)>) -> Option<String> {
    let mut groups: Vec<(String, Vec<Rank>)> = Vec::new();
    let mut more = "";
    for (rank, value) in values {
        match groups.iter().position(|(known, _)| *known == value) {
            Some(index) => groups[index].1.push(rank),
            None if groups.len() < MAX_VARIANTS => groups.push((value, vec![rank])),
            None => more = ", and more",
        }
    }
    let described = groups.iter().map(|(value, holders)| format!("{value} on {}", ranks(holders)));
    (groups.len() > 1).then(|| described.collect::<Vec<_>>().join(", ") + more)
}

/// Such as "rank 3" or "ranks 0-2, 5".
pub(crate) fn ranks(sorted: &[Rank]) -> String {
    let run = |run: &[Rank]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let runs: Vec<_> = sorted.chunk_by(|one, next| one.0 + 1 == next.0).map(run).collect();
    format!("{} {}", if sorted.len() == 1 { "rank" } else { "ranks" }, runs.join(", "))
}
