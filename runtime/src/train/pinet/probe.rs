//! Selects the probe minibatch: the few examples on which candidate initial weights are compared.

use super::data::Minibatch;
use crate::error::Result;
use crate::train::dataset::Dataset;
use crate::train::examples::TrainingExample;
use crate::train::layout::ModelLayout;

#[derive(Clone, Debug)]
pub(super) struct ProbeOptions {
    /// The number of examples with the largest losses that are selected. These dominate the mean error.
    pub hardest_count: usize,
    /// The number of further examples, from evenly spaced quantiles of the loss.
    pub quantile_count: usize,
    /// The largest number of minibatches whose examples are ranked.
    pub max_ranked_minibatch_count: usize,
}

impl Default for ProbeOptions {
    fn default() -> Self {
        Self { hardest_count: 4, quantile_count: 2, max_ranked_minibatch_count: 4 }
    }
}

/// Returns `None` if there are so few examples that the first minibatch serves as the probe.
///
/// `compute_losses(index)` gives the loss of each example in `example_groups[index]`.
pub(super) fn build_probe_minibatch(
    layout: &ModelLayout,
    dataset: &Dataset,
    example_groups: &[Vec<TrainingExample>],
    compute_losses: impl Fn(usize) -> Result<Vec<f64>>,
    options: &ProbeOptions,
) -> Result<Option<Minibatch>> {
    let example_count: usize = example_groups.iter().map(Vec::len).sum();
    if example_count <= options.hardest_count + options.quantile_count {
        return Ok(None);
    }
    let mut candidates = Vec::new();
    for (index, examples) in example_groups.iter().enumerate().take(options.max_ranked_minibatch_count) {
        candidates.extend(examples.iter().copied().zip(compute_losses(index)?));
    }
    Minibatch::new(layout, dataset, &select_probe_examples(candidates, options), 1..2).map(Some)
}

/// Selects from examples that are paired with their losses.
fn select_probe_examples<'a>(
    mut candidates: Vec<(TrainingExample<'a>, f64)>,
    options: &ProbeOptions,
) -> Vec<TrainingExample<'a>> {
    candidates.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    let ranking: Vec<_> = candidates.into_iter().map(|(example, _)| example).collect();
    let mut selected: Vec<_> = ranking.iter().copied().take(options.hardest_count).collect();
    for quantile in 1..=options.quantile_count {
        let rank = ranking.len() * quantile / (options.quantile_count + 1);
        selected.extend(ranking.get(rank.max(options.hardest_count)));
    }
    // An initial condition may have detail that has decayed in later slabs, and its error propagates to all of them.
    if selected.iter().all(|example| example.slab_index > 0) {
        selected.extend(ranking.iter().find(|example| example.slab_index == 0));
    }
    selected
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::monitor::NO_PROGRESS;
    use crate::problem::{Pde, Problem};
    use crate::train::examples::SolvedTask;
    use crate::train::pinet::data::{DataOptions, partition_examples};

    #[test]
    fn probe_examples_always_include_a_first_slab() -> Result<()> {
        let text = "domain t in [0, 1]; field u; exact u = exp(-t); u_t = -u; u = 1 at t = 0";
        let solutions = SolvedTask::solve_all(&vec![Problem::parse(text)?.task(); 8], None, NO_PROGRESS)?;
        let options = ProbeOptions::default();
        // 48 slabs exceed the limit on examples, so the later slabs are subsampled.
        for slab_count in [4, 16, 48] {
            let groups = partition_examples(&solutions, slab_count, 0, &DataOptions::default());
            // With a positive sign the first slabs have the smallest losses, so no rank selects them.
            for (sign, expected_count) in [(1.0, 7), (-1.0, 6)] {
                let examples = groups.iter().take(options.max_ranked_minibatch_count).flatten();
                let candidates = examples.map(|&example| (example, (sign * example.slab_index as f64).exp())).collect();
                let selected = select_probe_examples(candidates, &options);
                let slab_indices: Vec<_> = selected.iter().map(|example| example.slab_index).collect();
                assert!(slab_indices.contains(&0), "{slab_count} slabs: selected {slab_indices:?}");
                assert_eq!(selected.len(), expected_count, "{slab_count} slabs: selected {slab_indices:?}");
            }
        }
        Ok(())
    }
}
