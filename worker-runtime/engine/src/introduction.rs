//! What ranks check of each other when their engines start.

use std::collections::BTreeSet;
use std::io::Write;

use roundel_collectives::{DataType, Overrides, Rank};
use serde::{Deserialize, Serialize};

use crate::census::{self, Card};
use crate::{
    Buffer, Engine, Error, Layout, Operation, Output, Request, Result, SetId, Settings, Tensor, mismatch,
};

#[derive(Serialize, Deserialize)]
struct Introduction {
    fusion_bytes: usize,
    overrides: Overrides,
    frameworks: Vec<(String, String)>,
    card: Card,
}

pub(crate) fn compare(engine: &Engine, rank: Rank, settings: &Settings) -> Result<()> {
    let mine = Introduction {
        fusion_bytes: settings.fusion_bytes,
        overrides: settings.overrides,
        frameworks: settings.frameworks.clone(),
        card: Card::own(None, settings.require_nccl),
    };
    let bytes = census::encode(&mine)?;
    let layout = Layout { dtype: DataType::Uint8, shape: vec![bytes.len()] };
    let tensors = vec![Tensor { layout, buffer: Buffer::Host(Box::new(bytes)) }];
    let request =
        Request { set: SetId::GLOBAL, name: Some("init".into()), operation: Operation::Allgather, tensors };
    let Output::Gathered(gathered) = engine.run(request)?.output else { return Ok(()) };
    let all: Vec<Introduction> = census::decode(&gathered[0].bytes, gathered[0].rows.len())?;

    // Ranks that fused differently would silently mix up their tensors.
    for (other, theirs) in all.iter().enumerate() {
        let differences = [
            ("HOROVOD_FUSION_THRESHOLD", theirs.fusion_bytes != mine.fusion_bytes),
            ("HOROVOD_HIERARCHICAL_ALLREDUCE", theirs.overrides.hierarchical != mine.overrides.hierarchical),
            ("ROUNDEL_ALGORITHM", theirs.overrides.algorithm != mine.overrides.algorithm),
        ];
        if let Some((variable, _)) = differences.iter().find(|(_, differs)| *differs) {
            return Err(Error::Invalid(format!(
                "{variable} differs between ranks {rank} and {other}. Set it alike on all."
            )));
        }
    }
    if rank.0 == 0 {
        report_frameworks(&all);
    }
    let (ranks, cards): (Vec<_>, Vec<_>) = (0..).map(Rank).zip(all.into_iter().map(|each| each.card)).unzip();
    match census::obstacle(&cards, &ranks) {
        Some(obstacle) if cards.iter().any(|card| card.demands_nccl) => {
            return Err(Error::Invalid(census::refusal(&obstacle)));
        }
        Some(obstacle) if rank.0 == 0 && cards.iter().any(Card::has_nccl) => census::warn_once(&obstacle),
        _ => {}
    }
    Ok(())
}

fn report_frameworks(all: &[Introduction]) {
    let known = || {
        all.iter()
            .zip(0..)
            .flat_map(|(each, rank)| each.frameworks.iter().map(move |pair| (Rank(rank), pair)))
    };
    for framework in known().map(|(_, (name, _))| name).collect::<BTreeSet<_>>() {
        let versions = known()
            .filter(|(_, (name, _))| name == framework)
            .map(|(rank, (_, version))| (rank, version.clone()));
        if let Some(versions) = mismatch::variants(versions) {
            let _ = writeln!(
                std::io::stderr(),
                "roundel: the versions of {framework} differ: {versions}. The ranks' weights may drift apart, so install one version everywhere."
            );
        }
    }
}
