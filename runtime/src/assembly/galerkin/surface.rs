//! The integrands on an element's surface: the numerical flux, its adjoint term, and upwinding.
//!
//! All are the flux `F·n` plus a coefficient times the gap `d`. The Jacobian holds those coefficients constant. That
//! omits terms of the size of the gap, which vanishes as the solution is resolved.

use super::GalerkinSpace;
use super::bilinear::Coupling;
use super::conditions::GapCorrection;
use super::integrands::{OPPOSITE_TRACE, PointFunctions, TRACE, TermValues, add_product};

/// A sum of at most this share of its terms is rounding.
const CANCELLATION: f64 = 1e-13;

/// What the surface terms of one group in one element need of the flux.
pub(super) struct SurfaceFlux {
    /// `F·n` for each row.
    normal_flux: PointFunctions<usize>,
    /// Its derivative, for each row, column and trial channel.
    normal_flux_jacobian: PointFunctions<(usize, usize, usize)>,
    /// The coefficient of each primary's gap, for each row and test channel: `(row, test, column)`.
    gap_coefficients: PointFunctions<(usize, usize, usize)>,
    /// For each primary, the change in its normal derivative that a unit gap stands for.
    pub penalties: Vec<Vec<f64>>,
}

/// The surface integrands, by row and test channel, and their derivatives.
pub(super) struct SurfaceIntegrands {
    pub residual: PointFunctions<(usize, usize)>,
    pub jacobian: PointFunctions<Coupling>,
}

impl SurfaceFlux {
    pub fn new(space: &GalerkinSpace, group: usize, element: usize, values: &TermValues) -> Self {
        let tables = &space.elements[element];
        let normals = &tables.surface.normals;
        let point_count = tables.surface.len();
        let primary_count = space.problem.groups[group].fields.primary_count;
        let mut normal_flux = PointFunctions::new(point_count);
        for (term, flux) in values.terms() {
            normal_flux.add_product(term.row, flux, &normals[term.channel - 1]);
        }
        let mut normal_flux_jacobian = PointFunctions::new(point_count);
        // The derivative of each term in the normal derivative of each primary.
        let mut along_normal = PointFunctions::new(point_count);
        for (entry, derivative) in values.jacobian() {
            let (row, column) = (entry.term.row, space.problem.components[entry.component].row);
            if entry.term.channel > 0 {
                normal_flux_jacobian.add_product(
                    (row, column, entry.channel),
                    derivative,
                    &normals[entry.term.channel - 1],
                );
            }
            if entry.channel > 0 {
                along_normal.add_product((row, entry.term.channel, column), derivative, &normals[entry.channel - 1]);
            }
        }
        let mut diffusivity = PointFunctions::new(point_count);
        for ((row, test, column), derivative) in along_normal.iter().filter(|((_, test, _), _)| *test > 0) {
            diffusivity.add_product((row, column), derivative, &normals[test - 1]);
        }

        let zeros = vec![0.0; point_count];
        let upwind = |row: usize, speeds: &[f64]| -> Vec<f64> {
            let signs = diffusivity.get((row, row)).unwrap_or(&zeros);
            speeds.iter().zip(signs).map(|(speed, sign)| 0.5 * speed.abs().copysign(*sign)).collect()
        };
        let mut penalties = vec![tables.penalties.clone(); primary_count];
        for (row, penalties) in penalties.iter_mut().enumerate() {
            let Some(speeds) = normal_flux_jacobian.get((row, row, 0)) else { continue };
            let diagonal = diffusivity.get((row, row)).unwrap_or(&zeros);
            for (point, upwind) in
                upwind(row, speeds).into_iter().enumerate().filter(|&(point, _)| diagonal[point] != 0.0)
            {
                penalties[point] += (upwind - 0.5 * speeds[point]) / diagonal[point];
            }
        }

        // The numerical flux is the flux at the trace's value, and at a normal derivative that the gap has changed.
        let mut flux_per_gap = PointFunctions::new(point_count);
        for ((row, column), values) in diffusivity.iter() {
            flux_per_gap.add_product((row, column), values, &penalties[column]);
        }
        for ((row, column, _), values) in
            normal_flux_jacobian.iter().filter(|((_, column, trial), _)| *trial == 0 && *column < primary_count)
        {
            flux_per_gap.add((row, column), 1.0, values);
        }
        let mut gap_coefficients = PointFunctions::new(point_count);
        for ((row, column), values) in flux_per_gap.iter() {
            gap_coefficients.add((row, 0, column), -1.0, values);
            gap_coefficients.add((row, TRACE, column), 1.0, values);
        }
        for ((row, test, column), values) in along_normal.iter() {
            if test > 0 || row >= primary_count {
                gap_coefficients.add((row, test, column), 1.0, values);
                continue;
            }
            // Convection in the source: the element takes the inflow, and the trace the outflow.
            gap_coefficients.add((row, 0, column), 0.5, values);
            gap_coefficients.add((row, TRACE, column), 0.5, values);
            if row == column {
                let upwind = upwind(row, values);
                gap_coefficients.add((row, 0, column), -1.0, &upwind);
                gap_coefficients.add((row, TRACE, column), 1.0, &upwind);
            }
        }
        Self { normal_flux, normal_flux_jacobian, gap_coefficients, penalties }
    }
}

/// One group's surface terms in one element.
pub(super) struct SurfaceAssembler<'a> {
    pub space: &'a GalerkinSpace<'a>,
    pub group: usize,
    pub element: usize,
    pub flux: &'a SurfaceFlux,
    /// One for each of the space's condition sites.
    pub corrections: &'a [GapCorrection],
}

impl SurfaceAssembler<'_> {
    pub fn compute_integrands(&self, state: &[f64], with_jacobian: bool) -> SurfaceIntegrands {
        let tables = &self.space.elements[self.element];
        let point_count = tables.surface.len();
        let gaps = self.compute_gaps(state);
        let gap_jacobian = with_jacobian.then(|| self.compute_gap_jacobian());
        let mut residual = PointFunctions::new(point_count);
        let mut jacobian = PointFunctions::new(point_count);
        for (row, flux) in self.flux.normal_flux.iter() {
            residual.add((row, 0), -1.0, flux);
            residual.add((row, TRACE), 1.0, flux);
        }
        for ((row, column, trial), derivative) in self.flux.normal_flux_jacobian.iter().filter(|_| with_jacobian) {
            jacobian.add(Coupling { row, column, test: 0, trial }, -1.0, derivative);
            jacobian.add(Coupling { row, column, test: TRACE, trial }, 1.0, derivative);
        }
        let adjoint_mask = self.build_adjoint_mask();
        for ((row, test, primary), coefficients) in self.flux.gap_coefficients.iter() {
            let is_adjoint = (1..TRACE).contains(&test);
            let masked = adjoint_mask.as_ref().filter(|_| is_adjoint).map(|mask| {
                mask.iter().zip(coefficients).map(|(mask, coefficient)| mask * coefficient).collect::<Vec<_>>()
            });
            let coefficients = masked.as_deref().unwrap_or(coefficients);
            residual.add_product((row, test), coefficients, &gaps[primary]);
            for ((column, trial), derivative) in gap_jacobian.iter().flat_map(|all| all[primary].iter()) {
                jacobian.add_product(Coupling { row, column, test, trial }, coefficients, derivative);
            }
        }
        if with_jacobian && adjoint_mask.is_some() {
            self.flush_cancelled_fluxes(&mut jacobian);
        }
        let mut integrands = SurfaceIntegrands { residual, jacobian };
        self.impose_split_conditions(&gaps, with_jacobian, &mut integrands);
        integrands
    }

    /// Zero where every condition is one on a flux, and else one. There the adjoint term is not needed for symmetry, and
    /// without it the method is that of conforming elements. `None` if there is no such point.
    fn build_adjoint_mask(&self) -> Option<Vec<f64>> {
        let tables = &self.space.elements[self.element];
        let mut mask = None;
        for segment in tables.segments.iter().filter(|segment| segment.trace.is_none()) {
            let natural = segment.condition_site.iter().flat_map(|&(site, _)| &self.corrections[site].is_natural);
            for (point, _) in segment.points.clone().zip(natural).filter(|&(_, &is_natural)| is_natural) {
                mask.get_or_insert_with(|| vec![1.0; tables.surface.len()])[point] = 0.0;
            }
        }
        mask
    }

    /// A condition that prescribes the flux cancels the flux's derivative. Exact zeros there save the matrix products.
    fn flush_cancelled_fluxes(&self, jacobian: &mut PointFunctions<Coupling>) {
        let mut sizes = PointFunctions::new(self.space.elements[self.element].surface.len());
        for ((row, _, _), derivatives) in
            self.flux.normal_flux_jacobian.iter().filter(|((row, column, trial), _)| row == column && *trial > 0)
        {
            sizes.get_mut(row).iter_mut().zip(derivatives).for_each(|(size, derivative)| *size += derivative.abs());
        }
        let keys: Vec<_> = jacobian
            .iter()
            .map(|(key, _)| key)
            .filter(|key| key.test == 0 && (1..TRACE).contains(&key.trial))
            .collect();
        for key in keys {
            // Other columns may have other units, so they are compared with their own flux terms.
            let reference = if key.row == key.column {
                sizes.get(key.row)
            } else {
                self.flux.normal_flux_jacobian.get((key.row, key.column, key.trial))
            };
            for (value, size) in jacobian.get_mut(key).iter_mut().zip(reference.unwrap_or_default()) {
                *value = if value.abs() <= CANCELLATION * size.abs() { 0.0 } else { *value };
            }
        }
    }

    fn primary_count(&self) -> usize {
        self.flux.penalties.len()
    }

    /// For each primary, its gap at each surface point.
    fn compute_gaps(&self, state: &[f64]) -> Vec<Vec<f64>> {
        let (space, tables) = (self.space, &self.space.elements[self.element]);
        let compute_gap = |row: usize| {
            let coefficients = &state[space.layout.element_range(self.group, row, self.element)];
            let mut gap = tables.surface.evaluate(0, coefficients, 0..tables.surface.len());
            gap.iter_mut().for_each(|value| *value = -*value);
            for segment in &tables.segments {
                let gap = &mut gap[segment.points.clone()];
                match (segment.trace, segment.condition_site) {
                    (Some(link), _) => {
                        add_product(
                            gap,
                            1.0,
                            space.faces[link.face].values.as_ref(),
                            &state[space.trace_range(self.group, row, link)],
                        );
                    }
                    (None, Some((site, _))) => gap.copy_from_slice(&self.corrections[site].gaps[row]),
                    (None, None) => unreachable!("a segment with no trace lies on the boundary"),
                }
            }
            gap
        };
        (0..self.primary_count()).map(compute_gap).collect()
    }

    /// For each primary, the derivative of its gap in each column and trial channel.
    fn compute_gap_jacobian(&self) -> Vec<PointFunctions<(usize, usize)>> {
        let tables = &self.space.elements[self.element];
        let mut jacobians: Vec<_> =
            (0..self.primary_count()).map(|_| PointFunctions::new(tables.surface.len())).collect();
        for segment in &tables.segments {
            match (segment.trace, segment.condition_site) {
                (None, Some((site, _))) => {
                    for (key, derivative) in self.corrections[site].jacobian.iter() {
                        jacobians[key.gap].get_mut((key.column, key.trial))[segment.points.clone()]
                            .copy_from_slice(derivative);
                    }
                }
                _ => {
                    for (row, jacobian) in jacobians.iter_mut().enumerate() {
                        jacobian.get_mut((row, 0))[segment.points.clone()].fill(-1.0);
                        jacobian.get_mut((row, TRACE))[segment.points.clone()].fill(1.0);
                    }
                }
            }
        }
        jacobians
    }

    /// At a split the traces' rows are not a balance of fluxes: each gap must equal the one that the conditions give.
    fn impose_split_conditions(&self, gaps: &[Vec<f64>], with_jacobian: bool, integrands: &mut SurfaceIntegrands) {
        let primary_count = self.primary_count();
        for segment in self.space.elements[self.element].segments.iter().filter(|segment| segment.trace.is_some()) {
            let Some((site, side)) = segment.condition_site else { continue };
            let (points, correction) = (segment.points.clone(), &self.corrections[site]);
            for (row, gap) in gaps.iter().enumerate() {
                let targets = gap[points.clone()].iter().zip(&correction.gaps[side * primary_count + row]);
                for (residual, (gap, target)) in
                    integrands.residual.get_mut((row, TRACE))[points.clone()].iter_mut().zip(targets)
                {
                    *residual = gap - target;
                }
            }
            if !with_jacobian {
                continue;
            }
            let jacobian = &mut integrands.jacobian;
            let trace_rows: Vec<_> = jacobian.iter().map(|(key, _)| key).filter(|key| key.test == TRACE).collect();
            trace_rows.into_iter().for_each(|key| jacobian.get_mut(key)[points.clone()].fill(0.0));
            for row in 0..primary_count {
                jacobian.get_mut(Coupling { row, column: row, test: TRACE, trial: 0 })[points.clone()].fill(-1.0);
                jacobian.get_mut(Coupling { row, column: row, test: TRACE, trial: TRACE })[points.clone()].fill(1.0);
            }
            for (key, derivatives) in correction.jacobian.iter().filter(|(key, _)| key.side == side) {
                let test = if key.gap / primary_count == side { TRACE } else { OPPOSITE_TRACE };
                let coupling = Coupling { row: key.gap % primary_count, column: key.column, test, trial: key.trial };
                jacobian.get_mut(coupling)[points.clone()]
                    .iter_mut()
                    .zip(derivatives)
                    .for_each(|(sum, derivative)| *sum -= derivative);
            }
        }
    }
}
