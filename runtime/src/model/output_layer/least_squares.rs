//! The least-squares problem of a batch of tasks in one time slab: its steps and trial iterates.
//!
//! The step `δ` minimises `‖Aδ + R‖² + λ‖w + δ‖²`. Everything stays on the device, except for a few sums per task that
//! the line search reads.

use candle_core::{Result, Tensor};

use super::normal_equations::NormalEquations;
use super::options::OutputLayerOptions;
use crate::assembly::{BatchSystem, ConstraintKernels};
use crate::backend::{BatchedJacobian, Cholesky, download, map, matmul, sum_over_points};
use crate::nonlinear::NewtonTaskState;

// The channels of the `controls` tensor, which holds each task's state on the device.
const RIDGE: usize = 0;
/// 1 if the linear solve is for the next coefficients instead of their change.
const FROM_ZERO: usize = 1;
const STEP_LENGTH: usize = 2;

/// The sums that each constraint adds to the metrics.
const CONSTRAINT_SUM_COUNT: usize = 4;

/// The output layers of a batch, or a change in them.
#[derive(Clone)]
pub(super) struct Iterate {
    /// `[tasks, 1, components × features]`.
    pub coefficients: Tensor,
    /// The fields' derivatives at the collocation points.
    pub jets: Tensor,
}

pub(super) struct Step {
    pub change: Iterate,
    /// Each constraint's row scales and scaled residuals at the iterate that the step starts from.
    pub scaled_rows: Vec<Tensor>,
}

pub(super) struct TrialIterate {
    pub iterate: Iterate,
    /// The sums that [`LeastSquaresProblem::download_metrics`] reads.
    pub metrics: Tensor,
}

/// One task's trial iterate, compared with its current one. Both use the row scales of the current one.
pub(super) struct TrialMetrics {
    pub current: ObjectiveTerms,
    pub trial: ObjectiveTerms,
    /// The quadrature weight of the rows whose residuals are finite at the current iterate, but not at the trial.
    pub newly_non_finite_weight: f64,
    /// The quadrature weight of all rows whose residuals are not finite at the trial.
    pub non_finite_weight: f64,
    /// The largest change in any component, in the L2 norm and relative to its scale.
    pub step_size: f64,
}

pub(super) struct ObjectiveTerms {
    pub squared_residual_norm: f64,
    pub squared_coefficient_norm: f64,
}

impl ObjectiveTerms {
    pub fn evaluate(&self, ridge: f64) -> f64 {
        self.squared_residual_norm + ridge * self.squared_coefficient_norm
    }
}

/// The last factorization of the normal equations.
#[derive(Default)]
pub(super) struct FactorizationCache {
    factorization: Option<Cholesky>,
    /// Whether the last step used it as a preconditioner, instead of computing it.
    pub is_reused: bool,
}

#[derive(Clone, Copy)]
pub(super) struct LeastSquaresProblem<'a> {
    pub system: &'a BatchSystem,
    /// The features' derivatives at all points.
    pub table: &'a Tensor,
    /// The weight of each point's rows.
    pub row_weights: &'a Tensor,
    /// Whether a single task's factorization may use all threads.
    pub uses_all_threads: bool,
    pub options: &'a OutputLayerOptions,
}

impl LeastSquaresProblem<'_> {
    /// An inactive task gets a ridge of NaN, which makes the CPU skip its factorization.
    pub fn upload_controls(&self, tasks: &[NewtonTaskState], from_zero: bool) -> Result<Tensor> {
        let to_channels = |task: &NewtonTaskState| {
            let ridge = if task.is_active() { task.ridge } else { f64::NAN };
            [ridge, from_zero.into(), task.step_length]
        };
        self.system.assembler.upload_per_task(tasks.len(), tasks.iter().flat_map(to_channels).collect())
    }

    /// Preconditions with the factorization in `cache` if that converges, and otherwise replaces it with a new one.
    pub fn compute_step(&self, iterate: &Iterate, controls: &Tensor, cache: &mut FactorizationCache) -> Result<Step> {
        let system = self.system;
        let constraints = &system.assembler.constraints;
        let row_count: usize =
            constraints.iter().map(|constraint| constraint.group.point_count * constraint.residual_count()).sum();
        let is_underdetermined = row_count < iterate.coefficients.dims()[2];
        let ridges = controls.narrow(1, RIDGE, 1)?;
        let mut from_zero = controls.narrow(1, FROM_ZERO, 1)?;
        if is_underdetermined {
            from_zero = map([&from_zero], |_| vec![1.0.into()])?;
        }

        let mut scaled_rows = Vec::new();
        let mut linearized = Vec::new();
        for constraint in constraints {
            let evaluated = constraint.evaluate(system, &iterate.jets)?;
            let scaled = constraint.scale_rows(system, &evaluated, self.row_weights)?;
            linearized.push(constraint.linearize(system, &iterate.jets, [&evaluated, &scaled, &from_zero])?);
            scaled_rows.push(scaled);
        }

        if let Some(preconditioner) = &cache.factorization {
            let equations = NormalEquations { system, table: self.table, linearized: &linearized, ridges: &ridges };
            let options = &self.options.conjugate_gradients;
            if let Some(change) = equations.solve(&iterate.coefficients, preconditioner, options)? {
                cache.is_reused = true;
                return Ok(Step { change, scaled_rows });
            }
        }
        // Free the old factorization before the new one is allocated.
        *cache = FactorizationCache::default();

        let jacobian = system.assembler.jacobian(self.table, &linearized);
        let solution = if is_underdetermined {
            solve_least_norm(&jacobian, &ridges)?
        } else {
            let (factorization, projected) =
                Cholesky::factor_normal_equations(&jacobian, &ridges, self.uses_all_threads)?;
            let right_side = map([&projected, &iterate.coefficients, controls], |[projected, current, controls]| {
                vec![projected[0] - controls[FROM_ZERO].select(0.0, controls[RIDGE] * current[0])]
            })?;
            cache.factorization.insert(factorization).solve(&right_side)?
        };
        let to_change = |solved: &Tensor, current: &Tensor| {
            map([solved, current, &from_zero], |[solved, current, from_zero]| {
                let pairs = solved.iter().zip(current);
                pairs.map(|(&solved, &current)| solved - from_zero[0].select(current, 0.0)).collect()
            })
        };
        let jets = to_change(&system.jets(self.table, &solution)?, &iterate.jets)?;
        let coefficients = to_change(&solution, &iterate.coefficients)?;
        Ok(Step { change: Iterate { coefficients, jets }, scaled_rows })
    }

    /// Jets are linear in the coefficients, so a trial does not read the feature table.
    pub fn compute_trial(&self, current: &Iterate, step: &Step, controls: &Tensor) -> Result<TrialIterate> {
        let advance = |current: &Tensor, change: &Tensor| {
            map([current, change, controls], |[current, change, controls]| {
                let length = controls[STEP_LENGTH];
                // At length zero the change may be NaN, so it must not be multiplied in.
                let pairs = current.iter().zip(change);
                pairs.map(|(&current, &change)| length.select(current + length * change, current)).collect()
            })
        };
        let iterate = Iterate {
            coefficients: advance(&current.coefficients, &step.change.coefficients)?,
            jets: advance(&current.jets, &step.change.jets)?,
        };
        let metrics = self.compute_metrics(current, &iterate, &step.scaled_rows)?;
        Ok(TrialIterate { iterate, metrics })
    }

    /// Each constraint's row scales and scaled residuals at `iterate`.
    pub fn scale_rows(&self, iterate: &Iterate) -> Result<Vec<Tensor>> {
        let scale = |constraint: &ConstraintKernels| {
            constraint.scale_rows(self.system, &constraint.evaluate(self.system, &iterate.jets)?, self.row_weights)
        };
        self.system.assembler.constraints.iter().map(scale).collect()
    }

    /// For each task: the two squared coefficient norms, each component's squared change, and each constraint's sums.
    pub fn compute_metrics(&self, current: &Iterate, trial: &Iterate, scaled_rows: &[Tensor]) -> Result<Tensor> {
        let assembler = &self.system.assembler;
        let squared_coefficients = map([&current.coefficients, &trial.coefficients], |[current, trial]| {
            vec![current[0] * current[0], trial[0] * trial[0]]
        })?;
        let equations = &assembler.constraints[0];
        let operands = [
            &equations.quadrature_weights(self.system)?,
            &equations.view(&current.jets, 0)?,
            &equations.view(&trial.jets, 0)?,
        ];
        let squared_changes = equations.maps.map(operands, |[weights, current, trial]| {
            let values = current.iter().zip(trial).step_by(assembler.jet.len());
            values.map(|(&current, &trial)| trial - current).map(|change| weights[0] * change * change).collect()
        })?;
        let mut sums = vec![sum_over_points(&squared_coefficients)?, sum_over_points(&squared_changes)?];
        for (constraint, scaled) in assembler.constraints.iter().zip(scaled_rows) {
            sums.push(self.sum_constraint_rows(constraint, scaled, trial)?);
        }
        Tensor::cat(&sums, 1)
    }

    fn sum_constraint_rows(&self, constraint: &ConstraintKernels, scaled: &Tensor, trial: &Iterate) -> Result<Tensor> {
        let operands =
            [scaled, &constraint.evaluate(self.system, &trial.jets)?, &constraint.quadrature_weights(self.system)?];
        sum_over_points(&constraint.maps.map(operands, |[scaled, residuals, weights]| {
            let (scales, current) = scaled.split_at(constraint.residual_count());
            let rows = || 0..constraint.residual_count();
            let is_finite = |row: usize| residuals[row].is_finite();
            // A row that is no longer finite keeps its current residual, so that losing it does not lower the objective.
            let trial = |row: usize| is_finite(row).select(scales[row] * residuals[row], current[row]);
            vec![
                rows().map(|row| current[row] * current[row]).sum(),
                rows().map(|row| trial(row) * trial(row)).sum(),
                rows().map(|row| is_finite(row).select(0.0, scales[row].select(weights[0], 0.0))).sum(),
                rows().map(|row| is_finite(row).select(0.0, weights[0])).sum(),
            ]
        })?)
    }

    /// Reads the result of [`Self::compute_metrics`].
    pub fn download_metrics(&self, metrics: &Tensor) -> Result<Vec<TrialMetrics>> {
        let parse_task = |sums: &[f64]| {
            let (norms, sums) = sums.split_at(2);
            let (squared_changes, constraint_sums) = sums.split_at(self.system.assembler.scales.len());
            let total = |index: usize| constraint_sums.iter().skip(index).step_by(CONSTRAINT_SUM_COUNT).sum();
            TrialMetrics {
                current: ObjectiveTerms { squared_residual_norm: total(0), squared_coefficient_norm: norms[0] },
                trial: ObjectiveTerms { squared_residual_norm: total(1), squared_coefficient_norm: norms[1] },
                newly_non_finite_weight: total(2),
                non_finite_weight: total(3),
                step_size: squared_changes.iter().copied().fold(0.0, f64::max).sqrt(),
            }
        };
        Ok(download(metrics)?.chunks(metrics.dims()[1]).map(parse_task).collect())
    }
}

/// `w = Aᵀ(AAᵀ + λI)⁻¹b`: the same minimum, from the smaller Gram matrix when there are fewer rows than columns.
fn solve_least_norm(jacobian: &BatchedJacobian, ridges: &Tensor) -> Result<Tensor> {
    let augmented = jacobian.to_dense()?;
    let column_count = jacobian.column_count();
    let transposed = augmented.narrow(1, 0, column_count)?;
    let right_side = map([&augmented.narrow(1, column_count, 1)?], |[right_side]| right_side.to_vec())?;
    let factorization = Cholesky::factor(&matmul(&transposed.t()?, &transposed)?, ridges)?;
    matmul(&factorization.solve(&right_side)?, &transposed.t()?)
}
