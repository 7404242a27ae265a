//! Why a solve ended above its tolerance, and the message for the user.

use raphson_dsl::{Point, Span, format_number};

use super::discretization::Discretization;
use super::estimate::PassResult;
use crate::error::Error;
use crate::nonlinear::NewtonStatus;
use crate::problem::Task;
use crate::solver::diagnoses::{format_imbalance, format_undetermined};
use crate::solver::fit::check_misfit;

/// Why a pass, or the sequence of passes, ended early.
#[derive(Clone, Copy, Debug)]
pub(super) enum Termination {
    /// `limit` was reached with this mesh size and time step.
    ResourceLimit { limit: Limit, patch_count: usize, time_step: Option<f64> },
    /// The first mesh, with this many patches, would exceed `limit`.
    TooLarge { limit: Limit, patch_count: usize },
    /// The target cannot be tightened, since rounding errors dominate.
    RoundingLimit,
    /// Newton's method failed, and so did every recovery.
    NewtonFailed(NewtonStatus),
    /// Errors have grown in time until the levels differ by this fraction of a field's scale.
    LevelsDiverged { difference: f64 },
    /// The growth monitor has changed how errors are measured, and the pass starts again.
    ScalesChanged,
    /// This component came within rounding of an equilibrium, which the equations then make unstable.
    LostToRounding { component: usize },
    /// Flux or force is lost at a singular corner, and refinement does not reduce the loss.
    Leak,
    /// The solution has a lasting discontinuity, whose speed least squares does not conserve.
    Shock,
    /// The time step collapsed, or the fields grew without bound.
    Singularity,
    /// This statement is not finite at any initial guess.
    NonFiniteResidual(Span),
    /// The smallest singular value still fell with the degree when a limit ended the refinement.
    MayBeSingular,
    /// This component or unknown lies in the null space of the Jacobian.
    Underdetermined { quantity: usize },
    /// The least-squares solution violates this statement, by this fraction of the size of its terms. If
    /// `limit` ended the refinement, the cause may also be a lack of resolution.
    Inconsistent { span: Span, relative_residual: f64, limit: Option<Limit> },
    /// The sources do not balance in a problem whose constant only this statement fixes.
    Imbalanced { gauge: Span },
    /// A transported field enters the domain at this point, which has no condition.
    MissingInflowCondition(Point),
    /// A tabulated input is evaluated outside its range.
    OutsideTable { input: usize, argument: f64 },
}

impl Termination {
    pub fn is_ill_posed(self) -> bool {
        matches!(self, Self::Underdetermined { .. } | Self::Imbalanced { .. })
    }
}

/// A limit on the work or on the mesh, with its value.
#[derive(Clone, Copy, Debug)]
pub(super) enum Limit {
    Flops(f64),
    MemoryBytes(f64),
    Patches(usize),
    RefinementRounds(usize),
    /// The marked patches are too narrow to bisect.
    PatchWidth,
}

impl std::fmt::Display for Limit {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Flops(max_flops) => write!(formatter, "the limit of {max_flops:.1e} operations"),
            Self::MemoryBytes(max_bytes) => write!(formatter, "the memory limit of {:.1} GB", max_bytes / 1e9),
            Self::Patches(max_patches) => write!(formatter, "the limit of {max_patches} patches"),
            Self::RefinementRounds(max_rounds) => write!(formatter, "the limit of {max_rounds} refinement rounds"),
            Self::PatchWidth => write!(formatter, "the lower limit of the patch width"),
        }
    }
}

pub(super) fn outside_table_error(task: &Task, input: usize, argument: f64) -> Error {
    let [low, high] = task.spline(input).map(|spline| spline.range()).unwrap_or_default();
    let declaration = &task.program().inputs[input];
    let message = format!(
        "`{}` is needed at {}, outside its table's range of {low} to {high}",
        declaration.name,
        format_number(argument)
    );
    task.problem.diagnostic_error(declaration.span, message, "extend the table")
}

/// Where and why `pass` missed the tolerance, and what to try. `None` if it met the tolerance.
pub(super) fn format_shortfall(discretization: &Discretization, pass: &PassResult) -> Option<String> {
    let tol = discretization.tol;
    let is_fitted =
        matches!(pass.termination, None | Some(Termination::ResourceLimit { .. } | Termination::NewtonFailed(_)));
    if let Some(message) = check_misfit(discretization.task, &pass.function).filter(|_| is_fitted) {
        return Some(message);
    }
    let termination = pass.termination.filter(|_| pass.estimate > tol)?;
    let problem = &discretization.task.problem;
    let program = discretization.domain.program;
    let location = program.format_point(&pass.error_location);
    let summary = format!("the error estimate is {:.1e}, above the tolerance of {tol:.1e}", pass.estimate);
    Some(match termination {
        Termination::ResourceLimit { limit, patch_count, time_step } => {
            let mut size = format!("{patch_count} {}", if patch_count == 1 { "patch" } else { "patches" });
            if let Some(time_step) = time_step {
                size += &format!(" and time step {time_step:.1e}");
            }
            if pass.is_complete {
                format!(
                    "{summary}, and {limit} was reached with {size}. Most of the error arises near {location}. Look \
                     there for a singular corner, conditions that disagree or a very thin layer; or ask for a looser \
                     `tol`, or `judge` fewer fields"
                )
            } else {
                format!(
                    "{limit} was reached at {location}, with {size}. If a shock forms there, add diffusion; or shorten \
                     the time interval, or ask for a looser `tol`"
                )
            }
        }
        Termination::TooLarge { limit, patch_count } => format!(
            "the solve was not started, since {} real fields of degree {} with a patch count of {patch_count} would exceed \
             {limit}. Use fewer fields, splits or jumps in the data, or ask for a looser `tol`",
            program.components.len(),
            discretization.fine.basis.degree
        ),
        Termination::Imbalanced { gauge } => format_imbalance(&format!("`{}`", problem.source_line(gauge))),
        Termination::RoundingLimit => format!(
            "{summary}, and rounding errors prevent a smaller one; they are largest near {location}. Ask for a looser \
             `tol`"
        ),
        Termination::NewtonFailed(status) if discretization.stepping_axis.is_none() => format!(
            "Newton's method does not converge: it {status}, and the residual is largest near {location}. The problem \
             may have no solution with these values. If it has one, give a `guess` close to it"
        ),
        Termination::NewtonFailed(status) => format!(
            "the solution cannot be continued past {location}: Newton's method {status}. The solution may blow up or \
             lose its smoothness there. End the domain earlier, or check the signs of the terms"
        ),
        Termination::Leak => format!(
            "{summary}: the least-squares fit loses flux or force at a singular corner, and refinement does not reduce \
             the loss. Most of the residual is near {location}. Round off the corner; or state the problem as a steady one \
             of second order in divergence form, which is solved by its weak form"
        ),
        Termination::Shock => format!(
            "{summary}: the solution has a shock near {location}, and this method cannot move it at the right \
             speed. Add a small diffusion"
        ),
        Termination::Singularity => format!(
            "the solution cannot be continued past {location}: it blows up or loses its smoothness there. End the \
             domain earlier, or check the signs of the terms"
        ),
        Termination::LevelsDiverged { difference } => format!(
            "small errors grow so fast that by {location} the solutions of degree {} and {} differ by {difference:.1e} \
             of their scale, so not even the first digit can be trusted. The problem is chaotic, unstable or ill \
             posed: end the domain earlier, or check the sign of the diffusion",
            discretization.coarse.basis.degree, discretization.fine.basis.degree
        ),
        Termination::LostToRounding { component } => format!(
            "`{}` came within rounding of an equilibrium, and by {location} small errors have grown from there to more \
             than the tolerance. Solve for its distance from that equilibrium, or for the logarithm of that",
            program.components[component].name
        ),
        Termination::MayBeSingular => {
            "the equations and conditions may not determine the solution: the finest mesh that the \
             limits allow does not show that their response to a small change is bounded. Look for a resonance, or for \
             conditions that all lie on one side"
                .to_owned()
        }
        Termination::ScalesChanged => unreachable!("`run_pass` starts again"),
        Termination::NonFiniteResidual(span) => format!(
            "`{}` is not finite at {location}. Look for a division by zero, or the root or logarithm of a negative \
             number; if it comes from a field, give a `guess` at which it is defined",
            problem.source_line(span)
        ),
        Termination::Underdetermined { quantity } if quantity >= program.components.len() => format!(
            "the conditions and observations do not determine `{}`. Add one at a point where the fields depend on it",
            program.unknowns[quantity - program.components.len()].name
        ),
        Termination::Underdetermined { quantity } => format_undetermined(&discretization.domain, quantity),
        Termination::Inconsistent { span, relative_residual, limit } => format!(
            "no solution meets all the equations and conditions: in the least-squares fit, `{}` has a relative \
             residual of {relative_residual:.1e}, largest at {location}. Look for conditions that contradict each \
             other, or one too many{}",
            problem.source_line(span),
            limit.map_or(String::new(), |limit| format!("; or for a very thin layer, since {limit} was reached"))
        ),
        Termination::MissingInflowCondition(point) => format!(
            "a field or a wave flows into the domain at {}, where no condition determines it, so there are many \
             solutions. Add one there",
            program.format_point(&point)
        ),
        Termination::OutsideTable { .. } => unreachable!("`outside_table_error` reports this as an input error"),
    })
}
