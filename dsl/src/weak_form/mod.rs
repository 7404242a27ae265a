//! The weak form of a steady second-order problem, derived from its strong form.
//!
//! Each equation `R = 0` is written as `S - div(F) = 0`, with a source `S` and a flux `F` that hold no second derivative.
//! Against a test function `v` it becomes `∫ S·v + F·∇v - ∮ (F·n)·v = 0`.
//!
//! A *primary* component has second derivatives. A *multiplier*, such as a pressure, has none, and its gradient is part
//! of the flux. A *channel* is 0 for a value, and `1 + axis` for a first derivative.

mod divergence;
mod groups;
mod level_sets;

pub(crate) use divergence::DivergenceForm;
pub use level_sets::LevelSet;
pub(crate) use level_sets::follows_layer;

use crate::expr::{Graph, Id, ZERO};
use crate::{Compiled, Constraint, Crossing, Formula, MultiIndex, Op, Program, Side, StateVariable, Support, Tape};

/// The weak form of a problem, as tapes.
#[derive(Clone, Debug)]
pub struct WeakForm {
    pub groups: Vec<FieldGroup>,
    /// The coefficients that were differentiated to move them into a flux. They must jump only at splits.
    pub crossings: Vec<Crossing>,
    /// The smooth functions on whose zero sets the regions end, or the data are not smooth.
    pub level_sets: Vec<LevelSet>,
}

/// Components that are solved for together. Other groups' values appear only in their sources.
#[derive(Clone, Debug)]
pub struct FieldGroup {
    /// The primary components, and then the multipliers. Row `k` is the equation that determines `components[k]`.
    pub components: Vec<usize>,
    pub primary_count: usize,
    /// The sources and the fluxes.
    pub volume: WeakTerms,
    /// The fluxes, and the Jacobian entries that terms on faces need.
    pub surface: WeakTerms,
    /// The conditions on these components, each with the index of its constraint.
    pub conditions: Vec<(usize, WeakTerms)>,
}

/// A tape that outputs the `terms`, and then the `jacobian`.
#[derive(Clone, Debug)]
pub struct WeakTerms {
    pub tape: Tape,
    pub terms: Vec<WeakTerm>,
    pub jacobian: Vec<WeakJacobianEntry>,
}

/// The coefficient of one channel of one row's test function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WeakTerm {
    pub row: usize,
    pub channel: usize,
}

/// The derivative of a term in one channel of one component.
#[derive(Clone, Copy, Debug)]
pub struct WeakJacobianEntry {
    pub term: WeakTerm,
    pub component: usize,
    pub channel: usize,
    pub side: Side,
}

/// Why a problem has no weak form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoWeakForm {
    TimeDependent,
    GlobalUnknowns,
    NotSecondOrder,
    NotDivergenceForm,
    UnsupportedCondition,
    UnsupportedRegion,
    TooLarge,
}

impl std::fmt::Display for NoWeakForm {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::TimeDependent => "the problem depends on time",
            Self::GlobalUnknowns => "the problem has an `unknown`, an `integral` or observations",
            Self::NotSecondOrder => "the equations are not a square system of second order along every axis",
            Self::NotDivergenceForm => "a second derivative cannot be moved into a flux",
            Self::UnsupportedCondition => "a condition holds on a line, or has a second derivative",
            Self::UnsupportedRegion => "a region is defined by `if`, by a table or by too many pieces",
            Self::TooLarge => "the derivation passes the limit of symbolic work",
        })
    }
}

impl Program {
    /// The tests for a weak form that need no derivation.
    pub fn check_weak_form_candidate(&self) -> Result<(), NoWeakForm> {
        let max_order = |constraint: &Constraint| constraint.variables.iter().copied().map(derivative_order).max();
        let is_supported = |constraint: &Constraint| match constraint.pins.len() {
            0 | 1 => max_order(constraint) <= Some(1),
            pin_count => pin_count == self.axes.len() && max_order(constraint) == Some(0),
        };
        if self.time.is_some() {
            Err(NoWeakForm::TimeDependent)
        } else if !self.unknowns.is_empty() || !self.observations.is_empty() || self.integral_count() > 0 {
            Err(NoWeakForm::GlobalUnknowns)
        } else if self.is_operator
            || max_order(self.equations()) != Some(2)
            || self.equations().residuals.len() != self.components.len()
        {
            Err(NoWeakForm::NotSecondOrder)
        } else if !self.constraints[1..].iter().filter(|constraint| constraint.is_user_defined()).all(is_supported) {
            Err(NoWeakForm::UnsupportedCondition)
        } else {
            Ok(())
        }
    }
}

impl Compiled {
    /// Derives the weak form. `formulas` holds, for each input, the formula that the task gives it.
    pub fn into_weak_form(mut self, formulas: &[Option<&Formula>]) -> Result<WeakForm, NoWeakForm> {
        let (program, graph) = (&self.program, &mut self.graph);
        graph.reset_work_counter();
        graph.crossings.clear();
        let equations = DivergenceForm::derive_all(program, graph, &self.forms[0])?;
        let crossings = std::mem::take(&mut graph.crossings);
        let span = program.equations().residuals[0];
        let crossings = crossings
            .into_iter()
            .map(|(id, axis)| Crossing { span, axis, switch: Tape::lower(graph, &[id]) })
            .collect();

        let mut conditions = Vec::new();
        for (index, constraint) in program.constraints.iter().enumerate().skip(1) {
            if !matches!(constraint.support, Support::Join(_)) {
                conditions.extend(self.forms[index].iter().map(|&residual| (index, residual)));
            }
        }
        let groups = groups::build_groups(graph, &equations, &conditions);
        let tapes = || groups.iter().flat_map(|group| [&group.volume.tape, &group.surface.tape]);
        if !tapes().all(|tape| has_input_derivatives(program, tape)) {
            return Err(NoWeakForm::NotDivergenceForm);
        }
        let level_sets = level_sets::find_level_sets(program, graph, &self.forms.concat(), formulas)?;
        if graph.exceeds_work_limit() {
            return Err(NoWeakForm::TooLarge);
        }
        Ok(WeakForm { groups, crossings, level_sets })
    }
}

/// Whether the inputs supply every derivative that `tape` calls.
fn has_input_derivatives(program: &Program, tape: &Tape) -> bool {
    tape.steps.iter().all(|step| match step.op {
        Op::Input(call) => {
            program.inputs[call.input].required_derivatives.iter().any(|&(orders, _)| orders == call.orders)
        }
        _ => true,
    })
}

fn derivative_order(variable: StateVariable) -> usize {
    if let StateVariable::Jet { orders, .. } = variable { orders.total() } else { 0 }
}

impl MultiIndex {
    /// The channel of a value or of a first derivative.
    pub fn to_channel(self) -> usize {
        self.steps().next().map_or(0, |axis| 1 + axis)
    }
}

impl WeakTerms {
    /// Lowers the nonzero terms that `keeps_term` selects, and the Jacobian entries that `keeps_entry` selects.
    fn lower(
        graph: &mut Graph,
        expressions: &[(WeakTerm, Id)],
        keeps_term: impl Fn(WeakTerm) -> bool,
        keeps_entry: impl Fn(&WeakJacobianEntry) -> bool,
    ) -> Self {
        let kept = expressions.iter().filter(|&&(term, id)| id != ZERO && keeps_term(term));
        let (terms, mut outputs): (Vec<_>, Vec<_>) = kept.copied().unzip();
        let mut jacobian = Vec::new();
        for &(term, id) in expressions {
            for &(variable, derivative) in graph.gradient(id).iter() {
                let StateVariable::Jet { component, orders, side } = variable else { continue };
                let entry = WeakJacobianEntry { term, component, channel: orders.to_channel(), side };
                if keeps_entry(&entry) {
                    jacobian.push(entry);
                    outputs.push(derivative);
                }
            }
        }
        Self { tape: Tape::lower(graph, &outputs), terms, jacobian }
    }
}
