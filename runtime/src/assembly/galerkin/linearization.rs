//! The factored Jacobian at one state, and solves with it.
//!
//! Each group's Jacobian is factored directly. The couplings between groups are applied at the quadrature points, within
//! GMRES preconditioned by block Gauss-Seidel, so the cost grows with the number of groups and not with its cube.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use faer::MatMut;
use raphson_dsl::Point;

use super::integrands::TermValues;
use super::problem::CompiledTerms;
use super::system::{ElementIntegrands, LocalResidual};
use super::{GalerkinSpace, GalerkinSystem};
use crate::linalg::{MultifrontalLu, add_scaled, solve_gmres};

/// The Jacobian of a multiplier's equation gains this share of its Schur complement. That lets an element eliminate its
/// pressure, and Newton's iteration on the true residual removes the perturbation (the iterated penalty method).
pub(super) const MULTIPLIER_RIDGE: f64 = 1e-6;
/// Newton's next step corrects what GMRES leaves.
const GMRES_TOLERANCE: f64 = 1e-6;
const MAX_GMRES_ITERATIONS: usize = 300;

/// The derivative of one row's source in the value of another group's component, at an element's volume points.
struct GroupCoupling {
    element: usize,
    row: usize,
    component: usize,
    derivatives: Vec<f64>,
}

/// What one element tells of its group, beside its matrix.
struct ElementSummary {
    residual: LocalResidual,
    couplings: Vec<GroupCoupling>,
    /// The integral of each Jacobian entry's magnitude.
    entry_norms: Vec<f64>,
    /// For each row, the size of its Jacobian on a smooth function, per unit volume. Its sign is that of the diagonal.
    stiffnesses: Vec<f64>,
    is_elliptic: bool,
}

/// A point condition as a spring, which holds no force if the condition only fixes a free constant.
struct Spring {
    element: usize,
    /// The element's basis at the point.
    basis_values: Vec<f64>,
    /// For each row of the group.
    stiffnesses: Vec<f64>,
}

struct GroupFactors {
    lu: MultifrontalLu,
    couplings: Vec<GroupCoupling>,
    /// One for each of the group's point conditions.
    springs: Vec<Spring>,
    /// For each element, the stiffness of each row.
    stiffnesses: Vec<Vec<f64>>,
}

pub(crate) struct Linearization<'a> {
    system: GalerkinSystem<'a>,
    groups: Vec<GroupFactors>,
    /// The size of each equation's terms per unit of each component, keyed by the equation's component and that one.
    pub coupling_sizes: BTreeMap<(usize, usize), f64>,
    /// Whether each primary diffuses with one sign along all axes of each element.
    pub is_elliptic: bool,
    /// For each axis, the geometric mean over the primaries of the root of their diffusivity along it.
    pub diffusion_lengths: Point,
}

impl<'a> Linearization<'a> {
    /// Returns the residual at `state` too.
    pub fn new(system: GalerkinSystem<'a>, state: &[f64]) -> (Self, Vec<f64>) {
        let mut linearization = Self {
            system,
            groups: Vec::new(),
            coupling_sizes: BTreeMap::new(),
            is_elliptic: true,
            diffusion_lengths: [1.0; _],
        };
        let mut residual = vec![0.0; state.len()];
        for group in 0..system.space.problem.group_count() {
            linearization.factor_group(group, state, &mut residual);
        }
        linearization.add_spring_forces(system.space, state, &mut residual);
        (linearization, residual)
    }

    fn factor_group(&mut self, group: usize, state: &[f64], residual: &mut [f64]) {
        let space = self.system.space;
        let compiled = &space.problem.groups[group];
        let evaluation = self.system.evaluate_group(group, state);
        let mut springs: Vec<_> =
            compiled.point_conditions.iter().map(|(point, _)| Spring::new(space, *point)).collect();
        let summaries: Vec<_> = space.elements.iter().map(|_| OnceLock::new()).collect();
        let lu = MultifrontalLu::factor(&space.mesh.mesh.tree.to_elimination_tree(), &|element| {
            let integrands = evaluation.compute_integrands(element, true);
            let mut local = evaluation.integrate_jacobian(element, &integrands);
            let mut summary = summarize_element(
                space,
                group,
                element,
                &integrands,
                evaluation.integrate_residual(element, &integrands),
            );
            regularize_multipliers(space, group, element, local.matrix.as_mut(), &mut summary.stiffnesses);
            for (spring, (_, terms)) in
                springs.iter().zip(&compiled.point_conditions).filter(|(spring, _)| spring.element == element)
            {
                spring.add_to_matrix(space, terms, &summary.stiffnesses, local.matrix.as_mut());
            }
            summaries[element].get_or_init(|| summary);
            local
        });
        let mut factors = GroupFactors { lu, couplings: Vec::new(), springs: Vec::new(), stiffnesses: Vec::new() };
        let mut entry_norms = vec![0.0; compiled.volume.terms.jacobian.len()];
        for summary in summaries.into_iter().filter_map(OnceLock::into_inner) {
            summary.residual.add_to(residual);
            add_scaled(&mut entry_norms, 1.0, &summary.entry_norms);
            self.is_elliptic &= summary.is_elliptic;
            factors.couplings.extend(summary.couplings);
            factors.stiffnesses.push(summary.stiffnesses);
        }
        springs.iter_mut().for_each(|spring| spring.stiffnesses.clone_from(&factors.stiffnesses[spring.element]));
        factors.springs = springs;
        let inverse_length =
            |channel: usize| channel.checked_sub(1).map_or(1.0, |axis| space.problem.domain().extent(axis).recip());
        let primary_count = space.problem.components.iter().filter(|index| index.is_primary).count();
        for (entry, norm) in compiled.volume.terms.jacobian.iter().zip(entry_norms) {
            let key = (compiled.fields.components[entry.term.row], entry.component);
            if key.0 == key.1 && entry.channel > 0 && entry.channel == entry.term.channel && norm > 0.0 {
                self.diffusion_lengths[entry.channel - 1] *= norm.powf(0.5 / primary_count as f64);
            }
            *self.coupling_sizes.entry(key).or_default() +=
                norm * inverse_length(entry.term.channel) * inverse_length(entry.channel);
        }
        self.groups.push(factors);
    }

    /// The residual at another state.
    pub fn compute_residual(&self, state: &[f64]) -> Vec<f64> {
        self.compute_residual_of(self.system, state)
    }

    /// The residual of a system with the same unknowns, such as that of a neighbouring task.
    pub fn compute_residual_of(&self, system: GalerkinSystem, state: &[f64]) -> Vec<f64> {
        let mut residual = system.assemble_residual(state);
        self.add_spring_forces(system.space, state, &mut residual);
        residual
    }

    /// For each residual of each point condition: its spring, its component, and that component's excess at the point.
    fn list_point_errors(&self, space: &GalerkinSpace, state: &[f64]) -> Vec<(&Spring, usize, f64)> {
        let mut errors = Vec::new();
        for (factors, compiled) in self.groups.iter().zip(&space.problem.groups) {
            for (spring, (point, terms)) in factors.springs.iter().zip(&compiled.point_conditions) {
                let coordinates = point.map(|position| vec![position]);
                let basis_values = Spring::tabulate(space, spring.element, *point);
                let read_variable = |component, _, _| {
                    let coefficients = &state[space.component_range(component, spring.element)];
                    vec![coefficients.iter().zip(&basis_values).map(|(coefficient, value)| coefficient * value).sum()]
                };
                let values = TermValues::evaluate(space.problem, terms, &coordinates, &coordinates, read_variable);
                for ((_, residual), (entry, derivative)) in values.terms().zip(values.jacobian()) {
                    errors.push((spring, entry.component, residual[0] / derivative[0]));
                }
            }
        }
        errors
    }

    /// Each component that has a point condition, with the amount by which it misses that.
    pub fn measure_point_errors(&self, state: &[f64]) -> impl Iterator<Item = (usize, f64)> {
        self.list_point_errors(self.system.space, state)
            .into_iter()
            .map(|(_, component, error)| (component, error.abs()))
    }

    fn add_spring_forces(&self, space: &GalerkinSpace, state: &[f64], residual: &mut [f64]) {
        for (spring, component, error) in self.list_point_errors(space, state) {
            let stiffness = spring.stiffnesses[space.problem.components[component].row] * compute_box_volume(space);
            add_scaled(
                &mut residual[space.component_range(component, spring.element)],
                stiffness * error,
                &spring.basis_values,
            );
        }
    }

    /// The solution of the linearized system. `None` if it is not finite, or the iteration between groups fails.
    pub fn solve(&self, mut right_side: Vec<f64>) -> Option<Vec<f64>> {
        self.sweep_groups(&mut right_side);
        if self.groups.iter().enumerate().any(|(group, _)| self.list_couplings(group, true).next().is_some()) {
            // With the Jacobian `L + U`, split by the order of the groups, this solves `x + L⁻¹·U·x = L⁻¹·b`.
            let apply_upper = |vector: &[f64]| {
                let mut product = vec![0.0; vector.len()];
                for group in 0..self.groups.len() {
                    self.list_couplings(group, true).for_each(|coupling| {
                        self.add_coupling(group, coupling, self.read_coupling(coupling, vector), 1.0, &mut product)
                    });
                }
                self.sweep_groups(&mut product);
                product
            };
            let multiply = |vector: &[f64]| {
                let mut product = apply_upper(vector);
                add_scaled(&mut product, 1.0, vector);
                product
            };
            let weights = self.system.space.compute_norm_weights(&right_side);
            let solution = solve_gmres(multiply, &right_side, &weights, GMRES_TOLERANCE, MAX_GMRES_ITERATIONS)?;
            // The norm ignores the traces. One more sweep makes them consistent.
            add_scaled(&mut right_side, -1.0, &apply_upper(&solution));
        }
        right_side.iter().all(|value| value.is_finite()).then_some(right_side)
    }

    /// The solution of the transposed system, without the couplings between groups.
    pub fn solve_transposed(&self, mut right_side: Vec<f64>) -> Vec<f64> {
        self.groups.iter().for_each(|factors| factors.lu.solve_in_place(&mut right_side, true));
        right_side
    }

    /// One forward sweep of block Gauss-Seidel.
    fn sweep_groups(&self, values: &mut [f64]) {
        for (group, factors) in self.groups.iter().enumerate() {
            for coupling in self.list_couplings(group, false) {
                self.add_coupling(group, coupling, self.read_coupling(coupling, values), -1.0, values);
            }
            factors.lu.solve_in_place(values, false);
        }
    }

    /// The couplings of a group to later groups, or to earlier ones.
    fn list_couplings(&self, group: usize, to_later: bool) -> impl Iterator<Item = &GroupCoupling> {
        let components = &self.system.space.problem.components;
        self.groups[group]
            .couplings
            .iter()
            .filter(move |coupling| (components[coupling.component].group > group) == to_later)
    }

    fn read_coupling(&self, coupling: &GroupCoupling, vector: &[f64]) -> Vec<f64> {
        let space = self.system.space;
        let table = &space.elements[coupling.element].volume;
        table.evaluate(0, &vector[space.component_range(coupling.component, coupling.element)], 0..table.len())
    }

    fn add_coupling(
        &self,
        group: usize,
        coupling: &GroupCoupling,
        mut values: Vec<f64>,
        factor: f64,
        target: &mut [f64],
    ) {
        let space = self.system.space;
        values.iter_mut().zip(&coupling.derivatives).for_each(|(value, derivative)| *value *= factor * derivative);
        let range = space.layout.element_range(group, coupling.row, coupling.element);
        space.elements[coupling.element].volume.add_moments(0, &values, &mut target[range]);
    }

    /// The response to a smooth load of the size that would give each component a value of about 1. It is far larger in
    /// a component that the equations leave free. `None` if the solve fails.
    pub fn compute_amplification(&self) -> Option<Vec<f64>> {
        let space = self.system.space;
        let mut load = vec![0.0; space.layout.len()];
        for (component, index) in space.problem.components.iter().enumerate() {
            for (element, tables) in space.elements.iter().enumerate() {
                let scale = self.groups[index.group].stiffnesses[element][index.row] * tables.measure;
                let range = space.component_range(component, element);
                for (function, entry) in load[range].iter_mut().enumerate() {
                    *entry = scale * (0.5 + raphson_dsl::quasi_random(function + 7 * component + 13 * element)[0])
                        / (1 + function) as f64;
                }
            }
        }
        Some(space.compute_norms(&self.solve(load)?))
    }

    pub fn flop_count(&self) -> f64 {
        self.groups.iter().map(|factors| factors.lu.flop_count()).sum()
    }

    /// The numbers that the factors hold.
    pub fn entry_count(&self) -> usize {
        self.groups.iter().map(|factors| factors.lu.entry_count()).sum()
    }
}

fn compute_box_volume(space: &GalerkinSpace) -> f64 {
    (0..space.problem.channel_count() - 1).map(|axis| space.problem.domain().extent(axis)).product()
}

fn summarize_element(
    space: &GalerkinSpace,
    group: usize,
    element: usize,
    integrands: &ElementIntegrands,
    residual: LocalResidual,
) -> ElementSummary {
    let fields = space.problem.groups[group].fields;
    let tables = &space.elements[element];
    let stiffnesses = vec![0.0; fields.components.len()];
    let mut summary =
        ElementSummary { residual, couplings: Vec::new(), entry_norms: Vec::new(), stiffnesses, is_elliptic: true };
    for (entry, derivatives) in integrands.volume.jacobian() {
        let weighted = derivatives.iter().zip(&tables.volume.weights).map(|(derivative, weight)| derivative * weight);
        summary.entry_norms.push(weighted.clone().map(f64::abs).sum());
        let row = entry.term.row;
        if space.problem.components[entry.component].group != group {
            summary.couplings.push(GroupCoupling {
                element,
                row,
                component: entry.component,
                derivatives: derivatives.to_vec(),
            });
        } else if entry.component == fields.components[row] && entry.channel > 0 && entry.channel == entry.term.channel
        {
            // The smoothest mode varies along the axis with the weakest diffusion.
            let stiffness =
                weighted.sum::<f64>() / (tables.measure * space.problem.domain().extent(entry.channel - 1).powi(2));
            let weakest = &mut summary.stiffnesses[row];
            summary.is_elliptic &= stiffness.signum() * weakest.signum() > 0.0 || *weakest == 0.0 || stiffness == 0.0;
            if *weakest == 0.0 || stiffness.abs() < weakest.abs() {
                *weakest = stiffness;
            }
        }
    }
    summary
}

/// Adds the ridge to each multiplier's diagonal, and records its Schur complement as its stiffness.
fn regularize_multipliers(
    space: &GalerkinSpace,
    group: usize,
    element: usize,
    mut matrix: MatMut<f64>,
    stiffnesses: &mut [f64],
) {
    let primary_count = space.problem.groups[group].fields.primary_count;
    let start = space.layout.element_block(group, element).start;
    let to_local = |row: usize| space.layout.element_range(group, row, element).map(move |index| index - start);
    let primary_size = to_local(0).len() * primary_count;
    for (row, stiffness) in stiffnesses.iter_mut().enumerate().skip(primary_count) {
        let complement = |index: usize| {
            (0..primary_size)
                .map(|other| -matrix[(index, other)] * matrix[(other, index)] / matrix[(other, other)])
                .sum::<f64>()
        };
        let mean = to_local(row).map(complement).sum::<f64>() / to_local(row).len() as f64;
        *stiffness = mean / space.elements[element].measure;
        to_local(row).for_each(|index| matrix[(index, index)] += MULTIPLIER_RIDGE * mean);
    }
}

impl Spring {
    fn new(space: &GalerkinSpace, point: Point) -> Self {
        let element = space.mesh.mesh.locate(point);
        Self { element, basis_values: Self::tabulate(space, element, point), stiffnesses: Vec::new() }
    }

    fn tabulate(space: &GalerkinSpace, element: usize, point: Point) -> Vec<f64> {
        let tables = &space.elements[element];
        tables.basis.tabulate(tables.degree, std::iter::once(point), 1)[0].row(0).iter().copied().collect()
    }

    fn add_to_matrix(
        &self,
        space: &GalerkinSpace,
        terms: &CompiledTerms,
        stiffnesses: &[f64],
        mut matrix: MatMut<f64>,
    ) {
        for entry in &terms.terms.jacobian {
            let index = space.problem.components[entry.component];
            let range = space.component_range(entry.component, self.element);
            let start = range.start - space.layout.element_block(index.group, self.element).start;
            let values = faer::ColRef::from_slice(&self.basis_values[..range.len()]);
            let mut block = matrix.as_mut().submatrix_mut(start, start, range.len(), range.len());
            block += values * values.transpose() * (stiffnesses[index.row] * compute_box_volume(space));
        }
    }
}
