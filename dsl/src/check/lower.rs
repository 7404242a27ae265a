//! Linearises each constraint, and lowers its residuals and rows to one tape.

use super::Checker;
use super::evaluate::order_too_high;
use super::relations::UnloweredConstraint;
use crate::diagnostic::Fallible;
use crate::expr::{Id, Uses, ZERO};
use crate::{
    Constraint, Diagnostic, Function, JacobianEntry, MultiIndex, Op, Side, Span, StateVariable, Support, Tape, Var,
    Varies, limits,
};

/// Past this argument a smooth step or bump is flat to rounding. However thin it is, it lies between the two crossings.
const SATURATED: f64 = 36.0;
/// More switches than this could not all be given patches anyway.
const MAX_SWITCHES: usize = 500;

impl Checker<'_> {
    pub(super) fn lower(&mut self, drafts: Vec<UnloweredConstraint>) {
        let first = drafts[0].residuals[0].1;
        let (equations, conditions): (Vec<_>, Vec<_>) =
            drafts.into_iter().partition(|d| d.support == Support::Domain && d.pins.is_empty());
        let equations: Vec<_> = equations.into_iter().flat_map(|draft| draft.residuals).collect();
        if let Some(&(_, span)) = equations.get(limits::MAX_FIELD_COUNT) {
            return self.report(Diagnostic::new(
                span,
                format!("this is past the limit of {} equations", limits::MAX_FIELD_COUNT),
            ));
        }
        if equations.is_empty() {
            return self.report(
                Diagnostic::new(first, "the problem has conditions, but no equation")
                    .hint("an equation has no `at` or `on`"),
            );
        }
        self.add(everywhere(Support::Domain, equations));
        if !self.diagnostics.is_empty() {
            return;
        }
        for slot in self.program.equations().variables.clone() {
            if let StateVariable::Jet { component: part, orders, .. } = slot {
                let highest = &mut self.program.components[part].orders.0;
                *highest = std::array::from_fn(|axis| highest[axis].max(orders.0[axis]));
            }
        }
        conditions.into_iter().for_each(|draft| self.add(draft));
        for (index, (integrand, span)) in self.integrands.clone().into_iter().enumerate() {
            let mean = self.graph.var(Var::State(StateVariable::Integral(index)));
            let residual = self.graph.sub(integrand, mean);
            self.add(everywhere(Support::Integrand(index), vec![(residual, span)]));
        }
        for axis in (0..self.program.axes.len()).filter(|_| !self.program.is_operator).collect::<Vec<_>>() {
            let joins = self.joins(axis);
            if !joins.is_empty() {
                self.add(everywhere(Support::Join(axis), joins));
            }
        }
        self.program.switches =
            self.switches(&[self.forms.concat(), self.filters.clone()].concat(), self.program.params.len());
    }

    /// The jumps, kinks and thin layers under `roots` that lie across one axis, so that patches can end on them.
    pub(super) fn switches(&mut self, roots: &[Id], params: usize) -> Vec<(usize, Tape)> {
        let mut switches = Vec::new();
        for id in self.graph.walk(roots, |graph, id| graph.uses(id).intersects(Uses::AXES)) {
            let (node, uses) = (self.graph.node(id), self.graph.uses(id).difference(Uses::PARAM));
            let Some(axis) = (0..crate::MAX_AXES).find(|&axis| uses == Uses::axis(axis)) else { continue };
            let first = node.args().first().copied().unwrap_or(ZERO);
            let thresholds = match node.op {
                Op::Less | Op::LessEq | Op::Min | Op::Max => vec![node.args()[1]],
                Op::Function(Function::Abs | Function::Sign) => vec![ZERO],
                Op::Function(Function::Tanh | Function::Erf | Function::Sech | Function::Exp) => {
                    vec![self.graph.constant(-SATURATED), self.graph.constant(SATURATED)]
                }
                _ => continue,
            };
            for threshold in thresholds {
                let switch = self.graph.apply(Op::Less, &[first, threshold]);
                let tape = Tape::lower(&mut self.graph, &[switch]);
                if tape.inputs.iter().all(|var| !matches!(var, Var::Param(index) if *index >= params)) {
                    switches.push((axis, tape));
                }
            }
            if switches.len() >= MAX_SWITCHES {
                break;
            }
        }
        switches
    }

    /// A field joins with every derivative below its order in the equations.
    fn joins(&mut self, axis: usize) -> Vec<(Id, Span)> {
        let mut residuals = Vec::new();
        for (part, declared) in self.program.components.iter().enumerate() {
            for orders in (0..declared.orders.0[axis]).map(|order| MultiIndex::along(axis, order)) {
                let sides = [Side::Upper, Side::Lower]
                    .map(|side| self.graph.var(Var::State(StateVariable::Jet { component: part, orders, side })));
                residuals.push((self.graph.apply(Op::Sub, &sides), self.program.axes[axis].span));
            }
        }
        residuals
    }

    fn add(&mut self, draft: UnloweredConstraint) {
        self.attempt(draft.residuals[0].1, |checker| {
            let forms = draft.residuals.iter().map(|&(form, _)| form).collect();
            let constraint = checker.linearise(draft)?;
            let mut has_entry = vec![false; constraint.residuals.len()];
            constraint.jacobian.iter().for_each(|entry| has_entry[entry.residual] = true);
            if let Some(residual) = has_entry.iter().position(|has_entry| !has_entry) {
                return Err(Diagnostic::new(
                    constraint.residuals[residual],
                    "this does not change smoothly with any field, so Newton's method cannot solve it",
                ));
            }
            checker.forms.push(forms);
            checker.program.constraints.push(constraint);
            Ok(())
        });
    }

    pub(super) fn linearise(
        &mut self,
        UnloweredConstraint { support: site, pins, filter, residuals }: UnloweredConstraint,
    ) -> Fallible<Constraint> {
        let (forms, spans): (Vec<Id>, Vec<Span>) = residuals.into_iter().unzip();
        let slots = self.graph.collect_state_variables(&forms);
        let (mut outputs, mut slopes) = (forms.clone(), Vec::new());
        for (residual, (&form, &span)) in forms.iter().zip(&spans).enumerate() {
            let terms = self.graph.walk(&[form], |_, _| true);
            if terms.into_iter().any(|id| self.graph.value(id).is_some_and(|value| !value.is_finite())) {
                return Err(Diagnostic::new(span, "a constant here is not a finite number")
                    .hint("look for a division by zero, or the root or logarithm of a negative number"));
            }
            let row = self.graph.gradient(form);
            for &(slot, slope) in row.iter() {
                if matches!(slot, StateVariable::Jet { orders, .. } if orders.0.iter().any(|&order| order > limits::MAX_DERIVATIVE_ORDER))
                {
                    return Err(order_too_high(span));
                }
                let varies = match self.graph.uses(slope) {
                    uses if uses.intersects(Uses::SOLUTION) => Varies::BySolution,
                    uses if uses.intersects(Uses::AXES | Uses::NORMAL) => Varies::ByPoint,
                    _ => Varies::Never,
                };
                slopes.push(JacobianEntry {
                    residual,
                    variable: slots.binary_search(&slot).unwrap_or_default(),
                    varies,
                });
                outputs.push(slope);
            }
        }
        let tape = Tape::lower(&mut self.graph, &outputs);
        let nodes = self.graph.walk(&forms, |graph, id| graph.uses(id).intersects(Uses::SOLUTION));
        let has_moving_jump = nodes.into_iter().any(|id| self.graph.node(id).op.is_switch());
        let exact_slots = self.exact.iter().any(Option::is_some).then(|| {
            let unknown = self.graph.constant(f64::NAN);
            let values: Vec<_> = slots
                .iter()
                .map(|&slot| Self::evaluate_exact_variable(&mut self.graph, &self.exact, slot).unwrap_or(unknown))
                .collect();
            Tape::lower(&mut self.graph, &values)
        });
        Ok(Constraint {
            support: site,
            pins,
            filter,
            residuals: spans,
            variables: slots,
            jacobian: slopes,
            tape,
            exact_variables: exact_slots,
            has_moving_jump,
        })
    }
}

fn everywhere(site: Support, residuals: Vec<(Id, Span)>) -> UnloweredConstraint {
    UnloweredConstraint { support: site, pins: Vec::new(), filter: None, residuals }
}
