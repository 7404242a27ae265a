//! GMRES without restarts.

/// Solves `A·x = right_side`, to a relative residual of `tolerance` in the norm with the squared entries' `weights`.
/// `None` if `max_iterations` products with `A` do not reach that.
pub(crate) fn solve_gmres(
    multiply: impl Fn(&[f64]) -> Vec<f64>,
    right_side: &[f64],
    weights: &[f64],
    tolerance: f64,
    max_iterations: usize,
) -> Option<Vec<f64>> {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).zip(weights).map(|((a, b), weight)| a * b * weight).sum::<f64>();
    let initial_norm = dot(right_side, right_side).sqrt();
    if initial_norm == 0.0 {
        return Some(right_side.to_vec());
    }
    let mut basis: Vec<Vec<f64>> = vec![right_side.iter().map(|entry| entry / initial_norm).collect()];
    // The Hessenberg matrix is kept triangular by Givens rotations, which also act on the projected right-hand side.
    let mut columns: Vec<Vec<f64>> = Vec::new();
    let mut rotations: Vec<(f64, f64)> = Vec::new();
    let mut projected = vec![initial_norm];
    for iteration in 0..max_iterations {
        let mut vector = multiply(&basis[iteration]);
        let mut column = Vec::new();
        for direction in &basis {
            let overlap = dot(&vector, direction);
            add_scaled(&mut vector, -overlap, direction);
            column.push(overlap);
        }
        let norm = dot(&vector, &vector).sqrt();
        for (row, &(cosine, sine)) in rotations.iter().enumerate() {
            let upper = column[row];
            column[row] = cosine * upper + sine * column[row + 1];
            column[row + 1] = cosine * column[row + 1] - sine * upper;
        }
        let diagonal = column[iteration].hypot(norm);
        let (cosine, sine) = (column[iteration] / diagonal, norm / diagonal);
        column[iteration] = diagonal;
        columns.push(column);
        rotations.push((cosine, sine));
        let residual_norm = -sine * projected[iteration];
        projected[iteration] *= cosine;
        if residual_norm.abs() <= tolerance * initial_norm {
            let mut solution = vec![0.0; right_side.len()];
            for (index, column) in columns.iter().enumerate().rev() {
                let coefficient = projected[index] / column[index];
                add_scaled(&mut projected[..index], -coefficient, column);
                add_scaled(&mut solution, coefficient, &basis[index]);
            }
            return Some(solution);
        }
        residual_norm.is_finite().then_some(())?;
        projected.push(residual_norm);
        basis.push(vector.into_iter().map(|entry| entry / norm).collect());
    }
    None
}

/// `target += factor·source`, over the length of the shorter.
pub(crate) fn add_scaled(target: &mut [f64], factor: f64, source: &[f64]) {
    target.iter_mut().zip(source).for_each(|(sum, entry)| *sum += factor * entry);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nonsymmetric_system_is_solved_and_a_short_iteration_fails() {
        let multiply =
            |x: &[f64]| (0..12).map(|k| 3.0 * x[k] - 2.0 * x[(k + 1) % 12] + x[(k + 5) % 12] / 2.0).collect::<Vec<_>>();
        let expected: Vec<_> = (0..12).map(|k| f64::from(k * k).sin()).collect();
        let weights: Vec<_> = (1..=12).map(f64::from).collect();
        let solution = solve_gmres(multiply, &multiply(&expected), &weights, 1e-13, 20).unwrap();
        assert!(solution.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-11), "{solution:?}");
        assert!(solve_gmres(multiply, &multiply(&expected), &weights, 1e-13, 3).is_none());
    }
}
