//! Preconditioned conjugate gradients, for a batch of systems on a device.
//!
//! Vectors are tensors of shape `[tasks, 1, unknowns]`. The iteration is meant for a preconditioner that is nearly exact,
//! such as the factorization of a nearby matrix, and gives up as soon as it converges too slowly.

use candle_core::{Result, Tensor};

use crate::backend::{dot, download, map};

/// The stopping rule.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ConjugateGradientOptions {
    /// The squared residual in the preconditioner's norm, over the initial one, at which a system has converged.
    pub tolerance: f64,
    pub max_iterations: i32,
    /// The iterations in which the residual need not fall. After them it must keep to the geometric rate that reaches
    /// `tolerance` at `max_iterations`.
    pub warm_up_iterations: i32,
}

impl Default for ConjugateGradientOptions {
    /// Suits an inexact Newton step, whose error the next step corrects.
    fn default() -> Self {
        Self { tolerance: 1e-2, max_iterations: 8, warm_up_iterations: 2 }
    }
}

/// The operator applied to a vector.
pub(crate) struct OperatorOutput {
    pub product: Tensor,
    /// Any linear function of the vector that the operator computes on the way, of shape `[tasks, _, _]`.
    pub intermediate: Tensor,
}

pub(crate) struct ConjugateGradientSolution {
    pub vector: Tensor,
    /// [`OperatorOutput::intermediate`] of `vector`, accumulated without a further application of the operator.
    pub intermediate: Tensor,
}

/// Solves one symmetric positive definite system per task, starting from zero.
///
/// Returns `None` unless every task with `is_active` set converges.
pub(crate) fn solve_conjugate_gradients(
    apply_operator: impl Fn(&Tensor) -> Result<OperatorOutput>,
    apply_preconditioner: impl Fn(&Tensor) -> Result<Tensor>,
    right_side: Tensor,
    is_active: &[bool],
    options: &ConjugateGradientOptions,
) -> Result<Option<ConjugateGradientSolution>> {
    let mut residual = right_side;
    let mut direction = apply_preconditioner(&residual)?;
    let mut squared_norm = dot(&residual, &direction)?;
    let initial_squared_norms = download(&squared_norm)?;
    let mut solution: Option<ConjugateGradientSolution> = None;
    for iteration in 1..=options.max_iterations {
        let output = apply_operator(&direction)?;
        let step_length = divide_or_zero(&squared_norm, &dot(&direction, &output.product)?)?;
        solution = Some(match &solution {
            Some(previous) => ConjugateGradientSolution {
                vector: add_scaled(&previous.vector, &step_length, &direction)?,
                intermediate: add_scaled(&previous.intermediate, &step_length, &output.intermediate)?,
            },
            None => ConjugateGradientSolution {
                vector: scale(&step_length, &direction)?,
                intermediate: scale(&step_length, &output.intermediate)?,
            },
        });
        residual = subtract_scaled(&residual, &step_length, &output.product)?;
        let preconditioned = apply_preconditioner(&residual)?;
        let previous_squared_norm = std::mem::replace(&mut squared_norm, dot(&residual, &preconditioned)?);
        let reduction = find_worst_reduction(&download(&squared_norm)?, &initial_squared_norms, is_active);
        if reduction <= options.tolerance {
            return Ok(solution);
        }
        let progress = f64::from(iteration - options.warm_up_iterations)
            / f64::from(options.max_iterations - options.warm_up_iterations);
        if reduction > options.tolerance.powf(progress) {
            break;
        }
        direction = add_scaled(&preconditioned, &divide_or_zero(&squared_norm, &previous_squared_norm)?, &direction)?;
    }
    Ok(None)
}

/// The largest ratio of any active task's squared norm to its initial one.
fn find_worst_reduction(squared_norms: &[f64], initial_squared_norms: &[f64], is_active: &[bool]) -> f64 {
    let active_tasks = (0..is_active.len()).filter(|&task| is_active[task]);
    // `min` turns NaN into the largest ratio.
    active_tasks.map(|task| (squared_norms[task] / initial_squared_norms[task]).min(f64::MAX)).fold(0.0, f64::max)
}

/// `x + factor·y`, with one factor per task.
pub(crate) fn add_scaled(x: &Tensor, factor: &Tensor, y: &Tensor) -> Result<Tensor> {
    map([x, factor, y], |[x, factor, y]| x.iter().zip(y).map(|(&x, &y)| x + factor[0] * y).collect())
}

/// `x − factor·y`, with one factor per task.
pub(crate) fn subtract_scaled(x: &Tensor, factor: &Tensor, y: &Tensor) -> Result<Tensor> {
    add_scaled(x, &map([factor], |[factor]| vec![-factor[0]])?, y)
}

fn scale(factor: &Tensor, x: &Tensor) -> Result<Tensor> {
    map([x, factor], |[x, factor]| x.iter().map(|&x| factor[0] * x).collect())
}

fn divide_or_zero(numerator: &Tensor, denominator: &Tensor) -> Result<Tensor> {
    map([numerator, denominator], |[numerator, denominator]| vec![(numerator[0] / denominator[0]).finite_or_zero()])
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Device};

    use super::*;
    use crate::backend::upload;

    /// Solves one diagonal system of three unknowns per task, for a right side of ones, with no preconditioner.
    fn solve_diagonal(diagonals: &[[f64; 3]], is_active: &[bool]) -> Option<ConjugateGradientSolution> {
        let to_tensor = |values| upload(values, [diagonals.len(), 1, 3], DType::F64, &Device::Cpu).unwrap();
        let diagonal = to_tensor(diagonals.concat());
        let apply_operator = |vector: &Tensor| {
            let product = map([&diagonal, vector], |[diagonal, vector]| vec![diagonal[0] * vector[0]])?;
            Ok(OperatorOutput { intermediate: product.clone(), product })
        };
        let options = ConjugateGradientOptions { tolerance: 1e-20, ..Default::default() };
        let right_side = to_tensor(vec![1.0; 3 * diagonals.len()]);
        solve_conjugate_gradients(apply_operator, |vector| Ok(vector.clone()), right_side, is_active, &options).unwrap()
    }

    #[test]
    fn solves_each_task_and_accumulates_the_intermediate() {
        let diagonals = [[1.0, 2.0, 4.0], [3.0, 3.0, 5.0]];
        let solution = solve_diagonal(&diagonals, &[true, true]).unwrap();
        for (value, entry) in download(&solution.vector).unwrap().iter().zip(diagonals.concat()) {
            assert!((value * entry - 1.0).abs() < 1e-12, "{value} for {entry}");
        }
        assert!(download(&solution.intermediate).unwrap().iter().all(|value| (value - 1.0).abs() < 1e-12));
    }

    #[test]
    fn only_active_tasks_must_converge() {
        let diagonals = [[1.0, 2.0, 4.0], [f64::NAN; 3]];
        assert!(solve_diagonal(&diagonals, &[true, false]).is_some());
        assert!(solve_diagonal(&diagonals, &[true, true]).is_none());
    }
}
