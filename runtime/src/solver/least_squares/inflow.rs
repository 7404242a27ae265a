//! Finds boundaries at which information enters the domain, and no condition supplies it.
//!
//! The compiler cannot decide this where the speeds depend on the solution, and least squares would return the smoothest
//! of many solutions at both levels.

use faer::Mat;
use faer::linalg::solvers::Solve;
use raphson_dsl::{Constraint, MultiIndex, PointWithNormal, Support, quasi_random};

use super::discretization::Discretization;
use super::slab::SlabSolution;
use super::termination::Termination;
use crate::mesh::{Cell, ConstraintPoints, QuadraturePoints};
use crate::solver::symbol::{Symbol, SymbolTerm};

/// The lines per slab and axis at whose ends the boundary is tested.
const LINE_COUNT: usize = 8;
/// A singular value of a matrix with normalized rows or columns counts as zero below this.
const RANK_TOLERANCE: f64 = 1e-9;

/// A point of the boundary, with the linearized equations and the conditions that hold there.
struct BoundarySample {
    location: PointWithNormal,
    equations: Symbol,
    /// The terms of each condition's residual.
    conditions: Vec<Vec<SymbolTerm>>,
}

impl BoundarySample {
    fn list_conditions_on(&self, components: &[usize]) -> Vec<&[SymbolTerm]> {
        let reads_any = |terms: &&[SymbolTerm]| terms.iter().any(|term| components.contains(&term.component));
        self.conditions.iter().map(Vec::as_slice).filter(reads_any).collect()
    }
}

impl Discretization<'_> {
    pub fn check_inflow_conditions(&self, solution: &SlabSolution) -> Result<(), Termination> {
        let program = self.domain.program;
        let transported = self.list_transported_components();
        let has_spatial_derivative =
            |&component: &usize| program.space_axes().any(|axis| program.components[component].orders.0[axis] > 0);
        if program.axes.len() < 2 || !transported.iter().any(has_spatial_derivative) || self.has_interior_data() {
            return Ok(());
        }
        let samples = self.sample_boundary(solution);
        let open_inflow = match program.time {
            Some(time) => {
                samples.iter().find(|sample| self.lacks_condition(sample, &transported, time, solution.scales()))
            }
            None => transported.iter().find_map(|&component| self.find_open_steady_inflow(&samples, component)),
        };
        open_inflow.map_or(Ok(()), |sample| Err(Termination::MissingInflowCondition(sample.location.point)))
    }

    /// The components of first order in space, and in time if there is time.
    fn list_transported_components(&self) -> Vec<usize> {
        let program = self.domain.program;
        let is_transported = |&index: &usize| {
            let MultiIndex(orders) = program.components[index].orders;
            orders.iter().all(|&order| order <= 1) && program.time.is_none_or(|time| orders[time] == 1)
        };
        (0..program.components.len()).filter(is_transported).collect()
    }

    /// Whether observations, surplus equations or conditions inside the domain may stand in for an inflow condition.
    fn has_interior_data(&self) -> bool {
        let domain = &self.domain;
        let program = domain.program;
        let is_interior = |constraint: &Constraint| {
            let mut spatial_pins = constraint.pins.iter().filter(|pin| Some(pin.axis) != program.time);
            constraint.support == Support::Global && program.time.is_none()
                || spatial_pins.any(|pin| domain.face_at(pin.axis, domain.position(pin)).is_none())
                    && program.splits.is_empty()
        };
        !program.observations.is_empty()
            || program.equations().residuals.len() > program.components.len()
            || program.constraints.iter().any(is_interior)
    }

    fn sample_boundary(&self, solution: &SlabSolution) -> Vec<BoundarySample> {
        let mut slab_box = Cell::bounding_box(&self.domain);
        if let Some(time) = self.stepping_axis {
            let cell = solution.slab.mesh.cells[0];
            slab_box = slab_box.with_interval(time, [cell.low[time], cell.high[time]]);
        }
        let mut samples = Vec::new();
        for line in 0..LINE_COUNT {
            let point = slab_box.to_physical(quasi_random(line).map(|fraction| 2.0 * fraction - 1.0));
            for axis in self.domain.program.space_axes() {
                for (location, constraints) in self.domain.list_line_ends(point, axis) {
                    let mut conditions = Vec::new();
                    for constraint in constraints {
                        let terms = self.linearize_at(solution, constraint, location).terms;
                        conditions.extend(
                            terms.chunk_by(|first, second| first.residual == second.residual).map(<[_]>::to_vec),
                        );
                    }
                    samples.push(BoundarySample {
                        location,
                        equations: self.linearize_at(solution, 0, location),
                        conditions,
                    });
                }
            }
        }
        samples
    }

    fn linearize_at(&self, solution: &SlabSolution, index: usize, location: PointWithNormal) -> Symbol {
        let constraint = &self.domain.program.constraints[index];
        let context = &solution.system.context;
        let mesh = &solution.slab.mesh;
        let patch = mesh.locate(location.point);
        let quadrature = QuadraturePoints { nodes: vec![location], weights: vec![1.0] };
        let points = ConstraintPoints::within_patch(mesh, patch, index, mesh.bounding_boxes[patch], quadrature);
        let block = self.fine.build_block(context, constraint, &self.task.problem.kernels()[index], points);
        let evaluation = block.evaluate(context, &solution.state.coefficients);
        Symbol::new(constraint, |entry| block.jacobian_entry(&evaluation, entry)[0])
    }

    /// The outward speed that a first derivative contributes, in widths of the box.
    fn compute_outward_speed(&self, term: &SymbolTerm, location: PointWithNormal) -> f64 {
        let axis = term.orders.steps().next();
        axis.map_or(0.0, |axis| term.coefficient * location.normal[axis] / self.domain.extent(axis))
    }

    /// Whether some combination of the incoming characteristics of `components` changes no condition.
    fn lacks_condition(&self, sample: &BoundarySample, components: &[usize], time: usize, scales: &[f64]) -> bool {
        let Some(incoming) = self.find_incoming_characteristics(sample, components, time, scales) else { return false };
        let conditions = sample.list_conditions_on(components);
        // A surplus condition on a field that diffuses may determine the inflow through the equations.
        let other_count = self.domain.program.components.len() - components.len();
        let has_surplus = other_count > 0 && sample.conditions.len() >= other_count + incoming.ncols();
        if incoming.ncols() == 0 || has_surplus && sample.conditions.len() - conditions.len() > other_count {
            return false;
        }
        let mut rows = Mat::<f64>::zeros(conditions.len(), components.len());
        for (row, terms) in conditions.into_iter().enumerate() {
            for term in terms {
                let Some(column) = components.iter().position(|&component| component == term.component) else {
                    continue;
                };
                let size =
                    term.orders.steps().fold(scales[term.component], |size, axis| size / self.domain.extent(axis));
                rows[(row, column)] += term.coefficient * size;
            }
            let norm = rows.row(row).norm_l2().max(f64::MIN_POSITIVE);
            rows.row_mut(row).iter_mut().for_each(|entry| *entry /= norm);
        }
        compute_rank(&(rows * &incoming)) < compute_rank(&incoming)
    }

    /// Unit eigenvectors as columns, relative to `scales`. `None` unless the components' equations are hyperbolic.
    fn find_incoming_characteristics(
        &self,
        sample: &BoundarySample,
        components: &[usize],
        time: usize,
        scales: &[f64],
    ) -> Option<Mat<f64>> {
        let count = components.len();
        let symbol = sample.equations.restrict(components, time)?;
        let mut mass = Mat::<f64>::zeros(count, count);
        let mut flux = Mat::<f64>::zeros(count, count);
        let direction = if self.domain.program.backwards { -1.0 } else { 1.0 };
        for term in &symbol.terms {
            let scale = scales[components[term.component]];
            let entry = (term.residual, term.component);
            match (term.orders.total(), term.orders.0[time]) {
                (1, 1) => mass[entry] += direction * scale * term.coefficient / self.domain.extent(time),
                (0 | 1, 0) => flux[entry] += scale * self.compute_outward_speed(term, sample.location),
                _ => return None,
            }
        }
        let speeds = mass.partial_piv_lu().solve(flux);
        let eigen = Some(speeds).filter(|speeds| speeds.is_all_finite())?.eigen().ok()?;
        let values: Vec<_> = eigen.S().column_vector().iter().copied().collect();
        // At a wall, a speed that should vanish has the solution's error.
        let threshold = self.tol.sqrt() * values.iter().map(|value| value.norm()).fold(1.0, f64::max);
        if values.iter().any(|value| value.im.abs() > threshold) {
            return None;
        }
        let incoming: Vec<_> = (0..count).filter(|&index| values[index].re < -threshold).collect();
        // The sum of both parts keeps the two vectors of a nearly real pair independent.
        Some(Mat::from_fn(count, incoming.len(), |row, column| {
            let vector = eigen.U().col(incoming[column]);
            (vector[row].re + vector[row].im) / vector.norm_l2()
        }))
    }

    /// A steady characteristic needs a condition at either of its ends. So this is an open inflow, if an outflow is open too.
    fn find_open_steady_inflow<'s>(
        &self,
        samples: &'s [BoundarySample],
        component: usize,
    ) -> Option<&'s BoundarySample> {
        let terms = &samples.first()?.equations.terms;
        let mut derivatives = terms.iter().filter(|term| term.orders != MultiIndex::NONE);
        let residual = derivatives.clone().find(|term| term.component == component)?.residual;
        if !derivatives.all(|term| {
            (term.residual == residual) == (term.component == component)
                && (term.residual != residual || term.orders.total() == 1)
        }) {
            return None;
        }
        // A condition on a field that this one drives may determine it.
        let driven_residuals: Vec<_> =
            terms.iter().filter(|term| term.component == component).map(|term| term.residual).collect();
        let is_driven =
            |term: &&SymbolTerm| term.orders != MultiIndex::NONE && driven_residuals.contains(&term.residual);
        let driven: Vec<_> = terms.iter().filter(is_driven).map(|term| term.component).collect();

        let find_open = |direction: f64| {
            samples.iter().find(|sample| {
                let terms = || sample.equations.terms.iter().filter(|term| term.residual == residual);
                let speed_along =
                    |location| terms().map(|term| self.compute_outward_speed(term, location)).collect::<Vec<_>>();
                let outward: f64 = speed_along(sample.location).iter().sum();
                let all_axes = PointWithNormal { normal: [1.0; _], ..sample.location };
                let magnitude: f64 = speed_along(all_axes).iter().map(|speed| speed.abs()).sum();
                direction * outward > self.tol.sqrt() * magnitude && sample.list_conditions_on(&driven).is_empty()
            })
        };
        find_open(1.0).and(find_open(-1.0))
    }
}

fn compute_rank(matrix: &Mat<f64>) -> usize {
    if matrix.nrows() == 0 {
        return 0;
    }
    let factors = matrix.col_piv_qr();
    factors.thin_R().diagonal().column_vector().iter().filter(|pivot| pivot.abs() > RANK_TOLERANCE).count()
}
