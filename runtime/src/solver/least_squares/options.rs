//! All tuning parameters of the least-squares solver. Each group is defined beside the code that reads it.

use super::adaptive::AdaptiveOptions;
use super::budget::BudgetOptions;
use super::conditioning::ConditioningOptions;
use super::consistency::ConsistencyOptions;
use super::discretization::DiscretizationOptions;
use super::driver::DriverOptions;
use super::estimate::EstimateOptions;
use super::growth::GrowthOptions;
use super::indicator::IndicatorOptions;
use super::initial_guess::InitialGuessOptions;
use super::initial_mesh::InitialMeshOptions;
use super::leak::LeakOptions;
use super::linear_solver::LinearSolverOptions;
use super::newton::SlabNewtonOptions;
use super::probes::ProbeOptions;
use super::recovery::RecoveryOptions;
use super::refinement::RefinementOptions;
use super::scale_history::ScaleOptions;
use super::time_step::TimeStepOptions;
use super::timing_errors::TimingOptions;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct LeastSquaresOptions {
    pub adaptive: AdaptiveOptions,
    pub budget: BudgetOptions,
    pub conditioning: ConditioningOptions,
    pub consistency: ConsistencyOptions,
    pub discretization: DiscretizationOptions,
    pub driver: DriverOptions,
    pub estimate: EstimateOptions,
    pub growth: GrowthOptions,
    pub indicator: IndicatorOptions,
    pub initial_guess: InitialGuessOptions,
    pub initial_mesh: InitialMeshOptions,
    pub leak: LeakOptions,
    pub linear_solver: LinearSolverOptions,
    pub newton: SlabNewtonOptions,
    pub probes: ProbeOptions,
    pub recovery: RecoveryOptions,
    pub refinement: RefinementOptions,
    pub scales: ScaleOptions,
    pub time_step: TimeStepOptions,
    pub timing: TimingOptions,
}
