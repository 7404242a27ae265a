//! A compiled problem: plain data and tapes, with nothing symbolic left. The runtime sees only this.

use serde::{Deserialize, Serialize};

use crate::expr::{Graph, ONE};
use crate::{MultiIndex, NoInputs, Output, Point, Reduction, Settings, Span, StateVariable, Tape, Var};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Program {
    pub axes: Vec<Axis>,
    /// The axis named `t`.
    pub time: Option<usize>,
    /// Whether the conditions in time sit at its end.
    pub backwards: bool,
    /// Equations with no declarations, and so no domain to be solved on.
    pub is_operator: bool,
    pub fields: Vec<Field>,
    pub components: Vec<Component>,
    pub params: Vec<Param>,
    pub inputs: Vec<Input>,
    pub unknowns: Vec<Unknown>,
    pub observations: Vec<Observation>,
    pub regions: Vec<Region>,
    pub splits: Vec<Pin>,
    /// The equations first, as one constraint, then the conditions, then the rows that the solver adds.
    pub constraints: Vec<Constraint>,
    pub crossings: Vec<Crossing>,
    /// Each changes value where some datum jumps, has a kink or leaves a thin layer, along the one axis that it depends on.
    pub switches: Vec<(usize, Tape)>,
    /// What the `outputs` read of a solution. Each may read those before it. No solve depends on them.
    pub reductions: Vec<Reduction>,
    pub outputs: Vec<Output>,
    pub settings: Settings,
    /// Tells this problem from others, whatever its layout, comments, defaults and settings.
    pub fingerprint: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Axis {
    pub name: String,
    pub span: Span,
    /// Two outputs, from the params.
    pub bounds: Tape,
    pub periodic: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Field {
    pub name: String,
    pub span: Span,
    /// One component, or two for a complex field.
    pub components: std::ops::Range<usize>,
    /// Whether `tol` applies to it.
    pub judged: bool,
}

/// A real function to solve for: a real field, or half of a complex one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Component {
    /// `u`, `h.re` or `h.im`.
    pub name: String,
    pub field: usize,
    /// Its highest derivative in the equations, along each axis.
    pub orders: MultiIndex,
    pub exact: Option<Tape>,
    pub guess: Option<Tape>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Param {
    pub name: String,
    pub span: Span,
    pub default: Option<f64>,
    pub range: Option<ParamRange>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ParamRange {
    Linear(f64, f64),
    Log(f64, f64),
    Set(Vec<f64>),
}

impl ParamRange {
    /// The value a `fraction` of the way through the range.
    pub fn at(&self, fraction: f64) -> f64 {
        match *self {
            Self::Linear(low, high) => low * (1.0 - fraction) + high * fraction,
            Self::Log(low, high) => low * (high / low).powf(fraction),
            Self::Set(ref values) => values[((fraction * values.len() as f64) as usize).min(values.len() - 1)],
        }
    }
}

impl Param {
    /// A value to check the problem with, if the problem offers one.
    pub fn typical_value(&self) -> Option<f64> {
        self.default.or_else(|| self.range.as_ref().map(|range| range.at(0.5)))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Input {
    pub name: String,
    pub span: Span,
    /// Each argument's name, and its axis if it is a coordinate.
    pub formals: Vec<(String, Option<usize>)>,
    /// The derivatives that tapes call, each with whether the problem itself takes it, not only its Newton rows.
    pub required_derivatives: Vec<(MultiIndex, bool)>,
    pub default: Option<Formula>,
    pub sampler: Option<Sampler>,
    /// The file of a measured function.
    pub table: Option<String>,
}

/// An input given as an expression. In its tapes, coordinate `k` is the `k`th argument.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Formula {
    pub derivatives: Vec<(MultiIndex, Tape)>,
    pub crossings: Vec<Crossing>,
    /// As in [`Program::switches`], in the problem's own coordinates.
    pub switches: Vec<(usize, Tape)>,
}

impl Formula {
    /// One of the derivatives that the problem needs, at these arguments.
    pub fn value(&self, orders: MultiIndex, at: Point, params: &[f64]) -> f64 {
        let var = |var| match var {
            Var::Coordinate(argument) => at[argument],
            Var::Param(index) => params[index],
            Var::Normal(_) | Var::State(_) => unreachable!("a formula uses only its arguments and the params"),
        };
        let tape = self.derivatives.iter().find(|derivative| derivative.0 == orders);
        tape.and_then(|(_, tape)| tape.evaluate(var, &NoInputs, |outputs| outputs.next())).unwrap_or(f64::NAN)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Sampler {
    Grf { sigma: f64, tau: f64, gamma: f64 },
    Fourier { terms: usize, amplitude: [f64; 2], modes: Vec<f64> },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unknown {
    pub name: String,
    pub span: Span,
    pub first_guess: Tape,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Observation {
    pub field: usize,
    pub span: Span,
    pub path: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Region {
    pub name: String,
    pub span: Span,
    /// Positive inside, and zero on the boundary.
    pub level: Tape,
    /// The derivative of `level` along each axis.
    pub gradient: Tape,
}

/// A coordinate held at one value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pin {
    pub axis: usize,
    pub span: Span,
    pub position: Tape,
}

/// A coefficient that may jump, and that the problem differentiates along `axis`. It must jump only at splits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Crossing {
    pub span: Span,
    pub axis: usize,
    pub switch: Tape,
}

/// Where a constraint holds, before its pins and filter narrow that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Support {
    Domain,
    /// The box's faces and the regions' boundaries.
    Boundary,
    BoxFaces,
    Region(usize),
    /// Both sides of a split.
    Split(usize),
    /// Once for all of space, at each time.
    Global,
    /// Defines an integral. Its own state variable stands for the integrand's mean, so the residual integrates to zero.
    Integrand(usize),
    /// Smoothness along an axis: between patches, across periodic faces, and from one time slab to the next.
    Join(usize),
}

/// What a Jacobian entry depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Varies {
    Never,
    ByPoint,
    BySolution,
}

/// A nonzero entry of a Newton row.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct JacobianEntry {
    pub residual: usize,
    /// An index into the constraint's state variables.
    pub variable: usize,
    pub varies: Varies,
}

/// Residuals that vanish on one set of points, with their Newton rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Constraint {
    pub support: Support,
    pub pins: Vec<Pin>,
    pub filter: Option<Tape>,
    /// The statement behind each residual.
    pub residuals: Vec<Span>,
    pub variables: Vec<StateVariable>,
    pub jacobian: Vec<JacobianEntry>,
    /// Outputs the residuals, then the Jacobian entries.
    pub tape: Tape,
    /// Outputs each state variable's value on the exact solution, or NaN where the problem gives none.
    pub exact_variables: Option<Tape>,
    /// Whether a residual has a jump whose position depends on the solution, which the Jacobian does not show.
    pub has_moving_jump: bool,
}

impl Constraint {
    /// Rows that only read `variables`, which must be in order. With targets subtracted, they fit a field to data.
    pub fn identity(support: Support, variables: Vec<StateVariable>) -> Self {
        let mut graph = Graph::new(None);
        let mut outputs: Vec<_> = variables.iter().map(|&variable| graph.var(Var::State(variable))).collect();
        outputs.extend(variables.iter().map(|_| ONE));
        Self {
            support,
            pins: Vec::new(),
            filter: None,
            residuals: vec![Span::default(); variables.len()],
            jacobian: (0..variables.len())
                .map(|index| JacobianEntry { residual: index, variable: index, varies: Varies::Never })
                .collect(),
            variables,
            tape: Tape::lower(&mut graph, &outputs),
            exact_variables: None,
            has_moving_jump: false,
        }
    }

    pub fn is_equations(&self) -> bool {
        self.support == Support::Domain && self.pins.is_empty()
    }

    /// Whether the user wrote it, as opposed to the solver needing it.
    pub fn is_user_defined(&self) -> bool {
        !matches!(self.support, Support::Join(_) | Support::Integrand(_))
    }

    pub fn is_linear(&self) -> bool {
        !self.has_moving_jump && self.jacobian.iter().all(|entry| entry.varies != Varies::BySolution)
    }

    /// The indexed Jacobian entries of each residual's highest derivatives, if those are linear and of order 2 or more.
    pub fn leading_entries(&self) -> impl Iterator<Item = (usize, &JacobianEntry)> {
        let order = |entry: &JacobianEntry| {
            if let StateVariable::Jet { orders, .. } = self.variables[entry.variable] { orders.total() } else { 0 }
        };
        self.jacobian.iter().enumerate().filter(move |(_, entry)| {
            let others = self.jacobian.iter().filter(|other| other.residual == entry.residual);
            entry.varies != Varies::BySolution && order(entry) >= others.map(order).fold(2, usize::max)
        })
    }

    pub fn pin(&self, axis: usize) -> Option<&Pin> {
        self.pins.iter().find(|pin| pin.axis == axis)
    }
}

impl Program {
    pub fn equations(&self) -> &Constraint {
        &self.constraints[0]
    }

    pub fn space_axes(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        let time = self.time;
        (0..self.axes.len()).filter(move |&axis| Some(axis) != time)
    }

    /// Every tape that decides where things lie.
    pub fn geometry(&self) -> impl Iterator<Item = &Tape> {
        let pins = self.splits.iter().chain(self.constraints.iter().flat_map(|constraint| &constraint.pins));
        (self.axes.iter().map(|axis| &axis.bounds))
            .chain(pins.map(|pin| &pin.position))
            .chain(self.regions.iter().map(|region| &region.level))
            .chain(self.constraints.iter().filter_map(|constraint| constraint.filter.as_ref()))
            .chain(self.crossings.iter().map(|crossing| &crossing.switch))
    }

    pub fn integral_count(&self) -> usize {
        self.constraints.iter().filter(|constraint| matches!(constraint.support, Support::Integrand(_))).count()
    }

    /// The letters of a derivative, as in `xxt`.
    pub fn subscript(&self, orders: MultiIndex) -> String {
        orders.steps().map(|axis| self.axes[axis].name.as_str()).collect()
    }

    /// A state variable as the user would type it: `u_xx`, `h_t.re`. At an interface `+` or `-` follows, for the side.
    pub fn variable_name(&self, variable: StateVariable) -> String {
        match variable {
            StateVariable::Jet { component, orders, side } => {
                let field = &self.fields[self.components[component].field].name;
                let subscript =
                    if orders == MultiIndex::NONE { String::new() } else { format!("_{}", self.subscript(orders)) };
                format!(
                    "{field}{subscript}{}{}",
                    &self.components[component].name[field.len()..],
                    ["", "+", "-"][side as usize]
                )
            }
            StateVariable::Unknown(index) => self.unknowns[index].name.clone(),
            StateVariable::Integral(index) => format!("integral{}", index + 1),
        }
    }

    /// A point as messages give it: `x = 0.5, t = 1`.
    pub fn format_point(&self, point: &[f64]) -> String {
        let pairs =
            self.axes.iter().zip(point).map(|(axis, &value)| format!("{} = {}", axis.name, format_number(value)));
        pairs.collect::<Vec<_>>().join(", ")
    }

    /// The program as bytes, for the macro to embed beside its generated code.
    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_allocvec(self).expect("a program is plain data")
    }

    /// # Panics
    /// If `bytes` did not come from [`Program::to_bytes`] of this same version.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        postcard::from_bytes(bytes).expect("the macro and the runtime are of one version")
    }
}

/// A number to four digits, for messages.
pub fn format_number(value: f64) -> String {
    let rounded: f64 = format!("{value:.3e}").parse().unwrap_or(value);
    if rounded == 0.0 || (1e-3..1e6).contains(&rounded.abs()) {
        format!("{}", rounded + 0.0)
    } else {
        format!("{rounded:e}")
    }
}
