//! `output` statements: their reductions, and the expressions that combine those.

use super::relations::UnloweredConstraint;
use super::scope::Symbol;
use super::value::Value;
use super::{Checker, already_reported};
use crate::diagnostic::Fallible;
use crate::expr::{Id, Uses};
use crate::syntax::{Binding, Location, Name, OutputSyntax};
use crate::{
    Diagnostic, Function, MultiIndex, Op, Output, Pin, Reduction, ReductionKind, Span, StateVariable, Tape, Var,
};

/// The columns that a table of outputs has besides the params and the outputs.
const RESERVED_COLUMNS: [&str; 3] = ["task", "error_estimate", "converged"];

#[derive(Default)]
pub(super) struct OutputScope {
    /// The reductions of the statement being evaluated, each with its argument. `None` outside an output.
    pending: Option<Vec<(ReductionKind, Id)>>,
    /// The expression of each earlier output. One with an error is `None`.
    values: Vec<Option<Id>>,
}

impl Checker<'_> {
    /// Restores the graph afterwards. The weak form is read from its cached derivatives, and must not depend on outputs.
    pub(super) fn compile_outputs(&mut self, outputs: &[OutputSyntax]) {
        if outputs.is_empty() {
            return;
        }
        let graph = self.graph.clone();
        let symbols = self.symbols.clone();
        for (index, syntax) in outputs.iter().enumerate() {
            self.outputs.pending = Some(Vec::new());
            let value = self.attempt(syntax.span, |checker| checker.compile_output(syntax));
            self.outputs.values.push(value);
            self.symbols.entry(syntax.binding.name.text.clone()).or_insert(Symbol::Output(index));
            // A cached call may hold reductions over this statement's support.
            self.calls.clear();
        }
        self.outputs.pending = None;
        self.graph = graph;
        self.symbols = symbols;
    }

    pub(super) fn get_output_value(&self, index: usize) -> Fallible<Value> {
        self.outputs.values[index].map(Value::from).ok_or_else(already_reported)
    }

    /// The reduction that a call of `name` asks for, unless the problem defines a function of that name.
    pub(super) fn find_extremum_kind(&self, name: &Name) -> Option<ReductionKind> {
        let kind = match name.text.as_str() {
            "maximum" => ReductionKind::Maximum,
            "minimum" => ReductionKind::Minimum,
            _ => return None,
        };
        (!matches!(self.symbols.get(&name.text), Some(Symbol::Fn(_) | Symbol::Input(_)))).then_some(kind)
    }

    pub(super) fn add_extremum(&mut self, kind: ReductionKind, argument: Id, name: &Name) -> Fallible<Id> {
        if self.outputs.pending.is_none() {
            return Err(Diagnostic::new(name.span, format!("`{}` belongs in an `output` statement", name.text))
                .hint(format!("to compare two values at each point, write `{}(a, b)`", &name.text[..3])));
        }
        let argument = self.extract_integrals(argument);
        Ok(self.add_pending_reduction(kind, argument))
    }

    /// A reduction is a number at one time, so its derivative in time is not known.
    pub(super) fn reject_reduction_derivative(
        &mut self,
        value: &Value,
        orders: MultiIndex,
        span: Span,
    ) -> Fallible<()> {
        if self.outputs.pending.is_none() || self.program.time.is_none_or(|time| orders.0[time] == 0) {
            return Ok(());
        }
        let roots: Vec<_> = value.numbers(span)?.iter().flat_map(|number| [number.re, number.im]).collect();
        let variables = self.graph.collect_state_variables(&roots);
        if variables.iter().any(|variable| matches!(variable, StateVariable::Integral(_))) {
            return Err(Diagnostic::new(span, "a maximum, a minimum or an output cannot be differentiated in time"));
        }
        Ok(())
    }

    /// Returns the variable that stands for the reduction.
    fn add_pending_reduction(&mut self, kind: ReductionKind, argument: Id) -> Id {
        let pending = self.outputs.pending.get_or_insert_default();
        self.graph.add_work(pending.len());
        let index = pending.iter().position(|&known| known == (kind, argument)).unwrap_or_else(|| {
            pending.push((kind, argument));
            pending.len() - 1
        });
        self.graph.var(Var::State(StateVariable::Integral(self.program.reductions.len() + index)))
    }

    /// Replaces each integral under `root` by a reduction, innermost first.
    fn extract_integrals(&mut self, mut root: Id) -> Id {
        loop {
            let nodes = self.graph.walk(&[root], |graph, id| graph.uses(id).contains(Uses::INTEGRAL));
            let Some(integral) = nodes.into_iter().find(|&id| self.graph.node(id).op == Op::Integral) else {
                return root;
            };
            let integrand = self.graph.node(integral).args()[0];
            let variable = self.add_pending_reduction(ReductionKind::Integral, integrand);
            root = self.graph.rewrite(root, Uses::INTEGRAL, |_, op, args| {
                (op == Op::Integral && args == [integrand]).then_some(variable)
            });
        }
    }

    fn check_output_name(&self, name: &Name) -> Fallible<()> {
        let program = &self.program;
        if program.is_operator {
            return Err(Diagnostic::new(name.span, "an operator has no solution to take an output of")
                .hint("declare a `domain` and the `field`s, and add conditions"));
        }
        let params = program.params.iter().map(|param| param.name.as_str());
        let outputs = program.outputs.iter().map(|output| output.name.as_str());
        if params.chain(outputs).chain(RESERVED_COLUMNS).any(|column| column == name.text) {
            return Err(Diagnostic::new(
                name.span,
                format!("the table of outputs already has a column `{}`", name.text),
            )
            .hint("give this output another name"));
        }
        Ok(())
    }

    fn compile_output(&mut self, syntax: &OutputSyntax) -> Fallible<Id> {
        let Binding { name, value } = &syntax.binding;
        self.check_output_name(name)?;
        let root = self.value_of(value)?.real(value.span)?;
        let mut root = self.extract_integrals(root);

        let (_, pins) = self.resolve_location(&syntax.location, &mut Vec::new(), None)?;
        let local_uses = Uses::FIELD | Uses::NORMAL | Uses::JUMP;
        let local_uses = self.program.space_axes().fold(local_uses, |all, axis| all | Uses::axis(axis));
        let has_reductions = self.outputs.pending.as_ref().is_some_and(|pending| !pending.is_empty());
        if self.graph.uses(root).intersects(local_uses) {
            let free_axis = self.program.space_axes().find(|&axis| pins.iter().all(|pin| pin.axis != axis));
            if let Some(axis) = free_axis {
                let axis = &self.program.axes[axis].name;
                return Err(Diagnostic::new(
                    value.span,
                    format!("an output is one number, but this varies along `{axis}`"),
                )
                .hint(format!("fix it with `at {axis} = ...`, or take the `integral`, `maximum` or `minimum`")));
            }
            if has_reductions {
                return Err(Diagnostic::new(
                    value.span,
                    "the support of this output is one point, so its reduction is too",
                )
                .hint("make the integral, maximum or minimum an output of its own, and use its name here"));
            }
            root = self.add_pending_reduction(ReductionKind::Value, root);
        }
        let time = self.resolve_output_time(syntax)?;
        if let Some((pin, position)) = &time {
            root = self.graph.substitute(root, |_, var| (var == Var::Coordinate(pin.axis)).then_some(*position));
        }
        for (kind, argument) in self.outputs.pending.take().unwrap_or_default() {
            let reduction = self.lower_reduction(kind, argument, syntax, time.as_ref().map(|(pin, _)| pin))?;
            self.program.reductions.push(reduction);
        }
        let tape = Tape::lower(&mut self.graph, &[root]);
        self.program.outputs.push(Output { name: name.text.clone(), span: syntax.span, tape });
        Ok(root)
    }

    /// The time that `at` gives, or else the one at which the solve ends. `None` in a steady problem.
    fn resolve_output_time(&mut self, syntax: &OutputSyntax) -> Fallible<Option<(Pin, Id)>> {
        let Some(axis) = self.program.time else { return Ok(None) };
        if let Location::At(bindings) = &syntax.location
            && let Some(binding) = bindings.iter().find(|binding| self.axis_named(&binding.name.text) == Some(axis))
        {
            return self.pin(binding).map(Some);
        }
        let end = self.bounds[axis][usize::from(!self.program.backwards)];
        Ok(Some((Pin { axis, span: syntax.span, position: Tape::lower(&mut self.graph, &[end]) }, end)))
    }

    fn lower_reduction(
        &mut self,
        kind: ReductionKind,
        argument: Id,
        syntax: &OutputSyntax,
        time_pin: Option<&Pin>,
    ) -> Fallible<Reduction> {
        let mut sides = vec![argument];
        let (support, mut pins) = self.resolve_location(&syntax.location, &mut sides, None)?;
        let expression = match (sides.len(), kind) {
            (1, _) => sides[0],
            (_, ReductionKind::Maximum) => self.graph.apply(Op::Max, &sides),
            (_, ReductionKind::Minimum) => self.graph.apply(Op::Min, &sides),
            (_, ReductionKind::Value | ReductionKind::Integral) => {
                let sum = self.graph.apply(Op::Add, &sides);
                self.graph.scale(0.5, sum)
            }
        };
        self.check_jump_and_normal(self.graph.uses(expression), support, &pins, syntax.span)?;
        pins.retain(|pin| Some(pin.axis) != self.program.time);
        pins.extend(time_pin.cloned());
        let holds = syntax.filter.as_ref().map(|filter| self.evaluate_filter(filter)).transpose()?;
        let filter = holds.map(|holds| Tape::lower(&mut self.graph, &[holds]));
        let level_sets = self.lower_level_sets(expression, holds);
        let residuals = vec![(expression, syntax.span)];
        let mut constraint = self.linearise(UnloweredConstraint { support, pins, filter, residuals })?;
        constraint.exact_variables = None;
        Ok(Reduction { kind, constraint, level_sets })
    }

    fn lower_level_sets(&mut self, expression: Id, filter: Option<Id>) -> Tape {
        let roots: Vec<_> = std::iter::once(expression).chain(filter).collect();
        let mut level_sets = Vec::new();
        let is_relevant = |uses: Uses| {
            uses.intersects(Uses::AXES | Uses::NORMAL) && uses.intersects(Uses::SOLUTION | Uses::INPUT | Uses::NORMAL)
        };
        for id in self.graph.walk(&roots, |graph, id| is_relevant(graph.uses(id))) {
            let node = self.graph.node(id);
            // `and` and `or` are the minimum and maximum of comparisons, whose own level sets cover them.
            let is_logical = |id: Id| matches!(self.graph.node(id).op, Op::Less | Op::LessEq);
            match node.op {
                Op::Min | Op::Max if node.args().iter().any(|&arg| is_logical(arg)) => {}
                Op::Less | Op::LessEq | Op::Min | Op::Max => level_sets.push(self.graph.apply(Op::Sub, node.args())),
                Op::Function(Function::Abs | Function::Sign) => level_sets.push(node.args()[0]),
                _ => {}
            }
        }
        Tape::lower(&mut self.graph, &level_sets)
    }
}
