//! Keeps Newton's method on one side of each pole, such as that of `c/(K + c)` at `c = -K`.
//!
//! The equations have roots beyond a pole too, but no solution can reach those continuously.

use raphson_dsl::{ConstraintFeatures, Domain, StateVariable, Var};

use crate::backend::{Column, Kernel};

/// A zero of a denominator is removable if the numerator there is below this fraction of its size at the iterates.
const MAX_REMOVABLE_NUMERATOR: f64 = 1e-12;
const MAX_RETRACTION_HALVINGS: i32 = 16;
const BISECTION_COUNT: usize = 60;

/// Gives the values of a component at all points of a constraint, from the indices of the two.
pub(super) type ValueReader<'a> = &'a dyn Fn(usize, usize) -> Vec<f64>;

pub(super) struct PoleGuard<'a> {
    domain: Domain<'a>,
    /// Each with the index of its constraint. A kernel outputs the denominator, then the numerator.
    quotients: Vec<(usize, Kernel)>,
}

impl<'a> PoleGuard<'a> {
    pub fn new(domain: Domain<'a>, features: &[ConstraintFeatures]) -> Self {
        let mut quotients = Vec::new();
        for (constraint, features) in features.iter().enumerate() {
            quotients.extend(features.quotients.iter().map(|tape| (constraint, Kernel::interpreted(tape))));
        }
        Self { domain, quotients }
    }

    /// Whether the step from `before` to `after` takes some point through a pole, away from the side that most are on.
    pub fn is_crossed(&self, before: ValueReader, after: ValueReader) -> bool {
        self.quotients.iter().any(|(constraint, kernel)| {
            let [start, end] = [before, after].map(|reader| read_variables(kernel, *constraint, reader));
            let [start_denominators, end_denominators] = [&start, &end].map(|values| self.evaluate(kernel, values).0);
            let side = start_denominators.iter().sum::<f64>().signum();
            let mut pairs = start_denominators.iter().zip(&end_denominators);
            let crossing = pairs.position(|(start, end)| side * start > 0.0 && side * end <= 0.0);
            crossing.is_some_and(|point| self.has_pole_between(kernel, &select(&start, point), &select(&end, point)))
        })
    }

    /// Whether an iterate has points on both sides of a pole.
    pub fn is_straddled(&self, iterate: ValueReader) -> bool {
        // A field may jump over a pole at a split.
        self.domain.program.splits.is_empty()
            && self.quotients.iter().filter(|(constraint, _)| *constraint == 0).any(|(constraint, kernel)| {
                let values = read_variables(kernel, *constraint, iterate);
                let (denominators, _) = self.evaluate(kernel, &values);
                let find_point = |side: f64| denominators.iter().position(|denominator| side * denominator > 0.0);
                find_point(1.0).zip(find_point(-1.0)).is_some_and(|(first, second)| {
                    self.has_pole_between(kernel, &select(&values, first), &select(&values, second))
                })
            })
    }

    /// The denominators and the numerators. `values` has an entry for each input of `kernel`.
    fn evaluate(&self, kernel: &Kernel, values: &[Vec<f64>]) -> (Vec<f64>, Vec<f64>) {
        let point_count = values.iter().map(Vec::len).max().unwrap_or(0);
        let get_column = |(var, values): (&Var, _)| match *var {
            Var::Param(index) => Column::Constant(self.domain.params[index]),
            _ => Column::PerPoint(Vec::as_slice(values)),
        };
        let columns: Vec<_> = kernel.tape.inputs.iter().zip(values).map(get_column).collect();
        let mut denominators = vec![0.0; 2 * point_count];
        kernel.run_into(&mut denominators, point_count, self.domain.inputs, &columns);
        let numerators = denominators.split_off(point_count);
        (denominators, numerators)
    }

    /// Bisects the line between two states whose denominators differ in sign, and tests the numerator at the zero.
    fn has_pole_between(&self, kernel: &Kernel, start: &[f64], end: &[f64]) -> bool {
        let evaluate_at = |fraction: f64| {
            let values = start.iter().zip(end).map(|(start, end)| vec![start + fraction * (end - start)]);
            let (denominators, numerators) = self.evaluate(kernel, &values.collect::<Vec<_>>());
            (denominators[0], numerators[0].abs())
        };
        let (start_denominator, start_numerator) = evaluate_at(0.0);
        let (_, end_numerator) = evaluate_at(1.0);
        let mut bracket = [0.0, 1.0];
        for _ in 0..BISECTION_COUNT {
            let middle = 0.5 * (bracket[0] + bracket[1]);
            let (denominator, _) = evaluate_at(middle);
            bracket[usize::from(denominator * start_denominator <= 0.0)] = middle;
        }
        let (_, numerator) = evaluate_at(bracket[0]);
        numerator > MAX_REMOVABLE_NUMERATOR * start_numerator.max(end_numerator)
    }
}

/// A first iterate on one side of every pole: on a new mesh, a polynomial may overshoot one at some points.
///
/// `contract` moves each field towards its mean by a fraction of the distance, and the least that suffices is taken.
pub(super) fn retract_from_poles<S>(state: S, contract: impl Fn(&S, f64) -> S, is_straddled: impl Fn(&S) -> bool) -> S {
    if !is_straddled(&state) {
        return state;
    }
    let mut candidates = (0..=MAX_RETRACTION_HALVINGS).rev().map(|count| contract(&state, 0.5f64.powi(count)));
    candidates.find(|candidate| !is_straddled(candidate)).unwrap_or(state)
}

/// For each input of `kernel`, its values if it is a field.
fn read_variables(kernel: &Kernel, constraint: usize, reader: ValueReader) -> Vec<Vec<f64>> {
    let read = |var: &Var| match *var {
        Var::State(StateVariable::Jet { component, .. }) => reader(constraint, component),
        _ => Vec::new(),
    };
    kernel.tape.inputs.iter().map(read).collect()
}

fn select(values: &[Vec<f64>], point: usize) -> Vec<f64> {
    values.iter().map(|values| values.get(point).copied().unwrap_or(0.0)).collect()
}
