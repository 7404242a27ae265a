//! States of a space: their norms, and their conversion from and to functions.

use std::sync::Arc;

use raphson_dsl::Point;
use rayon::prelude::*;

use super::integrands::add_product;
use super::space::ConditionSite;
use super::{GalerkinSpace, GalerkinSystem};
use crate::linalg::add_scaled;
use crate::metrics::Moments;
use crate::space::{Basis, DiscreteFunction, DofLayout, TimeSlab, get_legendre_basis};

impl GalerkinSpace<'_> {
    /// The mean and the variance of each component.
    pub fn compute_moments(&self, state: &[f64]) -> Vec<Moments> {
        let mut moments = vec![Moments::default(); self.problem.components.len()];
        for (component, moments) in moments.iter_mut().enumerate() {
            for (element, tables) in self.elements.iter().enumerate() {
                // The basis is orthonormal, and its first function is 1.
                let coefficients = &state[self.component_range(component, element)];
                let variance = coefficients[1..].iter().map(|value| value * value).sum();
                moments.add_group(tables.measure, coefficients[0], variance);
            }
        }
        moments
    }

    /// The root mean square of each component.
    pub fn compute_norms(&self, state: &[f64]) -> Vec<f64> {
        self.compute_moments(state).iter().map(|moments| moments.rms_about(0.0)).collect()
    }

    /// The values of `component` at the points of a constraint: in the elements, or where that condition holds.
    pub fn evaluate_on_support(&self, state: &[f64], constraint: usize, component: usize) -> Vec<f64> {
        let get_coefficients = |element: usize| &state[self.component_range(component, element)];
        let mut values = Vec::new();
        if self.problem.domain().program.constraints[constraint].is_equations() {
            for (element, tables) in self.elements.iter().enumerate() {
                values.extend(tables.volume.evaluate(0, get_coefficients(element), 0..tables.volume.len()));
            }
        }
        let holds = |site: &&ConditionSite| site.constraints.iter().any(|&(index, _)| index == constraint);
        for (element, points) in self.condition_sites.iter().filter(holds).flat_map(|site| &site.sides) {
            values.extend(self.elements[*element].surface.evaluate(0, get_coefficients(*element), points.clone()));
        }
        values
    }

    /// The weights of a squared norm in which each component of `state` has about the same size.
    pub(super) fn compute_norm_weights(&self, state: &[f64]) -> Vec<f64> {
        let norms = self.compute_norms(state);
        let largest = norms.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
        let mut weights = vec![0.0; state.len()];
        for (component, norm) in norms.into_iter().enumerate() {
            // A component that a first sweep has hardly reached may grow far beyond its present size.
            let scale = norm.max(1e-3 * largest) / largest;
            for (element, tables) in self.elements.iter().enumerate() {
                weights[self.component_range(component, element)].fill(tables.measure / (scale * scale));
            }
        }
        weights
    }

    /// The state nearest to a function, which gives every component at each point.
    pub fn project(&self, function: &(dyn Fn(&[Point]) -> Vec<f64> + Sync)) -> Vec<f64> {
        let component_count = self.problem.components.len();
        let sample = |tables: &super::space::ElementTables| {
            let coordinates = &tables.volume.coordinates;
            let point =
                |index: usize| std::array::from_fn(|axis| coordinates.get(axis).map_or(0.0, |values| values[index]));
            function(&(0..tables.volume.len()).map(point).collect::<Vec<Point>>())
        };
        let samples: Vec<_> = self.elements.par_iter().with_min_len(4).map(sample).collect();
        let mut state = vec![0.0; self.layout.len()];
        for (element, (tables, values)) in self.elements.iter().zip(samples).enumerate() {
            for component in 0..component_count {
                let means: Vec<_> = values
                    .iter()
                    .skip(component)
                    .step_by(component_count)
                    .map(|value| value / tables.measure)
                    .collect();
                tables.volume.add_moments(0, &means, &mut state[self.component_range(component, element)]);
            }
        }
        self.fill_traces(&mut state);
        state
    }

    /// The state in which each component is constant.
    pub fn build_constant_state(&self, values: &[f64]) -> Vec<f64> {
        let mut state = vec![0.0; self.layout.len()];
        for (component, &value) in values.iter().enumerate() {
            (0..self.elements.len()).for_each(|element| state[self.component_range(component, element).start] = value);
        }
        self.fill_traces(&mut state);
        state
    }

    /// Sets each trace, which must be zero, to the mean of the elements that read it.
    fn fill_traces(&self, state: &mut [f64]) {
        for (element, tables) in self.elements.iter().enumerate() {
            for segment in &tables.segments {
                let Some(link) = segment.trace else { continue };
                let face = &self.faces[link.face];
                let weights = &tables.surface.weights[segment.points.clone()];
                let factor = 0.5 * face.trace_count as f64 / weights.iter().sum::<f64>();
                for (component, index) in
                    self.problem.components.iter().enumerate().filter(|(_, index)| index.is_primary)
                {
                    let mut values = tables.surface.evaluate(
                        0,
                        &state[self.component_range(component, element)],
                        segment.points.clone(),
                    );
                    values.iter_mut().zip(weights).for_each(|(value, weight)| *value *= weight);
                    add_product(
                        &mut state[self.trace_range(index.group, index.row, link)],
                        factor,
                        face.values.transpose(),
                        &values,
                    );
                }
            }
        }
    }

    /// A state of a [subspace](Self::to_subspace), as one of this space.
    pub fn prolong(&self, subspace: &Self, state: &[f64]) -> Vec<f64> {
        let mut prolonged = vec![0.0; self.layout.len()];
        for component in 0..self.problem.components.len() {
            for element in 0..self.elements.len() {
                add_scaled(
                    &mut prolonged[self.component_range(component, element)],
                    1.0,
                    &state[subspace.component_range(component, element)],
                );
            }
        }
        for group in 0..self.problem.group_count() {
            for face in (0..self.faces.len()).filter(|&face| subspace.trace_function_count(face) > 0) {
                let sources =
                    state[subspace.layout.face_block(group, face)].chunks(subspace.trace_function_count(face));
                let targets =
                    prolonged[self.layout.face_block(group, face)].chunks_mut(self.trace_function_count(face).max(1));
                targets.zip(sources).for_each(|(target, source)| add_scaled(target, 1.0, source));
            }
        }
        prolonged
    }

    /// The state as Legendre polynomials of the highest degree on every element.
    pub fn to_function(&self, state: &[f64]) -> DiscreteFunction {
        let degree = self.elements.iter().map(|tables| tables.degree).max().unwrap_or_default();
        let basis = get_legendre_basis(&self.mesh.mesh.cells[0], degree).clone();
        let component_count = self.problem.components.len();
        let layout = DofLayout {
            patch_count: self.elements.len(),
            component_count,
            function_count: basis.len(),
            unknown_count: 0,
            integral_count: 0,
            integral_function_count: 1,
            slab_count: 1,
        };
        let mut coefficients = vec![0.0; layout.len()];
        for (element, tables) in self.elements.iter().enumerate() {
            for component in 0..component_count {
                let source = &state[self.component_range(component, element)];
                let target = &mut coefficients[layout.component_offset(element, component)..][..source.len()];
                target.copy_from_slice(source);
                tables.basis.convert_to_legendre(target);
            }
        }
        let slab = TimeSlab { mesh: Arc::new(self.mesh.mesh.clone()), basis, layout, coefficients };
        DiscreteFunction { component_count, time: None, slabs: vec![slab] }
    }
}

impl GalerkinSystem<'_> {
    /// One Newton step from constant `values` towards the constants that meet the boundary conditions on average.
    /// `None` if the conditions do not determine the gaps there.
    pub fn balance_constants(self, values: &[f64]) -> Option<Vec<f64>> {
        let space = self.space;
        let state = space.build_constant_state(values);
        let mut balanced = values.to_vec();
        for (group, compiled) in space.problem.groups.iter().enumerate() {
            let corrections = self.evaluate_group(group, &state).corrections;
            corrections
                .iter()
                .flat_map(|correction| correction.gaps.iter().flatten())
                .all(|gap| gap.is_finite())
                .then_some(())?;
            let mut gaps = vec![0.0; compiled.fields.primary_count];
            let mut derivatives = gaps.clone();
            for (site, correction) in space.condition_sites.iter().zip(&corrections) {
                let [(element, points)] = site.sides.as_slice() else { continue };
                let tables = &space.elements[*element];
                // A gap times its penalty is a flux.
                let weights = tables.surface.weights[points.clone()].iter().zip(&tables.penalties[points.clone()]);
                let integrate = |values: &[f64]| {
                    weights.clone().zip(values).map(|((weight, penalty), value)| weight * penalty * value).sum::<f64>()
                };
                gaps.iter_mut().zip(&correction.gaps).for_each(|(sum, values)| *sum += integrate(values));
                for (key, values) in
                    correction.jacobian.iter().filter(|(key, _)| key.trial == 0 && key.column == key.gap)
                {
                    derivatives[key.gap] += integrate(values);
                }
            }
            for ((&component, gap), derivative) in compiled.fields.components.iter().zip(gaps).zip(derivatives) {
                balanced[component] -= if derivative < 0.0 { gap / derivative } else { 0.0 };
            }
        }
        Some(balanced)
    }
}
