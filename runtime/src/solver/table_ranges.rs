//! Finds where a solution evaluates a tabulated input outside its table.

use std::sync::{Mutex, PoisonError};

use raphson_dsl::{InputCall, Inputs, Point};

use crate::problem::Task;

/// An argument may leave its table's range by this multiple of the tolerance, relative to the range's width: the
/// pointwise error of a solution exceeds its L2 error.
const OVERSHOOT_PER_TOL: f64 = 100.0;
/// The bound on that overshoot at loose tolerances.
const MAX_OVERSHOOT: f64 = 1e-2;

/// A call of a tabulated input outside its range.
#[derive(Clone, Copy)]
pub(super) struct Extrapolation {
    pub input: usize,
    pub argument: f64,
    /// The distance from the range, relative to its width.
    overshoot: f64,
}

/// A task's inputs, which record the call that extrapolates furthest.
struct RecordingInputs<'a> {
    task: &'a Task,
    furthest: Mutex<Option<Extrapolation>>,
}

impl Inputs for RecordingInputs<'_> {
    fn call(&self, call: InputCall, arguments: Point) -> f64 {
        if let Some(spline) = self.task.spline(call.input) {
            let [low, high] = spline.range();
            let argument = arguments[0];
            let overshoot = (argument - argument.clamp(low, high)).abs() / (high - low);
            let mut furthest = self.furthest.lock().unwrap_or_else(PoisonError::into_inner);
            if overshoot > furthest.map_or(0.0, |furthest| furthest.overshoot) {
                *furthest = Some(Extrapolation { input: call.input, argument, overshoot });
            }
        }
        self.task.call(call, arguments)
    }
}

/// The furthest call outside a table while `evaluate` runs, if it is further than an error of `tol` explains.
pub(super) fn find_extrapolation(
    task: &Task,
    tol: f64,
    evaluate: impl FnOnce(&(dyn Inputs + Sync)),
) -> Option<Extrapolation> {
    (0..task.inputs.len()).find_map(|input| task.spline(input))?;
    let inputs = RecordingInputs { task, furthest: Mutex::new(None) };
    evaluate(&inputs);
    let furthest = inputs.furthest.into_inner().unwrap_or_else(PoisonError::into_inner);
    furthest.filter(|furthest| furthest.overshoot > (OVERSHOOT_PER_TOL * tol).min(MAX_OVERSHOOT))
}
