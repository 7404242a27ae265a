//! How well a solution explains its observations.

use super::solution::Solution;
use crate::metrics::{CONSTANT_FIELD_RATIO, Moments};
use crate::problem::Task;
use crate::space::DiscreteFunction;

/// A fit fails if its misfit exceeds this fraction of the variation of the observations.
const MAX_MISFIT_OVER_VARIATION: f64 = 0.5;

/// The misfit and the observations of one component.
#[derive(Clone, Copy, Default)]
struct ComponentFit {
    misfits: Moments,
    observations: Moments,
}

impl ComponentFit {
    /// Observations that are all equal, such as a single one, are held to their norm.
    fn get_reference_size(&self) -> f64 {
        let norm = self.observations.rms_about(0.0);
        let variation = self.observations.variation();
        if variation > CONSTANT_FIELD_RATIO * norm { variation } else { norm }
    }
}

fn list_component_fits(task: &Task, function: &DiscreteFunction) -> Vec<ComponentFit> {
    let component_count = function.component_count;
    let mut fits = vec![ComponentFit::default(); component_count];
    for data in task.problem.data().iter().flat_map(|data| &data.observations) {
        let values = function.values(&data.points);
        let fit = &mut fits[data.component];
        for (value, &observed) in values.iter().skip(data.component).step_by(component_count).zip(&data.values) {
            fit.misfits.add_sample(1.0, value - observed);
            fit.observations.add_sample(1.0, observed);
        }
    }
    fits
}

impl Solution {
    /// The root mean square of the differences between the fields and all observations. `None` if there are none.
    pub fn rms_misfit(&self) -> Option<f64> {
        let mut misfits = Moments::default();
        for fit in list_component_fits(&self.task, &self.function) {
            misfits.add_group(fit.misfits.weight, fit.misfits.mean, fit.misfits.variance());
        }
        (misfits.weight > 0.0).then(|| misfits.rms_about(0.0))
    }
}

/// The shortfall of a fit that explains little of some field's observations.
pub(super) fn check_misfit(task: &Task, function: &DiscreteFunction) -> Option<String> {
    let fits = list_component_fits(task, function);
    task.program().fields.iter().find_map(|field| {
        let sum_squares = |get_size: fn(&ComponentFit) -> f64| {
            fits[field.components.clone()].iter().map(|fit| get_size(fit).powi(2)).sum::<f64>().sqrt()
        };
        let misfit = sum_squares(|fit| fit.misfits.rms_about(0.0));
        let variation = sum_squares(ComponentFit::get_reference_size);
        (variation > 0.0 && misfit > MAX_MISFIT_OVER_VARIATION * variation).then(|| {
            format!(
                "the fit explains little of the observations of `{}`: its misfit is {misfit:.2e}, and they vary by \
                 {variation:.2e}. It may have found a local minimum, so give the unknowns other first guesses; or check \
                 the equations and the units of the data",
                field.name
            )
        })
    })
}
