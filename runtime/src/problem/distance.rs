//! The distance between tasks in parameter space.

/// Whether `[low, high]` is positive and covers more than a factor of ten, so that a logarithmic scale suits it.
pub(crate) fn spans_decades(low: f64, high: f64) -> bool {
    low > 0.0 && high > 10.0 * low
}

/// Returns the indices of `candidates`, nearest to `params` first.
///
/// Each param is normalised by its range over `candidates`, on a logarithmic scale if that range [`spans_decades`].
pub(crate) fn sort_by_distance(candidates: &[Vec<f64>], params: &[f64]) -> Vec<usize> {
    let mut squared_distances = vec![0.0; candidates.len()];
    for (index, &target) in params.iter().enumerate() {
        let values = candidates.iter().map(|candidate| candidate[index]);
        let low = values.clone().fold(f64::INFINITY, f64::min);
        let high = values.clone().fold(f64::NEG_INFINITY, f64::max);
        if high <= low {
            continue;
        }
        let is_logarithmic = target > 0.0 && spans_decades(low, high);
        let transform = |value: f64| if is_logarithmic { value.ln() } else { value };
        let extent = transform(high) - transform(low);
        for (squared_distance, value) in squared_distances.iter_mut().zip(values) {
            *squared_distance += ((transform(value) - transform(target)) / extent).powi(2);
        }
    }
    let mut indices: Vec<_> = (0..candidates.len()).collect();
    indices.sort_by(|&a, &b| squared_distances[a].total_cmp(&squared_distances[b]));
    indices
}
