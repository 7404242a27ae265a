//! The statements that declare things: domain, fields, params, regions, splits, unknowns, `exact` and `guess`.

use super::Checker;
use super::scope::Symbol;
use crate::diagnostic::Fallible;
use crate::expr::{Id, Uses, ZERO};
use crate::syntax::{AxisSyntax, Binding, Expr, Name, ParamSyntax, RangeSyntax, Source};
use crate::{
    Axis, Component, Diagnostic, Field, MAX_AXES, MultiIndex, Observation, Op, Param, ParamRange, Pin, Region, Span,
    StateVariable, Tape, Unknown, Var, limits,
};

/// What a known function of position may depend on.
pub(super) const KNOWN_DEPENDENCIES: Uses = Uses::AXES.union(Uses::PARAM).union(Uses::INPUT);

pub(super) fn distinct(names: &[Name]) -> Fallible<()> {
    if names.len() > limits::MAX_NESTING_DEPTH {
        return Err(Diagnostic::new(
            names[0].span,
            format!("a function has at most {} arguments", limits::MAX_NESTING_DEPTH),
        ));
    }
    match names.iter().enumerate().find(|(index, name)| names[..*index].iter().any(|other| other.text == name.text)) {
        Some((_, name)) => Err(Diagnostic::new(name.span, format!("`{}` is named twice", name.text))),
        None => Ok(()),
    }
}

impl Checker<'_> {
    /// Enters every name, so that statements may come in any order.
    pub(super) fn declare(&mut self, source: &Source) {
        for axis in &source.axes {
            self.attempt(axis.name.span, |checker| checker.declare_axis(&axis.name));
        }
        for (name, complex) in &source.fields {
            self.declare_field(name, *complex);
        }
        for ParamSyntax { name, .. } in &source.params {
            self.program.params.push(Param { name: name.text.clone(), span: name.span, default: None, range: None });
        }
        for input in &source.inputs {
            self.attempt(input.name.span, |checker| checker.declare_input(input));
        }
        let definitions = source.definitions.iter().enumerate();
        let names = (source.axes.iter().enumerate().map(|(k, axis)| (&axis.name, Symbol::Axis(k))))
            .chain(source.fields.iter().enumerate().map(|(k, field)| (&field.0, Symbol::Field(k))))
            .chain(source.params.iter().enumerate().map(|(k, param)| (&param.name, Symbol::Param(k))))
            .chain(source.inputs.iter().enumerate().map(|(k, input)| (&input.name, Symbol::Input(k))))
            .chain(source.unknowns.iter().enumerate().map(|(k, unknown)| (&unknown.name, Symbol::Unknown(k))))
            .chain(
                definitions.map(|(k, d)| (&d.name, if d.formals.is_some() { Symbol::Fn(k) } else { Symbol::Let(k) })),
            );
        for (name, symbol) in names.clone() {
            self.attempt(name.span, |checker| checker.add_symbol(name, symbol));
        }
        for (name, _) in names {
            self.attempt(name.span, |checker| checker.reject_derivative_name(name));
        }
        self.attempt(Span::default(), |checker| checker.require_essentials(source));
    }

    fn require_essentials(&self, source: &Source) -> Fallible<()> {
        let Some(first) = source.relations.first() else {
            return Err(
                Diagnostic::new(Span::default(), "the problem has no equation").hint("write one, such as `u_t = u_xx`")
            );
        };
        if let Some(field) = self
            .program
            .fields
            .get(self.program.components.get(limits::MAX_FIELD_COUNT).map_or(usize::MAX, |p| p.field))
        {
            return Err(Diagnostic::new(
                field.span,
                format!("this is past the limit of {} fields", limits::MAX_FIELD_COUNT),
            ));
        }
        match (source.axes.is_empty(), source.fields.is_empty()) {
            _ if self.program.is_operator => Ok(()),
            (true, _) => Err(Diagnostic::new(first.span, "the problem has no domain")
                .hint("declare one, such as `domain x in [0, 1], t in [0, 1]`")),
            (_, true) => Err(Diagnostic::new(first.span, "the problem has no field to solve for")
                .hint("declare one, such as `field u`")),
            _ => Ok(()),
        }
    }

    fn declare_axis(&mut self, name: &Name) -> Fallible<()> {
        if name.text.chars().count() != 1 {
            return Err(Diagnostic::new(name.span, format!("a coordinate is a single letter, not `{}`", name.text))
                .hint("it must serve as a subscript; Greek letters such as `θ` are fine"));
        }
        let space = self.program.axes.iter().filter(|axis| axis.name != "t").count() + usize::from(name.text != "t");
        if space > 3 || self.program.axes.len() == MAX_AXES {
            return Err(Diagnostic::new(name.span, "a domain has at most three space coordinates, and `t`"));
        }
        self.program.axes.push(Axis {
            name: name.text.clone(),
            span: name.span,
            bounds: Tape::default(),
            periodic: false,
        });
        Ok(())
    }

    fn declare_field(&mut self, name: &Name, complex: bool) {
        let (field, first) = (self.program.fields.len(), self.program.components.len());
        let suffixes: &[&str] = if complex { &[".re", ".im"] } else { &[""] };
        let components = suffixes.iter().map(|suffix| Component {
            name: format!("{}{suffix}", name.text),
            field,
            ..Component::default()
        });
        self.program.components.extend(components);
        let components = first..self.program.components.len();
        self.program.fields.push(Field { name: name.text.clone(), span: name.span, components, judged: true });
    }

    pub(super) fn evaluate_declarations(&mut self, source: &Source) {
        for (index, axis) in source.axes.iter().enumerate() {
            let bounds = self.attempt(axis.name.span, |checker| checker.bounds_of(index, axis));
            self.bounds.push(bounds.unwrap_or_default());
        }
        for (index, param) in source.params.iter().enumerate() {
            self.attempt(param.name.span, |checker| checker.param(index, param));
        }
        for name in &source.periodic {
            self.attempt(name.span, |checker| {
                checker.axis(name).map(|axis| checker.program.axes[axis].periodic = true)
            });
        }
        for region in &source.regions {
            self.attempt(region.name.span, |checker| checker.region(region));
        }
        for split in &source.splits {
            self.attempt(split.name.span, |checker| checker.split(split));
        }
        for Binding { name, value } in &source.unknowns {
            self.attempt(name.span, |checker| {
                let guess = checker.restricted(value, Uses::PARAM, "a first guess")?;
                let first_guess = Tape::lower(&mut checker.graph, &[guess]);
                checker.program.unknowns.push(Unknown { name: name.text.clone(), span: name.span, first_guess });
                Ok(())
            });
        }
        for (name, path) in &source.observations {
            self.attempt(name.span, |checker| {
                let field = checker.field(name)?;
                checker.program.observations.push(Observation { field, span: name.span, path: path.clone() });
                Ok(())
            });
        }
        self.exact = self.assignments(&source.exact, "exact");
        let guesses = self.assignments(&source.guess, "guess");
        for (component, (exact, guess)) in self.program.components.iter_mut().zip(self.exact.iter().zip(guesses)) {
            [component.exact, component.guess] =
                [*exact, guess].map(|id| id.map(|id| Tape::lower(&mut self.graph, &[id])));
        }
    }

    pub(super) fn field(&self, name: &Name) -> Fallible<usize> {
        match self.symbols.get(&name.text) {
            Some(&Symbol::Field(index)) => Ok(index),
            _ => {
                let fields = self.program.fields.iter().map(|field| field.name.as_str());
                let diagnostic = Diagnostic::new(name.span, format!("`{}` is not a field", name.text));
                Err(diagnostic.suggest(&name.text, fields, "name one that `field` declares".to_owned()))
            }
        }
    }

    fn bounds_of(&mut self, index: usize, axis: &AxisSyntax) -> Fallible<[Id; 2]> {
        let [low, high] = axis.bounds.each_ref().map(|end| self.restricted(end, Uses::PARAM, "a bound of the domain"));
        let bounds = [low?, high?];
        self.program.axes[index].bounds = Tape::lower(&mut self.graph, &bounds);
        self.program.axes[index].span = axis.name.span.to(axis.bounds[1].span);
        Ok(bounds)
    }

    fn param(&mut self, index: usize, syntax: &ParamSyntax) -> Fallible<()> {
        let default = syntax.default.as_ref().map(|default| self.constant(default, "a param's default")).transpose()?;
        let range = match &syntax.range {
            None => None,
            Some(RangeSyntax::Set(values)) => Some(ParamRange::Set(
                values.iter().map(|value| self.constant(value, "a range")).collect::<Fallible<_>>()?,
            )),
            Some(RangeSyntax::Interval { bounds: [low, high], log }) => {
                let span = low.span.to(high.span);
                let (low, high) = (self.constant(low, "a range")?, self.constant(high, "a range")?);
                if low > high {
                    return Err(Diagnostic::new(span, "this range runs backwards").hint("put the lower end first"));
                }
                if *log && low <= 0.0 {
                    return Err(Diagnostic::new(span, "a `log` range must be positive"));
                }
                Some(if *log { ParamRange::Log(low, high) } else { ParamRange::Linear(low, high) })
            }
        };
        (self.program.params[index].default, self.program.params[index].range) = (default, range);
        Ok(())
    }

    fn region(&mut self, Binding { name, value }: &Binding) -> Fallible<()> {
        let existing_names = self.program.regions.iter().map(|region| region.name.as_str()).chain(["boundary", "box"]);
        if self.program.regions.len() == limits::MAX_REGION_COUNT {
            return Err(Diagnostic::new(
                name.span,
                format!("this is past the limit of {} regions", limits::MAX_REGION_COUNT),
            )
            .hint("join some with `and`"));
        }
        if existing_names.into_iter().any(|other| other == name.text) {
            return Err(Diagnostic::new(name.span, format!("`{}` already names a boundary", name.text))
                .hint("pick another name"));
        }
        // Registered first, so that an error below does not also cause errors in the conditions on this region.
        let index = self.program.regions.len();
        self.program.regions.push(Region {
            name: name.text.clone(),
            span: name.span,
            level: Tape::default(),
            gradient: Tape::default(),
        });
        let level = self.value_of(value)?.predicate(value.span)?.level;
        let time = self.program.time.map_or(Uses::empty(), Uses::axis);
        self.restrict(level, KNOWN_DEPENDENCIES.difference(time), "a region", value.span)?;
        let gradient: Vec<_> = (0..self.program.axes.len()).map(|axis| self.graph.derivative(level, axis)).collect();
        self.graph.crossings.clear();
        self.program.regions[index].level = Tape::lower(&mut self.graph, &[level]);
        self.program.regions[index].gradient = Tape::lower(&mut self.graph, &gradient);
        Ok(())
    }

    pub(super) fn pin(&mut self, Binding { name, value }: &Binding) -> Fallible<(Pin, Id)> {
        let (axis, position) = (self.axis(name)?, self.restricted(value, Uses::PARAM, "a position")?);
        Ok((
            Pin { axis, span: name.span.to(value.span), position: Tape::lower(&mut self.graph, &[position]) },
            position,
        ))
    }

    fn split(&mut self, binding: &Binding) -> Fallible<()> {
        let (pin, position) = self.pin(binding)?;
        if Some(pin.axis) == self.program.time {
            return Err(Diagnostic::new(pin.span, "a `split` cuts space, not time")
                .hint("a coefficient may jump in time as it is: write it with `if`"));
        }
        self.graph.add_work(self.splits.len());
        if !self.splits.contains(&(pin.axis, position)) {
            self.splits.push((pin.axis, position));
            self.program.splits.push(pin);
        }
        Ok(())
    }

    /// The expression that the `exact` or `guess` statements assign to each component.
    fn assignments(&mut self, statements: &[[Expr; 2]], keyword: &str) -> Vec<Option<Id>> {
        let mut assigned = vec![None; self.program.components.len()];
        for [target, value] in statements {
            self.attempt(target.span, |checker| {
                let (fields, values) = (checker.value_of(target)?, checker.value_of(value)?);
                let mut pairs = Vec::new();
                fields.zip(&values, target.span.to(value.span), &mut |field, value| {
                    pairs.extend([(field.re, value.re), (field.im, value.im)]);
                    field
                })?;
                for (field, id) in pairs.into_iter().filter(|&pair| pair != (ZERO, ZERO)) {
                    let Op::Var(Var::State(StateVariable::Jet { component, orders: MultiIndex::NONE, .. })) =
                        checker.graph.node(field).op
                    else {
                        let message =
                            format!("`{keyword}` gives a field, or a vector of fields, a value of the same kind");
                        return Err(Diagnostic::new(target.span, message));
                    };
                    checker.restrict(id, KNOWN_DEPENDENCIES, &format!("`{keyword}`"), value.span)?;
                    if assigned[component].replace(id).is_some() {
                        let message =
                            format!("`{}` has two `{keyword}` statements", checker.program.components[component].name);
                        return Err(Diagnostic::new(target.span, message).hint("keep one"));
                    }
                }
                Ok(())
            });
        }
        assigned
    }
}
