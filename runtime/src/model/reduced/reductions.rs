//! Evaluates the outputs' integrals and point values on the modes, by quadrature in the reference domain.
//!
//! The result is wrong where a support does not follow the map, and NaN for an extremum or on a region's boundary.
//! Training compares it with true outputs, and uses it only where it fits.

use raphson_dsl::{Domain, Inputs, Program, Reduction, ReductionKind, StateVariable, Support, Var};

use super::ReducedModel;
use super::sampled_tape::{SamplePoint, SampledTape, Tabulator, TapeBuffers};
use crate::backend::{Kernel, Real, dispatch_simd};
use crate::mesh::{ConstraintSampler, QuadratureRule};

/// The Gauss nodes along each axis of a patch, beyond the degree of the modes.
const EXTRA_NODE_COUNT: usize = 2;

pub(super) struct ReductionRule {
    /// Outputs the expression, and the ratio of the task's measure to that of the reference domain.
    tape: SampledTape,
    weights: Vec<f64>,
}

#[derive(Default)]
pub(super) struct ReductionBuffers {
    tapes: Vec<Option<TapeBuffers>>,
    values: Vec<Real>,
}

impl ReducedModel {
    fn create_rule(&self, reduction: &Reduction, inputs: &(dyn Inputs + Sync)) -> Option<ReductionRule> {
        let Reduction { kind, constraint, .. } = reduction;
        let reads_reduction =
            constraint.variables.iter().any(|variable| matches!(variable, StateVariable::Integral(_)));
        let is_curved =
            matches!(constraint.support, Support::Boundary | Support::Region(_)) && !self.program.regions.is_empty();
        if reads_reduction || is_curved || !matches!(kind, ReductionKind::Value | ReductionKind::Integral) {
            return None;
        }
        let basis = &self.parameters.basis;
        let map = &self.parameters.map;
        let program = Program { constraints: vec![constraint.clone()], ..Program::clone(&self.program) };
        let domain = Domain::new(&program, &map.reference_params, inputs).ok()?;
        let rule = QuadratureRule::gauss(basis.polynomials.degree + EXTRA_NODE_COUNT);
        let sampler = ConstraintSampler {
            domain: &domain,
            mesh: &basis.mesh,
            previous_mesh: None,
            slabs: vec![0],
            rule: &|_| rule.clone(),
        };
        let mut points = Vec::new();
        let mut weights = Vec::new();
        for (patch, cell) in basis.mesh.cells.iter().enumerate() {
            // A pin on a cut belongs to the patch above it.
            let is_below = |pin: &raphson_dsl::Pin| {
                domain.position(pin) == cell.high[pin.axis] && cell.high[pin.axis] < domain.high[pin.axis]
            };
            if constraint.pins.iter().any(is_below) {
                continue;
            }
            for set in sampler.sample_patch(patch, |_| true) {
                let measure: f64 = set.cell.free_axes().map(|axis| set.cell.width(axis)).product();
                let lower_patch = set.views.get(1).map_or(patch, |view| view.patch);
                for (location, weight) in
                    set.quadrature.iter().filter(|&(location, _)| domain.passes_filter(constraint, location))
                {
                    points.push(SamplePoint { location, patch, lower_patch });
                    weights.push(weight * measure);
                }
            }
        }
        let tape = constraint.pull_back_with_measure(&self.program, map.get_structure());
        let is_field = |variable: &StateVariable| !matches!(variable, StateVariable::Jet { component, .. } if *component >= program.components.len());
        let states =
            tape.inputs.iter().filter_map(|var| if let Var::State(variable) = var { Some(*variable) } else { None });
        let variables: Vec<_> = states.filter(is_field).collect();
        let tabulator = Tabulator { program: &self.program, basis, map };
        let table = tabulator.tabulate_fields(&variables, &points, constraint.support);
        let build_tape =
            || SampledTape::new(tabulator, Kernel::interpreted(&tape), &variables, &table, &points, constraint.support);
        (!points.is_empty()).then(|| ReductionRule { tape: build_tape(), weights })
    }

    /// Adds each output that `is_selected` marks to its entry in `sums`, for the tasks with these `params`, `geometry`
    /// vectors and `coefficients`.
    pub(super) fn add_direct_outputs(
        &self,
        is_selected: &[bool],
        inputs: &(dyn Inputs + Sync),
        [params, geometry, coefficients]: [&[Real]; 3],
        buffers: &mut ReductionBuffers,
        sums: &mut [Real],
    ) {
        let create_rules =
            || self.program.reductions.iter().map(|reduction| self.create_rule(reduction, inputs)).collect();
        let rules: &Vec<_> = self.reduction_rules.get_or_init(create_rules);
        buffers.tapes.resize_with(rules.len(), || None);
        buffers.values.resize(rules.len(), f64::NAN.into());
        let selected_outputs = || self.program.outputs.iter().zip(is_selected).filter(|&(_, &is_selected)| is_selected);
        for (index, rule) in rules.iter().enumerate() {
            let variable = Var::State(StateVariable::Integral(index));
            let is_read = selected_outputs().any(|(output, _)| output.tape.inputs.contains(&variable));
            let Some(ReductionRule { tape, weights }) = rule.as_ref().filter(|_| is_read) else { continue };
            let tape_buffers = buffers.tapes[index].get_or_insert_with(|| tape.allocate_buffers());
            tape.load_task(params, geometry, tape_buffers);
            tape.load_fields(coefficients, tape_buffers);
            tape.run(inputs, tape_buffers);
            let (values, ratios) = tape_buffers.outputs.split_at(weights.len());
            buffers.values[index] = dispatch_simd(
                #[inline(always)]
                || {
                    let mut sum = Real::default();
                    for ((&value, &ratio), &weight) in values.iter().zip(ratios).zip(weights) {
                        sum = (value * weight).mul_add(ratio, sum);
                    }
                    sum
                },
            );
        }
        for ((output, _), Real(lanes)) in
            self.program.outputs.iter().zip(is_selected).zip(sums).filter(|((_, is_selected), _)| **is_selected)
        {
            for (lane, sum) in lanes.iter_mut().enumerate() {
                let get_value = |var| match var {
                    Var::Param(index) => params[index].0[lane],
                    Var::State(StateVariable::Integral(index)) => buffers.values[index].0[lane],
                    _ => f64::NAN,
                };
                *sum += output.tape.evaluate(get_value, inputs, |values| values.sum::<f64>());
            }
        }
    }
}
