//! Tests that a slab's Jacobian determines the fields.
//!
//! The ridge rows make inverse iteration cheap: with right-hand side `x` in those rows alone, the solution is
//! `ridge²·(AᵀA + ridge²)⁻¹·x`. A null vector of the equations shows in a discretization as a singular value of the size of
//! its truncation error, which falls with the degree. That of a well-posed problem does not depend on the degree.

use raphson_dsl::quasi_random;

use super::discretization::Discretization;
use super::indicator::PatchErrors;
use super::slab::SlabSolution;
use super::termination::Termination;
use tracing::debug;

#[derive(Clone, Copy, Debug)]
pub(super) struct ConditioningOptions {
    /// A quantity is undetermined if its null-space component exceeds this fraction of its scale. A free quantity gives
    /// a fraction of order one.
    pub max_null_space_fraction: f64,
    /// The smallest singular value has not converged if the fine level's is below this fraction of the coarse level's.
    pub min_level_ratio: f64,
    /// A singular value below this is zero, unless the patches are so narrow that a regular one could be as small.
    pub singular_value: f64,
    /// A singular vector counts if its L2 norm is this fraction of its coefficients' root mean square. Others belong to
    /// slivers or tiny patches.
    pub min_extent: f64,
}

impl Default for ConditioningOptions {
    fn default() -> Self {
        Self { max_null_space_fraction: 0.03, min_level_ratio: 0.3, singular_value: 3e-11, min_extent: 0.01 }
    }
}

/// The smallest singular value of the scaled Jacobian, and its vector.
pub(super) struct SmallestMode {
    pub singular_value: f64,
    /// Its coefficients have a root mean square of 1 per patch, relative to the scales.
    vector: Vec<f64>,
}

impl SlabSolution<'_> {
    /// One step of inverse iteration from a generic vector of the size of the scales.
    fn project_generic_vector(&self) -> Option<Vec<f64>> {
        let layout = &self.slab.layout;
        let build_entry = |column: usize| {
            let is_field = column < layout.unknown_offset(0);
            let function = if is_field { column % layout.function_count } else { 0 };
            self.scales()[layout.quantity(column)] * (0.5 + quasi_random(column)[0]) / (1 + function) as f64
        };
        self.linear_solver
            .project_onto_null_space(&self.system, &(0..layout.len()).map(build_entry).collect::<Vec<_>>())
    }

    /// `None` without a factorization.
    pub fn find_smallest_mode(&self) -> Option<SmallestMode> {
        let solver = &self.linear_solver;
        let normalize = |mut vector: Vec<f64>| {
            let norm = solver.measure_ridge_norm(&self.system, &vector);
            vector.iter_mut().for_each(|entry| *entry /= norm);
            (vector, norm)
        };
        let (first, _) = normalize(self.project_generic_vector()?);
        let (vector, gain) = normalize(solver.project_onto_null_space(&self.system, &first)?);
        Some(SmallestMode { singular_value: solver.get_ridge() * (gain.recip() - 1.0).max(0.0).sqrt(), vector })
    }
}

impl Discretization<'_> {
    /// The last unknown or judged component whose norm in `vector` exceeds `fraction` of its scale. Unknowns come last,
    /// and an undetermined one also leaves the fields undetermined.
    fn find_large_quantity(&self, solution: &SlabSolution, vector: Vec<f64>, fraction: f64) -> Option<usize> {
        let program = self.domain.program;
        let norms = solution.system.rms_norms(&solution.system.evaluate(vector), None);
        (0..program.components.len() + program.unknowns.len()).rev().find(|&quantity| {
            program.components.get(quantity).is_none_or(|component| program.fields[component.field].judged)
                && norms[quantity] > fraction * solution.scales()[quantity]
        })
    }

    /// Fails if the null space of the Jacobian contains an unknown or a judged field.
    pub fn check_null_space(&self, solution: &SlabSolution) -> Result<(), Termination> {
        let fraction = self.options.conditioning.max_null_space_fraction;
        let vector = solution.project_generic_vector();
        let quantity = vector.and_then(|vector| self.find_large_quantity(solution, vector, fraction));
        quantity.map_or(Ok(()), |quantity| Err(Termination::Underdetermined { quantity }))
    }

    /// Fails if the smallest singular value is zero. If it may still be, returns where its vector is unresolved.
    pub fn check_smallest_mode(
        &self,
        fine: &SlabSolution,
        coarse_value: f64,
    ) -> Result<Option<PatchErrors>, Termination> {
        let options = &self.options.conditioning;
        let Some(mode) = fine.find_smallest_mode() else { return Ok(None) };
        debug!(coarse = coarse_value, fine = mode.singular_value, "smallest singular values");
        let is_singular = mode.singular_value < options.singular_value;
        if !is_singular && mode.singular_value > options.min_level_ratio * coarse_value {
            return Ok(None);
        }
        let Some(quantity) = self.find_large_quantity(fine, mode.vector.clone(), options.min_extent) else {
            return Ok(None);
        };
        if is_singular {
            let is_conclusive = self.estimate_regular_singular_value(fine) > options.singular_value;
            return if is_conclusive { Err(Termination::Underdetermined { quantity }) } else { Ok(None) };
        }
        let layout = &fine.slab.layout;
        let estimate_tail =
            |patch| self.estimate_tail_error(&self.fine, &mode.vector[layout.patch_columns(patch)], fine.scales());
        Ok(Some(PatchErrors {
            squares: (0..layout.patch_count).map(estimate_tail).collect(),
            ..PatchErrors::default()
        }))
    }

    /// A lower bound for a smooth mode, whose rows are divided by the derivatives' gain on the narrowest patch.
    fn estimate_regular_singular_value(&self, solution: &SlabSolution) -> f64 {
        let program = self.domain.program;
        let mut smallest: f64 = 1.0;
        for axis in self.mesh_axes() {
            let order = program.components.iter().map(|component| component.orders.0[axis]).max().unwrap_or(0);
            let cells = &solution.slab.mesh.bounding_boxes;
            let width = cells.iter().map(|cell| cell.width(axis)).fold(f64::INFINITY, f64::min);
            let length = self.options.discretization.sharpness * self.domain.extent(axis);
            smallest = smallest.min((width / length).powi(order.into()));
        }
        smallest
    }
}
