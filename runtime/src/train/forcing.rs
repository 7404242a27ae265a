//! The forcing of a task: its source terms and the values of its conditions. These are known without a solve.

use raphson_dsl::{Domain, MAX_AXES, Point, PointWithNormal, Var, with_coordinate};

use crate::backend::Column;
use crate::error::Result;
use crate::mesh::Cell;
use crate::problem::Task;

/// The points per constraint at which wave numbers are estimated, and the candidates that are drawn to find them.
const SAMPLE_COUNT: usize = 256;
const CANDIDATE_COUNT: usize = 4 * SAMPLE_COUNT;
/// An axis with fewer usable points is skipped.
const MIN_SAMPLE_COUNT: usize = SAMPLE_COUNT / (2 * MAX_AXES);
/// The finite-difference step, as a fraction of the domain's extent.
const RELATIVE_STEP: f64 = 0.01;
/// A boundary point is usable along an axis if that component of its normal is below this value.
const MAX_NORMAL_COMPONENT: f64 = 0.5;

/// A constraint's residuals with every field set to zero, as `[points, residuals]`. Non-finite values become zero.
pub(super) fn evaluate_forcing(
    task: &Task,
    domain: &Domain,
    constraint_index: usize,
    points: &[PointWithNormal],
) -> Vec<f64> {
    let kernel = &task.problem.kernels()[constraint_index];
    let residual_count = task.program().constraints[constraint_index].residuals.len();
    let evaluate_input = |&variable: &Var| match variable {
        Var::State(_) => vec![0.0; points.len()],
        _ => points.iter().map(|&point| domain.known_value(variable, point)).collect(),
    };
    let inputs: Vec<Vec<f64>> = kernel.tape.inputs.iter().map(evaluate_input).collect();
    let columns: Vec<_> = inputs.iter().map(|values| Column::PerPoint(values)).collect();
    let mut outputs = vec![0.0; kernel.tape.outputs.len() * points.len()];
    kernel.run_into(&mut outputs, points.len(), task, &columns);

    let mut forcing = Vec::with_capacity(points.len() * residual_count);
    for point_index in 0..points.len() {
        for residual_index in 0..residual_count {
            let value = outputs[residual_index * points.len() + point_index];
            forcing.push(if value.is_finite() { value } else { 0.0 });
        }
    }
    forcing
}

/// Estimates the highest wave number of any source or condition along each axis, in radians per reference unit.
///
/// The estimate is the mean absolute derivative over the mean absolute deviation, so a front counts as half a period
/// however steep it is.
pub(crate) fn estimate_wave_numbers(task: &Task) -> Result<Point> {
    let domain = task.domain()?;
    let mut max_wave_numbers = Point::default();
    for (constraint_index, constraint) in task.program().constraints.iter().enumerate() {
        if !constraint.is_user_defined() {
            continue;
        }
        let samples: Vec<_> = domain.samples(constraint, CANDIDATE_COUNT).take(SAMPLE_COUNT).collect();
        for axis in Cell::bounding_box(&domain).free_axes().filter(|&axis| constraint.pin(axis).is_none()) {
            let step = RELATIVE_STEP * domain.extent(axis);
            let mut points = Vec::new();
            let mut shifted_points = Vec::new();
            for &sample in &samples {
                let shifted = sample.point[axis] + step;
                if sample.normal[axis].abs() < MAX_NORMAL_COMPONENT && shifted < domain.high[axis] {
                    points.push(sample);
                    shifted_points
                        .push(PointWithNormal { point: with_coordinate(sample.point, axis, shifted), ..sample });
                }
            }
            if points.len() < MIN_SAMPLE_COUNT {
                continue;
            }
            let values = evaluate_forcing(task, &domain, constraint_index, &points);
            let shifted_values = evaluate_forcing(task, &domain, constraint_index, &shifted_points);
            let residual_count = constraint.residuals.len();
            for residual_index in 0..residual_count {
                let pairs = values.iter().zip(&shifted_values).skip(residual_index).step_by(residual_count);
                let mean = pairs.clone().map(|(value, _)| value).sum::<f64>() / points.len() as f64;
                let deviation: f64 = pairs.clone().map(|(a, b)| (a - mean).abs() + (b - mean).abs()).sum();
                let variation: f64 = pairs.map(|(a, b)| (b - a).abs()).sum();
                // A constant forcing gives NaN, which `max` ignores.
                max_wave_numbers[axis] = max_wave_numbers[axis].max(variation / (RELATIVE_STEP * deviation));
            }
        }
    }
    Ok(max_wave_numbers)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::problem::{Pde, Problem};

    fn estimate_for(statements: &str) -> Point {
        let text = format!("domain x in [0, 4], t in [0, 1]; field u; {statements}");
        estimate_wave_numbers(&Problem::parse(&text).unwrap().task()).unwrap()
    }

    #[test]
    fn estimates_wave_numbers_of_sources_and_conditions() {
        let estimate = estimate_for("u_t = u_xx + 7 + cos(30*t); u = 1e-6*sin(3*pi*x) at t = 0; u = 0 on boundary");
        assert!((estimate[0] / 18.85 - 1.0).abs() < 0.1 && (estimate[1] / 15.0 - 1.0).abs() < 0.1, "{estimate:?}");
    }

    #[test]
    fn steep_front_has_a_low_wave_number() {
        let estimate = estimate_for("u_t = u_xx; u = tanh(100*(x - 2)) at t = 0; u_x = 0 on boundary");
        assert!(estimate[0] < 2.0 && estimate[1] == 0.0, "{estimate:?}");
    }
}
