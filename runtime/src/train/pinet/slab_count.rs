//! Selects the number of time slabs from the validation error of untrained models.
//!
//! Each slab costs one solve at inference time, so more slabs must lower the error enough to justify that.

use crate::error::Result;

/// All errors are squares of the worst relative validation error.
#[derive(Clone, Debug)]
pub(super) struct SlabCountOptions {
    /// The slab counts that are tried after a single slab, in order.
    pub candidate_counts: Vec<usize>,
    /// The factor by which more slabs must lower a deep network's error. Training would gain about as much.
    pub min_deep_network_gain: f64,
    /// Above this error, any improvement is accepted and the search continues even without one.
    pub large_initial_error: f64,
    /// Below this error, no more slabs are tried.
    pub small_initial_error: f64,
}

impl Default for SlabCountOptions {
    fn default() -> Self {
        Self {
            candidate_counts: vec![4, 16, 48],
            min_deep_network_gain: 1e3,
            large_initial_error: 1e-2,
            small_initial_error: 1e-7,
        }
    }
}

/// The result of preparing a model with some number of slabs.
pub(super) struct SlabCandidate<T> {
    pub value: T,
    /// The square of the worst validation error before training.
    pub squared_error: f64,
    pub is_single_layer: bool,
}

/// Calls `build_candidate` with increasing slab counts, and returns the value of the selected candidate.
pub(super) fn select_slab_count<T>(
    options: &SlabCountOptions,
    mut build_candidate: impl FnMut(usize) -> Result<SlabCandidate<T>>,
) -> Result<T> {
    let mut try_slab_count = |slab_count: usize| {
        build_candidate(slab_count).inspect(|candidate| {
            tracing::debug!(slab_count, initial_error = candidate.squared_error.sqrt(), "tried a slab count");
        })
    };
    let mut best_count = 1;
    let mut best = try_slab_count(best_count)?;
    for &slab_count in &options.candidate_counts {
        if best.squared_error < options.small_initial_error {
            break;
        }
        let candidate = try_slab_count(slab_count)?;
        let is_error_large = best.squared_error > options.large_initial_error;
        let required_gain = if is_error_large {
            1.0
        } else if best.is_single_layer {
            // Training gains little for a single layer, so the error need only fall as fast as the cost rises.
            let cost_ratio = slab_count as f64 / best_count as f64;
            cost_ratio * cost_ratio
        } else {
            options.min_deep_network_gain
        };
        if candidate.squared_error * required_gain < best.squared_error {
            best = candidate;
            best_count = slab_count;
            continue;
        }
        let is_single_layer_improving = best.is_single_layer && candidate.squared_error < best.squared_error;
        if !is_error_large && !is_single_layer_improving {
            break;
        }
    }
    tracing::debug!(slab_count = best_count, initial_error = best.squared_error.sqrt(), "selected the slab count");
    Ok(best.value)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `squared_errors` has one entry per candidate that the search is expected to build.
    fn assert_selects(expected_count: usize, is_single_layer: bool, squared_errors: &[f64]) {
        let mut remaining = squared_errors.iter();
        let selected_count = select_slab_count(&SlabCountOptions::default(), |slab_count| {
            let squared_error = *remaining.next().expect("the search built too many candidates");
            Ok(SlabCandidate { value: slab_count, squared_error, is_single_layer })
        });
        assert_eq!(selected_count.unwrap(), expected_count, "{squared_errors:?}");
        assert_eq!(remaining.len(), 0, "the search stopped early on {squared_errors:?}");
    }

    #[test]
    fn more_slabs_must_lower_the_error_enough() {
        assert_selects(1, false, &[1e-8]);
        assert_selects(1, false, &[1e-3, 1e-5]);
        assert_selects(4, false, &[1e-3, 5e-7, 1e-8]);
        assert_selects(4, true, &[1e-3, 1e-5, 2e-5]);
        assert_selects(16, true, &[1e-3, 5e-4, 1e-8]);
    }

    #[test]
    fn search_continues_while_the_error_is_large() {
        assert_selects(48, false, &[1.0, 2.0, 3.0, 0.9]);
    }
}
