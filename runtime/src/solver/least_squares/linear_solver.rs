//! The linear algebra of Newton's method on patches: scaling, factorization, and the reuse of factorizations.

use raphson_dsl::Point;

use super::discretization::Level;
use super::indicator::sum_squared_residuals;
use super::leak::select_large_residuals;
use super::scale_history::ScaleHistory;
use crate::assembly::{PatchSystem, RowScales, RowWeighting, SystemState, compute_row_scales};
use crate::linalg::{MultifrontalQr, add_scaled};
use crate::mesh::Mesh;

/// Cell widths that differ by less than this factor differ only by rounding.
const SAME_WIDTH_FACTOR: f64 = 1.0 + 1e-9;

#[derive(Clone, Copy, Debug)]
pub(super) struct LinearSolverOptions {
    /// The ridge on a step, relative to each quantity's scale. It is so small that it only acts on the null space.
    pub ridge: f64,
    /// The multiples of `ridge` that are tried in order until the factorization succeeds.
    pub ridge_factors: [f64; 3],
    /// The operations charged per factor entry for one solve. It is large, since a solve is bound by memory bandwidth.
    pub solve_flops_per_entry: f64,
    /// A factorization is expensive above this many operations per entry: several solves then cost less than a new one.
    pub expensive_flops_per_entry: f64,
    /// Chord method: a factorization is reused while the step norm contracts by this factor.
    pub max_contraction: f64,
    /// The same for an expensive factorization.
    pub max_expensive_contraction: f64,
    /// A nonlinear system is refactored after a relative step of this size, which changes its Jacobian.
    pub max_nonlinear_chord_step: f64,
    /// Any system is refactored after a relative step of this size, which invalidates its scales.
    pub max_chord_step: f64,
    /// The entries of a factorization that is cached for the next slab. Both levels then occupy memory at once.
    pub max_cached_entries: f64,
    /// A cached factorization is reused until a quantity's scale has changed by this factor.
    pub max_scale_drift: f64,
    /// The rounding errors of a step, relative to the scales.
    pub rounding_level: f64,
}

impl Default for LinearSolverOptions {
    fn default() -> Self {
        Self {
            ridge: 1e-9,
            ridge_factors: [1.0, 1e3, 1e6],
            solve_flops_per_entry: 100.0,
            expensive_flops_per_entry: 500.0,
            max_contraction: 0.1,
            max_expensive_contraction: 0.3,
            max_nonlinear_chord_step: 0.5,
            max_chord_step: 30.0,
            max_cached_entries: 1e8,
            max_scale_drift: 2.0,
            rounding_level: 1e-13,
        }
    }
}

/// A factorization, with the scales and the block structure of its system.
pub(super) struct CachedFactorization {
    factorization: MultifrontalQr,
    scales: Vec<f64>,
    row_scales: RowScales,
    block_shapes: Vec<BlockShape>,
}

/// The properties of a residual block that must match for a factorization to be reused.
struct BlockShape {
    constraint: usize,
    cell_widths: Point,
}

impl BlockShape {
    fn list(system: &PatchSystem) -> Vec<Self> {
        let points = system.blocks.iter().map(|block| &block.points);
        points.map(|points| Self { constraint: points.constraint, cell_widths: points.cell.widths() }).collect()
    }

    fn matches(&self, other: &Self) -> bool {
        self.constraint == other.constraint
            && are_within_factor(&self.cell_widths, &other.cell_widths, SAME_WIDTH_FACTOR)
    }
}

fn are_within_factor(left: &[f64], right: &[f64], factor: f64) -> bool {
    left.iter().zip(right).all(|(&left, &right)| left <= factor * right && right <= factor * left)
}

/// Solves the linearized least-squares problems of one slab, and counts the operations.
pub(super) struct PatchLinearSolver<'a> {
    options: LinearSolverOptions,
    pub mesh: &'a Mesh,
    row_weighting: RowWeighting,
    history: &'a ScaleHistory,
    /// Whether a step leaves the unknowns as they are.
    pub holds_unknowns: bool,
    /// The scale of each quantity.
    pub scales: Vec<f64>,
    pub row_scales: RowScales,
    factorization: Option<MultifrontalQr>,
    /// The ridge of the last factorization, and that over each quantity's scale at the time.
    ridge: f64,
    ridges: Vec<f64>,
    flop_count: f64,
}

impl<'a> PatchLinearSolver<'a> {
    pub fn new(mesh: &'a Mesh, level: &Level, history: &'a ScaleHistory, options: LinearSolverOptions) -> Self {
        Self {
            options,
            mesh,
            row_weighting: level.row_weighting,
            history,
            holds_unknowns: false,
            ridge: 0.0,
            ridges: Vec::new(),
            scales: Vec::new(),
            row_scales: Vec::new(),
            factorization: None,
            flop_count: 0.0,
        }
    }

    pub fn flop_count(&self) -> f64 {
        self.flop_count
    }

    pub fn is_factored(&self) -> bool {
        self.factorization.is_some()
    }

    fn is_expensive(&self) -> bool {
        let threshold = self.options.expensive_flops_per_entry;
        self.factorization.as_ref().is_some_and(|qr| qr.flop_count > threshold * qr.entry_count)
    }

    pub fn update_scales(&mut self, system: &PatchSystem, state: &SystemState) {
        self.scales = self.history.compute_scales(system, state);
        self.row_scales = compute_row_scales(system, state, &self.scales, self.row_weighting);
    }

    /// Scales and factors the Jacobian at `state`. Returns false if it is singular with every ridge.
    pub fn factor(&mut self, system: &PatchSystem, state: &SystemState) -> bool {
        // Free the old factors before allocating new ones.
        self.factorization = None;
        self.update_scales(system, state);
        for ridge_factor in self.options.ridge_factors {
            self.ridge = ridge_factor * self.options.ridge;
            self.ridges = self.scales.iter().map(|scale| self.ridge / scale).collect();
            if self.holds_unknowns {
                let layout = &system.context.layout;
                let unknown_ridges = self.ridges.iter_mut().skip(layout.component_count).take(layout.unknown_count);
                unknown_ridges.for_each(|ridge| *ridge /= self.ridge * f64::EPSILON);
            }
            if let Some(factorization) = system.factor(&self.mesh.tree, state, &self.row_scales, &self.ridges) {
                self.flop_count += factorization.flop_count;
                self.factorization = Some(factorization);
                return true;
            }
        }
        false
    }

    /// The step from `state`, by the current factorization.
    pub fn compute_step(&mut self, system: &PatchSystem, state: &SystemState) -> Vec<f64> {
        let right_hand_side: Vec<_> = system.residual(state, &self.row_scales).into_iter().map(|row| -row).collect();
        let factorization = self.factorization.as_ref().expect("a step follows a factorization");
        self.flop_count += self.options.solve_flops_per_entry * factorization.entry_count;
        factorization.solve(&right_hand_side, &|_| 0.0)
    }

    /// The least-squares solution for scaled rows, by the current factorization.
    pub fn solve_rows(&self, right_hand_side: &[f64]) -> Option<Vec<f64>> {
        Some(self.factorization.as_ref()?.solve(right_hand_side, &|_| 0.0))
    }

    /// For each quantity, the norm of the step that the largest residuals alone would take from `state`.
    pub fn measure_leak_step(&mut self, system: &PatchSystem, state: &SystemState) -> Vec<f64> {
        let factorization = self.factorization.as_ref().expect("a converged iteration has a factorization");
        self.flop_count += self.options.solve_flops_per_entry * factorization.entry_count;
        let mut coefficients =
            factorization.solve(&select_large_residuals(&system.residual(state, &self.row_scales)), &|_| 0.0);
        add_scaled(&mut coefficients, 1.0, &state.coefficients);
        system.rms_norms(state, Some(&system.evaluate(coefficients)))
    }

    /// Chord method: returns the step from `state` by the current factorization, unless a new factorization is needed.
    ///
    /// `last_step` led to `state`, and changed the fields by `last_step_size`. `next_step` is the step from `state`, if
    /// it has been computed already.
    pub fn propose_chord_step(
        &mut self,
        system: &PatchSystem,
        state: &SystemState,
        last_step: &[f64],
        last_step_size: f64,
        next_step: Option<Vec<f64>>,
    ) -> Option<Vec<f64>> {
        let options = self.options;
        if last_step_size >= options.max_chord_step {
            return None;
        }
        let next_step = next_step.unwrap_or_else(|| self.compute_step(system, state));
        let max_contraction =
            if self.is_expensive() { options.max_expensive_contraction } else { options.max_contraction };
        let contracts = self.step_norm(system, &next_step) < max_contraction * self.step_norm(system, last_step);
        let is_jacobian_valid = last_step_size < options.max_nonlinear_chord_step || system.is_linear();
        (contracts && is_jacobian_valid).then_some(next_step)
    }

    /// Removes the factorization, if it is worth caching for the next slab.
    pub fn take_factorization(&mut self, system: &PatchSystem) -> Option<CachedFactorization> {
        // A `where` filter may select other points in the next slab.
        let is_reusable = self.is_expensive()
            && self.factorization.as_ref()?.entry_count < self.options.max_cached_entries
            && system.blocks.iter().all(|block| block.constraint.filter.is_none());
        if !is_reusable {
            return None;
        }
        Some(CachedFactorization {
            factorization: self.factorization.take()?,
            scales: self.scales.clone(),
            row_scales: self.row_scales.clone(),
            block_shapes: BlockShape::list(system),
        })
    }

    /// Adopts the previous slab's factorization, if `system` has the same patches, time step and similar scales.
    pub fn reuse_factorization(&mut self, system: &PatchSystem, state: &SystemState, cached: CachedFactorization) {
        let shapes = BlockShape::list(system);
        let has_same_blocks = shapes.len() == cached.block_shapes.len()
            && shapes.iter().zip(&cached.block_shapes).all(|(shape, cached_shape)| shape.matches(cached_shape));
        if !has_same_blocks {
            return;
        }
        let scales = self.history.compute_scales(system, state);
        if are_within_factor(&scales, &cached.scales, self.options.max_scale_drift) {
            self.factorization = Some(cached.factorization);
            self.scales = cached.scales;
            self.row_scales = cached.row_scales;
        }
    }

    /// Removes from `vector` what the Jacobian's rows determine. `None` unless this solver made the factorization.
    ///
    /// The vector is the right-hand side of the ridge rows, so only what no other row determines remains of it.
    pub fn project_onto_null_space(&self, system: &PatchSystem, vector: &[f64]) -> Option<Vec<f64>> {
        let factorization = self.factorization.as_ref().filter(|_| !self.ridges.is_empty())?;
        let get_ridge_entry = |column: usize| self.ridges[system.context.layout.quantity(column)] * vector[column];
        Some(factorization.solve(&vec![0.0; system.row_count], &get_ridge_entry))
    }

    pub fn get_ridge(&self) -> f64 {
        self.ridge
    }

    /// The root mean square over patches of `vector`, in the scales of the factorization.
    pub fn measure_ridge_norm(&self, system: &PatchSystem, vector: &[f64]) -> f64 {
        let layout = &system.context.layout;
        let square =
            |(column, entry): (usize, &f64)| (self.ridges[layout.quantity(column)] / self.ridge * entry).powi(2);
        (vector.iter().enumerate().map(square).sum::<f64>() / layout.patch_count as f64).sqrt()
    }

    /// Keeps a component that is zero in `before` at zero, if the step has given it only rounding errors. Those would
    /// otherwise become its scale.
    pub fn clear_rounding_errors(&self, system: &PatchSystem, before: &[f64], after: &mut [f64]) {
        let layout = &system.context.layout;
        for component in 0..layout.component_count {
            let starts = (0..layout.patch_count).map(|patch| layout.component_offset(patch, component));
            let columns = starts.flat_map(|start| start..start + layout.function_count);
            let threshold = self.options.rounding_level * self.scales[component];
            if columns.clone().all(|column| before[column] == 0.0 && after[column].abs() < threshold) {
                columns.for_each(|column| after[column] = 0.0);
            }
        }
    }

    /// The objective of the line search: the root mean square over patches of the scaled residual norm.
    pub fn residual_norm(&self, system: &PatchSystem, state: &SystemState) -> f64 {
        let sum_of_squares: f64 = system.residual(state, &self.row_scales).iter().map(|row| row * row).sum();
        (sum_of_squares / system.context.layout.patch_count as f64).sqrt()
    }

    /// The Euclidean norm of `step`, with each coefficient divided by the scale of its quantity.
    pub fn step_norm(&self, system: &PatchSystem, step: &[f64]) -> f64 {
        let layout = &system.context.layout;
        let field_column_count = layout.unknown_offset(0);
        let component_scales = self.scales[..layout.component_count].iter().cycle();
        let mut sum_of_squares = 0.0;
        for (coefficients, scale) in step[..field_column_count].chunks(layout.function_count).zip(component_scales) {
            sum_of_squares += coefficients.iter().map(|coefficient| (coefficient / scale).powi(2)).sum::<f64>();
        }
        for (column, coefficient) in step.iter().enumerate().skip(field_column_count) {
            sum_of_squares += (coefficient / self.scales[layout.quantity(column)]).powi(2);
        }
        sum_of_squares.sqrt()
    }

    /// The volume-weighted scaled residual. Near convergence it is the relative error that the basis cannot remove.
    pub fn estimate_discretization_error(&self, system: &PatchSystem, state: &SystemState) -> f64 {
        let squares = sum_squared_residuals(system, state, &self.row_scales, false);
        let mut weighted_sum = 0.0;
        let mut total_volume = 0.0;
        for (bounding_box, squares) in self.mesh.bounding_boxes.iter().zip(&squares) {
            let volume = bounding_box.volume_fraction(&system.context.domain);
            weighted_sum += volume * squares.iter().sum::<f64>();
            total_volume += volume;
        }
        (weighted_sum / total_volume).sqrt()
    }
}
