//! Equations and conditions: their residuals, and where they hold.

use super::Checker;
use super::declarations::KNOWN_DEPENDENCIES;
use crate::diagnostic::Fallible;
use crate::expr::{Graph, Id, Uses, ZERO};
use crate::syntax::{Binding, Expr, Infix, Location, Name, Relation, Source};
use crate::{Diagnostic, Function, Op, Pin, Side, Span, StateVariable, Support, Tape, Var};

/// A one-sided limit is taken this far from the split, as a fraction of the domain's extent.
pub(crate) const ONE_SIDED_OFFSET: f64 = 1e-12;

/// A constraint before it is linearised.
pub(super) struct UnloweredConstraint {
    pub support: Support,
    pub pins: Vec<Pin>,
    pub filter: Option<Tape>,
    pub residuals: Vec<(Id, Span)>,
}

impl Checker<'_> {
    pub(super) fn evaluate_relations(&mut self, source: &Source) -> Vec<UnloweredConstraint> {
        let mut time_end = None;
        let evaluate_relation = |relation: &Relation| {
            self.attempt(relation.span, |checker| {
                let residuals = checker.difference(relation)?;
                checker.build_constraint(relation, residuals, &mut time_end)
            })
        };
        let constraints = source.relations.iter().filter_map(evaluate_relation).collect();
        self.program.backwards = time_end == Some(1);
        constraints
    }

    /// The left side less the right, as real numbers. For `= exact`, the left side alone.
    fn difference(&mut self, relation: &Relation) -> Fallible<Vec<Id>> {
        let left = self.value_of(&relation.left);
        let right = relation.right.as_ref().map_or(Ok(ZERO.into()), |right| self.value_of(right));
        if let (Err(_), Err(second)) = (&left, &right) {
            self.report(second.clone());
        }
        let difference = self.infix(Infix::Sub, &left?, &right?, relation.span)?;
        Ok(difference
            .numbers(relation.span)?
            .iter()
            .flat_map(|number| [number.re, number.im])
            .filter(|&id| id != ZERO)
            .collect())
    }

    fn build_constraint(
        &mut self,
        relation: &Relation,
        mut residuals: Vec<Id>,
        time_end: &mut Option<usize>,
    ) -> Fallible<UnloweredConstraint> {
        let span = relation.span;
        for residual in &mut residuals {
            if relation.right.is_none() {
                let target = self.substitute_exact(*residual, span)?;
                *residual = self.graph.sub(*residual, target);
            }
            *residual = self.replace_integrals(*residual, span)?;
        }
        let uses = |graph: &Graph, ids: &[Id]| ids.iter().fold(Uses::empty(), |all, &id| all | graph.uses(id));
        let space = self.program.space_axes().fold(Uses::FIELD, |all, axis| all | Uses::axis(axis));
        let is_local = uses(&self.graph, &residuals).intersects(space);
        let required_uses = if is_local { Uses::FIELD } else { Uses::SOLUTION };
        if residuals.is_empty() || residuals.iter().any(|&id| !self.graph.uses(id).intersects(required_uses)) {
            return Err(self.no_field_error(span));
        }

        let (mut support, pins) = self.resolve_location(&relation.location, &mut residuals, Some(time_end))?;
        if !is_local && support == Support::Domain && pins.iter().all(|pin| Some(pin.axis) == self.program.time) {
            support = Support::Global;
        }
        self.check_jump_and_normal(uses(&self.graph, &residuals), support, &pins, span)?;
        let filter = match (&relation.filter, &relation.location) {
            (None, _) => None,
            (Some(filter), Location::Interior) => {
                return Err(Diagnostic::new(filter.span, "`where` narrows a condition, but this has no `at` or `on`")
                    .hint("an equation holds everywhere: switch its terms with `if(COND, a, b)`, or cut the domain with `region`"));
            }
            (Some(filter), _) => {
                let holds = self.evaluate_filter(filter)?;
                self.filters.push(holds);
                Some(Tape::lower(&mut self.graph, &[holds]))
            }
        };
        Ok(UnloweredConstraint {
            support,
            pins,
            filter,
            residuals: residuals.into_iter().map(|id| (id, span)).collect(),
        })
    }

    /// The support and pins of `location`. Rewrites the normals and jumps in `residuals` that it determines.
    /// A condition passes `time_end`, which restricts its time to one end of the interval.
    pub(super) fn resolve_location(
        &mut self,
        location: &Location,
        residuals: &mut Vec<Id>,
        time_end: Option<&mut Option<usize>>,
    ) -> Fallible<(Support, Vec<Pin>)> {
        match location {
            Location::Interior => Ok((Support::Domain, Vec::new())),
            Location::On(name) => Ok((self.boundary(name)?, Vec::new())),
            Location::At(bindings) => self.resolve_pins(bindings, residuals, time_end),
        }
    }

    /// Fails if `uses` has a jump or a normal that the location does not define.
    pub(super) fn check_jump_and_normal(&self, uses: Uses, support: Support, pins: &[Pin], span: Span) -> Fallible<()> {
        if uses.contains(Uses::JUMP) {
            return Err(Diagnostic::new(span, "`jump` belongs in a condition at a split")
                .hint("declare `split x = c`, and end this condition with `at x = c`"));
        }
        let spatial_pins = pins.iter().filter(|pin| Some(pin.axis) != self.program.time).count();
        if uses.contains(Uses::NORMAL) && matches!(support, Support::Domain | Support::Global) && spatial_pins != 1 {
            return Err(Diagnostic::new(span, "there is no one normal where this holds")
                .hint("`normal` and `dn` belong in a condition on a face or a boundary"));
        }
        Ok(())
    }

    pub(super) fn evaluate_filter(&mut self, filter: &Expr) -> Fallible<Id> {
        let holds = self.value_of(filter)?.predicate(filter.span)?.holds;
        self.restrict(holds, KNOWN_DEPENDENCIES | Uses::NORMAL, "`where`", filter.span)
    }

    fn no_field_error(&self, span: Span) -> Diagnostic {
        let diagnostic = Diagnostic::new(span, "this says nothing about the fields, in whole or in part");
        diagnostic.hint(if self.program.is_operator {
            "with no declarations, a name is a field only if it has a subscript somewhere, as in `u_x`"
        } else {
            "each part of an equation must involve a field; to give a name a value, use `let` or `param`"
        })
    }

    /// A state variable's value on the exact solution.
    pub(super) fn evaluate_exact_variable(
        graph: &mut Graph,
        exact: &[Option<Id>],
        variable: StateVariable,
    ) -> Option<Id> {
        let StateVariable::Jet { component, orders, .. } = variable else { return None };
        Some(graph.partial(exact[component]?, orders))
    }

    fn substitute_exact(&mut self, id: Id, span: Span) -> Fallible<Id> {
        let mut missing = None;
        let result = self.graph.substitute(id, |graph, var| {
            let Var::State(variable) = var else { return None };
            let value = Self::evaluate_exact_variable(graph, &self.exact, variable);
            missing = missing.or(value.is_none().then_some(variable));
            value
        });
        self.note_crossings(span)?;
        match missing {
            None => Ok(result),
            Some(StateVariable::Jet { component, .. }) => {
                let name = &self.program.fields[self.program.components[component].field].name;
                Err(Diagnostic::new(span, format!("`= exact` needs the exact solution of `{name}`"))
                    .hint(format!("add `exact {name} = ...`")))
            }
            Some(_) => {
                Err(Diagnostic::new(span, "`= exact` cannot be used with an unknown").hint("write the right side out"))
            }
        }
    }

    /// Makes each integral a state variable, to be solved for with the fields.
    fn replace_integrals(&mut self, id: Id, span: Span) -> Fallible<Id> {
        let (integrands, known) = (&mut self.integrands, self.graph.uses(id));
        let result = self.graph.rewrite(id, known & Uses::INTEGRAL, |graph, op, args| {
            (op == Op::Integral).then(|| {
                graph.add_work(integrands.len());
                let index = integrands.iter().position(|known| known.0 == args[0]).unwrap_or_else(|| {
                    integrands.push((args[0], span));
                    integrands.len() - 1
                });
                graph.var(Var::State(StateVariable::Integral(index)))
            })
        });
        for &(integrand, _) in self.integrands.iter().rev().take_while(|integrand| integrand.1 == span) {
            self.restrict(integrand, KNOWN_DEPENDENCIES | Uses::SOLUTION, "an integrand", span)?;
        }
        Ok(result)
    }

    fn boundary(&self, name: &Name) -> Fallible<Support> {
        let regions = self.program.regions.iter().map(|region| region.name.as_str());
        match (name.text.as_str(), regions.clone().position(|region| region == name.text)) {
            ("boundary", _) => Ok(Support::Boundary),
            ("box", _) => Ok(Support::BoxFaces),
            (_, Some(index)) => Ok(Support::Region(index)),
            (other, None) => {
                let hint = "write `on boundary`, `on box`, a region's name, or a face such as `at x = 0`".to_owned();
                let diagnostic = Diagnostic::new(name.span, format!("`{other}` is not a boundary"));
                Err(diagnostic.suggest(other, regions.chain(["boundary", "box"]), hint))
            }
        }
    }

    fn same_position(&self, a: Id, b: Id) -> bool {
        let close = |(a, b): (f64, f64)| (a - b).abs() <= 4.0 * f64::EPSILON * a.abs();
        a == b || self.graph.value(a).zip(self.graph.value(b)).is_some_and(close)
    }

    fn resolve_pins(
        &mut self,
        bindings: &[Binding],
        residuals: &mut Vec<Id>,
        mut time_end: Option<&mut Option<usize>>,
    ) -> Fallible<(Support, Vec<Pin>)> {
        let (mut pins, mut spatial) = (Vec::<Pin>::new(), Vec::new());
        for binding in bindings {
            let (pin, position) = self.pin(binding)?;
            if pins.iter().any(|other| other.axis == pin.axis) {
                return Err(Diagnostic::new(
                    pin.span,
                    format!("`{}` cannot have two values at once", binding.name.text),
                )
                .hint("write one condition for each place, or use `on boundary`"));
            }
            let end = self.bounds[pin.axis].iter().position(|&bound| self.same_position(bound, position));
            if Some(pin.axis) != self.program.time {
                spatial.push((pin.axis, position, end));
            } else if let Some(time_end) = time_end.as_deref_mut()
                && !self.program.axes[pin.axis].periodic
                && (end.is_none() || *time_end.get_or_insert(end.unwrap_or(0)) != end.unwrap_or(0))
            {
                return Err(Diagnostic::new(pin.span, "conditions in time sit all at its start, or all at its end")
                    .hint("for a boundary-value problem, give the coordinate another name than `t`"));
            }
            pins.push(pin);
        }
        self.graph.add_work(self.splits.len());
        let split_at = |&(axis, position, _): &(usize, Id, _)| {
            self.splits.iter().position(|s| s.0 == axis && self.same_position(s.1, position))
        };
        let split = spatial.iter().find_map(split_at);
        let normal = match (split, spatial.as_slice()) {
            (Some(split), _) => Some((self.splits[split].0, 1.0)),
            (None, &[(axis, _, Some(end))]) => Some((axis, [-1.0, 1.0][end])),
            _ => None,
        };
        if let Some((axis, sign)) = normal {
            let known = |graph: &mut Graph, op, _: &[Id]| match op {
                Op::Var(Var::Normal(k)) => Some(graph.constant(if k == axis { sign } else { 0.0 })),
                _ => None,
            };
            residuals.iter_mut().for_each(|id| *id = self.graph.rewrite(*id, Uses::NORMAL, known));
        }
        let Some(split) = split else { return Ok((Support::Domain, pins)) };
        *residuals = residuals.iter().flat_map(|&id| self.expand_at_split(split, id)).collect();
        Ok((Support::Split(split), pins))
    }

    /// A residual at a split. With a `jump`, its other terms are the mean of the two sides. Without, it holds on each.
    fn expand_at_split(&mut self, split: usize, id: Id) -> Vec<Id> {
        let (axis, position) = self.splits[split];
        let [low, high] = self.bounds[axis];
        let extent = self.graph.sub(high, low);
        let side_positions =
            [(Side::Upper, ONE_SIDED_OFFSET), (Side::Lower, -ONE_SIDED_OFFSET)].map(|(side, offset)| {
                let step = self.graph.scale(offset, extent);
                (side, self.graph.add(position, step))
            });
        let limits = |graph: &mut Graph, id| {
            side_positions.map(|(side, position)| take_one_sided_limit(graph, id, axis, side, position))
        };
        let differenced = self.graph.rewrite(id, Uses::JUMP, |graph, op, args| {
            (op == Op::Jump).then(|| {
                let sides = limits(graph, args[0]);
                graph.apply(Op::Sub, &sides)
            })
        });
        match limits(&mut self.graph, differenced) {
            [upper, lower] if upper == lower => vec![upper],
            sides if differenced == id => sides.to_vec(),
            sides => {
                let sum = self.graph.apply(Op::Add, &sides);
                vec![self.graph.scale(0.5, sum)]
            }
        }
    }
}

/// The limit from one side: fields are read there, and whatever may jump is evaluated at `offset_position`.
fn take_one_sided_limit(graph: &mut Graph, id: Id, axis: usize, side: Side, offset_position: Id) -> Id {
    graph.rewrite(id, Uses::AXES, |graph, op, args| match op {
        Op::Var(Var::State(StateVariable::Jet { component, orders, side: Side::Here })) => {
            Some(graph.var(Var::State(StateVariable::Jet { component, orders, side })))
        }
        Op::Less | Op::LessEq | Op::Function(Function::Sign) | Op::Input(_) => {
            let moved = args
                .iter()
                .map(|&arg| graph.substitute(arg, |_, var| (var == Var::Coordinate(axis)).then_some(offset_position)));
            let moved: Vec<_> = moved.collect();
            Some(graph.apply(op, &moved))
        }
        _ => None,
    })
}
